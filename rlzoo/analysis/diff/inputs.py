"""The same inputs for two models."""

import math
from collections.abc import Iterator
from typing import get_args

import numpy as np
import torch

from rlzoo.analysis.graph.decision import affordable_steps
from rlzoo.analysis.health.observations import Chunk, Stream
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, acting_leaves, with_role
from rlzoo.data.probes import Kind, Probes
from rlzoo.data.reading import has_memory
from rlzoo.errors import shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, forms_of, holds_just
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

#: Two sequences of each kind, one with resets. They are longer than the zoo's networks remember.
_KINDS: tuple[Kind, ...] = get_args(Kind)
_STEPS, _RESET_CHANCE, _ILLEGAL_CHANCE = 128, 0.1, 0.3


def why_incomparable(a: Model, b: Model) -> str | None:
    for model in (a, b):
        if not (model.runs and model.acts):
            why = f": {model.obstacle}" if model.obstacle else "."
            return f"{model.name} {'is no policy' if model.runs else 'cannot run'}{why}"
        if model.only_samples and not model.adapts:
            return (
                f"{model.name} draws its actions at random, so it is no deterministic policy. "
                "Export it without sampling. --adapt compares its likeliest action."
            )
    if a.layout.agents != b.layout.agents:
        ours, theirs = (f"{x.layout.agents[0]:,}" if x.layout.agents else "one" for x in (a, b))
        return f"{a.name} acts for {ours} and {b.name} for {theirs} of the agents."
    if forms_of(a.act_space) != forms_of(b.act_space):
        return _differ("action", describe(a.act_space), describe(b.act_space))
    # An exported policy may know only the leaves that the actor reads.
    part = any(holds_just(x.obs_space, acting_leaves(y.input_ports)) for x, y in ((a, b), (b, a)))
    if not part and forms_of(a.obs_space) != forms_of(b.obs_space):
        return _differ("observation", describe(a.obs_space), describe(b.obs_space))
    return None


def _differ(what: str, ours: str, theirs: str) -> str:
    return f"the {what} spaces differ: {shorten(ours, 100)} and {shorten(theirs, 100)}."


def reader_for(a: Model, b: Model) -> Model:
    """A model whose inputs serve both: one of the two, if it reads all that the other does."""
    reads = {model: {leaf.name for leaf in acting_leaves(model.input_ports)} for model in (a, b)}
    if forms_of(a.obs_space) != forms_of(b.obs_space):
        return a if holds_just(b.obs_space, acting_leaves(a.input_ports)) else b
    if able := [model for model in (a, b) if reads[model] == reads[a] | reads[b]]:
        # A checkpoint may take images in more layouts than its export.
        return max(able, key=lambda x: (not x.exported, len(x.reads), has_memory(x)))
    every_leaf = Model(a.obs_space, a.act_space)
    every_leaf.name, every_leaf.acts = "The pair", False
    return every_leaf


def probe_stream(reader: Model, a: Model, b: Model, seed: int, macs: int) -> Stream:
    """Made-up sequences that reach where policies part. `macs` is the dearer one's, for a step."""
    rng, lanes = np.random.default_rng(seed), 2 * len(_KINDS)
    steps = affordable_steps(lanes * _STEPS, macs) // lanes
    probes = Probes(reader, a, b)
    rounding = torch.tensor([probes.rounding(kind) for kind in _KINDS]).repeat_interleave(2)
    masked = a.always_masks or b.always_masks
    masks = [leaf.key("obs") for leaf in reader.mask_leaves] if masked else []

    def draw(chance: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.random(shape) < chance)

    def legal(*size: int) -> torch.Tensor:
        """Random flags with a legal choice in every group, as an environment gives them."""
        flags = ~draw(_ILLEGAL_CHANCE, *size, *a.layout.mask_shape)
        return a.layout.masked(torch.zeros(flags.shape), flags) == 0

    def chunks(rows: int) -> Iterator[Chunk]:
        length = max(rows // lanes, 1)
        for start in range(0, steps, length):
            size = lanes, min(length, steps - start)
            inputs: Tensors = {}
            for model in (a, b):
                drawn = model.example_inputs(*size, seed=int(rng.integers(2**31)))
                feedback = with_role(model.input_ports, *FEEDBACK)
                inputs |= {port.name: drawn[port.name].cpu() for port in feedback}
            pairs = [probes.draw(kind, 2, size[1], rng) for kind in _KINDS]
            for port in with_role(reader.input_ports, "obs"):
                inputs[port.name] = torch.cat([pair[port.name] for pair in pairs])
            if masks:
                widths = [
                    inputs[name][0, 0].numel() // math.prod(a.layout.agents) for name in masks
                ]
                for name, flags in zip(masks, legal(*size).split(widths, -1), strict=True):
                    inputs[name] = flags.reshape(inputs[name].shape).to(inputs[name].dtype)
            elif masked:
                inputs[MASK] = legal(*size)
            reset = draw(_RESET_CHANCE, *size)
            reset[::2] = False
            yield Chunk(inputs, reset, rounding)

    return Stream(lanes * steps, chunks)


def inputs_for(model: Model, reader: Model, inputs: Inputs) -> Tensors:
    """The reader's inputs under this model's names, and in its dtypes."""
    ports, device = model.input_ports, float_reference(model).device
    ours, theirs = (acting_leaves(x.input_ports) for x in (model, reader))
    if len(ours) == len(theirs) == 1:
        inputs = {**inputs, ours[0].key("obs"): inputs[theirs[0].key("obs")]}
    # Copies, since a user's network may change its input in place.
    return {n: x.to(device, ports[n].dtype, copy=True) for n, x in inputs.items() if n in ports}
