"""The native back end's tiled products and its shortcut change no result."""

import numpy as np
import pytest
import torch
from torch import nn

from rlzoo import Actor, RlzooError
from rlzoo.runtime.c.toolchain import this_cpu
from tests.runtime.test_native import OBS, Shown, small
from tests.support import shaken


@pytest.mark.parametrize(("rows", "vectors"), [(5, "native"), (13, "x86-64"), (7, "haswell")])
def test_products_whose_sizes_fill_no_whole_tile(rows, vectors, monkeypatch):
    if vectors != "native" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("it needs a CPU with AVX2")
    monkeypatch.setenv("RLZOO_MARCH", vectors)
    assert vectors == "native" or this_cpu().lanes == {"x86-64": 4, "haswell": 8}[vectors]

    def function(x, *layers):
        scaled = torch.addmm(layers[0].bias, x, layers[0].weight.T, alpha=2)
        return [*(layer(x) for layer in layers), layers[0](x.flip(1)), scaled, x @ x.T @ x]

    layers = [nn.Linear(7, width, bias=width != 37) for width in (16, 15, 37, 64, 131)]
    model, obs = Shown(7, function, *layers), torch.randn(rows, 7)
    actor = Actor(model, backend="native", num_envs=rows)
    for _ in range(2):
        actor.load_weights(shaken(model))
        actor(obs)
        np.testing.assert_allclose(actor.state["shown"], model.results(obs).detach(), 1e-5, 1e-5)
    assert not actor._programs._careful


def test_a_nan_that_the_network_never_reads_is_still_refused():
    actor = Actor(Shown(4, lambda x: [x[:, 1:]]), backend="native")
    actor(OBS)
    for reset in (None, np.array([False])):
        with pytest.raises(RlzooError, match="obs holds NaN in environment 0"):
            actor(np.float32([[np.nan, 1, 1, 1]]), reset=reset)
    np.testing.assert_array_equal(actor.state["shown"], OBS[:, 1:])


def test_plain_calls_equal_eagers_among_all_other_kinds():
    def history(backend):
        torch.manual_seed(0)
        model = small()
        actor = Actor(model, backend=backend, seed=3)
        assert (actor._shortcut is None) == (backend == "eager")
        actions = [actor(OBS), actor(OBS), actor(OBS.tolist()), actor(OBS.astype(np.float64))]
        actions += [actor(OBS, reset=np.array([True])), actor(OBS), actor(OBS)]
        for wrong in (OBS * np.nan, OBS * np.inf, OBS[0]):
            with pytest.raises(RlzooError):
                actor(wrong)
        for deterministic in (False, True, False, True):
            actor.deterministic = deterministic
            actions += [actor(OBS), actor(OBS)]
        actor.load_weights(shaken(model))
        return np.stack([*actions, actor(OBS)])

    np.testing.assert_allclose(history("native"), history("eager"), atol=1e-5)
