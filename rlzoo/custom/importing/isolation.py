"""Keeping a user's code from changing the process that runs it."""

import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from rlzoo.blame import CODE_SUFFIXES, is_installed
from rlzoo.errors import shorten
from rlzoo.guard.callers import guarded_caller
from rlzoo.guard.reports import SWITCH, is_off, stop
from rlzoo.guard.scope import reporting

#: Seconds after which a slow import says where it is, and between later reports.
PATIENCE = 3.0

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (os.getcwd, os.chdir),
    (lambda: sys.excepthook, lambda hook: setattr(sys, "excepthook", hook)),
]


@contextmanager
def contained(program: str) -> Iterator[None]:
    """The block has an empty command line, prints on stderr, and leaves torch set as it was."""
    before = [read() for read, _ in _SETTINGS]
    argv, sys.argv = sys.argv, [program]
    try:
        with (
            redirect_stdout(sys.stderr),
            redirect_stderr(sys.stderr),
            reporting(),
            without_training(),
        ):
            yield
    finally:
        sys.argv = argv
        for (read, write), value in zip(_SETTINGS, before, strict=True):
            if read() != value:
                write(value)


@contextmanager
def without_training() -> Iterator[None]:
    """Stop the user's code before an optimiser's first step, or when it takes gradients again."""
    with register_optimizer_step_pre_hook(_refuse_training), _OneGradient():
        yield


def _refuse_training(*_: object) -> None:
    if not is_off() and (caller := guarded_caller()):
        way_out = (
            "Name a class or function that only builds the network, and give it --weights FILE. "
            f"To let it train, set {SWITCH}=off in the environment."
        )
        stop(caller, "train", way_out)


class _OneGradient(TorchFunctionMode):
    """One backward pass may only test the network. A second is a loop that trains by hand."""

    taken = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            if self.taken:
                _refuse_training()
            self.taken = True
        return func(*args, **kwargs or {})


@contextmanager
def generators_restored() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), _numpy_and_random_restored():
        yield


@contextmanager
def reseeding_undone(*, may_seed: bool) -> Iterator[None]:
    """Restore any generator that the block seeds. Sampling advances the others as usual.

    NumPy's and Python's keep no trace of being seeded, so they go back whenever it `may_seed`.
    """
    before = torch.get_rng_state()
    # The state starts with the last seed, which sampling does not read. Changing that shows even a
    # block that seeds with the very number that the process used.
    marked = before.clone()
    marked[6] ^= 1
    torch.set_rng_state(marked)
    mark = torch.initial_seed()
    try:
        with ExitStack() as stack:
            if may_seed:
                stack.enter_context(_numpy_and_random_restored())
            yield
    finally:
        after = torch.get_rng_state()
        after[6] ^= 1
        torch.set_rng_state(after if torch.initial_seed() == mark else before)


@contextmanager
def _numpy_and_random_restored() -> Iterator[None]:
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@contextmanager
def watched() -> Iterator[None]:
    """While the block is slow, say on stderr which top-level line of the user's is running."""
    done, thread, stream = threading.Event(), threading.get_ident(), sys.stderr
    outside = len(traceback.extract_stack()) - 2

    def report() -> None:
        said: list[traceback.FrameSummary] = []
        while not done.wait(PATIENCE):
            stack = traceback.extract_stack(sys._current_frames().get(thread))[outside:]
            tops = [f for f in stack if f.name == "<module>" and f.filename.endswith(CODE_SUFFIXES)]
            own = [frame for frame in tops if not is_installed(Path(frame.filename))]
            if own and (now := own[-1]) not in said and len(said) < 5:
                said.append(now)
                print(
                    f"still importing {now.filename}, at line {now.lineno}: {shorten(now.line)}\n"
                    "If that is training, stop with Ctrl-C and put it under a main guard.",
                    file=stream,
                    flush=True,
                )

    watcher = threading.Thread(target=report, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
