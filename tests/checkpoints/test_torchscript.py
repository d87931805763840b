"""TorchScript files, against what torch computes from them."""

import importlib
import random
import zipfile
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.errors import RlzooError
from tests.checkpoints.frameworks.holding import counted, hold, shake_statistics, steps
from tests.oracles import oracle
from tests.support import count, shaken

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(folder, module):
    scripted = module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module)
    scripted.save(folder / "policy.pt")
    return folder / "policy.pt"


def rewritten(path, old, new):
    """The file with a change to its code."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old.encode() in data for name, data in members.items() if name.endswith(".py"))
    with zipfile.ZipFile(changed := path.with_name("changed.pt"), "w") as archive:
        for name, data in members.items():
            is_code = name.endswith(".py")
            archive.writestr(name, data.replace(old.encode(), new.encode()) if is_code else data)
    return changed


def mlp(*middle, inputs=5):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Linear(8, 3))


def test_a_scripted_policy_works_in_every_command_without_torch_jit(cli, tmp_path, monkeypatch):
    path = saved(tmp_path, nn.Sequential(nn.Linear(45, 32), nn.ELU(), nn.Linear(32, 12)))
    monkeypatch.delattr(torch.jit, "load")
    shown = cli("inspect", path, "--json").json
    assert (shown["params"]["total"], shown["macs"]["total"]) == (1868, 45 * 32 + 32 * 12)
    assert shown["act"] == "Box(-inf, inf, (12,), float32)"
    assert "0 fail" in cli("check", path).out
    cli("export", path, "-o", tmp_path / "policy.safetensors")
    assert count(rlzoo.load(tmp_path / "policy.safetensors")) == 1868


SEQUENTIALS = {
    "elu": lambda: mlp(nn.ELU(0.3), nn.Linear(8, 8), nn.ELU(0.3)),
    "two activations": lambda: mlp(nn.ReLU(True), nn.Linear(8, 8, False), nn.LeakyReLU(0.2)),
    "gelu": lambda: mlp(nn.GELU("tanh"), nn.Dropout(), nn.Identity()),
    "norm": lambda: mlp(nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU()),
    "norm after": lambda: mlp(nn.Softplus(2), nn.LayerNorm(8)),
    "nested": lambda: nn.Sequential(nn.Flatten(), mlp(nn.ReLU6()), nn.Tanh()),
    "linear": lambda: nn.Linear(5, 3),
}
WAYS = {
    "scripted": torch.jit.script,
    "traced": lambda module: torch.jit.trace(module, torch.zeros(1, 5)),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),
}


@pytest.mark.parametrize(
    ("name", "way"), [*product(SEQUENTIALS, ("scripted", "traced")), ("norm", "frozen")]
)
def test_plain_sequentials(cli, tmp_path, name, way):
    module = shaken(SEQUENTIALS[name]()).eval()
    path = saved(tmp_path, WAYS[way](module))
    hold(rlzoo.load(path), steps(5), module)
    assert counted(cli, path) == count(module)


@pytest.mark.parametrize("traced", [False, True])
def test_convs_and_choices(cli, tmp_path, traced):
    convs = [nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    module = nn.Sequential(*convs, mlp(nn.ReLU(), inputs=64), nn.Softmax(-1)).eval()
    path = saved(tmp_path, torch.jit.trace(module, torch.zeros(1, 2, 8, 8)) if traced else module)
    assert counted(cli, path) == count(module)
    hold(rlzoo.load(path, "Box(-99, 99, (2, 8, 8))"), steps(2, 8, 8), lambda x: module(x).argmax(1))
    pixels = "Box(0, 255, (2, 8, 8), uint8)"
    with pytest.raises(RlzooError, match=r"--set encoder\.scale=0\.0039"):
        rlzoo.load(path, pixels)
    model = rlzoo.load(path, pixels, options={"encoder.scale": 1 / 255})
    x = model.example_inputs(4, 1)
    torch.testing.assert_close(model(x)[0]["logits"][:, 0].softmax(1), module(x["obs"][:, 0] / 255))
    path = saved(tmp_path, nn.Sequential(*convs[:2], nn.Linear(4, 3)))
    assert "no Flatten" in cli("inspect", path, "--json").json["obstacle"]


def test_the_action_space_says_what_the_outputs_are(tmp_path):
    module = mlp(nn.Tanh())
    path = saved(tmp_path, module)
    hold(rlzoo.load(path, None, "3"), steps(5), lambda x: module(x).argmax(1))
    hold(rlzoo.load(path, None, "Box(0, 0.1, (3,))"), steps(5), lambda x: module(x).clamp(0, 0.1))
    path = saved(tmp_path, module.append(nn.Tanh()))
    with pytest.raises(RlzooError, match=r"--set head\.rescale=true or"):
        rlzoo.load(path, None, "Box(0, 4, (3,))")
    model = rlzoo.load(path, None, "Box(0, 4, (3,))", options={"head.rescale": True})
    hold(model, steps(5), lambda x: 2 + 2 * module(x))


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps = 0.05
        self.register_buffer("_mean", torch.randn(1, 5))
        self.register_buffer("_std", torch.rand(1, 5))

    def forward(self, x):
        if self.training:
            self._mean += x.mean(0)
        return (x - self._mean) / (self._std + self.eps)


class Remembering(nn.Module):
    """Laid out as the recurrent exports of Isaac Lab and, with no normaliser, legged_gym."""

    def __init__(self, normalizer):
        super().__init__()
        self.actor, self.rnn, self.normalizer = (
            mlp(nn.ELU(), inputs=6),
            nn.LSTM(5, 6, 2),
            normalizer,
        )
        self.register_buffer("hidden_state", torch.zeros(2, 1, 6))
        self.register_buffer("cell_state", torch.zeros(2, 1, 6))

    def forward(self, x):
        state = (self.hidden_state, self.cell_state)
        out, (h, c) = self.rnn(self.normalizer(x).unsqueeze(0), state)
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.actor(out.squeeze(0))


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp("script"), shaken(Remembering(Normaliser())))


def test_a_recurrent_export_saved_in_train_mode(cli, remembering):
    module = torch.jit.load(remembering).eval()
    assert counted(cli, remembering) == count(module)
    hold(rlzoo.load(remembering), steps(5, batch=1), module)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (
            "return torch.linear(input, weight, bias)",
            "return torch.linear(-input, weight)",
            "-input",
        ),
        ("torch.squeeze(out, 0)", "torch.mul(torch.squeeze(out, 0), 2)", "applies mul"),
        ("torch.squeeze(out, 0)", "torch.tanh(torch.squeeze(out, 0))", "applies tanh"),
        ("torch.elu(input, alpha)", "torch.sin(input)", "applies sin"),
        ("torch.add(_std, eps)", "torch.sqrt(torch.add(_std, eps))", "another formula"),
        ("torch.sub(x, _mean", "torch.sub(torch.clamp(x, -5, 5), _mean", "applies clamp"),
        ("), c)", "), h)", "carry its hidden state"),
        ("rnn = self.rnn", "rnn = self.rnn; _9 = torch.mul_(x, 2)", "also calls mul_"),
        ("rnn = self.rnn", "rnn = self.rnn; _9 = (self).forward(x, )", "too deeply"),
        ("rnn = self.rnn", "rnn = __import__('os').getcwd()", "calls __import__"),
        ("torch.lstm(input0", "torch.lstm(torch.neg(input0)", "LSTM"),
        ("rnn = self.rnn", f"rnn = {'(' * 9999}", "cannot be read"),
        ("rnn = self.rnn", f"rnn = self{'.rnn' * 2000}", "its code"),
    ],
    ids=lambda text: text[:20],
)
def test_any_other_code_is_only_listed_and_counted(cli, remembering, old, new, named):
    path = rewritten(remembering, old, new)
    shown = cli("inspect", path, "--json").json
    assert shown["params"]["total"] == count(Remembering(Normaliser()))
    assert named in shown["obstacle"]
    with pytest.raises(RlzooError, match="cannot be rebuilt"):
        rlzoo.load(path)


def test_hooks_batch_norms_and_quantised_layers_are_counted(cli, tmp_path):
    def double(module, given: tuple[torch.Tensor], result):
        return 2 * result

    hooked, normed, plain = mlp(nn.ELU()), mlp(nn.BatchNorm1d(8)), mlp(nn.ELU())
    hooked.register_forward_hook(double)
    packed = torch.ao.quantization.quantize_dynamic(plain)
    for module, source in ((hooked, hooked), (normed, normed), (packed, plain)):
        shown = cli("inspect", saved(tmp_path, module), "--json").json
        assert (shown["params"]["total"], bool(shown["obstacle"])) == (count(source), True)


@pytest.fixture(scope="module")
def rsl_rl():
    with oracle("robotics_needs"), oracle("rsl_rl_6"):
        yield [importlib.import_module(f"rsl_rl.{name}") for name in ("models", "modules")]


@pytest.mark.parametrize(
    ("rnn", "head", "settings"),
    [
        (None, "Gaussian", {}),
        ("gru", "HeteroscedasticGaussian", {}),
        ("lstm", "Beta", {"action_range": (-2.0, 3.0)}),
        (None, "SquashedGaussian", {"action_range": ([-1, 0, 1], [2, 5, 3])}),
    ],
)
def test_rsl_rls_own_exports(cli, tmp_path, rsl_rl, rnn, head, settings):
    models, modules = rsl_rl
    memory = {"rnn_type": rnn, "rnn_hidden_dim": 6} if rnn else {}
    actor = (models.RNNModel if rnn else models.MLPModel)(
        *({"policy": torch.zeros(1, 5)}, {"actor": ["policy"]}, "actor", 3),
        hidden_dims=(8, 9),
        obs_normalization=True,
        distribution_cfg=settings | {"class_name": getattr(modules, f"{head}Distribution")},
        **memory,
    )
    shake_statistics(shaken(actor))
    export = actor.eval().as_jit()
    path = saved(tmp_path, export)
    model = rlzoo.load(path)
    assert counted(cli, path) == count(model) == count(export)
    hold(model, steps(5, batch=1), torch.jit.load(path))


def test_a_damaged_file_opens_or_is_refused_in_words(remembering, tmp_path):
    with zipfile.ZipFile(remembering) as archive:
        members = {n: archive.read(n) for n in archive.namelist() if "debug" not in n}
    texts = [name for name in members if name.endswith((".py", ".pkl"))]
    rng, path, opened = random.Random(0), tmp_path / "damaged.pt", 0
    for _ in range(60):
        data = bytearray(members[name := rng.choice(texts)])
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 9, len(data)])] = [rng.choice(data)]
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in (members | {name: bytes(data)}).items():
                archive.writestr(member, content)
        with suppress(RlzooError):
            model = rlzoo.load(path)
            opened += np.shape(model(model.example_inputs())[0]["mean"]) == (1, 1, 3)
    assert 0 < opened < 40
    path.write_bytes(remembering.read_bytes()[:-99])
    with pytest.raises(RlzooError, match="cut short"):
        rlzoo.load(path)


@pytest.mark.exhaustive
def test_rlzoos_own_export_says_why_it_cannot_be_compared(cli, tmp_path):
    model = ("mlp", "--obs", "4", "--act", "2")
    cli("export", *model, "-o", path := tmp_path / "own.pt")
    failure = cli(
        "diff", model[0], path, *model[1:], "--fail-above", "1", status=1, columns=400
    ).err
    assert "cannot read back the TorchScript that it exports" in failure and ".onnx" in failure
