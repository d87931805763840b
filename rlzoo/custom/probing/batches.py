"""Whether a user's method can take a batch, or needs one observation at a time."""

import itertools
from dataclasses import replace

from torch import Tensor

from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import OBS, same
from rlzoo.torch_tools.tensors import cloned


def one_at_a_time(prober: Prober, start: MethodCall) -> Trial:
    """A trial of a `forward` in which one batch element would change what another gets."""
    one = prober.attempt(start)
    bare = prober.attempt(replace(start, form=ObservationForm(leading="nothing")))
    # If the two differ, the code reduces over axis 0, where a batch of one has nothing to reduce.
    if bare and not (one and all(map(same, one.evidence(), bare.evidence()))):
        return bare
    return one or prober.run(start)


def batched_trial(prober: Prober, call: MethodCall) -> Trial | None:
    """A trial on a batch, if each element then gets what it gets alone."""
    if call.form.leading == "nothing" or any(s.axis is None for s in call.slots.values()):
        return None
    inputs, state = prober.inputs(prober.batch_size), prober.example_state(call, prober.batch_size)
    first = {name: replace(s, axis=0) for name, s in call.slots.items() if s.shape[:2] == (1, 1)}
    for slots in (call.slots, *([{**call.slots, **first}] if first else [])):
        whole = prober.attempt(replace(call, slots=slots, batched=True), inputs, state)
        if whole is None or mixes_elements(prober, whole):
            continue
        if all(_agrees(prober, whole, call, element) for element in (0, prober.batch_size - 1)):
            return whole
    return None


def mixes_elements(prober: Prober, whole: Trial) -> bool:
    """Whether the middle element of the batch gets something else among other observations.

    Both batches have one size, so a low precision rounds them alike.
    """
    size, middle = whole.batch_size, whole.batch_size // 2
    # Code may refuse observations that are far out.
    for far in (prober.far_inputs()[1:], []) if prober.has_values else ():
        inputs = cloned(prober.inputs(size, seed=1))
        for name, x in inputs.items():
            x[middle] = prober.inputs(size)[name][middle]
            for end, single in zip((0, -1), far, strict=False):
                x[end] = single[name][0]
        if other := prober.attempt(whole.call, inputs, whole.state):
            pairs = zip(whole.evidence(), other.evidence(), strict=False)
            return any(
                not any(map(same, _element(a, size, middle), _element(b, size, middle)))
                for a, b in pairs
                if a.shape == b.shape and size in a.shape
            )
    return False


def _element(many: Tensor, batch_size: int, element: int) -> list[Tensor]:
    """One batch element of a tensor, for each axis that may be the batch's."""
    axes = [axis for axis, size in enumerate(many.shape) if size == batch_size]
    return [many.reshape(batch_size, -1)[element], *(many.select(axis, element) for axis in axes)]


def _agrees(prober: Prober, whole: Trial, call: MethodCall, element: int) -> bool:
    given = prober.inputs(prober.batch_size), prober.example_state(call, prober.batch_size)
    alone = prober.run(
        call, *({n: x[element : element + 1] for n, x in part.items()} for part in given)
    )
    # One discrete action for all the elements is an argmax over the whole batch.
    results = {key: node.value for key, node in whole.tensors.items() if OBS in node.origins}
    results |= whole.numbers
    actions = [x for x in results.values() if not x.is_floating_point()]
    if actions and all(x.numel() == 1 for x in actions):
        return False
    # Code that ends in `action[0]` runs on a batch too.
    if results and all(x.numel() % whole.batch_size for x in results.values()):
        return False
    compared = 0
    for many, one in itertools.zip_longest(whole.evidence(), alone.evidence()):
        if many is None or one is None:
            return False
        if many.numel() == whole.batch_size * one.numel():
            if not any(same(found, one) for found in _element(many, whole.batch_size, element)):
                return False
            compared += 1
    return compared > 0
