"""DreamerV3: a recurrent world model, and an actor and a critic that read its state."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from rlzoo.catalog.options.families import DreamerEncoderOptions, DreamerOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, Ports, by_name, output, with_role
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.cores.core import stacked, unstacked
from rlzoo.nn.cores.rssm import Categoricals, Draw, Recurrence, Restart, Start, with_uniform
from rlzoo.nn.encoders.dreamer import DreamerDecoder, DreamerEncoder, blocks
from rlzoo.nn.heads.critics import ValueHead, over_symlog_bins
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, cast, join, split

NOISE = "noise.latent"


class DreamerV3(Model):
    """Mastering diverse domains through world models (Hafner et al., 2023), as RLlib has it.

    The state is `h`, `z`, and `started`, which is 0 until an episode's first step. `noise.latent`
    draws z from the posterior; without it, z is the mode.
    """

    reads = ("prev_action",)
    reads_mask_leaves = False
    acting_noise = (NOISE,)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.require_fitting_masks()
        options = settings.group("", DreamerOptions)
        dense = blocks(options.width, options.depth)
        self.layout = ActionLayout(context.act_space, "rescaled")
        self.prev_action = ActionFeatures(self.layout, "prev_action")
        if not all(box.finite for box in self.layout.boxes):
            context.note("The action has no bounds, but DreamerV3's means stay within -1..1.")

        reading = settings.group("encoder", DreamerEncoderOptions)
        self.encoder = DreamerEncoder(reading, dense, context)
        h, z = options.recurrent_size, options.latents * options.classes
        self.shapes = {"h": (h,), "z": (options.latents, options.classes), "started": ()}
        self.start, self.restart, self.draw = Start(h), Restart(), Draw()
        self.recurrence = Recurrence(z + self.prev_action.width, options)
        self.posterior = Categoricals(self.encoder.width + h, options)
        self.prior = Categoricals(h, options)
        features = self.feature_size = h + z
        self.actor = DreamerActor(features, self.layout, dense, options.unimix)
        self.critic: Any = None
        self.reward: Any = None
        self.continues: Any = None
        self.decoder: Any = None
        if not context.inference_only:
            estimate = over_symlog_bins(dense, options.bins, options.bin_range)
            self.critic = ValueHead(features, estimate, context)
            self.reward = ValueHead(features, estimate, context, "reward")
            self.continues = mlp(features, 1, dense)
            self.decoder = DreamerDecoder(features, self.encoder, dense)
            #: What makes the targets of the reward and of the value.
            self.bins = self.critic.bins
        self.gives = {port.name for port in self.declare_outputs()}

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self.compute_only(self.gives, inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        embedding = self.encoder(inputs)
        action = self.prev_action(inputs, embedding.dtype)
        given, start = (embedding, action, inputs.get(NOISE), reset), self.start(self.prior)
        if embedding.dim() == 2:
            outputs = now = self._observe_step(state, start, *given)
        else:
            absent = [None] * embedding.shape[1]
            steps = []
            for step in zip(*(absent if x is None else unstacked(x) for x in given), strict=True):
                steps.append(now := self._observe_step(state, start, *step))
                state = _state(now)
            outputs = {name: stacked([step[name] for step in steps]) for name in now}
        if "prior" in only:
            outputs["prior"] = self.prior(outputs["h"])
        outputs |= self._heads(only, outputs["h"], outputs["z"], self.action_mask(inputs))
        if self.decoder is not None and any(name in only for name in self.decoder.shapes):
            outputs |= self.decoder(outputs["features"])
        return outputs, _state(now)

    def _observe_step(
        self,
        state: Inputs,
        start: tuple[Tensor, Tensor],
        embedding: Any,
        action: Any,
        noise: Tensor | None,
        reset: Tensor | None,
    ) -> Tensors:
        h = self.recurrence(*self.restart(state, action, reset, start))
        posterior = self.posterior(join([embedding, h]))
        return {"h": h, "z": cast(self.draw(posterior, noise), h.dtype), "posterior": posterior}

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
        h = self.recurrence(h, z, self.prev_action(previous, h.dtype))
        prior = self.prior(h)
        outputs = {"h": h, "z": cast(self.draw(prior, noise), h.dtype), "prior": prior}
        return outputs | self._heads(self.gives, h, outputs["z"], None), _state(outputs)

    def _heads(self, only: Collection[str], h: Tensor, z: Tensor, mask: Tensor | None) -> Tensors:
        features = join([h, z.flatten(-2)])
        outputs = {"features": features}
        if any(port.name in only for port in self.actor.outputs):
            outputs |= self.actor(features, mask, {})
        for head in (self.critic, self.reward):
            if head is not None and any(port.name in only for port in head.outputs):
                outputs |= head(features, {})
        if "continue_logit" in only:
            outputs["continue_logit"] = at_least_float32(self.continues(features)).squeeze(-1)
        return outputs

    def reconstruction_targets(self, inputs: Inputs) -> Tensors:
        """What each reconstruction should equal: scaled pixels, symlog of vectors, or one-hots."""
        read = [port.name for port in with_role(self.input_ports, "obs") if port.required]
        checked, _ = validation.checked_part(self.input_ports, read, inputs, None)
        return self.encoder.targets(checked)

    def initial_state(self, batch: int) -> Tensors:
        if batch < 1:
            raise RlzooError(f"batch must be at least 1, not {batch}.")
        # A first step takes h and z from the weights again, so that their gradients arrive.
        h, z = (x.detach() for x in self.start(self.prior))
        return {"h": h.repeat(batch, 1), "z": z.repeat(batch, 1, 1), "started": h.new_zeros(batch)}

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {NOISE: self.shapes["z"]}

    @cached_property
    def state_ports(self) -> Ports:
        return by_name(
            Port(name, "state", shape, drawn_by=NOISE if name == "z" else None)
            for name, shape in self.shapes.items()
        )

    def declare_outputs(self) -> list[Port]:
        z = self.shapes["z"]
        shapes = {"h": self.shapes["h"], "z": z, "posterior": z}
        shapes["features"] = (self.feature_size,)
        heads = [*self.actor.outputs]
        if self.decoder is not None:
            shapes |= {"prior": z, "continue_logit": (), **self.decoder.shapes}
            heads += [*self.critic.outputs, *self.reward.outputs]
        return [*(output(name, *shape, acting=False) for name, shape in shapes.items()), *heads]

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "world", "actor": "actor", "critic": "critic"}

    def for_inference(self) -> Self:
        lean = self._without("critic")._without("reward")._without("continues")._without("decoder")
        lean.gives = {port.name for port in lean.declare_outputs()}
        return lean


def _state(step: Inputs) -> Tensors:
    h = step["h"]
    return {"h": h, "z": step["z"], "started": h.new_ones(h.shape[:-1])}


class DreamerActor(Head):
    """Logits with a uniform share; for Boxes, a mean in -1..1 and a std from a second tower."""

    def __init__(
        self, features: int, layout: ActionLayout, dense: OutputOptions, unimix: float
    ) -> None:
        super().__init__()
        self.layout, self.unimix = layout, unimix
        self.layers = mlp(features, layout.logits + layout.means, dense)
        self.std = mlp(features, layout.means, dense) if layout.means else None
        widths = {"logits": layout.logits, "mean": layout.means, "log_std": layout.means}
        self.outputs = [output(name, width) for name, width in widths.items() if width]

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        layout, outputs = self.layout, {}
        parts = split(
            at_least_float32(self.layers(x)), [n for n in (layout.logits, layout.means) if n]
        )
        if layout.logits:
            # Masked twice: the legal choices share the softmax, and the uniform share is theirs.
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
