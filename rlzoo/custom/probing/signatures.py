"""What to pass to a user's method besides the observation, by the names of its parameters."""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rlzoo.custom.calling.call import Argument, resolve
from rlzoo.custom.probing.subject import Subject

#: The methods whose result is an action, by their dotted path.
ACTING_METHOD = re.compile(r"(.*\.)?(act|act_\w+|\w+_action|predict)")
_ACTION = re.compile(r"a|u|act|actions?")
_GREEDY = re.compile(r"(is_|use_)?(determini\w+|greedy|eval\w*|test\w*|inference|exploit)")
_EXPLORING = re.compile(r"(is_|use_|with_)?(explor\w+|stochastic|sample|train\w*)")
_NOISE = re.compile(r"eps(ilon)?|(add_|with_|use_)?noise\w*|sigma")
_CLOCK = re.compile(r"t|(global_|time_?|num_|total_)?(steps?|frames?|episodes?)(_idx)?")
_ENDED = re.compile(r"(is_)?(dones?|resets?|terminals?|firsts?|episode_starts?)")
_GOES_ON = re.compile(r"masks?|not_?dones?|non_?terminals?")
_LEGAL = re.compile(r"action_masks?|avail\w*|legal\w*")
_MEMORY = re.compile(
    r"((prev|last|old|init)_?)?([hc][\d_xst]?|hc|[hc]x?s)|[hc]_(in|prev|[\dt])|mems?"
    r"|.*(hidden|hxs|memory|state|carry).*"
)
_NO_MEMORY = re.compile(r".*(action|mask|noise|eps|goal|task|context|info|temp|std|done|reset).*|a")
_PREVIOUS = re.compile(r"(prev(ious)?|last|old)_\w+|\w+_(prev|tm1)")
# Past the end of any schedule of exploration.
_LATE = 10**9


@dataclass(frozen=True)
class Parameters:
    """The parameters of a method after its first."""

    known: dict[str, Argument]
    #: Those that choose between sampling and the best action, with the value that samples.
    switches: dict[str, bool]
    #: Those that may be memory, and whether each has a default.
    memory: dict[str, bool]
    #: The others whose default is None. Only what the code does with them shows a memory.
    optional: list[str]
    #: Those that seem to set the amount of exploration and get 0, with their default or None.
    noise: dict[str, Any] = field(default_factory=dict)
    #: Those that seem to count steps.
    clocks: list[str] = field(default_factory=list)
    #: The optional ones that seem to come from the step before, and whether each is its action.
    previous: dict[str, bool] = field(default_factory=dict)

    @property
    def unknown(self) -> list[str]:
        """Those that must be given, and whose names do not say that they are memory."""
        required = [name for name, optional in self.memory.items() if not optional]
        return [name for name in required if not _MEMORY.fullmatch(name.lower())]

    def arguments(self, exploring: bool) -> dict[str, Argument]:
        switches = self.switches.items()
        return self.known | {n: Argument("constant", on == exploring) for n, on in switches}


def parameters_of(subject: Subject, path: str) -> Parameters:
    found = Parameters({}, {}, {}, [])
    try:
        _, *declared = inspect.signature(function_at(subject.network, path)).parameters.values()
    except (ValueError, TypeError):
        return found
    for parameter in declared:
        name, default = parameter.name, parameter.default
        word, required = name.lower(), default is parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in subject.options:
            found.known[name] = Argument("constant", subject.options[name])
            continue
        starts_at_zero = _is_number(default) and default == 0 and default is not False
        if _CLOCK.fullmatch(word) and (required or starts_at_zero):
            found.clocks.append(name)
        if _PREVIOUS.fullmatch(word) and (default is None or starts_at_zero):
            found.previous[name] = any(map(_ACTION.fullmatch, word.split("_")))
        if found.previous.get(name) and not subject.first_rules:
            continue
        if (required or isinstance(default, bool)) and _GREEDY.fullmatch(word):
            found.switches[name] = False
        elif (required or isinstance(default, bool)) and _EXPLORING.fullmatch(word):
            found.switches[name] = True
        elif _NOISE.fullmatch(word) and (required or (_is_number(default) and default >= 0.01)):
            found.known[name] = Argument("constant", 0.0)
            found.noise[name] = None if required else default
        elif required and (argument := _required(word, subject)):
            found.known[name] = argument
        elif required or (default is None and _MEMORY.fullmatch(word)):
            found.memory[name] = not required
        elif default is None and not _NO_MEMORY.fullmatch(word):
            found.optional.append(name)
    return found


def _required(word: str, subject: Subject) -> Argument | None:
    # rlzoo clears the memory itself, so the code is always told that the episode goes on.
    arguments = {
        _ACTION: Argument("action"),
        _CLOCK: Argument("constant", _LATE),
        _ENDED: Argument("filled", (0.0, ())),
        _GOES_ON: Argument("filled", (1.0, (1,))),
        _LEGAL: Argument("filled", (True, (subject.spaces.layout.logits,))),
        re.compile("device"): Argument("device"),
    }
    return next((argument for names, argument in arguments.items() if names.fullmatch(word)), None)


def returned_names(network: nn.Module, path: str) -> dict[str, str]:
    """The variables in the method's last `return`, by position: {"0": "mean", "1": "log_std"}."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function_at(network, path))))
    except (OSError, TypeError, SyntaxError):
        return {}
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


def function_at(network: nn.Module, path: str) -> Any:
    found = resolve(network, path)
    return found.forward if isinstance(found, nn.Module) else found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
