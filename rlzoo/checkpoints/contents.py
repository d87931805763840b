"""What a checkpoint holds, whoever wrote it, and the model that it becomes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.build import Plan
from rlzoo.catalog.options.values import flatten
from rlzoo.checkpoints.saved_call import changed_output
from rlzoo.contract.model import Model
from rlzoo.errors import Obstacle, RlzooError, TooLargeError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import forms_of, leaves_of
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.torch_tools.tensors import Tensors


@dataclass
class Translation:
    """A checkpoint in rlzoo's terms.

    `parts` maps a submodule's name to the values of its parameters, in their order. `named`
    holds tensors that go by their full name.
    """

    options: dict[str, Any]
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    named: Tensors = field(default_factory=dict)
    factory: str = "policy"
    inference_only: bool = False
    #: One call from before it was saved, for a user's own code.
    sample: Tensors = field(default_factory=dict)


@dataclass
class Checkpoint:
    path: Path
    #: Who wrote it, such as "SB3 ActorCriticPolicy".
    source: str
    tensors: Tensors
    #: Shared tensors counted once; no target networks and no buffers.
    params: int
    obs_space: Space[Any] | None = None
    act_space: Space[Any] | None = None
    notes: list[str] = field(default_factory=list)
    translation: Translation | None = None
    #: Why there is no translation.
    obstacle: str = ""

    def model(
        self,
        obs_space: SpaceLike | None = None,
        act_space: SpaceLike | None = None,
        options: Mapping[str, Any] | None = None,
        inference_only: bool = False,
    ) -> Model:
        """The network with its weights, in eval mode. Raises Obstacle if it cannot be exact."""
        plan = self._plan()
        if not plan.runs_user_code:
            # Shapes first, so that a file cannot make rlzoo allocate more than the file holds.
            try:
                self._weights(plan.outline())
            except TooLargeError:
                raise
            except RlzooError as error:
                raise self._blocked(str(error).rstrip(".")) from error
        if act_space is not None:
            self._require_like(plan.act_space, read_space(act_space, "act"), "action", [])
        if obs_space is not None:
            given = read_space(obs_space, "obs")
            turnable = plan.inherited[0].get("either_layout") or []
            if self._require_like(plan.obs_space, given, "observation", turnable):
                plan = replace(plan, obs_space=given)
        # The seed only keeps the discarded first weights from advancing torch's generator.
        model = replace(plan, options=flatten(options or {})).build(seed=0)
        try:
            model.load_state_dict(self._weights(model))
        except RlzooError as error:
            cause = "with these options, " if options else ""
            raise RlzooError(f"cannot load {self.path}: {cause}{error}.") from error
        model.loaded, model.assumptions = True, tuple(self.notes)
        model.eval()
        if not options:
            self._require_sample(model)
        return model.for_inference() if inference_only else model

    def _plan(self) -> Plan:
        if self.translation is None or self.obs_space is None or self.act_space is None:
            raise self._blocked(self.obstacle)
        return Plan(
            self.path.name,
            self.translation.factory,
            self.obs_space,
            self.act_space,
            [self.translation.options],
            inference_only=self.translation.inference_only,
            notes=(f"Weights from {self.source}.", *self.notes),
        )

    def _blocked(self, reason: str) -> Obstacle:
        self.obstacle = reason
        return Obstacle(
            f"{self.path} cannot be rebuilt exactly: {reason}.\n"
            "`rlzoo inspect` shows what it holds."
        )

    def _weights(self, model: Model) -> Tensors:
        """A state dict for `model`, with every tensor on both sides accounted for."""
        assert self.translation is not None
        weights = dict(self.translation.named)
        names = [name for name, _ in model.named_parameters()]
        for part, tensors in self.translation.parts.items():
            own = [name for name in names if f"{name}.".startswith(f"{part}.")]
            if len(own) != len(tensors):
                raise RlzooError(
                    f"its {part} has {len(tensors)} tensors, where the network has {len(own)}"
                )
            weights |= zip(own, tensors, strict=True)
        wanted = model.state_dict()
        for name in (*wanted, *weights):
            shapes = [tuple(d[name].shape) if name in d else "absent" for d in (weights, wanted)]
            if shapes[0] != shapes[1]:
                raise RlzooError(
                    f"{shorten(name)} is {shapes[0]} in the file and {shapes[1]} in the network"
                )
        return weights

    def _require_sample(self, model: Model) -> None:
        assert self.translation is not None
        if name := changed_output(model, self.translation.sample):
            raise self._blocked(
                f"the code now computes another {name} than when it was saved. It has "
                "changed, or depends on arguments or tensors that its state dict lacks"
            )

    def _require_like(
        self, saved: Space[Any], given: Space[Any], what: str, turnable: list[str]
    ) -> bool:
        """Refuse a space that the weights do not fit. True if its images are turned."""
        ours, theirs = forms_of(saved), forms_of(given)
        unlike = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
        turned = all(
            name == other
            and (name or "obs") in turnable
            and found in (shape[1:] + shape[:1], shape[-1:] + shape[:-1])
            for (name, shape, *_), (other, found, *_) in unlike
        )
        if len(ours) != len(theirs) or not turned:
            raise RlzooError(
                f"{self.path} was trained on the {what} {shorten(describe(saved), 100)}, not "
                f"{shorten(describe(given), 100)}.\nLeave the space out, or use the environment "
                "with the wrappers that it was trained with."
            )
        return bool(unlike)


def count_distinct(tensors: Iterable[Tensor]) -> int:
    """Values in these tensors, counting those that are the same memory once."""
    return sum({(t.data_ptr(), t.shape): t.numel() for t in tensors}.values())


def require_zero_based(*spaces: Space[Any], library: str) -> None:
    for leaf in (leaf for space in spaces for leaf in leaves_of(space)):
        if not leaf.readable:
            raise Obstacle(f"its spaces hold {describe(leaf.space)}, which rlzoo cannot read")
        if leaf.categorical and leaf.bounds[0].any():
            raise Obstacle(f"{library} ignores the `start` of {shorten(describe(leaf.space))}")


class Pool:
    """A foreign state dict from which tensors are taken, so that any left over are noticed."""

    def __init__(self, tensors: Tensors) -> None:
        self.left = dict(tensors)

    def has(self, prefix: str) -> bool:
        return any(f"{name}.".startswith(f"{prefix}.") for name in self.left)

    def take(self, *prefixes: str) -> list[Tensor]:
        """The tensors under each prefix, in their order."""
        names = [n for prefix in prefixes for n in self.left if f"{n}.".startswith(f"{prefix}.")]
        return [self.left.pop(name) for name in names]

    def require_empty(self) -> None:
        if self.left:
            raise Obstacle(f"rlzoo has no place for its tensor {shorten(next(iter(self.left)))}")


def widths(tensors: Iterable[Tensor]) -> list[int]:
    """The output width of each dense layer among these tensors."""
    return [len(tensor) for tensor in tensors if tensor.dim() == 2]


def stacked_layers(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """Two dense layers on one input as a single layer."""
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]
