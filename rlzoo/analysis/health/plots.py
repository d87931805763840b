"""Diagnoses as a picture: a panel for each figure, and a line for each layer along each run."""

import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlzoo.analysis.health.report import Diagnosis, Trend, trend_of
from rlzoo.errors import shorten
from rlzoo.evaluation.curves import name_series, runs_of
from rlzoo.evaluation.plots import STYLE
from rlzoo.files import atomic_write
from rlzoo.text import printable

#: The title of each figure's panel, and the finding that is marked in it.
_LAYER_PANELS = {
    "dormant": ("Dormant units", "dormant-units"),
    "saturated": ("Saturated units", "saturated-units"),
    "rank": ("Effective rank", "rank-collapse"),
    "weight_norm": ("Weight norm", "non-finite"),
}
_POLICY_PANELS = {
    "policy/entropy": "Entropy (nats)",
    "policy/at_bounds": "Actions at a bound",
    "policy/never_taken": "Actions never taken",
    "value/mean": "Value: mean, and least to most",
    "policy/memory_steps": "Memory (steps)",
}
_SHARES = ("dormant", "saturated", "policy/at_bounds")
_COUNTS = ("rank", "policy/never_taken", "policy/memory_steps")
_INK, _ALARM = "0.2", "#c1121f"
_RING = "has a finding"


@dataclass(frozen=True)
class _Course(Trend):
    """The diagnoses run by run. It has `steps` only if all of them are of one run."""

    #: The positions of those that are of another run than the one before them.
    breaks: list[int]


def _course(diagnoses: Sequence[Diagnosis], trained: Mapping[str, int | None]) -> _Course:
    networks: dict[tuple[Any, ...], dict[str, int | None]] = {}
    for diagnosis in (x for x in diagnoses if x.model in trained):
        layers = tuple((layer.name, layer.units) for layer in diagnosis.layers)
        networks.setdefault(layers, {})[diagnosis.model] = trained[diagnosis.model]
    runs = [run for alike in networks.values() for run in runs_of(alike)]
    by_name = {diagnosis.model: diagnosis for diagnosis in trend_of(diagnoses).diagnoses}
    names: list[str] = []
    starts = []
    for name in (name for name in by_name if name not in names):
        run = next((run for run in runs if name in run), {name: 0})
        starts.append(len(names))
        names += sorted(run, key=run.__getitem__)
    series = name_series(names)
    steps = [runs[0][name] for name in names] if runs and len(starts) == 1 else None
    return _Course([by_name[n] for n in names], series.labels, steps, series.pattern, starts[1:])


