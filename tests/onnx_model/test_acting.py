"""ONNX files act as their sources do, and what they do not say is asked for."""

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from torch import nn

import rlzoo
from rlzoo.spaces.describe import describe
from tests.onnx_model.graphs import Remembering, acted, exported, normal, run, small, written
from tests.support import Calls, SpacesOnly, close, count, observations, shaken


def near(got, wanted):
    np.testing.assert_allclose(got, np.asarray(wanted), atol=1e-5)


@torch.no_grad()
def test_an_unnamed_output_is_the_action_unless_the_space_has_choices(cli, tmp_path):
    path, module = small(tmp_path)
    obs = normal(5, 8)
    raw = module(torch.from_numpy(obs))
    near(acted(path, obs), raw)
    near(acted(path, obs, None, "Box(-0.1, 0.1, (2,))"), raw.clamp(-0.1, 0.1))
    near(acted(path, obs, None, "Discrete(2, start=3)"), raw.argmax(1) + 3)
    near(acted(path, obs, None, "MultiBinary(2)"), raw > 0)
    near(acted(path, obs, options={"call.returns": "dist"}), raw[:, :1])
    np.save(tmp_path / "obs.npy", obs)
    ran = cli("forward", path, "--data", tmp_path / "obs.npy", "--returns", "logits", "--json")
    near(ran.json["values"]["probs"], raw.softmax(1))
    assert "not of Discrete(3)" in cli("forward", path, "--act", 3, status=2, columns=400).err
    assert "takes the observation" in cli("forward", path, "--obs", 9, status=2).err


NAMES = {"input_names": ["obs", "h_in", "c_in"], "output_names": ["actions", "h_out", "c_out"]}


@pytest.mark.parametrize(
    ("cell", "layers", "batch", "names", "backend"),
    [
        (nn.LSTM, 2, 1, NAMES, "auto"),
        (nn.LSTM, 1, 1, {}, "eager"),
        (nn.GRU, 1, 1, {}, "onnx"),
        (nn.LSTM, 2, 2, NAMES, "auto"),
    ],
)
@torch.no_grad()
def test_state_is_fed_back_and_cleared(tmp_path, cell, layers, batch, names, backend):
    module, entries = shaken(Remembering(cell, layers)), 2 if cell is nn.LSTM else 1
    example = [torch.zeros(layers, batch, 16) for _ in range(entries)]
    model = rlzoo.load(exported(tmp_path, module, torch.zeros(batch, 7), *example, **names))
    actor = rlzoo.Actor(model, num_envs=3, deterministic=True, backend=backend)
    state = [torch.zeros(layers, 3, 16)] * entries
    for step in range(5):
        obs, reset = normal(3, 7, seed=step), np.arange(3) == step - 2
        state = [x * torch.from_numpy(~reset)[:, None] for x in state]
        wanted, *state = module(torch.from_numpy(obs), *state)
        near(actor(obs, reset=reset), wanted)
    near(next(iter(actor.state.values())), state[0].transpose(0, 1))
    assert actor.backend == backend.replace("auto", "onnx")
    rlzoo.check_model(model)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("1, 4", "a = Reshape(obs, row)"),
        ("1, 4", "m = ReduceMean<axes = [0]>(obs)  z = Sub(obs, m)  a = Add(z, obs)"),
        ("4", "a = Identity(obs)"),
        ("1, 1, 4", "a = Flatten(obs)"),
    ],
)
def test_a_graph_that_only_works_on_one_row_is_run_for_each(tmp_path, shape, body):
    text = f"g (float[{shape}] obs) => (float[] actions) {{ {body}  actions = MatMul(a, w) }}"
    path = written(tmp_path, text, w=normal(4, 2), row=np.array([1, 4]))
    near(acted(path, normal(6, 4)), normal(6, 4) @ normal(4, 2))


