"""ACT and flow Q-learning, against their counts and formulas written out."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.build import plan_model
from tests.support import CATALOG, SMALL, close, count, lively


def act_counts(state, env, entries):
    """Those of acting, and of the style encoder."""
    attention, feed_forward = 4 * 513 * 512 + 1024, 513 * 3200 + 3201 * 512 + 1024
    tokens = (32 + state + env + 3) * 512 + 103 * 512
    acting = tokens + 6 * attention + 5 * feed_forward + 1024 + 513 * entries
    return acting, (state + entries + 3) * 512 + 4 * (attention + feed_forward) + 513 * 64


def fql_count(observed, entries):
    def mlp(given, out):
        return (given + 1) * 512 + 3 * 513 * 512 + 513 * out

    both = observed + entries
    return mlp(both, entries) + mlp(both + 1, entries) + 2 * (mlp(both, 1) + 4 * 1024)


def test_counts_on_any_spaces():
    assert act_counts(14, 7, 14) == (22_807_182, 40_188_622 - 22_807_182)
    model = plan_model(CATALOG.get("act"), "Dict(env=16, state=2)", "box:3").outline()
    assert (count(model.for_inference()), count(model.style)) == act_counts(2, 16, 3)
    assert fql_count(29, 8) == 3_247_634
    assert count(plan_model(CATALOG.get("fql"), "5", "box:3").outline()) == fql_count(5, 3)


def attend(layer, x, at, source, source_at, ignored=None):
    weights, biases = layer.heads.in_proj_weight.chunk(3), layer.heads.in_proj_bias.chunk(3)
    q, k, v = (
        (given @ w.T + b).unflatten(-1, (2, 4)).transpose(1, 2)
        for given, w, b in zip((x + at, source + source_at, source), weights, biases, strict=True)
    )
    scores = q @ k.mT / 2
    if ignored is not None:
        scores = scores.masked_fill(ignored[:, None, None], -math.inf)
    return layer.norm(x + layer.heads.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))


def feed_forward(layer, x):
    return layer.norm(x + layer.layers[3](layer.layers[0](x).relu()))


def encode(layers, x, at, ignored=None):
    for layer in layers:
        x = feed_forward(layer.feed_forward, attend(layer.attention, x, at, x, at, ignored))
    return x


@torch.no_grad()
def test_act_written_out():
    model = lively("act", "Dict(env=2, state=3)", "Box(-inf, inf, (2,))", options=SMALL["act"])
    net, (layer,) = model.transformer, model.transformer.decoder
    env, state, target = torch.randn(3, 2), torch.randn(3, 3), torch.randn(3, 4, 2)
    noise, padding = torch.randn(3, 3), torch.arange(4) >= torch.tensor([[4], [2], [1]])

    places = net.positions.weight

    def decode(style):
        tokens = [token(x) for token, x in zip(net.tokens, (style, env, state), strict=True)]
        memory, x = encode(net.encoder, torch.stack(tokens, 1), places), torch.zeros(3, 4, 8)
        x = attend(layer.attention, x, net.queries, x, net.queries)
        x = attend(layer.cross_attention, x, net.queries, memory, places)
        return model.head(net.norm(feed_forward(layer.feed_forward, x)))

    own, waves = model.style, (math.sin, math.cos)
    at = [[waves[c % 2](p / 10_000 ** (c // 2 / 4)) for c in range(8)] for p in range(6)]
    x = torch.cat([own.summary.expand(3, 1, 8), own.state(state)[:, None], own.action(target)], 1)
    x = encode(own.layers, x, torch.tensor(at), functional.pad(padding, (2, 0)))
    mean, log_var = own.out(x[:, 0]).chunk(2, 1)
    style = Normal(mean, (log_var / 2).exp())
    error = (decode(mean + style.scale * noise) - target).abs() * ~padding[..., None]

    inputs = {"obs.env": env, "obs.state": state, "noise.style": noise}
    inputs |= {"target_chunk": target, "target_padding": padding}
    outputs, _ = model({name: x[:, None] for name, x in inputs.items()})
    close(outputs["action_chunk"][:, 0], decode(torch.zeros(3, 3)))
    close(
        outputs["loss"][:, 0], error.mean((1, 2)) + 10 * kl_divergence(style, Normal(0, 1)).sum(1)
    )


@torch.no_grad()
def test_act_works_in_units_of_each_finite_box():
    free = "b=Box(-inf, inf, (2,))"
    unit, wide = (
        lively("act", "3", f"Dict(a=Box({bounds}, (1,)), {free})", options=SMALL["act"])
        for bounds in ("-1, 1", "100, 500")
    )
    wide.load_state_dict(unit.state_dict())

    def stretched(x):
        return x * torch.tensor([200, 1, 1]) + torch.tensor([300, 0, 0])

    inputs = unit.example_inputs(3)
    wanted, _ = unit(inputs)
    got, _ = wide(inputs | {"target_chunk": stretched(inputs["target_chunk"])})
    close(got["loss"], wanted["loss"])
    for name in ("action_chunk", "predicted_chunk"):
        close(got[name], stretched(wanted[name]))


def test_act_transfers_onto_a_longer_observation():
    old, new = (lively("act", size, "box:2", options=SMALL["act"]) for size in ("3", "4"))
    assert rlzoo.transfer(old, new).max_difference < 1e-5


def test_acts_heads_must_divide_its_width():
    with pytest.raises(RlzooError, match="must divide"):
        create_model("act", options=SMALL["act"] | {"transformer.heads": 3})


def run(network, x):
    """A stack's dense layers with GELU between them, and any norm after that."""
    dense = [m for m in network.modules() if isinstance(m, torch.nn.Linear)]
    for layer in dense[:-1]:
        x = functional.gelu(layer(x), approximate="tanh")
    return dense[-1](x)


