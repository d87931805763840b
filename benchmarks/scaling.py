"""How time and memory grow at ten times the size, and an Actor's memory over a million steps."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import torch
from race import header, race, row, speedup

import rlzoo
from rlzoo.bench.peak_memory import peak_bytes
from rlzoo.bench.workloads import Workload


def leaves(count):
    space = f"Dict({', '.join(f'k{n}=4' for n in range(count))})"
    return lambda: rlzoo.summarize(rlzoo.create_model("multi-stream", space))


def layers(count):
    options = {"encoder.hiddens": [64] * count}
    return lambda: rlzoo.summarize(rlzoo.create_model("mlp", options=options))


def sequence(name):
    def sized(steps):
        model = rlzoo.create_model(name)
        inputs, reset = model.example_inputs(8, steps), torch.rand(8, steps) < 0.02
        return lambda: model(inputs, None, reset)[0]["logits"].sum().backward()

    return sized


def catalogue(count):
    folder = tempfile.TemporaryDirectory()
    entries = (
        f'[models.m{n}]\nextends = "lstm"\noptions.core.size = {n + 1}\n' for n in range(count)
    )
    Path(folder.name, "zoo.toml").write_text("".join(entries))
    return lambda: rlzoo.list_models(config=Path(folder.name, "zoo.toml"))


def peak(job):
    """Python's objects and torch's tensors."""
    tensors = peak_bytes(Workload(job, 0, 0, "eager"), torch.device("cpu"), 0)
    tracemalloc.start()
    job()
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return tensors + objects


JOBS = [
    ("leaves: build and inspect multi-stream", leaves, 20),
    ("layers: build and inspect mlp", layers, 20),
    *((f"steps: train {name}", sequence(name), 64) for name in ("lstm", "mingru", "gtrxl")),
    ("entries: list the catalogue", catalogue, 100),
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    header("Job", "Sizes", "Time", "Peak memory")
    for label, make, size in JOBS:
        jobs = {"usual": make(size), "large": make(10 * size)}
        growth = speedup(race(jobs, rounds=5), "large", "usual")
        row(
            label,
            f"{size} to {10 * size:,}",
            f"{growth:.1f}x",
            f"{peak(jobs['large']) / peak(jobs['usual']):.1f}x",
        )

    header("Actor, lstm", "Resident memory gained over a million steps")
    obs, reset = np.zeros((1, 25), np.float32), np.zeros(1, bool)
    for backend in ("onnx", "eager"):
        actor = rlzoo.Actor(rlzoo.create_model("lstm", options={"core.size": 16}), backend=backend)
        for step in range(1_010_000):
            if step == 10_000:
                before = psutil.Process().memory_info().rss
            actor(obs, reset=reset)
        row(backend, f"{(psutil.Process().memory_info().rss - before) / 1024:,.0f} KiB")
