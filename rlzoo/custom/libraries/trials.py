"""Trial calls by a library's convention, which show the shapes and confirm the policy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from rlzoo.contract.model import Model
from rlzoo.contract.ports import Role
from rlzoo.custom.calling.attributes import AttributeKey, dotted
from rlzoo.custom.calling.call import MethodCall, StateSlot
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.calling.reading import Certainty
from rlzoo.custom.libraries.convention import Convention, Decision
from rlzoo.custom.libraries.one_pass import OnePass
from rlzoo.custom.libraries.policy import (
    PolicyForm,
    Rescaling,
    alike,
    clipped,
    gives_the_action,
    own_leaves,
    possible_forms,
)
from rlzoo.custom.libraries.reading import LibraryReading, like_of
from rlzoo.custom.probing.prober import Prober, require_ordinary, with_nonzero_weights
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.tensors import Inputs, Tensors

# Weights times this give outputs that reach any clip or tanh behind the distribution.
_LARGER = 4


class Trials:
    def __init__(self, network: nn.Module, model: Model, convention: Convention, part: str) -> None:
        self.network, self.convention, self.part = network, convention, part
        self.module = network.get_submodule(part)
        self.prober = Prober(network, model, {})
        self.spaces, self.batch_size = self.prober.spaces, self.prober.batch_size
        self.written: dict[AttributeKey, None] = {}
        self.takes_length = False
        self.notes: list[str] = []
        self._sampler = Model(model.obs_space, model.act_space)
        self._sampler.reads = ("action", "next_obs", "prev_action", "prev_reward")
        self._sampler.module = network

    def read(self) -> LibraryReading:
        """Raises if the module does not run."""
        with with_nonzero_weights(self.network):
            reading, decision = self._first_that_runs()
            reading = _with_slots(reading, decision)
            if decision.action is not None:
                reading = self._with_policy(reading)
            if not reading.only_runs:
                reading = self._with_critics(reading)
            reading = self._without_other_memory(reading)
        return replace(reading, written=tuple(self.written), takes_length=self.takes_length)

    def unread_keys(self, reading: LibraryReading) -> list[str]:
        """The observation's inputs without which the reading gives the same outputs."""
        leaves, inputs = self.spaces.leaves, self._inputs(0)
        if not self.convention.looks_up_keys or len(leaves) < 2:
            return []
        unread = []
        with with_nonzero_weights(self.network):
            wanted = self._outputs(reading, inputs)
            for name in (leaf.key("obs") for leaf in leaves if not leaf.is_mask):
                try:
                    got = self._outputs(reading, {n: x for n, x in inputs.items() if n != name})
                except RlzooError as error:
                    require_ordinary(error)
                    continue
                if _are_alike(got, wanted):
                    unread.append(name)
        return unread if len(unread) < len(leaves) else []

    def _first_that_runs(self) -> tuple[LibraryReading, Decision]:
        convention, errors = self.convention, []
        ways: list[tuple[tuple[Role, ...], str]] = [(convention.reads, convention.method)]
        ways += convention.other_calls(self.module)
        for number, (reads, method) in enumerate(ways):
            for form in convention.forms:
                reading = self._start(method, form, only_runs=number > 0)
                try:
                    decision, _ = self._call(reading)
                except RlzooError as error:
                    require_ordinary(error)
                    errors.append(error)
                    continue
                convention.reads = reads
                if errors and number > 0:
                    cause = str(errors[0]).partition("\n")[0]
                    reading = reading.refused(f"{ways[0][1]} fails: {cause}")
                return reading, decision
        raise errors[0]

    def _start(self, method: str, form: ObservationForm, only_runs: bool) -> LibraryReading:
        call = MethodCall(dotted((self.part, method)), form, batched=True)
        return LibraryReading(
            call, {}, convention=self.convention, part=self.part, only_runs=only_runs
        )

    def _with_policy(self, reading: LibraryReading) -> LibraryReading:
        layout, size = self.spaces.layout, self.batch_size
        sampling = replace(reading, samples_apart=True)
        apart = None if self._call(reading)[0].parts else self._attempt(sampling)
        tried = sampling if apart and apart[0].parts else reading
        first = self._call(tried)
        try:
            own_leaves(first[0], layout, size)
        except RlzooError as error:
            return reading.refused(str(error))
        forms = list(possible_forms(layout, Rescaling(layout, self.convention.rescales)))
        for seed, factor in enumerate((1, _LARGER, 1 / _LARGER)):
            with _scaled(self.network, factor):
                if trial := self._attempt(tried, seed):
                    forms = [form for form in forms if gives_the_action(form, *trial, size)]
        form = forms[0]
        reading = tried if form.has_distribution else reading
        certainty = Certainty.SAMPLE if first[0].parts else Certainty.ACTION
        reading = replace(
            reading, policy=form, transform=form.transform(first[0]), certainty=certainty
        )
        with _scaled(self.network, _LARGER):
            predicts = self._is_predicted(reading, form)
        if not (predicts and self._is_predicted(reading, form)):
            return reading.refused(
                f"its predict gives another action than {reading.call.path}, and rlzoo cannot "
                "follow what it adds. Move that into _predict"
            )
        return reading

    def _is_predicted(self, reading: LibraryReading, form: PolicyForm) -> bool:
        if not self.prober.has_values:
            return True
        layout, size = self.spaces.layout, self.batch_size
        with self.prober.undisturbed():
            step = reading.step(self.network, self.spaces, self._inputs(0), self._state(reading))
            theirs = self.convention.predicted(self.module, step)
        if theirs is None:
            return True
        (ours,) = own_leaves(self._call(reading)[0], layout, size).values()
        if layout.means:
            ours = clipped(form.rescaling.applied(ours), layout)
        return theirs.numel() == ours.numel() and alike(ours, theirs.to(ours).reshape(size, -1))

    def _with_critics(self, reading: LibraryReading) -> LibraryReading:
        whole = replace(reading, has_critics=True)
        try:
            decision, _ = self._call(whole)
        except RlzooError as error:
            require_ordinary(error)
            cause = str(error).partition("\n")[0]
            self.notes.append(f"Its critic is left out, since that fails: {cause}")
            return reading
        adds_outputs = decision.outputs.keys() != self._call(reading)[0].outputs.keys()
        return _with_slots(whole, decision) if adds_outputs else reading

    def _without_other_memory(self, reading: LibraryReading) -> LibraryReading:
        """Refuse a module whose policy depends on the calls before, or on NumPy's generator."""
        if reading.certainty == Certainty.NONE or not self.prober.has_values:
            return reading
        unrestored, state = reading.without_critics(), self._state(reading)
        with self.prober.undisturbed() as changed:
            first, _, again = (
                unrestored.run(self.network, self.spaces, self._inputs(seed), state)[0]
                for seed in (0, 1, 0)
            )
        if _are_alike(first, again):
            return reading
        names = shorten(", ".join(map(dotted, changed)), 100)
        cause = f"keeps something in {names}" if changed else "samples outside torch"
        return reading.refused(
            f"{reading.call.path} gives other results when called again, since it {cause}. To "
            f"have it read as any other network is, give --call {reading.call.path}"
        )

    def _inputs(self, seed: int) -> Tensors:
        # For the limit on memory.
        self.prober.inputs(self.batch_size)
        inputs = self._sampler.example_inputs(self.batch_size, 1, seed=seed)
        return {name: x[:, 0] for name, x in inputs.items()}

    def _state(self, reading: LibraryReading) -> Tensors:
        like = like_of(self.network)
        with self.prober.undisturbed():
            first = self.convention.initial_state(self.module)
        state = {n: x.to(like).expand(self.batch_size, *x.shape) for n, x in first.items()}
        return state | self.prober.example_state(reading.call, self.batch_size)

    def _call(self, reading: LibraryReading, seed: int = 0) -> tuple[Decision, OnePass]:
        step = reading.step(self.network, self.spaces, self._inputs(seed), self._state(reading))
        with self.prober.undisturbed() as changed, self.prober.within_memory():
            decision, seen = reading.decide(self.network, step)
        self.written |= dict.fromkeys(changed)
        self.takes_length |= seen.takes_length
        return decision, seen

    def _attempt(self, reading: LibraryReading, seed: int = 0) -> tuple[Decision, OnePass] | None:
        try:
            return self._call(reading, seed)
        except RlzooError as error:
            require_ordinary(error)
            return None

    def _outputs(self, reading: LibraryReading, inputs: Inputs) -> Tensors:
        state = self._state(reading)
        with self.prober.undisturbed():
            outputs, after = reading.run(self.network, self.spaces, inputs, state)
        return outputs | after


def _with_slots(reading: LibraryReading, decision: Decision) -> LibraryReading:
    slots = {name: StateSlot((1, *x.shape[1:]), 0) for name, x in decision.state.items()}
    return replace(reading, call=replace(reading.call, slots=slots))


def _are_alike(a: Mapping[str, torch.Tensor], b: Mapping[str, torch.Tensor]) -> bool:
    return a.keys() == b.keys() and all(a[n].is_meta or alike(a[n], b[n]) for n in a)


@contextmanager
def _scaled(network: nn.Module, factor: float) -> Iterator[None]:
    """Multiply the weight matrices for the block."""
    made = (p for p in network.parameters() if not nn.parameter.is_lazy(p))
    before = {p: p.data for p in made if p.dim() > 1 and p.is_floating_point() and factor != 1}
    try:
        for parameter, values in before.items():
            parameter.data = factor * values
        yield
    finally:
        for parameter, values in before.items():
            parameter.data = values
