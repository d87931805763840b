"""From MODEL and the flags around it to a Model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.catalog.references import is_reference, split_key
from rlzoo.catalog.registry import is_glob
from rlzoo.cli import missing_files
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Source
from rlzoo.cli.own_options import with_own_options
from rlzoo.cli.repeats import warn_if_repeated
from rlzoo.errors import RlzooError
from rlzoo.files import require_free, user_path
from rlzoo.hub import is_on_hub
from rlzoo.progress import working
from rlzoo.questions import NO_STATISTICS, SamplingNote

if TYPE_CHECKING:
    from rlzoo.checkpoints.checkpoint import Checkpoint
    from rlzoo.checkpoints.weights.training_record import TrainingRecord
    from rlzoo.contract.model import Model

#: The flags that say how to call a user's network, and the option that each of them sets.
_CALLING = {"call": "call.method", "returns": "call.returns"}
_ACTS_ITSELF = "it is for your own code, and a checkpoint says how it acts"


class Request:
    def __init__(self, context: Context, model: str, source: Source) -> None:
        self.context = context
        #: MODEL as it was typed. `name` is without its own options, which `source` has.
        self.typed = model
        self.name, self.source = with_own_options(model, source)

    @property
    def is_file(self) -> bool:
        """Whether MODEL is a path. A name of the catalogue comes first."""
        name = self.name
        if is_on_hub(name):
            return True
        on_disk = any(os.path.exists(name + suffix) for suffix in ("", ".zip"))  # noqa: PTH110
        is_code = is_reference(name) or name.endswith(CODE_SUFFIXES)
        like_path = bool(Path(name).suffix) or Path(name).name != name
        is_named = name in self.context.catalog or is_code or not name
        return not is_named and (on_disk or like_path)

    def require_files(self) -> None:
        """Raise if MODEL or a flag names a file that is not there."""
        source = self.source
        if self.is_file:
            missing_files.require_checkpoint(self.name)
        elif source.weights:
            missing_files.require_checkpoint(split_key(source.weights)[0])
        if source.normalize not in (None, NO_STATISTICS):
            missing_files.require_checkpoint(str(source.normalize))
        for reference in (self.name, source.factory):
            missing_files.require_code(reference)
        # `bench` takes a glob too.
        if not (self.is_file or is_glob(self.name)):
            self.context.catalog.get(self.name, missing_files.names_beside(Path(self.name)))

    def checkpoint(self) -> "Checkpoint | None":
        """What the file holds, if MODEL is one."""
        name, source = self.name, self.source
        flags = {flag: getattr(source, flag) for flag in ("normalize", "module", "factory")}
        if source.partial and source.weights is None:
            raise RlzooError(
                "--partial needs --weights. Name a network as MODEL, and the trained file there."
            )
        if not self.is_file:
            self._refuse(
                ["factory"] if source.weights else ["module", "factory"], "it is for checkpoints"
            )
            return None
        self._refuse(["call"], _ACTS_ITSELF)
        self._refuse(["weights"], "a checkpoint has its own. Name a network as MODEL")
        from rlzoo.checkpoints.answers import LoadFlags
        from rlzoo.checkpoints.load import read_checkpoint

        checkpoint = read_checkpoint(name, LoadFlags(config=self.context.common.config, **flags))
        if not checkpoint.takes_returns:
            self._refuse(["returns"], _ACTS_ITSELF)
        return checkpoint

    def options(self, factory: str) -> dict[str, Any]:
        """What the flags set in a model of this factory, after a warning for each key set twice."""
        from rlzoo.catalog.options.factories import FACTORIES
        from rlzoo.catalog.options.settings import canonical
        from rlzoo.catalog.options.values import each_setting, parse_settings

        settings = self.source.settings or []
        options = parse_settings(settings)
        # A user's own code tells keys apart that built-in models take as one.
        distinct = canonical(options) if factory in FACTORIES else options
        given: dict[str, list[str]] = {}
        for key, value in each_setting(settings):
            spelling = key if key in distinct else next(iter(canonical({key: value})))
            given.setdefault(spelling, []).append(str(value))
        if factory in FACTORIES:
            self._refuse(_CALLING, "it is for your own code, and this network is built in")
        for flag, key in _CALLING.items():
            if (text := getattr(self.source, flag)) is not None:
                options[key] = ",".join(part.strip() for part in text.split(","))
                given.setdefault(key, []).append(options[key])
                if not options[key]:
                    raise RlzooError(f"--{flag} is empty. Give it a value, or leave it out.")
        for key, values in given.items():
            advice = " --set holds for the whole command, wherever it stands."
            warn_if_repeated(self.context.out, f"--set {key}", values, advice)
        return options

    def model(
        self,
        environment: Environment,
        *,
        checkpoint: "Checkpoint | None" = None,
        inference_only: bool = False,
        seed: int = 0,
        shapes_suffice: bool = False,
        to_count: bool = False,
    ) -> "Model":
        """The model. Unless it is only `to_count`, one error lists all its open questions."""
        with working(f"loading {self.name}"):
            checkpoint = checkpoint or self.checkpoint()
            model = self._build(environment, checkpoint, inference_only, seed, shapes_suffice)
        model.name += self.typed.removeprefix(self.name).strip()
        environment.ask(model)
        if not to_count:
            if checkpoint and model.open_questions:
                raise checkpoint.unanswered(model.open_questions)
            model.require_answers()
            if model.declared_graph is not None:
                model.require_running()
        return model

    def _build(
        self,
        environment: Environment,
        checkpoint: "Checkpoint | None",
        inference_only: bool,
        seed: int,
        shapes_suffice: bool,
    ) -> "Model":
        if checkpoint:
            options = self.options(checkpoint.translation.factory if checkpoint.translation else "")
            spaces = environment.spaces(checkpoint)
            return checkpoint.model(*spaces, options, inference_only, to_count=True)
        catalog = self.context.catalog
        entry = catalog.get(self.name)
        options = self.options(entry.factory)

        from rlzoo.build import build_or_advise, plan_model

        weights, origin = self.source.weights, self.origin()
        obs, act = environment.spaces(weights=origin.checkpoint if origin else None)
        if origin is None:
            plan = plan_model(entry, obs, act, options, inference_only)
            return build_or_advise(
                plan, catalog, lambda p: p.build(seed, shapes_suffice=shapes_suffice)
            )
        from rlzoo.checkpoints.answers import LoadFlags
        from rlzoo.checkpoints.weights.loading import load_own_weights

        # Whole and in memory, whatever the command needs: the file has values for every part.
        plan = plan_model(entry, obs, act, options)
        model = build_or_advise(plan, catalog, lambda p: p.build(seed))
        partial, has_statistics = self.source.partial, False
        if weights is not None:
            flags = LoadFlags(normalize=origin.for_loading(model), module=self.source.module)
            given = origin.given_statistics()
            model, report, has_statistics = load_own_weights(
                model, weights, flags, partial=partial, plan=plan, seed=seed, statistics=given
            )
            if report:
                self.context.out.besides.setdefault("transfer", report.to_dict())
        origin.complete(model, partial=partial, has_statistics=has_statistics)
        return model.for_inference() if inference_only else model

    def origin(self) -> "TrainingRecord | None":
        """For a network that is no checkpoint: what --weights and --normalize say, if given."""
        source = self.source
        if source.weights is None and source.normalize is None:
            return None
        from rlzoo.checkpoints.weights.training_record import TrainingRecord

        return TrainingRecord.of(source.weights, source.normalize, source.module)

    def require_output(self, output: Path, force: bool) -> None:
        """Raise if this file cannot be written, or is one that the model is read from."""
        # FILE[:KEY], where the colon may also be the file's own.
        weights = self.source.weights
        for name in (self.name, *([weights, weights.rpartition(":")[0]] if weights else [])):
            if _same_file(output, user_path(name)):
                raise RlzooError(
                    f"{output} is the input, which is never written to. Choose another name."
                )
        require_free(output, force)

    def _refuse(self, flags: Iterable[str], reason: str) -> None:
        for flag in flags:
            if getattr(self.source, flag) is not None:
                raise RlzooError(f"--{flag} has no effect on {self.name}: {reason}.")


def _same_file(first: Path, second: Path) -> bool:
    try:
        # Also where the file system ignores letter case.
        return first.samefile(second)
    except (OSError, ValueError):
        return False


def identity(model: "Model") -> dict[str, str]:
    """The model's name, and how its spaces were read."""
    from rlzoo.spaces.describe import describe

    return {"model": model.name, "obs": describe(model.obs_space), "act": describe(model.act_space)}


def untrained_note(model: "Model") -> str:
    return f"the weights of {model.name} are untrained. Name a checkpoint, or add --weights FILE."


def warn_of_assumptions(context: Context, model: "Model", *, samples: bool = False) -> None:
    """Tell the notes that change what the actions mean. The JSON gets those on sampling too."""
    for note in model.assumptions:
        if isinstance(note, SamplingNote) and not samples:
            context.out.told.append(note)
        else:
            context.out.note(note)