def save_plot(
    diagnoses: Sequence[Diagnosis], trained: Mapping[str, int | None], path: Path
) -> None:
    """`trained` names the models that come from training, with the steps that each one records."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.lines import Line2D

    trend = _course(diagnoses, trained)
    scalars = [diagnosis.scalars() for diagnosis in trend.diagnoses]
    layers = _layers_to_draw(trend)
    figures = [
        f for f in _LAYER_PANELS if any(f"{f}/{n}" in row for n in layers for row in scalars)
    ]
    if not any(row.get(f"saturated/{name}") for name in layers for row in scalars):
        figures = [figure for figure in figures if figure != "saturated"]
    figures += [key for key in _POLICY_PANELS if any(key in row for row in scalars)]
    figures.append("findings")
    columns = 4 if len(figures) in (4, 7, 8) else min(len(figures), 3)
    rows = math.ceil(len(figures) / columns)
    title = _title(trend, 30 * max(columns, 2))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        width = max(3.2 * columns, 6)
        # In inches: a line and its gaps, and then the letters.
        entry = 0.65 + 0.075 * max([len(_RING), *map(len, map(_legend_text, layers))])
        legend_columns = max(min(int(width / entry), columns + 1), 1)
        legend_rows = math.ceil((len(layers) + 1) / legend_columns)
        size = (width, 2.5 * rows + 0.2 * (1 + len(title) + legend_rows))
        picture = Figure(size, layout=ConstrainedLayoutEngine(h_pad=0.09, w_pad=0.08))
        lines: dict[str, Any] = {}
        for number, figure in enumerate(figures, 1):
            axes = picture.add_subplot(rows, columns, number)
            if figure in _LAYER_PANELS:
                lines |= _draw_layers(axes, trend, figure, layers)
            elif figure in _POLICY_PANELS:
                _draw_policy(axes, trend, figure)
            else:
                _draw_findings(axes, trend)
            _scale(axes, trend, figure)
            if number > len(figures) - columns:
                axes.set_xlabel("checkpoint" if trend.steps else "model", color="0.4")
        picture.suptitle("\n".join(title), x=0.005, ha="left", fontweight="bold", fontsize=10)
        if lines:
            names = [_legend_text(name) for name in layers if name in lines]
            handles = [lines[name] for name in layers if name in lines]
            if any(diagnosis.findings for diagnosis in trend.diagnoses):
                ring = Line2D([], [], ls="", marker="o", ms=9, color=_ALARM, fillstyle="none")
                handles, names = [*handles, ring], [*names, _RING]
            picture.legend(
                handles, names, loc="outside lower center", ncols=legend_columns, frameon=False
            )
        with atomic_write(path) as scratch:
            picture.savefig(scratch, dpi=130)


def _legend_text(name: str) -> str:
    return printable(shorten(name, 36))


def _title(trend: Trend, width: int) -> list[str]:
    """Its lines: what the names share, and those names that are too long for an axis."""
    lines = [trend.pattern] if trend.pattern.strip("*") else []
    if _numbered(trend):
        key = ",   ".join(f"{number}: {label}" for number, label in enumerate(trend.labels, 1))
        lines += textwrap.wrap(printable(key), width, max_lines=6, break_on_hyphens=False)
    return [printable(shorten(line, width)) for line in lines]


def _numbered(trend: Trend) -> bool:
    return not trend.steps and len(trend.labels) * (1 + max(map(len, trend.labels))) > 36


def _layers_to_draw(trend: Trend) -> list[str]:
    """The hidden layers if there are any. Past twenty, those with a finding come first."""
    every = [layer for diagnosis in trend.diagnoses for layer in diagnosis.layers]
    shown = [layer for layer in every if layer.hidden and layer.activation] or every
    names = list(dict.fromkeys(layer.name for layer in shown))
    blamed = {finding.layer for diagnosis in trend.diagnoses for finding in diagnosis.findings}
    kept = sorted(names, key=lambda name: name not in blamed)[:20]
    return [name for name in names if name in kept]


def _places(trend: Trend) -> list[int]:
    return trend.steps or list(range(len(trend.labels)))


def _along_runs(trend: _Course, values: Sequence[float]) -> list[float]:
    """The values with a NaN between two runs, at which matplotlib lifts the pen."""
    parted = list(values)
    for position in reversed(trend.breaks):
        parted.insert(position, math.nan)
    return parted


def _series(trend: Trend, key: str) -> list[float]:
    return [diagnosis.scalars().get(key, math.nan) for diagnosis in trend.diagnoses]


def _draw_layers(axes: Any, trend: _Course, figure: str, layers: list[str]) -> dict[str, Any]:
    title, code = _LAYER_PANELS[figure]
    axes.set_title(title)
    lines = {}
    for number, name in enumerate(layers):
        values = _series(trend, f"{figure}/{name}")
        style = "o-" if number < 10 else "s--"
        # Red is kept for findings.
        colour = ("C0", "C1", "C2", "C4", "C9", "C5", "C6", "C8", "C7", "navy")[number % 10]
        points = (_along_runs(trend, x) for x in (_places(trend), values))
        (lines[name],) = axes.plot(*points, style, color=colour, linewidth=1.4)
        # Earlier layers are larger, so that they show behind later ones with the same value.
        lines[name].set_markersize(6 - 3 * number / max(len(layers) - 1, 1))
        for place, value, diagnosis in zip(_places(trend), values, trend.diagnoses, strict=True):
            if any((found.code, found.layer) == (code, name) for found in diagnosis.findings):
                axes.plot(place, value, "o", markersize=11, color=_ALARM, fillstyle="none")
    return lines


def _draw_policy(axes: Any, trend: _Course, key: str) -> None:
    axes.set_title(_POLICY_PANELS[key])
    places = _along_runs(trend, _places(trend))
    axes.plot(places, _along_runs(trend, _series(trend, key)), "o-", color=_INK, linewidth=1.4)
    if key == "policy/entropy":
        # With zero on the axis, a change in the sixth digit does not look like a trend.
        axes.axhline(0, color="0.8", linewidth=0.6)
    if key == "value/mean":
        ends = [_along_runs(trend, _series(trend, f"value/{end}")) for end in ("min", "max")]
        axes.fill_between(places, *ends, color=_INK, alpha=0.15, linewidth=0)
        if not trend.steps:
            # A model that stands alone has no band.
            axes.vlines(places, *ends, color=_INK, alpha=0.3)


def _draw_findings(axes: Any, trend: Trend) -> None:
    axes.set_title("Findings")
    found = [{finding.code for finding in diagnosis.findings} for diagnosis in trend.diagnoses]
    codes = list(dict.fromkeys(x.code for diagnosis in trend.diagnoses for x in diagnosis.findings))
    for row, code in enumerate(codes):
        places = [place for place, own in zip(_places(trend), found, strict=True) if code in own]
        axes.plot(places, [row] * len(places), "o", markersize=6, color=_ALARM)
        axes.text(0.02, row - 0.2, code, transform=axes.get_yaxis_transform(), color=_INK)
    if not codes:
        axes.text(0.5, 0.5, "none", transform=axes.transAxes, ha="center", color="0.4")
    axes.set(yticks=[], ylim=(max(len(codes), 1) - 0.5, -0.7))
    axes.spines.left.set_visible(False)


def _scale(axes: Any, trend: Trend, figure: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    places = _places(trend)
    margin = 0.05 * (places[-1] - places[0]) or 0.5
    axes.set_xlim(places[0] - margin, places[-1] + margin)
    if trend.steps:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        every = math.ceil(len(places) / 8)
        labels = [str(n + 1) for n in places] if _numbered(trend) else trend.labels
        axes.set_xticks(places[::every], list(map(printable, labels[::every])))
    if figure in _SHARES:
        axes.set_ylim(-0.04, 1.06)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif figure in _COUNTS or figure == "weight_norm":
        top = max(axes.get_ylim()[1], 1.05)
        axes.set_ylim(-0.06 * top, top)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=figure in _COUNTS, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25, linewidth=0.6)
