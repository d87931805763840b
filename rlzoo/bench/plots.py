"""Throughput against batch size, with a panel for each mode. Several models share the axes."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlzoo.bench.conclusions import crossover
from rlzoo.bench.ranking import fastest_ways, seconds_of
from rlzoo.bench.results import MODES, Result, Run
from rlzoo.errors import RlzooError, require_extra
from rlzoo.files import atomic_write, require_writable
from rlzoo.text import counted, duration_text, printable

_FORMATS = (".png", ".svg")
_TITLES = {"act": "acting", "forward": "forward", "train": "forward and backward"}
_MARKS = ("o-", "s--", "^:", "D-.", "v-", "x--")
_LONGEST_NAME = 40


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise RlzooError(f"cannot plot to {path}: the name must end in {' or '.join(_FORMATS)}.")
    require_extra("plot", "--plot", "matplotlib")
    require_writable(path)


def save_plot(run: Run, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results = [result for result in run.results if result.measured]
    models = list(dict.fromkeys(result.model for result in results))
    modes = [mode for mode in MODES if any(result.mode == mode for result in results)]
    # Names are the user's text: a $ in one starts no formula, and a missing glyph is no warning.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        figure = Figure((max(3.8 * len(modes), 6), 3.6), layout="constrained")
        if len(models) == 1:
            _draw_ways(figure, results, modes)
        elif len({result.batch for result in results}) == 1:
            _draw_bars(figure, fastest_ways(results), modes)
        else:
            _draw_models(figure, fastest_ways(results), modes)
        facts = run.environment
        figure.suptitle(", ".join([facts["cpu"], *facts["gpus"][:1], f"torch {facts['torch']}"]))
        with atomic_write(path) as scratch:
            figure.savefig(scratch, dpi=130)


def _draw_ways(figure: Any, results: list[Result], modes: list[str]) -> None:
    """One model, with a line for each device, back end, dtype and thread count."""
    model, styles = results[0].model, _styles(map(_way, results))
    for axes, mode in zip(_panels(figure, modes), modes, strict=True):
        axes.set_title(f"{_name(model)}: {_TITLES[mode]}")
        _draw_lines(axes, [r for r in results if r.mode == mode], _way, styles)
        if (found := crossover(results, model, mode)) and found.batch is not None:
            label = f"{found.gpu} wins from {found.batch:,}"
            axes.axvline(found.batch, color="0.3", linestyle="--", label=label)
        axes.legend(fontsize=8, frameon=False)


def _draw_models(figure: Any, results: list[Result], modes: list[str]) -> None:
    label = _model_labels(results)
    styles = _styles(map(label, results))
    lines: dict[str, Any] = {}
    panels = _panels(figure, modes)
    panels[0].set_ylabel("samples per second, on the fastest back end")
    for axes, mode in zip(panels, modes, strict=True):
        axes.set_title(_TITLES[mode])
        lines |= _draw_lines(axes, [r for r in results if r.mode == mode], label, styles)
    # In inches: a line and its gaps, and then the letters.
    columns = max(int(figure.get_figwidth() / (0.65 + 0.075 * max(map(len, lines)))), 1)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(lines) / columns))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)


def _draw_bars(figure: Any, results: list[Result], modes: list[str]) -> None:
    """At one batch size a line would be a point, so each model gets a bar."""
    label = _model_labels(results)
    in_order = sorted(results, key=lambda r: (modes.index(r.mode), seconds_of(r)))
    names = list(dict.fromkeys(map(label, in_order)))
    figure.set_figheight(1.3 + 0.3 * len(names))
    figure.set_figwidth(figure.get_figwidth() + 0.075 * max(map(len, names)))
    panels = figure.subplots(1, len(modes), squeeze=False, sharey=True)[0]
    for axes, mode in zip(panels, modes, strict=True):
        own = [result for result in in_order if result.mode == mode]
        bars = axes.barh([names.index(label(r)) for r in own], list(map(seconds_of, own)), 0.6)
        texts = [f"{duration_text(seconds_of(r))}, {r.chosen_backend or r.backend}" for r in own]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
        axes.set(title=f"{_TITLES[mode]} at batch {own[0].batch:,}", xlabel="time for a call")
        axes.set(xlim=(0, 1.5 * seconds_of(own[-1])), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()


def _panels(figure: Any, modes: list[str]) -> Any:
    panels = figure.subplots(1, len(modes), squeeze=False, sharey=True)[0]
    panels[0].set_ylabel("samples per second")
    return panels


def _draw_lines(
    axes: Any, results: list[Result], label: Callable[[Result], str], styles: dict[str, str]
) -> dict[str, Any]:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    axes.set(xlabel="batch size", xscale="log", yscale="log")
    lines = {}
    for name in dict.fromkeys(map(label, results)):
        points = sorted((r.batch, r.samples_per_s) for r in results if label(r) == name)
        (lines[name],) = axes.plot(*zip(*points, strict=True), styles[name], ms=4, label=name)
    batches = sorted({result.batch for result in results})
    axes.set_xticks(batches, [f"{batch:,}" for batch in batches])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    return lines


def _styles(labels: Iterable[str]) -> dict[str, str]:
    """Ten colours, and then the same ones with other markers."""
    styles = (f"{marks}C{colour}" for marks in _MARKS for colour in range(10))
    return dict(zip(dict.fromkeys(labels), itertools.cycle(styles)))


def _way(result: Result) -> str:
    parts = [result.device, result.backend, *([] if result.dtype == "float32" else [result.dtype])]
    threads = f", {counted(result.threads, 'thread')}" if result.device == "cpu" else ""
    return " ".join(parts) + threads


def _model_labels(results: list[Result]) -> Callable[[Result], str]:
    """A row's model, with its device and its dtype if there are several."""
    models = {result.model for result in results}
    names = {model: _name(model) for model in models}
    if len(set(names.values())) < len(models):
        names = {model: printable(model) for model in models}
    varying = [key for key in ("device", "dtype") if len({getattr(r, key) for r in results}) > 1]
    return lambda r: ", ".join([names[r.model], *(getattr(r, key) for key in varying)])


def _name(model: str) -> str:
    """The end of a long path is what tells it from others."""
    return printable(model if len(model) <= _LONGEST_NAME else f"…{model[-_LONGEST_NAME:]}")
