"""The table that `inspect` prints."""

import pytest
from torch import nn

import rlzoo
from rlzoo.analysis.outline import outline, settings_of
from tests.support import Calls, plain


def table(cli, *arguments):
    return cli("inspect", *arguments).out.split("\n\n")[1].splitlines()[1:]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("nature-cnn", "convs.0 Conv2d 8x8 stride 4, 4 to 32"),
        ("lstm", "cells.0 LSTMCell 25 to 256"),
        ("impala", "MaxPool2d 3x3 stride 2 pad 1"),
        ("multi-stream", "obs.state"),
        ("sac", "Linear 23 to 256"),
        ("gtrxl", "WindowAttention 2 heads of 32"),
    ],
)
def test_it_shows_settings_and_no_containers_in_80_columns(cli, name, row):
    lines = table(cli, name)
    assert any(row in line for line in lines) and max(map(len, lines)) <= 80
    assert {"ModuleList", "Stack", "Sequential"}.isdisjoint(" ".join(lines).split())


def test_depth_counts_the_levels_that_are_shown(cli):
    for depth in (1, 2, 3):
        indents = {len(line) - len(line.lstrip()) for line in table(cli, "sac", "--depth", depth)}
        assert indents == set(range(0, 2 * depth, 2))


@pytest.mark.parametrize("name", ["impala-lstm", "multi-stream", "sac", "gtrxl", "icm"])
def test_folding_loses_no_layer_and_no_count(name):
    model = rlzoo.create_model(name)
    summary = rlzoo.summarize(model)
    rows = outline(model, summary.layers)
    assert sum(row.layer.params for row in rows) == summary.params.total
    assert sum(row.macs for row in rows if row.level == 0) == summary.macs.total
    childless = {name for name, module in model.named_modules() if not list(module.children())}
    assert childless <= {row.layer.name for row in rows}
    assert all(row.layer.name.endswith(row.name) for row in rows)


def test_a_users_own_classes_keep_their_rows():
    class Block(nn.Sequential):
        def extra_repr(self):
            return "mine"

    model = plain(Calls(lambda x, m: m(x), Block(nn.Linear(4, 2))))
    rows = outline(model, rlzoo.summarize(model).layers)
    assert [(row.level, row.name, row.type, row.settings) for row in rows] == [
        (0, "module", "Calls", []),
        (1, "parts.0", "Block", ["mine"]),
        (2, "0", "Linear", ["4 to 2"]),
    ]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (nn.Conv2d(4, 8, (1, 5), (1, 2), (0, 2)), "1x5 stride 1x2 pad 0x2, 4 to 8"),
        (
            nn.Conv1d(4, 8, 3, dilation=2, groups=2, bias=False),
            "3 dilation 2, 4 to 8, groups 2, no bias",
        ),
        (nn.AvgPool2d(2), "2x2 stride 2"),
        (nn.ZeroPad2d((1, 2, 3, 4)), "rows 3+4, columns 1+2"),
        (nn.LSTM(3, 5, 2, bidirectional=True), "3 to 5, 2 layers, both ways"),
        (nn.MultiheadAttention(8, 2), "2 heads of 4"),
        (nn.ReLU(inplace=True), ""),
        (nn.Softmax(-1), "dim=-1"),
    ],
)
def test_settings(layer, text):
    assert ", ".join(settings_of(layer)) == text
