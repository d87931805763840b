"""Testing the arguments that were filled in by name, by what other values do to the action."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rlzoo.custom.calling.call import MethodArgument, MethodCall
from rlzoo.custom.calling.host_sampling import holds_generator
from rlzoo.custom.calling.reading import SPREADS, Certainty, Reading
from rlzoo.custom.probing.call_search import WorkingCall
from rlzoo.custom.probing.confirmation import act_alike
from rlzoo.custom.probing.interpretation import read
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.signatures import MethodParameters
from rlzoo.errors import RlzooError
from rlzoo.graph.operations import UNIFORM_SAMPLES
from rlzoo.questions import Question

_EARLY_STEPS = (1, 50)
_SOME_NOISE = 0.5


class ArgumentTrials:
    """A method's reading, and its readings with other values for one argument."""

    def __init__(self, prober: Prober, found: WorkingCall, reading: Reading) -> None:
        self.prober, self.found, self.reading = prober, found, reading

    def tested(self, parameters: MethodParameters) -> Reading:
        self._match_the_greedy_call(parameters)
        for call in self._with_own_values(parameters):
            self._keep_unless_it_explores(call)
        for name, is_action in parameters.previous.items():
            self._feed_back(name, is_action)
        self._require_plain_start()
        for name in parameters.clocks:
            self._require_no_feature(name)
        for name, default in parameters.noise.items():
            if default is None:
                self._ask_unless_it_explores(name)
        return self.reading

    def _read(self, call: MethodCall) -> Reading | None:
        """None if the method does not act when it is called so."""
        try:
            reading = read(self.prober, replace(self.found, trial=self.prober.run(call)))
        except RlzooError as error:
            require_ordinary(error)
            return None
        return reading if reading.certainty > Certainty.NONE else None

    def _acts_otherwise(self, other: Reading | None) -> bool:
        acts = self.reading.certainty > Certainty.NONE
        return acts and other is not None and not act_alike(self.prober, self.reading, other)

    def _match_the_greedy_call(self, parameters: MethodParameters) -> None:
        """Act by the greedy call if its action is not the mode of the method's samples."""
        prober, reading, call = self.prober, self.reading, self.reading.call
        switches = {name: parameters.arguments(False)[name] for name in parameters.switches}
        greedy = replace(call, arguments={**call.arguments, **switches}, samples_in_training=False)
        if reading.action is None or not (switches or call.samples_in_training):
            return
        other = self._read(greedy)
        if other is None or other.certainty == Certainty.DISTRIBUTION:
            return
        # Scores, or a mean beside a std, are no action, and may still be due for a tanh.
        is_action = other.certainty > Certainty.DISTRIBUTION or (
            not prober.spaces.layout.logits and other.sources.keys().isdisjoint(SPREADS)
        )
        if is_action and self._acts_otherwise(other):
            self.reading = other

    def _require_plain_start(self) -> None:
        """Refuse a start flag that does more than zero the state, since rlzoo never sets it."""
        prober, call = self.prober, self.reading.call
        for name, argument in call.arguments.items() if self.reading.state_names else ():
            if argument.kind != "filled" or argument.value[0] != 0:
                continue
            raised = MethodArgument("filled", (1.0, argument.value[1]))
            first = replace(call, arguments={**call.arguments, name: raised})
            zeros = prober.example_state(call, 1, seed=None)
            a, b = (prober.attempt(each, prober.inputs(1), zeros) for each in (call, first))
            if a and b and not all(map(same, a.evidence(), b.evidence())):
                self.reading = self.reading.refused(
                    f"{name} makes {call.path} do more than zero its hidden state. Subclass "
                    "rlzoo.Model to state how an episode starts",
                    conclusive=True,
                )

    def _with_own_values(self, parameters: MethodParameters) -> Iterator[MethodCall]:
        """The calls with one value restored that was zeroed to end exploration."""
        for name, default in parameters.noise.items():
            if default is not None:
                yield self.reading.call.with_constant(name, default)
        for key in self.reading.call.settings:
            call = self.reading.call
            yield replace(call, settings={k: x for k, x in call.settings.items() if k != key})

    def _keep_unless_it_explores(self, call: MethodCall) -> None:
        if (own := self._read(call)) is None:
            return
        explores = own.explores or holds_generator(self.prober.network)
        explores = explores or any(self.prober.run(call).recorder.called(*UNIFORM_SAMPLES))
        if not explores or self.reading.certainty == Certainty.NONE or self._acts_otherwise(own):
            self.reading = own

    def _ask_unless_it_explores(self, name: str) -> None:
        call = self.reading.call
        if self._acts_otherwise(self._read(call.with_constant(name, _SOME_NOISE))):
            self.reading = self.reading.assuming(
                f"The {name} of {call.path} changes its action, and is 0. "
                f"--set call.{name}=VALUE overrides.",
                Question(f"the {name} that {call.path} is given", f"call.{name}", (0, "VALUE")),
            )

    def _require_no_feature(self, name: str) -> None:
        call = self.reading.call
        for step in _EARLY_STEPS:
            early = self._read(call.with_constant(name, step))
            if early and self._acts_otherwise(early):
                self.reading = early.refused(
                    f"the action of {call.path} depends on {name}, and nothing tells how that is "
                    f"counted. If it stays the same, give --set call.{name}=VALUE. To count it, "
                    "subclass rlzoo.Model",
                    conclusive=True,
                )
                return

    def _feed_back(self, name: str, is_action: bool) -> None:
        prober, call = self.prober, self.reading.call
        if name in call.arguments or self.reading.certainty == Certainty.NONE:
            return
        # Code that computes with the argument fails on this one.
        if prober.attempt(call.with_constant(name, object())):
            return
        fed = replace(call, arguments={**call.arguments, name: MethodArgument("prev_action")})
        # A discrete action may be wanted as a number or as one-hot, and has no zero to start from.
        can_be_fed = is_action and not prober.spaces.layout.logits
        if can_be_fed and self._starts_from_zeros(fed) and (reading := self._read(fed)):
            self.reading = reading
            return
        self.reading = self.reading.refused(
            f"{call.path} reads {name} from the step before, which rlzoo cannot supply. If you "
            f"never pass it, say --set call.{name}=None. Otherwise subclass rlzoo.Model",
            conclusive=True,
        )

    def _starts_from_zeros(self, fed: MethodCall) -> bool:
        """Whether the zeros that follow a reset do what leaving the argument out does."""
        prober = self.prober
        inputs = dict(prober.inputs(1))
        for key in (leaf.key("prev_action") for leaf in prober.spaces.layout.leaves):
            inputs[key] = torch.zeros_like(inputs[key])
        zeros, omitted = prober.attempt(fed, inputs), prober.run(self.reading.call, inputs)
        return zeros is not None and all(map(same, zeros.evidence(), omitted.evidence()))
