"""What `rlzoo info` prints."""

from typing import Any

from rlzoo.catalog.options.listing import OptionInfo
from rlzoo.cli.output import Cell, Column, Output, value_text


def show_info(
    out: Output,
    facts: dict[str, str],
    options: list[OptionInfo],
    conditional: dict[str, dict[str, Any]],
) -> None:
    out.facts({name: value for name, value in facts.items() if value})
    for when, changed in conditional.items():
        settings = " ".join(f"{key}={value_text(value)}" for key, value in changed.items())
        out.line()
        out.paragraph(f"{when.replace('_', ' an ').capitalize()} in the observation: {settings}")
    if not options:
        out.line()
        out.paragraph("Its options are the keyword arguments of its factory: --set KEY=VALUE.")
        return
    out.line()
    out.paragraph("Change one with --set KEY=VALUE. * marks a value that this model chooses.")
    sizes = [option for option in options if option.is_size]
    if sizes:
        out.heading("Sizes")
        _show_options(out, sizes)
    out.heading("Other options" if sizes else "Options")
    _show_options(out, [option for option in options if option not in sizes])


def _show_options(out: Output, options: list[OptionInfo]) -> None:
    rows: list[list[Cell]] = [
        [
            (f"{'*' if option.chosen else ' '} {option.key}", "cyan" if option.chosen else ""),
            value_text(option.value).replace("],[", "], ["),
            " ".join(filter(None, [option.description, option.allowed and f"({option.allowed})"])),
        ]
        for option in options
    ]
    out.table([Column("  key"), Column("value", wraps=True), Column("meaning", wraps=True)], rows)
