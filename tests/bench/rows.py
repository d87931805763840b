"""Made-up rows of a benchmark."""

from rlzoo.bench.results import Result

CASE = {
    "model": "m",
    "device": "cpu",
    "backend": "eager",
    "mode": "act",
    "dtype": "float32",
    "threads": 1,
    "batch": 1,
    "seq": 1,
}


def result(median=1.0, iqr=0.01, status="ok", **case):
    return Result(
        **CASE | case,
        status=status,
        median_s=median,
        iqr_s=iqr,
        samples_per_s=case.get("batch", 1) / (median or 1),
    )
