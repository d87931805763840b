"""Finding a user's hidden state: its shapes, where it goes in and where it comes out."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.custom.calling.attributes import is_statistic
from rlzoo.custom.calling.call import MethodArgument, MethodCall, Nesting, StateSlot
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import OBS, before_reshaping, same
from rlzoo.errors import RlzooError
from rlzoo.graph.calls import operands
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import JOINS, RECURRENT, TRANSPOSES

_MAKERS = ("init_hidden", "initial_state", "init_state", "get_initial_state", "zero_state")
_SIZES = ("recurrent_hidden_state_size", "memory_size")


def examples(prober: Prober, returned: Any) -> Iterator[Any]:
    """Hidden states for a batch of one that the code may take, the likeliest first.

    `returned` is the method's result when it is called without one, if it can be.
    """
    returned = list(returned.values()) if isinstance(returned, dict) else returned
    parts = returned if isinstance(returned, list | tuple) else [returned]
    yield from (part for part in reversed(parts) if _is_state(part))
    network = owner(prober.network)
    for name, given in itertools.product(_MAKERS, ((), (1,))):
        made = None
        if callable(getattr(network, name, None)):
            with contextlib.suppress(RlzooError), prober.undisturbed():
                made = getattr(network, name)(*given)
        if _is_state(made):
            yield made
    for name in _SIZES:
        if isinstance(size := getattr(network, name, None), int):
            yield torch.zeros(1, size)
    for layer in prober.recurrent:
        yield from _of_layer(layer)
    if len(prober.recurrent) > 1:
        yield tuple(next(_of_layer(layer)) for layer in prober.recurrent)
    dense = [layer for layer in prober.network.modules() if isinstance(layer, nn.Linear)]
    yield from (torch.zeros(1, width) for width in dict.fromkeys(m.out_features for m in dense))


def _of_layer(layer: Any) -> Iterator[Any]:
    size, layers = layer.hidden_size, getattr(layer, "num_layers", 1)
    shapes = [(layers, 1, size), (1, size), (1, layers, size)]
    for shape in shapes if isinstance(layer, nn.RNNBase) else shapes[1:2]:
        if isinstance(layer, nn.LSTM | nn.LSTMCell):
            yield torch.zeros(shape), torch.zeros(shape)
            yield torch.zeros(*shape[:-1], 2 * size)
        else:
            yield torch.zeros(shape)


def _is_state(value: Any) -> bool:
    if type(value) is dict:
        return _is_state(list(value.values()))
    if type(value) in (tuple, list):
        return bool(value) and all(map(_is_state, value))
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0


def with_argument(call: MethodCall, names: list[str], example: Any) -> MethodCall | None:
    """The call with a state like `example` in these parameters.

    Without `names`, the state goes into one tuple with the observation.
    """
    nesting, slots = _slots(example, "", call)
    if len(names) > 1 and (isinstance(nesting, str | dict) or len(nesting) != len(names)):
        return None
    if not names:
        return replace(call, packed=nesting, slots=slots)
    parts = zip(names, nesting if len(names) > 1 else [nesting], strict=True)
    given = {name: MethodArgument("state", part) for name, part in parts}
    return replace(call, arguments={**call.arguments, **given}, slots=slots)


def with_attributes(prober: Prober, trial: Trial, prefix: str) -> MethodCall:
    """The trial's call, carrying each attribute that it writes and that a later call reads."""
    call = trial.call
    for key, (before, after) in trial.changed.items():
        nodes = [trial.recorder.node_of(tensor) for tensor in operands(after)]
        starts_empty = not any(x.is_meta or x.any() for x in operands(before))
        if not _is_state(after) or not all(OBS in node.origins for node in nodes):
            continue
        if all(map(_from_recurrent_layer, nodes)) or (starts_empty and not is_statistic(key)):
            nesting, slots = _slots(after, prefix, call)
            wider = replace(call, slots=slots, attributes={**call.attributes, key: nesting})
            if depends_on(prober, wider, list(slots)[len(call.slots) :]):
                call = wider
    return call


