"""What `rlzoo fit` finds: a version of a model, and how to get it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.fit.entries import NewEntry
from rlzoo.analysis.fit.search import NEAR, Candidate, Search
from rlzoo.analysis.fit.template import Template, template_of
from rlzoo.analysis.fit.widths import attempt, differing, find_widths, spelt_out
from rlzoo.bench.latency import Latency, measure_latency, usable_backend
from rlzoo.build import build_or_advise
from rlzoo.catalog.budgets import Budget, read_budget
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten, set_flags
from rlzoo.catalog.registry import Catalog, StrPath, load_catalog
from rlzoo.checkpoints.load import load
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, is_interrupt, shorten
from rlzoo.files import user_path
from rlzoo.hub import is_on_hub
from rlzoo.spaces.describe import describe
from rlzoo.spaces.parse import SpaceLike
from rlzoo.torch_tools.sizes import count_values


@dataclass(frozen=True)
class Fit:
    """`create_model(model, obs, act, options=options)` builds it."""

    model: str
    obs: str
    act: str
    inference_only: bool
    #: {"params": N}, {"macs": N} or {"latency_s": seconds}.
    budget: dict[str, float]
    #: Only those that differ from the model's own.
    options: dict[str, Any]
    #: The options that were scaled, as they started, and by about which factor.
    varied: dict[str, Any]
    scale: float
    params: int
    macs: int
    #: The figures that are not exact, as in a Summary.
    bounds: Mapping[str, str]
    #: None unless the budget is a latency.
    latency_s: float | None
    backend: str | None
    #: `options` as a program's arguments, and as an entry of a zoo.toml.
    flags: list[str]
    toml: str
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def fit(
    name: StrPath | Model,
    obs_space: SpaceLike | None = None,
    act_space: SpaceLike | None = None,
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
    latency: float | str | None = None,
    vary: str | Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    inference_only: bool = False,
    backend: str | None = None,
    config: StrPath | None = None,
) -> Fit:
    """Find the largest version of a model within a budget, with its widths kept in proportion.

    `name` is what `create_model` or `load` takes, or a Model from either. The spaces, `options`,
    `inference_only` and `config` are as in `create_model`. Give one budget: `params` or `macs`, as
    a number or as text such as "1.5M"; or `latency`, in seconds or as text such as "40us", which is
    measured on `backend`. `vary` names the options to scale, in place of all widths.

    Returns a Fit with the version's counts, and the `options` that build it.

    >>> found = fit("mlp", "4", "2", params="10k")
    >>> 9_000 < found.params <= 10_000
    True
    >>> model = rlzoo.create_model("mlp", "4", "2", options=found.options)
    """
    budget, catalog = read_budget(params, macs, latency, backend), load_catalog(config)
    if not isinstance(name, Model) and (
        is_on_hub(name) or (str(name) not in catalog and user_path(name).exists())
    ):
        name = load(name)
    own = flatten(options or {})
    if isinstance(name, Model):
        found = template_of(name, catalog, inference_only)
        template = replace(
            found,
            obs_space=found.obs_space if obs_space is None else obs_space,
            act_space=found.act_space if act_space is None else act_space,
            options={**found.options, **own},
        )
    else:
        template = Template(catalog.get(str(name)), obs_space, act_space, own, inference_only)
    return fit_template(template, catalog, budget, [vary] if isinstance(vary, str) else vary)


def fit_template(
    template: Template,
    catalog: Catalog,
    budget: Budget,
    vary: Sequence[str],
    progress: Callable[[str], None] = lambda _: None,
) -> Fit:
    if template.entry.factory in FACTORIES:
        template = replace(template, options=canonical(template.options))
    model = build_or_advise(template.plan({}), catalog, lambda _: template.to_count({}))
    widths = find_widths(template, model, vary)
    meter = _Meter(template, model, budget, progress)
    search = Search(widths, meter, budget.most, noisy=budget.timed)
    search.narrow_down()
    varied = shorten(", ".join(widths.options), 200)
    if not search.trials or (search.is_flat() and not budget.timed):
        why = f"\n{meter.failure}" if meter.failure else " Name other options with --vary."
        raise RlzooError(f"scaling {varied} does not change what {model.name} costs.{why}")
    if (best := search.best()) is None:
        least = min(search.trials, key=lambda trial: trial.cost)
        raise RlzooError(
            f"no version of {model.name} is within {budget.text(budget.most)}. The "
            f"{'quickest that was tried takes' if budget.timed else 'smallest has'} "
            f"{budget.text(least.cost)}: {' '.join(set_flags(least.options))}"
        )
    if not (budget.timed or search.is_near()):
        if finer := spelt_out(widths, model):
            search = Search(finer, meter, budget.most)
            search.narrow_down(best.scale)
        search.top_up()
        if (closer := search.best()) and closer.cost > best.cost:
            best, widths = closer, search.widths
    return _record(template, model, budget, meter, best, widths.filled(widths.numbers))


class _Meter:
    """Builds versions, and tells what each costs."""

    def __init__(
        self, template: Template, model: Model, budget: Budget, progress: Callable[[str], None]
    ) -> None:
        self.template, self.model, self.budget, self.progress = template, model, budget, progress
        self.latencies: dict[str, Latency] = {}
        #: Why the last version that could not be built could not.
        self.failure: RlzooError | None = None
        if budget.timed:
            model.require_policy()
            self.backend = usable_backend(budget.backend)
        elif budget.figure == "macs" and not model.runs:
            raise RlzooError(f"{model.name} cannot run, so it has no MACs: {model.obstacle}")

    def __call__(self, options: dict[str, Any]) -> float | None:
        self.progress(" ".join(set_flags(options)[1::2]))
        try:
            return self._cost(options)
        except RlzooError as error:
            if is_interrupt(error):
                raise
            self.failure = error
            return None

    def _cost(self, options: dict[str, Any]) -> float:
        if isinstance(version := attempt(self.template, self.model, options), RlzooError):
            raise version
        if self.budget.timed:
            latency = measure_latency(self.template.plan(options).build(0), self.backend)
            self.latencies[repr(options)] = latency
            return latency.seconds
        if self.budget.figure == "macs":
            return Costs(version).macs.total
        return sum(map(count_values, version.counted_parameters().values()))


def _record(
    template: Template,
    model: Model,
    budget: Budget,
    meter: _Meter,
    best: Candidate,
    varied: dict[str, Any],
) -> Fit:
    entry, options = template.entry, {**template.options, **best.options}
    costs, latency = Costs(template.to_count(options)), meter.latencies.get(repr(best.options))
    options = differing(template, options, varied)
    obs, act = describe(model.obs_space), describe(model.act_space)
    new = NewEntry(entry, obs, act, options)
    return Fit(
        entry.name,
        obs,
        act,
        template.inference_only,
        {budget.figure: budget.most},
        options,
        varied,
        best.scale,
        costs.params.total,
        costs.macs.total,
        costs.bounds,
        latency.seconds if latency else None,
        latency.backend if latency else None,
        set_flags(options),
        new.text(next(new.names())),
        list(_notes(budget, best, costs, meter)),
    )


def _notes(budget: Budget, best: Candidate, costs: Costs, meter: _Meter) -> Iterator[str]:
    if best.cost < NEAR * budget.most:
        why = "the next that was tried is over it" if budget.timed else "the next step is over it"
        if meter.failure:
            why = f"some versions cannot be built: {shorten(meter.failure, 200).rstrip('.')}"
        yield f"It stays more than {1 - NEAR:.0%} below the budget, since {why}."
    if f"{budget.figure}.total" in costs.bounds:
        yield (
            "The count is a lower bound, so the model may be over the budget. `rlzoo inspect` "
            "says what is not counted."
        )