def test_the_observation_gives_free_sizes_but_not_the_batch(cli, tmp_path):
    text = "g (float[B, N] obs) => (float[B, 2] actions) { actions = MatMul(obs, w) }"
    path = written(tmp_path, text, w=normal(4, 2))
    assert "--obs gives" in cli("forward", path, status=2, columns=400).err
    near(acted(path, normal(3, 4), "4"), normal(3, 4) @ normal(4, 2))
    assert "takes the observation" in cli("forward", path, "--obs", "3x4", status=2).err


def test_state_that_only_its_shape_suggests_is_asked_about(cli, tmp_path):
    def step(x, h, c):
        h, c = cell(x, (h, c))
        return out(h), h, c

    module, cell, out = nn.Module(), nn.LSTMCell(3, 5), nn.Linear(5, 2)
    module.cell, module.out, module.forward = cell, out, step
    path = exported(tmp_path, module, torch.zeros(1, 3), torch.zeros(1, 5), torch.zeros(1, 5))
    assert cli("inspect", path, "--json").json["params"]["total"] == count(module)
    assert "--returns action,state,state" in cli("forward", path, status=2, columns=400).err
    flags = ("--returns", "action,state,state", "--data", "[[1, 2, 3], [3, 2, 1]]", "--json")
    _, *state = step(torch.tensor([[1.0, 2, 3]]), torch.zeros(1, 5), torch.zeros(1, 5))
    wanted = step(torch.tensor([[3.0, 2, 1]]), *state)[0].detach()
    near(cli("forward", path, *flags).json["values"]["action"][1:], wanted)


def test_outputs_are_told_by_name_or_asked_for(cli, tmp_path):
    def with_outputs(first, second):
        text = f"""g (float[B, 4] obs, float[B, 3] prev_action)
            => (float[B, 3] {first}, float[B, 3] {second})
            {{ {first} = MatMul(obs, w)  {second} = Gemm(obs, v, prev_action) }}"""
        return written(tmp_path, text, w=normal(4, 3), v=normal(4, 3, seed=1))

    obs = {"obs": normal(2, 4), "prev_action": normal(2, 3)}
    second = obs["obs"] @ normal(4, 3, seed=1) + obs["prev_action"]
    near(acted(with_outputs("latent", "action"), obs), second)
    near(acted(with_outputs("features", "qValues"), obs), second.argmax(1))
    path = with_outputs("log_std", "mu")
    near(acted(path, obs), second)
    record = rlzoo.Actor(rlzoo.load(path), num_envs=2, seed=1).step(obs)
    spread = torch.from_numpy(obs["obs"] @ normal(4, 3)).exp()
    gaussian = torch.distributions.Normal(torch.from_numpy(second), spread)
    close(torch.from_numpy(record.log_prob), gaussian.log_prob(torch.tensor(record.action)).sum(1))
    near(rlzoo.Actor(rlzoo.load(path), num_envs=2, seed=1)(obs), record.action)

    path = with_outputs("a", "b")
    assert "--returns action," in cli("check", path, status=2, columns=400).err
    assert cli("inspect", path, "--json").json["bounds"]["params.inference"] == "upper"
    near(acted(path, obs, options={"call.returns": "_,mean"}), second)
    near(acted(path, obs, options={"call.returns": "mean,action"}), second)
    assert "one for each" in cli("forward", path, "--returns", "mean", status=2, columns=400).err


def recipe(folder, policy, deterministic=True):
    """As SB3's manual exports a policy."""
    module = Calls(lambda x, policy: policy(x, deterministic=deterministic), shaken(policy))
    return exported(folder, module, torch.zeros(1, 3), opset_version=17)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("act", ["Discrete(3)", "MultiDiscrete([2, 3])", "Box(-0.3, 0.3, (1,))"])
