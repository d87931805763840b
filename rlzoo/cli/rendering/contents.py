"""What `inspect` prints for a file whose network cannot be rebuilt."""

from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.findings.weights import NON_FINITE, spoilt_tensors
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.cli.output import Column, Output, shape_text
from rlzoo.cli.rendering.summary import show_remarks
from rlzoo.spaces.describe import describe


def show_contents(out: Output, checkpoint: Checkpoint) -> None:
    spaces = {"obs": checkpoint.obs_space, "act": checkpoint.act_space}
    texts = {key: None if space is None else describe(space) for key, space in spaces.items()}
    tensors = [
        {
            "name": name,
            "shape": list(x.shape),
            "dtype": str(x.dtype).removeprefix("torch."),
            "values": x.numel(),
        }
        for name, x in checkpoint.tensors.items()
    ]
    notes = [
        f"It cannot be rebuilt exactly: {checkpoint.obstacle}.",
        checkpoint.count_note,
        *checkpoint.notes,
    ]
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
        out.json(document | {"tensors": tensors, "obstacle": checkpoint.obstacle})
        return
    known = {key: text for key, text in texts.items() if text}
    out.facts({"file": str(checkpoint.path), "from": checkpoint.source, **known})
    out.line()
    rows = [[name, shape_text(x.shape), f"{x.numel():,}"] for name, x in checkpoint.tensors.items()]
    out.table([Column("tensor"), Column("shape"), Column("values", right=True)], rows)
    out.line()
    out.facts({"parameters": f"{checkpoint.params:,}"})
    show_remarks(out, notes, findings)
