"""HDF5, Orbax and msgpack read nothing outside what they are given, and keep to the limits."""

import json
import shutil
import subprocess
import sys
import time

import h5py
import msgpack
import numpy as np
import pytest
import tensorstore

import rlzoo
from rlzoo import RlzooError, limits
from rlzoo.checkpoints.containers.table import open_contents
from tests.checkpoints.recorded.opening import extracted, in_process  # noqa: F401

here = pytest.mark.usefixtures("in_process")
ARRAY = "1.params.hidden_0.bias"


def refused(path, reason):
    with pytest.raises(RlzooError, match=reason) as error:
        rlzoo.load(path)
    assert path.name in str(error.value)


@pytest.mark.parametrize(
    ("library", "file", "module", "extra"),
    [
        ("keras", "chain.h5", "h5py", "keras"),
        ("keras", "chain.keras", "h5py", "keras"),
        ("brax", "ppo", "tensorstore", "orbax"),
        ("flax", "dqn.cleanrl_model", "msgpack", "flax"),
    ],
)
def test_a_missing_extra_names_its_command(tmp_path, monkeypatch, library, file, module, extra):
    monkeypatch.setattr("rlzoo.errors.installed", lambda *names: module not in names)
    refused(extracted(library, file, tmp_path), rf'pip install "\.\[{extra}\]"')


def test_the_reading_process_imports_no_torch():
    code = "import sys, rlzoo.checkpoints.containers.unpack_hdf5; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_script_beside_the_file_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "h5py.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    model = rlzoo.load(extracted("keras", "chain.keras", tmp_path), None, "discrete:3")
    assert rlzoo.summarize(model).params.total == 5 * 6 + 7 * 5 + 6 * 3


def external_link(file, other):
    file["w"] = h5py.ExternalLink(other, "w")


def external_storage(file, other):
    file.create_dataset("w", (4,), "f4", external=[(other, 0, 16)])


def virtual(file, other):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource(other, "w", (4,))
    file.create_virtual_dataset("w", layout)


def plugin(file, _):
    file.create_dataset("w", (4,), "f4", compression=32015, allow_unknown_filter=True)


def circle(file, _):
    file["loop"] = file["/"]


def huge_chunk(file, _):
    file.create_dataset("w", (4,), "f4", maxshape=(None,), chunks=(2**28,), compression="gzip")


@here
@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (external_link, "is a link"),
        (lambda file, _: file.update(w=h5py.SoftLink("/v")), "is a link"),
        (external_storage, "from other files"),
        (virtual, "from other files"),
        (plugin, "needs a filter"),
        (circle, "nesting"),
        (huge_chunk, "unpacked size"),
        (lambda file, _: file.create_dataset("w", (2**20, 2**20), "f4"), "unpacked size"),
        (lambda file, _: file.create_dataset("w", (4,), "f4"), "never written"),
    ],
)
def test_hdf5_that_is_refused(tmp_path, write, reason):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["w"] = np.ones(4, "f4")
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        write(file, other)
    refused(path, reason)


@here
def test_hdf5_may_be_compressed_or_big_endian(tmp_path):
    values = np.arange(12, dtype=">f4").reshape(3, 4)
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.create_dataset("a/w", data=values, compression="gzip", shuffle=True, fletcher32=True)
        file["step"] = 7
    tree = open_contents(path).tree
    assert tree["a/w"].tolist() == values.tolist() and tree["step"].tolist() == 7


def test_hdf5_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACK_SECONDS", 0.3)
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.attrs["model_config"] = "{}"
    data = bytearray(path.read_bytes())
    # The heap of texts is walked by the sizes of its entries, and this one gets none.
    first = data.index(b"GCOL") + 16
    data[first : first + 16] = bytes(16)
    path.write_bytes(data)
    refused(path, "damaged")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@here
def test_an_orbax_manifest_cannot_name_other_paths(tmp_path):
    folder = extracted("brax", "no_ocdbt", tmp_path / "run")
    context = tensorstore.Context()
    spec = {"driver": "ocdbt", "base": "memory://", "config": {"max_inline_value_bytes": 0}}
    spec["value_data_prefix"] = "../outside/"
    store = tensorstore.KvStore.open(spec, context=context).result()
    for array in [child for child in folder.iterdir() if (child / ".zarray").exists()]:
        for file in array.iterdir():
            store[f"{array.name}/{file.name}"] = file.read_bytes()
        shutil.rmtree(array)
    written = tensorstore.KvStore.open("memory://", context=context).result()
    for key in written.list().result():
        (file := (folder / key.decode()).resolve()).parent.mkdir(exist_ok=True)
        file.write_bytes(written[key])
    assert any((folder.parent / "outside").iterdir())
    refused(folder, "not in the folder")


