"""Reading the files that `rlzoo.save` writes."""

from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.catalog.references import is_reference
from rlzoo.checkpoints.answers import LoadFlags, named_code
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.saving import (
    ARRAY_PREFIX,
    FORMAT_VERSION,
    HEADER_KEY,
    RULES,
    SAMPLE_PREFIX,
    TENSOR_PREFIX,
    VERSION_KEY,
    Header,
    StatisticsHeader,
)
from rlzoo.checkpoints.statistics import MeanVar, Statistics
from rlzoo.checkpoints.translation import Translation
from rlzoo.contract.model import GIVEN_STATISTICS
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import missing_statistics
from rlzoo.spaces.parse import read_space
from rlzoo.spaces.training_env import TrainingRun
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.version import __version__

_MOMENTS = ("mean", "var", "count")


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    path, metadata, tensors = contents.path, contents.metadata, dict(contents.tree)
    if (version := int(metadata[VERSION_KEY])) != FORMAT_VERSION:
        raise RlzooError(
            f"it has format version {version}, and rlzoo {__version__} reads version "
            f"{FORMAT_VERSION}. Upgrade rlzoo to open a newer file."
        )
    sample = {
        n.removeprefix(SAMPLE_PREFIX): tensors.pop(n)
        for n in list(tensors)
        if n.startswith(SAMPLE_PREFIX)
    }
    header = Header.model_validate_json(metadata[HEADER_KEY])
    spaces = read_space(header.obs, "obs"), read_space(header.act, "act")
    source, note = f"rlzoo's {shorten(header.name)}", "The parameters were counted at saving."
    checkpoint = Checkpoint(path, source, tensors, header.params, note, *spaces)
    checkpoint.normalize_given = header.normalize_given
    checkpoint.presses_fire, checkpoint.stacking = header.presses_fire, header.stacking
    checkpoint.run = TrainingRun(robot=header.robot)
    if header.statistics:
        checkpoint.statistics = _take_statistics(header.statistics, tensors, path.name)
        checkpoint.was_behind_statistics = True
    if header.warnings:
        doubts = shorten(" ".join(header.warnings[:10]), 1000)
        checkpoint.questions = [missing_statistics(f"it was saved with the warning: {doubts}")]
        checkpoint.opens_unanswered = True
    for name in [name for name in tensors if name.startswith((TENSOR_PREFIX, ARRAY_PREFIX))]:
        value = tensors.pop(name).numpy() if name.startswith(ARRAY_PREFIX) else tensors.pop(name)
        checkpoint.attributes[name.split(".", 2)[2]] = value
    if header.options.get("encoder.kind") == "timm":
        # The file has the weights, and nothing is fetched on its word.
        header.options["encoder.pretrained"] = False
    translation = Translation(
        header.options, named=tensors, factory=header.factory, inference_only=header.inference_only
    )
    translation.sample = sample
    translation.from_first_release = header.factory not in FACTORIES and header.rules < RULES
    own_code = (
        header.factory if header.factory not in FACTORIES else header.options.get("encoder.kind")
    )
    if header.factory in FACTORIES:
        resolve(FACTORIES[header.factory], [], header.options)
    if header.factory in FACTORIES and not is_reference(own_code):
        if flags.factory is not None:
            raise RlzooError("it holds a built-in network, so --factory would have no effect.")
    elif flags.factory is None:
        checkpoint.rebuild_error = (
            f"it was saved from your own code ({shorten(own_code)}), which rlzoo never imports on "
            "a file's word. Name it again: --factory FILE.py:FACTORY, or factory= in rlzoo.load"
        )
        return checkpoint
    else:
        _name_code(translation, named_code(flags.factory, flags.config))
    checkpoint.translation = translation
    return checkpoint


def _take_statistics(saved: StatisticsHeader, tensors: Tensors, name: str) -> Statistics:
    moments = {}
    for number, key in enumerate(saved.keys):
        own = (tensors.pop(f"{GIVEN_STATISTICS}.leaves.{number}.{part}") for part in _MOMENTS)
        mean, var, count = (tensor.double().numpy() for tensor in own)
        moments[key] = MeanVar(mean, var, float(count))
    return Statistics(name, moments, saved.eps, saved.eps_on, saved.clip, may_be_stacked=True)


def _name_code(translation: Translation, reference: str) -> None:
    """Put the code that the user named where the file had its own reference."""
    if translation.factory in FACTORIES:
        translation.options["encoder.kind"] = reference
    else:
        translation.factory = reference


FRAMEWORK = Framework(
    "rlzoo", lambda contents: HEADER_KEY in contents.metadata, _read, ("factory",), is_export=True
)
