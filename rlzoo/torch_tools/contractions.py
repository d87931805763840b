"""The multiply-accumulates of an einsum."""

import math
from collections.abc import Sequence


def einsum_macs(equation: str, shapes: Sequence[Sequence[int]]) -> int:
    """Operands contracted from left to right, as torch does without opt_einsum."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_axes(term, shape) for term, shape in zip(left.split(","), shapes, strict=True)]
    kept = set(right) if arrow else {letter for letter in left if left.count(letter) == 1}
    kept |= {
        axis for term in terms for axis in term if axis[0] == "." and ("." in right or not arrow)
    }
    total, current = 0, terms[0]
    for number, term in enumerate(terms[1:], 2):
        needed = kept.union(*terms[number:])
        axes = {
            axis: max(current.get(axis, 1), term.get(axis, 1))
            for axis in current | term
            if axis in needed or (axis in current and axis in term)
        }
        total += math.prod(axes.values())
        current = {axis: size for axis, size in axes.items() if axis in needed}
    return total


def _axes(term: str, shape: Sequence[int]) -> dict[str, int]:
    before, _, after = term.partition("...")
    hidden = len(shape) - len(before) - len(after)
    names = [*before, *(f".{hidden - i}" for i in range(hidden)), *after]
    return dict(zip(names, shape, strict=True))
