"""A model as skrl's YAML defines it: its input, its layers and its output expression."""

import re
from dataclasses import dataclass, replace
from typing import Any

from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.policy.layers import Conv, Dense, SavedLayer
from rlzoo.errors import RebuildError, shorten

# skrl leaves out an activation whose name is not one of these.
_ACTIVATIONS = {
    *("elu", "leaky_relu", "relu", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh")
}
_NUMBER = r"\d+\.?\d*(?:e-?\d+)?"
_OBSERVED = "(?:OBSERVATIONS|STATES)"
_INPUT = re.compile(
    rf"(?:(?P<permuted>permute\()?{_OBSERVED}(?(permuted),\(0,3,1,2\)\))"
    rf"|one_hot_encoding\(\w+_SPACE,{_OBSERVED}\))(?:/(?P<divisor>{_NUMBER}))?"
)
_WITH_ACTION = re.compile(rf"{_OBSERVED}_ACTIONS|concatenate\([\[(]{_OBSERVED},ACTIONS[\])]\)")
_OUTPUT = re.compile(
    rf"(?:(?P<before>{_NUMBER})\*)?(?:(?P<activation>\w+)\()?\w+(?(activation)\))"
    rf"(?:\*(?P<after>{_NUMBER}))?"
)
_CONV = ("out_channels", "kernel_size", "stride", "padding")


@dataclass(frozen=True)
class ModelDefinition:
    #: Its part of the YAML; empty if there is none.
    config: RunConfig
    #: Up to version 1.2, an activation that is left out is ReLU, or tanh after the last layer.
    has_defaults: bool = False

    def __bool__(self) -> bool:
        return bool(self.config.get("network") or self.config.get("hiddens"))

    @property
    def source(self) -> str:
        """The expression that its first layer reads."""
        first = self.config.get("network", [{}])[0]
        return _tight(first.get("input", "OBSERVATIONS")).replace("Shape.", "")

    def fits(self, layers: list[SavedLayer]) -> bool:
        """Whether it describes these layers; the last may come from its output expression."""
        stated = [width for width, _, _ in self._layers()]
        own = [len(layer.tensors[0]) for layer in layers]
        widths = zip(stated, own, strict=False)
        return len(own) - len(stated) in (0, 1) and all(
            isinstance(a, str) or a == b for a, b in widths
        )

    def applied(self, layers: list[SavedLayer]) -> list[SavedLayer]:
        """The layers with the activations, strides and padding that the YAML gives them."""
        networks = self.config.get("network", [])
        widths, names = (self.config.get(key, []) for key in ("hiddens", "hidden_activation"))
        # Each kind of model of the old form stretches such a list in its own way.
        if isinstance(names, list) and len(set(names)) > 1 and len(names) != len(widths):
            raise RebuildError("its YAML does not name one hidden_activation for each layer")
        for before, after in zip(networks, networks[1:], strict=False):  # noqa: RUF007
            if _tight(after["input"]) != before["name"]:
                raise RebuildError(
                    f"its network {shorten(after['name'])} reads {shorten(after['input'])}"
                )
        known = list(layers)
        for number, (_, activation, conv) in enumerate(self._layers()):
            layer = known[number]
            if isinstance(layer, Conv):
                stride, padding = conv.get("stride", conv.get("strides", 1)), conv.get("padding", 0)
                layer = replace(layer, stride=stride, padding=padding)
                if conv.keys() & {"dilation", "groups", "padding_mode"}:
                    raise RebuildError("its convs have settings that rlzoo lacks")
            if isinstance(layer, Conv | Dense):
                known[number] = replace(layer, activation=activation)
        return known

    def reading(self, with_action: bool = False) -> dict[str, Any]:
        """The options that its input expression comes to."""
        found = (_WITH_ACTION if with_action else _INPUT).fullmatch(self.source)
        if found is None:
            raise RebuildError(f"its input is {shorten(self.source)}, which rlzoo cannot follow")
        parts = found.groupdict()
        layout = {"encoder.layout": "hwc" if parts.get("permuted") else "chw"}
        return layout | {"encoder.scale": 1 / float(parts.get("divisor") or 1)}

    def output(self, last: Dense, *, logits: bool = False) -> tuple[str, float]:
        """The activation after its last layer, and the factor on that."""
        if not self.config.get("network"):
            usual = "tanh" if self.has_defaults and not logits else None
            scale = float(self.config.get("output_scale", 1.0))
            return self._activation(self.config.data.get("output_activation", usual)), scale
        text = _tight(self.config.get("output", "")) or "ACTIONS"
        found = _OUTPUT.fullmatch(text)
        names = [name for name in (last.activation, found and found["activation"]) if name]
        names = [name for name in names if name != "none"]
        if not found or len(names) > 1 or (found["activation"] or "tanh") not in _ACTIVATIONS:
            raise RebuildError(f"its output is {shorten(text)}, which rlzoo cannot follow")
        scale = float(found["before"] or 1) * float(found["after"] or 1)
        return self.config.activation(names[0] if names else "none") or "none", scale

    def _layers(self) -> list[tuple[Any, str, dict[str, Any]]]:
        """The width, the activation and any conv settings of each layer that has weights."""
        # Up to version 1.2 there was one list of widths.
        old = {
            "layers": self.config.get("hiddens"),
            "activations": self.config.get(
                "hidden_activation", "relu" if self.has_defaults else ""
            ),
        }
        found = []
        for network in self.config.get("network", [old]):
            layers, names = network["layers"], network.get("activations") or [""]
            names = [names] if isinstance(names, str) else names
            for layer, name in zip(layers, names * len(layers), strict=False):
                if settings := _settings(layer):
                    keys = ("out_features", "out_channels", "features")
                    width = next(settings[key] for key in keys if key in settings)
                    found.append((width, self._activation(name), settings))
        return found

    def _activation(self, name: Any) -> str:
        known = isinstance(name, str) and name.lower() in _ACTIVATIONS
        return (known and self.config.activation(name)) or "none"


def _settings(layer: Any) -> dict[str, Any]:
    """A layer's arguments by name; none for `flatten`."""
    if isinstance(layer, int | float):
        return {"out_features": layer}
    kind, given = next(iter(layer.items())) if isinstance(layer, dict) else ("flatten", {})
    if kind.lower() == "flatten":
        return {}
    if isinstance(given, dict):
        return given
    names = _CONV if kind.lower() == "conv2d" else ("out_features",)
    return dict(zip(names, given if isinstance(given, list) else [given], strict=False))


def _tight(text: Any) -> str:
    return "".join(text.split()) if isinstance(text, str) else "?"
