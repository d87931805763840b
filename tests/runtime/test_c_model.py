"""A .c file as a MODEL: what is on disk is what gets judged."""

import pickle
import re
import shutil

import numpy as np
import pytest

import rlzoo
from rlzoo import RlzooError, limits
from rlzoo.errors import NonFiniteError
from tests.support import NARROW, ROOT, lively, narrow, observations

CARTPOLE = ROOT / "examples/cartpole.safetensors"
LAST_LINE = "state->running = true;"


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    rlzoo.export(rlzoo.load(CARTPOLE), path := tmp_path_factory.mktemp("c") / "policy.c")
    return path


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    obs = "Dict('*/ ??/ x': Box(-1, 1, (2,), float64), action_mask: MultiBinary(3))"
    act = "Dict(gear=Discrete(3, start=1), turn=Box(-0.1, 0.1, (2,)))"
    options = {"encoder.hiddens": [5], "core.size": 4, "core.prev_action": True}
    model = lively("mlp-lstm", obs, act, options=options | {"core.prev_reward": True})
    path = tmp_path_factory.mktemp("c") / "policy.c"
    rlzoo.export(model, path, outputs=["action", "logits"])
    return model, path


def edited(path, folder, source=(), header=()):
    """A copy of both files, each with one replacement by a regular expression."""
    for suffix, change in ((".c", source), (".h", header)):
        text = path.with_suffix(suffix).read_text()
        text, count = re.subn(*change, text, count=1) if change else (text, 1)
        assert count
        (folder / f"policy{suffix}").write_text(text)
    return folder / "policy.c"


def test_the_commands_run_it_as_they_run_its_checkpoint(cli, cartpole):
    assert cli("diff", CARTPOLE, cartpole, "--fail-above", 0, "--json").json["actions"]["steps"]
    play = ("--env", "CartPole-v1", "--episodes", 2, "--max-steps", 60, "--perturb", "delay=3")
    ours, theirs = cli("eval", cartpole, CARTPOLE, *play, "--backend", "eager", "--json").json[
        "models"
    ]
    assert ours["returns"] == theirs["returns"]
    rows = ("--data", "[[0, 0, 0.1, 0], [0, 0, -0.1, 0]]", "--json")
    assert cli("forward", cartpole, *rows).json["action"] == [1, 0]
    (row,) = cli(
        "bench", cartpole, "--batch", 2, "--threads", 1, "--seconds", 0.001, "--json"
    ).json["results"]
    assert row["backend"] == "native" and row["median_s"] > 0
    assert "not counted" in cli("inspect", cartpole).out


@pytest.mark.exhaustive
def test_jobs_get_the_compiled_file(cartpole):
    model, settings = rlzoo.load(cartpole), {"episodes": 40, "max_steps": 30}
    alone = rlzoo.evaluate(model, "CartPole-v1", deterministic=True, **settings)
    assert rlzoo.evaluate(model, "CartPole-v1", jobs=2, **settings).returns == alone.returns


def test_a_pickle_acts_without_the_files(cartpole, tmp_path):
    packed = pickle.dumps(rlzoo.load(edited(cartpole, tmp_path)))
    shutil.rmtree(tmp_path)
    actor = rlzoo.Actor(pickle.loads(packed), num_envs=2)
    assert actor(np.float32([[0, 0, 0.1, 0], [0, 0, -0.1, 0]])).tolist() == [1, 0]


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_hidden_state_resets_and_masks(recurrent, backend):
    model, path = recurrent
    settings = {"num_envs": 3, "deterministic": True}
    ours = rlzoo.Actor(rlzoo.load(path), backend=backend, **settings)
    theirs, rng = rlzoo.Actor(model, backend="eager", **settings), np.random.default_rng(0)
    for time in range(12):
        obs = observations(model, 3, time) | {"action_mask": np.int8(rng.random((3, 3)) < 0.6)}
        given = {"reset": rng.random(3) < (0.3 if time else 1), "reward": rng.random(3)}
        got, wanted = ours(obs, **given), theirs(obs, **given)
        assert got["gear"].tolist() == wanted["gear"].tolist()
        np.testing.assert_allclose(got["turn"], wanted["turn"], atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        (),
        (r"(bias\W+static const float \w+\[\d+\] = \{\s+)[^,]+", r"\g<1>0.5f"),
        (r"memset\(state, 0, sizeof \*state\);", "(void)state;"),
        ("const bool starts = ", r"action_mask = (const bool[]){1, 1, 1}; \g<0>"),
        (LAST_LINE, r"\g<0> action_turn[0] = action_turn[0] < 0.1f ? action_turn[0] : 7;"),
        (LAST_LINE, r"\g<0> logits[0] += 0.1f;"),
    ],
)
def test_diff_passes_only_the_file_as_it_was_written(recurrent, tmp_path, change):
    model, path = recurrent
    found = rlzoo.diff(model, rlzoo.load(edited(path, tmp_path, change)))
    assert (found.failure(1e-4) is None) == (not change)


