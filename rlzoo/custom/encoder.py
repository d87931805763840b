"""A user's module, or their SB3 features extractor, as the encoder of a zoo model."""

from dataclasses import replace
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.inputs import InputLayers
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.values import flatten, nest
from rlzoo.contract.model import Model
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.constructing.factory import constructions
from rlzoo.custom.importing.isolation import contained
from rlzoo.custom.importing.reference import import_reference
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.encoders.inputs import Values
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.torch_tools.modes import guarded_step, probing, running
from rlzoo.torch_tools.tensors import Inputs, float_reference

_BATCH_SIZE = 7
#: How an argument that is a class of torch.nn starts, as text.
TORCH_CLASS = "torch.nn."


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
            example = sampler.example_inputs(_BATCH_SIZE, 1)
            result = self._features([example[leaf.key("obs")] for leaf in self.leaves], 2)
        if not isinstance(result, Tensor) or result.dim() < 2 or len(result) != _BATCH_SIZE:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise RlzooError(
                f"an encoder must return one tensor of [batch, features], but for a batch of "
                f"{_BATCH_SIZE} it returned {found}."
            )
        self.width = result[0].numel()

    def forward(self, inputs: Inputs) -> Tensor:
        first = inputs[self.keys[0]]
        leading = first.shape[: first.dim() - len(self.leaves[0].shape)]
        features = self._features([inputs[key] for key in self.keys], len(leading))
        return features.reshape(*leading, self.width)

    def _features(self, given: list[Tensor], leading: int) -> Tensor:
        pairs = zip(self.leaves, given, strict=True)
        flat = {leaf.key("obs"): value.flatten(0, leading - 1) for leaf, value in pairs}
        values = ObservationForm().tensors(self.leaves, flat, float_reference(self.module).dtype)
        with guarded_step():
            features: Tensor = self.module(
                ObservationForm().nested(self.obs_space, self.leaves, values)
            )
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


class SB3Extractor(ObservationEncoder):
    """It is built and called as SB3 does that: on floats, with discrete values as one-hot."""

    def __init__(
        self, kind: str, arguments: dict[str, Any], reading: dict[str, Any], context: BuildContext
    ) -> None:
        super().__init__()
        # What they decide is no option of this encoder.
        apart = replace(context, decisions={})
        with running("encoder.sb3_inputs"):
            inputs = InputLayers(InputOptions.model_validate(reading), apart)
        self.leaves = context.read
        self.streams = nn.ModuleList(
            inputs.flat(leaf) if leaf.categorical else inputs.values(leaf) for leaf in self.leaves
        )
        # An extractor may join the leaves in the order of the space, which need not be sorted.
        by_key = {leaf.path[-1]: leaf.space for leaf in self.leaves if leaf.path}
        self.order = [key for key in getattr(context.obs_space, "spaces", ()) if key in by_key]
        space = Dict([(key, by_key[key]) for key in self.order]) if by_key else self.leaves[0].space
        file, _, name = kind.rpartition(":")
        options = flatten(arguments)
        imported = import_reference(kind, options=options)
        context.ask_for_encoder(imported.questions)
        answers = {key.partition(".")[0] for key in imported.answered}
        arguments = {key: value for key, value in arguments.items() if key not in answers}
        with running(name), contained(file):
            self.module = imported.factory(space, **_restored(arguments))
        if not isinstance(self.module, nn.Module):
            raise RlzooError(f"{name} gives a {type(self.module).__name__}, not an nn.Module.")
        sampler = Model(space, context.act_space)
        sampler.extractor = self
        with probing(sampler, name):
            self.width = self(sampler.example_inputs(2, 1)).shape[-1]

    def forward(self, inputs: Inputs) -> Tensor:
        first = inputs[self.leaves[0].key("obs")]
        leading = first.shape[: first.dim() - len(self.leaves[0].shape)]
        flat = {
            leaf.path: stream(inputs[leaf.key("obs")].flatten(0, len(leading) - 1))
            for leaf, stream in zip(self.leaves, self.streams, strict=True)
        }
        given = {key: flat[key,] for key in self.order} if self.order else flat[()]
        with guarded_step():
            features: Tensor = self.module(given)
        return features.reshape(*leading, -1)

    def observe_inputs(self, inputs: Inputs) -> None:
        for leaf, stream in zip(self.leaves, self.streams, strict=True):
            if isinstance(stream, Values):
                stream.observe(inputs[leaf.key("obs")])


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_restored, value))
    if isinstance(value, str) and value.startswith(TORCH_CLASS):
        name = value.removeprefix(TORCH_CLASS)
        return getattr(nn, name) if name in nn.modules.__all__ else value
    return value
