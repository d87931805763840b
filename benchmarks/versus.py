"""rlzoo against RLlib, SB3, ONNX Runtime and OpenVINO: one thread, the same architecture.

python benchmarks/versus.py [--device cuda] [--only TABLE] [--models NAME ...]
"""

import argparse
import itertools
import statistics
import subprocess
import sys
from functools import partial

import bare
import numpy as np
import peers
import roofline
import torch
from race import duration, header, race, row, speedup

import rlzoo
from rlzoo.bench.workloads import example_observations
from rlzoo.catalog.registry import load_catalog
from rlzoo.runtime.c.toolchain import this_cpu

# Model, batch, the peer that ratios refer to, and the least ratios for the Actor and for eager.
ACTING = [
    ("mlp", 1, "RLlib", 10, 2.5),
    ("lstm", 1, "RLlib", 6, 2.5),
    ("vision", 1, "RLlib", 18, 8),
    ("mlp", 64, "RLlib", 3.5, 0),
    ("lstm", 64, "RLlib", 2, 0),
    ("vision", 64, "RLlib", 1.3, 0),
    ("nature-cnn", 1, "SB3", 3.5, 0),
]
# The least ratios of the Actor on `auto` to the faster bare runtime, at batch 1 and 64.
OVER_RUNTIMES = {
    **dict.fromkeys(("sb3-mlp", "mlp", "rsl-rl", "lstm", "gtrxl"), (2.3, 1.05)),
    **dict.fromkeys(("nature-cnn", "vision"), (1.3, 1.15)),
    **dict.fromkeys(("impala", "impoola", "drqv2"), (2, 2)),
}
AT_LEAST = (1, 0.95)
# To sample, these run layers that the exported mode does without, so their peers sample too.
NOISE_INSIDE = ("rainbow", "iqn")
# With all 100, one model would take an hour.
FEWER_STEPS = {"diffusion-policy": {"diffusion.steps": 2}}


def verdict(ratio, least):
    return f"{ratio:.{2 if ratio < 3 else 1}f}x" + (f" (below {least}x)" if ratio < least else "")


def acting(device):
    header("Acting", "RLlib", "SB3", "rlzoo eager", "rlzoo auto", "Eager speed-up", "Speed-up")
    rng = np.random.default_rng(0)
    for name, batch, peer, least, least_eager in ACTING:
        if name in ("mlp", "lstm"):
            space, obs = peers.VECTOR, rng.standard_normal((batch, 25), np.float32)
        else:
            space, obs = peers.IMAGE, rng.integers(0, 256, (batch, 84, 84, 4), np.uint8)
        model = rlzoo.create_model(name, space, peers.ACTIONS)
        eager = rlzoo.Actor(model, num_envs=batch, backend="eager", device=device)
        auto = rlzoo.Actor(model, num_envs=batch, device=device)
        contenders = {"RLlib": peers.rllib_act(name, obs, device)} if peer == "RLlib" else {}
        contenders["SB3"] = peers.sb3_act(name, obs, device)
        contenders["eager"] = lambda actor=eager, obs=obs: actor(obs)
        contenders["auto"] = lambda actor=auto, obs=obs: actor(obs)
        times = race(contenders)
        if device != "cpu":
            least, least_eager = 5, 0
        row(
            f"{name}, batch {batch}",
            *(duration(times[key]) if key in times else "" for key in ("RLlib", "SB3", "eager")),
            f"{duration(times['auto'])} ({auto.backend})",
            verdict(speedup(times, peer, "eager"), least_eager),
            verdict(speedup(times, peer, "auto"), least) + ("" if peer == "RLlib" else " of SB3"),
        )


def deciding(actor, model, batch):
    """A reset drops the rest of a chunk, so that the Actor decides in every call."""
    given = {"reset": np.ones(batch, bool)} if model.chunk_length else {}
    return partial(actor, example_observations(model, batch), **given)


def race_runtimes(runtimes, batch, ours, precision="f32"):
    """The times, and the ratio to the faster runtime."""
    contenders = {"ONNX Runtime": runtimes.onnx_runtime(batch)} if precision == "f32" else {}
    if (other := runtimes.openvino(batch, precision)) is not None:
        contenders["OpenVINO"] = other
    times = race(contenders | {"ours": ours})
    return times, min(speedup(times, peer, "ours") for peer in contenders)


def peer_cells(times):
    return [duration(times[key]) if key in times else "" for key in ("ONNX Runtime", "OpenVINO")]


def against_runtimes(names):
    header("Acting", "ONNX Runtime", "OpenVINO", "rlzoo auto", "Speed-up", "Of the roofline")
    for name in names or [entry.name for entry in load_catalog()]:
        model = rlzoo.create_model(name, options=FEWER_STEPS.get(name))
        if not model.acts:
            continue
        runtimes = bare.Peers(model, sample=name in NOISE_INSIDE)
        for batch, least in zip((1, 64), OVER_RUNTIMES.get(name, AT_LEAST), strict=True):
            actor = rlzoo.Actor(model, num_envs=batch)
            times, ratio = race_runtimes(runtimes, batch, deciding(actor, model, batch))
            share = roofline.least_seconds(model, batch) / statistics.median(times["ours"])
            ours = f"{duration(times['ours'])} ({actor.backend})"
            cells = *peer_cells(times), ours, verdict(ratio, least), f"{share:.0%}"
            row(f"{name}, batch {batch}", *cells)
    print(f"\nThe core's peak is {roofline.peak_macs() / 1e9:.0f} GMAC/s in float32.")


