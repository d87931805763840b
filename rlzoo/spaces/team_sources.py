"""From what --env and --wrap name to an environment of several agents."""

import contextlib
import importlib
import pkgutil
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rlzoo.catalog.references import is_reference
from rlzoo.errors import RlzooError, nearest, require_extra, shorten
from rlzoo.guard.hooks import install
from rlzoo.spaces.envs import Env, failing_as, is_id, search_working_folder
from rlzoo.spaces.stacking import GYMNASIUM
from rlzoo.spaces.team_envs import TeamEnv
from rlzoo.spaces.wrappers import Loader, ShortWrappers, Wrapper

_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_IN_THE_EXTRA = ("pettingzoo", "mpe2")


def from_module(name: str) -> Any:
    """The `parallel_env` of the module that `name` is; None if `name` does not look like one."""
    path, colon, _ = name.partition(":")
    if path.endswith(".py") or is_id(name, gymnasiums_own=True):
        return None
    if (package := path.partition(".")[0]) in _IN_THE_EXTRA:
        require_extra("multi-agent", shorten(name), package)
    if colon or not _MODULE.fullmatch(name):
        return None
    search_working_folder()
    install()
    with contextlib.redirect_stdout(sys.stderr), failing_as(f"import {name}"):
        if find_spec(package) is None:
            return None
        parent, _, last = name.rpartition(".")
        inside = getattr(importlib.import_module(parent), "__path__", [])
        if last not in (known := [module.name for module in pkgutil.iter_modules(inside)]):
            raise RlzooError(
                f"{shorten(parent)} has no module {shorten(last)!r}.{nearest(last, known)} "
                f"For a class or a function, write --env {shorten(parent)}:NAME."
            )
        module = importlib.import_module(name)
        if not hasattr(module, "parallel_env"):
            raise RlzooError(
                f"{name} has no parallel_env, which makes a PettingZoo environment whose agents "
                f"act at once. Name another class or function with --env {name}:NAME."
            )
    return module.parallel_env


def team_env(
    name: str, env: Any, wrappers: Sequence[Wrapper], load: Loader
) -> tuple[Env, list[str]]:
    """PettingZoo's environment in its wrappers and as one of Gymnasium's, and notes."""
    for wrapper in wrappers:
        if not is_reference(wrapper.name):
            raise RlzooError(
                f"--wrap {shorten(wrapper.text)} is for one agent, and {name} has several. Name a "
                "wrapper of PettingZoo environments, as in --wrap supersuit:frame_stack_v1."
            )
        env = wrapper.around(env, ShortWrappers(GYMNASIUM), load)
    with contextlib.redirect_stdout(sys.stderr), failing_as(f"make the environment {name}"):
        try:
            team = TeamEnv(env)
        except RlzooError as error:
            raise RlzooError(f"cannot use {name}: {error}") from None
    listed = shorten(", ".join(map(str, team.names)), 80)
    notes = [f"The agents are {listed}. The team's reward is the sum of theirs."]
    if not team.has_state:
        notes.append(f"{name} has no state(), so the state is all agents' observations, joined.")
    return team, notes