def test_sb3s_recipe_acts_as_predict_does(tmp_path, act, deterministic):
    space = rlzoo.create_model("mlp", "3", act).act_space
    policy = PPO("MlpPolicy", SpacesOnly(gymnasium.spaces.Box(-9, 9, (3,)), space)).policy
    path, obs = recipe(tmp_path, policy, deterministic), 3 * normal(20, 3)
    given = space if "Box" in act else None
    near(acted(path, obs, None, given), policy.predict(obs, deterministic=True)[0])
    model = rlzoo.load(path, None, given)
    assert (model.act_space, rlzoo.summarize(model).params.total) == (space, count(policy))
    assert any("only samples" in note for note in model.assumptions) != deterministic
    record = rlzoo.Actor(model, num_envs=20, seed=0).step(obs)
    near(record.value, policy.predict_values(torch.from_numpy(obs))[:, 0].detach())
    if not deterministic:
        assert (record.action != acted(path, obs, None, given)).any()
        near(rlzoo.Actor(model, num_envs=20, seed=0)(obs), record.action)


def test_whether_a_tanh_stands_for_the_bounds_is_known_for_sb3_and_else_asked(cli, tmp_path):
    policy = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]}).policy
    path, obs = recipe(tmp_path, policy.actor), normal(4, 3)
    near(acted(path, obs, None, policy.action_space), policy.predict(obs, deterministic=True)[0])

    text = "g (float[1, 3] x) => (float[1, 1] y) { a = MatMul(x, w)  y = Tanh(a) }"
    path, squashed = written(tmp_path, text, w=normal(3, 1)), np.tanh(obs @ normal(3, 1))
    assert "head.rescale=true" in cli("forward", path, "--env", "Pendulum-v1", status=2).err
    near(acted(path, obs, None, "box:1"), squashed)
    for rescale, wanted in ((True, 2 * squashed), (False, squashed)):
        near(acted(path, obs, None, policy.action_space, options={"head.rescale": rescale}), wanted)


def test_the_layout_of_ml_agents(tmp_path):
    text = """g (float[B, 3] obs_0, float[B, 2] obs_1, float[B, 5] action_masks,
                 float[B, 1, 4] recurrent_in)
        => (float[1] version_number, float[B, 2] continuous_actions,
            float[1, 2] deterministic_continuous_actions, int64[B, 2] discrete_actions,
            int64[1, 2] deterministic_discrete_actions, float[1, 1, 4] recurrent_out) {
        memory = Flatten(recurrent_in)  x = Concat<axis = 1>(obs_0, obs_1, memory)
        h = MatMul(x, w)  recurrent_out = Unsqueeze(h, second)  version_number = Identity(one)
        mu = MatMul(h, m)  noise = RandomNormalLike(mu)  continuous_actions = Add(mu, noise)
        deterministic_continuous_actions = Div(mu, three)
        scores = MatMul(h, d)  off = Sub(action_masks, one)  low = Mul(off, big)
        masked = Add(scores, low)  s, t = Split<axis = 1>(masked, sizes)
        p = Softmax(s)  q = Softmax(t)  i = ArgMax<axis = 1>(p)  j = ArgMax<axis = 1>(q)
        deterministic_discrete_actions = Concat<axis = 1>(i, j)
        k = Multinomial<dtype = 7>(s)  l = Multinomial<dtype = 7>(t)
        discrete_actions = Concat<axis = 1>(k, l)
    }"""
    numbers = {"one": np.float32([1]), "three": np.float32(3), "big": np.float32(1e8)}
    weights = {"w": normal(9, 4), "m": normal(4, 2), "d": normal(4, 5)}
    path = written(tmp_path, text, **numbers, **weights, sizes=[2, 3], second=[1])
    model = rlzoo.load(path)
    assert describe(model.act_space["discrete"]) == "MultiDiscrete([2, 3])"
    actor, memory = rlzoo.Actor(model, num_envs=6, deterministic=True), np.zeros((6, 1, 4), "f")
    for step in range(3):
        obs, mask = observations(model, 6, step), np.tile(np.arange(5) != step, (6, 1))
        feeds = obs | {"action_masks": mask.astype("f"), "recurrent_in": memory}
        for kind, action in actor(obs, mask=mask).items():
            near(action, run(path, f"deterministic_{kind}_actions", **feeds))
        memory = run(path, "recurrent_out", **feeds)
    rlzoo.check_model(model)


