"""Every function that takes observations reads them alike."""

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.data.reading import read_observations
from rlzoo.data.stream import Stepper, model_calls
from tests.support import lively

RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(3, 5, 4)).astype(np.float32)
ACTIONS, ENDS = RNG.integers(0, 3, (3, 5)), np.arange(15).reshape(3, 5) % 7 == 1


@pytest.fixture(scope="module")
def recurrent():
    options = {"encoder.hiddens": [8], "core.size": 8, "core.prev_action": True}
    return lively("mlp-lstm", "4", "3", options=options)


def test_a_log_of_sequences_is_shifted_within_each_sequence(recurrent):
    chunk = read_observations(
        recurrent, {"obs": OBS, "actions": ACTIONS, "terminals": ENDS}
    ).whole()
    assert chunk.inputs["prev_action"][:, 1:].tolist() == ACTIONS[:, :-1].tolist()
    assert chunk.reset[:, 1:].tolist() == ENDS[:, :-1].tolist() and chunk.reset[:, 0].all()


@pytest.mark.parametrize("rows", [1, 2, 7, 15])
@torch.no_grad()
def test_stepping_in_chunks_of_any_size_equals_one_call(recurrent, rows):
    stream = read_observations(recurrent, {"obs": OBS, "prev_action": ACTIONS}, reset=ENDS)
    whole = stream.whole()
    wanted = recurrent(whole.inputs, None, whole.reset)[0]["value"]
    stepper = Stepper(recurrent, whole.inputs)
    calls = (call for chunk in stream.chunks(rows) for call in model_calls(chunk, recurrent))
    got = torch.cat([stepper.step(*stepper.prepare(call))["value"].flatten() for call in calls])
    torch.testing.assert_close(got.sort().values, wanted.flatten().sort().values)


def test_files_and_python_values_reach_every_function_alike(recurrent, cli, tmp_path):
    log = {"observations": OBS, "actions": ACTIONS, "episode_starts": ENDS}
    np.savez(file := tmp_path / "log.npz", **log)
    tensors = {name: torch.tensor(x) for name, x in log.items()}
    assert rlzoo.diagnose(recurrent, file) == rlzoo.diagnose(recurrent, tensors)
    assert rlzoo.diff(recurrent, recurrent, str(file)).actions.resets == ENDS[:, 1:].sum()
    for data in (file, tensors):
        actor = rlzoo.Actor(recurrent, backend="eager", dtype="bfloat16", data=data)
        assert actor.drift.observations == 15
    rlzoo.save(recurrent, saved := tmp_path / "m.safetensors")
    shown = cli("forward", saved, "--data", file, "--json").json
    whole = read_observations(recurrent, log).whole()
    wanted = recurrent(whole.inputs, None, whole.reset)[0]["value"].flatten().tolist()
    assert shown["values"]["value"] == pytest.approx(wanted, abs=1e-5)
    assert "3 sequences of 5 steps" in shown["input"]


def test_nested_values_and_a_list_of_observations_are_the_same():
    model = rlzoo.create_model("mlp", "Dict(arm=Tuple(2, discrete:3), goal=4)", "2")
    nested = {"arm": (OBS[0, :, :2], ACTIONS[0]), "goal": OBS[1]}
    listed = [{"arm": (OBS[0, n, :2], ACTIONS[0, n]), "goal": OBS[1, n]} for n in range(5)]
    for data in (nested, listed, {"obs": nested}):
        rows = read_observations(model, data).rows()
        assert rows["obs.arm.1"].tolist() == ACTIONS[0].tolist()
        assert rows["obs.goal"].tolist() == OBS[1].tolist()


def test_a_wrong_value_in_a_sequence_is_named_by_its_place(recurrent):
    broken = OBS.copy()
    broken[2, 3, 0] = np.nan
    with pytest.raises(rlzoo.RlzooError, match="step 3 in sequence 2 of obs holds nan"):
        list(read_observations(recurrent, broken).chunks(2))
    assert "first axis is time" in read_observations(recurrent, OBS[:, :1]).notes[0]
