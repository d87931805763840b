"""A lower precision is judged over sequences, and a file that acts otherwise is not written."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box

import rlzoo
from tests.support import Calls, lively, plain


def test_int8_keeps_small_inputs_beside_a_large_one_and_its_rows_apart(tmp_path):
    model = lively("td3", "3", "box:1", options={"encoder.hiddens": [32]})
    # As training leaves it: the action follows the small inputs, and one of 0..3000.
    next(model.parameters()).data *= torch.tensor([20, 20, 1e-3])
    rows = np.random.default_rng(0).uniform([-0.1, -0.1, 0], [0.1, 0.1, 3000], (256, 3))
    assert rlzoo.export(model, tmp_path / "a.onnx", dtype="int8", data=rows).drift.changed == 0
    session, rows = onnxruntime.InferenceSession(tmp_path / "a.onnx"), np.float32(rows)
    got = session.run(None, {"obs": rows})[0]
    wanted = rlzoo.Actor(model, num_envs=256, backend="eager", deterministic=True)(rows)
    assert np.abs(got - wanted).mean() < 0.05 * wanted.std()
    np.testing.assert_allclose(session.run(None, {"obs": rows[:1]})[0], got[:1], atol=1e-6)


def test_a_file_with_a_constant_action_is_not_written(cli, tmp_path):
    # The action is a small difference between two units, whose weights round to the same.
    model = rlzoo.create_model("td3", "2", "box:1", options={"head.hiddens": [2]})
    weights = [[[1, 0.502], [1, 0.5]], [9, 9], [[200, -200]], [0]]
    for parameter, values in zip(model.parameters(), weights, strict=False):
        parameter.data = torch.tensor(values, dtype=torch.float32)
    rlzoo.save(model, trained := tmp_path / "trained.safetensors")
    path = tmp_path / "small.onnx"
    command = ("export", trained, "-o", path, "--dtype", "int8")
    refused = cli(*command, status=1).err
    assert "the limit is 5%" in refused and "--allow-drift" in refused and not path.exists()

    assert cli(*command, "--allow-drift", "--json").json["drift"]["changed"] > 0.3
    got = onnxruntime.InferenceSession(path).run(None, {"obs": np.float32([[0, -2], [1, 2]])})[0]
    assert np.abs(got).max() < 1e-3
    assert "no effect" in cli(*command[:3], tmp_path / "a.pt", "--allow-drift", status=2).err


class Integrator(rlzoo.Model):
    """It adds up a weight that bfloat16 rounds, so that the error grows with every step."""

    def __init__(self):
        super().__init__(Box(-1, 1, (1,)), Box(-np.inf, np.inf, (1,)))
        self.rate = torch.nn.Parameter(torch.tensor(1 + 2.0**-9))

    def initial_state(self, batch):
        return {"sum": torch.zeros(batch, 1)}

    def forward(self, inputs, state, reset=None):
        steps = torch.arange(1, inputs["obs"].shape[1] + 1)[:, None]
        sums = state["sum"][:, None] + steps * self.rate
        return {"mean": sums}, {"sum": sums[:, -1]}


def test_drift_adds_up_over_a_sequence(tmp_path):
    written = rlzoo.export(Integrator(), tmp_path / "a.safetensors", dtype="bfloat16")
    assert written.drift.max_abs == pytest.approx(128 * 2.0**-9)
    actor = rlzoo.Actor(Integrator(), backend="eager", dtype="bfloat16")
    assert actor.drift.max_abs == pytest.approx(128 * 2.0**-9)


@pytest.mark.parametrize("ending", [".safetensors", ".pt2"])
def test_choices_that_rounding_erases_are_refused_in_every_format(tmp_path, ending):
    # The Q-values differ by less than bfloat16 can tell at their size.
    layer = torch.nn.Linear(1, 2)
    layer.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([100, 100.1])})
    model = plain(Calls(lambda x, f: f(x), layer), "1", "2")
    with pytest.raises(rlzoo.RlzooError, match="acts otherwise in 100% of the steps"):
        rlzoo.export(model, tmp_path / f"a{ending}", dtype="bfloat16")
    assert not list(tmp_path.iterdir())
    assert rlzoo.export(model, tmp_path / f"a{ending}", dtype="float16").drift.changed == 0
