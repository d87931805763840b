"""Methods that explore with NumPy's or Python's generator, whose samples rlzoo cannot replace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.vocabulary import EPSILON, EXPLORATION, NOISE, meaning, opens_with, says, says_only

# Seeds after which the first sample of Python's, and of NumPy's, is within 0.001 of that end.
_HIGH, _LOW = (2172, 1989), (1514, 1146)
# Words that fill NumPy's generator, for a high and for a low first sample, in two versions. Each
# row gives two uniform samples on the unit circle, which its polar method turns into normal samples
# of all but zero.
_QUIET = (
    (
        (0xF1833671, 0xD965D38E, 0x1435B1F8, 0xC6351EA3),
        (0x77DED9CF, 0x3BCF2CEC, 0x3E22A565, 0xB25744A9),
    ),
    (
        (0x726ACDD1, 0x4EE6F595, 0x1435B1F8, 0xC6351EA3),
        (0xF437226F, 0xBC2E463E, 0x3E22A565, 0xB25744A9),
    ),
)
_STATE_WORDS = 624
_WITH_EPSILON = meaning("threshold rate greedy now t")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def seeded(
    call: MethodCall, other_seed: bool = False, *, noisy: bool = False
) -> Iterator[Callable[[], bool]]:
    """Seed both generators so that the call is greedy. Unless `noisy`, NumPy's normal noise is 0.

    Yields a function that says whether either generator has been used since.
    """
    python, numpy = _LOW if call.explores_on_high_samples else _HIGH
    random.seed(python + other_seed)
    if noisy:
        np.random.seed(numpy + other_seed)
    else:
        words = np.array(_QUIET[call.explores_on_high_samples][other_seed], np.uint32)
        np.random.set_state(("MT19937", np.resize(words, _STATE_WORDS), 0, 0, 0.0))
    start = _position()
    yield lambda: _position() != start


@contextmanager
def greedy(call: MethodCall) -> Iterator[None]:
    """Keep the call from exploring, and restore the generators afterwards."""
    with generators_restored(), seeded(call):
        yield


def _position() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate()[1][-1], state[2]


def holds_generator(network: nn.Module) -> bool:
    return any(isinstance(value, _GENERATORS) for value in attributes(network).values())


def without_exploration(
    network: nn.Module, call: MethodCall, noise_too: bool
) -> Iterator[MethodCall]:
    """The call with its object's epsilon and noise at 0, and then with an epsilon of 1.

    In some code, epsilon is the chance of the greedy action.
    """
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
    yield replace(
        call, settings=quiet | dict.fromkeys(epsilons, 1.0), explores_on_high_samples=True
    )


def _is_epsilon(name: str) -> bool:
    return says_only(name, EPSILON, _WITH_EPSILON) or opens_with(name, EXPLORATION)


def _is_noise(name: str) -> bool:
    return says(name, NOISE) or says_only(name, meaning("sigma var"))
