"""Another library's network as options and weights of a zoo model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.build import Plan
from rlzoo.catalog.references import is_reference
from rlzoo.checkpoints.statistics import WHOLE, Statistics, as_tensors, match_to_observation
from rlzoo.contract.groups import lies_in
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.inputs import Values
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, size_of
from rlzoo.torch_tools.tensors import Tensors


@dataclass
class Translation:
    """A checkpoint in rlzoo's terms.

    `parts` maps a submodule's name to the values of its parameters, in their order. `named`
    holds tensors that go by their full name.
    """

    options: dict[str, Any]
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    named: Tensors = field(default_factory=dict)
    factory: str = "policy"
    inference_only: bool = False
    #: Whether the file holds networks that the model leaves out.
    partial: bool = False
    #: How many more parameters the file's actor has, such as those of batch norms that were folded.
    folded: int = 0
    #: One call from before it was saved, for a user's own code.
    sample: Tensors = field(default_factory=dict)
    #: Whether its options leave out how a user's code was read.
    from_first_release: bool = False

    def state_dict_for(self, model: nn.Module) -> Tensors:
        """A state dict for `model`, with every tensor on both sides accounted for."""
        weights = dict(self.named)
        names = [name for name, _ in model.named_parameters()]
        for part, tensors in self.parts.items():
            own = [name for name in names if lies_in(name, (part,))]
            if len(own) != len(tensors):
                raise RlzooError(
                    f"its {part} has {len(tensors)} tensors, where the network has {len(own)}"
                )
            weights |= zip(own, tensors, strict=True)
        wanted = model.state_dict()
        for name in (*wanted, *weights):
            shapes = [tuple(d[name].shape) if name in d else "absent" for d in (weights, wanted)]
            if shapes[0] != shapes[1]:
                raise RlzooError(
                    f"{shorten(name)} is {shapes[0]} in the file and {shapes[1]} in the network"
                )
        return weights


class UnclaimedTensors:
    """A foreign state dict from which tensors are taken, so that any left over are noticed."""

    def __init__(self, tensors: Tensors) -> None:
        self.left = dict(tensors)

    def has(self, prefix: str) -> bool:
        return any(lies_in(name, (prefix,)) for name in self.left)

    def take(self, *prefixes: str) -> list[Tensor]:
        """The tensors under each prefix, in their order."""
        names = [n for prefix in prefixes for n in self.left if lies_in(n, (prefix,))]
        return [self.left.pop(name) for name in names]

    def require_empty(self) -> None:
        if self.left:
            raise RebuildError(
                f"rlzoo has no place for its tensor {shorten(next(iter(self.left)))}"
            )


def widths(tensors: Iterable[Tensor]) -> list[int]:
    """The output width of each dense layer among these tensors."""
    return [len(tensor) for tensor in tensors if tensor.dim() == 2]


def stacked_layers(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """Two dense layers on one input as a single layer."""
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]


def rows_by_role(actions: Space[Any]) -> Tensor:
    """The order that sorts a last layer's rows from action by action to logits, means, stds."""
    roles = [
        torch.full((size_of(leaf.space),), role)
        for leaf in leaves_of(actions)
        for role in ((1, 2) if leaf.continuous else (0,))
    ]
    return torch.cat(roles).argsort(stable=True)


def require_zero_based(*spaces: Space[Any], library: str) -> None:
    for leaf in (leaf for space in spaces for leaf in leaves_of(space)):
        if not leaf.readable:
            raise RebuildError(f"its spaces hold {describe(leaf.space)}, which rlzoo cannot read")
        if leaf.categorical and leaf.bounds[0].any():
            raise RebuildError(f"{library} ignores the `start` of {shorten(describe(leaf.space))}")


def with_statistics_in_encoder(
    translation: Translation, statistics: Statistics, plan: Plan
) -> Translation | None:
    """Make statistics the `encoder.normalize` of an SB3 policy, where a transfer can grow them.

    Returns None if the encoder has no place for them. They then go in front of the model.
    """
    # Without parts it is a whole zoo model, whose actor and critic may read different keys.
    if not statistics.moments or not translation.parts:
        return None
    leaves, options = leaves_of(plan.obs_space), dict(translation.options)
    parts = match_to_observation(statistics, leaves, leaves)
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
    """The name of each standardiser, the observation key that it reads, and its layer."""
    encoders = ((n, part) for n, part in model.named_modules() if isinstance(part, Encoder))
    for tower, encoder in encoders:
        for number, (leaf, stream) in enumerate(zip(encoder.leaves, encoder.streams, strict=True)):
            for name, part in stream.named_modules(prefix=f"{tower}.streams.{number}"):
                if isinstance(part, Values) and part.standardize is not None:
                    yield f"{name}.standardize", leaf.name or WHOLE, part
