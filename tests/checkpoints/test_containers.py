"""Any framework's tensors in any container."""

import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Rebuilt
from rlzoo.checkpoints.frameworks import table
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.load import read_checkpoint
from rlzoo.checkpoints.translation import Translation
from tests.checkpoints.frameworks.holding import hold, steps
from tests.checkpoints.test_damage import CONTENTS, RELU, ROUNDS, mlp, named, outcome, scratched
from tests.support import close, count, lively, shaken


def flattened(content, prefix=""):
    if isinstance(content, torch.Tensor):
        return {prefix[:-1]: content.clone()}
    pairs = enumerate(content) if isinstance(content, list) else ()
    pairs = content.items() if isinstance(content, dict) else pairs
    return {n: x for key, inner in pairs for n, x in flattened(inner, f"{prefix}{key}.").items()}


def with_arrays(content):
    if isinstance(content, dict):
        return {key: with_arrays(value) for key, value in content.items()}
    if isinstance(content, list):
        return [with_arrays(value) for value in content]
    return content.numpy() if isinstance(content, torch.Tensor) else content


WRITERS = {
    "safetensors": lambda x, file: file.write(safetensors.torch.save(flattened(x))),
    "npz": lambda x, file: np.savez(file, step=3, **with_arrays(flattened(x))),
    "pickle": lambda x, file: pickle.dump(x, file),
    "old pickle": lambda x, file: pickle.dump(x, file, protocol=2),
    "pickled arrays": lambda x, file: pickle.dump(with_arrays(x), file),
    "torch": torch.save,
}


def written(folder, container, content):
    with (path := folder / container).open("wb") as file:
        WRITERS[container](content, file)
    return path


@pytest.mark.parametrize("container", list(WRITERS)[:-1])
@pytest.mark.parametrize(("make", "act", "options"), CONTENTS)
def test_each_framework_acts_as_from_its_torch_file(tmp_path, container, make, act, options):
    content = make()
    if container in ("safetensors", "npz") and "obs_rms" in content:
        del content["obs_rms"]
    paths = [written(tmp_path, each, content) for each in ("torch", container)]
    wanted, got = (outcome(path, act, options) for path in paths)
    assert wanted is not None
    close(got, wanted, 0)
    assert len({read_checkpoint(path, LoadFlags()).params for path in paths}) == 1


@pytest.mark.parametrize("container", list(WRITERS)[:-1])
def test_damaged_files_open_or_are_refused(tmp_path, container):
    make, act, options = CONTENTS[0]
    rng, path = random.Random(container), written(tmp_path, container, make())
    data, outcomes = path.read_bytes(), []
    for _ in range(2 * ROUNDS):
        path.write_bytes(scratched(data, rng))
        outcomes.append(outcome(path, act, options))
    assert None in outcomes


def deep(outputs):
    """Its layers are as wide as one another, and number 10 sorts before number 2."""
    hidden = [layer for _ in range(6) for layer in (nn.Linear(4, 4), nn.Tanh())]
    return shaken(nn.Sequential(*hidden, nn.Linear(4, outputs)))


@pytest.mark.parametrize("container", ["safetensors", "npz", "torch"])
def test_sorted_names_run_in_the_order_of_their_numbers(tmp_path, container):
    agent = nn.ModuleDict({"critic": deep(1), "actor": deep(3)})
    path = written(tmp_path, container, dict(sorted(agent.state_dict().items())))
    tanh = {"encoder.activation": "tanh"}
    # Only the order tells CleanRL's discrete actions from PPO-PyTorch's continuous ones.
    with pytest.raises(RlzooError, match="--act discrete:3 or"):
        rlzoo.load(path, options=tanh)
    hold(rlzoo.load(path, None, "3", options=tanh), steps(4), lambda x: agent.actor(x).argmax(-1))


def test_a_layer_norms_weight_is_not_taken_for_its_bias(tmp_path):
    norm = shaken(nn.LayerNorm(3))
    model = mlp("actor_mlp", 4, 5) | named("rnn.rnn", nn.GRU(5, 3)) | named("layer_norm", norm)
    model |= named("logits", nn.Linear(3, 2)) | named("value", nn.Linear(3, 1))
    content = {"model": {f"a2c_network.{name}": x for name, x in model.items()}}
    paths = (written(tmp_path, each, content) for each in ("torch", "safetensors"))
    wanted, got = (outcome(path, None, RELU) for path in paths)
    assert wanted is not None
    close(got, wanted, 0)


def test_named_layers_run_in_the_one_order_that_fits(tmp_path):
    def saved(**widths):
        layers = nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in widths.items()})
        policy = shaken(layers).state_dict() | {"log_std_parameter": torch.zeros(2)}
        return layers, written(tmp_path, "safetensors", {"policy": policy})

    options = RELU | {"head.mean_activation": "none"}
    layers, path = saved(stem=(4, 5), fc1=(5, 5), fc2=(5, 5), action=(5, 2))
    first, second, third, last = layers.values()
    network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third, nn.ReLU(), last)
    hold(rlzoo.load(path, options=options), steps(4), network)
    _, path = saved(stem=(4, 4), body=(4, 4), action=(4, 2))
    with pytest.raises(RlzooError, match="keeps no order"):
        rlzoo.load(path, options=options)


def test_a_flattened_optimiser_does_not_count_and_module_chooses_an_agent(tmp_path):
    nets = {name: deep(3) for name in ("red", "blue")}
    optimiser = torch.optim.Adam(nets["red"].parameters())
    nets["red"](torch.ones(4)).sum().backward()
    optimiser.step()
    content = {name: named("network", net) for name, net in nets.items()}
    path = written(tmp_path, "safetensors", content | {"optimizer": optimiser.state_dict()})
    assert read_checkpoint(path, LoadFlags()).params == 2 * count(nets["red"])
    model = rlzoo.load(path, None, "3", module="blue", options={"encoder.activation": "tanh"})
    hold(model, steps(4), lambda x: nets["blue"](x).argmax(-1))


def test_an_sb3_archive_that_was_unzipped(tmp_path):
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1")
    shaken(agent.policy)
    agent.save(archive := tmp_path / "ppo.zip")
    with zipfile.ZipFile(archive) as zipped:
        zipped.extractall(tmp_path / "ppo")
    assert rlzoo.load(tmp_path).name == "ppo.zip"
    archive.unlink()
    hold(rlzoo.load(tmp_path), steps(4), lambda x: agent.predict(x, deterministic=True)[0])


def test_a_framework_can_build_any_family(tmp_path, monkeypatch, cli):
    trained = lively("rnd", "4", "3")

    def network(contents, answers):
        obs = answers.obs or spaces.Box(-np.inf, np.inf, (4,))
        weights = contents.under("novelty")
        return Rebuilt(
            Translation(dict(trained.recipe.options), named=weights, factory="rnd"),
            obs,
            answers.discrete(3),
        )

    framework = state_dict_framework("Curious", lambda found: found.has("novelty"), network)
    monkeypatch.setattr(table, "FRAMEWORKS", (*table.FRAMEWORKS, framework))
    path = written(tmp_path, "npz", {"novelty": dict(trained.state_dict())})
    inputs = trained.example_inputs(2, 2)
    close(rlzoo.load(path)(inputs), trained(inputs), 0)
    assert cli("info", path, "--json").json["origin"] == "Curious"
