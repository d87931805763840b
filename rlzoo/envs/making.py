"""Making the environment that a name stands for: an id, a user's code or a PettingZoo module."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import gymnasium

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.catalog.references import is_reference
from rlzoo.custom.importing.reference import import_object, search_working_folder
from rlzoo.envs.adapters import Env, as_env, failing_as, is_env
from rlzoo.errors import RlzooError, installed, nearest, require_extra, shorten
from rlzoo.guard.scope import guard

# Ids that a package registers on import: the pattern, the module, and its name for pip.
_PROVIDERS = (
    (r"ALE/|\w+(NoFrameskip|Deterministic)-v\d", "ale_py", "ale-py"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
)
_WITHOUT_MUJOCO = (
    *(f"gymnasium.envs.{family}" for family in ("classic_control", "toy_text", "box2d")),
    *("ale_py", "minigrid"),
)
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_MULTI_AGENT_PACKAGES = ("pettingzoo", "mpe2")
# What a script's `make_env` takes to tell its copies and its runs apart.
_BOOKKEEPING = {
    "idx": 0,
    "rank": 0,
    "seed": 0,
    "capture_video": False,
    "run_name": "rlzoo",
}
# RLlib hands an environment all its settings in one dict.
_SETTINGS = ("config", "env_config")


def make_env(
    name: str,
    arguments: Mapping[str, Any] | None = None,
    notes: list[str] | None = None,
    *,
    every_frame: bool = False,
) -> Env:
    """The environment that --env names, without wrappers. What was assumed is added to `notes`.

    With `every_frame` an Atari game skips no frames, unless `arguments` say so: a wrapper will.
    """
    arguments, notes = arguments or {}, [] if notes is None else notes
    # pygame and some environments print on import, and stdout is for results.
    with contextlib.redirect_stdout(sys.stderr):
        if (code := named_code(name)) is not None:
            _silence_mujoco_log()
            return own_env(name, code, arguments, notes)
        with failing_as(f"make the environment {name!r}"):
            env_id = _registered_id(name)
            if is_retired(name):
                notes.append(f"{name} is retired, so {env_id} is played in its place.")
            _require_simulator(env_id)
            given: dict[str, Any] = {"disable_env_checker": True}
            if every_frame and "frameskip" in gymnasium.spec(env_id).kwargs:
                given["frameskip"] = 1
            return gymnasium.make(env_id, **given | dict(arguments))


def is_retired(env_id: str) -> bool:
    """Whether it is an old version that Gymnasium has dropped, or keeps only to raise."""
    versions = _versions(env_id)
    if not versions or not (found := re.search(r"-v(\d{1,9})$", env_id)):
        return False
    return int(found[1]) not in versions and int(found[1]) < max(versions)


def other_versions(env_id: str) -> list[str]:
    """The ids of this environment that can be made, the newest first."""
    return [name for _, name in sorted(_versions(env_id).items(), reverse=True)]


def env_family(env_id: str) -> str:
    """What all versions of an environment share: hopper for Hopper-v3."""
    return re.sub(r"-v\d+$", "", env_id.rpartition(":")[2]).lower()


def _versions(env_id: str) -> dict[int, str]:
    family = env_family(env_id)
    return {
        spec.version: name
        for name, spec in gymnasium.registry.items()
        if spec.version is not None and name.lower() == f"{family}-v{spec.version}"
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise")
    }


def _require_simulator(env_id: str) -> None:
    entry_point = str(gymnasium.spec(env_id).entry_point)
    if entry_point.startswith("gymnasium.envs.box2d"):
        require_extra("box2d", env_id, "Box2D", "pygame")
    if entry_point.startswith("gymnasium.envs.mujoco"):
        require_extra("mujoco", env_id, "mujoco", "imageio")
    if not entry_point.startswith(_WITHOUT_MUJOCO):
        _silence_mujoco_log()


@functools.cache
def _silence_mujoco_log() -> None:
    """Without a handler, MuJoCo writes each warning to MUJOCO_LOG.TXT in the working folder."""
    if not installed("mujoco"):
        return
    # A broken MuJoCo is no concern of an environment that may not use it.
    with contextlib.suppress(Exception):
        mujoco = importlib.import_module("mujoco")
        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(_show_mujoco_warning)


@functools.cache
def _show_mujoco_warning(message: str) -> None:
    # Gymnasium's own model files use deprecated attributes, which no user can change.
    if "deprecated" not in message:
        print(f"MuJoCo: {message}", file=sys.stderr)


def own_env(name: str, found: Any, arguments: Mapping[str, Any], notes: list[str]) -> Env:
    """`found` is an environment, its class, or a function that returns one or a thunk for one."""
    with failing_as(f"make the environment {name}"):
        if is_env(found):
            if arguments:
                raise RlzooError(
                    f"--env-arg has no effect on {name}, which is made already. "
                    "Name its class, or a function that makes it."
                )
        else:
            found = _called(name, found, arguments, notes)
            if callable(found) and not is_env(found):
                found = found()
        return as_env(name, found)


def named_code(name: str) -> Any:
    """The class, function or environment that `name` refers to; None if it is an id."""
    if (parallel_env := _pettingzoo_factory(name)) is not None:
        return parallel_env
    target, _, attribute = name.rpartition(":")
    in_file = target.endswith(CODE_SUFFIXES)
    if not is_reference(name):
        if in_file or name.endswith(CODE_SUFFIXES):
            raise RlzooError(
                "name the environment's class in that file, or a function that makes it: "
                f"--env {target if in_file else name}:NAME"
            )
        return None
    try:
        found = import_object(name)
    except RlzooError:
        # In package:ID, an id without its version looks like a name that the package lacks.
        if in_file or _find(attribute) is None:
            raise
        return None
    if in_file or (env_id := _find(attribute)) is None:
        return found
    # An id that the package has registered comes before its class of the same name.
    is_builtin = str(gymnasium.spec(env_id).entry_point).startswith("gymnasium.")
    return found if is_builtin else None


def _pettingzoo_factory(name: str) -> Any:
    """The `parallel_env` of the module that `name` is; None if `name` does not look like one."""
    path, colon, _ = name.partition(":")
    if path.endswith(CODE_SUFFIXES) or _find(name):
        return None
    if (package := path.partition(".")[0]) in _MULTI_AGENT_PACKAGES:
        require_extra("multi-agent", shorten(name), package)
    if colon or not _MODULE.fullmatch(name):
        return None
    search_working_folder()
    guard.enable()
    with failing_as(f"import {name}"):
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


def _called(
    name: str, make: Callable[..., Any], arguments: Mapping[str, Any], notes: list[str]
) -> Any:
    parameters = inspect.signature(make).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = dict(arguments)
    unknown = [key for key in given if key not in named]
    for key in named.keys() & _SETTINGS - given.keys():
        if unknown or named[key].default is inspect.Parameter.empty:
            given[key] = {other: given.pop(other) for other in unknown}
            unknown = []
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        hint = nearest(unknown[0], named) or f" It takes {', '.join(named) or 'none'}."
        raise RlzooError(f"{name} has no argument {unknown[0]!r}.{hint}")
    lacking = [key for key, p in named.items() if p.default is p.empty and key not in given]
    if missing := [key for key in lacking if key not in _BOOKKEEPING]:
        flags = " ".join(f"--env-arg {key}=..." for key in missing)
        raise RlzooError(f"{name} needs more arguments. Add {flags}")
    if filled := {key: _BOOKKEEPING[key] for key in lacking}:
        shown = ", ".join(f"{key}={value!r}" for key, value in filled.items())
        notes.append(f"{name} was called with {shown}. --env-arg overrides.")
    return make(**given, **filled)


def _registered_id(env_id: str) -> str:
    """The id to make, after importing its package. A retired version gives the newest."""
    package, colon, name = env_id.rpartition(":")
    if colon:
        search_working_folder()
        guard.enable()
        _import(package)
    for pattern, module, distribution in _PROVIDERS:
        if re.match(pattern, env_id, re.IGNORECASE):
            if not installed(module):
                raise RlzooError(
                    f"{env_id} needs the package {distribution}: pip install {distribution}"
                )
            _import(module)
    if is_retired(name):
        return other_versions(name)[0]
    if found := _find(name):
        return found
    for _, module, _ in _PROVIDERS:
        if installed(module):
            _import(module)
    if found := _find(name):
        return found
    raise RlzooError(
        f"unknown environment {shorten(name)!r}.{nearest(name, gymnasium.registry)}\n"
        "If a package registers it, write --env package:ID (Atari needs ale-py). "
        "For a class or a function of your own, write --env file.py:NAME; for one of PettingZoo's, "
        "its module, as in --env mpe2.simple_spread_v4."
    )


def _import(module: str) -> None:
    imported = importlib.import_module(module)
    if module == "ale_py":
        imported.ALEInterface.setLoggerMode(imported.LoggerMode.Error)


def _find(env_id: str) -> str | None:
    """The id in the registry's spelling; without a version, the newest."""
    if env_id in gymnasium.registry:
        return env_id
    pattern = re.compile(rf"{re.escape(env_id.strip())}(?:-v(\d+))?", re.IGNORECASE)
    found = [match for name in gymnasium.registry if (match := pattern.fullmatch(name))]
    return max(found, key=lambda match: int(match[1] or 0))[0] if found else None
