"""What a release promises, read through its public surface, so that any commit can run this."""

import inspect
import json
import math
import os
from pathlib import Path

import numpy as np
import torch
import typer
from typer.testing import CliRunner

import rlzoo
from rlzoo.cli.app import app

HERE = Path(__file__).parent
FILES = HERE / "files"
BATCH, TIME = 2, 3
# Of each output, this many evenly spaced values are kept.
KEPT = 8

MODEL_METHODS = (
    *("__init__", "bind", "forward", "initial_state", "one_step", "distribution", "for_inference"),
    *("example_inputs", "update_statistics", "action_mask", "state_shapes", "noise_shapes"),
    *("input_leaves", "validated", "require_policy", "require_batch_first"),
)
DISTRIBUTION_METHODS = (
    *("sample", "sample_with_log_prob", "mode", "to_action", "log_prob", "entropy", "kl"),
)
KINDS = {
    "encoder": ("dense", "conv", "impala", "multi-stream"),
    "core": ("none", "lstm", "gru", "mingru", "gtrxl"),
    "head": ("stochastic", "squashed", "deterministic", "q", "c51", "quantile", "iqn", "none"),
    "critic": ("value", "q", "none"),
}


def fixed_values(leaf, phase):
    """[BATCH, TIME, *shape] values in the leaf's space, from arithmetic alone."""
    shape = (BATCH, TIME, *leaf.shape)
    share = (np.arange(math.prod(shape)).reshape(shape) * 0.618034 + 0.37 * phase) % 1
    low, high = (np.clip(bound.astype(np.float64), -255, 255) for bound in leaf.bounds)
    if leaf.dtype.kind == "f":
        low, high = np.maximum(low, -2), np.minimum(high, 2)
        return (low + share * (high - low)).astype(leaf.dtype)
    return np.floor(low + share * (high - low + 1)).astype(leaf.dtype)


def outputs_on_fixed_input(model):
    leaves = enumerate(sorted(model.input_leaves().items()))
    inputs = {name: torch.from_numpy(fixed_values(leaf, phase)) for phase, (name, leaf) in leaves}
    if "prev_reward" in model.reads:
        inputs["prev_reward"] = torch.linspace(-2, 2, BATCH * TIME).view(BATCH, TIME)
    reset = torch.tensor([[False, True, False], [False, False, False]])
    with torch.no_grad():
        outputs, state = model.eval()(inputs, None, reset)
    results = outputs | {f"state.{name}": value for name, value in state.items()}
    return {name: digest(value) for name, value in results.items()}


def digest(tensor):
    flat = torch.as_tensor(tensor).double().flatten()
    kept = flat[torch.linspace(0, len(flat) - 1, min(KEPT, len(flat))).long()]
    values = [*kept.tolist(), flat.abs().mean().item()]
    return {"shape": list(tensor.shape), "values": [float(f"{v:.6g}") for v in values]}


def describe_model(name):
    model = rlzoo.create_model(name, seed=0)
    layers = rlzoo.summarize(model, batch=2, seq=3).to_dict()["layers"]
    return {
        "state_dict": {key: list(value.shape) for key, value in model.state_dict().items()},
        "options": model.options,
        "layers": [
            [layer[key] for key in ("name", "type", "output_shape", "params", "macs")]
            for layer in layers
        ],
        "outputs": outputs_on_fixed_input(model),
    }


def signatures():
    from rlzoo.cli.entry import main
    from rlzoo.interop import sb3

    model = rlzoo.create_model("mlp")
    distribution = type(model.distribution(model(model.example_inputs())[0]))
    functions = {name: getattr(rlzoo, name) for name in rlzoo.__all__ if name.islower()}
    functions |= {"main": main, "policy_kwargs": sb3.policy_kwargs}
    for label, owner, names in (
        ("Model", rlzoo.Model, MODEL_METHODS),
        ("Actor", rlzoo.Actor, ("__init__", "__call__", "step", "load_weights")),
        ("distribution", distribution, DISTRIBUTION_METHODS),
        ("layout", type(model.layout), ("masked",)),
        ("ZooExtractor", sb3.ZooExtractor, ("__init__",)),
    ):
        functions |= {f"{label}.{name}": getattr(owner, name) for name in names}
    return {name: parameters(function) for name, function in functions.items()}


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        for name, command in commands.items()
    }


def printed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def option_defaults():
    requests = {f"{part}.kind={kind}": "mlp" for part, kinds in KINDS.items() for kind in kinds}
    requests |= {"beta=0.2": "icm", "feature_size=512": "rnd"}
    found = {}
    for setting, name in requests.items():
        part = setting.partition(".kind")[0] if name == "mlp" else ""
        options = printed("info", name, "--set", setting)["options"]
        found[f"{name} {setting}"] = {
            option["key"]: option["default"]
            for option in options
            if option["key"].startswith(part) or (setting == "core.kind=none")
        }
    return found


def json_keys(folder):
    torch.save({"weight": torch.zeros(2, 3)}, bare := folder / "bare.pt")
    run = os.fspath(FILES / "bench-1.json")
    commands = {
        "list": "list lstm",
        "list with spaces": "list lstm --obs 4",
        "info": "info dqn",
        "inspect": "inspect cnn --set core.kind=gru",
        "forward": "forward lstm --env CartPole-v1 --steps 3",
        "bench": "bench mlp --mode forward --device cpu --batch 1 --seconds 0.001",
        "check": "check mlp",
    }
    documents = {label: printed(*command.split()) for label, command in commands.items()}
    documents["inspect a bare file"] = printed("inspect", bare)
    documents["compare"] = printed("compare", run, run)
    documents["export"] = printed("export", "gru", "--dtype=float16", "-o", folder / "a.pt2")
    return {label: sorted(key_paths(document)) for label, document in documents.items()}


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{path}/{key}" for key in value}
    return paths.union(*(key_paths(item, f"{path}/{key}") for key, item in value.items()))


def sb3_log_probs(agent):
    obs = torch.linspace(-1, 1, 12).view(3, 4)
    with torch.no_grad():
        return {"log_probs": digest(agent.policy.get_distribution(obs).distribution.logits)}


def rllib_logits(module):
    state = {name: torch.tensor(value)[None] for name, value in module.get_initial_state().items()}
    batch = {"obs": torch.linspace(-1, 1, 12).view(1, 3, 4), "state_in": state}
    return {"logits": digest(module.forward_inference(batch)["action_dist_inputs"])}
