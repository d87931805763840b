"""Timing many cases in interleaved rounds, so that a slow spell of the machine hits them all."""

import gc
import itertools
import math
import time
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch

from rlzoo.bench.matmul_rate import matmul_gflops
from rlzoo.bench.peak_memory import peak_bytes
from rlzoo.bench.results import LEAST_CALLS, OK, Case, Result
from rlzoo.bench.workloads import CountedModel, Workload, prepare
from rlzoo.blame import blame
from rlzoo.errors import RlzooError, first_line, is_interrupt, is_out_of_memory, shorten
from rlzoo.runtime.backends.table import BACKENDS
from rlzoo.runtime.devices import exact_on, resolve_device, torch_threads
from rlzoo.runtime.snapshot import DTYPES

ROUNDS = 10
_SECONDS_IN_ALL, _MOST_PER_CASE, _LEAST_PER_CASE = 12.0, 1.0, 0.2
_QUICK_CALL = 0.01
# At a rate, a row mostly waits. It also runs back to back, for this share of its time.
_SECONDS_AT_A_RATE, _BACK_TO_BACK_SHARE = 2.0, 0.1
_MOST_PLAYED = 16
# Each case holds a copy of its model, and a CUDA graph holds one of the 96 streams that torch has.
_MOST_ALIVE = 64
# The matrix product is timed in several rounds, since any one may fall in a slow spell.
_RATE_ROUNDS, _SECONDS_PER_RATE = (0, 3, 6, 9), 0.1

# Called with the steps done, the steps in all, and the case that is next.
Progress = Callable[[int, int, Case], None]
# The matrix product's GFLOP/s, by device, dtype and threads; None where it fails.
_Rates = dict[tuple[object, ...], float | None]


class _Timer:
    """One case: its workload, and the time of each call so far."""

    def __init__(self, counted_model: CountedModel, case: Case, seconds: float) -> None:
        self.counted_model = counted_model
        self.case = case
        self.seconds = seconds
        self.device = resolve_device(case.device)
        self.workload: Workload | None = None
        self.failure: str | None = None
        self.times = array("d")
        #: Of the steps that only play a chunk out.
        self.played = array("d")
        #: At a rate: the calls with no pause between them, and the count of missed deadlines.
        self.back_to_back = array("d")
        self.missed = 0
        self.setup_s: float | None = None
        self.peak: int | None = None

    def set_up(self) -> None:
        with self._guarded():
            start = time.perf_counter()
            with self._settings():
                workload = prepare(self.counted_model, self.case)
                # The first call compiles, picks kernels and allocates, so it belongs to the set-up.
                workload.call()
                self.setup_s = time.perf_counter() - start
                # Watching the allocations can fail where the call does not: it may need a kernel
                # that this CPU lacks, or a temporary file.
                with suppress(RuntimeError, RlzooError, OSError, MemoryError):
                    self.counted_model.model.require_torch("watched as it allocates")
                    estimate = self.counted_model.needed_bytes(self.case)
                    self.peak = peak_bytes(workload, self.device, estimate)
            self.workload = workload

    def take_rate(self, rates: _Rates) -> None:
        """Measure the matrix product for this case's settings, unless `rates` has it."""
        if not self.workload or not self._has_rate(self.workload) or self._rate_key in rates:
            return
        dtype, seconds = DTYPES[self.case.dtype], min(self.seconds, _SECONDS_PER_RATE)
        try:
            with self._settings():
                rates[self._rate_key] = matmul_gflops(self.device, dtype, seconds)
        except Exception as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from None
            rates[self._rate_key] = None
            warnings.warn(
                f"`of mm` is left out for {self.case.dtype} on {self.case.device}, since a matrix "
                f"product that it compares with fails: {first_line(error)}",
                stacklevel=1,
            )

    def round(self) -> None:
        times, rate_hz, seconds = self.times, self.case.rate_hz, self.seconds / ROUNDS
        used = max(sum(times), len(times) / rate_hz if rate_hz else 0)
        if self.workload is None or (len(times) >= LEAST_CALLS and used >= self.seconds):
            return
        call, clock = self.workload.call, time.perf_counter
        with self._guarded(), self._settings(), without_collection():
            # The other cases have emptied the caches since its last round.
            if not times or times[-1] < _QUICK_CALL:
                call()
            if rate_hz:
                _time_back_to_back(call, _BACK_TO_BACK_SHARE * seconds, self.back_to_back)
                self._time_at_rate(call, seconds, 1 / rate_hz)
            else:
                _time_back_to_back(call, seconds, times)
            if play := self.workload.play:
                for _ in range(min(self.counted_model.model.chunk_length - 1, _MOST_PLAYED)):
                    start = clock()
                    play()
                    self.played.append(clock() - start)

    def _time_at_rate(self, call: Callable[[], object], seconds: float, period: float) -> None:
        """Call at each tick of a fixed clock. A call must end before the next tick."""
        clock = time.perf_counter
        origin, tick = clock(), 1
        while True:
            # Asleep, as a control loop is, the core slows down and loses what its caches held.
            time.sleep(max(origin + tick * period - clock(), 0))
            start = clock()
            call()
            end = clock()
            self.times.append(end - start)
            # The ticks that a late call overran are dropped, so that it counts once.
            following = max(math.ceil((end - origin) / period), tick + 1)
            if following > tick + 1:
                self.missed += 1
            tick = following
            if tick * period > seconds:
                return

    def result(self, rates: Sequence[_Rates]) -> Result:
        case = self.case
        if self.failure or self.workload is None or not self.times:
            return Result(**dict(case), status=self.failure or "interrupted before it was measured")
        percentiles = np.percentile(self.times, [25, 50, 75, 99, 99.9])
        low, median, high, p99, p999 = map(float, percentiles)
        gflops = self.workload.flops / median / 1e9
        best = max(taken.get(self._rate_key) or 0 for taken in rates)
        rate = best if self._has_rate(self.workload) else None
        chunk = step = None
        if self.played:
            chunk = self.counted_model.model.chunk_length
            step = (median + (chunk - 1) * float(np.median(self.played))) / chunk
        return Result(
            **dict(case),
            status=OK,
            chunk=chunk,
            step_s=step,
            median_s=median,
            iqr_s=high - low,
            p99_s=p99 if case.mode == "act" else None,
            p999_s=p999,
            max_s=max(self.times),
            calls=len(self.times),
            missed=self.missed if case.rate_hz else None,
            back_to_back_s=float(np.median(self.back_to_back)) if case.rate_hz else None,
            samples_per_s=case.batch * case.seq / median,
            setup_s=self.setup_s,
            peak_bytes=self.peak,
            gflops=gflops,
            matmul_share=gflops / rate if rate else None,
            drift=None if self.workload.drift is None else min(self.workload.drift, 1e30),
            chosen_backend=self.workload.backend if case.backend == "auto" else None,
        )

    def _has_rate(self, workload: Workload) -> bool:
        """Whether a peak rate applies: not where the back end chooses the arithmetic."""
        return BACKENDS[workload.backend].computes_in_dtype or self.case.dtype == "float32"

    @property
    def _rate_key(self) -> tuple[object, ...]:
        return self.case.device, self.case.dtype, self.case.threads

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with torch_threads(self.case.threads), exact_on(self.device):
            yield

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A failure becomes this case's status, and the sweep goes on."""
        try:
            yield
        except Exception as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from None
            self.workload = None
            if isinstance(error, RlzooError):
                self.failure = shorten(error, 300)
            elif is_out_of_memory(error):
                self.failure = "out of memory"
            else:
                self.failure = shorten(blame(error) or first_line(error), 300)
        if self.failure and self.device.type != "cpu":
            with suppress(RuntimeError):
                torch.accelerator.empty_cache()


