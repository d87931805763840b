"""A library's module as a Model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.catalog.options.values import nest
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.groups import lies_in
from rlzoo.contract.ports import FEEDBACK, Ports, by_name, with_role
from rlzoo.custom.calling.holder import idle_copies
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.calling.reading import Certainty
from rlzoo.custom.description import describe_parts
from rlzoo.custom.libraries.convention import Convention
from rlzoo.custom.libraries.reading import LibraryReading
from rlzoo.custom.libraries.trials import Trials
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.prober import Prober, with_nonzero_weights
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.calls import operands
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, flat_bounds, forms_of, leaves_of
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.modes import running
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared, float_reference


class LibraryModel(PlainModel):
    """Calls a module as its library does, which is `kind`. `part` names it within `module`."""

    discards_results = True

    def __init__(
        self,
        module: nn.Module,
        name: str,
        obs_space: Space[Any],
        act_space: Space[Any],
        kind: type[Convention],
        part: str = "",
    ) -> None:
        super().__init__(module, name, obs_space, act_space)
        self.kind, self.part = kind, part
        #: Whether its library starts an episode from another hidden state than zeros.
        self.has_own_start = False
        #: The arguments that --set may give, if rlzoo called its constructor as the library does.
        self.takes: tuple[str, ...] = ()
        #: The options under `call.` that have an effect on it.
        self.reading_options: tuple[str, ...] = ()

    @property
    def reading(self) -> LibraryReading:
        assert isinstance(self.readings[0], LibraryReading)
        return self.readings[0]

    def read(self, options: Mapping[str, Any]) -> None:
        self.calling, own = nest(options), self.module.get_submodule(self.part)
        _require_same_actions(self.name, getattr(own, "action_space", None), self.act_space)
        with running(self.name):
            convention = self.kind(own, self.spaces, self.calling)
        if unknown := sorted(self.calling.keys() - convention.known):
            takes = ", ".join(f"call.{key}" for key in sorted(convention.known)) or "none"
            raise RlzooError(
                f"call.{unknown[0]} has no effect on {self.name}, which is called as "
                f"{convention.library} calls it. Of the options under call., it takes {takes}."
            )
        self.reading_options = tuple(convention.known)
        trials = Trials(self.module, self, convention, self.part)
        self._adopt(trials.read())
        self.leave_out(trials.unread_keys(self.reading))
        acting_only = trials.unread_keys(self.reading.without_critics())
        self.critic_inputs = tuple(name for name in acting_only if name not in self.unread)
        with with_nonzero_weights(self.module), trials.prober.undisturbed():
            first = convention.initial_state(own).values()
            self.has_own_start = any(not x.is_meta and bool(x.any()) for x in first)
        self.questions = tuple(convention.questions) if self.acts else ()
        self._find_idle_parts()
        self.notes += [*self._description(), *convention.notes, *trials.notes]
        self.notes += describe_parts(self)
        if self.layout.units == "squashed" and next(own.buffers(), None) is not None:
            self.register_load_state_dict_post_hook(_read_range_again)  # type: ignore[no-untyped-call]

    def _adopt(self, reading: LibraryReading) -> None:
        self.readings, self.runs = [reading], True
        self.acts = reading.certainty > Certainty.NONE
        self.layout = reading.transform.layout(ActionLayout(self.act_space))
        if not self.acts:
            obstacle = reading.obstacle or f"{reading.call.path} gives no action"
            self.obstacle = obstacle.rstrip(".") + "."
        elif policy := reading.policy:
            layout, samples = self.layout, reading.certainty == Certainty.SAMPLE
            lacks_logits = bool(layout.logits) and policy.scores != "logits"
            lacks_spread = bool(layout.means) and policy.means == "action"
            # Epsilon-greedy and added noise are for policies that have no distribution.
            explores = not samples and not (layout.logits and layout.means)
            explores = explores and not (layout.logits and policy.scores == "action")
            self.implicit = (lacks_logits or lacks_spread) and not explores
        self._declare_action()

    def _declare_action(self) -> None:
        convention = self.reading.convention
        judges = self.reading.has_critics and convention.judges_actions
        self.optional_reads = ("action",) if judges else ()
        self.reads = (*convention.reads, *self.optional_reads)

    def _find_idle_parts(self) -> None:
        """Note the target networks, and the other parts whose weights no call reads."""
        prober, reader = Prober(self.module, self, {}), _WeightReader()
        inputs = {name: x[:, 0] for name, x in self.example_inputs(2, 1).items()}
        with prober.undisturbed(), reader:
            self._step(inputs, self.initial_state(2), None)
        used = {name for name, p in self.module.named_parameters() if id(p) in reader.read}
        copies = idle_copies(self.module, used)
        self.target_networks = self._prefixed(copies)
        idle = []
        for name, part in self.module.get_submodule(self.part).named_children():
            name = f"{self.part}.{name}".lstrip(".")
            weights = set(map(id, part.parameters()))
            if weights and weights.isdisjoint(reader.read) and name not in copies:
                idle.append(name)
        for name, part in self.module.named_children() if self.part else ():
            is_other = not lies_in(self.part, (name,)) and name not in copies
            if is_other and reader.read.isdisjoint(map(id, part.parameters())):
                idle += [name] if next(part.parameters(), None) is not None else []
        self.idle_parts = self._prefixed(tuple(idle))

    def _description(self) -> Iterator[str]:
        reading = self.reading
        yield (
            f"It {'acts through' if self.acts else 'is run by'} {reading.call.path}, as "
            f"{reading.convention.library} calls it, and gives "
            f"{', '.join(self.output_ports) or 'nothing'}."
        )
        if not self.acts:
            yield f"It cannot act: {self.obstacle}"
        if self.implicit:
            yield "rlzoo cannot sample as it does, so it always takes its deterministic action."
        if str(reading.call.form) != str(ObservationForm()):
            yield f"It gets observations as {reading.call.form}."
        if names := reading.state_names:
            yield f"Its hidden state is carried as {', '.join(names)}, and starts anew at a reset."

    @cached_property
    def input_ports(self) -> Ports:
        ports = super().input_ports.values()
        return by_name(
            replace(p, acting=False) if p.name in self.critic_inputs else p for p in ports
        )

    def initial_state(self, batch: int) -> Tensors:
        state = super().initial_state(batch)
        if not self.has_own_start:
            return state
        first = self.reading.convention.initial_state(self.module.get_submodule(self.part))
        like = float_reference(self)
        return {n: x + first[n].to(like) if n in first else x for n, x in state.items()}

    def _step(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> tuple[Tensors, Tensors]:
        if reset is not None and self.has_own_start:
            first = self.initial_state(1)
            state = {
                name: torch.where(reset.reshape(-1, *[1] * (x.dim() - 1)), first[name], x)
                for name, x in state.items()
            }
            inputs = {**inputs, **{n: cleared(inputs[n], reset) for n in self._fed_back()}}
            reset = None
        return super()._step(inputs, state, reset)

    def _fed_back(self) -> list[str]:
        return [port.name for port in with_role(self.input_ports, *FEEDBACK)]

    def for_inference(self) -> Self:
        if not self.readings or not self.reading.has_critics:
            return self
        lean = shallow_copy(self)
        lean.readings, lean.critic_inputs = [self.reading.without_critics()], ()
        lean.leave_out(self.critic_inputs)
        lean._declare_action()
        return lean


class _WeightReader(torch.overrides.TorchFunctionMode):
    """Collects the ids of the parameters that any result is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operands(result):
            self.read.update(id(x) for x in operands([args, kwargs]) if isinstance(x, nn.Parameter))
        return result


def _read_range_again(model: LibraryModel, _: Any) -> None:
    """Follow weights whose buffers hold the range that the tanh is stretched over."""
    convention = model.reading.convention
    transform = Trials(model.module, model, convention, model.part).read().transform
    model.readings = [replace(model.reading, transform=transform)]
    model.layout = transform.layout(ActionLayout(model.act_space))


def _require_same_actions(name: str, own: object, given: Space[Any]) -> None:
    """A module that was made for other actions would be scaled or clipped wrongly."""
    if not isinstance(own, Space):
        return
    same = [form[2:] for form in forms_of(own)] == [form[2:] for form in forms_of(given)]
    for ours, theirs in zip(leaves_of(given), leaves_of(own), strict=False):
        if same and theirs.continuous:
            stated, wanted = _bounds(ours), _bounds(theirs)
            same = np.allclose(stated[np.isfinite(wanted)], wanted[np.isfinite(wanted)])
    if not same:
        raise RlzooError(
            f"{name} was made for other actions than {shorten(describe(given))}. "
            f'Give --act "{shorten(describe(own), 300)}"'
        )


def _bounds(leaf: Leaf) -> Any:
    return np.concatenate(flat_bounds(leaf))
