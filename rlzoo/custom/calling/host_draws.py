"""Methods that explore with NumPy's or Python's generator, whose draws rlzoo cannot replace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.call import Call
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.vocabulary import EPSILON, EXPLORATION, NOISE, meaning, opens_with, says, says_only

# Seeds after which the first draw of Python's, and of NumPy's, is within 0.001 of that end.
_HIGH, _LOW = (2172, 1989), (1514, 1146)
_WITH_EPSILON = meaning("threshold rate greedy now t")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def seeded(call: Call, other_draws: bool = False) -> Iterator[Callable[[], bool]]:
    """Seeds both generators so that the call is greedy. The function says whether it has drawn."""
    python, numpy = _LOW if call.explores_on_high_draws else _HIGH
    random.seed(python + other_draws)
    np.random.seed(numpy + other_draws)
    start = _position()
    yield lambda: _position() != start


@contextmanager
def greedy(call: Call) -> Iterator[None]:
    """For the block the call does not explore. Afterwards the generators are as they were."""
    with generators_restored(), seeded(call):
        yield


def _position() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate()[1][-1], state[2]


def holds_generator(network: nn.Module) -> bool:
    return any(isinstance(value, _GENERATORS) for value in attributes(network).values())


def without_exploration(network: nn.Module, call: Call, noise_too: bool) -> Iterator[Call]:
    """The call with its object's epsilon and noise at 0; then for an epsilon that means greed."""
    place = call.path.rpartition(".")[0]
    # An epsilon below 0.01 keeps a division from failing, or explores too seldom to matter.
    numbers = [
        key
        for key, value in attributes(network).items()
        if key[0] == place and type(value) in (int, float, np.float64) and value >= 0.01
    ]
    epsilons = [key for key in numbers if _is_epsilon(key[1])]
    quiet = {key: 0.0 for key in numbers if noise_too and _is_noise(key[1])}
    if epsilons or quiet:
        yield replace(call, settings=quiet | dict.fromkeys(epsilons, 0.0))
    yield replace(call, settings=quiet | dict.fromkeys(epsilons, 1.0), explores_on_high_draws=True)


def _is_epsilon(name: str) -> bool:
    return says_only(name, EPSILON, _WITH_EPSILON) or opens_with(name, EXPLORATION)


def _is_noise(name: str) -> bool:
    return says(name, NOISE) or says_only(name, meaning("sigma var"))