def test_pixels_into_floats_that_the_graph_does_not_scale_ask(tmp_path):
    head, pixels = "g (float[B, 1, 8, 8] obs) => (float[B, 2] action)", "Box(0,255,(1,8,8),uint8)"
    layers = "flat = Flatten(x)  action = MatMul(flat, w)"
    obs, w = np.arange(64, dtype=np.uint8).reshape(1, 1, 8, 8), normal(64, 2)
    wanted = obs.reshape(1, 64) / 255 @ w
    scaled = written(
        tmp_path, f"{head} {{ x = Div(obs, top)  {layers} }}", w=w, top=np.float32(255)
    )
    near(acted(scaled, obs, pixels), wanted)
    path = written(tmp_path, f"{head} {{ x = Identity(obs)  {layers} }}", w=w)
    with pytest.raises(rlzoo.RlzooError, match=f"--set call.pixel_scale={1 / 255} or"):
        rlzoo.load(path, pixels)
    near(acted(path, obs, pixels, options={"call.pixel_scale": 1 / 255}), wanted)


def test_probabilities_of_switches(tmp_path):
    path, obs = (
        written(tmp_path, "g (float[B, 3] x) => (float[B, 3] y) { y = Sigmoid(x) }"),
        normal(5, 3),
    )
    near(acted(path, obs, None, "MultiBinary(3)"), obs > 0)


def test_whole_numbers_of_unknown_range_and_draws_that_cannot_be_replaced(cli, tmp_path):
    text = """g (float[B, 2] obs) => (int64[B] action) {
        a = MatMul(obs, w)  b = ArgMax<axis = 1, keepdims = 0>(a)  action = Add(b, one)
    }"""
    path, obs = written(tmp_path, text, w=normal(2, 3), one=1), normal(9, 2)
    assert "--act" in cli("forward", path, status=2).err
    near(acted(path, obs, None, "Discrete(3, start=1)"), run(path, "action", obs=obs))
    with pytest.raises(rlzoo.RlzooError, match=r"not in Discrete\(2, start=8\)"):
        acted(path, obs, None, "Discrete(2, start=8)")

    text = "g (float[B, 2] obs) => (float[B, 2] y) { a = RandomUniformLike(obs)  y = Add(obs, a) }"
    assert "never deterministic" in cli("forward", written(tmp_path, text)).err
    with pytest.raises(rlzoo.RlzooError, match="cannot act deterministically"):
        rlzoo.Actor(rlzoo.load(written(tmp_path, text)), deterministic=True)


class Counting(rlzoo.Model):
    """Its state starts at one, and it reads the reward and only one leaf."""

    reads = ("prev_reward",)

    def __init__(self):
        obs = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(-1, 1, (3,)))
        act = gymnasium.spaces.Dict(
            gear=gymnasium.spaces.Discrete(3, start=-1),
            lights=gymnasium.spaces.MultiBinary(2),
            push=gymnasium.spaces.Box(-0.5, 2, (2,)),
        )
        super().__init__(obs, act)
        self.out = nn.Linear(3, 7)

    def initial_state(self, batch):
        return {"total": torch.ones(batch, 1)}

    def compute(self, inputs, state, reset):
        total = state["total"] if reset is None else state["total"].masked_fill(reset[:, None], 1)
        x = inputs["obs.policy"]
        total = total + inputs["prev_reward"].reshape(-1, 1)
        y = self.out(x * total.reshape(*x.shape[:-1], 1))
        return {"logits": y[..., :5], "mean": y[..., 5:]}, {"total": total}


def test_rlzoos_own_export_acts_as_its_model(tmp_path):
    source = shaken(Counting(), 3)
    rlzoo.export(source, tmp_path / "own.onnx")
    model = rlzoo.load(tmp_path / "own.onnx")
    assert (model.obs_space, model.act_space) == (source.obs_space, source.act_space)
    assert rlzoo.summarize(model).params.total == count(source)
    ours, theirs = (
        rlzoo.Actor(m, num_envs=8, deterministic=True, backend="eager") for m in (model, source)
    )
    for step in range(4):
        obs = observations(source, 8, step)
        given = {"reset": np.arange(8) % 4 + 1 == step, "reward": normal(8, seed=step)}
        got, wanted = ours(obs["policy"], **given), theirs(obs, **given)
        for name in wanted:
            near(got[name], wanted[name])


