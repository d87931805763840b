"""Good files of each format, damaged at random: each is refused by name, or opens and runs."""

import copy
import io
import itertools
import json
import pickle
import random
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.recorded.opening import cases_of, extracted, in_process  # noqa: F401
from tests.support import ROOT, close

RELEASED = ROOT / "tests/released/files"
ROUNDS = 6
RELU = {"encoder.activation": "relu"}


def mlp(prefix, *widths):
    pairs = itertools.pairwise(widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return dict(nn.Sequential(*layers).state_dict(prefix=f"{prefix}."))


def named(prefix, module):
    return dict(module.state_dict(prefix=f"{prefix}."))


def moments(prefix, names="running_mean running_var count"):
    values = (torch.rand(4), torch.rand(4) + 1, torch.tensor(9.0))
    return {f"{prefix}.{name}": x for name, x in zip(names.split(), values, strict=True)}


def rsl_rl():
    model = mlp("actor", 3, 5, 2) | mlp("critic", 3, 5, 1) | {"std": torch.ones(2)}
    model |= named("memory_a.rnn", nn.LSTM(4, 3)) | named("memory_c.rnn", nn.LSTM(6, 3))
    statistics = {name: torch.ones(1, 4) for name in ("_mean", "_var", "_std")}
    return {"model_state_dict": model, "obs_norm_state_dict": statistics, "iter": 1, "infos": None}


def rl_games():
    heads = named("a2c_network.mu", nn.Linear(5, 2)) | named("a2c_network.value", nn.Linear(5, 1))
    model = mlp("a2c_network.actor_mlp", 4, 5) | heads | {"a2c_network.sigma": torch.zeros(2)}
    return {"model": model | moments("running_mean_std"), "last_mean_rewards": np.float32(1)}


def skrl():
    scaler = moments("x", "running_mean running_variance current_count")
    return {
        "policy": mlp("net_container", 4, 5, 2) | {"log_std_parameter": torch.zeros(2)},
        "value": mlp("net_container", 4, 5, 1),
        "state_preprocessor": {name[2:]: x for name, x in scaler.items()},
    }


def sample_factory():
    model = mlp("encoder.encoders.obs.mlp_head", 4, 5) | named("core.core", nn.GRU(5, 3))
    model |= named("action_parameterization.distribution_linear", nn.Linear(3, 4))
    model |= moments("obs_normalizer.running_mean_std.running_mean_std.obs")
    return {"model": model | named("critic_linear", nn.Linear(3, 1)), "train_step": 1}


def tianshou():
    model = mlp("actor.preprocess.model.model", 4, 5) | mlp("actor.mu.model", 5, 2)
    model |= mlp("critic.preprocess.model.model", 4, 5) | mlp("critic.last.model", 5, 1)
    statistics = {"mean": np.ones(4), "var": np.ones(4), "count": 9, "eps": 1e-7, "clip_max": 10}
    return {"model": model | {"actor.sigma_param": torch.zeros(2, 1)}, "obs_rms": statistics}


def tianshou_c51():
    streams = mlp("model.Q.model", 5, 6) | mlp("model.V.model", 5, 3)
    return mlp("model.model.model", 4, 5) | streams | {"support": torch.arange(3.0)}


def cleanrl_c51():
    return {"model_weights": mlp("network", 4, 5, 6) | {"atoms": torch.arange(3.0)}, "args": {}}


def cleanrl_ddpg():
    def layers(names, *widths):
        parts = (named(name, nn.Linear(*widths[n : n + 2])) for n, name in enumerate(names))
        return {name: x for part in parts for name, x in part.items()}

    bounds = {"action_scale": torch.ones(2), "action_bias": torch.zeros(2)}
    actor = layers(("fc1", "fc2", "fc_mu"), 4, 5, 5, 2) | bounds
    return [actor, layers(("fc1", "fc2", "fc3"), 6, 5, 5, 1)]


def bare_chain():
    actor = named("fc1", nn.Linear(4, 5)) | named("bn", nn.BatchNorm1d(5)) | mlp("mu", 5, 5, 2)
    return {"actor": actor | {"log_std": torch.zeros(2)}, "critic": mlp("net", 4, 5, 1)}


#: What makes each file's content, and the action space and options that it needs.
CONTENTS = [
    (rsl_rl, None, RELU),
    (rl_games, "box:2", RELU),
    (skrl, "box:2", RELU | {"head.mean_activation": "none"}),
    (sample_factory, "box:2", RELU),
    (tianshou, "box:2", RELU | {"head.mean_activation": "none"}),
    (tianshou_c51, None, RELU),
    (cleanrl_c51, None, RELU),
    (cleanrl_ddpg, None, RELU),
    (bare_chain, "box:2", RELU | {"head.mean_activation": "tanh", "encoder.norm_after": False}),
]


def saved(content, zipped=True):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def scratched(data, rng):
    """Cut short, with a piece gone, or with a few bytes changed."""
    at, how = rng.randrange(len(data)), rng.randrange(4)
    if how < 2:
        return data[:at] + data[at + rng.choice((1, 40)) :] * how
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 5))):
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(changed)


