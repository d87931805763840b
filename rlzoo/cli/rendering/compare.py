"""What `rlzoo compare` prints."""

import itertools
from collections import Counter

from rlzoo.bench.comparison import Comparison
from rlzoo.cli.output import Cell, Column, Output
from rlzoo.text import duration_text

_STYLES = {"slower": "red", "broken": "red", "faster": "green", "mended": "green"}


def show_comparison(out: Output, comparison: Comparison) -> None:
    for name, (before, after) in comparison.differences.items():
        out.paragraph(f"{name} differs: {before} -> {after}", style="yellow")
    headers = ("thr", "batch", "old", "new", "change", "noise")
    columns = [Column("back end"), *(Column(h, right=True) for h in headers), Column("verdict")]
    for _, group in itertools.groupby(
        comparison.pairs, lambda p: p.new.key("backend", "threads", "batch")
    ):
        pairs = list(group)
        out.heading(pairs[0].new.title())
        rows: list[list[Cell]] = [
            [
                pair.new.backend,
                "/".join(dict.fromkeys(str(r.threads) for r in (pair.old, pair.new))),
                f"{pair.new.batch:,}",
                *(duration_text(r.median_s) if r.median_s else "-" for r in (pair.old, pair.new)),
                *(
                    ("", "")
                    if pair.change is None
                    else (f"{pair.change:+.1f}%", f"{pair.noise:.1f}%")
                ),
                (pair.verdict, _STYLES.get(pair.verdict, "")),
            ]
            for pair in pairs
        ]
        out.table(columns, rows)
    counts = Counter[str](pair.verdict for pair in comparison.pairs)
    counts.update(
        {
            "only in the old run": len(comparison.only_old),
            "only in the new run": len(comparison.only_new),
        }
    )
    out.line()
    out.paragraph(
        f"Rows: {', '.join(f'{n} {what}' for what, n in counts.items() if n) or 'none'}. "
        "A change counts as real only beyond the noise, which is the two runs' IQRs together."
    )
