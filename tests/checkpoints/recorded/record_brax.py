"""Brax's pickles and Orbax folders. See recording.py."""

from functools import partial

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from brax.io import model
from brax.training.acme import running_statistics, specs
from brax.training.agents.ppo import checkpoint as ppo_checkpoint
from brax.training.agents.ppo import losses
from brax.training.agents.ppo.networks import make_inference_fn, make_ppo_networks
from brax.training.agents.sac import checkpoint as sac_checkpoint
from brax.training.agents.sac.networks import make_sac_networks
from flax import linen as nn

from tests.checkpoints.recorded.recording import Recorder

recorder, KEY = Recorder(), jax.random.PRNGKey(0)
ppo = partial(make_ppo_networks, policy_hidden_layer_sizes=(6, 5), value_hidden_layer_sizes=(7,))
sac = partial(make_sac_networks, hidden_layer_sizes=(6, 6))
PRIVILEGED = {"state": (4,), "privileged_state": (6,), "unread": (3,)}


def case(file, factory, shape=(4,), normalize=True, save=None, keeps_value=True, **told):
    is_ppo, is_dict = factory.func is make_ppo_networks, isinstance(shape, dict)
    size = shape if is_dict else shape[0]
    preprocess = running_statistics.normalize if normalize else lambda x, _: x
    networks = factory(size, 2, preprocess_observations_fn=preprocess)

    def each(make):
        return {key: make(own) for key, own in shape.items()} if is_dict else make(shape)

    def seen(own):
        spread = recorder.rng.uniform(0.5, 3, own)
        return jnp.asarray(1 + spread * recorder.rng.normal(size=(50, *own)), jnp.float32)

    statistics = running_statistics.init_state(each(lambda own: specs.Array(own, jnp.float32)))
    sides = [networks.policy_network, *([networks.value_network] if is_ppo and keeps_value else [])]
    weights = jax.tree.map(lambda x: jnp.asarray(recorder.shaken(x)), [x.init(KEY) for x in sides])
    if "std_param" in weights[0]["params"]:
        weights[0]["params"]["std_param"]["value"] = jnp.array([0.3, 0.7])
    params = (running_statistics.update(statistics, each(seen)), *weights)
    path = recorder.folder / file
    if save:
        save(path, params)
    else:
        saver = ppo_checkpoint if is_ppo else sac_checkpoint
        saver.save(path, 7, params, saver.network_config(size, 2, normalize, factory))

    def step(obs):
        results = {"action": make_inference_fn(networks)(params, deterministic=True)(obs, KEY)[0]}
        outputs = networks.policy_network.apply(*params[:2], obs)
        std = networks.parametric_action_distribution.create_dist(outputs).scale
        results["log_std"] = jnp.log(std)
        if len(sides) > 1 and "actor_reads" not in told.get("asks", ()):
            results["value"] = networks.value_network.apply(params[0], params[2], obs)
        return results

    recorder.add(file, shape, sum(x.size for x in jax.tree.leaves(weights)), step, **told)


def pickled(path, params):
    model.save_params(str(path), params)


def as_record(path, params):
    pickled(path, (params[0], losses.PPONetworkParams(*params[1:])))


def by_name(path, params):
    pickled(
        path, dict(zip(("normalizer_params", "policy_params", "value_params"), params, strict=True))
    )


def bare_orbax(path, params, **settings):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**settings)).save(path, params)


def answers(activation, normalize=True, **more):
    options = {"encoder.activation": activation, "encoder.normalize": normalize} | more
    return {"asks": list(options), "options": options}


keys = partial(ppo, value_obs_key="privileged_state")
normal = partial(ppo, distribution_type="normal")
case("ppo", keys, PRIVILEGED)
case("ppo_gelu_raw", partial(ppo, activation=nn.gelu), normalize=False)
case("ppo_clipped_mean", partial(normal, noise_std_type="log", mean_clip_scale=2.0))
case("ppo_state_std", partial(normal, noise_std_type="log", state_dependent_std=True))
case("sac_layer_norm", partial(sac, policy_network_layer_norm=True))
case("ppo_pickle", ppo, save=pickled, **answers("swish"))
case("ppo_keys_pickle", keys, PRIVILEGED, save=by_name, **answers("swish"))
case("ppo_record_pickle", ppo, normalize=False, save=as_record, **answers("swish", False))
case("ppo_normal_pickle", normal, save=pickled, keeps_value=False, **answers("swish"))
case("sac_pickle", sac, save=pickled, **answers("relu"))
twins = partial(ppo, policy_obs_key="noisy"), {"state": (4,), "noisy": (4,)}
case("ppo_twin_keys_pickle", *twins, save=pickled, **answers("swish", actor_reads="noisy"))
case("zarr3", ppo, save=partial(bare_orbax, use_zarr3=True), **answers("swish"))
case("no_ocdbt", ppo, save=partial(bare_orbax, use_ocdbt=False), **answers("swish"))
