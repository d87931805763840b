"""An actor and a critic that read different leaves."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rlzoo
from rlzoo import Actor, RlzooError
from rlzoo.analysis.forward import play
from rlzoo.build import plan_model
from rlzoo.envs import rollout
from rlzoo.runtime.playing import own_play
from tests.support import CATALOG, POLICIES, SpacesOnly, close, count, lively, observations, write

OBS = "Dict(policy=12, critic=20)"
SIDES = {"actor_reads": "policy", "critic_reads": "critic"}
FLAGS = ("--obs", OBS, "--act", "box:3", "--set", "actor_reads=policy")
SMALL = {"core.size": 8, **SIDES}


def outputs(model, **changed):
    inputs = model.example_inputs(2, 3) | {f"obs.{name}": x for name, x in changed.items()}
    return model(inputs)[0]


def test_acting_costs_only_the_actors_leaves(cli):
    found = cli("inspect", "sb3-mlp", *FLAGS, "--json").json
    assert found["macs"]["inference"] == 12 * 64 + 64 * 64 + 64 * 3 == 5056
    assert found["macs"]["total"] == 5056 + 32 * 64 + 64 * 64 + 64


@pytest.mark.parametrize("name", POLICIES)
def test_any_policy_acts_without_the_other_leaves(name):
    entry = CATALOG.get(name)
    own = "4" if name.startswith("rsl-rl") else entry.obs
    model = plan_model(entry, f"Dict(mine={own}, theirs=5)", options={"actor_reads": "mine"})
    model, alone = model.outline(), plan_model(entry, own).outline()
    assert count(model.for_inference()) == count(alone.for_inference())
    assert "obs.theirs" not in model.for_inference().example_inputs()


@pytest.mark.parametrize(
    ("obs", "actor", "critic"),
    [
        ("7", 7, 7),
        ("Dict(a=2, b=3)", 5, 5),
        ("Dict(policy=2, debug=3)", 2, 2),
        ("Dict(obs=2, critic=3)", 2, 3),
        ("Dict(policy=Dict(a=2, b=4), critic=3, debug=9)", 6, 3),
    ],
)
def test_rsl_rl_finds_its_leaves_by_name(obs, actor, critic):
    model = rlzoo.create_model("rsl-rl", obs, options={"encoder.hiddens": []})
    assert (model.encoder.width, model.critic.encoder.width) == (actor, critic)


def test_each_side_reads_its_own_leaves():
    model = lively("mlp", OBS, "box:3", options=SIDES)
    assert model.options["shared"] is False
    usual = outputs(model)
    other_policy = outputs(model, policy=torch.ones(2, 3, 12))
    other_critic = outputs(model, critic=torch.ones(2, 3, 20))
    assert torch.equal(usual["value"], other_policy["value"])
    assert torch.equal(usual["mean"], other_critic["mean"])
    assert not torch.equal(usual["value"], other_critic["value"])
    assert not torch.equal(usual["mean"], other_policy["mean"])
    alone, _ = model({"obs.policy": model.example_inputs(2, 3)["obs.policy"]})
    assert "value" not in alone and torch.equal(alone["mean"], usual["mean"])


def test_leaves_are_joined_in_the_order_listed():
    options = {"actor_reads": ["c", "a"], "encoder.hiddens": [], "shared": True}
    model = lively("mlp", "Dict(a=2, b=1, c=Dict(x=1, y=3))", options=options)
    inputs = model.example_inputs()
    wanted = torch.cat([inputs[f"obs.{name}"] for name in ("c.x", "c.y", "a")], -1)
    close(model(inputs)[0]["features"], wanted)
    assert model.options["critic_reads"] == ["c.x", "c.y", "a"]


def test_a_critic_on_the_state_gets_neither_convs_nor_the_images_offset():
    options = {"actor_reads": "image", "critic_reads": "state"}
    model = lively("drqv2", "Dict(image=16x16x3, state=7)", "box:2", options=options)
    state = torch.randn(2, 7)
    close(model.critic.encoder({"obs.state": state}), state)


def test_an_image_that_nothing_reads_does_not_choose_the_architecture():
    obs, options = "Dict(image=64x64x3, state=4)", {"actor_reads": "state"}
    assert count(rlzoo.create_model("dqn", obs, "2", options=options)) == 4_610
    with pytest.raises(RlzooError, match="actor_reads leaves that out"):
        rlzoo.create_model("cnn", obs, options=options | {"critic_reads": "state"})


def test_a_users_encoder_gets_its_sides_leaf_alone(tmp_path):
    code = (
        "from torch import nn\ndef make(obs_space):\n    return nn.Linear(obs_space.shape[0], 4)\n"
    )
    options = {"encoder.kind": f"{write(tmp_path, 'mine.py', code)}:make", **SIDES}
    model = lively("mlp", OBS, "2", options=options)
    assert count(model) == 13 * 4 + 21 * 4 + 5 * 2 + 5
    assert outputs(model)["value"].shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mlp", {"actor_reads": "polcy"}, "Did you mean policy"),
        ("mlp", {"actor_reads": []}, "names no key"),
        ("mlp", {"shared": True, **SIDES}, "cannot share an encoder"),
        ("dqn", {"critic_reads": "critic"}, "needs a critic"),
    ],
)
def test_what_cannot_be_meant_is_refused(name, options, message):
    with pytest.raises(RlzooError, match=message):
        rlzoo.create_model(name, OBS, "2", options=options)


def test_the_actor_takes_the_array_alone_and_step_needs_the_rest():
    model = lively("sb3-lstm", OBS, "box:3", options=SMALL)
    obs = observations(model, 2, 0)
    forms = (obs, obs["policy"], {"policy": obs["policy"]}, obs["policy"].tolist())
    actors = [Actor(model, num_envs=2, backend="eager", deterministic=True) for _ in range(5)]
    wanted, _ = model({f"obs.{name}": torch.from_numpy(x)[:, None] for name, x in obs.items()})
    for actor, given in zip(actors, forms, strict=False):
        close(torch.from_numpy(actor(given)), wanted["mean"][:, 0].clamp(-1, 1))
    with pytest.raises(RlzooError, match=r"obs\.critic, which `step` needs"):
        actors[4].step(obs["policy"])
    close(torch.from_numpy(actors[4].step(obs).value), wanted["value"][:, 0])


def test_an_actor_refuses_weights_that_read_another_leaf():
    first, second = (lively("mlp", "Dict(a=3, b=3)", options={"actor_reads": n}) for n in "ab")
    with pytest.raises(RlzooError, match="choice of observation keys"):
        Actor(first, backend="eager").load_weights(second)


def test_it_is_checked_saved_and_exported(tmp_path):
    model = lively("mlp", OBS, "box:3", options={"encoder.normalize": True, **SIDES})
    model.update_statistics(model.example_inputs(8, 2))
    rlzoo.check_model(model)
    rlzoo.save(model, tmp_path / "m.safetensors")
    loaded = rlzoo.load(tmp_path / "m.safetensors")
    close(outputs(loaded), outputs(model))
    rlzoo.export(loaded, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [port.name for port in session.get_inputs()] == ["obs.policy"]


def test_forward_takes_the_actors_data_alone(cli, tmp_path):
    flags = ("forward", "sb3-lstm", *FLAGS, "--deterministic", "--json", "--data")
    np.savez(tmp_path / "both.npz", policy=np.ones((2, 12)), critic=np.ones((2, 20)))
    np.save(tmp_path / "alone.npy", np.ones((2, 12)))
    both, alone = (cli(*flags, tmp_path / n).json["values"] for n in ("both.npz", "alone.npy"))
    assert alone["action"] == both["action"]
    assert "value" in both and "value" not in alone


def test_an_environment_need_only_give_the_actors_leaf():
    model = lively("sb3-lstm", OBS, "box:3", options=SMALL).for_inference()
    leaf = model.obs_space["policy"]
    for obs in (leaf, spaces.Dict(policy=leaf), model.obs_space):
        env = SpacesOnly(obs, model.act_space)
        assert rollout.suits(model, env)
        rows = own_play(model, env, 2, 0, True).rows()
        assert model({name: x[None] for name, x in rows.items()})[0]["mean"].shape == (1, 2, 3)
        played = play(Actor(model, backend="eager"), model, env, 8, 0, print)
        assert played.unfinished_length + sum(played.lengths) == 8
    assert not rollout.suits(model, SpacesOnly(model.obs_space["critic"], model.act_space))
