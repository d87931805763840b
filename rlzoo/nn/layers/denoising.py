"""The arithmetic of diffusion: adding noise, and taking it away step by step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlzoo.catalog.options.families import DiffusionOptions
from rlzoo.catalog.options.settings import OptionError
from rlzoo.torch_tools.loops import loop
from rlzoo.torch_tools.tensors import Constant, cast


class Schedule:
    """The squared-cosine schedule (Nichol and Dhariwal, 2021), for data in -1..1.

    It samples as DDPM does (Ho et al., 2020), or as DDIM without noise (Song et al., 2021).
    """

    def __init__(self, options: DiffusionOptions) -> None:
        self.options = options
        self.levels, self.steps = options.levels, options.steps or options.levels
        if self.steps > self.levels:
            raise OptionError(
                f"diffusion.steps={self.steps} is more than diffusion.levels={self.levels}, and "
                "each step takes away at least one level.",
                "diffusion.steps",
            )
        self.sampler = options.sampler or ("ddim" if self.steps < self.levels else "ddpm")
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
        """[..., length, entries] twice, and whole levels as [...]."""
        mix = cast(self._mix.on(data), data.dtype)[level][..., None, :]
        return mix[..., :1] * data + mix[..., 1:] * noise

    def sample(
        self, predict: Callable[[Tensor, Tensor], Tensor], start: Tensor, noise: Tensor | None
    ) -> Tensor:
        """`predict` gives the noise in a value at a level. DDPM adds `noise`, [steps, ...]."""

        def step(x: Tensor, row: Tensor, added: Tensor | None = None) -> Tensor:
            level, signal, sigma, of_clean, of_rest, spread = torch.unbind(row)
            # Backward reaches only the last step, since it would have to keep every one.
            x = x.detach()
            predicted = predict(x, level)
            clean = ((x - sigma * predicted) / signal).clamp(-1, 1)
            x = of_clean * clean + of_rest * (x if self.sampler == "ddpm" else predicted)
            return x if added is None else x + spread * added

        rounds = cast(self._rounds.on(start), start.dtype)
        return loop(step, start, rounds, *([] if noise is None else [noise]))
