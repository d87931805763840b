"""Which parameters belong to the actor, to the critic, or to both."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rlzoo.contract.ports import Ports
from rlzoo.torch_tools.tensors import Inputs

ParameterGroups = dict[str, list[nn.Parameter]]

_BY_READERS = {(True, False): "actor", (False, True): "critic", (True, True): "shared"}


def lies_in(name: str, submodules: tuple[str, ...]) -> bool:
    """Whether a parameter or a layer of this name is, or is inside, one of the submodules."""
    return f"{name}.".startswith(tuple(f"{submodule}." for submodule in submodules))


def grouped(model: nn.Module, declared: Mapping[str, str]) -> ParameterGroups:
    """Puts each parameter in the group of its innermost declared submodule; "" is the model."""
    groups: ParameterGroups = {"actor": [], "critic": [], "shared": []}
    for name, parameter in model.named_parameters():
        part = next((part for part in lineage(name) if part in declared), None)
        groups.setdefault("other" if part is None else declared[part], []).append(parameter)
    return groups


def groups_by_trial(model: nn.Module, ports: Ports, run: Callable[[], Inputs]) -> dict[str, str]:
    """Groups parameters by the outputs that they reach. One that reaches none joins its layer."""
    parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    acting = [name for name, port in ports.items() if port.acting]
    judging = [name for name in ("value", "q") if name in ports and name not in acting]
    with torch.inference_mode(False), torch.enable_grad(), _trainable(parameters):
        outputs = run()
        sides = [_reached([outputs[n] for n in names], parameters) for names in (acting, judging)]
    found = {n: _BY_READERS[n in sides[0], n in sides[1]] for n in sides[0] | sides[1]}
    inside: dict[str, set[str]] = {}
    for name, group in found.items():
        for part in lineage(name):
            inside.setdefault(part, set()).add(group)
    # What lies beside all that was reached, such as a decoder, is no part of it.
    owners = {name.rpartition(".")[0] for name in found} - {"", "module"}
    return {part: min(inside[part]) for part in owners if len(inside[part]) == 1} | found


def _reached(outputs: list[Tensor], parameters: Mapping[str, nn.Parameter]) -> set[str]:
    terms = [x.sum() for x in outputs if x.requires_grad]
    if not terms:
        return set()
    found = torch.autograd.grad(
        terms, list(parameters.values()), retain_graph=True, allow_unused=True
    )
    return {name for name, gradient in zip(parameters, found, strict=True) if gradient is not None}


@contextmanager
def _trainable(parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
    frozen = [p.requires_grad_() for p in parameters.values() if not p.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def lineage(name: str) -> Iterator[str]:
    """The name, and those of the modules above it."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def after_update_in(module: nn.Module) -> None:
    """Call `after_update` on the outermost parts that have one."""
    for child in module.children():
        if callable(own := getattr(child, "after_update", None)):
            own()
        else:
            after_update_in(child)
