"""hf:// names, against a server on this machine and the files as they open from a folder."""

import json
import shutil
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from huggingface_hub import snapshot_download
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rlzoo
from rlzoo import RlzooError, limits
from tests.checkpoints.lerobot.folders import RECORDED
from tests.checkpoints.recorded.opening import extracted, in_process  # noqa: F401
from tests.checkpoints.test_damage import RELEASED, sample_factory
from tests.support import ROOT, close, observations, shaken

CARTPOLE = ROOT / "examples/cartpole.safetensors"
ARCHIVE = "ppo-Pendulum-v1.zip"
LOGS = {
    "replay.mp4": "x",
    "results.json": "{}",
    ".gitattributes": "x",
    "events.out.tfevents.1": "x",
}
OBS = np.array([[0.6, 0.8, -3]], np.float32)
PLAY = ("--episodes", 1, "--max-steps", 5, "--backend", "eager", "--json")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An SB3 agent's files as both uploaders write them, and its action for OBS."""
    envs, folder = VecNormalize(make_vec_env("Pendulum-v1")), tmp_path_factory.mktemp("agent")
    agent = PPO("MlpPolicy", envs, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    shaken(agent.policy)
    agent.save(folder / ARCHIVE)
    envs.save(folder / "vec_normalize.pkl")
    with zipfile.ZipFile(folder / ARCHIVE) as archive:
        files = {f"ppo-Pendulum-v1/{name}": archive.read(name) for name in archive.namelist()}
    files |= LOGS | {name: folder / name for name in (ARCHIVE, "vec_normalize.pkl")}
    return files, agent.predict(envs.normalize_obs(OBS), deterministic=True)[0]


@pytest.fixture
def zoo(trained):
    settings = {
        "config.yml": {"policy": "MlpPolicy", "normalize": True},
        "args.yml": {"algo": "ppo", "env": "Pendulum-v1"},
    }
    files = {name: yaml.dump(OrderedDict(values)) for name, values in settings.items()}
    files |= {"env_kwargs.yml": "g: 5.0", "train_eval_metrics.zip": "x", "README.md": "x"}
    return trained[0] | files | {"replay_buffer.pkl": "x"}


def acts_as_trained(model, trained):
    action = rlzoo.Actor(model, backend="eager", deterministic=True)(OBS)
    np.testing.assert_allclose(action, trained[1], atol=1e-5)


def same_outputs(name, path, *spaces, **keywords):
    ours, local = (rlzoo.load(x, *spaces, **keywords) for x in (name, path))
    inputs = local.example_inputs(3)
    close(ours(inputs, ours.initial_state(3)), local(inputs, local.initial_state(3)), 0)


def test_an_rl_zoo_agent_needs_no_flag_and_five_files(hub, cli, zoo, trained):
    name = hub.publish("sb3/ppo-Pendulum-v1", zoo)
    played = cli("eval", name, *PLAY).json
    assert played["env"] == "Pendulum-v1" and played["models"][0]["model"] == name
    assert "g=5.0" in str(played["notes"]) and f"It is {name}/{ARCHIVE}, at" in str(played["notes"])
    acts_as_trained(rlzoo.load(Path(name)), trained)
    wanted = [ARCHIVE, "vec_normalize.pkl", "config.yml", "args.yml", "env_kwargs.yml"]
    assert sorted(hub.fetched) == sorted(wanted)


def test_a_whole_repository_in_a_cache_that_has_no_listing(hub, cli, zoo, trained, go_offline):
    name = hub.publish("sb3/ppo-Pendulum-v1", zoo | {"best_model.zip": zoo[ARCHIVE]})
    snapshot = Path(snapshot_download("sb3/ppo-Pendulum-v1"))
    shutil.rmtree(snapshot.parents[1] / "trees")
    pytest.importorskip("huggingface_hub._tree_cache")._IN_MEMORY_TREE_CACHE.clear()
    go_offline()
    requests = hub.requests
    for model in (name, snapshot / ARCHIVE):
        assert cli("eval", model, *PLAY).json["env"] == "Pendulum-v1"
        acts_as_trained(rlzoo.load(model), trained)
    assert hub.requests == requests


def test_huggingface_sb3s_card_names_the_environment(hub, cli, trained):
    def card(env_id):
        head = {"model-index": [{"name": "PPO", "results": [{"dataset": {"name": env_id}}]}]}
        return trained[0] | {"README.md": f"---\n{yaml.dump(head)}---\n# PPO", "config.json": "{}"}

    assert cli("eval", hub.publish("me/a", card("Pendulum-v1")), *PLAY).json["env"] == "Pendulum-v1"
    assert sorted(hub.fetched) == ["README.md", ARCHIVE, "vec_normalize.pkl"]
    acts_as_trained(rlzoo.load("hf://me/a/ppo-Pendulum-v1"), trained)
    assert "Add --env" in cli("eval", hub.publish("me/b", card("os:Env-v0")), status=2).err


def test_another_commits_statistics_are_not_taken(hub, zoo, trained):
    name = hub.publish("me/agent", zoo, "v1")
    hub.publish("me/agent", {key: x for key, x in zoo.items() if key != "vec_normalize.pkl"})
    acts_as_trained(rlzoo.load(f"{name}@v1"), trained)
    with pytest.raises(RlzooError, match=r"config\.yml says normalize\): --normalize FILE"):
        rlzoo.load(name)
    acts_as_trained(rlzoo.load(name, normalize=f"{name}@v1/vec_normalize.pkl"), trained)


def test_revisions_and_a_branch_that_moves(hub, tmp_path):
    for actions, revision in ((2, "main"), (3, "refs/pr/7"), (4, "runs/a"), (5, "main")):
        rlzoo.save(rlzoo.create_model("mlp", "1", str(actions)), file := tmp_path / "a.safetensors")
        name = hub.publish("me/agent", {"a.safetensors": file}, revision)
        commit, typed = hub.revisions["me/agent", revision], revision.replace("runs/", "runs%2F")
        for ending in (f"@{typed}", f"@{typed}/a.safetensors", f"@{commit}"):
            assert rlzoo.load(name + ending).act_space.n == actions
    assert rlzoo.load(name).act_space.n == 5 and len(hub.fetched) == 4


def test_sample_factory_gives_its_latest_save_with_its_config(hub, tmp_path):
    run, latest = tmp_path / "run", "checkpoint_p0/checkpoint_000000010_1000.pth"
    (run / "checkpoint_p0").mkdir(parents=True)
    for file in (
        latest,
        "checkpoint_p0/checkpoint_000000009_900.pth",
        "checkpoint_p0/best_11_1.pth",
    ):
        torch.save(sample_factory(), run / file)
    config = {"encoder_mlp_layers": [5], "use_rnn": True, "rnn_size": 3, "nonlinearity": "tanh"}
    (run / "config.json").write_text(json.dumps(config))
    same_outputs(hub.publish("me/sf", run), run / latest, None, "box:2")
    assert sorted(hub.fetched) == [latest, "config.json"]


def test_lerobot_gives_its_policy_with_its_processors(hub, tmp_path):
    own = {path.name: path for path in (RECORDED / "act/policy").iterdir()}
    old = {f"checkpoints/100/pretrained_model/{name}": path for name, path in own.items()}
    name = hub.publish("me/act", own | old | {"train_config.json": "{}"})
    same_outputs(name, RECORDED / "act/policy")
    cached = tmp_path.glob("cache/*/snapshots/*/*")
    assert sorted(path.name for path in cached) == sorted(own)


def test_cleanrls_script_is_never_fetched(hub, tmp_path):
    pytest.importorskip("msgpack")
    file = extracted("flax", "dqn.cleanrl_model", tmp_path)
    name = hub.publish("me/dqn", LOGS | {file.name: file, "dqn.py": "exit()", "poetry.lock": "x"})
    same_outputs(name, file, options={"encoder.activation": "relu"})
    assert hub.fetched == [file.name]


def test_code_is_never_run(hub, cli):
    code = dict.fromkeys(["a.py", "a.c", "run/a.C"], ROOT / "examples/cartpole.c")
    name = hub.publish("me/code", code | {"run/rllib_checkpoint.json": "{}"})
    for file in ("a.py:Net", "a.c", "run/a.C"):
        assert (
            "runs none from the Hub" in cli("forward", f"{name}/{file}", status=2, columns=200).err
        )
    for whole in (False, True):
        if whole:
            snapshot_download("me/code")
        with pytest.raises(RlzooError, match="not a checkpoint that rlzoo knows"):
            rlzoo.load(name)
        assert whole or hub.fetched == ["run/rllib_checkpoint.json"]


def test_ml_agents_gives_its_last_checkpoint(hub, tmp_path):
    run = extracted("ml_agents", "ppo", tmp_path)
    files = dict.fromkeys(["Agent.onnx", "Agent/Agent-1.onnx"], run / "Agent-1.onnx")
    files |= {"Agent/checkpoint.pt": run / "checkpoint.pt", "Agent/Agent-1.pt": "old"}
    same_outputs(
        hub.publish("me/unity", files | {"configuration.yaml": "a: 1"}), run / "checkpoint.pt"
    )
    assert hub.fetched == ["Agent/checkpoint.pt"]


@pytest.mark.usefixtures("in_process")
def test_checkpoints_that_are_folders(hub, tmp_path):
    same_outputs(hub.publish("me/rllib", RELEASED / "rllib-adapter"), RELEASED / "rllib-adapter")
    pytest.importorskip("tensorstore")
    run = extracted("brax", "sac_layer_norm", tmp_path)
    same_outputs(hub.publish("me/brax", run), run)


def test_an_onnx_file_with_its_weights_beside_it(hub, tmp_path):
    weight = np.arange(8, dtype=np.float32).reshape(4, 2)
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[N,4] obs) => (float[N,2] logits)'
    graph = onnx.parser.parse_model(text + "{logits = MatMul(obs, w)}")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    (folder := tmp_path / "own").mkdir()
    outside = {"save_as_external_data": True, "location": "a.onnx.data", "size_threshold": 0}
    onnx.save(graph, folder / "a.onnx", **outside)
    model = rlzoo.load(hub.publish("me/onnx", folder))
    obs = observations(model, 1, 0)
    assert rlzoo.Actor(model, deterministic=True)(obs) == (obs @ weight).argmax()


