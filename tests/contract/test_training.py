"""What a training loop asks of a model: some outputs, groups of parameters, and a hook."""

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import RlzooError, create_model
from tests.support import MODELS, close, lively, observations

SMALL = {"encoder.hiddens": [8]}
MEMORY = SMALL | {"core.kind": "gru", "core.size": 5, "core.prev_action": True}
Q = {"head.kind": "squashed"}
POLICIES = [
    ("3", "2", SMALL),
    ("3", "2", MEMORY),
    ("3", "2", MEMORY | {"shared": "encoder"}),
    ("3", "box:2", MEMORY | Q | {"shared": False, "critic.bins": 5}),
    ("3", "3", SMALL | {"head.kind": "c51"}),
    ("Dict(a=3, b=2, action_mask=multibinary:3)", "3", SMALL | {"actor_reads": "a"}),
    ("Dict(me=2, others=Sequence(Box(-1, 1, (3,))))", "2", SMALL | {"encoder.max_elements": 3}),
    ("3x4x5", "2", SMALL | {"either_layout": "obs", "shared": False}),
]


def used(model, outputs):
    """The parameters that these outputs depend on."""
    model.zero_grad()
    sum(x.sum() for x in outputs).backward()
    return {p for p in model.parameters() if p.grad is not None}


@pytest.mark.parametrize(("obs", "act", "options"), POLICIES)
def test_only_gives_the_same_values_and_runs_no_other_layer(obs, act, options):
    model = lively("mlp", obs, act, options=options)
    inputs, reset = model.example_inputs(2, 3), torch.tensor([[0, 1, 0], [0, 0, 0]]).bool()
    if "obs.action_mask" in inputs:
        inputs["obs.action_mask"][..., 0] = 0
    whole, _ = model(inputs, None, reset)
    ran = set()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda layer, *_: ran.add(layer.weight))
    for name in whole:
        ran.clear()
        outputs, state = model(inputs, None, reset, only=[name])
        assert list(outputs) == [name] and torch.equal(outputs[name], whole[name])
        assert ran <= used(model, outputs.values())
        assert state.keys() == model.state_ports.keys()


def test_a_policy_declares_its_outputs_and_steps_without_a_whole_call(monkeypatch):
    model = create_model("mlp")
    monkeypatch.setattr(rlzoo.contract.validation, "checked_inputs", None)
    assert (
        model.one_step({"obs": torch.ones(2, 4)}, {}, None)[0].keys() == model.output_ports.keys()
    )


def test_only_needs_just_its_inputs():
    options = {"actor_reads": "a", "critic_reads": "b", "critic.core": "none"} | MEMORY | Q
    model = lively("mlp", "Dict(a=3, b=2)", "box:2", options=options | {"core.prev_action": False})
    inputs = model.example_inputs(2, 3)
    whole, _ = model(inputs)
    for name, needed in {"q": ["obs.b", "action"], "mean": ["obs.a"]}.items():
        close(model({key: inputs[key] for key in needed}, only=name)[0][name], whole[name])
        for missing in needed:
            with pytest.raises(RlzooError, match=f"input {missing} is missing"):
                model({key: x for key, x in inputs.items() if key != missing}, only=[name])
    for only, cause in [(["meen"], "Did you mean"), ([], "names no output"), (3, "names 3")]:
        with pytest.raises(RlzooError, match=cause):
            model(inputs, only=only)


def test_a_tower_that_did_not_run_keeps_its_memory_until_a_reset():
    model = lively("mlp", options=MEMORY | {"shared": False})
    inputs, reset = model.example_inputs(2, 3), torch.tensor([[0, 1, 0], [0, 0, 0]]).bool()
    _, before = model(inputs)
    _, after = model(inputs, before, reset, only=["value"])
    close(after["critic.h"], model(inputs, before, reset)[1]["critic.h"])
    assert not after["h"][0].any() and torch.equal(after["h"][1], before["h"][1])


def test_curiosity_computes_only_what_is_asked():
    model = lively("icm")
    inputs = model.example_inputs(2, 1)
    whole, _ = model(inputs)
    model.inverse_net.register_forward_hook(lambda *_: pytest.fail("the inverse net ran"))
    close(
        model(inputs, only=["intrinsic_reward"])[0], {"intrinsic_reward": whole["intrinsic_reward"]}
    )
    close(
        model({"next_obs": inputs["next_obs"]}, only=["next_phi"])[0]["next_phi"], whole["next_phi"]
    )


@pytest.mark.parametrize(("obs", "act", "options"), POLICIES)
def test_declared_groups_are_those_that_gradients_show(obs, act, options):
    model = lively("mlp", obs, act, options=options)
    declared, tried = model.parameter_groups(), rlzoo.Model.parameter_groups(model)
    assert {g: set(ps) for g, ps in declared.items()} == {g: set(ps) for g, ps in tried.items()}


