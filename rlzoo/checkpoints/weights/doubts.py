"""What else a user's network may have been trained with than what rlzoo built it with."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlzoo.catalog.arguments import harmless, meaning
from rlzoo.checkpoints.weights import gaps
from rlzoo.checkpoints.weights.attributes import matches
from rlzoo.checkpoints.weights.sources import WeightSource, code_of
from rlzoo.checkpoints.weights.variants import Doubt, Variants, other_values
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import SELF, attributes, dotted, holder_at
from rlzoo.custom.constructing.from_spaces import BOUNDS
from rlzoo.custom.importing.skipped_changes import INITIAL
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.script_use import UNKNOWN, ScriptUse, Stated
from rlzoo.errors import shorten
from rlzoo.questions import NO_STATISTICS, Question, missing_statistics
from rlzoo.vocabulary import last_part, says

_ANY = "VALUE"
# Larger arrays are replay buffers.
_LARGEST = 1_000_000


def settle(
    variants: Variants, source: WeightSource, stated: Sequence[Stated], *, without_statistics: bool
) -> None:
    """Ask about each doubt that changes the model's action, and withdraw each other question.

    `stated` has arguments from the file or a config, and `without_statistics` is the user's word.
    """
    model, given = variants.model, variants.plan.options
    script = gaps.script_of(model)
    if script:
        stated = [*stated, *_in_calls(model, script)]
    asked = list(_asked_already(model))
    found = [*_about_arguments(model, stated)]
    if script:
        found += _about_attributes(model, source, script, without_statistics)
    taken = {*given, *(question.key for question in model.questions)}
    doubts = [*asked, *(doubt for doubt in found if doubt.key not in taken)]
    if variants.rules_out(doubts):
        mattering = []
    elif (reseeded := variants.build({}, other_seed=True)).acts_otherwise:
        # No two builds can be compared then.
        model.questions += (_about_random_values(model, reseeded.model, source),)
        return
    else:
        mattering = [doubt.question for doubt in variants.mattering(doubts)]
    # With another epsilon, a method that only explored can be read, and is seen to agree.
    withdrawn = [question for question in variants.resolved if question.key == "call"]
    withdrawn += [doubt.question for doubt in asked]
    kept = [question for question in model.questions if question not in withdrawn]
    for question in mattering:
        if all(question.key != other.key for other in kept):
            kept.append(question)
    model.questions = tuple(kept)


def open_arguments(model: Model, given: Collection[str]) -> list[str]:
    """The keys of its arguments that neither the user nor the spaces have settled."""
    asked = {question.key for question in model.questions}
    keys = (
        (key for key in model.built_from.arguments if key not in given) if model.built_from else ()
    )
    return [key for key in keys if key in asked or _may_matter(last_part(key))]


def _may_matter(name: str) -> bool:
    # Pretrained weights are replaced by the file's, and building with them would download them.
    is_idle = harmless(name) or says(name, frozenset(["pretrained"]))
    return _is_seed(name) or (meaning(name) in (None, *BOUNDS) and not is_idle)


def _is_seed(name: str) -> bool:
    return says(name, frozenset(["seed"]))


def _asked_already(model: Model) -> Iterator[Doubt]:
    """The questions about a number or a switch, such as a global that the main guard changes."""
    for question in model.questions:
        values = [answer for answer in question.answers if answer != _ANY]
        is_plain = values and all(type(value) in (bool, int, float) for value in values)
        if is_plain and question.key != "act" and not question.key.startswith("call."):
            if _ANY in question.answers:
                values = list(other_values(values[0], large=True))
            yield Doubt(question.key, tuple(values), question)


def _in_calls(model: Model, script: ScriptUse) -> Iterator[Stated]:
    assert model.built_from is not None
    own = model.built_from.arguments
    for call in script.calls(model.built_from.parameters):
        sizes = [each for each in call if meaning(each.name) in ("obs size", "act size")]
        # With other sizes it is another network of that class, such as the critic.
        if all(each.value in (UNKNOWN, own.get(each.name)) for each in sizes):
            # A bound that is computed is taken to be the environment's.
            yield from (x for x in call if x.value is not UNKNOWN or meaning(x.name) not in BOUNDS)


def _about_arguments(model: Model, stated: Sequence[Stated]) -> Iterator[Doubt]:
    assert model.built_from is not None
    for key in open_arguments(model, ()):
        own, name = model.built_from.arguments[key], last_part(key)
        found = [each for each in stated if each.name == name]
        if not found and _is_seed(name) and type(own) is int:
            found = [Stated(name, UNKNOWN, "its training")]
        if doubt := _doubt(key, own, own, found):
            yield doubt


def _about_attributes(
    model: Model, source: WeightSource, script: ScriptUse, without_statistics: bool
) -> Iterator[Doubt]:
    """Those that the code sets after building, and that the file does not hold."""
    network = code_of(model)
    held = attributes(network)
    classes = {kind.__name__ for path, _ in held for kind in type(holder_at(network, path)).__mro__}
    assigned = list(script.assignments(classes))
    settled = {match.attribute for match in matches(source.values, network)}
    settled |= {*network.state_dict(), *(model.recipe.attributes if model.recipe else ())}
    if isinstance(model, PlainModel):
        settled |= set(map(dotted, model.readings[0].call.attributes))
    lacking = gaps.lacking_statistics(model, settled)
    for key, value in held.items():
        name, found = dotted(key), [each for each in assigned if each.name == key[1]]
        if not _holds_numbers(value):
            # A mode such as `is_test` is set to and fro, so only the script's one value counts.
            found = found if len({repr(each.value) for each in found}) == 1 else []
            found = [each for each in found if type(each.value) is type(value) in (bool, str)]
        fits_observation = name in lacking or gaps.has_observations_size(model, value)
        if name in settled or (fits_observation and without_statistics):
            continue
        doubt = _doubt(SELF + name, value, value if _is_plain(value) else INITIAL, found)
        if doubt and name in lacking:
            question = missing_statistics(f"it acts through {name}, which its file lacks")
            yield Doubt(doubt.key, doubt.values, question)
        elif doubt and fits_observation:
            about, none = doubt.question.about, ("normalize", NO_STATISTICS)
            question = Question(about, doubt.key, (_ANY,), alternatives=(none,))
            yield Doubt(doubt.key, doubt.values, question)
        elif doubt:
            yield doubt


def _doubt(key: str, own: Any, shown: Any, found: Sequence[Stated]) -> Doubt | None:
    """`own` is the value in use, which --set takes as `shown`."""
    found = [each for each in found if each.value != shown]
    if not found:
        return None
    answers: list[Any] = []
    for each in found:
        if each.value is not UNKNOWN and each.value not in answers:
            answers.append(each.value)
    values = tuple(answers)
    if any(each.value is UNKNOWN for each in found):
        values += other_values(own, large=key.startswith(SELF))
        answers.append(_ANY)
    about = f"the value of {key}, which {found[0].place} may have set"
    return Doubt(key, values, Question(about, key, (*answers, shown)))


def _is_plain(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        is_numeric = isinstance(value, Tensor) or value.dtype.kind in "fiub"
        return is_numeric and math.prod(value.shape) < _LARGEST
    if isinstance(value, list):
        return bool(value) and all(type(item) in (int, float) for item in value)
    return value is None or (isinstance(value, int | float | np.number) and type(value) is not bool)


def _about_random_values(model: Model, other: Model | None, source: WeightSource) -> Question:
    ours, theirs = attributes(code_of(model)), attributes(code_of(other or model))
    names = [dotted(key) for key in ours if _numbers(ours[key]) != _numbers(theirs.get(key))]
    values = (
        f"the random values of {shorten(', '.join(names), 100)}" if names else "the random values"
    )
    about = (
        f"{values} that acting needs and {source.path.name} lacks (save them beside the state dict "
        "under their names, or name a function that seeds and builds it as training did)"
    )
    return Question(about, "weights", ("FILE",))


def _numbers(value: Any) -> list[Any]:
    """The first few numbers of an array, or of each layer in a plain list or dict."""
    if isinstance(value, Tensor | np.ndarray):
        return [repr(value.reshape(-1)[:64].tolist())]
    if isinstance(value, nn.Module):
        return _numbers(list(value.parameters()))
    parts = list(value.values()) if isinstance(value, dict) else value
    return [_numbers(part) for part in parts[:64]] if isinstance(parts, list | tuple) else []
