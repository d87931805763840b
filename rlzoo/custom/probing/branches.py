"""Finding where a user's method depends on values in a way that a trace of torch does not show.

A comparison counts as soon as one of its sides changes with the observation, so a branch is found
even if no trial takes it. Steps without a comparison, such as a clip, show on far inputs.
"""

import inspect
from dataclasses import replace

from rlzoo.custom.calling.own_action import is_one_choice
from rlzoo.custom.calling.reading import Branch, Certainty, Reading, Stretch
from rlzoo.custom.probing.confirmation import returns_as_read
from rlzoo.custom.probing.signatures import function_at
from rlzoo.custom.probing.subject import Subject, Trial
from rlzoo.custom.probing.watching import can_branch, shown, watched
from rlzoo.graph.nodes import CallSite, Line, Node, ancestors

#: The option under `call.` that, if false, acts as if no branch were ever taken.
FOLLOW_BRANCHES = "follow_branches"


def branching_line(
    subject: Subject, reading: Reading, trial: Trial, sources: list[Node], *, confirmed: bool
) -> str | None:
    """Where the method may make another action than the one that its `sources` give."""
    line = _decided_in_torch(reading, trial, sources) or _compared_outside_torch(subject, reading)
    if confirmed:
        line = line or _parting_on_far_inputs(subject, reading)
    return line and shown(line)


def with_branch(subject: Subject, reading: Reading, line: str) -> Reading:
    """The reading, held at every call to what the method returns, and kept from being exported."""
    path, layout = reading.call.path, subject.spaces.layout
    reading = replace(reading, untraceable=f"{path} branches on a value at {line}")
    if not reading.locations or subject.options.get(FOLLOW_BRANCHES) is False:
        return reading
    if reading.action is None:
        return refused_for_branch(reading, line)
    # A branch on one row must not decide for the others.
    reading = replace(reading, call=replace(reading.call, batched=False))
    if reading.certainty == Certainty.ACTION and (layout.means or is_one_choice(layout)):
        role = next(role for role in ("mean", "logits", "q") if role in reading.sources)
        return replace(reading, branch=Branch(line, role), stretch=Stretch())
    return replace(reading, branch=Branch(line, layout=reading.stretch.layout(layout)))


def refused_for_branch(reading: Reading, line: str) -> Reading:
    obstacle = f"{reading.call.path} branches on a value at {line}, which rlzoo cannot follow"
    return reading.refused(obstacle, conclusive=True)


def numpy_preparation(subject: Subject, reading: Reading, trial: Trial) -> str:
    """What an export would miss, if the method changes its observation before torch gets it."""
    if not reading.call.form.numpy:
        return ""
    for inputs in subject.far_inputs():
        far = subject.attempt(reading.call, inputs)
        if far is None or not any(x.any() for x in far.recorder.observations.values()):
            continue
        if not reading.entries or set(reading.entries.values()) - {*far.recorder.entries.values()}:
            sites = [location.site for location in reading.entries]
            sites += [node.location.site for node in trial.recorder.nodes if node.location]
            # The method's own line, and not that of a layer which it calls.
            lines = (line for site in sites for line in reversed(site.lines))
            line = next(filter(can_branch, lines), None)
            where = shown(line or _first_line(subject, reading))
            return (
                f"{reading.call.path} changes its observation outside torch, at or before {where}"
            )
    return ""


def line_of(subject: Subject, reading: Reading, node: Node) -> str:
    line = node.location and _users_line(node.location.site)
    return shown(line or _first_line(subject, reading))


def _decided_in_torch(reading: Reading, trial: Trial, sources: list[Node]) -> Line | None:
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


def _compared_outside_torch(subject: Subject, reading: Reading) -> Line | None:
    first = watched(subject, reading.call).compared
    if not any(map(any, first.values())):
        return None
    # A side that changes by itself, as a clock or a generator of its own does, shows nothing.
    again = watched(subject, reading.call).compared
    steady = {side: values for side, values in first.items() if again.get(side) == values}
    others = (subject.inputs(1, seed=1), *subject.far_inputs())
    runs = [watched(subject, reading.call, inputs).compared for inputs in others]
    for side, values in steady.items():
        pairs = (pair for run in runs for pair in zip(values, run.get(side, []), strict=False))
        if any(a != b for a, b in pairs):
            return side[0]
    return None


def _parting_on_far_inputs(subject: Subject, reading: Reading) -> Line | None:
    for inputs in subject.far_inputs() if reading.action is not None else ():
        trial = subject.attempt(reading.call, inputs)
        if trial is None or not all(x.isfinite().all() for x in trial.evidence()):
            continue
        if not returns_as_read(subject, reading, trial, inputs):
            usual, far = (watched(subject, reading.call, x).lines for x in (None, inputs))
            forks = (n for n, pair in enumerate(zip(usual, far, strict=False)) if len({*pair}) > 1)
            fork = next(forks, 0)
            return usual[fork - 1] if fork else _first_line(subject, reading)
    return None


def _users_line(site: CallSite) -> Line | None:
    return next(filter(can_branch, site.lines), None)


def _first_line(subject: Subject, reading: Reading) -> Line:
    function = inspect.unwrap(function_at(subject.network, reading.call.path))
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (subject.name, 1)
