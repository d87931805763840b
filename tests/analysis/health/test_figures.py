"""Each figure of diagnose against its definition, written out."""

import copy
import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo.analysis.health import diagnosis, influence, units
from rlzoo.contract.model import Model
from tests.support import Calls, plain, shaken


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(diagnosis, "_MOST_ROWS", 48)


def dormant(h):
    score = h.abs().mean(0)
    return float((score / score.mean() <= 0.025).double().mean())


def srank(h):
    values = np.linalg.svd(h.double().numpy(), compute_uv=False)
    return next(k for k in range(1, len(values) + 1) if values[:k].sum() / values.sum() >= 0.99)


def by_name(found):
    return {layer.name.removeprefix("module."): layer for layer in found.layers}


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 12, 3)
        self.dense, self.norm = nn.Linear(12 * 36, 40), nn.LayerNorm(40)
        self.raw = nn.Parameter(torch.randn(40, 200) / 2)
        self.gate, self.out = nn.Linear(200, 16), nn.Linear(16, 3)
        self.conv.bias.data[:3] = -1.5
        self.gate.weight.data *= 8

    def features(self, x):
        a = functional.relu(self.conv(x), inplace=True)
        b = functional.relu(self.norm(self.dense(a.flatten(1))))
        c = torch.tanh(b @ self.raw)
        return {"conv": a, "dense": b, "raw": c, "gate": self.gate(c).sigmoid()}

    def forward(self, x):
        return self.out(self.features(x)["gate"])


@torch.no_grad()
def test_layers_of_a_network_with_functional_activations():
    net, x = Functional(), torch.randn(150, 3, 8, 8)
    found = rlzoo.diagnose(rlzoo.wrap(net, "box:3x8x8", "3"), x.numpy())
    layers, wanted = by_name(found), net.features(x) | {"out": net(x)}
    wanted["conv"] = wanted["conv"].permute(0, 2, 3, 1).reshape(-1, 12)
    assert list(layers) == list(wanted)
    for name, h in wanted.items():
        part, layer = getattr(net, name), layers[name]
        assert (layer.units, layer.dormant, layer.rank) == (h.shape[1], dormant(h), srank(h))
        weight = getattr(part, "weight", part)
        assert layer.weight_norm == pytest.approx(float(weight.square().sum().sqrt()), rel=1e-5)
    ends = {"raw": wanted["raw"].abs() > 0.99, "gate": (wanted["gate"] - 0.5).abs() > 0.495}
    for name, flags in ends.items():
        assert 0.01 < layers[name].saturated == pytest.approx(float(flags.float().mean()), abs=1e-3)
    assert layers["conv"].dormant == 0.25 and layers["conv"].saturated == 0


def test_a_conv_that_covers_its_map_keeps_its_channels_as_units():
    model = rlzoo.create_model("vision", "42x42x3")
    layers = rlzoo.diagnose(model, model.example_inputs(2, 1)).layers
    assert [layer.units for layer in layers if layer.hidden] == [16, 32, 256]


def test_torchscript_gives_the_same_figures():
    net, x = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2)), torch.randn(60, 4)
    with pytest.warns((DeprecationWarning, FutureWarning)):
        scripted = torch.jit.script(net)
    ours, theirs = (rlzoo.diagnose(rlzoo.wrap(n, "4", "2"), x).layers for n in (net, scripted))
    assert ours == theirs and len(ours) == 2


def test_a_very_wide_layer_gives_up_its_rank_and_says_so(monkeypatch):
    monkeypatch.setattr(units, "WIDEST", 20)
    monkeypatch.setattr(diagnosis, "WIDEST", 20)
    found = rlzoo.diagnose(rlzoo.create_model("sb3-mlp", "4", "2"), torch.randn(100, 4))
    assert found.layers[0].rank is None and found.layers[0].dormant == 0
    assert "to save memory" in found.notes[-1]


@torch.no_grad()
def test_entropy_values_and_choices_never_taken():
    model, x = shaken(rlzoo.create_model("sb3-mlp", "4", "5")), torch.randn(130, 4)
    model.head.out.bias[1] = -50
    mask = torch.ones(130, 5, dtype=torch.bool)
    mask[:, 4] = False
    outputs, _ = model({"obs": x[None], "action_mask": mask[None]})
    logits, values = outputs["logits"][0], outputs["value"][0]
    policy = rlzoo.diagnose(model, {"obs": x, "action_mask": mask}).policy
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    assert policy.entropy == pytest.approx(float(entropy), rel=1e-4)
    # A choice that is never legal is not held against the policy.
    unused = sorted(set(range(4)) - set(logits.argmax(1).tolist()))
    assert 1 in unused and policy.never_taken == [f"action={n}" for n in unused]
    spread = [values.mean(), values.std(correction=0), values.min(), values.max()]
    assert list(vars(policy.value).values()) == pytest.approx(list(map(float, spread)), rel=1e-4)


