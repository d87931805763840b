"""The options and tensor names of LeRobot's two networks, in the zoo's terms."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from rlzoo import limits
from rlzoo.checkpoints.frameworks.lerobot.config import (
    BACKBONES,
    ACTConfig,
    DiffusionConfig,
    PolicyConfig,
)
from rlzoo.checkpoints.frameworks.lerobot.observations import Observation
from rlzoo.checkpoints.translation import Translation
from rlzoo.torch_tools.tensors import Inputs, Tensors

#: Patterns and their replacements, which apply one after the other.
Renaming = Sequence[tuple[str, str]]

_RESNET: Renaming = (
    # ACT keeps torchvision's names for the stem and the stages, and Diffusion numbers them.
    (r"^conv1\.", "0."),
    (r"^bn1\.", "1."),
    *((rf"^layer{stage}\.", f"{stage + 3}.") for stage in (1, 2, 3, 4)),
    (r"\.conv1\.", ".first.0."),
    (r"\.bn1\.", ".first.1."),
    (r"\.conv2\.", ".second.0."),
    (r"\.bn2\.", ".second.1."),
    (r"\.downsample\.", ".shortcut."),
    (r"\.running_(mean|var)$", r".\1"),
    (r"\.num_batches_tracked$", ".count"),
)
_ACT: Renaming = (
    (r"^(decoder\.layers\.\d+)\.norm2\.", r"\1.cross_attention.norm."),
    (r"\.multihead_attn\.", ".cross_attention.heads."),
    (r"\.self_attn\.", ".attention.heads."),
    (r"\.norm1\.", ".attention.norm."),
    (r"\.norm[23]\.", ".feed_forward.norm."),
    (r"\.linear1\.", ".feed_forward.layers.0."),
    (r"\.linear2\.", ".feed_forward.layers.3."),
    (r"^(encoder|decoder)\.layers\.", r"transformer.\1."),
    (r"^encoder\.norm\.", "transformer.encoder_norm."),
    (r"^decoder\.norm\.", "transformer.norm."),
    (r"^decoder_pos_embed\.weight$", "transformer.queries"),
    (r"^encoder_1d_feature_pos_embed\.", "transformer.positions."),
    (r"^encoder_latent_input_proj\.", "transformer.tokens.0."),
    (r"^encoder_img_feat_input_proj\.", "transformer.cells.token."),
    (r"^action_head\.", "head."),
    (r"^vae_encoder\.", "style."),
    (r"^vae_encoder_cls_embed\.weight$", "style.summary"),
    (r"^vae_encoder_robot_state_input_proj\.", "style.state."),
    (r"^vae_encoder_action_input_proj\.", "style.action."),
    (r"^vae_encoder_latent_output_proj\.", "style.out."),
)
_UNET: Renaming = (
    (r"^diffusion_step_encoder\.1\.", "condition.layers.0."),
    (r"^diffusion_step_encoder\.3\.", "condition.layers.2."),
    (r"^mid_modules\.", "middle.blocks."),
    (r"^up_modules\.(\d+)\.([01])\.", r"up.\1.blocks.\2."),
    (r"^up_modules\.(\d+)\.2\.", r"up.\1.stretch."),
    (r"^final_conv\.0\.block\.", "out."),
    (r"^final_conv\.1\.", "out.3."),
    (r"\.conv1\.block\.", ".first."),
    (r"\.conv2\.block\.", ".second."),
    (r"\.cond_encoder\.1\.", ".film."),
    (r"\.residual_conv\.", ".shortcut."),
)
_KEYPOINTS: Renaming = (
    (r"^pool\.nets\.", "convs.keypoints."),
    (r"^pool\.pos_grid$", "convs.softmax.grid"),
    (r"^out\.", "dense.0."),
)
_SCHEDULES = {"squaredcos_cap_v2": "cosine", "linear": "linear", "scaled_linear": "scaled-linear"}
# LeRobot does not pass `n_groups` on to its last block.
_OUT_GROUPS = 8


def translate_act(saved: Inputs, config: ACTConfig, observation: Observation) -> Translation:
    keys, tensors = observation.keys, _under("model", saved)
    plays_all = config.n_action_steps == config.chunk_size
    options = {
        "chunk.horizon": config.chunk_size,
        # On auto where that is the same, so that chunk.ensemble can be set alone.
        "chunk.played": None if plays_all else config.n_action_steps,
        "chunk.ensemble": config.temporal_ensemble_coeff,
        "transformer.width": config.dim_model,
        "transformer.feed_forward": config.dim_feedforward,
        "transformer.heads": config.n_heads,
        "transformer.encoder_layers": config.n_encoder_layers,
        "transformer.decoder_layers": config.n_decoder_layers,
        "transformer.dropout": config.dropout,
        "transformer.activation": config.feedforward_activation,
        "transformer.pre_norm": config.pre_norm,
        "transformer.cell_tokens": bool(config.cameras),
        "style.size": config.latent_dim,
        "style.inferred": config.use_vae,
        "style.layers": config.n_vae_encoder_layers if config.use_vae else 1,
        "style.kl_weight": config.kl_weight,
        "style.reads": [keys[feature] for feature in config.state],
    }
    options |= _encoder(config, observation, conv_norm="frozen", flatten="hwc", shared=True)
    tensors.pop("vae_encoder_pos_enc", None)
    named: Tensors = {}
    if config.cameras:
        resnet = _resnet(_take("backbone", tensors))
        for feature in config.cameras:
            named |= _in_stream(feature, observation, resnet)
    # The zoo's tokens come in the order of their keys. Attention does not mind, as long as each
    # keeps its position.
    theirs = [*config.state, *config.env_state]
    ours = [feature for feature in keys if feature in theirs]
    for number, feature in enumerate(ours, 1):
        owner = "robot_state" if feature in config.state else "env_state"
        projection = _take(f"encoder_{owner}_input_proj", tensors)
        named |= {f"transformer.tokens.{number}.{name}": x for name, x in projection.items()}
    named |= _renamed(tensors, _ACT)
    rows, positions = [0, *(1 + theirs.index(x) for x in ours)], "transformer.positions.weight"
    if len(named[positions]) == len(rows):
        named[positions] = named[positions][rows]
    if "style.summary" in named:
        named["style.summary"] = named["style.summary"].flatten()
    if (cells := "transformer.cells.token.weight") in named:
        named[cells] = named[cells].flatten(1)
    return Translation(options, named=named, factory="act")


def translate_diffusion(
    saved: Inputs, config: DiffusionConfig, observation: Observation
) -> Translation:
    tensors, separate = _under("diffusion", saved), config.use_separate_rgb_encoder_per_camera
    options = {
        "chunk.horizon": config.horizon,
        "chunk.played": config.n_action_steps,
        "chunk.window": config.n_obs_steps,
        "unet.channels": config.down_dims,
        "unet.kernel": config.kernel_size,
        "unet.groups": config.n_groups,
        "unet.out_groups": _OUT_GROUPS,
        "unet.step_size": config.diffusion_step_embed_dim,
        "unet.film_scale": config.use_film_scale_modulation,
        "diffusion.levels": config.num_train_timesteps,
        "diffusion.steps": config.num_inference_steps,
        "diffusion.sampler": config.noise_scheduler_type,
        "diffusion.schedule": _SCHEDULES[config.beta_schedule],
        "diffusion.predicts": "noise" if config.prediction_type == "epsilon" else "actions",
        "diffusion.clip": config.clip_sample_range if config.clip_sample else None,
    }
    if options["diffusion.schedule"] != "cosine":
        options |= {
            "diffusion.beta_start": config.beta_start,
            "diffusion.beta_end": config.beta_end,
        }
    options |= _encoder(
        config,
        observation,
        conv_norm="group" if config.use_group_norm else "batch",
        resize=config.resize_shape and list(config.resize_shape),
        crop=config.crop and list(config.crop),
        keypoints=config.spatial_softmax_num_keypoints,
        image_hiddens=[2 * config.spatial_softmax_num_keypoints],
        shared=not separate,
    )
    named: Tensors = {}
    shared = {} if separate or not config.cameras else _take("rgb_encoder", tensors)
    for number, feature in enumerate(config.cameras):
        camera = _take(f"rgb_encoder.{number}", tensors) if separate else dict(shared)
        resnet = _resnet(_take("backbone", camera))
        named |= _in_stream(feature, observation, resnet | _renamed(camera, _KEYPOINTS))
    unet = _renamed(_take("unet", tensors), [*_down_modules(len(config.down_dims)), *_UNET])
    columns = _condition_columns(config, observation)
    for name, x in unet.items():
        is_film = name.endswith(".film.weight") and x.shape[1:] == columns.shape
        named[f"unet.{name}"] = x[:, columns] if is_film else x
    return Translation(options, named=named | tensors, factory="diffusion-policy")


def _encoder(config: PolicyConfig, observation: Observation, **for_cameras: Any) -> dict[str, Any]:
    if not config.cameras:
        return {"encoder.hiddens": []}
    own = {"kind": "resnet", "stage_blocks": BACKBONES[config.vision_backbone]}
    own |= {"layout": observation.layout, **for_cameras}
    return {f"encoder.{key}": value for key, value in own.items()}


def _resnet(saved: Inputs) -> Tensors:
    tensors = _renamed(saved, _RESNET)
    # A frozen batch norm counts no batches.
    norms = [name.removesuffix(".mean") for name in tensors if name.endswith(".mean")]
    tensors = {f"{norm}.count": torch.tensor(0) for norm in norms} | tensors
    return {f"convs.resnet.{name}": x for name, x in tensors.items()}


def _in_stream(feature: str, observation: Observation, tensors: Inputs) -> Tensors:
    number = list(observation.keys).index(feature)
    return {f"encoder.streams.{number}.{name}": x for name, x in tensors.items()}


def _down_modules(count: int) -> Renaming:
    """LeRobot halves the length at the end of a level, and the zoo at the start of the next."""
    levels = ["first", *(f"down.{number}" for number in range(count - 1))]
    return [
        *((rf"^down_modules\.{n}\.([01])\.", rf"{x}.blocks.\1.") for n, x in enumerate(levels)),
        *((rf"^down_modules\.{n}\.2\.", f"{x}.halve.") for n, x in enumerate(levels[1:])),
    ]


def _condition_columns(config: DiffusionConfig, observation: Observation) -> torch.Tensor:
    """For each of the condition's values in the zoo's order of keys, its place in LeRobot's."""
    keypoints = 2 * config.spatial_softmax_num_keypoints
    widths = [keypoints if x in config.cameras else config.shape(x)[0] for x in config.read]
    size, start = sum(widths), config.diffusion_step_embed_dim
    limits.within(start + size * config.n_obs_steps, limits.WIDTH, "the width of its condition")
    places = dict(zip(config.read, torch.arange(size).split(widths), strict=True))
    one_step = torch.cat([places[feature] for feature in observation.keys])
    steps = start + size * torch.arange(config.n_obs_steps)
    return torch.cat([torch.arange(start), (steps[:, None] + one_step).flatten()])


def _under(prefix: str, tensors: Inputs) -> Tensors:
    """The tensors without this prefix. One that lacks it stays, to be refused by name."""
    return {name.removeprefix(f"{prefix}."): x for name, x in tensors.items()}


def _take(prefix: str, tensors: Tensors) -> Tensors:
    names = [name for name in tensors if name.startswith(f"{prefix}.")]
    return {name.removeprefix(f"{prefix}."): tensors.pop(name) for name in names}


def _renamed(tensors: Inputs, renaming: Renaming) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renaming:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed
