"""torchinfo as a second count where it is right, and the causes that are given where it is not."""

import copy

import pytest
import torch
import torchinfo
from torch import nn
from torch.distributions import Categorical
from torch.nn.utils import prune

import rlzoo
from rlzoo.analysis.torchinfo.comparison import compare_with_torchinfo
from rlzoo.analysis.torchinfo.differences import CAUSES
from tests.support import MODELS, ROOT, SMALL, Calls, plain


def causes(totals):
    assert sum(x.amount for x in totals.differences) == totals.torchinfo - totals.rlzoo
    return {x.code: x.amount for x in totals.differences}


def compared(model, **size):
    return compare_with_torchinfo(model, rlzoo.summarize(model, **size))


@pytest.mark.parametrize("name", MODELS)
def test_it_finds_the_parameters_of_every_model_and_each_gap_in_macs_has_a_cause(name):
    found = compared(rlzoo.create_model(name, options=SMALL.get(name)))
    assert found.params.torchinfo == found.params.rlzoo > 0 and not found.params.differences
    assert not causes(found.macs).keys() & {"unexplained", "estimate", "pass-size", "discarded"}


@pytest.mark.parametrize("name", ["mlp", "vision", "multi-stream", "impala", "sac", "rnd"])
def test_it_finds_the_macs_of_each_dense_and_conv_layer_once_the_biases_are_gone(name):
    model = rlzoo.create_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.bias = None
    theirs = torchinfo.summary(model, input_data=[model.example_inputs(1, 1)], verbose=0)
    names = {layer: name for name, layer in model.named_modules()}
    by_layer = {names[x.module]: x.macs for x in theirs.summary_list if x.is_leaf_layer and x.macs}
    assert by_layer == {x.name: x.macs for x in rlzoo.summarize(model).layers if x.macs}


def dense(inputs=4, outputs=2):
    return nn.Linear(inputs, outputs, bias=False)


def tied():
    first, second = dense(4, 4), dense(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), dense())


def with_target():
    network = nn.Module()
    network.q = dense()
    network.q_target, network.forward = copy.deepcopy(network.q), lambda x: network.q(x)
    return network


def upsampling(x, conv, out):
    return out(conv(x[:, None]).flatten(1))


NETWORKS = {
    "plain": (dense, {}, {}),
    "bias": (lambda: nn.Linear(4, 2), {}, {"biases": 2}),
    "norm": (lambda: nn.Sequential(nn.LayerNorm(4), dense()), {}, {"no-product": 8}),
    "tied": (tied, {"tied-weights": 16}, {}),
    "target": (with_target, {"target-networks": 8}, {}),
    "pruned": (
        lambda: prune.l1_unstructured(dense(), "weight", 3),
        {"pruned-weights": -3},
        {"pruned-weights": -3},
    ),
    "quantised": (
        lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(dense())),
        {"packed-weights": -8},
        {"functional": -8},
    ),
    "scripted": (
        lambda: torch.jit.script(nn.Sequential(dense())),
        {"containers": 8},
        {"torchscript": -8},
    ),
    "functional": (lambda: Calls(lambda x, a: x @ a.weight.T, dense()), {}, {"functional": -8}),
    "tokens": (
        lambda: Calls(lambda x, a: a(x[..., None]).sum(1), dense(1, 2)),
        {},
        {"leading-axes": -(4 - 1) * 2},
    ),
    "cell": (
        lambda: Calls(lambda x, cell: cell(x), nn.GRUCell(4, 2, bias=False)),
        {},
        {"recurrent-cell": (2 - 1) * 3 * 2 * (4 + 2)},
    ),
    "transposed": (
        lambda: Calls(upsampling, nn.ConvTranspose1d(1, 1, 2, 2, bias=False), dense(8)),
        {},
        {"transposed-conv": (8 - 4) * 2},
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(("make", "params", "macs"), NETWORKS.values(), ids=NETWORKS)
def test_each_cause_has_its_amount(make, params, macs):
    found = compared(plain(make()))
    assert (causes(found.params), causes(found.macs)) == (params, macs)


def test_rounds_of_a_loop_noise_scales_and_shared_work():
    fql = rlzoo.create_model("fql", options=SMALL["fql"])
    assert causes(compared(fql).macs)["loop-rounds"] < 0
    rainbow = rlzoo.create_model("rainbow", "4", "2")
    scales = [x for name, x in rainbow.named_parameters() if "weight_" in name]
    assert causes(compared(rainbow).macs)["extra-weights"] == sum(x.numel() for x in scales)
    # Two steps project the keys and values of one more entry than one step does, not twice as many.
    gtrxl = compared(rlzoo.create_model("gtrxl"), seq=2)
    assert causes(gtrxl.macs)["pass-size"] < 0 and "unexplained" not in causes(gtrxl.macs)


def test_a_layer_may_return_what_torchinfo_refuses_and_is_left_as_it_was():
    head = Calls(lambda x, out: Categorical(logits=out(x)), dense())
    others = [Calls(lambda x, result=result: result) for result in (1, {}, None, ())]
    network = Calls(lambda x, head, *rest: [f(x) for f in rest] and head(x).logits, head, *others)
    found = compared(plain(network), batch=5)
    assert found.macs.torchinfo == found.macs.rlzoo == 5 * 8
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())


