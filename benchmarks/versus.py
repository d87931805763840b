"""rlzoo against RLlib, SB3 and ONNX Runtime: one thread, float32, the same architecture.

python benchmarks/versus.py [--device cuda] [--only act|runtime|live|int8|train] [--models NAME ...]
"""

import argparse
import itertools
from functools import partial

import bare
import numpy as np
import peers
import torch
from race import duration, header, race, row, speedup

import rlzoo
from rlzoo.bench.workloads import example_observations
from rlzoo.catalog.registry import load_catalog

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
# The least ratio of the Actor on `auto` to a bare ONNX Runtime session, by model and batch.
OVER_ONNX_RUNTIME, AT_LEAST = {("sb3-mlp", 1): 2.5, ("mlp", 1): 2, ("lstm", 1): 2}, 0.95
# To sample, these run layers that the exported mode does without.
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


def against_onnx_runtime(names):
    header("Acting", "ONNX Runtime", "rlzoo auto", "Speed-up")
    for name in names or [entry.name for entry in load_catalog()]:
        model = rlzoo.create_model(name, options=FEWER_STEPS.get(name))
        if not model.acts:
            continue
        session = bare.session(model)
        ways = (False, True) if name in NOISE_INSIDE else (False,)
        for batch, deterministic in itertools.product((1, 64), ways):
            actor = rlzoo.Actor(model, num_envs=batch, deterministic=deterministic)
            obs = example_observations(model, batch)
            peer = bare.act(session, model, batch)
            # A reset drops the rest of a chunk, so that both decide in every call.
            given = {"reset": np.ones(batch, bool)} if model.chunk_length else {}
            ours = partial(actor, obs, **given)
            times = race({"peer": peer, "ours": ours})
            least = OVER_ONNX_RUNTIME.get((name, batch), AT_LEAST)
            row(
                f"{name}, batch {batch}" + ", deterministic" * deterministic,
                duration(times["peer"]),
                f"{duration(times['ours'])} ({actor.backend})",
                verdict(speedup(times, "peer", "ours"), least),
            )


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


def int8():
    model = rlzoo.create_model("nature-cnn", peers.IMAGE, peers.ACTIONS)
    cases = [(model, batch, {}, {"dtype": "int8"}, 1.4) for batch in (1, 64)]
    against_itself("int8, against float32", cases)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="where to act; training uses the CPU")
    parser.add_argument("--only", choices=["act", "runtime", "live", "int8", "train"])
    parser.add_argument("--models", nargs="+", help="against ONNX Runtime; default: every policy")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only in (None, "act"):
        acting(arguments.device)
    if arguments.only in (None, "runtime"):
        against_onnx_runtime(arguments.models)
    if arguments.only in (None, "live"):
        live()
    if arguments.only in (None, "int8"):
        int8()
    if arguments.only in (None, "train"):
        training()
