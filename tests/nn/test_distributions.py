import numpy as np
import pytest
import torch
from torch import distributions as D

from rlzoo import RlzooError, create_model
from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import ActionLayout
from rlzoo.spaces.parse import read_space
from tests.support import close, lively

MIXED = """Dict(a=Discrete(3, start=10), b=MultiBinary([2, 2]),
    c=Box(-2, 6, (2,)), d=MultiDiscrete([[2 3] [3 3]]))"""


def made(text, units="action", rows=1, seed=0):
    layout = ActionLayout(read_space(text, "act"), units)
    generator = torch.Generator().manual_seed(seed)
    sizes = {"logits": layout.logits, "mean": layout.means, "log_std": layout.means}
    outputs = {
        n: 0.6 * torch.randn(w, generator=generator).expand(rows, w) for n, w in sizes.items() if w
    }
    return ActionDistribution(layout, outputs), outputs


def test_against_torch_distributions():
    def theirs(outputs):
        a, b, *d = outputs["logits"].split([3, 4, 2, 3, 3, 3], -1)
        gaussian = D.Normal(outputs["mean"], outputs["log_std"].exp())
        return [
            D.Categorical(logits=a),
            D.Bernoulli(logits=b),
            gaussian,
            *(D.Categorical(logits=x) for x in d),
        ]

    def total(terms):
        return sum(term.reshape(5, -1).sum(-1) for term in terms)

    (dist, outputs), (other, other_outputs) = made(MIXED, rows=5), made(MIXED, rows=5, seed=1)
    action = dist.sample()
    assert action["b"].shape == (5, 2, 2) and action["b"].dtype == torch.int8
    values = [
        action["a"] - 10,
        action["b"].flatten(1).float(),
        action["c"],
        *action["d"].flatten(1).T,
    ]
    close(dist.log_prob(action), total(map(lambda d, v: d.log_prob(v), theirs(outputs), values)))
    close(dist.entropy(), total(d.entropy() for d in theirs(outputs)))
    close(dist.kl(other), total(map(D.kl_divergence, theirs(outputs), theirs(other_outputs))))


@pytest.mark.parametrize(
    ("text", "units"),
    [(MIXED, "action"), (MIXED, "rescaled"), ("Tuple(Box(-2, 6, (2,)), box:1)", "squashed")],
)
def test_entropy_and_kl_are_means_over_samples(text, units):
    dist, other = (made(text, units, 20_000, seed)[0] for seed in (0, 1))
    action = dist.sample()
    for terms, wanted in [
        (-dist.log_prob(action), dist.entropy()),
        (dist.log_prob(action) - other.log_prob(action), dist.kl(other)),
    ]:
        assert abs(terms.mean() - wanted[0]) < 4 * terms.std() / 20_000**0.5


def test_the_squashed_density_integrates_to_one_and_its_mode_is_squashed():
    dist, outputs = made("Box(-2, 6, (1,))", "squashed", 100_001)
    grid = torch.linspace(-2, 6, 100_001)
    assert np.isclose(torch.trapezoid(dist.log_prob(grid[:, None]).exp(), grid), 1, atol=1e-3)
    close(dist.mode(), 2 + 4 * outputs["mean"].tanh())


def test_epsilon_greedy_spreads_over_legal_actions():
    layout = ActionLayout(read_space("4", "act"))
    q = layout.masked(
        torch.tensor([[1.0, 9.0, 3.0, 2.0]]), torch.tensor([[True, False, True, True]])
    )
    dist = ActionDistribution(layout, {"q": q.expand(4, 4)}, 0.3)
    close(dist.log_prob(torch.arange(4)).exp(), torch.tensor([0.1, 0, 0.8, 0.1]))
    assert dist.mode().tolist() == [2] * 4


