"""Entries from installed packages, found without importing them."""

from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from rlzoo.catalog.config import Config, Definition, read_config
from rlzoo.errors import RlzooError

GROUP = "rlzoo.models"


def plugin_configs() -> Iterator[Config]:
    """`name = "package.module:factory"` is one model; `name = "package"` is its zoo.toml."""
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        origin = f"plugin {point.dist.name if point.dist else point.name}"
        if point.attr and not point.attr.endswith(".toml"):
            definition = Definition(factory=f"{point.module}:{point.attr}")
            yield Config(origin, {point.name: definition})
        else:
            yield read_config(_folder(point, origin) / (point.attr or "zoo.toml"), origin)


def _folder(point: EntryPoint, origin: str) -> Path:
    top, *inner = point.module.split(".")
    spec = find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        raise RlzooError(
            f"{origin} points to {point.value!r}, which is not an installed package. "
            "Reinstall the plugin or remove it."
        )
    return Path(next(iter(spec.submodule_search_locations)), *inner)
