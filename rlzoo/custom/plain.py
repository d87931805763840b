"""Plain nn.Modules from users, as models and as encoders."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.values import nest
from rlzoo.contract.model import Model
from rlzoo.custom.importing import import_factory
from rlzoo.custom.outputs import Roles
from rlzoo.errors import RlzooError, nearest
from rlzoo.nn.context import BuildContext
from rlzoo.spaces.leaves import Leaf, assemble
from rlzoo.torch_tools.modes import probing, running
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, float_reference

# Unlike any usual width, so that a batch axis can be told from the others.
PROBE_BATCH = 7


class Feed:
    """Calls a module on observations nested as their space is, with a single batch axis.

    Discrete leaves arrive as int64, and all others as unscaled floats.
    """

    def __init__(self, obs_space: Space[Any], leaves: list[Leaf]) -> None:
        self.obs_space = obs_space
        self.leaves = leaves

    def __call__(self, module: nn.Module, inputs: Inputs) -> tuple[Any, torch.Size]:
        """The module's own result, and the leading axes that were merged to get it."""
        floating = float_reference(module).dtype
        values = {}
        for leaf in self.leaves:
            x = inputs[leaf.key("obs")]
            leading = x.shape[: x.dim() - len(leaf.shape)]
            x = x.flatten(0, len(leading) - 1)
            values[leaf.path] = x.to(torch.int64 if leaf.categorical else floating)
        return module(assemble(self.obs_space, values.get)), leading


class PlainModel(Model):
    """A module that maps a batch of observations to tensors, under the model contract."""

    exploration = 0.1

    def __init__(self, module: nn.Module, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        if type(module).forward is nn.Module.forward:
            raise RlzooError(
                f"{type(module).__name__} has no forward. Add one that returns the logits (or the "
                "mean and log-std) and the value, and does not sample."
            )
        self.module = module
        self.feed = Feed(context.obs_space, self.obs_leaves)
        # A free log-std as long as the batch would pass for the value.
        batch = PROBE_BATCH + (self.layout.means == PROBE_BATCH)
        with probing(self, context.name):
            result, _ = self.feed(module, self.example_inputs(batch, 1))
        self.roles = Roles(tensors_in(result), batch, self.layout, context)
        self.acts = self.roles.acts
        self.assumptions = (self.roles.doubt,) if self.roles.doubt else ()

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        result, leading = self.feed(self.module, inputs)
        outputs = self.roles.name(tensors_in(result), leading)
        for name in ("logits", "q") if self.acts and self.layout.logits else ():
            if name in outputs:
                scores = at_least_float32(outputs[name])
                outputs[name] = self.layout.masked(scores, self.action_mask(inputs))
        return outputs, {}


class CustomEncoder(nn.Module):
    """The observation's leaves -> [..., width], through a user's module."""

    def __init__(self, module: nn.Module, context: BuildContext) -> None:
        super().__init__()
        self.module = module
        self.feed = Feed(context.obs_space, list(context.leaves))
        probe = Model(context.obs_space, context.act_space)
        probe.module = module
        with probing(probe, "the encoder"):
            result, _ = self.feed(module, probe.example_inputs(PROBE_BATCH, 1))
        if not isinstance(result, Tensor) or result.dim() < 2 or len(result) != PROBE_BATCH:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise RlzooError(
                f"an encoder must return one tensor of [batch, features], but for a batch of "
                f"{PROBE_BATCH} it returned {found}."
            )
        self.width = result[0].numel()

    def forward(self, inputs: Inputs) -> Tensor:
        result, leading = self.feed(self.module, inputs)
        return result.reshape(*leading, self.width)  # type: ignore[no-any-return]


def custom_encoder(options: CustomEncoderOptions, context: BuildContext) -> CustomEncoder:
    return CustomEncoder(call_factory(options.kind, options.model_extra or {}, context), context)


def call_factory(reference: str, options: Mapping[str, Any], context: BuildContext) -> nn.Module:
    """`factory(obs_space, act_space, **options)`, with dotted keys as nested dicts."""
    factory = import_factory(reference)
    arguments = nest(options)
    name = reference.rpartition(":")[2]
    try:
        signature = inspect.signature(factory)
    except ValueError:
        signature = inspect.signature(lambda *spaces, **options: None)
    try:
        signature.bind(context.obs_space, context.act_space, **arguments)
    except TypeError as error:
        known = list(signature.parameters)[2:]
        hint = "".join(nearest(key, known) for key in arguments if key not in known)
        raise RlzooError(
            f"cannot call {name}({', '.join(signature.parameters)}) as "
            f"factory(obs_space, act_space, **options): {error}.{hint}"
        ) from None
    with running(name):
        module = factory(context.obs_space, context.act_space, **arguments)
    if not isinstance(module, nn.Module):
        raise RlzooError(
            f"{name} returned {type(module).__name__}, not an nn.Module or an rlzoo.Model."
        )
    # What torch.compile wrapped: the back ends compile for themselves, and counting cannot see in.
    return getattr(module, "_orig_mod", module)


def as_model(module: nn.Module, context: BuildContext) -> Model:
    """A user's module as a Model that has run once, so that its faults show when it is built."""
    if not isinstance(module, Model):
        return PlainModel(module, context)
    if not hasattr(module, "obs_space"):
        module.bind(context.obs_space, context.act_space)
    with probing(module, context.name):
        result = module(module.example_inputs(2, 1), module.initial_state(2), None)
    if not isinstance(result, tuple) or [isinstance(r, Mapping) for r in result] != [True, True]:
        raise RlzooError(
            f"{context.name}.forward must return (outputs, state), two dicts of tensors; a model "
            "without memory returns {} as its state."
        )
    module.acts = module.acts and not result[0].keys().isdisjoint(("logits", "mean", "q"))
    if module.acts:
        misnamed = result[0].keys() & {"std", "sigma", "logstd"}
        if misnamed and "mean" in result[0] and "log_std" not in result[0]:
            raise RlzooError(
                f"{context.name} returns {min(misnamed)}, which would be ignored. A Model gives "
                "the logarithm of its std as log_std."
            )
        module.distribution(result[0])
    return module
