"""The back end that runs a Step as C, compiled for this CPU."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch

from rlzoo.errors import RlzooError
from rlzoo.runtime.backends.program import Program, Prospect
from rlzoo.runtime.buffers import Array, Arrays, Buffers
from rlzoo.runtime.c import cache
from rlzoo.runtime.c.compiler import C_MODULES, NO_COMPILER, find_compiler, load_library
from rlzoo.runtime.c.fingerprint import fingerprint
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.copies import copied, shallow_copy
from rlzoo.torch_tools.tensors import Inputs, Tensors

# Operations in a call. Up to the first, ONNX Runtime's fixed costs decide. Beyond the second, its
# blocked matrix products do.
_LITTLE_WORK, _MUCH_WORK = 500_000, 16_000_000
# Far above rounding, as a share of the largest value. It is there to catch wrong code.
_AGREEMENT = 1e-2


class Native(Program):
    """One foreign call for each step. The code holds no weights: it reads the Step's tensors."""

    devices = ("cpu",)
    dtypes = ("float32",)
    extra, modules = "c", C_MODULES
    tried_by_auto = False
    reads_live = True
    memory_witnesses = ("program",)

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        feeds = step.example(buffers.batch)
        seen = fingerprint(step, feeds)
        if step.live and seen.attributes:
            raise RlzooError(
                f"the native back end cannot follow {seen.attributes[0]}, which is neither a "
                "parameter nor a buffer. Declare it with register_buffer."
            )
        key = seen.digest and cache.key_for(seen.digest)
        if key and (built := cache.read(key)):
            try:
                self._start(built, feeds, seen.results)
                return
            except RlzooError:
                pass
        # Only now, since this loads the exporter and the generator.
        from rlzoo.runtime.c.native import build

        built = build(step, feeds)
        self._require_right_on_other_weights(built)
        self._start(built, feeds, seen.results)
        if key:
            cache.write(key, built)

    @staticmethod
    def lacks() -> str | None:
        return None if find_compiler() else NO_COMPILER

    @staticmethod
    def prospect(step: Step, batch: int) -> Prospect:
        try:
            one = fingerprint(step, step.example(1))
        except RlzooError:
            return "poor"
        if one.has_convs or one.digest is None or batch * one.work > _MUCH_WORK:
            return "poor"
        return "best" if batch * one.work <= _LITTLE_WORK and batch == 1 else "fair"

    def run(self) -> tuple[Arrays, bool]:
        trusted = self._step()
        # A comprehension would cost a function call.
        outputs = {}
        for name, array in self._results:
            outputs[name] = array.copy()
        return outputs, trusted == 1

    def direct(self) -> tuple[Callable[[], int], Array] | None:
        (name, array), *others = self._results
        return (self._step, array) if self.doubts_nan and name == "action" and not others else None

    def refresh(self) -> None:
        tensors = named_weights(self.step)
        # The tensors themselves, unless one is not contiguous.
        self._weights = [tensors[name].detach().contiguous() for name in self.built.weights]
        pairs = zip(self._weights, map(tensors.get, self.built.weights), strict=True)
        self._copies = [(own, x) for own, x in pairs if x is not None and not x.is_contiguous()]
        self._table[:] = [x.data_ptr() for x in (*self._inputs, *self._weights, *self._work)]
        self._derive()

    def _step_afresh(self, step: Callable[[], int]) -> int:
        for own, weight in self._copies:
            own.copy_(weight)
        self._derive()
        return step()

    def peak_bytes(self) -> int | None:
        return sum(x.nbytes for x in (*self._inputs, *self._weights, *self._work))

    def _require_right_on_other_weights(self, built: cache.Built) -> None:
        """The code outlives the weights that it is built with, whose zeros can hide a fault."""
        own = self.step
        self.step = shaken = _shaken(own)
        try:
            # In these, each row both goes on from a random state and is reset.
            for seed in range(3):
                feeds = shaken.varied_example(self.buffers.batch, seed)
                with torch.no_grad():
                    wanted = shaken({name: x.clone() for name, x in feeds.items()})
                self._start(built, feeds, wanted)
        finally:
            self.step = own

    def _start(self, built: cache.Built, feeds: Inputs, wanted: Tensors) -> None:
        self.built, library = built, load_library(built.library, cache.folder())
        self.doubts_nan = set(self.step.float_observations()) <= set(built.inputs)
        self._inputs = [self.buffers.tensors[name] for name in built.inputs]
        work = {
            name: torch.zeros(count, dtype=getattr(torch, dtype), device="cpu")
            for name, (dtype, count) in built.work.items()
        }
        self._work = list(work.values())
        self._table = (ctypes.c_void_p * (len(built.inputs) + len(built.weights) + len(work)))()
        # ctypes converts nothing for a `byref`, and lets other threads run during the call.
        self._step = partial(library.rlzoo_step, ctypes.byref(self._table))
        self._derive = partial(library.rlzoo_derive, ctypes.byref(self._table))
        outputs = {
            name: work[array].narrow(0, start, wanted[name].numel()).view(wanted[name].shape)
            for name, (array, start) in built.outputs.items()
        }
        inner = {*self.step.checks, *(pair.after for pair in self.step.state)}
        self._results = [(name, x.numpy()) for name, x in outputs.items() if name not in inner]
        self.refresh()
        if self.step.live and (built.derives or self._copies):
            self._step = partial(self._step_afresh, self._step)
        with self.buffers.trial(feeds):
            self._step()
        _require_agreement(outputs, wanted, self.step)


@torch.no_grad()
def _shaken(step: Step) -> Step:
    """A copy with every parameter moved at random."""
    twin, generator = shallow_copy(step), torch.Generator().manual_seed(0)
    twin.model = copied(step.model, step.model.name)
    for parameter in twin.parameters():
        if parameter.is_floating_point() and parameter.numel():
            fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.3 / fan_in**0.5)
    return twin


def _require_agreement(got: Tensors, wanted: Tensors, step: Step) -> None:
    # A tie may go either way, so choices are judged by their scores, which are among the checks.
    chosen = {g.leaf.key(form) for g in step.model.layout.groups for form in ("action", "sample")}
    for name, value in wanted.items():
        comparable = value.is_floating_point() and value.numel() and name not in chosen
        if comparable and value.isfinite().all():
            gap = float((got[name] - value).abs().max() / value.abs().max().clamp(min=1))
            if not gap <= _AGREEMENT:
                what = "policy" if name in step.checks else name
                raise RlzooError(
                    f"the compiled code differs from {step.model.name} in its {what} by {gap:.3g}. "
                    "Use another back end."
                )
