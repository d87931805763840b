"""Parameters and buffers whose values cannot be right: NaN, an infinity, a negative std."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Fault
from rlzoo.errors import shorten
from rlzoo.nn.heads.continuous import GaussianLogStd
from rlzoo.torch_tools.tensors import Inputs, non_finite

NON_FINITE, NEGATIVE_STD = "non-finite", "negative-std"


def non_finite_weights(costs: Costs) -> Iterator[Fault]:
    return spoilt_weights(costs.model, outputs_finite=not non_finite(costs.trace.results))


def negative_stds(network: nn.Module) -> Iterator[Fault]:
    for name, layer in network.named_modules():
        is_plain = isinstance(layer, GaussianLogStd) and (layer.source, layer.form) == (
            "free",
            "plain",
        )
        if not is_plain or (stds := layer.get_parameter("weight")).is_meta:
            continue
        entries = [f"entry {n} is {std:g}" for n, std in enumerate(stds.tolist()) if std <= 0]
        if entries:
            yield (
                name,
                f"{name} holds a std that is not above 0: {shorten(', '.join(entries), 200)}. "
                "Sampling uses the smallest std that the head allows in its place, so that "
                "action has stopped exploring. Learn the log-std instead.",
            )


def spoilt_weights(network: nn.Module, *, outputs_finite: bool) -> Iterator[Fault]:
    """Find weights that are not finite.

    An infinity that is not trained may be a mask or a bound, so it is blamed only if nothing else
    is.
    """
    tensors = _readable(dict((*network.named_parameters(), *network.named_buffers())))
    bad = {name: tensors[name] for name in non_finite(tensors)}
    surely = {name: x for name, x in bad.items() if x.requires_grad or x.isnan().any()}
    blamed = surely if surely or outputs_finite else bad
    return (_fault(name, tensor) for name, tensor in blamed.items())


def spoilt_tensors(tensors: Inputs) -> Iterator[Fault]:
    """Find tensors that are not finite in a file that cannot run."""
    tensors = _readable(tensors)
    for name in non_finite(tensors):
        doubt = "" if tensors[name].isnan().any() else " In a mask or a bound, that may be meant."
        layer, message = _fault(name, tensors[name])
        yield layer, message + doubt


def summed_up(faults: Sequence[Fault]) -> str:
    """Join the faults into one message, since a diverged run spoils most tensors at once."""
    others = [message.partition(" is ")[0] for _, message in faults[1:]]
    first = faults[0][1]
    return f"{first} Not finite either: {shorten(', '.join(others), 400)}." if others else first


def _readable(tensors: Inputs) -> Inputs:
    """The dense tensors that hold as many values as they claim, in a type that torch can test."""
    return {
        name: x.float() if x.is_floating_point() and x.element_size() == 1 else x
        for name, x in tensors.items()
        if not nn.parameter.is_lazy(x)
        and x.layout == torch.strided
        and x.numel() * x.element_size() <= x.untyped_storage().nbytes()
    }


def _fault(name: str, tensor: Tensor) -> Fault:
    nans, infinities = int(tensor.isnan().sum()), int(tensor.isinf().sum())
    kind = " or ".join(word for word, count in (("NaN", nans), ("infinite", infinities)) if count)
    return (
        name.rpartition(".")[0],
        f"{name} is {kind} in {nans + infinities:,} of its {tensor.numel():,} values. If training "
        "diverged, go back to an earlier checkpoint.",
    )
