"""Students of every kind of teacher, judged by the return that they earn."""

import itertools
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlzoo
from rlzoo import RlzooError
from rlzoo.compression import replay, shrink, sources
from rlzoo.compression.learner import product_weights
from rlzoo.data.stream import Chunk
from tests.compression import tasks
from tests.compression.tasks import Aim, Aimer, Task, taught


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Short rounds, and no build for the flash figure, which test_command.py covers."""
    monkeypatch.setattr(sources, "_ROUND_STEPS", 1024)
    monkeypatch.setattr(shrink, "flash_if_any", lambda *_: None)
    monkeypatch.setattr("rlzoo.runtime.backends.table._FASTEST_FIRST", ("eager",))
    Task.seeds, Task.steps, Task.interrupt_at = [], 0, None


def weights(model):
    return torch.cat([x.flatten().float() for x in model.state_dict().values()])


@pytest.mark.parametrize(
    ("teacher", "task", "params", "rounds", "option"),
    [
        (Aimer, Aim, 300, 5, ("head.kind", "deterministic")),
        (tasks.Picker, tasks.Pick, 200, 4, ("mask", "input")),
        (tasks.Rememberer, tasks.Cue, 600, 6, ("core.kind", "lstm")),
        (tasks.Looker, tasks.Side, 2000, 1, ("encoder.kind", "conv")),
    ],
)
def test_a_student_of_the_teachers_kind_keeps_its_return(teacher, task, params, rounds, option):
    teacher = taught(teacher, task)
    small = rlzoo.shrink(teacher, task, params=params, rounds=rounds)
    assert small.model.options[option[0]] == option[1]
    assert 0.8 * params < small.student.params <= params
    assert small.student.params == sum(x.numel() for x in small.model.parameters())
    assert "value" not in small.model.output_ports

    played = [rlzoo.evaluate(x, task, episodes=30).mean for x in (teacher, small.model)]
    assert [small.teacher.mean, small.student.mean] == pytest.approx(played)
    assert small.kept == pytest.approx(
        (played[1] - small.random_mean) / (played[0] - small.random_mean)
    )
    assert small.kept > 0.95
    for weight in product_weights(small.model):
        steps = weight.flatten(1) * 127 / weight.flatten(1).abs().amax(1, keepdim=True)
        assert torch.allclose(steps, steps.round(), atol=1e-4)


def test_the_verdicts_seeds_are_not_played_before_it():
    small = rlzoo.shrink(taught(Aimer, Aim), Aim, params=50, rounds=2, seed=7, episodes=5)
    assert small.seeds == [7, 8, 9, 10, 11]
    earlier, verdict = Task.seeds[:-15], Task.seeds[-15:]
    assert sorted(verdict) == sorted(3 * small.seeds)
    assert len(earlier) > 200 and not set(earlier) & set(range(100))


def test_a_seed_with_rounds_repeats_a_run_and_leaves_the_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        weights(rlzoo.shrink(taught(Aimer, Aim), Aim, params=50, rounds=2, seed=seed).model)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_seconds_bound_the_training_in_a_slow_environment(monkeypatch):
    """The clock moves by a second for each 1,000 steps."""
    monkeypatch.setattr(time, "monotonic", lambda: Task.steps / 1000)
    rlzoo.shrink(taught(Aimer, Aim), Aim, params=50, seconds=3, episodes=1)
    assert 3000 < Task.steps - 3 * tasks.STEPS <= 1024 + 3000 + 128


def test_keep_finds_a_small_student_that_keeps_the_share():
    small = rlzoo.shrink(taught(Aimer, Aim), Aim, keep="90%", params=2000, rounds=3)
    assert small.passed and small.kept >= 0.9 and len(small.tried) > 2
    keeping = [each.params for each in small.tried if each.kept >= 0.92]
    assert small.student.params <= min(keeping) < 500


def test_an_impossible_budget_names_the_smallest_before_any_step():
    # Three inputs, two layers of one unit, and two actions.
    with pytest.raises(RlzooError, match=r"smallest mlp for these spaces takes 10 parameters"):
        rlzoo.shrink(taught(Aimer, Aim), Aim, params=9)
    assert not Task.seeds


def test_ctrl_c_writes_the_best_student_so_far(tmp_path):
    Task.interrupt_at, path = 5000, tmp_path / "small.safetensors"
    with pytest.warns(UserWarning, match="best one so far"):
        small = rlzoo.shrink(taught(Aimer, Aim), Aim, params=300, rounds=20, output=path)
    assert small.interrupted and 1 < small.rounds < 6 and small.kept > 0.8
    assert torch.equal(weights(rlzoo.load(path)), weights(small.model))


def test_the_limits_that_a_teacher_clips_to_carry_over(tmp_path):
    teacher, path = taught(Aimer, Aim), tmp_path / "small.safetensors"
    teacher.layout.boxes[0].narrow([20, -1], [60, 1])
    small = rlzoo.shrink(teacher, Aim, params=200, rounds=4, output=path)
    actor = rlzoo.Actor(rlzoo.load(path), num_envs=101, backend="eager", deterministic=True)
    actions = actor(np.linspace([0, 0, 7], [10_000, 0, 7], 101, dtype=np.float32))[:, 0]
    assert (actions.min(), actions.max()) == (20, 60) and small.kept > 0.9


def test_a_log_alone_gives_the_error_on_its_end_and_no_return():
    teacher, env = taught(Aimer, Aim), Aim()
    log = np.array([env.reset(seed=seed)[0] for seed in range(1000)])
    small = rlzoo.shrink(teacher, data=log, params=300, rounds=6)
    theirs, ours = (
        rlzoo.Actor(x, num_envs=100, backend="eager", deterministic=True)(log[900:])
        for x in (teacher, small.model)
    )
    error = small.held_out
    assert (error.steps, small.kept, small.student.mean) == (100, None, None)
    assert error.max_error == pytest.approx(np.abs(ours - theirs).max(), rel=1e-3)
    assert error.rms_error == pytest.approx(np.sqrt(np.square(ours - theirs).mean()), rel=1e-3)
    assert error.relative_error < 0.1

    changed = np.concatenate([log[:900], log[:100]])
    other = rlzoo.shrink(teacher, data=changed, params=300, rounds=6)
    assert torch.equal(weights(other.model), weights(small.model))
    with pytest.raises(RlzooError, match="without an environment"):
        rlzoo.shrink(teacher, data=log, keep="90%")


def test_a_recurrent_teacher_with_feedback_teaches_from_a_log():
    options = {"core.size": 4, "neck.hiddens": [], "core.prev_action": True}
    teacher = rlzoo.create_model("lstm", "2", "box:1", options=options)
    torch.nn.init.zeros_([*teacher.head.parameters()][-1])
    log = np.random.default_rng(0).normal(size=(100, 10, 2)).astype(np.float32)
    small = rlzoo.shrink(teacher, data=log, params=1000, rounds=8)
    assert "prev_action" in small.model.input_ports and small.held_out.relative_error < 0.5


def test_what_only_the_critic_reads_and_another_student():
    space = spaces.Dict(policy=Aim.observation_space, critic=spaces.Box(-1, 1, (9,)))
    teacher = rlzoo.create_model("rsl-rl", space, Aim.action_space)
    small = rlzoo.shrink(teacher, Aim, params=500, rounds=1, student="simba", dtype="float32")
    assert small.student.model == "simba" and list(small.model.input_ports) == ["obs.policy"]
    with pytest.raises(RlzooError, match="cannot be the student"):
        rlzoo.shrink(teacher, Aim, params="1M", student="fql")


def test_a_team_gets_a_team():
    simple_spread = pytest.importorskip("mpe2.simple_spread_v3")
    team = rlzoo.TeamEnv(simple_spread.parallel_env(N=2, max_cycles=3))
    teacher = rlzoo.create_model("mappo", team.observation_space, spaces.Discrete(5))
    small = rlzoo.shrink(teacher, team, params=500, rounds=1, episodes=2)
    assert small.model.layout.agents == (2,) and small.model.state_ports


def test_a_policy_that_never_ends_an_episode_is_cut_short(monkeypatch):
    monkeypatch.setattr("rlzoo.compression.judging.ENDLESS", 5)
    endless = gymnasium.make("CartPole-v1").unwrapped
    small = rlzoo.shrink(rlzoo.create_model("sb3-mlp", "4", "2"), endless, params=50, rounds=1)
    assert (small.student.mean, small.random_mean, small.kept) == (5, 5, None)


def test_the_replay_keeps_the_latest_steps_and_reads_them_from_episode_starts(monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 2 * 30 * 8)
    times = torch.arange(100).expand(2, -1)
    first, *others = Chunk({"time": times}, times % 7 == 0).split(10)
    ring = replay.Replay(first)
    for chunk in others:
        ring.add(chunk)
    assert ring.random_steps(1000)[0]["time"].unique().tolist() == list(range(70, 100))
    windows = replay.Windows(ring, 1, 4)
    read = [windows.next() for _ in range(50)]
    steps = torch.cat([inputs["time"][0] for inputs, _ in read]).tolist()
    resets = torch.cat([reset[0] for _, reset in read]).tolist()
    assert resets == [step % 7 == 0 for step in steps]
    assert all(b == a + 1 or b % 7 == 0 for a, b in itertools.pairwise(steps))


@pytest.mark.cuda
@pytest.mark.parametrize(("teacher", "task"), [(Aimer, Aim), (tasks.Rememberer, tasks.Cue)])
def test_a_student_trains_on_the_gpu(teacher, task):
    small = rlzoo.shrink(taught(teacher, task), task, params=600, rounds=6, device="cuda")
    assert small.kept > 0.9 and next(small.model.parameters()).is_cpu


@pytest.mark.exhaustive
def test_an_environment_that_changes_its_action_in_place_teaches_the_same():
    class Spoils(Aim):
        def step(self, action):
            result = super().step(action)
            action *= 0
            return result

    options = {"core.size": 4, "neck.hiddens": [], "core.prev_action": True}
    teacher = rlzoo.create_model("lstm", Aim.observation_space, Aim.action_space, options=options)
    plain, spoilt = (
        weights(rlzoo.shrink(teacher, task, params=100, rounds=1, episodes=1).model)
        for task in (Aim, Spoils)
    )
    assert torch.equal(plain, spoilt)
