"""Calling a user's function or class, with its arguments filled from the spaces."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from rlzoo.catalog.arguments import meaning, script_defaults
from rlzoo.catalog.notebooks import code_in
from rlzoo.catalog.options.values import flatten, nest
from rlzoo.contract.recipe import BuiltFrom
from rlzoo.custom.constructing.arguments import (
    OMITTED,
    REQUIRED,
    FactoryArgument,
    FactoryCall,
    Instance,
    arguments_of,
    command_lines,
    takes_any_keyword,
    values_for,
)
from rlzoo.custom.constructing.by_convention import LibraryCall, UnreadSettingsError, library_calls
from rlzoo.custom.constructing.from_spaces import SpaceView, implied, used_as
from rlzoo.custom.constructing.settings_object import (
    SettingSources,
    UnsetError,
    as_option,
    unset_error,
)
from rlzoo.custom.constructing.usage import parameters_of, syntax_of, usage_of_global
from rlzoo.custom.importing.isolation import contained, reseeding_undone
from rlzoo.custom.importing.reference import Imported, import_reference
from rlzoo.custom.importing.skipped_changes import INITIAL
from rlzoo.custom.importing.stand_ins import AbsentError, absent
from rlzoo.custom.libraries.table import require_runnable
from rlzoo.errors import MissingError, RlzooError, is_interrupt, nearest, shorten
from rlzoo.questions import Question
from rlzoo.spaces.images import has_image
from rlzoo.torch_tools.modes import running
from rlzoo.torch_tools.private import uncompiled

# For each view of the spaces. A wrong call usually fails in its first line.
_MOST_CALLS = 8
_NOT_SET = "the script does not set it"


@dataclass(frozen=True)
class Construction:
    #: What the factory returned: an nn.Module, an rlzoo.Model or a plain object.
    network: object
    notes: tuple[str, ...]
    call: FactoryCall
    built_from: BuiltFrom
    questions: tuple[Question, ...] = ()


def constructions(
    reference: str, options: Mapping[str, Any], obs_space: Space[Any], act_space: Space[Any]
) -> Iterator[Construction]:
    """The ways in which the factory constructs, the likeliest first. Raises if there is none."""
    factory = _Factory(reference, options, SpaceView(obs_space, act_space))
    errors: list[tuple[int, RlzooError]] = []
    built = False
    for call in factory.calls():
        try:
            if isinstance(call, RlzooError):
                raise call
            construction = factory.construct(call)
        except _UnbuiltPart:
            raise
        except RlzooError as error:
            misfit = isinstance(call, FactoryCall) and bool(call.spaces) and factory.doubts_spaces
            rank = 2 if misfit else 1
            errors.append((0 if isinstance(error, AbsentError | _Refusal) else rank, error))
        else:
            built = True
            yield construction
    if not built:
        raise min(errors, key=lambda ranked: ranked[0])[1]


class _Refusal(UnsetError):
    """The options are at fault, whichever call met them."""


class _UnbuiltPart(RlzooError):
    """An argument's object could not be built, and a network without it would be counted short."""


