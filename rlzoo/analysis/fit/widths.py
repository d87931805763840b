"""The numbers that fit changes: declared widths, a user's own, or those that --vary names."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from rlzoo.analysis.findings.activations import norms_of_one_value
from rlzoo.analysis.fit.template import Template
from rlzoo.catalog.arguments import harmless
from rlzoo.catalog.options.declaration import Widens
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.listing import describe_options
from rlzoo.catalog.options.settings import canonical, resolve
from rlzoo.catalog.options.values import plain
from rlzoo.catalog.references import is_reference
from rlzoo.contract.model import Model
from rlzoo.custom.constructing.usage import parameters_of
from rlzoo.custom.importing.reference import import_factory
from rlzoo.errors import RlzooError, is_interrupt, nearest, shorten

#: An option's key, and then the positions that lead to one number in its lists.
WidthPosition = tuple[str, tuple[int, ...]]
Numbers = dict[WidthPosition, float]


@dataclass(frozen=True)
class ScalableWidths:
    """Options as they start, and the numbers in them that scale. Whole numbers stay whole."""

    options: dict[str, Any]
    numbers: Numbers

    def filled(self, numbers: Numbers) -> dict[str, Any]:
        options = copy.deepcopy(self.options)
        for (key, path), number in numbers.items():
            holder: Any = options
            *steps, last = key, *path
            for step in steps:
                holder = holder[step]
            holder[last] = number
        return options


def find_widths(template: Template, model: Model, vary: Sequence[str]) -> ScalableWidths:
    """`model` is the template as it stands."""
    own, marks = _users_options(template, model), _marks(model)
    if vary:
        return _varied(model, own, vary)
    declared = {key: model.options[key] for key in marks if key in model.options}
    tried = {key: x for key, x in own.items() if _acts_as_width(template, model, key, x)}
    if not (widths := _widths(declared | tried)).numbers:
        numeric = [key for key, value in own.items() if any(_numbers(value))]
        raise RlzooError(
            f"{model.name} has no option that sets a width. "
            + (
                f"Name what to scale with --vary KEY: it has {shorten(', '.join(numeric), 200)}."
                if numeric
                else "Give it one, such as a constructor's `hidden=64`, or name one with "
                "--set KEY=VALUE --vary KEY."
            )
        )
    return widths


def spelt_out(widths: ScalableWidths, model: Model) -> ScalableWidths | None:
    """Replace a factor by the widths that it multiplies, which can then move one by one."""
    assert model.recipe is not None
    values = model.recipe.options
    for factor in widths.options.keys() & (marks := _marks(model)):
        for key in _multiplied(factor, marks[factor]):
            if values.get(key) and key not in widths.options:
                rows = _widths({key: values[key]}, firsts=[key]).numbers
                kept = {place: x for place, x in widths.numbers.items() if place[0] != factor}
                scaled = {place: max(1, round(x * values[factor])) for place, x in rows.items()}
                return ScalableWidths(
                    widths.options | {factor: 1.0, key: values[key]}, kept | scaled
                )
    return None


def attempt(template: Template, model: Model, changed: Mapping[str, Any]) -> Model | RlzooError:
    """A version that is as usable as `model`, or why there is none."""
    try:
        version = template.to_count(changed)
    except RlzooError as error:
        if is_interrupt(error):
            raise
        return error
    blind_before = dict(norms_of_one_value(model))
    for layer, _ in norms_of_one_value(version):
        if layer not in blind_before:
            return RlzooError(f"{layer} would normalise a single value, and so lose it.")
    as_good = version.runs >= model.runs and version.acts >= model.acts
    return version if as_good else RlzooError(version.obstacle)


def differing(
    template: Template, options: Mapping[str, Any], scaled: Collection[str]
) -> dict[str, Any]:
    """The options, less those without which the entry builds the very same network."""
    bare = replace(template, options={})

    def outcome(model: Model) -> tuple[Any, ...]:
        assert model.recipe is not None
        # Of a user's defaults only the widths count, since only those show in the shapes. rlzoo may
        # fill in another value for a default such as `max_action`.
        widths = {key: x for key, x in _users_options(bare, model).items() if key in scaled}
        return widths | model.options, widths | dict(model.recipe.options), _weight_shapes(model)

    whole = bare.to_count(options)
    kept, wanted = dict(options), outcome(whole)
    for key in options:
        rest = {other: value for other, value in kept.items() if other != key}
        version = attempt(bare, whole, rest)
        if not isinstance(version, RlzooError) and outcome(version) == wanted:
            kept = rest
    return kept


def _marks(model: Model) -> dict[str, Widens]:
    recipe = model.recipe
    if recipe is None or recipe.factory not in FACTORIES:
        return {}
    return resolve(FACTORIES[recipe.factory], [recipe.options], {}).widths()


def _multiplied(factor: str, mark: Widens) -> list[str]:
    group, dot, _ = factor.rpartition(".")
    return [group + dot + field for field in mark.multiplies]


def _varied(model: Model, own: dict[str, Any], vary: Sequence[str]) -> ScalableWidths:
    assert model.recipe is not None
    built_in = model.recipe.factory in FACTORIES
    known = {key: model.recipe.options[key] for key in model.options} | own
    keys = [k if k in known or not built_in else next(iter(canonical({k: 0}))) for k in vary]
    for key in keys:
        if key not in known:
            raise RlzooError(
                f"--vary names {shorten(key)!r}, which is not an option that takes effect in "
                f"{model.name}.{nearest(key, known)} `rlzoo info MODEL` lists the options."
            )
        if not any(_numbers(known[key])):
            raise RlzooError(
                f"--vary {key} has nothing to scale: it is {shorten(repr(known[key]))}. "
                f"It needs a positive number or a list of them, which --set {key}=... can give."
            )
    firsts = [key for factor, mark in _marks(model).items() for key in _multiplied(factor, mark)]
    return _widths({key: known[key] for key in keys}, firsts)


def _widths(options: Mapping[str, Any], firsts: Sequence[str] = ()) -> ScalableWidths:
    """In the options named in `firsts`, only the first number of a row is a width."""
    numbers = {
        (key, path): number
        for key, value in options.items()
        for path, number in _numbers(value)
        if key not in firsts or not any(path[1:])
    }
    return ScalableWidths({key: options[key] for key, _ in numbers}, numbers)


def _numbers(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], float]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _numbers(item, (*path, position))
    elif type(value) in (int, float) and 0 < value < float("inf"):
        yield path, value


def _users_options(template: Template, model: Model) -> dict[str, Any]:
    """The arguments of a user's network or encoder, with their values."""
    factory, prefix = template.entry.factory, ""
    if factory in FACTORIES:
        factory, prefix = model.options.get("encoder.kind", ""), "encoder."
    if not is_reference(factory):
        return {}
    # The source shows the settings that a script parses, and the signature its named constants.
    found = {option.key: option.value for option in describe_options(factory, [], {})}
    for name, parameter in parameters_of(import_factory(factory)).items():
        if parameter.default is not parameter.empty:
            found[name] = parameter.default
    given = {k: v for k, v in model.options.items() if k.startswith(prefix) and k != "encoder.kind"}
    return {k: plain(v) for k, v in ({prefix + k: v for k, v in found.items()} | given).items()}


