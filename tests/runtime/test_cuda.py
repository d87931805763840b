"""One small model of each family acts and trains on CUDA as it does on the CPU."""

import copy

import numpy as np
import pytest
import torch

from rlzoo import Actor, create_model
from rlzoo.contract.ports import with_role
from rlzoo.runtime.devices import exact_float32
from tests.support import CATALOG, SMALL, lively, observations

BOARD = {"channels": 4, "blocks": 1, "hidden": 8}
#: A model's observation space, if not its own, and the options that make it small.
MEMBERS = {
    "lstm": (None, {}),
    "gru": (None, {}),
    "bbf": ("36x36x2", {"encoder.width": 0.25, "feature_size": 8, "head.atoms": 5}),
    "dreamerv3-xs": ("3", {"width": 16, "recurrent_size": 8, "latents": 4, "classes": 5}),
    "tdmpc2-1m": (None, {"latent_size": 16, "width": 12, "encoder.hiddens": [10]}),
    "decision-transformer": (None, {"size": 8, "layers": 1, "window": 3}),
    "act": ("5", SMALL["act"]),
    "alphazero": ("box:3x4x5", BOARD),
    "muzero": ("box:3x4x5", BOARD),
    "efficientzero": ("3x35x20", {"channels": 4, "lstm_size": 6, "projection": 8}),
    "qmix": (None, {}),
    "mappo": (None, {}),
    "diffusion-policy": ("5", SMALL["diffusion-policy"] | {"diffusion.levels": 2}),
    "fql": (None, SMALL["fql"]),
    "icm": ("5", {}),
    "rnd": ("5", {}),
}
NO_POLICIES = ("icm", "rnd")
WITH_DROPOUT = ("act", "decision-transformer", "tdmpc2-1m")


def small(name):
    obs, options = MEMBERS[name]
    return lively(name, obs, options=options)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3, check_device=False)


def require_same_actions(model, backend, steps=5):
    with exact_float32():
        on_cuda = Actor(model, num_envs=2, backend=backend, device="cuda", seed=1)
        on_cpu = Actor(model, num_envs=2, backend="eager", seed=1)
        for step in range(steps):
            obs, reset = observations(model, 2, step), np.array([step == 3, False])
            same(on_cuda(obs, reset=reset), on_cpu(obs, reset=reset))
            same(on_cuda.state, on_cpu.state)
    # A doubted step is run again on eager, which would hide a back end that gives NaN.
    assert on_cuda.backend == backend and not on_cuda._programs._careful


def gradients(model, inputs, reset):
    device = next(model.parameters()).device
    outputs, _ = model({n: x.to(device) for n, x in inputs.items()}, None, reset.to(device))
    sum(x.square().mean() for x in outputs.values() if x.requires_grad).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def test_each_family_has_a_member():
    assert {CATALOG.get(name).factory for name in MEMBERS} == {e.factory for e in CATALOG}


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["eager", "cudagraph"])
@pytest.mark.parametrize("name", [name for name in MEMBERS if name not in NO_POLICIES])
def test_it_acts_as_on_the_cpu(name, backend):
    require_same_actions(small(name), backend)


@pytest.mark.cuda
@pytest.mark.parametrize("name", MEMBERS)
def test_a_training_pass_gives_the_gradients_of_the_cpu(name):
    model, reset = small(name).train(), torch.tensor([[False, True, False], [False] * 3])
    # Each device has its own random numbers, so the noise is given, and dropout is left out.
    noise = {p.name: torch.rand(2, 3, *p.shape) for p in with_role(model.input_ports, "noise")}
    inputs = model.example_inputs(2, 3) | noise
    if name in WITH_DROPOUT:
        dropped = gradients(copy.deepcopy(model).cuda(), inputs, reset)
        assert all(gradient.isfinite().all() for gradient in dropped.values())
        model.eval()
    if name == "efficientzero":
        # Its gradients are in the thousands. Where they cancel, float32 misses the true value by
        # more than the tolerance, and by another amount on each processor.
        model.double()
        inputs = {n: x.double() if x.is_floating_point() else x for n, x in inputs.items()}
    with exact_float32():
        got = gradients(copy.deepcopy(model).cuda(), inputs, reset)
    assert got and all(gradient.is_cuda for gradient in got.values())
    same(got, gradients(model, inputs, reset))


@pytest.mark.cuda
def test_a_graph_outlives_many_others():
    model, obs = create_model("mlp", "4", "box:2"), np.ones((1, 4), np.float32)
    settings = {"backend": "cudagraph", "device": "cuda", "deterministic": True}
    kept = Actor(model, **settings)
    wanted = kept(obs)
    for _ in range(40):
        Actor(model, **settings)(obs)
    np.testing.assert_array_equal(kept(obs), wanted)


@pytest.mark.cuda
def test_a_sweep_has_more_graphs_than_torch_has_streams(cli):
    flags = ("--device", "cuda", "--mode", "act", "--backend", "cudagraph", "--seconds", 0.001)
    batches = ",".join(map(str, range(1, 101)))
    run = cli("bench", "td3", "--obs", 2, *flags, "--batch", batches, "--json").json
    assert [row["status"] for row in run["results"]] == ["ok"] * 100
