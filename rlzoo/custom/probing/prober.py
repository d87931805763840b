"""Trial calls of a user's network, which leave it and the random generators as they were."""

import contextlib
import io
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo import memory
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import AttributeKey, attributes, left_unchanged
from rlzoo.custom.calling.call import MethodCall, ModelSpaces
from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.own_action import numbers_in
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.probing.recording import TrialRecorder
from rlzoo.errors import RlzooError, TooLargeError, is_interrupt, is_out_of_memory
from rlzoo.graph.calls import operands
from rlzoo.graph.nodes import Node
from rlzoo.graph.size_limits import PassLimit, PassTooLarge
from rlzoo.memory import MAKE_IT_SMALLER
from rlzoo.spaces.images import is_image
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned, float_reference

# Unlike any usual width, so that a batch axis can be told from the others.
_BATCH_SIZE = 7
# Past any limit that code is likely to put on an observation.
_FAR = 1e4


@dataclass(frozen=True)
class Trial:
    """One recorded call of a user's method."""

    call: MethodCall
    batch_size: int
    #: The hidden state that it was given.
    state: Inputs
    recorder: TrialRecorder
    result: Any
    #: The tensors of the result, by their dotted position or key.
    tensors: dict[str, Node]
    #: Its NumPy arrays and numbers, in the same way.
    numbers: Tensors
    #: The attributes in which it left other tensors, with what they held before and after.
    changed: dict[AttributeKey, tuple[Any, Any]]
    #: The lists that it appended to.
    grown: tuple[AttributeKey, ...]
    #: Whether it drew from NumPy's or Python's generator.
    samples_on_host: bool

    def nodes_of(self, roles: Mapping[str, list[Any]], wanted: Collection[str]) -> list[Node]:
        """The tensors in the wanted roles, whether those hold nodes or keys of the result."""
        parts = (part for role, found in roles.items() if role in wanted for part in found)
        return [node for part in parts if isinstance(node := self.tensors.get(part, part), Node)]

    def returned_values(self) -> Tensors:
        """The result's tensors, arrays and numbers, by their dotted position or key."""
        return {key: node.value for key, node in self.tensors.items()} | self.numbers

    def evidence(self) -> list[Tensor]:
        """The tensors that show what the call computed, as a discrete action does not."""
        samples = [node.sources[0] for node in self.recorder.called("multinomial", "argmax")]
        return [node.value for node in (*self.tensors.values(), *self.recorder.exits, *samples)]


