"""A NaN or an infinity is traced to the tensor that holds it, by every command."""

import math

import pytest
import safetensors.torch
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.checks.table import run_check
from rlzoo.analysis.findings.weights import spoilt_tensors
from rlzoo.analysis.forward import run_pass
from tests.support import Calls, plain, write

CPU = torch.device("cpu")


def one_pass(model, inputs=None):
    inputs = model.example_inputs() | (inputs or {})
    return run_pass(model, inputs, None, CPU, seed=0, deterministic=False)


def with_buffer(function, values):
    layer = nn.Linear(4, 2)
    layer.register_buffer("held", torch.tensor(values))
    return plain(Calls(lambda x, m: function(m(x), m.held), layer))


def spoilt(value):
    model = plain(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
    model.module[0].bias.data[1] = value
    return model


@pytest.mark.parametrize(
    ("model", "says"),
    [
        (spoilt(math.nan), "module.0.bias is NaN in 1 of its 4 values"),
        # The tanh keeps the outputs finite.
        (spoilt(math.inf), "module.0.bias is infinite"),
        (with_buffer(torch.mul, [1, math.inf]), "parts.0.held is infinite"),
        (with_buffer(torch.fmin, [1, math.nan]), "parts.0.held is NaN"),
    ],
)
def test_the_tensor_is_named(model, says):
    (finding,) = rlzoo.summarize(model).findings
    assert finding.code == "non-finite" and says in finding.message
    result, check = one_pass(model), run_check("finite", model)
    assert says in result.fault and result.action is None
    assert check.status == "fail" and says in check.message


@pytest.mark.parametrize(
    "model",
    [
        with_buffer(torch.minimum, [1, math.inf]),
        with_buffer(lambda x, mask: x + (x + mask).logsumexp(-1, True), [0, -math.inf]),
    ],
)
def test_a_bound_or_a_mask_is_no_fault(model):
    assert rlzoo.summarize(model).findings == [] and one_pass(model).fault is None
    assert run_check("finite", model).status == "pass"


def test_minus_infinity_is_a_fair_score_only_for_a_forbidden_action():
    class Masking(rlzoo.Model):
        def compute(self, inputs, state, reset):
            return {"logits": inputs["obs"][..., :2] + torch.tensor([0, -math.inf])}, {}

    model = Masking(*(getattr(spoilt(0), space) for space in ("obs_space", "act_space")))
    assert one_pass(model, {"action_mask": torch.tensor([[[True, False]]])}).action == [0]
    assert "logits" in one_pass(model, {"action_mask": torch.tensor([[[True, True]]])}).fault


def test_the_commands_on_a_file(tmp_path, cli):
    model = rlzoo.create_model("mlp", "4", "2")
    rlzoo.save(model, path := tmp_path / "net.safetensors")
    tensors = safetensors.torch.load_file(path)
    name = next(name for name, x in tensors.items() if name in model.state_dict() and x.dim() == 2)
    tensors[name][0, 0] = math.nan
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(tensors, path := tmp_path / "spoilt.safetensors", metadata)
    torch.save({name: tensors[name]}, bare := tmp_path / "bare.pt")
    for file in (path, bare):
        (finding,) = cli("inspect", file, "--json").json["findings"]
        assert finding["code"] == "non-finite" and finding["message"].startswith(name)
    assert "non-finite" in cli("inspect", bare).out
    assert name in cli("forward", path, status=1).err
    played = cli("forward", path, "--env", "CartPole-v1", "--steps", 3, "--json", status=1).json
    assert name in played["fault"] and played["action"] is None and "rollout" not in played
    assert name in cli("check", path, status=1).out


ROOTS = """
from torch import nn
class Net(nn.Linear):
    def __init__(self, obs, act, below=0.0):
        super().__init__(4, 2)
        self.below = below
    def forward(self, x):
        return super().forward((self.below - x.abs()).sqrt())
"""


def test_forward_fails_on_outputs_that_are_not_finite(tmp_path, cli):
    net = f"{write(tmp_path, 'roots.py', ROOTS)}:Net"
    assert (
        "values of logits are not finite" in cli("forward", net, "--env=CartPole-v1", status=1).err
    )


def test_odd_tensors_of_a_file_are_read_or_passed_over():
    tensors = {
        "eight bits": torch.tensor([1, math.nan]).to(torch.float8_e4m3fn),
        "expanded": torch.zeros(1).expand(10**6, 10**6),
        "sparse": torch.eye(2).to_sparse(),
        "count": torch.tensor(3),
    }
    ((_, message),) = spoilt_tensors(tensors)
    assert message.startswith("eight bits is NaN in 1 of its 2 values")
