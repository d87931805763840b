"""Throughput against batch size: a panel for each model and mode."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlzoo.bench.conclusions import crossover
from rlzoo.bench.results import MODES, Result, Run
from rlzoo.errors import RlzooError, require_extra
from rlzoo.files import atomic_write, require_writable
from rlzoo.text import counted

_FORMATS = (".png", ".svg")
_TITLES = {"act": "acting", "forward": "forward", "train": "forward and backward"}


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
    colours = {label: f"C{n % 10}" for n, label in enumerate(dict.fromkeys(map(_label, results)))}
    # Names are the user's text: a $ in one starts no formula, and a missing glyph is no warning.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        figure = Figure((max(3.8 * len(modes), 5), 3 * len(models) + 0.4), layout="constrained")
        panels = figure.subplots(len(models), len(modes), squeeze=False, sharey="row")
        for row, model in zip(panels, models, strict=True):
            row[0].set_ylabel("samples per second")
            for axes, mode in zip(row, modes, strict=True):
                _draw(axes, results, model, mode, colours)
        facts = run.environment
        figure.suptitle(", ".join([facts["cpu"], *facts["gpus"][:1], f"torch {facts['torch']}"]))
        with atomic_write(path) as scratch:
            figure.savefig(scratch, dpi=130)


def _label(result: Result) -> str:
    parts = [result.device, result.backend, *([] if result.dtype == "float32" else [result.dtype])]
    threads = f", {counted(result.threads, 'thread')}" if result.device == "cpu" else ""
    return " ".join(parts) + threads


def _draw(axes: Any, results: list[Result], model: str, mode: str, colours: dict[str, str]) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    lines = defaultdict(list)
    for result in results:
        if (result.model, result.mode) == (model, mode):
            lines[_label(result)].append((result.batch, result.samples_per_s))
    axes.set(title=f"{model}: {_TITLES[mode]}", xlabel="batch size", xscale="log", yscale="log")
    for label, points in lines.items():
        axes.plot(
            *zip(*sorted(points), strict=True),
            "o-",
            markersize=4,
            color=colours[label],
            label=label,
        )
    if (found := crossover(results, model, mode)) and found.batch is not None:
        axes.axvline(
            found.batch, color="0.3", linestyle="--", label=f"{found.gpu} wins from {found.batch:,}"
        )
    batches = sorted({batch for points in lines.values() for batch, _ in points})
    axes.set_xticks(batches, [f"{batch:,}" for batch in batches])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    if lines:
        axes.legend(fontsize=8, frameon=False)
