"""rlzoo eval"""

import csv
import shutil

import imageio_ffmpeg
import joblib
import numpy as np
import pytest
import torch
from scipy import stats

import rlzoo
from tests.support import ROOT

DRIFT = ("--env", "tests.evaluation.envs:Drift", "--backend", "eager")
POLE = ("--env", "CartPole-v1", "--backend", "eager", "--max-steps", 60)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = rlzoo.load(shutil.copy(ROOT / "examples/cartpole.safetensors", "good.safetensors"))
    with torch.no_grad():
        model.head.out.weight.neg_()
    rlzoo.save(model, "bad.safetensors")


def test_models_are_compared_on_the_same_seeds(cli):
    models = ("good.safetensors", "bad.safetensors", "good.safetensors")
    shown = cli("eval", *models, *POLE, "--seed", 5, "--json").json
    good, bad, again = shown["models"]
    assert (shown["env"], shown["passed"], good["difference"]) == ("CartPole-v1", None, None)
    paired = stats.ttest_rel(bad["returns"], good["returns"]).confidence_interval()
    assert bad["difference"]["interval"] == pytest.approx(paired)
    assert again["difference"] == {"mean": 0, "interval": [0, 0]}
    assert (good["truncated"], bad["truncated"], bad["success"]) == (1, 0, None)
    options = {"seed": 5, "max_steps": 60, "backend": "eager"}
    assert rlzoo.evaluate(rlzoo.load(models[0]), "CartPole-v1", **options).to_dict() == good
    for pair, verdict in ((models[:2], "difference is real"), (models[::2], "no difference")):
        assert verdict in cli("eval", *pair, *POLE, columns=200).out.splitlines()[-1]
    close = ("sb3-mlp", "mlp(encoder.hiddens=[4])")
    assert "cannot tell from chance" in cli("eval", *close, *POLE, columns=200).out


def test_the_gate(cli):
    assert cli("eval", "good.safetensors", *POLE, "--min-return", 60, "--json").json["passed"]
    both = ("good.safetensors", "bad.safetensors", *POLE, "--min-return", 30, "--json")
    ran = cli("eval", *both, status=1)
    assert ran.json["passed"] is False and "bad.safetensors earns" in ran.err


def test_a_sweep_is_saved_and_drawn(cli, tmp_path):
    files = ("--save", "e.csv", "--save", "t.md", "--save", "t.tex", "--plot", "p.svg")
    flags = ("--perturb", "delay=0,8", "--episodes", 4, "--json", *files)
    shown = cli("eval", "good.safetensors", "bad.safetensors", *POLE, *flags).json
    rows = shown["models"]
    assert [row["perturbation"] for row in rows] == [{"delay": 0}, {"delay": 8}] * 2
    assert rows[3]["difference"]["mean"] == pytest.approx(rows[3]["mean"] - rows[1]["mean"])
    assert "good.safetensors has a real loss" in shown["verdict"]
    with (tmp_path / "e.csv").open() as file:
        saved = [float(line["return"]) for line in csv.DictReader(file)]
    assert saved == [value for row in rows for value in row["returns"]]
    assert "| good.safetensors | delay=0 | 60.0 |" in (tmp_path / "t.md").read_text("utf-8")
    assert "good.safetensors & delay=0 & 60.0" in (tmp_path / "t.tex").read_text("utf-8")
    assert "action delay" in (tmp_path / "p.svg").read_text("utf-8")


def test_checkpoints_give_a_curve_and_the_best(cli, tmp_path):
    (tmp_path / "run").mkdir()
    for step, name in ((900, "bad"), (2000, "good"), (10000, "bad")):
        shutil.copy(f"{name}.safetensors", f"run/$ppo$_{step}.safetensors")
    printed = cli("eval", "run", *POLE, "--plot", "curve.svg", columns=200).out
    steps = [line.split()[1] for line in printed.splitlines() if line.startswith("$ppo$")]
    assert steps == ["900", "2,000", "10,000"]
    assert "The best checkpoint is $ppo$_2000.safetensors" in printed
    assert "best: $ppo$_2000" in (tmp_path / "curve.svg").read_text("utf-8")


