"""Which policies the default suite traces in every form. A trace takes seconds."""

import pytest

from tests.support import POLICIES

FORMS = (".onnx", ".pt2", "back end")
#: Other sizes or orders of what the remaining policies hold, as test_export.py checks.
VARIANTS = (
    *("mlp", "cnn", "lstm", "mlp-lstm", "actor-critic", "temperature", "nature-cnn"),
    *("nature-cnn-lstm", "sb3-mlp", "sb3-lstm", "sb3-multi-input", "impoola", "impala-lstm"),
    *("rsl-rl-recurrent", "dqn", "dueling-dqn", "c51", "sac", "td3", "fast-td3", "tqc", "simba"),
    "bro",
)


def marks(name, form):
    """A variant is traced in one of the forms, and in the others only with --exhaustive."""
    own = name not in VARIANTS or FORMS[VARIANTS.index(name) % len(FORMS)] == form
    return [] if own else [pytest.mark.exhaustive]


def traced(*forms):
    return [pytest.param(n, form, marks=marks(n, form)) for n in POLICIES for form in forms]
