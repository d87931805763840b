"""Bins and quantiles, against the formulas written out and sb3-contrib's loss."""

import math

import numpy as np
import pytest
import torch
from sb3_contrib.common.utils import quantile_huber_loss

import rlzoo
from rlzoo import Bins, Quantiles, RlzooError, create_model
from tests.support import close, lively

SCALES = {
    "linear": lambda x: x,
    "symlog": lambda x: math.copysign(math.log(1 + abs(x)), x),
    "sqrt": lambda x: math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x,
}


@pytest.mark.parametrize("scale", SCALES)
def test_two_hot_shares_a_return_between_its_neighbours(scale):
    bins, returns = Bins(21, -10, 10, scale), [-7.3, -1e-3, 0.0, 2.5, 9.9]
    targets = bins.targets(torch.tensor(returns))
    for x, row in zip(returns, targets, strict=True):
        lower, share = divmod(SCALES[scale](x) + 10, 1)
        wanted = torch.zeros(21)
        wanted[int(lower)], wanted[int(lower) + 1] = 1 - share, share
        close(row, wanted)
    close(bins.mean(targets), torch.tensor(returns), 1e-4)
    close(bins.targets(bins.support()), torch.eye(21))
    close(bins.targets(torch.tensor([-math.inf, 1e9])), torch.eye(21)[[0, -1]])
    middle = torch.eye(21)[10].requires_grad_()
    bins.mean(middle).backward()
    assert middle.grad[-1] > 0


def test_hl_gauss_is_the_normals_mass_in_each_bin():
    bins, returns = Bins(11, 0, 20, sigma=0.75), torch.tensor([0.0, 7.3, 19.0])
    below = torch.distributions.Normal(returns[:, None], 1.5).cdf(torch.arange(-1.0, 22, 2))
    wanted = below.diff() / below.diff().sum(-1, keepdim=True)
    close(bins.targets(returns), wanted)
    close(bins.targets(torch.tensor(1000)), bins.targets(torch.tensor(20.0)))
    logits = torch.randn(3, 3, 11)
    close(bins.loss(logits, returns), -(wanted[:, None] * logits.log_softmax(-1)).sum(-1))


def test_the_projection_is_c51s():
    bins, probs = Bins(5, -2, 2), torch.randn(4, 4, 5).softmax(-1)
    reward, discount = torch.tensor([0, 0.3, 5, -1]), torch.tensor([1, 0.9, 0.9, 0])
    wanted = torch.zeros(4, 4, 5)
    for row in range(4):
        for atom in range(5):
            place = float((reward[row] + discount[row] * (atom - 2)).clamp(-2, 2)) + 2
            wanted[row, :, math.floor(place)] += probs[row, :, atom] * (1 - place % 1)
            wanted[row, :, math.ceil(place)] += probs[row, :, atom] * (place % 1)
    close(bins.project(probs, reward, discount), wanted)


def test_quantile_targets_and_loss_are_tqcs():
    quantiles, now, following = Quantiles(5), 2 * torch.randn(4, 1, 2, 5), torch.randn(4, 1, 2, 5)
    reward = torch.randn(4, 1)
    targets = quantiles.targets(following, reward, 0.9, drop=3)
    close(targets[:, 0], reward + 0.9 * following.reshape(4, 10).sort().values[:, :7])
    wanted = quantile_huber_loss(now[:, 0], targets, sum_over_quantiles=False)
    close(quantiles.loss(now, targets).mean(), wanted)


@pytest.mark.parametrize(("head", "name"), [("stochastic", "value"), ("squashed", "q")])
@pytest.mark.parametrize(
    "critic",
    [{"bins": 21}, {"bins": 21, "targets": "hl-gauss", "bin_scale": "symlog"}, {"quantiles": 5}],
)
def test_a_critic_learns_a_return_from_its_targets(head, name, critic):
    options = {"encoder.hiddens": [8], "head.kind": head, "critic": critic}
    model = lively("mlp", "3", "box:2", options=options)
    inputs, returns = model.example_inputs(2, 1), torch.full((2, 1), 3.3)
    optimiser = torch.optim.Adam(model.parameter_groups()["critic"], 0.1)
    for _ in range(100):
        outputs, _ = model(inputs)
        if model.bins:
            loss = model.bins.loss(outputs[f"{name}_logits"], returns)
        else:
            loss = model.quantiles.loss(outputs[f"{name}_quantiles"], returns[..., None])
        optimiser.zero_grad()
        loss.mean().backward()
        optimiser.step()
    assert (outputs[name] - 3.3).abs().max() < 0.15
    shapes = {n: port.shape for n, port in model.output_ports.items()}
    assert shapes == {n: x.shape[2:] for n, x in outputs.items()}


def test_rewards_may_be_arrays_or_numbers():
    bins, quantiles, probs = Bins(5, -2, 2), Quantiles(5), torch.randn(3, 5).softmax(-1)
    array, tensor = np.array([0.5, 0.5, 0.5]), torch.full((3,), 0.5)
    for given in (array, 0.5):
        close(bins.project(probs, given, given), bins.project(probs, tensor, tensor))
        close(bins.loss(probs, given), bins.loss(probs, tensor))
    targets = quantiles.targets(probs, array, array)
    assert targets.dtype == torch.float32
    close(targets, 0.5 + 0.5 * probs.sort().values)
    close(quantiles.loss(probs, targets.numpy()), quantiles.loss(probs, targets))


def test_distributional_heads_bring_their_helper():
    assert create_model("c51", "4").bins.support().tolist()[::25] == [-10, 0, 10]
    assert create_model("qr-dqn", "4").quantiles.fractions()[0] == 1 / 400
    assert rlzoo.create_model("mlp").bins is None


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda: Bins(1, 0, 1), "at least 2"),
        (lambda: Bins(5, 0, 1, "log"), "symlog"),
        (lambda: Bins(5, 0, 1).loss(torch.ones(4, 1, 5), torch.ones(4, 4)), r"needs \(4, 1\)"),
        (lambda: Quantiles(5).loss(torch.ones(4, 3, 5), torch.ones(4, 3)), "axis of samples"),
        (lambda: Quantiles(5).targets(torch.ones(4, 5), torch.ones(4), 1, drop=5), "0 to 4"),
        (lambda: Bins(5, 0, 1).loss(torch.ones(4, 1), torch.ones(4)), "hold the 5 bins"),
        (lambda: Bins(5, 0, 1).mean(torch.ones(4, 1)), "hold the 5 bins"),
        (lambda: Bins(5, 0, 1).project(torch.ones(4, 6), 1, 1), "hold the 5 bins"),
        (lambda: Quantiles(5).loss(torch.ones(4, 1), torch.ones(4, 7)), "hold the 5 quantiles"),
        (lambda: Quantiles(5).targets(torch.ones(4, 5), 1.0, 1), "each batch element"),
        (lambda: create_model("tqc", options={"critic.bins": 5}), "not both"),
        (lambda: create_model("mlp", options={"critic.v_min": 5}), "needs critic.bins"),
        (lambda: create_model("mlp", options={"critic": {"bins": 5, "v_min": 10}}), "below"),
    ],
)
def test_mistakes_are_named(wrong, cause):
    with pytest.raises(RlzooError, match=cause):
        wrong()
