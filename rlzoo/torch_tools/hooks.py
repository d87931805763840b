"""Watching the layers of a network while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


@contextmanager
def watching(
    network: nn.Module,
    enter: Callable[[str], object] = lambda name: None,
    leave: Callable[[str, Any], object] = lambda name, result: None,
) -> Iterator[None]:
    """Call `enter(name)` before each layer runs, and `leave(name, result)` after it.

    The network's own name is "". A TorchScript module is seen, but the layers inside it are not.
    """
    names = {module: name for name, module in network.named_modules()}
    scripted = {module for module in names if isinstance(module, torch.jit.ScriptModule)}

    def before(module: nn.Module, arguments: Any) -> None:
        enter(names[module])

    def after(module: nn.Module, arguments: Any, result: Any) -> None:
        leave(names[module], result)

    def if_scripted(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda module, *rest: hook(module, *rest) if module in scripted else None

    with ExitStack() as hooks:
        for module in names.keys() - scripted:
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        if scripted:
            # They refuse hooks of their own, but those that torch keeps for all modules reach them.
            hooks.enter_context(register_module_forward_pre_hook(if_scripted(before)))
            hooks.enter_context(register_module_forward_hook(if_scripted(after)))
        yield
