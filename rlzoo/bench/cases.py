"""From the lists on a command line to the cases of a sweep."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from rlzoo import limits
from rlzoo.bench.results import MODES, Case
from rlzoo.bench.workloads import CountedModel
from rlzoo.c_model.model import CModel
from rlzoo.catalog.registry import Catalog
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, choose, shorten
from rlzoo.runtime.backends.table import backend_name, candidates, why_only_acting
from rlzoo.runtime.devices import CPU, present_devices, resolve_device, thread_count
from rlzoo.runtime.snapshot import dtype_name

T = TypeVar("T")

DEFAULT_BATCHES = (1, 32, 256)
_MOST_FLOPS = 10**12
_LEAST_RATE = 0.1


@dataclass(frozen=True)
class BenchSweep:
    """An empty list stands for the default, which may depend on the device and the mode."""

    devices: list[str]
    modes: list[str]
    backends: list[str]
    dtypes: list[str]
    threads: list[int]
    batches: list[int]
    seq: int
    rate_hz: float | None = None

    @classmethod
    def parse(cls, flags: Mapping[str, str], seq: int | None, catalog: Catalog) -> "BenchSweep":
        """Read comma-separated values by flag name. `[bench]` supplies those not given."""
        lists: list[Any] = []
        for name, read in _READERS.items():
            text = flags.get(name, getattr(catalog.bench, name))
            try:
                lists.append(_unique(list(map(read, _items(text)))))
            except RlzooError as error:
                place = f"--{name}" if name in flags else catalog.where_bench(name)
                raise RlzooError(f"{place}: {error}") from None
        devices, modes, backends, dtypes, threads, batches = lists
        if modes == ["act"] and seq not in (None, 1):
            raise RlzooError("--seq has no effect on the mode act, which is one step at a time.")
        steps = limits.count(
            "--seq", (catalog.bench.seq or 1) if seq is None else seq, limits.SEQUENCE
        )
        return cls(devices, modes, backends, dtypes, sorted(threads), sorted(batches), steps)

    def at_rate(self, rate_hz: float) -> "BenchSweep":
        """The same sweep with its calls paced as in a control loop."""
        if not _LEAST_RATE <= rate_hz < math.inf:
            raise RlzooError(f"--rate takes calls a second, from {_LEAST_RATE} up, not {rate_hz}.")
        if self.modes != ["act"]:
            raise RlzooError("--rate times acting alone. Leave out --mode.")
        return replace(self, rate_hz=rate_hz)

    def suited_to(self, model: Model) -> "BenchSweep":
        """The sweep with defaults that leave out what an ONNX graph or a .c file cannot do."""
        if model.declared_graph is None:
            return self
        modes, devices = self.modes or ["act"], self.devices or ["cpu"]
        usual = candidates(CPU, "float32", model) if modes == ["act"] else []
        if usual and isinstance(model, CModel):
            # On eager, most of the time would be the way to the file's own process.
            usual = ["native"]
        return replace(self, devices=devices, modes=modes, backends=self.backends or usual)

    def cases(self, name: str, model: Model) -> Iterator[Case]:
        acts = model.acts
        modes = self.modes or [mode for mode in MODES if acts or mode != "act"]
        dtypes = self.dtypes or ["float32"]
        for device, mode, dtype in itertools.product(
            self.devices or present_devices(), modes, dtypes
        ):
            backends, threads = (
                self._backends(device, mode, dtype, acts),
                self._threads(device, mode),
            )
            batches = self.batches or DEFAULT_BATCHES
            for backend, count, batch in itertools.product(backends, threads, batches):
                seq = 1 if mode == "act" else self.seq
                yield Case(
                    model=name,
                    device=device,
                    backend=backend,
                    mode=mode,
                    dtype=dtype,
                    threads=count,
                    batch=batch,
                    seq=seq,
                    rate_hz=self.rate_hz,
                )

    def _backends(self, device: str, mode: str, dtype: str, acts: bool) -> list[str]:
        if mode == "act":
            return self.backends or candidates(torch.device(device), dtype)[::-1]
        # A pair that cannot work gets a row with its reason only if its mode was asked for.
        backends = self.backends or ["eager"]
        return [b for b in backends if self.modes or not acts or not why_only_acting(b, dtype)]

    def _threads(self, device: str, mode: str) -> list[int]:
        # Small steps are often faster on one thread than on all, so acting tries both.
        both = mode == "act" and device == "cpu"
        return self.threads or _unique([*([1] if both else []), torch.get_num_threads()])


def affordable(
    cases: list[Case], counted_models: Mapping[str, CountedModel]
) -> tuple[list[Case], list[str]]:
    """Drop the default batch sizes that would take a CPU many seconds. Returns cases and notes."""
    kept = []
    left_out: dict[str, dict[str, int]] = {}
    for case in cases:
        if (
            case.batch == 1
            or case.device != "cpu"
            or counted_models[case.model].flops(case) < _MOST_FLOPS
        ):
            kept.append(case)
        else:
            left_out.setdefault(case.model, {}).setdefault(case.mode, case.batch)
    return kept, [
        f"{name} is too slow on a CPU for "
        + ", ".join(f"{mode} from batch {batch:,}" for mode, batch in least.items())
        + ". --batch measures those all the same."
        for name, least in left_out.items()
    ]


def _items(text: str | None) -> list[str]:
    items = (text or "").strip("[]() ").replace(",", " ").split()
    if text is not None and not items:
        raise RlzooError("give at least one value.")
    return items


def _device(name: str) -> str:
    """One name for each device, so that runs on `cuda` and `cuda:0` compare."""
    return str(resolve_device(name)).removesuffix(":0")


def _count(text: str, limit: int) -> int:
    # A leading zero is the sign of 1,024 meant as one number.
    if not re.fullmatch(r"0|[1-9][0-9]{0,18}", text):
        raise RlzooError(f"give whole numbers such as 1,32,1024, not {shorten(text)!r}.")
    return limits.count("each value", int(text), limit)


_READERS: dict[str, Callable[[str], Any]] = {
    "device": _device,
    "mode": lambda text: choose("mode", text, MODES),
    "backend": backend_name,
    "dtype": dtype_name,
    "threads": lambda text: thread_count(_count(text, limits.THREADS)),
    "batch": lambda text: _count(text, limits.BATCH),
}


def _unique(items: list[T]) -> list[T]:
    return list(dict.fromkeys(items))
