"""check calls a user's code as training does: sound agents pass, and each planted bug is named."""

import runpy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import rlzoo
from rlzoo.analysis.checks.table import examine, training_checks
from tests.analysis import training_agents as agents
from tests.analysis.training_agents import (
    DISTRIBUTION,
    GAUSSIAN,
    KEEPS_ITS_DISTRIBUTION,
    ONE_METHOD,
    RECURRENT,
    SAC,
    TWO_METHODS,
)
from tests.support import Calls, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = {text: name for name, text in vars(agents).items() if name.isupper()}
ROWS, OF_ACTION, AS_ACTED = "log-prob-rows", "log-prob-of-action", "log-prob-as-acted"
GRADIENT, SQUASH, OTHERS = "log-prob-gradient", "squash-correction", "entropy-and-value"
SCORE, CORRECTION = "policy.log_prob(action)", " - torch.log(1 - y**2 + 1e-6)"


def label(value):
    return NAMES.get(value) if isinstance(value, str) else None


def rare(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def file_of(folder, source, old="", new=""):
    assert old in source
    return write(folder, "agent.py", agents.HEADER + source.replace(old, new))


def checked(folder, source, old="", new=""):
    network = runpy.run_path(str(file_of(folder, source, old, new)))["Agent"]()
    act = "3" if "Categorical" in source else "Box(-2, 2, (3,))"
    return {check.name: check for check in training_checks(rlzoo.wrap(network, "4", act))}


@pytest.mark.parametrize(
    ("source", "old", "new", "passes"),
    [
        (ONE_METHOD, "", "", {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS}),
        (TWO_METHODS, "", "", {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS}),
        (RECURRENT, "", "", {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS}),
        (SAC, "", "", {ROWS, OF_ACTION, GRADIENT, SQUASH}),
        (DISTRIBUTION, "", "", {ROWS, OF_ACTION, GRADIENT, SQUASH, OTHERS}),
        (KEEPS_ITS_DISTRIBUTION, "", "", {ROWS, OF_ACTION, GRADIENT}),
        (
            ONE_METHOD,
            SCORE,
            "-nn.functional.cross_entropy(policy.logits, action, reduction='none')",
            {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS},
        ),
        rare(
            ONE_METHOD,
            SCORE,
            "-nn.functional.nll_loss(policy.logits, action, reduction='none')",
            {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS},
        ),
        # RPO moves the mean at random in an update.
        (
            GAUSSIAN,
            "sample()\n",
            "sample()\n        else:\n"
            "            policy = Normal(mean + torch.empty(3).uniform_(-1, 1), policy.scale)\n",
            {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS},
        ),
        # The score function needs neither rsample nor the correction.
        (SAC.replace(CORRECTION, ""), "rsample", "sample", {OF_ACTION, GRADIENT}),
        # What prepares an array may store the result, and so says nothing of the batch.
        (TWO_METHODS, "(state))", "(state / 2))", {ROWS, OF_ACTION, GRADIENT, OTHERS}),
        (ONE_METHOD, "Categorical", "OneHotCategorical", {ROWS, OF_ACTION, GRADIENT, OTHERS}),
        # The features are left to another loss.
        (
            ONE_METHOD,
            "self.actor(x)",
            "self.actor[2](self.actor[:2](x).detach())",
            {ROWS, OF_ACTION, AS_ACTED, GRADIENT, OTHERS},
        ),
    ],
    ids=label,
)
def test_sound_agents_pass(tmp_path, source, old, new, passes):
    checks = checked(tmp_path, source, old, new)
    judged = {name: check.status for name, check in checks.items() if check.status != "skip"}
    assert judged == dict.fromkeys({"training-path", *passes}, "pass")


@pytest.mark.parametrize(
    ("source", "old", "new", "name", "words"),
    [
        (ONE_METHOD, "if action is None", "if True", OF_ACTION, "not that of the given action"),
        (ONE_METHOD, SCORE, f"{SCORE}.detach()", GRADIENT, "reaches no weight"),
        rare(
            ONE_METHOD, SCORE, "-nn.functional.cross_entropy(policy.logits, action)", ROWS, "batch"
        ),
        (
            ONE_METHOD,
            "self.actor(x)",
            "torch.from_numpy(self.actor(x).detach().numpy())",
            GRADIENT,
            "reaches no weight",
        ),
        (ONE_METHOD, SCORE, f"{SCORE}.sum()", ROWS, "one value for each row"),
        (ONE_METHOD, SCORE, "policy.log_prob(action[:, None])", ROWS, "[13, 13]"),
        rare(ONE_METHOD, SCORE, "policy.log_prob(action.flip(0))", OF_ACTION, "off by"),
        rare(ONE_METHOD, SCORE, f"{SCORE}.exp()", OF_ACTION, "not to 1"),
        rare(ONE_METHOD, SCORE, "policy.logits.max(-1).values", OF_ACTION, "the given action"),
        (ONE_METHOD, SCORE, f"{SCORE}[:, None]", OTHERS, "beside a log-probability"),
        (ONE_METHOD, "entropy()", "entropy().sum()", OTHERS, "their sum"),
        rare(ONE_METHOD, "policy.entropy()", "-policy.entropy()", OTHERS, "negative"),
        (ONE_METHOD, "critic(x)", "critic(x).T", OTHERS, "value of shape [1, 13]"),
        rare(ONE_METHOD, "critic(x)", "critic(x).detach()", OTHERS, "critic never learns"),
        (ONE_METHOD, "actor(x)", "actor(nn.functional.dropout(x, 0.2))", AS_ACTED, "dropout"),
        (GAUSSIAN, f"{SCORE}.sum(1)", SCORE, ROWS, "not summed"),
        rare(GAUSSIAN, f"{SCORE}.sum(1)", f"{SCORE}.mean(1)", OF_ACTION, "off by"),
        rare(GAUSSIAN, f"{SCORE}.sum(1)", f"-{SCORE}.sum(1)", OF_ACTION, "wrong sign"),
        (GAUSSIAN, "entropy().sum(1)", "entropy()", OTHERS, "not summed"),
        (GAUSSIAN, "Normal(mean,", "Normal(mean.detach(),", GRADIENT, "actor.2.weight"),
        rare(GAUSSIAN, "return action,", "return action.clamp(-1, 1),", AS_ACTED, "first ratio"),
        (GAUSSIAN, "return action,", "return action.tanh(),", SQUASH, "before that"),
        (TWO_METHODS, "actor(batch_obs)", "actor(batch_obs).mul(2)", AS_ACTED, "select_action"),
        rare(TWO_METHODS, "log_softmax(-1)", "log_softmax(0)", OF_ACTION, "not to 1"),
        (
            RECURRENT,
            "after = self.cell(x, hidden * masks)",
            "after = self.cell(x)",
            AS_ACTED,
            "act",
        ),
        (SAC, CORRECTION, "", SQUASH, "pins the actions"),
        rare(SAC, "- torch.log(1", "+ torch.log(1", OF_ACTION, "before its tanh"),
        (SAC, "1 - y**2", "1 - (2 * y)**2", OF_ACTION, "scale the action after"),
        (SAC, "rsample", "sample", GRADIENT, "rsample()"),
        (SAC, "sum(1, keepdim=True)", "sum()", ROWS, "over the batch"),
        rare(SAC, "sum(1, keepdim=True)", "sum(1).detach()", GRADIENT, "no gradient"),
        (DISTRIBUTION, " - (1 - action**2).log()", "", SQUASH, "pins the actions"),
        rare(KEEPS_ITS_DISTRIBUTION, "sum(dim=-1)", "sum(dim=0)", ROWS, "over the batch"),
    ],
    ids=label,
)
def test_a_planted_bug_is_named(tmp_path, source, old, new, name, words):
    check = checked(tmp_path, source, old, new)[name]
    assert check.status == "fail" and words in check.message


def test_what_cannot_be_called_does_not_pass(tmp_path):
    checks = checked(tmp_path, TWO_METHODS, "batch_acts):", "batch_acts, goal):")
    assert checks["training-path"].status == "skip" and "goal" in checks["training-path"].message
    assert checks[AS_ACTED].status == checks[GRADIENT].status == "skip"


def test_the_command_shows_findings_and_fails_on_a_sure_one(cli, tmp_path):
    file = file_of(tmp_path, ONE_METHOD, "self.actor(x)", "self.actor(x).softmax(-1)")
    shown = cli("check", f"{file}:Agent", "--act", 3, "--json", status=1).json
    assert [x["name"] for x in shown["checks"] if x["status"] == "fail"] == ["findings"]
    assert (
        shown["findings"] == cli("inspect", f"{file}:Agent", "--act", 3, "--json").json["findings"]
    )


@pytest.mark.parametrize(
    ("policy", "status"),
    [
        (lambda x: Categorical(probs=x.softmax(-1).softmax(-1)), "fail"),
        (lambda x: Categorical(probs=x.log_softmax(-1)), "fail"),
        (lambda x: Categorical(logits=x.sigmoid()), "fail"),
        (lambda x: Categorical(logits=10 * x.tanh()), "pass"),
    ],
)
def test_only_what_confines_the_policy_is_surely_a_bug(policy, status):
    torch.manual_seed(0)
    network = Calls(lambda x, net: policy(net(x)).sample(), nn.Linear(4, 3))
    checks, findings = examine(rlzoo.wrap(network, "4", "3"))
    assert (checks[-1].status, findings[0].code) == (status, "activation-on-logits")
