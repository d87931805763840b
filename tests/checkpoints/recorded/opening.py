"""Fixtures for the tests that open recorded files."""

import importlib
import json
import zipfile

import pytest

from rlzoo.checkpoints.containers import array_stores, unpacking
from tests.checkpoints.recorded.recording import HERE


def cases_of(library):
    with zipfile.ZipFile(HERE / f"{library}.zip") as archive:
        return json.loads(archive.read("cases.json"))


def extracted(library, file, folder):
    """The path of a copy of this file or folder. What lay beside it is copied too."""
    top = file.partition("/")[0]
    with zipfile.ZipFile(HERE / f"{library}.zip") as archive:
        archive.extractall(folder, [n for n in archive.namelist() if n.partition("/")[0] == top])
    return folder / file


@pytest.fixture
def in_process(monkeypatch):
    """Unpacks HDF5 and Orbax in this process, since starting another takes most of the time."""

    def unpack_here(module, source, packed):
        unpack = importlib.import_module(module).unpack
        return unpacking.answer(unpack, source, unpacking.UnpackLimit(packed))

    monkeypatch.setattr(array_stores, "unpack_in_subprocess", unpack_here)
