"""Each check on a planted fault that it must catch."""

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.checks.table import PROPERTIES, run_check
from rlzoo.contract.ports import Port, by_name
from tests.support import Calls, plain, write


class Faulty(rlzoo.Model):
    """A sound recurrent model, with its arguments changed before the call or its results after."""

    def __init__(self, before=None, after=None, act="3"):
        inner = rlzoo.create_model("gru", "4", act, options={"core.size": 8}, seed=0)
        super().__init__(inner.obs_space, inner.act_space)
        self.inner, self.before, self.after = inner, before, after

    def initial_state(self, batch):
        return self.inner.initial_state(batch)

    def forward(self, inputs, state, reset):
        if self.before:
            inputs, state, reset = self.before(inputs, state, reset)
        outputs, state = self.inner(inputs, state, reset)
        return (self.after(self, outputs) if self.after else outputs), state


def on_obs(function):
    return Faulty(lambda x, s, r: (x | {"obs": function(x["obs"])}, s, r))


def keeping(model, outputs):
    model.last_value = outputs["value"].detach()
    return outputs


class OffByOne(Faulty):
    def distribution(self, outputs):
        dist = super().distribution(outputs)
        dist.to_action = lambda sample: sample + 1
        return dist


def declaring(**shapes):
    class Declaring(Faulty):
        output_ports = by_name(Port(name, "output", shape) for name, shape in shapes.items())

    return Declaring()


def over_the_largest(obs):
    return plain(Calls(lambda x, m: m(x / x.abs().max()), nn.Linear(5, 2)), obs)


def spoiling_backward(x, layer):
    return layer(x).exp().add_(1)


def huge(module):
    for parameter in module.parameters():
        parameter.data *= 100
    return module


FAULTS = [
    ("shapes", Faulty(after=lambda _, o: o | {"info": 3}), "info is int"),
    ("shapes", Faulty(after=lambda _, o: o | {"value": o["value"].squeeze()}), "4 x 1 steps"),
    ("shapes", declaring(features=(9,), logits=(3,), value=()), "should be (4, 6, 9)"),
    ("shapes", declaring(features=(128,), logits=(3,)), "value is returned"),
    ("shapes", declaring(features=(128,), logits=(3,), value=(), q=(3,)), "q is absent"),
    *[
        ("independent-rows", over_the_largest(f"Box({bounds}, (5,), {dtype})"), "differs by")
        for bounds, dtype in [
            ("9000, 11000", "float32"),
            ("0, 11000", "float64"),
            ("20000, inf", "float32"),
            ("-inf, -20000", "float32"),
            ("9000, 11000", "int32"),
        ]
    ],
    ("gradients", plain(Calls(spoiling_backward, nn.Linear(4, 2))), "backward pass raised"),
    ("shapes", Faulty(after=lambda _, o: o | {"value": o["value"][..., None]}), "(4, 6, 1)"),
    ("finite", plain(Calls(lambda x, m: m(x.exp()), nn.Linear(4, 2))), "at the upper bounds"),
    (
        "finite",
        plain(Calls(lambda x, m: m(x / x.norm(dim=-1, keepdim=True)), nn.Linear(4, 2))),
        "at zero",
    ),
    ("repeatable", on_obs(lambda x: nn.functional.dropout(x)), "differs by"),
    ("inputs-unchanged", plain(Calls(lambda x, m: m(x.div_(2)), nn.Linear(4, 2))), "obs differs"),
    ("inputs-unchanged", Faulty(lambda x, s, r: (x, {"h": s["h"].mul_(0.5)}, r)), "given state"),
    ("module-unchanged", Faulty(after=keeping), "last_value"),
    ("module-unchanged", plain(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))), "train mode"),
    ("independent-rows", on_obs(lambda x: x - x.mean(0)), "the other"),
    ("independent-rows", Faulty(after=lambda _, o: o | {"value": o["value"].squeeze()}), "alone"),
    ("independent-rows", on_obs(lambda x: x.cumsum(0)), "in batch element 3 when only the others"),
    ("independent-rows", on_obs(lambda x: x.flip(0).cumsum(0).flip(0)), "in batch element 0"),
    ("gradients", plain(Calls(lambda x, m=nn.Linear(4, 2): m(x))), "10 values"),  # noqa: B008
    ("causal", on_obs(lambda x: x + x.mean(1, keepdim=True)), "only steps from"),
    ("sequence-equals-steps", Faulty(lambda x, s, r: (x, {"h": s["h"] * 0}, r)), "step 1"),
    ("reset", Faulty(lambda x, s, r: (x, s, None)), "fresh start"),
    (
        "reset",
        Faulty(lambda x, s, r: (x, s, None if r is None else r.any(0).expand_as(r))),
        "the other",
    ),
    (
        "gradients",
        plain(Calls(lambda x, a, b: b(a(x).tanh().detach()), nn.Linear(4, 4), nn.Linear(4, 2))),
        "parts.0.weight",
    ),
    (
        "gradients",
        plain(Calls(lambda x, a, b: b(a(x).round()), nn.Linear(4, 4), nn.Linear(4, 2))),
        "20 parameters",
    ),
    ("actions-in-space", OffByOne(), "outside the space"),
    ("masks", Faulty(lambda x, s, r: ({"obs": x["obs"]}, s, r)), "action_mask"),
    ("not-saturated", plain(huge(nn.Linear(4, 2))), "entropy"),
    ("not-saturated", plain(huge(nn.Linear(4, 2)), act="box:2"), "stuck at a bound"),
    pytest.param(
        "cuda-agrees", on_obs(lambda x: x + x.is_cuda), "between CUDA", marks=pytest.mark.cuda
    ),
]


