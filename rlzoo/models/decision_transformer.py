"""The Decision Transformer."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import DecisionTransformerOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import SCALARS, TARGET_RETURN, Port, Role, output, with_role
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.cores.trajectory import Trajectory, Window, counted
from rlzoo.nn.layers.gpt import STD, GPTLayer, gpt_linear
from rlzoo.nn.layers.init import initialise
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, float_reference


class DecisionTransformer(Model):
    """A GPT on tokens of return-to-go, observation and action (Chen et al., 2021).

    A call runs the whole window again for each step, as the authors do when they act. They train
    on every step of a single window, which is `one_pass`.
    """

    reads: tuple[Role, ...] = ("prev_action", "prev_reward", "target_return", "action")
    optional_reads = ("prev_reward", "target_return", "action")
    reads_mask_leaves = False
    supervised = True
    exact_state = Window.SUMS

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        options = settings.group("", DecisionTransformerOptions)
        size, self.return_scale = options.size, options.return_scale
        if size % options.heads:
            raise OptionError(f"size {size} must be a multiple of heads, {options.heads}.", "size")
        self.layout = layout = _layout(context)
        self.require_fitting_masks()
        self.implicit, self.target_return = bool(layout.means), options.target_return
        self.action, self.previous = (ActionFeatures(layout, n) for n in ("action", "prev_action"))

        self.encoder = build_part(settings.groups["encoder"], context)
        self.window = Window(options.window, self.encoder.width, self.action.width)
        self.tokens = Tokens(self.encoder.width, self.action.width, options)
        self.mask = CausalMask()
        self.layers = nn.ModuleList(
            GPTLayer(size, options.heads, options.dropout, options.layers)
            for _ in range(options.layers)
        )
        self.norm = nn.LayerNorm(size)
        self.predict_action = gpt_linear(size, self.action.width)
        self.predict_obs: Any = None
        self.predict_return: Any = None
        if context.inference_only:
            self.reads = self.reads[:-1]
        else:
            self.predict_obs = gpt_linear(size, self.encoder.width)
            self.predict_return = gpt_linear(size, 1)
        context.note(
            f"Each action reruns the last {options.window:,} steps (window), with the return that "
            "is still to go: target_return, less the rewards so far."
        )

    def aim_for(self, target_return: float) -> None:
        """The option follows, so that a saved file keeps the target."""
        super().aim_for(target_return)
        aimed = {"target_return": self.target_return}
        self.options = self.options | aimed
        self.recipe = self.recipe and replace(self.recipe, options={**self.recipe.options, **aimed})

    def initial_state(self, batch: int) -> Tensors:
        return self.window.initial_state(batch, float_reference(self))

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        given = self._read(inputs)
        leading = given["target"].shape
        given["previous"] = self.previous(inputs, given["action"].dtype)
        if len(leading) == 1:
            given = {name: x.unsqueeze(1) for name, x in given.items()}
            reset = None if reset is None else reset.unsqueeze(1)
        windows, after = self.window(given, state, reset, self.return_scale)
        last = self._transformed(windows)[:, -1]
        return self._predicted(
            last if len(leading) == 1 else last.unflatten(0, leading), inputs
        ), after

    def one_pass(self, inputs: Inputs, first_step: Tensor | int = 0) -> Tensors:
        """The outputs for [B, T] steps of one episode each, where no step sees before the first.

        It reads `action` in place of `prev_action`. `first_step`, one number or [B], is where in
        their episodes the rows begin. Padding at the end of a row changes nothing before it.
        """
        ports = self.input_ports
        if not (actions := with_role(ports, "action")):
            raise RlzooError(f"{self.name} was built for inference, and reads no actions.")
        needed = [port.name for port in with_role(ports, "obs") if port.required]
        needed += [port.name for port in actions]
        needed += [name for name in SCALARS if name in validation.require_dict(inputs)]
        inputs, batch = validation.checked_part(ports, needed, inputs, None)
        given = self._read(inputs)
        if (time := given["target"].shape[1]) > self.window.length:
            raise RlzooError(
                f"one_pass got {time} steps, but acting sees {self.window.length}. Give no more "
                "than that, or raise the option window."
            )
        zeros = self.initial_state(batch)["step"]
        first = _checked_first_step(first_step, batch).to(zeros.device)
        steps, earned = counted(given["reward"], zeros, zeros, None)
        returns = ((given["target"] - earned) / self.return_scale).to(given["action"].dtype)
        steps = (steps + first.reshape(-1, 1)).long()
        rows = Trajectory(returns.unsqueeze(-1), given["features"], given["action"], steps)
        return self._predicted(self._transformed(rows), inputs)

    def _read(self, inputs: Inputs) -> Tensors:
        """With what stands for each input that is left out. No action is seen by its own step."""
        x = self.encoder(inputs)
        zeros = at_least_float32(x.new_zeros(x.shape[:-1]))
        blank = x.new_zeros(*x.shape[:-1], self.action.width)
        return {
            "features": x,
            "target": inputs.get(TARGET_RETURN, zeros + self.target_return),
            "reward": inputs.get("prev_reward", zeros),
            "action": self.action(inputs, x.dtype) if self.action.given(inputs) else blank,
        }

    def _transformed(self, trajectory: Trajectory) -> Tensor:
        """[N, steps, 3, size]"""
        x, visible = self.tokens(trajectory), self.mask(trajectory.steps)
        for layer in self.layers:
            x = layer(x, visible)
        return x.unflatten(1, (-1, 3))  # type: ignore[no-any-return]

    def _predicted(self, tokens: Tensor, inputs: Inputs) -> Tensors:
        """From [..., 3, size]: the observation's token acts, and the action's looks ahead."""
        _, observed, acted = self.norm(tokens).unbind(-2)
        scores = at_least_float32(self.predict_action(observed))
        if self.layout.means:
            outputs = {"mean": scores.tanh()}
        else:
            outputs = {"logits": self.layout.masked(scores, self.action_mask(inputs))}
        if self.predict_obs is not None and self.action.given(inputs):
            outputs["predicted_obs"] = self.predict_obs(acted)
            outputs["predicted_return"] = self.predict_return(acted).squeeze(-1)
        return outputs

    def declare_outputs(self) -> list[Port]:
        ports = [output("mean" if self.layout.means else "logits", self.action.width)]
        if self.predict_obs is not None:
            ports.append(output("predicted_obs", self.encoder.width, acting=False))
            ports.append(output("predicted_return", acting=False))
        return ports

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "predict_obs": "world", "predict_return": "world"}

    def for_inference(self) -> Self:
        lean = self._without("predict_obs")._without("predict_return")
        lean.reads = tuple(role for role in self.reads if role != "action")
        return lean


class Tokens(nn.Module):
    """A Trajectory -> [N, 3 * steps, size]: each step's return-to-go, observation and action."""

    def __init__(self, features: int, actions: int, options: DecisionTransformerOptions) -> None:
        super().__init__()
        size = options.size
        self.embed_return = gpt_linear(1, size)
        self.embed_obs = gpt_linear(features, size)
        self.embed_action = gpt_linear(actions, size)
        self.embed_step = nn.Embedding(options.max_steps, size)
        self.norm = nn.LayerNorm(size)
        #: All that is read of GPT-2's table of positions.
        self.position = nn.Parameter(torch.empty(size))
        self.dropout = nn.Dropout(options.dropout)
        for weight in (self.embed_step.weight, self.position):
            initialise(weight, f"normal(0, {STD})")

    def forward(self, trajectory: Trajectory) -> Tensor:
        returns, features, actions, steps = trajectory
        parts = self.embed_return(returns), self.embed_obs(features), self.embed_action(actions)
        time = self.embed_step(steps.clamp(0, self.embed_step.num_embeddings - 1))
        x = (torch.stack(parts, 2) + time.unsqueeze(2)).flatten(1, 2)
        return self.dropout(self.norm(x) + self.position)  # type: ignore[no-any-return]


class CausalMask(nn.Module):
    """[N, steps] places in the episode -> bool [N, 1, queries, keys]: what each token sees."""

    def forward(self, steps: Tensor) -> Tensor:
        keys = torch.arange(3 * steps.shape[1], device=steps.device)
        queries, first = keys.unsqueeze(-1), -3 * steps[:, 0, None, None, None]
        # What lies before the episode sees itself alone, so that no softmax is over nothing.
        return (keys <= queries) & ((keys >= first) | (keys == queries))


def _checked_first_step(first_step: Tensor | int, batch: int) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        first = torch.as_tensor(first_step)
        if first.shape in ((), (batch,)) and bool(((first >= 0) & (first % 1 == 0)).all()):
            return first
    raise RlzooError(f"first_step must be a whole number from 0, or [{batch}] of them.")


def _layout(context: BuildContext) -> ActionLayout:
    layout = ActionLayout(context.act_space, "rescaled")
    if layout.boxes and (layout.groups or not all(box.finite for box in layout.boxes)):
        raise UnfitSpaceError(
            f"{context.name} needs Box actions with finite bounds, or discrete ones, but the "
            f"action is {shorten(describe(context.act_space))}."
        )
    return layout
