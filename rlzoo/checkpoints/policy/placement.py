"""A network's layers as the options and weights of the zoo's own policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from gymnasium import Space

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.policy.draft import HiddenLayers, PolicyDraft, place_streams, take_activation
from rlzoo.checkpoints.policy.layers import Dense, Recurrent, are_equal, folded_in, tensors_of
from rlzoo.checkpoints.policy.network import Network, SavedTower
from rlzoo.checkpoints.policy.observations import MatchedObservation, ObservationMatcher, filters_of
from rlzoo.checkpoints.translation import Translation
from rlzoo.contract.actions import ActionLayout
from rlzoo.errors import RebuildError
from rlzoo.spaces.leaves import leaves_of, size_of

_PLAIN = {
    "mask": False,
    "encoder.scale": 1.0,
    "encoder.layout": "chw",
    "encoder.flatten": "chw",
    "head.log_std_min": None,
    "head.log_std_max": None,
}


def translate(network: Network, answers: Answers) -> tuple[Translation, Space[Any]]:
    """The translation and its observation space. A critic that has no place is left out."""
    placer = _Placer(network, answers)
    if network.critics:
        with optional_critic(answers):
            return placer.place(list(map(SavedTower.of, network.critics)))
    return placer.place([])


@contextmanager
def optional_critic(answers: Answers) -> Iterator[None]:
    """Turn a RebuildError into a note, since acting needs no critic."""
    try:
        yield
    except RebuildError as error:
        answers.notes.append(f"The critic is left out of the model, since {error}.")


class _Placer:
    def __init__(self, network: Network, answers: Answers) -> None:
        self.network, self.answers = network, answers
        self.actor = SavedTower.of(network.actor)
        self.chosen = take_activation(answers)
        convs = next((s.convs for s in self.actor.streams.values() if s.convs), [])
        self.filters = filters_of(convs, answers) if convs else []

    def place(self, critics: list[SavedTower]) -> tuple[Translation, Space[Any]]:
        network, actor = self.network, self.actor
        self.draft = PolicyDraft(network, self.answers, self.chosen)
        self.action_values = network.options.get("critic.kind") == "q"
        self.observation = self._observation(critics[0] if critics else None)
        place_streams(self.draft, "encoder", actor, self.observation.actor, self.filters)
        dueling = SavedTower.of(network.dueling) if network.dueling else None
        partner = dueling or (critics[0] if critics else None)
        shared = partner is not None and _shares(actor, partner)
        cut = _common(actor, partner) if partner and (shared or dueling) else self._own_trunk()
        if actor.core and actor.core not in actor.hidden[:cut]:
            if dueling:
                raise RebuildError("its two streams part before its RNN")
            cut = actor.hidden.index(actor.core) + 1
        alike = len(self.draft.alike(actor.hidden[cut:]))
        if partner is None and cut + alike < len(actor.hidden):
            # The head's layers must be alike, and the neck can take those before them.
            cut += alike
        self._trunk(actor.hidden[:cut])
        self._head(actor.hidden[cut:], dueling, cut)
        if critics:
            self._critics(critics, _common(actor, critics[0]) if shared else None)
        formula = network.options | ({} if critics else {"critic.kind": "none"})
        options = _PLAIN | self.draft.options | formula
        translation = Translation(options, self.draft.parts, self.draft.named)
        translation.folded = folded_in(network.actor)
        return translation, self.observation.space

    def _observation(self, critic: SavedTower | None) -> MatchedObservation:
        own = None
        if critic:
            width = critic.inputs - (size_of(self.network.act_space) if self.action_values else 0)
            if width < 1:
                raise RebuildError("it does not read the observation and the action together")
            own = None if width == self.actor.inputs else width
            if own and (self.filters or len(self.actor.streams) > 1):
                raise RebuildError("it reads other observations than the actor")
        found = ObservationMatcher(
            self.network, self.actor, self.filters, self.answers
        ).observation(own)
        every = [leaf.name for leaf in leaves_of(found.space) if leaf.readable]
        for key, leaves in (("actor_reads", found.actor), ("critic_reads", found.critic)):
            if leaves and (names := [leaf.name for leaf in leaves]) != every:
                self.draft.options[key] = names
        if critic and not found.critic:
            raise RebuildError(f"the observation has no part with the {own} values that it reads")
        return found

    def _own_trunk(self) -> int:
        """How many hidden layers go to the encoder, where no other side has a say in it."""
        streams, alike = self.actor.streams.values(), self.draft.alike(self.actor.hidden)
        # The encoder's convs and dense layers share its options for norms and biases.
        forms = {
            (bool(layer.norm), layer.bias is None)
            for layer in (*alike, *(conv for stream in streams for conv in stream.convs))
            if not isinstance(layer, Recurrent)
        }
        return 0 if any(stream.dense for stream in streams) or len(forms) > 1 else len(alike)

    def _trunk(self, layers: HiddenLayers) -> None:
        core = self.actor.core
        cut = layers.index(core) if core else min(self._own_trunk(), len(layers))
        if self.draft.options.get("encoder.kind") == "multi-stream" and cut > 1:
            raise RebuildError("it has dense layers for each key, and several more before its RNN")
        self.draft.stack("encoder", layers[:cut], "encoder.hiddens", "encoder")
        if core:
            self.draft.options |= {"core.kind": core.kind, "core.size": core.outputs}
            self.draft.options |= {
                "core.layers": len(core.cells),
                "core.bias": len(core.cells[0]) > 2,
            }
            self._core("", core)
        self.draft.stack("neck", layers[cut + 1 if core else cut :], "neck.hiddens", "neck")

    def _core(self, side: str, core: Recurrent) -> None:
        self.draft.parts[f"{side}core"] = replace(core, norm=()).tensors
        if core.norm:
            self.draft.options["core.norm"] = True
            self.draft.parts[f"{side}core_norm"] = list(core.norm)

    def _head(self, layers: HiddenLayers, dueling: SavedTower | None, cut: int) -> None:
        self.draft.stack("head", layers, "head.hiddens", "head")
        self.draft.last("head", self.actor.last, "head")
        if dueling:
            self.draft.options["head.dueling"] = True
            self.draft.stack("head", dueling.hidden[cut:], "head.hiddens", "head")
            self.draft.last("head", dueling.last, "head")
        if self.network.std is not None:
            self.draft.options["head.log_std"] = "free"
            self.draft.parts["head"].append(self.network.std.flatten())

    def _critics(self, critics: list[SavedTower], common: int | None) -> None:
        first, core = critics[0], critics[0].core
        if any(c.last.outputs != 1 for c in critics) or (critics[1:] and not self.action_values):
            raise RebuildError("it estimates several values")
        has_own_core = core is not None and core not in first.hidden[: common or 0]
        if self.action_values and has_own_core:
            raise RebuildError("it estimates Q(s, a) with an RNN of its own")
        if common is None:
            self.draft.options["shared"] = False
            if _stream_shapes(first) != _stream_shapes(self.actor):
                raise RebuildError("its first layers are unlike the actor's")
            place_streams(
                self.draft, "critic.encoder", first, self.observation.critic, self.filters
            )
            cut = first.hidden.index(core) if core else self._critics_trunk(first)
            self.draft.stack(
                "encoder", first.hidden[:cut], "encoder.critic_hiddens", "critic.encoder"
            )
        else:
            cut, own = common, self.actor.core
            before = [side.hidden.index(side.core) for side in (self.actor, first) if side.core]
            if has_own_core or (own and own not in self.actor.hidden[:cut]):
                if set(before) != {cut}:
                    raise RebuildError("it shares only some of the layers before an RNN")
                self.draft.options["shared"] = "encoder"
        if self.draft.options.get("shared", True) is not True:
            self._critics_core(core)
            cut += 1 if core else 0
        for critic in critics:
            layers = [*critic.hidden[cut:], critic.last]
            if self.action_values and self.network.raw_actions and isinstance(layers[0], Dense):
                layers[0] = _reading_units(layers[0], self.network.act_space)
            self.draft.stack("critic", layers[:-1], "critic.hiddens", "critic.head")
            self.draft.last("critic", layers[-1], "critic.head")
        self.draft.options["critic.kind"] = "q" if self.action_values else "value"
        self.draft.options["critic.count"] = len(critics)

    def _critics_trunk(self, critic: SavedTower) -> int:
        """Its first layers go to its own encoder if they are like the actor's."""
        alike = (
            [] if self.action_values or not self._own_trunk() else self.draft.alike(critic.hidden)
        )
        return (
            len(alike)
            if alike and self.draft.style(alike[0]) == self.draft.style(self.actor.hidden[0])
            else 0
        )

    def _critics_core(self, core: Recurrent | None) -> None:
        own = self.actor.core
        forms = [c and (c.kind, c.outputs, len(c.cells)) for c in (own, core)]
        if forms[0] != forms[1]:
            self.draft.options["critic.core"] = core.kind if core else "none"
        if core:
            if bool(core.norm) != bool(own and own.norm):
                raise RebuildError("its RNN is unlike the actor's")
            if forms[0] != forms[1]:
                self.draft.options["critic.core_size"] = core.outputs
                self.draft.options["critic.core_layers"] = len(core.cells)
            self._core("critic.", core)


