"""Files of torch.save, read without torch.load."""

import argparse
import io
import pickle
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.containers.named_tensors import named_buffers, named_tensors
from rlzoo.checkpoints.containers.pickled_values import (
    as_activation,
    as_array,
    as_setting,
    as_space,
)
from rlzoo.checkpoints.containers.pickles import as_dict
from rlzoo.checkpoints.containers.torch_files import read_torch_file
from rlzoo.checkpoints.load import read_checkpoint
from tests.support import close

both_formats = pytest.mark.parametrize("zipped", [True, False])


def saved(content, zipped=True, protocol=2):
    file = io.BytesIO()
    torch.save(content, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def opened(folder, data):
    (folder / "a.pt").write_bytes(data)
    return read_checkpoint(folder / "a.pt", LoadFlags())


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_come_back_as_they_were_saved(tmp_path, zipped, protocol):
    base, tagged = torch.arange(24.0).view(2, 3, 4), torch.ones(2)
    tagged.tag = "x"
    dtypes = (torch.float64, torch.half, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    tensors = {str(dtype): base.to(dtype) for dtype in dtypes} | {
        "base": base,
        "view": base[1, :, 1:].T,
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 3),
        "parameter": nn.Parameter(base + 1),
        "tagged": tagged,
    }
    if zipped:
        tensors["new dtype"] = base.to(torch.uint16)
    found = opened(tmp_path, saved(tensors, zipped, protocol)).tensors
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert found["view"].data_ptr() == found["base"][1, 0, 1].data_ptr()


@both_formats
def test_other_objects_are_data(zipped):
    space = gymnasium.spaces.Box(-1, 2, (3,))
    content = {
        "args": argparse.Namespace(lr=0.1, folder=Path("runs")),
        "reward": np.float32(7.5),
        "means": np.arange(3.0),
        "space": space,
        "activation": nn.ELU,
    }
    found = read_torch_file(saved(content, zipped))
    assert as_dict(found["args"])["lr"] == 0.1 and as_setting(found["reward"]) == 7.5
    assert as_array(found["means"]).tolist() == [0, 1, 2]
    assert as_space(found["space"]) == space and as_activation(found["activation"]) == "elu"


def test_a_file_from_a_gpu_and_numpy_1(tmp_path):
    content = {"model": nn.Linear(12, 3).state_dict(), "last_mean_rewards": np.float32(7.5)}
    data = saved(content, zipped=False)
    for ours, theirs in [(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1"), (b"numpy._core", b"numpy.core")]:
        assert ours in data
        data = data.replace(ours, theirs)
    assert opened(tmp_path, data).params == opened(tmp_path, saved(content)).params == 39


@both_formats
def test_a_whole_module_gives_its_state_dict_and_its_buffers(tmp_path, zipped):
    network = nn.Sequential(tied := nn.Linear(4, 4), nn.Tanh(), tied)
    network.register_buffer("scale", torch.ones(4))
    network.register_buffer("scratch", torch.ones(4), persistent=False)
    agent = argparse.Namespace(net=network, replay=torch.ones(9))
    agent.optimiser, agent.itself = torch.optim.SGD(network.parameters()), agent
    content = read_torch_file(data := saved(agent, zipped))
    close(named_tensors(content), dict(network.state_dict(prefix="net.")), 0)
    assert named_buffers(content) == {"net.scale"} and opened(tmp_path, data).params == 20


@both_formats
def test_an_optimisers_state_is_not_read(tmp_path, monkeypatch, zipped):
    state = {0: {"exp_avg": torch.ones(2**20), "exp_avg_sq": torch.ones(2**20)}}
    optimiser = {"state": state, "param_groups": []}
    data = saved({"optimizer": optimiser, "model": nn.Linear(12, 3).state_dict()}, zipped)
    sizes = []

    class Counted(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(chunk := super().read(size)))
            return chunk

    (path := tmp_path / "a.pt").write_bytes(data)
    monkeypatch.setattr(Path, "open", lambda *_, **__: Counted(data))
    assert read_checkpoint(path, LoadFlags()).params == 39
    assert 39 * 4 < sum(sizes) < len(data) / 100


def test_changed_values_are_noticed_and_a_file_without_checksums_opens(tmp_path):
    content = {"weight": torch.full((8,), 1.5)}
    value = np.float32(1.5).tobytes()
    with pytest.raises(RlzooError, match="damaged"):
        opened(tmp_path, saved(content).replace(value * 2, value + bytes(4), 1))
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(content)
    finally:
        torch.serialization.set_crc32_options(True)
    close(opened(tmp_path, data).tensors, content, 0)


@pytest.mark.filterwarnings("ignore")
def test_quantised_tensors_have_their_values_and_sparse_ones_are_refused(tmp_path):
    x, scales = torch.randn(2, 3), torch.tensor([0.1, 0.2])
    content = {
        "whole": torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
        "rows": torch.quantize_per_channel(x, scales, torch.tensor([1, 2]), 0, torch.qint8),
    }
    close(opened(tmp_path, saved(content)).tensors, {n: t.dequantize() for n, t in content.items()})
    with pytest.raises(RlzooError, match="sparse"):
        opened(tmp_path, saved({"weight": x.to_sparse()}))


def test_depth_is_refused_only_on_the_way_to_a_tensor(tmp_path):
    deep = []
    for _ in range(100):
        deep = [deep]
    assert opened(tmp_path, saved({"log": deep, "weight": torch.ones(2)})).params == 2
    nested = {"weight": torch.ones(2)}
    for _ in range(100):
        nested = {"inner": nested}
    with pytest.raises(RlzooError, match="nesting"):
        opened(tmp_path, saved(nested))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", pickle.EMPTY_LIST + pickle.TUPLE1 * 5_000 + pickle.STOP)
    with pytest.raises(RlzooError, match="no state dict"):
        opened(tmp_path, file.getvalue())