def depends_on(prober: Prober, call: MethodCall, names: list[str]) -> bool:
    """Whether these entries of the hidden state change what the call computes."""
    state, other = prober.example_state(call, 1), prober.example_state(call, 1, seed=1)
    trials = [prober.attempt(call, None, s) for s in (state, state | {n: other[n] for n in names})]
    if trials[0] is None or trials[1] is None:
        return False
    if any(x.is_meta for x in state.values()):
        return any(trials[0].recorder.called(*RECURRENT))
    handed_back = [*state.values()]
    return any(
        not same(a, b, 1e-7) and not any(same(a, x, 0) for x in handed_back)
        for a, b in zip(trials[0].evidence(), trials[1].evidence(), strict=False)
    )


def next_state(trial: Trial, stated: list[str] | None) -> dict[str, Node | str] | None:
    """For each entry of the hidden state, the node or the result's key that has its next value.

    `stated` are the keys that --returns calls state. Returns None if the method does not give the
    state back.
    """
    call = trial.call
    found: dict[str, Node | str] = {}
    for key, nesting in call.attributes.items():
        tensors = operands(trial.changed[key][1])
        found |= zip(_names(nesting), map(trial.recorder.node_of, tensors), strict=True)
    if not (names := [name for name in call.slots if name not in found]):
        return found
    sizes = [trial.batch_size * torch.Size(call.slots[name].shape).numel() for name in names]
    keys = list(trial.tensors) if stated is None else stated
    # Results need not come in the order of the arguments.
    paired = {n: k for n in names for k in keys if _follows(trial.tensors[k], trial.state[n])}
    if len(set(paired.values())) == len(names):
        return found | paired
    runs = [keys[start : start + len(names)] for start in range(len(keys))]
    fitting = [run for run in runs if [trial.tensors[key].value.numel() for key in run] == sizes]
    # A state may be as wide as the logits. What a recurrent layer gave comes first, then the last.
    fitting.sort(key=lambda run: all(_from_recurrent_layer(trial.tensors[key]) for key in run))
    return found | dict(zip(names, fitting[-1], strict=True)) if fitting else None


def _from_recurrent_layer(node: Node) -> bool:
    node = before_reshaping(node)
    if node.name in JOINS | TRANSPOSES:
        return all(map(_from_recurrent_layer, node.sources))
    return node.name in RECURRENT


def _follows(node: Node, before: Tensor) -> bool:
    """Whether a recurrent layer returned this node as the next value of the state `before`."""
    node = before_reshaping(node)
    if node.name not in RECURRENT or node.location is None or before.is_meta:
        return False
    # A cell gives (h, c), and a whole layer its outputs before them. Both take (x, h, c).
    position = node.location.position
    half = position if node.name.endswith("cell") else max(0, position - 1)
    return node.value.numel() == before.numel() and same(node.sources[1 + half].value, before)


def _slots(example: Any, prefix: str, call: MethodCall) -> tuple[Nesting, dict[str, StateSlot]]:
    """How `example` is nested, and the call's slots with one more for each of its tensors."""
    slots = dict(call.slots)

    def named(value: Any, letter: str) -> Nesting:
        if isinstance(value, dict):
            return dict(zip(value, named(list(value.values()), letter), strict=True))
        if not isinstance(value, Tensor):
            letters = "hc" if len(value) == 2 and isinstance(value[0], Tensor) else "h" * len(value)
            return type(value)(map(named, value, letters))
        names = (f"{prefix}{letter}{number or ''}" for number in itertools.count())
        name = next(name for name in names if name not in slots)
        axes = [axis for axis in ((1, 0) if value.dim() == 3 else (0,)) if value.shape[axis] == 1]
        slots[name] = StateSlot(tuple(value.shape), axes[0] if axes and value.dim() > 1 else None)
        return name

    return named(example, "h"), slots


def _names(nesting: Nesting) -> list[str]:
    parts = nesting.values() if isinstance(nesting, dict) else nesting
    return [nesting] if isinstance(nesting, str) else [n for part in parts for n in _names(part)]
