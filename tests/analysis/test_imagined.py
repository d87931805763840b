"""The cost of an imagined step, against arithmetic."""

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.spaces.parse import read_space

TINY = {"encoder.width": 0.25, "feature_size": 16}


def test_bbf_steps_through_two_convs_the_projection_and_the_predictor(cli):
    flags = [f"--set={key}={value}" for key, value in TINY.items()]
    flags += ["--obs", "16x24x3", "--act", "3"]
    # The latent is 2 x 3 x 8, and the action adds three planes.
    convs, dense = 9 * 11 * 8 + 9 * 8 * 8, 48 * 16 + 16 * 16
    wanted = {"macs": 6 * convs + dense, "params": convs + dense + 2 * 8 + 2 * 16}
    assert cli("inspect", "bbf", *flags, "--json").json["imagined_step"] == wanted
    shown = cli("inspect", "bbf", *flags).out
    assert f"{wanted['macs']:,} MACs, through {wanted['params']:,} parameters" in shown
    assert cli("inspect", "bbf", *flags, "--inference-only", "--json").json["imagined_step"] is None
    assert "imagined" not in cli("inspect", "mlp").out


class Own(rlzoo.Model):
    def __init__(self, after):
        super().__init__(read_space("4", "obs"), read_space("Dict(a=box:2)", "act"))
        self.encode, self.move, self.after = nn.Linear(4, 6), nn.Linear(6 + 2 + 3, 6), after

    def initial_state(self, batch):
        return {"memory": torch.zeros(batch, 3)}

    def compute(self, inputs, state, reset):
        z = self.encode(inputs["obs"])
        return {"z": z, "mean": z[..., :2]}, dict(state)

    def imagine(self, state, action):
        z = self.move(torch.cat([state["z"], action["a"], state["memory"]], -1))
        return {}, {**state, "z": self.after(z)}


@pytest.mark.parametrize(("after", "bound"), [(torch.tanh, None), (torch.fft.fft, "lower")])
def test_a_model_of_ones_own_needs_only_the_method(after, bound):
    summary = rlzoo.summarize(Own(after))
    assert (summary.imagined_step.macs, summary.imagined_step.params) == (11 * 6, 12 * 6)
    assert summary.bounds.get("imagined_step.macs") == bound


def test_a_step_that_cannot_be_taken_is_said():
    summary = rlzoo.summarize(Own(lambda z: z @ z))
    assert summary.imagined_step is None and "is not counted" in summary.notes[-1]
