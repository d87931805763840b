"""What `rlzoo forward` computes: one pass, a result for each given observation, or some play."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlzoo import memory
from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.weights import spoilt_weights, summed_up
from rlzoo.contract.action_distribution import ByLeaf
from rlzoo.contract.distributions import Gaussian, SquashedGaussian
from rlzoo.contract.model import Model
from rlzoo.data.stream import Chunk, Stepper, is_recurrent, model_calls
from rlzoo.envs.adapters import Env
from rlzoo.envs.rollout import Rollout, one_after_another, random_policy
from rlzoo.errors import NonFiniteError
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.arguments import STATE_KEPT
from rlzoo.runtime.devices import exact_float32, exact_on
from rlzoo.runtime.playing import played_stream
from rlzoo.spaces.leaves import MASK, assemble
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.placement import module_on, tensor_on
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, non_finite

_CHUNK_BYTES = 64 * 2**20
# A number in a list, and then as indented JSON.
_BYTES_TO_SHOW = 160


@dataclass(frozen=True)
class TensorSummary:
    shape: list[int]
    dtype: str
    min: float | None
    mean: float | None
    max: float | None

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSummary":
        x = tensor.double()
        values = [float(f(x)) if x.numel() else None for f in (torch.min, torch.mean, torch.max)]
        return cls(list(tensor.shape), str(tensor.dtype).removeprefix("torch."), *values)


@dataclass(frozen=True)
class PassResult:
    outputs: dict[str, TensorSummary]
    state: dict[str, TensorSummary]
    #: Of each batch element at its last step, nested as the space is. None if it cannot act.
    action: Any
    #: What is not finite, among the weights or the results. There is no action then.
    fault: str | None


@dataclass(frozen=True)
class PlayResult:
    steps: int
    #: The returns and lengths of the episodes that ended.
    returns: list[float]
    lengths: list[int]
    mean_return: float | None
    unfinished_return: float
    unfinished_length: int
    deterministic: bool
    backend: str
    backend_note: str
    seconds_acting: float


def random_play(model: Model, env: Env, batch: int, steps: int, seed: int) -> Chunk:
    """[batch, steps] inputs from a random policy. Each sequence starts an episode."""
    policy = random_policy(model, env)
    sequences = [
        played_stream(model, env, policy, steps, None if number else seed).whole()
        for number in range(batch)
    ]
    all_legal = torch.ones(1, steps, *model.layout.mask_shape, dtype=torch.bool)
    given = [{MASK: all_legal} | sequence.inputs for sequence in sequences]
    names = dict.fromkeys(name for sequence in sequences for name in sequence.inputs)
    inputs = {name: torch.cat([each[name] for each in given]) for name in names}
    return Chunk(inputs, torch.cat([sequence.reset for sequence in sequences]))


def run_pass(
    model: Model,
    inputs: Inputs,
    reset: Tensor | None,
    device: torch.device,
    *,
    seed: int,
    deterministic: bool,
) -> PassResult:
    """One call on [B, T, ...] inputs, from the initial state."""
    model = _on_device(model, device)
    inputs = {name: tensor_on(value, device) for name, value in inputs.items()}
    # A distribution would raise for a NaN without saying where it comes from.
    with probing(model, model.name), without_validation(), exact_float32():
        batch, steps = next(iter(inputs.values())).shape[:2]
        state, generator = model.initial_state(batch), torch.Generator().manual_seed(seed)
        if not deterministic:
            inputs |= model.sample_noise(batch, steps, generator)
        outputs, state = model(inputs, state, None if reset is None else reset.to(device))
        action, fault = None, _fault(model, inputs, outputs, state)
        if model.acts and fault is None:
            action = _as_lists(model, [_last_action(model, outputs, deterministic, generator)])
    return PassResult(_summaries(outputs), _summaries(state), action, fault)


def run_rows(
    model: Model, given: Chunk, device: torch.device, *, seed: int, deterministic: bool
) -> tuple[PassResult, dict[str, Any]]:
    """The pass, and the action and other values for each observation; none after a fault."""
    chunks = given.end_to_end().split(_rows_per_call(model, given.reset.numel()))
    stepper = Stepper(_on_device(model, device), given.inputs)
    model, recurrent = stepper.model, is_recurrent(stepper.model)
    calls = (call for chunk in chunks for call in model_calls(chunk, model, stepwise=True))
    generator = torch.Generator().manual_seed(seed)
    results, actions, fault = [], [], None
    with probing(model, model.name), without_validation(), exact_float32():
        for number, call in enumerate(calls):
            inputs, reset = stepper.prepare(call)
            if not deterministic:
                inputs |= model.sample_noise(len(reset), 1, generator)
            outputs = stepper.step(inputs, reset)
            results.append({name: x.cpu() for name, x in outputs.items()})
            # Looking for a fault reads every weight, which is too slow for each step.
            suspect = number == 0 or non_finite(outputs) or non_finite(stepper.state)
            if suspect and (fault := _fault(model, inputs, outputs, stepper.state)):
                fault = f"in row {number}, {fault}" if recurrent else fault
                break
            if model.acts:
                actions.append(_last_action(model, outputs, deterministic, generator))
                stepper.took({leaf: x[:, None] for leaf, x in actions[-1].items()})
        joined = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        values = {} if fault else {name: x.tolist() for name, x in _values(model, joined)}
    last = None
    if model.acts and not fault:
        values = {"action": _as_lists(model, actions), **values}
        last = _as_lists(model, actions[-1:]) if recurrent else values["action"]
    shown = {name: x.transpose(0, 1) if recurrent else x for name, x in joined.items()}
    return PassResult(_summaries(shown), _summaries(stepper.state), last, fault), values


def play(
    actor: Actor, model: Model, env: Env, steps: int, seed: int, progress: Callable[[int], None]
) -> PlayResult:
    """Let an Actor for one environment play so many steps, and time its calls."""
    seconds, taken = 0.0, 0

    def timed(obs: Any, **others: Any) -> Any:
        nonlocal seconds, taken
        with exact_on(actor.device):
            start = time.perf_counter()
            try:
                action = actor(obs, **others)
            except NonFiniteError as error:
                cause = str(error).removesuffix(STATE_KEPT).replace(" in environment 0", "")
                raise NonFiniteError(f"at step {taken + 1:,}, {cause.rstrip()}") from error
            seconds, taken = seconds + time.perf_counter() - start, taken + 1
        return action

    returns, lengths = [], []
    for step in itertools.islice(Rollout(model, timed, one_after_another(env, seed)), steps):
        returns += [episode.total_reward for episode in step.ended]
        lengths += [episode.length for episode in step.ended]
        if taken % (steps // 100 + 1) == 0:
            progress(taken)
    last = step.playing[0]
    unfinished = (0.0, 0) if last.done else (last.total_reward, last.length)
    mean = sum(returns) / len(returns) if returns else None
    return PlayResult(
        steps,
        returns,
        lengths,
        mean,
        *unfinished,
        deterministic=actor.deterministic,
        backend=actor.backend,
        backend_note=actor.backend_note,
        seconds_acting=seconds,
    )


def _rows_per_call(model: Model, rows: int) -> int:
    """Raises if one pass, or the results of all rows, would not fit in memory."""
    costs, layout = Costs(model), model.layout
    costs.require_room(1, 1)
    widths = sum(math.prod(port.shape) for port in model.output_ports.values())
    shown = 2 * math.prod(layout.agents) * (layout.logits + layout.means + 1) * _BYTES_TO_SHOW
    memory.require(rows * (16 * widths + shown), f"the result of {rows:,} rows", "Give fewer.")
    return costs.rows_within(_CHUNK_BYTES)


def _on_device(model: Model, device: torch.device) -> Model:
    if device.type == "cpu":
        return model
    model.require_torch(f"run on {device}")
    return module_on(copied(model, model.name), device)


def _last_action(
    model: Model, outputs: Inputs, deterministic: bool, generator: torch.Generator
) -> ByLeaf:
    """The action of each batch element at its last step, on the CPU."""
    dist = model.distribution({name: value[:, -1].cpu() for name, value in outputs.items()})
    action = dist.to_action(dist.mode() if deterministic else dist.sample(generator))
    return {leaf: leaf.pick(action) for leaf in model.layout.leaves}


def _as_lists(model: Model, batches: list[ByLeaf]) -> Any:
    """Batches of actions as one, in lists and nested as the space is."""
    lists = {f.path: torch.cat([x[f] for x in batches]).tolist() for f in model.layout.leaves}
    return assemble(model.act_space, lists.__getitem__)


def _fault(model: Model, inputs: Inputs, outputs: Inputs, state: Inputs) -> str | None:
    """What is not finite, among the weights or these results."""
    results = {**outputs, **{f"state.{name}": value for name, value in state.items()}}
    if model.acts and (legal := model.action_mask(inputs)) is not None:
        # Minus infinity is a fair score for an action that the mask forbids.
        for name in {"logits", "q"} & outputs.keys():
            if (scores := outputs[name]).shape == legal.shape:
                results[name] = scores.masked_fill(~legal & scores.isneginf(), 0)
    # An entry that starts out infinite, as a running maximum does, may stay so.
    for name in non_finite(model.initial_state(1)).keys() & state.keys():
        results[f"state.{name}"] = state[name].masked_fill(state[name].isinf(), 0)
    spoilt = non_finite(results)
    if weights := list(spoilt_weights(model, outputs_finite=not spoilt)):
        return summed_up(weights)
    if not spoilt:
        return None
    where = ", ".join(f"{count:,} values of {name}" for name, count in spoilt.items())
    if given := non_finite(inputs):
        return f"{where} are not finite, and neither is the input {', '.join(given)}."
    return (
        f"{where} are not finite, although the weights and the inputs are. Look for a division by "
        "zero, an overflow, or the logarithm or root of a negative number."
    )


def _summaries(tensors: Inputs) -> dict[str, TensorSummary]:
    return {name: TensorSummary.of(value) for name, value in tensors.items()}


def _values(model: Model, timed: Inputs) -> Iterator[tuple[str, Tensor]]:
    """[rows, 1, ...] outputs -> those of probs, q, mean, std and value that exist."""
    outputs = {name: x[:, 0] for name, x in timed.items()}
    rows = (len(next(iter(outputs.values()))), *model.layout.agents)
    if model.acts:
        dist = model.distribution(outputs)
        if dist.discrete and "logits" in outputs:
            yield "probs", _side_by_side([piece.probs() for piece in dist.discrete], rows)
        if "q" in outputs and outputs["q"].shape == (*rows, model.layout.logits):
            yield "q", outputs["q"].masked_fill(outputs["q"] <= ILLEGAL / 2, -torch.inf)
        normals = [p.base if isinstance(p, SquashedGaussian) else p for p in dist.continuous]
        if normals and "log_std" in outputs and all(isinstance(p, Gaussian) for p in normals):
            gaussians: list[Any] = normals
            yield "mean", _side_by_side([p.mean for p in gaussians], rows)
            yield "std", _side_by_side([p.log_std.exp().expand_as(p.mean) for p in gaussians], rows)
        elif normals:
            yield "mean", _side_by_side([piece.mode() for piece in dist.continuous], rows)
    for name in ("value", "intrinsic_reward"):
        if name in outputs:
            yield name, outputs[name]


def _side_by_side(parts: list[Tensor], rows: tuple[int, ...]) -> Tensor:
    return torch.cat([part.reshape(*rows, -1) for part in parts], -1)
