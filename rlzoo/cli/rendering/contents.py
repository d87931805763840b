"""What `inspect` prints for a file whose network cannot be rebuilt, or not yet."""

from dataclasses import replace
from typing import Any

from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.findings.weights import NEGATIVE_STD, NON_FINITE, spoilt_tensors
from rlzoo.analysis.summary import Summary
from rlzoo.catalog.options.listing import OptionInfo
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.cli.output import Column, Output, shape_text
from rlzoo.cli.rendering.robot import show_robot_tasks
from rlzoo.cli.rendering.summary import show_remarks
from rlzoo.spaces.describe import describe

UNKNOWN = "not in the file"


def show_contents(out: Output, checkpoint: Checkpoint) -> None:
    spaces = {"obs": checkpoint.obs_space, "act": checkpoint.act_space}
    texts = {
        key: describe(space) if space is not None and checkpoint.knows(key) else None
        for key, space in spaces.items()
    }
    error = checkpoint.rebuild_error
    obstacle = [f"It cannot be rebuilt exactly: {error}."] if error else []
    notes = [*obstacle, *needs(checkpoint), checkpoint.count_note, *checkpoint.notes]
    findings = [Finding(NON_FINITE, *fault) for fault in spoilt_tensors(checkpoint.tensors)]
    if out.as_json:
        unknown = {"total": None, "inference": None}
        params = unknown | {"total": checkpoint.params, "trainable": None}
        document: dict[str, object] = {
            "model": checkpoint.path.name,
            **texts,
            "options": {},
            "params": params,
            "macs": unknown,
        }
        document |= {"state": {}, "layers": [], "notes": notes, "findings": findings}
        out.json(document | {"robot": checkpoint.run.robot} | contents_json(checkpoint))
        return
    known = {key: text for key, text in texts.items() if text}
    out.facts({"file": str(checkpoint.path), "from": checkpoint.source, **known})
    out.line()
    rows = [[name, shape_text(x.shape), f"{x.numel():,}"] for name, x in checkpoint.tensors.items()]
    out.table([Column("tensor"), Column("shape"), Column("values", right=True)], rows)
    out.line()
    out.facts({"parameters": f"{checkpoint.params:,}"})
    show_robot_tasks(out, checkpoint.run.robot)
    show_remarks(out, notes, findings)


def contents_json(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys of a file that cannot run as it is."""
    questions = checkpoint.questions
    if not (checkpoint.rebuild_error or questions):
        return {}
    tensors = [
        {
            "name": name,
            "shape": list(x.shape),
            "dtype": str(x.dtype).removeprefix("torch."),
            "values": x.numel(),
        }
        for name, x in checkpoint.tensors.items()
    ]
    return {
        "tensors": tensors,
        "obstacle": checkpoint.rebuild_error or f"it does not say {'; '.join(map(str, questions))}",
        "questions": [question.to_dict() for question in questions],
        **{role: None for role in ("obs", "act") if not checkpoint.knows(role)},
    }


def as_in_file(summary: Summary, checkpoint: Checkpoint, inference_only: bool) -> Summary:
    """With the networks that the model leaves out counted, and nothing that is still open."""
    notes, params, bounds = list(summary.notes), summary.params, summary.bounds
    if folded := checkpoint.translation.folded if checkpoint.translation else 0:
        if folded > 0:
            notes.append(
                f"Its actor's batch norms are folded into the layers: {folded:,} parameters."
            )
        else:
            notes.append(f"The model has {-folded:,} parameters, all zeros, that the file lacks.")
        params = replace(
            params,
            total=params.total + folded,
            trainable=params.trainable + folded,
            inference=params.inference + folded,
        )
    if not inference_only:
        if checkpoint.params < sum(tensor.numel() for tensor in checkpoint.tensors.values()):
            notes.append(checkpoint.count_note)
        more = checkpoint.params - params.total
        params = replace(params, total=checkpoint.params, trainable=params.trainable + more)
        if more > 0:
            bounds = bounds | {"macs.total": "lower", "memory.weights_bytes": "lower"}
            notes.append(f"{more:,} of its parameters are in networks that are not shown.")
    summary = replace(summary, notes=notes, params=params, bounds=bounds)
    # Statistics change no layer. Any other answer may, so what rests on the stand-in is hidden.
    if all(question.key == "normalize" for question in checkpoint.questions):
        return summary
    return replace(
        summary,
        act=summary.act if checkpoint.knows("act") else UNKNOWN,
        options={},
        findings=[found for found in summary.findings if found.code in (NON_FINITE, NEGATIVE_STD)],
    )


def without_guesses(options: list[OptionInfo], checkpoint: Checkpoint) -> list[OptionInfo]:
    def is_open(key: str) -> bool:
        # One answer gives the activation of every part's hidden layers.
        is_hidden = key.endswith((".activation", ".dense_activation", ".stream_activation"))
        return not checkpoint.knows("encoder.activation" if is_hidden else key)

    return [replace(o, value=UNKNOWN, chosen=False) if is_open(o.key) else o for o in options]


def needs(checkpoint: Checkpoint) -> list[str]:
    return [question.sentence for question in checkpoint.questions]