def test_commands_run_it_or_say_why_not(cli, tmp_path):
    text = """g (float[1, 4] obs) => (float[1, 2] logits, float[1, 1] value) {
        logits = MatMul(obs, w)  value = MatMul(obs, v)
    }"""
    # Pushing towards where the pole falls keeps it up.
    path = written(tmp_path, text, w=np.float32([[0, 0], [0, 0], [0, 1], [0, 1]]), v=normal(4, 1))
    rollout = cli("forward", path, "--env", "CartPole-v1", "--steps", 60, "--json").json["rollout"]
    assert rollout["unfinished_length"] == 60
    assert cli("inspect", path, "--inference-only", "--json").json["params"]["total"] == 8
    assert "0 fail" in cli("check", path).out
    assert cli("info", path, "--json").json["act"] == "Discrete(2)"
    rows = cli("bench", path, "--batch", 2, "--threads", 1, "--seconds", 0.001, "--json").json
    assert [(x["mode"], x["backend"], x["status"]) for x in rows["results"]] == [
        ("act", "onnx", "ok")
    ]
    for refused in (
        ("export", path, "-o", tmp_path / "again.onnx"),
        ("inspect", path, "--time"),
        ("forward", path, "--env", "CartPole-v1", "--steps", 1, "--backend", "compile"),
    ):
        assert "finished graph" in cli(*refused, status=2, columns=400).err
    assert "no effect" in cli("forward", path, "--set", "encoder.activation=elu", status=2).err
    model = rlzoo.load(path)
    for call in (
        lambda: rlzoo.save(model, tmp_path / "weights.safetensors"),
        lambda: rlzoo.transfer(model, rlzoo.load(path)),
        lambda: rlzoo.Actor(model, dtype="int8"),
        lambda: rlzoo.Actor(model).load_weights(model),
    ):
        with pytest.raises(rlzoo.RlzooError, match="finished graph"):
            call()
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]


def test_only_chooses_among_its_outputs(tmp_path):
    text = """g (float[1, 3] obs) => (float[1, 2] mu, float[1, 1] value) {
        mu = MatMul(obs, c0)  value = MatMul(obs, c1)
    }"""
    model = rlzoo.load(written(tmp_path, text, c0=normal(3, 2), c1=normal(3, 1)))
    inputs = model.example_inputs(2, 3)
    wanted = (inputs["obs"] @ torch.tensor(normal(3, 1)))[..., 0]
    close(model(inputs, only=["value"])[0], {"value": wanted})


def with_two_outputs(folder, first, second):
    text = f"""g (float[B, 4] obs) => (float[B, 3] {first}, float[B, 2] {second})
        {{ {first} = MatMul(obs, w)  {second} = MatMul(obs, v) }}"""
    return written(folder, text, w=normal(4, 3), v=normal(4, 2))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("output", "latent_mean"),
        ("joint_targets", "contact_probs"),
        ("mu", "vel_mu"),
        ("mu", "terrain_logits"),
        ("joint_values", "out"),
    ],
)
def test_an_estimate_beside_the_action_is_not_taken_for_it(tmp_path, first, second):
    path, obs = with_two_outputs(tmp_path, first, second), normal(2, 4)
    with pytest.raises(rlzoo.RlzooError, match="which of its outputs is the action"):
        acted(path, obs)
    near(acted(path, obs, options={"call.returns": "action,_"}), obs @ normal(4, 3))


def test_names_that_leave_no_doubt_need_no_answer(tmp_path):
    obs = normal(2, 4)
    first, second = obs @ normal(4, 3), obs @ normal(4, 2)
    for names in (("actions", "latent_mean"), ("action_mean", "latent"), ("mu", "contact_probs")):
        near(acted(with_two_outputs(tmp_path, *names), obs), first)
    both = acted(with_two_outputs(tmp_path, "move_logits", "turn_logits"), obs)
    near(both, np.stack([first.argmax(1), second.argmax(1)], 1))
