"""A policy that acts otherwise than it trains: by its mode, or for want of its hidden state."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.counting.trace import Trace, trace
from rlzoo.analysis.findings.finding import Fault, fault_at
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_names
from rlzoo.errors import RlzooError
from rlzoo.graph.calls import TorchCall
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import RECURRENT
from rlzoo.graph.size_limits import SMALL_PASS
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.nested import tensors_in

_BATCH_SIZE = 4
_EFFECT = (
    "so an update sees another policy than the one that acted, and PPO's first ratio is not 1."
)
_REMEDIES = {
    "drops values at random": "Remove the dropout, or keep the network in eval mode throughout.",
    "samples its slopes at random": "Use a fixed activation.",
    "normalises by the batch": "Use a LayerNorm, or keep the network in eval mode throughout.",
}


def train_eval_gaps(costs: Costs) -> Iterator[Fault]:
    """Look only on the way to the action, since dropout in a critic is often meant."""
    model = costs.model
    if not (model.acts and model.runs) or model.supervised or model.declared_graph is not None:
        return
    if not costs.trace.model.has_log_prob:
        # No update compares its probabilities with those that it acted by.
        return
    deciding = acting_names(costs.trace.model.output_ports)
    built_in = model.recipe is not None and not model.recipe.runs_user_code
    suspects = any(
        node.call and _train_mode_effect(node.call, assumed=True) for node in costs.trace.nodes
    )
    faults: list[Fault] = []
    with suppress(RlzooError, RuntimeError, TypeError):
        if suspects:
            faults = list(_known_calls(trace(costs.trace.model, every_path=True), deciding))
        small = not costs.on_meta and costs.pass_bytes(_BATCH_SIZE, 1) < SMALL_PASS
        if not (faults or built_in) and small and not _has_learned_noise(costs, deciding):
            faults = list(_own_code(model, deciding))
    yield from faults


def _known_calls(training: Trace, deciding: list[str]) -> Iterator[Fault]:
    needed = training.needed_for(deciding)
    found: dict[str, list[Node]] = {}
    for node in training.nodes:
        if node in needed and node.call and (effect := _train_mode_effect(node.call)):
            found.setdefault(effect, []).append(node)
    for effect, nodes in found.items():
        more = len({node.layer for node in nodes}) - 1
        others = f" So {'do' if more > 1 else 'does'} {more} more." if more else ""
        yield fault_at(nodes[0], f"{effect} in train mode, {_EFFECT}{others} {_REMEDIES[effect]}")


def _train_mode_effect(call: TorchCall, *, assumed: bool = False) -> str | None:
    """What a call does in train mode alone; with `assumed`, what it would do there."""
    drops, slopes, batch = _REMEDIES
    name = call.name
    training: Any = False
    if "dropout" in name:
        rate, training = (
            call.arg(1, "p", 0.5),
            call.arg(2, "training", call.kwargs.get("train", True)),
        )
    elif name == "multi_head_attention_forward":
        rate, training = call.arg(10, "dropout_p", 0), call.arg(13, "training", True)
    elif name == "scaled_dot_product_attention":
        rate, training = call.arg(4, "dropout_p", 0), True
    elif name in RECURRENT and len(call.args) == 9 and isinstance(call.args[3], bool):
        rate, training = call.args[5] * (call.args[4] > 1), call.args[6]
    elif name == "rrelu":
        return slopes if assumed or call.arg(3, "training", False) else None
    elif name == "batch_norm":
        return batch if assumed or call.arg(5, "training", False) else None
    else:
        return None
    return drops if isinstance(rate, float | int) and rate > 0 and (assumed or training) else None


def _has_learned_noise(costs: Costs, deciding: list[str]) -> bool:
    """Parameters that act only in train mode, as a noisy net's do, are there to explore."""
    in_eval = {node.name for node in costs.trace.needed_for(deciding) if node.parameter is not None}
    return bool(costs.acting_parameters - in_eval)


def _own_code(model: Model, deciding: list[str]) -> Iterator[Fault]:
    """Compare the results of both modes, which alone show code that reads `self.training`."""
    model = copied(model, model.name, shared=True)
    # Train mode first, so that both passes have the statistics that it leaves behind.
    (trained, in_training), (acted, in_eval) = _pass(model, True), _pass(model, False)
    if any(_differ(trained[name], acted[name]) for name in deciding if name in trained):
        shared = (name for name in in_training if name in in_eval)
        layer = next((name for name in shared if _differ(in_training[name], in_eval[name])), "")
        yield (
            layer,
            f"{layer or 'The model'} computes something else in train mode, {_EFFECT} Keep the "
            "network in one mode throughout, unless that is meant.",
        )


def _pass(model: Model, training: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs, and the first result of each layer in the order in which they end."""
    results: dict[str, Tensor] = {}

    def keep(name: str, result: Any) -> None:
        for tensor in tensors_in(result).values():
            results.setdefault(name, tensor.clone())

    with probing(model, model.name), without_validation(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with watching(model.train(training), leave=keep):
            outputs, _ = model(
                model.example_inputs(_BATCH_SIZE, 1), model.initial_state(_BATCH_SIZE), None
            )
    return outputs, results


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether they differ by more than two kernels for the same layer do."""
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return False
    tolerance = max(1e-3, 10 * torch.finfo(a.dtype).eps)
    return bool((a - b).abs().max() > tolerance * b.abs().max())


def frozen_state(costs: Costs) -> Iterator[Fault]:
    declared = costs.model.declared_graph
    for layer in declared.frozen_cells if declared else ():
        yield (
            layer,
            f"{layer} takes one recurrent step from a state that is a constant of the file, so the "
            "policy forgets at every step what it was trained to remember. Export it again, with "
            "the whole hidden state as inputs and the next state as outputs.",
        )