def _acts_as_width(template: Template, model: Model, key: str, value: Any) -> bool:
    """Whether doubling it widens what one layer gives and another reads, and adds no layer.

    A number of atoms widens only an output, and a stride only an input.
    """
    widths = _widths({key: value})
    if set(map(type, widths.numbers.values())) != {int} or harmless(key.rpartition(".")[2]):
        return False
    doubled = widths.filled({place: 2 * number for place, number in widths.numbers.items()})
    if isinstance(wider := attempt(template, model, doubled), RlzooError):
        return False
    before, after = _weight_shapes(model), _weight_shapes(wider)
    if before.keys() != after.keys():
        return False
    pairs = [(before[name], after[name]) for name in before]
    gives, reads, kernel = (
        any(old[axes] < new[axes] for old, new in pairs)
        for axes in (slice(0, 1), slice(1, 2), slice(2, None))
    )
    return gives and reads and not kernel


def _weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Outputs first, then inputs, then the kernel of a conv."""
    shapes = {}
    for layer, module in model.named_modules():
        for name, weight in module.named_parameters(layer, recurse=False):
            shape = () if nn.parameter.is_lazy(weight) else tuple(weight.shape)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                shape = shape[::-1]
            shapes[name] = shape if hasattr(module, "kernel_size") else shape[:2]
    return shapes
