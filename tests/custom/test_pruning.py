"""Only what the named class depends on runs, and what training would have changed is asked."""

import runpy
import sys
from textwrap import dedent
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import rlzoo
from rlzoo.custom.importing.reference import import_factory

HEAD = "import copy, os, shutil, sys, torch, witness\nfrom torch import nn\n"
NET = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
"""
TRAINING = """
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(3):
    witness.ran.append("loop")
    net(torch.ones(4)).sum().backward()
    optimizer.step()
torch.save(net.state_dict(), "model.pt")
def make():
    return net
"""
SPACES = ("--obs", "4", "--act", "Box(-9, 9, (2,))")
OBS = [0.1, 0.5, -0.1, 0.3]


@pytest.fixture(autouse=True)
def witness(monkeypatch):
    """A library that records its calls, which the guard would not show."""
    module = ModuleType("witness")
    module.ran = []
    module.call = lambda *given, **named: module.ran.append("call")
    monkeypatch.setitem(sys.modules, "witness", module)
    return module.ran


@pytest.fixture
def weights(tmp_path):
    layer = nn.Linear(4, 2)
    torch.save(layer.state_dict(), tmp_path / "trained.pt")
    return tmp_path / "trained.pt", layer(torch.tensor(OBS)).detach().numpy()


def mean(cli, *arguments):
    return np.ravel(
        cli("forward", *arguments, *SPACES, "--data", str(OBS), "--json").json["values"]["mean"]
    )


@pytest.mark.parametrize("file", ["train.py", "helpers.py"])
@pytest.mark.parametrize(
    "work",
    [
        "witness.call()",
        "result = witness.call(SIZES, Net)",
        "if os.path.exists('model.pt'):\n    os.remove('model.pt')",
        "log = open('log.csv', 'w')",
        "shutil.copy('model.pt', 'best.pt')",
        "with open('log.csv', 'w') as f:\n    f.write(str(SIZES))",
        "def tidy(sizes):\n    witness.call(sizes['out'])\ntidy(SIZES)",
        "class Unused:\n    log = witness.call()",
        "def unused(x=witness.call()): pass",
        "[witness.call() for size in SIZES]",
        "while True:\n    witness.call()",
        "try:\n    import json\n    witness.call()\nfinally:\n    witness.call()",
        "while True:\n    SIZES.update(seen=witness.call())",
        "def main():\n    os.environ['GPUS'] = '0'\n    witness.call()\nmain()",
        "WIDTH = witness.call()",
        "sys.exit(witness.call())",
        TRAINING + "torch.onnx.export(net, (torch.ones(4),), 'best.pt')",
    ],
)
def test_what_the_class_does_not_need_never_runs(project, witness, capsys, file, work):
    top = "import json\nwith open('sizes.json') as f:\n    WIDTH = json.load(f)\n"
    net = "SIZES = {'out': WIDTH}\n" + NET.replace("2)", "SIZES['out'])")
    project.write("3", file="sizes.json")
    project.write("from helpers import *")
    project.write(HEAD, top, net, work, file=file)
    before = project.files()
    assert import_factory("train.py:Net")().out_features == 3
    assert not witness and project.files() == before and "would" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "code",
    [
        "V = []\nfor n in range(3):\n    V.append(2**n)",
        "V, n = [], 1\nwhile n < 9:\n    V += [n]\n    n *= 2",
        "V = {'a': {}}\ninner = V['a']\ninner['b'] = 2",
        "V = [[1], [2]]\nfor row in V:\n    row.append(0)",
        "V = [[1], [2]]\n[row.append(0) for row in V]",
        "V = [1, 2, 3]\nlast = V.pop()",
        "V = {}\ndef fill(into, n):\n    into['n'] = n\nfill(n=2, into=V)",
        "V = {}\ndef settings():\n    return V\nsettings()['n'] = 2",
        "V = 1\ndef widen():\n    global V\n    V = 2\nwiden()",
        "class C:\n    n = 1\n    @classmethod\n    def tune(cls): cls.n = 2\nC.tune()\nV = C.n",
        "class C:\n    def tune(self): self.n = 2\nc = C()\nc.tune()\nV = vars(c)",
        "class C: pass\nc = C()\nfor k in 'ab':\n    setattr(c, k, 1)\nV = vars(c)",
        "V = {}\ndef named(n):\n    def add(f): V[n] = f.__name__\n    return add\n"
        "@named(1)\ndef f(): 0",
        "V = []\nclass A:\n    def __init_subclass__(cls): V.append(cls.__name__)\n"
        "class B(A): pass",
        "class A: pass\nclass B(A):\n    n = len('ab')\nV = [c.n for c in A.__subclasses__()]",
        "def gpus():\n    os.environ['PRUNING'] = '2'\ngpus()\nV = os.environ.pop('PRUNING')",
        "V = 1\nglobals().update(V=2)",
        "A = abs(-2)\nV = globals()['A']",
        "os.environ['PRUNING_TEST'] = '2'\nV = os.environ.pop('PRUNING_TEST', 1)",
        "V = 1\ntry:\n    open('absent')\n    import json\nexcept OSError:\n    V = 2",
        "x = torch.ones(2)\nnn.init.constant_(x, 3)\nx.mul_(2)\nV = x.tolist()",
        "a = nn.Linear(1, 1)\nfor p in a.parameters():\n    p.data.fill_(2)\nV = a.bias.item()",
        "a = nn.Linear(1, 1)\nb = a.double()\nV = a.bias.dtype",
        "x = torch.ones(1, 1, 9)\nfor _ in range(2):\n    x = nn.Conv1d(1, 1, 3)(x)\nV = x.numel()",
        "torch.manual_seed(1)\nspare = nn.Linear(2, 2)\nV = torch.rand(1).item()",
        "import sizes\nsizes.N = 5\nfrom sizes import twice\nV = twice()",
        "from sizes import TABLE\nimport plugin\nV = TABLE",
        "import sizes\nV = getattr(sizes, 'la' + 'te')",
        "def late():\n    from sizes import late\n    return late\nV = late()",
        "sys.path.append('lib')\nimport sizes\nfrom far import V",
        "class Agent:\n    def update(self, loss): loss.backward()\n"
        "def tune(cfg):\n    cfg.update(n=2)\nV = {}\ntune(V)",
    ],
)
def test_a_needed_value_is_what_python_makes_it(project, code, monkeypatch):
    project.write("N = 1\nTABLE = {}\nlate = abs(-7)\ndef twice(): return 2 * N", file="sizes.py")
    project.write("from sizes import TABLE\nTABLE.update(plugin=1)", file="plugin.py")
    project.write("from sizes import late\nV = late + 1", file="lib/far.py")
    project.write(HEAD, code, "\ndef value(): return V")
    got = import_factory("train.py:value")()
    try:
        assert got == runpy.run_path("train.py")["V"]
    finally:
        for name in ("sizes", "plugin", "far"):
            sys.modules.pop(name, None)


TRAINERS = [
    "for _ in range(3):\n    witness.call()\n    net(torch.ones(4)).sum().backward()",
    "class Env:\n    def step(self, x): witness.call()\nfor _ in range(3):\n    Env().step(net)",
    "from trainer import fit_it\nfit_it(net)",
    "from trainer import fit_it\nnet = fit_it(net)",
    "from trainer import Trainer\nTrainer(net).run()",
    "env = witness.call\nwhile witness.call():\n    env.step(net(torch.ones(4)))",
    "for _ in range(3):\n    witness.call(net(torch.ones(4)))\n    net.weight.data += 1",
    "from trainer import fit_it\nif __name__ == '__main__':\n    fit_it(net)",
]
TRAINER = """
def fit_it(model):
    witness.call()
    model(torch.ones(4)).sum().backward()
    return model
