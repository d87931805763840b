"""ONNX files. They are not rebuilt: the model runs the file's own graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from gymnasium import Space

from rlzoo.catalog.options.values import flatten
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents, reading
from rlzoo.checkpoints.containers.table import ONNX
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.robot.settings import tasks_in_metadata
from rlzoo.checkpoints.statistics import add_assumption, put_in_front
from rlzoo.contract.model import Model
from rlzoo.envs.fitting import TrainedSpace
from rlzoo.errors import RlzooError, require_extra, shorten
from rlzoo.spaces.leaves import forms_of
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.spaces.training_env import FIRE_KEY, STACKING_KEY, Stacking, TrainingRun

if TYPE_CHECKING:
    from rlzoo.onnx_model.graph import OnnxGraph

_RETURNS, _RESCALE = "call.returns", "head.rescale"


@dataclass(kw_only=True)
class OnnxFile(Checkpoint):
    graph: "OnnxGraph"
    takes_returns = adapts_observations = True

    def model(
        self,
        obs_space: SpaceLike | None = None,
        act_space: SpaceLike | None = None,
        options: Mapping[str, Any] | None = None,
        inference_only: bool = False,
        *,
        to_count: bool = False,
    ) -> Model:
        from rlzoo.onnx_model.further_inputs import FURTHER_INPUT, STEP
        from rlzoo.onnx_model.model import OnnxModel, SharedGraph
        from rlzoo.onnx_model.wiring import PIXEL_SCALE, OnnxAnswers, wire

        options = flatten(options or {})
        if others := options.keys() - {_RETURNS, _RESCALE, PIXEL_SCALE, FURTHER_INPUT}:
            raise RlzooError(
                f"{shorten(min(others))} has no effect on {self.path}: an ONNX graph runs as it "
                f"was exported. Its only options are {_RESCALE}, {PIXEL_SCALE} and "
                f"{FURTHER_INPUT}."
            )
        returns, rescale = options.get(_RETURNS), options.get(_RESCALE)
        if not isinstance(rescale, bool | None):
            raise RlzooError(f"{_RESCALE} must be true or false, not {shorten(rescale)}.")
        scale = options.get(PIXEL_SCALE)
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise RlzooError(f"{PIXEL_SCALE} must be a number above 0, not {shorten(scale)}.")
        further = options.get(FURTHER_INPUT)
        if further not in (None, STEP) and not (
            isinstance(further, int | float) and abs(further) < 1e30
        ):
            raise RlzooError(f"{FURTHER_INPUT} must be {STEP} or a number, not {shorten(further)}.")
        answers = OnnxAnswers(
            None if obs_space is None else read_space(obs_space, "obs"),
            None if act_space is None else read_space(act_space, "act"),
            ",".join(returns) if isinstance(returns, list | tuple) else returns,
            rescale,
            scale,
            further,
        )
        try:
            file = SharedGraph(wire(self.graph, answers))
            model = OnnxModel(self.path.name, file, inference_only=inference_only)
        except RlzooError as error:
            raise type(error)(f"cannot use {self.path}: {error}") from error
        except Exception:
            with reading(self.path):
                raise
        if not to_count:
            model.require_running()
            model.require_answers()
        model.options = dict(options)
        model.notes.insert(0, f"From {self.source}. ONNX Runtime runs it as it was exported.")
        if self.origin:
            add_assumption(model, self.origin)
        if self.statistics:
            put_in_front(model, self.statistics)
        model.training_env = self.training_env(self.obs_space)
        return model

    def trained(self) -> TrainedSpace | None:
        return None if self.obs_space is None else self._trained_on(self.obs_space)

    def _takes_observations(self, given: Space[Any]) -> bool:
        assert self.obs_space is not None
        return forms_of(given) == forms_of(self.obs_space)


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    require_extra("onnx", "an ONNX file", "onnx", "onnx_ir", "onnxruntime")
    from rlzoo.onnx_model.files import read_model
    from rlzoo.onnx_model.graph import OnnxGraph
    from rlzoo.onnx_model.wiring import own_spaces

    graph = OnnxGraph(read_model(contents.path))
    producer = shorten(
        f"{graph.model.producer_name or ''} {graph.model.producer_version or ''}", 40
    )
    source = f"an ONNX graph by {producer}" if producer else "an ONNX graph"
    run = TrainingRun(robot=tuple(tasks_in_metadata(graph.metadata)))
    file = OnnxFile(contents.path, source, {}, 0, "", *own_spaces(graph), run=run, graph=graph)
    stacking = graph.metadata.get(STACKING_KEY)
    file.stacking = next((known for known in get_args(Stacking) if known == stacking), None)
    file.presses_fire = graph.metadata.get(FIRE_KEY) == "true"
    return file


FRAMEWORK = Framework(
    "ONNX",
    lambda contents: contents.container == ONNX,
    _read,
    options=(_RETURNS, _RESCALE),
    is_export=True,
)
