"""Return against size, for the teacher and the students."""

import warnings
from pathlib import Path
from typing import Any

from rlzoo.compression.record import Figures, Shrunk
from rlzoo.evaluation.plots import COLOURS, STYLE, add_legend, save_titled, tick_text
from rlzoo.text import counted, printable, size_text


def save_plot(result: Shrunk, env: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    by_flash = all(each.flash_bytes for each in (result.student, *result.tried))
    teacher, random = result.teacher.mean, result.random_mean
    assert teacher is not None and random is not None

    def draw(points: list[Figures], style: str, colour: str, label: str) -> None:
        sizes = [each.flash_bytes if by_flash else each.params for each in points]
        axes.plot(sizes, [x.mean for x in points], style, color=colour, ms=6, lw=1.3, label=label)
        for size, each in zip(sizes, points, strict=True):
            if each.interval:
                axes.vlines(size, *each.interval, color=colour, linewidth=1.3)

    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((6.4, 3.8), layout="constrained")
        axes: Any = figure.add_subplot(xscale="log")
        if result.tried:
            draw(result.tried, ".-", COLOURS[5], "tried, on other seeds")
        draw([result.student], "D", COLOURS[0], printable(Path(result.judged or "student").name))
        draw([result.teacher], "s", COLOURS[1], "teacher")
        if result.keep:
            wanted = random + result.keep * (teacher - random)
            axes.axhline(wanted, color="0.3", ls="--", lw=0.9, label=f"{100 * result.keep:g}%")
        axes.axhline(random, color="0.6", ls=":", lw=1.1, label="random policy")
        axes.xaxis.set_major_locator(LogLocator(2, numticks=10) if by_flash else LogLocator())
        axes.xaxis.set_minor_locator(NullLocator())
        size_tick = FuncFormatter(lambda size, _: size_text(size).replace(".0 ", " "))
        axes.xaxis.set_major_formatter(size_tick if by_flash else FuncFormatter(tick_text))
        axes.yaxis.set_major_formatter(FuncFormatter(tick_text))
        axes.set(xlabel="flash" if by_flash else "parameters", ylabel="return", axisbelow=True)
        axes.grid(alpha=0.25, linewidth=0.6)
        subtitle = f"mean and 95% interval of {counted(len(result.seeds), 'episode')}"
        add_legend(axes)
        save_titled(axes, env, subtitle, path)
