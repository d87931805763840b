"""What a TorchScript zip holds: a tree of modules, the text of their code, and constants."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.contents import open_zip
from rlzoo.checkpoints.containers.named_tensors import checked_tensors
from rlzoo.checkpoints.containers.pickles import PickledObject
from rlzoo.checkpoints.containers.torch_files import read_torch_file
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.torch_tools.tensors import Tensors

_PARAMETERS = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]$", re.MULTILINE)
# torch.jit.freeze, and tracing a function, turn parameters into constants.
_LAYER_CALL = re.compile(
    r"\b(linear|addmm|matmul|_convolution|conv\dd|layer_norm|group_norm|prelu|embedding|lstm|gru)"
    r"\(([^()]*)"
)


@dataclass
class ScriptArchive:
    root: PickledObject
    constants: list[Any]
    #: By the dotted name of each file, such as `__torch__.torch.nn.modules.linear`.
    code: dict[str, str]
    _definitions: dict[str, dict[str, ast.stmt]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        with open_zip(path) as archive:
            files = [
                m for m in archive.infolist() if re.fullmatch(r"[^/]*/code/.*\.py", m.filename)
            ]
            size = sum(member.file_size for member in files)
            limits.within(size, limits.SCRIPT_BYTES, "the size of its code in bytes")
            code = {
                ".".join(m.filename.removesuffix(".py").split("/")[2:]): archive.read(m).decode()
                for m in files
            }
        root, constants = read_torch_file(path), read_torch_file(path, "constants")
        if not is_module(root) or not isinstance(constants, list):
            raise RlzooError("it is damaged: it holds no TorchScript module.")
        return cls(root, constants, code)

    def definition(self, name: str) -> ast.stmt:
        """The class or function of this full name. Parsing text runs none of it."""
        file, _, own = name.rpartition(".")
        if file not in self._definitions:
            try:
                body = ast.parse(self.code.get(file, "")).body
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                raise RebuildError(f"its code in {shorten(file)} cannot be read") from None
            self._definitions[file] = {getattr(found, "name", ""): found for found in body}
        if own not in self._definitions[file]:
            raise RebuildError(f"it lacks the code of {shorten(name)}")
        return self._definitions[file][own]

    def contents(self) -> tuple[Tensors, ParameterCount]:
        """Its tensors by name, and the number of parameters. Each class lists its own."""
        parameters = {
            f"{file}.{name}": set(re.findall(r'"([^"]*)"', listed))
            for file, text in self.code.items()
            for name, listed in _PARAMETERS.findall(text)
        }
        found = list(_tensors(self.root, (), parameters, count(1)))
        calls = (given for text in self.code.values() for _, given in _LAYER_CALL.findall(text))
        in_layers = {name for given in calls for name in re.findall(r"CONSTANTS\.c\d+", given)}
        for number, value in enumerate(self.constants):
            if isinstance(value, Tensor) and value.dim():
                found.append((name := f"CONSTANTS.c{number}", value, name in in_layers))
        tensors = checked_tensors({name: value for name, value, _ in found})
        buffers = [name for name, _, trained in found if not trained]
        params, note = count_saved(tensors, buffers=buffers)
        if in_layers:
            note += " Of its constants, those count that its code hands to a layer."
        return tensors, ParameterCount(params, note)


def is_module(value: Any) -> bool:
    return isinstance(value, PickledObject) and class_of(value).startswith("__torch__.")


def class_of(value: PickledObject) -> str:
    return f"{value.maker.module}.{value.kind}" if value.kind else ""


def _tensors(
    holder: Any, path: tuple[str, ...], parameters: dict[str, set[str]], visits: Iterator[int]
) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor, and whether it is a parameter. A quantised layer packs its own into a list."""
    limits.within(len(path), limits.CHECKPOINT_DEPTH, "the nesting of its modules")
    state: Any = holder if isinstance(holder, list) else holder.state
    packed = isinstance(state, list)
    if not packed and class_of(holder) not in parameters and state:
        raise RlzooError(f"it is damaged: it lacks the code of {shorten(class_of(holder))}.")
    for name, value in enumerate(state) if packed else (state or {}).items():
        limits.within(next(visits), limits.PICKLE_STEPS, "the number of its entries")
        if isinstance(value, Tensor):
            trained = value.dim() > 0 if packed else name in parameters[class_of(holder)]
            yield ".".join((*path, str(name))), value, trained
        elif is_module(value) or (packed and isinstance(value, list)):
            yield from _tensors(value, (*path, str(name)), parameters, visits)
