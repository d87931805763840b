"""Modules that were saved whole, as data: their classes, children and plain attributes."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from rlzoo.catalog.options.calls import ACTIVATIONS
from rlzoo.checkpoints.containers.named_tensors import module_attributes
from rlzoo.checkpoints.containers.pickled_values import (
    as_activation,
    as_setting,
    as_space,
    describe_class,
)
from rlzoo.checkpoints.containers.pickles import PickledName, as_dict
from rlzoo.errors import RebuildError


@dataclass(frozen=True)
class PickledModule:
    """An nn.Module that was pickled whole. It is false where the file has no such object."""

    pickled: Any = None

    def __bool__(self) -> bool:
        return bool(module_attributes(self.pickled))

    @property
    def kind(self) -> str:
        return str(self.pickled.kind) if self else ""

    @property
    def children(self) -> dict[str, "PickledModule"]:
        found = as_dict(module_attributes(self.pickled).get("_modules", {}))
        return {
            name: PickledModule(child) for name, child in found.items() if module_attributes(child)
        }

    def at(self, path: str) -> "PickledModule":
        module = self
        for name in filter(None, path.split(".")):
            module = module.children.get(name, PickledModule())
        return module

    def attribute(self, name: str) -> Any:
        """A plain attribute as it was pickled, or None."""
        return module_attributes(self.pickled).get(name)

    def get(self, *names: str) -> Any:
        """The first of these attributes that it has, as versions name them differently."""
        attributes = module_attributes(self.pickled)
        return next((as_setting(attributes[name]) for name in names if name in attributes), None)

    def space(self, name: str) -> Space[Any] | None:
        found = self.attribute(name)
        return None if found is None else as_space(found)

    def is_from(self, *packages: str) -> bool:
        """Whether its class is defined in one of these, each given as `torch.nn.`."""
        maker = self.pickled.maker if self else None
        return isinstance(maker, PickledName) and maker.module.startswith(packages)

    def as_activation(self) -> str:
        """As options spell it. PReLU has weights, which no option holds."""
        if not self.is_from("torch.nn.") or self.kind not in ACTIVATIONS or self.kind == "PReLU":
            raise RebuildError(
                f"it holds {describe_class(self.pickled.maker)}, which is no activation or layer "
                "that rlzoo reads"
            )
        if self.get("dim") not in (None, -1, 1):
            raise RebuildError(f"its {self.kind} does not run over the features")
        # torch's activations keep each argument as an attribute of the same name.
        stated = {name: self.get(name) for name in ACTIVATIONS[self.kind]}
        given = [f"{name}={x}" for name, x in stated.items() if x not in (None, "none")]
        return as_activation(f"{self.kind}({', '.join(given)})")


def module_at(tree: Any, name: str) -> PickledModule:
    """The module under a dotted name, which may lead through dicts and lists first."""
    parts = name.split(".") if name else []
    while parts and isinstance(tree, dict | list):
        entries = tree.items() if isinstance(tree, dict) else enumerate(tree)
        tree = {str(key): value for key, value in entries}.get(parts.pop(0))
    return PickledModule(tree).at(".".join(parts))
