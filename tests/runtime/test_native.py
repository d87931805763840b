"""The native back end against eager, and its cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo import Actor, RlzooError
from rlzoo.runtime.actor import acting_program
from rlzoo.runtime.c import cache, library
from rlzoo.runtime.c.fingerprint import fingerprint
from rlzoo.runtime.step import Step
from rlzoo.spaces.parse import read_space
from tests.runtime.test_backends import MIXED, hold_to_eager
from tests.support import Calls, lively, plain, shaken

OBS = np.float32([[0.1, -2, 3, 0.5]])
SMALL = {"encoder.hiddens": [8], "encoder.activation": "relu"}


class Shown(rlzoo.Model):
    """Keeps a function of the observation as its state, where a test can read all of it."""

    def __init__(self, size, function, *parts):
        super().__init__(read_space(str(size), "obs"), read_space("box:1", "act"))
        self.body = Calls(function, *parts).eval()
        self.width = self.results(torch.zeros(1, size)).shape[1]

    def results(self, x):
        return torch.cat([y.flatten(1) for y in self.body(x)], 1)

    def initial_state(self, batch):
        return {"shown": torch.zeros(batch, self.width)}

    def forward(self, inputs, state=None, reset=None):
        obs = inputs["obs"]
        return {"mean": torch.zeros_like(obs[..., :1])}, {"shown": self.results(obs[:, -1])}


def small():
    return lively("mlp", "4", "box:2", options=SMALL)


def test_sampling_masks_memory_and_new_weights_on_odd_spaces():
    options = SMALL | {"core.size": 8, "core.prev_action": True}
    obs = "Dict(x=Tuple(discrete:3, multibinary:2), y=Box(0, 9, (2,), int16))"
    hold_to_eager(
        lively("mlp-lstm", obs, MIXED, options=options), "native", masked=True, calls=False
    )


def test_the_operations_that_are_rewritten():
    def function(x, lstm, gru, table, normed):
        rows = x[:, 1:].reshape(-1, 2, 3)
        return [
            *(lstm(rows)[0], gru(rows)[0], table(x[:, 0].long()), normed(rows), x.flip(1)),
            torch.einsum("...ij,...j", rows, x[:, :3]),
            torch.einsum("bij,bkj,bl->blki", rows, rows, x[:, :4]),
        ]

    recurrent = nn.LSTM(3, 2, batch_first=True), nn.GRU(3, 2, batch_first=True, bidirectional=True)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    model = Shown(7, function, *recurrent, nn.Embedding(5, 2), normed)
    actor, obs = Actor(model, backend="native", num_envs=2), torch.rand(2, 7) * 3
    for _ in range(2):
        actor.load_weights(shaken(model))
        actor(obs)
        np.testing.assert_allclose(actor.state["shown"], model.results(obs).detach(), 1e-5, 1e-5)
    assert not actor._programs._careful
    obs[0, 0] = 1e9
    with pytest.raises(IndexError):
        actor(obs)


def test_its_own_functions_are_accurate_and_nothing_hides_nan():
    def function(x):
        x, nan = x[:, 1:], x[:, :1].sqrt()
        hiding = [nan.relu(), nan.clamp(0, 1), nan.tanh(), nan.exp(), nan.sigmoid(), nan.erf()]
        hiding += [nan.log(), functional.softplus(nan), nan.sign() * nan]
        hiding.append(torch.cat([nan, x[:, :2]], 1).amax(1, True))
        numbers = [x.tanh(), x.sigmoid(), x.erf(), x.clamp(max=88.6875).exp(), functional.elu(x)]
        numbers += [x.abs().clamp(min=1e-37).log(), functional.softplus(x)]
        return [*numbers, torch.cat(hiding, 1).isnan().float()]

    sizes = torch.cat([torch.logspace(-30, 38, 400), torch.linspace(0, 100, 3000)])
    obs = torch.cat([-torch.ones(1), sizes, -sizes])[None]
    model = Shown(obs.shape[1], function)
    actor = Actor(model, backend="native")
    program = actor._programs.get((True, False, False))
    program.buffers.tensors["obs"].copy_(obs)
    # Without the exponentials' sum, which overflows, the step would be trusted.
    program.run()
    got = program.loaded.outputs["next_state.shown"][0]
    wanted = model.results(obs.double())[0]
    relative = 4 * 2 * len(sizes)
    np.testing.assert_allclose(got[:relative], wanted[:relative], rtol=1e-6, atol=2e-38)
    np.testing.assert_allclose(got[relative:], wanted[relative:], rtol=1e-6, atol=2e-7)
    assert got[-10:].tolist() == [1] * 10


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_values_that_no_random_check_meets_and_weights_in_a_list(backend):
    def function(x, layer):
        y, x = x[:, :6], x[:, 6:]
        return [
            *(torch.atan2(y, x), functional.logsigmoid(300 * x), (300 * x).logsumexp(1, True)),
            *(x.clamp(min=-0.5).clamp(max=0.5), x.clamp(min=-0.25).clamp(max=2), x.relu()),
            *(x.relu().clamp(max=0.75), x.relu().clamp(max=1.5)),
            x * layer.listed[0] + layer.listed[1] + layer(x),
        ]

    layer = nn.LayerNorm(6)
    layer.alone = nn.Parameter(torch.ones(6))
    layer.listed = [layer.alone, layer.bias]
    model, obs = (
        Shown(12, function, layer),
        torch.tensor([[0, 0, 1, -1, 2, -2, -1, 0, 0, -3, -1, 3]]),
    )
    actor = Actor(model, backend=backend)
    actor.load_weights(shaken(model))
    actor(obs.float())
    np.testing.assert_allclose(
        actor.state["shown"], model.results(obs.float()).detach(), 1e-5, 1e-5
    )
    assert not actor._programs._careful


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    """The one file of a cache, from a compiler that was told to use -ffast-math."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("RLZOO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patched.setenv("CC", "cc -ffast-math")
        Actor(small(), backend="native")
        (path,) = cache.folder().iterdir()
    return path


