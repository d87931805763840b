"""Importing the function or class that `file.py:factory` or `package.module:factory` names."""

import argparse
import hashlib
import importlib
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rlzoo.blame import is_installed, user_code
from rlzoo.catalog.references import require_source
from rlzoo.custom.importing.isolation import contained, generators_restored, watched
from rlzoo.custom.importing.projects import Project, private_name, scripts_of
from rlzoo.custom.importing.script import Script
from rlzoo.custom.importing.stand_ins import Absent, AbsentError, reason_for
from rlzoo.errors import RlzooError, nearest

# The default dtype that importing a module chose, by the module's name.
_dtypes: dict[str, torch.dtype] = {}


@dataclass(frozen=True)
class Imported:
    factory: Callable[..., Any]
    module: ModuleType
    notes: tuple[str, ...] = ()
    #: The default dtype that its script sets, if it sets one.
    dtype: torch.dtype | None = None
    #: Whether its code may seed a generator.
    seeds: bool = True
    #: Globals that it reads and that have no value, such as those set under a main guard.
    unbound: frozenset[str] = frozenset()
    #: The parsed command lines among the globals that it reads, with their arguments.
    parsed: Mapping[str, list[str]] = field(default_factory=dict)
    #: The functions and classes of its script that it uses, and itself.
    definitions: tuple[Any, ...] = ()


def import_factory(reference: str) -> Callable[..., Any]:
    """The function or class that a user's reference names."""
    return import_reference(reference).factory


def import_reference(reference: str, given: Mapping[str, Any] | None = None) -> Imported:
    """The factory, and what importing it found.

    `given` has arguments for the script's parsed command lines, by their variable. Each distinct
    `given` gets a module of its own.
    """
    target, _, attribute = reference.rpartition(":")
    wanted = attribute.partition(".")[0]
    # A module is kept, so its own tensors need values even if this build has none.
    on_cpu = torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()
    with user_code(), contained(target), generators_restored(), watched(), on_cpu:
        dtype = torch.get_default_dtype()
        if target.endswith(".py"):
            module = _import_file(require_source(target), wanted, given or {})
        else:
            module = _import_module(target, wanted, given or {})
        if torch.get_default_dtype() != dtype:
            _dtypes[module.__name__] = torch.get_default_dtype()
        factory = _find(module, target, attribute)
    dtype_set = _dtypes.get(module.__name__)
    if not (scripts := scripts_of(module)):
        return Imported(factory, module, dtype=dtype_set)
    scripts[0].notes += _off_the_gpu(module)
    pruned, names = scripts[0].pruned, vars(module)
    lacking = {name for name in pruned.needed if isinstance(names.get(name), Absent)}
    parsed = {
        n: names[n]
        for n in pruned.needed - scripts[0].imported
        if isinstance(names.get(n), argparse.Namespace)
    }
    return Imported(
        factory,
        module,
        _notes(scripts),
        dtype_set,
        any(script.seeds for script in scripts),
        frozenset(pruned.unbound & pruned.needed - names.keys() | lacking - scripts[0].imported),
        {name: list(vars(arguments)) for name, arguments in parsed.items()},
        tuple(
            v for n in sorted(pruned.needed - scripts[0].imported) if callable(v := names.get(n))
        ),
    )


def _notes(scripts: list[Script]) -> tuple[str, ...]:
    notes = [note for script in scripts for note in script.notes]
    if missing := sorted({package for script in scripts for package in script.missing}):
        notes.insert(0, f"{scripts[0].path.name} was loaded without {', '.join(missing)}.")
    return tuple(dict.fromkeys(notes))


def _off_the_gpu(module: ModuleType) -> list[str]:
    """Without a GPU, a script's `device = torch.device("cuda")` becomes the CPU."""
    names = vars(module)
    devices = [n for n, value in names.items() if type(value) in (str, torch.device)]
    moved = [n for n in devices if "dev" in n.lower() and str(names[n]).startswith("cuda")]
    if not moved or torch.cuda.is_available():
        return []
    names.update({name: type(names[name])("cpu") for name in moved})
    return [f"There is no GPU, so the script's {', '.join(moved)} is the CPU."]


def _find(module: ModuleType, target: str, attribute: str) -> Callable[..., Any]:
    found: Any = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise RlzooError(f"{target} has no {attribute!r}.{nearest(name, public)}")
        found = getattr(found, name)
        if isinstance(found, Absent):
            raise AbsentError(f"cannot load {attribute} from {target}: {reason_for(found)}")
    if not callable(found):
        kind = type(found).__name__
        raise RlzooError(f"{target}:{attribute} is a {kind}, not a function or a class.")
    return found  # type: ignore[no-any-return]


def _import_module(name: str, wanted: str, given: Mapping[str, Any]) -> ModuleType:
    # The installed command, unlike `python -m`, does not have the working folder on its path.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    file = None if name in sys.modules else _own_file(name)
    if file:
        # A sound module is imported as Python would, so that its classes are the caller's own.
        with suppress(ImportError, SystemExit):
            script = Script(file, wanted)
            if (
                not script.pruned.left_out
                and not script.pruned.unbound & script.pruned.needed
                and not script.parses
            ):
                return importlib.import_module(name)
        return _import_file(file, wanted, given)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise RlzooError(
            f"there is no module {name!r}. Install its package, or name a file: file.py:factory"
        ) from error


def _own_file(name: str) -> Path | None:
    """The source of a module that is not installed, found without running its packages."""
    places, origin = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return None
        places, origin = list(spec.submodule_search_locations or ()), spec.origin
    if origin is None or not origin.endswith(".py") or is_installed(Path(origin)):
        return None
    return Path(origin).resolve()


def _import_file(path: Path, wanted: str, given: Mapping[str, Any]) -> ModuleType:
    script = Script(path, wanted)
    left_out = [statement.lineno for statement in script.pruned.left_out]
    version = hashlib.sha256(script.source + repr((left_out, given)).encode()).hexdigest()[:8]
    name = private_name(path.parent, f"{path.stem.replace('.', '_')}_{version}")
    if name not in sys.modules:
        return Project(path.parent).run(script, name, given)
    # Another name of the same file may have been asked for before.
    scripts_of(sys.modules[name])[0].pruned = script.pruned
    return sys.modules[name]
