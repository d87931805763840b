"""The Python code in a user's file, which may be a Jupyter notebook."""

import json
import linecache
import re
import textwrap
import warnings
from pathlib import Path

from rlzoo.errors import RlzooError

# What follows these magics is Python, and runs as it would without them.
_TIMED = re.compile(r"(?m)\A\s*%%(?:time|capture)\b.*|^([ \t]*)%time[ \t]+")
_NOT_PYTHON = re.compile(
    r"(?m)^([ \t]*)(?:(?:\w+ *= *)?(?:!(?!=)|%(?! ))(?:.*\\\n)*.*|\?.*|[\w.]+\?+ *$)"
)
_DEFINITION = re.compile(
    r"(?m)^(?:class|def) |^[ \t]*[\w.]+(?:, *[\w.]+)*(?:[\[:][^=\n]*)? *[-+*/]?=(?!=)"
)


def code_in(path: Path) -> bytes:
    """A script as it is. Of a notebook, the code cells from top to bottom."""
    if path.suffix != ".ipynb":
        return path.read_bytes()
    try:
        cells = json.loads(path.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise RlzooError(
            f"{path} is not a Jupyter notebook of format 4. Open it in Jupyter and save it again."
        ) from None
    code = "".join(f"{_as_python(text)}\n" for text in texts)
    # Tracebacks and `inspect` would read the lines of the JSON. IPython tells them in this way too.
    lines = [f"{line}\n" for line in code.split("\n")]
    linecache.cache[str(path)] = (len(code), None, lines, str(path))
    return code.encode()


def _as_python(cell: str) -> str:
    """Leave out magics and shell commands, and a cell that Jupyter would not run as Python."""
    if _compiles(cell):
        return cell
    cell = textwrap.dedent(_TIMED.sub(r"\1", cell))
    if cell.lstrip().startswith("%%"):
        return ""
    cell = cell if _compiles(cell) else _NOT_PYTHON.sub(r"\1pass", cell)
    # A slip beside a definition or an assignment is reported, or an earlier value would be used.
    return cell if _compiles(cell) or _DEFINITION.search(cell) else ""


def _compiles(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "<cell>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True