def test_temperature_divides_the_logits_once():
    hot, plain = lively("temperature", options={"head.temperature": 2}), lively("temperature")
    plain.load_state_dict(hot.state_dict())
    inputs = hot.example_inputs(3, 1)
    outputs = hot(inputs)[0]
    before = outputs["logits"].clone()
    close(hot.distribution(outputs).kl(hot.distribution(outputs)), torch.zeros(3, 1))
    close(outputs["logits"], before)
    close(before, plain(inputs)[0]["logits"] / 2)


@pytest.mark.parametrize("name", ["mlp", "lstm", "dqn"])
def test_a_mask_leaf_masks_and_feeds_nothing(name):
    model = create_model(name, "Dict(action_mask=multibinary:5, obs=box:3x3)", "5")
    inputs = model.example_inputs(200, 5)
    free = model(inputs)[0]
    legal = torch.rand(200, 5, 5) < 0.4
    outputs = model(inputs | {"obs.action_mask": legal.to(torch.int8)})[0]
    close(outputs["features"], free["features"])
    dist = model.distribution(outputs)
    action = dist.sample()
    assert (legal.gather(-1, action[..., None])[..., 0] | ~legal.any(-1)).all()
    key = "q" if name == "dqn" else "logits"
    close(outputs[key][~legal.any(-1)], free[key][~legal.any(-1)])
    objective = (dist.log_prob(action) + dist.entropy()).sum() + outputs[key].softmax(
        -1
    ).square().sum()
    gradients = torch.autograd.grad(objective, list(model.for_inference().parameters()))
    assert objective.isfinite() and all(gradient.isfinite().all() for gradient in gradients)


def test_a_mask_leaf_can_be_an_input_instead():
    space = "Dict(action_mask=multibinary:5, obs=box:3x3)"
    with pytest.raises(RlzooError, match=r"5 entries.*needs 2"):
        create_model("mlp", space)
    assert create_model("lstm", space, options={"mask": False}).encoder.width == 14


def test_a_saturated_sample_keeps_its_log_probability():
    mean = torch.tensor([[10.0]], requires_grad=True)
    layout = ActionLayout(read_space("box:1", "act"), "squashed")
    dist = ActionDistribution(layout, {"mean": mean, "log_std": torch.tensor([[-2.0]])})
    _, log_prob = dist.sample_with_log_prob(torch.Generator().manual_seed(0))
    before = 10 + np.exp(-2) * torch.randn(1, generator=torch.Generator().manual_seed(0)).double()
    wanted = D.Normal(10, np.exp(-2)).log_prob(before) + 2 * before.cosh().log()
    close(log_prob.double(), wanted, 1e-4)
    close(torch.autograd.grad(log_prob, mean)[0], torch.tensor([[2.0]]))


def test_exploration_follows_the_options():
    assert create_model("rainbow", "4").exploration == 0
    assert create_model("rainbow", "4", options={"head.noisy": False}).exploration == 0.05
    model = create_model("simba", options={"head.log_std": "free", "head.log_std_init": -1})
    close(model(model.example_inputs())[0]["log_std"], -torch.ones(1, 1, 6))


@pytest.mark.parametrize("act", ["3", "box:2", "multidiscrete:2,3", "multibinary:4"])
def test_log_prob_never_pairs_an_action_with_another_row(act):
    model = lively("mlp", "4", act)
    outputs = model(model.example_inputs(4, 4))[0]
    dist = model.distribution(outputs)
    with pytest.raises(RlzooError, match="leading axes"):
        dist.kl(model.distribution({name: value[:, 0] for name, value in outputs.items()}))
    action = dist.sample()
    with pytest.raises(RlzooError, match="samples have"):
        dist.log_prob(action[:, 0])
    for part in (action[:, :1], action[0, 0]):
        close(dist.log_prob(part), dist.log_prob(part.expand_as(action)))


def test_a_fixed_entry_counts_as_one_of_unit_radius():
    fixed, _ = made("Box([0, 1], [1, 1], (2,), float32)", "squashed")
    free, _ = made("Box([0, 0], [1, 2], (2,), float32)", "squashed")
    close(fixed.entropy(), free.entropy())
    assert (fixed.to_action(fixed.sample())[..., 1] == 1).all()
