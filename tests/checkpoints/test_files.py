"""rlzoo's own format, and files that are damaged, foreign or hostile."""

import base64
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO

import rlzoo
from rlzoo import RlzooError, limits
from rlzoo.checkpoints.containers.pickled_values import as_array
from rlzoo.checkpoints.containers.pickles import read_pickle
from tests.nn.test_blocks import run_example
from tests.support import MODELS, ROOT, SMALL, close, lively, write

VERSION_1 = ROOT / "tests/released/files/version-1.safetensors"


@pytest.mark.parametrize("name", MODELS)
def test_every_model_survives_a_save(name, tmp_path):
    model = lively(name, options=SMALL.get(name))
    inputs = model.example_inputs(2, 2)
    model.update_statistics(inputs)
    rlzoo.save(model, tmp_path / "a.safetensors")
    loaded = rlzoo.load(tmp_path / "a.safetensors")
    close(loaded(inputs), model(inputs), 0)
    assert (loaded.obs_space, loaded.act_space) == (model.obs_space, model.act_space)


def test_the_version_1_file_opens_and_computes_what_its_tensors_say():
    model, w = rlzoo.load(VERSION_1), safetensors.torch.load_file(VERSION_1)
    image, n = torch.arange(16, dtype=torch.uint8).reshape(4, 4, 1) * 9, torch.tensor(11)
    outputs, _ = model({"obs.image": image[None, None], "obs.n": n[None, None]})

    def layer(name, x, weight="weight", bias="bias"):
        return w[f"{name}.{weight}"].flatten(1) @ x + w[f"{name}.{bias}"]

    features = torch.cat(
        [layer("encoder.streams.0.convs.0", image.flatten() / 255).relu(), torch.tensor([0, 1.0])]
    )
    i, _, g, o = (
        layer("core.cells.0", features, "weight_ih", "bias_ih") + w["core.cells.0.bias_hh"]
    ).chunk(4)
    close(
        outputs["logits"][0, 0],
        layer("head.out", o.sigmoid() * (i.sigmoid() * g.tanh()).tanh()) / 2,
    )


