"""What a checkpoint holds, whoever wrote it, and the model that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gymnasium import Space

from rlzoo.build import Plan
from rlzoo.catalog.options.values import flatten
from rlzoo.checkpoints.saved_call import changed_output
from rlzoo.checkpoints.translation import Translation
from rlzoo.contract.model import Model
from rlzoo.errors import Obstacle, RlzooError, TooLargeError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import forms_of
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.torch_tools.tensors import Tensors


@dataclass
class Checkpoint:
    path: Path
    #: Who wrote it, such as "SB3 ActorCriticPolicy".
    source: str
    tensors: Tensors
    params: int
    #: A sentence on which of `tensors` that count leaves out.
    count_note: str
    obs_space: Space[Any] | None = None
    act_space: Space[Any] | None = None
    notes: list[str] = field(default_factory=list)
    #: Reasons to expect wrong actions from the model, which everything that opens it must tell.
    warnings: list[str] = field(default_factory=list)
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
        if (translation := self.translation) is None:
            raise self._blocked(self.obstacle)
        plan = self._plan(translation)
        if not plan.runs_user_code:
            # Shapes first, so that a file cannot make rlzoo allocate more than the file holds.
            try:
                translation.state_dict_for(plan.outline())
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
            model.load_state_dict(translation.state_dict_for(model))
        except RlzooError as error:
            cause = "with these options, " if options else ""
            raise RlzooError(f"cannot load {self.path}: {cause}{error}.") from error
        model.loaded, model.assumptions = True, tuple(self.notes)
        model.eval()
        if not options and (name := changed_output(model, translation.sample)):
            raise self._blocked(
                f"the code now computes another {name} than when it was saved. It has "
                "changed, or depends on arguments or tensors that its state dict lacks"
            )
        return model.for_inference() if inference_only else model

    def _plan(self, translation: Translation) -> Plan:
        assert self.obs_space is not None and self.act_space is not None
        return Plan(
            self.path.name,
            translation.factory,
            self.obs_space,
            self.act_space,
            [translation.options],
            inference_only=translation.inference_only,
            notes=(f"Weights from {self.source}.", *self.warnings, *self.notes),
        )

    def _blocked(self, reason: str) -> Obstacle:
        self.obstacle = reason
        return Obstacle(
            f"{self.path} cannot be rebuilt exactly: {reason}.\n"
            "`rlzoo inspect` shows what it holds."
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
