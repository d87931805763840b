import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from rlzoo import Actor, RlzooError, create_model
from tests.support import lively, observations, shaken

OBS = np.ones((1, 4), np.float32)


def many(model, backend="eager", count=20_000):
    return Actor(model, num_envs=count, backend=backend, seed=0), OBS.repeat(count, 0)


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_samples_follow_the_distribution(backend):
    model = lively("temperature", "4", "Tuple(discrete:4, multibinary:2, Box(-0.5, 0.5, (1,)))")
    actor, obs = many(model, backend)
    record = actor.step(obs)
    outputs = {
        name: value[0, 0].detach() for name, value in model({"obs": torch.ones(1, 1, 4)})[0].items()
    }
    choice, switches, number = record.sample
    np.testing.assert_allclose(
        np.bincount(choice) / len(obs), outputs["logits"][:4].softmax(-1), atol=0.015
    )
    np.testing.assert_allclose(switches.mean(0), outputs["logits"][4:].sigmoid(), atol=0.015)
    std = outputs["log_std"].exp().item()
    np.testing.assert_allclose(
        [number.mean(), number.std()], [outputs["mean"].item(), std], atol=0.03 * std
    )
    np.testing.assert_array_equal(record.action[2], number.clip(-0.5, 0.5))
    dist = model.distribution(
        {name: value.expand(len(obs), *value.shape) for name, value in outputs.items()}
    )
    np.testing.assert_allclose(record.log_prob, dist.log_prob(record.sample), atol=1e-4)


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_exploration_can_change_while_it_runs(backend):
    actor, obs = many(lively("dqn", "4", "4"), backend)
    for epsilon in (0.0, 0.4):
        actor.epsilon = epsilon
        assert np.bincount(actor(obs)).max() / len(obs) == pytest.approx(
            1 - 0.75 * epsilon, abs=0.015
        )
    actor, obs = many(create_model("td3", "4", "Box(-10, 10, (1,))"), backend, 5_000)
    for noise in (0.0, 0.05):
        actor.noise = noise
        assert actor(obs).std() == pytest.approx(10 * noise, abs=0.03)
    with pytest.raises(RlzooError, match="no effect"):
        actor.epsilon = 0.1


@pytest.mark.parametrize("name", ["rainbow", "iqn"])
def test_the_actor_supplies_a_models_own_noise(name):
    actor, obs = many(create_model(name, "4", seed=0), count=200)
    actor.epsilon = 0
    assert len(set(actor(obs))) > 1
    assert (
        len(set(Actor(actor._model, num_envs=200, backend="eager", deterministic=True)(obs))) == 1
    )


def test_a_seed_repeats_whatever_auto_chooses():
    model = create_model("lstm", "4")
    actors = [Actor(model, backend=b, seed=s) for b, s in (("auto", 1), ("eager", 1), ("eager", 2))]
    auto, same, other = ([actor(OBS).item() for _ in range(50)] for actor in actors)
    assert auto == same != other
    assert actors[0].backend == "native"


def test_the_weights_are_a_snapshot_until_loaded_and_nothing_is_exported_again(monkeypatch):
    model = create_model("lstm", "4", "box:2")
    actor = Actor(model, backend="onnx", deterministic=True)
    start = actor.state
    first = actor(OBS)
    monkeypatch.setattr("rlzoo.runtime.tracing.onnx_program", None)
    shaken(model)
    actor.state = start
    np.testing.assert_array_equal(actor(OBS), first)
    before = actor.state
    actor.load_weights(model)
    np.testing.assert_equal(actor.state, before)
    actor.state = start
    np.testing.assert_allclose(
        actor(OBS), Actor(model, backend="eager", deterministic=True)(OBS), atol=1e-5
    )
    with pytest.raises(RlzooError, match="architecture"):
        actor.load_weights(create_model("gru", "4", "box:2"))


def test_calling_runs_no_critic():
    model, calls = create_model("actor-critic"), []
    model.critic.register_forward_hook(lambda *_: calls.append(1))
    actor = Actor(model, backend="eager")
    calls.clear()
    actor(OBS)
    assert not calls
    assert actor.step(OBS).value.shape == (1,) and calls


def test_threads_are_set_only_for_the_call():
    model, seen = create_model("mlp"), []
    model.head.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    Actor(model, backend="eager", threads=2)(OBS)
    assert (seen[-1], torch.get_num_threads()) == (2, 1)


