"""A script: DOT on stdin, and on stdout the picture in the format that its argument names.

In a process of its own Graphviz can be stopped, and its remarks on fonts reach no terminal.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

_DPI, _POINTS_PER_INCH, _CLEARANCE = 144, 72, 4
_LARGE = 200
Point = tuple[float, float]


def draw(dot: str, kind: str) -> bytes:
    import pygraphviz

    graph = pygraphviz.AGraph(string=dot)
    if len(graph) > _LARGE:
        # Graphviz would polish for minutes.
        graph.graph_attr.update(nslimit=1, nslimit1=1, mclimit=0.2, newrank="false", splines="line")
    else:
        trial = pygraphviz.AGraph(string=dot)
        trial.layout(prog="dot")
        points = [point for edge in trial.edges() for point in _along(edge.attr["pos"] or "")]
        frames = {frame.name: frame for frame in _frames(graph)}
        for frame in _frames(trial):
            frames[frame.name].graph_attr["labeljust"] = _free_corner(frame.graph_attr, points)
    if kind == "png":
        graph.graph_attr["dpi"] = _DPI
    return bytes(graph.draw(format=kind, prog="dot"))


def _frames(graph: Any) -> Iterator[Any]:
    for inner in graph.subgraphs():
        if (inner.name or "").startswith("cluster"):
            yield inner
            yield from _frames(inner)


def _free_corner(frame: Any, points: list[Point]) -> str:
    """Graphviz draws arrows through a frame's label, so it goes where fewer pass: `l` or `r`."""
    left, _, right, top = map(float, frame["bb"].split(","))
    width, height = (
        float(frame[size]) * _POINTS_PER_INCH + 2 * _CLEARANCE for size in ("lwidth", "lheight")
    )
    across = [x for x, y in points if top - height < y < top and left < x < right]
    crowding = sum(x < left + width for x in across) - sum(x > right - width for x in across)
    return "r" if crowding > 0 else "l"


def _along(spline: str) -> Iterator[Point]:
    """Points on an arrow's cubic Béziers. `s,` and `e,` mark the tips of its heads."""
    pairs = [word.split(",") for word in spline.replace(";", " ").split() if word[0] not in "se"]
    controls = [complex(float(x), float(y)) for x, y in pairs]
    for start in range(0, len(controls) - 3, 3):
        for t in (step / 24 for step in range(24)):
            weights = (math.comb(3, n) * t**n * (1 - t) ** (3 - n) for n in range(4))
            point = sum(w * c for w, c in zip(weights, controls[start : start + 4], strict=True))
            yield point.real, point.imag


if __name__ == "__main__":
    sys.stdout.buffer.write(draw(sys.stdin.buffer.read().decode(), sys.argv[1]))
