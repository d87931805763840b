"""The Decision Transformer."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.catalog.options.families import DecisionTransformerOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import SCALARS, TARGET_RETURN, Port, output
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel
from rlzoo.nn.cores.windows import Trajectory, TrajectoryWindow, steps_and_rewards
from rlzoo.nn.layers.by_name import initialise
from rlzoo.nn.layers.gpt import STD, GPTLayer, gpt_linear
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class DecisionTransformer(ZooModel):
    """A GPT on tokens of return-to-go, observation and action (Chen et al., 2021).

    A call runs the whole window again for each step, as the authors do when they act. They train
    on every step of a single window, which is `one_pass`.
    """

    supervised = True
    exact_state = TrajectoryWindow.SUMS

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        options = settings.group("", DecisionTransformerOptions)
        size, self.return_scale = options.size, options.return_scale
        if size % options.heads:
            raise OptionError(f"size {size} must be a multiple of heads, {options.heads}.", "size")
        self.layout = layout = _layout(context)
        self.require_fitting_masks()
        self.implicit, self.target_return = bool(layout.means), options.target_return
        self.action, self.previous = (ActionFeatures(layout, n) for n in ("action", "prev_action"))

        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.window = TrajectoryWindow(options.window, self.encoder.width, self.action.width)
        self.tokens = TrajectoryTokens(self.encoder.width, self.action.width, options)
        self.mask = CausalMask()
        self.layers = nn.ModuleList(
            GPTLayer(size, options.heads, options.dropout, options.layers)
            for _ in range(options.layers)
        )
        self.norm = nn.LayerNorm(size)
        self.predict_action = gpt_linear(size, self.action.width)
        self.predict_obs: nn.Linear | None = None
        self.predict_return: nn.Linear | None = None
        if not context.inference_only:
            self.predict_obs = gpt_linear(size, self.encoder.width)
            self.predict_return = gpt_linear(size, 1)

    def transform(self, trajectory: Trajectory) -> Tensor:
        """The GPT, on each step's three tokens: [N, steps, 3, size]."""
        x: Tensor = self.tokens(trajectory)
        visible = self.mask(trajectory.steps)
        for layer in self.layers:
            x = layer(x, visible)
        return torch.unflatten(x, 1, (-1, 3))

    def predict(self, tokens: Tensor, inputs: Inputs, ahead: bool = True) -> Tensors:
        """The action from the observation's token, and with `ahead` what follows the action's."""
        _, observed, acted = self.norm(tokens).unbind(-2)
        scores = at_least_float32(self.predict_action(observed))
        if self.layout.means:
            outputs = {"mean": scores.tanh()}
        else:
            outputs = {"logits": self.layout.masked(scores, self.action_mask(inputs))}
        if ahead and self.predict_obs is not None and self.predict_return is not None:
            outputs["predicted_obs"] = self.predict_obs(acted)
            outputs["predicted_return"] = self.predict_return(acted).squeeze(-1)
        return outputs

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        given = self._read(inputs)
        leading = given["target"].shape
        given["previous"] = self.previous(inputs, given["action"].dtype)
        if len(leading) == 1:
            given = {name: x.unsqueeze(1) for name, x in given.items()}
            reset = None if reset is None else reset.unsqueeze(1)
        windows, next_state = self.window(given, state, reset, self.return_scale)
        last = self.transform(windows)[:, -1]
        tokens = last if len(leading) == 1 else last.unflatten(0, leading)
        return self.predict(tokens, inputs, ahead="look_ahead" in stages), next_state

    def declare_stages(self) -> dict[str, Stage]:
        action = output("mean" if self.layout.means else "logits", self.action.width)
        state = [Port(name, "state", shape) for name, shape in self.window.shapes.items()]
        next_obs = output("predicted_obs", self.encoder.width, acting=False)
        ahead = [next_obs, output("predicted_return", acting=False)]
        reads = [*self.observation, *self.previous.inputs]
        return {
            "act": Stage([action], reads=reads, may_read=SCALARS, state=state),
            "look_ahead": TrainingStage(
                ahead, ["act"], self.action.inputs, parts=["predict_obs", "predict_return"]
            ),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "predict_obs": "world", "predict_return": "world"}

    def one_pass(self, inputs: Inputs, first_step: Tensor | int = 0) -> Tensors:
        """The outputs for [B, T] steps of one episode each, where no step sees before the first.

        It reads `action` in place of `prev_action`. `first_step`, one number or [B], is where in
        their episodes the sequences begin. Padding at the end of one changes nothing before it.
        """
        if self.inference_only:
            raise RlzooError(f"{self.name} was built for inference, and reads no actions.")
        needed = [*self.observation, *self.action.inputs]
        inputs, batch = validation.checked_part(self.input_ports, needed, inputs, None, SCALARS)
        given = self._read(inputs)
        if (time := given["target"].shape[1]) > self.window.length:
            raise RlzooError(
                f"one_pass got {time} steps, but acting sees {self.window.length}. Give no more "
                "than that, or raise the option window."
            )
        zeros = self.initial_state(batch)["step"]
        first = _checked_first_step(first_step, batch).to(zeros.device)
        steps, earned = steps_and_rewards(given["reward"], zeros, zeros, None)
        returns = ((given["target"] - earned) / self.return_scale).to(given["action"].dtype)
        steps = (steps + first.reshape(-1, 1)).long()
        trajectory = Trajectory(returns.unsqueeze(-1), given["features"], given["action"], steps)
        return self.predict(self.transform(trajectory), inputs)

    def _read(self, inputs: Inputs) -> Tensors:
        """The encoded observation and the other inputs, with defaults for those left out."""
        x = self.encoder(inputs)
        zeros = at_least_float32(x.new_zeros(x.shape[:-1]))
        # A step's own action changes only what is predicted after it.
        blank = x.new_zeros(*x.shape[:-1], self.action.width)
        return {
            "features": x,
            "target": inputs.get(TARGET_RETURN, zeros + self.target_return),
            "reward": inputs.get("prev_reward", zeros),
            "action": self.action(inputs, x.dtype) if self.action.inputs[0] in inputs else blank,
        }

    def initial_state(self, batch: int) -> Tensors:
        state = super().initial_state(batch)
        return state | {name: at_least_float32(state[name]) for name in self.exact_state}

    def aim_for(self, target_return: float) -> None:
        """It also sets the option, so that a saved file keeps the target."""
        super().aim_for(target_return)
        aimed = {"target_return": self.target_return}
        self.options = self.options | aimed
        self.recipe = self.recipe and replace(self.recipe, options={**self.recipe.options, **aimed})


class TrajectoryTokens(nn.Module):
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
