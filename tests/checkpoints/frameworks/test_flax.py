"""What users see of Brax's and Flax's files. test_recorded.py holds them to their libraries."""

import json
import pickle

import numpy as np
import pytest

import rlzoo
from rlzoo.errors import RebuildError
from tests.checkpoints.frameworks.holding import counted
from tests.checkpoints.recorded.opening import cases_of, extracted, in_process  # noqa: F401
from tests.checkpoints.recorded.recording import BATCH, observations

pytest.importorskip("tensorstore")
pytestmark = pytest.mark.usefixtures("in_process")
RELU = {"encoder.activation": "relu"}


def first_actions(model, obs):
    return rlzoo.Actor(model, num_envs=BATCH, backend="eager", deterministic=True)(obs)


def test_a_brax_pickle_asks_for_all_in_one_message(tmp_path, cli):
    message = cli("forward", extracted("brax", "ppo_pickle", tmp_path), status=2, columns=300).err
    assert "--set encoder.normalize=true or --set encoder.normalize=false" in message
    assert "--set encoder.activation=swish" in message


def test_a_brax_run_saves_as_a_policy_of_the_actors_key(tmp_path, cli):
    run, case = extracted("brax", "ppo", tmp_path), cases_of("brax")["ppo"]
    assert counted(cli, run) == case["params"]
    cli("export", run, "-o", saved := tmp_path / "policy.safetensors")
    got = first_actions(rlzoo.load(saved), observations(case["shape"])["state"][0])
    np.testing.assert_allclose(got, case["results"]["action"][0], atol=1e-4)


def test_brax_never_maps_its_actions_onto_other_bounds(tmp_path):
    model = rlzoo.load(extracted("brax", "sac_layer_norm", tmp_path), None, "Box(-3,3,(2,))")
    wanted = cases_of("brax")["sac_layer_norm"]["results"]["action"][0]
    np.testing.assert_allclose(first_actions(model, observations((4,))[0]), wanted, atol=1e-4)


def test_without_its_config_a_gelu_is_that_of_flax(tmp_path):
    options = {"config": "none", "encoder.activation": "gelu", "encoder.normalize": False}
    model = rlzoo.load(extracted("brax", "ppo_gelu_raw", tmp_path), options=options)
    wanted = cases_of("brax")["ppo_gelu_raw"]["results"]["action"][0]
    np.testing.assert_allclose(first_actions(model, observations((4,))[0]), wanted, atol=1e-5)


def test_an_older_config_names_no_activation_and_means_the_default(tmp_path):
    run = extracted("brax", "ppo_clipped_mean", tmp_path)
    [path] = run.glob("*/ppo_network_config.json")
    config = json.loads(path.read_text())
    del config["network_factory_kwargs"]["activation"]
    path.write_text(json.dumps(config))
    wanted = cases_of("brax")["ppo_clipped_mean"]["results"]["action"][0]
    got = first_actions(rlzoo.load(run), observations((4,))[0])
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_damaged_config_is_asked_about_since_it_may_clip_the_mean(tmp_path):
    run = extracted("brax", "ppo_clipped_mean", tmp_path)
    [path] = run.glob("*/ppo_network_config.json")
    path.write_text(path.read_text()[:-5])
    options = {"encoder.activation": "swish", "encoder.normalize": True}
    with pytest.raises(RebuildError, match="--set config=FILE or --set config=none"):
        rlzoo.load(run, options=options)


def dense(*widths, seeds=()):
    shapes = enumerate(zip(widths[::2], widths[1::2], strict=True))
    return {
        f"Dense_{n}": {
            "kernel": np.ones((*seeds, *shape), "f4"),
            "bias": np.ones((*seeds, shape[1]), "f4"),
        }
        for n, shape in shapes
    }


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        (dense(4, 6, 6, 3, seeds=(5,)), "holds 5 networks"),
        (dense(4, 6, 6, 6, 6, 6, 6, 1, 6, 5, 5, 3), "which layer its policy reads"),
        (dense(4, 6, 6, 3, 6, 2), "neither ends in one value"),
        ({"CNN_0": dense(4, 6)} | dense(6, 6, 6, 3), "how its modules are joined"),
        (dense(4, 6, 6, 3) | {"BatchNorm_0": {"scale": np.ones(4, "f4")}}, "no place for"),
    ],
)
def test_layers_that_do_not_show_their_network(tmp_path, params, reason):
    (path := tmp_path / "params.pkl").write_bytes(pickle.dumps({"params": params}))
    with pytest.raises(RebuildError, match=reason):
        rlzoo.load(path, None, "discrete:3", options=RELU)


def test_an_actor_and_a_critic_by_name_beside_a_target(tmp_path, cli):
    actor, critic = {"params": dense(4, 6, 6, 3)}, {"params": dense(4, 5, 5, 1)}
    content = {"critic": critic, "actor": actor, "target_critic": critic, "returns": np.ones(9)}
    (path := tmp_path / "params.pkl").write_bytes(pickle.dumps(content))
    assert counted(cli, path) == 51 + 31
    params = rlzoo.summarize(rlzoo.load(path, None, "discrete:3", options=RELU)).params
    assert (params.total, params.inference) == (51 + 31, 51)


def test_a_gru_counts_the_biases_of_flax(tmp_path, cli):
    shown = cli("inspect", extracted("flax", "qmix.safetensors", tmp_path), "--json").json
    assert shown["params"]["inference"] == 5 * 6 + (6 * 6 * 6 + 4 * 6) + 7 * 3
    assert shown["params"]["total"] == cases_of("flax")["qmix.safetensors"]["params"]