class Prober:
    """Makes trial calls of a user's network, on made-up observations from its spaces."""

    def __init__(self, network: nn.Module, model: Model, options: Mapping[str, Any]) -> None:
        self.network, self.model = network, model
        self.name = model.name
        self.spaces = ModelSpaces(model.obs_space, model.obs_leaves, model.layout)
        #: The options `call.*`, without that prefix.
        self.options = options
        # A free log-std as long as the batch would pass for the value.
        self.batch_size = _BATCH_SIZE + 1 if model.layout.means == _BATCH_SIZE else _BATCH_SIZE
        self.recurrent = [
            m for m in network.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase)
        ]
        self._room = memory.available()
        self._inputs: dict[tuple[int, int], Tensors] = {}
        self._sampler = Model(model.obs_space, model.act_space)
        self._sampler.reads, self._sampler.module = ("action", "prev_action"), network

    def inputs(self, batch_size: int, seed: int = 0) -> Tensors:
        if (batch_size, seed) in self._inputs:
            return self._inputs[batch_size, seed]
        if self.has_values:
            values = batch_size * sum(leaf.size for leaf in self.spaces.leaves)
            memory.require(32 * values, f"a trial call of {self.name}", MAKE_IT_SMALLER, self._room)
        inputs = self._sampler.example_inputs(batch_size, 1, seed=seed)
        return self._inputs.setdefault(
            (batch_size, seed), {name: x[:, 0] for name, x in inputs.items()}
        )

    def far_inputs(self) -> list[Tensors]:
        """Single observations with each entry at zero, and far out on either side."""
        usual, masks = self.inputs(1), self.model.mask_leaves
        found = [dict(usual) for _ in range(3)]
        for leaf in (leaf for leaf in self.spaces.leaves if leaf.continuous and leaf not in masks):
            x = usual[leaf.key("obs")]
            signs = np.where(x.cpu().numpy() < 0, -1.0, 1.0)
            # Floats leave their stated bounds, in real environments and behind a normaliser.
            limits = (-_FAR, _FAR) if x.is_floating_point() and not is_image(leaf) else leaf.bounds
            for inputs, size in zip(found, (0, _FAR, -_FAR), strict=True):
                inputs[leaf.key("obs")] = x.new_tensor(np.clip(size * signs, *limits))
        return found

    @property
    def has_values(self) -> bool:
        return not float_reference(self.network).is_meta

    def example_state(self, call: MethodCall, batch_size: int, seed: int | None = 0) -> Tensors:
        """A random hidden state for the call. Without a seed, it is all zeros."""
        rng, like = np.random.default_rng(seed), float_reference(self.network)
        shapes = {name: (batch_size, *slot.entry_shape) for name, slot in call.slots.items()}
        scale = 0 if seed is None else 0.5
        return {n: like.new_tensor(scale * rng.uniform(-1, 1, s)) for n, s in shapes.items()}

    def run(
        self, call: MethodCall, inputs: Inputs | None = None, state: Inputs | None = None
    ) -> Trial:
        """Record one call. Whatever the user's code raises becomes an RlzooError with its line."""
        inputs = self.inputs(self.batch_size if call.batched else 1) if inputs is None else inputs
        batch_size = len(next(iter(inputs.values())))
        state = self.example_state(call, batch_size) if state is None else state
        with self.undisturbed(), self.within_memory(), seeded(call) as has_sampled:
            before = attributes(self.network)
            lengths = {key: len(value) for key, value in before.items() if isinstance(value, list)}
            copies = cloned(inputs)
            observations = call.observations(self.network, self.spaces, copies)
            recorder = TrialRecorder(self.network, observations)
            interceptor = Interceptor(observer=recorder.observe)
            result, kept = call.make(
                self.network, self.spaces, copies, observations, state, interceptor
            )
            # Inside the recorder, so that the log of a distribution's std is part of the graph.
            tensors = interceptor.call(lambda: tensors_in(result))
            after = attributes(self.network) | kept
            grown = tuple(key for key, n in lengths.items() if len(before[key]) > n)
            sampled = has_sampled()
            changed = {
                key: (before.get(key), value)
                for key, value in after.items()
                if key not in grown and any(map(recorder.has_made, operands(value)))
            }
        nodes = {key: recorder.node_of(tensor) for key, tensor in tensors.items()}
        numbers = numbers_in(result)
        return Trial(
            call, batch_size, state, recorder, result, nodes, numbers, changed, grown, sampled
        )

    def attempt(
        self, call: MethodCall, inputs: Inputs | None = None, state: Inputs | None = None
    ) -> Trial | None:
        """`run`, or None if the code cannot be called so."""
        try:
            return self.run(call, inputs, state)
        except RlzooError as error:
            require_ordinary(error)
            return None

    @contextlib.contextmanager
    def within_memory(self) -> Iterator[None]:
        try:
            with PassLimit(self._room / 3):
                yield
        except PassTooLarge:
            raise TooLargeError(
                f"a trial call of {self.name} does not fit in memory.\n{MAKE_IT_SMALLER}"
            ) from None

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[list[AttributeKey]]:
        """Restore the network and the generators afterwards. Yields the attributes restored."""
        with (
            left_unchanged(self.network) as changed,
            probing(self.model, self.name),
            generators_restored(),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield changed


@contextlib.contextmanager
def with_nonzero_weights(network: nn.Module) -> Iterator[None]:
    """Give parameters that are all but zero values of a usual size, for the block.

    Behind a last layer that starts at zero, neither a tanh nor a hidden state has any effect.
    """
    generator = torch.Generator().manual_seed(0)
    learned = [p for p in network.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    real = [p for p in learned if not p.is_meta and p.is_floating_point() and p.numel()]
    sizes = {p: (p[0].numel() if p.dim() > 1 else 25) ** -0.5 for p in real}
    faint = {p: p.data for p in real if torch.linalg.vector_norm(p, torch.inf) < 0.2 * sizes[p]}
    try:
        for parameter in faint:
            values = torch.randn(parameter.shape, generator=generator, device="cpu")
            parameter.data = (sizes[parameter] * values).to(parameter)
        yield
    finally:
        for parameter, values in faint.items():
            parameter.data = values


def require_ordinary(error: RlzooError) -> None:
    """Raise the error again unless it only shows that the code cannot be called in this way."""
    if isinstance(error, TooLargeError) or is_interrupt(error) or is_out_of_memory(error):
        raise error
