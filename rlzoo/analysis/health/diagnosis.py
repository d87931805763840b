"""Running a copy of a model on observations, and reporting on its health."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.health.evidence import Evidence
from rlzoo.analysis.health.findings import FEWEST, find
from rlzoo.analysis.health.influence import Influences, memory_span, parts_of
from rlzoo.analysis.health.report import Diagnosis, EntrySpread, InputHealth, LayerHealth
from rlzoo.analysis.health.survey import Survey
from rlzoo.analysis.health.units import WIDEST, effective_rank, weight_norm
from rlzoo.build import Plan
from rlzoo.contract.model import Model, require_model, require_weights
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.data.columns import Columns
from rlzoo.data.reading import read_observations
from rlzoo.data.stream import ObservationStream, Stepper
from rlzoo.errors import shorten
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.tensors import float_reference

_CHUNK_BYTES = 32 * 2**20
# A recorded step also takes memory for its graph, however small its tensors are.
_MOST_ROWS, _MOST_STEPS = 1024, 64
# Past so many MACs in a decision, the thousands that a diagnosis takes would last for hours.
_MOST_MACS, _DENOISING = 10**9, 4

ProgressCallback = Callable[[int, int, str], None]


def diagnose(
    model: Model, observations: Any, *, reset: Any = None, columns: Columns | None = None
) -> Diagnosis:
    """Measure the health of a model's layers, policy and inputs on real observations.

    Args:
        model: Any model. Neither it nor any random generator is changed.
        observations: A path, an array or a dict of arrays, with [N] or [B, T] observations. A
            recurrent model takes [N] as consecutive steps.
        reset: Where episodes start, with the same leading axes.
        columns: The observation's columns in a table, as --columns takes them.

    Returns:
        A record with `findings`, `scalars()` for a logger, and `to_dict()`.

    Example:
        diagnosis = rlzoo.diagnose(model, buffer.observations)
        wandb.log(diagnosis.scalars())
    """
    require_model(model)
    model.require_running()
    model.require_answers()
    with _undisturbed(model):
        stream = read_observations(model, observations, reset, columns=columns, allow_nan=True)
    return examine(model, stream).diagnosis


def examine(
    model: Model, stream: ObservationStream, progress: ProgressCallback = lambda *_: None
) -> Evidence:
    """The diagnosis, with all that its findings were drawn from."""
    require_weights(model)
    with _undisturbed(model):
        model = copied(model, model.name)
        costs = Costs(model)
        costs.require_room(1, 1)
        rows = min(costs.rows_within(_CHUNK_BYTES), _MOST_ROWS)
        chunks = stream.chunks(min(rows, _MOST_STEPS) if model.state_ports else rows)
        first, notes = next(chunks), list(model.assumptions)
        if missing := [name for name in model.critic_inputs if name not in first.inputs]:
            model = model.for_inference()
            notes.append(f"The critic is left out, since it reads {shorten(', '.join(missing))}.")
        if costs.decision and costs.macs.inference > _MOST_MACS:
            whole, model = model, model.in_fewer_steps(_DENOISING)
            steps = f"{_DENOISING} denoising steps in place of {costs.decision.passes:,}"
            if model is not whole:
                notes.append(f"To save time, it is examined with {steps}.")
        survey = Survey(Stepper(model, first.inputs), stream.total)
        for chunk in itertools.chain([first], chunks):
            with probing(model, model.name), without_validation():
                survey.add(chunk)
            progress(survey.seen, stream.total, f"{model.name}: observations")
        with probing(model, model.name), without_validation():
            evidence = _conclude(survey, rows, progress)
        notes += [*stream.notes, *_notes(evidence)]
        found = replace(evidence.diagnosis, findings=find(evidence), notes=notes)
    return replace(evidence, diagnosis=found)


def _conclude(survey: Survey, rows: int, progress: ProgressCallback) -> Evidence:
    model, sample = survey.model, survey.sample()
    actor = model.for_inference()
    state = {name: sample.state[name] for name in actor.state_ports}
    influences = Influences(actor, replace(sample, state=state), survey.varying, rows)
    total = sum(len(parts_of(port)) for port in influences.ports)
    entries = []
    for entry in influences.entries():
        entries.append(entry)
        progress(len(entries), total, f"{model.name}: inputs")
    entries.sort(key=lambda entry: 1 if entry.influence is None else -entry.influence)
    response, span = influences.of_everything(), None
    if actor.state_ports and response is not None:
        span = memory_span(actor, survey.run(), sample.inputs)
    layers = [units.health() for units in survey.layers.units.values()]
    policy = replace(
        survey.behaviour.health(span[0] if span else None),
        action_change=survey.changes.mean_change(),
        action_flips=survey.changes.most_flips(),
    )
    fits = survey.normalisers.fits()
    spreads = [
        EntrySpread(name, float(shift), float(spread))
        for fit in fits
        for name, shift, spread in zip(fit.names, fit.shift, fit.spread, strict=True)
    ]
    diagnosis = Diagnosis(
        model.name,
        survey.seen,
        layers or list(_weights_alone(model)),
        policy,
        InputHealth(influences.leaves(), entries, survey.normalisers.outliers(), spreads),
        bounds={"policy.memory_steps": "lower"} if span and span[1] else {},
    )
    seen = torch.cat([x.reshape(len(x), -1).cpu().double() for x in influences.others.values()], 1)
    variety = effective_rank((seen - seen.mean(0)).nan_to_num(0, 0, 0))
    starts_blind = _starts_blind(model, survey.last_layer)
    return Evidence(diagnosis, survey, response, variety, starts_blind, fits)


def _starts_blind(model: Model, last_layer: str) -> bool:
    """Whether the last layer is zero by design, that is, in a freshly built model too."""

    def has_zeros(model: Model) -> bool:
        own = [x for name, x in model.named_parameters() if name.rpartition(".")[0] == last_layer]
        return bool(own) and not any(x.any() for x in own)

    if (recipe := model.recipe) is None or recipe.runs_user_code or not has_zeros(model):
        return False
    fresh = Plan(model.name, recipe.factory, model.obs_space, model.act_space, [recipe.options])
    return has_zeros(fresh.build(seed=0))


def _weights_alone(model: Model) -> Iterator[LayerHealth]:
    """Only the weight norms, for a model whose layers cannot be watched."""
    for name, module in model.named_modules():
        if matrices := [p.data for p in module.parameters(recurse=False) if p.dim() > 1]:
            yield LayerHealth(name, None, None, None, None, weight_norm(matrices))


def _notes(evidence: Evidence) -> Iterator[str]:
    diagnosis, survey = evidence.diagnosis, evidence.survey
    if not survey.layers.units:
        yield (
            "No layer with weights can be watched, as when they are quantised or inside a graph's "
            "loop, so units and ranks cannot be seen. Diagnose the training checkpoint for those."
        )
    elif survey.model.declared_graph is not None:
        yield (
            "In a finished graph, dead units, an activation that is written out in several "
            "operations, and a normaliser that is folded into the weights cannot be seen."
        )
    if evidence.starts_blind:
        yield f"{survey.last_layer} starts at zero, so no input moves the action before training."
    if survey.normalisers.unfitted:
        yield "The normaliser has no statistics yet, so no input is checked against it."
    if diagnosis.observations >= FEWEST and any(fit.is_calm for fit in evidence.fits):
        yield (
            "Most entries vary far less than in training, so their units cannot be checked. Either "
            "little moves in these observations, or all of them are scaled down."
        )
    widest = max((units.count for units in survey.layers.units.values()), default=0)
    if diagnosis.observations < FEWEST:
        yield (
            f"With fewer than {FEWEST} observations, the only findings that are looked for are "
            "non-finite and inputs-out-of-range."
        )
    elif evidence.response is None:
        yield "The observations are all the same, or nearly all, so they tell little."
    elif any(
        units.samples < units.count for units in survey.layers.units.values() if units.samples
    ):
        yield f"A rank cannot exceed the number of observations. Give {widest:,} or more."
    if widest > WIDEST and any(x.rank is None and x.dormant is not None for x in diagnosis.layers):
        yield f"The rank of a layer with more than {WIDEST:,} units is left out, to save memory."


@contextmanager
def _undisturbed(model: Model) -> Iterator[None]:
    """Run the block without autocast, and restore all random generators afterwards."""
    device = float_reference(model).device
    with (
        generators_restored(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False),
        torch.inference_mode(False),
    ):
        torch.default_generator.manual_seed(0)
        yield
