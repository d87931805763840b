"""The arithmetic of diffusion: adding noise, and taking it away step by step."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rlzoo.torch_tools.loops import loop
from rlzoo.torch_tools.tensors import Array, Constant, cast


def cosine_betas(levels: int) -> Array:
    """The squared-cosine schedule (Nichol and Dhariwal, 2021)."""
    curve = np.cos((np.arange(levels + 1) / levels + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.asarray(np.minimum(1 - curve[1:] / curve[:-1], 0.999))


class NoiseSchedule:
    """The levels of noise, each of which replaces the share `betas[level]` of the variance.

    It samples as DDPM does (Ho et al., 2020), or as DDIM without noise (Song et al., 2021).
    Each step clips its guess of the data to the size `clip`.
    """

    def __init__(
        self,
        betas: Array,
        steps: int,
        sampler: Literal["ddpm", "ddim"],
        clip: float | None = 1.0,
        predicts_noise: bool = True,
    ) -> None:
        self.betas, self.levels, self.steps, self.sampler = betas, len(betas), steps, sampler
        self.clip, self.predicts_noise = clip, predicts_noise
        # The share of the data's variance that is left at each level.
        left = np.cumprod(1 - betas)
        self._mix = Constant(np.sqrt(np.stack([left, 1 - left], 1)))

        visited = (np.arange(self.steps) * (self.levels // self.steps))[::-1]
        now = left[visited]
        after = np.append(now[1:], 1.0)
        if self.sampler == "ddpm":
            beta = 1 - now / after
            of_clean = np.sqrt(after) * beta / (1 - now)
            of_rest = np.sqrt(1 - beta) * (1 - after) / (1 - now)
            spread = np.sqrt(beta * (1 - after) / (1 - now))
        else:
            of_clean, of_rest, spread = np.sqrt(after), np.sqrt(1 - after), 0 * now
        columns = visited, np.sqrt(now), np.sqrt(1 - now), of_clean, of_rest, spread
        self._rounds = Constant(np.stack(columns, 1))

    def in_steps(self, steps: int) -> "NoiseSchedule":
        return NoiseSchedule(self.betas, steps, self.sampler, self.clip, self.predicts_noise)

    def noised(self, data: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        """q(x_level | data). `data` and `noise` are [..., length, entries], and `level` [...]."""
        mix = cast(self._mix.on(data), data.dtype)[level][..., None, :]
        return mix[..., :1] * data + mix[..., 1:] * noise

    def sample(
        self, predict: Callable[[Tensor, Tensor], Tensor], start: Tensor, noise: Tensor | None
    ) -> Tensor:
        """Denoise `start`, where `predict(x, level)` gives x's noise or data. DDPM adds `noise`."""

        def step(x: Tensor, factors: Tensor, added: Tensor | None = None) -> Tensor:
            level, signal, sigma, of_clean, of_rest, spread = torch.unbind(factors)
            # Backward reaches only the last step, since it would have to keep every one.
            x = x.detach()
            predicted = predict(x, level)
            if self.predicts_noise:
                clean, noise = (x - sigma * predicted) / signal, predicted
            else:
                clean, noise = predicted, (x - signal * predicted) / sigma
            if self.clip is not None:
                clean = clean.clamp(-self.clip, self.clip)
            x = of_clean * clean + of_rest * (x if self.sampler == "ddpm" else noise)
            return x if added is None else x + spread * added

        rounds = cast(self._rounds.on(start), start.dtype)
        return loop(step, start, rounds, *([] if noise is None else [noise]))
