"""What a file or folder holds, in one form for every container."""

import warnings
import zipfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.named_tensors import (
    arrays_as_tensors,
    in_layer_order,
    loose_values,
    named_tensors,
    without_optimiser,
)
from rlzoo.checkpoints.containers.reparametrised import without_masks
from rlzoo.custom.calling.attributes import AttributeValue
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import read_bytes
from rlzoo.torch_tools.tensors import Tensors


@dataclass(frozen=True)
class Contents:
    """The contents of a checkpoint, before any framework has made sense of them."""

    path: Path
    #: The name of its container, such as "torch.save".
    container: str
    #: What was saved: dicts and lists of tensors, plain values and `PickledObject`s.
    #: None for a zip, a folder and an ONNX file.
    tree: Any = None
    #: The text that a safetensors file has beside its tensors.
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: The names of the files in a zip, or at the top of a folder.
    members: tuple[str, ...] = ()
    #: Whether the container cannot nest dicts, so that dotted names stand for them.
    flat: bool = False
    #: Whether the container sorts names, and so forgets the order in which layers were made.
    sorts_names: bool = False

    @cached_property
    def stored_tensors(self) -> Tensors:
        """The tensors by dotted name, without an optimiser's. Arrays count where there are none."""
        if self.flat:
            found = {name: x for name, x in self.tree.items() if isinstance(x, Tensor)}
            return without_optimiser(found)
        return named_tensors(self.tree) or named_tensors(arrays_as_tensors(self.tree))

    @cached_property
    def tensors(self) -> Tensors:
        """The stored tensors as a framework reads them.

        Pruning masks are applied, and the prefix of torch.compile is gone. Where the order was
        lost, numbered layers are in order again, each with its weight before its bias.
        """
        plain = without_masks(self.stored_tensors)
        tensors = {name.replace("_orig_mod.", ""): x for name, x in plain.items()}
        return tensors if self.keeps_order else in_layer_order(tensors)

    @cached_property
    def keeps_order(self) -> bool:
        """Whether the tensors come in the order in which their modules were made."""
        names = list(self.stored_tensors)
        # torch puts a weight before its bias, so such a state dict was sorted on its way here.
        was_sorted = names == sorted(names) and any(name.endswith(".bias") for name in names)
        return not (self.sorts_names or was_sorted)

    @cached_property
    def values(self) -> dict[str, AttributeValue]:
        """The tensors, and the arrays and numbers beside them."""
        return loose_values(self.tree) | self.tensors

    @cached_property
    def dicts(self) -> list[str]:
        """The keys of the dicts at the top of the tree, such as `model` and `optimizer`."""
        if self.flat:
            return list(dict.fromkeys(key.partition(".")[0] for key in self.tree if "." in key))
        entries = self.tree.items() if isinstance(self.tree, dict) else ()
        return [str(key) for key, value in entries if isinstance(value, dict)]

    def part(self, key: str) -> Self:
        """The contents of one of its `dicts`."""
        if not self.flat:
            return replace(self, tree=next(x for name, x in self.tree.items() if str(name) == key))
        start = f"{key}."
        inside = {n.removeprefix(start): x for n, x in self.tree.items() if n.startswith(start)}
        return replace(self, tree=inside)

    def has(self, *prefixes: str) -> bool:
        """Whether there is a tensor at or under any of these names."""
        return any(prefix in self.tensors or self._span(prefix) for prefix in prefixes)

    def under(self, prefix: str) -> Tensors:
        """The tensors under this name, in order, by the rest of their names."""
        found = sorted((self._sorted[n] for n in self._span(prefix)), key=lambda pair: pair[1])
        return {name[len(prefix) + 1 :]: self.tensors[name] for name, _ in found}

    def read(self, member: str, limit: int) -> bytes:
        """One of its `members`, which may have at most `limit` bytes."""
        if self.path.is_dir():
            return read_bytes(self.path / member, limit)
        with open_zip(self.path) as archive:
            size = archive.getinfo(member).file_size
            limits.within(size, limit, f"the size of its {member} in bytes")
            return archive.read(member)

    def _span(self, prefix: str) -> range:
        # In sorted order, a slash comes right after a dot.
        return range(*(bisect_left(self._sorted, (prefix + end, 0)) for end in "./"))

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted((name, place) for place, name in enumerate(self.tensors))


def open_zip(source: Path | IO[bytes]) -> zipfile.ZipFile:
    """The archive, unless its content is too large or packed in a way that hides its size."""
    archive = zipfile.ZipFile(source)
    members = archive.infolist()
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise RlzooError("it uses a compression other than deflate. Zip it again.")
    unpacked = sum(member.file_size for member in members)
    limits.within(unpacked, limits.CHECKPOINT_BYTES, "its unpacked size in bytes")
    packed = sum(member.compress_size for member in members)
    limits.within(unpacked, limits.METADATA_BYTES + 100 * packed, "its unpacked size in bytes")
    return archive


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file is taken apart is a fault of the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RlzooError as error:
        if str(path) in str(error):
            raise
        raise RlzooError(f"cannot read {path}: {error}") from error
    except Exception as error:
        raise RlzooError(
            f"cannot read {path}: it is cut short, damaged or of another kind "
            f"({shorten(first_line(error), 120)})."
        ) from error
