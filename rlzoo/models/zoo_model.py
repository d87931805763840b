"""The base class of the zoo's families, and the table in which each lists its stages."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.contract import validation
from rlzoo.contract.groups import ParameterGroups, grouped
from rlzoo.contract.model import Model
from rlzoo.contract.ports import SCALARS, Port, Ports, Role, by_name
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.errors import RlzooError
from rlzoo.nn.heads.critics import CriticHead
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.statistics import has_batch_norm, update_batch_norms
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared, float_reference

P = TypeVar("P")

_ROLES: tuple[Role, ...] = ("obs", "prev_action", *SCALARS, "action", "next_obs")


@dataclass(frozen=True)
class Stage:
    """One step of a family's forward pass, such as encoding the observation."""

    #: The outputs that it computes.
    gives: Sequence[Port] = ()
    #: The stages whose results it uses.
    after: Sequence[str] = ()
    #: The inputs that it needs, and those that it reads only if they are given.
    reads: Sequence[str] = ()
    may_read: Sequence[str] = ()
    #: The entries of the hidden state that it advances.
    state: Sequence[Port] = ()
    #: The shape of each noise input that it takes.
    noise: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingStage(Stage):
    """A stage that acting does not need. A call without its inputs skips it."""

    #: The submodules that only this stage needs. They are None in a model for inference.
    parts: Sequence[str] = ()
    #: Inputs that it does not read, but without which only `only=` runs it.
    only_with: Sequence[str] = ()


def outputs_of(head: Head | CriticHead | None) -> Sequence[Port]:
    """The outputs of a head that a model for inference may lack."""
    return () if head is None else head.outputs


