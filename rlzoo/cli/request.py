"""From MODEL and the flags around it to a Model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlzoo.cli.command import Context
from rlzoo.cli.flags import Source, Spaces
from rlzoo.cli.repeats import warn_if_repeated
from rlzoo.errors import RlzooError

if TYPE_CHECKING:
    from rlzoo.checkpoints.contents import Checkpoint
    from rlzoo.contract.model import Model


def given_spaces(spaces: Spaces) -> tuple[Any, Any]:
    """--obs and --act, or else the environment's; None for what was not given."""
    if spaces.env is None:
        return spaces.obs, spaces.act
    from rlzoo.spaces.envs import env_spaces

    obs, act = env_spaces(spaces.env)
    return obs if spaces.obs is None else spaces.obs, act if spaces.act is None else spaces.act


@dataclass(frozen=True)
class Request:
    context: Context
    name: str
    source: Source

    def checkpoint(self) -> "Checkpoint | None":
        """What the file holds, if MODEL is a path. A name of the catalogue comes first."""
        from rlzoo.catalog.references import is_reference

        name, source = self.name, self.source
        on_disk = any(os.path.exists(name + suffix) for suffix in ("", ".zip"))  # noqa: PTH110
        is_code = is_reference(name) or name.endswith(".py")
        like_path = bool(Path(name).suffix) or Path(name).name != name
        flags = {flag: value for flag, value in vars(source).items() if flag != "settings"}
        if name in self.context.catalog or is_code or not name or not (on_disk or like_path):
            for flag, value in flags.items():
                if value is not None:
                    raise RlzooError(f"--{flag} has no effect on {name}: it is for checkpoints.")
            return None
        from rlzoo.checkpoints.load import read_checkpoint
        from rlzoo.checkpoints.reader import Flags

        checkpoint = read_checkpoint(name, Flags(config=self.context.common.config, **flags))
        for warning in checkpoint.warnings:
            self.context.out.warn(warning)
        return checkpoint

    def options(self, factory: str) -> dict[str, Any]:
        """What --set gives to a model of this factory, after a warning for each key set twice."""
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
        for key, values in given.items():
            advice = " --set holds for the whole command, wherever it stands."
            warn_if_repeated(self.context.out, f"--set {key}", values, advice)
        return options

    def model(
        self,
        obs: Any,
        act: Any,
        *,
        checkpoint: "Checkpoint | None" = None,
        inference_only: bool = False,
        seed: int = 0,
        shapes_suffice: bool = False,
    ) -> "Model":
        if checkpoint := checkpoint or self.checkpoint():
            options = self.options(checkpoint.translation.factory if checkpoint.translation else "")
            return checkpoint.model(obs, act, options, inference_only)
        catalog = self.context.catalog
        entry = catalog.get(self.name)
        options = self.options(entry.factory)

        from rlzoo.build import build_or_advise, plan_model

        plan = plan_model(entry, obs, act, options, inference_only)
        return build_or_advise(
            plan, catalog, lambda p: p.build(seed, shapes_suffice=shapes_suffice)
        )


def identity(model: "Model") -> dict[str, str]:
    """The model's name, and how its spaces were read."""
    from rlzoo.spaces.describe import describe

    return {"model": model.name, "obs": describe(model.obs_space), "act": describe(model.act_space)}


def warn_of_assumptions(context: Context, model: "Model") -> None:
    """For commands that do not print notes: these change what the actions mean."""
    for note in model.assumptions:
        context.out.message(note, "note", "yellow")
