"""A user's Stable-Baselines3 features extractor as the encoder of a zoo model."""

from dataclasses import replace
from typing import Any

from gymnasium.spaces import Dict
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.inputs import InputLayers
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.values import flatten
from rlzoo.contract.model import Model
from rlzoo.custom.importing.isolation import contained
from rlzoo.custom.importing.reference import import_reference
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.encoders.inputs import Values
from rlzoo.torch_tools.modes import guarded_step, probing, running
from rlzoo.torch_tools.tensors import Inputs

#: How an argument that is a class of torch.nn starts, as text.
TORCH_CLASS = "torch.nn."


class SB3Extractor(ObservationEncoder):
    """It is built and called as SB3 does that: on floats, with choices as one-hot."""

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
        self.order = list(getattr(context.obs_space, "spaces", ()))
        by_key = {leaf.path[-1]: leaf.space for leaf in self.leaves if leaf.path}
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
        rows = {
            leaf.path: stream(inputs[leaf.key("obs")].flatten(0, len(leading) - 1))
            for leaf, stream in zip(self.leaves, self.streams, strict=True)
        }
        given = {key: rows[key,] for key in self.order} if self.order else rows[()]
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
