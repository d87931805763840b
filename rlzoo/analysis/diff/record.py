"""Everything that `rlzoo diff` shows about two models."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from rlzoo.analysis.counting.costs import affordable_steps
from rlzoo.analysis.diff.actions import ActionDiff, compare_actions
from rlzoo.analysis.diff.layers import AlignedLayers, DiffSide, aligned_layers, side_of
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.catalog.options.values import plain
from rlzoo.contract.model import Model, require_model
from rlzoo.contract.ports import acting_leaves
from rlzoo.data.columns import Columns, require_data
from rlzoo.data.probes import probe_stream
from rlzoo.data.reading import read_observations
from rlzoo.data.stream import ObservationStream, is_recurrent
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import forms_of, holds_just

_CHUNK_BYTES, _MOST_ROWS = 64 * 2**20, 1024
# Eight sequences of 128 steps, which is longer than the zoo's networks remember.
_PROBES = 1024

#: A value for each model, under the keys `a` and `b`.
PerModel = dict[str, Any]
#: Gives observations for this model's inputs.
Observe = Callable[[Model], ObservationStream]


@dataclass(frozen=True)
class Diff:
    models: PerModel
    obs: PerModel
    act: PerModel
    #: Only those that differ.
    options: dict[str, PerModel]
    layers: list[AlignedLayers]
    params: PerModel
    macs: PerModel
    inference_params: PerModel
    inference_macs: PerModel
    #: The figures that are not exact, as in a Summary.
    bounds: PerModel
    #: The weights that hold NaN or infinity.
    non_finite: PerModel
    actions: ActionDiff | None
    #: Why `actions` is None.
    incomparable: str | None
    notes: list[str]
    #: Sentences on why the actions differ, where that can be told.
    causes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def fault(self) -> str | None:
        """What is not finite, if anything."""
        for side, names in self.non_finite.items():
            if names:
                return f"{self.models[side]} has NaN or infinity in {shorten(', '.join(names))}."
        if self.actions and self.actions.non_finite:
            return f"the outputs of {' and '.join(self.actions.non_finite)} are not finite."
        return None

    def failure(self, most: float) -> str | None:
        """Why `--fail-above` fails; None only if the actions are known to be within `most`."""
        if self.actions is None:
            return f"the actions cannot be compared: {self.incomparable}"
        if (found := self.actions.max_difference) <= most or self.fault():
            return self.fault()
        return " ".join(
            [f"the actions differ by up to {found:.3g}, which is above {most:g}.", *self.causes]
        )


def diff(
    a: Model,
    b: Model,
    observations: Any = None,
    *,
    reset: Any = None,
    columns: Columns | None = None,
    seed: int = 0,
    adapt: bool = False,
) -> Diff:
    """Compare the options, layers, costs, weights and actions of two models.

    Args:
        a, b: The models. Neither is changed.
        observations: A path, an array or a dict of arrays, with [N] or [B, T] observations.
            Without them, the models act on made-up sequences with resets.
        reset: Where episodes start, with the same leading axes.
        columns: The observation's columns in a table, as --columns takes them.
        seed: The seed of the made-up sequences.
        adapt: Judge an exported file with the clip, scale and mask that rlzoo adds, and not by its
            own outputs.

    Returns:
        A record whose `to_dict()` is the JSON of `rlzoo diff`.

    Example:
        found = rlzoo.diff(rlzoo.load("ppo.zip"), rlzoo.load("policy.onnx"), "log.npz")
        assert found.failure(1e-4) is None
    """
    if observations is None and reset is not None:
        raise RlzooError("reset has no effect without observations.")
    require_data(columns, observations)
    for model in (a, b):
        require_model(model)
        judged(model, adapt).require_answers()
    observe = None
    if observations is not None:
        observe = partial(
            read_observations, source=observations, reset=reset, columns=columns, allow_nan=True
        )
    return diff_sides(side_of(a), side_of(b), observe, seed, adapt=adapt)


def judged(model: Model, adapt: bool) -> Model:
    """The model whose actions are compared."""
    return model if adapt else model.unadapted()


def diff_sides(
    a: DiffSide,
    b: DiffSide,
    observe: Observe | None,
    seed: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
    *,
    adapt: bool = False,
) -> Diff:
    def both(read: Callable[[DiffSide], Any]) -> PerModel:
        return {"a": read(a), "b": read(b)}

    options, actions, notes, causes = {}, None, [], []
    incomparable: str | None = a.obstacle or b.obstacle
    if a.model and b.model:
        options = dict(_unlike_options(a.model, b.model))
        first, second = judged(a.model, adapt), judged(b.model, adapt)
        if not (incomparable := incomparable or why_incomparable(first, second)):
            reader = _reader_for(a.model, b.model)
            macs = max(a.inference_macs or 0, b.inference_macs or 0)
            total = affordable_steps(_PROBES, macs)
            stream = (
                observe(reader) if observe else probe_stream(reader, first, second, seed, total)
            )
            rows = min(max(_CHUNK_BYTES // max(a.pass_bytes, b.pass_bytes, 1), 1), _MOST_ROWS)
            actions = compare_actions(
                first, second, reader, stream, rows, lambda done: progress(done, stream.total)
            )
            notes, causes = stream.notes, list(_causes(actions, {"a": first, "b": second}))
    return Diff(
        both(lambda side: side.name),
        both(lambda side: side.model and describe(side.model.obs_space)),
        both(lambda side: side.model and describe(side.model.act_space)),
        options,
        aligned_layers(a, b),
        both(lambda side: side.params),
        both(lambda side: side.macs),
        both(lambda side: side.inference_params),
        both(lambda side: side.inference_macs),
        both(lambda side: dict(side.bounds)),
        both(lambda side: side.non_finite_weights),
        actions,
        incomparable,
        notes,
        causes,
    )


def why_incomparable(a: Model, b: Model) -> str | None:
    for model in (a, b):
        if not (model.runs and model.acts):
            why = f": {model.obstacle}" if model.obstacle else "."
            return f"{model.name} {'is no policy' if model.runs else 'cannot run'}{why}"
        if model.only_samples and not model.adapts:
            return (
                f"{model.name} draws its actions at random, so it is no deterministic policy. "
                "Export it in eval mode, without sampling. --adapt compares its likeliest action."
            )
    if a.layout.agents != b.layout.agents:
        ours, theirs = (f"{x.layout.agents[0]:,}" if x.layout.agents else "one" for x in (a, b))
        return f"{a.name} acts for {ours} and {b.name} for {theirs} of the agents."
    if forms_of(a.act_space) != forms_of(b.act_space):
        return _differ("action", describe(a.act_space), describe(b.act_space))
    # An exported policy may know only the leaves that the actor reads.
    part = any(holds_just(x.obs_space, acting_leaves(y.input_ports)) for x, y in ((a, b), (b, a)))
    if not part and forms_of(a.obs_space) != forms_of(b.obs_space):
        return _differ("observation", describe(a.obs_space), describe(b.obs_space))
    return None


def _differ(what: str, ours: str, theirs: str) -> str:
    return f"the {what} spaces differ: {shorten(ours, 100)} and {shorten(theirs, 100)}."


def _reader_for(a: Model, b: Model) -> Model:
    """A model whose inputs serve both: one of the two, if it reads all that the other does."""
    reads = {model: {leaf.name for leaf in acting_leaves(model.input_ports)} for model in (a, b)}
    if forms_of(a.obs_space) != forms_of(b.obs_space):
        return a if holds_just(b.obs_space, acting_leaves(a.input_ports)) else b
    if able := [model for model in (a, b) if reads[model] == reads[a] | reads[b]]:
        # A checkpoint may take images in more layouts than its export.
        return max(able, key=lambda x: (not x.exported, len(x.reads), is_recurrent(x)))
    every_leaf = Model(a.obs_space, a.act_space)
    every_leaf.name, every_leaf.acts = "The pair", False
    return every_leaf


def _causes(actions: ActionDiff, sides: dict[str, Model]) -> Iterator[str]:
    lacking = []
    if found := actions.adaptation:
        yield found.describe(sides[found.side].name)
        lacking.append(sides[found.side])
    for key, count in actions.illegal.items():
        if count:
            yield f"{sides[key].name} ignores the action mask, and breaks it in {count:,} steps."
            lacking.append(sides[key])
    if any(not model.adapts for model in lacking):
        yield "--adapt compares the file with the clip, scale and mask that rlzoo would add."


def _unlike_options(a: Model, b: Model) -> Iterator[tuple[str, PerModel]]:
    """An option that only one of them has counts if they are of a kind, and it is no default."""
    ours, theirs = _values(a), _values(b)
    of_a_kind = (a.recipe and a.recipe.factory) == (b.recipe and b.recipe.factory)
    chosen = {*_chosen(a), *_chosen(b)} if of_a_kind else set()
    for key in dict.fromkeys([*a.options, *b.options]):
        counts = key in chosen or (key in a.options and key in b.options)
        if counts and (first := plain(ours.get(key))) != (second := plain(theirs.get(key))):
            yield key, {"a": first, "b": second}


def _values(model: Model) -> dict[str, Any]:
    """The options in effect, with what `auto` came to."""
    settled = model.recipe.options if model.recipe else {}
    return {key: settled.get(key, value) for key, value in model.options.items()}


def _chosen(model: Model) -> list[str]:
    if model.recipe is None or model.recipe.factory not in FACTORIES:
        return list(model.options)
    kinds = {key: kind for key, kind in model.options.items() if key.endswith(".kind")}
    usual = resolve(FACTORIES[model.recipe.factory], [], kinds).values()
    return [key for key, value in model.options.items() if usual.get(key) != value]
