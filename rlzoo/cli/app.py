"""The `rlzoo` command."""

from typing import Annotated

import typer

from rlzoo.cli.command import command
from rlzoo.cli.commands import (
    bench,
    check,
    compare,
    diagnose,
    diff,
    evaluate,
    export,
    fit,
    forward,
    info,
    inspect,
    listing,
    shrink,
)
from rlzoo.cli.help import Command, Commands
from rlzoo.version import __version__

app = typer.Typer(
    help="A model zoo and inspection tool for reinforcement-learning networks.",
    cls=Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for name, module in {
    "list": listing,
    "info": info,
    "inspect": inspect,
    "forward": forward,
    "bench": bench,
    "compare": compare,
    "check": check,
    "eval": evaluate,
    "diagnose": diagnose,
    "export": export,
    "diff": diff,
    "fit": fit,
    "shrink": shrink,
}.items():
    # Without a short help of its own, the list of commands cuts each sentence off.
    summary = (module.run.__doc__ or "").partition("\n")[0]
    app.command(name, cls=Command, short_help=summary)(command(module.run, name))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rlzoo {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass
