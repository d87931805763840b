"""Formats that rlzoo knows and does not read are refused by their names."""

import pickle
import zipfile

import numpy as np
import pytest
import torch


def test_stable_baselines_for_tensorflow(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("data", "parameter_list", "parameters"):
            archive.writestr(name, "{}")
    settings = dict.fromkeys(("policy", "observation_space", "action_space"))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps((settings, [np.ones((4, 2))])))
    for name in ("a.zip", "a.pkl"):
        error = cli("inspect", tmp_path / name, status=2, columns=400).err
        assert "stable-baselines, the TensorFlow 1 library" in error


@pytest.mark.parametrize("start", [b"", b"\x80\x02", b"\x08\x07\x12", b"\x81\xa1"])
def test_a_dump_whatever_it_seems_to_start_with(cli, tmp_path, start):
    data = np.random.default_rng(0).normal(size=500).astype("<f4").tobytes()
    (tmp_path / "weights.pt").write_bytes(start + data[len(start) :])
    assert "headerless dump" in cli("inspect", tmp_path / "weights.pt", status=2, columns=400).err


def test_tensorflow_lite_and_other_bytes(cli, tmp_path):
    noise = np.random.default_rng(0).bytes(500)
    for data, name in [(b"\x1c\0\0\0TFL3" + noise, "TensorFlow Lite"), (noise, "not a checkpoint")]:
        (tmp_path / "policy").write_bytes(data)
        assert name in cli("inspect", tmp_path / "policy", status=2, columns=400).err


def test_a_torch_export_program(cli, tmp_path):
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.zeros(1, 4),))
    torch.export.save(program, tmp_path / "policy.pt2")
    error = cli("inspect", tmp_path / "policy.pt2", status=2, columns=400).err
    assert "a torch.export program" in error
