"""Acting fast: NumPy observations in, NumPy actions out."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
import torch

from rlzoo import limits, memory
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, is_interrupt, shorten
from rlzoo.runtime.arguments import conformed, require_within
from rlzoo.runtime.backends import table as selection
from rlzoo.runtime.backends.in_torch import Program
from rlzoo.runtime.buffers import Array, Arrays, Buffers, noise_stream
from rlzoo.runtime.devices import resolve_device, thread_count, torch_threads
from rlzoo.runtime.drift import Drift, measure_drift
from rlzoo.runtime.reloading import require_same_weights, take_the_rest
from rlzoo.runtime.step import (
    EXPLORATION,
    GUMBEL,
    NORMAL,
    POLICY,
    STATE,
    Step,
    dtype_name,
    example_feeds,
    snapshot,
)
from rlzoo.spaces.leaves import MASK, assemble
from rlzoo.torch_tools.sizes import layer_widths, weight_bytes
from rlzoo.torch_tools.tensors import Inputs, Tensors

_log = logging.getLogger("rlzoo")


@dataclass(frozen=True)
class Record:
    """One step, for a rollout buffer."""

    #: Ready for `env.step`.
    action: Any
    #: The action before clipping, which `log_prob` belongs to.
    sample: Any
    log_prob: Array
    #: None for a model without a state-value critic.
    value: Array | None


class Actor:
    """Runs a snapshot of a policy on a batch of environments, holding its state.

    `backend` is auto, eager, onnx, compile or cudagraph. Afterwards `actor.backend` names the
    one in use and `actor.backend_note` says why. docs/actor.md has the details.
    """

    _level: float

    def __init__(
        self,
        model: Model,
        *,
        num_envs: int = 1,
        backend: str = "auto",
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float32",
        deterministic: bool = False,
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.num_envs = limits.count("num_envs", num_envs, limits.BATCH)
        self.threads = None if threads is None else thread_count(threads)
        self.device = resolve_device(device)
        self.dtype = dtype_name(dtype)
        self.deterministic = deterministic
        if seed is not None and not isinstance(seed, Integral):
            raise RlzooError(f"seed must be a whole number, not {shorten(repr(seed))}.")
        backend = selection.backend_name(str(backend))
        selection.require_usable(backend, self.device, self.dtype)
        with torch_threads(self.threads), torch.inference_mode(False):
            self._model = snapshot(model, self.device, self.dtype)
            self._model.require_policy()
            self._allocate(seed)
            self._programs: dict[tuple[bool, bool], Program] = {}
            self._choose(backend)
            #: How far `dtype` moves the outputs; None for float32.
            self.drift: Drift | None = None if self.dtype == "float32" else self._drift(model)

    def __call__(self, obs: Any, *, reset: Any = None, mask: Any = None, reward: Any = None) -> Any:
        """Actions for `env.step`. No critic runs."""
        outputs = self._advance(False, obs, reset, mask, reward)
        if reset is not None and self._critic_state and self._optional["reset"].any():
            for memory_of_critic in self._critic_state:
                memory_of_critic[torch.from_numpy(self._optional["reset"])] = 0
        return outputs["action"] if "action" in outputs else self._nested(outputs, "action")

    def step(self, obs: Any, *, reset: Any = None, mask: Any = None, reward: Any = None) -> Record:
        """The action, with its sample before clipping, its log-probability and the value."""
        outputs = self._advance(True, obs, reset, mask, reward)
        action, sample = self._nested(outputs, "action"), self._nested(outputs, "sample")
        return Record(action, sample, outputs["log_prob"], outputs.get("value"))

    def load_weights(self, model: Model) -> None:
        """Take new weights of the same architecture. The state stays; nothing is exported again."""
        with torch_threads(self.threads):
            self._model.load_state_dict(require_same_weights(self._model, model))
            take_the_rest(self._model, model)
        for program in self._programs.values():
            program.refresh()

    def __reduce__(self) -> NoReturn:
        # A copy's arrays would no longer be the memory that its back end reads.
        raise RlzooError(
            "an Actor cannot be copied or pickled. Send the model, and make one there."
        )

    @property
    def state(self) -> Arrays:
        """A copy of the memory, batch-first, and of the previous action if the model reads it."""
        state = {name: value.cpu().numpy().copy() for name, value in self._buffers.state.items()}
        return state | {name: array.copy() for name, array, _ in self._previous}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        current = self.state
        needed = self._model.for_inference().state_shapes().keys()
        if not isinstance(state, Mapping) or not needed <= state.keys() <= current.keys():
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise RlzooError(f"the state must be a dict with {list(current)}, not {found}.")
        checked = {n: conformed(f"the state entry {n!r}", v, current[n]) for n, v in state.items()}
        for name, array in ({n: np.zeros_like(a) for n, a in current.items()} | checked).items():
            if name in self._buffers.state:
                self._buffers.state[name].copy_(torch.from_numpy(array.copy()))
            else:
                self._buffers.arrays[name][...] = array

    @property
    def epsilon(self) -> float | None:
        """A Q-network's chance of a random legal action; None for other models."""
        return self._level if self._explores_by == "epsilon" else None

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._set_level("epsilon", value, 1.0)

    @property
    def noise(self) -> float | None:
        """The std of a deterministic actor's exploration noise; None for other models."""
        return self._level if self._explores_by == "noise" else None

    @noise.setter
    def noise(self, value: float) -> None:
        self._set_level("noise", value, 1e30)

    def _advance(self, record: bool, obs: Any, reset: Any, mask: Any, reward: Any) -> Arrays:
        for name, path, target in self._observed:
            value = obs
            try:
                for key in path:
                    value = value[key]
            except (LookupError, TypeError):
                raise RlzooError(
                    f"the observation has no {name}. It must be nested as the space is."
                ) from None
            usual = type(value) is np.ndarray and value.shape == target.shape
            if not usual or value.dtype != target.dtype:
                value = conformed(name, value, target, self._model.input_ports[name])
            target[...] = value
        for name, target, low, high in self._choices:
            require_within(name, target, low, high)
        if self._written or reset is not None or reward is not None or mask is not None:
            for name, value in (("reset", reset), ("prev_reward", reward), (MASK, mask)):
                if value is not None or name in self._written:
                    self._write(name, value)
        program = self._programs.get((record, mask is not None))
        if program is None:
            program = self._program(self.backend, record, mask is not None)
            self._programs[record, mask is not None] = program
        for target, stream in self._noise:
            target[...] = next(stream)
        outputs = program.run()
        for _, target, source in self._previous:
            target[...] = outputs[source]
        return outputs

    def _write(self, name: str, value: Any) -> None:
        """Set an optional input, or clear what an earlier call left in it."""
        target = self._optional.get(name)
        if target is None:
            raise RlzooError("a mask needs discrete actions, and this model has none.")
        if value is None:
            target.fill(0)
            self._written.discard(name)
            return
        usual = type(value) is np.ndarray and value.shape == target.shape
        if not usual or (target.dtype == bool and value.dtype != bool):
            value = conformed(name.removeprefix("prev_").removeprefix("action_"), value, target)
        target[...] = value
        self._written.add(name)

    def _nested(self, outputs: Arrays, prefix: str) -> Any:
        layout = self._model.layout
        by_path = {leaf.path: outputs[leaf.key(prefix)] for leaf in layout.leaves}
        return assemble(layout.space, by_path.__getitem__)

    def _set_level(self, name: str, value: float, most: float) -> None:
        if self._explores_by != name or self.deterministic:
            how = "is deterministic" if self.deterministic else f"explores by {self._explores_by}"
            raise RlzooError(f"{name} would have no effect: this Actor {how}.")
        if not isinstance(value, Real) or not 0 <= float(value) <= most:
            raise RlzooError(f"{name} must be between 0 and {most:g}, not {value!r}.")
        self._level = float(value)
        self._buffers.arrays[EXPLORATION][...] = value

    def _allocate(self, seed: int | None) -> None:
        model, layout, count = self._model, self._model.layout, self.num_envs
        row = example_feeds(model, 1)
        with torch.no_grad(), layer_widths(model, 2) as widths:
            outputs, _ = model(model.example_inputs(2, 1), model.initial_state(2), None)
        # Generous room for activations, which the back ends allocate as they please.
        row_bytes = 8 * sum(4 * value.numel() for value in row.values()) + 64 * layout.logits
        row_bytes += 2 * 4 * max(widths, default=0)
        what = f"an Actor for {count:,} environments"
        memory.require(count * row_bytes + weight_bytes(model), what, "Use fewer environments.")
        self._has_value = "value" in outputs
        self._explores_by = _exploration_of(outputs)
        self._level = 0.0 if self.deterministic else model.exploration

        feeds = {name: value.expand(count, *value.shape[1:]) for name, value in row.items()}
        feeds |= {n: torch.zeros_like(v) for n, v in feeds.items() if n.startswith("prev_")}
        if layout.logits:
            feeds[MASK] = torch.ones(count, layout.logits, dtype=torch.bool)
        noise = {GUMBEL: (layout.logits,), NORMAL: (layout.means,), **model.noise_shapes()}
        noise = {
            n: (count, *s) for n, s in noise.items() if math.prod(s) and not self.deterministic
        }
        feeds |= {name: torch.zeros(shape) for name, shape in noise.items()}
        if self._explores_by != "sampling":
            feeds[EXPLORATION] = torch.tensor([self._level])
        self._buffers = Buffers({n: v.contiguous() for n, v in feeds.items()}, self.device)

        arrays = self._buffers.arrays
        rng = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        self._noise = [(arrays[name], noise_stream(name, s, rng)) for name, s in noise.items()]
        self._observed = [(f.key("obs"), f.path, arrays[f.key("obs")]) for f in model.obs_leaves]
        choices = [leaf for leaf in model.obs_leaves if leaf.categorical]
        self._choices = [(f.key("obs"), arrays[f.key("obs")], *f.bounds) for f in choices]
        acting = model.for_inference().state_shapes()
        self._critic_state = [x for name, x in self._buffers.state.items() if name not in acting]
        self._previous = [
            (name, arrays[name], leaf.key("action"))
            for leaf in layout.leaves
            if (name := leaf.key("prev_action")) in arrays
        ]
        # A model that reads neither still has them checked, so that loops work with any model.
        unread = {"reset": np.zeros(count, bool), "prev_reward": np.zeros(count, np.float32)}
        self._optional = unread | {n: arrays[n] for n in (*unread, MASK) if n in arrays}
        self._written: set[str] = set()

    def _program(self, backend: str, record: bool, masked: bool) -> Program:
        model = self._model if record and self._has_value else self._model.for_inference()
        expose = self.dtype != "float32"
        step = Step(model, sample=not self.deterministic, record=record, expose=expose)
        names = [
            name
            for name in self._buffers.tensors
            if (masked or name != MASK) and (not name.startswith(STATE) or name in step.own_keys)
        ]
        with torch_threads(self.threads), torch.inference_mode(False), self._keeping_state():
            return selection.BACKENDS[backend](step, self._buffers, names, self.threads, self.dtype)

    def _choose(self, backend: str) -> None:
        names = selection.candidates(self.device, self.dtype) if backend == "auto" else [backend]
        programs = {names[0]: self._program(names[0], False, False)}
        notes = ["as requested" if backend != "auto" else "the only candidate"]
        for name in names[1:]:
            try:
                programs[name] = self._program(name, False, False)
            except RlzooError as error:
                if is_interrupt(error):
                    raise KeyboardInterrupt from None
                notes = [f"{name} is unusable: {shorten(error, 200)}"]
        self.backend = names[0]
        if len(programs) > 1:
            with self._keeping_state():
                seconds = selection.race(programs)
            self.backend = min(seconds, key=seconds.__getitem__)
            notes = [f"{name} took {1e6 * time:,.0f} µs" for name, time in seconds.items()]
        self.backend_note = ", ".join(notes)
        self._programs[False, False] = programs[self.backend]
        _log.info("%s acts through %s (%s)", self._model.name, self.backend, self.backend_note)

    def _drift(self, model: Model) -> Drift:
        buffers = self._buffers
        # The Actor's noise buffers are still zero, and zero noise must stand on both sides.
        calm = {name: torch.zeros(self.num_envs, *s) for name, s in model.noise_shapes().items()}

        def policy(feeds: Inputs) -> torch.Tensor:
            for name, value in feeds.items():
                buffers.staged.get(name, buffers.tensors[name]).copy_(value)
            return torch.from_numpy(self._programs[False, False].run()[POLICY])

        with self._keeping_state():
            drift = measure_drift(model, self.num_envs, policy, {} if self.deterministic else calm)
        self._optional["prev_reward"].fill(0)
        if drift.overflows:
            warnings.warn(f"In {self.dtype}, {model.name}'s {drift}.", stacklevel=3)
        return drift

    @contextmanager
    def _keeping_state(self) -> Iterator[None]:
        """For trial runs, which would advance the memory."""
        before = self.state
        try:
            yield
        finally:
            self.state = before


def acting_program(actor: Actor) -> Program:
    """What runs when `actor` is called without a mask."""
    return actor._programs[False, False]


def _exploration_of(outputs: Tensors) -> str:
    if "mean" in outputs:
        return "sampling" if "log_std" in outputs else "noise"
    return "sampling" if "logits" in outputs else "epsilon"
