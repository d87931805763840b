"""Gymnasium environments by id."""

import contextlib
import importlib
import re
import sys
from typing import Any

import gymnasium
from gymnasium import Space

from rlzoo.errors import RlzooError, first_line, installed, nearest, shorten

# Ids that a package registers on import: the pattern, the module, and its name for pip.
_PROVIDERS = (
    (r"ALE/|\w+(NoFrameskip|Deterministic)-v\d", "ale_py", "ale-py"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
)


def make_env(env_id: str) -> gymnasium.Env[Any, Any]:
    """`gymnasium.make`, after importing the package that registers the id."""
    # pygame and some environments print on import, and stdout is for results.
    with contextlib.redirect_stdout(sys.stderr):
        name = _registered(env_id)
        try:
            return gymnasium.make(name, disable_env_checker=True)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise RlzooError(
                f"{name} needs a package that is missing: {shorten(error, 300)}"
            ) from error
        except Exception as error:
            raise RlzooError(
                f"cannot make the environment {shorten(name)!r}: {first_line(error)}"
            ) from error


def env_spaces(env_id: str) -> tuple[Space[Any], Space[Any]]:
    with contextlib.closing(make_env(env_id)) as env:
        return env.observation_space, env.action_space


def _registered(env_id: str) -> str:
    if ":" in env_id:
        return env_id
    for pattern, module, package in _PROVIDERS:
        if re.match(pattern, env_id, re.IGNORECASE):
            if not installed(module):
                raise RlzooError(f"{env_id} needs the package {package}: pip install {package}")
            _import(module)
    if found := _find(env_id):
        return found
    for _, module, _ in _PROVIDERS:
        if installed(module):
            _import(module)
    if found := _find(env_id):
        return found
    raise RlzooError(
        f"unknown environment {shorten(env_id)!r}.{nearest(env_id, gymnasium.registry)}\n"
        "If a package registers it, write --env package:ID (Atari needs ale-py)."
    )


def _import(module: str) -> None:
    imported = importlib.import_module(module)
    if module == "ale_py":
        imported.ALEInterface.setLoggerMode(imported.LoggerMode.Error)


def _find(env_id: str) -> str | None:
    """The id in the registry's spelling; without a version, the newest."""
    pattern = re.compile(rf"{re.escape(env_id.strip())}(?:-v(\d+))?", re.IGNORECASE)
    found = [match for name in gymnasium.registry if (match := pattern.fullmatch(name))]
    return max(found, key=lambda match: int(match[1] or 0))[0] if found else None
