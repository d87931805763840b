"""The Step that a file holds: deterministic, with the outputs and the names that were asked for."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RlzooError, nearest, shorten
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.step import POLICY, VALUE, Step
from rlzoo.torch_tools.tensors import Inputs, Tensors


def _probs(outputs: Inputs, dist: ActionDistribution) -> Tensor:
    parts = [piece.probs() for piece in dist.discrete]
    return torch.cat([part.reshape(*dist.scores.shape[:-1], -1) for part in parts], -1)


#: Outputs that follow from one of the model's, with the name of that one.
_DERIVED: dict[str, tuple[str, Callable[[Inputs, ActionDistribution], Tensor]]] = {
    "probs": ("logits", _probs),
    "std": ("log_std", lambda outputs, _: outputs["log_std"].exp()),
}


class FileStep(Step):
    """One bool mask stands for any mask leaves. A call takes and gives the file's names.

    `ports`, `state` and `example` keep the usual ones.
    """

    def __init__(self, model: Model, options: ExportOptions, *, expose: bool = False) -> None:
        masked, valued = options.mask or model.always_masks, VALUE in options.outputs
        super().__init__(
            model, masked=masked, mask_leaves=False, expose=expose, valued=valued, seeded=True
        )
        self.options, self.observed = options, options.observed
        actions = _actions(model)
        asked = [actions.get(name, [name]) for name in options.outputs or actions]
        self.chosen = list(dict.fromkeys(name for names in asked for name in names))
        policy = [POLICY] if expose else []
        self.results = [*self.chosen, *policy, *(pair.after for pair in self.state)]
        self.names = _names([*self.ports, *self.results], options, expose)

    def forward(self, feeds: Inputs) -> Tensors:
        return self.outward(self.usual({name: feeds[self.names[name]] for name in self.ports}))

    def usual(self, feeds: Inputs) -> Tensors:
        """A call, by the usual names."""
        results = super().forward(feeds)
        return {name: results[name] for name in self.results}

    def outward(self, tensors: Inputs) -> Tensors:
        return {self.names[name]: x for name, x in tensors.items()}

    def further(self, outputs: Inputs, dist: ActionDistribution) -> Tensors:
        found = {n: _DERIVED[n][1](outputs, dist) for n in self.chosen if n in _DERIVED}
        # Copies, since a graph cannot give one tensor under two names.
        return found | {name: outputs[name].clone() for name in self.chosen if name in outputs}


def _actions(model: Model) -> dict[str, list[str]]:
    """The outputs that a file has by default, each with the names of its leaves."""
    kinds = [CHUNK, "action"] if model.chunk_length else ["action"]
    return {kind: [leaf.key(kind) for leaf in model.layout.leaves] for kind in kinds}


def require_outputs(model: Model, lean: Model, names: tuple[str, ...]) -> None:
    """`lean` is the part of `model` that acts."""
    if not names:
        return
    own = [name for name in lean.output_ports if lean.output_ports[name].acting or name != "q"]
    offered = [
        *(name for kind, leaves in _actions(model).items() for name in (kind, *leaves)),
        *own,
        *(name for name, (source, _) in _DERIVED.items() if source in own),
        *([VALUE] if VALUE in model.output_ports else []),
    ]
    offered = list(dict.fromkeys(offered))
    for name in names:
        if name not in offered:
            raise RlzooError(
                f"{model.name} has no output {shorten(name)!r} to export.{nearest(name, offered)} "
                f"Choose from: {shorten(', '.join(offered), 300)}."
            )


def _names(ports: list[str], options: ExportOptions, expose: bool) -> dict[str, str]:
    listed = [name for name in ports if not (expose and name == POLICY)]
    for old in options.rename:
        if old not in listed:
            raise RlzooError(
                f"--rename: the file has no port {shorten(old)!r}.{nearest(old, listed)} "
                f"It has: {shorten(', '.join(listed), 300)}."
            )
    names = {name: options.rename.get(name, name) for name in listed}
    for new, count in Counter(names.values()).items():
        if count > 1:
            both = " and ".join(old for old in names if names[old] == new)
            raise RlzooError(f"--rename would give {both} the same name, {new}.")
    # The exposed policy reaches no file, so its name only has to be free.
    return {POLICY: max(names.values(), key=len) + POLICY} | names
