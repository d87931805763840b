"""Running a module in another mode, and leaving it as it was."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn
from torch.distributions import Distribution

from rlzoo.blame import user_code
from rlzoo.errors import RlzooError, first_line
from rlzoo.guard.scope import guard
from rlzoo.torch_tools.private import distributions_validate, dynamo_is_imported
from rlzoo.torch_tools.tensors import float_reference

Setting = Callable[[], AbstractContextManager[object]]


def process_wide(setting: Setting) -> Setting:
    """Share a setting between threads: the first block to start makes it, the last undoes it.

    Otherwise the second of two overlapping blocks would restore the first one's change for good.
    """
    lock, undo, blocks = threading.Lock(), ExitStack(), 0

    @functools.wraps(setting)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal blocks
        with lock:
            if not blocks:
                undo.enter_context(setting())
            blocks += 1
        try:
            yield
        finally:
            with lock:
                blocks -= 1
                if not blocks:
                    undo.close()

    return shared


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Train or eval mode for the block; afterwards each submodule has its own mode back."""
    before = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    module.train(training)
    try:
        yield
    finally:
        for part, was_training in before:
            part.training = was_training


@process_wide
@contextmanager
def without_validation() -> Iterator[None]:
    """torch.distributions reads no tensor's values in the block."""
    before = distributions_validate()
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@process_wide
def eagerly() -> AbstractContextManager[object]:
    """Parts that a user compiled run as written. Without dynamo loaded there are none."""
    return torch.compiler.set_stance("force_eager") if dynamo_is_imported() else nullcontext()


def guarded_step() -> AbstractContextManager[object]:
    """The guard, around a user's code in a forward pass. torch.compile cannot trace through it."""
    return nullcontext() if torch.compiler.is_dynamo_compiling() else guard


@contextmanager
def running(name: str) -> Iterator[None]:
    """Guard the user's files, and report a failure by their line or else by `name`."""
    try:
        with guard, user_code():
            yield
    except RlzooError:
        raise
    except Exception as error:
        raise RlzooError(f"{name} fails on these spaces: {first_line(error)}") from error


@contextmanager
def probing(module: nn.Module, name: str) -> Iterator[None]:
    """Run the module in eval mode without gradients, and report any failure as `running` does."""
    # Distributions validate by reading values, and the meta device has none.
    lenient = without_validation() if float_reference(module).is_meta else nullcontext()
    with running(name), in_mode(module, training=False), torch.no_grad(), lenient, eagerly():
        yield
