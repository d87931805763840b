"""Figures and cells as text, for tables, files and messages alike."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

# Controls, invisible formatting such as a change of direction, surrogates and line separators.
_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
# Several scripts, and emoji, are spelt with these.
_JOINERS = "\u200c\u200d"
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    # After the `\\` that ends a row, these would be its arguments.
    **{char: f"{{{char}}}" for char in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r'\texttt{"}',
}


def printable(text: str, keep: str = "") -> str:
    """The text with each character escaped that a terminal would obey, but those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in _UNPRINTABLE and char not in keep + _JOINERS
        else char
        for char in text
    )


def size_text(size: float) -> str:
    """Bytes in binary units: 3.8 MiB."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def count_text(count: int) -> str:
    """Three significant digits: 256, 4.11k, 1.81M."""
    value = float(f"{count:.3g}")
    for unit in ("", "k", "M", "G"):
        if value < 1000:
            return f"{value:g}{unit}"
        value /= 1000
    return f"{value:,g}T"


def counted(count: int, noun: str) -> str:
    """1 step, 2,000 steps."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(items: Sequence[str], most: int) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(items[:most])
    return f"{shown}, and {len(items) - most:,} more" if len(items) > most else shown


def duration_text(seconds: float) -> str:
    """Three significant digits, in a unit that suits."""
    unit, size = (
        ("µs", 1e-6) if seconds < 999.5e-6 else ("ms", 1e-3) if seconds < 0.9995 else ("s", 1)
    )
    value = seconds / size
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def markdown_cell(value: Any) -> str:
    """A value that stays one cell of plain text."""
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    text = "" if value is None else printable(" ".join(str(value).split()))
    return re.sub(r"([\\`*\[\]<>|~&$]|\b_|_\b)", r"\\\1", text)


def latex_cell(text: str) -> str:
    """Text that LaTeX prints as it is."""
    escaped = printable(" ".join(text.split())).translate(str.maketrans(_LATEX))
    # Two in a row would become one dash, or a quotation mark.
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)


def csv_cell(value: Any) -> Any:
    """A value that no spreadsheet runs as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\n")
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text
