"""Habits of published code: unusual arguments and results, notebooks, and layouts of packages."""

import json
import sys

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.custom.importing.neighbours import Neighbours
from rlzoo.custom.importing.program import UserProgram
from tests.support import count, observations, shaken

NETWORKS = """
import torch
from torch import nn

class Settings(dict):
    __getattr__ = dict.__getitem__

class Dense(nn.Linear):
    def __init__(self, obs_dim, n_actions):
        super().__init__(obs_dim, n_actions)

    def right(self, obs):
        return self(obs).argmax(-1)

class KeepsSettings(Dense):
    def __init__(self, obs_dim, n_actions):
        super().__init__(obs_dim, n_actions)
        self.settings = Settings(scores=Settings(sign=-1.0))

    def forward(self, obs):
        return self.settings.scores.sign * super().forward(obs)

class Scheduled(Dense):
    def __init__(self, obs_dim, n_actions, lr_schedule):
        super().__init__(obs_dim, n_actions)
        self.rate = float(lr_schedule(1.0))

class Measures(Dense):
    def __init__(self, obs, n_actions, keys=("arm",)):
        assert all(obs[key].dim() == 2 for key in keys)
        super().__init__(sum(obs[key].shape[1] for key in keys), n_actions)

    def forward(self, obs):
        return super().forward(obs["arm"])

class InDicts(Dense):
    def forward(self, batch):
        return {"preferences": super().forward(batch["obs"])}

    def right(self, obs):
        return self({"obs": obs})["preferences"].argmax(-1)

class Branches(nn.Module):
    def __init__(self, obs_space, act_space):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, n) for n in [*act_space.nvec, 1])

    def forward(self, obs):
        *scores, value = (head(obs) for head in self.heads)
        return scores, value

    def right(self, obs):
        return torch.stack([scores.argmax(-1) for scores in self(obs)[0]], -1)

class TwoCalls(nn.Module):
    def __init__(self, obs_dim, act_dim, width=8):
        super().__init__()
        self.encoder, self.head = nn.Linear(obs_dim, width), nn.Linear(width, act_dim)

    def encode(self, obs):
        return self.encoder(obs).sin()

    def pi(self, z):
        return self.head(z).tanh()

    def right(self, obs):
        return self.head(self.encode(obs)).tanh()

class Trunk(nn.Linear):
    def __init__(self, obs_dim, width=4):
        super().__init__(obs_dim, width)

class Wide(nn.Linear):
    def __init__(self, obs_dim, width):
        super().__init__(obs_dim, width)

class OnTrunk(nn.Module):
    def __init__(self, trunk, n_actions):
        super().__init__()
        self.trunk, self.head = trunk, nn.Linear(4, n_actions)

    def forward(self, obs):
        return self.head(self.trunk(obs).tanh())

    right = Dense.right
"""


@pytest.mark.parametrize(
    ("name", "obs", "act", "options"),
    [
        ("KeepsSettings", "6", "3", {}),
        ("Scheduled", "6", "3", {}),
        ("Measures", "Dict(arm=6)", "3", {}),
        ("InDicts", "6", "3", {}),
        ("Branches", "6", "MultiDiscrete([3 4])", {}),
        ("Branches", "6", "MultiDiscrete([3 3])", {}),
        ("Branches", "6", "MultiDiscrete([3 4])", {"call.returns": "q,value"}),
        ("TwoCalls", "6", "box:3", {}),
        ("TwoCalls", "6", "box:3", {"width": 6, "call.encoded_by": "encode"}),
        ("OnTrunk", "6", "3", {"trunk": "Trunk"}),
        ("OnTrunk", "6", "3", {"trunk.kind": "Wide", "trunk.width": 4}),
    ],
)
def test_it_acts_as_its_own_code_does(project, name, obs, act, options):
    project.write(NETWORKS)
    model = shaken(rlzoo.create_model(f"train.py:{name}", obs, act, options=options), 1)
    batch = observations(model, 16, 0)
    action = rlzoo.Actor(model, num_envs=16, deterministic=True, backend="eager")(batch)
    is_dict = isinstance(batch, dict)
    given = {"arm": torch.tensor(batch["arm"])} if is_dict else torch.tensor(batch)
    np.testing.assert_allclose(action, model.module.right(given).detach(), atol=1e-5)
    assert not model.questions


def test_features_as_wide_as_the_observation_are_asked_about(project):
    project.write(NETWORKS)
    model = rlzoo.create_model("train.py:TwoCalls", "6", "box:3", options={"width": 6})
    assert [(q.key, q.answers) for q in model.questions] == [
        ("call.encoded_by", ("none", "encode"))
    ]