@pytest.mark.parametrize(
    ("dtype", "backend", "most"),
    [
        ("bfloat16", "eager", 0.05),
        ("float16", "eager", 0.01),
        ("float16", "onnx", 0.01),
        ("int8", "onnx", 0.1),
    ],
)
@pytest.mark.parametrize("name", ["lstm", "vision"])
def test_lower_precisions_report_their_drift(name, dtype, backend, most):
    model = lively(name, None if name == "lstm" else "20x20x3", "box:3")
    actor = Actor(model, num_envs=4, backend=backend, dtype=dtype, deterministic=True)
    assert 0 < actor.drift.relative < most
    actor.load_weights(shaken(model))
    obs = observations(model, 4, 9)
    exact = Actor(model, num_envs=4, backend="eager", deterministic=True)
    np.testing.assert_allclose(actor(obs), exact(obs), atol=2 * most)
    assert exact.drift is None and actor(obs).dtype == np.float32


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda m: Actor(m, backend="onx"), "Did you mean onnx"),
        (lambda m: Actor(m, backend="cudagraph"), "needs a CUDA device"),
        (lambda m: Actor(m, backend="eager", dtype="int8"), "int8 needs the onnx"),
        (lambda m: Actor(create_model("mlp", "discrete:3"), backend="eager")([3]), "not in its"),
        (lambda m: copy.deepcopy(Actor(m, backend="eager")), "cannot be copied"),
        (lambda m: Actor(m, backend="eager")(OBS, mask=np.array([[0, -np.inf, 0, 0]])), "be bool"),
        (
            lambda m: Actor(m, backend="eager").load_weights(
                create_model("lstm", "4", options={"neck.activation": "tanh"})
            ),
            "neck.activation is tanh",
        ),
        (lambda m: Actor(m, num_envs=0), "num_envs"),
        (lambda m: Actor(create_model("icm")), "not a policy"),
        (lambda m: Actor(m, backend="eager")(OBS[0]), r"x\[None\]"),
        (lambda m: Actor(m, backend="eager", num_envs=2)(OBS), r"needs \(2, 4\)"),
        (lambda m: Actor(m, backend="eager")(OBS, mask=[True]), "mask has shape"),
        (lambda m: Actor(m, backend="eager")((OBS, {})), "array of numbers"),
        (lambda m: setattr(Actor(m, backend="eager"), "state", {"h": OBS}), "must be a dict with"),
        (
            lambda m: Actor(create_model("mlp", "2x2x1"), backend="eager")(
                np.full((1, 2, 2, 1), 0.5)
            ),
            "uint8",
        ),
    ],
)
def test_refusals(use, cause):
    with pytest.raises(RlzooError, match=cause):
        use(create_model("lstm", "4"))


def fresh_start_gaps(model, steps):
    """For each first observation of an episode: the Actor's state against a new Actor's."""
    for obs, state in steps:
        new = Actor(model, backend="eager")
        new(obs[None])
        yield np.abs(new.state["h"][0] - state).max()


def test_the_loop_for_gymnasiums_vector_envs():
    model, envs, firsts = (
        create_model("lstm", "4", "2"),
        gymnasium.make_vec("CartPole-v1", 3, "sync"),
        [],
    )
    actor = Actor(model, num_envs=3, backend="eager", seed=0)
    obs, _ = envs.reset(seed=0)
    reset, done = np.ones(3, bool), np.zeros(3, bool)
    for _ in range(80):
        action = actor(obs, reset=reset)
        firsts += [
            (obs[i], actor.state["h"][i])
            for i, env in enumerate(envs.envs)
            if env._elapsed_steps == 0
        ]
        obs, _, terminated, truncated, _ = envs.step(action)
        reset, done = done, terminated | truncated
    assert len(firsts) > 5 and max(fresh_start_gaps(model, firsts)) < 1e-6


def test_the_loop_for_sb3s_vector_envs():
    model, envs, firsts = create_model("lstm", "4", "2"), make_vec_env("CartPole-v1", 3, seed=0), []
    actor = Actor(model, num_envs=3, backend="eager", seed=0)
    obs, reset = envs.reset(), np.ones(3, bool)
    for _ in range(80):
        action = actor(obs, reset=reset)
        firsts += [
            (obs[i], actor.state["h"][i]) for i, env in enumerate(envs.envs) if not env.rewards
        ]
        obs, _, reset, _ = envs.step(action)
    assert len(firsts) > 5 and max(fresh_start_gaps(model, firsts)) < 1e-6


def test_a_step_keeps_no_memory():
    actor = Actor(create_model("lstm", "4", options={"core.size": 8}), backend="eager")
    actor.step(OBS)
    tracemalloc.start()
    for _ in range(3000):
        actor.step(OBS, reset=[False])
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 200_000


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_keep_their_precision(dtype):
    model = lively("mlp", "4", "box:2", options={"encoder.normalize": True})
    obs = torch.randn(64, 4) * torch.tensor([400, 0.5, 1, 1]) + torch.tensor([0, 300, 1e5, 0])
    model.update_statistics({"obs": obs})
    low, exact = (
        Actor(model, num_envs=64, backend="eager", dtype=d, deterministic=True)(obs.numpy())
        for d in (dtype, "float32")
    )
    np.testing.assert_allclose(low, exact, atol=0.02)


