"""How a continuous actor's outputs become actions: max_action * tanh, a bound, then scaling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.errors import RebuildError, choose

_SQUASHING = ("SAC", "REDQ", "CQL")


@dataclass
class ContinuousHead:
    policy: PickledModule
    actor: PickledModule
    answers: Answers
    size: int

    def deterministic(self) -> tuple[Space[Any], dict[str, Any]]:
        if self.policy.get("action_bound_method") == "tanh":
            raise RebuildError("it takes a second tanh of its deterministic actions")
        return self._formula("deterministic", "tanh")

    def gaussian(self, squashes: bool | None) -> tuple[Space[Any], dict[str, Any]]:
        """`squashes` says whether its critics are those of SAC. None: it has none."""
        answers, unbounded = self.answers, self.actor.get("_unbounded")
        if self.policy:
            squashes = any(name in self.policy.kind for name in _SQUASHING)
            if self.policy.get("action_bound_method") == "tanh":
                if squashes:
                    raise RebuildError("it takes a second tanh of its squashed actions")
                squashes = True
        elif squashes is False:
            answers.assume(
                "head.kind",
                "Its action_bound_method is taken as clip, the default. For tanh, "
                "--set head.kind=squashed.",
            )
        kinds = ("stochastic", "squashed")
        about = "whether its policy clips the action, as PPO does, or takes its tanh, as SAC does"
        found = None if squashes is None else "squashed" if squashes else "stochastic"
        kind = choose(
            "head.kind", str(answers.setting("head.kind", about, *kinds, found=found)), kinds
        )
        about = "the activation of its means, which is none if the actor had unbounded=True"
        usual = ("none", "tanh") if kind == "squashed" else ("tanh", "none")
        found = None if unbounded is None else "none" if unbounded else "tanh"
        activation = answers.setting("head.mean_activation", about, *usual, found=found)
        return self._formula(kind, activation or "none")

    def _formula(self, kind: str, activation: str) -> tuple[Space[Any], dict[str, Any]]:
        answers, scale = self.answers, 1.0
        if activation != "none":
            found = self.actor.get("max_action", "_max")
            scale = answers.setting("head.mean_scale", "the actor's max_action", 1.0, found=found)
        rescale = self._scales(scale)
        space = self._space(rescale)
        assert isinstance(space, spaces.Box)
        clips = self.policy.get("action_bound_method") == "clip"
        if not rescale and kind == "squashed":
            space = spaces.Box(-1, 1, space.shape)
        elif not rescale and clips:
            space = spaces.Box(np.clip(space.low, -1, 1), np.clip(space.high, -1, 1))
        options = {"head.mean_activation": activation, "head.mean_scale": scale}
        return space, options | {"head.kind": kind, "head.rescale": rescale}

    def _scales(self, scale: Any) -> bool:
        found = self.policy.get("action_scaling")
        # Tianshou itself advises against both together, so either is likely.
        if found is None and scale == 1:
            found = True
            self.answers.assume(
                "head.rescale",
                "Its actions are mapped from -1..1 to their bounds, as action_scaling does by "
                "default. --set head.rescale=false overrides.",
            )
        about = (
            "the policy's action_scaling (without it, --act gives what the actions are clipped to)"
        )
        return bool(self.answers.setting("head.rescale", about, True, False, found=found))

    def _space(self, needs_bounds: bool) -> Space[Any]:
        if isinstance(own := self.policy.space("action_space"), spaces.Box):
            return self.answers.saved_box(own.low, own.high)
        return self.answers.box(self.size, needs_bounds=needs_bounds)