@torch.no_grad()
def test_fql_written_out():
    model = lively("fql", "3", "Box(2, 6, (2,))", options=SMALL["fql"])
    obs, start, source, action = torch.randn(7, 3), *torch.randn(2, 7, 2), torch.rand(7, 2) * 2 - 1
    time = torch.rand(7, 1)
    inputs = {"obs": obs, "action": 4 + 2 * action, "noise.start": 3 * start}
    inputs |= {"noise.source": source, "noise.time": torch.special.ndtri(time[:, 0])}
    outputs, _ = model({name: x[:, None] for name, x in inputs.items()})

    quick, slow = run(model.actor, torch.cat([obs, 3 * start], 1)), 3 * start
    for step in range(10):
        slow = slow + run(model.flow, torch.cat([obs, slow, torch.full((7, 1), step / 10)], 1)) / 10
    velocity = run(model.flow, torch.cat([obs, (1 - time) * source + time * action, time], 1))
    close(outputs["mean"][:, 0], quick.clamp(-1, 1))
    close(outputs["flow_loss"][:, 0], (velocity - action + source).square().mean(1))
    close(outputs["distill_loss"][:, 0], (quick - slow.clamp(-1, 1)).square().mean(1))
    dist = model.distribution(outputs)
    close(dist.to_action(dist.sample())[:, 0], 4 + 2 * quick.clamp(-1, 1))


def test_fqls_critics_alone_have_norms_and_after_the_activation():
    model = create_model("fql", options=SMALL["fql"])
    kinds = [type(m).__name__ for m in model.critic.modules() if not list(m.children())]
    assert kinds[-7:] == ["Linear", "GELU", "LayerNorm"] * 2 + ["Linear"]
    norms = {n: m.eps for n, m in model.named_modules() if isinstance(m, torch.nn.LayerNorm)}
    assert set(norms.values()) == {1e-6} and all(name.startswith("critic") for name in norms)


@pytest.mark.parametrize(("loss", "group"), [("flow_loss", "flow"), ("distill_loss", "actor")])
def test_each_of_fqls_losses_trains_its_own_network(loss, group):
    model = lively("fql", options=SMALL["fql"]).train()
    model(model.example_inputs(4), only=[loss])[0][loss].sum().backward()
    reached = {p for p in model.parameters() if p.grad is not None}
    assert reached == set(model.parameter_groups()[group])


def test_fql_acts_by_one_pass():
    summary = rlzoo.summarize(create_model("fql", options=SMALL["fql"]))
    assert summary.decision is None and summary.macs.inference == 37 * 16 + 16 * 16 + 16 * 8