def _reading_units(layer: Dense, actions: Space[Any]) -> Dense:
    """The same function of an action that comes in -1..1 units, as the zoo's critics get it."""
    [box] = ActionLayout(actions).boxes
    if layer.bias is None:
        raise RebuildError("its first layer has no bias")
    observed, acted = layer.weight.split([layer.inputs - box.leaf.size, box.leaf.size], 1)
    weight = torch.cat([observed, acted * box.radius.on(acted)], 1)
    return replace(layer, weight=weight, bias=layer.bias + (acted * box.centre.on(acted)).sum(1))


def _stream_shapes(side: SavedTower) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in stream.weights] for stream in side.streams.values()]


def _common(first: SavedTower, second: SavedTower) -> int:
    """How many hidden layers the two start with in common."""
    pairs = zip(first.hidden, second.hidden, strict=False)
    return len(list(takewhile(lambda pair: are_equal(pair[0].tensors, pair[1].tensors), pairs)))


def _shares(first: SavedTower, second: SavedTower) -> bool:
    weights = [[x for s in side.streams.values() for x in s.weights] for side in (first, second)]
    statistics = [
        tensors_of([s.normaliser for s in side.streams.values() if s.normaliser])
        for side in (first, second)
    ]
    return (
        are_equal(*weights)
        and are_equal(*statistics)
        and bool(weights[0] or _common(first, second))
    )
