"""Versions of models as entries of a zoo.toml, and adding those to a user's file."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.analysis.fit.template import Template
from rlzoo.catalog.config import Config, parse_config, read_config
from rlzoo.catalog.options.values import plain, toml_entry
from rlzoo.catalog.references import anchored, is_reference
from rlzoo.catalog.registry import Entry, catalog_with, is_built_in
from rlzoo.errors import RlzooError, fold, is_interrupt
from rlzoo.files import appending, require_suffix, require_writable


@dataclass(frozen=True)
class NewEntry:
    """A model with other options and spaces."""

    parent: Entry
    obs: str
    act: str
    options: Mapping[str, Any]

    def names(self) -> Iterator[str]:
        """mlp-fit, mlp-fit-2 and so on."""
        stem = re.sub(r"\W+", "-", self.parent.name.rpartition(":")[2]).strip("-").lower()
        yield f"{stem}-fit"
        yield from (f"{stem}-fit-{number}" for number in itertools.count(2))

    def text(self, name: str, folder: Path | None = None) -> str:
        """Files inside `folder` are named from there, so that they can move with the zoo.toml."""
        parent, options = self.parent, dict(self.options)
        if is_reference(options.get("encoder.kind")):
            options["encoder.kind"] = _seen_from(folder, options["encoder.kind"])
        if parent.lineage:
            source = {"extends": parent.name}
        else:
            source = {"factory": _seen_from(folder, parent.factory)}
        return toml_entry(name, source | {"obs": self.obs, "act": self.act}, options)


@dataclass(frozen=True)
class NamedEntry:
    name: str
    text: str
    #: False if the file had this very entry already.
    is_new: bool


def check_destination(path: Path, parents: Sequence[Entry]) -> None:
    """Raise, before any search, if the file cannot take versions of these models."""
    require_suffix(path, [".toml"], "save")
    if is_built_in(path):
        raise RlzooError(f"{path} is rlzoo's own catalogue. Keep yours in another folder.")
    require_writable(path)
    if path.exists() and not os.access(path, os.W_OK):
        raise RlzooError(f"cannot write {path}: it is read-only.")
    catalog = catalog_with(_contents(path))
    for parent in filter(lambda entry: entry.lineage, parents):
        if parent.name not in catalog or catalog.get(parent.name).lineage != parent.lineage:
            raise RlzooError(
                f"{parent.name} is defined in {parent.origin}, so an entry in {path} cannot extend "
                f"it. Give --save {parent.origin}, or copy that file to {path} first."
            )


def named_apart(entries: Sequence[NewEntry]) -> list[NamedEntry]:
    """The entries as a file would have them that holds nothing else."""
    named: dict[str, NamedEntry] = {}
    for entry in entries:
        name = next(name for name in entry.names() if name not in named)
        named[name] = NamedEntry(name, entry.text(name), is_new=True)
    return list(named.values())


def add_entries(path: Path, entries: Sequence[NewEntry]) -> list[NamedEntry]:
    """Append the entries under free names. Every byte that the file has stays as it is."""
    config = _contents(path)
    taken = {fold(entry.name) for entry in catalog_with(config)}
    own = {fold(name): definition for name, definition in config.models.items()}
    saved = []
    for entry in entries:
        for name in entry.names():
            text = entry.text(name, path.parent)
            definition = _parsed(text, path).models[name]
            if name not in taken or (name in own and own[name].builds_as(definition)):
                break
        saved.append(NamedEntry(name, text, name not in taken))
        taken.add(name)
        own[name] = definition
    if added := "\n".join(entry.text for entry in saved if entry.is_new):
        with appending(path, added, limits.CONFIG_BYTES) as whole:
            catalog = catalog_with(_parsed(whole, path))
            for entry, written in zip(entries, saved, strict=True):
                _require_same_network(entry, catalog.get(written.name), path)
    return saved


def _contents(path: Path) -> Config:
    return read_config(path, str(path)) if path.exists() else Config(str(path), {})


def _parsed(text: str, path: Path) -> Config:
    try:
        return parse_config(text, path, str(path))
    except RlzooError as error:
        raise RlzooError(
            f"{path} is left as it is, since it would not load with the new entries. They need "
            f"options that TOML can hold, and `models` not written as `models = {{...}}`.\n{error}"
        ) from None


def _require_same_network(wanted: NewEntry, written: Entry, path: Path) -> None:
    """TOML has no null, for one, so an entry can say less than the options that it was made of."""
    refusal = f"{path} is left as it is, since {written.name} would not build the same network"
    try:
        models = (
            Template(wanted.parent, wanted.obs, wanted.act, wanted.options).to_count({}),
            Template(written, None, None, {}).to_count({}),
        )
    except RlzooError as error:
        if is_interrupt(error):
            raise
        raise RlzooError(f"{refusal}:\n{error}") from None
    first, second = (model.recipe.options if model.recipe else {} for model in models)
    for key in first.keys() | second.keys():
        if plain(first.get(key)) != plain(second.get(key)):
            raise RlzooError(
                f"{refusal}: TOML cannot hold {key} = {first.get(key)!r}. Leave that option out."
            )


def _seen_from(folder: Path | None, reference: str) -> str:
    file, _, name = (whole := anchored(reference, Path.cwd())).rpartition(":")
    if folder is None or not Path(file).is_relative_to(folder.resolve()):
        return whole
    return f"{Path(file).relative_to(folder.resolve()).as_posix()}:{name}"
