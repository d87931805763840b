"""Planted faults, which the tests must catch on the simulated device. test_simcuda.py runs these.

They stay off real hardware, where a failed capture can spoil the tests that follow it.
"""

from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box

import rlzoo
from rlzoo.runtime.backends.cuda_graph import CudaGraph
from tests.runtime.test_cuda import gradients, require_same_actions

pytestmark = pytest.mark.cuda


class Planted(rlzoo.Model):
    def __init__(self, fault):
        super().__init__(Box(-1, 1, (2,)), Box(-9, 9, (2,)))
        self.layer, self.fault = torch.nn.Linear(2, 2), fault

    def compute(self, inputs, state, reset):
        return {"mean": self.fault(self.layer(inputs["obs"]))}, {}


@pytest.mark.parametrize("backend", ["eager", "cudagraph"])
def test_without_a_fault_it_passes(backend):
    require_same_actions(Planted(lambda x: x + torch.ones(2, device=x.device)), backend)


def test_a_cpu_tensor_that_is_mixed_in():
    model = Planted(lambda x: x + torch.ones(2))
    with pytest.raises((RuntimeError, rlzoo.RlzooError), match="same device"):
        require_same_actions(model, "eager")
    with pytest.raises(RuntimeError, match="same device"):
        gradients(model.cuda(), model.example_inputs(1, 1), torch.tensor([[False]]))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.max().item(),
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.tensor([1.0, 2.0], device=x.device),
        lambda x: x[..., [1, 0]],
    ],
    ids=["item", "mask", "upload", "list of indices"],
)
def test_a_wait_for_the_device_inside_a_capture(fault):
    require_same_actions(Planted(fault), "eager")
    with pytest.raises(rlzoo.RlzooError, match=r"cannot be captured.*stream is capturing"):
        require_same_actions(Planted(fault), "cudagraph")


def test_a_value_that_is_baked_into_the_graph(monkeypatch):
    def as_scalars(self):
        """Hands the observation to the kernels as numbers, where it should be uploaded."""
        for index, value in enumerate(self.buffers.arrays["obs"].ravel().tolist()):
            self.feeds["obs"].view(-1)[index].fill_(value)
        self._uploads = [pair for pair in self._uploads if pair[0] is not self.feeds["obs"]]
        return evaluate(self)

    evaluate = CudaGraph.evaluate
    monkeypatch.setattr(CudaGraph, "evaluate", as_scalars)
    with pytest.raises(AssertionError, match="not close"):
        require_same_actions(Planted(lambda x: x), "cudagraph")


def test_results_that_are_read_before_the_graph_has_run(monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda self: None)
    with pytest.raises(AssertionError, match="not close"):
        require_same_actions(Planted(lambda x: x), "cudagraph")


def test_only_the_package_and_its_tests_are_told_of_the_device(tmp_path):
    def told(file):
        return eval(compile("torch.cuda.is_available()", file, "eval"))

    package = Path(rlzoo.__file__).parent
    (tmp_path / "link").symlink_to(package)
    assert told(package / "build.py") and told(tmp_path / "link/build.py") and told(__file__)
    assert not told(tmp_path / "rlzoo/library.py") and not told(torch.__file__)
    assert not told(package.parent / ".venv/library.py")
