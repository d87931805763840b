"""What looks wrong in a trained network. docs/diagnose.md has the margins of each threshold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rlzoo.analysis.findings.finding import Fault, Finding
from rlzoo.analysis.findings.weights import NON_FINITE, spoilt_weights, summed_up
from rlzoo.analysis.health.normalisers import FAR
from rlzoo.analysis.health.policy import entry_name
from rlzoo.analysis.health.report import Diagnosis, LayerHealth
from rlzoo.analysis.health.survey import Survey
from rlzoo.analysis.health.units import LayerStatistics
from rlzoo.errors import shorten
from rlzoo.text import some_of

#: With fewer observations, most units look dormant and every action stuck.
FEWEST = 16
MOST_DORMANT, MOST_DEAD = 0.9, 0.25
#: For the actor's layers, and for those in a critic or a recurrent cell, which saturate more.
MOST_SATURATED, MOST_SATURATED_ELSEWHERE = 0.5, 0.75
#: As a share of the full rank of a layer's weights or features.
LEAST_RANK = 0.25
ALWAYS = 0.99
LEAST_RESPONSE = 1e-5
MOST_FAR = 0.2
# A narrower layer, such as a gate or a squashed action, is meant to be low in rank or to saturate.
_NARROWEST = 8


@dataclass(frozen=True)
class Evidence:
    """All that the findings are drawn from."""

    diagnosis: Diagnosis
    survey: Survey
    #: How far another observation moves the outputs, against their size. None if all are the same.
    response: float | None
    #: The effective rank of the observations less their mean.
    variety: int
    #: Whether the layer that gives the action is made of zeros by design, and still is.
    starts_blind: bool

    @property
    def hidden(self) -> list[tuple[LayerHealth, LayerStatistics]]:
        """The layers whose units are judged."""
        pairs = zip(self.diagnosis.layers, self.survey.layers.units.values(), strict=False)
        return [
            (layer, units)
            for layer, units in pairs
            if layer.hidden and layer.activation and units.samples and units.count >= _NARROWEST
        ]


def dormant_units(evidence: Evidence) -> Iterator[Fault]:
    for layer, units in evidence.hidden:
        if (layer.dormant or 0) >= MOST_DORMANT or units.dead() >= MOST_DEAD:
            yield (
                layer.name,
                f"{layer.dormant:.0%} of the {layer.units:,} units of {layer.name} are dormant, so "
                "they add nothing and hardly learn. Lower the learning rate, add a LayerNorm "
                "before the activation, or reinitialise those units (ReDo).",
            )


def saturated_units(evidence: Evidence) -> Iterator[Fault]:
    for layer, units in evidence.hidden:
        plain = units.acting and layer.activation in ("tanh", "sigmoid")
        most = MOST_SATURATED if plain else MOST_SATURATED_ELSEWHERE
        # A critic that has learnt a large, steady return gives it by saturating its last layer.
        if (layer.saturated or 0) >= most and not units.ends_in_value:
            yield (
                layer.name,
                f"{layer.saturated:.0%} of the {layer.activation} units of {layer.name} are "
                "saturated, so they pass almost no gradient. Normalise the inputs, lower the "
                "learning rate, or add weight decay or a LayerNorm.",
            )


def rank_collapse(evidence: Evidence) -> Iterator[Fault]:
    """A low rank alone is no fault: few inputs, or a large mean, give one too."""
    for layer, units in evidence.hidden:
        if layer.rank is None or layer.rank > LEAST_RANK * units.count or units.ends_in_value:
            continue
        on_a_line = layer.rank <= 2 and units.centred_rank() <= (evidence.variety > 2)
        if on_a_line or units.weight_rank() <= LEAST_RANK:
            yield (
                layer.name,
                f"The {layer.units:,} units of {layer.name} have an effective rank of "
                f"{layer.rank}, so later layers can hardly tell observations apart. Add a "
                "LayerNorm, make fewer updates for each step, or reset the last layers.",
            )


def stuck_actions(evidence: Evidence) -> Iterator[Fault]:
    behaviour, layer = evidence.survey.behaviour, evidence.survey.last_layer
    stuck = []
    for limits in behaviour.limits if behaviour.decisions else ():
        shares = limits.samples / behaviour.decisions
        for place in (shares.sum(0) >= ALWAYS).nonzero().flatten().tolist():
            low, high = (shares[:, place] >= ALWAYS).tolist()
            where = "its lower bound" if low else "its upper bound" if high else "a bound"
            name = entry_name(limits.leaf.key("action"), limits.leaf.shape, place)
            stuck.append(f"{name} is at {where} in {shares[:, place].sum():.0%} of the steps")
    if stuck:
        yield (
            layer,
            f"{_some(stuck)}. Check the units of the observation and the bounds of the action, "
            f"start {layer or 'the last layer'} from small weights, and penalise large means.",
        )
    fixed, free = [], 0
    for choices in behaviour.choices:
        lead = choices.lead.spread()
        for entry in choices.free.nonzero().flatten().tolist():
            free += 1
            count, choice = choices.certain[entry].max(0)
            # Q-values have no scale, so their lead must also dwarf what observations do to it.
            if count >= ALWAYS * choices.free[entry] and (not lead or lead.mean > 10 * lead.std):
                fixed.append(choices.name(entry, int(choice)))
    # One switch of many may well be of no use.
    if fixed and len(fixed) == free:
        yield (
            layer,
            f"The policy is certain of {_some(fixed)} whatever it observes, so it no longer "
            "explores. Raise the entropy bonus or the exploration, lower the learning rate, and "
            "check the scale of the rewards.",
        )


def ignores_observation(evidence: Evidence) -> Iterator[Fault]:
    response, diagnosis = evidence.response, evidence.diagnosis
    if not evidence.survey.model.acts or evidence.starts_blind:
        return
    # With a hidden state, an observation may take effect only at a later step.
    if response is not None and response < LEAST_RESPONSE and not diagnosis.policy.memory_steps:
        layer = evidence.survey.first_constant_layer
        cause = f"{layer} gives the same for all. " if layer else ""
        yield (
            layer or evidence.survey.last_layer,
            f"Another observation does not change the action. {cause}Look for dead or saturated "
            "layers, weights of zero, and inputs that are scaled or clipped away.",
        )


def inputs_out_of_range(evidence: Evidence) -> Iterator[Fault]:
    outliers = [x for x in evidence.diagnosis.inputs.out_of_range or () if x.share >= MOST_FAR]
    for layer in dict.fromkeys(outlier.layer for outlier in outliers):
        shown = [
            f"{x.name} in {x.share:.0%} of the observations (up to {x.deviations:.3g})"
            for x in outliers
            if x.layer == layer
        ]
        yield (
            layer,
            f"More than {FAR:g} standard deviations from the mean that {layer or 'the model'} was "
            f"trained with: {_some(shown)}. Check the order and the units of the entries, and "
            "that they are not normalised twice.",
        )


def non_finite(evidence: Evidence) -> Iterator[Fault]:
    survey = evidence.survey
    broken = [units.name for units in survey.layers.units.values() if units.non_finite]
    layer = broken[0] if broken else ""
    if weights := list(spoilt_weights(survey.model, outputs_finite=not survey.bad_outputs)):
        yield weights[0][0], summed_up(weights)
    elif survey.bad_inputs:
        counts = [f"{count:,} values of {name}" for name, count in survey.bad_inputs.items()]
        yield layer, f"{_some(counts)} are NaN or infinite. Mend the sensor or the environment."
    elif broken or survey.bad_outputs:
        yield (
            layer,
            f"{layer or _some(list(survey.bad_outputs))} gives NaN or an infinity, although the "
            "weights and the inputs are finite. Look for a division by zero, an overflow, or the "
            "logarithm or root of a negative number.",
        )


FINDERS: dict[str, Callable[[Evidence], Iterable[Fault]]] = {
    NON_FINITE: non_finite,
    "inputs-out-of-range": inputs_out_of_range,
    "dormant-units": dormant_units,
    "saturated-units": saturated_units,
    "rank-collapse": rank_collapse,
    "stuck-actions": stuck_actions,
    "ignores-observation": ignores_observation,
}
_NEED_FEW_OBSERVATIONS = (NON_FINITE, "inputs-out-of-range")


def find(evidence: Evidence) -> list[Finding]:
    enough = evidence.diagnosis.observations >= FEWEST and evidence.response is not None
    codes = FINDERS if enough else _NEED_FEW_OBSERVATIONS
    return [Finding(code, *fault) for code in codes for fault in FINDERS[code](evidence)]


def _some(items: list[str]) -> str:
    return some_of([shorten(item, 100) for item in items], 4)
