"""The CUDA paths on the simulated device. It changes torch for good, so it gets its own process."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.simcuda import guard
from tests.support import ROOT

pytestmark = pytest.mark.skipif(bool(guard.obstacle()), reason=str(guard.obstacle()))

QUICK = (
    "tests/analysis/test_checks.py",
    "tests/runtime/test_backends.py",
    "tests/runtime/test_cuda.py",
    "tests/runtime/test_refused_steps.py",
    "tests/simcuda/faults.py",
)
SLOW = (
    "tests/bench/test_bench.py",
    "tests/compression/test_shrink.py",
    "tests/nn/test_zoo.py",
    "tests/runtime/test_backends.py",
)
# A graph is warmed up by eager calls, so each policy's row for cudagraph covers much of this one.
EAGER_ROWS = "test_back_ends_equal_eager and eager-cuda"


def simulated(module, *arguments):
    command = [sys.executable, "-m", "tests.simcuda", "-m", module, *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_bench_lstm_runs_every_row():
    command = "bench lstm --device cuda --seconds 0.001 --json"
    run = json.loads(simulated("rlzoo", *command.split()))
    ways = [("act", "eager"), ("act", "cudagraph"), ("forward", "eager"), ("train", "eager")]
    assert [(r["device"], r["mode"], r["backend"], r["status"]) for r in run["results"]] == [
        ("cuda", *way, "ok") for way in ways for _ in range(3)
    ]
    assert "simulated" in run["environment"]["gpus"][0]


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        pytest.param(QUICK, f"compile or ({EAGER_ROWS})", id="quick"),
        pytest.param(SLOW, "compile", id="slow", marks=pytest.mark.exhaustive),
    ],
)
def test_the_cuda_tests_pass_and_planted_faults_are_caught(files, left_out, tmp_path):
    report = tmp_path / "report.xml"
    own = (f"--basetemp={tmp_path / 'inner'}", f"--junitxml={report}", "-p", "no:cacheprovider")
    simulated("pytest", "-q", "--tb=short", "-m", "cuda", "-k", f"not ({left_out})", *own, *files)
    suite = ElementTree.parse(report).find("testsuite")
    ran = {case.get("classname").replace(".", "/") + ".py" for case in suite}
    assert ran == set(files) and suite.get("skipped") == "0"
