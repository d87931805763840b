"""Building a Model from a catalogue entry and two spaces."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space

from rlzoo import memory
from rlzoo.blame import CODE_SUFFIXES
from rlzoo.builders.context import BuildContext
from rlzoo.builders.observation import with_roles
from rlzoo.builders.sides import one_agents_view, with_sides
from rlzoo.catalog.options.declaration import ModelOptions, Scope
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import OptionError, OptionLayer, Settings, canonical, resolve
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.references import anchored, is_reference, require_source
from rlzoo.catalog.registry import BUILT_IN, Catalog, Entry, StrPath, load_catalog
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.recipe import Recipe
from rlzoo.errors import RlzooError, TooLargeError, UnfitSpaceError, shorten
from rlzoo.graph.size_limits import BuildLimit, BuildTooLarge
from rlzoo.guard.scope import reporting
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import has_image
from rlzoo.spaces.leaves import leaves_of
from rlzoo.spaces.padding import is_sequence_of_arrays, is_text
from rlzoo.spaces.parse import SpaceLike, SpaceRole, read_space
from rlzoo.text import size_text
from rlzoo.torch_tools.sizes import count_parameters, weight_bytes

# Smaller models are built at once. A trial on the meta device would double their start-up.
_SMALL = 256 * 2**20


@dataclass(frozen=True)
class Plan:
    """A model that has not been built yet."""

    name: str
    factory: str
    obs_space: Space[Any]
    act_space: Space[Any]
    inherited: list[OptionLayer] = field(default_factory=list)
    #: The caller's own options, which must all be known and take effect.
    options: OptionLayer = field(default_factory=dict)
    #: Keys of a user's entry that must take effect too.
    insisted: tuple[str, ...] = ()
    inference_only: bool = False
    notes: tuple[str, ...] = ()
    #: For a user's own code: trained values of its plain attributes, by dotted name.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: For a user's own code: the state dict of the file that was saved from it.
    saved: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @property
    def runs_user_code(self) -> bool:
        kinds = [layer.get("encoder.kind") for layer in (*self.inherited, self.options)]
        return self.factory not in FACTORIES or any(map(is_reference, kinds))

    def build(self, seed: int | None = None, *, shapes_suffice: bool = False) -> Model:
        """The model. With `shapes_suffice`, a large one stays on the meta device."""
        try:
            with _seeded(seed), BuildLimit(_SMALL):
                return self._construct()
        except (BuildTooLarge, TooLargeError):
            pass
        try:
            outline = self.outline()
        except RlzooError as error:
            if not self.runs_user_code:
                raise
            return self._build_unseen(seed, error)
        if shapes_suffice:
            return outline
        memory.require(
            # Some initialisers hold a second copy of a layer.
            int(1.5 * weight_bytes(outline)),
            f"{self.name}, with {count_parameters(outline):,} parameters,",
            "Make it or its spaces smaller. `rlzoo inspect` works at any size.",
        )
        with _seeded(seed):
            return self._construct()

    def outline(self) -> Model:
        """The model on the meta device: all its shapes, and no memory."""
        try:
            with torch.device("meta"), BuildLimit(math.inf):
                return self._construct()
        except RuntimeError as error:
            raise RlzooError(
                f"{self.name} is too large even to describe: {shorten(error)}"
            ) from error

    def _build_unseen(self, seed: int | None, on_meta: RlzooError) -> Model:
        """For a user's model that does not run on the meta device, so that its size is unknown."""
        room = memory.available()
        try:
            with _seeded(seed), BuildLimit(room / 1.5):
                return self._construct()
        except BuildTooLarge:
            raise TooLargeError(
                f"{self.name} needs more than the {size_text(room)} of memory that is "
                f"available. The meta device needs none, but there it fails:\n{on_meta}"
            ) from None

    def _construct(self) -> Model:
        context = BuildContext(self.name, self.obs_space, self.act_space, self.inference_only)
        context.notes.extend(self.notes)
        build = self._built_in if self.factory in FACTORIES else self._from_user
        with reporting() as prevented:
            model = build(context)
        model.name = self.name
        model.notes = list(dict.fromkeys(context.notes + model.notes + prevented))
        model.questions = (*model.questions, *{q.key: q for q in context.questions}.values())
        return model

    def _built_in(self, context: BuildContext) -> Model:
        # The zoo's networks and the reading of users' code are each imported only when needed.
        from rlzoo.models.families import build_family

        factory = FACTORIES[self.factory]
        options = canonical(self.options)
        settings = resolve(factory, self.inherited, options)
        context = replace(context, custom_encoder=_custom_encoder)
        if factory.for_teams:
            context = one_agents_view(settings, context)
        reads_masks = settings.group("", ModelOptions).reads_masks()
        context = with_roles(settings.groups.get("encoder"), context, reads_masks)
        settings, context = with_sides(settings, context, [*self.inherited, options])
        every, in_effect = settings.values(), settings.in_effect(_scope(settings, context))
        settings.require_effect([*options, *(k for k in self.insisted if k in every)], in_effect)
        model = build_family(self.factory, settings, context)
        model.options = in_effect
        behaviour = settings.changing_outputs(in_effect) | context.key_settings
        model.recipe = Recipe(
            self.factory, every | context.settled(), self.inference_only, behaviour
        )
        return model

    def _from_user(self, context: BuildContext) -> Model:
        from rlzoo.custom.wrapping import from_factory

        options = {k: v for layer in (*self.inherited, self.options) for k, v in layer.items()}
        spaces = self.obs_space, self.act_space
        model = from_factory(self.factory, self.name, *spaces, options, self.attributes, self.saved)
        model = model.for_inference() if self.inference_only else model
        model.options = options
        model.recipe = Recipe(self.factory, options, self.inference_only, {}, self.attributes)
        return model


