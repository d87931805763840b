"""The same inputs for two models."""

from collections.abc import Iterator

import numpy as np
import torch

from rlzoo.analysis.given_data import has_memory
from rlzoo.analysis.graph.decision import affordable_steps
from rlzoo.analysis.health.observations import Chunk, Stream
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, acting_leaves, with_role
from rlzoo.errors import shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, forms_of, holds_just
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

#: Random sequences are longer than the memories of the zoo, and every second one has resets.
_LANES, _STEPS, _RESET_CHANCE, _ILLEGAL_CHANCE = 8, 128, 0.1, 0.3


def why_incomparable(a: Model, b: Model) -> str | None:
    for model in (a, b):
        if not (model.runs and model.acts):
            why = f": {model.obstacle}" if model.obstacle else "."
            return f"{model.name} {'is no policy' if model.runs else 'cannot run'}{why}"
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
        return max(able, key=lambda x: (x.declared_graph is None, len(x.reads), has_memory(x)))
    every_leaf = Model(a.obs_space, a.act_space)
    every_leaf.name, every_leaf.acts = "The pair", False
    return every_leaf


def random_stream(reader: Model, a: Model, b: Model, seed: int, macs: int) -> Stream:
    """`macs` is what a step costs the dearer of the two."""
    rng, steps = np.random.default_rng(seed), affordable_steps(_LANES * _STEPS, macs) // _LANES
    # Where only one of them masks, they differ by design.
    masked = a.always_masks and b.always_masks
    masks = [leaf.key("obs") for leaf in reader.mask_leaves] if masked else []

    def draw(chance: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.random(shape) < chance)

    def chunks(rows: int) -> Iterator[Chunk]:
        length = max(rows // _LANES, 1)
        for start in range(0, steps, length):
            size = _LANES, min(length, steps - start)
            inputs: Tensors = {}
            for model in dict.fromkeys((a, b, reader)):
                drawn = model.example_inputs(*size, seed=int(rng.integers(2**31)))
                ports = with_role(model.input_ports, *FEEDBACK)
                ports += with_role(model.input_ports, "obs") if model is reader else []
                inputs |= {port.name: drawn[port.name].cpu() for port in ports}
            for name in inputs.keys() & masks:
                inputs[name] = (~draw(_ILLEGAL_CHANCE, *inputs[name].shape)).to(inputs[name].dtype)
            if masked and not masks:
                inputs[MASK] = ~draw(_ILLEGAL_CHANCE, *size, *reader.layout.mask_shape)
            reset = draw(_RESET_CHANCE, *size)
            reset[::2] = False
            yield Chunk(inputs, reset)

    return Stream(_LANES * steps, chunks)


def inputs_for(model: Model, reader: Model, inputs: Inputs) -> Tensors:
    """The reader's inputs under this model's names, and in its dtypes."""
    ports, device = model.input_ports, float_reference(model).device
    ours, theirs = (acting_leaves(x.input_ports) for x in (model, reader))
    if len(ours) == len(theirs) == 1:
        inputs = {**inputs, ours[0].key("obs"): inputs[theirs[0].key("obs")]}
    # Copies, since a user's network may change its input in place.
    return {n: x.to(device, ports[n].dtype, copy=True) for n, x in inputs.items() if n in ports}
