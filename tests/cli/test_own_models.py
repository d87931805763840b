"""Users' factories, through every command."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from tests.support import ROOT, Calls, close, plain, write

EXAMPLES = [
    ("examples/plain.py:Agent", "--set", "hidden=8"),
    ("examples.recurrent:Elman", "--set", "size=8"),
    (
        "mlp-lstm",
        "--obs",
        "8x8x3",
        "--set",
        "encoder.kind=examples/encoder.py:Patches",
        "--set",
        "encoder.width=8",
    ),
]


@pytest.mark.parametrize("model", EXAMPLES, ids=lambda model: model[0])
def test_the_examples_work_in_every_command(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli("inspect", *model, "--json").json["findings"] == []
    assert cli("forward", *model, "--json").json["action"] in ([0], [1])
    assert "fail" not in {
        check["status"] for check in cli("check", *model, "--json").json["checks"]
    }
    results = cli("bench", *model, "--batch", 2, "--threads", 1, "--seconds", 0.01, "--json").json[
        "results"
    ]
    assert {result["status"] for result in results} == {"ok"}
    for suffix in ("onnx", "pt2", "safetensors"):
        assert cli("export", *model, "-o", tmp_path / f"a.{suffix}", "--json").json["bytes"]


NET = """from torch import nn
from helper_beside import WIDTH
from . import helper_beside

def make(obs, act, body=None, fail=False):
    print("chatter")
    if fail:
        raise KeyError("planted")
    return nn.Sequential(nn.Linear(obs.shape[0], body["width"] if body else WIDTH))

class Late(nn.Linear):
    def __init__(self, obs, act):
        super().__init__(9, 2)
    def forward(self, x):
        return super().forward(x)
"""


@pytest.fixture
def net(tmp_path):
    write(tmp_path, "my nets/helper_beside.py", "WIDTH = 2")
    return write(tmp_path, "my nets/net.py", NET)


def test_neighbours_nested_options_and_entries(cli, net):
    assert (
        cli("inspect", f"{net}:make", "--set", "body.width=7", "--json").json["params"]["total"]
        == 35
    )
    config = write(
        net.parent,
        "zoo.toml",
        '[models.mine]\nfactory = "net.py:make"\nobs = 9\noptions.body.width = 3',
    )
    assert cli("inspect", "mine", "--config", config, "--json").json["params"]["total"] == 30
    assert [option["key"] for option in cli("info", f"{net}:make", "--json").json["options"]] == [
        "body",
        "fail",
    ]


def test_errors_show_the_users_line(cli, net):
    assert (
        "net.py, line 8: KeyError"
        in cli("inspect", f"{net}:make", "--set", "fail=true", status=2).err
    )
    late = cli("check", f"{net}:Late", status=2).err
    assert "net.py, line 15" in late and "site-packages" not in late
    assert "Did you mean make" in cli("inspect", f"{net}:mkae", status=2).err
    assert "Did you mean body" in cli("inspect", f"{net}:make", "--set", "bdy=1", status=2).err
    assert (
        "cannot act"
        in cli("export", f"{net}:make", "--act", 5, "-o", net.with_suffix(".pt2"), status=2).err
    )
    assert (
        "line 1: SyntaxError"
        in cli("inspect", f"{write(net.parent, 'bad.py', 'def (')}:f", status=2).err
    )


def test_a_failed_check_exits_with_1(cli, tmp_path):
    code = "from torch import nn\ndef net(o, a):\n"
    code += "    return nn.Sequential(nn.Linear(4, 2), nn.Softmax(0))"
    assert (
        "fail  independent-rows"
        in cli("check", f"{write(tmp_path, 'a.py', code)}:net", status=1).out
    )


@dataclass
class Returned:
    value: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("function", "act", "wanted"),
    [
        (lambda x: x[:, :3], "3", {"logits": slice(0, 3)}),
        (lambda x: (x[:, 3], x[:, :3]), "3", {"logits": slice(0, 3), "value": 3}),
        (lambda x: {"v": x[:, 3:], "q_values": x[:, :3]}, "3", {"q": slice(0, 3), "value": 3}),
        (lambda x: x, "box:2", {"mean": slice(0, 2), "log_std": slice(2, 4)}),
        (
            lambda x: (x[:, :1], x[:, 1:2], x[:, 2:3]),
            "box:1",
            {"mean": slice(0, 1), "log_std": slice(1, 2), "value": 2},
        ),
        (lambda x: (x[:, :1], x[:, 1:2]), "box:1", {"mean": slice(0, 1), "value": 1}),
        (
            lambda x: torch.distributions.Normal(x[:, :2], x[:, 2:].exp()),
            "box:2",
            {"mean": slice(0, 2), "log_std": slice(2, 4)},
        ),
        (
            lambda x: {"mu": x[:, :2], "std": x[:, 2:].exp()},
            "box:2",
            {"mean": slice(0, 2), "log_std": slice(2, 4)},
        ),
        (lambda x: {"probs": x[:, :3].exp()}, "3", {"logits": slice(0, 3)}),
        (lambda x: Returned(x[:, 3], x[:, :3]), "3", {"logits": slice(0, 3), "value": 3}),
        (lambda x: (x[:, :2], x.sum()), "box:2", {"mean": slice(0, 2)}),
        (lambda x: x, "3", {"features": slice(0, 4)}),
    ],
)
def test_how_outputs_are_read(function, act, wanted):
    model = plain(Calls(function), act=act)
    inputs = model.example_inputs(2, 3)
    close(model(inputs)[0], {name: inputs["obs"][..., where] for name, where in wanted.items()})
    assert rlzoo.summarize(model).macs.total == 0


def test_dict_observations_arrive_as_a_dict():
    module = Calls(
        lambda x, e, m: m(torch.cat([x["a"], e(x["b"][0])], -1)),
        nn.Embedding(3, 2),
        nn.Linear(6, 2),
    )
    assert rlzoo.summarize(plain(module, "Dict(a=4, b=Tuple(discrete:3))")).macs.total == 12


def test_a_guess_between_outputs_of_one_shape_is_noted():
    model = plain(Calls(lambda x: (x[:, :1], x[:, 1:2])), act="box:1")
    assert "[0] policy, [1] value" in model.assumptions[0]


def test_distributions_and_transformers_export(tmp_path):
    def policy(x, attention, layer):
        return torch.distributions.Categorical(logits=layer(attention(x).mean(1)))

    attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = plain(Calls(policy, attention, nn.Linear(8, 2)), "box:3x8")
    torch.distributions.Distribution.set_default_validate_args(True)
    assert rlzoo.export(model, tmp_path / "a.onnx").max_error < 1e-4
    assert torch.distributions.Distribution._validate_args


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_whose_code_is_built_differently_is_refused(tmp_path, dtype):
    code = """import torch
