"""One step of a library's module: its policy and, in a whole model, its critics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from rlzoo.custom.calling.attributes import holder_at
from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.calling.reading import Reading
from rlzoo.custom.libraries.convention import CRITIC, Convention, Decision, Step
from rlzoo.custom.libraries.one_pass import OnePass
from rlzoo.custom.libraries.policy import PolicyForm
from rlzoo.torch_tools.modes import guarded_step, without_validation
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference


def like_of(network: nn.Module) -> Tensor:
    """A tensor with the network's dtype and device. A lazy layer's own would refuse any use."""
    weight = float_reference(network)
    return torch.empty(0, dtype=weight.dtype, device=weight.device)


@dataclass(frozen=True, kw_only=True)
class LibraryReading(Reading):
    """Its `call` has the method's path, the observation's form and the slots of the state."""

    convention: Convention
    #: The library's module within the user's network. Empty if that is the module itself.
    part: str = ""
    #: None for a module that gives no action.
    policy: PolicyForm | None = None
    #: Whether it is run by the convention's `run`, since `act` does not work.
    only_runs: bool = False
    #: Whether the distribution takes a second call.
    samples_apart: bool = False
    has_critics: bool = False
    #: The attributes in which a call leaves something, such as its last distribution.
    written: tuple[tuple[str, str], ...] = ()

    @property
    def state_names(self) -> list[str]:
        return list(self.call.slots)

    def without_critics(self) -> "LibraryReading":
        slots = {name: x for name, x in self.call.slots.items() if not name.startswith(CRITIC)}
        return replace(self, has_critics=False, call=replace(self.call, slots=slots))

    def step(self, network: nn.Module, spaces: ModelSpaces, inputs: Inputs, state: Inputs) -> Step:
        like = like_of(network)
        given = [leaf for leaf in spaces.leaves if leaf.key("obs") in inputs]
        leaves = self.call.form.tensors(given, inputs, like.dtype)
        # Copies, since the module may change its state in place.
        hidden = {name: x.to(like.dtype, copy=True) for name, x in state.items()}
        return Step(spaces, leaves, inputs, hidden, like)

    def decide(self, network: nn.Module, step: Step) -> tuple[Decision, OnePass]:
        """Call the module. What that leaves in its attributes stays there."""
        module, convention = network.get_submodule(self.part), self.convention

        def calls() -> Decision:
            if self.only_runs:
                return convention.run(module, step)
            decision = convention.act(module, step)
            if self.samples_apart:
                decision = replace(decision, parts=convention.sampled_from(module, step))
            if not self.has_critics:
                return decision
            judged = convention.criticise(module, self._in_own_units(step))
            state, outputs = {**decision.state, **judged.state}, judged.outputs
            return replace(decision, state=state, outputs={**decision.outputs, **outputs})

        seen = OnePass(reuse=self.has_critics or self.samples_apart)
        with guarded_step(), without_validation():
            return seen.call(calls), seen

    def run(
        self,
        network: nn.Module,
        spaces: ModelSpaces,
        inputs: Inputs,
        state: Inputs,
        tracing: bool = False,
    ) -> tuple[Tensors, Tensors]:
        if torch.compiler.is_dynamo_compiling():
            # Compiled code would not pass through OnePass.
            return torch.compiler.disable(self.run)(network, spaces, inputs, state)  # type: ignore[no-any-return]
        step = self.step(network, spaces, inputs, state)
        with self._attributes_restored(network):
            decision, seen = self.decide(network, step)
        outputs = self.policy.outputs(decision, seen, step.batch_size) if self.policy else {}
        after = {name: decision.state[name] for name in self.call.slots}
        return outputs | dict(decision.outputs), after

    def _in_own_units(self, step: Step) -> Step:
        """The step with its action as the module gives one, which is what its critics know."""
        if "action" not in step.inputs or not (self.policy and self.policy.rescaling.changes):
            return step
        action = step.inputs["action"]
        own = self.policy.rescaling.undone(action.reshape(step.batch_size, -1))
        return replace(step, inputs={**step.inputs, "action": own.reshape(action.shape)})

    @contextmanager
    def _attributes_restored(self, network: nn.Module) -> Iterator[None]:
        places = [(holder_at(network, path), name) for path, name in self.written]
        before = [(at, name, hasattr(at, name), getattr(at, name, None)) for at, name in places]
        try:
            yield
        finally:
            for holder, name, existed, value in before:
                if existed:
                    setattr(holder, name, value)
                else:
                    vars(holder).pop(name, None)
