"""Statistics as the `encoder.normalize` of an SB3 policy, which a transfer can grow."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from torch import nn

from rlzoo.build import Plan
from rlzoo.catalog.references import is_reference
from rlzoo.checkpoints.statistics import WHOLE, Statistics, as_tensors, placed
from rlzoo.checkpoints.translation import Translation
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.inputs import Values
from rlzoo.spaces.leaves import leaves_of


def folded(translation: Translation, statistics: Statistics, plan: Plan) -> Translation | None:
    """None where the encoder has no place for them: they then go in front of the model."""
    if not statistics.moments:
        return None
    leaves, options = leaves_of(plan.obs_space), dict(translation.options)
    parts = placed(statistics, leaves, leaves)
    if parts[0][0].count > 1:
        return None
    reads = options.get("actor_reads")
    tensors = {
        frames.leaf.name or WHOLE: as_tensors(moments, frames.shape)
        for frames, moments in parts
        if reads is None or frames.leaf.name in reads
    }
    own: dict[str, Any] = statistics.options(double=True) | {"normalize": list(tensors)}
    places = {}
    if inputs := options.get("encoder.sb3_inputs"):
        options["encoder.sb3_inputs"] = inputs | own
        towers = ["encoder", "critic.encoder"] if options.get("shared") is False else ["encoder"]
        for tower, (number, leaf) in product(towers, enumerate(leaves)):
            places[f"{tower}.streams.{number}.standardize"] = leaf.name or WHOLE
    elif is_reference(options.get("encoder.kind")) or options.get("encoder.normalize"):
        return None
    else:
        options |= {f"encoder.{key}": value for key, value in own.items()}
        for place, name, layer in _standardisers(replace(plan, inherited=[options]).outline()):
            if layer.scale != 1 or layer.offset or layer.clip:
                return None
            places[place] = name
    named = {
        f"{place}.{key}": tensor
        for place, name in places.items()
        for key, tensor in tensors.get(name, {}).items()
    }
    return replace(translation, options=options, named=translation.named | named)


def _standardisers(model: nn.Module) -> Iterator[tuple[str, str, Values]]:
    """The name of each, that of the leaf that it reads, and the layer that holds it."""
    encoders = ((n, part) for n, part in model.named_modules() if isinstance(part, Encoder))
    for tower, encoder in encoders:
        for number, (leaf, stream) in enumerate(zip(encoder.leaves, encoder.streams, strict=True)):
            for name, part in stream.named_modules(prefix=f"{tower}.streams.{number}"):
                if isinstance(part, Values) and part.standardize is not None:
                    yield f"{name}.standardize", leaf.name or WHOLE, part
