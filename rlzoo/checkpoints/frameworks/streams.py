"""The normaliser, convs and dense layers of each leaf, as the streams of the zoo's encoders."""

import torch

from rlzoo.checkpoints.frameworks.draft import ACTIVATION, Draft
from rlzoo.checkpoints.frameworks.network import Side, Stream
from rlzoo.errors import Obstacle
from rlzoo.nn.layers.filters import Filter
from rlzoo.spaces.leaves import Leaf


def place_streams(
    draft: Draft, part: str, side: Side, leaves: list[Leaf], filters: list[Filter]
) -> None:
    streams = list(side.streams.values())
    draft.parts[part] = [tensor for stream in streams for tensor in stream.weights]
    _place_normalisers(draft, part, streams, leaves)
    pairs = list(zip(leaves, streams, strict=False))
    if images := [(leaf, stream) for leaf, stream in pairs if stream.convs]:
        draft.set("encoder.images", [leaf.name or "obs" for leaf, _ in images])
        draft.set("encoder.filters", [conv.row() for conv in filters])
        draft.options["encoder.kind"] = "conv"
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


def _place_normalisers(draft: Draft, part: str, streams: list[Stream], leaves: list[Leaf]) -> None:
    names = []
    # One stream may be several leaves that were flattened and joined.
    groups = [leaves] if len(streams) == 1 else [[leaf] for leaf in leaves]
    for stream, group in zip(streams, groups, strict=True):
        if (normaliser := stream.normaliser) is None:
            continue
        sizes = [leaf.size for leaf in group]
        if sum(sizes) != normaliser.mean.numel() or not all(f.continuous for f in group):
            raise Obstacle("its normaliser does not fit the observation")
        draft.set("encoder.normalize_eps", normaliser.eps)
        draft.set("encoder.normalize_eps_on", normaliser.eps_on)
        draft.set("encoder.normalize_clip", normaliser.clip)
        seen = torch.zeros(()) if normaliser.count is None else normaliser.count
        shares = (tensor.flatten().split(sizes) for tensor in normaliser.tensors)
        for leaf, mean, var in zip(group, *shares, strict=True):
            names.append(leaf.name or "obs")
            nested = ".pixels" if stream.convs else ".0" * _has_dense(streams)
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


def _has_dense(streams: list[Stream]) -> bool:
    """Whether a leaf that is no image has layers of its own."""
    return any(stream.dense and not stream.convs for stream in streams)
