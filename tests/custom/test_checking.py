"""`check` judges a user's method as it would be called, and not rlzoo's own work around it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import rlzoo
from rlzoo.analysis.checks.table import run_check
from tests.support import Calls

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        nn.init.orthogonal_(self.layer.weight, 0.001)


class AcrossTheBatch(Agent):
    def get_action_and_value(self, x):
        return Categorical(probs=self.layer(x).softmax(0)).sample()


class ReturnsItsDistribution(Agent):
    def forward(self, x):
        return Categorical(probs=self.layer(x).softmax(0))


class Centres(Agent):
    def act(self, x):
        return Categorical(logits=self.layer(x - x.mean())).sample()


class NamesItsAxis(Agent):
    def pi(self, x, softmax_dim=0):
        return self.layer(x).softmax(softmax_dim)


class OneNumber(Agent):
    def act(self, x):
        return Categorical(probs=self.layer(x).softmax(0)).sample().item()


class OneChoice(Agent):
    def act(self, x):
        return self.layer(x).argmax().item()


class OnArrays(Agent):
    def select_action(self, state):
        return self.layer(torch.from_numpy(state / np.linalg.norm(state))).argmax(-1).numpy()


class OnAnyArrays(Agent):
    def select_action(self, state):
        return self.layer(torch.from_numpy(state)).argmax(-1).numpy()


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        *((kind, "fail") for kind in (AcrossTheBatch, ReturnsItsDistribution, Centres)),
        *((kind, "skip") for kind in (OneNumber, OneChoice, OnArrays)),
        *((kind, "pass") for kind in (NamesItsAxis, OnAnyArrays)),
    ],
)
def test_rows_are_tried_in_one_call(kind, status):
    assert run_check("independent-rows", rlzoo.wrap(kind(), "4", "3")).status == status


def statuses(network, act):
    checks = rlzoo.check_model(rlzoo.wrap(network, "4", act), raise_on_failure=False)
    return {check.name: check.status for check in checks}


def test_what_rlzoo_does_itself_is_no_pass():
    class Remembers(nn.GRUCell):
        def forward(self, x, h=None):
            h = super().forward(x, h)
            return h * 2, h

    found = statuses(Remembers(4, 3), "3")
    ensured = ("inputs-unchanged", "causal", "sequence-equals-steps", "reset", "masks")
    assert {found[name] for name in ensured} == {"skip"}
    assert {found[name] for name in ("independent-rows", "repeatable", "gradients")} == {"pass"}


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda x, net: net(x).tanh(), "pass"),
        (lambda x, net: Normal(net(x), 1).sample().clamp(-1, 1), "pass"),
        (lambda x, net: net(x), "skip"),
        (lambda x, net: Normal(net(x).tanh(), 1).sample(), "skip"),
    ],
)
def test_actions_are_in_the_space_only_if_the_code_keeps_them_there(function, status):
    model = rlzoo.wrap(Calls(function, nn.Linear(4, 2)), "4", "box:2")
    assert run_check("actions-in-space", model).status == status
