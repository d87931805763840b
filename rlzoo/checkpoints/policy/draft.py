"""The options and weights of a `policy`, collected as each saved layer is given its place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.policy.layers import Conv, Dense, Recurrent, tensors_of
from rlzoo.checkpoints.policy.network import InputBranch, Network, SavedTower
from rlzoo.errors import RebuildError
from rlzoo.nn.layers.filters import Filter
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Tensors

HiddenLayers = Sequence[Dense | Recurrent]

ACTIVATION = "encoder.activation"


def take_activation(answers: Answers) -> str | None:
    """Take the user's activation, which stands for all hidden layers and not only the encoder's."""
    if ACTIVATION not in answers.options:
        return None
    given = {ACTIVATION: answers.options.pop(ACTIVATION)}
    return str(resolve(FACTORIES["policy"], [], given).values()[ACTIVATION])


@dataclass
class PolicyDraft:
    network: Network
    answers: Answers
    #: The activation that the user gave.
    chosen: str | None
    options: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    named: Tensors = field(default_factory=dict)

    def stack(self, group: str, layers: HiddenLayers, widths: str, part: str | None) -> None:
        """Dense layers that differ only in width, as one group of options describes them."""
        self.set(widths, [layer.outputs for layer in layers])
        for layer in layers:
            for name, value in self.style(layer).items():
                # In an encoder of convs, plain `activation` is that of the convs.
                is_apart = f"{group}.{name}" == ACTIVATION and "encoder.kind" in self.options
                self.set("encoder.dense_activation" if is_apart else f"{group}.{name}", value)
        if part and layers:
            self.parts.setdefault(part, []).extend(tensors_of(layers))

    def last(self, group: str, layer: Dense | Recurrent, part: str) -> None:
        assert isinstance(layer, Dense)
        self.set(f"{group}.output_bias", layer.bias is not None)
        self.parts.setdefault(part, []).extend(layer.tensors)

    def set(self, key: str, value: Any) -> None:
        if self.options.get(key, value) != value:
            raise RebuildError(f"its layers would need two values of {key}")
        self.options[key] = value

    def alike(self, layers: HiddenLayers) -> list[Dense | Recurrent]:
        dense = list(takewhile(lambda layer: isinstance(layer, Dense), layers))
        return list(takewhile(lambda layer: self.style(layer) == self.style(dense[0]), dense))

    def style(self, layer: Dense | Recurrent) -> dict[str, Any]:
        if isinstance(layer, Recurrent):
            raise RebuildError("its recurrent layer stands in an unusual place")
        style = {"activation": self.activation(layer), "bias": layer.bias is not None}
        norm = {"norm_eps": layer.norm_eps, "norm_after": layer.norm_after}
        return style | {"norm": bool(layer.norm)} | (norm if layer.norm else {})

    def activation(self, layer: Dense | Conv) -> str:
        if layer.activation == "none":
            return "none"
        if known := self.chosen or layer.activation or self.network.activation:
            return str(known)
        about = "the activation of its hidden layers"
        self.answers.setting(ACTIVATION, about, self.network.usual_activation)
        # Only `inspect` goes on from here, and it should show no activation that may be wrong.
        return "none"


def place_streams(
    draft: PolicyDraft, part: str, side: SavedTower, leaves: list[Leaf], filters: list[Filter]
) -> None:
    streams = list(side.streams.values())
    draft.parts[part] = [tensor for stream in streams for tensor in stream.weights]
    _place_normalisers(draft, part, streams, leaves)
    pairs = list(zip(leaves, streams, strict=False))
    if images := [(leaf, stream) for leaf, stream in pairs if stream.convs]:
        draft.set("encoder.images", [leaf.name or "obs" for leaf, _ in images])
        draft.set("encoder.filters", [conv.row() for conv in filters])
        draft.options["encoder.kind"] = "conv"
        if any(conv.pool for conv in filters):
            draft.options["encoder.pools"] = [list(conv.pool) for conv in filters]
    for _, stream in images:
        for conv in stream.convs:
            draft.set(ACTIVATION, draft.activation(conv))
            draft.set("encoder.bias", conv.bias is not None)
            draft.set("encoder.norm", bool(conv.norm))
            if conv.norm:
                draft.options |= {"encoder.norm_over": "map", "encoder.norm_eps": 1e-5}
        draft.stack("encoder", stream.dense, "encoder.image_hiddens", None)
    if _has_dense(streams):
        own = [stream.dense for stream in streams if not stream.convs]
        draft.options["encoder.kind"] = "multi-stream"
        draft.set("encoder.stream_hiddens", [[x.outputs for x in dense] for dense in own])
        draft.options.setdefault("encoder.images", [])
        for layer in (layer for dense in own for layer in dense):
            draft.set("encoder.stream_activation", draft.activation(layer))


def _place_normalisers(
    draft: PolicyDraft, part: str, streams: list[InputBranch], leaves: list[Leaf]
) -> None:
    names = []
    # One stream may be several observation keys that were flattened and joined.
    groups = [leaves] if len(streams) == 1 else [[leaf] for leaf in leaves]
    for stream, group in zip(streams, groups, strict=True):
        if (normaliser := stream.normaliser) is None:
            continue
        sizes = [leaf.size for leaf in group]
        if sum(sizes) != normaliser.mean.numel() or not all(f.continuous for f in group):
            raise RebuildError("its normaliser does not fit the observation")
        draft.set("encoder.normalize_eps", normaliser.eps)
        draft.set("encoder.normalize_eps_on", normaliser.eps_on)
        draft.set("encoder.normalize_clip", normaliser.clip)
        seen = torch.zeros(()) if normaliser.count is None else normaliser.count
        shares = (tensor.flatten().split(sizes) for tensor in normaliser.tensors)
        for leaf, mean, var in zip(group, *shares, strict=True):
            names.append(leaf.name or "obs")
            nested = ".pixels" if stream.convs else ".0" if _has_dense(streams) else ""
            prefix = f"{part}.streams.{leaves.index(leaf)}{nested}.standardize"
            draft.named |= {
                f"{prefix}.mean": mean.reshape(leaf.shape),
                f"{prefix}.var": var.reshape(leaf.shape),
                f"{prefix}.count": seen.reshape(()).round().long(),
            }
    which = names if 0 < len(names) < len(leaves) else bool(names)
    if part == "encoder":
        draft.options["encoder.normalize"] = which
    elif which != draft.options["encoder.normalize"]:
        draft.options["encoder.critic_normalize"] = which


def _has_dense(streams: list[InputBranch]) -> bool:
    """Whether an observation key that is no image has layers of its own."""
    return any(stream.dense and not stream.convs for stream in streams)
