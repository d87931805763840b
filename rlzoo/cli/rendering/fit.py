"""What `rlzoo fit` prints."""

import re
import shlex
from collections.abc import Mapping

from rlzoo.analysis.fit.largest import Fit
from rlzoo.catalog.budgets import Budget
from rlzoo.cli.output import Column, Output, bound_text, value_text
from rlzoo.text import duration_text


def show_fit(out: Output, fit: Fit, budget: Budget, *, own_spaces: bool) -> None:
    """With `own_spaces`, the command that it prints cannot rely on the model's default spaces."""
    out.facts({"model": fit.model, "obs": fit.obs, "act": fit.act})
    out.line()
    rows = [
        [key, value_text(start), value_text(fit.options[key])]
        for key, start in fit.varied.items()
        if fit.options.get(key, start) != start
    ]
    if rows:
        out.table([Column("option"), Column("from", wraps=True), Column("to", wraps=True)], rows)
        out.line()
    to_act = " for inference" if fit.inference_only else ""
    facts = {
        "scale": f"{fit.scale:.3g}",
        "parameters": f"{bound_text(fit.bounds, 'params.total')}{fit.params:,}{to_act}",
        "MACs": f"{bound_text(fit.bounds, 'macs.total')}{fit.macs:,}{to_act}",
    }
    if fit.latency_s is not None:
        facts["latency"] = f"{duration_text(fit.latency_s)} for one action, on {fit.backend}"
    share = _share(fit, budget)
    out.facts(facts | {"budget": f"{budget.text(budget.most)}, of which it takes {share}"})
    for note in fit.notes:
        out.paragraph(note, "- ")
    spaces = ["--obs", fit.obs, "--act", fit.act] if own_spaces else []
    lean = ["--inference-only"] if fit.inference_only else []
    out.heading("As flags")
    out.line(" ".join(map(_quoted, ["rlzoo", "inspect", fit.model, *spaces, *lean, *fit.flags])))
    out.heading("In a zoo.toml")
    for line in fit.toml.splitlines():
        out.line(line)


def show_fits(out: Output, fits: Mapping[str, Fit], budget: Budget) -> None:
    """Several versions side by side, under the names that were typed."""
    facts = {"budget": budget.text(budget.most)}
    if all(fit.inference_only for fit in fits.values()):
        facts["budget"] += " for inference"
    spaces = {role: {getattr(fit, role) for fit in fits.values()} for role in ("obs", "act")}
    for role, found in spaces.items():
        facts[role] = (
            min(found) if len(found) == 1 else f"differs; --{role} or --env gives all the same"
        )
    out.facts(facts)
    out.line()
    rows = [[name, *_figures(fit, budget).values()] for name, fit in fits.items()]
    headers = _figures(next(iter(fits.values())), budget)
    out.table([Column("model"), *(Column(header, right=True) for header in headers)], rows)
    for name, fit in fits.items():
        out.heading(name)
        own = {role: getattr(fit, role) for role, found in spaces.items() if len(found) > 1}
        own |= {key: value_text(value) for key, value in fit.options.items()}
        if own:
            out.facts({f"  {key}": text for key, text in own.items()})
        if not fit.options:
            out.paragraph(f"It is {fit.model} with its own options.", "  ")
        for note in fit.notes:
            out.paragraph(note, "  - ")


def _figures(fit: Fit, budget: Budget) -> dict[str, str]:
    figures = {
        "parameters": f"{bound_text(fit.bounds, 'params.total')}{fit.params:,}",
        "MACs": f"{bound_text(fit.bounds, 'macs.total')}{fit.macs:,}",
    }
    if fit.latency_s is not None:
        figures |= {"latency": duration_text(fit.latency_s), "back end": str(fit.backend)}
    return figures | {"of budget": _share(fit, budget), "scale": f"{fit.scale:.3g}"}


def _share(fit: Fit, budget: Budget) -> str:
    # Rounded down, so that only the whole budget shows as 100%.
    return f"{int(1000 * getattr(fit, budget.figure) / budget.most) / 1000:.1%}"


def _quoted(word: str) -> str:
    """shlex alone would spell each quote around a Dict's keys in five characters."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