class Trainer:
    def __init__(self, model): self.model = model
    def run(self): fit_it(self.model)
"""


@pytest.mark.parametrize("training", TRAINERS)
def test_a_network_that_the_script_would_train_needs_weights(project, witness, training):
    project.write(HEAD, TRAINER, file="trainer.py")
    project.write(
        HEAD, NET, "net = Net()\n", training, "\ndef make():\n    return copy.deepcopy(net)"
    )
    with pytest.raises(rlzoo.RlzooError, match="--weights FILE or --set net=initial"):
        rlzoo.Actor(rlzoo.create_model("train.py:make", "4", "2"), backend="eager")
    rlzoo.create_model("train.py:make", "4", "2", options={"net": "initial"}).require_answers()
    rlzoo.create_model("train.py:Net", "4", "2").require_answers()
    assert not witness


@pytest.mark.parametrize("name", ["train.py:make", "train.py:net", "pruned_pack.train:make"])
def test_the_scripts_own_network_is_exported_with_the_given_weights(
    project, cli, witness, weights, tmp_path, name
):
    project.write(HEAD, NET, TRAINING)
    project.write(HEAD, NET, TRAINING, file="pruned_pack/train.py")
    project.write("import witness\nwitness.call()", file="pruned_pack/__init__.py")
    before, saved = project.files(), tmp_path / "net.safetensors"
    summary = cli("inspect", name, *SPACES, "--json").json
    assert summary["params"]["total"] == 10 and summary["questions"][0]["key"] == "weights"
    assert "line 10 of train.py" in cli("export", name, *SPACES, "-o", saved, status=2).err
    cli("export", name, *SPACES, "--weights", weights[0], "-o", saved)
    assert torch.equal(load_file(saved)["module.weight"], torch.load(weights[0])["weight"])
    np.testing.assert_allclose(mean(cli, saved, "--factory", name), weights[1], atol=1e-6)
    assert not witness and project.files() == before


def test_each_model_has_its_own_copy_of_the_scripts_network(project):
    project.write(HEAD, NET, "net = Net()")
    one, other = (rlzoo.create_model("train.py:net", "4", "2") for _ in range(2))
    assert one.module is not other.module


def test_a_plain_agent_that_the_script_made_is_wrapped(project):
    agent = """
        class Agent:
            def __init__(self): self.q = Net()
            def act(self, obs): return self.q(obs).argmax(-1)
        agent = Agent()
    """
    project.write(HEAD, NET, agent)
    assert rlzoo.create_model("train.py:agent", "4", "2").acts


def test_a_network_that_only_training_makes_is_refused(project, cli, witness):
    project.write(HEAD, NET, TRAINER, "net = fit_it(Net())\ndef make(): return net")
    assert "which makes net, would train" in cli("inspect", "train.py:make", status=2).err
    assert not witness


def test_training_that_the_source_does_not_show_is_stopped(project, cli):
    hidden = """
        net = Net()
        net.optimizer = torch.optim.SGD(net.parameters(), 0.1)
        getattr(net.optimizer, "st" + "ep")()
    """
    project.write(HEAD, NET, hidden)
    assert "line 10 would train" in cli("inspect", "train.py:net", status=2).err


def test_a_function_that_trains_is_stopped(project, cli):
    code = "def make():\n    torch.optim.SGD(Net().parameters(), 0.1).step()\n    return Net()"
    project.write(HEAD, NET, code)
    assert "line 8 would train" in cli("inspect", "train.py:make", status=2).err


@pytest.mark.parametrize(
    "update", ["torch.optim.SGD(self.parameters(), 0.1).step()", "self.bias.data -= self.bias.grad"]
)
@pytest.mark.parametrize("name", ["Trains", "make"])
def test_a_constructor_that_trains_is_stopped(project, cli, name, update):
    code = f"""
        class Trains(Net):
            def __init__(self):
                super().__init__()
                while True:
                    self(torch.ones(4)).sum().backward(); {update}
        def make(): return Trains()
    """
    project.write(HEAD, NET, code)
    assert "line 12 " in cli("inspect", f"train.py:{name}", status=2).err


def test_one_backward_pass_is_no_training(project):
    project.write(
        HEAD, NET, "def make():\n    Net()(torch.ones(4)).sum().backward()\n    return Net()"
    )
    assert rlzoo.create_model("train.py:make", "4", "2").acts


def test_a_stopped_line_costs_only_the_setting_that_it_makes(project):
    top = "CFG = {'out': 3}\nCFG['commit'] = os.popen('git status').read()"
    project.write(HEAD, top, NET.replace("2)", "CFG['out'])"))
    assert import_factory("train.py:Net")().out_features == 3


SCALED = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
    def forward(self, x):
        return {} * super().forward(x)
"""
MAIN = "if __name__ == '__main__':\n    "


