"""A user's module as the encoder of a zoo model."""

from torch import Tensor, nn

from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.contract.model import Model
from rlzoo.custom.calling.observation_forms import Form
from rlzoo.custom.constructing.factory import constructions
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Inputs, float_reference

_ROWS = 7


class CustomEncoder(nn.Module):
    """The observation's leaves -> [..., width]. The module sees a single batch axis."""

    def __init__(self, options: CustomEncoderOptions, context: BuildContext) -> None:
        super().__init__()
        spaces = context.obs_space, context.act_space
        built = next(constructions(options.kind, options.model_extra or {}, *spaces))
        if not isinstance(built.network, nn.Module):
            raise RlzooError(
                f"an encoder must be an nn.Module, not {type(built.network).__name__}."
            )
        for note in built.notes:
            context.note(note)
        self.module = built.network
        self.obs_space, self.leaves = context.obs_space, list(context.leaves)
        sampler = Model(*spaces)
        sampler.module = self.module
        with probing(sampler, "the encoder"):
            result = self._features(sampler.example_inputs(_ROWS, 1), 2)
        if not isinstance(result, Tensor) or result.dim() < 2 or len(result) != _ROWS:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise RlzooError(
                f"an encoder must return one tensor of [batch, features], but for a batch of "
                f"{_ROWS} it returned {found}."
            )
        self.width = result[0].numel()

    def forward(self, inputs: Inputs) -> Tensor:
        first = inputs[self.leaves[0].key("obs")]
        leading = first.shape[: first.dim() - len(self.leaves[0].shape)]
        return self._features(inputs, len(leading)).reshape(*leading, self.width)

    def _features(self, inputs: Inputs, leading: int) -> Tensor:
        rows = {
            leaf.key("obs"): inputs[leaf.key("obs")].flatten(0, leading - 1) for leaf in self.leaves
        }
        values = Form().tensors(self.leaves, rows, float_reference(self.module).dtype)
        features: Tensor = self.module(Form().nested(self.obs_space, self.leaves, values))
        return features
