"""Files of the slow libraries: each asks what it must, and counts and acts as its library."""

import json

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.frameworks.holding import first_outputs
from tests.checkpoints.recorded.opening import cases_of, extracted, in_process  # noqa: F401
from tests.checkpoints.recorded.recording import BATCH, ORACLES, STEPS, observations, record

for extra in ("h5py", "msgpack", "tensorstore"):
    pytest.importorskip(extra)
pytestmark = pytest.mark.usefixtures("in_process")


def hold_case(path, case):
    checkpoint, answers = read_checkpoint(path, LoadFlags()), case["answers"]
    assert checkpoint.rebuild_error == ""
    assert sorted(question.key for question in checkpoint.questions) == case["asks"]
    assert checkpoint.params == case["params"]
    model = rlzoo.load(path, **answers)
    given, wanted = observations(case["shape"], case["pixels"]), case["results"]
    is_dict = isinstance(given, dict)
    steps = [{k: x[t] for k, x in given.items()} if is_dict else given[t] for t in range(STEPS)]
    actor = rlzoo.Actor(model, num_envs=BATCH, backend="eager", deterministic=True)
    actions = [actor(obs) for obs in steps]
    actions = [np.column_stack([*x.values()]) if isinstance(x, dict) else x for x in actions]
    np.testing.assert_allclose(actions, wanted["action"], atol=1e-4, rtol=0)
    inputs = {f"obs.{k}": x for k, x in steps[0].items()} if is_dict else {"obs": steps[0]}
    inputs = {name: torch.from_numpy(x) for name, x in inputs.items() if name in model.input_ports}
    for name in wanted.keys() - {"action"}:
        got = first_outputs(model, inputs)[name]
        np.testing.assert_allclose(got, wanted[name][0], atol=1e-4, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("library", "file", "case"),
    [
        pytest.param(library, file, case, id=f"{library}-{file}")
        for library in ORACLES
        for file, case in cases_of(library).items()
    ],
)
def test_a_recorded_file(tmp_path, library, file, case):
    hold_case(extracted(library, file, tmp_path), case)


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ORACLES)
def test_the_live_library(tmp_path, subtests, library):
    record(library, folder := tmp_path / library, "live")
    cases = json.loads((folder / "cases.json").read_text())
    assert cases.keys() >= cases_of(library).keys()
    for file, case in cases.items():
        with subtests.test(file):
            hold_case(folder / file, case)
