import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlzoo import RlzooError, create_model
from rlzoo.build import plan_model
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.listing import describe_options
from rlzoo.catalog.options.settings import resolve
from rlzoo.catalog.options.values import parse_settings, parse_value
from tests.support import CATALOG, MODELS, count


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("128", 128),
        ("1e-3", 0.001),
        ("1/255", 1 / 255),
        ("true", True),
        ("False", False),
        ("tanh", "tanh"),
        ('"64"', "64"),
        ("64,64", [64, 64]),
        ("", []),
        ("[[32,8,4,valid],[64,(4,3),2]]", [[32, 8, 4, "valid"], [64, [4, 3], 2]]),
        ("orthogonal(gain=2)", "orthogonal(gain=2)"),
        ("last-valid", "last-valid"),
        ("net.py:make", "net.py:make"),
    ],
)
def test_values_as_typed(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("lstm", {"core.sise": 8}, "Did you mean core.size"),
        ("lstm", {"core.size": 0}, "greater than or equal to 1"),
        ("lstm", {"core.size": True}, "integer"),
        ("lstm", {"core.kind": "rnn"}, "unknown core.kind"),
        ("mlp", {"encoder.activation": "rleu"}, "Did you mean relu"),
        ("mlp", {"encoder.output_size": 0}, "encoder.output_size"),
        ("mlp", {"encoder.init": "orthogonal(std=1)"}, r"orthogonal\(gain\)"),
        ("mlp", {"encoder.bias_init": "xavier_uniform"}, "cannot fill"),
        ("temperature", {"head.temperature": 0}, "head.temperature"),
        ("cnn", {"encoder.filters": [[8, 3, 1, "full"]]}, "padding is same"),
        ("vision", {"encoder.filters": [[8, 8, 4], [8, 30, 1]]}, "filter 2 .* does not fit"),
        ("mlp", {"encoder.filters": [[8, 3, 1]]}, "no effect"),
        ("mlp", {"core.size": 8}, "no effect"),
        ("mlp", {"encoder.bias": False, "encoder.bias_init": "zeros"}, "no effect"),
        ("mlp", {"head.log_std": "free"}, "needs a Box action"),
        ("lstm", {"encoder.activation": "tanh"}, "Did you mean neck.activation"),
        ("lstm", {"core.bias": False, "core.bias_init": "zeros"}, "no effect"),
        ("dqn", {"shared": False}, "no effect"),
        ("sac", {"head.temperature": 2}, "no effect"),
        ("vision", {"encoder.filters": [[8, 3, 1]], "encoder.preset": "drq"}, "no effect"),
    ],
)
def test_refusals(name, options, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model(name, options=options)


def test_python_values_are_taken():
    options = {"encoder": {"hiddens": (np.int64(8), 8), "activation": torch.nn.GELU}}
    model = create_model("MLP", options=options | {"encoder.init": torch.nn.init.zeros_})
    assert count(model) == 5 * 8 + 9 * 8 + 9 * 3
    assert isinstance(model.encoder.dense[1], torch.nn.GELU)
    assert not model.encoder.dense[0].weight.any()


def test_another_kind_keeps_the_sizes_of_a_core_but_not_of_an_encoder():
    assert create_model("nature-cnn-lstm", options={"core.kind": "gru"}).options["core.size"] == 128
    model = create_model("mlp-lstm", "10x10x3", options={"encoder.kind": "conv"})
    assert (model.options["encoder.hiddens"], model.options["encoder.activation"]) == ([], "relu")


@pytest.mark.parametrize("name", MODELS)
def test_entries_hold_no_key_that_would_be_dropped(name):
    entry = CATALOG.get(name)
    *_, options, extra = layers = entry.layers(image="x" in entry.obs)
    own = options if "encoder.kind" not in extra else {}
    assert resolve(FACTORIES[entry.factory], layers[:-2], own | extra).values()
    assert all(option.description for option in describe_options(entry.factory, layers, {}))


def test_a_listed_range_is_not_rounded():
    entry = CATALOG.get("tdmpc2-1m")
    allowed = {o.key: o.allowed for o in describe_options(entry.factory, entry.layers(False), {})}
    assert (allowed["dropout"], allowed["bins"]) == ("0 to 0.99", "2 to 100,000")


@pytest.mark.parametrize("name", ["lstm", "dqn", "sac", "icm", "multi-stream"])
def test_the_options_that_a_model_reports_build_it_again(name):
    model = create_model(name)
    assert create_model(name, options=model.options).options == model.options


_KEYS = sorted(
    {o.key for e in CATALOG for o in describe_options(e.factory, e.layers(True), {})}
    | {"", "core", "a.b.c"}
)
_VALUES = st.sampled_from(
    [
        *(
            "0",
            "1",
            "3",
            "-1",
            "0.5",
            "1e400",
            "nan",
            "true",
            "false",
            "none",
            "",
            "[]",
            "[[]]",
            "4,4",
            "{a=1}",
        ),
        *(
            "lstm",
            "gtrxl",
            "mingru",
            "conv",
            "impala",
            "multi-stream",
            "q",
            "c51",
            "iqn",
            "squashed",
            "value",
        ),
        *(
            "simba",
            "bro",
            "free",
            "sde",
            "tanh",
            "mean",
            "chw",
            "valid",
            "encoder",
            "input",
            "image",
            "obs",
        ),
        *(
            "prelu",
            "softmax",
            "hardtanh(1,0)",
            "uniform(2,1)",
            "eye",
            "dirac",
            "normal(0,-1)",
            "sparse(9)",
        ),
        *("[[4,3,9,5]]", "[[4,[1,9],2,valid]]", "1979-05-27", "9" * 30, "[" * 500, "x.py:f"),
    ]
) | st.text(max_size=8)


@settings(max_examples=1500)
@given(
    st.sampled_from(["mlp", "lstm", "vision", "multi-stream", "dqn", "sac", "gtrxl", "icm"]),
    st.lists(st.builds("{}={}".format, st.sampled_from(_KEYS), _VALUES), min_size=1, max_size=2),
)
def test_any_setting_is_refused_at_build_or_runs(name, given_settings):
    model = None
    with contextlib.suppress(RlzooError):
        options = parse_settings(given_settings)
        model = plan_model(
            CATALOG.get(name), "Dict(image=10x10x2, n=discrete:3)", None, options
        ).build(0)
    if model is not None:
        outputs, _ = model(model.example_inputs(2, 2), model.initial_state(2), None)
        assert all(value.shape[:2] == (2, 2) for value in outputs.values())
