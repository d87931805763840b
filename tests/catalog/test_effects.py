"""What each option declares about its effect, against building the model with another value."""

import contextlib
from dataclasses import replace

import pytest
import torch

from rlzoo import RlzooError
from rlzoo.build import Plan
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.spaces.parse import read_space
from tests.support import shaken

MIXED = "Dict(image=4x4x2, n=discrete:2, x=2)"
FILTERS = {"encoder.filters": [[2, 3, 1]]}
BASES = [
    ("3", "2", {}),
    ("discrete:3", "box:2", {"encoder.hiddens": [], "neck.hiddens": [3], "neck.block": "bro"}),
    ("3", "multibinary:2", {"shared": False, "core.kind": "lstm", "core.prev_reward": True}),
    ("3", "box:2", {"head.final_linear": False, "head.log_std": "free", "encoder.bias": False}),
    ("3", "box:2", {"head.kind": "squashed", "head.log_std": "sde", "critic.projection": 3}),
    (
        "3",
        "2",
        {"head.kind": "iqn", "head.noisy": True, "head.dueling": True, "core.kind": "gtrxl"},
    ),
    ("3", "2", {"head.kind": "c51", "encoder.normalize": True, "encoder.output_size": 3}),
    (MIXED, "2", {"encoder.kind": "conv", "encoder.hiddens": [], **FILTERS}),
    ("4x4", "2", {"encoder.kind": "impala", "encoder.channels": [2], "encoder.norm": True}),
    (MIXED, "2", {"encoder.kind": "multi-stream", "encoder.stream_hiddens": [3], **FILTERS}),
    ("3", "2", {"encoder.kind": "multi-stream", "encoder.stream_hiddens": []}),
]
# By how a key ends; every other option is a switch or a number.
OTHER = {
    "activation": "softsign",
    "init": "constant(0.3)",
    "hiddens": [2, 2],
    "block": "simba",
    "log_std_init": -1.0,
    "log_std": "sde-shared",
    "bound": "tanh",
    "flatten": "chw",
    "layout": "chw",
    "preset": "drq",
    "padding": "valid",
    "filters": [[2, 2, 1]],
    "channels": [3],
    "scaled": [],
    "images": ["image"],
    "either_layout": [],
    "epsilon": 0.5,
}


def another(key, value):
    if ending := max((e for e in OTHER if key.endswith(e)), key=len, default=None):
        return OTHER[ending]
    return not value if isinstance(value, bool) else (value or 1) * 2


def outputs(model):
    return model.eval()(model.example_inputs(2, 3), None, None)[0]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize(("obs", "act", "base"), BASES)
def test_an_option_changes_no_more_than_it_declares(obs, act, base):
    base = {"encoder.hiddens": [3], "core.size": 4, "core.memory": 2} | base
    plan = Plan("m", "policy", read_space(obs, "obs"), read_space(act, "act"), [base])
    model = plan.build(0)
    start, trained = model.state_dict(), shaken(plan.build(0))
    idle = harmless = 0
    for key, value in resolve(FACTORIES["policy"], [base], {}).values().items():
        other = None
        with contextlib.suppress(RlzooError):
            if not key.endswith("kind"):
                other = replace(plan, inherited=[base | {key: another(key, value)}]).build(0)
        if other is None:
            continue
        if key not in model.options:
            assert same(other.state_dict(), start) and same(outputs(other), outputs(model)), key
            idle += 1
        shapes = [{n: x.shape for n, x in m.state_dict().items()} for m in (model, other)]
        alike = all(
            other.recipe.behaviour.get(k, v) == v for k, v in model.recipe.behaviour.items()
        )
        if alike and shapes[0] == shapes[1]:
            other.load_state_dict(trained.state_dict())
            assert same(outputs(other), outputs(trained)), key
            harmless += 1
    assert 10 < idle < harmless