def nested(value, depth):
    for _ in range(depth):
        value = {"inner": value}
    return value


def rearranged(content, rng):
    """With one entry gone, renamed, nested, of another shape or of another kind."""
    content = copy.deepcopy(content)
    holders, places = [content], []
    for holder in holders:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        holders += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    holder, key = rng.choice(places)
    value, how = holder[key], rng.randrange(6)
    if how == 0:
        del holder[key]
    elif how == 1 and isinstance(holder, dict):
        holder[rng.choice((f"{key}.0", f"{key}x", 7, None, "", "..", (1, 2)))] = holder.pop(key)
    elif how > 2 and isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        others = (value[:0], value[1:], value[..., 1:], value[None], value[0], value.sum())
        holder[key] = rng.choice((*others, value.swapaxes(0, -1), value > 0, value * np.nan))
    else:
        holder[key] = rng.choice((None, "text", -1, 10**30, [], {}, [value], nested(value, 40)))
    return content


def outcome(path, act=None, options=None):
    """The outputs of a file that opens; None for one that is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = rlzoo.load(path, None, act, options=options)
    except RlzooError as error:
        assert path.name in str(error)
        return None
    outputs, _ = model(model.example_inputs(2, 2))
    assert all(outputs[name].shape[2:] == port.shape for name, port in model.output_ports.items())
    return outputs


def require_same_or_refused(path, data, rng, *told):
    """A zip has checksums, so no change to its bytes may reach the network."""
    path.write_bytes(data)
    wanted, refused = outcome(path, *told), 0
    assert wanted is not None
    for _ in range(ROUNDS):
        path.write_bytes(scratched(data, rng))
        if (got := outcome(path, *told)) is None:
            refused += 1
        else:
            close(got, wanted, 0)
    assert refused


@pytest.mark.parametrize(("make", "act", "options"), CONTENTS)
def test_files_of_torch_save(tmp_path, make, act, options):
    rng, path, content = random.Random(make.__name__), tmp_path / "damaged.pt", make()
    require_same_or_refused(path, saved(content), rng, act, options)
    members, old = unzipped(saved(content)), saved(content, zipped=False)
    for _ in range(ROUNDS):
        inside = {n: scratched(x, rng) for n, x in members.items() if n.endswith(".pkl")}
        changed = (saved(rearranged(content, rng)) for _ in range(2))
        for data in (scratched(old, rng), zipped(members | inside), *changed):
            path.write_bytes(data)
            outcome(path, act, options)


def test_a_module_that_was_saved_whole(tmp_path):
    rng, path = random.Random(0), tmp_path / "damaged.pt"
    members = unzipped(saved(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))))
    [name] = [name for name in members if name.endswith(".pkl")]
    for _ in range(4 * ROUNDS):
        path.write_bytes(zipped(members | {name: scratched(members[name], rng)}))
        try:
            assert 0 <= read_checkpoint(path, LoadFlags()).params <= 28
        except RlzooError as error:
            assert path.name in str(error)


@pytest.fixture(scope="module")
def agent():
    from stable_baselines3 import PPO

    return PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [3]}, device="cpu")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("writer", ["SB3's policy", "TorchScript"])
def test_files_that_describe_their_network(tmp_path, agent, writer):
    rng, path = random.Random(writer), tmp_path / "damaged.pt"
    network = nn.Sequential(nn.Linear(4, 3), nn.ELU(), nn.Linear(3, 2))
    (torch.jit.script(network) if writer == "TorchScript" else agent.policy).save(str(path))
    members = unzipped(data := path.read_bytes())
    require_same_or_refused(path, data, rng)
    names = [name for name in members if name.endswith(("/data.pkl", ".py"))]
    for name in rng.choices(names, k=3 * ROUNDS):
        path.write_bytes(zipped(members | {name: scratched(members[name], rng)}))
        outcome(path)


def test_sb3_archives(tmp_path, agent):
    agent.save(file := io.BytesIO())
    archive = {n: x for n, x in unzipped(file.getvalue()).items() if n in ("data", "policy.pth")}
    rng, path = random.Random(0), tmp_path / "damaged.zip"
    require_same_or_refused(path, zipped(archive), rng)
    weights, data = torch.load(io.BytesIO(archive["policy.pth"])), json.loads(archive["data"])
    read = {key: data[key] for key in ("policy_class", "policy_kwargs", "action_space", "use_sde")}
    for _ in range(ROUNDS):
        settings = json.dumps(data | rearranged(read, rng), skipkeys=True)
        for changed in ({"policy.pth": saved(rearranged(weights, rng))}, {"data": settings}):
            path.write_bytes(zipped(archive | changed))
            outcome(path)


def test_rllib_folders(tmp_path):
    rng = random.Random(0)
    files = {path.name: path.read_bytes() for path in (RELEASED / "rllib-adapter").glob("*.pkl")}
    tensors = read_checkpoint(RELEASED / "rllib-adapter", LoadFlags()).tensors
    weights = {name: tensor.numpy() for name, tensor in tensors.items()}
    for _ in range(ROUNDS):
        changes = [{name: scratched(data, rng)} for name, data in files.items()]
        for changed in (*changes, {"module_state.pkl": pickle.dumps(rearranged(weights, rng))}):
            for name, data in (files | changed).items():
                (tmp_path / name).write_bytes(data)
            outcome(tmp_path)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("brax", "ppo/000000000007"),
        ("brax", "ppo_keys_pickle"),
        ("flax", "c51.cleanrl_model"),
        ("flax", "ppo_rnn.safetensors"),
    ],
)
def test_files_of_jax(tmp_path, library, name):
    pytest.importorskip("tensorstore")
    rng, path = random.Random(name), extracted(library, name, tmp_path)
    options = cases_of(library)[name.partition("/")[0]]["answers"].get("options")
    assert outcome(path, None, options) is not None
    files = sorted(x for x in path.rglob("*") if x.is_file()) or [path] * 2 * ROUNDS
    for file in files:
        data = file.read_bytes()
        file.write_bytes(scratched(data, rng))
        outcome(path, None, options)
        file.write_bytes(data)


def test_hdf5_files(tmp_path):
    """In the process that reads them for users, since HDF5 itself may never return."""
    pytest.importorskip("h5py")
    rng, path = random.Random(0), extracted("keras", "dueling.h5", tmp_path)
    data = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(scratched(data, rng))
        outcome(path)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("library", "name", "member"),
    [("keras", "dueling.keras", "config.json"), ("sbx", "dqn/agent.zip", "data")],
)
def test_archives_of_keras_and_sbx(tmp_path, library, name, member):
    pytest.importorskip("h5py")
    rng, path = random.Random(name), extracted(library, name, tmp_path)
    members = unzipped(path.read_bytes())
    require_same_or_refused(path, zipped(members), rng)
    for _ in range(2 * ROUNDS):
        changed = json.dumps(rearranged(json.loads(members[member]), rng), skipkeys=True)
        path.write_bytes(zipped(members | {member: changed}))
        outcome(path)
