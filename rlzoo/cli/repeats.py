"""Warnings for what a command line says twice. The last value wins, and the user hears of it."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperOption

from rlzoo.cli.output import Output
from rlzoo.errors import shorten


def warn_if_repeated(out: Output, what: str, values: Iterable[str], advice: str = "") -> None:
    *earlier, last = values
    if losers := [shorten(value) for value in dict.fromkeys(earlier) if value != last]:
        out.warn(
            f"{what} is given more than once. The last wins: {shorten(last)}, "
            f"not {' or '.join(losers)}.{advice}"
        )


class RepeatAwareCommand(TyperCommand):
    """Typer keeps only the last value of a flag, so the line is also parsed as if all took many."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:
            return rest
        collecting = copy.copy(self)
        collecting.params = list(map(copy.copy, self.params))
        single = [p for p in collecting.params if isinstance(p, TyperOption) and not p.multiple]
        for flag in single:
            flag.multiple = True
        values, *_ = collecting.make_parser(ctx).parse_args(given)
        for flag in single:
            found = values.get(flag.name or "")
            if isinstance(found, list) and len(found) > 1:
                if flag.secondary_opts:
                    found = [(flag.opts if on else flag.secondary_opts)[0] for on in found]
                name = "/".join([flag.opts[0], *flag.secondary_opts])
                warn_if_repeated(Output(sys.stdout, as_json=False), name, map(str, found))
        return rest
