import sys
from textwrap import dedent

import pytest

from tests.support import write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes scripts into a working folder, which has a checkpoint, a log and a folder of runs."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    folder = tmp_path / "project"
    for name in ("model.pt", "best.pt", "log.csv", "runs/1/events"):
        write(folder, name, f"the user's {name}")
    monkeypatch.chdir(folder)

    class Project:
        path = folder

        def write(self, *parts, file="train.py"):
            write(folder, file, "".join(map(dedent, parts)))

        def files(self):
            return {
                path: (
                    path.is_file() and path.read_bytes(),
                    path.stat().st_mode,
                    path.stat().st_mtime_ns,
                )
                for path in folder.rglob("*")
            }

    return Project()