@pytest.mark.parametrize(("name", "model", "says"), FAULTS)
def test_planted_faults(name, model, says):
    check = run_check(name, model)
    assert check.status == "fail" and says in check.message


def test_failures_raise_one_error_that_lists_them():
    model = on_obs(lambda x: x + x.mean(1, keepdim=True))
    with pytest.raises(AssertionError, match=r"(?s)causal: .*sequence-equals-steps: "):
        rlzoo.check_model(model)


def test_sound_models_pass_and_are_left_alone():
    zero_start = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2))
    nn.init.zeros_(zero_start[-1].weight)
    for model in (Faulty(), Faulty(act="box:2"), plain(zero_start)):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        checks = rlzoo.check_model(model)
        assert all(check.message for check in checks) and model.training
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert {check.name: check.status for check in checks}["reset"] == "skip"


class LearnedStart(Faulty):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(1, 1, 8))

    def initial_state(self, batch):
        return {"h": self.first.expand(batch, 1, 8)}


def test_a_learned_first_state_counts_as_used():
    summary = rlzoo.summarize(LearnedStart())
    assert summary.findings == [] and summary.params.inference == summary.params.total - 129
    assert run_check("gradients", LearnedStart()).status == "pass"


@pytest.mark.parametrize(
    ("name", "obs"),
    [
        ("mlp", "Box(0, 11000, (5,), float32)"),
        ("mlp", "Box(-1e10, 1e10, (5,), float32)"),
        ("lstm", "Box(-1e6, 1e6, (5,), float32)"),
        ("sac", "Box(0, 1000000000, (5,), int64)"),
    ],
)
def test_wide_spaces_do_not_fail_sound_models(name, obs):
    model = rlzoo.create_model(name, obs, seed=0)
    assert "fail" not in {check.status for check in rlzoo.check_model(model)}
    assert rlzoo.summarize(model).findings == []


def test_rounding_is_told_from_a_leak():
    def cancelling(x, layer):
        # Equal on paper, whatever the batch.
        return layer((x + 1e5 * len(x)) - 1e5 * len(x))

    check = run_check("independent-rows", plain(Calls(cancelling, nn.Linear(4, 2))))
    assert check.status == "pass" and "float64" in check.message


def test_only_the_models_own_errors_are_blamed_on_it(monkeypatch):
    raising = run_check("causal", on_obs(lambda x: x.view(5)))
    assert raising.status == "fail" and "the model raised" in raising.message
    monkeypatch.setitem(PROPERTIES, "causal", len)
    ours = run_check("causal", Faulty())
    assert ours.status == "skip" and "rlzoo could not run it" in ours.message


def test_the_command_says_what_was_assumed(tmp_path, cli):
    code = """
import rlzoo
def net(obs, act):
    model = rlzoo.create_model("mlp", obs, act)
    model.assumptions = ("The observations are taken as raw.",)
    return model
"""
    assert "taken as raw" in cli("check", f"{write(tmp_path, 'net.py', code)}:net").err
