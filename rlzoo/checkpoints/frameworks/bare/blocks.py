"""The layers and nn.Sequentials of a bare state dict, and the order in which they run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, permutations
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.pickled_modules import module_at
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense
from rlzoo.checkpoints.policy.steps import (
    Activation,
    FoldableNorm,
    LayerNorm,
    Step,
    is_sequential,
    pickled_steps,
    step_of,
)
from rlzoo.errors import RebuildError, choose, shorten

_OTHER_LAYERS, _NORM_AFTER = "other_layers", "encoder.norm_after"
_MOST_UNORDERED = 6


@dataclass(eq=False)
class Block:
    """One layer or norm, or an nn.Sequential. What stands between two blocks is in the code."""

    name: str
    steps: list[Step]

    @property
    def layers(self) -> list[Dense | Conv]:
        return [step for step in self.steps if isinstance(step, Dense | Conv)]


def blocks_of(names: list[str], weights: LayerReader, tree: Any, answers: Answers) -> list[Block]:
    """The modules of these names as blocks, in the order in which they were made."""
    if len(names) > limits.LAYERS:
        raise RebuildError(f"it has more than {limits.LAYERS:,} layers")
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_holder(name, tree), []).append(name)
    blocks = []
    for holder, members in groups.items():
        module = module_at(tree, holder)
        if is_sequential(module) or (module and members == [holder]):
            steps = pickled_steps(module, holder, weights)
            blocks.append(Block(holder, steps))
        elif members == [holder]:
            blocks.append(Block(holder, [step_of(holder, weights.module(holder))]))
        else:
            blocks += _numbered(holder, members, weights, tree, answers)
    return blocks


def _holder(name: str, tree: Any) -> str:
    """The outermost pickled Sequential around a module, or the list that it is in, or itself."""
    for outer in ("", *accumulate(name.split("."), "{}.{}".format)):
        if is_sequential(module_at(tree, outer)):
            return outer
    parent, _, own = name.rpartition(".")
    return parent if own.isdecimal() else name


def _numbered(
    holder: str, names: list[str], weights: LayerReader, tree: Any, answers: Answers
) -> list[Block]:
    """A Sequential, whose positions show where activations stand, or the layers of a ModuleList."""
    places = dict(sorted((int(name.rpartition(".")[2]), name) for name in names))
    own = {}
    for place, name in places.items():
        if module := module_at(tree, name):
            [own[place]] = pickled_steps(module, name, weights)
        else:
            own[place] = step_of(name, weights.module(name))
    kinds = {isinstance(step, Dense | Conv) for step in own.values()}
    if list(own) == list(range(len(own))) and len(kinds) == 1:
        return [Block(places[place], [step]) for place, step in own.items()]
    steps: list[Step] = []
    layer, activated, previous = None, True, -1
    for place, step in own.items():
        free, previous = place - previous - 1, place
        if free and not activated:
            steps.append(Activation())
            free, activated = free - 1, True
        flattens = isinstance(layer, Conv) and isinstance(step, Dense)
        if free > (1 if flattens else 0):
            _ask_what_else(places[place], answers)
            if isinstance(steps[-1] if steps else None, LayerNorm | FoldableNorm) and layer:
                raise RebuildError(
                    f"the positions before {shorten(places[place])} do not show whether its "
                    "activation or its norm comes first"
                )
        if isinstance(step, Dense | Conv):
            layer, activated = step, False
        steps.append(step)
    return [Block(holder, steps)]


def _ask_what_else(name: str, answers: Answers) -> None:
    about = (
        f"that what stands before {shorten(name)}, besides any activation, is only dropout or a "
        "flattening"
    )
    given = answers.options.get(_OTHER_LAYERS)
    if given is None:
        answers.setting(_OTHER_LAYERS, about, "ignore")
    else:
        choose(_OTHER_LAYERS, str(given), ["ignore"])


def take_block_answers(answers: Answers) -> None:
    """Take the options that answer questions about any number of blocks."""
    answers.options.pop(_OTHER_LAYERS, None)
    answers.options.pop(_NORM_AFTER, None)


def runs_in_a_row(blocks: Sequence[Block]) -> bool:
    """Whether each layer reads what the one before it gives."""
    for before, after in pairwise(layer for block in blocks for layer in block.layers):
        flattens = isinstance(before, Conv) and isinstance(after, Dense)
        gives, reads = len(before.weight), after.weight.shape[1]
        if isinstance(before, Dense) and isinstance(after, Conv):
            return False
        if reads % gives if flattens else reads != gives:
            return False
    return True


def in_running_order(blocks: list[Block], keeps_order: bool) -> list[Block]:
    """As they were made, with `fc1` before `fc2`; or else in the one order that widths allow."""
    series: dict[str, list[Block]] = {}
    for block in sorted(blocks, key=lambda block: list(map(int, re.findall(r"\d+", block.name)))):
        series.setdefault(re.sub(r"\d+", "#", block.name), []).append(block)
    ascends = all(own == sorted(own, key=blocks.index) for own in series.values())
    if keeps_order and ascends and runs_in_a_row(blocks):
        return blocks
    orders = permutations(series.values()) if len(series) <= _MOST_UNORDERED else []
    fitting = list(filter(runs_in_a_row, ([x for own in order for x in own] for order in orders)))
    names = shorten(", ".join(block.name for block in blocks), 120)
    if not fitting:
        raise RebuildError(f"the widths of its layers ({names}) do not show them to run in a row")
    if len(fitting) > 1:
        raise RebuildError(f"it keeps no order in which its layers ({names}) run")
    return fitting[0]


def steps_through(
    blocks: list[Block], norms: list[Block], made: list[Block], answers: Answers
) -> list[Step]:
    """The steps of blocks that run in a row, with an activation wherever the code has a say.

    `norms` are the blocks without a layer, and `made` has all blocks in the order of the file.
    """
    before = _norms_before(blocks, norms, made)
    steps = [*before.get(0, []), *blocks[0].steps]
    for number, (previous, block) in enumerate(pairwise(blocks), 1):
        first, last = block.steps.index(block.layers[0]), previous.steps.index(previous.layers[-1])
        between = [*before.get(number, []), *block.steps[:first]]
        if not any(isinstance(x, Activation) for x in (*previous.steps[last:], *between)):
            is_after = bool(between) and _is_norm_after(answers)
            between.insert(0 if is_after else len(between), Activation())
        steps += [*between, *block.steps[first:]]
    return steps


def _is_norm_after(answers: Answers) -> bool:
    if _NORM_AFTER not in answers.options:
        about = "whether its norms come after the activation, or before it"
        return bool(answers.setting(_NORM_AFTER, about, False, True))
    return choose(_NORM_AFTER, str(answers.options[_NORM_AFTER]), ("true", "false")) == "true"


def _norms_before(
    blocks: list[Block], norms: list[Block], made: list[Block]
) -> dict[int, list[Step]]:
    """The norms by the number of the block that reads their output."""
    # A dense layer reads a conv's map flattened, while a norm between them has its channels.
    widths = [blocks[0].layers[0].weight.shape[1], *(len(b.layers[-1].weight) for b in blocks[:-1])]
    found: dict[int, list[Step]] = {}
    for norm in norms:
        peers = [other for other in norms if _width(other) == _width(norm)]
        places = [number for number, width in enumerate(widths) if width == _width(norm)]
        if len(places) == len(peers):
            place = places[peers.index(norm)]
        else:
            at = made.index(norm)
            around = made[max(at - 1, 0) : at] + made[at + 1 : at + 2]
            place = next((n for n in places if blocks[max(n - 1, 0) : n + 1] == around), -1)
        if place < 0:
            raise RebuildError(f"it does not show where its norm {shorten(norm.name)} runs")
        found[place] = norm.steps
    return found


def _width(norm: Block) -> int:
    return next(step.width for step in norm.steps if isinstance(step, LayerNorm | FoldableNorm))
