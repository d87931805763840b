"""Exported C, built and called as a user would, against the library that trained the policy."""

import ctypes
import json
import re
import subprocess

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rlzoo
from rlzoo import RlzooError
from rlzoo.compiler import operators, pipeline
from rlzoo.toolchain import why_nothing_compiles
from tests.support import (
    MODELS,
    ROOT,
    SMALL,
    Calls,
    SpacesOnly,
    lively,
    observations,
    plain,
    shaken,
)

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")


def run(folder, *command):
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not ran.returncode, ran.stderr
    return ran.stdout


def functions(path, name):
    """`reset` and `step` on NumPy arrays."""
    run(path.parent, "cc", *STRICT, "-shared", "-fPIC", path, "-o", "policy.so", "-lm")
    library = ctypes.CDLL(path.with_name("policy.so"))

    def function(verb):
        return lambda *arrays: library[f"{name}_{verb}"](*(x.ctypes for x in arrays))

    return function("reset"), function("step")


def test_the_example_balances_cartpole(cli, tmp_path):
    policy, program = f"{ROOT}/examples/balance.py:Balance", ROOT / "examples/cartpole.c"
    out = cli("export", policy, "--env", "CartPole-v1", "-o", tmp_path / "policy.c").out
    assert "void policy_step(policy_state *state, const float *obs, int64_t *action);" in out
    assert re.search(r"flash +32 B", out) and "RAM" in out and "Compiled and checked" in out
    run(tmp_path, "cc", *STRICT, "-I.", program, "policy.c", "-lm", "-o", "cartpole")
    assert re.findall(r"(\d+) steps", run(tmp_path, "./cartpole")) == ["500"] * 5

    # A policy that always pushes left shows that the physics is Gymnasium's.
    (tmp_path / "left.c").write_text(
        '#include "policy.h"\nvoid policy_reset(policy_state *s) {}\n'
        "void policy_step(policy_state *s, const float *o, int64_t *a) { *a = 0; }\n"
    )
    run(tmp_path, "cc", "-I.", program, "left.c", "-lm", "-o", "left")
    fell = subprocess.run(tmp_path / "left", capture_output=True, text=True)
    env, lengths = gymnasium.make("CartPole-v1").unwrapped, []
    for episode in range(5):
        env.reset()
        env.state = np.array([0, 0, 0.025 * (episode - 2), 0])
        lengths.append(next(str(n) for n in range(1, 99) if env.step(0)[2]))
    assert fell.returncode == 1 and re.findall(r"(\d+) steps", fell.stdout) == lengths