def rewritten(path, target, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    header = json.loads(metadata["rlzoo"])
    change(metadata, header)
    safetensors.torch.save_file(
        safetensors.torch.load_file(path), target, metadata | {"rlzoo": json.dumps(header)}
    )
    return target


def test_a_file_states_what_was_derived_and_a_newer_one_is_refused(tmp_path):
    rlzoo.save(rlzoo.create_model("vision", "20x20x3"), path := tmp_path / "a.safetensors")
    options = {}
    newer = rewritten(
        path,
        tmp_path / "b.safetensors",
        lambda m, h: (options.update(h["options"]), m.update(format_version="2")),
    )
    assert options["encoder.filters"] == [[16, 4, 2, "same"], [256, 10, 1, "valid"]]
    assert (options["encoder.scale"], options["encoder.layout"]) == (1 / 255, "hwc")
    with pytest.raises(RlzooError, match="format version 2"):
        rlzoo.load(newer)


@pytest.mark.parametrize("as_encoder", [False, True])
def test_a_users_code_runs_only_when_named_again(tmp_path, cli, as_encoder):
    code = f"{ROOT}/examples/encoder.py:Patches"
    name, options = (
        ("mlp", {"encoder.kind": code, "encoder.width": 6}) if as_encoder else (code, {"width": 6})
    )
    model = lively(name, "8x8x3", options=options)
    rlzoo.save(model, path := tmp_path / "a.safetensors")
    assert bytes(ROOT) not in path.read_bytes()
    with pytest.raises(RlzooError, match="--factory"):
        rlzoo.load(path)
    assert cli("inspect", path, "--json").json["tensors"]
    inputs = model.example_inputs(2, 1)
    close(rlzoo.load(path, factory=code)(inputs), model(inputs), 0)


@pytest.mark.parametrize("key", ["factory", "encoder.kind", "Encoder.Kind"])
def test_code_that_a_file_names_is_not_imported(tmp_path, key):
    trap = f"{write(tmp_path, 'trap.py', f'open({str(tmp_path / chr(88))!r}, chr(119))')}:f"
    change = lambda _, h: (h if key == "factory" else h["options"]).update({key: trap})  # noqa: E731
    with pytest.raises(RlzooError):
        rlzoo.load(rewritten(VERSION_1, tmp_path / "a.safetensors", change))
    assert not (tmp_path / "X").exists()


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = write(tmp_path, "a.safetensors", "old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RlzooError, match="No space left"):
        rlzoo.save(rlzoo.create_model("mlp"), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.fixture(scope="module")
def members():
    content = io.BytesIO()
    PPO(
        "MlpPolicy",
        "CartPole-v1",
        policy_kwargs={"net_arch": [2], "activation_fn": torch.nn.ELU},
        device="cpu",
    ).save(content)
    with zipfile.ZipFile(content) as archive:
        return {name: archive.read(name) for name in ("data", "policy.pth")}


def archive_of(path, members, **entries):
    data = json.loads(members["data"]) | {
        k: {":serialized:": base64.b64encode(v).decode()} for k, v in entries.items()
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", members["policy.pth"])
    return path


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "entry", ["policy_class", "policy_kwargs", "observation_space", "weights", "bare"]
)
def test_nothing_in_a_pickle_is_called(tmp_path, members, entry):
    trap, path = Trap(tmp_path / "sprung"), tmp_path / "a.zip"
    torch.save({"weight": trap}, tmp_path / "a.pt")
    if entry == "weights":
        archive_of(path, members | {"policy.pth": (tmp_path / "a.pt").read_bytes()})
    else:
        archive_of(path, members, **{entry: pickle.dumps(trap)})
    with pytest.raises(RlzooError):
        rlzoo.load(tmp_path / "a.pt" if entry == "bare" else path)
    assert not trap.path.exists()


def test_a_class_that_is_not_installed_is_only_named(tmp_path, members, cli):
    path = archive_of(tmp_path / "a.zip", members, policy_class=b"cabsent.policies\nMine\n.")
    before = path.read_bytes()
    shown = cli("inspect", path, "--json").json
    assert "absent.policies.Mine" in shown["obstacle"] and shown["act"] == "Discrete(2)"
    assert path.read_bytes() == before


def test_a_file_is_known_by_content_and_takes_only_its_own_flags(tmp_path, members):
    archive = archive_of(tmp_path / "a.safetensors", members)
    own = tmp_path / "a.zip"
    own.write_bytes(VERSION_1.read_bytes())
    assert rlzoo.load(archive).act_space.n == 2 and rlzoo.load(own).state_ports
    for path, flag, takers in [
        (archive, "module", "RLlib"),
        (archive, "factory", "rlzoo's"),
    ]:
        with pytest.raises(RlzooError, match=f"--{flag} has no effect .* it is for {takers}"):
            rlzoo.load(path, **{flag: "x"})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_of_every_protocol(protocol):
    base = np.arange(24).reshape(2, 3, 4)
    for array in (
        base,
        base.T,
        base.transpose(1, 0, 2),
        base.astype(">f4"),
        base[:0],
        np.float32(2),
        base > 3,
    ):
        np.testing.assert_array_equal(as_array(read_pickle(pickle.dumps(array, protocol))), array)


def test_oversized_and_foreign_files(tmp_path, members):
    with (huge := tmp_path / "huge.zip").open("wb") as file:
        file.truncate(limits.CHECKPOINT_BYTES + 1)
    bomb = archive_of(
        tmp_path / "bomb.zip", members | {"policy.pth": bytes(2 * limits.METADATA_BYTES)}
    )
    wide = rewritten(
        VERSION_1,
        tmp_path / "wide.safetensors",
        lambda _, h: h["options"].update({"core.size": 30_000}),
    )
    for path, cause in [
        (huge, "limit"),
        (bomb, "unpacked size"),
        (wide, "in the file"),
        (write(tmp_path, "a.zip", "hello"), "not a checkpoint"),
        (write(tmp_path, "b.zip", ""), "is empty"),
        (write(tmp_path, "c.zip", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (tmp_path / "absent.zip", "No such file"),
    ]:
        with pytest.raises(RlzooError, match=cause):
            rlzoo.load(path)


def damaged(data, content):
    at = data.draw(st.integers(0, len(content)))
    return (
        content[:at]
        + data.draw(st.binary(max_size=3))
        + content[at + data.draw(st.sampled_from([0, 1, 2, 10**9])) :]
    )


@settings(max_examples=300)
@given(
    st.sampled_from(
        ["native", "zip", "policy.pth", "observation_space", "policy_kwargs", "policy_class"]
    ),
    st.data(),
)
def test_damaged_files_open_or_are_refused(tmp_path_factory, members, part, data):
    path = tmp_path_factory.getbasetemp() / "damaged"
    if part in ("native", "zip"):
        path.write_bytes(
            damaged(
                data, (VERSION_1 if part == "native" else archive_of(path, members)).read_bytes()
            )
        )
    elif part == "policy.pth":
        archive_of(path, members | {part: damaged(data, members[part])})
    else:
        archive_of(
            path,
            members,
            **{
                part: damaged(
                    data, base64.b64decode(json.loads(members["data"])[part][":serialized:"])
                )
            },
        )
    try:
        model = rlzoo.load(path)
    except RlzooError as error:
        assert str(path) in str(error)
    else:
        assert "features" in model(model.example_inputs(1, 1))[0]


@pytest.mark.parametrize("name", ["load", "save", "transfer", "wrap", "export", "Actor"])
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(getattr(rlzoo, name))