@pytest.mark.parametrize(
    ("top", "read", "later", "key"),
    [
        ("SCALE = 1.0", "SCALE", MAIN + "SCALE = 2.0", "SCALE"),
        (
            "SCALE = 1.0",
            "SCALE",
            "def main():\n    global SCALE\n    SCALE = 2\n" + MAIN + "main()",
            "SCALE",
        ),
        ("CFG = {'scale': 1.0}", "CFG['scale']", MAIN + "CFG['scale'] = 2.0", "CFG.scale"),
        ("class Cfg:\n    scale = 1.0", "Cfg.scale", MAIN + "Cfg.scale = 2.0", "Cfg.scale"),
        ("import limits_of", "limits_of.SCALE", MAIN + "limits_of.SCALE = 2.0", "SCALE"),
        ("STD = torch.ones(2)", "STD", "for _ in range(3):\n    STD[0] = witness.step()", "STD"),
        (
            "best = 1.0",
            "SCALE",
            "for _ in range(3):\n    best = witness.step()\nSCALE = best",
            "best",
        ),
    ],
)
def test_a_value_that_the_script_changes_later_is_asked(
    project, cli, weights, top, read, later, key
):
    project.write("SCALE = 1.0", file="limits_of.py")
    project.write(HEAD, top, SCALED.format(read), later)
    trained = ["train.py:Net", "--weights", weights[0]]
    cli("forward", "train.py:Net", *SPACES)
    assert cli("inspect", *trained, *SPACES, "--json").json["questions"][0]["key"] == key
    assert f"--set {key}=" in cli("forward", *trained, *SPACES, status=2).err
    for scale in (2.0, 1.0):
        got = mean(cli, *trained, "--set", f"{key}={scale}")
        np.testing.assert_allclose(got, scale * weights[1], atol=1e-6)


