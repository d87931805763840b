"""The statistics and spaces of training, for a zoo model or for a user's own code."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rlzoo.catalog.references import split_key
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.load import read_checkpoint
from rlzoo.checkpoints.statistics import Statistics, add_assumption, put_in_front
from rlzoo.checkpoints.statistics_files import read_statistics
from rlzoo.contract.model import Model
from rlzoo.custom import wrapping
from rlzoo.errors import RlzooError
from rlzoo.questions import NO_STATISTICS, without
from rlzoo.spaces.parse import SpaceLike
from rlzoo.torch_tools.copies import shallow_copy


def wrap(
    module: object,
    obs_space: SpaceLike,
    act_space: SpaceLike,
    *,
    call: str | None = None,
    returns: str | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    normalize: StrPath | None = None,
) -> Model:
    """Make an existing network a Model, without changing it.

    `module` is an nn.Module, or an object that holds some. The two spaces are those that it was
    made for. `call` names the method or submodule that acts, and `returns` the role of each of its
    results; without them rlzoo finds both by trial calls. `options` are the others under `call.`,
    such as {"call.pixel_scale": 1}. `normalize` is a file of the observation statistics that it
    was trained with, or "none".

    Returns a Model that shares the network's weights.

    >>> model = wrap(torch.nn.Linear(4, 2), "4", "2", returns="logits")
    >>> model(model.example_inputs(8, 1))[0]["logits"].shape
    torch.Size([8, 1, 2])
    """
    if normalize is not None and isinstance(module, Model):
        module = shallow_copy(module)
    model = wrapping.wrap(module, obs_space, act_space, call=call, returns=returns, options=options)
    TrainingRecord(normalize).complete(model)
    return model


@dataclass(frozen=True)
class TrainingRecord:
    """What --normalize, and the file of --weights, say of how a network was trained."""

    normalize: StrPath | None = None
    #: None without --weights, and for a file that no reader opens as a whole.
    checkpoint: Checkpoint | None = None

    @classmethod
    def of(cls, weights: str | None, normalize: StrPath | None, module: str | None) -> Self:
        if weights is None:
            return cls(normalize)
        file, _ = split_key(weights)
        # Loading the weights, or reading the statistics, reports what is wrong with either file.
        with suppress(RlzooError):
            checkpoint = read_checkpoint(file, LoadFlags(normalize=normalize, module=module))
            return cls(normalize, checkpoint.as_weights())
        return cls(normalize)

    def for_loading(self, model: Model) -> StrPath | None:
        """The --normalize with which the weights are read, so that statistics come only once."""
        if self._loads_statistics(model):
            return self.normalize
        has_any = self.normalize is not None or (self.checkpoint and self.checkpoint.statistics)
        return NO_STATISTICS if has_any else None

    def given_statistics(self) -> Statistics | None:
        """Those in the FILE of --normalize."""
        if self.normalize is None or self.normalize == NO_STATISTICS:
            return None
        return self.checkpoint.statistics if self.checkpoint else read_statistics(self.normalize)

    def complete(
        self, model: Model, *, partial: bool = False, has_statistics: bool = False
    ) -> None:
        """Once the model has its weights: give it the statistics and spaces of its training.

        With `has_statistics`, its own code has taken them already.
        """
        file = self.checkpoint
        statistics = file.statistics if file else self.given_statistics()
        if statistics and not (has_statistics or self._loads_statistics(model)):
            try:
                put_in_front(model, statistics)
            except RlzooError as error:
                if not (partial and file and file.library == "sb3"):
                    raise
                raise RlzooError(
                    f"{error}\nWith --set encoder.normalize=true, --partial grows them too."
                ) from error
        if file is not None:
            trained = file.training_env(file.obs_space)
            if partial or file.rebuild is not None:
                trained = replace(trained, obs_space=None, act_space=None)
            if partial:
                trained = replace(trained, run=replace(trained.run, robot=()))
            model.training_env = trained
            if file.origin:
                add_assumption(model, file.origin)
        if self.normalize is not None or statistics:
            model.questions = tuple(without("normalize", model.questions))
        elif file and all(question.key != "normalize" for question in model.questions):
            model.questions += tuple(q for q in file.questions if q.key == "normalize")
        if self.normalize is not None:
            model.training_env = model.training_env.with_answers("normalize")

    def _loads_statistics(self, model: Model) -> bool:
        """Whether an SB3 policy's go into the encoder of the model, along with the weights."""
        file = self.checkpoint
        # A whole zoo model that SB3 trained has no parts, and keeps them in front of it.
        is_sb3 = bool(
            file and file.library == "sb3" and file.translation and file.translation.parts
        )
        return is_sb3 and bool(model.options.get("encoder.normalize"))
