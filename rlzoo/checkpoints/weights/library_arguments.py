"""Building a library's class with the arguments that the library recorded beside the weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rlzoo import limits
from rlzoo.build import Plan
from rlzoo.checkpoints.containers.pickled_values import describe_class
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject
from rlzoo.checkpoints.weights.settings import as_stated, settings_text
from rlzoo.checkpoints.weights.sources import WeightSource
from rlzoo.custom.constructing.by_convention import UnreadSettingsError
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.script_use import UNKNOWN
from rlzoo.errors import RlzooError
from rlzoo.questions import Question

_MOST = 200


def as_recorded(
    model: LibraryModel, plan: Plan, seed: int, source: WeightSource
) -> tuple[Plan, list[Question], list[str]]:
    """The plan with the file's arguments, the questions on those that are code, and a note.

    The user's own options come first.
    """
    takes = {*model.takes, *(f"call.{key}" for key in model.reading_options)}
    given = [key for layer in (*plan.inherited, plan.options) for key in layer]
    options = {
        key: value
        for key, value in _options(source.arguments, "")
        if (key in takes or key.partition(".")[0] in takes)
        and not any(f"{key}.".startswith(f"{x}.") or x.startswith(f"{key}.") for x in given)
    }
    name = source.path.name
    asked = [
        Question(f"its {key}, which {name} holds as code", key, ("VALUE",))
        for key, value in options.items()
        if value is UNKNOWN
    ]
    options = {key: value for key, value in options.items() if value is not UNKNOWN}
    if not options:
        return plan, asked, []
    try:
        replace(plan, options={**plan.options, **options}).build(seed)
    except UnreadSettingsError as error:
        options = {key: value for key, value in options.items() if key not in error.keys}
    except RlzooError as error:
        error.args = (f"{error}\nIts arguments are those in {name}. --set overrides each.",)
        raise
    listed = settings_text(options)
    notes = [f"It is built as {name} says, with {listed}."] if options else []
    return replace(plan, options={**plan.options, **options}), asked, notes


def in_recorded_order(plan: Plan, source: WeightSource) -> Plan:
    """The plan with the observation's keys in the file's order, in which SB3 joins them."""
    given, trained = plan.obs_space, source.obs_space
    if not (isinstance(given, spaces.Dict) and isinstance(trained, spaces.Dict)):
        return plan
    if set(given) != set(trained) or list(given) == list(trained):
        return plan
    return replace(plan, obs_space=spaces.Dict([(key, given[key]) for key in trained]))


def _options(arguments: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    limits.within(len(arguments), _MOST, "the number of a policy's recorded arguments")
    limits.within(prefix.count("."), limits.OPTION_DEPTH, "the nesting of an argument")
    for key, value in arguments.items():
        if isinstance(value, dict):
            yield from _options(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", _as_option(value)


def _as_option(value: Any) -> Any:
    """A class goes by its bare name, which is looked up in the script and in its library."""
    if isinstance(value, PickledName) and not value.module.startswith("torch."):
        value = value.name
    elif isinstance(value, PickledObject) and "_make_skeleton_class" in str(value.maker):
        value = re.sub(r" .*", "", describe_class(value))
    try:
        return as_stated(value)
    except (RlzooError, TypeError, ValueError, LookupError, AttributeError):
        return UNKNOWN