def low_precision():
    """int8 against the runtimes in float32, and bfloat16 against OpenVINO's, if the CPU has it."""
    header("Acting", "ONNX Runtime", "OpenVINO", "rlzoo", "Speed-up")
    cpu = this_cpu()
    ways = [("int8", "f32", 3.5 if cpu.dot_int8 else 0)]
    if cpu.dot_bfloat16:
        ways.append(("bfloat16", "bf16", 1.1))
    for name in ("nature-cnn", "vision"):
        model = rlzoo.create_model(name)
        runtimes = bare.Peers(model)
        for (dtype, precision, least), batch in itertools.product(ways, (1, 64)):
            ours = deciding(rlzoo.Actor(model, num_envs=batch, dtype=dtype), model, batch)
            times, ratio = race_runtimes(runtimes, batch, ours, precision)
            cells = *peer_cells(times), duration(times["ours"]), verdict(ratio, least)
            row(f"{name} in {dtype}, batch {batch}", *cells)


def second_start(names):
    """A process makes its Actor from what an earlier one compiled."""
    header("An Actor's second start", "Time")
    code = (
        "import sys, time, rlzoo; Actor, model = rlzoo.Actor, rlzoo.create_model(sys.argv[1]); "
        "start = time.perf_counter(); Actor(model, threads=1); print(time.perf_counter() - start)"
    )
    for name in names or OVER_RUNTIMES:
        runs = [subprocess.check_output([sys.executable, "-c", code, name]) for _ in range(4)]
        row(name, duration(list(map(float, runs[1:]))))


def against_itself(title, cases):
    """Each case is a model, a batch, the baseline's arguments, the Actor's, and the least ratio."""
    header(title, "Baseline", "Actor", "Speed-up")
    for model, batch, baseline, arguments, least in cases:
        obs = model.example_inputs(batch, 1)["obs"][:, 0].numpy()
        old, new = (rlzoo.Actor(model, num_envs=batch, **kind) for kind in (baseline, arguments))
        times = race({"old": partial(old, obs), "new": partial(new, obs)})
        row(
            f"{model.name}, batch {batch}",
            f"{duration(times['old'])} ({old.backend})",
            f"{duration(times['new'])} ({new.backend})",
            verdict(speedup(times, "old", "new"), least),
        )


def live():
    sac, dqn = rlzoo.create_model("sac"), rlzoo.create_model("dqn", peers.VECTOR, peers.ACTIONS)
    cases = [(model, 1, {"backend": "eager"}, {"live": True}, 3) for model in (sac, dqn)]
    against_itself("Live weights, against eager", cases)


def two_threads():
    models = map(rlzoo.create_model, ("mlp", "lstm", "nature-cnn", "impala"))
    cases = [(model, 256, {"threads": 1}, {"threads": 2}, 1.6) for model in models]
    against_itself("Two threads, against one", cases)


def update(module, forward):
    def run():
        module.zero_grad()
        logits, value = forward()
        (logits.square().mean() + value.square().mean()).backward()

    return run


def ours(model, inputs, resets):
    def forward():
        outputs, _ = model(inputs, None, next(resets))
        return outputs["logits"], outputs["value"]

    return update(model, forward)


def training():
    header("Forward and backward", "Peer", "Its time", "rlzoo", "Speed-up")
    model = rlzoo.create_model("vision")
    images, network = model.example_inputs(64, 1), peers.rllib_vision()

    def rllib():
        return network.forward({"obs": images["obs"][:, 0]}, [], None)[0], network.value_function()

    no_resets = itertools.repeat(None)
    times = race({"peer": update(network, rllib), "ours": ours(model, images, no_resets)})
    cells = map(duration, times.values())
    row("vision, batch 64", "RLlib", *cells, verdict(speedup(times, "peer", "ours"), 1.3))

    model = rlzoo.create_model("lstm", peers.VECTOR, peers.ACTIONS)
    inputs, (layers, run) = model.example_inputs(32, 64), peers.sb3_lstm_sequences()
    # New resets for every call, as in training: kernels cached by shape get no free ride.
    resets = torch.rand(500, 32, 64, generator=torch.Generator().manual_seed(0)) < 0.02
    theirs = itertools.cycle(resets)
    peer = update(layers, lambda: run(inputs["obs"], next(theirs)))
    times = race({"peer": peer, "ours": ours(model, inputs, itertools.cycle(resets))})
    cells = map(duration, times.values())
    ratio = verdict(speedup(times, "peer", "ours"), 1.8)
    row("lstm, 32 x 64 steps, 2% resets", "sb3-contrib's step loop", *cells, ratio)


if __name__ == "__main__":
    tables = {
        "act": lambda: acting(arguments.device),
        "runtime": lambda: against_runtimes(arguments.models),
        "precision": low_precision,
        "threads": two_threads,
        "start": lambda: second_start(arguments.models),
        "live": live,
        "train": training,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="where to act; training uses the CPU")
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--models", nargs="+", help="for runtime and start")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in [arguments.only] if arguments.only else tables:
        tables[name]()