def test_every_command_takes_a_name(hub, cli, tmp_path):
    name, env = hub.publish("me/pole", {"a.safetensors": CARTPOLE}), ["--env", "CartPole-v1"]
    assert f"It is {name}/a.safetensors" in str(cli("inspect", name, "--json").json["notes"])
    cli("info", name)
    cli("forward", name)
    cli("check", name)
    cli("diagnose", name, *env, "--steps", 8)
    cli("fit", name, "--params", "300")
    cli("export", name, "-o", copy := tmp_path / "copy.safetensors")
    cli("diff", name, f"{CARTPOLE}", "--fail-above", 0)
    timing = ["--mode", "act", "--batch", 1, "--threads", 1, "--seconds", 0.001, "--device", "cpu"]
    cli("bench", f"{name}(--normalize=none)", "--backend", "eager", *timing)
    assert rlzoo.fit(name, params=300).params <= 300
    same_outputs(name, copy)
    assert hub.fetched == ["a.safetensors"]


def test_weights_and_statistics_by_name(hub, cli, tmp_path):
    old, new = (rlzoo.create_model("mlp", options={"encoder.hiddens": [3]}) for _ in range(2))
    torch.save({"online": old.state_dict(), "other": new.state_dict()}, tmp_path / "both.pt")
    np.savez(tmp_path / "obs.npz", mean=[1.0, 2, 3, 4], var=[1.0, 1, 1, 1])
    name = hub.publish("me/own", {file: tmp_path / file for file in ("both.pt", "obs.npz")})
    given = ["--weights", f"{name}:online", "--normalize", name, "--set", "encoder.hiddens=3"]
    cli("export", "mlp", *given, "-o", saved := tmp_path / "whole.safetensors")
    obs = torch.randn(2, 1, 4)
    close(rlzoo.load(saved)({"obs": obs + torch.arange(1, 5)})[0], old({"obs": obs})[0])
    rlzoo.transfer(f"{name}/both.pt:online", new)
    close(new.state_dict(), old.state_dict())


