"""How to call one method of a user's network, and making that call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout
from rlzoo.custom.calling.attributes import AttributeKey, holder_at
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.modes import guarded_step, without_validation
from rlzoo.torch_tools.private import has_hooks
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

#: Tuples, lists and dicts as the code nests its hidden state, with a name for each tensor.
Nesting = Any
_READ_AS_THEY_ARE = (
    torch.distributions.Categorical,
    torch.distributions.Bernoulli,
    torch.distributions.Normal,
)


@dataclass(frozen=True)
class ModelSpaces:
    obs_space: Space[Any]
    leaves: Sequence[Leaf]
    layout: ActionLayout


@dataclass(frozen=True)
class StateSlot:
    """One tensor of the hidden state, in the code's own layout.

    `shape` is for a batch of one, and `axis` is its batch axis.
    """

    shape: tuple[int, ...]
    axis: int | None

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.axis)

    def taken(self, entry: Tensor) -> Tensor:
        """Copy a [B, *entry_shape] state entry into the layout that the code takes."""
        x = entry[0] if self.axis is None else entry.movedim(0, self.axis)
        return x.clone(memory_format=torch.contiguous_format)

    def entry(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return x.reshape(1, *self.shape)
        shape = [-1 if axis == self.axis else size for axis, size in enumerate(self.shape)]
        return x.reshape(shape).movedim(self.axis, 0)


@dataclass(frozen=True)
class MethodArgument:
    """What a further argument gets.

    `value` is the constant, the Nesting of the hidden state, or a number and a shape to fill.
    """

    kind: Literal["constant", "state", "filled", "action", "prev_action", "device"]
    value: Any = None


@dataclass(frozen=True)
class MethodCall:
    """How one method is called: the form of its observation, its arguments and its hidden state."""

    #: A method or a submodule, dotted from the user's network.
    path: str
    form: ObservationForm = field(default_factory=ObservationForm)
    #: Whether it takes a batch. If not, it is called once for each batch element.
    batched: bool = False
    #: Those after the observation, by name.
    arguments: Mapping[str, MethodArgument] = field(default_factory=dict)
    slots: Mapping[str, StateSlot] = field(default_factory=dict)
    #: Hidden state that comes in one tuple with the observation.
    packed: Nesting = None
    #: Hidden state that is kept on an object, by module and attribute.
    attributes: Mapping[AttributeKey, Nesting] = field(default_factory=dict)
    #: Lists that every call appends to, such as saved log-probabilities.
    logs: tuple[AttributeKey, ...] = ()
    #: Attributes that hold these values during the call, such as an epsilon of 0.
    settings: Mapping[AttributeKey, Any] = field(default_factory=dict)
    #: Whether it explores on high samples of NumPy's or Python's generator, and not on low ones.
    explores_on_high_samples: bool = False
    #: Whether the method samples only while its own object is in train mode.
    samples_in_training: bool = False
    #: Whether to sample a distribution that it returns, to see what that does with its parameters.
    samples_results: bool = True
    #: A submodule whose features it takes in place of the observation.
    encoder: str | None = None

    @property
    def takes_action(self) -> bool:
        return any(argument.kind == "action" for argument in self.arguments.values())

    @property
    def takes_previous_action(self) -> bool:
        return any(argument.kind == "prev_action" for argument in self.arguments.values())

    def with_constant(self, name: str, value: Any) -> "MethodCall":
        return replace(self, arguments={**self.arguments, name: MethodArgument("constant", value)})

    def observations(self, network: nn.Module, spaces: ModelSpaces, inputs: Inputs) -> Tensors:
        return self.form.tensors(spaces.leaves, inputs, float_reference(network).dtype)

    def make(
        self,
        network: nn.Module,
        spaces: ModelSpaces,
        inputs: Inputs,
        observations: Tensors,
        state: Inputs,
        interceptor: Interceptor | None,
    ) -> tuple[Any, dict[AttributeKey, Any]]:
        """Call the method. Returns its result, and the hidden state that it left in attributes."""
        like = float_reference(network)
        hidden = {name: slot.taken(state[name].to(like.dtype)) for name, slot in self.slots.items()}
        values: dict[str, Any] = observations
        if self.form.numpy:
            # While an export is traced there are no values, and the interceptor supplies them.
            traced = interceptor is not None and interceptor.given
            values = {n: _as_array(x, blank=bool(traced)) for n, x in observations.items()}
        first = self.form.nested(spaces.obs_space, spaces.leaves, values)
        first = first if self.packed is None else (first, filled(self.packed, hidden))
        batch_size = inputs[spaces.leaves[0].key("obs")].shape[0]
        others = {
            name: self._value(argument, spaces, inputs, hidden, like, batch_size)
            for name, argument in self.arguments.items()
        }

        def call() -> Any:
            given = first if self.encoder is None else resolve(network, self.encoder)(first)
            method = resolve(network, self.path)
            if interceptor and interceptor.stop and isinstance(method, nn.Module):
                # It cannot be stopped inside the call of a module.
                method = method if has_hooks(method) else method.forward
            result = method(given, **others)
            return sampled(result) if self.samples_results else result

        with guarded_step(), self._prepared(network, hidden):
            if interceptor is None:
                result = call()
            else:
                with without_validation():
                    result = interceptor.call(call)
            return result, {
                key: getattr(holder_at(network, key[0]), key[1]) for key in self.attributes
            }

    def _value(
        self,
        argument: MethodArgument,
        spaces: ModelSpaces,
        inputs: Inputs,
        hidden: Tensors,
        like: Tensor,
        batch_size: int,
    ) -> Any:
        leading = {"batch": (batch_size,), "nothing": (), "batch and time": (batch_size, 1)}[
            self.form.leading
        ]
        if argument.kind == "state":
            return filled(argument.value, hidden)
        if argument.kind == "filled":
            number, shape = argument.value
            return torch.full((*leading, *shape), number, device=like.device).to(
                torch.bool if isinstance(number, bool) else like.dtype
            )
        if argument.kind in ("action", "prev_action"):
            keys = [leaf.key(argument.kind) for leaf in spaces.layout.leaves]
            parts = [inputs[key].reshape(*leading, -1) for key in keys]
            return torch.cat([part.to(like.dtype) for part in parts], -1)
        return like.device if argument.kind == "device" else argument.value

    @contextmanager
    def _prepared(self, network: nn.Module, hidden: Tensors) -> Iterator[None]:
        """Set the hidden state and the settings on the user's objects, and undo that afterwards."""
        settings = {key: filled(nesting, hidden) for key, nesting in self.attributes.items()}
        settings |= self.settings
        if self.samples_in_training:
            settings[self.path.rpartition(".")[0], "training"] = True
        with ExitStack() as undo:
            for key, value in settings.items():
                holder = holder_at(network, key[0])
                undo.callback(setattr, holder, key[1], getattr(holder, key[1], None))
                setattr(holder, key[1], value)
            for key in self.logs:
                items = getattr(holder_at(network, key[0]), key[1])
                undo.callback(items.__delitem__, slice(len(items), None))
            yield


