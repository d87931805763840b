"""Gymnasium environments by id."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from rlzoo.blame import blame
from rlzoo.errors import RlzooError, first_line, installed, nearest, require_extra, shorten
from rlzoo.guard.hooks import install
from rlzoo.guard.reports import reporting

Env = gymnasium.Env[Any, Any]

# Ids that a package registers on import: the pattern, the module, and its name for pip.
_PROVIDERS = (
    (r"ALE/|\w+(NoFrameskip|Deterministic)-v\d", "ale_py", "ale-py"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
)
_OLD_API = (
    "If it has gym's old API, Gymnasium's `make` and wrappers cannot take it. Name its class "
    "itself, as in --env file.py:NAME, and add the wrappers with --wrap."
)


def make_env(
    env_id: str, arguments: Mapping[str, Any] | None = None, *, every_frame: bool = False
) -> Env:
    """`gymnasium.make`, after importing the package that registers the id.

    With `every_frame` an Atari game skips no frames, unless `arguments` say so: a wrapper will.
    """
    # pygame and some environments print on import, and stdout is for results.
    with contextlib.redirect_stdout(sys.stderr), failing_as(f"make the environment {env_id!r}"):
        name = _registered(env_id)
        given: dict[str, Any] = {"disable_env_checker": True}
        if every_frame and "frameskip" in gymnasium.spec(name).kwargs:
            given["frameskip"] = 1
        return gymnasium.make(name, **given | dict(arguments or {}))


@contextlib.contextmanager
def failing_as(task: str) -> Iterator[None]:
    """Report a failure as "cannot `task`", with the user's line if their code was running."""
    try:
        with reporting():
            yield
    except RlzooError:
        raise
    except (Exception, SystemExit) as error:
        cause = blame(error) or first_line(error)
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            if "opencv" in str(error):
                require_extra("envs", "resizing frames", "cv2")
            cause = f"it needs a package that is missing: {blame(error) or shorten(error, 300)}"
        if re.search(r"reset\(\) got an unexpected keyword|unpack \(expected [25]", str(error)):
            cause += f"\n{_OLD_API}"
        raise RlzooError(f"cannot {shorten(task, 200)}: {cause}") from error


def is_id(name: str, *, gymnasiums_own: bool) -> bool:
    """Whether `name` spells a registered id. Those of Gymnasium itself count only if asked."""
    if (found := _find(name)) is None:
        return False
    return gymnasiums_own or not str(gymnasium.spec(found).entry_point).startswith("gymnasium.")


def search_working_folder() -> None:
    """The installed command, unlike `python -m`, does not have that folder on its path."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def _registered(env_id: str) -> str:
    package, colon, name = env_id.rpartition(":")
    if colon:
        search_working_folder()
        install()
        _import(package)
    for pattern, module, distribution in _PROVIDERS:
        if re.match(pattern, env_id, re.IGNORECASE):
            if not installed(module):
                raise RlzooError(
                    f"{env_id} needs the package {distribution}: pip install {distribution}"
                )
            _import(module)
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