@torch.no_grad()
def test_actions_at_their_bounds():
    model, x = rlzoo.create_model("td3", "4", "Box(-2, 2, (3,))"), torch.randn(100, 4)
    model.head.layers[4].weight *= 30
    actions = rlzoo.Actor(model, num_envs=100, backend="eager", deterministic=True)(x.numpy())
    found = rlzoo.diagnose(model, x)
    assert 0.1 < found.policy.at_bounds == pytest.approx((np.abs(actions) >= 1.98).mean())
    assert found.policy.entropy is None
    assert sum(layer.name.startswith("critic") for layer in found.layers) == 6


@torch.no_grad()
def test_entries_are_ranked_by_how_far_they_move_the_action():
    net = nn.Linear(4, 1)
    net.weight.copy_(torch.tensor([[1.0, 0.0, -3.0, 5.0]]))
    x = torch.randn(100, 4)
    x[:, 3] = 7
    inputs = rlzoo.diagnose(rlzoo.wrap(net, "4", "Box(-inf, inf, (1,))", returns="mean"), x).inputs
    assert [entry.name for entry in inputs.entries] == ["obs[2]", "obs[0]", "obs[1]", "obs[3]"]
    gaps = (x - x[influence.partners(100)]).abs().mean(0).tolist()
    wanted = [3 * gaps[2], gaps[0], 0]
    assert [entry.influence for entry in inputs.entries[:3]] == pytest.approx(wanted, rel=1e-4)
    assert [(e.ignored, e.constant) for e in inputs.entries[2:]] == [(True, False), (False, True)]


def test_influence_with_a_period_and_with_code_that_changes_its_input():
    net = nn.Linear(3, 1)
    net.weight.data.copy_(torch.tensor([[1.0, 0.0, 1.0]]))
    x = torch.randn(50, 3).repeat(2, 1)
    x[:, 2] = torch.arange(100) % 2
    calls = (lambda x, net: net(x * 2), lambda x, net: net(x.mul_(2)))
    ours, theirs = (rlzoo.diagnose(plain(Calls(f, net), "3", "box:1"), x) for f in calls)
    assert ours.inputs == theirs.inputs and not ours.notes
    entries = {entry.name: entry for entry in ours.inputs.entries}
    # About half of the other rows are in the other phase.
    assert entries["obs[1]"].ignored and 0.7 < entries["obs[2]"].influence < 1.3


def channels_last(x, norm):
    return norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("kind", "after"),
    [
        ("x*sigmoid", lambda x, _: x * torch.sigmoid(x)),
        ("x*tanh", lambda x, _: x * torch.tanh(functional.softplus(x))),
        ("x*tanh", lambda x, _: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))),
        ("x*erf", lambda x, _: x * 0.5 * (1 + torch.erf(x / 2**0.5))),
        ("sigmoid", lambda x, _: torch.special.expit(x)),
        ("relu", lambda x, _: x.clamp(min=0)),
        ("relu", lambda x, _: torch.cat([x, -x], 1).relu()),
        ("relu", lambda x, norm: channels_last(x, norm).relu()),
        ("relu", lambda x, _: x.flatten(2).mT.contiguous().mT.relu()),
    ],
)
@torch.no_grad()
def test_written_out_activations_on_a_map_as_wide_as_its_channels(kind, after):
    conv, norm, x = nn.Conv2d(2, 8, 1), nn.LayerNorm(8), torch.randn(20, 2, 8, 8)
    conv.bias[:3] = -30
    h = after(conv(x), norm)
    out = nn.Linear(h[0].numel(), 3)
    net = Calls(lambda x, conv, norm, out: out(after(conv(x), norm).flatten(1)), conv, norm, out)
    first, _ = rlzoo.diagnose(plain(net, "box:2x8x8", "3"), x).layers
    h = h.movedim(1, -1).flatten(0, -2)
    assert (first.activation, first.units, first.rank) == (kind, h.shape[1], srank(h))
    assert first.dormant == dormant(h) > 0 and (kind == "sigmoid" or first.saturated == 0)


def test_a_weight_on_the_left_has_its_units_in_rows():
    net, x = nn.Linear(4, 16), torch.randn(30, 4)
    net.weight.data[:4] = 0
    parts = Calls(lambda x, net, out: out((net.weight @ x.T).relu().T), net, nn.Linear(16, 2))
    first = rlzoo.diagnose(plain(parts, "4", "2"), x).layers[0]
    assert (first.units, first.dormant) == (16, 0.25)


@torch.no_grad()
def test_leaves_of_a_dict_and_blocks_of_a_large_one():
    model = rlzoo.create_model("sb3-mlp", "Dict(a=Discrete(3), b=1600, c=2)", "2")
    model.encoder.dense[0].weight[:, 3 + 100 :] = 0
    values = {"a": torch.randint(3, (40,)), "b": torch.randn(40, 1600), "c": torch.randn(40, 2)}
    inputs = rlzoo.diagnose(model, values).inputs
    assert [leaf.name for leaf in inputs.leaves if leaf.ignored] == ["obs.c"]
    assert {e.name for e in inputs.entries if not e.ignored} == {"obs.a", "obs.b[0:100]"}
    listed = [{key: x[n].numpy() for key, x in values.items()} for n in range(40)]
    assert rlzoo.diagnose(model, listed).inputs == inputs