def test_a_td3_actor_equals_predict_and_needs_no_compiler_to_be_written(cli, tmp_path, monkeypatch):
    act = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
    env = VecNormalize(DummyVecEnv([lambda: SpacesOnly(spaces.Box(-50, 50, (3,)), act)]))
    env.obs_rms.mean, env.obs_rms.var = np.array([1.0, -2, 3]), np.array([4, 0.25, 90])
    trained = TD3("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [16, 16]})
    shaken(trained.actor)
    trained.save(tmp_path / "td3.zip")
    env.save(tmp_path / "vecnormalize.pkl")
    statistics = ("--normalize", tmp_path / "vecnormalize.pkl")
    with monkeypatch.context() as patched:
        patched.setenv("CC", "no-such-compiler")
        ran = cli("export", tmp_path / "td3.zip", *statistics, "-o", tmp_path / "td3.c", "--json")
    told = ran.json
    assert "no C compiler" in told["unchecked"] and "unchecked" in ran.err
    assert told["max_error"] is None and "NOT CHECKED" in (tmp_path / "td3.h").read_text()
    weights = sum(p.numel() for p in trained.actor.parameters())
    assert 4 * weights <= told["flash_bytes"] < 4 * weights + 200
    reset, step = functions(tmp_path / "td3.c", "td3")
    state, action = np.ones(told["ram_bytes"], np.uint8), np.zeros(2, np.float32)
    reset(state)
    for obs in np.random.default_rng(0).normal(0, 9, (50, 3)).astype(np.float32):
        step(state, obs, action)
        wanted = trained.predict(env.normalize_obs(obs), deterministic=True)[0]
        np.testing.assert_allclose(action, wanted, atol=1e-5)


def test_memory_masks_and_odd_names(tmp_path):
    keys = ["a b", "a_b", "A_b", "*/ int x; /* ??/\né\\"]
    obs = spaces.Dict([(key, spaces.Box(-1, 1, (2,))) for key in keys[:3]])
    obs[keys[3]] = spaces.Discrete(3, start=5)
    act = spaces.Dict(move=spaces.Discrete(4, start=1), turn=spaces.Box(-0.05, 0.05, (2,)))
    options = {"core.size": 8, "core.prev_action": True, "core.prev_reward": True}
    model = lively("actor-critic-lstm", obs, act, options=options | {"encoder.hiddens": [8]})
    model.name = "*/ #error\n"
    path, name = tmp_path / "2 é-robot.c", "policy_2_e_robot"
    told = rlzoo.export(model, path, mask=True)
    header = path.with_suffix(".h").read_text("ascii")
    assert all(f"const float *obs_{key}," in header for key in ("a_b", "a_b_2", "A_b"))
    assert json.dumps("obs.a b") in header and told.max_error < 1e-5

    reset, step = functions(path, name)
    actor = rlzoo.Actor(model, backend="eager", deterministic=True)
    state, rng = np.ones(told.ram_bytes, np.uint8), np.random.default_rng(0)
    move, turn = np.ones(1, np.int64), np.ones((1, 2), np.float32)
    for time in range(20):
        given, starts = observations(model, 1, time), time % 7 == 0
        mask, reward = rng.random((1, 4)) < 0.6, rng.random(1, np.float32)
        if starts:
            reset(state)
        ports = {f"obs.{key}": x for key, x in given.items()} | {"action_mask": mask}
        ports |= {"prev_action.move": move, "prev_action.turn": turn, "prev_reward": reward}
        step(state, *(ports[port] for port in told.inputs), move, turn)
        wanted = actor(given, reset=[starts], mask=mask, reward=reward)
        assert move == wanted["move"]
        np.testing.assert_allclose(turn, wanted["turn"], atol=1e-5)

    # Two names are all that it adds to a program, and it has no variable and no heap.
    run(tmp_path, "cc", "-fno-pic", "-c", path, "-o", "policy.o")
    symbols = [line.split()[-2:] for line in run(tmp_path, "nm", "policy.o").splitlines()]
    assert [n for kind, n in symbols if kind not in "trU"] == [f"{name}_reset", f"{name}_step"]
    assert not [n for _, n in symbols if "alloc" in n]
    (tmp_path / "main.cpp").write_text(
        f'#include "{told.header}"\nint main() {{ {name}_state s; {name}_reset(&s); '
        f"return sizeof s != {told.ram_bytes}; }}\n",
        "utf-8",
    )
    for policy in ("policy.o", path):
        run(tmp_path, "c++", "-Wall", "-Werror", "-no-pie", "main.cpp", policy, "-o", "main")
        run(tmp_path, "./main")


def test_int8_takes_a_quarter_has_no_double_and_keeps_unlike_inputs(tmp_path):
    """Weights as training leaves them, for inputs of ±0.1 beside one of 0..3000."""
    obs = "Box([-0.1, -0.1, 0], [0.1, 0.1, 3000], (3,), float64)"
    model = lively("td3", obs, "Box(-1, 1, (2,), float64)")
    next(model.parameters()).data *= torch.tensor([10, 10, 1 / 1500])
    whole = rlzoo.export(model, tmp_path / "whole.c")
    told = rlzoo.export(model, tmp_path / "small.c", dtype="int8")
    assert 0.25 < told.flash_bytes / whole.flash_bytes < 0.27 and told.drift.changed == 0
    assert "double" in (tmp_path / "whole.h").read_text()
    assert all("double" not in (tmp_path / f"small.{end}").read_text() for end in "ch")
    run(tmp_path, "cc", *STRICT, "-Wdouble-promotion", "-fsyntax-only", "small.c")
    step, state = functions(tmp_path / "small.c", "small")[1], np.zeros(told.ram_bytes, np.uint8)
    rows, got = observations(model, 64, 0), np.zeros((64, 2), np.float32)
    for row, action in zip(np.float32(rows), got, strict=True):
        step(state, row, action)
    wanted = rlzoo.Actor(model, num_envs=64, backend="eager", deterministic=True)(rows)
    assert (np.abs(got - wanted).mean(0) < 0.05 * wanted.std(0)).all()


def test_what_has_no_c_is_named_and_leaves_nothing(tmp_path):
    with pytest.raises(RlzooError, match="operation NonZero"):
        rlzoo.export(plain(Calls(lambda x: x[:, :2] + x.nonzero().sum())), tmp_path / "a.c")
    with pytest.raises(RlzooError, match="obs is float16"):
        rlzoo.export(lively("mlp", "Box(0, 1, (3,), float16)"), tmp_path / "a.c")
    with pytest.raises(RlzooError, match="plainer name"):
        rlzoo.export(lively("mlp"), tmp_path / 'a".c')
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.h").write_text("mine")
    with pytest.raises(RlzooError, match=r"a\.h exists"):
        rlzoo.export(lively("mlp"), tmp_path / "a.c")


def test_an_output_may_be_called_what_c_or_the_file_reserves(tmp_path):
    names = ["default", "new", "v0", "starts", "memcpy", "NAN"]

    class Named(rlzoo.Model):
        def compute(self, inputs, state, reset):
            obs = inputs["obs"]
            return {"logits": obs[..., :2]} | {n: obs + i for i, n in enumerate(names)}, {}

    model = Named(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
    assert rlzoo.export(model, tmp_path / "a.c", outputs=names).max_error < 1e-6
    run(tmp_path, "c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", "a.h")


def test_large_weights_are_strings_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_AS_NUMBERS", 0)
    # Every byte, before a digit that could lengthen its escape, and a trigraph.
    content = b"".join(bytes([n, 0x37, n, 0x3F]) for n in range(256)) + b"??/?"
    layer = torch.nn.Linear(1, 257, bias=False)
    layer.weight.data = torch.frombuffer(bytearray(content), dtype=torch.float32)[:, None]
    rlzoo.export(plain(layer, "1", "257"), tmp_path / "a.c", outputs="logits")
    assert "union" in (tmp_path / "a.c").read_text()
    logits = np.zeros(257, np.float32)
    functions(tmp_path / "a.c", "a")[1](np.zeros(9999, np.uint8), np.ones(1, np.float32), logits)
    assert logits.tobytes() == content
    run(tmp_path, "c++", "-fsyntax-only", "-Wall", "-Werror", "a.c")


def test_wrong_code_never_takes_the_name(tmp_path, monkeypatch):
    monkeypatch.setitem(operators.POINTWISE, "Tanh", "@sin({0})")
    with pytest.raises(RlzooError, match="differs from the model"):
        rlzoo.export(plain(Calls(lambda x: torch.tanh(x[:, :3])), act="box:3"), tmp_path / "a.c")
    assert not list(tmp_path.iterdir())


def test_a_compiler_that_builds_nothing_for_this_machine_counts_as_none(monkeypatch):
    assert why_nothing_compiles() is None
    for command, cause in (("false", "failed"), ("cc -c", "cannot be loaded"), ("'", "no C")):
        monkeypatch.setenv("CC", command)
        assert cause in why_nothing_compiles()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_every_policy_exports(name, tmp_path):
    model, path = lively(name), tmp_path / "a.c"
    if not model.acts:
        with pytest.raises(RlzooError, match=f"{name} is not a policy"):
            rlzoo.export(model, path)
        return
    if name == "diffusion-policy":
        with pytest.raises(RlzooError, match=r"weights in bytes is 263,.*the limit is"):
            rlzoo.export(model, path)
        model = lively(name, options=SMALL[name])
    # A choice alone would be right by luck too often.
    scores = [
        port for port in ("logits", "q") if port in model.output_ports and model.layout.logits
    ]
    told = rlzoo.export(model, path, outputs=["action", *scores[:1]])
    path.unlink()
    assert told.unchecked is None and told.max_error < 1e-4


def test_int8_is_not_written_unmeasured(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    flags = ("sb3-mlp", "--dtype", "int8", "-o", tmp_path / "policy.c")
    assert "--allow-drift" in cli("export", *flags, status=2).err
    assert not list(tmp_path.iterdir())
    assert "no C compiler" in cli("export", *flags, "--allow-drift", "--json").json["unchecked"]
