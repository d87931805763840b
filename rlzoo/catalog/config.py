"""Reading one zoo.toml."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rlzoo import limits
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.references import anchored, is_reference
from rlzoo.errors import RlzooError, fold, nearest, shorten
from rlzoo.files import read_text
from rlzoo.key_lines import toml_line

_NAME = re.compile(r"\w[\w.+ -]*")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)


_Space = Annotated[str | None, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


def _joined(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    return ",".join(map(str, items)) if all(type(item) in (int, str) for item in items) else value


_Flag = Annotated[str | None, BeforeValidator(_joined)]


class Definition(_Table):
    """A `[models.NAME]` table as written."""

    factory: str | None = None
    extends: str | None = None
    summary: str | None = None
    family: str | None = None
    matches: str | None = None
    obs: _Space = None
    act: _Space = None
    call: str | None = None
    returns: _Flag = None
    options: dict[str, Any] = {}
    with_image: dict[str, Any] = {}
    without_image: dict[str, Any] = {}

    def builds_as(self, other: "Definition") -> bool:
        """Whether the two differ at most in the words that describe them."""
        prose = {"summary", "matches"}
        return self.model_dump(exclude=prose) == other.model_dump(exclude=prose)

    def calling(self) -> dict[str, str]:
        """`call` and `returns`, as options of a user's factory."""
        given = {"call.method": self.call, "call.returns": self.returns}
        return {key: text for key, text in given.items() if text is not None}


class BenchDefaults(_Table):
    """The `[bench]` table: each value as it would be typed after its flag."""

    device: _Flag = None
    mode: _Flag = None
    batch: _Flag = None
    backend: _Flag = None
    dtype: _Flag = None
    threads: _Flag = None
    seq: int | None = Field(None, ge=1, le=limits.SEQUENCE)
    seconds: float | None = Field(None, gt=0, le=3600)


class _Document(_Table):
    models: dict[str, Definition] = {}
    bench: BenchDefaults = BenchDefaults.model_construct()


@dataclass(frozen=True)
class Config:
    """One catalogue file. `origin` is what `list` shows as the source of its entries."""

    origin: str
    models: dict[str, Definition]
    bench: BenchDefaults = field(default_factory=BenchDefaults.model_construct)
    path: Path | None = None
    text: str = ""

    def where(self, *keys: str) -> str:
        """'models.mine.obs in zoo.toml, line 3', for the key at this path."""
        if self.path is None:
            return self.origin
        line = toml_line(self.text, keys)
        place = f"{shorten('.'.join(keys), 200)} in {self.path}"
        return f"{place}, line {line}" if line else place


def read_config(path: Path, origin: str) -> Config:
    return parse_config(read_text(path, limits.CONFIG_BYTES), path, origin)


def parse_config(text: str, path: Path, origin: str) -> Config:
    config = Config(origin, {}, path=path, text=text)
    try:
        document = _Document.model_validate(_parse(path, text))
    except ValidationError as error:
        raise _explain(config, error) from None
    seen: dict[str, str] = {}
    for name, definition in document.models.items():
        where = config.where
        if not _NAME.fullmatch(name):
            raise RlzooError(
                f"{where('models', name)}: {shorten(name)!r} cannot name a model. "
                "Use letters, digits, - and _."
            )
        if seen.setdefault(fold(name), name) != name:
            raise RlzooError(
                f"{where('models', name)}: {name} and {seen[fold(name)]} are the same name, since "
                "case and _ for - do not count. Rename one."
            )
        try:
            config.models[name] = _anchor(definition, path.parent)
        except RlzooError as error:
            raise RlzooError(f"{where('models', name)}: {error}") from None
    return Config(origin, config.models, document.bench, path, text)


def _parse(path: Path, text: str) -> dict[str, Any]:
    # tomllib takes quadratic time over the parts of one dotted key.
    if long_key := re.search(r"""(?:\.[ \t]*[\w"'-]+[ \t]*){100}""", text):
        line = text.count("\n", 0, long_key.start()) + 1
        raise RlzooError(f"{path}, line {line}: this key is nested too deeply.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise RlzooError(f"{path}: a value is nested too deeply.") from None
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        source = text.split("\n")[line - 1]
        hint = " Use straight quotes." if re.search("[“”‘’]", source) else ""
        if re.search(r"[^\S \t]|[\u200b\ufeff]", source):
            hint += " The line holds a no-break or invisible space."
        raise RlzooError(
            f"{path}, line {line}: not valid TOML: {shorten(cause)}.{hint}\n    {shorten(source)}"
        ) from None


def _anchor(definition: Definition, folder: Path) -> Definition:
    """Flatten the option keys, and make file references independent of the working folder."""
    if (definition.factory is None) == (definition.extends is None):
        raise RlzooError("an entry needs either `factory` or `extends`, and not both.")
    values = dict(definition)
    for key in ("options", "with_image", "without_image"):
        values[key] = options = flatten(values[key])
        if is_reference(options.get("encoder.kind")):
            options["encoder.kind"] = anchored(options["encoder.kind"], folder)
    if is_reference(definition.factory):
        values["factory"] = anchored(values["factory"], folder)
    return Definition(**values)


def _explain(config: Config, error: ValidationError) -> RlzooError:
    problem = error.errors()[0]
    keys = [str(key) for key in problem["loc"]]
    if problem["type"] == "extra_forbidden":
        tables: dict[int, type[_Table]] = {1: _Document, 2: BenchDefaults}
        known = list(tables.get(len(keys), Definition).model_fields)
        hint = nearest(keys[-1], known) or f" The keys here are {', '.join(known)}."
        if len(keys) == 3 and isinstance(problem["input"], dict) and keys[-1][:1].isdigit():
            hint = f' A name with a dot needs quotes: [models."{keys[1]}.{keys[2]}"].'
        cause = f"unknown key {shorten(keys[-1])!r}.{hint}"
    elif problem["type"] in ("model_type", "dict_type"):
        cause = "it must be a table."
    else:
        cause = f"{problem['msg'].replace('Input should', 'it must')}."
    return RlzooError(f"{config.where(*keys)}: {cause}")
