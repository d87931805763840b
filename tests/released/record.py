"""Records what a release does. Copy this folder and tests/support.py into its checkout, and run:

python -m tests.released.record

It adds saved files that are missing, and never writes one again.
"""

import json
import tempfile
from pathlib import Path

import torch

import rlzoo
from tests.released import observe
from tests.released.observe import FILES, HERE
from tests.support import NARROW, shaken

MIXED = "Dict(fire=Discrete(3, start=1), move=Box(-2, 4, (2,), float32), switch=multibinary:2)"
SMALL = {"encoder.hiddens": [4]}
CORE = {**SMALL, "core.size": 4}
CONV = {"encoder.kind": "conv", "encoder.filters": [[2, 3, 2, "same"], [2, 3, 1, "valid"]]}
CRITICS = {"head.hiddens": [3], "critic.hiddens": [3]}
SETS = {"encoder.set_width": 4, "encoder.set_points": 2, "encoder.output_size": 4}
SIGNAL = {"encoder.kind": "conv1d", "encoder.width": 0.1}
# File name: the entry, its spaces and its options.
SAVED = {
    "lstm-stochastic": ("mlp-lstm", "3", MIXED, CORE | {"core.prev_action": True, "shared": False}),
    "gru-q": ("r2d2", "3", "3", CORE | {"core.kind": "gru", "head.hiddens": [4]}),
    "mingru-squashed": (
        "sac",
        "3",
        "box:2",
        CORE | {"core.kind": "mingru", "head.hiddens": [4], "critic.hiddens": [4]},
    ),
    "gtrxl-deterministic": (
        "gtrxl",
        "3",
        "box:2",
        CORE
        | {"core.head_size": 2, "core.memory": 2, "core.feedforward": 4}
        | {"head.kind": "deterministic", "critic.quantiles": 3},
    ),
    "conv-c51": (
        "rainbow",
        "6x6x2",
        "2",
        CONV | {"head.hiddens": [3], "head.atoms": 5, "encoder.normalize": True},
    ),
    "impala-quantile": (
        "impala",
        "2x6x6",
        "2",
        SMALL | {"encoder.channels": [2], "head.kind": "quantile", "head.quantiles": 3},
    ),
    "multi-stream-iqn": (
        "multi-stream",
        "Dict(image=6x6x1, n=discrete:3)",
        "multidiscrete:2,2",
        {"encoder.filters": [[2, 3, 2]], "encoder.hiddens": [3, 3], "encoder.stream_hiddens": [2]}
        | {"encoder.embedding": 2, "head.kind": "iqn", "head.cosines": 4, "head.quantiles": 3},
    ),
    "no-head": ("mlp", "3", "2", SMALL | {"head.kind": "none", "encoder.block": "bro"}),
    "either-layout": (
        "cnn",
        "6x6x2",
        "2",
        CONV | {"either_layout": ["obs"], "encoder.layout": "chw"},
    ),
    "no-final-linear": ("vision", "6x6x2", "3", {"head.final_linear": False, "encoder.width": 0.1}),
    "icm": (
        "icm",
        "3",
        "2",
        SMALL | {"feature_size": 3, "inverse.hiddens": [3], "forward.hiddens": [3]},
    ),
    "rnd": ("rnd", "3", "2", SMALL | {"feature_size": 3, "predictor.hiddens": [3]}),
    **{name: (name, *NARROW[name]) for name in observe.ONE_OF_EACH_FACTORY if name in NARROW},
    "deepsets": ("deepsets", *NARROW["deepsets"]),
    "set-transformer": ("set-transformer", "4x3", "3", SETS),
    "simba-v2": ("simba-v2", "3", "box:2", CRITICS | {"critic.bins": 5}),
    "crossq": ("crossq", "3", "box:2", CRITICS),
    "rsl-rl": ("rsl-rl", "Dict(policy=3, critic=4)", "box:2", SMALL | {"encoder.normalize": True}),
    "conv1d-beta": ("mlp", "2x16", "box:2", SMALL | SIGNAL | {"head.kind": "beta"}),
}


def saved_models():
    outputs = {}
    for file, (name, obs, act, options) in SAVED.items():
        if (FILES / f"{file}.safetensors").exists():
            continue
        model = shaken(rlzoo.create_model(name, obs, act, options=options))
        model.update_statistics(model.example_inputs(4, 2))
        rlzoo.save(model, FILES / f"{file}.safetensors")
        outputs[f"{file}.safetensors"] = observe.outputs_on_fixed_input(model)
    return outputs


def write(name, document):
    """One line for each entry of an entry, so that the file stays small and readable."""
    blocks = [
        f"{json.dumps(key)}: {{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v, separators=',:')}" for k, v in part.items())
        + "\n}"
        for key, part in document.items()
    ]
    (HERE / name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    write("models.json", {name: observe.describe_model(name) for name in rlzoo.list_models()})
    with tempfile.TemporaryDirectory() as scratch:
        write("files.json", json.loads((HERE / "files.json").read_text()) | saved_models())
        surface = {"signatures": observe.signatures(), "flags": observe.flags()}
        surface |= {"options": observe.option_defaults(), "json": observe.json_keys(Path(scratch))}
        write("surface.json", surface)
