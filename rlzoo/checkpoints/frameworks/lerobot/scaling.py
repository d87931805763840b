"""How a LeRobot policy scales its features and actions by the statistics of its data set.

From 0.4 on, two processors beside the weights say that. Before, the model's own buffers did.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat

from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.checkpoints.containers.contents import Contents, reading
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.frameworks.lerobot.config import (
    ACTION,
    Feature,
    Mode,
    PolicyConfig,
    StrictSettings,
    validated,
)
from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Array, Inputs

PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
#: The modules of an older model that hold its statistics.
BUFFERS = ("normalize_inputs", "normalize_targets", "unnormalize_outputs")

_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_EPSILON = 1e-8
_RENAME = "rename_observations_processor"


class Scale(NamedTuple):
    """The network's units are (x - centre) / radius."""

    centre: Array
    radius: Array
    mode: str


@dataclass
class Scaling:
    #: By feature, the action included. Any other passes unchanged.
    scales: dict[str, Scale] = field(default_factory=dict)
    #: From the name of a key that a caller gives to that of the feature.
    renamed: dict[str, str] = field(default_factory=dict)
    #: The file or tensor that the statistics should be in, if they are not at hand.
    missing: str = ""
    #: Whether they are inside the model's own file.
    inside: bool = False


class _Step(StrictSettings):
    registry_name: str
    config: dict[str, Any] = {}  # noqa: RUF012
    state_file: str | None = None


class _Processor(StrictSettings):
    name: str = ""
    steps: list[_Step]


class _Normaliser(StrictSettings):
    eps: PositiveFloat = _EPSILON
    features: dict[str, Feature]
    norm_map: dict[str, Mode]
    normalize_observation_keys: list[str] | None = None


class _Rename(StrictSettings):
    rename_map: dict[str, str] = {}  # noqa: RUF012


class _Device(StrictSettings):
    device: str = ""
    float_dtype: Literal["float32", "float"] | None = None


def read_scaling(contents: Contents, config: PolicyConfig, folder: Path) -> Scaling:
    """As LeRobot's own loader, it prefers the processors to any buffers."""
    present = [name for name in (PREPROCESSOR, POSTPROCESSOR) if (folder / name).is_file()]
    if not present and contents.has(*BUFFERS):
        return _from_buffers(contents, config)
    if not present and all(_mode(config, key) == "IDENTITY" for key in (*config.read, ACTION)):
        return Scaling()
    scaling = Scaling()
    for name, keys in ((PREPROCESSOR, config.read), (POSTPROCESSOR, [ACTION])):
        if name in present:
            _follow(folder / name, keys, config, scaling)
        else:
            scaling.missing = scaling.missing or name
    return scaling


def _mode(config: PolicyConfig, key: str) -> str:
    modes = config.normalization_mapping
    kind = "ACTION" if key == ACTION else config.input_features[key].type
    return modes.get(key, modes.get(kind, "IDENTITY"))


def _from_buffers(contents: Contents, config: PolicyConfig) -> Scaling:
    scaling = Scaling(inside=True)
    for key in (*config.read, ACTION):
        if (mode := _mode(config, key)) != "IDENTITY":
            owner = "unnormalize_outputs" if key == ACTION else "normalize_inputs"
            held = contents.under(f"{owner}.buffer_{key.replace('.', '_')}")
            scaling.scales[key] = _scale(key, mode, held, config, _EPSILON, pads_range=True)
    return scaling


def _follow(path: Path, keys: list[str], config: PolicyConfig, scaling: Scaling) -> None:
    """Add to `scaling` what this processor does to these features."""
    is_first = path.name == PREPROCESSOR
    normaliser = "normalizer_processor" if is_first else "unnormalizer_processor"
    normalised = False
    for step in validated(_Processor, read_config(path), path.name).steps:
        name, where = step.registry_name, f"the {shorten(step.registry_name)} of {path.name}"
        if name == "to_batch_processor":
            validated(StrictSettings, step.config, where)
        elif name == "device_processor":
            validated(_Device, step.config, where)
        elif name == _RENAME and is_first and not (normalised or scaling.renamed):
            scaling.renamed = validated(_Rename, step.config, where).rename_map
        elif name == normaliser and not normalised:
            normalised, own = True, validated(_Normaliser, step.config, where)
            if (saved := _state_of(step, path)) is None:
                scaling.missing = scaling.missing or str(step.state_file)
            else:
                scaling.scales |= _scales(own, saved, keys, config)
        else:
            raise RebuildError(f"rlzoo does not implement {where} at that place")


def _state_of(step: _Step, processor: Path) -> Contents | None:
    """The statistics of a step, or None if its file is not there."""
    if step.state_file is None:
        return Contents(processor, "safetensors", {}, flat=True)
    if Path(step.state_file).name != step.state_file:
        raise RebuildError(
            f"{processor.name} names the state_file {shorten(step.state_file)}, which is not in "
            "its own folder"
        )
    if not (path := processor.parent / step.state_file).is_file():
        return None
    with reading(path):
        contents = open_contents(path)
    if contents is None or contents.container != "safetensors":
        raise RebuildError(f"{path} is not a safetensors file")
    return contents


def _scales(
    own: _Normaliser, saved: Contents, keys: list[str], config: PolicyConfig
) -> dict[str, Scale]:
    scales = {}
    for key in keys:
        chosen = own.normalize_observation_keys is None or key in own.normalize_observation_keys
        if key != ACTION and not (key in own.features and chosen):
            continue
        mode = own.norm_map.get("ACTION" if key == ACTION else own.features[key].type, "IDENTITY")
        held = {name: x for name, x in saved.under(key).items() if "." not in name}
        if held and mode != "IDENTITY":
            scales[key] = _scale(key, mode, held, config, own.eps, pads_range=False)
    return scales


def _scale(
    key: str, mode: str, held: Inputs, config: PolicyConfig, eps: float, *, pads_range: bool
) -> Scale:
    """With `pads_range`, the epsilon is added to every range, and not only to an empty one."""
    first, second = (_values(key, name, held, config.shape(key)[0]) for name in _STATISTICS[mode])
    if mode == "MEAN_STD":
        centre, radius = first, np.maximum(second, 1e-30) if key == ACTION else second + eps
    else:
        span = second - first
        radius = (span + eps if pads_range else np.where(span == 0, eps, span)) / 2
        centre = first + radius
    if (radius <= 0).any() or (mode == "MEAN_STD" and (second < 0).any()):
        raise RebuildError(f"its statistics give {shorten(key)} a negative spread")
    return Scale(centre, radius, mode)


def _values(key: str, name: str, held: Mapping[str, Any], size: int) -> Array:
    """One for each entry of a vector, or for each colour of an image."""
    if name not in held or held[name].numel() not in (1, size):
        raise RebuildError(f"its statistics have no {name} of {size:,} values for {shorten(key)}")
    values = np.broadcast_to(held[name].float().double().numpy().ravel(), size)
    if not np.isfinite(values).all():
        raise RebuildError(
            f"the {name} of {shorten(key)} is not finite, as in a policy that was saved without "
            "its data set's statistics"
        )
    return values