def _custom_encoder(options: CustomEncoderOptions, context: BuildContext) -> ObservationEncoder:
    from rlzoo.custom.encoder import custom_encoder

    return custom_encoder(options, context)


def _scope(settings: Settings, context: BuildContext) -> Scope:
    actions, kinds = ActionLayout(context.act_space), settings.kinds
    critic = kinds.get("critic", "none") != "none"
    shared = getattr(settings.groups[""], "shared", True)
    given = [getattr(leaf, "source", leaf.space) for leaf in leaves_of(context.obs_space)]
    return Scope(
        context.inputs,
        box_action=bool(actions.means),
        bounded_action=any(box.finite for box in actions.boxes),
        discrete_action=bool(actions.logits),
        binary_action=any(leaf.binary for leaf in actions.leaves),
        core=kinds.get("core", "none") != "none",
        critic=critic,
        critic_tower=critic and shared is not True,
        critic_encoder=critic and shared is False,
        sequence=any(map(is_sequence_of_arrays, given)),
        text=any(map(is_text, given)),
    )


def plan_model(
    entry: Entry,
    obs_space: SpaceLike | None = None,
    act_space: SpaceLike | None = None,
    options: Mapping[str, Any] | None = None,
    inference_only: bool = False,
) -> Plan:
    if entry.config and (file := entry.factory.rpartition(":")[0]).endswith(CODE_SUFFIXES):
        try:
            require_source(file)
        except RlzooError as error:
            raise RlzooError(f"{entry.where('factory')}: {error}") from None
    notes: list[str] = []
    obs = _space(entry, "obs", obs_space, notes)
    act = _space(entry, "act", act_space, notes)
    if not isinstance(options or {}, Mapping):
        raise RlzooError('options must be a dict such as {"core.size": 128}.')
    own = {
        key: anchored(value, Path.cwd()) if key == "encoder.kind" and is_reference(value) else value
        for key, value in flatten(options or {}).items()
    }
    layers = entry.layers(has_image(obs) and _reads_an_image(entry, obs, own))
    # An entry is written for its own spaces; on others, some of its options may well not apply.
    as_written = entry.origin != BUILT_IN and obs_space is None and act_space is None and not own
    insisted = tuple(key for layer in layers[-2:] for key in layer) if as_written else ()
    return Plan(
        entry.name, entry.factory, obs, act, layers, own, insisted, inference_only, tuple(notes)
    )


