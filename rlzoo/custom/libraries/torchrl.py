"""TorchRL's modules, which read and write a TensorDict."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributions

from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.libraries.convention import Convention, Decision, Part, Step, derives_from
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.images import guess_order, holds_pixels, is_image
from rlzoo.spaces.leaves import MASK, Leaf, assemble, size_of
from rlzoo.torch_tools.tensors import Tensors

Key = tuple[str, ...]
_IS_INIT, _ACTION = ("is_init",), ("action",)
_STARTED = "started"
# The names under which TorchRL's critics write.
_OUTPUTS = {"state_value": "value", "state_action_value": "q"}


class TensorDictModule(Convention):
    library = "TorchRL"
    method = "forward"
    looks_up_keys = True

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        super().__init__(network, spaces, options)
        self.known |= {"action", "state"}
        taken, self.written = list(map(_key, network.in_keys)), list(map(_key, network.out_keys))
        #: The hidden state: what it reads under a key, and writes under "next" and that key.
        self.carried = [key for key in taken if ("next", *key) in self.written]
        #: Whether the hidden state also says if the episode has begun.
        self.marks_start = _IS_INIT in taken and _has_own_start(network)
        if _ACTION in taken:
            self.reads = ("action",)
        self.takes_mask = (MASK,) in taken and not any(leaf.is_mask for leaf in spaces.leaves)
        supplied = [*self.carried, _IS_INIT, _ACTION, *([(MASK,)] if self.takes_mask else [])]
        supplied += [key[:1] for key in self.written if key[1:] and key[:1] not in self.written]
        self.places = _places([key for key in taken if key not in supplied], spaces)
        self.action_keys = self._action_keys(spaces) if _ACTION not in taken else {}
        self._choose_forms(spaces)

    @staticmethod
    def recognises(kind: type) -> bool:
        return derives_from(kind, "tensordict", "TensorDictModuleBase")

    def _action_keys(self, spaces: ModelSpaces) -> dict[tuple[Any, ...], Key]:
        """Where it writes each leaf of the action. Empty unless it writes them all."""
        named = self.options.get("action")
        if named is None:
            roots = [key for key in self.written if key[-1:] == _ACTION][-1:] or [_ACTION]
        else:
            roots = [tuple(str(named).split("."))]
        paths = [leaf.path for leaf in spaces.layout.leaves]
        for root in (*roots, ()):
            found = {path: (*root, *map(str, path)) for path in paths}
            if all(key in self.written for key in found.values()):
                return found
        keys = shorten(", ".join(map(".".join, self.written)), 200)
        if named is not None:
            raise RlzooError(f"call.action names {shorten(named)}, but the module writes {keys}.")
        self.notes.append(f"If one of {keys} is its action, give --set call.action=KEY.")
        return {}

    def _choose_forms(self, spaces: ModelSpaces) -> None:
        """An environment's transforms prepare pixels, so the module does not say how."""
        scale = 1.0
        if any(map(holds_pixels, spaces.leaves)):
            self.known.add("pixel_scale")
            scale = self.options.get("pixel_scale", 1 / 255)
            if "pixel_scale" not in self.options:
                about = "the factor on its pixels (ToTensorImage gives 1/255)"
                self.questions.append(Question(about, "call.pixel_scale", ("1/255", 1)))
        # TorchRL's convs take the channels first.
        turns = any(is_image(x) and guess_order(x.shape) == "hwc" for x in spaces.leaves)
        self.forms = [
            ObservationForm(turned=turned, pixel_scale=scale)
            for turned in ((True, False) if turns else (False,))
        ]
        #: Whether discrete observations come as one-hot, as from TorchRL's Gym environments.
        self.one_hot = any(x.categorical for x in spaces.leaves) and self.switch("one_hot", True)

    def initial_state(self, network: Any) -> Tensors:
        shapes = self.options.get("state", {})
        if not isinstance(shapes, dict):
            raise RlzooError("call.state takes a key and a shape, as in call.state.hidden=64.")
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def act(self, network: Any, step: Step) -> Decision:
        tensordict, size = sys.modules["tensordict"], step.batch_size
        given = {**self._observations(step), _IS_INIT: step.like.new_zeros(size, 1).bool()}
        given |= {
            key: step.state[name] for key in self.carried if (name := ".".join(key)) in step.state
        }
        if self.marks_start:
            given[_IS_INIT] = step.state.get(_STARTED, step.like.new_zeros(size, 1)) == 0
        if self.takes_mask:
            given[MASK,] = step.like.new_ones(size, step.spaces.layout.logits).bool()
        if self.reads:
            given[_ACTION] = step.action()
        data = tensordict.TensorDict(given, [size])
        with tensordict.nn.set_interaction_type(tensordict.nn.InteractionType.DETERMINISTIC):
            data = network(data)
        state = {".".join(key): data.get(("next", *key)) for key in self.carried}
        if self.marks_start:
            state[_STARTED] = step.like.new_ones(size, 1)
        outputs = self._outputs(data, size)
        if not self.action_keys:
            return Decision(state=state, outputs=outputs)
        leaves = step.spaces.layout.leaves
        actions = {x.path: _as_index(x, data.get(self.action_keys[x.path]), size) for x in leaves}
        action = assemble(step.spaces.layout.space, actions.get)
        return Decision(action, self._parts(network, data), state, outputs)

    def _observations(self, step: Step) -> dict[Key, Tensor]:
        found = {}
        for leaf in step.spaces.leaves:
            if (x := step.leaves.get(leaf.key("obs"))) is not None:
                x = step.flat([leaf]) if leaf.categorical and self.one_hot else x
                found[self.places[leaf.path]] = x.bool() if leaf.is_mask else x
        return found

    def _outputs(self, data: Any, size: int) -> Tensors:
        """The values and, if it gives no action, all else that it writes."""
        outputs = {}
        for key in self.written:
            x, name = data.get(key, None), _OUTPUTS.get(key[-1])
            if not isinstance(x, Tensor) or key[0] == "next":
                continue
            if name == "value" and x.numel() == size:
                outputs[name] = x.reshape(size)
            elif name == "q" and self.reads:
                outputs[name] = x.reshape(size, -1)
            elif name or not self.action_keys:
                outputs[".".join(("output", *key))] = x
        return outputs

    def _parts(self, network: Any, data: Any) -> list[Part]:
        by_key: dict[Key, Any] = {}
        for module in network.modules():
            if derives_from(type(module), "tensordict", "ProbabilisticTensorDictModule"):
                if not all(key in data.keys(include_nested=True) for key in module.in_keys):
                    return []
                whole = module.get_dist(data)
                parts = getattr(whole, "dists", {module.out_keys[0]: whole})
                by_key |= {_key(key): part for key, part in parts.items()}
        found = [by_key.get(key) for key in self.action_keys.values()]
        return [] if any(x is None for x in found) else [p for x in found for p in _part(x)]


