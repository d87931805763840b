"""Observations as a stream of chunks, and stepping a model over them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ByLeaf
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, Port, with_role
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned, float_reference


def is_recurrent(model: Model) -> bool:
    """Whether a step depends on earlier ones: by a hidden state, the last action or the reward."""
    return bool(model.state_ports or with_role(model.input_ports, *FEEDBACK))


@dataclass(frozen=True)
class Chunk:
    """Some steps of B sequences."""

    #: [B, T, ...], by the name of the model's input.
    inputs: Tensors
    #: [B, T]: true where an episode starts, and so at the first step of every sequence.
    reset: Tensor
    #: True if the sequences start here. Otherwise they go on from the chunk before.
    first: bool = True
    #: For made-up inputs, [B, T]: the relative difference that float32's rounding may cause.
    rounding: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor], *, first: bool) -> "Chunk":
        inputs = {name: change(x) for name, x in self.inputs.items()}
        rounding = None if self.rounding is None else change(self.rounding)
        return Chunk(inputs, change(self.reset), first, rounding)

    def split(self, steps: int) -> Iterator["Chunk"]:
        """Consecutive chunks of at most so many steps."""
        for start in range(0, self.reset.shape[1], steps):
            part = slice(start, start + steps)
            yield self.map(lambda x: x[:, part], first=self.first and start == 0)  # noqa: B023

    def end_to_end(self) -> "Chunk":
        """[B, T] -> [1, B * T]."""
        return self.map(lambda x: x.flatten(0, 1)[None], first=self.first)

    def side_by_side(self) -> "Chunk":
        """[B, T] -> [B * T, 1], for a model that is not recurrent."""
        chunk = self.map(lambda x: x.flatten(0, 1)[:, None], first=True)
        return replace(chunk, reset=torch.ones_like(chunk.reset))


@dataclass(frozen=True)
class ObservationStream:
    """Observations that are read, played or made up as they are needed."""

    total: int
    #: Takes the most observations that a chunk should hold, and yields the chunks.
    chunks: Callable[[int], Iterator[Chunk]]
    #: What the user should be told. It is complete once all chunks have been read.
    notes: list[str] = field(default_factory=list)

    def whole(self) -> Chunk:
        (chunk,) = self.chunks(self.total)
        return chunk

    def rows(self) -> Tensors:
        """All inputs and `reset` as [total, ...], with one sequence after the other."""
        chunk = self.whole().end_to_end()
        return {name: x[0] for name, x in (chunk.inputs | {"reset": chunk.reset}).items()}


def model_calls(chunk: Chunk, *models: Model, stepwise: bool = False) -> Iterator[Chunk]:
    """Cut a chunk into as few calls as suit all these models.

    Recurrent models go one step at a time if that is asked for, or if the chunk lacks the previous
    actions, since those are then the model's own.
    """
    previous = (port.name for x in models for port in with_role(x.input_ports, "prev_action"))
    if not any(map(is_recurrent, models)):
        yield chunk.side_by_side()
    elif stepwise or any(name not in chunk.inputs for name in previous):
        yield from chunk.split(1)
    else:
        yield chunk


class Stepper:
    """Runs a model on one chunk after another, carrying its hidden state and previous action.

    `given` names the inputs that the chunks hold. The critic is left out if they lack what it
    reads, so `stepper.model` is the model that runs.
    """

    def __init__(self, model: Model, given: Collection[str]) -> None:
        needed = [
            port.name
            for port in model.input_ports.values()
            if port.required and port.role not in ("obs", *FEEDBACK)
        ]
        if missing := [name for name in needed if name not in given]:
            raise RlzooError(
                f"{model.name} also reads {', '.join(missing)}. Give arrays of those names beside "
                "the observations, in an .npz or a dict."
            )
        has_critic_inputs = all(name in given for name in model.critic_inputs)
        self.model = model if has_critic_inputs else model.for_inference()
        self.state: Inputs = {}
        self._previous: Tensors = {}
        self._like = float_reference(model)

    def prepare(self, chunk: Chunk) -> tuple[Tensors, Tensor]:
        """The model's inputs and resets for a chunk, on its device. A first chunk clears the state.

        A previous action that the chunk lacks is the one given to `took`, and a reward is zero.
        """
        ports, device = self.model.input_ports, self._like.device
        if chunk.first:
            self.state, self._previous = self.model.initial_state(len(chunk.reset)), {}
        given = self._previous | chunk.inputs
        for port in with_role(ports, *FEEDBACK):
            if port.name not in given:
                given[port.name] = self._blank(port).expand(*chunk.reset.shape, *port.shape)
        inputs = {
            n: tensor_on(x.to(ports[n].dtype), device) for n, x in given.items() if n in ports
        }
        return inputs, chunk.reset.to(device)

    def step(
        self,
        inputs: Inputs,
        reset: Tensor,
        forward: Callable[..., tuple[Inputs, Inputs]] | None = None,
    ) -> Inputs:
        """Call the model, or `forward` in its place, and keep the new hidden state."""
        outputs, self.state = (forward or self.model)(cloned(inputs), self.state, reset)
        return outputs

    def took(self, action: ByLeaf) -> None:
        """Set the [B, 1, ...] action that the next step reads as the previous one."""
        self._previous = {leaf.key("prev_action"): x for leaf, x in action.items()}

    @staticmethod
    def _blank(port: Port) -> Tensor:
        """A value in the port's space. The reset at an episode's start hides it from the model."""
        if port.leaf and port.leaf.categorical:
            return torch.tensor(port.leaf.bounds[0])
        return torch.zeros(port.shape)
