"""What a run's numbers mean, in plain sentences."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlzoo.bench.ranking import ranking, seconds_of, time_ratio
from rlzoo.bench.results import Result
from rlzoo.text import counted, duration_text

_WIDE_SPREAD = 0.25
_DOING = {"act": "acting", "forward": "a forward pass", "train": "training"}


@dataclass(frozen=True)
class Crossover:
    #: The kind of GPU that was held against the CPU: CUDA, MPS or XPU.
    gpu: str
    #: The batch sizes at which both devices were measured.
    batches: list[int]
    #: From this one on, the GPU is faster at each of them; None if it loses at the largest.
    batch: int | None


def crossover(results: Sequence[Result], model: str, mode: str) -> Crossover | None:
    """The batch size from which the GPU wins, each device at its best. It needs both."""
    own = [r for r in results if r.measured and (r.model, r.mode) == (model, mode)]
    # Float32 against a lower precision would compare more than the devices.
    own = [r for r in own if r.dtype == "float32"] or own
    best: dict[bool, dict[int, float]] = {False: {}, True: {}}
    for result in sorted(own, key=seconds_of, reverse=True):
        best[result.device != "cpu"][result.batch] = seconds_of(result)
    batches = sorted(best[False].keys() & best[True].keys())
    first = None
    for batch in reversed(batches):
        if best[True][batch] >= best[False][batch]:
            break
        first = batch
    return Crossover(_gpu(own), batches, first) if batches else None


def conclude(
    results: Sequence[Result], environment: dict[str, Any], *, chose_devices: bool = False
) -> list[str]:
    measured = [result for result in results if result.measured]
    sentences: list[str] = []
    compared, ranked = False, {rank.model for rank in ranking(measured)}
    for model in dict.fromkeys(result.model for result in measured):
        own = [result for result in measured if result.model == model]
        if own[0].rate_hz:
            sentences += _deadlines(own)
        # With one way to run it, the ranking says all.
        elif model not in ranked or len(set(map(_way, own))) > 1:
            sentences += _fastest(own)
        for mode, doing in _DOING.items():
            if found := crossover(measured, model, mode):
                compared = True
                sentences.append(f"{model}: for {doing}, {found.gpu} {_verdict(found)}.")
    if measured and not compared and not measured[0].rate_hz:
        gpu, reason = _gpu(measured), environment.get("no_cuda_reason")
        if gpu or not reason:
            gpu = gpu or "CUDA"
            sentences.append(
                f"CPU and {gpu} were not both measured; --device cpu,{gpu.lower()} compares them."
            )
        elif not chose_devices:
            sentences.append(f"There is no GPU to compare with: {reason}.")
    return [*sentences, *_winner(measured)]


def warn(results: Sequence[Result], recurrent: Collection[str] = ()) -> list[str]:
    """Warn of figures that may mislead. `recurrent` names the models with a hidden state."""
    measured, sentences = [result for result in results if result.measured], []
    # After a pause, a wide spread is the machine's true behaviour.
    unpaced = [result for result in measured if not result.rate_hz]
    if wide := [r for r in unpaced if (r.iqr_s or 0) > _WIDE_SPREAD * seconds_of(r)]:
        sentences.append(
            f"The spread is wide (IQR above {_WIDE_SPREAD:.0%} of the median) in {len(wide)} of "
            f"{len(results)} rows. Close whatever else uses the machine, or raise --seconds."
        )
    stepwise = [r.model for r in measured if r.mode != "act" and r.seq == 1]
    if names := [name for name in dict.fromkeys(stepwise) if name in recurrent]:
        sentences.append(
            f"{', '.join(names)}: with a hidden state, forward and train at --seq 1 take a single "
            "step, which never reaches a fused sequence kernel such as cuDNN's for an LSTM or GRU. "
            "Pass the length that you train on, such as --seq 32."
        )
    if beyond := [result for result in measured if result.beats_matmul]:
        sentences.append(
            f"In {len(beyond)} of {len(results)} rows the counted rate is above the fastest matrix "
            "product's, and `of mm` is held at 100%. A kernel may do fewer products than are "
            "counted, as a conv does that skips its padding, or the machine's speed has changed."
        )
    return sentences


def _gpu(results: Sequence[Result]) -> str:
    """The kind of GPU among them, if any. One build of torch drives only one kind."""
    return next((r.device.partition(":")[0].upper() for r in results if r.device != "cpu"), "")


def _winner(results: Sequence[Result]) -> Iterator[str]:
    """Which of several models is fastest, in the first case in which they were ranked."""
    if not (ranks := ranking(results)):
        return
    first, second = ranks[:2]
    sentence = f"For {_DOING[first.mode]} at batch {first.batch:,} on {first.device}, {first.model}"
    if second.ratio - second.ratio_error <= 1:
        yield f"{sentence} and {second.model} are the fastest, and too close to tell apart."
    else:
        yield f"{sentence} is the fastest: {second.ratio_text()} times as fast as {second.model}."


def _verdict(found: Crossover) -> str:
    if found.batch is None:
        return f"never beats the CPU up to batch {found.batches[-1]:,}"
    if found.batch == found.batches[0]:
        return f"beats the CPU from batch {found.batch:,} on, the smallest measured"
    return f"beats the CPU from batch {found.batch:,} on"


def _fastest(results: list[Result]) -> Iterator[str]:
    mode = next(mode for mode in _DOING if any(result.mode == mode for result in results))
    own = [result for result in results if result.mode == mode]
    batches = sorted({result.batch for result in own})
    for batch in dict.fromkeys((batches[0], batches[-1])):
        best, *others = sorted((result for result in own if result.batch == batch), key=seconds_of)
        sentence = (
            f"{best.model}: {_DOING[mode]} at batch {batch:,} is "
            f"fastest with {_way(best)}, at {duration_text(seconds_of(best))} a call"
        )
        if best.step_s:
            sentence += f" ({duration_text(best.step_s)} a step, in chunks of {best.chunk:,})"
        if others:
            rival = next((other for other in others if other.backend != best.backend), others[0])
            ratio, error = time_ratio(rival, best)
            sentence += f", {ratio:.2f} ± {error:.2f} times as fast as {_way(rival)}"
            if ratio - error <= 1:
                sentence += ", which is too close to tell apart"
        yield sentence + "."


def _deadlines(results: list[Result]) -> Iterator[str]:
    """How the way with the lowest p99 does, at the smallest batch size."""
    # Not by the missed deadlines: a few of those are the machine's chance.
    best = min(results, key=lambda r: (r.batch, r.p99_s))
    assert best.rate_hz and best.max_s and best.back_to_back_s
    period, which = 1 / best.rate_hz, " does best. It" if len(results) > 1 else ""
    sentence = (
        f"{best.model}: at {best.rate_hz:,g} Hz, {_way(best)}{which} takes "
        f"{duration_text(seconds_of(best))} a call ({duration_text(best.back_to_back_s)} back to "
        f"back) and at worst {duration_text(best.max_s)}, of the {duration_text(period)} that it "
        f"has. It missed {format(best.missed, ',') if best.missed else 'none'} of "
        f"{counted(best.calls, 'deadline')}"
    )
    if best.missed and best.max_s < period:
        sentence += ", since the system woke it late"
    yield sentence + "."


def _way(result: Result) -> str:
    way = result.chosen_backend or result.backend
    way += "" if result.dtype == "float32" else f" in {result.dtype}"
    if result.device != "cpu":
        return f"{way} on {result.device}"
    return f"{way} on {counted(result.threads, 'CPU thread')}"
