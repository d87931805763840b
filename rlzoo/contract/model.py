"""The contract that every model keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import ActionLayout
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of, sample_leaf
from rlzoo.torch_tools.tensors import (
    Inputs,
    Tensors,
    flatten_last,
    float_reference,
    join,
    torch_dtype,
)


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build a model again, whatever the catalogue says by then."""

    factory: str
    options: Mapping[str, Any] = field(default_factory=dict)
    inference_only: bool = False


class Model(nn.Module):
    """A network with flat dicts of tensors in and out. docs/python.md has the whole contract.

    A subclass writes `forward`, and `initial_state` if it has memory. `forward` must change
    neither the module nor its arguments.
    """

    #: Inputs besides the observation: any of prev_action, prev_reward, action and next_obs.
    reads: tuple[str, ...] = ()
    #: Whether its outputs choose an action.
    acts: bool = True
    #: Epsilon for Q-values; the noise's std for a mean without a log-std.
    exploration: float = 0.0
    #: Whether the observation's mask leaves also feed the network, so that it cannot do without.
    reads_mask_leaves: bool = True
    #: Whether its weights came from a file.
    loaded: bool = False
    #: What had to be assumed about that file, or about a plain module's outputs.
    assumptions: tuple[str, ...] = ()

    def __init__(
        self, obs_space: Space[Any] | None = None, act_space: Space[Any] | None = None
    ) -> None:
        super().__init__()
        self.name = type(self).__name__
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []
        self.recipe: Recipe | None = None
        #: Image inputs that may come in either layout, with their channels-first shape.
        self.transposable: dict[str, tuple[int, ...]] = {}
        if obs_space is not None and act_space is not None:
            self.bind(obs_space, act_space)

    def bind(self, obs_space: Space[Any], act_space: Space[Any]) -> None:
        """Set the spaces. `create_model` does so for a subclass that passed none."""
        self.obs_space = obs_space
        self.act_space = act_space
        self.obs_leaves = [leaf for leaf in leaves_of(obs_space) if leaf.readable]
        self.layout = ActionLayout(act_space)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        self.mask_leaves = masks if sum(leaf.size for leaf in masks) == self.layout.logits else []
        #: Whether an exported file takes `action_mask` without being asked to.
        self.always_masks = bool(self.mask_leaves)
        if not self.obs_leaves:
            raise RlzooError(
                f"no network can read {shorten(describe(obs_space))}. The observation needs a "
                "Box, Discrete, MultiDiscrete or MultiBinary somewhere."
            )

    def forward(
        self, inputs: Inputs, state: Inputs | None = None, reset: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        """[B, T, ...] inputs -> [B, T, ...] outputs, and the state after the last step."""
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(inputs, state, reset)"
        )

    def initial_state(self, batch: int) -> Tensors:
        """The state at the start of an episode: batch-first tensors, none without memory."""
        return {}

    def one_step(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """`forward` without the time axis, which is what the Actor and exported files run."""
        timed = {name: value.unsqueeze(1) for name, value in inputs.items()}
        outputs, after = self(timed, state, None if reset is None else reset.unsqueeze(1))
        # The caller may write the new state over the old, so the two must share no memory.
        after = {name: value.clone() for name, value in after.items()}
        for name, value in outputs.items():
            if value.shape[1:2] != (1,):
                raise RlzooError(
                    f"{self.name} returns {name} as {tuple(value.shape)} for a single step, but "
                    "every output must be [B, T, ...]."
                )
        return {name: value[:, 0] for name, value in outputs.items()}, after

    def distribution(self, outputs: Inputs) -> ActionDistribution:
        """The policy that `outputs` describe: sample, mode, log_prob, entropy and kl."""
        self.require_policy()
        return ActionDistribution(
            self.layout, outputs, outputs.get("exploration", self.exploration)
        )

    def for_inference(self) -> Self:
        """A model with only what acting needs, on the same tensors."""
        return self

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        """Unit normal inputs that replace its own draws when exploring, by name."""
        return {}

    def input_leaves(self) -> dict[str, Leaf]:
        """Each input that comes from a space, by name."""
        found = {leaf.key("obs"): leaf for leaf in self.obs_leaves}
        for prefix in self.reads:
            if prefix != "prev_reward":
                leaves = self.obs_leaves if prefix == "next_obs" else self.layout.leaves
                found |= {leaf.key(prefix): leaf for leaf in leaves}
        return found

    def example_inputs(self, batch: int = 1, time: int = 1, *, seed: int = 0) -> Tensors:
        """Random values in the spaces, on the model's device. Masks allow every action."""
        if batch < 1 or time < 1:
            raise RlzooError(f"batch and time must be at least 1, not {batch} and {time}.")
        rng = np.random.default_rng(seed)
        device = float_reference(self).device
        inputs = {}
        for name, leaf in self.input_leaves().items():
            if device.type == "meta":
                dtype = torch_dtype(leaf.dtype)
                inputs[name] = torch.empty(batch, time, *leaf.shape, dtype=dtype, device=device)
            elif leaf in self.mask_leaves:
                inputs[name] = torch.from_numpy(np.ones((batch, time, *leaf.shape), leaf.dtype))
            else:
                inputs[name] = torch.from_numpy(sample_leaf(leaf, (batch, time), rng))
        if "prev_reward" in self.reads:
            inputs["prev_reward"] = torch.from_numpy(rng.standard_normal((batch, time), np.float32))
        return {name: value.to(device) for name, value in inputs.items()}

    def update_statistics(self, inputs: Inputs) -> None:
        """Fold these observations into any running statistics. Nothing else changes those."""
        inputs = self.channels_first(require_dict(inputs))
        for leaf in (leaf for leaf in self.obs_leaves if not (leaf.categorical or leaf.is_mask)):
            name = leaf.key("obs")
            _require_rows(name, inputs.get(name), self.transposable.get(name, leaf.shape))
        for module in self.modules():
            if module is not self and callable(observe := getattr(module, "observe_inputs", None)):
                observe(inputs)

    def require_policy(self) -> None:
        if not self.acts:
            raise UnfitSpaceError(
                f"{self.name} is not a policy: it gives no logits, mean or Q-values for "
                f"{shorten(describe(self.act_space))}, so it cannot act."
            )

    def require_batch_first(self) -> None:
        # Two sizes, since a number of layers may equal one.
        for batch in (1, 2):
            for name, value in self.initial_state(batch).items():
                if value.shape[:1] != (batch,):
                    raise RlzooError(
                        f"the state entry {name!r} is {tuple(value.shape)} for a batch of {batch}, "
                        "but the batch must come first. Transpose around nn.LSTM and nn.GRU."
                    )

    def validated(
        self, inputs: Inputs, state: Inputs | None, reset: Tensor | None
    ) -> tuple[Inputs, Inputs]:
        """The arguments of `forward`, after naming whatever is missing or of the wrong shape."""
        shapes = {name: leaf.shape for name, leaf in self.input_leaves().items()}
        shapes |= self.transposable
        inputs = self.channels_first(require_dict(inputs))
        first = next(name for name in (*shapes, "") if name in inputs or not name)
        leading = tuple(inputs[first].shape[:2]) if first else ()
        if "prev_reward" in self.reads:
            shapes["prev_reward"] = ()
        for name, shape in (shapes | {MASK: (self.layout.logits,)}).items():
            if name in inputs:
                _require_shape(f"the input {name}", inputs[name], leading, shape)
            elif not self._optional(name, inputs):
                raise RlzooError(
                    f"the input {name} is missing. The model reads {', '.join(shapes)}."
                )
        for name in inputs:
            if name not in shapes and name != MASK and name.removesuffix("s").endswith("mask"):
                raise RlzooError(f"the input {name} would be ignored. Masks go in as {MASK}.")
        if reset is not None:
            _require_shape("reset", reset, leading, ())
            if reset.dtype != torch.bool:
                raise RlzooError(f"reset must be bool, not {reset.dtype}. Pass reset.bool().")
        if state is None:
            return inputs, self.initial_state(leading[0])
        for name, shape in self.state_shapes().items():
            wanted = (leading[0], *shape)
            if name not in state or state[name].shape != wanted:
                found = f"has shape {tuple(state[name].shape)}" if name in state else "is missing"
                raise RlzooError(
                    f"the state entry {name!r} {found}, but these inputs need {wanted}. "
                    f"Start from model.initial_state({leading[0]})."
                )
        return inputs, state

    def channels_first(self, inputs: Inputs) -> Inputs:
        for name, (channels, *size) in self.transposable.items():
            shape = list(inputs[name].shape[-3:]) if name in inputs else []
            if shape == [*size, channels] != [channels, *size]:
                inputs = {**inputs, name: inputs[name].movedim(-1, -3)}
        return inputs

    def action_mask(self, inputs: Inputs) -> Tensor | None:
        """What is legal by both the `action_mask` input and the observation's own mask leaves."""
        mask = inputs[MASK].bool() if MASK in inputs else None
        if self.mask_leaves and self.mask_leaves[0].key("obs") in inputs:
            flags = [
                flatten_last(inputs[leaf.key("obs")].bool(), len(leaf.shape))
                for leaf in self.mask_leaves
            ]
            mask = join(flags) if mask is None else mask & join(flags)
        return mask

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each state entry after the batch axis."""
        return {name: tuple(value.shape[1:]) for name, value in self.initial_state(1).items()}

    def _optional(self, name: str, inputs: Inputs) -> bool:
        unread = [] if self.reads_mask_leaves else self.mask_leaves
        return name == MASK or any(name == leaf.key("obs") for leaf in unread)


def require_model(model: object) -> None:
    if not isinstance(model, Model) or not hasattr(model, "obs_space"):
        raise RlzooError(
            f"expected an rlzoo.Model with its spaces, not {type(model).__name__}. "
            "Build one with rlzoo.create_model, which also takes file.py:factory."
        )


def require_dict(inputs: Inputs) -> Inputs:
    if not isinstance(inputs, Mapping):
        raise RlzooError(
            f"inputs must be a dict such as {{'obs': tensor}}, not {type(inputs).__name__}."
        )
    return inputs


def _require_rows(name: str, value: Tensor | None, shape: tuple[int, ...]) -> None:
    """Refuse what would spoil running statistics for good."""
    if not isinstance(value, Tensor):
        found = "missing" if value is None else f"of type {type(value).__name__}"
    elif not value.numel() or value.shape[max(value.dim() - len(shape), 0) :] != shape:
        found = f"of shape {tuple(value.shape)}"
    elif not value.is_meta and not value.isfinite().all():
        found = "not finite"
    elif not value.is_meta and not (2.0 * value.float()).square().isfinite().all():
        found = "too large for its variance to fit float32"
    else:
        return
    raise RlzooError(
        f"the input {name} is {found}. The statistics need a finite tensor of "
        f"[{', '.join(map(str, ('...', *shape)))}] with at least one row, and are unchanged."
    )


def _require_shape(
    what: str, value: Tensor, leading: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    if not isinstance(value, Tensor):
        raise RlzooError(f"{what} must be a tensor, not {type(value).__name__}.")
    if len(leading) != 2 or 0 in leading or value.shape != (*leading, *shape):
        wanted = ", ".join(map(str, ("B", "T", *shape)))
        raise RlzooError(
            f"{what} has shape {tuple(value.shape)}, but the model needs [{wanted}], with the "
            "same batch B and time T, both at least 1, for every input."
        )