class Delayed(Model):
    """Acts on the observation of `delay` steps ago."""

    def __init__(self, delay):
        super().__init__(Box(-1, 1, (2,)), Box(-1, 1, (2,)))
        self.delay = delay

    def initial_state(self, batch):
        return {"past": torch.zeros(batch, self.delay, 2)}

    def forward(self, inputs, state=None, reset=None):
        past, means = state["past"], []
        for now, obs in enumerate(inputs["obs"].unbind(1)):
            past = past if reset is None else past * ~reset[:, now, None, None]
            means.append(past[:, 0])
            past = torch.cat([past[:, 1:], obs[:, None]], 1)
        return {"mean": torch.stack(means, 1)}, {"past": past}


def test_memory_is_exact_or_marked_as_a_bound():
    x = torch.randn(60, 2) / 4
    found = rlzoo.diagnose(Delayed(7), x)
    assert (found.policy.memory_steps, found.bounds, found.findings) == (7, {}, [])
    assert not any(entry.ignored for entry in found.inputs.entries)
    assert rlzoo.diagnose(Delayed(7), x[:1].expand(20, 2)).policy.memory_steps is None
    short = rlzoo.diagnose(
        rlzoo.create_model("gru", "2", "2"), x[:20], reset=np.arange(20) % 4 == 0
    )
    assert (short.policy.memory_steps, short.bounds) == (3, {"policy.memory_steps": "lower"})


@pytest.mark.parametrize(("length", "steps"), [(6, 0), (10, 0), (11, 10), (12, 10), (30, 10)])
def test_a_recall_that_the_episode_is_too_short_for_is_not_denied(length, steps):
    found = rlzoo.diagnose(Delayed(10), torch.randn(60, 2) / 4, reset=np.arange(60) % length == 0)
    assert found.policy.memory_steps == steps
    assert ("policy.memory_steps" in found.bounds) == (length < 30)


@torch.no_grad()
def test_sequences_carry_their_state_and_obey_resets():
    model = shaken(rlzoo.create_model("lstm", "3", "2", options={"core.size": 16}), 1.0)
    x, reset = torch.randn(3, 30, 3) * 3, torch.rand(3, 30) < 0.1
    h = model.core(x, model.initial_state(3), reset)[0].flatten(0, 1)
    core = by_name(rlzoo.diagnose(model, x, reset=reset))["core.cells.0"]
    assert (core.units, core.rank, core.dormant) == (16, srank(h), dormant(h))
    assert core.saturated == pytest.approx(float((h.abs() > 0.99).float().mean()), abs=1e-3)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 16), nn.ReLU(), nn.Dropout())
        self.out = nn.Linear(16, 2)
        self.register_buffer("calls", torch.zeros(()))
        # deepcopy leaves this pointing at the original.
        self.features = lambda x: self.body(x)

    def forward(self, x):
        self.calls += 1
        random.random(), np.random.rand(), torch.rand(1)
        return self.out(self.features(x.mul_(2)))


def test_a_training_loop_is_left_untouched():
    net, x = Restless(), torch.randn(40, 4)
    model = rlzoo.wrap(net, "4", "2").train()
    net(x.clone()).sum().backward()

    def everything():
        tensors = [*net.state_dict().values(), *(p.grad for p in net.parameters()), x]
        modes = [(part.training, len(part._forward_hooks)) for part in net.modules()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return [t.tolist() for t in tensors], modes, generators, torch.is_grad_enabled()

    before = copy.deepcopy(everything())
    scalars = rlzoo.diagnose(model, x).scalars()
    assert everything() == before
    assert all(type(value) is float for value in scalars.values())
    assert "dormant/module.body.1" in scalars
    assert scalars["rank/module.out"] == 2 and rlzoo.diagnose(model, x).scalars() == scalars


@pytest.mark.parametrize(
    ("observations", "reset", "message"),
    [
        (np.zeros((5, 3)), None, r"shape \(5, 3\), but the model takes \(4,\), or \(N, 4\)"),
        (np.zeros((0, 4)), None, "no rows"),
        (np.zeros((5, 4)), [True], "as many rows"),
        ({"state": np.zeros((5, 4)), "time": np.zeros(5)}, None, "no array called obs"),
        ("run.npy", None, "No such file"),
    ],
)
def test_wrong_observations_are_named(observations, reset, message):
    with pytest.raises(rlzoo.RlzooError, match=message):
        rlzoo.diagnose(rlzoo.create_model("dqn", "4", "2"), observations, reset=reset)
