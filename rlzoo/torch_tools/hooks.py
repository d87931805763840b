"""Watching the layers of a network while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def watching(
    network: nn.Module,
    enter: Callable[[str], object] = lambda name: None,
    leave: Callable[[str, Any], object] = lambda name, result: None,
) -> Iterator[None]:
    """Call `enter(name)` before each layer runs, and `leave(name, result)` after it.

    The network's own name is "". TorchScript modules take no hooks, and go unseen.
    """
    names = {module: name for name, module in network.named_modules()}

    def before(module: nn.Module, arguments: Any) -> None:
        enter(names[module])

    def after(module: nn.Module, arguments: Any, result: Any) -> None:
        leave(names[module], result)

    with ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
        yield


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it does more than its `forward`. torch has no public way to ask."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
