"""Whether a reading stands: it must give the method's own action, whatever the inputs and draws."""

from dataclasses import replace
from typing import Any

from rlzoo.custom.calling.host_draws import holds_generator
from rlzoo.custom.calling.reading import DECIDING, Certainty, Reading
from rlzoo.custom.probing.branches import (
    branching_line,
    line_of,
    numpy_preparation,
    refused_for_branch,
    with_branch,
)
from rlzoo.custom.probing.confirmation import heeds_its_scores, is_confirmed, varies_with_draws
from rlzoo.custom.probing.returned_actions import Policy
from rlzoo.custom.probing.signatures import ACTING_METHOD
from rlzoo.custom.probing.subject import Subject, Trial
from rlzoo.graph.operations import (
    UNIFORM_SAMPLES,
)


def without_a_policy(subject: Subject, trial: Trial, reading: Reading) -> Reading:
    """The trial may have taken the very branch in which the method leaves its network aside."""
    call = trial.call
    should_act = ACTING_METHOD.fullmatch(call.path) and not (reading.obstacle or call.takes_action)
    if should_act and subject.has_values:
        line = branching_line(subject, replace(reading, action=None), trial, [], confirmed=False)
        if line is not None:
            return refused_for_branch(reading, line)
    return replace(reading, certainty=Certainty.NONE)


def held_to_the_code(
    subject: Subject, trial: Trial, reading: Reading, roles: dict[str, list[Any]], policy: Policy
) -> Reading:
    """The reading, with any branch that it must heed; or refused, with the reason."""
    path, confirmed = trial.call.path, is_confirmed(subject, reading)
    unfollowed = f"{path} changes its action in a way that rlzoo cannot follow"
    if obstacle := _left_to_chance(subject, trial, reading, roles):
        return reading.refused(obstacle)
    if path == "forward" and reading.exports_as_it_is:
        # It runs as it was written, and torch.export itself refuses a branch by its line.
        return reading
    may_explore = reading.explores or holds_generator(subject.network)
    if may_explore and reading.action is not None and reading.certainty == Certainty.ACTION:
        scores = trial.nodes_of(roles, ("logits", "q"))
        if not all(heeds_its_scores(subject, reading, node) for node in scores):
            return reading.refused(unfollowed)
    sources = trial.nodes_of(roles, roles)
    line = branching_line(subject, reading, trial, sources, confirmed=confirmed)
    if not (line or confirmed):
        return reading.refused(unfollowed)
    if line is None and policy.unmeasured:
        line = line_of(subject, reading, trial.recorder.exits[0])
    if line is None:
        step = numpy_preparation(subject, reading, trial)
        return replace(reading, untraceable=step, prepares_in_numpy=bool(step))
    if all(isinstance(p, str) for f in roles.values() for p in f):
        # Its results are right whichever way it went, and need no interception.
        reading = replace(reading, sources={r: tuple(found) for r, found in roles.items()})
    return with_branch(subject, reading, line)


def _left_to_chance(
    subject: Subject, trial: Trial, reading: Reading, roles: dict[str, list[Any]]
) -> str:
    """Why the reading has no deterministic action, if it has none."""
    draws = trial.recorder.samples_behind(trial.nodes_of(roles, DECIDING))
    # Where the call is intercepted, other draws give their likeliest value. These have none.
    draws = [draw for draw in draws if draw.name in UNIFORM_SAMPLES or not reading.locations]
    if not draws and not varies_with_draws(subject, reading):
        return ""
    where = f" at {line_of(subject, reading, draws[0])}" if draws else ""
    return (
        f"what {trial.call.path} returns depends on a random draw{where}, in a way that rlzoo "
        "cannot follow. Name a method that does not draw, with --call"
    )
