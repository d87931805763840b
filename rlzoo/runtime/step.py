"""The one-step function that every back end and every exported file runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor, nn

from rlzoo.contract.action_distribution import ActionDistribution, ByLeaf, scores_of
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK, FEEDBACK, Role, with_role
from rlzoo.torch_tools.placement import has_float64, tensor_on
from rlzoo.torch_tools.tensors import (
    ILLEGAL,
    Inputs,
    Tensors,
    at_least_float32,
    cast,
    float_reference,
)

RESET, GUMBEL, NORMAL, EXPLORATION = "reset", "noise.gumbel", "noise.normal", "exploration"
LOG_PROB, VALUE, POLICY = "log_prob", "value", "policy"
# Up to this many values, the caller adds them up sooner than a back end starts a kernel to do so.
_FEW_VALUES = 64

Exploration = Literal["sampling", "epsilon", "noise"]


@dataclass(frozen=True)
class StepPort:
    """One input of a Step. `shape` is without the batch axis. "noise" is unit normal."""

    name: str
    role: Role | Literal["reset", "gumbel", "exploration"]
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class StatePair:
    """An entry of the model's state, with the input that brings it and the output that follows."""

    entry: str
    before: str
    after: str


class Step(nn.Module):
    """Flat dict in, flat dict out, with no time axis. `ports` declares the inputs, in order.

    It gives `action`, any `action_chunk`, and the next state. The other outputs, and some inputs,
    are on request:

    sample       draw the action from noise inputs, instead of taking the mode
    masked       take `action_mask`
    mask_leaves  take the observation's mask leaves even if the network itself does not read them
    record       give `sample`, `log_prob` and `value`
    expose       give `policy`, which joins the outputs that decided the action
    checked      give some of `checks`, whose values have a finite sum only if all can be trusted
    valued       take what the critic reads, as `record` does
    seeded       take the noise that the model needs to act well, even without `sample`
    """

    #: Real observations, [rows, ...] by input, that `example` gives in place of random ones.
    observed: Inputs = MappingProxyType({})
    #: Whether its tensors may change between any two runs, with no notice.
    live: bool = False

    def __init__(
        self,
        model: Model,
        *,
        sample: bool = False,
        masked: bool = False,
        mask_leaves: bool = True,
        record: bool = False,
        expose: bool = False,
        checked: bool = False,
        valued: bool = False,
        seeded: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.sample, self.record, self.expose, self.checked = sample, record, expose, checked
        self.valued, self.has_log_prob = valued or record, model.has_log_prob
        like = float_reference(model)
        self.compute = like.dtype
        # Actions may be float64 or be fitted in it, which such a device leaves to the CPU.
        self.chooses_on_cpu = not has_float64(like.device)
        self.state = [StatePair(n, f"state.{n}", f"next_state.{n}") for n in model.state_ports]
        self.ports = {port.name: port for port in self._declare(masked, mask_leaves, seeded)}
        self.model_inputs = [name for name in model.input_ports if name in self.ports]
        most = 5 + 2 * len(model.layout.boxes) + len(self.state)
        self.checks = [f"check.{number}" for number in range(most)]
        self.eval()

    def _declare(self, masked: bool, mask_leaves: bool, seeded: bool) -> Iterator[StepPort]:
        model, inputs = self.model, self.model.input_ports
        valued = value_inputs(model) if self.valued else ()
        for port in with_role(inputs, "obs", *FEEDBACK, "target_return"):
            needed = mask_leaves or port.required or port.leaf not in model.mask_leaves
            if (port.acting and needed) or port.name in valued:
                yield StepPort(port.name, port.role, port.shape, port.dtype)
        if self.state or with_role(inputs, *FEEDBACK):
            yield StepPort(RESET, "reset", dtype=torch.bool)
        for pair, port in zip(self.state, model.state_ports.values(), strict=True):
            yield StepPort(pair.before, "state", port.shape, port.dtype)
        for port in with_role(inputs, "mask") if masked else ():
            yield StepPort(port.name, "mask", port.shape, port.dtype)
        noise = [
            StepPort(GUMBEL, "gumbel", model.layout.mask_shape),
            StepPort(NORMAL, "noise", (*model.layout.agents, model.layout.means)),
        ]
        if self.sample and model.has_log_prob:
            yield from (port for port in noise if 0 not in port.shape)
        # Noise that only training reads would use up draws, and change a seeded run.
        used = inputs if VALUE in model.output_ports else model.for_inference().input_ports
        for port in with_role(used, "noise"):
            if 0 not in port.shape and (self.sample or (seeded and port.acting)):
                yield StepPort(port.name, "noise", port.shape)
        if (self.sample or self.record) and exploration_of(model) != "sampling":
            yield StepPort(EXPLORATION, "exploration")

    def float_observations(self) -> list[str]:
        return [n for n, p in self.ports.items() if p.role == "obs" and p.dtype.is_floating_point]

    def given_inputs(self) -> list[str]:
        """The names of all inputs but the reset flag and the hidden state."""
        return [name for name, port in self.ports.items() if port.role not in ("reset", "state")]

    def example(self, batch: int, seed: int = 0) -> Tensors:
        """Random observations, the initial state, every action legal, and no reset or noise."""
        model = self.model
        inputs, state = model.example_inputs(batch, 1, seed=seed), model.initial_state(batch)
        known = {name: value[:, 0].contiguous() for name, value in inputs.items()}
        # Cloned, since one tensor used for two entries exports without error and wrongly.
        known |= {p.before: at_least_float32(state[p.entry]).detach().clone() for p in self.state}
        device = float_reference(model).device
        for name, rows in self.observed.items():
            # From one seed to the next, each row of the batch goes on through its own stretch.
            places = torch.arange(batch) * self.observed_calls(batch) + seed
            known[name] = tensor_on(rows[places % len(rows)], device)

        def blank(port: StepPort) -> Tensor:
            shape = (batch, *port.shape)
            return torch.full(shape, port.role == "mask", dtype=port.dtype, device=device)

        return {n: known[n] if n in known else blank(port) for n, port in self.ports.items()}

    def varied_example(self, batch: int, seed: int = 0) -> Tensors:
        """For a check: inputs with a random state, mask and noise, and some resets."""
        feeds, generator = self.example(batch, seed), torch.Generator().manual_seed(seed)
        for name, port in self.ports.items():
            value = feeds[name]
            if port.role == "mask":
                feeds[name] = torch.rand(value.shape, generator=generator) < 0.7
            elif port.role == "reset":
                feeds[name] = torch.arange(seed, seed + batch) % 3 == 2
            elif port.role in ("noise", "gumbel"):
                feeds[name] = torch.randn(value.shape, generator=generator)
            elif port.role == "state" and value.is_floating_point():
                feeds[name] = torch.rand(value.shape, generator=generator, dtype=value.dtype) - 0.5
        return feeds

    def observed_calls(self, batch: int) -> int:
        """How many examples of this batch size cover `observed`."""
        return -(-max(map(len, self.observed.values()), default=0) // batch)

    def observed_examples(self, batch: int) -> Iterator[Tensors]:
        return (self.example(batch, seed) for seed in range(self.observed_calls(batch)))

    def further(self, outputs: Inputs, dist: ActionDistribution) -> Tensors:
        """A subclass's own results."""
        return {}

    def arguments(self, feeds: Inputs) -> tuple[Tensors, Tensors, Tensor | None]:
        """The model's inputs, state and reset."""
        inputs = {name: feeds[name] for name in self.model_inputs}
        state = {pair.entry: feeds[pair.before] for pair in self.state}
        if self.compute != torch.float32:
            floats = (n for n, x in state.items() if x.is_floating_point())
            state |= {
                n: state[n].to(self.compute) for n in floats if n not in self.model.exact_state
            }
        return inputs, state, feeds.get(RESET)

    def forward(self, feeds: Inputs) -> Tensors:
        model = self.model
        outputs, state = model.one_step(*self.arguments(feeds))
        if self.compute != torch.float32:
            outputs = {name: at_least_float32(value) for name, value in outputs.items()}
        after = {pair.after: at_least_float32(state[pair.entry]) for pair in self.state}
        if self.chooses_on_cpu:
            outputs, feeds = ({n: x.cpu() for n, x in given.items()} for given in (outputs, feeds))
        if EXPLORATION in feeds:
            outputs[EXPLORATION] = feeds[EXPLORATION]

        dist = model.distribution(outputs)
        normal = feeds.get(NORMAL)
        sample = (
            dist.sample_leaves(feeds.get(GUMBEL), normal) if self.sample else dist.mode_leaves()
        )
        action = dist.fit_leaves(sample)
        result = {leaf.key("action"): action[leaf] for leaf in dist.layout.leaves}
        if (chunk := outputs.get(CHUNK)) is not None:
            every = ActionDistribution(model.layout, {"mean": chunk})
            result |= {f.key(CHUNK): x for f, x in every.fit_leaves(every.mode_leaves()).items()}
        if self.record:
            result |= {leaf.key("sample"): value.clone() for leaf, value in sample.items()}
            if normal is None and dist.continuous:
                normal = torch.zeros_like(dist.mean)
            if self.has_log_prob:
                result[LOG_PROB] = dist.log_prob_of_leaves(sample, normal)
            if VALUE in outputs:
                result[VALUE] = outputs[VALUE]
        if self.expose:
            means = outputs.get("mean") if chunk is None else chunk.flatten(1)
            parts = (scores_of(outputs), means, outputs.get("log_std"))
            result[POLICY] = torch.cat([part for part in parts if part is not None], -1)
        if self.checked:
            rest = [chunk, result.get(LOG_PROB), result.get(VALUE), *after.values()]
            watched = [*_deciding(model, feeds, outputs, sample, action), *rest]
            for name, x in zip(self.checks, watched, strict=True):
                if x is not None and x.is_floating_point():
                    x = cast(x, torch.float32)
                    # An ONNX graph cannot give one tensor under two names.
                    taken = any(x is other for other in (*result.values(), *after.values()))
                    result[name] = x.sum() if taken or x.numel() > _FEW_VALUES else x
        return self.further(outputs, dist) | result | after


class Waiting(Step):
    """A step between two decisions of a chunk. It gives only the next state, with its checks."""

    def forward(self, feeds: Inputs) -> Tensors:
        state = self.model.next_state(*self.arguments(feeds))
        after = {pair.after: at_least_float32(state[pair.entry]) for pair in self.state}
        sums = (x.float().sum() for x in after.values())
        return dict(zip(self.checks, sums, strict=False)) | after


def _deciding(
    model: Model, feeds: Inputs, outputs: Inputs, sample: ByLeaf, action: ByLeaf
) -> list[Tensor | None]:
    """The numbers behind an action. The action itself does not do: argmax and clipping hide NaN."""
    scores = scores_of(outputs)
    if scores is not None and (mask := model.action_mask(feeds)) is not None:
        # A legal score can sink to that of a masked entry, and a model may ignore the mask.
        scores = torch.where((scores > ILLEGAL / 2) == mask, scores, math.nan)
    found = [scores, outputs.get("mean")]
    for box in model.layout.boxes:
        found += [sample[box.leaf], action[box.leaf] if box.dtype == torch.float16 else None]
    return found


def value_inputs(model: Model) -> tuple[str, ...]:
    """The inputs that only `value` needs."""
    return model.critic_inputs if model.critic_inputs and VALUE in model.output_ports else ()


def exploration_of(model: Model) -> Exploration:
    outputs = model.output_ports
    if not model.has_log_prob:
        return "sampling"
    if "mean" in outputs:
        return "sampling" if "log_std" in outputs else "noise"
    return "sampling" if "logits" in outputs else "epsilon"
