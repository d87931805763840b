"""The contract that every model keeps."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from inspect import signature
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.contract import validation
from rlzoo.contract.action_distribution import ActionDistribution, ImplicitDistribution
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.groups import (
    ParameterGroups,
    after_update_in,
    grouped,
    groups_by_trial,
    lies_in,
)
from rlzoo.contract.ports import (
    CHUNK,
    SCALARS,
    TARGET_RETURN,
    Port,
    Ports,
    Role,
    by_name,
    example_values,
    with_role,
)
from rlzoo.contract.recipe import BuiltFrom, Recipe
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.graph.declared import DeclaredGraph
from rlzoo.questions import Question, UnansweredError
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, leaves_of
from rlzoo.spaces.training_env import TrainingEnv
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.private import children_of, has_hooks
from rlzoo.torch_tools.sizes import distinct_parameters
from rlzoo.torch_tools.statistics import MeanStd, held_statistics
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned, flatten_last, float_reference, join

if TYPE_CHECKING:
    import onnx

_PORTS = ("input_ports", "state_ports", "output_ports")
#: The name of the submodule with statistics from outside the network, and so of its tensors.
GIVEN_STATISTICS = "given_statistics"


class Model(nn.Module):
    """A network with flat dicts of tensors in and out. docs/python.md has the whole contract.

    A subclass writes `forward`, or `compute` if its layers take any leading axes, and
    `initial_state` if it is recurrent. Neither may change the module or its arguments.
    """

    # What it reads

    #: Inputs besides the observation: prev_action, prev_reward, target_return, action, next_obs.
    reads: tuple[Role, ...] = ()
    #: The kinds of input that a caller may leave out.
    optional_reads: tuple[Role, ...] = ()
    #: The observation inputs that the critic reads and acting does not.
    critic_inputs: tuple[str, ...] = ()
    #: The observation inputs that it ignores, and that a caller may pass all the same.
    unread: frozenset[str] = frozenset()
    #: Whether the observation's action mask also feeds the network, which makes it required.
    reads_mask_leaves: bool = True
    #: The noise inputs without which it acts badly, and which an exported file therefore takes.
    acting_noise: tuple[str, ...] = ()
    #: The value of the input `target_return` where a caller gives none.
    target_return: float = 0.0

    # How it acts and trains

    #: Whether its outputs choose an action.
    acts: bool = True
    #: Whether it can be called at all. A user's network that cannot is still counted.
    runs: bool = True
    #: Why it cannot act or run, if more is known than that its outputs do not fit.
    obstacle: str = ""
    #: Epsilon for Q-values; the noise's std for a mean without a log-std.
    exploration: float = 0.0
    #: Whether it gives actions and no density: from noise inputs, or deterministically.
    implicit: bool = False
    #: The hidden-state entries that stay in float32 when it acts in a lower precision.
    exact_state: tuple[str, ...] = ()
    #: Whether its policy is fitted to targets, so that train and eval mode need not agree.
    supervised: bool = False
    #: The outputs that a training update computes, if those are not all.
    training_outputs: tuple[str, ...] = ()

    # For a checkpoint, or a user's own network

    #: Whether its weights came from a file.
    loaded: bool = False
    #: What had to be assumed about that file, or about a plain module's outputs.
    assumptions: tuple[str, ...] = ()
    #: What its file says of the environment that it was trained in.
    training_env: TrainingEnv = TrainingEnv()
    #: What its actions depend on, and nothing has told. They are asked only once it is `loaded`.
    questions: tuple[Question, ...] = ()
    #: Whether it calls a user's plain module, in a way that rlzoo had to find out.
    wraps_module: bool = False
    #: Whether its counts rest on a size that had to be assumed.
    assumes_sizes: bool = False
    #: None unless rlzoo built it from a user's class or function.
    built_from: BuiltFrom | None = None
    #: Submodules that are copies of others, and are therefore not counted.
    target_networks: tuple[str, ...] = ()
    #: Submodules that its own training would run, but that no call of this model does.
    idle_parts: tuple[str, ...] = ()
    #: Whether it is a file that samples its actions, and has no deterministic output.
    only_samples: bool = False
    #: False if rlzoo cannot replace that sample by the mode either.
    has_mode: bool = True
    #: Whether its code computes more than the outputs, such as a sample that is thrown away.
    discards_results: bool = False

    # For an exported file

    #: Whether it stands for an exported file, around which rlzoo clips, scales and masks.
    exported: bool = False
    #: False in the copy of such a model that gives only what the file itself does.
    adapts: bool = True
    #: Whether such a file takes `reset`, and clears its hidden state by itself.
    resets_itself: bool = False
    #: Only for a network that torch does not compute, and so cannot trace, train, cast or move.
    declared_graph: DeclaredGraph | None = None

    def __init__(
        self, obs_space: Space[Any] | None = None, act_space: Space[Any] | None = None
    ) -> None:
        super().__init__()
        self.name = type(self).__name__
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []
        self.recipe: Recipe | None = None
        if obs_space is not None and act_space is not None:
            self.bind(obs_space, act_space)

    def bind(self, obs_space: Space[Any], act_space: Space[Any]) -> None:
        """Set the spaces. `create_model` does so for a subclass that passed none."""
        self.obs_space = obs_space
        self.act_space = act_space
        self.obs_leaves = [leaf for leaf in leaves_of(obs_space) if leaf.readable]
        self.layout = ActionLayout(act_space)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        self.mask_leaves = masks if sum(leaf.size for leaf in masks) == self.layout.logits else []
        #: Whether an exported file takes `action_mask` without being asked to.
        self.always_masks = bool(self.mask_leaves)
        if not self.obs_leaves:
            raise RlzooError(
                f"no network can read {shorten(describe(obs_space))}. The observation needs a "
                "Box, Discrete, MultiDiscrete or MultiBinary somewhere."
            )

    def bind_agents(self, count: int) -> None:
        """Give actions, masks and the policy's outputs an axis of agents, after [B, T]."""
        self.layout = self.layout.for_agents(count)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        fit = sum(leaf.size for leaf in masks) == count * self.layout.logits
        self.mask_leaves = masks if fit and all(f.shape[:1] == (count,) for f in masks) else []
        self.always_masks = bool(self.mask_leaves)

    def leave_out(self, names: Collection[str]) -> None:
        """Remove these observation keys from the inputs. They stay in the observation space."""
        self.unread = self.unread.union(names)
        self.obs_leaves = [leaf for leaf in self.obs_leaves if leaf.key("obs") not in names]

    # Inputs

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        """Unit normal inputs `noise.<name>` that replace its own samples. Each may be left out."""
        return {}

    def aim_for(self, target_return: float) -> None:
        """Set the return that stands for the input `target_return`, also in Actors made later."""
        if TARGET_RETURN not in self.input_ports:
            raise RlzooError(f"a target return would have no effect: {self.name} reads none.")
        if not (isinstance(target_return, Real) and abs(float(target_return)) <= 1e30):
            given = shorten(repr(target_return))
            raise RlzooError(f"the target return must be a number within 1e30 of 0, not {given}.")
        self.target_return = float(target_return)

    def _with_target(self, inputs: Any) -> Any:
        """[B, T, ...] inputs with `target_return`. Faulty ones are left for validation to name."""
        first = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else None
        if not isinstance(first, Tensor) or TARGET_RETURN in inputs:
            return inputs
        usual = first.new_full(first.shape[:2], self.target_return, dtype=torch.float32)
        return {**inputs, TARGET_RETURN: usual}

    def example_inputs(self, batch: int = 1, time: int = 1, *, seed: int = 0) -> Tensors:
        """Random values in the spaces, on the model's device. Masks allow every action."""
        if batch < 1 or time < 1:
            raise RlzooError(f"batch and time must be at least 1, not {batch} and {time}.")
        device = float_reference(self).device
        return example_values(self.input_ports, self.mask_leaves, (batch, time), seed, device)

    def sample_noise(
        self, batch: int, time: int, generator: torch.Generator | None = None
    ) -> Tensors:
        """Unit normals for the noise inputs that acting needs, on the model's device."""
        device = float_reference(self).device
        return {
            name: torch.randn(batch, time, *shape, generator=generator, device="cpu").to(device)
            for name, shape in self.noise_shapes().items()
            if name in self.acting_noise
        }

    def action_mask(self, inputs: Inputs) -> Tensor | None:
        """The mask to apply to the logits or Q-values, if there is one."""
        return self.given_mask(inputs) if self.adapts else None

    def given_mask(self, inputs: Inputs) -> Tensor | None:
        """What is legal by both the `action_mask` input and any mask in the observation."""
        mask = inputs[MASK].bool() if MASK in inputs else None
        if self.mask_leaves and self.mask_leaves[0].key("obs") in inputs:
            agent_axes = len(self.layout.agents)
            flags = [
                flatten_last(inputs[leaf.key("obs")].bool(), len(leaf.shape) - agent_axes)
                for leaf in self.mask_leaves
            ]
            mask = join(flags) if mask is None else mask & join(flags)
        return mask

    # Computing

    def __call__(self, *args: Any, only: Iterable[str] | None = None, **kwargs: Any) -> Any:
        """`forward`, and with `only` just those outputs, whoever wrote the `forward`."""
        if args and "target_return" in self.reads and "target_return" not in self.optional_reads:
            args = (self._with_target(args[0]), *args[1:])
        if args:
            args = (self.normalised(args[0]), *args[1:])
        elif "inputs" in kwargs:
            kwargs["inputs"] = self.normalised(kwargs["inputs"])
        if only is None:
            return super().__call__(*args, **kwargs)
        names = validation.checked_outputs(self.output_ports, only)
        if "only" in _arguments(type(self).forward):
            kwargs["only"] = names
        outputs, state = super().__call__(*args, **kwargs)
        return validation.selected(outputs, names), state

    def forward(
        self,
        inputs: Inputs,
        state: Inputs | None = None,
        reset: Tensor | None = None,
        only: Iterable[str] | None = None,
    ) -> tuple[Tensors, Tensors]:
        """[B, T, ...] inputs -> [B, T, ...] outputs, and the hidden state after the last step."""
        if only is None:
            return self.compute(*self._validated(inputs, state, reset), reset)
        names = validation.checked_outputs(self.output_ports, only)
        outputs, after = self._compute_only(names, inputs, state, reset)
        return validation.selected(outputs, names), after

    def _compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs | None, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """At least these outputs. The zoo's families skip what they do not need."""
        return self.compute(*self._validated(inputs, state, reset), reset)

    def normalised(self, inputs: Inputs) -> Inputs:
        """The inputs as the network reads them: through any statistics from outside it."""
        statistics = self.given_statistics
        return inputs if statistics is None else statistics(validation.require_dict(inputs))

    @property
    def given_statistics(self) -> nn.Module | None:
        """The layer that --normalize, or statistics beside a checkpoint, put in front of it."""
        return children_of(self).get(GIVEN_STATISTICS)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """The network itself, on valid arguments that lead with [B, T] or with [B] alone."""
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(inputs, state, reset)"
        )

    def one_step(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """What a call gives for one step, without the time axis. The Actor and exports run this."""
        if self._only_computes():
            return self.compute(self.normalised(inputs), state, reset)
        timed = {name: value.unsqueeze(1) for name, value in inputs.items()}
        outputs, after = self(timed, state, None if reset is None else reset.unsqueeze(1))
        # The caller may write the new state over the old, so the two must share no memory.
        after = cloned(after)
        for name, value in outputs.items():
            if value.shape[1:2] != (1,):
                raise RlzooError(
                    f"{self.name} returns {name} as {tuple(value.shape)} for a single step, but "
                    "every output must be [B, T, ...]."
                )
        return {name: value[:, 0] for name, value in outputs.items()}, after

    def _only_computes(self) -> bool:
        """Whether a call is `compute` and nothing else, with no other `forward` and no hook."""
        own = getattr(self.forward, "__func__", None) is Model.forward
        return own and type(self).__call__ is Model.__call__ and not has_hooks(self)

    def next_state(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> Tensors:
        """The hidden state that `one_step` gives. Nothing else runs while a chunk is played out."""
        return self.one_step(inputs, state, reset)[1]

    def initial_state(self, batch: int) -> Tensors:
        """The hidden state at the start of an episode: batch-first tensors, if it is recurrent."""
        return {}

    @property
    def imagines(self) -> bool:
        """Whether `imagine` works."""
        return type(self).imagine is not Model.imagine

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """One latent step without an observation: what it predicts, and the state after it.

        The first step must be able to start from one dict of a call's outputs and state, [B, ...].
        """
        raise RlzooError(f"{self.name} has no transition model, so it cannot imagine a step.")

    def distribution(self, outputs: Inputs) -> ActionDistribution:
        """The policy that `outputs` describe: sample, mode, log_prob, entropy and kl."""
        self.require_policy()
        if self.implicit or CHUNK in outputs:
            return ImplicitDistribution(self.layout, outputs, self.name)
        return ActionDistribution(
            self.layout, outputs, outputs.get("exploration", self.exploration)
        )

    # Training

    def parameter_groups(self) -> ParameterGroups:
        """Each parameter once, under `actor`, `critic`, `shared` or a group of the family's own."""
        self.require_torch("trained")
        self.require_running()

        def outputs() -> Tensors:
            # Two steps, since a layer may reach the outputs through the state alone.
            return self(self.example_inputs(2, 2), self.initial_state(2), None)[0]  # type: ignore[no-any-return]

        ports = self.output_ports
        with probing(self, self.name):
            found = groups_by_trial(self, ports, outputs)
        targets = (
            name for name, _ in self.named_parameters() if lies_in(name, self.target_networks)
        )
        return grouped(self, found | dict.fromkeys(targets, "target"))

    @torch.no_grad()
    def after_update(self) -> None:
        """Call this after an optimiser step. It calls any layer's own `after_update`."""
        after_update_in(self)

    def update_statistics(self, inputs: Inputs) -> None:
        """Update any running statistics with these observations. Nothing else does."""
        batch = dict(validation.require_dict(inputs))
        for port in with_role(self.input_ports, "obs"):
            if port.leaf and not (port.leaf.categorical or port.leaf.is_mask):
                batch[port.name] = validation.checked_for_statistics(port, inputs)
        self._observe(self.normalised(batch))

    def _observe(self, batch: Inputs) -> None:
        for module in self.modules():
            if callable(observe := getattr(module, "observe_inputs", None)) and module is not self:
                observe(batch)

    def inner_values(
        self, names: Collection[str], *, inputs: Inputs, state: Inputs, reset: Tensor
    ) -> Tensors:
        """These values of `declared_graph` in one step: [B, ...] each, or a constant as it is."""
        raise RlzooError(f"{self.name} gives out no values of its graph.")

    def for_inference(self) -> Self:
        """A model with only what acting needs, on the same tensors."""
        return self

    def in_fewer_steps(self, most: int) -> Self:
        """A model on the same tensors that takes no more than `most` denoising steps."""
        return self

    def for_tracing(self) -> Self:
        """A model that computes the same on the same tensors, in a way that export can follow."""
        return self

    def completed(self, traced: "onnx.ModelProto") -> "onnx.ModelProto":
        """The export of a step on `for_tracing`, with whatever torch did not compute filled in."""
        return traced

    def unadapted(self) -> Self:
        """An exported file without the clip and scale that rlzoo adds. Other models stay."""
        if not self.exported:
            return self
        twin = shallow_copy(self)
        twin.layout, twin.adapts = self.layout.unadapted(), False
        around = ("head.rescale", "call.pixel_scale")
        twin.questions = tuple(q for q in self.questions if q.key not in around)
        return twin

    def batched(self) -> Self | None:
        """The model with a whole batch in one call of a user's code; None if that cannot work."""
        return self

    def input_statistics(self) -> Iterator[MeanStd]:
        """The mean and spread of each normaliser that it seems to hold, the actor's first."""
        return held_statistics(self.for_inference())

    def counted_parameters(self) -> Tensors:
        """Its weights by name, each once, without those of target networks."""
        copies = {n for n, _ in self.named_parameters() if lies_in(n, self.target_networks)}
        weights = distinct_parameters(self, copies).items()
        return {n: p for n, p in weights if not lies_in(n, self.target_networks)}

    # Ports

    @cached_property
    def input_ports(self) -> Ports:
        """The observation, what `reads` names, the mask, and what `noise_shapes` names."""
        unread = [] if self.reads_mask_leaves else self.mask_leaves
        roles: tuple[Role, ...] = ("obs", *(role for role in self.reads if role not in SCALARS))
        actions = self.layout.joint_leaves()
        ports = [
            Port.of_leaf(
                leaf,
                role,
                acting=role in ("obs", "prev_action"),
                required=role not in self.optional_reads and leaf not in unread,
            )
            for role in roles
            for leaf in (self.obs_leaves if role in ("obs", "next_obs") else actions)
        ]
        optional = (*self.optional_reads, TARGET_RETURN)
        ports += [Port(r, r, required=r not in optional) for r in SCALARS if r in self.reads]
        if self.layout.logits:
            ports.append(Port(MASK, "mask", self.layout.mask_shape, torch.bool, required=False))
        for name, shape in self.noise_shapes().items():
            acting = name in self.acting_noise
            ports.append(Port(name, "noise", shape, acting=acting, required=False))
        return by_name(ports)

    @cached_property
    def state_ports(self) -> Ports:
        """The entries of `initial_state`. Acting needs those that `for_inference` keeps."""
        state = self.initial_state(1)
        kept = self.for_inference().initial_state(1) if state else {}
        return by_name(_port_like(n, "state", x[0], n in kept) for n, x in state.items())

    @cached_property
    def output_ports(self) -> Ports:
        """The outputs in eval mode, given all inputs. A trial call shows them."""
        with probing(self, self.name):
            outputs, _ = self(self.example_inputs(2, 1), self.initial_state(2), None)
        if self.acts:
            deciding = outputs.keys() & {"logits", "mean", "log_std", CHUNK} or {"q"}
        else:
            results = [name for name in ("intrinsic_reward", "features") if name in outputs]
            deciding = results[:1] or outputs.keys()
        return by_name(
            _port_like(name, "output", x.new_empty(x.shape[2:]), name in deciding)
            for name, x in outputs.items()
            if isinstance(x, Tensor)
        )

    @property
    def chunk_length(self) -> int:
        """How many actions one decision gives; 0 for a model without chunks."""
        return self.output_ports[CHUNK].shape[0] if CHUNK in self.output_ports else 0

    @property
    def has_log_prob(self) -> bool:
        return self.acts and not (self.implicit or self.chunk_length)

    @property
    def evaluated_by_mode(self) -> bool:
        """Whether commands take its mode by default. A policy that needs noise always samples."""
        if not self.has_mode:
            return False
        return not self.acting_noise if self.implicit or self.chunk_length else self.loaded

    def __getstate__(self) -> dict[str, Any]:
        """A copy declares its ports anew, since it may go on to lose a part."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in _PORTS}

    # Checks

    def require_running(self) -> None:
        if not self.runs:
            raise RlzooError(f"{self.name} can be inspected, but not run: {self.obstacle}")

    def require_torch(self, treated: str) -> None:
        if self.declared_graph is not None:
            raise RlzooError(
                f"{self.name} cannot be {treated}: it is a finished graph, which runs as it was "
                "exported, on the CPU. Use the checkpoint that it came from."
            )

    def require_policy(self) -> None:
        if not self.acts and self.obstacle:
            raise UnfitSpaceError(f"{self.name} cannot act: {self.obstacle}")
        if not self.acts:
            raise UnfitSpaceError(
                f"{self.name} is not a policy: it gives no logits, mean or Q-values for "
                f"{shorten(describe(self.act_space))}, so it cannot act."
            )

    @property
    def open_questions(self) -> tuple[Question, ...]:
        """The questions that must be answered before it acts."""
        return tuple(each for each in self.questions if each.until_loaded != self.loaded)

    def require_answers(self) -> None:
        if self.open_questions:
            raise UnansweredError(self.name, self.open_questions)

    def _validated(
        self, inputs: Inputs, state: Inputs | None, reset: Tensor | None
    ) -> tuple[Inputs, Inputs]:
        """The arguments of `forward`, checked. Raises if any is missing or has the wrong shape."""
        if self.unread:
            inputs = {
                n: x for n, x in validation.require_dict(inputs).items() if n not in self.unread
            }
        inputs, (batch, _) = validation.checked_inputs(self.input_ports, inputs, reset)
        return inputs, self._valid_state(state, batch)

    def _valid_state(self, state: Inputs | None, batch: int) -> Inputs:
        if state is None:
            return self.initial_state(batch)
        validation.require_state(self.state_ports, state, batch)
        return state

    def require_batch_first(self) -> None:
        # Two sizes, since a number of layers may equal one.
        for batch in (1, 2):
            validation.require_batch_first(self.initial_state(batch), batch)


def require_model(model: object) -> None:
    if not isinstance(model, Model) or not hasattr(model, "obs_space"):
        raise RlzooError(
            f"expected an rlzoo.Model with its spaces, not {type(model).__name__}. "
            "Build one with rlzoo.create_model, which also takes file.py:factory, or pass a "
            "network of your own through rlzoo.wrap."
        )


def require_weights(model: Model) -> None:
    if float_reference(model).is_meta:
        raise RlzooError(f"{model.name} is on the meta device, so it has no weights to run.")


def step_by_step(
    step: Callable[[Inputs, Inputs, Tensor | None], tuple[Tensors, Tensors]],
    inputs: Inputs,
    state: Inputs,
    reset: Tensor | None,
) -> tuple[Tensors, Tensors]:
    """[B, T, ...] through a function that takes one step at a time."""
    batch, time = next(iter(inputs.values())).shape[:2]
    if not state:
        flat = {name: value.flatten(0, 1) for name, value in inputs.items()}
        outputs, _ = step(flat, state, None if reset is None else reset.flatten())
        return {name: x.unflatten(0, (batch, time)) for name, x in outputs.items()}, {}
    steps = []
    for now in range(time):
        given = {name: value[:, now] for name, value in inputs.items()}
        outputs, state = step(given, state, None if reset is None else reset[:, now])
        steps.append(outputs)
    return {name: torch.stack([x[name] for x in steps], 1) for name in steps[0]}, dict(state)


@cache
def _arguments(function: Callable[..., Any]) -> Collection[str]:
    return signature(function).parameters


def _port_like(name: str, role: Role, row: Tensor, acting: bool) -> Port:
    dtype = torch.float32 if row.is_floating_point() else row.dtype
    return Port(name, role, tuple(row.shape), dtype, acting)
