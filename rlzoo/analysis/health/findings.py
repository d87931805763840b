"""What looks wrong in a trained network. benchmarks/thresholds.py measures the margins."""

from collections.abc import Callable, Iterable, Iterator

from rlzoo.analysis.findings.finding import Fault, Finding
from rlzoo.analysis.findings.weights import NON_FINITE, spoilt_weights, summed_up
from rlzoo.analysis.health.evidence import Evidence
from rlzoo.analysis.health.input_findings import (
    inputs_out_of_order,
    inputs_out_of_range,
    inputs_wrong_scale,
)
from rlzoo.analysis.health.policy import entry_name
from rlzoo.analysis.health.units import RANGES
from rlzoo.errors import shorten
from rlzoo.text import some_of

#: With fewer observations, most units look dormant and every action stuck.
FEWEST = 16
#: Sound agents reach 74% dormant units, and none that are dead.
MOST_DORMANT, MOST_DEAD = 0.9, 0.25
#: For the actor's layers, and for those in a critic or a recurrent cell, which saturate more.
#: Sound agents reach 2%, and a published GRU 32%.
MOST_SATURATED, MOST_SATURATED_ELSEWHERE = 0.5, 0.75
#: As a share of the full rank of a layer's weights or features. Sound weights keep 78% or more.
LEAST_RANK = 0.25
ALWAYS = 0.99
LEAST_RESPONSE = 1e-5
#: Of the steps. Unrelated rows, as from a replay buffer, give up to the second share by chance.
#: A sound HalfCheetah flips in 20%.
MOST_FLIPS, CHANCE_FLIPS = 0.5, 0.3
#: The value's std, against its size.
LEAST_VALUE_SPREAD, LEAST_SQUASHED_SPREAD = 1e-5, 1e-3
#: A fresh policy has little influence too, so the limit grows with the evidence of training.
LEAST_LOADED_INFLUENCE, LEAST_TRAINED_INFLUENCE = 1e-4, 1e-2
#: For each entry of a Box, in nats: that of a Gaussian with a std of 0.4.
NOISY = 0.5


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


def never_learned(evidence: Evidence) -> Iterator[Fault]:
    survey, diagnosis = evidence.survey, evidence.diagnosis
    behaviour, entropy = survey.behaviour, diagnosis.policy.entropy
    influences = [leaf.influence for leaf in diagnosis.inputs.leaves if leaf.influence is not None]
    is_blind = evidence.starts_blind or any(ignores_observation(evidence))
    if entropy is None or not influences or is_blind or diagnosis.policy.memory_steps:
        return
    # Nothing shows that any other model was ever meant to have learned.
    if not survey.model.loaded:
        return
    least = LEAST_LOADED_INFLUENCE
    if (survey.model.training_env.run.steps or 0) >= 1000:
        least = LEAST_TRAINED_INFLUENCE
    uniform = sum(choices.uniform_entropy for choices in behaviour.choices) / behaviour.decisions
    noise = NOISY * sum(limits.leaf.size for limits in behaviour.limits)
    if max(influences) >= least or entropy < ALWAYS * uniform + noise or not uniform + noise:
        return
    sign = "It acts by its noise alone"
    if not behaviour.limits:
        sign = f"Its entropy of {entropy:.4g} is that of a uniform choice ({uniform:.4g})"
    yield (
        survey.last_layer,
        f"{sign}, and another observation moves the action by only {max(influences):.2g}, so it "
        "has learned nothing. Check that the optimiser holds the actor's weights, that the loss "
        "reaches them, and that the entropy bonus does not outweigh the rewards.",
    )


def constant_value(evidence: Evidence) -> Iterator[Fault]:
    value, survey = evidence.diagnosis.policy.value, evidence.survey
    if value is None:
        return
    size = max(abs(value.mean), 0.01)
    critic = [units for units in survey.layers.units.values() if units.ends_in_value]
    squashing = [x for x in critic if not x.hidden and x.activation in RANGES]
    shown = f"The value is {value.mean:.6g} ± {value.std:.2g} whatever is observed"
    is_pinned = any((units.health().saturated or 0) >= ALWAYS for units in squashing)
    is_unit = abs(size - 1) < LEAST_SQUASHED_SPREAD and value.std < LEAST_SQUASHED_SPREAD
    # A fresh critic may start at zero, and a sound one gives a steady return by saturating.
    saturates = any((units.health().saturated or 0) >= MOST_SATURATED for units in critic)
    may_be_meant = saturates or not survey.model.loaded
    if is_pinned or is_unit:
        kind = squashing[-1].activation if squashing else "tanh or a clip"
        yield (
            critic[-1].name if critic else "",
            f"{shown}, at the limit of a {kind}. It cannot reach the returns, and passes no "
            "gradient. End the critic in a plain linear layer, or scale the rewards to fit.",
        )
    elif value.std <= LEAST_VALUE_SPREAD * size and not may_be_meant:
        yield (
            critic[-1].name if critic else "",
            f"{shown}, so it cannot tell good states from bad. Check that the value loss reaches "
            "the critic, and that its targets have the shape of its output.",
        )


def jittery_actions(evidence: Evidence) -> Iterator[Fault]:
    jittery = []
    for box in evidence.survey.changes.boxes:
        most = max(MOST_FLIPS, CHANCE_FLIPS + 2.5 / box.triples**0.5)
        for place in (box.flips >= most * box.triples).nonzero().flatten().tolist():
            share, size = box.flips[place] / box.triples, box.flip_sizes[place] / box.flips[place]
            jittery.append(
                f"{box.name(place)} in {share:.0%} of the steps, by {size:.0%} of its range"
            )
    if jittery:
        yield (
            evidence.survey.last_layer,
            f"The action jumps back and forth from step to step: {_some(jittery)}. That heats "
            "motors and wears gears. Penalise the change of the action in training, or train with "
            "the filter and the delay that the robot has.",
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
    "inputs-out-of-order": inputs_out_of_order,
    "inputs-wrong-scale": inputs_wrong_scale,
    "dormant-units": dormant_units,
    "saturated-units": saturated_units,
    "rank-collapse": rank_collapse,
    "stuck-actions": stuck_actions,
    "ignores-observation": ignores_observation,
    "never-learned": never_learned,
    "constant-value": constant_value,
    "jittery-actions": jittery_actions,
}
_NEED_FEW_OBSERVATIONS = (NON_FINITE, "inputs-out-of-range")


def find(evidence: Evidence) -> list[Finding]:
    enough = evidence.diagnosis.observations >= FEWEST and evidence.response is not None
    codes = FINDERS if enough else _NEED_FEW_OBSERVATIONS
    return [Finding(code, *fault) for code in codes for fault in FINDERS[code](evidence)]


def _some(items: list[str]) -> str:
    return some_of([shorten(item, 100) for item in items], 4)
