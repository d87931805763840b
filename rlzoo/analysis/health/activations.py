"""Which calls are activations, including those that are written out in several calls."""

from dataclasses import dataclass

from rlzoo.analysis.graph.nodes import Node

_NAMED = {
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu"),
    *("mish", "tanh", "sigmoid", "softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish"),
    *("log_sigmoid", "tanhshrink", "softshrink", "hardshrink", "threshold", "glu", "sin", "erf"),
}
_PRODUCTS = {"mul", "imul", "rmul"}
_ARITHMETIC = {*_PRODUCTS, "add", "radd", "iadd", "sub", "rsub", "div", "truediv", "pow", "neg"}


@dataclass(frozen=True)
class _Formula:
    """A function of each entry of one tensor."""

    given: Node
    activations: tuple[Node, ...] = ()


class Activations:
    """A tensor times an activation of itself, as in SiLU, GELU and Mish, is one activation."""

    def __init__(self) -> None:
        self.kinds: dict[Node, str] = {}
        #: Those that are only a part of another.
        self.inner: set[Node] = set()
        self._formulas: dict[Node, _Formula] = {}
        self._splits: set[Node] = set()

    def add(self, node: Node, data: list[Node], results: int) -> None:
        """`data` are its sources that are no weights or constants."""
        if results > 1:
            self._splits.add(node)
        if kind := _kind(node):
            self.kinds[node] = kind
        elif node.name not in _ARITHMETIC:
            return
        parts = [self._formulas.get(source) or _Formula(source) for source in data]
        given = {part.given for part in parts}
        if len(given) != 1 or given <= self._splits:
            return
        inner = tuple(activation for part in parts for activation in part.activations)
        if node.name in _PRODUCTS and inner and not all(part.activations for part in parts):
            self.kinds[node] = f"x*{self.kinds[inner[-1]]}"
            self.inner.update(inner)
        self._formulas[node] = _Formula(given.pop(), inner + (node,) * (node in self.kinds))

    def given(self, node: Node) -> Node:
        """What an activation is applied to."""
        return self._formulas[node].given if node.name in _PRODUCTS else node.sources[0]


def _kind(node: Node) -> str | None:
    if node.name in ("clamp", "clip", "clamp_min") and node.call and len(node.sources) == 1:
        low, high = node.call.arg(1, "min"), node.call.arg(2, "max")
        return "relu" if low == 0 and high is None else None
    return "sigmoid" if node.name == "special_expit" else node.name if node.name in _NAMED else None
