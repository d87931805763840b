"""What `rlzoo shrink` prints."""

from rlzoo.cli.output import Column, Output, value_text
from rlzoo.cli.rendering.robot import show_robot_tasks
from rlzoo.compression.goal import Goal
from rlzoo.compression.offline import LogError
from rlzoo.compression.record import Figures, Shrunk
from rlzoo.evaluation.report import return_format
from rlzoo.text import counted


def show_shrunk(out: Output, result: Shrunk, goal: Goal, env: str | None) -> None:
    widths = ", ".join(f"{key}={value_text(result.options[key])}" for key in result.sized)
    facts = {
        "teacher": result.teacher.model,
        "student": f"{result.student.model}({widths}) in {result.dtype}",
        "trained": counted(result.rounds, "round"),
        "files": ", ".join(result.paths),
    }
    if goal.limit and result.latency_s:
        reached, most = map(goal.limit.text, (result.latency_s, goal.limit.most))
        facts["latency"] = f"{reached}, for a limit of {most}"
    if result.seeds:
        seeds = f"seeds {result.seeds[0]} to {result.seeds[-1]}"
        facts["played"] = f"{env}, {counted(len(result.seeds), 'episode')}, {seeds}"
        if result.max_steps:
            facts["played"] += f", of at most {counted(result.max_steps, 'step')}"
    out.facts(facts)
    if result.tried:
        out.heading("Sizes that were tried, on other seeds")
        _show_figures(out, result, [("", each) for each in result.tried])
    out.line()
    rows = [("teacher", result.teacher), (result.judged or "student", result.student)]
    if result.random_mean is not None:
        rows.append(("random", Figures("", 0, None, result.random_mean)))
    _show_figures(out, result, rows)
    show_robot_tasks(out, result.model.training_env.run.robot)
    out.line()
    if result.interrupted:
        out.paragraph("Interrupted, so this is the best student so far.", style="yellow")
    if result.flash_is_estimate:
        out.paragraph(
            "The student's flash is an upper estimate, since arm-none-eabi-gcc is missing."
        )
    if result.held_out:
        out.paragraph(_error_text(result.held_out))
    if result.passed is not False:
        out.paragraph(_verdict(result, goal), style="bold")


def shortfall(result: Shrunk) -> str:
    """For a student that does not keep the share that was asked for."""
    kept = "no share that could be measured" if result.kept is None else _share(result.kept)
    return (
        f"the student keeps {kept}, which falls short of {100 * (result.keep or 0):g}%. Its files "
        "are there to look at. Give it more --seconds, or a larger budget."
    )


def _show_figures(out: Output, result: Shrunk, rows: list[tuple[str, Figures]]) -> None:
    number = return_format([figures.mean or 0 for _, figures in rows])
    cells = {
        "": [name for name, _ in rows],
        "parameters": [f"{x.params:,}" if x.params else "" for _, x in rows],
        "flash": [f"{x.flash_bytes:,} B" if x.flash_bytes else "" for _, x in rows],
        "return": [number(x.mean) for _, x in rows],
        "95% interval": [" to ".join(map(number, x.interval or ())) for _, x in rows],
        "keeps": ["" if x.kept is None else _share(x.kept) for _, x in rows],
    }
    shown = {name: column for name, column in cells.items() if any(column)}
    columns = [Column(name, right=bool(name)) for name in shown]
    out.table(columns, list(zip(*shown.values(), strict=True)))


def _verdict(result: Shrunk, goal: Goal) -> str:
    if result.held_out:
        return "No return was measured: a small error on a log can still grow in a closed loop."
    if result.student.mean is None:
        return "No return was measured. `rlzoo eval` gives it."
    if result.kept is None:
        return "The teacher plays no better than at random, so there is no share to keep."
    interval = (
        f" ({' to '.join(map(_share, result.kept_interval))})" if result.kept_interval else ""
    )
    size = f"with {result.student.params:,} parameters"
    if result.student.flash_bytes and not (goal.limit and goal.limit.figure == "params"):
        size = f"in {result.student.flash_bytes:,} B"
    return f"{result.judged or 'The student'} keeps {_share(result.kept)}{interval} {size}."


def _error_text(error: LogError) -> str:
    parts = []
    if error.agreement is not None:
        parts.append(f"makes {error.agreement:.1%} of the teacher's choices")
    if error.rms_error is not None:
        parts.append(
            f"is off by {error.rms_error:.2g} (root mean square; {error.relative_error:.1%} of the "
            f"actions' spread), and by {error.max_error:.2g} at most"
        )
    steps = counted(error.steps, "step")
    return f"On the last {steps} of the log, held out, the student {' and '.join(parts)}."


def _share(share: float) -> str:
    """Rounded down, so that a share that falls short never looks as if it were met."""
    return f"{share * 1000 // 1 / 10:z.1f}%"