class Net(torch.nn.Linear):
    def __init__(self, obs, act):
        super().__init__(4, 2)
        self.loose = torch.randn(4)
    def forward(self, x):
        return super().forward(x * self.loose)
"""
    factory = f"{write(tmp_path, 'loose.py', code)}:Net"
    rlzoo.save(rlzoo.create_model(factory, seed=5), tmp_path / "a.safetensors", dtype=dtype)
    with pytest.raises(rlzoo.RlzooError, match="state dict lacks"):
        rlzoo.load(tmp_path / "a.safetensors", factory=factory)
    model = rlzoo.create_model(factory, seed=0)
    rlzoo.save(model, tmp_path / "a.safetensors", dtype=dtype)
    loaded = rlzoo.load(tmp_path / "a.safetensors", factory=factory)
    close(loaded.module.weight, model.module.weight.to(getattr(torch, dtype)).float())


USUAL = """import numpy as np, torch
from torch import nn

def linear(obs, act):
    return nn.Linear(np.prod(obs.shape), act.n)

def compiled(obs, act):
    return torch.compile(linear(obs, act))

class Made(nn.Module):
    def __init__(self, obs, act, how):
        super().__init__()
        self.weight = nn.Parameter(getattr(torch, how)(act.n, 4))
    def forward(self, x):
        return x @ self.weight.T

class Huge(nn.Sequential):
    def __init__(self, obs, act, host=False):
        super().__init__(nn.Linear(4, 10**6), nn.ReLU(), nn.Linear(10**6, 10**6))
        self.host = host
    def forward(self, x):
        x = x * x.max().item() if self.host else x
        return torch.distributions.Categorical(logits=super().forward(x)[:, :2])
