"""bench's medians against timeit on the same work, and the cost of load_weights."""

import statistics
import timeit

import torch
from race import duration, header, row

import rlzoo
from rlzoo.bench.results import Case
from rlzoo.bench.timing import measure
from rlzoo.bench.workloads import CountedModel

CASES = [("mlp", "onnx", 1), ("lstm", "eager", 1), ("lstm", "onnx", 64), ("vision", "onnx", 1)]

if __name__ == "__main__":
    torch.set_num_threads(1)
    header("Acting", "bench", "timeit", "Ratio", "bench's IQR", "load_weights")
    for name, backend, batch in CASES:
        model = rlzoo.create_model(name)
        actor = rlzoo.Actor(model, num_envs=batch, backend=backend)
        obs = model.example_inputs(batch, 1)["obs"][:, 0].numpy()
        case = Case(
            model=name,
            device="cpu",
            backend=backend,
            mode="act",
            dtype="float32",
            threads=1,
            batch=batch,
            seq=1,
        )
        results, outside = [], []
        for _ in range(5):
            results += measure({name: CountedModel(model, 0, 0, 0)}, [case], 0.5, lambda *_: None)[
                0
            ]
            blocks = timeit.repeat("actor(obs)", number=20, repeat=100, globals=globals())
            outside.append(statistics.median(blocks) / 20)
        inside = [result.median_s for result in results]
        row(
            f"{name}, {backend}, batch {batch}",
            duration(inside),
            duration(outside),
            f"{statistics.median(a / b for a, b in zip(inside, outside, strict=True)):.2f}",
            f"{statistics.median(result.iqr_s / result.median_s for result in results):.0%}",
            duration(
                timeit.repeat("actor.load_weights(model)", number=1, repeat=9, globals=globals())
            ),
        )
