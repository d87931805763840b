"""Importing scripts as people write them."""

import pickle
import random
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlzoo import RlzooError
from rlzoo.custom.importing import isolation
from rlzoo.custom.importing.reference import import_factory, import_reference
from tests.support import write

HEAD = "import torch\nfrom torch import nn\n"
NET = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, WIDTH)
"""


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def script(tmp_path):
    def written(*parts, file="my-script.py", name="Net"):
        return f"{write(tmp_path, file, HEAD + ''.join(map(dedent, parts)))}:{name}"

    return written


def generators():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_the_process_stays_as_it_was(script, capsys):
    top = """
        import argparse, random, sys, numpy, gym, absent_logger
        parser = argparse.ArgumentParser()
        parser.add_argument("task")
        parser.add_argument("--run", required=True)
        parser.add_argument("--width", type=int, default=5)
        args = parser.parse_args()
        sys.argv.append("--more")
        print("hello")
        torch.manual_seed(9), numpy.random.seed(9), random.seed(9)
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(2)
        WIDTH = args.width + gym.make("CartPole-v1").action_space.n
    """
    before = generators(), list(sys.argv), torch.get_num_threads()
    imported = import_reference(script(top, NET))
    assert (generators(), sys.argv, torch.get_num_threads()) == before
    assert torch.get_default_dtype() == torch.float32 and imported.dtype == torch.float64
    assert capsys.readouterr().out == ""
    assert not {"gym", "absent_logger"} & sys.modules.keys()
    assert pickle.loads(pickle.dumps(imported.factory())).out_features == 7


def test_each_project_has_its_own_neighbours(script, tmp_path):
    for width, project in enumerate("ab", 2):
        write(tmp_path, f"{project}/utils.py", f"WIDTH = {width}")
        late = "def Net():\n    import utils\n    return utils.WIDTH"
        script(late, file=f"{project}/model.py")
    first, second = (import_factory(f"{tmp_path}/{project}/model.py:Net") for project in "ab")
    assert (first(), second()) == (2, 3)
    with pytest.raises(TypeError, match="utils is not installed"):
        import_factory(script("from utils import WIDTH", NET, file="c/model.py"))()


@pytest.mark.parametrize(
    "line",
    [
        "from pack.common.sizes import WIDTH",
        "import pack.common.sizes as sizes; WIDTH = sizes.WIDTH",
        "import pack.common.sizes; WIDTH = pack.common.sizes.WIDTH",
        "from pack.common import sizes; WIDTH = sizes.WIDTH",
        "from ..common.sizes import *",
        "from .. import WIDTH",
        "import sys; sys.path.append(__file__ + '/../../common'); from sizes import WIDTH",
    ],
)
def test_imports_rooted_above_the_folder(script, tmp_path, line):
    write(tmp_path, "pack/__init__.py", "import absent_sim\nfrom .common.sizes import WIDTH")
    write(tmp_path, "pack/common/sizes.py", "from absent_plots import figure\nWIDTH = 6")
    imported = import_reference(script(line, NET, file="pack/agents/net.py"))
    assert imported.factory().out_features == 6
    assert "absent_plots" in imported.notes[0]


@pytest.mark.parametrize(
    "use",
    [
        "import gone\nclass Wrapper(gone.Wrapper): pass",
        "import gone, typing\ndef f(x: gone.T | None, y: typing.Optional[gone.U[int]] = gone.X): 0",
        "import gone, dataclasses\n@dataclasses.dataclass\nclass Args:\n    x: gone.T = gone.X",
        "from gone import *\nclass Wrapper(Base): pass",
        "import gone.deep\n@gone.deep.main(path='.')\ndef main(): 0",
        "from gone import Log\nlog = Log('x')\nlog.level = 3",
        "import gone\nif gone.__version__ < '2':\n    old = True",
        "import broken",
    ],
)
def test_a_package_that_the_class_does_not_need(script, tmp_path, use):
    write(tmp_path, "broken.py", "raise OSError('no display')")
    imported = import_reference(script(use, "\nWIDTH = 3", NET))
    assert imported.factory().out_features == 3
    assert ("broken" if "broken" in use else "gone") in imported.notes[0]


@pytest.mark.parametrize(
    "use",
    [
        "from gone import WIDTH",
        "from gone import *",
        "import gone\nWIDTH = 3 if gone.big() else 2",
        "import gone\nWIDTH = 2\nif gone.BIG:\n    WIDTH = 3",
        "import gone\nSIZES = {'w': 2}\nSIZES.update(gone.load())\nWIDTH = SIZES['w']",
        "import gone\nWIDTH = 2\n@gone.configurable",
    ],
)
def test_a_package_that_the_class_needs_is_named(script, use):
    with pytest.raises((RlzooError, TypeError), match="gone is not installed"):
        import_factory(script(use, NET))()


def test_absent_bases_and_methods(script):
    code = """
        import gone
        class Beside(nn.Module, gone.Interface):
            @gone.timed
            def forward(self, x):
                return x
        class Before(gone.Noisy, nn.Linear): pass
        class Only(gone.Model): pass
    """
    with pytest.raises(RlzooError, match="gone is not installed"):
        import_factory(script(code, name="Beside"))()(torch.ones(1))
    assert "gone.Interface" in import_reference(script(code, name="Beside")).notes[1]
    for name in ("Before", "Only"):
        with pytest.raises(RlzooError, match=f"cannot load {name}.*gone is not installed"):
            import_factory(script(code, name=name))


@pytest.mark.parametrize("optional", ["gone", "gym", "fast"])
def test_guarded_imports_see_the_truth(script, tmp_path, optional):
    write(tmp_path, "fast.py", "import gone")
    guard = f"import {optional}\ntry:\n    import {optional}\n    WIDTH = 9\n"
    guard += "except ImportError:\n    WIDTH = 2"
    assert import_factory(script(guard, NET))().out_features == 2


def test_installed_libraries_see_no_stand_in(script, tmp_path, monkeypatch):
    library = "try:\n    import gone\n    WIDTH = 9\nexcept ImportError:\n    WIDTH = 2"
    monkeypatch.syspath_prepend(write(tmp_path, "site-packages/probing_lib.py", library).parent)
    reference = script("import gone\nfrom probing_lib import WIDTH", NET)
    assert import_factory(reference)().out_features == 2


def test_gym_spaces_are_gymnasiums(script):
    code = """
        import gym
        from gym.spaces.box import Box
        from gym import spaces, GoalEnv
        def Net(space):
            return [isinstance(space, k) for k in (Box, spaces.Box, gym.Space, gym.spaces.Discrete)]
    """
    assert import_factory(script(code))(spaces.Box(0, 1)) == [True, True, True, False]


def test_training_is_left_out_and_configuration_is_not(script):
    top = """
        import gymnasium as gym
        env = gym.make("CartPole-v1")
        env.seed(0)
        SIZES = {"out": 0}
        SIZES.update(out=env.action_space.n)
        class Learner:
            def update(self, loss):
                loss.backward()
        for extra in (1, 2):
            SIZES["out"] += extra
        def widen():
            SIZES["out"] *= 2
        widen()
        WIDTH = SIZES["out"]
    """
    rest = """
        net = Net()
        optimiser = torch.optim.Adam(net.parameters())
        def train():
            open(__file__ + ".trained", "w")
        for episode in range(3):
            env.reset()
            env.step(0)
            train()
        train()
    """
    reference = script(top, NET, rest)
    imported = import_reference(reference)
    assert imported.factory().out_features == 10
    with pytest.raises(FileNotFoundError):
        open(f"{imported.module.__file__}.trained")  # noqa: SIM115, PTH123
    assert "6, 23, 24, 27-30, 31." in imported.notes[0]


def test_seeded_globals_are_the_scripts_own(script):
    code = (
        "torch.manual_seed(3)\nspare = torch.randn(2)\nFIXED = torch.randn(2)\nNet = lambda: FIXED"
    )
    generator = torch.Generator().manual_seed(3)
    wanted = [torch.randn(2, generator=generator) for _ in range(2)][1]
    with torch.device("meta"):
        assert torch.equal(import_factory(script(code))(), wanted)


def test_a_slow_line_is_named(script, capsys, monkeypatch):
    monkeypatch.setattr(isolation, "PATIENCE", 0.05)
    import_factory(script("import time\nWIDTH = time.sleep(0.5) or 2", NET))
    assert "line 4: WIDTH = time.sleep" in capsys.readouterr().err


def test_a_slow_import_waits_until_it_is_used(script, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, "site-packages/wandb.py", "size = 3").parent)
    factory = import_factory(script("import wandb\ndef Net():\n    return wandb.size"))
    assert "wandb" not in sys.modules
    assert factory() == 3 and sys.modules.pop("wandb")


def test_a_module_reference_does_not_train(script, tmp_path, monkeypatch):
    script("import gone\nWIDTH = 2", NET, "while True:\n    pass", file="own_pack/looping.py")
    monkeypatch.chdir(tmp_path)
    assert import_factory("own_pack.looping:Net")().out_features == 2


def test_a_fault_of_the_script_shows_its_line(script):
    with pytest.raises(RlzooError, match="line 3: ZeroDivisionError"):
        import_factory(script("WIDTH = 1 / 0", NET))
    with pytest.raises(RlzooError, match="line 3: FileNotFoundError"):
        import_factory(script("WIDTH = open('absent.txt')\nNet = [nn.Linear][WIDTH]"))
