"""Writing a diagram to a file. Graphviz lays out all formats but Mermaid."""

import subprocess
import sys
from pathlib import Path

from rlzoo import limits
from rlzoo.analysis.diagram import layout
from rlzoo.analysis.diagram.boxes import Diagram
from rlzoo.analysis.diagram.dot import dot_text
from rlzoo.analysis.diagram.mermaid import mermaid_text
from rlzoo.errors import RlzooError, require_extra, shorten
from rlzoo.files import atomic_write, require_suffix, require_writable

_MERMAID = ".mmd"
FORMATS = (".svg", ".png", ".pdf", _MERMAID)


def check_destination(path: Path) -> None:
    suffix = require_suffix(path, FORMATS, "plot")
    if suffix != _MERMAID:
        require_extra("plot", f"--plot to {suffix}, unlike {_MERMAID},", "pygraphviz")
    require_writable(path)


def save_diagram(diagram: Diagram, path: Path) -> None:
    if len(diagram.boxes) > limits.DIAGRAM_BOXES:
        raise RlzooError(
            f"cannot plot to {path}: the picture would have {len(diagram.boxes):,} boxes, and the "
            f"limit is {limits.DIAGRAM_BOXES:,}. Use a smaller --depth."
        )
    suffix = path.suffix.lower()
    content = mermaid_text(diagram).encode() if suffix == _MERMAID else _drawn(diagram, suffix[1:])
    with atomic_write(path) as scratch:
        scratch.write_bytes(content)


def _drawn(diagram: Diagram, kind: str) -> bytes:
    try:
        drawn = subprocess.run(
            [sys.executable, "-P", layout.__file__, kind],
            input=dot_text(diagram).encode(),
            capture_output=True,
            timeout=limits.DIAGRAM_SECONDS,
        )
    except subprocess.TimeoutExpired:
        why = f"it took more than {limits.DIAGRAM_SECONDS} s"
    else:
        if drawn.stdout and not drawn.returncode:
            return drawn.stdout
        said = drawn.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        why = shorten(said, 200) or f"it ended with status {drawn.returncode}"
    raise RlzooError(f"Graphviz could not draw it: {why}. Try a smaller --depth, or {_MERMAID}.")