@pytest.mark.parametrize(("name", "width", "every"), [("v.mp4", 964, 1), ("v.gif", 644, 2)])
def test_a_video_has_a_panel_for_each_model(cli, name, width, every):
    flags = ("--max-steps", 16, "--episodes", 1, "--video", name, "--plot", "p.png")
    cli("eval", "good.safetensors", "bad.safetensors", *POLE[:4], *flags)
    reader = imageio_ffmpeg.read_frames(name)
    about = next(reader)
    frames = [np.frombuffer(x, np.uint8).reshape(-1, width, 3).astype(int) for x in reader]
    assert len(frames) == 1 + 16 // every + about["fps"]
    # Below the caption, both start alike, and the poles then lean apart.
    half = width // 2 - 2
    gaps = [(abs(x[60:, :half] - x[60:, -half:]) > 80).mean() for x in (frames[0], frames[-1])]
    assert gaps[0] < 0.001 < gaps[1]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raises", 2, "at step 2 of an episode with seed 3"),
        ("reward", 1, "the reward nan at step 2 of the episode with seed 3"),
        ("obs", 1, "at step 3 of the episode with seed 3, obs holds NaN"),
        ("endless", 2, "no time limit, and the episode with seed 0"),
    ],
)
def test_a_fault_is_named_with_its_seed(cli, fault, status, message, monkeypatch):
    monkeypatch.setattr("rlzoo.evaluation.episodes.ENDLESS", 50)
    ran = cli("eval", "sb3-mlp", *DRIFT, "--env-arg", f"fault={fault}", status=status)
    assert message in ran.err


def test_ctrl_c_reports_the_complete_episodes_and_passes_no_gate(cli):
    flags = ("--env-arg", "fault=ctrl-c", "--episodes", 9, "--min-return", -99, "--json")
    shown = cli("eval", "sb3-mlp", *DRIFT, *flags, status=130).json
    assert shown["models"][0]["seeds"] == [0, 4, 8]
    assert shown["interrupted"] and shown["passed"] is False


def test_ctrl_c_keeps_the_complete_episodes_of_a_task_that_it_cuts_short(cli):
    flags = ("--env-arg", "fault=ctrl-c", "--episodes", 9, "--backend", "eager", "--json")
    alone = cli("eval", "sb3-mlp", *DRIFT, *flags, status=130).json["models"][0]
    with joblib.parallel_config("sequential"):
        shared = cli("eval", "sb3-mlp", *DRIFT, *flags, "--jobs", 2, status=130).json["models"][0]
    assert shared["seeds"] == [0, 4, 8] and shared["returns"] == alone["returns"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Add --env ID"),
        ("--env CartPole-v1 --perturb lag=1", "Choose from: obs-noise"),
        ("--env CartPole-v1 --perturb delay=0.5", "a number of steps"),
        ("--env CartPole-v1 --perturb repeat=2", "from 0 to 1"),
        ("--env CartPole-v1 --perturb delay", "KIND=V"),
        ("--env CartPole-v1 --perturb action-noise=0.1", "use repeat"),
        ("--env CartPole-v1 --jobs 0", "jobs must be"),
        ("--env CartPole-v1 --video v.avi", ".mp4 or .gif"),
        ("--env tests.evaluation.envs:Drift --video v.gif", "render"),
        ("--env CartPole-v9", "unknown environment"),
    ],
)
def test_wrong_requests(cli, flags, message):
    assert message in cli("eval", "sb3-mlp", "--backend", "eager", *flags.split(), status=2).err


@pytest.mark.parametrize(("env", "extra"), [("Hopper-v5", "mujoco"), ("LunarLander-v3", "box2d")])
def test_a_missing_simulator_names_its_extra(cli, env, extra, monkeypatch):
    monkeypatch.setattr("rlzoo.errors.installed", lambda *_: False)
    assert f'pip install ".[{extra}]"' in cli("eval", "mlp", "--env", env, status=2).err


def test_a_retired_version_gives_way_and_mujoco_leaves_no_log(cli, tmp_path):
    pytest.importorskip("mujoco")
    flags = ("--backend", "eager", "--episodes", 1, "--max-steps", 2)
    ran = cli("eval", "sb3-mlp", "--env", "HalfCheetah-v3", *flags)
    assert "HalfCheetah-v5, in place of the retired HalfCheetah-v3" in ran.out
    assert not list(tmp_path.glob("*.TXT"))


def test_diff_and_diagnose_show_the_return(cli):
    flags = ("--env", "CartPole-v1", "--env-arg", "max_episode_steps=40", "--steps", 20)
    bad = cli("eval", "bad.safetensors", *POLE, "--episodes", 10, "--json").json["models"][0]
    both = cli("diff", "good.safetensors", "bad.safetensors", *flags, "--json").json["return"]
    assert both["a"]["mean"] == 40 and both["b"]["returns"] == bad["returns"]
    assert "40.0 ± 0.0 over 10 episodes" in cli("diagnose", "good.safetensors", *flags).out