def test_a_layer_with_a_weight_may_return_a_scalar():
    gain = Calls(lambda x: x.sum())
    gain.weight = nn.Parameter(torch.ones(3))
    network = Calls(lambda x, gain, out: out(x) + 0 * gain(x), gain, dense())
    assert causes(compared(plain(network)).macs) == {"no-product": 3}


def test_the_command_follows_batch_seq_and_depth(cli):
    command = ("inspect", "mlp", "--torchinfo", "--batch", 5, "--seq", 3)
    shown = cli(*command, "--json").json
    macs, table = shown["torchinfo"]["macs"], shown["torchinfo"]["table"]
    assert (macs["rlzoo"], macs["torchinfo"]) == (15 * 67_328, 5 * 67_843)
    assert {x["code"]: x["amount"] for x in macs["differences"]} == {
        "leading-axes": -10 * 67_328,
        "biases": 5 * 515,
    }
    assert "[5, 3, 256]" in table and "Linear" in table
    text = cli(*command, columns=200).out
    assert table in text and "-673,280" in text and macs["differences"][0]["layers"][0] in text
    assert "Linear" not in cli(*command, "--depth", 1, "--json").json["torchinfo"]["table"]


def test_own_code_and_a_saved_model_with_memory(cli, tmp_path):
    rlzoo.save(rlzoo.create_model("gru"), tmp_path / "m.safetensors")
    own = (ROOT / "examples/ppo.py").as_posix() + ":Agent"
    for model in ([tmp_path / "m.safetensors"], [own, "--obs", 4, "--act", 2]):
        shown = cli("inspect", *model, "--torchinfo", "--json").json
        assert shown["torchinfo"]["params"]["torchinfo"] == shown["params"]["total"]


def test_what_it_cannot_show_is_refused(cli, tmp_path):
    from tests.onnx_model.graphs import small

    torch.save({"gain": torch.ones(3, 2, 5)}, tmp_path / "bare.pt")
    for arguments, cause in [
        ([small(tmp_path)[0]], "cannot be shown by torchinfo"),
        ([tmp_path / "bare.pt"], "--torchinfo has no network"),
        (["mlp", "--batch", 10**6, "--seq", 10**5], "smaller --batch or --seq"),
    ]:
        ran = cli("inspect", *arguments, "--torchinfo", status=2)
        assert cause in ran.err and not ran.out


def test_every_cause_is_documented():
    page = (ROOT / "docs/inspect.md").read_text("utf-8")
    assert all(f"`{code}`" in page for code in CAUSES)
