"""The last checks of a reading: branches, steps in NumPy and random samples that it would miss.

A comparison counts as a branch as soon as one of its sides changes with the observation, so it is
found even if no trial takes it. Steps without a comparison, such as a clip, show on far inputs.
"""

import inspect
from dataclasses import replace
from typing import Any

from rlzoo.custom.calling.host_sampling import holds_generator
from rlzoo.custom.calling.own_action import is_one_discrete_action
from rlzoo.custom.calling.reading import DECIDING, ActionTransform, Branch, Certainty, Reading
from rlzoo.custom.probing.confirmation import (
    follows_its_scores,
    is_confirmed,
    returns_as_read,
    varies_with_the_seed,
)
from rlzoo.custom.probing.prober import Prober, Trial, require_ordinary
from rlzoo.custom.probing.returned_actions import PolicyTensors
from rlzoo.custom.probing.signatures import ACTING_METHOD, function_at
from rlzoo.custom.probing.watching import can_branch, shown, watched
from rlzoo.errors import RlzooError
from rlzoo.graph.nodes import CallSite, Node, SourceLine, ancestors
from rlzoo.graph.operations import UNIFORM_SAMPLES

#: The option under `call.` that, if false, acts as if no branch were ever taken.
FOLLOW_BRANCHES = "follow_branches"


def without_a_policy(prober: Prober, trial: Trial, reading: Reading) -> Reading:
    """Mark a reading that shows no policy, and name a branch if the trial may have taken one."""
    call = trial.call
    should_act = ACTING_METHOD.fullmatch(call.path) and not (reading.obstacle or call.takes_action)
    if should_act and prober.has_values:
        line = branching_line(prober, replace(reading, action=None), trial, [], confirmed=False)
        if line is not None:
            return refused_for_branch(reading, line)
    return replace(reading, certainty=Certainty.NONE)


def checked_against_the_code(
    prober: Prober,
    trial: Trial,
    reading: Reading,
    roles: dict[str, list[Any]],
    policy: PolicyTensors,
) -> Reading:
    """Return the reading with any branch that it must follow, or refused with the reason."""
    path, confirmed = trial.call.path, is_confirmed(prober, reading)
    unfollowed = f"{path} changes its action in a way that rlzoo cannot follow"
    try:
        obstacle = _why_random(prober, trial, reading, roles)
    except RlzooError as error:
        # On some usual observations the method returns before it reaches the network.
        require_ordinary(error)
        line = branching_line(prober, reading, trial, trial.nodes_of(roles, roles), confirmed=False)
        if line is None:
            raise
        return refused_for_branch(reading, line)
    if obstacle:
        return reading.refused(obstacle)
    if path == "forward" and reading.exports_as_it_is:
        # It runs as it was written, and torch.export itself refuses a branch by its line.
        return reading
    may_explore = reading.explores or holds_generator(prober.network)
    if may_explore and reading.action is not None and reading.certainty == Certainty.ACTION:
        scores = trial.nodes_of(roles, ("logits", "q"))
        if not all(follows_its_scores(prober, reading, node) for node in scores):
            return reading.refused(unfollowed)
    sources = trial.nodes_of(roles, roles)
    line = branching_line(prober, reading, trial, sources, confirmed=confirmed)
    if not (line or confirmed):
        return reading.refused(unfollowed)
    if line is None and policy.unmeasured:
        line = line_of(prober, reading, trial.recorder.exits[0])
    if line is None:
        step = numpy_preparation(prober, reading, trial)
        return replace(reading, untraceable=step, prepares_in_numpy=bool(step))
    if all(isinstance(p, str) for f in roles.values() for p in f):
        # Its results are right whichever way it went, and need no interception.
        reading = replace(reading, sources={r: tuple(found) for r, found in roles.items()})
    return with_branch(prober, reading, line)


def _why_random(prober: Prober, trial: Trial, reading: Reading, roles: dict[str, list[Any]]) -> str:
    """Why the reading has no deterministic action, if it has none."""
    samples = trial.recorder.samples_behind(trial.nodes_of(roles, DECIDING))
    # Where the call is intercepted, other samples give their likeliest value. These have none.
    samples = [
        sample for sample in samples if sample.name in UNIFORM_SAMPLES or not reading.locations
    ]
    if not samples and not varies_with_the_seed(prober, reading):
        return ""
    where = f" at {line_of(prober, reading, samples[0])}" if samples else ""
    return (
        f"what {trial.call.path} returns depends on a random sample{where}, in a way that rlzoo "
        "cannot follow. Name a method that does not sample, with --call"
    )


