"""What the networks of a tree search share: planes in, a policy and a value out."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from rlzoo.catalog.options.families import PlaneOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.model import Model
from rlzoo.contract.validation import with_time
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.planes import Planes
from rlzoo.nn.layers.renorm import BATCH_STATISTICS, update_renorms
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class SearchModel(Model):
    """A subclass writes `evaluate`, on one axis of rows. `value` is None in an inference build."""

    reads_mask_leaves = False
    supervised = True
    value: Any

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.encoder = Planes(settings.group("encoder", PlaneOptions), context)
        self.layout.require("discrete", context.name)
        self.require_fitting_masks()
        context.note(
            f"{context.name} acts by its policy head. Its authors act by a tree search over this "
            "network, which rlzoo does not run."
        )
        context.note(BATCH_STATISTICS.format("a batch norm"))

    def evaluate(self, planes: Tensor, only: Collection[str], inputs: Inputs) -> Tensors:
        """[N, channels, height, width] -> at least those outputs, [N, ...] each."""
        raise NotImplementedError

    def usual_outputs(self, inputs: Inputs) -> Collection[str]:
        """What a call gives for these inputs if it names no output."""
        return ("logits", "value") if self.value else ("logits",)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self.compute_only(self.usual_outputs(inputs), inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        board = self.encoder.leaves[0]
        leading = inputs[board.key("obs")].shape[: -len(board.shape)]
        outputs = unflattened(self.evaluate(self.encoder(inputs), only, inputs), leading)
        if "logits" in outputs:
            logits = at_least_float32(outputs["logits"])
            outputs["logits"] = self.layout.masked(logits, self.action_mask(inputs))
        return outputs, {}

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        return self.encoder.keys

    def update_statistics(self, inputs: Inputs) -> None:
        super().update_statistics(inputs)
        steps = with_time(self.input_ports, inputs)
        update_renorms(self, lambda: self.pass_for_statistics(steps))

    def pass_for_statistics(self, inputs: Inputs) -> None:
        self(inputs)

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "shared" if self.value else "actor", "policy": "actor", "value": "critic"}


def unflattened(rows: Inputs, leading: tuple[int, ...]) -> Tensors:
    """[N, ...] -> [*leading, ...]"""
    if len(leading) == 1:
        return dict(rows)
    return {name: x.reshape((*leading, *x.shape[1:])) for name, x in rows.items()}
