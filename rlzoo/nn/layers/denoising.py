"""The arithmetic of diffusion: adding noise, and taking it away step by step."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rlzoo.torch_tools.loops import loop
from rlzoo.torch_tools.tensors import Constant, cast


class NoiseSchedule:
    """The squared-cosine schedule (Nichol and Dhariwal, 2021), for data in -1..1.

    It samples as DDPM does (Ho et al., 2020), or as DDIM without noise (Song et al., 2021).
    """

    def __init__(self, levels: int, steps: int, sampler: Literal["ddpm", "ddim"]) -> None:
        self.levels, self.steps, self.sampler = levels, steps, sampler
        curve = np.cos((np.arange(self.levels + 1) / self.levels + 0.008) / 1.008 * np.pi / 2) ** 2
        # The share of the data's variance that is left at each level.
        left = np.cumprod(np.maximum(curve[1:] / curve[:-1], 0.001))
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

    def noised(self, data: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        """q(x_level | data). `data` and `noise` are [..., length, entries], and `level` [...]."""
        mix = cast(self._mix.on(data), data.dtype)[level][..., None, :]
        return mix[..., :1] * data + mix[..., 1:] * noise

    def sample(
        self, predict: Callable[[Tensor, Tensor], Tensor], start: Tensor, noise: Tensor | None
    ) -> Tensor:
        """Denoise `start`, with `predict(x, level)` as the noise in x. DDPM adds `noise[step]`."""

        def step(x: Tensor, factors: Tensor, added: Tensor | None = None) -> Tensor:
            level, signal, sigma, of_clean, of_rest, spread = torch.unbind(factors)
            # Backward reaches only the last step, since it would have to keep every one.
            x = x.detach()
            predicted = predict(x, level)
            clean = ((x - sigma * predicted) / signal).clamp(-1, 1)
            x = of_clean * clean + of_rest * (x if self.sampler == "ddpm" else predicted)
            return x if added is None else x + spread * added

        rounds = cast(self._rounds.on(start), start.dtype)
        return loop(step, start, rounds, *([] if noise is None else [noise]))