def test_a_reset_in_a_plain_call_reaches_the_critics_memory():
    actor = Actor(create_model("actor-critic-lstm"), num_envs=2, backend="eager", seed=np.int64(1))
    actor.step(OBS.repeat(2, 0))
    actor(OBS.repeat(2, 0), reset=[True, False])
    assert actor.state["critic.h"].any((1, 2)).tolist() == [False, True]


def test_weights_load_after_a_first_step_in_inference_mode():
    model = lively("vision", "20x20x3", "box:2")
    actor, obs = Actor(model, backend="eager", deterministic=True), observations(model, 1, 0)
    with torch.inference_mode():
        actor.step(obs)
    actor.load_weights(shaken(model))
    wanted = Actor(model, backend="eager", deterministic=True)(obs)
    np.testing.assert_allclose(actor.step(obs).action, wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "own", "act", "options"),
    [
        ("sac", "box:2", "Box(0, 100, (2,), float32)", {}),
        ("mlp", "4", "box:2", {}),
        ("mlp", "4", "multidiscrete:2,2", {}),
        ("sac", "box:2", "box:2", {"head.log_std_max": -3}),
        ("gtrxl", "2", "2", {"core.memory": 3}),
    ],
)
def test_weights_that_would_act_differently_are_refused(name, own, act, options):
    actor = Actor(create_model(name, "4", own), backend="eager")
    with pytest.raises(RlzooError, match="Nothing was loaded"):
        actor.load_weights(create_model(name, "4", act, options=options))


def test_overflow_at_the_bounds_is_reported():
    wide = "Box([0, -inf], [100000, inf], (2,), float32)"
    with pytest.warns(UserWarning, match="not finite at the observation's bounds"):
        assert Actor(create_model("sac", wide), backend="eager", dtype="float16").drift.overflows
    scaled = create_model("sac", wide, options={"encoder.scale": 1e-5})
    assert not Actor(scaled, backend="eager", dtype=np.float16).drift.overflows


def test_the_memory_estimate_counts_the_widest_layer(monkeypatch):
    monkeypatch.setattr("rlzoo.memory.available", lambda: 2**30)
    model = create_model("mlp", options={"encoder.hiddens": [2048]})
    with pytest.raises(RlzooError, match=r"needs about 1\.\d GiB"):
        Actor(model, num_envs=100_000, backend="eager")


@pytest.mark.parametrize("argument", [{"seed": "a"}, {"seed": 0.5}, {"backend": None}])
def test_arguments_of_the_wrong_type(argument):
    with pytest.raises(RlzooError, match=r"seed|back end"):
        Actor(create_model("mlp"), **argument)


@pytest.mark.parametrize(
    ("name", "spaces", "options"),
    [
        ("mlp", ["multidiscrete:3,5", "multidiscrete:5,3"], [{}, {}]),
        (
            "mlp",
            ["Dict(a=2, b=2)"] * 2,
            [{"encoder.scaled": [k], "encoder.scale": 2} for k in "ab"],
        ),
        ("cnn", ["8x8x3"] * 2, [{"encoder.filters": [[4, 3, a], [4, 3, 3 - a]]} for a in (1, 2)]),
    ],
)
def test_weights_for_inputs_that_are_read_differently_are_refused(name, spaces, options):
    ours, theirs = (create_model(name, s, options=o) for s, o in zip(spaces, options, strict=True))
    with pytest.raises(RlzooError, match="Nothing was loaded"):
        Actor(ours, backend="eager").load_weights(theirs)


def test_threads_that_share_an_actor_each_get_their_own_action():
    actor = Actor(lively("mlp", "4", "box:2"), backend="eager", deterministic=True)
    rows = np.random.default_rng(0).standard_normal((1000, 1, 4), np.float32)
    wanted = [actor(row) for row in rows]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(actor, rows)), wanted)


@pytest.mark.parametrize(("name", "backend"), [("mlp", "onnx"), ("td3", "eager"), ("iqn", "eager")])
def test_deterministic_can_change_both_ways(name, backend):
    model, obs = lively(name, "4"), OBS.repeat(200, 0)
    greedy, exploring = (
        Actor(model, num_envs=200, backend="eager", deterministic=d, seed=0) for d in (True, False)
    )
    actor = Actor(model, num_envs=200, backend=backend, deterministic=True, seed=0)
    for like in (exploring, greedy, exploring):
        actor.deterministic = like.deterministic
        assert (actor.epsilon, actor.noise) == (like.epsilon, like.noise)
        torch.testing.assert_close(actor(obs), like(obs))
        torch.testing.assert_close(vars(actor.step(obs)), vars(like.step(obs)))
    assert len(np.unique(exploring(obs), axis=0)) > len(np.unique(greedy(obs).round(4), axis=0))