"""


@pytest.mark.parametrize(
    ("arguments", "params"),
    [
        (["linear"], 10),
        (["compiled"], 10),
        *[(["Made", f"--set=how={how}"], 8) for how in ("zeros", "ones", "rand", "randn")],
        (["Huge"], 10**12 + 6 * 10**6),
    ],
)
def test_factories_as_people_write_them(cli, tmp_path, arguments, params):
    name, *flags = arguments
    factory = f"{write(tmp_path, 'usual.py', USUAL)}:{name}"
    shown = cli("inspect", factory, *flags, "--env", "CartPole-v1", "--json").json
    assert shown["params"]["total"] == params


def test_a_huge_model_says_why_it_fails_on_the_meta_device(cli, tmp_path):
    factory = f"{write(tmp_path, 'usual.py', USUAL)}:Huge"
    assert "usual.py, line 22" in cli("inspect", factory, "--set=host=true", status=2).err


@pytest.mark.parametrize("width", range(1, 10))
@pytest.mark.parametrize("shape", [(None,), (1, None)])
def test_a_free_log_std_is_read_for_any_number_of_actions(width, shape):
    log_std = torch.randn([size or width for size in shape])
    model = plain(Calls(lambda x: (x[:, :width], log_std, x[:, -1])), "12", f"box:{width}")
    obs = torch.randn(2, 3, 12)
    wanted = {"mean": obs[..., :width], "log_std": log_std.expand(2, 3, width)}
    close(model({"obs": obs})[0], wanted | {"value": obs[..., -1]})


def test_one_named_log_std_serves_every_action():
    model = plain(Calls(lambda x: {"mean": x[:, :2], "std": torch.tensor(2.0)}), act="box:2")
    close(model(model.example_inputs(2, 3))[0]["log_std"].exp(), torch.full((2, 3, 2), 2.0))


def test_a_categorical_for_each_entry():
    def policy(x):
        return [torch.distributions.Categorical(logits=part) for part in x.split([2, 3], -1)]

    actor = rlzoo.Actor(plain(Calls(policy), "5", "multidiscrete:2,3"), deterministic=True)
    assert actor(np.float32([[0, 1, 0, 0, 1]])).tolist() == [[1, 2]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_works_after_training(tmp_path):
    model = plain(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 2))), act="box:2")
    obs = torch.rand(1, 1, 4) / 10
    model({"obs": obs})[0]["mean"].sum().backward()
    actor = rlzoo.Actor(model, backend="eager", deterministic=True)
    torch.optim.SGD(model.parameters(), 0.1).step()
    wanted = model({"obs": obs})[0]["mean"][0].detach().clamp(-1, 1)
    actor.load_weights(model)
    close(torch.from_numpy(actor(obs[0].numpy())), wanted)
    rlzoo.save(model, tmp_path / "a.safetensors", dtype="float16")
    rlzoo.check_model(model)


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_load_weights_takes_every_buffer_and_warns_of_the_rest(backend):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.full((2,), 0.125), persistent=False)
            self.loose = torch.ones(2)

        def forward(self, x):
            return (x + self.shift) * self.loose

    model = plain(Shifted(), "2", "box:2")
    actor = rlzoo.Actor(model, backend=backend, deterministic=True)
    model.module.shift += 0.125
    actor.load_weights(model)
    assert actor(np.zeros((1, 2), np.float32)).tolist() == [[0.25, 0.25]]
    model.module.loose += 1
    with pytest.warns(UserWarning, match="module.loose"):
        actor.load_weights(model)


def test_a_compiled_part_is_counted_and_checked():
    model = plain(nn.Sequential(torch.compile(nn.Sequential(nn.Linear(4, 2)))))
    assert rlzoo.summarize(model).macs.total == 8
    rlzoo.check_model(model)


BROKEN = """import torch, rlzoo
class Net(rlzoo.Model):
    def __init__(self, obs, act, fault):
        super().__init__(obs, act)
        self.fault = fault
    def initial_state(self, batch):
        return {"h": torch.zeros(1, batch, 3)} if self.fault == "state" else {}
    def forward(self, inputs, state, reset):
        x = inputs["obs"]
        extra = {"std": x[..., :1]} if self.fault == "std" else {}
        value = x[..., 0].squeeze() if self.fault == "squeeze" else x[..., 0]
        return {"mean": x[..., :1], "value": value, **extra}, state
"""


@pytest.mark.parametrize(
    ("fault", "says"), [("state", "must come first"), ("squeeze", "value as"), ("std", "log_std")]
)
def test_usual_breaches_of_the_contract_are_named(tmp_path, fault, says):
    factory = f"{write(tmp_path, 'broken.py', BROKEN)}:Net"
    with pytest.raises(rlzoo.RlzooError, match=says):
        model = rlzoo.create_model(factory, "4", "box:1", options={"fault": fault})
        rlzoo.Actor(model, backend="eager")(np.zeros((1, 4), np.float32))
