"""What happens to a file that is in the way."""

import os
import stat
import sys

import pytest

from rlzoo import RlzooError
from rlzoo.files import atomic_write
from tests.support import write

posix = pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX permissions")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@posix
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o444], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_nobody_sees_the_new_one_early(tmp_path, wanted):
    path = write(tmp_path, "a.txt", "old")
    path.chmod(wanted)
    (link := tmp_path / "link.txt").symlink_to(path)
    with atomic_write(link) as scratch:
        scratch.write_text("new")
        assert mode(scratch.parent) == 0o700
    assert (path.read_text(), mode(path), link.is_symlink()) == ("new", wanted, True)


@posix
@pytest.mark.parametrize("overwrite", [True, False])
def test_a_new_file_has_the_usual_mode(tmp_path, overwrite):
    with atomic_write(tmp_path / "a.txt", overwrite=overwrite) as scratch:
        scratch.write_text("new")
    assert mode(tmp_path / "a.txt") == mode(write(tmp_path, "b.txt", ""))


@posix
def test_commands_keep_the_mode(cli, tmp_path):
    files = [write(tmp_path, name, "old") for name in ("a.safetensors", "a.json", "a.svg")]
    for file in files:
        file.chmod(0o640)
    cli("export", "mlp", "-o", files[0], "--force")
    brief = ("--mode=forward", "--batch=1", "--seconds=0.001")
    cli("bench", "mlp", *brief, "--save", files[1], "--plot", files[2])
    assert all(mode(file) == 0o640 and file.read_bytes() != b"old" for file in files)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "a.txt"
    with pytest.raises(RlzooError, match="--force"), atomic_write(path, overwrite=False) as scratch:
        scratch.write_text("ours")
        path.write_text("theirs")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "theirs"


def test_export_keeps_a_file_that_appears_meanwhile(cli, tmp_path, monkeypatch):
    path = tmp_path / "a.safetensors"
    monkeypatch.setattr(os, "fsync", lambda _: path.write_text("theirs"))
    assert "--force" in cli("export", "mlp", "-o", path, status=2).err
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "theirs"