def test_every_model_lists_each_parameter_once():
    for name in MODELS:
        with torch.device("meta"):
            model = create_model(name)
        groups = model.parameter_groups()
        assert list(groups)[:3] == ["actor", "critic", "shared"] and "other" not in groups
        listed = [id(p) for found in groups.values() for p in found]
        assert sorted(listed) == sorted(map(id, model.parameters()))


class Clipped(nn.Linear):
    def after_update(self):
        self.weight.clamp_(-0.01, 0.01)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pi, self.v = nn.Linear(4, 8), Clipped(8, 2), nn.Linear(8, 1)
        self.decoder = nn.Linear(8, 4)
        self.body.requires_grad_(False)

    def forward(self, x):
        x = self.body(x).tanh()
        return self.pi(x), self.v(x)


class Subclass(rlzoo.Model):
    def __init__(self, module, like):
        super().__init__(like.obs_space, like.act_space)
        self.net = module

    def forward(self, inputs, state, reset):
        logits, value = self.net(inputs["obs"])
        return {"logits": logits, "value": value[..., 0]}, {}


def test_a_users_network_gets_the_same_surface():
    net = Own()
    wrapped = rlzoo.wrap(net, "4", "2")
    for model in (wrapped, Subclass(net, wrapped)):
        inputs = model.example_inputs(2, 3)
        close(model(inputs, {}, None, only=["value"])[0], {"value": net(inputs["obs"])[1][..., 0]})
        with torch.no_grad():
            groups = model.parameter_groups()
        parts = {"actor": net.pi, "critic": net.v, "shared": net.body, "other": net.decoder}
        assert groups == {group: list(part.parameters()) for group, part in parts.items()}
        assert not net.body.weight.requires_grad and net.pi.weight.grad is None
        nn.init.ones_(net.pi.weight)
        model.after_update()
        assert net.pi.weight.max() == 0.01


@pytest.mark.parametrize("shared", [True, "encoder"])
@pytest.mark.parametrize("detach", [True, False])
def test_detach_keeps_both_policy_losses_from_what_is_shared(shared, detach):
    options = MEMORY | Q | {"shared": shared, "head.detach": detach}
    model = lively("mlp", "3", "box:2", options=options)
    groups, inputs = model.parameter_groups(), model.example_inputs(2, 3)
    assert set(groups["shared"]) <= used(model, [model(inputs)[0]["q"]])
    action, log_prob = model.distribution(model(inputs)[0]).sample_with_log_prob()
    reached = used(model, [log_prob, model(inputs | {"action": action}, only=["q"])[0]["q"]])
    assert set(groups["actor"]) <= reached
    assert set(groups["shared"]) & reached == (set() if detach else set(groups["shared"]))


def test_detach_needs_something_shared():
    with pytest.raises(RlzooError, match="needs a critic that shares the encoder"):
        create_model("sac", options={"head.detach": True})


@pytest.mark.parametrize("act", ["3", "multidiscrete:3,3,3"])
def test_each_environment_has_its_own_epsilon(act):
    # As many environments as choices and entries, so that a wrong axis would broadcast.
    model = lively("dqn", "4", act)
    actor, obs = rlzoo.Actor(model, num_envs=3, backend="eager", seed=0), observations(model, 3, 0)
    actor.epsilon = 0
    best = actor(obs)
    actor.epsilon = levels = np.array([0, 0.3, 1])
    records = [actor.step(obs) for _ in range(300)]
    kept = np.array([(r.action == best).reshape(3, -1).mean(1) for r in records]).mean(0)
    assert kept == pytest.approx(1 - levels * 2 / 3, abs=0.08) and kept[0] == 1
    assert records[0].log_prob[2] == pytest.approx(-np.log(3) * best[0].size)


def test_each_environment_has_its_own_noise():
    model = lively("td3", "4", "box:3", options={"head.hiddens": [8], "critic.hiddens": [8]})
    actor, obs = rlzoo.Actor(model, num_envs=3, backend="eager", seed=0), observations(model, 3, 0)
    actor.noise = torch.tensor([0, 0.125, 0.5])
    spread = np.array([actor.step(obs).sample for _ in range(300)]).std(0, np.float64).mean(1)
    assert spread == pytest.approx([0, 0.125, 0.5], rel=0.1, abs=1e-6)
    actor.deterministic = True
    assert actor.noise == 0
    actor.deterministic = False
    for wrong in ([0.1, 0.2], [0.1, -1, 0], [0.1, np.nan, 0], ["a"] * 3, [[0.1], 0.2, 0.3], None):
        with pytest.raises(RlzooError, match=r"noise (has shape|must be between)"):
            actor.noise = wrong
    with pytest.raises(ValueError, match="read-only"):
        actor.noise[0] = 1
    assert actor.noise.tolist() == [0, 0.125, 0.5]