def test_several_candidates_are_listed_and_none_is_fetched(hub, go_offline):
    files = {f"runs/{step}.safetensors": CARTPOLE for step in (9, 10)}
    name = hub.publish("me/many", files, "v2") + "@v2"
    listing = (
        f"several checkpoints. Give one of them:\n  {name}/runs/10.safetensors\n  {name}/runs/9"
    )
    with pytest.raises(RlzooError, match=listing):
        rlzoo.load(name)
    assert not hub.fetched
    rlzoo.load(f"{name}/runs/9.safetensors")
    go_offline()
    with pytest.raises(RlzooError, match=listing):
        rlzoo.load(name)
    with pytest.raises(RlzooError, match=r"cannot fetch .*10\.safetensors: HF_HUB_OFFLINE is set"):
        rlzoo.load(f"{name}/runs/10.safetensors")


def test_offline_it_misses_no_file_that_belongs_to_it(hub, zoo, go_offline):
    name = hub.publish("me/agent", zoo)
    snapshot_download("me/agent", allow_patterns=["*.zip", "*.yml"])
    go_offline()
    with pytest.raises(RlzooError, match=r"cannot fetch hf://me/agent/vec_normalize\.pkl"):
        rlzoo.load(name)


@pytest.mark.parametrize(("fault", "cause"), [("drop", "cannot be reached"), (503, "status 503")])
def test_the_cache_stands_in_for_a_hub_that_fails(hub, cli, fault, cause):
    cached, other = (hub.publish(f"me/{x}", {"a.safetensors": CARTPOLE}) for x in "ab")
    rlzoo.load(cached)
    hub.fault = fault
    assert "from the cache, since" in (note := rlzoo.load(cached).assumptions[-1]) and cause in note
    assert cause in cli("inspect", other, status=2, columns=300).err


