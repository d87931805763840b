"""A user's module as the encoder of a zoo model."""

from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.values import nest
from rlzoo.contract.model import Model
from rlzoo.custom.calling.observation_forms import Form
from rlzoo.custom.constructing.factory import constructions
from rlzoo.custom.sb3_extractor import SB3Extractor
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.torch_tools.modes import guarded_step, probing
from rlzoo.torch_tools.tensors import Inputs, float_reference

_ROWS = 7


def custom_encoder(options: CustomEncoderOptions, context: BuildContext) -> ObservationEncoder:
    # As flags or in a zoo.toml, a dict is written as dotted keys.
    arguments = nest(options.model_extra or {})
    if options.sb3_inputs is None and "sb3_inputs" not in arguments:
        return CustomEncoder(options, context)
    inputs = (options.sb3_inputs or {}) | arguments.pop("sb3_inputs", {})
    return SB3Extractor(options.kind, arguments, inputs, context)


class CustomEncoder(ObservationEncoder):
    """The observation's leaves -> [..., width]. The module sees a single batch axis."""

    def __init__(self, options: CustomEncoderOptions, context: BuildContext) -> None:
        super().__init__()
        self.keys = [leaf.key("obs") for leaf in context.read]
        self.obs_space, self.leaves = _observed(context)
        spaces = self.obs_space, context.act_space
        built = next(constructions(options.kind, options.model_extra or {}, *spaces))
        if not isinstance(built.network, nn.Module):
            raise RlzooError(
                f"an encoder must be an nn.Module, not {type(built.network).__name__}."
            )
        for note in built.notes:
            context.note(note)
        context.ask_for_encoder(built.questions)
        self.module = built.network
        sampler = Model(*spaces)
        sampler.module = self.module
        with probing(sampler, "the encoder"):
            example = sampler.example_inputs(_ROWS, 1)
            result = self._features([example[leaf.key("obs")] for leaf in self.leaves], 2)
        if not isinstance(result, Tensor) or result.dim() < 2 or len(result) != _ROWS:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise RlzooError(
                f"an encoder must return one tensor of [batch, features], but for a batch of "
                f"{_ROWS} it returned {found}."
            )
        self.width = result[0].numel()

    def forward(self, inputs: Inputs) -> Tensor:
        first = inputs[self.keys[0]]
        leading = first.shape[: first.dim() - len(self.leaves[0].shape)]
        features = self._features([inputs[key] for key in self.keys], len(leading))
        return features.reshape(*leading, self.width)

    def _features(self, given: list[Tensor], leading: int) -> Tensor:
        pairs = zip(self.leaves, given, strict=True)
        rows = {leaf.key("obs"): value.flatten(0, leading - 1) for leaf, value in pairs}
        values = Form().tensors(self.leaves, rows, float_reference(self.module).dtype)
        with guarded_step():
            features: Tensor = self.module(Form().nested(self.obs_space, self.leaves, values))
        return features


def _observed(context: BuildContext) -> tuple[Space[Any], list[Leaf]]:
    """The space that the module is made for and its leaves: all, or those that its side reads."""
    read = context.read
    if context.side is None or len(read) == len(leaves_of(context.obs_space)):
        return context.obs_space, read
    if len(read) == 1:
        return read[0].space, [Leaf((), read[0].space)]
    space = Dict([(leaf.name, leaf.space) for leaf in read])
    return space, [Leaf((leaf.name,), leaf.space) for leaf in read]
