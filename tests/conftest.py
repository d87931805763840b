import json
import os
from dataclasses import dataclass

# Before anything imports Ray, whose `get` and `put` would otherwise start a cluster.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from rlzoo.cli.app import app
from rlzoo.errors import installed

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)

#: What the extras bring. A file of tests that imports a missing one is skipped.
OPTIONAL = {
    *("ale_py", "cv2", "matplotlib", "minigrid", "mpe2", "onnx", "onnx_ir"),
    *("onnxruntime", "onnxscript", "pettingzoo", "pygraphviz", "ray", "sb3_contrib"),
    *("stable_baselines3", "tensordict", "timm", "torchinfo", "torchrl", "tree"),
    *("imageio_ffmpeg", "joblib", "scipy"),
    *("h5py", "huggingface_hub", "msgpack", "tensorstore"),
}


class SkippingModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__
            if isinstance(missing, ModuleNotFoundError) and missing.name in OPTIONAL:
                pytest.skip(f"{missing.name} is not installed", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippingModule.from_parent(parent, path=module_path)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slowest tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("rllib") and not installed("ray"):
        pytest.skip("Ray is not installed")
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("only with --exhaustive")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Compiled steps are shared by the tests, and by xdist's workers, but not with the user."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["RLZOO_CACHE_DIR"] = str(shared / "cache")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


@pytest.fixture
def cli():
    """Runs the command line in this process, and holds it to its exit status."""

    def run(*arguments, status=0, columns=80):
        result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": str(columns)})
        assert result.exit_code == status, result.output or result.exception
        assert "Traceback" not in result.stderr or "--debug" in arguments
        assert "not foreseen" not in result.stderr
        return Ran(result.exit_code, result.stdout, result.stderr)

    return run
