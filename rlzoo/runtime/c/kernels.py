"""emx-onnx-cgen's C for a graph, taken apart into a function for each node and the calls of them.

Its own entry point is not used: it keeps every intermediate value on the stack, all at once.
"""

import functools
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from rlzoo.errors import RlzooError, shorten
from rlzoo.runtime.c.graph import unsupported

# With both at 0, nothing is on the heap or in a file of its own.
_OPTIONS = {"large_temp_threshold_bytes": 0, "large_weight_threshold": 0}
_APART = f"""
import sys
sys.path.insert(0, sys.argv[1])
import onnx
from emx_onnx_cgen.compiler import Compiler, CompilerOptions
graph = onnx.load_from_string(sys.stdin.buffer.read())
sys.stdout.write(Compiler(CompilerOptions(**{_OPTIONS})).compile(graph))
"""
_DEFINITION = re.compile(r"(?ms)^(?:static|const|EMX_NODE_FN|void) [^\n]*\{$.*?^\};?$")
_ARRAY_NAME = r"(\w+)\["
_ATTRIBUTE = """#ifdef __GNUC__
#define RLZOO_ATTRIBUTE(name) __attribute__((name))
#else
#define RLZOO_ATTRIBUTE(name)
#endif"""
# Its ReLU, maxima and minima turn NaN into a number, from which an action would then be chosen.
_KEEPING_NAN = {
    r"return a > (0\.0f?) \? a : \1;": r"return a < \1 ? \1 : a;",
    r"\b(fmaxf?|fminf?)\(": r"nan_\1(",
    r"if \((.+) ([<>]) (acc|\*out_ptr)\) \3 = \1;": r"if (\1 \2 \3 || isnan((float)\1)) \3 = \1;",
}
_EXTREMES = {
    f"nan_f{name}{suffix}": f"static inline {kind} nan_f{name}{suffix}({kind} a, {kind} b) {{\n"
    f"    return (a {sign} b) | (a != a) ? a : b;\n}}"
    for name, sign in (("max", ">"), ("min", "<"))
    for kind, suffix in (("float", "f"), ("double", ""))
}
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Call:
    function: str
    operation: str
    #: Values of the graph, or else C that stands as it is, such as the name of a constant.
    reads: list[str]
    writes: list[str]
    #: Each with the type of its parameter.
    arguments: list[tuple[str, str]]


class Kernels:
    """Collects the functions and constants of one C file."""

    def __init__(self, *, inline: bool, bodies: Mapping[str, str] = {}) -> None:
        """`bodies` replace the generator's for those results. {0}, {1} ... are the parameters."""
        self._bodies = bodies
        self._spellings = {
            "^const EMX_UNUSED": "static const",
            "EMX_UNUSED": "RLZOO_ATTRIBUTE(unused)",
            "EMX_NODE_FN": "static inline" if inline else "static RLZOO_ATTRIBUTE(noinline)",
            "idx_t": "int32_t",
        }
        self._includes = dict.fromkeys(f"#include <{h}.h>" for h in ("math", "stdbool", "stdint"))
        self._includes["#include <string.h>"] = None
        self._definitions = {"RLZOO_ATTRIBUTE": _ATTRIBUTE, **_EXTREMES}

    def calls(self, model: onnx.ModelProto) -> list[Call]:
        """What computes this graph, in order."""
        if not model.graph.node:
            return []
        source = re.sub(r"(?s)/\*.*?\*/", "", _generated(model))
        for pattern, replacement in _KEEPING_NAN.items():
            source = re.sub(pattern, replacement, source)
        self._includes |= dict.fromkeys(re.findall(r"(?m)^#include <.*>", source))
        for text in _DEFINITION.findall(source):
            name = re.findall(r"(\w+)[(\[]", text)[0]
            for pattern, spelling in self._spellings.items():
                text = re.sub(pattern, spelling, text)
            self._definitions[name] = text
        entry, calls = self._definitions.pop("model"), []
        nodes = {node.name.lower(): node for node in model.graph.node}
        for function, name, listed in re.findall(r"(?m)^ +(node\d+_(\w+))\((.*)\);$", entry):
            node = nodes.pop(name.lower())
            arguments = [re.sub(r"^tmp\d+_", "", word) for word in listed.split(", ")]
            reads = [word for word in arguments if word not in node.output]
            writes = [word for word in arguments if word in node.output]
            if body := self._bodies.get(node.output[0]):
                self._definitions[function] = _with_body(self._definitions[function], body)
            typed = zip(arguments, _parameter_types(self._definitions[function]), strict=True)
            calls.append(Call(function, node.op_type, reads, writes, list(typed)))
        for node in nodes.values():
            raise unsupported(node.op_type)
        return calls

    def includes(self) -> str:
        return "\n".join(sorted(self._includes))

    def used_by(self, code: Iterable[str]) -> dict[str, str]:
        """The definitions that this code needs, by name, each after those that it needs."""
        found: dict[str, str] = {}

        def visit(text: str, own: str) -> None:
            for word in re.findall(r"\b[A-Za-z_]\w*", text):
                if word in self._definitions and word not in found and word != own:
                    visit(self._definitions[word], word)
                    found[word] = self._definitions[word]

        visit("\n".join(code), "")
        return found


def _with_body(definition: str, body: str) -> str:
    signature = definition.partition("\n")[0]
    return f"{signature}\n    {body.format(*re.findall(_ARRAY_NAME, signature))}\n}}"


def _parameter_types(definition: str) -> list[str]:
    """As pointers: `const float x[2][3]` is a `const float (*)[3]`."""
    types = []
    for parameter in re.findall(r"void \w+\((.*)\) \{", definition)[0].split(", "):
        array = re.fullmatch(r"(.+) \w+\[\d+\]((?:\[\d+\])*)", parameter)
        pointer = array and (f"{array[1]} (*){array[2]}" if array[2] else f"{array[1]} *")
        types.append(pointer or "void *")
    return types


def _generated(model: onnx.ModelProto) -> str:
    try:
        if (home := _home_if_hidden()) is None:
            with _one_at_a_time:
                return str(_generator().compile(model))
        command = [sys.executable, "-c", _APART, str(home)]
        ran = subprocess.run(command, input=model.SerializeToString(), capture_output=True)
        if ran.returncode:
            raise RuntimeError(ran.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return str(ran.stdout, "utf-8").replace("\r\n", "\n")
    except Exception as error:
        reason = shorten(str(error).partition(" (while")[0], 160).rstrip(".")
        if found := re.search(r"(?:op_type=|Unsupported op )([\w.]+)", str(error)):
            raise unsupported(f"{found[1]} ({reason})") from error
        raise RlzooError(f"emx-onnx-cgen cannot write this network as C: {reason}.") from error


def _home_if_hidden() -> Path | None:
    """The generator's folder, if a user's module hides the package `shared` that it installs."""
    own, shared = find_spec("emx_onnx_cgen"), sys.modules.get("shared") or find_spec("shared")
    assert own and own.origin
    home = Path(own.origin).parent.parent
    origin = getattr(getattr(shared, "__spec__", shared), "origin", None)
    return None if origin and Path(origin).parent == home / "shared" else home


@functools.cache
def _generator() -> Any:
    """One for the process, since it takes a second or two to read its templates."""
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions

    return Compiler(CompilerOptions(**_OPTIONS))
