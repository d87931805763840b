"""What to pass to a user's method besides the observation, by the names of its parameters."""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rlzoo.custom.calling.call import MethodArgument, resolve
from rlzoo.custom.probing.prober import Prober
from rlzoo.vocabulary import (
    ACTION,
    CELL_STATE,
    EPISODE_END,
    EPISODE_GOES_ON,
    EPSILON,
    EXPLORATION,
    HIDDEN_STATE,
    LOG_STD,
    MASK,
    NOISE,
    PREVIOUS,
    STD,
    STEP,
    meaning,
    opens_with,
    says,
    says_only,
    words,
)

#: The methods whose result is an action, by their dotted path.
ACTING_METHOD = re.compile(r"(.*\.)?(act|act_\w+|\w+_action|predict)")
_ACTION = ACTION | {"a", "u"}
_SWITCH = meaning("is use with add")
_EVALUATION = meaning("deterministic determinism eval evaluate evaluating evaluation test testing")
_NOT_STATE = (ACTION | MASK | NOISE | EPSILON | STD | LOG_STD | STEP) | meaning(
    "goal task context info temp temperature done notdone reset"
)
# Past the end of any schedule of exploration.
_LATE = 10**9


@dataclass(frozen=True)
class MethodParameters:
    """The parameters of a method after its first."""

    known: dict[str, MethodArgument]
    #: Those that choose between sampling and the best action, with the value that samples.
    switches: dict[str, bool]
    #: Those that may be hidden state, and whether each has a default.
    state: dict[str, bool]
    #: The others whose default is None. Only what the code does with them shows a hidden state.
    optional: list[str]
    #: Those that seem to set the amount of exploration and get 0, with their default or None.
    noise: dict[str, Any] = field(default_factory=dict)
    #: Those that seem to count steps.
    clocks: list[str] = field(default_factory=list)
    #: The optional ones that seem to come from the step before, and whether each is its action.
    previous: dict[str, bool] = field(default_factory=dict)

    @property
    def unknown(self) -> list[str]:
        """Those that must be given, and whose names do not say that they are hidden state."""
        required = [name for name, optional in self.state.items() if not optional]
        return [name for name in required if not _is_hidden_state(name)]

    def arguments(self, exploring: bool) -> dict[str, MethodArgument]:
        switches = self.switches.items()
        return self.known | {n: MethodArgument("constant", on == exploring) for n, on in switches}


def parameters_of(prober: Prober, path: str) -> MethodParameters:
    found = MethodParameters({}, {}, {}, [])
    try:
        _, *declared = inspect.signature(function_at(prober.network, path)).parameters.values()
    except (ValueError, TypeError):
        return found
    for parameter in declared:
        name, default = parameter.name, parameter.default
        required = default is parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in prober.options:
            found.known[name] = MethodArgument("constant", prober.options[name])
            continue
        starts_at_zero = _is_number(default) and default == 0 and default is not False
        if _counts_steps(name) and (required or starts_at_zero):
            found.clocks.append(name)
        if _is_previous(name) and (default is None or starts_at_zero):
            found.previous[name] = says(name, _ACTION)
        if found.previous.get(name):
            continue
        if (required or isinstance(default, bool)) and _means_greedy(name):
            found.switches[name] = False
        elif (required or isinstance(default, bool)) and _means_sampling(name):
            found.switches[name] = True
        elif _is_noise(name) and (required or (_is_number(default) and default >= 0.01)):
            found.known[name] = MethodArgument("constant", 0.0)
            found.noise[name] = None if required else default
        elif required and (argument := _required(name, prober)):
            found.known[name] = argument
        elif required or (default is None and _is_hidden_state(name)):
            found.state[name] = not required
        elif default is None and name != "a" and not says(name, _NOT_STATE):
            found.optional.append(name)
    return found


def _required(name: str, prober: Prober) -> MethodArgument | None:
    if says_only(name, _ACTION):
        return MethodArgument("action")
    if _counts_steps(name):
        return MethodArgument("constant", _LATE)
    # rlzoo clears the hidden state itself, so the code always learns that the episode goes on.
    if says_only(name, EPISODE_END, _SWITCH):
        return MethodArgument("filled", (0.0, ()))
    if says_only(name, MASK | EPISODE_GOES_ON):
        return MethodArgument("filled", (1.0, (1,)))
    if says_only(name, MASK, ACTION) or opens_with(name, meaning("avail available legal")):
        return MethodArgument("filled", (True, (prober.spaces.layout.logits,)))
    return MethodArgument("device") if name.lower() == "device" else None


def _means_greedy(name: str) -> bool:
    is_alone = says_only(name, meaning("greedy inference exploit"), _SWITCH)
    return is_alone or opens_with(name, _EVALUATION, after=_SWITCH)


def _means_sampling(name: str) -> bool:
    is_alone = says_only(name, frozenset(["stochastic", "sample"]), _SWITCH)
    return is_alone or opens_with(name, EXPLORATION | {"train", "training"}, after=_SWITCH)


def _is_noise(name: str) -> bool:
    return says_only(name, EPSILON | {"sigma"}) or opens_with(name, NOISE, after=_SWITCH)


def _counts_steps(name: str) -> bool:
    return name.lower() == "t" or says_only(name, STEP, meaning("global time num total idx"))


def _is_hidden_state(name: str) -> bool:
    timing = PREVIOUS | meaning("old init in t 0 1 2")
    return says(name, HIDDEN_STATE) or says_only(name, CELL_STATE, timing)


def _is_previous(name: str) -> bool:
    found = words(name)
    return len(found) > 1 and (found[0] in PREVIOUS | {"old"} or found[-1] in ("prev", "tm1"))


def returned_names(network: nn.Module, path: str) -> dict[str, str]:
    """The variables in the method's last `return`, by position: {"0": "mean", "1": "log_std"}."""
    tree = syntax_of_function(function_at(network, path))
    returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value]
    last = max(returns, key=lambda node: node.lineno).value if returns else None
    parts = dict(enumerate(last.elts)) if isinstance(last, ast.Tuple) else {"": last}
    names = {
        str(key): getattr(part, "id", getattr(part, "attr", None)) for key, part in parts.items()
    }
    return {key: name for key, name in names.items() if name}


def takes_an_argument(network: nn.Module, path: str) -> bool:
    try:
        return bool(inspect.signature(function_at(network, path)).parameters)
    except (ValueError, TypeError):
        return True


def default_of(network: nn.Module, path: str, name: str) -> Any:
    return inspect.signature(function_at(network, path)).parameters[name].default


def function_at(network: nn.Module, path: str) -> Any:
    found = resolve(network, path)
    return found.forward if isinstance(found, nn.Module) else found


def syntax_of_function(function: Any) -> ast.Module:
    """Empty if its source cannot be read."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return ast.Module([], [])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