class _Factory:
    def __init__(self, reference: str, options: Mapping[str, Any], view: SpaceView) -> None:
        self.reference, self.view = reference, view
        self.name = reference.rpartition(":")[2]
        self.given = options
        self.imported = import_reference(reference, options=options)
        self.arguments = arguments_of(self.imported)
        self.first_two = [argument for argument in self.arguments if not argument.is_global][:2]
        self.doubts_spaces = any(used_as(a.usage) in ("size", "shape") for a in self.first_two)
        self.names = [argument.name for argument in self.arguments]
        self.command_lines = command_lines(self.imported, self.names, options, view)
        defaults = {a.name for a in self.arguments if as_option(a.default) == INITIAL}
        self.options = {
            k: v
            for k, v in options.items()
            if k.partition(".")[0] not in self.command_lines
            and not (k in defaults and isinstance(v, str) and v == INITIAL)
            and (k in self.names or k not in self.imported.answered)
        }
        if self.command_lines:
            self.imported = import_reference(reference, self.command_lines, options)
        require_runnable(self.imported.factory, self.name)
        with running(self.name):
            self.library_calls = library_calls(
                self.imported.factory,
                self.arguments,
                self.options,
                view,
                vars(self.imported.module),
            )

    def calls(self) -> Iterator[FactoryCall | RlzooError]:
        """Errors stand where a call could not be put together."""
        view, with_spaces = self.view, []
        if self.library_calls:
            self._require_known(self.library_calls[0])
            return (
                each.completed(call) if isinstance(call, FactoryCall) else call
                for each in self.library_calls
                for call in self._by_name(fixed=each.values)
            )
        if self._binds_spaces():
            spaces = [view.obs_space, *([] if view.obs == view.obs_space else [view.obs])]
            with_spaces = [FactoryCall(nest(self.options), (obs, view.act_space)) for obs in spaces]
        first = self.first_two
        if not all(map(_may_be_space, first, ("obs", "act"))):
            # A switch would take a space without complaint, and build something else.
            switched = any(isinstance(argument.default, bool) for argument in first)
            return itertools.chain(self._by_name(), [] if switched else with_spaces[:1])
        # Names that say nothing are taken for the spaces only if something else shows it.
        shown = any(used_as(argument.usage) or meaning(argument.name) for argument in first)
        sure = len(first) == 2 and shown and not self.doubts_spaces
        return itertools.chain(with_spaces, self._by_name(first if sure else None))

    def _require_known(self, library: LibraryCall) -> None:
        """Libraries' constructors take any keyword, and ignore those that they do not know."""
        for key in self.options:
            if key.partition(".")[0] not in library.known:
                inside = [f"{name}.{key}" for name in library.constructor.settings]
                raise self._unknown(key, [*library.known, *inside])

    def _binds_spaces(self) -> bool:
        try:
            inspect.signature(self.imported.factory).bind(None, None, **nest(self.options))
        except TypeError:
            return False
        except ValueError:
            pass
        return True

    def _by_name(
        self, spaces: list[FactoryArgument] | None = None, fixed: Mapping[str, Any] | None = None
    ) -> Iterator[FactoryCall | RlzooError]:
        """`spaces` are two arguments to take as the spaces, whatever they are called.

        `fixed` has what a library passes, with the user's options that have no argument here.
        """
        obs, act = self.view.obs_space, self.view.act_space
        views = [self.view]
        if has_image(obs):
            views += [
                SpaceView(obs, act, channels_first=False),
                SpaceView(obs, act, False, flat=True),
            ]
        extra = {k: v for k, v in nest(self.options).items() if k not in self.names}
        extra = {} if fixed else extra
        file = getattr(self.imported.module, "__file__", None) or ""
        reads_settings = any(argument.is_settings for argument in self.arguments)
        defaults = script_defaults(syntax_of(file)) if reads_settings else {}
        callables = {k: v for k, v in vars(self.imported.module).items() if inspect.isclass(v)}
        # The calls by spaces need not be made again.
        tried = {
            _key(
                nest(self.options) | dict(zip((a.name for a in spaces), pair, strict=True)), {}, {}
            )
            for pair in ((obs, act), (self.view.obs, act))
            if spaces and self._binds_spaces()
        }
        for view in views:
            sources = SettingSources(self.name, self.options, view, defaults, callables)
            with running(self.name):
                free = (a for a in self.arguments if a.name not in (fixed or ()))
                values = {a.name: values_for(a, self.arguments, sources) for a in free}
            values |= {name: [value] for name, value in (fixed or {}).items()}
            for argument, space in zip(spaces or [], (view.obs, act), strict=False):
                if argument.name not in self.options and not meaning(argument.name):
                    values[argument.name] = [space]
            if extra and not takes_any_keyword(self.imported.factory):
                key = next(key for key in self.options if key.partition(".")[0] in extra)
                yield self._unknown(
                    key,
                    [
                        *self.names,
                        *sources.unset,
                        *sources.read,
                        *(f"{n}.{k}" for n, keys in self.imported.parsed.items() for k in keys),
                    ],
                )
                return
            unset = [a for a in self.arguments if not values[a.name]]
            sources.unset[:0] = [argument.name for argument in unset if not argument.is_settings]
            if sources.blocked or not all(argument.is_global for argument in unset):
                yield self._unset(sources)
                return
            for argument in unset:
                reason = f"{_NOT_SET}. Add --set {argument.name}=VALUE"
                values[argument.name] = [absent(argument.name, reason)]
            ranks = itertools.product(*(range(len(each)) for each in values.values()))
            for rank in sorted(itertools.islice(ranks, 4096), key=sum)[:_MOST_CALLS]:
                chosen = {
                    n: v[i]
                    for (n, v), i in zip(values.items(), rank, strict=True)
                    if v[i] is not OMITTED
                }
                shared = {
                    a.name: chosen.pop(a.name)
                    for a in self.arguments
                    if a.is_global and a.name in chosen
                }
                if (key := _key(chosen | extra, shared, sources.read)) not in tried:
                    tried.add(key)
                    yield FactoryCall(chosen | extra, (), shared, sources)

    def construct(self, call: FactoryCall) -> Construction:
        imported = self.imported
        if call.globals:
            # Networks keep reading their module's globals, so each set of values gets a module.
            variant = repr((call.globals, call.sources and call.sources.read, self.options))
            imported = import_reference(
                self.reference, {**self.command_lines, "": variant}, self.given
            )
            vars(imported.module).update(call.globals)
        keywords = {
            name: self._instance(name, value) if isinstance(value, Instance) else value
            for name, value in call.keywords.items()
        }
        parameters = parameters_of(imported.factory).values()
        only = [
            keywords.pop(p.name, p.default)
            for p in parameters
            if p.kind is p.POSITIONAL_ONLY and not call.spaces
        ]
        try:
            with (
                running(self.name),
                contained(self.name),
                reseeding_undone(may_seed=imported.seeds),
            ):
                torch.set_default_dtype(imported.dtype or torch.get_default_dtype())
                build = partial(call.build, imported.factory) if call.build else imported.factory
                network = build(*call.spaces, *only, **keywords)
        except UnsetError as error:
            assert call.sources is not None
            raise self._unset(call.sources, error) from None
        except MissingError as error:
            raise _Refusal(str(error)) from None
        except RlzooError as error:
            if call.sources and _NOT_SET in str(error):
                raise self._unset(
                    call.sources, unset_error(self.name, call.sources.unset)
                ) from None
            if not call.spaces and not isinstance(error, AbsentError):
                error.args = (
                    f"{error}\nThe call was {call.shown(self.name)}. --set overrides an argument.",
                )
            # The failure may be for want of what an absent base class would have done.
            absences = [note for note in imported.notes if "is absent" in note]
            error.args = ("\n".join([str(error), *absences]),)
            raise
        for library in self.library_calls[:1]:
            if unread := library.unread(self.options, network, imported.module):
                raise UnreadSettingsError(str(self._unknown(unread[0], library.keys)), unread)
        if call.sources and not self.library_calls and (unread := self._unread(call, network)):
            raise self._unknown(unread[0], [*call.sources.read, *call.sources.unset])
        # Back ends compile for themselves, and counting cannot see into what torch.compile made.
        if isinstance(network, nn.Module):
            network = uncompiled(network)
        notes = (*imported.notes, *self._notes(call, imported))
        return Construction(network, notes, call, self._record(call, imported), imported.questions)

    def _instance(self, name: str, wanted: Instance) -> object:
        reference = f"{self.reference.rpartition(':')[0]}:{wanted.kind}"
        spaces = self.view.obs_space, self.view.act_space
        try:
            return next(constructions(reference, wanted.options, *spaces)).network
        except RlzooError as error:
            if is_interrupt(error):
                raise
            message = re.sub(r"--set (?=[\w.]+=)", f"--set {name}.", str(error))
            message += f"\nTo give it arguments, name it with --set {name}.kind={wanted.kind}"
            raise (_UnbuiltPart if wanted.is_needed else _Refusal)(message) from None

    def _record(self, call: FactoryCall, imported: Imported) -> BuiltFrom:
        optional = (a for a in self.arguments if a.default is not REQUIRED)
        arguments = {a.name: as_option(a.default) for a in optional if a.default is not OMITTED}
        given = call.values()
        for name in imported.parsed:
            parsed = vars(getattr(imported.module, name))
            read = usage_of_global(imported.definitions, name).parts.keys() & parsed.keys()
            given |= {f"{name}.{key}": parsed[key] for key in read}
        arguments |= {key: x for key, value in given.items() if (x := as_option(value)) != INITIAL}
        file = getattr(imported.module, "__file__", None)
        parameters = tuple(parameters_of(imported.factory))
        return BuiltFrom(Path(file) if file else None, self.name, parameters, arguments)

    def _unread(self, call: FactoryCall, network: object) -> list[str]:
        """Settings that were given, that nothing read, and that no part's source would read."""
        assert call.sources is not None
        objects = {a.name for a in self.arguments if a.is_settings and not call.passes_dict(a.name)}
        unread = [
            k
            for k in self.options
            if "." in k and k.partition(".")[0] in objects and k not in call.sources.read
        ]
        parts = network.modules() if unread and isinstance(network, nn.Module) else ()
        files = {
            getattr(getattr(part.forward, "__code__", None), "co_filename", "") for part in parts
        }
        source = b"".join(code_in(Path(file)) for file in files if Path(file).is_file())
        return [key for key in unread if not re.search(rf"\b{re.escape(key)}\b".encode(), source)]

    def _unset(self, sources: SettingSources, error: UnsetError | None = None) -> RlzooError:
        """One error for all that is missing, which also names a key that may be a slip for one."""
        message = str(error or unset_error(self.name, sources.unset))
        for key in self.options:
            if "." in key and key not in sources.read and (hint := nearest(key, sources.unset)):
                message += f"\nNothing reads {key}.{hint}"
        failures = [note for note in self.imported.notes if "did not run" in note]
        message = "\n".join([message, *failures])
        return _Refusal(message) if error else RlzooError(message)

    def _unknown(self, key: str, known: list[str]) -> RlzooError:
        inside = [other for other in known if other.endswith(f".{key}")]
        hint = nearest(key, known) or nearest(key, [k.rpartition(".")[2] for k in known])
        hint = f" Did you mean {inside[0]}?" if inside else hint
        takes = f"It takes {shorten(', '.join(known), 300)}." if known else "It takes none."
        return _Refusal(f"{self.name} has no option {shorten(key)!r}.{hint} {takes}")

    def _notes(self, call: FactoryCall, imported: Imported) -> Iterator[str]:
        yield f"Built as {call.shown(self.name)}."
        if call.sources and (keys := list(dict.fromkeys(call.sources.from_script))):
            yield f"The script's own defaults gave {', '.join(keys)}; --set overrides them."
        if changed := flatten(self.command_lines):
            yield f"The script ran with {', '.join(f'{k}={v!r}' for k, v in changed.items())}."
        if imported.dtype:
            yield f"The script makes {imported.dtype} the default, so the network is built in it."


def _key(*values: Mapping[str, Any]) -> str:
    return repr([sorted(each.items()) for each in values])


def _may_be_space(argument: FactoryArgument, side: str) -> bool:
    """Whether it is used as a space, or neither its name nor its default says otherwise."""
    meant, used = implied(argument.name, argument.usage), used_as(argument.usage)
    if used == "space":
        return not (meant or "").startswith("act" if side == "obs" else "obs")
    if argument.is_settings or not (argument.default is REQUIRED or argument.default is None):
        return False
    return meant in (None, f"{side} space")
