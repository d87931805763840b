"""DreamerV3: a recurrent world model, and an actor and a critic that read its latent state."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.families import DreamerEncoderOptions, DreamerOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import Port, output
from rlzoo.contract.returns import Bins
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.errors import RlzooError
from rlzoo.models.dreamer_encoder import DreamerDecoder, DreamerEncoder
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel, outputs_of
from rlzoo.nn.cores.rssm import RSSM, dreamer_mlp, state_after, with_uniform
from rlzoo.nn.heads.critics import ValueHead
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, join, split

NOISE = "noise.latent"


class _UnbuiltRSSM(RSSM):
    """Its layers are added after the encoder, where DreamerV3's state dict has them."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class DreamerV3(ZooModel, _UnbuiltRSSM):  # type: ignore[misc]
    """Mastering diverse domains through world models (Hafner et al., 2023), as RLlib has it.

    It is an RSSM on the encoded observation. The actor, the critic, the reward, `continues` and
    the decoder all read h and z, joined as `features`.
    """

    acting_noise = (NOISE,)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        self.require_fitting_masks()
        options = settings.group("", DreamerOptions)
        self.layout = ActionLayout(context.act_space, "rescaled")
        self.prev_action = ActionFeatures(self.layout, "prev_action")
        h, z = options.recurrent_size, (options.latents, options.classes)
        self.shapes = {"h": (h,), "z": z, "started": ()}
        features = self.feature_size = h + math.prod(z)
        head = partial(dreamer_mlp, features, options.width, options.depth)

        reading = settings.group("encoder", DreamerEncoderOptions)
        self.encoder = DreamerEncoder(reading, options.width, options.depth, context)
        actions = self.prev_action.width
        self.add_rssm(self.encoder.width, actions, h, options.width, z, options.unimix)
        self.actor = DreamerActor(self.layout, head, options.unimix)
        self.critic: ValueHead | None = None
        self.reward: ValueHead | None = None
        self.continues: Stack | None = None
        self.decoder: DreamerDecoder | None = None
        if not context.inference_only:
            self.bins = Bins(options.bins, -options.bin_range, options.bin_range, "symlog")
            self.critic = ValueHead(head(options.bins, "zeros"), self.bins)
            self.reward = ValueHead(head(options.bins, "zeros"), self.bins, "reward")
            self.continues = head(1)
            self.decoder = DreamerDecoder(features, self.encoder, head)

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        embedding = self.encoder(inputs)
        action = self.prev_action(inputs, embedding.dtype)
        outputs, next_state = self.observe(embedding, action, state, reset, inputs.get(NOISE))
        if "prior" in stages:
            outputs["prior"] = self.prior(outputs["h"])
        outputs |= self.predict(stages, outputs["h"], outputs["z"], self.action_mask(inputs))
        if "decoder" in stages and self.decoder is not None:
            outputs |= self.decoder(outputs["features"])
        return outputs, next_state

    def predict(
        self, stages: Collection[str], h: Tensor, z: Tensor, mask: Tensor | None
    ) -> Tensors:
        """The policy, the value, the reward and whether the episode continues, at a latent."""
        features = join([h, z.flatten(-2)])
        outputs = {"features": features}
        if "actor" in stages:
            outputs |= self.actor(features, mask)
        if "critic" in stages and self.critic is not None:
            outputs |= self.critic(features)
        if "reward" in stages and self.reward is not None:
            outputs |= self.reward(features)
        if "continues" in stages and self.continues is not None:
            outputs["continue_logit"] = at_least_float32(self.continues(features)).squeeze(-1)
        return outputs

    def declare_stages(self) -> dict[str, Stage]:
        def ports(**shapes: tuple[int, ...]) -> list[Port]:
            return [output(name, *shape, acting=False) for name, shape in shapes.items()]

        h, z, after = self.shapes["h"], self.shapes["z"], ["observe"]
        state = [
            Port(name, "state", shape, drawn_by=NOISE if name == "z" else None)
            for name, shape in self.shapes.items()
        ]
        reconstructions = ports(**self.decoder.shapes) if self.decoder else []
        return {
            "observe": Stage(
                ports(h=h, z=z, posterior=z, features=(self.feature_size,)),
                reads=[*self.observation, *self.prev_action.inputs],
                state=state,
                noise={NOISE: z},
            ),
            "prior": TrainingStage(ports(prior=z), after),
            "continues": TrainingStage(ports(continue_logit=()), after, parts=["continues"]),
            "decoder": TrainingStage(reconstructions, after, parts=["decoder"]),
            "actor": Stage(self.actor.outputs, after),
            "critic": TrainingStage(outputs_of(self.critic), after, parts=["critic"]),
            "reward": TrainingStage(outputs_of(self.reward), after, parts=["reward"]),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "world", "actor": "actor", "critic": "critic"}

    def initial_state(self, batch: int) -> Tensors:
        if batch < 1:
            raise RlzooError(f"batch must be at least 1, not {batch}.")
        return RSSM.initial_state(self, batch)

    @property
    def imagines(self) -> bool:
        return True

    def imagine(
        self, state: Inputs, action: Any, noise: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        """The next `h`, a `z` from the prior, and all heads but the decoder on those.

        `noise` is unit normal and shaped as z; without it, z is the mode.
        """
        h, z = (checked_entry(state, name, self.shapes[name]) for name in ("h", "z"))
        for name, x in (("z", z), ("noise", z if noise is None else noise)):
            if x.shape != (wanted := (*h.shape[:-1], *self.shapes["z"])):
                raise RlzooError(f"{name} has shape {tuple(x.shape)}, but needs {wanted}.")
        taken = checked_action(self.layout, action, h.shape[:-1], h.device)
        # Read as a real step reads it, so that a dream gains nothing from leaving the bounds.
        previous = {f"prev_{name}": x for name, x in taken.items()}
        step = self.imagine_step(h, z, self.prev_action(previous, h.dtype), noise)
        return step | self.predict(self.stages, step["h"], step["z"], None), state_after(step)

    def reconstruction_targets(self, inputs: Inputs) -> Tensors:
        """What each reconstruction should equal: scaled pixels, symlog of vectors, or one-hots."""
        checked, _ = validation.checked_part(self.input_ports, self.observation, inputs, None)
        return self.encoder.targets(checked)


class DreamerActor(Head):
    """Logits with a uniform share; for Boxes, a mean in -1..1 and a std from a second MLP."""

    def __init__(self, layout: ActionLayout, head: Callable[[int], Stack], unimix: float) -> None:
        widths = {"logits": layout.logits, "mean": layout.means, "log_std": layout.means}
        super().__init__(layout, [output(name, width) for name, width in widths.items() if width])
        self.layers, self.unimix = head(layout.logits + layout.means), unimix
        self.std = head(layout.means) if layout.means else None

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        layout, outputs = self.layout, {}
        parts = split(
            at_least_float32(self.layers(x)), [n for n in (layout.logits, layout.means) if n]
        )
        if layout.logits:
            # Masked twice: both the softmax and the uniform share go to the legal actions alone.
            groups = split(layout.masked(parts[0], mask), layout.group_widths)
            mixed = [
                self._mixed(y, group.choices)
                for y, group in zip(groups, layout.groups, strict=True)
            ]
            outputs["logits"] = layout.masked(join(mixed), mask)
        if self.std is not None:
            std = 0.1 + 0.9 * (at_least_float32(self.std(x)) + 2).sigmoid()
            outputs |= {"mean": parts[-1].tanh(), "log_std": std.log()}
        return outputs

    def _mixed(self, logits: Tensor, choices: int | None) -> Tensor:
        if choices is None:
            on = (1 - self.unimix) * logits.sigmoid() + self.unimix / 2
            return on.log() - (1 - on).log()
        return with_uniform(logits.unflatten(-1, (-1, choices)), self.unimix).log().flatten(-2)
