"""Treating a plain object that holds networks as a module, and finding target networks."""

import copy
from typing import Any

from torch import nn

from rlzoo.errors import RlzooError
from rlzoo.torch_tools.private import uncompiled
from rlzoo.torch_tools.targets import target_networks

_DEEPEST = 2


class ObjectAsModule(nn.Module):
    """An agent that is no nn.Module, with its networks and parameters registered as parts."""

    def __init__(self, agent: object, depth: int = 0) -> None:
        super().__init__()
        self.held = agent
        for name, value in getattr(agent, "__dict__", {}).items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            elif (part := _as_module(value, depth)) is not None:
                # Not add_module, which refuses names such as `train` that a Module has itself.
                self.add_module(f"{name}_" if hasattr(self, name) else name, part)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ObjectAsModule":
        """The networks are copied; optimisers, replay buffers and environments are shared."""
        agent = copy.copy(self.held)
        for name, value in vars(self.held).items():
            if isinstance(part := getattr(self, name, None), ObjectAsModule):
                setattr(agent, name, copy.deepcopy(part, memo).held)
            elif isinstance(part, nn.Module | nn.Parameter):
                setattr(agent, name, copy.deepcopy(value, memo))
        twin = memo[id(self)] = ObjectAsModule(agent)
        twin.training = self.training
        return twin


def as_module(network: object, name: str) -> nn.Module:
    if isinstance(network, nn.Module):
        # What torch.compile wrapped: the back ends compile for themselves.
        return uncompiled(network)
    if next((holder := ObjectAsModule(network)).parameters(), None) is None:
        raise RlzooError(
            f"{name} is a {type(network).__name__}: not an nn.Module, an rlzoo.Model, or an "
            "object that holds networks in its attributes."
        )
    return holder


def _as_module(value: Any, depth: int) -> nn.Module | None:
    if isinstance(value, nn.Module):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(v, nn.Module) for v in value):
        return nn.ModuleList(value)
    if isinstance(value, dict) and value and all(isinstance(v, nn.Module) for v in value.values()):
        return nn.ModuleDict({str(key).replace(".", "_"): part for key, part in value.items()})
    if depth < _DEEPEST and is_users(value) and hasattr(value, "__dict__") and not callable(value):
        holder = ObjectAsModule(value, depth + 1)
        return holder if next(holder.children(), None) is not None else None
    return None


def is_users(value: object) -> bool:
    library = type(value).__module__.partition(".")[0]
    return library not in ("torch", "numpy", "gymnasium", "builtins", "rlzoo")


def owner(module: nn.Module) -> Any:
    """The object that has the user's methods and attributes."""
    return module.held if isinstance(module, ObjectAsModule) else module


def idle_copies(network: nn.Module, used: set[str]) -> tuple[str, ...]:
    """Of each part and its copy under a name such as `actor_target`, the one that never runs.

    `used` names the parameters that some output depends on.
    """
    found = []
    parameters = dict(network.named_parameters(remove_duplicate=False))
    for pair in target_networks(parameters).items():
        idle = [part for part in pair if part and not any(p.startswith(f"{part}.") for p in used)]
        found += idle[:1]
    return tuple(dict.fromkeys(found))


def set_mode(network: nn.Module, training: bool) -> None:
    """`network.train(training)`, unless the user's own `train` is the one that learns."""
    for module in network.modules():
        code = getattr(type(module).train, "__code__", None)
        if code and code.co_varnames[1 : code.co_argcount] not in (("mode",), ("training",)):
            for part in network.modules():
                part.training = training
            return
    network.train(training)
