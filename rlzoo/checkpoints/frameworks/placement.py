"""A network's layers as the options and weights of the zoo's own policy."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from gymnasium import Space

from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.checkpoints.frameworks.layers import Conv, Dense, Recurrent, same, tensors_of
from rlzoo.checkpoints.frameworks.network import Network, Side, Stream
from rlzoo.checkpoints.frameworks.observations import Fitter, Observation, filters_of
from rlzoo.checkpoints.questions import Told
from rlzoo.checkpoints.translation import Translation
from rlzoo.errors import Obstacle
from rlzoo.spaces.leaves import Leaf, leaves_of, size_of

Hidden = Sequence[Dense | Recurrent]

_ACTIVATION = "encoder.activation"
_PLAIN = {
    "mask": False,
    "encoder.scale": 1.0,
    "encoder.layout": "chw",
    "encoder.flatten": "chw",
    "head.log_std_min": None,
    "head.log_std_max": None,
}


def translate(network: Network, told: Told) -> tuple[Translation, Space[Any]]:
    """The translation and its observation space. A critic that has no place is left out."""
    placer = _Placer(network, told)
    if network.critics:
        try:
            return copy(placer).place(list(map(Side.of, network.critics)))
        except Obstacle as obstacle:
            placed = placer.place([])
            told.notes.append(f"The critic is left out of the model, since {obstacle}.")
            return placed
    return placer.place([])


class _Placer:
    def __init__(self, network: Network, told: Told) -> None:
        self.network, self.told = network, told
        self.actor = Side.of(network.actor)
        self.chosen = None
        if _ACTIVATION in told.options:
            given = {_ACTIVATION: told.options.pop(_ACTIVATION)}
            self.chosen = resolve(FACTORIES["policy"], [], given).values()[_ACTIVATION]
        convs = next((s.convs for s in self.actor.streams.values() if s.convs), [])
        self.filters = filters_of(convs, told) if convs else []

    def place(self, critics: list[Side]) -> tuple[Translation, Space[Any]]:
        network, actor = self.network, self.actor
        self.options: dict[str, Any] = {"encoder.hiddens": []}
        self.result = Translation({})
        self.action_values = network.options.get("critic.kind") == "q"
        self.observation = self._observation(critics[0] if critics else None)
        self._streams("encoder", actor, self.observation.actor)
        dueling = Side.of(network.dueling) if network.dueling else None
        partner = dueling or (critics[0] if critics else None)
        shared = partner is not None and _shares(actor, partner)
        cut = _common(actor, partner) if partner and (shared or dueling) else self._own_trunk()
        if actor.core and actor.core not in actor.hidden[:cut]:
            if dueling:
                raise Obstacle("its two streams part before its memory")
            cut = actor.hidden.index(actor.core) + 1
        self._trunk(actor.hidden[:cut])
        self._head(actor.hidden[cut:], dueling, cut)
        if critics:
            self._critics(critics, _common(actor, critics[0]) if shared else None)
        formula = network.options | ({} if critics else {"critic.kind": "none"})
        self.result.options = _PLAIN | self.options | formula
        return self.result, self.observation.space

    def _observation(self, critic: Side | None) -> Observation:
        own = None
        if critic and not self.filters and len(self.actor.streams) == 1:
            width = critic.inputs - self.action_values * size_of(self.network.act_space)
            if width < 1:
                raise Obstacle("it does not read the observation and the action together")
            own = None if width == self.actor.inputs else width
        found = Fitter(self.network, self.actor, self.filters, self.told).observation(own)
        every = [leaf.name for leaf in leaves_of(found.space) if leaf.readable]
        for key, leaves in (("actor_reads", found.actor), ("critic_reads", found.critic)):
            if leaves and (names := [leaf.name for leaf in leaves]) != every:
                self.options[key] = names
        if critic and not found.critic:
            raise Obstacle(f"the observation has no part with the {own} values that it reads")
        return found

    def _own_trunk(self) -> int:
        """How many hidden layers go to the encoder, where no other side has a say in it."""
        own = any(stream.dense for stream in self.actor.streams.values())
        return 0 if own else len(self._alike(self.actor.hidden))

    def _trunk(self, layers: Hidden) -> None:
        core = self.actor.core
        cut = layers.index(core) if core else min(self._own_trunk(), len(layers))
        if self.options.get("encoder.kind") == "multi-stream" and cut > 1:
            raise Obstacle("it has dense layers for each key, and several more before its memory")
        self._stack("encoder", layers[:cut], "encoder.hiddens", "encoder")
        if core:
            self.options |= {"core.kind": core.kind, "core.size": core.outputs}
            self.options |= {"core.layers": len(core.cells), "core.bias": len(core.cells[0]) > 2}
            self._core("", core)
        self._stack("neck", layers[cut + bool(core) :], "neck.hiddens", "neck")

    def _core(self, side: str, core: Recurrent) -> None:
        self.result.parts[f"{side}core"] = replace(core, norm=()).tensors
        if core.norm:
            self.options["core.norm"] = True
            self.result.parts[f"{side}core_norm"] = list(core.norm)

    def _head(self, layers: Hidden, dueling: Side | None, cut: int) -> None:
        self._stack("head", layers, "head.hiddens", "head")
        self._last("head", self.actor.last, "head")
        if dueling:
            self.options["head.dueling"] = True
            self._stack("head", dueling.hidden[cut:], "head.hiddens", "head")
            self._last("head", dueling.last, "head")
        if self.network.std is not None:
            self.options["head.log_std"] = "free"
            self.result.parts["head"].append(self.network.std.flatten())

    def _critics(self, critics: list[Side], common: int | None) -> None:
        first, core = critics[0], critics[0].core
        if any(c.last.outputs != 1 for c in critics) or (critics[1:] and not self.action_values):
            raise Obstacle("it estimates several values")
        has_own_core = core is not None and core not in first.hidden[: common or 0]
        if self.action_values and has_own_core:
            raise Obstacle("it estimates Q(s, a) with a memory of its own")
        if common is None:
            self.options["shared"] = False
            self._streams("critic.encoder", first, self.observation.critic)
            cut = first.hidden.index(core) if core else self._critics_trunk(first)
            self._stack("encoder", first.hidden[:cut], "encoder.critic_hiddens", "critic.encoder")
        else:
            cut, own = common, self.actor.core
            before = [side.hidden.index(side.core) for side in (self.actor, first) if side.core]
            if has_own_core or (own and own not in self.actor.hidden[:cut]):
                if set(before) != {cut}:
                    raise Obstacle("it shares only some of the layers before a memory")
                self.options["shared"] = "encoder"
        if self.options.get("shared", True) is not True:
            self._critics_core(core)
            cut += bool(core)
        for critic in critics:
            self._stack("critic", critic.hidden[cut:], "critic.hiddens", "critic.head")
            self._last("critic", critic.last, "critic.head")
        self.options["critic.kind"] = "q" if self.action_values else "value"
        self.options["critic.count"] = len(critics)

    def _critics_trunk(self, critic: Side) -> int:
        """Its first layers go to its own encoder if they are like the actor's."""
        alike = [] if self.action_values or not self._own_trunk() else self._alike(critic.hidden)
        return (
            len(alike)
            if alike and self._style(alike[0]) == self._style(self.actor.hidden[0])
            else 0
        )

    def _critics_core(self, core: Recurrent | None) -> None:
        own = self.actor.core
        forms = [c and (c.kind, c.outputs, len(c.cells)) for c in (own, core)]
        if forms[0] != forms[1]:
            self.options["critic.core"] = core.kind if core else "none"
        if core:
            if bool(core.norm) != bool(own and own.norm):
                raise Obstacle("its memory is unlike the actor's")
            if forms[0] != forms[1]:
                self.options["critic.core_size"] = core.outputs
                self.options["critic.core_layers"] = len(core.cells)
            self._core("critic.", core)

    def _streams(self, part: str, side: Side, leaves: list[Leaf]) -> None:
        streams = list(side.streams.values())
        forms = [
            [[x.shape for x in s.weights] for s in f.streams.values()] for f in (side, self.actor)
        ]
        if forms[0] != forms[1]:
            raise Obstacle("its first layers are unlike the actor's")
        self.result.parts[part] = [tensor for stream in streams for tensor in stream.weights]
        self._normalisers(part, streams, leaves)
        pairs = list(zip(leaves, streams, strict=False))
        if images := [(leaf, stream) for leaf, stream in pairs if stream.convs]:
            self._set("encoder.images", [leaf.name or "obs" for leaf, _ in images])
            self._set("encoder.filters", [conv.row() for conv in self.filters])
            self.options["encoder.kind"] = "conv"
        for _, stream in images:
            for conv in stream.convs:
                self._set(_ACTIVATION, self._activation(conv))
                self._set("encoder.bias", conv.bias is not None)
            self._stack("encoder", stream.dense, "encoder.image_hiddens", None)
        if any(stream.dense for stream in streams if not stream.convs):
            own = [stream.dense for stream in streams if not stream.convs]
            self.options["encoder.kind"] = "multi-stream"
            self._set("encoder.stream_hiddens", [[x.outputs for x in dense] for dense in own])
            self.options.setdefault("encoder.images", [])
            for layer in (layer for dense in own for layer in dense):
                self._set("encoder.stream_activation", self._activation(layer))

    def _normalisers(self, part: str, streams: list[Stream], leaves: list[Leaf]) -> None:
        names = []
        # One stream may be several leaves that were flattened and joined.
        groups = [leaves] if len(streams) == 1 else [[leaf] for leaf in leaves]
        for stream, group in zip(streams, groups, strict=True):
            if (normaliser := stream.normaliser) is None:
                continue
            sizes = [leaf.size for leaf in group]
            if sum(sizes) != normaliser.mean.numel() or not all(f.continuous for f in group):
                raise Obstacle("its normaliser does not fit the observation")
            self._set("encoder.normalize_eps", normaliser.eps)
            self._set("encoder.normalize_eps_on", normaliser.eps_on)
            self._set("encoder.normalize_clip", normaliser.clip)
            seen = torch.zeros(()) if normaliser.count is None else normaliser.count
            shares = (tensor.flatten().split(sizes) for tensor in normaliser.tensors)
            for leaf, mean, var in zip(group, *shares, strict=True):
                names.append(leaf.name or "obs")
                nested = ".pixels" if stream.convs else ".0" * self._has_dense_streams()
                prefix = f"{part}.streams.{leaves.index(leaf)}{nested}.standardize"
                self.result.named |= {
                    f"{prefix}.mean": mean.reshape(leaf.shape),
                    f"{prefix}.var": var.reshape(leaf.shape),
                    f"{prefix}.count": seen.reshape(()).round().long(),
                }
        which = names if 0 < len(names) < len(leaves) else bool(names)
        if part == "encoder":
            self.options["encoder.normalize"] = which
        elif which != self.options["encoder.normalize"]:
            self.options["encoder.critic_normalize"] = which

    def _has_dense_streams(self) -> bool:
        return any(stream.dense and not stream.convs for stream in self.actor.streams.values())

    def _stack(self, group: str, layers: Hidden, widths: str, part: str | None) -> None:
        """Dense layers that differ only in width, as one group of options describes them."""
        self._set(
            widths, [layer.outputs for layer in layers], replacing=widths == "encoder.hiddens"
        )
        for layer in layers:
            for name, value in self._style(layer).items():
                apart = (group, name) == (
                    "encoder",
                    "activation",
                ) and "encoder.kind" in self.options
                self._set(f"{group}.{'dense_' * apart}{name}", value)
        if part and layers:
            self.result.parts.setdefault(part, []).extend(tensors_of(layers))

    def _last(self, group: str, layer: Dense, part: str) -> None:
        self._set(f"{group}.output_bias", layer.bias is not None)
        self.result.parts.setdefault(part, []).extend(layer.tensors)

    def _set(self, key: str, value: Any, replacing: bool = False) -> None:
        if not replacing and self.options.get(key, value) != value:
            raise Obstacle(f"its layers would need two values of {key}")
        self.options[key] = value

    def _alike(self, layers: Hidden) -> list[Dense | Recurrent]:
        dense = list(takewhile(lambda layer: isinstance(layer, Dense), layers))
        return list(takewhile(lambda layer: self._style(layer) == self._style(dense[0]), dense))

    def _style(self, layer: Dense | Recurrent) -> dict[str, Any]:
        if isinstance(layer, Recurrent):
            raise Obstacle("its memory stands in an unusual place")
        style = {"activation": self._activation(layer), "bias": layer.bias is not None}
        norm = {"norm_eps": 1e-5, "norm_after": layer.norm_after} if layer.norm else {}
        return style | {"norm": bool(layer.norm)} | norm

    def _activation(self, layer: Dense | Conv) -> str:
        if layer.activation == "none":
            return "none"
        if known := self.chosen or layer.activation or self.network.activation:
            return str(known)
        about = "the activation of its hidden layers"
        self.told.setting(_ACTIVATION, about, self.network.usual_activation)
        # Only `inspect` goes on from here, and it should show no activation that may be wrong.
        return "none"


def _common(first: Side, second: Side) -> int:
    """How many hidden layers the two start with in common."""
    pairs = zip(first.hidden, second.hidden, strict=False)
    return len(list(takewhile(lambda pair: same(pair[0].tensors, pair[1].tensors), pairs)))


def _shares(first: Side, second: Side) -> bool:
    weights = [[x for s in side.streams.values() for x in s.weights] for side in (first, second)]
    statistics = [
        tensors_of([s.normaliser for s in side.streams.values() if s.normaliser])
        for side in (first, second)
    ]
    return same(*weights) and same(*statistics) and bool(weights[0] or _common(first, second))
