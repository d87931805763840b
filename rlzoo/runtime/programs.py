"""The programs of one Actor: one for each way of calling it, built when it is first needed."""

import torch

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, is_interrupt, shorten
from rlzoo.runtime.arguments import NanScreen
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.backends.table import AUTO, BACKENDS, candidates, program_type
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.devices import torch_threads
from rlzoo.runtime.drift import Drift, measure_drift
from rlzoo.runtime.faults import blame_inputs, run_with_care
from rlzoo.runtime.step import POLICY, VALUE, Step, Waiting
from rlzoo.torch_tools.tensors import Arrays, Inputs, Tensors

#: Whether a call samples, records, and has a mask.
Variant = tuple[bool, bool, bool]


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
        """The back end to use, and the reason."""
        variant = (sample, False, False)
        if backend != AUTO:
            self._backend, self._built[variant] = backend, self._build(backend, variant)
            return backend, "as requested"
        names = candidates(self.buffers.device, self._dtype, self._model)
        names = [name for name in names if BACKENDS[name].reads_live or not self._live] or names
        notes: list[str] = []
        while len(names) > 1:
            self._backend, *names = names
            try:
                with torch_threads(self._threads), torch.inference_mode(False):
                    reason = BACKENDS[self._backend].declines(
                        self._step(variant), self.buffers.batch
                    )
                if reason is None:
                    self._built[variant] = self._build(self._backend, variant)
                    self._fallbacks = names
                    return self._backend, ", ".join([*notes, "the fastest for this network"])
                notes.append(f"{self._backend} is passed over: {reason}")
            except RlzooError as error:
                _pass_on_interrupt(error)
                notes.append(f"{self._backend} is unusable: {shorten(error, 200)}")
        self._backend, self._built[variant] = names[0], self._build(names[0], variant)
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
            kind = program_type(backend, self._model, self._dtype)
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
