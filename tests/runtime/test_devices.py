"""Process-wide settings, and accelerators as far as stand-ins can show them."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlzoo import Actor, RlzooError, create_model
from rlzoo.runtime import devices
from rlzoo.runtime.backends import cuda_graph
from rlzoo.runtime.backends.table import candidates, require_usable
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import Step
from rlzoo.torch_tools import placement
from tests.support import lively


def test_overlapping_blocks_restore_the_precision():
    before, first, second = devices.tf32_in_use(), devices.exact_float32(), devices.exact_float32()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    inside = devices.tf32_in_use()
    second.__exit__(None, None, None)
    assert any(before.values()) and not any(inside.values()) and devices.tf32_in_use() == before


def test_a_call_changes_no_setting_of_a_training_thread():
    def settings():
        return torch.get_num_threads(), devices.tf32_in_use()

    model, seen = create_model("mlp", "4"), []
    with ThreadPoolExecutor(1) as trainer:
        before = trainer.submit(settings).result()
        model.head.register_forward_hook(lambda *_: seen.append(trainer.submit(settings).result()))
        Actor(model, backend="eager", threads=before[0] + 1)(np.ones((1, 4)))
    assert seen[-1] == before


def test_other_accelerators_run_on_eager_with_a_note(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    device = devices.resolve_device("XPU")
    assert device == torch.device("xpu", 0) and candidates(device, "float32") == ["eager"]
    assert "untested" in devices.untested_note(device) and devices.untested_note("cpu") is None
    for name, cause in (("mps", "MPS is not available"), ("xpu:1", "numbered 0 to 0")):
        with pytest.raises(RlzooError, match=cause):
            devices.resolve_device(name)
    with pytest.raises(RlzooError, match="On xpu use eager"):
        require_usable("compile", device, "float32")


def test_a_device_without_float64_gets_float32(monkeypatch):
    monkeypatch.setattr(placement, "_WITHOUT_FLOAT64", ("cpu",))
    options = {"encoder.normalize": True, "encoder.normalize_double": True}
    model = lively("mlp", "4", "Box(-1, 1, (2,), float64)", options=options)
    actor = Actor(model, backend="eager")
    assert torch.float64 not in {x.dtype for x in actor._model.buffers()}
    assert actor(np.ones((1, 4))).dtype == np.float64


@pytest.fixture
def cuda(monkeypatch):
    """Streams from a pool of two, and a capture that keeps its stream current if it fails."""
    fake, turns = SimpleNamespace(current="default", fails=False, validated=None), count()

    def new_stream(priority=0):
        idle = {"wait_stream": lambda other: None, "synchronize": lambda: None}
        return SimpleNamespace(device=0, cuda_stream=next(turns) % 2, **idle)

    @contextmanager
    def stream(chosen):
        before, fake.current = fake.current, chosen
        try:
            yield
        finally:
            fake.current = before

    @contextmanager
    def graph(graph, stream, capture_error_mode):
        before, fake.current = fake.current, stream
        fake.validated = torch.distributions.Distribution._validate_args
        yield
        if fake.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        fake.current = before

    parts = {"Stream": new_stream, "stream": stream, "graph": graph, "CUDAGraph": object}
    for name, part in (parts | {"device": nullcontext, "current_stream": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(cuda_graph, "_stream_owners", weakref.WeakValueDictionary())
    return fake


def captured(obs=1.0):
    step = Step(lively("gru", "4").requires_grad_(False), checked=True)
    buffers = Buffers(step, 1)
    buffers.arrays["obs"][...] = obs
    return cuda_graph.CudaGraph(step, buffers, None, "float32")


def test_a_failed_capture_restores_the_stream_and_validation(cuda):
    cuda.fails, validates = True, torch.distributions.Distribution._validate_args
    with pytest.raises(RlzooError, match="cannot be captured"):
        captured()
    assert (cuda.current, cuda.validated) == ("default", False)
    assert torch.distributions.Distribution._validate_args == validates


def test_living_graphs_share_no_stream_and_keep_the_state_over_nan(cuda):
    good, bad = captured(), captured(np.nan)
    assert good.buffers.state["h"].any() and not bad.buffers.state["h"].any()
    with pytest.raises(RlzooError, match="no stream for another"):
        captured()
    del bad
    assert captured().buffers.state["h"].any()
