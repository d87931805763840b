"""AlphaZero's policy and value network."""

import math
from collections.abc import Collection

from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.families import AlphaZeroOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import output
from rlzoo.models.search import SearchModel
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.layers.by_name import initialised
from rlzoo.nn.layers.residual import ResidualBlock, conv3x3, normed
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class AlphaZero(SearchModel):
    """(p, v) = f(s): a residual tower with a policy head and a value head (Silver et al., 2018).

    Training fits `logits` to the search's visit counts, and `value` to the outcome in -1..1.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings, context)
        options = settings.group("", AlphaZeroOptions)
        channels, cells = options.channels, math.prod(self.encoder.size)

        def reduced(planes: int) -> list[nn.Module]:
            return [*normed(nn.Conv2d(channels, planes, 1, bias=False)), nn.Flatten()]

        self.stem = _he_uniform(*normed(conv3x3(self.encoder.channels, channels)))
        self.tower = _he_uniform(*(ResidualBlock(channels) for _ in range(options.blocks)))
        self.policy = _he_uniform(*reduced(2), nn.Linear(2 * cells, self.layout.logits))
        self.value: nn.Sequential | None = None
        if not context.inference_only:
            hidden = nn.Linear(cells, options.hidden), nn.ReLU()
            self.value = _he_uniform(*reduced(1), *hidden, nn.Linear(options.hidden, 1), nn.Tanh())
        # The first update replaces these variances. At 1, each block would triple the signal in
        # eval mode, and an untrained policy would be certain of one move.
        self.stem[1].get_buffer("var").fill_(2 * min(max(self.encoder.reach, 1), 1e6) ** 2)
        for block in self.tower:
            block.get_buffer("convs.4.var").fill_(4 * options.blocks)

    def evaluate(self, stages: Collection[str], planes: Tensor, inputs: Inputs) -> Tensors:
        x, outputs = self.tower(self.stem(planes)), {}
        if "policy" in stages:
            outputs["logits"] = self.policy(x)
        if "value" in stages and self.value is not None:
            outputs["value"] = at_least_float32(self.value(x)).squeeze(-1)
        return outputs

    def declare_stages(self) -> dict[str, Stage]:
        return {
            "tower": Stage(reads=self.observation),
            "policy": Stage([output("logits", self.layout.logits)], after=["tower"]),
            "value": TrainingStage([output("value", acting=False)], ["tower"], parts=["value"]),
        }


def _he_uniform(*layers: nn.Module) -> nn.Sequential:
    part = nn.Sequential(*layers)
    for layer in part.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            initialised(layer, "kaiming_uniform", "zeros")
    return part
