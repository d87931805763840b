"""One narrow model of each family, on `native` and as exported C."""

import pytest

import rlzoo
from tests.runtime.test_backends import hold_to_eager, same
from tests.support import CATALOG, NARROW, narrow, observations


def test_every_family_that_acts_has_a_narrow_model():
    acting = [entry for entry in CATALOG if entry.family != "curiosity"]
    for kind in ("family", "factory"):
        covered = {getattr(CATALOG.get(name), kind) for name in NARROW}
        assert covered == {getattr(entry, kind) for entry in acting}


@pytest.mark.parametrize("name", NARROW)
def test_native_equals_eager(name):
    model = narrow(name)
    if model.has_log_prob:
        hold_to_eager(model, "native", batch=2, steps=6, calls=False)
        return
    native, eager = (rlzoo.Actor(model, num_envs=2, backend=b, seed=1) for b in ("native", "eager"))
    for step in range(6):
        obs, given = observations(model, 2, step), {"reset": [step == 4, False], "reward": [1, -1]}
        same(native(obs, **given), eager(obs, **given))
    assert not native._programs._careful


@pytest.mark.parametrize("name", NARROW)
def test_exported_c_equals_the_model(name, tmp_path):
    model = narrow(name)
    # A discrete action alone would be right by luck too often.
    scores = [
        port for port in ("logits", "q") if port in model.output_ports and model.layout.logits
    ]
    report = rlzoo.export(model, tmp_path / "a.c", outputs=["action", *scores[:1]])
    assert report.unchecked is None and report.max_error < 1e-4
