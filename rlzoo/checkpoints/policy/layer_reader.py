"""Taking layers out of a state dict, so that whatever is left over is noticed."""

from dataclasses import replace
from itertools import count, takewhile

from torch import Tensor

from rlzoo.checkpoints.policy.layers import Conv, Dense, Recurrent, SavedLayer
from rlzoo.checkpoints.translation import UnclaimedTensors
from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Tensors

#: Why a network cannot be rebuilt whose names and shapes leave the order of its layers open.
NO_ORDER = (
    "its file keeps no order, and neither names nor shapes show in which its layers run. Save it "
    "with torch.save, or give your code as MODEL and this file as --weights"
)
_CELL = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class LayerReader(UnclaimedTensors):
    def tensor(self, name: str) -> Tensor:
        if name not in self.left:
            raise RebuildError(f"it lacks the tensor {shorten(name)}")
        return self.left.pop(name)

    def module(self, name: str) -> Tensors:
        """The tensors of one module, without its children's. The root has the name ""."""
        own = [key for key in self.left if key.rpartition(".")[0] == name]
        return {key.rpartition(".")[2]: self.left.pop(key) for key in own}

    def dense(self, prefix: str) -> Dense:
        match self.layers(prefix):
            case [Dense() as layer]:
                return layer
        raise RebuildError(f"its {shorten(prefix)} is not one dense layer")

    def layers(self, *prefixes: str, norms: bool = False) -> list[SavedLayer]:
        """The dense, conv and recurrent layers under each prefix; [] if there are none.

        In an nn.Sequential, the positions show where an activation is missing and where something
        else stands. With `norms`, two vectors after a dense layer are its layer norm, and so are
        two maps after a conv.
        """
        return [layer for prefix in prefixes for layer in self._layers(prefix, norms)]

    def _layers(self, prefix: str, norms: bool) -> list[SavedLayer]:
        layers: list[SavedLayer] = []
        start = previous = ""
        # For each layer that another follows in one Sequential: whether anything stands between.
        followed: dict[int, bool] = {}
        for name, own in self._modules(prefix).items():
            last, gap = layers[-1] if layers else None, _gap(start, name)
            if norms and (normed := _with_norm(last, own, gap)):
                layers[-1], previous = normed, name
                continue
            layer = _layer(name, own)
            if gap is not None and isinstance(last, Dense | Conv):
                flattens = isinstance(last, Conv) and not isinstance(layer, Conv)
                norms_between = 0 if previous == start else 1
                between = gap - 1 - norms_between - (1 if flattens else 0)
                if between > 1:
                    raise RebuildError(
                        f"more than an activation stands between its layers {shorten(start)} and "
                        f"{shorten(name)}, and the file does not say what"
                    )
                followed[len(layers) - 1] = between == 1
            layers.append(layer)
            start = previous = name
        # With nothing between any two, it is more likely a ModuleList, whose forward has the rest.
        bare = [n for n, filled in followed.items() if not filled and any(followed.values())]
        return [
            replace(layer, activation="none")
            if n in bare and isinstance(layer, Dense | Conv)
            else layer
            for n, layer in enumerate(layers)
        ]

    def _modules(self, prefix: str) -> dict[str, Tensors]:
        modules: dict[str, Tensors] = {}
        for name in [name for name in self.left if name.startswith(f"{prefix}.")]:
            module, _, own = name.rpartition(".")
            modules.setdefault(module, {})[own] = self.left.pop(name)
        first = next(iter(modules), "")
        gaps = {module: _gap(first, module) for module in modules}
        if None in gaps.values():
            return modules
        return {module: modules[module] for module in sorted(gaps, key=lambda m: gaps[m] or 0)}


def _gap(first: str, second: str) -> int | None:
    """How far apart two modules are, if they are in one nn.Sequential."""
    (parent, _, start), (other, _, end) = first.rpartition("."), second.rpartition(".")
    numbered = start.isdecimal() and end.isdecimal()
    return int(end) - int(start) if parent == other and numbered else None


def _with_norm(layer: SavedLayer | None, own: Tensors, gap: int | None) -> SavedLayer | None:
    """The layer with the module `gap` places after it as its norm, if that can be one."""
    if own.keys() != {"weight", "bias"} or not isinstance(layer, Dense | Conv) or layer.norm:
        return None
    norm, axes = (own["weight"], own["bias"]), own["weight"].dim()
    if isinstance(layer, Conv):
        return replace(layer, norm=norm) if (axes, gap) == (3, 1) else None
    return replace(layer, norm=norm, norm_after=gap == 2) if axes == 1 and gap in (1, 2) else None


def _layer(name: str, own: Tensors) -> SavedLayer:
    if "weight" in own and own.keys() <= {"weight", "bias"} and own["weight"].dim() in (2, 4):
        return (Dense if own["weight"].dim() == 2 else Conv)(own["weight"], own.get("bias"))
    ends = list(takewhile(lambda end: f"weight_hh{end}" in own, (f"_l{n}" for n in count()))) or [
        ""
    ]
    cells = [[own[part + end] for part in _CELL if part + end in own] for end in ends]
    if sum(map(len, cells)) == len(own) and all([x.dim() for x in c[:2]] == [2, 2] for c in cells):
        return Recurrent(cells)
    raise RebuildError(f"its {shorten(name)} is not a plain dense, conv, LSTM or GRU layer")
