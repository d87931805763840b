"""Small pieces of C: types, literals, arrays, loops and functions."""

import json
import math
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from rlzoo.compiler.graph import Array, unsupported

_TYPES = {"float16": "_Float16", "float32": "float", "float64": "double", "bool": "bool"}
# Enough digits to give each value back exactly.
_FORMATS = {"float32": "%.8ef", "float16": "%.8ef", "float64": "%.16e", "uint64": "%du"}
_SPELLINGS = {r"\binff?": "INFINITY", r"\bnanf?": "NAN", "-9223372036854775808": "INT64_MIN"}
_BYTES_PER_LINE = 32
#: What must come before an array that is written `as_string`.
LITTLE_ENDIAN = """#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights in this file are little-endian."
#endif"""


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "iu" and dtype.name not in _TYPES:
        raise unsupported(f"on {dtype.name}")
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def literal(value: Any, dtype: np.dtype[Any]) -> str:
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind != "f":
        text = f"{int(value)}u" if dtype == np.uint64 else str(int(value))
        text = _SPELLINGS.get(text, text)
    elif not math.isfinite(value):
        text = str(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")
    else:
        text = repr(float(value)) if dtype == np.float64 else f"{np.float32(value)}f"
    return f"({text})" if text.startswith("-") else text


def quoted(text: str) -> str:
    """In ASCII on one line, with nothing that ends or starts a comment, and no trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", json.dumps(text))


def kernel(name: str) -> str:
    """The text of a file in kernels/."""
    return resources.files(__package__).joinpath("kernels", name).read_text("utf-8").strip()


def block(head: str, body: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]


def function(signature: str, body: Sequence[str]) -> str:
    return "\n".join(block(signature, body))


def loops(counters: Sequence[str], lengths: Sequence[int], body: Sequence[str]) -> list[str]:
    """Nested, the first outermost."""
    lines = list(body)
    for counter, length in reversed(list(zip(counters, lengths, strict=True))):
        lines = block(f"for (int {counter} = 0; {counter} < {length}; ++{counter})", lines)
    return lines


def index(counters: Sequence[str], strides: Sequence[int]) -> str:
    pairs = zip(counters, strides, strict=True)
    terms = [name if stride == 1 else f"{name} * {stride}" for name, stride in pairs if stride]
    return " + ".join(terms) or "0"


def as_numbers(name: str, array: Array) -> str:
    form, values = _FORMATS.get(array.dtype.name, "%d"), array.ravel().tolist() or [0]
    per_line = 6 if array.dtype.kind == "f" else 16
    rows = (tuple(values[start : start + per_line]) for start in range(0, len(values), per_line))
    text = "".join(f"   {f' {form},' * len(row) % row}\n" for row in rows)
    if array.dtype == np.int64 or not np.isfinite(array).all():
        for pattern, spelling in _SPELLINGS.items():
            text = re.sub(pattern, spelling, text)
    return f"static const {c_type(array.dtype)} {name}[{len(values)}] = {{\n{text}}};"


def as_string(name: str, array: Array) -> str:
    """As bytes, which a compiler reads many times sooner than numbers."""
    plain = {*range(32, 127)} - {*b'"?\\'}
    spellings = np.array([chr(n) if n in plain else f"\\{n:03o}" for n in range(256)], "S4")
    content = array.astype(array.dtype.newbyteorder("<")).tobytes()
    content += bytes(-len(content) % _BYTES_PER_LINE)
    rows = spellings[np.frombuffer(content, np.uint8)].reshape(-1, _BYTES_PER_LINE)
    # NumPy pads the shorter spellings with zeros.
    text = b'"\n    "'.join(map(bytes, rows)).replace(b"\0", b"").decode()
    members = f"char bytes[{len(content) + 1}]; {c_type(array.dtype)} values[{array.size}];"
    return (
        f'static const union {{ {members} }} {name}_bytes = {{\n    "{text}"\n}};\n'
        f"#define {name} {name}_bytes.values"
    )
