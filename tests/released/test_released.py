"""Every commit against what record.py saw at the release. Additions are free; changes are not."""

import json

import pytest
import stable_baselines3

import rlzoo
from tests.released import observe
from tests.released.observe import FILES, HERE
from tests.support import count

MODELS, SAVED, SURFACE = (
    json.loads((HERE / f"{name}.json").read_text()) for name in ("models", "files", "surface")
)


def same_outputs(got, released):
    for name, wanted in released.items():
        assert got[name]["shape"] == wanted["shape"], name
        assert got[name]["values"] == pytest.approx(wanted["values"], rel=1e-4, abs=2e-5), name


def accepts_the_same_calls(got, released):
    positional = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert got[: len(positional)] == positional
    assert all(p in got for p in released)
    assert all(p[2] is not None or p[1].startswith("VAR") for p in got if p not in released)


@pytest.mark.parametrize("name", MODELS)
def test_a_seeded_model(name):
    got, released = observe.describe_model(name), MODELS[name]
    assert list(got["state_dict"].items()) == list(released["state_dict"].items())
    assert {key: got["options"].get(key) for key in released["options"]} == released["options"]
    assert all(port in got["ports"] for port in released["ports"])
    if name not in observe.SHAPES_ONLY:
        assert got["layers"] == released["layers"]
        same_outputs(got["outputs"], released["outputs"])


@pytest.mark.parametrize("file", [file for file in SAVED if file.endswith(".safetensors")])
def test_a_saved_model(file):
    same_outputs(observe.outputs_on_fixed_input(rlzoo.load(FILES / file)), SAVED[file])


def test_an_archive_trained_through_the_sb3_adapter():
    agent = stable_baselines3.PPO.load(FILES / "sb3-adapter.zip", device="cpu")
    same_outputs(observe.sb3_log_probs(agent), SAVED["sb3-adapter.zip"])


@pytest.mark.rllib
def test_a_checkpoint_of_the_rllib_adapter():
    from ray.rllib.core.rl_module import RLModule

    from rlzoo.interop.rllib import AddFeedback, ZooCuriosityModule, module_spec

    module = RLModule.from_checkpoint(FILES.resolve() / "rllib-adapter")
    same_outputs(observe.rllib_logits(module), SAVED["rllib-adapter"])
    assert module_spec("icm", {}, max_seq_len=5).module_class is ZooCuriosityModule
    assert AddFeedback.__module__ == "rlzoo.interop.rllib"


def test_a_users_zoo_toml(cli):
    config = FILES / "user-zoo.toml"
    assert count(rlzoo.create_model("mine", config=config)) == 4 * 4 + 5 * 2 + 2 + 5
    assert count(rlzoo.create_model("my-child", config=config)) == 2 * 10 + 9 * 2 + 2 + 9
    rows = cli("bench", "mine", "--config", config, "--json").json["results"]
    assert [(row["mode"], row["batch"], row["seq"]) for row in rows] == [
        *(("act", 1, 1), ("act", 2, 1), ("train", 1, 2), ("train", 2, 2))
    ]


def test_python_signatures():
    got = observe.signatures()
    for name, released in SURFACE["signatures"].items():
        accepts_the_same_calls(got[name], released)


def test_flags():
    got = observe.flags()
    for command, released in SURFACE["flags"].items():
        # The others are the names of positional arguments, which nobody types.
        typed = {flag for flag in released if flag.startswith("-")}
        assert typed <= set(got[command]), command


def test_option_keys_and_defaults():
    got = observe.option_defaults()
    for part, released in SURFACE["options"].items():
        assert {key: got[part].get(key, "absent") for key in released} == released


def test_json_keys(tmp_path):
    got = observe.json_keys(tmp_path)
    for command, released in SURFACE["json"].items():
        assert set(released) <= set(got[command]), command
