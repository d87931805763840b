"""Which files are fetched from a repository with these names."""

from pathlib import PurePosixPath as Place

import pytest

from rlzoo.checkpoints.hub import layouts
from rlzoo.hub import place_of

UNITY = "configuration.yaml config.json Walker.onnx Walker/Walker-9.onnx run_logs/timers.json"
RUN = "best_model.zip rl_model_5_steps.zip rl_model_50_steps.zip evaluations.npz 0.monitor.csv"
RUN += " rl_model_vecnormalize_5_steps.pkl rl_model_vecnormalize_50_steps.pkl replay_buffer.pkl"
RUN += " Hopper-v3/config.yml Hopper-v3/vecnormalize.pkl other/a.zip other/config.yml"


def sized(names):
    return dict.fromkeys(map(Place, names.split()), 1)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (f"{UNITY} Walker/Walker-9.pt Walker/checkpoint.pt", "Walker/checkpoint.pt"),
        (UNITY, "Walker.onnx"),
        (f"{UNITY} Goalie.onnx Goalie/checkpoint.pt", "Goalie/checkpoint.pt Walker.onnx"),
        (
            "checkpoint_p0/best_2_2.pth checkpoint_p0/best_10_9.pth checkpoint_p1/best_1_1.pth",
            "checkpoint_p0/best_10_9.pth checkpoint_p1/best_1_1.pth",
        ),
        ("ppo/data ppo/policy.pth ppo/pytorch_variables.pth", "ppo"),
        ("ppo-Buffer-v0.zip train_eval_metrics.zip q.pkl", "ppo-Buffer-v0.zip"),
        ("policy.pkl obs_rms.pkl optimizer.pt .old/policy.pt", "policy.pkl"),
        ("actor.pt critic.pt", "actor.pt critic.pt"),
    ],
)
def test_the_candidates(names, wanted):
    sizes, root = sized(names), Place()
    found = layouts.preferred(layouts.policies_in(sizes, root), sizes, root)
    assert sorted(map(str, found)) == wanted.split()


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (
            RUN,
            "rl_model_5_steps.zip rl_model_vecnormalize_5_steps.pkl Hopper-v3/config.yml "
            "Hopper-v3/vecnormalize.pkl",
        ),
        ("a.zip b.zip config.yml vec_normalize.pkl", "b.zip vec_normalize.pkl"),
        ("nn/a.pth nn/b.pth params/agent.yaml params/env.pkl", "nn/a.pth params/agent.yaml"),
        ("policy.pth env_obs_rms.pkl buffer.pkl", "policy.pth env_obs_rms.pkl"),
    ],
)
def test_the_files_that_go_with_the_first(names, wanted):
    files = list(sized(wanted))
    assert layouts.files_for(files[0], sized(names)) == files


def test_only_a_link_into_the_caches_own_store_stays_in_place(tmp_path):
    snapshot = tmp_path / "models--me--a/snapshots/1"
    stored, elsewhere = tmp_path / "models--me--a/blobs/f00", tmp_path / "private"
    snapshot.mkdir(parents=True)
    stored.parent.mkdir()
    for target, name in ((stored, "a.data"), (elsewhere, "b.data")):
        target.touch()
        (snapshot / name).symlink_to(target)
    (tmp_path / "latest").symlink_to(snapshot / "a.data")
    assert place_of(snapshot / "a.data") == place_of(tmp_path / "latest") == snapshot / "a.data"
    assert place_of(snapshot / "b.data") == elsewhere
