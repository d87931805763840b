"""What the translations of SB3's policies share: extractors, dense layers and gSDE."""

from typing import Any

import torch
from torch import Tensor

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.pickled_values import as_activation
from rlzoo.checkpoints.frameworks.sb3.extractors import (
    SavedPolicy,
    extractor_of,
    images_of_either_layout,
)
from rlzoo.checkpoints.translation import Translation, UnclaimedTensors, require_zero_based, widths
from rlzoo.questions import SamplingNote
from rlzoo.spaces.leaves import size_of


class Translator:
    """A translation under way. Sizes come from the tensors, which cannot be out of date."""

    def __init__(self, saved: SavedPolicy, checkpoint: Checkpoint, flags: LoadFlags) -> None:
        obs_space, act_space = checkpoint.obs_space, checkpoint.act_space
        assert obs_space is not None and act_space is not None
        require_zero_based(obs_space, act_space, library="SB3")
        self.saved, self.notes, self.act_space = saved, checkpoint.notes, act_space
        self.questions = checkpoint.questions
        self.actions = size_of(act_space)
        self.unclaimed = UnclaimedTensors(saved.tensors)
        self.extractor = extractor_of(saved, obs_space, flags, self.notes)
        turnable = images_of_either_layout(obs_space)
        self.options: dict[str, Any] = {"mask": False, "either_layout": turnable}
        self.options |= self.extractor.options
        self.result = Translation(self.options)
        self.parts = self.result.parts

    def encoders(self, actors: str, critics: str = "", usually_shared: bool = True) -> bool:
        """Map the extractors onto the encoder. Returns True if actor and critic share one."""
        shared = bool(self.saved.setting("share_features_extractor", usually_shared))
        # The default has changed over the versions, and `policy.save` leaves the setting out.
        if addresses := self._addresses(actors):
            shared = self._addresses(critics) in ([], addresses)
        self.extractor.place(self.unclaimed, actors, "encoder", self.result)
        if shared:
            self.unclaimed.take(critics)
        else:
            self.extractor.place(self.unclaimed, critics, "critic.encoder", self.result)
        self.options["shared"] = shared
        return shared

    def after_encoder(self, tensors: list[Tensor]) -> list[Tensor]:
        """Reorder the first layer's columns from SB3's order of observation keys to rlzoo's."""
        if (columns := self.extractor.columns) is None or not tensors:
            return tensors
        # Only a norm's vectors come before the first matrix.
        end = 1 + next(place for place, tensor in enumerate(tensors) if tensor.dim() == 2)
        moved = [
            torch.cat([x[..., columns], x[..., len(columns) :]], -1) if x.dim() else x
            for x in tensors[:end]
        ]
        return [*moved, *tensors[end:]]

    def dense(self, group: str, hidden: list[Tensor], default: str) -> None:
        self.options[f"{group}.hiddens"] = widths(hidden)
        activation = self.saved.arguments.get("activation_fn", default)
        self.options[f"{group}.activation"] = as_activation(activation)

    def exploration(self, log_std: Tensor, start: str, reads_encoder: bool) -> list[Tensor]:
        """gSDE's layers, if it has any of its own under `start`, and its matrix."""
        self.options |= {
            "head.log_std": "sde" if log_std.shape[1] == self.actions else "sde-shared",
            "head.expln": bool(self.saved.setting("use_expln", False)),
            "head.log_std_min": None,
            "head.log_std_max": None,
        }
        self.notes.append(
            SamplingNote(
                "It was trained with gSDE. Sampled actions have its distribution at each step, but "
                "their noise is not held over several steps."
            )
        )
        own = []
        if self.has_sde_input(start):
            own = self.unclaimed.take(f"{start}sde_features_extractor")
            self.options["head.sde_hiddens"] = widths(own)
            reads_encoder = not own
        matrix = self.after_encoder([log_std.T])[0].T if reads_encoder else log_std
        return [*self.after_encoder(own), matrix]

    def has_sde_input(self, start: str = "") -> bool:
        """Whether gSDE reads the features through `sde_net_arch`, which later versions ignore."""
        direct = self.saved.setting("sde_net_arch", None) == [] and self.saved.version < (1, 3)
        return direct or self.unclaimed.has(f"{start}sde_features_extractor")

    def leave_out_critic(self, why: str = "") -> None:
        """Build no critic. `why` is for one that the file has, whose tensors still count."""
        self.options["critic.kind"] = "none"
        for placed in (self.parts, self.result.named):
            for name in [name for name in placed if name.startswith("critic.")]:
                del placed[name]
        if why:
            self.result.partial = True
            self.notes.append(f"The critic is left out of the model, since {why}.")

    def _addresses(self, prefix: str) -> list[int]:
        tensors = self.unclaimed.left.items()
        return [x.data_ptr() for name, x in tensors if name.startswith(f"{prefix}.")]
