"""What the fused LSTM and GRU kernels need on a GPU, as far as a CPU can show it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from rlzoo.nn.cores.recurrent import packed_for_cudnn
from tests.support import close, lively

# On a GPU each of these waits for the device.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero"}
WAITS |= {"new_tensor", "tensor", "as_tensor"}


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in WAITS
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_sequence_waits_for_the_device_once_and_only_with_resets(name):
    model = lively(name, options={"core.size": 4, "core.layers": 3})
    inputs, state = model.example_inputs(3, 6), model.initial_state(3)
    for reset, waits in ((None, 0), (torch.rand(3, 6) < 0.5, 1)):
        with Waits() as seen:
            model(inputs, state, reset)
        assert seen.count == waits


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 3e38])
def test_a_reset_clears_whatever_came_before(name, value):
    model = lively(name, options={"core.size": 4})
    model.core.cells[0].weight_ih.data *= 10
    obs, reset = model.example_inputs(1, 4)["obs"], torch.tensor([[False, False, True, False]])
    obs[0, 0] = value
    close(
        model({"obs": obs}, None, reset)[0]["logits"][:, 2:],
        model({"obs": obs[:, 2:]})[0]["logits"],
    )


@pytest.mark.parametrize("bias", [True, False])
def test_weights_lie_in_one_block_that_ends_in_two_biases(bias):
    lstm, x = torch.nn.LSTM(3, 2, bias=bias), torch.randn(4, 1, 3)
    weights = packed_for_cudnn(list(lstm.parameters()))
    assert [w.storage_offset() for w in weights] == [0, 24, 40, 48]
    assert {w.untyped_storage().data_ptr() for w in weights} == {weights[0].data_ptr()}
    assert weights[0].untyped_storage().nbytes() == 4 * 56
    zeros = [torch.zeros(1, 1, 2)] * 2
    close(torch.lstm(x, zeros, weights, True, 1, 0.0, False, False, False)[0], lstm(x)[0])
