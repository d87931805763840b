"""What `rlzoo fit` prints."""

import re
import shlex

from rlzoo.analysis.fit.largest import Fit
from rlzoo.catalog.budgets import Budget
from rlzoo.cli.output import Column, Output, bound_text, value_text
from rlzoo.text import duration_text


def show_fit(out: Output, fit: Fit, budget: Budget, *, own_spaces: bool) -> None:
    """With `own_spaces`, the command that it prints cannot rely on the model's default spaces."""
    out.facts({"model": fit.model, "obs": fit.obs, "act": fit.act})
    out.line()
    rows = [[key, value_text(x), value_text(fit.options[key])] for key, x in fit.varied.items()]
    out.table([Column("option"), Column("from", wraps=True), Column("to", wraps=True)], rows)
    out.line()
    to_act = " for inference" * fit.inference_only
    facts = {
        "scale": f"{fit.scale:.3g}",
        "parameters": f"{bound_text(fit.bounds, 'params.total')}{fit.params:,}{to_act}",
        "MACs": f"{bound_text(fit.bounds, 'macs.total')}{fit.macs:,}{to_act}",
    }
    if fit.latency_s is not None:
        facts["latency"] = f"{duration_text(fit.latency_s)} for one action, on {fit.backend}"
    # Rounded down, so that only the whole budget shows as 100%.
    share = int(1000 * getattr(fit, budget.figure) / budget.most) / 1000
    out.facts(facts | {"budget": f"{budget.text(budget.most)}, of which it takes {share:.1%}"})
    for note in fit.notes:
        out.paragraph(note, "- ")
    spaces = ["--obs", fit.obs, "--act", fit.act] * own_spaces
    lean = ["--inference-only"] * fit.inference_only
    out.heading("As flags")
    out.line(" ".join(map(_quoted, ["rlzoo", "inspect", fit.model, *spaces, *lean, *fit.flags])))
    out.heading("In a zoo.toml")
    for line in fit.toml.splitlines():
        out.line(line)


def _quoted(word: str) -> str:
    """shlex alone would spell each quote around a Dict's keys in five characters."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
