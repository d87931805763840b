"""What `make test-gpu` needs of a machine that has its own torch, and few other packages."""

import shutil
import subprocess
import sys

import pytest

from tests import requirements
from tests.support import ROOT, write


def run(*command, folder=ROOT):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_missing_and_old_packages_are_named():
    wanted = ["numpy>=1.26", "numpy>=99.1", "not-a-package>=1", "pytest"]
    old, missing = requirements.lacks(wanted)
    assert old.startswith("numpy>=99.1 (it has ") and missing == "not-a-package>=1"
    requirements.main()


@pytest.mark.skipif(not shutil.which("make"), reason="there is no make")
def test_the_target_stops_at_what_is_missing_and_installs_nothing(tmp_path):
    settings = (f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable} -S")
    planned = run("make", "--dry-run", "test-gpu", *settings).stdout
    assert "tests/runtime/test_cuda.py" in planned and " pip " not in planned
    ran = run("make", "test-gpu", *settings)
    assert ran.returncode and not (tmp_path / "venv").exists()
    assert all(name in ran.stderr for name in ("gymnasium>=", "pydantic>=", "hypothesis"))


def test_a_file_is_skipped_for_a_missing_extra_and_for_nothing_else(request, tmp_path, monkeypatch):
    def collect(module):
        path = write(tmp_path, f"test_with_{module}.py", f"import {module}")
        hook = request.config.hook.pytest_pycollect_makemodule
        return hook(module_path=path, parent=request.session).collect()

    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(pytest.skip.Exception, match="minigrid is not installed"):
        collect("minigrid")
    with pytest.raises(pytest.Collector.CollectError, match="misspelt"):
        collect("misspelt")
