"""The parameters, MACs and layers of ONNX graphs, against their modules or arithmetic."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import rlzoo
from tests.onnx_model.graphs import (
    Normaliser,
    Remembering,
    constant_node,
    exported,
    normal,
    parsed,
    small,
    written,
)
from tests.support import Calls, count, plain, shaken


def figures(path):
    summary = rlzoo.summarize(rlzoo.load(path))
    assert sum(layer.params for layer in summary.layers) == summary.params.total
    assert sum(layer.macs for layer in summary.layers) == summary.macs.total
    return summary.params.total, summary.macs.total, summary.bounds


def test_inspect_shows_ports_layers_and_exact_figures(cli, tmp_path):
    path, _ = small(tmp_path)
    shown = cli("inspect", path, "--json", "--batch", 3).json
    assert (shown["params"]["total"], shown["macs"]["total"], shown["bounds"]) == (354, 320, {})
    rows = [(x["type"], x["params"], x["output_shape"]) for x in shown["layers"]]
    assert rows == [("Gemm", 288, [3, 1, 32]), ("Tanh", 0, [3, 1, 32]), ("Gemm", 66, [3, 1, 2])]
    ports = [(x["side"], x["shape"], x["role"]) for x in shown["ports"]]
    assert ports == [("input", [1, 8], "obs"), ("output", [1, 2], "action")]
    assert not shown["findings"]
    assert "Gemm 8 to 32" in cli("inspect", path).out


def twice(x, layer):
    return layer(layer(x[:, None]).tanh())[:, 0]


def attending(x, attention):
    return attention(x, x, x)[0].flatten(1)


NETWORKS = {
    "normaliser": (lambda: [Normaliser(8), nn.Linear(8, 3)], (8,)),
    "norms": (
        lambda: [
            *(nn.LayerNorm(8), nn.Linear(8, 6), nn.PReLU(), nn.BatchNorm1d(6), nn.GELU()),
            *(nn.Linear(6, 6, bias=False), nn.LayerNorm(6), nn.Linear(6, 1)),
        ],
        (8,),
    ),
    "convs": (
        lambda: [
            *(nn.Conv2d(4, 8, 3, 2, groups=2), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 2, 2)),
            *(nn.Flatten(), nn.Linear(50, 3)),
        ],
        (4, 9, 9),
    ),
    "matmul and add": (lambda: [nn.Linear(8, 4), nn.Linear(4, 1), nn.Flatten()], (5, 8)),
    "a layer used twice": (lambda: [Calls(twice, nn.Linear(8, 8))], (8,)),
    "attention": (
        lambda: [Calls(attending, nn.MultiheadAttention(8, 2, batch_first=True))],
        (3, 8),
    ),
}


@pytest.mark.parametrize(("opset", "batch"), [(14, 1), (17, 2)])
@pytest.mark.parametrize("name", NETWORKS)
def test_figures_are_those_of_the_exported_module(tmp_path, name, opset, batch):
    layers, shape = NETWORKS[name]
    module = shaken(nn.Sequential(*layers())).eval()
    example = torch.zeros(batch, *shape)
    path = exported(tmp_path, module, example, opset_version=opset)
    obs, act = f"Box(-1, 1, {shape})", f"box:{module(example).shape[1]}"
    assert figures(path) == (count(module), rlzoo.summarize(plain(module, obs, act)).macs.total, {})


def test_equal_tensors_that_the_exporter_stored_once_count_each(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4))
    path = exported(tmp_path, module, torch.zeros(1, 4))
    assert len(onnx.load(path).graph.initializer) == 6
    assert figures(path) == (count(module), 32, {})


@pytest.mark.parametrize(("cell", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers(tmp_path, cell, gates):
    module, state = Remembering(cell, 2), [torch.zeros(2, 1, 16) for _ in range(gates - 2)]
    path = exported(tmp_path, module, torch.zeros(1, 7), *state)
    assert figures(path) == (count(module), gates * 16 * (7 + 16 + 16 + 16) + 16 * 8 + 8 * 3, {})


def test_weights_in_constant_nodes_count_and_scales_and_shapes_do_not(tmp_path):
    text = """g (float[1, 6] obs) => (float[1, 2] continuous_actions) {
        a = Sub(obs, c0)  b = Mul(a, c1)  c = Reshape(b, c2)  d = MatMul(c, c3)  e = Add(d, c4)
        f, g = Split<axis = 1>(e)  h = Mul(f, c5)  continuous_actions = Add(h, c6)
    }"""
    values = [normal(6), normal(6, seed=1), np.array([1, 6]), normal(6, 4), normal(4), normal(2)]
    nodes = [constant_node(f"c{i}", x) for i, x in enumerate([*values, normal(2, seed=1)])]
    model = parsed(text)
    # Last, as an edited file may have them.
    model.graph.node.extend(nodes)
    onnx.save(model, tmp_path / "policy.onnx")
    assert figures(tmp_path / "policy.onnx") == (6 * 4 + 4, 6 * 4, {})


def test_an_embedding_counts_and_a_table_that_is_only_handed_out_does_not(tmp_path):
    text = """g (int64[B] obs) => (float[B, 2] actions, float[B, 9] pose) {
        a = Gather(table, obs)  actions = Einsum<equation = "bi,io->bo">(a, w)
        pose = Gather(poses, obs)
    }"""
    path = written(tmp_path, text, table=normal(5, 3), w=normal(3, 2), poses=normal(5, 9))
    assert figures(path) == (15 + 6, 6, {})


def test_the_attention_operator(tmp_path):
    text = """g (float[1, 5, 8] obs) => (float[1, 5, 8] actions) {
        actions = Attention<q_num_heads = 2, kv_num_heads = 2>(obs, obs, obs)
    }"""
    # Each of 2 heads scores 5 x 5 pairs of 4 values, and then sums as many.
    assert figures(written(tmp_path, text, opset=23)) == (0, 2 * 2 * 5 * 5 * 4, {})


def test_a_causal_conv_with_state(tmp_path):
    text = """g (float[1, 4, 8] obs) => (float[1, 4, 8] actions) {
        actions, state = CausalConvWithState(obs, w)
    }"""
    params, macs, bounds = figures(written(tmp_path, text, opset=27, w=normal(4, 1, 3)))
    assert (params, macs) == (4 * 3, 4 * 8 * 3) and "lower" not in bounds.values()


@pytest.mark.parametrize(
    ("call", "weight"),
    [
        ("GroupedMatMul(obs, w)", normal(4, 4)),
        ("NotInventedYet(obs, w)", np.ones((4, 4), np.float32)),
        ("com.microsoft.MatMulNBits(obs, w)", np.ones((4, 2), np.uint8)),
        ("mine.Linear<weights = [1.0, 2.0]>(obs)", normal(1)),
    ],
)
def test_an_operator_that_is_not_known_makes_each_count_a_bound(cli, tmp_path, call, weight):
    text = f"g (float[1, 4] obs) => (float[1, 4] actions) {{ actions = {call} }}"
    bounds = cli("inspect", written(tmp_path, text, opset=29, w=weight), "--json").json["bounds"]
    for figure in ("params.total", "params.inference", "macs.total", "macs.inference"):
        assert bounds[figure] == "lower"


class Recurrent(nn.Module):
    """Steps through [T, 1, 4] from the state that it is given, or else from its own."""

    def __init__(self, cell, own=None):
        super().__init__()
        self.cell, self.head, self.own = cell(4, 8), nn.Linear(8, 2), own

    def forward(self, steps, *given):
        parts = [*given, self.own, self.own]
        state = tuple(parts[:2]) if "LSTM" in type(self.cell).__name__ else parts[0]
        state = None if parts[0] is None else state
        if isinstance(self.cell, nn.RNNBase):
            _, state = self.cell(steps, state)
        else:
            for x in steps:
                state = self.cell(x, state)
        after = state if isinstance(state, tuple) else (state,)
        return self.head(after[0].reshape(1, 8)), *after[: len(given)]


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_a_state_that_was_frozen_at_export_is_a_finding(cli, tmp_path, cell):
    def frozen(own, steps, *given):
        path = exported(tmp_path, Recurrent(cell, own), torch.zeros(steps, 1, 4), *given)
        return "frozen-state" in [
            x["code"] for x in cli("inspect", path, "--json").json["findings"]
        ]

    h = torch.randn((1, 8) if "Cell" in cell.__name__ else (1, 1, 8))
    assert frozen(None, 1) and frozen(h, 1)
    assert not frozen(None, 3)
    if "LSTM" in cell.__name__:
        assert frozen(h, 1, h + 1) and not frozen(None, 1, h, h + 1)
    else:
        assert not frozen(None, 1, h)


def test_quantised_weights_count_without_their_scales(tmp_path):
    text = """g (float[1, 4] obs) => (float[1, 3] actions) {
        x, step, zero = DynamicQuantizeLinear(obs)  a = MatMulInteger(x, w, zero, w0)
        b = Cast<to = 1>(a)  both = Mul(step, s)  c = Mul(b, both)  d = Add(c, offset)
        full = DequantizeLinear(v, s, w0)  actions = MatMul(d, full)
    }"""
    whole = {"w": np.ones((4, 3), np.int8), "v": np.ones((3, 3), np.int8)}
    path = written(tmp_path, text, **whole, w0=np.zeros(3, np.int8), s=normal(3), offset=normal(3))
    assert figures(path) == (12 + 3 + 9, 12 + 9, {})


def test_what_the_graph_does_not_show_is_marked_as_a_bound(cli, tmp_path):
    text = """g (float[1, 4] obs) => (float[1, 4] actions) {
        a = MatMul(obs, w)  b = Relu(a)  c = Add(b, pattern)  actions = MatMul(c, w)
    }"""
    path = written(tmp_path, text, w=normal(4, 4), pattern=normal(4))
    params, macs, bounds = figures(path)
    assert (params, macs, bounds["params.total"], "macs.total" in bounds) == (
        16,
        32,
        "lower",
        False,
    )
    assert "pattern (4 values)" in cli("inspect", path, columns=200).out

    text = """g (float[1, 4] obs) => (float[1, 4] actions) {
        a = MatMul(obs, w)
        actions = Loop(turns, go, a) <body = turn (int64 i, bool on, float[1, 4] x)
            => (bool still, float[1, 4] y) { still = Identity(on)  y = MatMul(x, v) }>
    }"""
    path = written(tmp_path, text, w=normal(4, 4), v=normal(4, 4, seed=1), turns=3, go=True)
    assert figures(path) == (32, 16, {"macs.total": "lower", "macs.inference": "lower"})


def test_a_scan_counts_with_all_its_rounds(tmp_path):
    text = """g (float[N, 4] obs) => (float[N, 4] actions) {
        a = MatMul(obs, w)
        actions, each = Scan(a, gains) <num_scan_inputs = 1, scan_output_axes = [1],
            body = turn (float[N, 4] x, float gain) => (float[N, 4] y, float[N, 4] z) {
                z = MatMul(x, v)  y = Mul(z, gain) }>
    }"""
    path = written(tmp_path, text, w=normal(4, 4), v=normal(4, 4, seed=1), gains=normal(3))
    assert figures(path) == (32, 16 + 3 * 16, {})
    report = rlzoo.diagnose(rlzoo.load(path), normal(20, 4))
    assert [layer.units for layer in report.layers] == [4]


def test_a_graph_that_cannot_run_is_still_counted(cli, tmp_path):
    text = """g (float[1, 4] obs) => (float[1, 3] actions) {
        a = MatMul(obs, w)  actions = mine.Spike(a)
    }"""
    path = written(tmp_path, text, w=normal(4, 3))
    shown = cli("inspect", path, "--json").json
    assert (shown["params"]["total"], shown["macs"]["total"]) == (12, 12)
    assert shown["bounds"]["macs.total"] == "lower"
    assert "Spike" in cli("forward", path, status=2, columns=400).err


def test_a_weight_that_is_not_finite_is_named(cli, tmp_path):
    text = "g (float[1, 2] obs) => (float[1, 2] actions) { actions = MatMul(obs, w) }"
    path = written(tmp_path, text, w=np.float32([[1, 2], [3, np.nan]]))
    assert [x["code"] for x in cli("inspect", path, "--json").json["findings"]] == ["non-finite"]
    with pytest.raises(rlzoo.RlzooError, match="NaN or infinite in 1 of its 4"):
        rlzoo.Actor(rlzoo.load(path))


def test_a_free_std_counts_whatever_it_is_called(tmp_path):
    text = """g (float[1, 3] obs) => (float[1, 2] mu, float[1, 2] log_std) {
        mu = MatMul(obs, c0)  a = Mul(mu, c1)  log_std = Add(a, c2)
    }"""
    path = written(tmp_path, text, c0=normal(3, 2), c1=np.zeros((), np.float32), c2=normal(2))
    assert figures(path) == (3 * 2 + 2, 3 * 2, {})