def branching_line(
    prober: Prober, reading: Reading, trial: Trial, sources: list[Node], *, confirmed: bool
) -> str | None:
    """The line at which the method may make another action than its `sources` give."""
    line = _decided_in_torch(reading, trial, sources) or _compared_outside_torch(prober, reading)
    if confirmed:
        line = line or _parting_on_far_inputs(prober, reading)
    return line and shown(line)


def with_branch(prober: Prober, reading: Reading, line: str) -> Reading:
    """Make the reading follow or check the method's own action, and keep it from being exported."""
    path, layout = reading.call.path, prober.spaces.layout
    reading = replace(reading, untraceable=f"{path} branches on a value at {line}")
    if not reading.locations or prober.options.get(FOLLOW_BRANCHES) is False:
        return reading
    if reading.action is None:
        return refused_for_branch(reading, line)
    # A branch on one batch element must not decide for the others.
    reading = replace(reading, call=replace(reading.call, batched=False))
    if reading.certainty == Certainty.ACTION and (layout.means or is_one_discrete_action(layout)):
        role = next(role for role in ("mean", "logits", "q") if role in reading.sources)
        return replace(reading, branch=Branch(line, role), transform=ActionTransform())
    return replace(reading, branch=Branch(line, layout=reading.transform.layout(layout)))


def refused_for_branch(reading: Reading, line: str) -> Reading:
    obstacle = f"{reading.call.path} branches on a value at {line}, which rlzoo cannot follow"
    return reading.refused(obstacle, conclusive=True)


def numpy_preparation(prober: Prober, reading: Reading, trial: Trial) -> str:
    """Describe a step on the observation in NumPy, which an export would miss. Empty if none."""
    if not reading.call.form.numpy:
        return ""
    for inputs in prober.far_inputs():
        far = prober.attempt(reading.call, inputs)
        if far is None or not any(x.any() for x in far.recorder.observations.values()):
            continue
        if not reading.entries or set(reading.entries.values()) - {*far.recorder.entries.values()}:
            sites = [location.site for location in reading.entries]
            sites += [node.location.site for node in trial.recorder.nodes if node.location]
            # The method's own line, and not that of a layer which it calls.
            lines = (line for site in sites for line in reversed(site.lines))
            line = next(filter(can_branch, lines), None)
            where = shown(line or _first_line(prober, reading))
            return (
                f"{reading.call.path} changes its observation outside torch, at or before {where}"
            )
    return ""


def line_of(prober: Prober, reading: Reading, node: Node) -> str:
    line = node.location and _users_line(node.location.site)
    return shown(line or _first_line(prober, reading))


def _decided_in_torch(reading: Reading, trial: Trial, sources: list[Node]) -> SourceLine | None:
    """An `if` on a tensor, or flags that reach the action past the tensors that are read."""
    recorder = trial.recorder
    lines = [site.lines[0] for site in recorder.decisions if site.lines]
    if reading.action is not None:
        action = trial.tensors.get(reading.action)
        ends = [action] if action else recorder.exits
        past = ancestors(ends) - ancestors(sources)
        flags = [
            node.location.site for node in recorder.comparisons() if node in past and node.location
        ]
        lines += filter(None, map(_users_line, flags))
    return next(filter(can_branch, lines), None)


def _compared_outside_torch(prober: Prober, reading: Reading) -> SourceLine | None:
    first = watched(prober, reading.call).compared
    if not any(map(any, first.values())):
        return None
    # A side that changes by itself, as a clock or a generator of its own does, shows nothing.
    again = watched(prober, reading.call).compared
    steady = {side: values for side, values in first.items() if again.get(side) == values}
    others = (prober.inputs(1, seed=1), *prober.far_inputs())
    runs = [watched(prober, reading.call, inputs).compared for inputs in others]
    for side, values in steady.items():
        pairs = (pair for run in runs for pair in zip(values, run.get(side, []), strict=False))
        if any(a != b for a, b in pairs):
            return side[0]
    return None


def _parting_on_far_inputs(prober: Prober, reading: Reading) -> SourceLine | None:
    for inputs in prober.far_inputs() if reading.action is not None else ():
        trial = prober.attempt(reading.call, inputs)
        if trial is None or not all(x.isfinite().all() for x in trial.evidence()):
            continue
        if not returns_as_read(prober, reading, trial, inputs):
            usual, far = (watched(prober, reading.call, x).lines for x in (None, inputs))
            forks = (n for n, pair in enumerate(zip(usual, far, strict=False)) if len({*pair}) > 1)
            fork = next(forks, 0)
            return usual[fork - 1] if fork else _first_line(prober, reading)
    return None


def _users_line(site: CallSite) -> SourceLine | None:
    return next(filter(can_branch, site.lines), None)


def _first_line(prober: Prober, reading: Reading) -> SourceLine:
    function = inspect.unwrap(function_at(prober.network, reading.call.path))
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (prober.name, 1)
