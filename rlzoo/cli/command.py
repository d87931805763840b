"""What every command gets: the shared flags, an Output, and errors turned into exit statuses."""

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import typer

from rlzoo.cli import missing_files
from rlzoo.cli.context import Context
from rlzoo.cli.flags import Common
from rlzoo.cli.output import Output
from rlzoo.cli.request import Request
from rlzoo.cli.status import CLOSED_PIPE, FAILED, WRONG_REQUEST, interrupts
from rlzoo.errors import DriftError, RlzooError, first_line, is_interrupt, is_out_of_memory
from rlzoo.files import require_writable
from rlzoo.guard.reports import telling
from rlzoo.guard.scope import guard
from rlzoo.progress import working
from rlzoo.questions import IN_PYTHON


def command(function: Callable[..., int | None], title: str) -> Callable[..., None]:
    """A Typer command from `function(context, ...)`, which returns its exit status.

    A parameter whose type is a dataclass of flags is shown to Typer as those flags.
    """
    _, *own = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)
    }
    groups["common"] = Common
    parameters = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in [*((p.name, p) for p in own), ("common", None)]
        for flag in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )
        if flag is not None
    ]

    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        common = values.pop("common")
        out = Output(sys.stdout, common.as_json)
        # Whatever a user's code or a library prints must not end up among the results.
        with _reported(out, common.debug), redirect_stdout(sys.stderr), ExitStack() as cleanup:
            cleanup.enter_context(telling(out.note))
            cleanup.enter_context(guard)
            cleanup.enter_context(working(f"rlzoo {title}"))
            if not (log := Path("MUJOCO_LOG.TXT")).exists():
                cleanup.callback(_remove_mujoco_log, log)
            context = Context(out, common, cleanup)
            _require_files(context, values)
            status = function(context, **values)
        raise typer.Exit(status or 0)

    run.__doc__ = function.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _require_files(context: Context, values: dict[str, Any]) -> None:
    """Whatever files the arguments name, before torch is imported."""
    single = [values[key] for key in ("model", "a", "b") if key in values]
    for typed in [*single, *(values.get("models") or ())]:
        Request(context, typed, values["source"]).require_files()
    missing_files.require_data(values.get("data"))
    if "spaces" in values:
        missing_files.require_code(values["spaces"].env)
    flags = values | (vars(values["files"]) if "files" in values else {})
    for given in filter(None, map(flags.get, ("save", "plot", "video"))):
        for path in given if isinstance(given, list) else [given]:
            require_writable(path)


def _remove_mujoco_log(log: Path) -> None:
    """MuJoCo writes it from C, out of the guard's sight, when a user's script loads a model."""
    if "mujoco" in sys.modules:
        with suppress(OSError):
            log.unlink()


@contextmanager
def _reported(out: Output, debug: bool) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise typer.Exit(CLOSED_PIPE) from None
    except (KeyboardInterrupt, Exception) as error:
        if debug:
            out.message(traceback.format_exc().rstrip())
        # Native code may keep no trace of an interrupt in its error. A foreseen one, such as a
        # failure to save what an interrupted run measured, must still be told.
        foreseen = isinstance(error, RlzooError | OSError) or is_out_of_memory(error)
        if is_interrupt(error) or (interrupts.received and not foreseen):
            out.message("interrupted")
            raise typer.Exit(interrupts.status) from None
        with suppress(OSError):
            out.message(explain(error), "error", "bold red")
        raise typer.Exit(FAILED if isinstance(error, DriftError) else WRONG_REQUEST) from None


def explain(error: BaseException) -> str:
    from rlzoo.blame import blame

    if isinstance(error, RlzooError):
        return "\n".join(x for x in str(error).split("\n") if not x.startswith(IN_PYTHON))
    if is_out_of_memory(error):
        return "out of memory. Use a smaller model, --batch or --seq."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'cannot write the output'}: {error.strerror}."
    return blame(error) or f"{first_line(error)}\nThis was not foreseen; --debug shows where."
