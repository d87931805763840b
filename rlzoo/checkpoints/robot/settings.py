"""A robot's settings under free names: an ONNX file's metadata, or the top of a config."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlzoo.spaces.training_env import ROBOT_KEY, RobotTask
from rlzoo.vocabulary import ACTION, NOISE, REWARD, meaning, says

_OBSERVED = meaning("obs observation command history normalization")
_DRIVEN = ACTION | meaning("joint dof pose stiffness damping kp kd gain control decimation dt")
_SCALE = meaning("scale")
_TRAINING = REWARD | NOISE | meaning("cost penalty curriculum space num")
_METADATA = "the file's metadata"


def tasks_in_metadata(metadata: Mapping[str, str]) -> list[RobotTask]:
    """Those that rlzoo wrote, or else what an exporter such as mjlab's or BeyondMimic's did."""
    with suppress(KeyError, ValidationError):
        return TypeAdapter(list[RobotTask]).validate_json(metadata[ROBOT_KEY])
    own = {key: _parsed(text) for key, text in metadata.items() if not key.startswith("rlzoo.")}
    return [RobotTask(task, plain(values), _METADATA) for task, values in named_settings(own)]


def named_settings(settings: Mapping[Any, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A sentence and its values, for the settings whose names speak of a robot."""
    observed, driven = {}, {}
    for key, value in settings.items():
        if value in (None, "", [], {}) or says(str(key), _TRAINING):
            continue
        if says(str(key), _OBSERVED):
            observed[key] = value
        elif says(str(key), _DRIVEN | _SCALE):
            driven[key] = value
    if observed:
        yield "Build the observation by these settings, with its terms in this order.", observed
    if {"action_scale", "default_joint_pos"} <= driven.keys():
        usual = "The usual target is default_joint_pos + action_scale × action."
        yield f"Drive the joints by these settings. {usual}", driven
    elif driven:
        yield "Apply these settings, as the environment did in training.", driven


def plain(value: Any) -> Any:
    """As JSON can hold it. YAML also has dates, sets and infinities."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _parsed(text: str) -> Any:
    """Metadata is text: JSON, or values between commas."""
    # Deeper JSON is no setting, and would exhaust the stack further on.
    if len(re.findall(r"[\[{]", text)) < 200:
        with suppress(ValueError):
            return json.loads(text)
    if "," in text and not re.search(r"[\[{]", text):
        return [_parsed(item.strip()) for item in text.split(",")]
    return text