@pytest.fixture
def builds(entry, monkeypatch):
    """Counts the builds, and spares their time."""
    monkeypatch.setenv("RLZOO_CACHE_DIR", str(entry.parent.parent))
    built, made = cache.read(entry.name), []
    monkeypatch.setattr(library, "compile_step", lambda *_: None)
    monkeypatch.setattr(library, "build", lambda *_: made.append(1) or built)
    return made


def acts_as_eager(model, backend="native"):
    actor, eager = (Actor(model, backend=name, seed=0) for name in (backend, "eager"))
    np.testing.assert_allclose(actor(OBS), eager(OBS), atol=1e-5)
    return actor


def test_small_numbers_are_not_flushed_to_zero(entry):
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_a_second_process_loads_no_exporter_and_runs_no_compiler(entry):
    code = (
        f"import sys, rlzoo; model = rlzoo.create_model('mlp', '4', 'box:2', options={SMALL})\n"
        "assert rlzoo.Actor(model).backend == 'native'\n"
        "assert not {'onnx', 'onnxruntime', 'onnx_ir', 'torch._dynamo'} & sys.modules.keys()"
    )
    settings = {"RLZOO_CACHE_DIR": str(entry.parent.parent), "CC": "false"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


def test_other_weights_need_no_build(builds):
    actor, model = acts_as_eager(shaken(small())), shaken(small())
    actor.load_weights(model)
    fresh = Actor(model, backend="eager", seed=0)
    fresh(OBS)
    np.testing.assert_allclose(actor(OBS), fresh(OBS), atol=1e-5)
    assert not builds


def test_many_actors_share_one_loaded_library(builds):
    first, second = (acting_program(acts_as_eager(shaken(small()))) for _ in range(2))
    assert first._step.func is second._step.func


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-5000] + bytes(4999) + b"!"],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_entry_is_built_again(entry, builds, damage):
    running, content = acts_as_eager(small()), entry.read_bytes()
    entry.write_bytes(damage(content))
    assert np.isfinite(running(OBS)).all()
    acts_as_eager(small())
    assert builds == [1] and entry.read_bytes() == content


