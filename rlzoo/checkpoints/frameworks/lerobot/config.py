"""LeRobot's config.json. Each key in it is implemented, known to serve only training, or refused.

LeRobot writes every key, and its defaults have changed. So only a key that older versions lack has
a default here, which is how those versions behave.
"""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.errors import RebuildError, shorten

CONFIG = "config.json"
STATE, ENV_STATE, ACTION = "observation.state", "observation.environment_state", "action"
#: The residual blocks in each stage.
BACKBONES = {"resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3]}

_OF_TRAINING = {
    *("device", "use_amp", "dtype", "compile_model", "compile_mode", "gradient_checkpointing"),
    *("push_to_hub", "repo_id", "private", "tags", "license"),
    *("pretrained_path", "pretrained_revision", "pretrained_backbone_weights"),
    *("drop_n_last_frames", "crop_is_random", "do_mask_loss_for_padding"),
}
_OF_THE_OPTIMISER = ("optimizer_", "scheduler_")

Mode = Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]
M = TypeVar("M", bound=BaseModel)


class StrictSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Feature(StrictSettings):
    type: str
    shape: tuple[PositiveInt, ...]


class PolicyConfig(StrictSettings):
    input_features: dict[str, Feature]
    output_features: dict[Literal["action"], Feature] = Field(min_length=1)
    #: By the type of a feature, or in 2024 by its name.
    normalization_mapping: dict[str, Mode]
    n_action_steps: int
    vision_backbone: str
    use_peft: Literal[False] = False

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.input_features.items() if feature.type == "VISUAL"]

    @property
    def state(self) -> list[str]:
        """The robot's state, if it has one. LeRobot reads no other feature of that type."""
        return [key for key, x in self.input_features.items() if key == STATE and x.type == "STATE"]

    @property
    def env_state(self) -> list[str]:
        return [key for key, feature in self.input_features.items() if feature.type == "ENV"][:1]

    @property
    def read(self) -> list[str]:
        """The features that the network reads, in the order in which Diffusion joins them."""
        return [*self.state, *self.cameras, *self.env_state]

    def shape(self, key: str) -> tuple[int, ...]:
        """As the network takes it. Some data sets describe their images with the colours last."""
        feature = self.output_features["action"] if key == ACTION else self.input_features[key]
        shape = feature.shape
        if len(shape) != (3 if key in self.cameras else 1):
            raise RebuildError(f"its feature {shorten(key)} has the shape {shape}")
        return (3, *shape[:2]) if len(shape) == 3 and shape[0] != 3 == shape[2] else shape


class ACTConfig(PolicyConfig):
    n_obs_steps: Literal[1]
    chunk_size: int
    replace_final_stride_with_dilation: Literal[False, 0]
    pre_norm: bool
    dim_model: int
    n_heads: int
    dim_feedforward: int
    feedforward_activation: Literal["relu", "gelu"]
    n_encoder_layers: int
    n_decoder_layers: int
    use_vae: bool
    latent_dim: int
    n_vae_encoder_layers: int
    temporal_ensemble_coeff: float | None = None
    dropout: float
    kl_weight: float


class DiffusionConfig(PolicyConfig):
    n_obs_steps: int
    horizon: int
    resize_shape: tuple[int, int] | None = None
    crop_ratio: float = Field(1.0, gt=0, le=1)
    crop_shape: tuple[int, int] | None
    use_group_norm: bool
    spatial_softmax_num_keypoints: int
    use_separate_rgb_encoder_per_camera: bool = False
    down_dims: list[int]
    kernel_size: int
    n_groups: int
    diffusion_step_embed_dim: int
    use_film_scale_modulation: bool
    noise_scheduler_type: Literal["DDPM", "DDIM"] = "DDPM"
    num_train_timesteps: int
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"]
    beta_start: float
    beta_end: float
    prediction_type: Literal["epsilon", "sample"]
    clip_sample: bool
    clip_sample_range: float
    num_inference_steps: int | None

    @property
    def crop(self) -> tuple[int, ...] | None:
        """After a resize, LeRobot goes by the ratio, whatever `crop_shape` says."""
        if self.resize_shape is None:
            return self.crop_shape
        sides = tuple(int(side * self.crop_ratio) for side in self.resize_shape)
        return sides if self.crop_ratio < 1 else None


def is_policy_config(data: Any) -> bool:
    return isinstance(data, dict) and ("input_features" in data or "input_shapes" in data)


def read_policy_config(path: Path, kind: str, answers: Answers) -> tuple[PolicyConfig, Path]:
    """The config of these weights, and its folder. `kind` is the type that the tensors show."""
    found: RunConfig = find_config(path, [CONFIG], lambda x: is_policy_config(x.data), answers)
    if found.path is None:
        cause = "".join(f" ({note.rstrip('.')})" for note in answers.notes[:1])
        raise RebuildError(
            f"it needs the {CONFIG} that LeRobot wrote beside it{cause}, or --set config=FILE"
        )
    data = _in_todays_terms(found.data) if "input_shapes" in found.data else dict(found.data)
    stated = data.pop("type", kind)
    if stated not in ("act", "diffusion"):
        raise RebuildError(
            f"its policy's type is {shorten(stated) or 'another'}, and of LeRobot's, rlzoo has act "
            "and diffusion"
        )
    own = ACTConfig if stated == "act" else DiffusionConfig
    if data.get("use_amp") or data.get("dtype") not in (None, "float32"):
        answers.notes.append("It computes in float32, whatever its config's use_amp and dtype say.")
    kept = {
        key: value
        for key, value in data.items()
        if key not in _OF_TRAINING and not key.startswith(_OF_THE_OPTIMISER)
        if key in own.model_fields or value is not None
    }
    config: PolicyConfig = validated(own, kept, found.path.name)
    if config.cameras and config.vision_backbone not in BACKBONES:
        raise RebuildError(
            f"{found.path.name} sets vision_backbone to {shorten(config.vision_backbone)!r}, and "
            f"rlzoo has {' and '.join(BACKBONES)}"
        )
    return config, found.path.parent


def validated(kind: type[M], data: Any, file: str) -> M:
    """The settings, or a RebuildError that names the first one that rlzoo cannot follow."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        key = shorten(".".join(map(str, problem["loc"]))) or "its content"
        if problem["type"] == "missing":
            raise RebuildError(f"{file} lacks {key}") from None
        fault = problem["msg"].replace("Input should be", "rlzoo takes only")
        if problem["type"] == "extra_forbidden":
            fault = "rlzoo does not implement that"
        given = shorten(repr(problem["input"]), 60)
        raise RebuildError(f"{file} sets {key} to {given}, and {fault}") from None


def _in_todays_terms(saved: dict[str, Any]) -> dict[str, Any]:
    """Until 2025, a feature's name told its type, and each had a normalisation of its own."""

    def feature(key: str, shape: Any) -> dict[str, Any]:
        kind = {ENV_STATE: "ENV", ACTION: "ACTION"}.get(key, "STATE")
        return {"type": "VISUAL" if key.startswith("observation.image") else kind, "shape": shape}

    data = dict(saved)
    modes: dict[str, str] = {}
    for side in ("input", "output"):
        shapes = data.pop(f"{side}_shapes")
        data[f"{side}_features"] = {key: feature(key, shape) for key, shape in shapes.items()}
        modes |= {key: x.upper() for key, x in data.pop(f"{side}_normalization_modes").items()}
    return data | {"normalization_mapping": modes}