def resolve(network: nn.Module, path: str) -> Any:
    """The method or submodule at this path. A module stands for its `forward`, so hooks run."""
    names = path.split(".")
    found = reduce(getattr, names[:-1], owner(network))
    return (
        found
        if names[-1] == "forward" and isinstance(found, nn.Module)
        else getattr(found, names[-1])
    )


def filled(nesting: Nesting, tensors: Inputs) -> Any:
    if isinstance(nesting, str):
        return tensors[nesting]
    if isinstance(nesting, dict):
        return {key: filled(part, tensors) for key, part in nesting.items()}
    return type(nesting)(filled(part, tensors) for part in nesting)


def sampled(result: Any) -> Any:
    """Replace each distribution in the result by a sample, unless its parameters say everything."""
    if type(result) in (tuple, list):
        return type(result)(map(sampled, result))
    if type(result) is dict:
        return {key: sampled(value) for key, value in result.items()}
    inner = result.base_dist if isinstance(result, torch.distributions.Independent) else result
    samples = callable(getattr(type(result), "sample", None))
    return result.sample() if samples and not isinstance(inner, _READ_AS_THEY_ARE) else result


def _as_array(x: Tensor, blank: bool) -> Any:
    return np.zeros(tuple(x.shape), np.float32) if blank else x.detach().cpu().numpy().copy()
