"""The back end that runs a Step as C, compiled for this CPU."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from rlzoo.errors import RlzooError, is_interrupt
from rlzoo.progress import working
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.c import cache
from rlzoo.runtime.c.fingerprint import Fingerprint, fingerprint
from rlzoo.runtime.c.loaded import Loaded
from rlzoo.runtime.c.toolchain import C_MODULES
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.toolchain import NO_COMPILER, find_compiler, why_nothing_compiles
from rlzoo.torch_tools.copies import copied, shallow_copy
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Array, Arrays, Inputs, Tensors, cloned

# The operations that make it worth starting a thread.
_WORK_FOR_A_THREAD = 2_000_000
# With this many operations in a row, ONNX Runtime gains by sharing one row among threads.
_WORK_TO_SHARE_A_ROW = 50_000_000
# A block should do this many operations for each byte of weights that it reads.
_WORK_PER_BYTE, _BLOCKS = 28, (4, 8, 16, 32, 64)
# Far above rounding, as a share of the outputs' size. They are there to catch wrong code.
_AGREEMENT, _LOW_PRECISION_AGREEMENT = 1e-2, 0.3


class Native(Program):
    """One foreign call for each step. The code holds no weights: it reads the Step's tensors."""

    devices = ("cpu",)
    dtypes = ("float32", "bfloat16", "int8")
    extra, modules = "c", C_MODULES
    reads_live = True
    memory_witnesses = ("program",)
    doubts_nan = True

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        if step.live and dtype != "float32":
            raise RlzooError(f"the native back end cannot be live in {dtype}. Use eager.")
        # The compiler chooses where a lower precision pays, so it is given float32.
        self._exact = step if step.compute == torch.float32 else _in_float32(step)
        seen = fingerprint(self._exact, self._exact.example(1))
        block, self._threads = self._split(seen, threads or torch.get_num_threads())
        self._feeds = self._exact.example(block)
        if block > 1:
            seen = fingerprint(self._exact, self._feeds)
        if step.live and seen.attributes:
            raise RlzooError(
                f"the native back end cannot follow {seen.attributes[0]}, which is neither a "
                "parameter nor a buffer. Declare it with register_buffer."
            )
        key = seen.digest and cache.key_for(seen.digest, dtype, step.live)
        if key and (built := cache.read(key)):
            if built.failure:
                raise RlzooError(built.failure)
            with suppress(RlzooError):
                self._start(built, seen.results)
                return
        with working(f"compiling {step.model.name} for this CPU, once"):
            built = self._build(key, seen.results)
        self._start(built, seen.results)
        if key:
            cache.write(key, built)

    @staticmethod
    def lacks() -> str | None:
        return None if find_compiler() else NO_COMPILER

    @staticmethod
    def declines(step: Step, batch: int) -> str | None:
        one = fingerprint(step, step.example(1))
        if one.digest is None:
            return "values leave torch, so it would be compiled at every start"
        if batch < torch.get_num_threads() and one.work > _WORK_TO_SHARE_A_ROW and not step.live:
            return "it gives each row to one thread, and there are more threads than rows"
        return None

    def run(self) -> tuple[Arrays, bool]:
        trusted = self._step()
        # A comprehension would cost a function call.
        outputs = {}
        for name, array in self._results:
            outputs[name] = array.copy()
        return outputs, trusted == 1

    def direct(self) -> tuple[Callable[[], int], Array] | None:
        (name, array), *others = self._results
        return (self._step, array) if name == "action" and not others else None

    def refresh(self) -> None:
        if self._exact is not self.step:
            for own, weight in zip(
                named_weights(self._exact).values(), named_weights(self.step).values(), strict=True
            ):
                own.copy_(weight)
        tensors = named_weights(self._exact)
        # The tensors themselves, unless one is not contiguous.
        self._weights = self._weights_of(self._exact)
        pairs = zip(self._weights, map(tensors.__getitem__, self.built.weights), strict=True)
        self._copies = [(own, x) for own, x in pairs if not x.is_contiguous()]
        self._point_at_buffers()
        self.loaded.derive()

    def peak_bytes(self) -> int | None:
        return self.loaded.nbytes

    def _split(self, row: Fingerprint, threads: int) -> tuple[int, int]:
        """The rows in a block, and the number of threads."""
        batch = self.buffers.batch
        threads = max(min(threads, batch, batch * row.work // _WORK_FOR_A_THREAD), 1)
        enough = _WORK_PER_BYTE * weight_bytes(self._exact) / max(row.work, 1)
        most = next((rows for rows in _BLOCKS if rows >= enough), _BLOCKS[-1])
        blocks = threads * -(-batch // (threads * most))
        block = -(-batch // blocks)
        if block < batch and not _rows_are_independent(self._exact, block):
            return batch, 1
        return block, threads

    def _build(self, key: str | None, example: Tensors) -> cache.Built:
        # Before the export, which takes seconds.
        if reason := why_nothing_compiles(cache.folder()):
            raise RlzooError(f"{reason}.")
        # Only now, since this loads the exporter.
        from rlzoo.runtime.c import library

        try:
            code = library.compile_step(self._exact, self._feeds, self.dtype)
        except RlzooError as error:
            if key and not is_interrupt(error):
                cache.write(key, cache.Built(failure=str(error)))
            raise
        self.built = library.build(self._exact, self._feeds, code)
        # The code outlives these weights, and their zeros could hide a fault.
        shaken, block = _shaken(self._exact), len(self._feeds[next(iter(self._feeds))])
        loaded, weights = Loaded(self.built, example, block, 1), self._weights_of(shaken)
        # In three examples, each row both goes on from a random state and is reset.
        for seed in range(3 if shaken.state else 1):
            feeds = shaken.varied_example(block, seed)
            with torch.no_grad():
                wanted = shaken(cloned(feeds))
            self._require_agreement(loaded, feeds, weights, wanted)
        return self.built

    def _start(self, built: cache.Built, wanted: Tensors) -> None:
        self.built, self.loaded = built, Loaded(built, wanted, self.buffers.batch, self._threads)
        self._weights = self._weights_of(self._exact)
        self._require_agreement(self.loaded, self._feeds, self._weights, wanted)
        self._point_at_buffers()
        state = {pair.after for pair in self.step.state}
        self._results = [(n, x.numpy()) for n, x in self.loaded.outputs.items() if n not in state]
        self._step: Callable[[], int] = self.loaded.step
        if self.step.live:
            self.refresh()
            self._step = self._step_on_copies if self._copies else self._step

    def _step_on_copies(self) -> int:
        for own, weight in self._copies:
            own.copy_(weight)
        return self.loaded.step()  # type: ignore[no-any-return]

    def _point_at_buffers(self) -> None:
        self.loaded.point_at([self.buffers.tensors[name] for name in self._feeds], self._weights)

    def _weights_of(self, step: Step) -> list[Tensor]:
        tensors = named_weights(step)
        return [tensors[name].detach().contiguous() for name in self.built.weights]

    def _require_agreement(
        self, loaded: Loaded, feeds: Inputs, weights: list[Tensor], wanted: Tensors
    ) -> None:
        loaded.point_at(
            [x.clone(memory_format=torch.contiguous_format) for x in feeds.values()], weights
        )
        loaded.derive()
        loaded.step()
        model, got = self.step.model, loaded.block_results()
        # A tie may go either way, so discrete actions are judged by their scores, among the checks.
        chosen = {g.leaf.key(form) for g in model.layout.groups for form in ("action", "sample")}
        for name, value in wanted.items():
            comparable = value.is_floating_point() and value.numel() and name not in chosen
            if not (comparable and value.isfinite().all()):
                continue
            errors, exact = (got[name] - value).abs(), self.dtype == "float32"
            gap = float((errors.max() if exact else errors.mean()) / value.abs().max().clamp(min=1))
            if not gap <= (_AGREEMENT if exact else _LOW_PRECISION_AGREEMENT):
                what = "policy" if name in self.step.checks else name
                raise RlzooError(
                    f"the compiled code differs from {model.name} in its {what} by {gap:.3g}. "
                    "Use another back end."
                )


def _with_own_model(step: Step) -> Step:
    twin = shallow_copy(step)
    twin.model = copied(step.model, step.model.name)
    return twin


def _in_float32(step: Step) -> Step:
    twin = _with_own_model(step)
    twin.model.float()
    twin.compute = torch.float32
    return twin


@torch.no_grad()
def _shaken(step: Step) -> Step:
    """A copy with every parameter moved at random."""
    twin, generator = _with_own_model(step), torch.Generator().manual_seed(0)
    for parameter in twin.parameters():
        if parameter.is_floating_point() and parameter.numel():
            fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.3 / fan_in**0.5)
    return twin


@torch.no_grad()
def _rows_are_independent(step: Step, block: int) -> bool:
    """The zoo's are. A user's network could, say, take a softmax over the batch."""
    recipe = step.model.recipe
    if recipe is not None and not recipe.runs_user_code:
        return True
    exposed = Step(step.model, expose=True)
    feeds = exposed.varied_example(block + 1)
    more, fewer = (
        exposed({n: x[:rows].clone() for n, x in feeds.items()}) for rows in (None, block)
    )
    floats = (name for name, x in fewer.items() if x.is_floating_point())
    return all(torch.allclose(more[name][:block], fewer[name], 1e-4, 1e-6) for name in floats)