def _time_back_to_back(call: Callable[[], object], seconds: float, times: "array[float]") -> None:
    clock = time.perf_counter
    now = clock()
    end = now + seconds
    while now < end:
        start = clock()
        call()
        now = clock()
        times.append(now - start)


def measure(
    counted_models: Mapping[str, CountedModel],
    cases: Sequence[Case],
    seconds: float | None,
    progress: Progress,
) -> tuple[list[Result], bool]:
    """A result for each case, and whether Ctrl-C cut the run short. `seconds` is for each case."""
    if seconds is None and cases[0].rate_hz:
        seconds = _SECONDS_AT_A_RATE
    seconds = seconds or min(max(_SECONDS_IN_ALL / len(cases), _LEAST_PER_CASE), _MOST_PER_CASE)
    steps = itertools.count()
    results: list[Result] = []
    interrupted = False
    for group in _groups(cases):
        timers = [_Timer(counted_models[case.model], case, seconds) for case in group]
        rates: dict[int, _Rates] = {number: {} for number in _RATE_ROUNDS}
        try:
            if not interrupted:
                _take_turns(timers, rates, lambda c: progress(next(steps), ROUNDS * len(cases), c))
        except KeyboardInterrupt:
            interrupted = True
        results += [timer.result(list(rates.values())) for timer in timers]
    return results, interrupted


def _take_turns(
    timers: list[_Timer], rates: dict[int, _Rates], announce: Callable[[Case], None]
) -> None:
    # The Actors of the group before may lie in reference cycles.
    gc.collect()
    for number, timer in itertools.product(range(ROUNDS), timers):
        announce(timer.case)
        if number == 0:
            timer.set_up()
        if number in rates:
            timer.take_rate(rates[number])
        timer.round()


def _groups(cases: Sequence[Case]) -> Iterator[list[Case]]:
    """The cases that are alive together and take turns. A model is split only if it must be."""
    group: list[Case] = []
    for _, own in itertools.groupby(cases, lambda case: case.model):
        rows = list(own)
        if group and len(group) + len(rows) > _MOST_ALIVE:
            yield group
            group = []
        group += rows
        while len(group) > _MOST_ALIVE:
            yield group[:_MOST_ALIVE]
            group = group[_MOST_ALIVE:]
    yield group


@contextmanager
def without_collection() -> Iterator[None]:
    """Turn garbage collection off, as timeit does, since it would land on one unlucky call."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
