"""Where a user's method has each output, and how to fetch those and shape them for a Model."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout, ActionUnits
from rlzoo.custom.calling.call import MethodCall, ModelSpaces
from rlzoo.custom.calling.host_sampling import greedy
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.own_action import agrees, as_returned, returned
from rlzoo.errors import RlzooError
from rlzoo.graph.nodes import TensorLocation
from rlzoo.questions import Question
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, join

#: A key of the method's result, a tensor on the way to it, or a number written in its code.
OutputSource = str | TensorLocation | float
#: Before a role, these mark a state entry, and an output that has no part in the contract.
STATE, OTHER = "state:", "other:"
#: The roles from which the deterministic action follows.
DECIDING = (
    *("policy", "logits", "probs", "switch_probs", "q", "q_atoms", "atom_logits", "q_quantiles"),
    *("mean", "beta", "beta_pairs"),
)
# A method that explores 99 times in 100 fails this often in a row once in 10**43.
_TRIES = 10_000


class Certainty(IntEnum):
    """How much of the policy a method shows. rlzoo acts through the method that shows most."""

    NONE = 0
    TENSORS = 1
    DISTRIBUTION = 2
    ACTION = 3
    SAMPLE = 4


@dataclass(frozen=True)
class ActionTransform:
    """What the code does to a sample x: clip(shift + scale * x, low, high), after any tanh."""

    units: ActionUnits = "action"
    scale: Any = 1.0
    shift: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf
    #: The buffers that those figures were read from.
    buffers: frozenset[str] = frozenset()

    def layout(self, plain: ActionLayout) -> ActionLayout:
        layout = ActionLayout(plain.space, self.units)
        ends = np.cumsum(layout.box_widths)[:-1]
        figures = (self.shift, self.scale, self.low, self.high)
        parts = [np.split(np.broadcast_to(x, layout.means), ends) for x in figures]
        for box, shift, scale, low, high in zip(layout.boxes, *parts, strict=False):
            if self.units == "squashed":
                box.centre, box.radius = Constant(shift), Constant(scale)
            elif self.units == "beta":
                box.centre, box.radius = Constant(shift + scale / 2), Constant(scale / 2)
            box.narrow(low.reshape(box.shape), high.reshape(box.shape))
        return layout


@dataclass(frozen=True)
class Branch:
    """A place where the code decides by a value, so that it may return another action than read."""

    #: Such as "agent.py, line 12".
    line: str
    #: The role that takes the method's own action. None for a method that samples.
    role: str | None = None
    #: In which the outputs give the method's own action, for the two to be compared.
    layout: ActionLayout | None = None


@dataclass(frozen=True)
class Reading:
    """What trial calls have shown about one method, which is enough to run it as a Model."""

    call: MethodCall
    #: By role. Several sources of one role are joined.
    sources: Mapping[str, tuple[OutputSource, ...]]
    certainty: Certainty = Certainty.NONE
    transform: ActionTransform = ActionTransform()
    #: The returns that the atoms of `q_atoms` stand for.
    support: Constant | None = None
    #: The key of the action that the method itself returns.
    action: str | None = None
    #: Where observations that were given as arrays become tensors, by their names.
    entries: Mapping[TensorLocation, str] = field(default_factory=dict)
    #: Whether its code would fix the size of the batch in an export.
    takes_length: bool = False
    #: The parameters that the sources depend on.
    parameters: frozenset[str] = frozenset()
    #: Those of them that the deterministic action depends on.
    deciding: frozenset[str] = frozenset()
    #: How many tensors it computes by comparing values, as for a torch.where.
    comparisons: int = 0
    #: Whether noise goes into the policy itself, where rlzoo replaces it by its mean.
    quiets_noise: bool = False
    #: Whether its action ends in a tanh that nothing scales.
    ends_in_tanh: bool = False
    #: The functions that change an observation before the first layer gets it.
    preparation: tuple[str, ...] = ()
    #: Whether NumPy's or Python's generator may send it past the network, to explore.
    explores: bool = False
    branch: Branch | None = None
    #: What it does that no export can follow.
    untraceable: str = ""
    #: Whether that is a step on the observation in NumPy.
    prepares_in_numpy: bool = False
    assumptions: tuple[str, ...] = ()
    #: For a trained network: what the assumptions decide that could change an action.
    questions: tuple[Question, ...] = ()
    #: Why it cannot act.
    obstacle: str = ""
    #: Whether that obstacle shows that no plainer method gives its action either.
    conclusive: bool = False

    def assuming(self, note: str, question: Question | None = None) -> "Reading":
        questions = (*self.questions, question) if question else self.questions
        return replace(self, assumptions=(*self.assumptions, note), questions=questions)

    def refused(self, obstacle: str, *, conclusive: bool = False) -> Self:
        return replace(self, certainty=Certainty.NONE, obstacle=obstacle, conclusive=conclusive)

    @property
    def locations(self) -> list[TensorLocation]:
        return [
            x for sources in self.sources.values() for x in sources if isinstance(x, TensorLocation)
        ]

    @property
    def exports_as_it_is(self) -> bool:
        """Whether torch.export can follow its code with a free batch axis."""
        call = self.call
        return call.batched and not (
            self.locations or self.takes_length or call.slots or call.form.numpy
        )

    @property
    def state_names(self) -> list[str]:
        return [role.removeprefix(STATE) for role in self.sources if role.startswith(STATE)]

    def run(
        self,
        network: nn.Module,
        spaces: ModelSpaces,
        inputs: Inputs,
        state: Inputs,
        tracing: bool = False,
    ) -> tuple[Tensors, Tensors]:
        """Compute the outputs and the next state for [B, ...] inputs.

        A method that takes no batch is called once for each batch element.
        """
        if self.locations and torch.compiler.is_dynamo_compiling():
            # Locations name lines of the user's code, which compiled code does not pass through.
            return torch.compiler.disable(self.run)(network, spaces, inputs, state)  # type: ignore[no-any-return]
        batch_size = inputs[spaces.leaves[0].key("obs")].shape[0]
        if self.call.batched or batch_size == 1:
            return self._once(network, spaces, inputs, state, batch_size, tracing)
        each = [
            self._once(
                network, spaces, _element(inputs, element), _element(state, element), 1, tracing
            )
            for element in range(batch_size)
        ]
        outputs, after = (
            {name: torch.cat([one[side][name] for one in each]) for name in each[0][side]}
            for side in (0, 1)
        )
        return outputs, after

    def _once(
        self,
        network: nn.Module,
        spaces: ModelSpaces,
        inputs: Inputs,
        state: Inputs,
        batch_size: int,
        tracing: bool,
    ) -> tuple[Tensors, Tensors]:
        call, locations = self.call, self.locations
        observations = call.observations(network, spaces, inputs)
        given = {location: observations[name] for location, name in self.entries.items() if tracing}
        like = next(iter(observations.values()))
        unread = {
            n: like.new_zeros(batch_size, *s.entry_shape)
            for n, s in call.slots.items()
            if n not in state
        }
        branch = self.branch
        with greedy(call) if branch and self.explores else nullcontext():
            for _ in range(_TRIES if self.explores and not branch else 1):
                interceptor = Interceptor(locations, given, stop=tracing) if locations else None
                result, _ = call.make(
                    network, spaces, inputs, observations, {**state, **unread}, interceptor
                )
                if interceptor is None or interceptor.captured.keys() >= set(locations):
                    break
        found: dict[Any, Tensor] = dict(interceptor.captured) if interceptor else tensors_in(result)
        own = returned(result).get(str(self.action)) if branch else None
        if branch and branch.role:
            (location,) = self.sources[branch.role]
            found[location] = self._followed(found.get(location), own, spaces.layout, like)
        try:
            tensors = {
                role: [
                    torch.full((), x, device=like.device) if isinstance(x, float) else found[x]
                    for x in sources
                ]
                for role, sources in self.sources.items()
            }
        except KeyError:
            raise self._another_way() from None
        after = {
            name: call.slots[name].entry(tensors.pop(STATE + name)[0]) for name in self.state_names
        }
        outputs = self._outputs(tensors, batch_size, spaces.layout)
        if branch and branch.layout and not agrees(branch.layout, outputs, own, spaces.layout):
            raise self._another_way()
        return outputs, after

    def _followed(
        self, read: Tensor | None, own: Tensor | None, layout: ActionLayout, like: Tensor
    ) -> Tensor:
        """Make the means or scores that give the method's own action, for one observation."""
        if own is not None and own.numel() == (layout.means or 1):
            own = own.detach().reshape(1, -1).to(like.device, torch.float32)
            if (followed := as_returned(read, own, layout)) is not None:
                return followed
        raise self._another_way()

    def _another_way(self) -> RlzooError:
        where = f", at {self.branch.line}" if self.branch else ""
        return RlzooError(
            f"{self.call.path} took another way through its code than when rlzoo read it{where}. "
            "Name a part that always computes the policy, with --call."
        )

    def _outputs(
        self, tensors: dict[str, list[Tensor]], batch_size: int, layout: ActionLayout
    ) -> Tensors:
        """Turn the tensors of each role into the outputs of a Model."""
        outputs: Tensors = {}
        for role, parts in tensors.items():
            if role.startswith(OTHER):
                x = parts[0]
                outputs[role.removeprefix(OTHER)] = x if x.shape[:1] == (batch_size,) else x[None]
            elif role in SPREADS:
                log_std = SPREADS[role](parts[0])
                log_std = log_std.reshape(-1, log_std.shape[-1] if log_std.dim() else 1)
                outputs["log_std"] = log_std.expand(batch_size, layout.means)
            else:
                outputs |= self._named(
                    role, join([x.reshape(batch_size, -1) for x in parts]), layout
                )
        transform = self.transform
        if transform.units != "squashed" and (
            np.any(transform.scale != 1) or np.any(transform.shift)
        ):
            scale, shift = (
                outputs["mean"].new_tensor(x) for x in (transform.scale, transform.shift)
            )
            outputs["mean"] = shift + scale * outputs["mean"]
            if "log_std" in outputs:
                outputs["log_std"] = outputs["log_std"] + scale.abs().log()
        return outputs

    def _named(self, role: str, x: Tensor, layout: ActionLayout) -> Tensors:
        logits, means = layout.logits, layout.means
        match role:
            case "policy":
                ends = {"logits": (0, logits), "mean": (logits, logits + means)}
                ends["log_std"] = (logits + means, logits + 2 * means)
                return {n: x[:, a:b] for n, (a, b) in ends.items() if a < b <= x.shape[-1]}
            case "probs":
                return {"logits": x.clamp(min=1e-30).log()}
            case "switch_probs":
                return {"logits": x.clamp(min=1e-30).log() - (1 - x).clamp(min=1e-30).log()}
            case "q_atoms" | "atom_logits":
                assert self.support is not None
                atoms = x.unflatten(-1, (logits, -1))
                atoms = atoms if role == "q_atoms" else atoms.softmax(-1)
                return {"q_atoms": atoms, "q": (atoms * self.support.on(atoms)).sum(-1)}
            case "q_quantiles":
                quantiles = x.unflatten(-1, (logits, -1))
                return {"q_quantiles": quantiles, "q": quantiles.mean(-1)}
            case "beta_pairs":
                return _beta_moments(x[:, 0::2], x[:, 1::2])
            case "beta":
                return _beta_moments(x[:, :means], x[:, means:])
        return {role: x[:, 0] if role == "value" else x}


SPREADS: dict[str, Callable[[Tensor], Tensor]] = {
    "log_std": lambda x: x,
    "std": torch.log,
    "scale_tril": lambda x: x.diagonal(0, -2, -1).log(),
}


def _beta_moments(alpha: Tensor, beta: Tensor) -> Tensors:
    total = alpha + beta
    log_variance = alpha.log() + beta.log() - 2 * total.log() - (total + 1).log()
    return {"mean": alpha / total, "log_std": 0.5 * log_variance}


def _element(tensors: Inputs, element: int) -> Tensors:
    return {name: x[element : element + 1] for name, x in tensors.items()}
