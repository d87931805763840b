"""Random values lie in their space, and span it."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given

from rlzoo.spaces.leaves import Leaf, sample_leaf
from tests.support import ANY_LEAF

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LARGEST = np.finfo(np.float32).max


def draws(space, count=4000):
    values = sample_leaf(Leaf((), space), (count,), np.random.default_rng(0))
    assert values.dtype == space.dtype and space.contains(values[0, ...])
    return values.astype(np.float64)


@given(ANY_LEAF)
def test_values_lie_in_the_space(space):
    low, high = Leaf((), space).bounds
    values = draws(space, 20)
    assert ((low <= values) & (values <= high) & np.isfinite(values)).all()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (9000, 11000, np.float32),
        (0, 11000, np.float32),
        (-1e12, 1e12, np.float64),
        (-60000, 60000, np.float16),
        (0, 65535, np.uint16),
        (-32768, 32767, np.int16),
        (10**6, 10**9, np.int64),
    ],
)
def test_bounded_entries_are_uniform(low, high, dtype):
    shares = np.linspace(0, 1, 5)
    quantiles = np.quantile(draws(Box(low, high, (1,), dtype)), shares)
    assert (quantiles - low) / (high - low) == pytest.approx(shares, abs=0.03)


def test_each_entry_follows_its_own_bounds():
    low = np.float32([-np.inf, -LARGEST, 0, 20000, -np.inf, 5, 3])
    high = np.float32([np.inf, LARGEST, np.inf, LARGEST, -300, 7, 3])
    values, half = draws(Box(low, high)), np.sqrt(2 / np.pi)
    means = [0, 0, half, 20000 * (1 + half), -300 * (1 + half), 6, 3]
    assert values.mean(0) == pytest.approx(means, rel=0.03, abs=0.05)
    assert values[:, :2].std(0) == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("space", "span"),
    [
        (Box(-np.inf, np.inf, (1,), np.int32), (-255, 255)),
        (Box(0, np.inf, (1,), np.int64), (0, 255)),
        (Box(-np.inf, -400, (1,), np.int64), (-800, -400)),
        (Box(0, 2**64 - 1, (1,), np.uint64), (0, 255)),
    ],
)
def test_the_largest_integer_stands_for_no_bound(space, span):
    values = draws(space)
    assert (values.min(), values.max()) == span