def _reads_an_image(entry: Entry, obs: Space[Any], own: OptionLayer) -> bool:
    """Whether the actor or the critic reads any of the images that the observation has."""
    layers = [*entry.layers(False), canonical(own)]
    choosing = any("reads" in key or key == "encoder.sets" for layer in layers for key in layer)
    if entry.factory != "policy" or not choosing:
        return True
    # Building reports what is wrong with the options.
    with suppress(RlzooError):
        settings = resolve(FACTORIES["policy"], layers, {})
        context = with_roles(settings.groups["encoder"], BuildContext(entry.name, obs, obs), True)
        _, context = with_sides(settings, context, layers)
        return any(key.looks_like_image for key in context.inputs)
    return True


def _space(entry: Entry, role: SpaceRole, given: SpaceLike | None, notes: list[str]) -> Space[Any]:
    if given is not None:
        return read_space(given, role, notes)
    try:
        return read_space(getattr(entry, role), role, notes)
    except RlzooError as error:
        raise RlzooError(f"{entry.where(role)}: {error}") from None


def fitting(
    catalog: Catalog, obs_space: SpaceLike | None, act_space: SpaceLike | None
) -> Iterator[str]:
    """Names of the built-in policies that can be built for these spaces."""
    for entry in catalog:
        if entry.origin == BUILT_IN and entry.factory in FACTORIES:
            try:
                model = plan_model(entry, obs_space, act_space, inference_only=True).outline()
            except RlzooError:
                continue
            if model.acts:
                yield entry.name


def build_or_advise(plan: Plan, catalog: Catalog, build: Callable[[Plan], Model]) -> Model:
    """`build(plan)`; if the spaces do not suit the model, the error names models that they do."""
    try:
        return build(plan)
    except UnfitSpaceError as error:
        if not (advice := _without_options(plan) or _other_models(plan, catalog)):
            raise
        raise UnfitSpaceError(f"{error}\n{advice}") from None
    except OptionError as error:
        if error.key not in plan.insisted:
            raise
        place = catalog.get(plan.name).where_option(error.key, has_image(plan.obs_space))
        raise OptionError(f"{place}: {error}", error.key) from None


def _without_options(plan: Plan) -> str:
    if plan.options and not plan.runs_user_code:
        with suppress(RlzooError):
            replace(plan, options={}).outline()
            given = shorten(", ".join(f"{key}={x}" for key, x in plan.options.items()), 120)
            return f"An option asks for that: {plan.name} takes these spaces without {given}."
    return ""


def _other_models(plan: Plan, catalog: Catalog) -> str:
    if not (names := list(fitting(catalog, plan.obs_space, plan.act_space))):
        return ""
    family = catalog.get(plan.name).family
    kin = [name for name in names if catalog.get(name).family == family]
    # The others would read a team's observation as a single agent's.
    for_teams = kin and plan.factory in FACTORIES and FACTORIES[plan.factory].for_teams
    names = kin if for_teams else list(dict.fromkeys(kin + names))
    obs, act = describe(plan.obs_space), describe(plan.act_space)
    short = len(obs + act) < 80
    flags = f'--obs "{obs}" --act "{act}"' if short else "with the same --env, or --obs and --act"
    return f"Models for these spaces: {', '.join(names)} (rlzoo list {flags})"


def create_model(
    name: str,
    obs_space: SpaceLike | None = None,
    act_space: SpaceLike | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    inference_only: bool = False,
    seed: int | None = None,
    config: StrPath | None = None,
) -> Model:
    """Build a catalogue model, or `file.py:factory`, for spaces given as objects or as text.

    A space that is left out is the entry's own. `options` look like {"core.size": 128}. With
    `inference_only`, the parts that only training needs are left out. A `seed` fixes the weights
    and leaves torch's own generator as it was. `config` names a zoo.toml to use in place of the
    nearest one. Returns the model, in train mode.

    >>> model = create_model("lstm", "25", "4", options={"core.size": 64})
    >>> outputs, state = model(model.example_inputs(8, 10))
    >>> outputs["logits"].shape, state["h"].shape
    (torch.Size([8, 10, 4]), torch.Size([8, 1, 64]))
    """
    catalog = load_catalog(config)
    plan = plan_model(catalog.get(str(name)), obs_space, act_space, options, inference_only)
    return build_or_advise(plan, catalog, lambda plan: plan.build(seed))


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(int(seed) % 2**63)
        yield
