"""An export or a student plays in the same wrappers as the checkpoint that it came from."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import rlzoo
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.support import lively

pytest.importorskip("onnxruntime")

STACKED = ("--env", "Pendulum-v1", "--wrap", "stack:3", "--backend", "eager", "--deterministic")


def trained(stacking, **facts):
    model = lively("mlp", "9", "Box(-2,2,(1,))", options={"encoder.hiddens": [8]})
    model.training_env = replace(model.training_env, stacking=stacking, **facts)
    return model


def return_of(model, padding):
    """Of ten steps from seed 0, with the frames joined by hand."""
    env, actor = (
        gymnasium.make("Pendulum-v1"),
        rlzoo.Actor(model, backend="eager", deterministic=True),
    )
    obs, total = env.reset(seed=0)[0], 0
    frames = [np.zeros_like(obs) if padding == "zero" else obs] * 2 + [obs]
    for _ in range(10):
        obs, reward, *_ = env.step(actor(np.concatenate(frames[-3:])[None])[0])
        frames.append(obs)
        total += reward
    return total


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".c"])
@pytest.mark.parametrize(("stacking", "padding"), [("rllib", "reset"), ("rllib-connector", "zero")])
def test_a_file_is_padded_as_its_source(cli, tmp_path, suffix, stacking, padding):
    model, path = trained(stacking, presses_fire=True), tmp_path / f"policy{suffix}"
    assert abs(return_of(model, "zero") - return_of(model, "reset")) > 1e-2
    rlzoo.export(model, path)
    ran = cli("eval", path, *STACKED, "--episodes", 1, "--max-steps", 10, "--json")
    assert ran.json["models"][0]["returns"] == [pytest.approx(return_of(model, padding), abs=1e-3)]
    assert read_checkpoint(path, LoadFlags()).presses_fire


def test_a_student_is_padded_as_its_teacher():
    data = np.random.default_rng(0).normal(size=(200, 9))
    small = rlzoo.shrink(trained("rllib-connector"), data=data, params=50, rounds=1)
    assert small.model.training_env.stacking == "rllib-connector"


def test_a_network_is_padded_as_the_file_of_its_weights(cli, tmp_path):
    rlzoo.save(model := trained("sb3"), path := tmp_path / "policy.safetensors")
    network = ("mlp(encoder.hiddens=[8])", "--weights", path, "--episodes", 1, "--max-steps", 10)
    [found] = cli("eval", *network, *STACKED, "--json").json["models"][0]["returns"]
    assert found == pytest.approx(return_of(model, "zero"), abs=1e-3)
