"""What a user would type to get a network, and so its versions with other widths."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlzoo.build import Plan, plan_model
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import OptionError, resolve
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.registry import BUILT_IN, Catalog, Entry
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.spaces.images import has_image
from rlzoo.spaces.parse import SpaceLike


@dataclass(frozen=True)
class Template:
    entry: Entry
    obs_space: SpaceLike | None
    act_space: SpaceLike | None
    options: Mapping[str, Any]
    inference_only: bool = False

    def plan(self, changed: Mapping[str, Any]) -> Plan:
        options = {**self.options, **changed}
        return plan_model(self.entry, self.obs_space, self.act_space, options, self.inference_only)

    def to_count(self, changed: Mapping[str, Any]) -> Model:
        """Build the version for counting, without weights where that is possible."""
        plan = self.plan(changed)
        return plan.build(0, shapes_suffice=True) if plan.runs_user_code else plan.outline()


def template_of(model: Model, catalog: Catalog, inference_only: bool) -> Template:
    """The architecture of a model that exists, as the nearest entry and what differs from it."""
    if (recipe := model.recipe) is None:
        raise RlzooError(
            f"{model.name} is a finished network, with no options that could make it wider or "
            "narrower. Name the checkpoint, the zoo model or the file.py:factory that it came from."
        )
    spaces, lean = (model.obs_space, model.act_space), inference_only or recipe.inference_only
    if recipe.factory not in FACTORIES:
        return Template(catalog.get(recipe.factory), *spaces, recipe.options, lean)
    kinds = {key: value for key, value in model.options.items() if key.endswith(".kind")}
    found = []
    for entry in catalog:
        if (entry.origin, entry.factory) == (BUILT_IN, recipe.factory):
            with suppress(OptionError):
                found.append((entry, _differences(model, entry, kinds)))
    entry, options = min(found, key=lambda pair: len(pair[1]))
    return Template(entry, *spaces, options, lean)


def _differences(model: Model, entry: Entry, kinds: dict[str, Any]) -> dict[str, Any]:
    factory, layers = FACTORIES[entry.factory], entry.layers(has_image(model.obs_space))
    # Another kind of a part brings other defaults, so the kinds are settled first.
    other: dict[str, Any] = {}
    for key, kind in kinds.items():
        if resolve(factory, layers, other).values()[key] != kind:
            other[key] = kind
    usual = resolve(factory, layers, other).values()
    unusual = {k: v for k, v in model.options.items() if k not in usual or usual[k] != v}
    return other | flatten(unusual)
