"""Interleaved timing: every contender runs in every round, and ratios are taken round by round."""

import gc
import statistics
import time

_SLOW_CALL = 0.1


def race(contenders, rounds=25, round_seconds=0.04):
    """{name: callable} -> {name: [seconds per call in each round]}."""
    calls = {}
    for name, function in contenders.items():
        for _ in range(3):
            start = time.perf_counter()
            function()
            took = time.perf_counter() - start
        calls[name] = max(2, int(round_seconds / took))
    times = {name: [] for name in contenders}
    if took > _SLOW_CALL:
        rounds = min(rounds, 5)
    gc.collect()
    gc.freeze()
    for _ in range(rounds):
        for name, function in contenders.items():
            function()
            start = time.perf_counter()
            for _ in range(calls[name]):
                function()
            times[name].append((time.perf_counter() - start) / calls[name])
    return times


def speedup(times, peer, name):
    """The median, over the rounds, of the peer's time over this one's."""
    return statistics.median(a / b for a, b in zip(times[peer], times[name], strict=True))


def duration(times):
    seconds = statistics.median(times)
    if seconds < 2e-5:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e6:,.0f} µs" if seconds < 2e-3 else f"{seconds * 1e3:,.1f} ms"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
