"""Importing what `file.py:NAME` or `package.module:NAME` names."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rlzoo.blame import user_code
from rlzoo.catalog.references import require_source
from rlzoo.custom.importing.isolation import (
    contained,
    generators_restored,
    watched,
)
from rlzoo.custom.importing.loading import Loaded, is_plain, load
from rlzoo.custom.importing.neighbours import own_files
from rlzoo.custom.importing.stand_ins import Absent, AbsentError, reason_for
from rlzoo.custom.importing.values import weights_in
from rlzoo.errors import RlzooError, nearest
from rlzoo.guard.scope import guard
from rlzoo.guard.shadows import drop_shadows
from rlzoo.questions import Question

# The default dtype that importing a module chose, by the module's name.
_dtypes: dict[str, torch.dtype] = {}


@dataclass(frozen=True)
class Imported:
    #: What the reference names, which may be an object that the script has made.
    named: Any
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
    #: About the values that the script's training or its main guard would have changed.
    questions: tuple[Question, ...] = ()
    #: The keys of the options that answered such questions.
    answered: frozenset[str] = frozenset()
    #: `named`, or for a network that is made already, a function that returns it.
    factory: Callable[..., Any] = object


def import_factory(reference: str) -> Callable[..., Any]:
    """The function or class that a user's reference names."""
    return import_reference(reference).factory


def search_working_folder() -> None:
    """The installed command, unlike `python -m`, does not have that folder on its path."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def import_object(reference: str) -> Any:
    """Whatever a user's reference names, such as an environment that their script has made."""
    return _import(reference, {}, {}).named


def import_reference(
    reference: str, given: Mapping[str, Any] | None = None, options: Mapping[str, Any] | None = None
) -> Imported:
    """The factory, and what importing it found.

    `given` has arguments for the script's parsed command lines, by their variable. Each distinct
    `given` gets a module of its own. `options` are the user's, and may answer its questions.
    """
    imported = _import(reference, given or {}, options or {})
    named = imported.named
    if isinstance(named, nn.Module) or (not inspect.isroutine(named) and weights_in(named)):
        return replace(imported, factory=lambda: named)
    if not callable(named):
        kind = type(named).__name__
        raise RlzooError(f"{reference} is a {kind}, not a function, a class or a network.")
    return replace(imported, factory=named)


def _import(reference: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> Imported:
    target, _, attribute = reference.rpartition(":")
    wanted = attribute.partition(".")[0]
    guard.enable()
    drop_shadows()
    # A module is kept, so its own tensors need values even if this build has none.
    on_cpu = torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()
    with (
        user_code(),
        contained(target, may_train=False),
        generators_restored(),
        watched(),
        on_cpu,
    ):
        dtype = torch.get_default_dtype()
        found = (
            require_source(target) if target.endswith(".py") else _module_or_file(target, wanted)
        )
        loaded = load(found, wanted, given, options) if isinstance(found, Path) else None
        module = loaded.module if loaded else found
        assert isinstance(module, ModuleType)
        if torch.get_default_dtype() != dtype:
            _dtypes[module.__name__] = torch.get_default_dtype()
        imported = Imported(
            _find(module, target, attribute), module, dtype=_dtypes.get(module.__name__)
        )
    guard.enable()
    return _described(imported, loaded, options) if loaded else imported


def _described(imported: Imported, loaded: Loaded, options: Mapping[str, Any]) -> Imported:
    project, pruned = loaded.project, loaded.doubts.pruned
    script, names = project.scripts[pruned.program.entry], vars(loaded.module)
    needed = pruned.needed(script.source)
    own = needed - script.imported
    lacking = {name for name in own if isinstance(names.get(name), Absent)}
    parsed = {name: names[name] for name in own if isinstance(names.get(name), argparse.Namespace)}
    return replace(
        imported,
        notes=loaded.notes,
        seeds=any(source.seeds for source in project.scripts),
        unbound=frozenset(pruned.unbound(script.source) & needed - names.keys() | lacking),
        parsed={name: list(vars(arguments)) for name, arguments in parsed.items()},
        definitions=tuple(value for name in sorted(own) if callable(value := names.get(name))),
        questions=tuple(loaded.doubts.questions(project.namespace, options)),
        answered=frozenset(loaded.doubts.keys(project.namespace, options)),
    )


def _find(module: ModuleType, target: str, attribute: str) -> Any:
    found: Any = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise RlzooError(f"{target} has no {attribute!r}.{nearest(name, public)}")
        found = getattr(found, name)
        if isinstance(found, Absent):
            raise AbsentError(f"cannot load {attribute} from {target}: {reason_for(found)}")
    return found


def _module_or_file(name: str, wanted: str) -> ModuleType | Path:
    """The module as Python imports it; or its file, if it is the user's own and does any work."""
    search_working_folder()
    if files := [] if name in sys.modules else own_files(name):
        # Its classes are then the very ones that a Python caller imports.
        if is_plain(files, wanted):
            with suppress(ImportError):
                return importlib.import_module(name)
        return files[-1]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise RlzooError(
            f"there is no module {name!r}. Install its package, or name a file: file.py:factory"
        ) from error
