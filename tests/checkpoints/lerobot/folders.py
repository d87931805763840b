"""The policies that LeRobot is asked to write, and a folder of it with what it then did."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

RECORDED = Path(__file__).parent / "recorded"
STATE, ENV = "observation.state", "observation.environment_state"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
#: Each run has two episodes, in two environments.
ENVS, STEPS, RESET_AT = 2, 9, 6

_VECTORS = {STATE: (3,), ENV: (4,)}
_ACT = {"dim_model": 8, "n_heads": 2, "dim_feedforward": 12, "n_encoder_layers": 2}
_ACT |= {"n_vae_encoder_layers": 1, "latent_dim": 3, "chunk_size": 5, "n_action_steps": 4}
_UNET = {"down_dims": (8, 16), "kernel_size": 3, "n_groups": 2, "diffusion_step_embed_dim": 8}
_UNET |= {"horizon": 8, "n_action_steps": 4, "num_train_timesteps": 6}
_ENSEMBLED = {"temporal_ensemble_coeff": 0.3, "n_action_steps": 1}
_DDIM = {"noise_scheduler_type": "DDIM", "num_train_timesteps": 100, "num_inference_steps": 3}


def _modes(**modes):
    return {"normalization_mapping": modes}


#: By name: the minor version of LeRobot, the type, the features' shapes, and the settings.
SMALL = {
    "act": (4, "act", _VECTORS | {"observation.effort": (2,)}, _ACT),
    "act-ensembled": (
        4,
        "act",
        _VECTORS,
        _ACT
        | _ENSEMBLED
        | {"pre_norm": True, "feedforward_activation": "gelu", "n_decoder_layers": 2}
        | _modes(STATE="QUANTILES", ENV="MIN_MAX", ACTION="QUANTILE10"),
    ),
    "act-old": (3, "act", _VECTORS, _ACT | {"use_vae": False}),
    "act-cameras": (4, "act", {WRIST: (3, 40, 70), STATE: (3,), TOP: (3, 66, 36)}, _ACT),
    "diffusion": (4, "diffusion", _VECTORS, _UNET),
    "diffusion-old": (
        3,
        "diffusion",
        _VECTORS,
        _UNET
        | _DDIM
        | {"prediction_type": "sample", "beta_schedule": "linear", "clip_sample_range": 0.7}
        | {"use_film_scale_modulation": False, "n_obs_steps": 3}
        | _modes(STATE="MIN_MAX", ENV="MEAN_STD", ACTION="MEAN_STD"),
    ),
    "diffusion-cameras": (
        4,
        "diffusion",
        {WRIST: (3, 60, 50), **_VECTORS, TOP: (3, 60, 50)},
        _UNET | {"resize_shape": (45, 70), "crop_ratio": 0.9, "spatial_softmax_num_keypoints": 4},
    ),
}
#: Only for the live library.
FURTHER = {
    "act-default": (4, "act", {STATE: (6,), TOP: (3, 96, 128), WRIST: (3, 96, 128)}, {}),
    "act-old-cameras": (3, "act", {TOP: (3, 64, 96), **_VECTORS}, _ACT | _ENSEMBLED),
    "act-resnet34": (
        4,
        "act",
        {STATE: (3,), TOP: (3, 64, 64)},
        _ACT | _ENSEMBLED | {"vision_backbone": "resnet34", "temporal_ensemble_coeff": -0.5},
    ),
    "act-stateless": (4, "act", {ENV: (4,), TOP: (3, 64, 64)}, _ACT | {"pre_norm": True}),
    "diffusion-pusht": (
        3,
        "diffusion",
        {"observation.image": (3, 96, 96), STATE: (2,)},
        {"down_dims": (64, 128, 256)},
    ),
    "diffusion-batch-norms": (
        4,
        "diffusion",
        {WRIST: (3, 71, 67), TOP: (3, 71, 67), STATE: (3,)},
        _UNET
        | _DDIM
        | {"use_group_norm": False, "use_separate_rgb_encoder_per_camera": True}
        | {"crop_shape": (66, 64), "n_obs_steps": 1, "down_dims": (8,)},
    ),
    "diffusion-unclipped": (
        4,
        "diffusion",
        _VECTORS,
        _UNET
        | {"beta_schedule": "scaled_linear", "beta_start": 0.001, "beta_end": 0.1}
        | {"clip_sample": False, "num_train_timesteps": 20, "num_inference_steps": 6},
    ),
}
CASES = SMALL | FURTHER


def observations(name):
    """[STEPS, ENVS, *shape] for each feature. Images are bytes over 255, as a camera's are."""
    found = {}
    for key, shape in CASES[name][2].items():
        draws = _generator(key).random_sample((STEPS, ENVS, *shape))
        found[key] = np.floor(draws * 256) / 255 if len(shape) == 3 else 4 * draws - 1
        if len(shape) == 1:
            # A joint that never moves has no range and no spread.
            found[key][..., 0] = 0.7
    return {key: x.astype(np.float32) for key, x in found.items()}


def is_seeded(name):
    """A ResNet's tensors are too large to keep."""
    return ".backbone." in name and not name.endswith("num_batches_tracked")


def seeded_tensor(name, shape):
    """From NumPy's frozen generator, and of a size that keeps the activations near 1."""
    draws = torch.from_numpy(_generator(name).random_sample(shape)).float()
    if len(shape) > 1:
        return (2 * draws - 1) * (3 / draws[0].numel()) ** 0.5
    if name.endswith("bn2.weight"):
        # Otherwise each residual block adds as much again, and attention magnifies rounding.
        return draws / 2
    return draws + 0.5 if name.endswith(("weight", "running_var")) else draws - 0.5


def _generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def restored(recording, folder):
    """Copy a recorded policy into `folder` as LeRobot wrote it, with its ResNet."""
    shutil.copytree(recording / "policy", folder)
    if shapes := json.loads((recording / "facts.json").read_text())["seeded"]:
        tensors = load_file(file := folder / "model.safetensors")
        tensors |= {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
        file.unlink()
        save_file(tensors, file)
    return folder
