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

# Those that the user docs show. The others may change.
MODEL_METHODS = (
    *("__init__", "forward", "initial_state", "one_step", "distribution", "for_inference"),
    *("example_inputs", "update_statistics", "action_mask", "noise_shapes", "parameter_groups"),
    *("after_update", "aim_for", "imagine"),
)
FAMILY_METHODS = {
    "bbf": ("imagine",),
    "dreamerv3-xs": ("imagine", "reconstruction_targets"),
    "tdmpc2-1m": ("imagine", "policy_at", "q_at"),
    "muzero": ("imagine",),
    "efficientzero": ("imagine", "project"),
    "decision-transformer": ("one_pass", "aim_for"),
    "qmix": ("mix",),
}
DISTRIBUTION_METHODS = (
    *("sample", "sample_with_log_prob", "mode", "to_action", "log_prob", "entropy", "kl"),
)
KINDS = {
    "encoder": ("dense", "conv", "impala", "multi-stream", "conv1d", "timm"),
    "core": ("none", "lstm", "gru", "mingru", "gtrxl"),
    "head": (
        *("stochastic", "squashed", "beta", "deterministic", "q", "c51", "quantile", "iqn"),
        "none",
    ),
    "critic": ("value", "q", "none"),
}
ONE_OF_EACH_FACTORY = (
    *("bbf", "dreamerv3-xs", "tdmpc2-1m", "decision-transformer", "act", "alphazero", "muzero"),
    *("efficientzero", "qmix", "mappo", "diffusion-policy", "fql", "icm", "rnd"),
)
# These take seconds to initialise or to run. The small saved files hold their families' outputs.
SHAPES_ONLY = ("act", "bbf", "diffusion-policy", "dreamerv3-s", "tdmpc2-5m", "tdmpc2-19m")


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
    leaves = sorted((name, port.leaf) for name, port in model.input_ports.items() if port.leaf)
    inputs = {name: torch.from_numpy(fixed_values(x, n)) for n, (name, x) in enumerate(leaves)}
    if port := model.input_ports.get("target_chunk"):
        shape = (BATCH, TIME, *port.shape)
        inputs[port.name] = torch.linspace(-1, 1, math.prod(shape)).view(shape)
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
    if name in SHAPES_ONLY:
        return declarations(outline(name))
    model = rlzoo.create_model(name, seed=0)
    layers = rlzoo.summarize(model, batch=2, seq=3).to_dict()["layers"]
    return declarations(model) | {
        "layers": [[x[key] for key in ("name", "output_shape", "params", "macs")] for x in layers],
        "outputs": outputs_on_fixed_input(model),
    }


def outline(name):
    with torch.device("meta"):
        return rlzoo.create_model(name)


def declarations(model):
    ports = [*model.input_ports.values(), *model.state_ports.values(), *model.output_ports.values()]
    return {
        "state_dict": {key: list(value.shape) for key, value in model.state_dict().items()},
        "options": model.options,
        "ports": [[p.role, p.name, list(p.shape), p.acting, p.required] for p in ports],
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
        ("Bins", rlzoo.Bins, ("__init__", "targets", "loss", "project", "mean", "support")),
        ("Quantiles", rlzoo.Quantiles, ("__init__", "targets", "loss", "fractions")),
        ("TeamEnv", rlzoo.TeamEnv, ("__init__",)),
        *((name, type(outline(name)), methods) for name, methods in FAMILY_METHODS.items()),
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
    found = {}
    for setting, name in requests.items():
        part = setting.partition(".kind")[0]
        options = printed("info", name, "--set", setting)["options"]
        found[f"{name} {setting}"] = {
            option["key"]: option["default"]
            for option in options
            if option["key"].startswith(part) or (setting == "core.kind=none")
        }
    for name in ONE_OF_EACH_FACTORY:
        found[name] = {x["key"]: x["default"] for x in printed("info", name)["options"]}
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
        "inspect a world model": "inspect tdmpc2-1m --set width=8",
        "fit": "fit mlp --params 200",
        "diagnose": "diagnose gru --set core.size=4 --env CartPole-v1 --steps 40",
        "diff": "diff mlp actor-critic",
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
