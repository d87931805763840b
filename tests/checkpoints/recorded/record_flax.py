"""Flax modules that are laid out and saved as training scripts have them. See recording.py."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from flax import nnx, serialization, traverse_util
from flax.core import freeze
from flax.training.train_state import TrainState
from safetensors.numpy import save_file

from tests.checkpoints.recorded.recording import BATCH, Recorder

recorder, KEY = Recorder(), jax.random.PRNGKey(0)
RELU, TANH = ({"encoder.activation": name} for name in ("relu", "tanh"))
ACTIVATION = ["encoder.activation"]
UNKNOWN = ["act", "encoder.activation", "head.mean_activation"]


def mlp(x, *widths, activation=nn.relu, names=None):
    names = names or [None] * len(widths)
    for width, name in zip(widths[:-1], names, strict=False):
        x = activation(nn.Dense(width, name=name)(x))
    return nn.Dense(widths[-1], name=names[-1])(x)


def shaken(body, *inputs):
    """The variables of a compact module with this body, and its function of the inputs."""

    class Module(nn.Module):
        @nn.compact
        def __call__(self, *given):
            return body(self, *given)

    variables = jax.eval_shape(Module().init, KEY, *(jnp.zeros((1, *shape)) for shape in inputs))
    variables = jax.tree.map(lambda x: jnp.asarray(recorder.shaken(x)), variables)
    return variables, lambda *given: Module().apply(variables, *given)


def add(file, content, shape, learned, step, **told):
    path = recorder.folder / file
    if file.endswith(".pkl"):
        path.write_bytes(pickle.dumps(content))
    elif file.endswith(".safetensors"):
        save_file(traverse_util.flatten_dict(jax.tree.map(np.asarray, content), sep=","), path)
    elif "." in file:
        path.write_bytes(serialization.to_bytes(content))
    else:
        ocp.PyTreeCheckpointer().save(path, content)
    recorder.add(file, shape, sum(x.size for x in jax.tree.leaves(learned)), step, **told)


def case(file, body, shape=(4,), wrap=lambda variables: variables, **told):
    variables, step = shaken(body, shape)
    add(file, wrap(variables), shape, variables, step, **told)


def greedy(q):
    return {"action": q.argmax(-1), "q": q}


def choice(logits, value):
    return {"action": logits.argmax(-1), "value": value[:, 0]}


def train_state(variables):
    return TrainState.create(apply_fn=None, params=variables, tx=optax.adam(1e-3))


def c51(x, *hiddens):
    atoms = nn.softmax(mlp(x, *hiddens, 3 * 5).reshape(-1, 3, 5))
    return greedy(atoms @ jnp.linspace(-7, 9, 5))


def with_args(variables):
    return {
        "model_weights": variables,
        "args": {"n_atoms": 5, "v_min": -7, "v_max": 9.0, "x": None},
    }


def ppo(_, x, actions=3):
    return choice(mlp(x, 6, 6, actions, activation=nn.tanh), mlp(x, 6, 6, 1, activation=nn.tanh))


def continuous_ppo(module, x):
    mean, value = mlp(x, 6, 6, 2, activation=nn.tanh), mlp(x, 6, 6, 1, activation=nn.tanh)
    log_std = module.param("log_std", nn.initializers.zeros, (2,))
    return {"action": mean, "value": value[:, 0], "log_std": log_std + 0 * mean}


def critic_first(_, x):
    trunk = nn.relu(nn.Dense(6)(x))
    value = mlp(trunk, 6, 1)
    return choice(mlp(trunk, 6, 3), value)


def normed(_, x):
    for width in (6, 5):
        x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
    return greedy(nn.Dense(3)(x))


def sac_actor(_, x):
    x = nn.relu(mlp(x, 6, 5))
    return {"action": nn.tanh(nn.Dense(2)(x)), "log_std": nn.Dense(2)(x).clip(-20, 2)}


def blines(_, x):
    return choice(mlp(x, 6, 6, 3), mlp(x, 6, 6, 1, names=[f"critic_fc_{n}" for n in "12v"]))


def gaussian_blines(_, x):
    value = mlp(x, 6, 6, 1, names=[f"critic_fc_{n}" for n in "12v"])
    x = nn.relu(mlp(x, 6, 6, names=["actor_fc_1", "actor_fc_2"]))
    std = nn.softplus(nn.Dense(2, name="actor_fc_scale")(x)) + 0.001
    mean = nn.Dense(2, name="actor_fc_mu")(x)
    return {"action": mean, "log_std": jnp.log(std), "value": value[:, 0]}


def log(variables):
    return {"log_return": [jnp.ones(()), jnp.zeros(())], "network": freeze(variables)}


def small_convs(_, x):
    x = nn.relu(nn.Conv(3, (3, 3))(x))
    return greedy(mlp(nn.relu(nn.Conv(2, (2, 2), 2, "VALID")(x)).reshape(len(x), -1), 6, 3))


def nature(x):
    x = x.transpose(0, 2, 3, 1) / 255
    for channels, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        x = nn.relu(nn.Conv(channels, (kernel, kernel), stride, "VALID")(x))
    return x.reshape(len(x), -1)


class ScannedRNN(nn.Module):
    @nn.compact
    def __call__(self, hidden, x):
        return nn.GRUCell(6)(hidden, x)[0]


def recurrent(file, heads, beside=None, **told):
    def body(_, x, hidden):
        hidden = ScannedRNN()(hidden, nn.relu(nn.Dense(6)(x)))
        return hidden, heads(hidden)

    variables, apply = shaken(body, (4,), (6,))
    states = [jnp.zeros((BATCH, 6))]

    def step(obs):
        states[0], results = apply(obs, states[0])
        return results

    content = {"agent": variables, "mixer": beside} if beside else variables
    add(file, content, (4,), content, step, **told)


class Named(nnx.Module):
    def __init__(self):
        self.first, self.out = (nnx.Linear(*x, rngs=nnx.Rngs(0)) for x in ((4, 6), (6, 3)))


Q = {"asks": UNKNOWN, "act_space": "discrete:3", "options": RELU}
case("dqn.cleanrl_model", lambda _, x: greedy(mlp(x, 6, 5, 3)), asks=ACTIVATION, options=RELU)
case("deep.msgpack", lambda _, x: greedy(mlp(x, *[6] * 11, 3)), wrap=train_state, **Q)
case("train_state", lambda _, x: greedy(mlp(x, 6, 3)), wrap=train_state, **Q)
case("c51.cleanrl_model", lambda _, x: c51(x, 6), wrap=with_args, asks=ACTIVATION, options=RELU)
case("ppo.pkl", ppo, asks=ACTIVATION, options=TANH)
case("as_many_actions.pkl", lambda _, x: ppo(_, x, 4), asks=ACTIVATION, options=TANH)
case("inner.safetensors", ppo, wrap=lambda x: x["params"], asks=ACTIVATION, options=TANH)
one_seed = {"wrap": lambda variables: jax.tree.map(lambda x: x[None], variables)}
case("one_seed.msgpack", ppo, **one_seed, asks=ACTIVATION, options=TANH)
told = {"asks": [*ACTIVATION, "normalize"], "options": TANH, "normalize": "none"}
case("continuous.safetensors", continuous_ppo, **told)
case("critic_first.msgpack", critic_first, asks=ACTIVATION, options=RELU)
told = {"asks": [*UNKNOWN, "encoder.norm_after"], "options": RELU | {"encoder.norm_after": False}}
case("normed.msgpack", normed, **Q | told)
told = {"act_space": "Box(-1,1,(2,))", "options": RELU | {"head.mean_activation": "tanh"}}
case("sac.msgpack", sac_actor, **Q | told)
case("blines.pkl", blines, wrap=log, asks=ACTIVATION, options=RELU)
case("gaussian_blines.pkl", gaussian_blines, wrap=log, asks=ACTIVATION, options=RELU)
case("named.msgpack", lambda _, x: greedy(mlp(x, 6, 5, 3, names=["fc1", "fc2", "a_out"])), **Q)
options = RELU | {"encoder.filters": [[3, 3, 1, "same"], [2, 2, 2, 0]], "encoder.scale": 1}
told = {"asks": [*UNKNOWN, "encoder.filters", "encoder.scale", "obs"], "options": options}
case("convs.msgpack", small_convs, (6, 4, 2), obs_space="Box(-9,9,(6,4,2))", **Q | told)

actor, act = shaken(lambda _, x: nn.tanh(mlp(x, 6, 5, 2)) * 2 + 1, (4,))
critics = [shaken(lambda _, x: mlp(x, 6, 5, 1), (6,))[0] for _ in range(2)]
told = {"asks": ["act", *ACTIVATION], "act_space": "Box(-1,3,(2,))", "options": RELU}
for file, own in (("td3.cleanrl_model", critics), ("ddpg.cleanrl_model", critics[:1])):
    add(file, [actor, *own], (4,), [actor, own], lambda x: {"action": act(x)}, **told)

mixer, _ = shaken(lambda _, x: mlp(x, 4, 1), (9,))
recurrent("qmix.safetensors", lambda x: greedy(mlp(x, 3)), mixer, **Q)
told = {"asks": ACTIVATION, "options": RELU}
recurrent("ppo_rnn.safetensors", lambda x: choice(mlp(x, 6, 3), mlp(x, 6, 1)), **told)

named = Named()
state = jax.tree.map(lambda x: jnp.asarray(recorder.shaken(x)), nnx.state(named))
nnx.update(named, state)
add("nnx", state, (4,), state, lambda x: greedy(named.out(nn.relu(named.first(x)))), **Q)

if recorder.is_live:
    FRAMES = (4, 84, 84)
    told = {"pixels": True, "asks": ACTIVATION, "options": RELU}
    case("atari.cleanrl_model", lambda _, x: greedy(mlp(nature(x), 512, 3)), FRAMES, **told)
    case("c51_atari.cleanrl_model", lambda _, x: c51(nature(x), 512), FRAMES, with_args, **told)
    parts = [shaken(lambda _, x: nn.relu(mlp(nature(x), 512)), FRAMES)]
    parts += [shaken(lambda _, x, width=width: mlp(x, width), (512,)) for width in (3, 1)]
    variables, (body, policy, value) = zip(*parts, strict=True)
    content = [{"seed": 1}, list(variables)]
    add(
        "ppo_atari.cleanrl_model",
        content,
        FRAMES,
        variables,
        lambda x: choice(policy(body(x)), value(body(x))),
        **told,
    )
