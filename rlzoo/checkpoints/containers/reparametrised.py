"""Weights that a state dict holds in parts: pruned, or under a weight norm or a spectral norm."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from rlzoo.torch_tools.tensors import Inputs, Tensors


def _pruned(weight: Tensor, mask: Tensor) -> Tensor | None:
    return weight * mask if weight.shape == mask.shape else None


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor | None:
    sizes = length.shape or (1,) * direction.dim()
    if len(sizes) != direction.dim():
        return None
    if any(size not in (1, full) for size, full in zip(sizes, direction.shape, strict=True)):
        return None
    return length * direction / direction.square().sum_to_size(sizes).sqrt()


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    if left.shape != weight.shape[:1] or right.shape != (weight.shape[1:].numel(),):
        return None
    return weight / (left @ weight.reshape(len(left), -1) @ right)


class _Reparametrisation(NamedTuple):
    #: Whether it comes from torch.nn.utils.parametrize, and not from a hook.
    parametrized: bool
    #: What follows the weight's name in the name of each part.
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    #: The weight in eval mode. None if the parts' shapes show that they are something else.
    weight: Callable[..., Tensor | None]


_PRUNED = (
    _Reparametrisation(False, ("_orig",), ("_mask",), _pruned),
    _Reparametrisation(True, (".original",), (".0.mask",), _pruned),
)
_REPARAMETRISATIONS = (
    *_PRUNED,
    _Reparametrisation(False, ("_v", "_g"), (), _weight_norm),
    _Reparametrisation(True, (".original1", ".original0"), (), _weight_norm),
    _Reparametrisation(False, ("_orig",), ("_u", "_v"), _spectral_norm),
    _Reparametrisation(True, (".original",), (".0._u", ".0._v"), _spectral_norm),
)


class _Weight(NamedTuple):
    name: str
    value: Tensor
    parameters: list[str]
    buffers: list[str]


def plain_weights(tensors: Inputs) -> Tensors:
    """The state dict of the same network with ordinary layers."""
    return _joined(tensors, _REPARAMETRISATIONS)


def is_plain(tensors: Inputs) -> bool:
    return next(_weights(tensors, _REPARAMETRISATIONS), None) is None


def without_masks(tensors: Inputs) -> Tensors:
    """With pruned entries as zeros, which leaves the number of parameters as it is."""
    return _joined(tensors, _PRUNED)


def helper_buffers(tensors: Inputs) -> set[str]:
    """The names of masks and of a spectral norm's vectors, which are no parameters."""
    return {name for weight in _weights(tensors, _REPARAMETRISATIONS) for name in weight.buffers}


def _joined(tensors: Inputs, forms: tuple[_Reparametrisation, ...]) -> Tensors:
    whole = {
        part: (weight.name, weight.value)
        for weight in _weights(tensors, forms)
        for part in (*weight.parameters, *weight.buffers)
    }
    return dict(whole.get(name, (name, tensor)) for name, tensor in tensors.items())


def _weights(tensors: Inputs, forms: tuple[_Reparametrisation, ...]) -> Iterator[_Weight]:
    for form in forms:
        first = form.parameters[0]
        for stem in (name.removesuffix(first) for name in tensors if name.endswith(first)):
            name = re.sub(r"parametrizations\.(?=\w+$)", "", stem)
            parameters = [stem + end for end in form.parameters]
            buffers = [stem + end for end in form.buffers]
            parts = [tensors.get(part) for part in (*parameters, *buffers)]
            if (name != stem) != form.parametrized or name in tensors:
                continue
            found = [part.float() for part in parts if part is not None]
            if len(found) == len(parts) and (value := form.weight(*found)) is not None:
                yield _Weight(name, value, parameters, buffers)
