"""Building a user's own network as it was trained, as far as its files say."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlzoo.build import Plan
from rlzoo.checkpoints.statistics import Statistics, add_assumption
from rlzoo.checkpoints.weights import gaps
from rlzoo.checkpoints.weights.doubts import open_arguments, settle
from rlzoo.checkpoints.weights.settings import recorded
from rlzoo.checkpoints.weights.sources import WeightSource, own_tensors
from rlzoo.checkpoints.weights.variants import Load, Variant, Variants, quietly
from rlzoo.contract.model import Model
from rlzoo.custom.script_use import UNKNOWN, Stated
from rlzoo.errors import RlzooError, shorten
from rlzoo.vocabulary import last_part


def load_as_trained(
    built: Model,
    plan: Plan,
    seed: int,
    source: WeightSource,
    load: Load,
    normalize: Statistics | str | None,
) -> tuple[Model, bool]:
    """The loaded model with its questions, and whether its own code took the given statistics.

    `built` is the plan's first build. `normalize` has the user's statistics, or is "none".
    """
    keys = open_arguments(built, plan.options)
    own, others = recorded(source.tree, source.path, {last_part(key) for key in keys})
    variants = _with_arguments(built, plan, seed, load, _unanimous(built, keys, own))
    filled = _with_statistics(variants, normalize) if isinstance(normalize, Statistics) else None
    variants = filled or variants
    # Two builds that lack some weights differ anyway.
    if variants.model.acts and all(asked.key != "weights" for asked in variants.model.questions):
        is_none = isinstance(normalize, str)
        settle(variants, source, [*own, *others], without_statistics=is_none)
    if applied := [f"{k}={x}" for k, x in variants.plan.options.items() if k not in plan.options]:
        note = f"It is built as {source.path.name} says, with {shorten(', '.join(applied), 300)}."
        add_assumption(variants.model, note)
    return variants.model, filled is not None


def _unanimous(model: Model, keys: Sequence[str], stated: Sequence[Stated]) -> dict[str, Any]:
    """The arguments for which the file has one value, where that is new or answers a question."""
    assert model.built_from is not None
    found, asked = {}, {question.key for question in model.questions}
    for key in keys:
        values = [each.value for each in stated if each.name == last_part(key)]
        is_one = values and values.count(values[0]) == len(values) and values[0] is not UNKNOWN
        if is_one and (values[0] != model.built_from.arguments[key] or key in asked):
            found[key] = values[0]
    return found


def _with_arguments(
    built: Model, plan: Plan, seed: int, load: Load, arguments: Mapping[str, Any]
) -> Variants:
    """Load the network with the file's arguments if they make a difference, or else without."""
    stated = replace(plan, options={**plan.options, **arguments})
    try:
        plain = Variants(load(built, plan, seed), plan, seed, load)
    except RlzooError:
        # They may be the widths that its weights need.
        if arguments:
            with suppress(RlzooError), quietly(seed):
                return Variants(load(stated.build(seed), stated, seed), stated, seed, load)
        raise
    variant = plain.build(arguments) if arguments else Variant()
    if variant.model and variant.model.acts and (variant.acts_otherwise or plain.resolved):
        return Variants(variant.model, stated, seed, load)
    return plain


def _with_statistics(variants: Variants, statistics: Statistics) -> Variants | None:
    """The network with these in its own normaliser, if it acts through one that its file lacks."""
    model, plan = variants.model, variants.plan
    # Those of a VecNormalize stood outside the network in training too.
    if statistics.may_be_stacked or not (model.acts and model.recipe):
        return None
    loaded = {*own_tensors(model)[1], *model.recipe.attributes}
    values = gaps.own_statistics(model, gaps.lacking_statistics(model, loaded), statistics)
    if values and (variant := variants.build({}, values)).model and variant.acts_otherwise:
        add_assumption(
            variant.model,
            f"The statistics of {statistics.name} are put into its {' and '.join(values)}: give "
            "it raw observations.",
        )
        filled = replace(plan, attributes={**plan.attributes, **values})
        return Variants(variant.model, filled, variants.seed, variants.load)
    if name := gaps.untrained_mean(model, loaded):
        raise RlzooError(
            f"{model.name} normalises through its own {name}, and rlzoo cannot tell how the "
            f"statistics of {statistics.name} go into that.\nSet each of those attributes instead, "
            f'as in --set "self.{name}=[0.1, 3]", or save them beside the state dict.'
        )
    return None
