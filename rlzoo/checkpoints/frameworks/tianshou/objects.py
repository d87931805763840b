"""What a policy that was pickled whole says besides its tensors. A state dict says none of it."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from rlzoo.checkpoints.named_tensors import module_attributes
from rlzoo.checkpoints.pickled_spaces import as_space
from rlzoo.checkpoints.pickled_values import as_activation, as_setting, describe_class
from rlzoo.checkpoints.pickles import PickledName, as_dict
from rlzoo.errors import Obstacle

_LAYERS = ("Linear", "NoisyLinear", "LayerNorm")
_ARGUMENTS = {"LeakyReLU": "negative_slope", "ELU": "alpha", "CELU": "alpha"}
# Any other has settings that would have to be read.
_PLAIN = ("ReLU", "ReLU6", "Tanh", "Sigmoid", "SiLU", "Mish", "SELU", "GELU")


@dataclass(frozen=True)
class Module:
    """False where the file has no such object."""

    pickled: Any = None

    def __bool__(self) -> bool:
        return bool(module_attributes(self.pickled))

    @property
    def kind(self) -> str:
        return str(self.pickled.kind) if self else ""

    @property
    def children(self) -> dict[str, "Module"]:
        found = as_dict(module_attributes(self.pickled).get("_modules", {}))
        return {name: Module(child) for name, child in found.items() if module_attributes(child)}

    def at(self, path: str) -> "Module":
        module = self
        for name in filter(None, path.split(".")):
            module = module.children.get(name, Module())
        return module

    def get(self, *names: str) -> Any:
        """The first of these attributes that it has, as versions name them differently."""
        attributes = module_attributes(self.pickled)
        return next((as_setting(attributes[name]) for name in names if name in attributes), None)

    def space(self, name: str) -> Space[Any] | None:
        found = module_attributes(self.pickled).get(name)
        return None if found is None else as_space(found)

    def require_standard(self) -> None:
        """A subclass may have the same layers, and compute something else with them."""
        waiting, seen = [self] if self else [], set[int]()
        for module in waiting:
            maker = module.pickled.maker
            if not isinstance(maker, PickledName) or not maker.module.startswith(
                ("tianshou.", "torch.")
            ):
                raise Obstacle(f"it holds {describe_class(maker)}, which is not Tianshou's")
            new = [child for child in module.children.values() if id(child.pickled) not in seen]
            seen.update(id(child.pickled) for child in new)
            waiting += new

    def activations(self) -> list[str]:
        """For an nn.Sequential, that of each dense layer."""
        found: list[str] = []
        for child in self.children.values():
            if child.kind == "LayerNorm" and (
                child.get("eps"),
                child.get("elementwise_affine"),
            ) != (1e-5, True):
                raise Obstacle("its layer norm has settings of its own")
            if child.kind not in _LAYERS and found[-1:] == ["none"]:
                found[-1] = child.as_activation()
            elif child.kind not in _LAYERS:
                raise Obstacle(f"it has a {child.kind} where no layer can have one")
            elif child.kind != "LayerNorm":
                found.append("none")
        return found

    def as_activation(self) -> str:
        if self.kind in _ARGUMENTS:
            return as_activation(f"{self.kind}({self.get(_ARGUMENTS[self.kind])})")
        if self.kind not in _PLAIN or self.get("approximate") not in (None, "none"):
            raise Obstacle(f"its activation is {self.kind}, with settings that rlzoo does not read")
        return as_activation(self.kind)
