"""A LeRobot policy from its model.safetensors, and the config and processors beside that."""

from contextlib import suppress
from functools import partial

import numpy as np

from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint, Rebuilt
from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.framework import Framework, rebuilt_from
from rlzoo.checkpoints.frameworks.lerobot.config import (
    ACTION,
    CONFIG,
    ACTConfig,
    DiffusionConfig,
    PolicyConfig,
    is_policy_config,
    read_policy_config,
)
from rlzoo.checkpoints.frameworks.lerobot.networks import translate_act, translate_diffusion
from rlzoo.checkpoints.frameworks.lerobot.observations import Observation, observation_for
from rlzoo.checkpoints.frameworks.lerobot.scaling import BUFFERS, Scale, Scaling, read_scaling
from rlzoo.checkpoints.statistics import MeanVar, Statistics, as_tensors
from rlzoo.checkpoints.translation import Translation
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import NO_STATISTICS, Question

WEIGHTS = "model.safetensors"
_BY_TENSOR = {"model.decoder_pos_embed": "act", "diffusion.unet": "diffusion"}
_NAMES = {"act": "LeRobot's ACT", "diffusion": "LeRobot's Diffusion Policy", "": "LeRobot"}


def _kind(contents: Contents) -> str:
    return next((kind for name, kind in _BY_TENSOR.items() if contents.has(name)), "")


def _recognises(contents: Contents) -> bool:
    """Its other policies are known by their config, so that they can be refused by name."""
    if contents.tensors and _kind(contents):
        return True
    with suppress(RlzooError):
        beside = contents.path.parent / CONFIG
        return contents.path.name == WEIGHTS and is_policy_config(read_config(beside))
    return False


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    if flags.normalize not in (None, NO_STATISTICS):
        raise RlzooError(
            "--normalize FILE does not fit a LeRobot policy, whose statistics scale its actions "
            "too. Put its two processors and their files beside its config."
        )
    checkpoint = Checkpoint(
        contents.path, _NAMES[_kind(contents)], contents.tensors, *_count(contents)
    )
    return rebuilt_from(checkpoint, partial(_rebuilt, contents, flags.normalize is None))


def _count(contents: Contents) -> ParameterCount:
    tensors = contents.tensors
    buffers = [name for name in tensors if name.startswith(BUFFERS)]
    buffers += [name for name in tensors if name.endswith(("pos_enc", "pos_grid"))]
    # ACT's batch norms are frozen, gain and bias too.
    buffers += [n for n, x in tensors.items() if n.startswith("model.backbone.") and x.dim() == 1]
    return count_saved(tensors, buffers=buffers)


def _rebuilt(contents: Contents, wants_statistics: bool, answers: Answers) -> Rebuilt:
    config, folder = read_policy_config(contents.path, _kind(contents), answers)
    scaling = read_scaling(contents, config, folder)
    observation = observation_for(config, scaling.renamed, answers)
    tensors = {name: x for name, x in contents.tensors.items() if not name.startswith(BUFFERS)}
    if isinstance(config, ACTConfig):
        translation = translate_act(tensors, config, observation)
    else:
        assert isinstance(config, DiffusionConfig)
        translation = translate_diffusion(tensors, config, observation)
    scales = _applied_scales(scaling, config, wants_statistics, answers)
    _add_scales(translation, scales, config, observation)
    if unread := [key for key in config.input_features if key not in config.read]:
        answers.notes.append(f"As in LeRobot, nothing reads {shorten(', '.join(unread), 200)}.")
    entries = config.shape(ACTION)[0]
    # Bounds are in the robot's units, which actions are not in while a caller scales them.
    is_scaled = scales or not (scaling.scales or scaling.missing)
    act_space = answers.box(entries) if is_scaled else Answers(answers.path).box(entries)
    return Rebuilt(translation, observation.space, act_space)


def _applied_scales(
    scaling: Scaling, config: PolicyConfig, wanted: bool, answers: Answers
) -> dict[str, Scale]:
    if not (wanted or scaling.inside):
        answers.notes.append(
            "Its processors' statistics are left out: it takes normalised observations, and gives "
            "normalised actions."
        )
        return {}
    if scaling.missing:
        about = (
            f"its statistics, since {shorten(scaling.missing, 120)} is not beside it. Put that "
            "there, or normalise the observations and scale the actions yourself"
        )
        answers.ask(Question(about, "normalize", (NO_STATISTICS,)))
        return {}
    scales = scaling.scales
    done = [
        f"{x} by {scales[x].mode}" if x in scales else f"{x} not at all"
        for x in (*config.read, ACTION)
    ]
    answers.notes.append(
        f"It scales {shorten(', '.join(done), 600)}, as in LeRobot: give it raw observations."
    )
    return scales


def _add_scales(
    translation: Translation,
    scales: dict[str, Scale],
    config: PolicyConfig,
    observation: Observation,
) -> None:
    """Make the scales the encoder's statistics, and the chunk's centre and radius."""
    entries = config.shape(ACTION)[0]
    action = scales.get(ACTION, Scale(np.zeros(entries), np.ones(entries), "IDENTITY"))
    translation.options["chunk.centre"] = action.centre.tolist()
    translation.options["chunk.radius"] = action.radius.tolist()
    moments = {}
    for number, (feature, key) in enumerate(observation.keys.items()):
        if feature in scales:
            moments[key] = MeanVar(scales[feature].centre, scales[feature].radius ** 2)
            layer = "pixels.standardize" if feature in config.cameras else "standardize"
            for name, x in as_tensors(moments[key], moments[key].mean.shape).items():
                translation.named[f"encoder.streams.{number}.{layer}.{name}"] = x
    if moments:
        # Each radius has LeRobot's epsilon in it.
        statistics = Statistics("", moments, eps=0, eps_on="std")
        own = statistics.options(statistics.need_double()) | {"normalize": list(moments)}
        translation.options |= {f"encoder.{key}": value for key, value in own.items()}


FRAMEWORK = Framework("LeRobot", _recognises, _read)
