"""Diffusion Policy: a 1-D U-Net that turns noise into a chunk of actions."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import DiffusionOptions, UNetOptions, WindowedChunkOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract.actions import ActionLayout
from rlzoo.models.imitation import TARGET, ChunkPolicy, training_noise, uniform
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.denoising import Schedule
from rlzoo.nn.layers.window import Window
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, cast, join

START, STEPS = "noise.start", "noise.steps"
ADDED, LEVEL = "noise.added", "noise.level"


class DiffusionPolicy(ChunkPolicy):
    """Diffusion Policy (Chi et al., 2023). Inside, each entry of an action lies in -1..1."""

    implicit = True
    acting_noise = (START, STEPS)
    training_outputs = ("loss",)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        ActionLayout(context.act_space).require("bounded", context.name)
        chunk = settings.group("chunk", WindowedChunkOptions)
        super().__init__(chunk, context, past=chunk.window - 1)
        self.schedule = Schedule(settings.group("diffusion", DiffusionOptions))
        self.encoder = build_part(settings.groups["encoder"], context)
        self.window = Window(chunk.window, self.encoder.width)
        options = settings.group("unet", UNetOptions)
        _require_buildable(options, self.horizon)
        self.unet = UNet(self.layout.means, self.window.width, options)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        seen, after = self.window(self.encoder(inputs), state, reset)
        outputs: Tensors = {}
        if self.asks_for_actions(only):
            outputs |= self.chunk_outputs(self._sampled(seen, inputs))
        if self.asks_for_losses(only):
            target = self.scaled(cast(inputs[TARGET], at_least_float32(seen).dtype))
            added = training_noise(self, inputs, ADDED, target)
            share = uniform(training_noise(self, inputs, LEVEL, target[..., 0, 0]))
            level = (share * self.schedule.levels).long().clamp(max=self.schedule.levels - 1)
            predicted = self.unet(self.schedule.noised(target, added, level), level, seen)
            outputs |= {"predicted_noise": predicted, "added_noise": added}
            outputs["loss"] = self.mean_error((predicted - added).square(), inputs)
        return outputs, after

    def _sampled(self, seen: Tensor, inputs: Inputs) -> Tensor:
        zeros = at_least_float32(seen.new_zeros(*seen.shape[:-1], self.horizon, self.layout.means))
        start = cast(inputs.get(START, zeros), zeros.dtype)
        noise = None
        if STEPS in inputs and self.schedule.sampler == "ddpm":
            noise = cast(inputs[STEPS], zeros.dtype).movedim(-3, 0)
        return self.schedule.sample(lambda x, level: self.unet(x, level, seen), start, noise)

    def in_fewer_steps(self, most: int) -> Self:
        options = self.schedule.options
        if self.schedule.steps <= most:
            return self
        twin, fewer = shallow_copy(self), {"steps": most, "sampler": self.schedule.sampler}
        twin.schedule = Schedule(options.model_copy(update=fewer))
        return twin

    def initial_state(self, batch: int) -> Tensors:
        return self.window.initial_state(batch)

    def next_state(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> Tensors:
        after: Tensors = self.window(self.encoder(self.normalised(inputs)), state, reset)[1]
        return after

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        shape = (self.horizon, self.layout.means)
        shapes: dict[str, tuple[int, ...]] = {START: shape}
        if self.schedule.sampler == "ddpm":
            shapes[STEPS] = (self.schedule.steps, *shape)
        return shapes | ({ADDED: shape, LEVEL: ()} if self.target_shape else {})

    def declare_losses(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("predicted_noise", "added_noise"), (self.horizon, self.layout.means))

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor"}


class UNet(nn.Module):
    """[..., horizon, entries], a noise level, [..., observed] -> the noise in those actions."""

    def __init__(self, entries: int, observed: int, options: UNetOptions) -> None:
        super().__init__()
        widths, shared = options.channels, (options.step_size + observed, options)
        self.condition = Condition(options.step_size)
        self.first = Stage(entries, widths[0], *shared)
        self.down = nn.ModuleList(Down(*pair, *shared) for pair in pairwise(widths))
        self.middle = Stage(widths[-1], widths[-1], *shared)
        self.up = nn.ModuleList(Up(*pair, *shared) for pair in pairwise(widths[::-1]))
        last = nn.Conv1d(widths[0], entries, 1)
        self.out = nn.Sequential(*_unit(widths[0], widths[0], options), last)

    def forward(self, actions: Tensor, level: Tensor, seen: Tensor) -> Tensor:
        condition, skips = self.condition(level, seen).flatten(0, -2), []
        x = self.first(cast(actions, seen.dtype).flatten(0, -3).transpose(1, 2), condition)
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

    def forward(self, level: Tensor, seen: Tensor) -> Tensor:
        angles = level.expand(seen.shape[:-1]).unsqueeze(-1) * self.frequencies.on(seen)
        waves = cast(join([angles.sin(), angles.cos()]), seen.dtype)
        return nn.functional.mish(join([self.layers(waves), seen]))


class Stage(nn.Module):
    """Two blocks at one length."""

    def __init__(self, given: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(n, width, condition, options) for n in (given, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


class Down(Stage):
    """Halves the length first."""

    linear_parts = ("halve",)

    def __init__(self, given: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__(given, width, condition, options)
        self.halve = nn.Conv1d(given, given, 3, stride=2, padding=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return super().forward(self.halve(x), condition)


class Up(Stage):
    """Joins what the way down gave at this length, and doubles the length at the end."""

    linear_parts = ("stretch",)

    def __init__(self, given: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__(2 * given, width, condition, options)
        self.stretch = nn.ConvTranspose1d(width, width, 4, stride=2, padding=1)

    def forward(self, x: Tensor, skip: Tensor, condition: Tensor) -> Tensor:  # type: ignore[override]
        y: Tensor = self.stretch(super().forward(torch.cat([x, skip], 1), condition))
        return y


class Block(nn.Module):
    """[N, given, length] -> [N, width, length], with a scale and a shift from the condition."""

    def __init__(self, given: int, width: int, condition: int, options: UNetOptions) -> None:
        super().__init__()
        self.first = nn.Sequential(*_unit(given, width, options))
        self.film = nn.Linear(condition, 2 * width)
        self.second = nn.Sequential(*_unit(width, width, options))
        self.shortcut = None if given == width else nn.Conv1d(given, width, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition).unsqueeze(-1).chunk(2, 1)
        y: Tensor = self.second(scale * self.first(x) + shift)
        return y + (x if self.shortcut is None else self.shortcut(x))


def _unit(given: int, width: int, options: UNetOptions) -> list[nn.Module]:
    conv = nn.Conv1d(given, width, options.kernel, padding=options.kernel // 2)
    return [conv, nn.GroupNorm(options.groups, width), nn.Mish()]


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
