"""The .c files that rlzoo writes. They are code, and building the model compiles and runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gymnasium import Space

from rlzoo.c_model.compiled import CompiledFile
from rlzoo.c_model.model import CModel
from rlzoo.c_model.record import FileRecord
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.table import C
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.contract.model import Model
from rlzoo.envs.fitting import TrainedSpace
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import NO_STATISTICS
from rlzoo.spaces.leaves import forms_of, holds_just, leaves_of
from rlzoo.spaces.padding import with_marks
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.spaces.training_env import TrainingRun


@dataclass(kw_only=True)
class CFile(Checkpoint):
    record: FileRecord

    def model(
        self,
        obs_space: SpaceLike | None = None,
        act_space: SpaceLike | None = None,
        options: Mapping[str, Any] | None = None,
        inference_only: bool = False,
        *,
        to_count: bool = False,
    ) -> Model:
        obs, act = self.obs_space, self.act_space
        assert obs is not None and act is not None
        if options:
            raise RlzooError(
                f"{shorten(min(options))} has no effect on {self.path}: a .c file runs as it is."
            )
        if act_space is not None and not self.takes_actions(given := read_space(act_space, "act")):
            raise self.mismatch("action", act, given)
        given = obs if obs_space is None else read_space(obs_space, "obs")
        if not self._takes_observations(given):
            raise self.mismatch("observation", obs, given)
        try:
            model = CModel(self._compiled, with_marks(obs, self.record.padding), act)
        except RlzooError as error:
            raise RlzooError(f"cannot use {self.path}: {error}") from error
        model.notes = [f"From {self.source}. It is compiled and run as it is, and not counted."]
        model.training_env = self.training_env(obs)
        return model

    def trained(self) -> TrainedSpace | None:
        assert self.obs_space is not None
        return self._trained_on(self.obs_space)

    def _takes_observations(self, given: Space[Any]) -> bool:
        """Its own space, or just the keys that it reads."""
        assert self.obs_space is not None
        names = {port.name for port in self.record.inputs}
        read = [leaf for leaf in leaves_of(self.obs_space) if leaf.key("obs") in names]
        return forms_of(given) == forms_of(self.obs_space) or holds_just(given, read)

    @cached_property
    def _compiled(self) -> CompiledFile:
        return CompiledFile(self.path, self.record)


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    path = contents.path
    record = FileRecord.read(path)
    if flags.normalize not in (None, NO_STATISTICS):
        raise RlzooError(
            f"--normalize has no effect on {path}, which runs with the statistics that it was "
            'exported with. To give them to another model alone, write "MODEL(--normalize=FILE)".'
        )
    spaces = read_space(record.obs, "obs"), read_space(record.act, "act")
    file = CFile(path, "a C file by rlzoo", {}, 0, "", *spaces, record=record)
    file.exported, file.presses_fire, file.stacking = True, record.presses_fire, record.library
    file.run = TrainingRun(robot=record.robot)
    return file


#: It is not among FRAMEWORKS, so that no search of a folder ever leads to code.
C_FILE = Framework("C", lambda contents: contents.container == C, _read, options=(), is_export=True)
