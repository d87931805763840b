"""Inputs and outputs saved with a user's model: the only way to tell that its code is the same."""

import torch

from rlzoo.contract.model import Model
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Inputs, Tensors
from rlzoo.torch_tools.tolerance import Tolerance

_IN, _OUT = "in.", "out."
# One row can agree by chance, such as when it lies where two activations do.
_ROWS = 4
# Wide enough for a file that was saved on a GPU, with TF32.
_TOLERANCE = Tolerance(5e-3, per_entry=True)


def take_sample(model: Model) -> Tensors:
    """Outputs that differ from call to call are left out."""
    inputs = model.example_inputs(_ROWS, 1)
    outputs, again = _outputs(model, inputs), _outputs(model, inputs)
    named = {_IN + name: x for name, x in inputs.items()}
    named |= {_OUT + name: x for name, x in outputs.items() if torch.equal(x, again[name])}
    return {name: value.cpu().clone().contiguous() for name, value in named.items()}


def changed_output(model: Model, sample: Inputs) -> str | None:
    """The name of an output that the model now computes differently."""
    inputs = {name.removeprefix(_IN): x for name, x in sample.items() if name.startswith(_IN)}
    outputs = _outputs(model, inputs) if inputs else {}
    saved = {n: sample[_OUT + n].to(x.dtype) for n, x in outputs.items() if _OUT + n in sample}
    return _TOLERANCE.worst(outputs, saved)


def _outputs(model: Model, inputs: Inputs) -> Tensors:
    with probing(model, model.name):
        state = model.initial_state(len(next(iter(inputs.values()))))
        outputs: Tensors = model({name: x.clone() for name, x in inputs.items()}, state, None)[0]
    return outputs
