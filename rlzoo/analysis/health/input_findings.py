"""Where the observations differ from those that a normaliser was trained on, or from their Box."""

from collections.abc import Iterable, Iterator

import numpy as np

from rlzoo.analysis.findings.finding import Fault
from rlzoo.analysis.health.evidence import Evidence
from rlzoo.analysis.health.input_fit import InputFit
from rlzoo.analysis.health.normalisers import FAR
from rlzoo.analysis.health.policy import entry_name
from rlzoo.analysis.health.report import Outlier
from rlzoo.analysis.health.survey import Survey
from rlzoo.errors import shorten
from rlzoo.text import some_of

MOST_FAR = 0.2
#: A shorter stretch of a sound run may well have entries that hardly move.
FEWEST_FOR_UNITS = 100
_ORDER = (
    "Check the order of the terms and the joints, and whether a history is flattened term by term "
    "or step by step."
)


def inputs_out_of_order(evidence: Evidence) -> Iterator[Fault]:
    for fit in evidence.fits if evidence.diagnosis.observations >= FEWEST_FOR_UNITS else ():
        if moved := fit.misplaced():
            pairs = [f"{fit.names[seen]} fits {fit.names[own]}" for seen, own in moved.items()]
            yield (
                fit.layer,
                f"{_entries(fit, moved)} do not fit their own statistics from training, but fit "
                f"each other's: {some_of(pairs, 3)}. {_ORDER}",
            )


def inputs_wrong_scale(evidence: Evidence) -> Iterator[Fault]:
    told = {outlier.name for outlier in _often_far(evidence)}
    for fit in evidence.fits if evidence.diagnosis.observations >= FEWEST_FOR_UNITS else ():
        moved, signs = fit.misplaced(), []
        for found in (fit.narrow(), fit.wide()):
            if places := [
                place for place in found if place not in moved and fit.names[place] not in told
            ]:
                spread = np.median(fit.spread[places])
                share = f"{100 * spread:.2g}% of" if spread < 1 else f"{spread:,.1f} times"
                signs.append(f"{_entries(fit, places)}: about {share} the spread of training.")
        advice = "Check their units, and that each scale is applied once, as in training."
        if fit.narrow() and fit.wide():
            advice = f"Too narrow here and too wide there suggests a wrong order. {_ORDER}"
        if signs:
            yield fit.layer, " ".join([*signs, advice])


def inputs_out_of_range(evidence: Evidence) -> Iterator[Fault]:
    outliers = _often_far(evidence)
    for layer in dict.fromkeys(outlier.layer for outlier in outliers):
        shown = [
            f"{shorten(x.name)} in {x.share:.0%} of the observations (up to {x.deviations:.3g})"
            for x in outliers
            if x.layer == layer
        ]
        yield (
            layer,
            f"More than {FAR:g} standard deviations from the mean that {layer or 'the model'} was "
            f"trained with: {some_of(shown, 4)}. Check the order and the units of the entries, and "
            "that they are not normalised twice.",
        )
    # Statistics say more than bounds, which may then also be those of the normalised values.
    if evidence.diagnosis.inputs.out_of_range is None:
        yield from _outside_bounds(evidence.survey)


def _outside_bounds(survey: Survey) -> Iterator[Fault]:
    shown = [
        f"{shorten(entry_name(name, counts.shape, place))} in {count / survey.seen:.0%} of the "
        "observations"
        for name, counts in survey.outside.items()
        for place, count in enumerate(counts.flatten().tolist())
        if count >= MOST_FAR * survey.seen
    ]
    if shown:
        yield (
            "",
            f"Outside the bounds of the policy's observation space: {some_of(shown, 4)}. Check "
            "the order and the units of the entries.",
        )


def _entries(fit: InputFit, places: Iterable[int]) -> str:
    return some_of([shorten(fit.names[place], 100) for place in places], 12)


def _often_far(evidence: Evidence) -> list[Outlier]:
    return [x for x in evidence.diagnosis.inputs.out_of_range or () if x.share >= MOST_FAR]