def test_a_gated_repository_opens_with_a_token(hub, monkeypatch):
    name = hub.publish("me/gated", {"a.safetensors": CARTPOLE})
    hub.gates["me/gated"] = "made-up"
    with pytest.raises(RlzooError, match=r"it is gated\. Ask for access .* HF_TOKEN"):
        rlzoo.load(name)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    same_outputs(name, CARTPOLE)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("me/absent", "no such repository, or it is private"),
        ("me/agent@v9", "no branch, tag or commit called v9"),
        ("me/agent/a.safetensor", r"Did you mean a\.safetensors\?"),
        ("me/agent/notes", r"named like a checkpoint.*\n  hf://me/agent/notes/a\.txt"),
        ("me/agent/../agent/a.safetensors", "has no"),
        ("me/agent@..%2F..", "Write hf://ORG/REPO"),
        ("agent", "Write hf://ORG/REPO"),
        ("me/two--dashes", "not the name of a repository"),
        ("datasets/me/agent", "no model repository"),
    ],
)
def test_a_name_that_leads_nowhere(hub, name, cause):
    hub.publish("me/agent", {"a.safetensors": CARTPOLE, "notes/a.txt": "x"})
    with pytest.raises(RlzooError, match=cause):
        rlzoo.load(f"hf://{name}")
    assert not hub.fetched


@pytest.mark.parametrize("limit", ["CHECKPOINT_BYTES", "FOLDER_ENTRIES"])
def test_limits_hold_before_anything_is_fetched(hub, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(RlzooError, match=r"limit (is|of) 1\."):
        rlzoo.load(hub.publish("me/agent", {"a.safetensors": CARTPOLE, "README.md": "x"}))
    assert not hub.fetched


def test_the_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(RlzooError, match="needs the hub extra"):
        rlzoo.load("hf://me/agent")
