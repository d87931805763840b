"""Finding trained weights in the files that training scripts write."""

import argparse
import collections
import copy
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.weights.loading import load_own_weights
from rlzoo.torch_tools.nested import tensors_in
from tests.support import close, plain, shaken


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def extras():
    return {
        "args": argparse.Namespace(lr=0.1, folder=Path("runs"), device=torch.device("cpu")),
        "scores": collections.deque([np.float32(1), np.arange(3)]),
        "counts": collections.defaultdict(list, a=[1]),
        "rng": np.random.default_rng(0),
        "optimiser": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []},
    }


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run:1.pth.tar"


@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net.state_dict(),
        lambda net: net,
        lambda net: dict(net.named_parameters()) | dict(net.named_buffers()),
        lambda net: prefixed("module._orig_mod.", net.state_dict()),
        lambda net: {"agent": {"model": net.state_dict()}, **extras()},
        lambda net: (net.state_dict(), 3, extras()),
        lambda net: {"target": network().state_dict(), "online": net.state_dict()},
        lambda net: {"policy_old": network().state_dict(), "policy": net.state_dict()},
        lambda net: {"targetNet": network().state_dict(), "golden": net.state_dict()},
        lambda net: {"best": net.state_dict(), "last": copy.deepcopy(net.state_dict())},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_the_state_dict_is_found(file, pack, zipped):
    trained, model = network(), plain(network())
    torch.save(pack(trained), file, _use_new_zipfile_serialization=zipped)
    load_own_weights(model, str(file))
    close(dict(model.module.state_dict()), dict(trained.state_dict()))
    assert model.loaded and not model.training and file.name in model.notes[-1]


def test_safetensors_and_zoo_models(tmp_path):
    trained, model = (rlzoo.create_model("mlp", seed=seed) for seed in (1, 2))
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "a.safetensors")
    load_own_weights(model, str(tmp_path / "a.safetensors"))
    close(dict(model.state_dict()), dict(trained.state_dict()))


@pytest.mark.parametrize("key", ["golden", "threshold", "retarget", "targeted", "old", "ema"])
def test_only_a_copy_gives_way_unasked(file, key):
    torch.save({key: network().state_dict(), "latest": network().state_dict()}, file)
    with pytest.raises(RlzooError, match=f"{key}, latest. Choose one"):
        load_own_weights(plain(network()), str(file))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        nn.utils.weight_norm,
        lambda layer: nn.utils.weight_norm(layer, dim=None),
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: parametrizations.weight_norm(layer, dim=1),
        parametrizations.spectral_norm,
    ],
)
def test_weights_that_are_saved_in_parts(file, change, both):
    trained, fresh, x = network(), network(), torch.randn(3, 4)
    for net in (trained, fresh) if both else (trained,):
        change(net[0])
    shaken(trained)(x)
    torch.save({"model": trained.state_dict()}, file)
    load_own_weights(plain(fresh), str(file))
    close(fresh(x), trained.eval()(x), 1e-4)


def test_a_key_chooses_among_several(file):
    nets, model = [network(), network()], plain(network())
    torch.save({"team": {"red": nets[0].state_dict(), "blue": nets[1].state_dict()}}, file)
    with pytest.raises(RlzooError, match=r"team\.red, team\.blue"):
        load_own_weights(model, str(file))
    with pytest.raises(RlzooError, match=r"Did you mean team\.blue"):
        load_own_weights(model, f"{file}:team.bleu")
    load_own_weights(model, f"{file}:team.blue")
    close(model.module[0].weight, nets[1][0].weight)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda state: network(9).state_dict(), r"0.weight is \[9, 4\] in the file and \[8, 4\]"),
        (
            lambda state: {n: t for n, t in state.items() if n[0] != "2"},
            "Missing.*2.weight, 2.bias",
        ),
        (lambda state: state | {"3.weight": torch.ones(1)}, "Only in the file: 3.weight"),
    ],
)
def test_a_mismatch_names_the_tensors_and_loads_nothing(file, change, says):
    model = plain(network())
    before = copy.deepcopy(dict(model.state_dict()))
    torch.save({"model": change(network().state_dict())}, file)
    with pytest.raises(RlzooError, match=says):
        load_own_weights(model, str(file))
    close(dict(model.state_dict()), before)
    assert not model.loaded


def test_nothing_in_the_file_is_run(file, tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": network().state_dict(), "hook": Makes()}, file)
    load_own_weights(plain(network()), str(file))
    assert not (tmp_path / "made").exists()


def test_files_that_are_no_checkpoints(file):
    torch.save(network().state_dict(), file)
    for content, says in [(file.read_bytes()[:200], "cut short"), (b"text", "not a checkpoint")]:
        file.write_bytes(content)
        with pytest.raises(RlzooError, match=says):
            load_own_weights(plain(network()), str(file))
    with pytest.raises(RlzooError, match=r"cannot read C:\\runs\\a.pt"):
        load_own_weights(plain(network()), r"C:\runs\a.pt")


def test_the_way_to_export_code_that_normalises_in_numpy(cli, project):
    project.write("""
        import numpy as np, torch
        from torch import nn
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(4, 2)
                self.obs_mean, self.obs_std = np.zeros(4, "f"), np.ones(4, "f")
            def act(self, obs):
                obs = (obs - self.obs_mean) / self.obs_std
                return self.net(torch.from_numpy(obs)).detach().numpy()
    """)
    net, mean, std = nn.Linear(4, 2), torch.tensor([1.0, -2, 3, 0]), torch.tensor([2.0, 3, 5, 7])
    weights = {f"net.{name}": x for name, x in net.state_dict().items()}
    torch.save({"model": weights, "obs_mean": mean, "obs_std": std}, "run.pt")
    np.savez("statistics.npz", mean=mean.numpy(), std=std.numpy())
    command = ["export", "train.py:Agent", "--act", "Box(-9, 9, (2,))", "--weights", "run.pt"]
    refusal = cli(*command, "-o", "a.pt2", status=2, columns=400).err
    assert "train.py, line 11" in refusal and "--call PART" in refusal and "--normalize" in refusal
    assert "obs_mean" in cli(*command, "--call", "net", "-o", "a.pt2", status=2).err
    cli(*command, "--call", "net", "--normalize", "statistics.npz", "-o", "a.pt2")
    obs = torch.randn(3, 4)
    action = torch.export.load("a.pt2").module()({"obs": obs})
    torch.testing.assert_close(next(iter(tensors_in(action).values())), net((obs - mean) / std))