def test_a_saved_model_and_an_encoder_hold_the_answer(project, cli, weights):
    project.write(HEAD, "SCALE = 1.0", SCALED.format("SCALE"), MAIN + "SCALE = 2.0")
    trained = ["train.py:Net", *SPACES, "--weights", weights[0], "-o", "net.safetensors"]
    assert "--set SCALE=2.0 or --set SCALE=1.0" in cli("export", *trained, status=2).err
    cli("export", *trained, "--set", "SCALE=2.0")
    got = mean(cli, "net.safetensors", "--factory", "train.py:Net")
    np.testing.assert_allclose(got, 2 * weights[1], atol=1e-6)
    encoder = {"encoder.kind": "train.py:Net"}
    (question,) = rlzoo.create_model("mlp", "4", "2", options=encoder).questions
    assert question.key == "encoder.SCALE"
    assert not rlzoo.create_model("mlp", "4", "2", options=encoder | {question.key: 2.0}).questions


def test_what_cannot_change_an_action_is_not_asked(project):
    code = """
        import argparse, gymnasium as gym
        env = gym.make("CartPole-v1")
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", default=2)
        args = parser.parse_args()
        device, LR, SAME, steps, noise, history = "cpu", 0.1, 3, 0, 1.0, []
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(env.observation_space.shape[0], args.width, device=device)
                self.lr, self.same = LR, SAME
            def forward(self, x):
                print(steps)
                history.append(0)
                return super().forward(x)
            def improve(self, x):
                (noise * self(x)).sum().backward()
        for steps in range(3):
            env.step(0)
            history.clear()
            noise *= 0.9
        if __name__ == "__main__":
            device, LR = "cuda", 0.2
            SAME = 3
            args.episodes = 5
    """
    project.write(HEAD, dedent(code))
    assert rlzoo.create_model("train.py:Net", "4", "2").questions == ()


def test_an_option_can_name_a_class_that_nothing_else_needs(project):
    code = """
        GAIN = torch.tensor(3.0)
        class Gain(nn.Module):
            def forward(self, x): return GAIN * x
        def net(activation=nn.Tanh): return nn.Sequential(nn.Linear(4, 2), activation())
    """
    project.write(HEAD, code)
    model = rlzoo.create_model("train.py:net", "4", "2", options={"activation": "Gain"})
    assert model.module[1](1.0) == 3


def test_an_environment_and_its_wrapper_come_from_one_module(project, cli, witness):
    code = """
        import gymnasium as gym
        class Inner(gym.Wrapper): pass
        class Outer(gym.Wrapper):
            def __init__(self, env):
                assert isinstance(env.env, Inner)
                super().__init__(env)
        env = Inner(gym.make("CartPole-v1"))
        while True:
            witness.call(env.step(0))
        env.close()
    """
    project.write(HEAD, code)
    cli("forward", "mlp", "--env", "train.py:env", "--wrap", "train.py:Outer", "--steps", 2)
    assert not witness
