"""Counts of weights that are not one plain parameter each, against arithmetic."""

import pytest
import torch
from torch import nn

import rlzoo
from tests.support import Calls, count

pytestmark = pytest.mark.filterwarnings("ignore")


def quantised(network):
    return torch.ao.quantization.quantize_dynamic(network)


def test_quantised_weights_are_parameters():
    network = quantised(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)))
    summary = rlzoo.summarize(rlzoo.wrap(network, "4", "3"))
    assert (summary.params.total, summary.params.inference, summary.bounds) == (259, 259, {})
    assert sum(layer.params for layer in summary.layers) == 259
    assert not summary.findings


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_so_are_those_of_a_recurrent_layer(kind):
    network = Calls(lambda x, core, out: out(core(x)[0]), kind(4, 5), nn.Linear(5, 3, bias=False))
    summary = rlzoo.summarize(rlzoo.wrap(quantised(network), "4", "3"))
    assert summary.params.total == count(network)
    assert "params.total" not in summary.bounds


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w.t(), lambda w: w[1:]], ids=["whole", "turned", "part"]
)
def test_a_view_of_a_weight_is_no_further_weight(view):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.Linear(4, 3)
            self.view = nn.Parameter(view(layer.weight.data), requires_grad=False)
            self.layer = layer

        def forward(self, x):
            return x[:, :3] * self.view.sum() + self.layer.bias

    summary = rlzoo.summarize(rlzoo.wrap(Net(), "4", "3"))
    assert (summary.params.total, summary.params.trainable, summary.params.inference) == (15,) * 3
    assert summary.memory.weights_bytes == 60


def test_neighbours_in_one_buffer_are_each_counted():
    layer, flat = nn.Linear(4, 3), torch.randn(15)
    layer.weight, layer.bias = nn.Parameter(flat[:12].view(3, 4)), nn.Parameter(flat[12:])
    assert rlzoo.summarize(rlzoo.wrap(layer, "4", "3")).params.total == 15


def test_lazy_layers_are_counted_once_they_have_run(cli, project):
    project.write("""
        from torch import nn
        def net():
            return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(2))
    """)
    shown = cli("inspect", "train.py:net", "--json").json
    assert (shown["params"]["total"], shown["macs"]["total"]) == (5 * 8 + 9 * 2, 4 * 8 + 8 * 2)
    cli("export", "train.py:net", "-o", "net.safetensors")
    cli("forward", "net.safetensors", "--factory", "train.py:net")
