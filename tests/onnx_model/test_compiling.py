"""ONNX files as C and on the native back end, against their modules or arithmetic."""

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.runtime.c import library
from tests.onnx_model.graphs import Remembering, exported, normal, written
from tests.support import narrow, observations

LAYER = "g (float[1, 3] obs) => (float[1, 2] action) { y = MatMul(obs, w)  action = Tanh(y) }"


def actors(path, model, rows):
    """One on the native back end, and one on the exported C."""
    told = rlzoo.export(model, path.with_suffix(".c"), force=True)
    assert told.unchecked is None
    settings = {"num_envs": rows, "deterministic": True}
    return (
        rlzoo.Actor(model, backend="native", **settings),
        rlzoo.Actor(rlzoo.load(path.with_suffix(".c")), **settings),
    )


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float32", marks=pytest.mark.exhaustive)])
def test_statistics_scale_and_bounds_go_into_the_c(cli, tmp_path, dtype):
    path, mean, var = written(tmp_path, LAYER, 11, w=(w := normal(3, 2))), [5, 0, -9], [4, 1, 100]
    np.savez(statistics := tmp_path / "statistics.npz", mean=np.float64(mean), var=np.float64(var))
    flags = ("--act", "Box([0, -2], [1, 6], (2,))", "--set", "head.rescale=true", "--dtype", dtype)
    cli("export", path, *flags, "--normalize", statistics, "-o", tmp_path / "a.c")
    obs = np.float32(mean + np.sqrt(var) * normal(50, 3))
    wanted = [0.5, 2] + [0.5, 4] * np.tanh((obs - mean) / np.sqrt(var) @ w)
    got = rlzoo.Actor(rlzoo.load(tmp_path / "a.c"), num_envs=50, deterministic=True)(obs)
    np.testing.assert_allclose(got, wanted, atol=0.05 if dtype == "int8" else 1e-5)
    assert ("int8_t constant" in (tmp_path / "a.c").read_text()) == (dtype == "int8")


def test_a_recurrent_graph_keeps_and_clears_its_state(tmp_path):
    module, zeros = Remembering(nn.LSTM, 1), torch.zeros(1, 1, 16)
    path = exported(tmp_path, module, torch.zeros(1, 7), zeros, zeros)
    both = actors(path, rlzoo.load(path, act_space="Box(-0.2, 0.2, (3,))"), 3)
    state = [torch.zeros(1, 3, 16)] * 2
    for time in range(6):
        obs, reset = normal(3, 7, seed=time), np.arange(3) == time - 2
        with torch.no_grad():
            kept = [x * torch.tensor(~reset)[:, None] for x in state]
            wanted, *state = module(torch.tensor(obs), *kept)
        for actor in both:
            np.testing.assert_allclose(actor(obs, reset=reset), wanted.clamp(-0.2, 0.2), atol=1e-5)


def test_compiled_code_is_kept_for_just_these_weights(tmp_path, monkeypatch):
    def error(w):
        model = rlzoo.load(written(tmp_path, LAYER, w=w))
        actor, obs = rlzoo.Actor(model, backend="native", deterministic=True), normal(1, 3)
        return np.abs(actor(obs) - np.tanh(obs @ w)).max()

    # So close that no check of the cached code would tell them apart.
    first, second = normal(3, 2) / 4, normal(3, 2) / 4 + np.float32(1e-3)
    assert error(first) < 1e-6 and error(second) < 1e-6
    monkeypatch.delattr(library, "compile_step")
    assert error(first) < 1e-6


def test_an_operator_with_no_c_is_named(cli, tmp_path):
    text = "g (float[1, 1, 2] obs) => (float[1, 1, 1] action) { action = GlobalLpPool(obs) }"
    said = cli("export", written(tmp_path, text), "-o", tmp_path / "a.c", status=2, columns=200).err
    assert "no C for the operation GlobalLpPool" in said and not (tmp_path / "a.c").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("rows", "body", "opset"),
    [
        (4096, "action = MatMul(obs, w)", 9),
        ("B", "action = MatMul(obs, w)", 22),
        (1, "row = Reshape(obs, one_row)  action = MatMul(row, w)", 17),
        (2, "two = Reshape(obs, two_rows)  action = MatMul(two, w)", 17),
    ],
)
def test_any_batch_size_and_opset(tmp_path, rows, body, opset):
    text, w = f"g (float[{rows}, 3] obs) => (float[{rows}, 2] action) {{ {body} }}", normal(3, 2)
    path, obs = written(tmp_path, text, opset, w=w, one_row=[1, 3], two_rows=[2, 3]), normal(5, 3)
    model = rlzoo.load(path)
    for actor in actors(path, model, 5):
        np.testing.assert_allclose(actor(obs), obs @ w, atol=1e-5)
    assert rlzoo.export(model, tmp_path / "a.c").ram_bytes < 100
    lowered = rlzoo.Actor(model, num_envs=5, backend="native", dtype="int8", deterministic=True)
    assert 0 < np.abs(lowered(obs) - obs @ w).max() < 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mlp-lstm", "dreamerv3-xs", "diffusion-policy", "qmix"])
def test_rlzoos_own_onnx_files(tmp_path, name):
    rlzoo.export(model := narrow(name), path := tmp_path / "a.onnx", mask=bool(model.layout.logits))
    both = actors(path, rlzoo.load(path), 2)
    eager = rlzoo.Actor(model, num_envs=2, backend="eager", deterministic=True)
    for time in range(6):
        obs, given = observations(model, 2, time), {"reset": [time in (0, 3), time == 0]}
        if model.layout.logits:
            given["mask"] = normal(2, *model.layout.mask_shape, seed=time) > -0.3
        wanted = eager(obs, **given)
        for actor in both:
            np.testing.assert_allclose(actor(obs, **given), wanted, atol=1e-4)
