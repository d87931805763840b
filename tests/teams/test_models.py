"""VDN, QMIX and MAPPO against their formulas, and through all that other models go through."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

import rlzoo
from rlzoo import Actor, RlzooError, create_model
from tests.runtime.test_backends import hold_to_eager
from tests.support import close, count, lively, observations

OBS = "Dict(agents=3x5, state=7)"
SMALL = {"core.size": 8, "encoder.hiddens": [6]}


def small(name, obs=OBS, act="4", **options):
    return lively(name, obs, act, options=SMALL | options)


def dense(*widths):
    return sum((a + 1) * b for a, b in pairwise(widths))


@pytest.mark.parametrize(("n", "d", "s", "a"), [(1, 1, 1, 2), (5, 18, 54, 5), (27, 285, 1170, 36)])
def test_counts_follow_the_spaces(n, d, s, a):
    obs, gru = f"Dict(agents={n}x{d}, state={s})", 6 * 65 * 64
    agent = dense(d + a + n, 64) + gru + dense(64, a)
    mixer = dense(s, 64, 32 * n) + dense(s, 32) + dense(s, 64, 32) + dense(s, 32, 1)

    def side(given, out):
        return 2 * given + dense(given, 64, 64) + 3 * 128 + gru + dense(64, out)

    assert count(create_model("vdn", obs, str(a))) == agent
    summary = rlzoo.summarize(create_model("qmix", obs, str(a)))
    assert (summary.params.total, summary.params.inference) == (agent + mixer, agent)
    assert summary.macs.inference == n * 64 * (d + a + n + 6 * 64 + a)
    assert not summary.findings
    assert count(create_model("mappo", obs, str(a))) == side(d, a) + side(s, 1)
    assert count(create_model("mappo", obs, f"box:{a}")) == side(d, a) + a + side(s, 1)


@pytest.mark.parametrize("name", ["vdn", "qmix"])
def test_values_equal_the_formula_written_out(name):
    model = small(name)
    inputs, reset = model.example_inputs(2, 4), torch.rand(2, 4) < 0.3
    outputs, state = model(inputs, None, reset)
    first, cell, last = model.agent.encoder.dense[0], model.agent.core.cells[0], model.head.actions
    q = torch.zeros(2, 4, 3, 4)
    for row, agent in np.ndindex(2, 3):
        h = torch.zeros(8)
        for t in range(4):
            goes_on = ~reset[row, t]
            before = torch.eye(4)[inputs["prev_action"][row, t, agent] * goes_on]
            x = torch.cat([inputs["obs.agents"][row, t, agent], before, torch.eye(3)[agent]])
            h = cell(first(x).relu(), h * goes_on)
            q[row, t, agent] = last[0](h)
        close(state["h"][row, agent, 0], h)
    close(outputs["q"], q)
    chosen = q.gather(-1, inputs["action"][..., None])[..., 0]
    team = chosen.sum(-1)
    if name == "qmix":
        mixer, s = model.mixer, inputs["obs.state"]
        hidden = torch.einsum("btn,btnk->btk", chosen, mixer.weights(s).abs().view(2, 4, 3, 32))
        team = (functional.elu(hidden + mixer.bias(s)) * mixer.out_weights(s).abs()).sum(-1)
        team += mixer.out_bias(s)[..., 0]
    close(outputs["team_q"], team)
    close(model.mix(chosen, inputs), team)


def test_mappo_equals_the_formula_written_out():
    model = lively("mappo", OBS, "4")
    inputs = model.example_inputs(2, 3)
    outputs, _ = model(inputs)

    def side(tower, last, steps):
        norm, one, _, norm_one, two, _, norm_two = tower.encoder.dense
        h, found = None, []
        for x in steps.unbind(1):
            h = tower.core.cells[0](norm_two(two(norm_one(one(norm(x)).relu())).relu()), h)
            found.append(last(tower.core_norm(h)))
        return torch.stack(found, 1)

    for agent, own in enumerate(inputs["obs.agents"].unbind(2)):
        close(outputs["logits"][:, :, agent], side(model.agent, model.head.out, own))
    value = side(model.critic, model.critic.head.layers, inputs["obs.state"])
    close(outputs["value"], value[..., 0])
    fresh = create_model("mappo")
    for layer, gain in ((fresh.agent.encoder.dense[4], 2**0.5), (fresh.head.out, 0.01)):
        close(layer.weight @ layer.weight.T / gain**2, torch.eye(layer.out_features))
        assert not layer.bias.any()


@pytest.mark.parametrize("options", [{}, {"mixer.hyper_size": None, "mixer.size": 3}])
def test_the_team_value_never_falls_when_an_agents_value_rises(options):
    model = small("qmix", **options).double()
    state = {"obs.state": 5 * torch.randn(50, 20, 7, dtype=torch.float64)}
    values = (10 * torch.randn(50, 20, 3, dtype=torch.float64)).requires_grad_()
    team = model.mix(values, state)
    (slopes,) = torch.autograd.grad(team.sum(), values)
    assert (slopes >= 0).all() and (slopes > 0).float().mean() > 0.5
    for raised in torch.eye(3):
        assert (model.mix(values + raised * 20 * torch.rand(50, 20, 1), state) >= team).all()


def test_the_agents_greedy_actions_are_the_teams_best():
    model = small("qmix")
    joint = torch.cartesian_prod(*[torch.arange(4)] * 3)
    inputs = {n: x.expand(64, *x.shape[1:]) for n, x in model.example_inputs(1, 1).items()}
    outputs, _ = model(inputs | {"action": joint[:, None]})
    assert torch.equal(joint[outputs["team_q"].argmax()], outputs["q"][0, 0].argmax(-1))


@pytest.mark.parametrize(("name", "policy"), [("qmix", "q"), ("mappo", "logits")])
def test_an_agent_acts_on_its_own_observation_alone(name, policy):
    model = small(name)
    inputs, other = model.example_inputs(2, 3), model.example_inputs(2, 3, seed=1)
    for key in other.keys() - {"obs.state"}:
        other[key][:, :, 1] = inputs[key][:, :, 1]
    ours, theirs = (model(given)[0][policy] for given in (inputs, other))
    close(ours[:, :, 1], theirs[:, :, 1])
    assert not torch.allclose(ours[:, :, 0], theirs[:, :, 0])


def test_only_and_the_groups_part_the_agents_from_what_judges_them():
    mappo, qmix = small("mappo"), small("qmix")
    for model, judged, judge in ((mappo, "value", mappo.critic), (qmix, "team_q", qmix.mixer)):
        inputs, groups = model.example_inputs(2, 3), model.parameter_groups()
        assert set(groups["critic"]) == set(judge.parameters()) and not groups["shared"]
        assert set(groups["actor"]) == set(model.for_inference().parameters())
        whole = model(inputs)[0]
        for name in whole:
            needed = {key: inputs[key] for key in model.inputs_for(model.stages_for([name]))}
            assert ("obs.state" in needed) == (name == judged)
            close(model(needed, only=[name])[0], {name: whole[name]})
    assert mappo.inputs_for(mappo.stages_for(["value"])) == ["obs.state"]
    with pytest.raises(RlzooError, match=r"values has shape \(2, 3, 4\).*\[B, T, 3\]"):
        qmix.mix(torch.zeros(2, 3, 4), inputs)
    with pytest.raises(RlzooError, match=r"obs\.state is missing"):
        qmix.mix(torch.zeros(2, 3, 3), {})


VARIANTS = [
    ("vdn", "Dict(agents=1x4)", "multidiscrete:2,3", {"head.dueling": True, "head.noisy": True}),
    (
        "qmix",
        "Dict(agents=Dict(eye=2x9x9x3, n=multidiscrete:[4,4]), state=discrete:5, "
        "action_mask=multibinary:[2,3])",
        "Discrete(3, start=2)",
        {"encoder.kind": "conv", "encoder.filters": [[2, 3, 2]], "core.kind": "lstm"},
    ),
    (
        "mappo",
        "Dict(agents=2x4x3, state=6)",
        "Dict(a=3, b=box:2, c=multibinary:2)",
        {"encoder.sets": ["agents"], "core.prev_reward": True, "last_action": True},
    ),
]


@pytest.mark.parametrize(("name", "obs", "act", "options"), VARIANTS)
def test_variants_keep_the_contract_and_are_saved(name, obs, act, options, tmp_path):
    model = small(name, obs, act, **options)
    rlzoo.check_model(model)
    rlzoo.save(model, tmp_path / "a.safetensors")
    assert rlzoo.diff(model, rlzoo.load(tmp_path / "a.safetensors")).actions.max_difference == 0


def test_statistics_are_shared_by_the_agents():
    model = small("qmix", **{"encoder.normalize": True})
    inputs = model.example_inputs(40, 5)
    model.update_statistics(inputs)
    mean = model.agent.encoder.streams[0].standardize.mean
    close(mean.float(), inputs["obs.agents"].mean((0, 1, 2)), 1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qmix", "onnx"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in (
                ("qmix", "native"),
                ("mappo", "native"),
                ("mappo", "onnx"),
                ("qmix", "compile"),
            )
        ),
    ],
)
def test_back_ends_equal_eager(name, backend):
    hold_to_eager(small(name), backend, batch=2, steps=6, masked=True, calls=False)


def test_an_actor_explores_for_each_agent_among_its_legal_actions():
    model = small("qmix")
    actor = Actor(model, num_envs=2, backend="eager", seed=0, live=True)
    actor.epsilon = [0, 1]
    obs, mask = observations(model, 2, 0)["agents"], np.tile(~np.eye(3, 4, dtype=bool), (2, 1, 1))
    steps = [actor.step(obs, mask=mask, reset=[True, True]) for _ in range(150)]
    actions = np.stack([step.action for step in steps])
    assert (actions[:, 0] == actions[0, 0]).all() and not (actions == np.arange(3)).any()
    assert len({tuple(row) for row in actions[:, 1]}) > 20
    np.testing.assert_allclose(steps[0].log_prob, [[0] * 3, [np.log(1 / 3)] * 3], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("qmix", ".pt2"),
        *(
            pytest.param(name, suffix, marks=pytest.mark.exhaustive)
            for name in ("vdn", "mappo")
            for suffix in (".pt", ".c", ".onnx")
        ),
    ],
)
def test_exports(name, suffix, tmp_path):
    assert rlzoo.export(small(name), tmp_path / f"a{suffix}", mask=True).max_error < 1e-5


def test_an_onnx_file_reopens_with_its_agents(tmp_path):
    model = small("mappo", act="Dict(a=3, b=box:2)")
    rlzoo.export(model, tmp_path / "a.onnx", mask=True)
    reopened = rlzoo.load(tmp_path / "a.onnx")
    actions = rlzoo.diff(model, reopened).actions
    assert actions.agreement == 1 and actions.max_difference < 1e-5
    assert reopened.output_ports["logits"].shape == (3, 3)


@pytest.mark.parametrize(
    ("name", "obs", "act", "cause"),
    [
        ("vdn", "3x30", "9", "has no agents"),
        ("qmix", "Dict(agents=3x30)", "9", "needs a state"),
        ("vdn", "Dict(agents=3x30, goal=2)", "9", "'goal'"),
        ("vdn", "Dict(agents=Dict(a=3x2, b=4x2))", "9", "no first axis"),
        ("vdn", "Dict(agents=3x2, action_mask=multibinary:[3,4])", "9", "must be 3x9"),
        ("qmix", OBS, "box:2", r"(?s)needs discrete actions.*spaces: mappo"),
    ],
)
def test_unfit_spaces_are_named(name, obs, act, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model(name, obs, act)
