"""A copy of a model on which size costs nothing."""

import copy
import itertools
from typing import Any

import torch
from torch import nn

from rlzoo.contract.model import Model
from rlzoo.torch_tools.copies import attribute_tensors


def on_meta(model: Model) -> Model:
    """A copy whose tensors have shapes and no values."""
    # The bounds of a large space are as large as several observations.
    spaces = [model.obs_space, *(leaf.space for leaf in model.obs_leaves)]
    twins: dict[int, Any] = {id(space): space for space in spaces}
    held = (x for module in model.modules() for _, x in attribute_tensors(module))
    for x in itertools.chain(model.parameters(), model.buffers(), held):
        if not nn.parameter.is_lazy(x):
            twin = x.detach().to("meta").requires_grad_(x.requires_grad)
            twins[id(x)] = nn.Parameter(twin, x.requires_grad) if type(x) is nn.Parameter else twin
    outline = copy.deepcopy(model, twins)
    for module in outline.modules():
        # These copy their tensors for themselves.
        if isinstance(module, torch.jit.ScriptModule):
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            for name, x in own:
                setattr(module, name, x.detach().to("meta"))
    return outline
