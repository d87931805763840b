"""LeRobot's folders, against what the library itself did with them."""

import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from safetensors.torch import load_file, save_file

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.lerobot import folders
from tests.checkpoints.lerobot.folders import ENV, ENVS, RECORDED, RESET_AT, STATE, STEPS, TOP
from tests.oracles import oracle
from tests.support import ROOT, SpacesOnly, count

NORMALISER = "policy_preprocessor_step_3_normalizer_processor.safetensors"


@pytest.fixture
def policy(tmp_path):
    return lambda name: folders.restored(RECORDED / name, tmp_path / name)


def edit(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


def edit_tensors(file, change):
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    change(tensors)
    file.unlink()
    save_file(tensors, file)


def recorded(name, root=RECORDED):
    return np.load(root / name / "played.npz")


def at(observations, step):
    if isinstance(observations, dict):
        return {key: at(x, step) for key, x in observations.items()}
    return observations[step]


def acted(model, observations):
    actor = rlzoo.Actor(model, num_envs=ENVS, backend="eager")
    steps = (actor(at(observations, n), reset=np.full(ENVS, n == RESET_AT)) for n in range(STEPS))
    return np.stack(list(steps))


@torch.no_grad()
def denoised(model, observations, noise):
    """The actions of chunks that are each played out, with the noise that LeRobot drew."""
    inputs = {f"obs.{key}": x for key, x in observations.items()} | {"noise.start": noise[:, :, 0]}
    if "noise.steps" in model.input_ports:
        inputs["noise.steps"] = noise[:, :, 1:]
    inputs = {name: torch.from_numpy(x).transpose(0, 1) for name, x in inputs.items()}
    reset = (torch.arange(STEPS) == RESET_AT).expand(ENVS, STEPS)
    chunks = model(inputs, None, reset)[0]["action_chunk"].numpy()
    places = [(n if n < RESET_AT else n - RESET_AT) % model.chunk_length for n in range(STEPS)]
    return np.stack([chunks[:, n - place, place] for n, place in enumerate(places)])


def assert_plays_as_recorded(model, name, root=RECORDED, observations=None):
    played, observations = recorded(name, root), observations or folders.observations(name)
    noise = played["noise"]
    got = denoised(model, observations, noise) if noise.size else acted(model, observations)
    np.testing.assert_allclose(got, played["actions"], atol=5e-5, rtol=0)
    # Otherwise a network that is deaf to its observations would pass.
    assert np.abs(played["actions"][:, 0] - played["actions"][:, 1]).max() > 2e-3


def assert_equals_lerobot(name, root, folder):
    checkpoint = read_checkpoint(folders.restored(root / name, folder), LoadFlags())
    model, facts = checkpoint.model(), json.loads((root / name / "facts.json").read_text())
    assert count(model) == checkpoint.params == facts["params"]
    assert_plays_as_recorded(model, name, root)


@pytest.mark.parametrize("name", folders.SMALL)
def test_counts_and_actions_equal_the_recorded_ones(name, tmp_path):
    assert_equals_lerobot(name, RECORDED, tmp_path / name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [3, 4])
def test_they_equal_those_of_the_live_library(version, tmp_path):
    with oracle(f"slow/lerobot_{version}"), oracle("slow/lerobot_needs"), oracle("diffusers"):
        script = [sys.executable, "-m", "tests.checkpoints.lerobot.record", str(version), tmp_path]
        subprocess.run(script, check=True, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    for name in [name for name, case in folders.CASES.items() if case[0] == version]:
        assert_equals_lerobot(name, tmp_path, tmp_path / name / "restored")


def test_the_config_of_2024(policy):
    def as_in_2024(config):
        modes, _ = config.pop("normalization_mapping"), config.pop("type")
        for side in ("input", "output"):
            features = config.pop(f"{side}_features").items()
            config[f"{side}_shapes"] = {key: x["shape"] for key, x in features}
            config[f"{side}_normalization_modes"] = {
                k: modes[x["type"]].lower() for k, x in features
            }

    edit((folder := policy("diffusion-old")) / "config.json", as_in_2024)
    assert_plays_as_recorded(rlzoo.load(folder), "diffusion-old")


def test_it_takes_an_environments_keys_and_bytes(policy):
    own = folders.observations("act-cameras")
    pixels = {
        key.rpartition(".")[2]: np.moveaxis(np.rint(own[key] * 255).astype(np.uint8), 2, -1)
        for key in (TOP, folders.WRIST)
    }
    cameras = {key: Box(0, 255, x.shape[2:], np.uint8) for key, x in pixels.items()}
    space = Dict(agent_pos=Box(-9, 9, (3,), np.float64), pixels=Dict(cameras), time=Box(0, 1))
    observations = {"agent_pos": own[STATE].astype(float), "pixels": pixels, "time": own[STATE]}
    model = rlzoo.load(policy("act-cameras"), space)
    assert_plays_as_recorded(model, "act-cameras", observations=observations)


def test_a_space_that_does_not_fit_is_refused(policy):
    with pytest.raises(RlzooError, match=r"fit an observation such as .*observation\.state"):
        rlzoo.load(policy("act"), "Dict(agent_pos=2, environment_state=4)")


def test_renamed_keys_keep_their_statistics_and_their_place(policy):
    def rename(processor):
        processor["steps"][0]["config"]["rename_map"] = {"arm": STATE, "world": ENV}

    edit((folder := policy("diffusion")) / "policy_preprocessor.json", rename)
    own = folders.observations("diffusion")
    observations = {"arm": own[STATE], "world": own[ENV]}
    assert_plays_as_recorded(rlzoo.load(folder), "diffusion", observations=observations)


def test_it_plays_an_environment_within_its_bounds(cli, policy, monkeypatch):
    space = Dict(agent_pos=Box(0.7, 0.7, (3,), np.float64), environment_state=Box(-1, 1, (4,)))
    spec = gymnasium.envs.registration.EnvSpec("Arm-v0", lambda: SpacesOnly(space, Box(0, 1, (2,))))
    monkeypatch.setitem(gymnasium.registry, "Arm-v0", spec)
    folder = policy("act-ensembled")
    ran = cli("eval", folder, "--env", "Arm-v0", "--episodes", 2, "--backend", "eager", "--json")
    assert ran.json["models"][0]["lengths"] == [7, 7]
    actions = acted(rlzoo.load(folder, None, Box(0, 1, (2,))), folders.observations("act"))
    wanted = recorded("act-ensembled")["actions"]
    np.testing.assert_allclose(actions, wanted.clip(0, 1), atol=1e-5)
    assert (wanted != wanted.clip(0, 1)).any()


def test_its_own_file_holds_the_statistics_and_the_ensembling(policy, tmp_path):
    rlzoo.save(rlzoo.load(policy("act-ensembled")), tmp_path / "own.safetensors")
    assert_plays_as_recorded(rlzoo.load(tmp_path / "own.safetensors"), "act-ensembled")


def test_ensembling_can_be_turned_on(policy):
    edit(
        (folder := policy("act-ensembled")) / "config.json",
        lambda config: config.update(temporal_ensemble_coeff=None, n_action_steps=5),
    )
    assert rlzoo.load(folder).chunk_length == 5
    assert_plays_as_recorded(rlzoo.load(folder, options={"chunk.ensemble": 0.3}), "act-ensembled")


@pytest.mark.parametrize("lost", ["policy_postprocessor.json", NORMALISER, "policy_p*"])
def test_missing_statistics_are_asked_for(cli, policy, lost):
    folder = policy("act-ensembled")
    saved = {name: x.numpy() for name, x in load_file(folder / NORMALISER).items()}
    for file in folder.glob(lost):
        file.unlink()
    assert cli("inspect", folder, "--json").json["questions"][0]["flags"] == "--normalize none"
    assert "is not beside it" in " ".join(cli("forward", folder, status=2).err.split())
    with pytest.raises(RlzooError, match="scale its actions too"):
        rlzoo.load(folder, normalize=RECORDED / "act/policy" / NORMALISER)

    def normalised(x, low, high):
        return 2 * (x - saved[low]) / np.maximum(saved[high] - saved[low], 1e-8) - 1

    raw = folders.observations("act")
    given = {STATE: normalised(raw[STATE], f"{STATE}.q01", f"{STATE}.q99")}
    given[ENV] = normalised(raw[ENV], f"{ENV}.min", f"{ENV}.max")
    wanted = normalised(recorded("act-ensembled")["actions"], "action.q10", "action.q90")
    np.testing.assert_allclose(
        acted(rlzoo.load(folder, normalize="none"), given), wanted, atol=1e-5
    )


def test_statistics_inside_the_file_stay(policy):
    assert_plays_as_recorded(rlzoo.load(policy("act-old"), normalize="none"), "act-old")


def test_a_feature_without_statistics_passes_unchanged_and_is_noted(policy):
    folder = policy("act")
    edit_tensors(folder / NORMALISER, lambda x: [x.pop(name) for name in list(x) if STATE in name])
    model = rlzoo.load(folder)
    assert f"{STATE} not at all" in " ".join(model.assumptions)
    assert not model.options["encoder.normalize"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("act", "feedforward_activation", "glu"),
        ("act", "replace_final_stride_with_dilation", True),
        ("act", "n_obs_steps", 2),
        ("act", "use_peft", True),
        ("act", "use_relative_actions", False),
        ("act", "normalization_mapping", {"STATE": "ROBUST"}),
        ("diffusion", "beta_schedule", "sigmoid"),
        ("diffusion", "prediction_type", "v_prediction"),
        ("diffusion", "noise_scheduler_type", "DPM"),
        ("diffusion", "type", "vqbet"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(policy, name, key, value):
    edit((folder := policy(name)) / "config.json", lambda config: config.update({key: value}))
    with pytest.raises(RlzooError, match=f"cannot be rebuilt exactly: .*{key}"):
        rlzoo.load(folder)


def test_a_lower_precision_is_noted(policy):
    edit((folder := policy("act")) / "config.json", lambda config: config.update(use_amp=True))
    assert any("computes in float32" in note for note in rlzoo.load(folder).assumptions)


def test_a_refused_policy_is_still_counted(cli, policy):
    folder = policy("act-cameras")
    edit(folder / "config.json", lambda config: config.update(vision_backbone="resnet50"))
    shown = cli("inspect", folder, "--json").json
    assert "vision_backbone to 'resnet50'" in shown["obstacle"]
    facts = json.loads((RECORDED / "act-cameras/facts.json").read_text())
    assert shown["params"]["total"] == facts["params"]


@pytest.mark.parametrize(
    ("step", "change", "cause"),
    [
        (1, {"registry_name": "delta_actions_processor"}, "implement the delta_actions_processor"),
        (2, {"config": {"float_dtype": "float16"}}, "float_dtype to 'float16'"),
        (3, {"state_file": f"../act/{NORMALISER}"}, "not in its own folder"),
        (3, {"state_file": "config.json"}, "not a safetensors file"),
        (3, {"config": {"features": {}, "norm_map": {}, "clip": 5}}, "sets clip to 5"),
    ],
)
def test_a_processor_that_is_not_implemented_is_refused(policy, step, change, cause):
    folder = policy("act")
    edit(folder / "policy_preprocessor.json", lambda found: found["steps"][step].update(change))
    with pytest.raises(RlzooError, match=cause):
        rlzoo.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x["unnormalize_outputs.buffer_action.std"].fill_(np.inf), "is not finite"),
        (lambda x: x.pop("normalize_inputs.buffer_observation_state.std"), "have no std"),
        (lambda x: x.update({"model.extra.weight": torch.ones(1)}), "extra.weight is"),
        (lambda x: x.pop("model.action_head.bias"), "head.bias is absent"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(policy, change, cause):
    edit_tensors((folder := policy("act-old")) / "model.safetensors", change)
    with pytest.raises(RlzooError, match=cause):
        rlzoo.load(folder)


def test_weights_alone_need_their_config(policy):
    folder = policy("act-old")
    config = (folder / "config.json").rename(folder.parent / "moved.json")
    with pytest.raises(RlzooError, match=r"needs the config\.json"):
        rlzoo.load(folder)
    assert_plays_as_recorded(rlzoo.load(folder, options={"config": str(config)}), "act-old")


@pytest.mark.parametrize("name", ["act-ensembled", "diffusion-old"])
def test_any_damaged_value_is_refused_or_runs(policy, name):
    folder, rng = policy(name), np.random.default_rng(0)
    for _ in range(12):
        file = rng.choice(sorted(folder.glob("*.json")))
        sound = file.read_text()

        def damage(data):
            key = rng.choice(list(data)) if isinstance(data, dict) else rng.integers(len(data))
            if isinstance(data[key], dict | list) and data[key] and rng.random() < 0.8:
                damage(data[key])
            else:
                data[key] = [None, -1, 0, 10**12, "x", [], {}, 0.5][rng.integers(8)]

        edit(file, damage)
        try:
            model = rlzoo.load(folder)
        except RlzooError as error:
            assert str(folder) in str(error)
        else:
            assert model(model.example_inputs())[0]["mean"].isfinite().all()
        file.write_text(sound)
