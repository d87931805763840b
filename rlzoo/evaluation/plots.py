"""Evaluations on one pair of axes: each model's episodes, a learning curve, or a sweep."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlzoo.errors import require_extra
from rlzoo.evaluation.curves import short_names
from rlzoo.evaluation.perturbations import perturbation_text
from rlzoo.evaluation.results import Evaluation
from rlzoo.files import atomic_write, require_suffix, require_writable
from rlzoo.text import counted, printable

STYLE: Any = {
    # Names are the user's text: a $ in one starts no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 3.5,
}
_FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES = ("-", "--", ":", "-.")
_AXIS_NAMES = {
    "delay": "action delay (steps)",
    "repeat": "chance that the last action is held",
    "obs-noise": "observation noise (std, in units of each entry's spread)",
    "action-noise": "action noise (std, in units of each entry's range)",
}


def check_destination(path: Path) -> None:
    require_suffix(path, _FORMATS, "plot")
    require_extra("plot", "--plot", "matplotlib")
    require_writable(path)


def save_plot(
    results: Sequence[Evaluation], env: str, steps: Mapping[str, int] | None, path: Path
) -> None:
    """`steps` has each model's place on a learning curve, if they form one."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    names = short_names([result.model for result in results])
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((6.4, 3.8), layout="constrained")
        axes: Any = figure.add_subplot()
        if steps:
            shown, return_axis = _draw_curve(axes, results, steps), axes.yaxis
        elif swept := _swept_kind(results):
            shown, return_axis = _draw_sweep(axes, results, names, swept), axes.yaxis
        else:
            figure.set_figheight(1.25 + 0.55 * len(results))
            shown, return_axis = _draw_episodes(axes, results, names), axes.xaxis
        return_axis.set_label_text("return")
        return_axis.set_major_formatter(FuncFormatter(tick_text))
        return_axis.grid(alpha=0.25, linewidth=0.6)
        axes.set_axisbelow(True)
        episodes = counted(max(len(result.episodes) for result in results), "episode")
        save_titled(axes, env, shown.format(episodes), path)


def save_titled(axes: Any, title: str, subtitle: str, path: Path) -> None:
    axes.set_title(printable(title), fontweight="bold", pad=18)
    axes.annotate(subtitle, (0, 1), (0, 5), "axes fraction", "offset points", color="0.4")
    with atomic_write(path) as scratch:
        axes.figure.savefig(scratch, dpi=200)


def tick_text(value: float, position: int) -> str:
    return f"{value:z,.8g}".replace("-", "\N{MINUS SIGN}")


def _swept_kind(results: Sequence[Evaluation]) -> str | None:
    """The kind of perturbation that takes the most values, if any takes several."""
    perturbations = [result.perturbation or {} for result in results]
    counts = {kind: len({each[kind] for each in perturbations}) for kind in perturbations[0]}
    return max((kind for kind in counts if counts[kind] > 1), key=counts.__getitem__, default=None)


def _draw_episodes(axes: Any, results: Sequence[Evaluation], names: Mapping[str, str]) -> str:
    """Like the next two, it returns its subtitle, with {} for the episodes."""
    for row, result in enumerate(results):
        colour = COLOURS[row % len(COLOURS)]
        # The golden ratio spreads the dots evenly, and gives a seed the same height in every row.
        heights = row - 0.05 - 0.3 * (np.array(result.seeds) * 0.618 % 1)
        alpha = float(np.clip(4 / np.sqrt(len(heights)), 0.1, 0.55))
        axes.scatter(result.returns, heights, 14, colour, alpha=alpha, linewidths=0)
        if result.interval:
            axes.plot(result.interval, [row + 0.14] * 2, color=colour, linewidth=2.2)
        axes.plot(result.mean, row + 0.14, "D", color=colour, markersize=6.5, markeredgecolor="w")
    labels = [f"{names[x.model]}\n{perturbation_text(x.perturbation)}".strip() for x in results]
    axes.set_yticks(np.arange(len(results)) - 0.08, labels)
    axes.set_ylim(len(results) - 0.5, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)
    return "dots: {}; diamond and bar: mean and 95% interval"


def _draw_sweep(
    axes: Any, results: Sequence[Evaluation], names: Mapping[str, str], swept: str
) -> str:
    lines: dict[tuple[str, str], list[tuple[float, Evaluation]]] = {}
    for result in results:
        others = dict(result.perturbation or {})
        value = others.pop(swept)
        lines.setdefault((result.model, perturbation_text(others)), []).append((value, result))
    models, settings = (list(dict.fromkeys(part)) for part in zip(*lines, strict=True))
    for number, ((model, setting), points) in enumerate(lines.items()):
        has_both = len(models) > 1 and len(settings) > 1
        colour = COLOURS[(models.index(model) if has_both else number) % len(COLOURS)]
        line = _LINES[settings.index(setting) % len(_LINES)] if has_both else "-"
        label = ", ".join(filter(None, [names[model], setting]))
        _draw_line(axes, points, label, colour, line)
    values = sorted({value for points in lines.values() for value, _ in points})
    if np.diff(values).min() > np.ptp(values) / 14:
        axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.set_xlabel(_AXIS_NAMES[swept])
    # Without zero on the axis, a loss of a hundredth would look like a collapse.
    axes.update_datalim([(values[0], 0)])
    add_legend(axes)
    return "mean and 95% interval of {}"


def _draw_curve(axes: Any, results: Sequence[Evaluation], steps: Mapping[str, int]) -> str:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    lines: dict[str, list[tuple[float, Evaluation]]] = {}
    for result in results:
        point = steps[result.model], result
        lines.setdefault(perturbation_text(result.perturbation), []).append(point)
    for number, (setting, points) in enumerate(lines.items()):
        _draw_line(axes, points, setting or "evaluation", COLOURS[number % len(COLOURS)], "-")
    points = sorted(next(iter(lines.values())), key=lambda point: point[0])
    trained = [(step, x.training_return) for step, x in points if x.training_return is not None]
    if len(trained) > 1:
        axes.plot(*zip(*trained, strict=True), "--", color="0.5", lw=1.2, label="during training")
    step, best = max(reversed(points), key=lambda point: point[1].mean)
    label = f"best: {printable(Path(best.model).name)}"
    axes.plot(step, best.mean, "o", ms=11, mew=1.4, color="0.15", fillstyle="none", label=label)
    are_steps = all(result.training_steps for result in results)
    axes.set_xlabel("training steps" if are_steps else "checkpoint")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(axes)
    return "mean and 95% interval of {}"


def _draw_line(
    axes: Any, points: list[tuple[float, Evaluation]], label: str, colour: str, line: str
) -> None:
    places, results = zip(*sorted(points, key=lambda point: point[0]), strict=True)
    means = [result.mean for result in results]
    axes.plot(places, means, line, marker="o", ms=4.5, color=colour, linewidth=1.6, label=label)
    low, high = zip(*(x.interval or (x.mean, x.mean) for x in results), strict=True)
    axes.fill_between(places, low, high, color=colour, alpha=0.16, linewidth=0)


def add_legend(axes: Any) -> None:
    """Below the axes, where it covers no line. Labels are passed, or a leading _ would hide one."""
    lines, figure = axes.get_lines(), axes.figure
    labels = [line.get_label() for line in lines]
    columns = max(min(90 // (8 + max(map(len, labels))), len(labels)), 1)
    if sum(8 + len(label) for label in labels) <= 90:
        columns = len(labels)
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // columns))
