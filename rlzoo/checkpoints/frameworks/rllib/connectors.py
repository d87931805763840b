"""The connectors that stood between an RLlib module and its environment."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints.checkpoint import IGNORE_CONNECTORS, Checkpoint
from rlzoo.checkpoints.containers.contents import reading
from rlzoo.checkpoints.containers.pickled_values import as_space, describe_class
from rlzoo.checkpoints.containers.pickles import PickledName, as_dict, read_pickle
from rlzoo.checkpoints.statistics import match_to_observation
from rlzoo.checkpoints.statistics_files import filter_statistics
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes
from rlzoo.questions import NO_STATISTICS, Question, missing_statistics
from rlzoo.spaces.leaves import leaves_of

ARGUMENTS = "class_and_ctor_args.pkl"
WAY_DOWN = ("learner_group", "learner", "rl_module")
_FILTER, _STACKING, _RESCALING = "MeanStdFilter", "FrameStacking", "NormalizeAndClipActions"
# These change no value, or do what the module's saved space and rlzoo's own model show.
_PLAIN = {
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad", "NumpyToTensor"),
    *("AddStatesFromEpisodesToBatch", "AgentToModuleMapping", "BatchIndividualItems"),
    *("WriteObservationsToEpisodes", "FlattenObservations", "AddFeedback", _STACKING),
    *("GetActions", "TensorToNumpy", "UnBatchToIndividualItems", "ModuleToAgentUnmapping"),
    *("RemoveSingleTsTimeRankFromBatch", "ListifyDataForVectorEnv", _RESCALING),
}


@dataclass(frozen=True)
class Pipeline:
    folder: Path
    #: The name of each connector's class, with its module unless it is RLlib's or rlzoo's own.
    names: list[str]
    arguments: list[dict[Any, Any]]
    #: The space that the first connector gets, as it was pickled.
    obs_space: Any

    @property
    def rescales(self) -> bool | None:
        """The `normalize_actions` of a module-to-env pipeline."""
        pairs = zip(self.names, self.arguments, strict=True)
        return next((given.get("normalize_actions") for n, given in pairs if n == _RESCALING), None)


def find_pipeline(home: Path, name: str) -> Pipeline | None:
    """That of the env runner or the algorithm in whose checkpoint the module lies."""
    home = home.resolve()
    folders = [folder for folder in (home, *home.parents[:3]) if folder.name in WAY_DOWN]
    for root in (folder.parent for folder in folders):
        for folder in (root / name, root / "env_runner" / name):
            if (folder / ARGUMENTS).is_file():
                return _read_pipeline(folder)
    return None


def _read_pipeline(folder: Path) -> Pipeline:
    made = as_dict(read_pickle(read_bytes(folder / ARGUMENTS, limits.METADATA_BYTES)))
    spaces, named = made["ctor_args_and_kwargs"]
    names = [_name(kind) for kind, _, _ in named["connectors"]]
    arguments = [as_dict(given) for _, _, given in named["connectors"]]
    return Pipeline(folder, names, arguments, spaces[0] if spaces else None)


def _name(kind: Any) -> str:
    ours = ("ray.rllib.connectors.", "rlzoo.interop.")
    is_known = isinstance(kind, PickledName) and kind.module.startswith(ours)
    return kind.name.lstrip("_") if is_known else describe_class(kind)


def follow_observations(
    checkpoint: Checkpoint, pipeline: Pipeline | None, is_custom: bool, module: str
) -> None:
    """Apply a MeanStdFilter, and ask about any connector that rlzoo does not know.

    `is_custom` is whether the algorithm's config names connectors of its own.
    """
    names = pipeline.names if pipeline else []
    unknown = [name for name in names if name not in (*_PLAIN, _FILTER)]
    if unknown or names.count(_FILTER) > 1 or (is_custom and pipeline is None):
        which = ", ".join(name for name in names if name not in _PLAIN) or "not in the checkpoint"
        about = (
            f"what its env-to-module connectors ({which}) do to observations. To give it "
            "observations as they passed them on"
        )
        checkpoint.questions.append(Question(about, "normalize", (NO_STATISTICS,)))
    elif pipeline and _FILTER in names:
        try:
            _apply_filter(checkpoint, pipeline, module)
        except RlzooError as error:
            reason = str(error).rpartition(".pkl: ")[2].rstrip(".")
            evidence = f"it was trained behind a MeanStdFilter, but {reason}"
            checkpoint.questions.append(missing_statistics(evidence))


def _apply_filter(checkpoint: Checkpoint, pipeline: Pipeline, module: str) -> None:
    assert checkpoint.obs_space is not None
    with reading(file := pipeline.folder / _FILTER / "state.pkl"):
        by_agent = as_dict(read_pickle(read_bytes(file, limits.METADATA_BYTES)))
        if len(by_agent) > 1 and module not in by_agent:
            raise RlzooError(f"each agent has statistics of its own, and none is called {module}")
        found = filter_statistics(
            by_agent.get(module) or next(iter(by_agent.values())), "its MeanStdFilter"
        )
    if found.never_updated:
        raise RlzooError("that was never updated")
    leaves = leaves_of(checkpoint.obs_space)
    given = leaves_of(as_space(pipeline.obs_space)) if pipeline.obs_space else leaves
    if "FlattenObservations" not in pipeline.names and any(f.dtype.kind != "f" for f in given):
        raise RlzooError("that rounds its results to whole numbers, which rlzoo does not")
    found = replace(found, may_be_stacked=_STACKING in pipeline.names)
    match_to_observation(found, leaves, leaves)
    checkpoint.statistics = found


def follow_actions(checkpoint: Checkpoint, pipeline: Pipeline | None, is_custom: bool) -> None:
    unknown = [name for name in pipeline.names if name not in _PLAIN] if pipeline else []
    if unknown or (is_custom and pipeline is None):
        which = ", ".join(unknown) or "not in the checkpoint"
        about = (
            f"what its module-to-env connectors ({which}) do to actions. To get the actions "
            "without them"
        )
        key, answer = IGNORE_CONNECTORS
        checkpoint.questions.append(Question(about, key, (answer,)))


def stacks_frames(pipeline: Pipeline | None, is_custom: bool) -> bool:
    return _STACKING in pipeline.names if pipeline else is_custom
