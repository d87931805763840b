"""Zoo models as RLlib RLModules. It needs the `rllib` extra."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.build import create_model
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.registry import load_catalog
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, with_role
from rlzoo.errors import RlzooError, require_extra
from rlzoo.nn.layers.statistics import keeps_statistics
from rlzoo.spaces.images import has_image
from rlzoo.spaces.leaves import assemble, leaves_of, size_of
from rlzoo.torch_tools.tensors import Inputs, Tensors, split

require_extra("rllib", "rlzoo.interop.rllib", "ray")

from ray.rllib.connectors.env_to_module.observation_preprocessor import (  # noqa: E402
    SingleAgentObservationPreprocessor,
)
from ray.rllib.core.columns import Columns  # noqa: E402
from ray.rllib.core.models.catalog import Catalog  # noqa: E402
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI, ValueFunctionAPI  # noqa: E402
from ray.rllib.core.rl_module.rl_module import RLModuleSpec  # noqa: E402
from ray.rllib.core.rl_module.torch import TorchRLModule  # noqa: E402

_ColumnBatch = Mapping[str, Any]
_FEEDBACK_KEYS = {"obs", *FEEDBACK}
_RESCALE = "head.rescale"


def module_spec(
    model: str, options: Mapping[str, Any] | None = None, *, max_seq_len: int = 20, **spec: Any
) -> RLModuleSpec:
    """Make a zoo actor-critic or curiosity model an RLModule.

    `model` is a name of the catalogue, and `options` change it as in `create_model`. `max_seq_len`
    is the length of a recurrent model's training sequences. `spec` goes to RLModuleSpec. Returns
    the spec, as in `config.rl_module(rl_module_spec=module_spec("lstm", {"core.size": 64}))`.
    """
    config = {"model": model, "options": dict(options or {}), "max_seq_len": max_seq_len}
    if load_catalog().get(model).factory in ("icm", "rnd"):
        spec = {"learner_only": True, **spec}
        return RLModuleSpec(module_class=ZooCuriosityModule, model_config=config, **spec)
    return RLModuleSpec(module_class=ZooModule, model_config=config, **spec)


class AddFeedback(SingleAgentObservationPreprocessor):  # type: ignore[misc]
    """An env-to-module connector for models that read the previous action or reward."""

    def recompute_output_observation_space(
        self, input_observation_space: Space[Any], input_action_space: Space[Any]
    ) -> Space[Any]:
        # Episodes hold actions before RLlib clips them, so a Box loses its bounds here.
        free = {
            leaf.path: spaces.Box(-np.inf, np.inf, leaf.shape) if leaf.continuous else leaf.space
            for leaf in leaves_of(input_action_space)
        }
        return spaces.Dict(
            obs=input_observation_space,
            prev_action=_nested_space(assemble(input_action_space, free.__getitem__)),
            prev_reward=spaces.Box(-np.inf, np.inf, ()),
        )

    def preprocess(self, observation: Any, episode: Any) -> dict[str, Any]:
        space = self.input_action_space
        zeros = {leaf.path: np.zeros(leaf.shape, leaf.dtype) for leaf in leaves_of(space)}
        started = episode.t > 0
        return {
            "obs": observation,
            "prev_action": episode.get_actions(-1)
            if started
            else assemble(space, zeros.__getitem__),
            "prev_reward": np.array(episode.get_rewards(-1) if started else 0, np.float32),
        }


class _ZooRLModule(TorchRLModule):  # type: ignore[misc]
    model: Model

    def setup(self) -> None:
        space = self.observation_space
        self.with_feedback = isinstance(space, spaces.Dict) and set(space) == _FEEDBACK_KEYS
        request = (
            self.model_config["model"],
            space["obs"] if self.with_feedback else space,
            self.action_space,
        )
        options = canonical(flatten(self.model_config.get("options") or {}))
        self.model = create_model(*request, options=self.model_config.get("options"))
        # RLlib maps Box actions from -1..1 to the bounds, and the model must do so without it.
        entry = load_catalog().get(self.model_config["model"])
        stated = (options, *entry.layers(has_image(self.model.obs_space)))
        if _RESCALE in self.model.options and not any(_RESCALE in layer for layer in stated):
            self.model = create_model(*request, options=options | {_RESCALE: True})
        if keeps_statistics(self.model):
            warnings.warn(
                f"RLlib never updates the running statistics of {self.model.name}. Call "
                "module.model.update_statistics on the learner's module, or use a connector.",
                stacklevel=2,
            )
        if not self.with_feedback and with_role(self.model.input_ports, *FEEDBACK):
            raise RlzooError(
                f"{self.model.name} reads the previous action or reward. Add the connector: "
                "config.env_runners(env_to_module_connector=lambda *_: AddFeedback())"
            )

    def run(self, batch: _ColumnBatch, model: Model) -> tuple[Tensors, Tensors]:
        """RLlib has a time axis only for modules with a state."""
        by_role = {"obs": batch[Columns.OBS]}
        by_role |= {"next_obs": batch.get(Columns.NEXT_OBS), "action": batch.get(Columns.ACTIONS)}
        if self.with_feedback:
            by_role |= by_role["obs"]
            by_role["next_obs"] = by_role["next_obs"] and by_role["next_obs"]["obs"]
        inputs = {}
        for name, port in model.input_ports.items():
            if (value := by_role.get(port.role)) is not None:
                inputs[name] = port.leaf.pick(value) if port.leaf else value
        boxes = {box.leaf.path: box for box in model.layout.boxes}
        for port in with_role(model.input_ports, "prev_action"):
            if port.leaf and (box := boxes.get(port.leaf.path)):
                # Episodes hold samples, and the model reads the actions that were taken.
                sample = inputs[port.name]
                if model.layout.units == "rescaled" and box.finite:
                    centre, radius = (
                        c.on(sample).view(box.shape) for c in (box.centre, box.radius)
                    )
                    sample = centre + radius * sample
                inputs[port.name] = box.fit(sample)
        first = with_role(model.input_ports, "obs")[0]
        if inputs[first.name].dim() == len(first.shape) + 2:
            return model(inputs, batch.get(Columns.STATE_IN), None)  # type: ignore[no-any-return]
        return model.one_step(inputs, {}, None)


class ZooModule(_ZooRLModule, ValueFunctionAPI):  # type: ignore[misc]
    """`model_config` holds `model`, `options` and, for a recurrent model, `max_seq_len`."""

    def setup(self) -> None:
        super().setup()
        model, outputs = self.model, self.model.output_ports
        if model.layout.agents:
            raise RlzooError(
                f"{model.name} acts for all agents at once, and RLlib gives a module one agent's "
                "observations. Map its agents to one single-agent model, such as gru."
            )
        gaussian = "log_std" in outputs and model.layout.units in ("action", "rescaled")
        if "value" not in outputs or not (gaussian if model.layout.means else "logits" in outputs):
            raise RlzooError(
                f"{model.name} is not an actor-critic with logits or a plain Gaussian and a state "
                "value, which is what RLlib's PPO, APPO and IMPALA train."
            )
        if any(f.binary or (f.categorical and f.bounds[0].any()) for f in model.layout.leaves):
            raise RlzooError("RLlib has no distribution for MultiBinary actions or a `start`.")
        # A Catalog also plans an encoder, and has none for most of the observations that we read.
        catalog = Catalog(spaces.Box(0, 1, (1,)), self.action_space, {})
        self.action_dist_cls = catalog.get_action_dist_cls(framework="torch")

    def get_initial_state(self) -> dict[str, Any]:
        return {
            name: x[0].detach().cpu().numpy() for name, x in self.model.initial_state(1).items()
        }

    def compute_values(self, batch: _ColumnBatch, embeddings: Any = None) -> Tensor:
        return self.run(batch, self.model)[0]["value"] if embeddings is None else embeddings[..., 0]

    def _forward(self, batch: _ColumnBatch, **kwargs: Any) -> dict[str, Any]:
        # A critic with a state of its own must see every step, since training starts from it.
        lean = all(port.acting for port in self.model.state_ports.values())
        model = self.model.for_inference() if lean else self.model
        return self._columns(*self.run(batch, model))

    def _forward_train(self, batch: _ColumnBatch, **kwargs: Any) -> dict[str, Any]:
        outputs, state = self.run(batch, self.model)
        # RLlib hands the embeddings back to compute_values, so the values travel as those.
        return self._columns(outputs, state) | {Columns.EMBEDDINGS: outputs["value"].unsqueeze(-1)}

    def _columns(self, outputs: Inputs, state: Tensors) -> dict[str, Any]:
        """RLlib takes the outputs action by action: logits, or means and then log-stds."""
        leaves = self.model.layout.leaves
        parts: dict[Any, list[Tensor]] = {leaf: [] for leaf in leaves}
        for name in ("logits", "mean", "log_std"):
            if own := [leaf for leaf in leaves if leaf.continuous == (name != "logits")]:
                pieces = split(outputs[name], [size_of(leaf.space) for leaf in own])
                for leaf, piece in zip(own, pieces, strict=True):
                    parts[leaf].append(piece)
        joined = torch.cat([piece for pieces in parts.values() for piece in pieces], -1)
        return {Columns.ACTION_DIST_INPUTS: joined} | ({Columns.STATE_OUT: state} if state else {})


class ZooCuriosityModule(_ZooRLModule, SelfSupervisedLossAPI):  # type: ignore[misc]
    """`icm` or `rnd`, for RLlib's curiosity learners."""

    def compute_self_supervised_loss(
        self, *, learner: Any, module_id: str, config: Any, fwd_out: _ColumnBatch, **kwargs: Any
    ) -> Tensor:
        terms = {name: fwd_out[name].mean() for name in fwd_out if name.endswith("_loss")}
        terms["mean_intrinsic_rewards"] = fwd_out[Columns.INTRINSIC_REWARDS].mean()
        learner.metrics.log_dict(terms, key=module_id, window=1)
        # RLlib's learner insists on a weight of its own, which must then be the one that counts.
        beta = config.learner_config_dict.get("forward_loss_weight")
        if beta is not None and "inverse_loss" in terms:
            return beta * terms["forward_loss"] + (1 - beta) * terms["inverse_loss"]  # type: ignore[no-any-return]
        return fwd_out["loss"].mean()  # type: ignore[no-any-return]

    def _forward_train(self, batch: _ColumnBatch, **kwargs: Any) -> dict[str, Any]:
        outputs, _ = self.run(batch, self.model)
        return {Columns.INTRINSIC_REWARDS: outputs.pop("intrinsic_reward"), **outputs}

    def _forward(self, batch: _ColumnBatch, **kwargs: Any) -> dict[str, Any]:
        raise RlzooError(f"{self.model.name} chooses no action. Only a learner runs it.")


def _nested_space(value: Any) -> Space[Any]:
    if isinstance(value, dict):
        return spaces.Dict({key: _nested_space(child) for key, child in value.items()})
    return spaces.Tuple(map(_nested_space, value)) if isinstance(value, tuple) else value
