"""A loop whose rounds all run the same calls, so that one of them can stand for all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

#: From the carried value, and this round's row of each table, to the next value of that shape.
LoopBody = Callable[..., Tensor]
LoopRunner = Callable[[LoopBody, Tensor, Sequence[Tensor]], Tensor]


def loop(body: LoopBody, x: Tensor, *tables: Tensor) -> Tensor:
    """`x = body(x, *rows)` for each row of the tables, which lead with the same axis of rounds."""
    if torch.compiler.is_dynamo_compiling() or tables[0].shape[0] == 1:
        return _every_round(body, x, tables)
    return _runner.get()(body, x, tables)


def first_round(body: LoopBody, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Run only the first round. That gives the loop's shapes and costs, but not its values."""
    return body(x, *(table[0] for table in tables))


@contextmanager
def loops_run_by(runner: LoopRunner) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def _every_round(body: LoopBody, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    for number in range(tables[0].shape[0]):
        x = body(x, *(table[number] for table in tables))
    return x


_runner: ContextVar[LoopRunner] = ContextVar("runner", default=_every_round)