class ZooModel(Model):
    """A family lists its stages in `declare_stages`, and runs them in `compute_stages`.

    Its ports, `reads`, `only=` and `for_inference` all follow from that table.
    """

    reads_mask_leaves = False
    #: What makes the targets of an estimate over bins, or over fixed quantiles.
    bins: Bins | None = None
    quantiles: Quantiles | None = None
    #: Whether `update_statistics` runs the network, to update any batch norms in it.
    updates_batch_norms = False

    def __init__(self, context: BuildContext) -> None:
        obs_space = context.obs_space if context.team_space is None else context.team_space
        super().__init__(obs_space, context.act_space)
        self.inference_only = context.inference_only
        #: The inputs that the encoder reads.
        self.observation = context.read_inputs

    # What a family writes

    def declare_stages(self) -> dict[str, Stage]:
        raise NotImplementedError

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """The forward pass through these stages, which include all that they come after."""
        raise NotImplementedError

    def declare_groups(self) -> Mapping[str, str]:
        """The parameter group of each submodule, by name. "" stands for all the others."""
        return {"": "actor"}

    # What follows from the table

    def settle_stages(self) -> None:
        """Read the table, once the parts are built or after they have changed."""
        table = self.declare_stages()
        acting = {n: stage for n, stage in table.items() if not isinstance(stage, TrainingStage)}
        self.stages = acting if self.inference_only else table
        required = {name for stage in acting.values() for name in stage.reads}
        while_acting = required.union(*(stage.may_read for stage in acting.values()))
        read = {n: None for stage in self.stages.values() for n in (*stage.reads, *stage.may_read)}

        self.reads = tuple(role for role in _roles(read) if role != "obs")
        self.optional_reads = tuple(role for role in _roles(read) if role not in _roles(required))
        self.critic_inputs = tuple(n for n in read if n.startswith("obs") and n not in while_acting)
        observed = {leaf.key("obs") for leaf in self.obs_leaves if not leaf.is_mask}
        self.leave_out(observed - read.keys())

        self._state_names = [port.name for stage in self.stages.values() for port in stage.state]
        #: For each stage, the inputs without which a call skips it.
        self._conditions: dict[str, list[str]] = {name: [] for name in self.stages}
        for name, stage in self.stages.items():
            if isinstance(stage, TrainingStage):
                needed = [*self.inputs_for([name]), *stage.only_with]
                self._conditions[name] = [each for each in needed if each not in required]

    def stages_for(self, outputs: Collection[str]) -> set[str]:
        """The stages that give these outputs, and those that they come after."""
        table = self.stages.items()
        return self._with_earlier([n for n, s in table if any(p.name in outputs for p in s.gives)])

    def inputs_for(self, stages: Collection[str]) -> list[str]:
        """The inputs that these stages, and those that they come after, need."""
        wanted = self._with_earlier(stages)
        table = self.stages.items()
        return list({each: None for name, stage in table if name in wanted for each in stage.reads})

    def _with_earlier(self, stages: Collection[str]) -> set[str]:
        names = list(stages)
        for name in names:
            names.extend(self.stages[name].after)
        return set(names)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """Runs every stage whose inputs are given."""
        stages = [
            name
            for name, needed in self._conditions.items()
            if not needed or all(each in inputs for each in needed)
        ]
        return self._run(stages, inputs, state, reset)

    def _compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs | None, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        stages = self.stages_for(only)
        optional = [each for name in stages for each in self.stages[name].may_read]
        needed = self.inputs_for(stages)
        inputs, batch = validation.checked_part(self.input_ports, needed, inputs, reset, optional)
        return self._run(stages, inputs, self._valid_state(state, batch), reset)

    def _run(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        outputs, next_state = self.compute_stages(stages, inputs, state, reset)
        if len(next_state) < len(self._state_names):
            # The hidden state of a stage that did not run stays, but does not outlive its episode.
            ended = reset.any(1) if reset is not None and reset.dim() == 2 else reset
            next_state = {
                name: next_state[name] if name in next_state else cleared(state[name], ended)
                for name in self._state_names
            }
        return outputs, next_state

    def for_inference(self) -> Self:
        lean = shallow_copy(self)
        lean.inference_only = True
        lean.recipe = self.recipe and replace(self.recipe, inference_only=True)
        for stage in self.stages.values():
            if isinstance(stage, TrainingStage):
                for part in stage.parts:
                    setattr(lean, part, None)
        lean.settle_stages()
        lean.leave_out(self.critic_inputs)
        return lean

    @property
    def imagines(self) -> bool:
        return super().imagines and not self.inference_only

    @cached_property
    def input_ports(self) -> Ports:
        """What only the critic reads may be left out, unless it is recurrent."""
        needed = any(not port.acting for port in self.state_ports.values())
        return by_name(
            replace(port, acting=False, required=needed) if name in self.critic_inputs else port
            for name, port in super().input_ports.items()
        )

    @cached_property
    def state_ports(self) -> Ports:
        return by_name(port for stage in self.stages.values() for port in stage.state)

    @cached_property
    def output_ports(self) -> Ports:
        if not self._only_computes():
            # A user's hook or `forward` may change the outputs.
            return super().output_ports
        return by_name(port for stage in self.stages.values() for port in stage.gives)

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {n: shape for stage in self.stages.values() for n, shape in stage.noise.items()}

    def initial_state(self, batch: int) -> Tensors:
        if batch < 1:
            raise RlzooError(f"batch must be at least 1, not {batch}.")
        if not self._state_names:
            return {}
        like = float_reference(self)
        return {name: like.new_zeros(batch, *p.shape) for name, p in self.state_ports.items()}

    def parameter_groups(self) -> ParameterGroups:
        return grouped(self, self.declare_groups())

    def update_statistics(self, inputs: Inputs) -> None:
        super().update_statistics(inputs)
        if self.updates_batch_norms and has_batch_norm(self):
            steps = validation.with_time(self.input_ports, inputs)
            update_batch_norms(self, lambda: self._pass_for_batch_norms(steps))

    def _pass_for_batch_norms(self, inputs: Inputs) -> None:
        self(inputs)

    # For a family's own methods

    def present(self, part: P | None, what: str) -> P:
        """`part`, which a model for inference lacks."""
        if part is None:
            raise RlzooError(f"{self.name} was built for inference only, so it has no {what}.")
        return part

    def use_head(self, head: Head) -> None:
        """Take the action layout, the exploration and any bins or quantiles from a head."""
        self.layout, self.exploration = head.layout, head.exploration
        self.bins, self.quantiles = getattr(head, "bins", None), getattr(head, "quantiles", None)

    def use_critic(self, head: CriticHead) -> None:
        """Take any bins or quantiles from a critic's head."""
        if isinstance(head.returns, Bins):
            self.bins = head.returns
        elif head.returns is not None:
            self.quantiles = head.returns

    def require_fitting_masks(self) -> None:
        """Raise unless a mask in the observation, which no encoder reads, fits the actions."""
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        if masks and (entries := sum(leaf.size for leaf in masks)) != self.layout.logits:
            raise RlzooError(
                f"the observation's {MASK} has {entries} entries, but the action needs "
                f"{self.layout.logits}. Give the matching --act."
            )
        self.mask_leaves, self.always_masks = masks, bool(masks)


def _roles(inputs: Collection[str]) -> list[Role]:
    """The roles of these inputs in order of appearance: `obs` for `obs.arm`, and so on."""
    prefixes = dict.fromkeys(name.partition(".")[0] for name in inputs)
    return [role for prefix in prefixes for role in _ROLES if role == prefix]
