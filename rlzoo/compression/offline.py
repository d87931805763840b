"""A student's error on a part of a log, for want of an environment."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from rlzoo.compression.labels import ImitationLoss
from rlzoo.contract.model import Model
from rlzoo.data.stream import Chunk, Stepper


@dataclass(frozen=True)
class LogError:
    steps: int
    loss: float
    #: The share of the discrete choices that are the teacher's.
    agreement: float | None
    #: The root mean square and the largest difference of the continuous actions, in their units.
    rms_error: float | None
    max_error: float | None
    #: That root mean square, with each entry in units of its standard deviation.
    relative_error: float | None


@torch.no_grad()
def error_on(student: Model, loss: ImitationLoss, labelled: Iterable[Chunk]) -> LogError:
    stepper, steps, largest = Stepper(student, ()), 0, 0.0
    sums = dict.fromkeys(("loss", "agreement", "squares", "relative"), 0.0)
    for chunk in labelled:
        dist = student.distribution(stepper.step(*stepper.prepare(chunk)))
        means = {"loss": loss(dist, chunk.inputs)}
        if student.layout.logits:
            means["agreement"] = loss.agreement(dist, chunk.inputs).float().mean()
        if student.layout.means:
            relative = loss.errors(dist, chunk.inputs)
            absolute = relative * loss.unit
            means |= {"squares": absolute.square().mean(), "relative": relative.square().mean()}
            largest = max(largest, float(absolute.abs().max()))
        for name, mean in means.items():
            sums[name] += float(mean) * chunk.reset.numel()
        steps += chunk.reset.numel()
    is_discrete, is_continuous = student.layout.logits, student.layout.means
    return LogError(
        steps,
        sums["loss"] / steps,
        sums["agreement"] / steps if is_discrete else None,
        (sums["squares"] / steps) ** 0.5 if is_continuous else None,
        largest if is_continuous else None,
        (sums["relative"] / steps) ** 0.5 if is_continuous else None,
    )
