"""Acting fast: NumPy observations in, NumPy actions out."""

import logging
import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NoReturn

import torch

from rlzoo import limits
from rlzoo.contract.action_distribution import no_density
from rlzoo.contract.model import Model
from rlzoo.contract.ports import TARGET_RETURN
from rlzoo.data.columns import Columns, require_data
from rlzoo.data.reading import read_observations
from rlzoo.errors import RlzooError, shorten
from rlzoo.guard.scope import guard
from rlzoo.runtime.arguments import Arguments
from rlzoo.runtime.backends import table as backends
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.carried import CarriedState
from rlzoo.runtime.chunks import Chunks
from rlzoo.runtime.devices import resolve_device, thread_count, torch_threads, untested_note
from rlzoo.runtime.drift import Drift, most_changed
from rlzoo.runtime.levels import Level, checked_level
from rlzoo.runtime.live import LiveWeights
from rlzoo.runtime.noise import EpisodeNoise, Noise
from rlzoo.runtime.programs import Programs, Variant
from rlzoo.runtime.reloading import require_same_weights, take_the_rest
from rlzoo.runtime.shortcut import Shortcut, shortcut_to
from rlzoo.runtime.snapshot import dtype_name, require_finite_weights, snapshot
from rlzoo.runtime.step import EXPLORATION, LOG_PROB, VALUE, exploration_of
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.tensors import Array, Arrays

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
    """Runs a snapshot of `model` on `num_envs` environments, and carries their hidden state.

    A call takes a batch of NumPy observations, and returns actions that are ready for `env.step`.
    They are sampled from `seed`, unless `deterministic` is set. The network runs on `device`, with
    torch's number of CPU `threads` unless given.

    `backend` is auto, eager, onnx, native, compile or cudagraph. Afterwards `actor.backend` names
    the one in use and `actor.backend_note` says why. Threads that share an Actor take turns.
    With `live` it reads the model's own tensors, and so always acts on its current weights.
    `data` holds real observations, on which a lower `dtype` is calibrated and its drift measured,
    and `columns` chooses among those of a table. docs/python.md has the details.

    >>> actor = Actor(rlzoo.create_model("lstm", "4", "2"), num_envs=3, backend="eager")
    >>> actor(np.zeros((3, 4), np.float32)).shape
    (3,)
    """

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
        live: bool = False,
        data: Any = None,
        columns: Columns | None = None,
    ) -> None:
        self.num_envs = limits.count("num_envs", num_envs, limits.BATCH)
        self.threads = None if threads is None else thread_count(threads)
        self.device = resolve_device(device)
        self.dtype = dtype_name(dtype)
        if seed is not None and not isinstance(seed, Integral):
            raise RlzooError(f"seed must be a whole number, not {shorten(repr(seed))}.")
        backend = backends.backend_name(str(backend))
        backends.require_usable(backend, self.device, self.dtype)
        self.live = bool(live)
        if live:
            backends.require_live(backend)
        require_data(columns, data)
        if data is not None and self.dtype == "float32":
            raise RlzooError("data has no effect in float32: it calibrates a lower dtype.")
        self._lock = threading.RLock()
        self._sample = not deterministic
        is_built_in = isinstance(model, Model) and model.recipe and not model.recipe.runs_user_code
        self._guard = nullcontext() if is_built_in else guard
        with guard, torch_threads(self.threads), torch.inference_mode(False):
            self._live = LiveWeights(model, self.device, self.dtype) if live else None
            own = self._live.twin if self._live else snapshot(model, self.device, self.dtype)
            self._model = own
            own.require_policy()
            own.require_answers()
            if deterministic and not own.has_mode:
                raise RlzooError(
                    f"{own.name} draws random numbers itself, so it cannot act deterministically. "
                    "Let it sample, or export it again without the draw."
                )
            require_finite_weights(model, own.for_inference(), "The model cannot act.")
            stream = None if data is None else read_observations(own, data, columns=columns)
            observed = stream.rows() if stream else {}
            self._programs = programs = Programs(
                own, self.num_envs, self.threads, self.dtype, live=self.live, observed=observed
            )
            self.backend, note = programs.choose(backend, self._sample)
            #: How far `dtype` moves the outputs; None for float32.
            self.drift: Drift | None = (
                None if self.dtype == "float32" else programs.drift(model, self._sample)
            )
        notes = [note, acting_program(self).remark, untested_note(self.device)]
        self.backend_note = "; ".join(filter(None, notes))
        for doubt in stream.notes if stream else ():
            warnings.warn(doubt, stacklevel=2)
        _log.info("%s acts through %s (%s)", model.name, self.backend, self.backend_note)
        if self.drift and (
            self.drift.overflows or self.drift.changed > most_changed(model, self.drift)
        ):
            warnings.warn(f"In {self.dtype}, {model.name}'s {self.drift}.", stacklevel=2)

        self._known = weakref.WeakSet([model])
        self._arguments = Arguments(own, programs.buffers)
        self._chunks = Chunks(own, self.num_envs) if own.chunk_length else None
        self._carried = CarriedState(own, programs.buffers, self._chunks)
        self._has_log_prob = own.has_log_prob
        self._noise = Noise(programs.ports.values(), programs.buffers, seed)
        self._shortcut = self._find_shortcut()
        self._explores_by = exploration_of(own)
        self._target_return: Level | None = None
        if TARGET_RETURN in programs.ports:
            self.target_return = own.target_return
        self._level: Level = own.exploration
        self._write_level()

    def __call__(self, obs: Any, *, reset: Any = None, mask: Any = None, reward: Any = None) -> Any:
        """Actions for `env.step`. No critic runs."""
        if self._shortcut is not None and reset is None and mask is None and reward is None:
            with self._lock:
                # Again, since another thread may have changed `deterministic`.
                shortcut: Shortcut | None = self._shortcut
                if shortcut is not None and (action := shortcut(obs)) is not None:
                    return action
        outputs = self._advance(False, obs, reset, mask, reward)
        return outputs["action"] if "action" in outputs else self._nested(outputs, "action")

    def step(self, obs: Any, *, reset: Any = None, mask: Any = None, reward: Any = None) -> Record:
        """The action, with its sample before clipping, its log-probability and the value."""
        if not self._has_log_prob:
            raise no_density(self._model.name, "log-probability", "Call actor(obs) for its action.")
        outputs = self._advance(True, obs, reset, mask, reward)
        action, sample = self._nested(outputs, "action"), self._nested(outputs, "sample")
        return Record(action, sample, outputs[LOG_PROB], outputs.get(VALUE))

    def load_weights(self, model: Model) -> None:
        """Take new weights of the same architecture. The state stays; nothing is exported again."""
        if self._live:
            if model is self._live.model:
                return
            raise RlzooError(
                "a live Actor has no weights of its own. Load them into its model instead, with "
                "load_state_dict."
            )
        with self._lock, torch_threads(self.threads):
            weights = require_same_weights(self._model, model, self._known)
            self._known.add(model)
            require_finite_weights(model, self._model, "Nothing was loaded.")
            self._model.load_state_dict(weights)
            try:
                take_the_rest(self._model, model)
            finally:
                self._programs.refresh()

    def __reduce__(self) -> NoReturn:
        # A copy's arrays would no longer be the memory that its back end reads.
        raise RlzooError(
            "an Actor cannot be copied or pickled. Send the model, and make one there."
        )

    @property
    def state(self) -> Arrays:
        """A copy of the memory, batch-first, and of any previous action and action chunks."""
        with self._lock:
            return self._carried.read()

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._carried.write(state)

    @property
    def deterministic(self) -> bool:
        """Whether it takes the mode. `epsilon` or `noise` is 0 meanwhile, and returns after."""
        return not self._sample

    @deterministic.setter
    def deterministic(self, value: bool) -> None:
        with self._lock:
            self._sample = not value
            self._shortcut = self._find_shortcut()
            self._write_level()

    @property
    def epsilon(self) -> Level | None:
        """A Q-network's chance of a random legal action; None for other models."""
        return self._level_in_use if self._explores_by == "epsilon" else None

    @epsilon.setter
    def epsilon(self, value: Any) -> None:
        self._set_level("epsilon", value, 1.0)

    @property
    def noise(self) -> Level | None:
        """The std of a deterministic actor's exploration noise; None for other models."""
        return self._level_in_use if self._explores_by == "noise" else None

    @noise.setter
    def noise(self, value: Any) -> None:
        self._set_level("noise", value, 1e30)

    @property
    def target_return(self) -> Level | None:
        """What each episode aims for, less the `reward` of each call; None for other models."""
        return self._target_return

    @target_return.setter
    def target_return(self, value: Any) -> None:
        with self._lock:
            if TARGET_RETURN not in self._programs.ports:
                raise RlzooError(f"{TARGET_RETURN} would have no effect: this model reads none.")
            self._target_return = checked_level(TARGET_RETURN, value, 1e30, self.num_envs, -1e30)
            self._programs.buffers.arrays[TARGET_RETURN][...] = self._target_return

    def _advance(self, record: bool, obs: Any, reset: Any, mask: Any, reward: Any) -> Arrays:
        with self._lock, self._guard:
            if self._live and self._live.watches[record].changed():
                self._live.follow()
                self._programs.repoint()
            self._arguments.write(obs, reset, mask, reward, record)
            variant, carried = (self._sample, record, mask is not None), self._carried
            if self._chunks is None:
                outputs = self._decide(variant)
            else:
                decide, wait = partial(self._decide, variant), partial(self._programs.wait, variant)
                outputs = self._chunks.play(self._arguments.reset, decide, wait)
            for action, source in carried.previous:
                action[...] = outputs[source]
            if reset is not None and not record:
                carried.reset_critic(self._arguments.reset)
            return outputs

    def _decide(self, variant: Variant) -> Arrays:
        if self._sample:
            self._noise.renew()
        outputs = self._programs.run(variant)
        if self._sample:
            self._noise.used = True
        return outputs

    def _find_shortcut(self) -> Shortcut | None:
        program = self._programs.built((self._sample, False, False))
        if program is None or self._live or self._chunks or self._carried.previous:
            return None
        return shortcut_to(program, self._arguments, self._noise)

    def _nested(self, outputs: Arrays, prefix: str) -> Any:
        layout = self._model.layout
        by_path = {leaf.path: outputs[leaf.key(prefix)] for leaf in layout.leaves}
        return assemble(layout.space, by_path.__getitem__)

    @property
    def _level_in_use(self) -> Level:
        return self._level if self._sample else 0.0

    def _set_level(self, name: str, value: Any, most: float) -> None:
        with self._lock:
            if self._explores_by != name or not self._sample:
                how = f"explores by {self._explores_by}" if self._sample else "is deterministic"
                raise RlzooError(f"{name} would have no effect: this Actor {how}.")
            self._level = checked_level(name, value, most, self.num_envs)
            self._write_level()

    def _write_level(self) -> None:
        if self._explores_by != "sampling":
            self._programs.buffers.arrays[EXPLORATION][...] = self._level_in_use


def use_episode_noise(actor: Actor) -> EpisodeNoise:
    """Switch `actor` to noise that is seeded for each environment apart, and return that."""
    noise = EpisodeNoise(actor._programs.ports.values(), actor._programs.buffers)
    actor._noise = noise
    actor._shortcut = actor._find_shortcut()
    return noise


def acting_program(actor: Actor) -> Program:
    """What runs when `actor` is called without a mask."""
    return actor._programs.get((not actor.deterministic, False, False))