def test_builders_may_race_and_the_cache_may_be_unusable(entry, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("RLZOO_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(acts_as_eager, [small() for _ in range(4)]))
    assert [path.read_bytes() for path in cache.folder().iterdir()] == [entry.read_bytes()]
    monkeypatch.setenv("RLZOO_CACHE_DIR", str(entry))
    acts_as_eager(small())


def test_code_for_another_network_is_not_used(builds):
    with pytest.raises(RlzooError, match="differs"):
        Actor(lively("mlp", "4", "box:2", options={"encoder.hiddens": [8]}), backend="native")


def test_the_key_follows_what_is_computed():
    def digest(function, act="box:2"):
        step = Step(plain(Calls(function, nn.Linear(4, 2)), act=act))
        return fingerprint(step, step.example(1)).digest

    def scaled(*scale):
        return lambda x, layer: layer(x) * torch.tensor(scale)

    # The last three give the same on the example.
    different = [digest(scaled(1.0, 2.0)), digest(scaled(1.0, 3.0))]
    different += [digest(lambda x, layer, n=n: layer(x.clamp(max=n))) for n in (50, 60)]
    different += [digest(scaled(1.0, 2.0), f"Box(-{n}, {n}, (2,))") for n in (50, 60)]
    assert len(set(different)) == 6 and digest(scaled(1.0, 2.0)) == different[0]
    assert digest(lambda x, layer: layer(torch.from_numpy(x.numpy().clip(max=50)))) is None


@pytest.mark.parametrize(("batch", "threads"), [(37, 1), (131, 3)])
def test_blocks_and_threads_cover_every_row_once(monkeypatch, batch, threads):
    monkeypatch.setattr("rlzoo.runtime.backends.native._WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr("rlzoo.runtime.backends.native._BLOCKS", (8,))
    model = lively("lstm", "4", "box:2", options={"encoder.hiddens": [8], "core.size": 8})
    ours, eager = (
        Actor(model, num_envs=batch, backend=name, threads=threads, seed=0)
        for name in ("native", "eager")
    )
    assert acting_program(ours).loaded._table[1] == threads
    for obs in np.random.default_rng(0).normal(size=(3, batch, 4)):
        np.testing.assert_allclose(ours(obs), eager(obs), atol=1e-5)
    before, obs[-1, 0] = ours.state, np.nan
    with pytest.raises(RlzooError, match="NaN"):
        ours(obs)
    np.testing.assert_equal(ours.state, before)


def test_a_network_that_mixes_its_rows_is_not_cut_into_blocks(monkeypatch):
    monkeypatch.setattr("rlzoo.runtime.backends.native._BLOCKS", (4,))
    model, obs = Shown(3, lambda x: [x.softmax(0)]), torch.randn(9, 3)
    (actor := Actor(model, num_envs=9, backend="native"))(obs)
    np.testing.assert_allclose(actor.state["shown"], obs.softmax(0), atol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_lower_precisions_follow_new_weights_and_keep_rows_apart(dtype):
    model = lively("nature-cnn", "36x36x4", "box:3")
    actor = Actor(model, num_envs=2, dtype=dtype, deterministic=True)
    actor.load_weights(shaken(model))
    obs = np.random.default_rng(0).integers(0, 256, (2, 36, 36, 4), np.uint8) // 9
    got, wanted = actor(obs), Actor(model, num_envs=2, backend="eager", deterministic=True)(obs)
    assert (
        actor.backend == "native" and 0 < np.abs(got - wanted).max() < 0.05 * np.abs(wanted).max()
    )
    obs[1] = 255
    assert (actor(obs)[0] == got[0]).all()


def test_a_compiler_that_fails_costs_no_export(monkeypatch, tmp_path):
    monkeypatch.setenv("RLZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(library, "compile_step", None)
    with pytest.raises(RlzooError, match="false failed"):
        Actor(small(), backend="native")


def test_auto_does_without_it_and_remembers_why(monkeypatch, tmp_path):
    tries = []

    def refuse(*_, **__):
        tries.append(1)
        raise RlzooError("there is no C for that.")

    monkeypatch.setenv("RLZOO_CACHE_DIR", str(tmp_path))
    actor = acts_as_eager(small(), "auto")
    monkeypatch.setattr("rlzoo.runtime.backends.onnx.to_onnx", refuse)
    monkeypatch.setattr(library, "compile_step", refuse)
    assert actor.backend == "native" and np.isfinite(actor.step(OBS).value).all()
    for exports in (2, 1):
        tries.clear()
        assert "native is unusable: there is no C" in Actor(lively("sac")).backend_note
        assert len(tries) == exports
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Actor(small()).backend_note.startswith("onnx is unusable")
    with pytest.raises(RlzooError, match="no C compiler"):
        Actor(small(), backend="native")


def test_new_code_is_checked_on_other_weights(monkeypatch, tmp_path):
    """The fault lies in a product with a weight that is all zeros when the code is built."""
    compile_c = library.build_library

    def miscompile(source, flags):
        assert "total = total + " in source
        return compile_c(source.replace("total = total + ", "total = total - "), flags)

    monkeypatch.setenv("RLZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(library, "build_library", miscompile)
    layer = torch.nn.Linear(4, 2)
    torch.nn.init.zeros_(layer.weight)
    with pytest.raises(rlzoo.RlzooError, match="the compiled code differs"):
        rlzoo.Actor(plain(layer), backend="native")


def test_a_layer_norm_as_wide_as_a_vector_follows_new_weights():
    options = {"width": 16, "recurrent_size": 16}
    model = rlzoo.create_model("dreamerv3-xs", "4", "2", options=options, seed=0)
    actors = [rlzoo.Actor(model, backend=name, seed=0) for name in ("native", "eager")]
    shaken(model, 1.0)
    for actor in actors:
        actor.load_weights(model)
    for step, obs in enumerate(np.random.default_rng(0).normal(size=(50, 1, 4))):
        got, wanted = (actor(obs, reset=[step % 5 == 0]) for actor in actors)
        assert got == wanted
        for name, value in actors[1].state.items():
            np.testing.assert_allclose(actors[0].state[name], value, atol=1e-4)