@here
def test_an_orbax_key_cannot_name_other_paths(tmp_path):
    folder = extracted("brax", "no_ocdbt", tmp_path / "run")
    (folder / ARRAY).rename(folder.parent / "outside")
    keys, value = [{"key": "../outside"}], {"value_type": "jax.Array"}
    tree = {"": {"key_metadata": keys, "value_metadata": value}}
    edit_json(folder / "_METADATA", tree_metadata=tree)
    refused(folder, "not in the folder")


@here
@pytest.mark.parametrize("name", [ARRAY, f"{ARRAY}/0", "_METADATA"])
def test_an_orbax_link_stays_in_its_folder(tmp_path, name):
    folder = extracted("brax", "no_ocdbt", tmp_path / "run")
    (folder / name).symlink_to((folder / name).rename(tmp_path / "outside"))
    refused(folder, "leads out of the folder")


@here
def test_an_unzipped_keras_archive_opens_unless_it_links_outside(tmp_path):
    shutil.unpack_archive(
        extracted("keras", "a2c.keras", tmp_path), folder := tmp_path / "m", "zip"
    )
    assert rlzoo.load(folder).act_space.n == 3
    weights = folder / "model.weights.h5"
    weights.symlink_to(weights.rename(tmp_path / "outside"))
    refused(folder, "leads out of the folder")


@here
@pytest.mark.parametrize("sizes", [{"shape": [2**40]}, {"chunks": [2**30]}])
def test_an_orbax_array_that_declares_too_much(tmp_path, sizes):
    folder = extracted("brax", "no_ocdbt", tmp_path)
    edit_json(folder / ARRAY / ".zarray", **sizes)
    refused(folder, "unpacked size")


@here
def test_a_lost_orbax_chunk_is_not_read_as_zeros(tmp_path):
    folder = extracted("brax", "no_ocdbt", tmp_path)
    (folder / ARRAY / "0").unlink()
    refused(folder, ARRAY)


def test_an_orbax_chunk_that_inflates_to_32_gib(tmp_path):
    folder = extracted("brax", "no_ocdbt", tmp_path)
    # A zstd frame of blocks that each repeat one byte 2**17 times.
    block = (2**17 << 3 | 2).to_bytes(3, "little") + b"\0"
    (folder / ARRAY / "0").write_bytes(b"\x28\xb5\x2f\xfd\x00\x58" + block * 2**18 + b"\x01\0\0")
    refused(folder, "damaged")


@here
def test_an_older_orbax_folder_has_its_arrays_in_one_file(tmp_path):
    tree = extracted("flax", "dqn.cleanrl_model", tmp_path)
    (folder := tmp_path / "orbax").mkdir()
    shutil.copy(tree, folder / "checkpoint")
    entry = {"key_metadata": [], "value_metadata": {"value_type": "None", "skip_deserialize": True}}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": {"": entry}}))
    got, wanted = (open_contents(path).tensors for path in (folder, tree))
    assert got.keys() == wanted.keys() and all(got[name].equal(wanted[name]) for name in got)


def flax_array(shape, dtype, data):
    return msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))


def test_msgpack_arrays_of_bfloat16(tmp_path):
    path = tmp_path / "policy.msgpack"
    path.write_bytes(msgpack.packb({"w": flax_array([2], "bfloat16", b"\x80\x3f\x00\xc0")}))
    assert open_contents(path).tree["w"].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (msgpack.packb(flax_array([2**40], "float32", bytes(4))), "damaged"),
        (msgpack.packb(flax_array([1], "load", bytes(4))), "damaged"),
        (b"\xdd\x7f\xff\xff\xff", "damaged"),
        (b"\x91" * 100_000, "damaged"),
        (b"\x81\xa1a" * 100 + msgpack.packb(flax_array([1], "float32", bytes(4))), "nesting"),
        (msgpack.packb([[0] * 100_000] * 11), "number of its entries"),
    ],
    ids=range(6),
)
def test_msgpack_that_is_refused_quickly(tmp_path, value, reason):
    (path := tmp_path / "policy.msgpack").write_bytes(b"\x81\xa6params" + value)
    start = time.process_time()
    refused(path, reason)
    assert time.process_time() - start < 2
