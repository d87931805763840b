"""Diffusion Policy: a 1-D U-Net that turns noise into a chunk of actions."""

from collections.abc import Collection
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.catalog.options.families import DiffusionOptions, UNetOptions, WindowedChunkOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.distributions import normal_cdf
from rlzoo.contract.ports import Port, output
from rlzoo.models.imitation import TARGET, ChunkPolicy, training_noise
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.cores.windows import ObservationWindow
from rlzoo.nn.layers.denoising import NoiseSchedule, cosine_betas
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, cast, join

START, STEPS = "noise.start", "noise.steps"
ADDED, LEVEL = "noise.added", "noise.level"


class DiffusionPolicy(ChunkPolicy):
    """Diffusion Policy (Chi et al., 2023). Inside, each entry of an action lies in -1..1."""

    implicit = True
    acting_noise = (START, STEPS)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        chunk = settings.group("chunk", WindowedChunkOptions)
        if chunk.radius is None:
            ActionLayout(context.act_space).require("bounded", context.name)
        super().__init__(chunk, context, past=chunk.window - 1)
        self.schedule = _schedule(settings.group("diffusion", DiffusionOptions))
        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.window = ObservationWindow(chunk.window, self.encoder.width)
        options = settings.group("unet", UNetOptions)
        _require_buildable(options, self.horizon)
        self.unet = UNet(self.layout.means, self.window.width, options)

    def denoise(self, observed: Tensor, inputs: Inputs) -> Tensor:
        """The reverse process, from the noise inputs to a scaled chunk."""
        zeros = at_least_float32(observed.new_zeros(*observed.shape[:-1], *self.chunk_shape))
        start = cast(inputs.get(START, zeros), zeros.dtype)
        noise = None
        if STEPS in inputs and self.schedule.sampler == "ddpm":
            noise = cast(inputs[STEPS], zeros.dtype).movedim(-3, 0)
        return self.schedule.sample(lambda x, level: self.unet(x, level, observed), start, noise)

    def loss(self, observed: Tensor, inputs: Inputs) -> Tensors:
        """The squared error in predicting a chunk's noise, or the chunk, at a random level."""
        target = self.scaled(cast(inputs[TARGET], at_least_float32(observed).dtype))
        added = training_noise(self, inputs, ADDED, target)
        share = normal_cdf(training_noise(self, inputs, LEVEL, target[..., 0, 0]))
        level = (share * self.schedule.levels).long().clamp(max=self.schedule.levels - 1)
        predicted = self.unet(self.schedule.noised(target, added, level), level, observed)
        if self.schedule.predicts_noise:
            error, guess = predicted - added, {"predicted_noise": predicted}
        else:
            error, guess = predicted - target, {"predicted_chunk": self.unscaled(predicted)}
        return guess | {"added_noise": added, "loss": self.mean_error(error.square(), inputs)}

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        observed, next_state = self.window(self.encoder(inputs), state, reset)
        outputs: Tensors = {}
        if "denoise" in stages:
            outputs |= self.chunk_outputs(self.denoise(observed, inputs))
        if "loss" in stages:
            outputs |= self.loss(observed, inputs)
        return outputs, next_state

    def declare_stages(self) -> dict[str, Stage]:
        chunk = self.chunk_shape
        state = [Port(name, "state", shape) for name, shape in self.window.shapes.items()]
        noise: dict[str, tuple[int, ...]] = {START: chunk}
        if self.schedule.sampler == "ddpm":
            noise[STEPS] = (self.schedule.steps, *chunk)
        guess = "predicted_noise" if self.schedule.predicts_noise else "predicted_chunk"
        shapes = {guess: chunk, "added_noise": chunk, "loss": ()}
        losses = [output(name, *shape, acting=False) for name, shape in shapes.items()]
        return {
            "observe": Stage(reads=self.observation, state=state),
            "denoise": Stage(self.chunk_ports, after=["observe"], noise=noise),
            "loss": TrainingStage(losses, ["observe"], [TARGET], noise={ADDED: chunk, LEVEL: ()}),
        }

    def next_state(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> Tensors:
        return self.compute_stages(["observe"], self.normalised(inputs), state, reset)[1]

    def in_fewer_steps(self, most: int) -> Self:
        if self.schedule.steps <= most:
            return self
        twin = shallow_copy(self)
        twin.schedule = self.schedule.in_steps(most)
        twin.settle_stages()
        return twin


class UNet(nn.Module):
    """[..., horizon, entries], a noise level, [..., observed] -> their noise or clean values."""

    def __init__(self, entries: int, observed: int, options: UNetOptions) -> None:
        super().__init__()
        widths, shared = options.channels, (options.step_size + observed, options)
        self.condition = Condition(options.step_size)
        self.first = UNetLevel(entries, widths[0], *shared)
        self.down = nn.ModuleList(Down(*pair, *shared) for pair in pairwise(widths))
        self.middle = UNetLevel(widths[-1], widths[-1], *shared)
        self.up = nn.ModuleList(Up(*pair, *shared) for pair in pairwise(widths[::-1]))
        last, groups = nn.Conv1d(widths[0], entries, 1), options.out_groups or options.groups
        self.out = nn.Sequential(*_unit(widths[0], widths[0], options.kernel, groups), last)

    def forward(self, actions: Tensor, level: Tensor, observed: Tensor) -> Tensor:
        condition, skips = self.condition(level, observed).flatten(0, -2), []
        x = self.first(cast(actions, observed.dtype).flatten(0, -3).transpose(1, 2), condition)
        for down in self.down:
            skips.append(x := down(x, condition))
        x = self.middle(x, condition)
        for up in self.up:
            x = up(x, skips.pop(), condition)
        return cast(self.out(x).transpose(1, 2).reshape(actions.shape), actions.dtype)


class Condition(nn.Module):
    """A noise level, [..., observed] -> [..., size + observed], which every block reads."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.frequencies = Constant(np.geomspace(1, 1e-4, size // 2))
        self.layers = nn.Sequential(nn.Linear(size, 4 * size), nn.Mish(), nn.Linear(4 * size, size))

    def forward(self, level: Tensor, observed: Tensor) -> Tensor:
        angles = level.expand(observed.shape[:-1]).unsqueeze(-1) * self.frequencies.on(observed)
        waves = cast(join([angles.sin(), angles.cos()]), observed.dtype)
        return nn.functional.mish(join([self.layers(waves), observed]))


class UNetLevel(nn.Module):
    """Two blocks at one length."""

    def __init__(self, in_channels: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            FiLMBlock(n, width, condition, options) for n in (in_channels, width)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


class Down(UNetLevel):
    """Halves the length first."""

    linear_parts = ("halve",)

    def __init__(self, in_channels: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__(in_channels, width, condition, options)
        self.halve = nn.Conv1d(in_channels, in_channels, 3, stride=2, padding=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return super().forward(self.halve(x), condition)


class Up(UNetLevel):
    """Joins the skip connection of this length, and doubles the length at the end."""

    linear_parts = ("stretch",)

    def __init__(self, in_channels: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__(2 * in_channels, width, condition, options)
        self.stretch = nn.ConvTranspose1d(width, width, 4, stride=2, padding=1)

    def forward(self, x: Tensor, skip: Tensor, condition: Tensor) -> Tensor:  # type: ignore[override]
        y: Tensor = self.stretch(super().forward(torch.cat([x, skip], 1), condition))
        return y


class FiLMBlock(nn.Module):
    """[N, in_channels, length] -> [N, width, length], scaled and shifted by the condition."""

    def __init__(self, in_channels: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__()
        self.scales = options.film_scale
        self.first = nn.Sequential(*_unit(in_channels, width, options.kernel, options.groups))
        self.film = nn.Linear(condition, 2 * width if options.film_scale else width)
        self.second = nn.Sequential(*_unit(width, width, options.kernel, options.groups))
        self.shortcut = None if in_channels == width else nn.Conv1d(in_channels, width, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        film = self.film(condition).unsqueeze(-1)
        if self.scales:
            scale, shift = film.chunk(2, 1)
            y: Tensor = self.second(scale * self.first(x) + shift)
        else:
            y = self.second(self.first(x) + film)
        return y + (x if self.shortcut is None else self.shortcut(x))


def _unit(in_channels: int, width: int, kernel: int, groups: int) -> list[nn.Module]:
    conv = nn.Conv1d(in_channels, width, kernel, padding=kernel // 2)
    return [conv, nn.GroupNorm(groups, width), nn.Mish()]


def _require_buildable(options: UNetOptions, horizon: int) -> None:
    groups, shrink = options.groups, 2 ** max(len(options.channels) - 1, 0)
    narrowest = min(options.channels, default=0) * horizon // shrink
    demands = [
        ("unet.channels", options.channels, "name at least one width"),
        (
            "unet.channels",
            not any(width % groups for width in options.channels),
            f"be multiples of unet.groups={groups}",
        ),
        (
            "unet.out_groups",
            not any(width % (options.out_groups or 1) for width in options.channels[:1]),
            "divide the first of unet.channels",
        ),
        ("unet.kernel", options.kernel % 2, "be odd"),
        ("unet.step_size", options.step_size % 2 == 0, "be even"),
        (
            "chunk.horizon",
            horizon % shrink == 0,
            f"be a multiple of {shrink:,}, since each level of unet.channels halves it",
        ),
        ("unet.groups", narrowest > groups, "leave each group more than one value"),
    ]
    for key, met, demand in demands:
        if not met:
            raise OptionError(f"{key} must {demand}.", key)


def _schedule(options: DiffusionOptions) -> NoiseSchedule:
    levels, steps = options.levels, options.steps or options.levels
    if steps > levels:
        raise OptionError(
            f"diffusion.steps={steps} is more than diffusion.levels={levels}, and each step takes "
            "away at least one level.",
            "diffusion.steps",
        )
    start, end = options.beta_start, options.beta_end
    match options.schedule:
        case "cosine":
            betas = cosine_betas(levels)
        case "linear":
            betas = np.linspace(start, end, levels)
        case "scaled-linear":
            betas = np.linspace(start**0.5, end**0.5, levels) ** 2
    sampler = options.sampler or ("ddim" if steps < levels else "ddpm")
    return NoiseSchedule(betas, steps, sampler, options.clip, options.predicts == "noise")
