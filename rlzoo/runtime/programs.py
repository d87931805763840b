"""The programs of one Actor: one for each way of calling it, built when it is first needed."""

import time
from collections.abc import Mapping

import torch

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, is_interrupt, shorten
from rlzoo.runtime.arguments import NanScreen
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.backends.table import AUTO, BACKENDS, candidates, program_type, specialists
from rlzoo.runtime.buffers import Arrays, Buffers
from rlzoo.runtime.devices import torch_threads
from rlzoo.runtime.drift import Drift, measure_drift
from rlzoo.runtime.faults import blame_inputs, run_with_care
from rlzoo.runtime.step import POLICY, VALUE, Step, Waiting
from rlzoo.torch_tools.tensors import Inputs, Tensors

#: Whether a call samples, records, and has a mask.
Variant = tuple[bool, bool, bool]

_ROUNDS, _ROUND_SECONDS, _SLOW_CALL = 5, 0.01, 0.5


class Programs:
    """They share one set of buffers. `choose` settles their back end."""

    _backend: str

    def __init__(
        self,
        model: Model,
        batch: int,
        threads: int | None,
        dtype: str,
        *,
        live: bool = False,
        observed: Inputs | None = None,
    ) -> None:
        self._model, self._threads, self._dtype = model, threads, dtype
        self._live, self._observed = live, observed or {}
        self._widest = Step(model, sample=True, masked=True, record=True)
        self.ports = self._widest.ports
        self.buffers = Buffers(self._widest, batch)
        self._screens = [NanScreen(model, self.buffers, record) for record in (False, True)]
        self._built: dict[Variant, Program] = {}
        self._careful: dict[Variant, InTorch] = {}
        self._waiting: InTorch | None = None
        # For a way of calling that `auto`'s choice cannot build, as when a critic needs more.
        self._fallbacks: list[str] = []

    def choose(self, backend: str, sample: bool) -> tuple[str, str]:
        """The back end to use, which for auto is the fastest, and the reason."""
        variant = (sample, False, False)
        if backend != AUTO:
            self._backend, self._built[variant] = backend, self._build(backend, variant)
            return backend, "as requested"
        buffers = self.buffers
        first, *usual = candidates(buffers.device, self._dtype, self._model)
        usual = [name for name in usual if BACKENDS[name].reads_live or not self._live]
        programs, notes = {first: self._build(first, variant)}, []
        with torch_threads(self._threads), torch.inference_mode(False):
            special = specialists(self._step(variant), buffers.batch, buffers.device, self._dtype)
        for name in (*special, *usual):
            try:
                programs[name] = self._build(name, variant)
            except RlzooError as error:
                _pass_on_interrupt(error)
                notes.append(f"{name} is unusable: {shorten(error, 200)}")
            if name in programs and special.get(name) == "best":
                break
        self._backend = first
        if len(programs) > 1:
            with buffers.trial({}):
                seconds = _race(programs)
            self._backend = min(seconds, key=seconds.__getitem__)
            notes[:0] = [f"{name} took {1e6 * taken:,.0f} µs" for name, taken in seconds.items()]
        if self._backend in special:
            self._fallbacks = [*usual, first]
        self._built[variant] = programs[self._backend]
        return self._backend, ", ".join(notes) or "the only candidate"

    def built(self, variant: Variant) -> Program | None:
        return self._built.get(variant)

    def get(self, variant: Variant) -> Program:
        if variant in self._built:
            return self._built[variant]
        *earlier, last = self._backend, *self._fallbacks
        for name in earlier:
            try:
                return self._built.setdefault(variant, self._build(name, variant))
            except RlzooError as error:
                _pass_on_interrupt(error)
        return self._built.setdefault(variant, self._build(last, variant))

    def run(self, variant: Variant) -> Arrays:
        """One step on what the buffers hold. If it raises, the state has not moved."""
        program = self._built.get(variant)
        if program is None or not program.doubts_nan:
            self._screens[variant[1]].check()
        try:
            outputs, trusted = (program or self.get(variant)).run()
            return outputs if trusted else self._run_with_care(variant)
        except RlzooError:
            raise
        except Exception as error:
            blame_inputs(self._widest, self.buffers, error)
            raise

    def wait(self, variant: Variant) -> None:
        """Only advance the state, as a step in the middle of a chunk does."""
        self._screens[variant[1]].check()
        if not self.buffers.state:
            return
        if self._waiting is None:
            step = Waiting(self._model.for_inference())
            self._waiting = InTorch(step, self.buffers, self._threads, self._dtype)
        if not self._waiting.run()[1]:
            # A whole step finds out what is wrong, if anything is.
            self.run(variant)

    def refresh(self) -> None:
        """Take up the model's weights, which were changed in place."""
        for program in self._built.values():
            program.refresh()

    def repoint(self) -> None:
        """Take up the model's weights, which now lie elsewhere in memory."""
        if self.buffers.device.type != "cpu":
            # A captured graph holds their addresses.
            self._built.clear()
        self.refresh()

    def drift(self, original: Model, sample: bool) -> Drift:
        program, buffers = self.get((sample, False, False)), self.buffers

        def run(feeds: Inputs) -> Tensors:
            with buffers.trial(feeds):
                policy = torch.from_numpy(program.run()[0][POLICY])
                state = {p.after: buffers.state[p.entry].cpu().clone() for p in program.step.state}
            return {POLICY: policy, **state}

        return measure_drift(original, buffers.batch, run, sample=sample, observed=self._observed)

    def _build(self, backend: str, variant: Variant) -> Program:
        with torch_threads(self._threads), torch.inference_mode(False), self.buffers.trial({}):
            kind = program_type(backend, self._model)
            return kind(self._step(variant), self.buffers, self._threads, self._dtype)

    def _step(self, variant: Variant) -> Step:
        sample, record, masked = variant
        model, expose = self._part(record), self._dtype != "float32"
        step = Step(model, sample=sample, masked=masked, record=record, expose=expose, checked=True)
        step.live, step.observed = self._live, self._observed
        return step

    def _run_with_care(self, variant: Variant) -> Arrays:
        sample, record, masked = variant
        self._screens[record].check()
        with torch_threads(self._threads):
            if variant not in self._careful:
                model = self._part(record)
                step = Step(model, sample=sample, masked=masked, record=True, expose=True)
                self._careful[variant] = InTorch(step, self.buffers, self._threads, self._dtype)
            return run_with_care(self._careful[variant], record)

    def _part(self, record: bool) -> Model:
        model = self._model
        return model if record and VALUE in model.output_ports else model.for_inference()


def _pass_on_interrupt(error: RlzooError) -> None:
    if is_interrupt(error):
        raise KeyboardInterrupt from None


def _race(programs: Mapping[str, Program]) -> dict[str, float]:
    """Seconds per call of each, from a few interleaved rounds."""
    best = dict.fromkeys(programs, float("inf"))
    for _ in range(_ROUNDS):
        for name, program in programs.items():
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
                program.run()
                calls += 1
            best[name] = min(best[name], elapsed / calls)
        if min(best.values()) > _SLOW_CALL:
            break
    return best
