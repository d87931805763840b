"""What ACT, Diffusion Policy and flow Q-learning have in common: learning, acting and exports."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import rlzoo
from rlzoo import Actor, RlzooError, create_model
from tests.support import SMALL, close, lively, observations

NAMES = ["act", "diffusion-policy", "fql"]
LOSSES = {"act": ["loss"], "diffusion-policy": ["loss"], "fql": ["flow_loss", "distill_loss"]}
each = pytest.mark.parametrize("name", NAMES)


def flags(name):
    return [name, *(f"--set={key}={value}" for key, value in SMALL[name].items())]


@each
def test_descent_lowers_the_loss(name):
    model = create_model(name, "3", "box:2", options=SMALL[name], seed=0)
    inputs = {"obs": torch.randn(32, 1, 3)}
    action = inputs["obs"][..., :2].tanh()
    if name == "fql":
        inputs["action"] = action
    else:
        inputs["target_chunk"] = action[:, :, None].expand(32, 1, model.horizon, 2)
    fixed = {port: torch.randn(32, 1, *shape) for port, shape in model.noise_shapes().items()}

    def losses(given):
        return torch.stack([x.mean() for x in model(given, only=LOSSES[name])[0].values()])

    model.eval()
    before, optimiser = losses(inputs | fixed), torch.optim.Adam(model.parameters(), 0.02)
    model.train()
    for _ in range(40):
        optimiser.zero_grad()
        losses(inputs).sum().backward()
        optimiser.step()
    model.eval()
    assert (losses(inputs | fixed) < 0.7 * before).all()


def test_acts_padded_actions_may_hold_anything():
    model = lively("act", options=SMALL["act"])
    inputs = model.example_inputs(2)
    inputs["target_padding"] = (torch.arange(model.horizon) > 1).expand(2, 1, -1)
    wanted = model(inputs, only=["loss"])[0]
    inputs["target_chunk"][:, :, 2:] = torch.nan
    close(model(inputs, only=["loss"])[0], wanted)


@each
def test_there_is_no_log_probability(name):
    model = lively(name, options=SMALL[name])
    dist = model.distribution(model(model.example_inputs())[0])
    with pytest.raises(RlzooError, match=f"{name} has no log-probability"):
        dist.log_prob(dist.mode())
    with pytest.raises(RlzooError, match="has no entropy"):
        dist.entropy()
    with pytest.raises(RlzooError, match=r"no log-probability.*actor\(obs\)"):
        Actor(model, backend="eager").step(observations(model, 1, 0))


@pytest.mark.parametrize(
    ("name", "act", "cause"),
    [
        *(
            (name, act, "needs Box actions")
            for name in NAMES
            for act in ("3", "Tuple(box:2, discrete:2)")
        ),
        *((name, "Box(-inf, inf, (2,))", "finite bounds") for name in NAMES[1:]),
    ],
)
def test_a_space_that_it_cannot_take(name, act, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model(name, "3", act)


@each
def test_it_acts_in_an_environment(cli, name):
    ran = cli("forward", *flags(name), "--env", "Pendulum-v1", "--steps", 210, "--json").json
    assert ran["rollout"]["steps"] == 210 and ran["rollout"]["lengths"] == [200]
    assert ran["rollout"]["deterministic"] == (name == "act")


@each
def test_a_note_says_why_a_layer_costs_more_than_one_call(name):
    model = create_model(name, options=SMALL[name])
    assert "cover all its calls" in " ".join(rlzoo.summarize(model).notes)
    lean = " ".join(rlzoo.summarize(model.for_inference()).notes)
    assert ("cover all its calls" in lean) == (name == "diffusion-policy")


@pytest.mark.parametrize("name", NAMES[1:])
def test_noise_makes_the_action_and_follows_the_seed(name):
    model = lively(name, options=SMALL[name])
    obs = observations(model, 2, 0)
    first, again, other = (
        Actor(model, num_envs=2, backend="eager", seed=seed)(obs) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)


@each
@torch.no_grad()
def test_the_onnx_file_equals_the_model_and_opens_again(name, tmp_path):
    model = lively(name, "3", "Box(-2, 2, (2,))", options=SMALL[name])
    notes = " ".join(rlzoo.export(model, path := tmp_path / "a.onnx").notes)
    assert ("unit normals" in notes) == (name != "act")
    assert ("every step" in notes) == (name == "diffusion-policy")
    inputs = {"obs": torch.randn(4, 1, 3)} | model.sample_noise(4, 1)
    state = model.initial_state(4)
    feeds = {n: x[:, 0] for n, x in inputs.items()} | {f"state.{n}": x for n, x in state.items()}
    feeds |= {"reset": torch.ones(4, dtype=torch.bool)} if state else {}
    outputs, _ = model(inputs)
    wanted = outputs["action_chunk"] if model.chunk_length else 2 * outputs["mean"]
    got = onnxruntime.InferenceSession(path).run(None, {n: x.numpy() for n, x in feeds.items()})[0]
    close(torch.from_numpy(got), wanted[:, 0], 1e-4)
    scans = [node for node in onnx.load(path).graph.node if node.op_type == "Scan"]
    assert len(scans) == (name == "diffusion-policy")

    loaded = rlzoo.load(path)
    assert loaded.chunk_length == model.chunk_length and not loaded.has_log_prob
    counted, traced = (rlzoo.summarize(m) for m in (loaded, model))
    assert counted.macs.inference == traced.macs.inference and "macs.total" not in counted.bounds
    if loaded.chunk_length:
        assert counted.decision == traced.decision
    ours, theirs = (Actor(m, backend="eager", seed=0) for m in (model, loaded))
    for seed in range(6):
        obs = observations(model, 1, seed)
        np.testing.assert_allclose(theirs(obs), ours(obs), atol=1e-4)


def test_bench_times_decisions_and_spreads_them(cli):
    given = [
        "--mode",
        "act",
        "--backend",
        "eager",
        "--batch",
        1,
        "--threads",
        1,
        "--seconds",
        0.001,
    ]
    ran = cli("bench", *flags("diffusion-policy"), "--device", "cpu", *given, "--json").json
    (result,) = ran["results"]
    assert result["chunk"] == 3 and result["step_s"] > result["median_s"] / 3
    assert ran["models"]["diffusion-policy"]["decision"]["passes"] == 5


@torch.no_grad()
def test_diff_sees_a_change_late_in_the_chunk():
    ours, theirs = (create_model("act", options=SMALL["act"], seed=0).eval() for _ in range(2))
    assert rlzoo.diff(ours, theirs).actions.max_difference == 0
    theirs.head.register_forward_hook(lambda _, x, y: y * (torch.arange(4) < 3)[:, None])
    actions = rlzoo.diff(ours, theirs).actions
    assert actions.outputs["action"] == 0 and actions.max_difference > 0.1
    assert actions.agreement == 0


@torch.no_grad()
def test_diff_gives_both_the_same_noise():
    ours, theirs = (create_model("fql", options=SMALL["fql"], seed=0) for _ in range(2))
    assert rlzoo.diff(ours, theirs).actions.max_difference == 0
    theirs.actor[0].weight[:, 29:] = 0
    assert rlzoo.diff(ours, theirs).actions.max_difference > 0.1


@pytest.mark.exhaustive
def test_dear_decisions_get_fewer_steps_unless_told(cli, monkeypatch):
    model = "diffusion-policy({})".format(",".join(x[6:] for x in flags("diffusion-policy")[1:]))
    monkeypatch.setattr("rlzoo.analysis.counting.costs._MOST_MACS", 1)
    env = ["--env", "Pendulum-v1"]
    for given, steps in (([], 32), (env, 32), ([*env, "--steps", 40], 40)):
        assert cli("diff", model, model, *given, "--json").json["actions"]["steps"] == steps
    assert "32 observations" in cli("diagnose", model, *env).out
