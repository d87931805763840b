"""Methods of any name that call the one that acts, and go on to change its action."""

import ast
import inspect
from collections.abc import Iterator

from rlzoo.custom.calling.call import resolve
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.importing.actions import actions
from rlzoo.custom.importing.isolation import without_training
from rlzoo.custom.importing.statements import path_of
from rlzoo.custom.probing.confirmation import act_alike
from rlzoo.custom.probing.critics import is_critic_name
from rlzoo.custom.probing.one_method import read_method
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.custom.probing.signatures import function_at, parameters_of, syntax_of_function
from rlzoo.custom.probing.watching import watched
from rlzoo.errors import RlzooError
from rlzoo.vocabulary import LOG_PROB, LOG_STD, SPREAD, UPDATING, meaning, opens_with, says

# What such a method gives, although it may have the shape of an action.
_NO_ACTION = LOG_PROB | LOG_STD | SPREAD | meaning("entropy loss kl")


def changing_callers(prober: Prober, best: Reading, known: list[Reading]) -> list[str]:
    """The methods that call one of the `known` ones, and give another action than all of them."""
    if not prober.has_values or "returns" in prober.options:
        return []
    part = best.call.path.rpartition(".")[0]
    if (named := prober.options.get("method")) not in (None, part):
        return []
    read = {reading.call.path: reading for reading in known}
    found = []
    for holder in dict.fromkeys((part, part if named else "")):
        for path in _callers(prober, holder, set(read)):
            try:
                with without_training():
                    other = read.get(path) or read_method(prober, path)
                # The choice among the usual methods has covered all but bare tensors.
                is_open = path not in read or other.certainty == Certainty.TENSORS
                if is_open and _changes_the_action(prober, other, best, known):
                    found.append(path)
            except RlzooError as error:
                require_ordinary(error)
    return found


def _changes_the_action(
    prober: Prober, other: Reading, best: Reading, known: list[Reading]
) -> bool:
    layout, function = prober.spaces.layout, function_at(prober.network, other.call.path)
    is_helper = inspect.unwrap(function).__code__ in watched(prober, best.call).functions
    if is_helper or bool(other.state_names) != bool(best.state_names):
        return False
    if other.certainty == Certainty.NONE:
        # It may change the action in a way that could not be read.
        arrays = prober.run(other.call, prober.inputs(1)).numbers.values()
        return any(x.dim() and x.numel() == layout.means for x in arrays)
    if (other.certainty < Certainty.ACTION and not layout.means) or best.deciding - other.deciding:
        return False
    acting = (r for r in known if r is not other and r.certainty > Certainty.NONE)
    return not any(act_alike(prober, reading, other) for reading in acting)


def _callers(prober: Prober, holder: str, targets: set[str]) -> Iterator[str]:
    """By their source: the public methods that take an observation and lead to a target."""
    start = f"{holder}." if holder else ""
    kind = type(resolve(prober.network, holder) if holder else owner(prober.network))
    calls = {start + name: _calls(code, start) for name, code in _own_methods(kind).items()}
    reached = set(targets)
    while more := {path for path, called in calls.items() if called & reached} - reached:
        reached |= more
    for path, called in calls.items():
        name, parameters = path.removeprefix(start), parameters_of(prober, path)
        is_other = name.startswith("_") or says(name, _NO_ACTION) or is_critic_name(name)
        takes_more = parameters.unknown or "action" in {x.kind for x in parameters.known.values()}
        if called & reached and not (is_other or takes_more or name == "forward"):
            yield path


def _own_methods(kind: type) -> dict[str, ast.FunctionDef]:
    """Those of the user's classes that return something, and show no sign of training or saving."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] in ("torch", "builtins"):
            continue
        for name, function in vars(base).items():
            if not inspect.isfunction(function) or opens_with(name, UPDATING):
                continue
            code = next(iter(syntax_of_function(function).body), None)
            if not isinstance(code, ast.FunctionDef):
                continue
            returns = any(isinstance(node, ast.Return) and node.value for node in ast.walk(code))
            called = {call.name for call in actions(code, called=True).calls}
            if returns and called.isdisjoint(("backward", "step", "save", "dump")):
                found[name] = code
    return found


def _calls(code: ast.FunctionDef, start: str) -> set[str]:
    """The paths of the methods and submodules of its own object that a method calls."""
    found = set()
    for call in actions(code, called=True).calls:
        receiver, *steps = path_of(call.function).split(".")
        if receiver == "self":
            found |= {start + ".".join(steps), start + ".".join([*steps, "forward"])}
    return found
