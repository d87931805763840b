"""The layer tree as a person reads it: without the lists that only hold layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from rlzoo.analysis.counting.layers import Layer
from rlzoo.analysis.layer_settings import class_name, is_users, settings_of
from rlzoo.contract.model import Model
from rlzoo.nn.encoders.encoder import Encoder

_LISTS = ("Sequential", "ModuleList", "ModuleDict")


@dataclass(frozen=True)
class Row:
    """Its figures include those of the rows below it."""

    layer: Layer
    level: int
    #: The part of the layer's name that the rows above do not show.
    name: str
    type: str
    settings: list[str]
    params: int
    macs: int
    uncounted: bool
    is_sum: bool


def outline(model: Model, layers: Sequence[Layer], depth: int | None = None) -> list[Row]:
    """Rows for a whole tree of layers, down to `depth` levels of what is shown."""
    modules = dict(model.named_modules())
    children: dict[str, list[Layer]] = {}
    for layer in layers:
        children.setdefault(layer.name.rpartition(".")[0], []).append(layer)

    def shown_below(parent: str, prefix: str = "") -> Iterator[tuple[str, Layer]]:
        for layer in children.get(parent, ()):
            name = prefix + layer.name.rpartition(".")[2]
            if layer.name.endswith("._packed_params"):
                continue
            # A list in a list, such as one of several critics, is worth a row with its sums.
            in_list = prefix and len(children.get(layer.name, ())) > 1
            if parent and not in_list and _only_holds(modules[layer.name], layer):
                yield from shown_below(layer.name, f"{name}.")
            else:
                yield name, layer

    def rows(parent: str, level: int) -> Iterator[Row]:
        shown = list(shown_below(parent))
        if parent and len(shown) == 1:
            only = shown[0][1]
            # One of our parts that fills its parent, as an encoder's only stream does, repeats it.
            if only.name in children and _is_our_wrapper(modules[only.name], only):
                shown = list(shown_below(only.name))
        for name, layer in shown:
            if not layer.depth:
                own = layer.params, layer.macs, bool(layer.uncounted), False
                yield Row(layer, level, name, layer.type, [], *own)
                continue
            module = modules[layer.name]
            below = [] if level + 1 == depth else list(rows(layer.name, level + 1))
            yield Row(
                layer,
                level,
                name,
                "" if _only_holds(module, layer) else class_name(module),
                [*_leaf_read(layer.name, modules), *settings_of(module)],
                layer.subtree_params,
                layer.subtree_macs,
                any(f"{name}.".startswith(f"{layer.name}.") for name in uncounted),
                bool(below),
            )
            yield from below

    uncounted = [layer.name for layer in layers if layer.uncounted]
    return list(rows("", 0))


def _only_holds(module: nn.Module, layer: Layer) -> bool:
    """A list of layers that computes nothing itself, and that the user did not give a class."""
    if layer.params or layer.macs or layer.uncounted or is_users(module):
        return False
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return type(module).forward in (nn.Sequential.forward, nn.Module.forward)
    # Inside TorchScript. The outermost scripted module keeps its row, since only it has a shape.
    return class_name(module) in _LISTS and layer.output_shape is None


def _is_our_wrapper(module: nn.Module, layer: Layer) -> bool:
    ours = type(module).__module__.startswith("rlzoo.")
    return ours and not (layer.params or layer.macs or settings_of(module))


def _leaf_read(name: str, modules: dict[str, nn.Module]) -> list[str]:
    """The input that a stream reads, unless it is the whole observation."""
    encoder, _, place = name.rpartition(".streams.")
    owner = modules[encoder]
    if not isinstance(owner, Encoder) or not place.isdigit() or owner.keys == [["obs"]]:
        return []
    return list(owner.keys[int(place)])
