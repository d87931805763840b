"""TD-MPC2 against its formulas written out."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from tests.support import close, count, exported_action, lively, observations

TINY = {"latent_size": 16, "width": 12, "encoder.hiddens": [10], "critics": 2}
SIZES = {
    "tdmpc2-1m": ([256], 128, 384, 2),
    "tdmpc2-5m": ([256], 512, 512, 5),
    "tdmpc2-19m": ([1024, 1024], 768, 1024, 5),
}


def tiny(obs="5", act="box:3"):
    return lively("tdmpc2-1m", obs, act, options=TINY)


def products(*widths):
    return sum(a * b for a, b in pairwise(widths))


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(("obs", "act"), [(223, 38), (3, 1)])
def test_counts_on_other_spaces(name, obs, act):
    hiddens, z, m, critics = SIZES[name]

    def normed(*widths):
        return products(*widths) + 3 * sum(widths[1:])

    def head(given, outputs):
        return normed(given, m, m) + (m + 1) * outputs

    wanted = normed(obs, *hiddens, z) + normed(z + act, m, m, z) + head(z, 2 * act)
    with torch.device("meta"):
        model = create_model(name, str(obs), f"box:{act}")
    assert count(model) == wanted + (1 + critics) * head(z + act, 101)


def test_an_imagined_step_costs_the_dynamics_and_the_reward():
    summary = rlzoo.summarize(tiny())
    assert summary.imagined_step.macs == products(19, 12, 12, 16) + products(19, 12, 12, 101)
    assert summary.macs.inference == products(5, 10, 16, 12, 12, 6)
    assert any("acts by its policy head" in note for note in summary.notes)


def test_formulas():
    model = tiny(act="Box(0, 4, (3,))")
    inputs = model.example_inputs(2, 3)
    outputs, _ = model(inputs)

    def run(x, *parts):
        """Two blocks, or the encoder's one, then a last layer and perhaps LN and SimNorm."""
        w = [p for part in parts for p in part.parameters()]
        while len(w) > 2:
            x = functional.layer_norm(x @ w[0].T + w[1], w[1].shape, w[2], w[3])
            if not (w := w[4:]):
                return torch.cat([group.softmax(-1) for group in x.split(8, -1)], -1)
            x = x * functional.softplus(x).tanh()
        return x @ w[0].T + w[1]

    def scalar(logits):
        y = (logits.softmax(-1) * torch.linspace(-10, 10, 101)).sum(-1)
        return y.sign() * y.abs().expm1()

    z = run(inputs["obs"], model.encoder, model.to_latent)
    x = torch.cat([z, inputs["action"] / 2 - 1], -1)
    mean, raw = run(z, model.policy).chunk(2, -1)
    q = torch.stack([run(x, critic) for critic in model.critic.critics], -2)
    wanted = {"latent": z, "mean": mean, "log_std": -10 + 6 * (raw.tanh() + 1)}
    wanted |= {"next_latent": run(x, model.dynamics), "reward": scalar(run(x, model.reward))}
    wanted |= {"q_logits": q, "q": scalar(q)}
    close({name: outputs[name] for name in wanted}, wanted)
    close(model.distribution(outputs).mode(), 2 + 2 * mean.tanh())

    dreamed, state = model.imagine(outputs, inputs["action"])
    close(state, {"latent": wanted["next_latent"]})
    close(dreamed["reward"], wanted["reward"])
    close(model.q_at(outputs, inputs["action"])["q"], wanted["q"])
    close(model.policy_at(outputs)["mean"], mean)
    for name, value in outputs.items():
        given = inputs if name.startswith(("q", "reward", "next")) else {"obs": inputs["obs"]}
        close(model(given, only=[name])[0], {name: value})


def test_how_it_starts_and_where_it_drops():
    model = create_model("tdmpc2-1m", seed=0)
    last = [model.reward.layers[-1], *(critic[-1] for critic in model.critic.critics)]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            assert not layer.bias.any()
            std = layer.weight.detach().std()
            assert std == pytest.approx(0 if layer in last else 0.02, rel=0.05)
    drops = {n: x.p for n, x in model.named_modules() if isinstance(x, torch.nn.Dropout)}
    assert drops == {"critic.critics.0.1": 0.01, "critic.critics.1.1": 0.01}


def test_descent_lowers_each_loss():
    model = create_model("tdmpc2-1m", "5", "box:3", options=TINY | {"dropout": 0.0}, seed=0)
    inputs, groups = model.example_inputs(32, 3), model.parameter_groups()
    assert groups["actor"] == [*model.policy.parameters()]
    assert groups["critic"] == [*model.critic.parameters()]
    reward = inputs["action"].sum(-1)
    latents = model(inputs)[0]["latent"].detach()

    def world():
        state, terms = {"latent": model(inputs, only=["latent"])[0]["latent"][:, 0]}, []
        for t in range(2):
            q = model.q_at(state, inputs["action"][:, t])["q_logits"]
            dreamed, state = model.imagine(state, inputs["action"][:, t])
            consistency = 20 * (state["latent"] - latents[:, t + 1]).square()
            fits = [model.bins.loss(x, reward[:, t]) for x in (dreamed["reward_logits"], q)]
            terms += [x.mean() for x in (consistency, *fits)]
        return torch.stack(terms)

    def policy():
        state = {"latent": latents}
        return -model.q_at(state, model.distribution(model.policy_at(state)).mode())["q"].mean()

    for losses, trained in ((world, groups["world"] + groups["critic"]), (policy, groups["actor"])):
        optimiser, before = torch.optim.Adam(trained, 1e-2), losses()
        for _ in range(25):
            optimiser.zero_grad()
            losses().sum().backward()
            optimiser.step()
        assert (losses() < before).all()


@pytest.mark.parametrize(
    ("act", "options", "cause"),
    [
        ("4", {}, "(?s)needs Box actions with finite bounds.*dreamerv3-xs"),
        ("box:2", {"latent_size": 20}, r"multiple of simplex_size \(8\)"),
    ],
)
def test_refusals(act, options, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model("tdmpc2-1m", "5", act, options=options)


def test_the_lean_model_acts_and_does_no_more(tmp_path):
    model = tiny()
    lean, obs = model.for_inference(), model.example_inputs(4, 1)["obs"]
    outputs, _ = lean({"obs": obs})
    for method in (lean.imagine, lean.q_at):
        with pytest.raises(RlzooError, match=r"no transition model|no critics"):
            method(outputs, torch.zeros(4, 1, 3))
    action = exported_action(model, tmp_path / "a.onnx", obs=obs[:, 0])
    close(action, outputs["mean"][:, 0].tanh().detach())


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["onnx", "native", "compile"])
def test_a_back_end_acts_as_eager_does(backend):
    model = tiny()
    actors = [rlzoo.Actor(model, num_envs=3, backend=name, seed=1) for name in ("eager", backend)]
    close(*(actor(observations(model, 3, 0)) for actor in actors), 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("suffix", ["pt2", "pt", "c"])
def test_other_formats(suffix, tmp_path):
    assert list(rlzoo.export(tiny(), tmp_path / f"a.{suffix}").inputs) == ["obs"]