def test_an_arguments_object_says_what_it_lacks(project):
    project.write(NETWORKS)
    with pytest.raises(rlzoo.RlzooError, match=r"(?s)trunk\.width=VALUE.*trunk\.kind=Wide"):
        rlzoo.create_model("train.py:OnTrunk", "6", "3", options={"trunk": "Wide"})


def notebook(*texts):
    cells = [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in texts]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "WIDTH = 1"}, *cells]})


NET = """class Net(nn.Sequential):
    def __init__(self, args):
        super().__init__(nn.Linear(args.obs_dim, WIDTH), nn.Linear(WIDTH, args.n_actions))
"""


def test_a_notebooks_cells_are_one_script_without_its_magics(project, cli):
    cells = [
        "%matplotlib inline\n!touch made \\\n  too\nfiles = !ls\nfrom torch import nn\nnn.Linear?",
        "pip install torch",
        "%%time\nWIDTH = (13\n  % 8)",
        "%%writefile other.py\nWIDTH = 2",
        NET,
        "while True:\n    Net(args).sum().backward()",
    ]
    project.write(notebook(*cells), file="my run.ipynb")
    before = project.files()
    shown = cli("inspect", "my run.ipynb:Net", "--obs", "6", "--act", "3", "--json").json
    assert shown["params"]["total"] == 7 * 5 + 6 * 3
    assert project.files() == before


@pytest.mark.parametrize("cell", ["  WIDTH = 5", "%matplotlib inline\nWIDTH = (13\n  % 8)"])
def test_a_later_cell_changes_a_value(project, cell):
    project.write(notebook("from torch import nn\nWIDTH = 2", cell, NET), file="run.ipynb")
    assert count(rlzoo.create_model("run.ipynb:Net", "6", "3")) == 7 * 5 + 6 * 3


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (notebook("from torch import nn\nWIDTH = 'wide'", NET), r"(?s)line 5: .*args\.obs_dim"),
        (notebook("from torch import nn", NET.replace("):", ")")), "line 2: SyntaxError"),
        (notebook("WIDTH = 2", "WIDTH = 5\nif WIDTH: !ls", NET), "line 3: SyntaxError"),
        ("[1]", "is not a Jupyter notebook"),
    ],
    ids=["fails", "slip", "assignment", "damaged"],
)
def test_a_notebooks_fault_is_named(project, text, error):
    project.write(text, file="run.ipynb")
    with pytest.raises(rlzoo.RlzooError, match=error):
        rlzoo.create_model("run.ipynb:Net", "6", "3")


@pytest.mark.parametrize("init", [None, "", "from walker.walker import Net"])
@pytest.mark.parametrize("script", ["walker", "train"])
def test_a_file_may_have_the_name_of_its_package(project, init, script):
    if init is not None:
        project.write(init, file="walker/__init__.py")
    project.write("WIDTH = 5", file="walker/sizes.py")
    top = "from torch import nn\nfrom walker.sizes import WIDTH\n"
    project.write(top, NET, file="walker/walker.py")
    project.write("from walker.walker import Net", file="walker/train.py")
    assert count(rlzoo.create_model(f"walker/{script}.py:Net", "6", "3")) == 7 * 5 + 6 * 3


def test_a_neighbour_with_the_name_of_its_folder_is_still_found(project):
    project.write("", file="runner/__init__.py")
    project.write("WIDTH = 5", file="runner/runner.py")
    project.write("from torch import nn\nfrom runner import WIDTH\n", NET, file="runner/train.py")
    assert count(rlzoo.create_model("runner/train.py:Net", "6", "3")) == 7 * 5 + 6 * 3


def test_a_packages_imports_of_itself_lead_to_each_file_once(project):
    project.write("from kit.a import *\nfrom .b import *\n", file="kit/__init__.py")
    project.write("from kit import *\nWIDTH = 5", file="kit/a.py")
    project.write("from kit.a import *", file="kit/b.py")
    project.write("from torch import nn\nfrom kit.b import *\n", NET)
    script = project.path / "train.py"
    program = UserProgram(script, Neighbours(script, lend=False))
    found = [(x.source.path.stem, x.path) for x in program.resolve(program.entry, "WIDTH")]
    assert sorted(found) == [(file, "WIDTH") for file in ("__init__", "a", "b", "train")]
    assert count(rlzoo.create_model("train.py:Net", "6", "3")) == 7 * 5 + 6 * 3


@pytest.mark.parametrize("top", ["import flax.linen as nn", "from flax import nnx as nn"])
def test_a_flax_module_is_pointed_to_its_checkpoint(project, cli, top):
    project.write(f"{top}\nclass Base(nn.Module): pass\nclass Actor(Base):\n    width: int")
    imported = set(sys.modules)
    assert "its checkpoint, not its code" in cli("inspect", "train.py:Actor", status=2).err
    assert "flax" not in sys.modules.keys() - imported