def test_an_edit_may_add_a_hidden_state_and_may_print(cli, cartpole, tmp_path):
    counting = LAST_LINE, r'\g<0> int puts(const char *); puts("x"); *action = state->steps++ == 1;'
    path = edited(cartpole, tmp_path, counting, ("bool running;", r"\g<0> int steps;"))
    for backend in ("eager", "native"):
        actor, obs = rlzoo.Actor(rlzoo.load(path), num_envs=2, backend=backend), np.zeros((2, 4))
        actions = [actor(obs, reset=[False, time == 1]).tolist() for time in range(3)]
        assert actions == [[0, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("source", "header", "said"),
    [
        ((LAST_LINE, "no C"), (), r"cannot be compiled.*policy\.c:\d+"),
        ((LAST_LINE, "void absent(void); absent();"), (), "absent"),
        ((LAST_LINE, "*(volatile int *)0 = 1;"), (), "crashed: Segmentation fault"),
        ((LAST_LINE, "void exit(int); exit(0);"), (), "crashed: it exited"),
        ((LAST_LINE, "static int n; if (++n > 500) __builtin_trap();"), (), "crashed"),
        ((LAST_LINE, "for (;;) {}"), (), "hangs"),
        ((LAST_LINE, "action[1] = 0;"), (), "writes beyond its action"),
        ((), (r"float32\[128\]", "float32[120]"), "writes beyond its struct"),
        (("int64_t \\*action", "int32_t *action"),) * 2 + ("cannot be compiled",),
        ((LAST_LINE, "static int n; *action = n++ % 2;"), (), "outside its state"),
        ((LAST_LINE, "*action = 2;"), (), r"chose 2, which is not in Discrete\(2\)"),
        (("policy.h", "other.h"), (), r"other\.h is missing"),
        ((r'"shape": \[4\]', '"shape": [5]'), (), "record at its top is damaged"),
        (('"prefix": "policy"', '"prefix": "x();"'), (), "record at its top is damaged"),
        (("version 1", "version 2"), (), "Upgrade rlzoo"),
        ((r"(?s).*", "int main(void) { return 0; }"), (), "runs no other C"),
        ((r"(?s).*", "/* Written by rlzoo, with functions from emx-onnx-cgen. */"), (), "earlier"),
    ],
)
def test_a_broken_file_is_named(cli, cartpole, tmp_path, monkeypatch, source, header, said):
    if said == "hangs":
        monkeypatch.setattr(limits, "C_STEP_SECONDS", 1)
    ran = cli("diff", CARTPOLE, edited(cartpole, tmp_path, source, header), status=2, columns=999)
    assert re.search(said, ran.err)


def test_nothing_is_added_around_the_file(cartpole, recurrent, tmp_path):
    actor, obs = rlzoo.Actor(rlzoo.load(cartpole)), np.float32([[0, 0, 0.1, 0]])
    with pytest.raises(RlzooError, match="Export it with --mask"):
        actor(obs, mask=[[True, False]])
    model, path = recurrent
    obs = observations(model, 1, 0)
    beyond = rlzoo.load(edited(path, tmp_path, (LAST_LINE, "action_turn[0] = 7;")))
    assert rlzoo.Actor(beyond, deterministic=True)(obs)["turn"][0, 0] == 7
    unwritten = rlzoo.load(edited(path, tmp_path, (r"memcpy\(action_turn.*", "")))
    with pytest.raises(NonFiniteError):
        rlzoo.Actor(unwritten)(obs)


def test_only_a_file_that_is_named_as_c_is_run(cli, cartpole, tmp_path):
    path = edited(cartpole, tmp_path)
    assert "holds no checkpoint" in cli("inspect", tmp_path, status=2).err
    shutil.copy(path, tmp_path / "policy.zip")
    assert "not a checkpoint" in cli("inspect", tmp_path / "policy.zip", status=2).err
    assert "not Discrete(3)" in cli("inspect", path, "--act", 3, status=2, columns=999).err
    assert "no effect" in cli("inspect", path, "--normalize", path, status=2).err
    assert "cannot be exported" in cli("export", path, "-o", tmp_path / "a.c", status=2).err


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NARROW)
def test_each_family_is_the_policy_that_was_exported(tmp_path, name):
    rlzoo.export(model := narrow(name), path := tmp_path / "a.c")
    model.loaded, file = True, rlzoo.load(path)
    assert rlzoo.diff(model, file).failure(1e-4) is None
    settings = {"num_envs": 2, "deterministic": True}
    actors = [rlzoo.Actor(model, backend="eager", **settings)]
    actors += [rlzoo.Actor(file, backend=backend, **settings) for backend in ("eager", "native")]
    for time in range(9):
        reward = {"reward": [0.5, 1]} if "prev_reward" in model.reads else {}
        obs = observations(model, 2, time)
        wanted, *others = (actor(obs, reset=[time == 4, False], **reward) for actor in actors)
        np.testing.assert_allclose(others, [wanted] * 2, atol=1e-4)