def _key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def _has_own_start(network: Any) -> bool:
    """Whether a user's code reads is_init. TorchRL's own modules only clear their state at it."""
    return any(
        _IS_INIT in map(_key, module.in_keys)
        for module in network.modules()
        if TensorDictModule.recognises(type(module))
        and not derives_from(type(module), "tensordict", "TensorDictSequential")
        and not type(module).__module__.startswith("torchrl.")
    )


def _places(keys: list[Key], spaces: ModelSpaces) -> dict[tuple[Any, ...], Key]:
    """The key under which the module reads each leaf of the observation."""
    places = {leaf.path: tuple(map(str, leaf.path)) for leaf in spaces.leaves}
    # Some environments nest a Dict under one key.
    for root in dict.fromkeys([(), *(key[:1] for key in keys)]):
        rooted = {path: (*root, *key) for path, key in places.items()}
        if () not in places and all(any(x[: len(k)] == k for x in rooted.values()) for k in keys):
            return rooted
    if list(places) == [()] and len(keys) == 1:
        return {(): keys[0]}
    names = shorten(", ".join(map(".".join, keys)), 200)
    raise RlzooError(f"the module reads {names}. Give --obs as a Dict that has those keys.")


def _as_index(leaf: Leaf, action: Tensor, size: int) -> Tensor:
    """A discrete action as numbers, if it came as one-hot."""
    if not leaf.categorical or action.numel() != size * size_of(leaf.space):
        return action
    widths = (leaf.bounds[1] - leaf.bounds[0] + 1).ravel().tolist()
    return torch.stack(
        [x.long().argmax(-1) for x in action.reshape(size, -1).split(widths, -1)], -1
    )


def _part(distribution: Any) -> list[Part]:
    if derives_from(type(distribution), "torchrl", "TanhNormal"):
        return [Part(distribution.base_dist, True, distribution.low, distribution.high)]
    if derives_from(type(distribution), "torchrl", "Delta", "TanhDelta"):
        return []
    is_beta = isinstance(getattr(distribution, "base_dist", distribution), distributions.Beta)
    return [Part(distribution, low=0.0 if is_beta else -1.0)]
