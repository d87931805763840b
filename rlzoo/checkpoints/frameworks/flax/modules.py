"""Flax's layers and activations in torch's terms."""

import re

import torch
from torch import Tensor

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.policy.draft import ACTIVATION
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Recurrent
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import TARGET, says

NORM_EPS = 1e-6
#: The functions of jax.nn that torch spells otherwise, or gives another default.
SPELLINGS = {"gelu": "gelu(approximate='tanh')", "hard_silu": "hardswish"}
_NO_PARAMETERS = {"opt_state", "optimizer_state", "batch_stats"}


def respell_activation(answers: Answers, name: str, own: str) -> None:
    """A user who gives this name without arguments means the library's `own`, and not torch's."""
    if re.sub("[-_]", "", str(answers.options.get(ACTIVATION))).lower() == name:
        answers.options[ACTIVATION] = own
        answers.notes.append(f"Its {name} is taken to have its library's default: {own}.")


def dotted(tensors: Tensors) -> Tensors:
    """With dots where a flat file has commas or slashes, and without the `value` that NNX adds."""
    names = (re.sub("[,/]", ".", name) for name in tensors)
    plain = (re.sub(r"\b(kernel|bias|scale|log_std)\.(raw_)?value$", r"\1", name) for name in names)
    return dict(zip(plain, tensors.values(), strict=True))


def parameters(tensors: Tensors) -> Tensors:
    """Without target networks, an optimiser's moments, and whatever lies beside the networks."""
    online = {
        name: tensor
        for name, tensor in dotted(tensors).items()
        if _NO_PARAMETERS.isdisjoint(name.split(".")) and not says(name, TARGET)
    }
    # A module's variables are under `params`, unless that dict itself was saved.
    inside = {name: x for name, x in online.items() if "params" in name.split(".")[:-1]}
    holds_layers = any(name.endswith(".kernel") for name in inside)
    return {n: x for n, x in (inside if holds_layers else online).items() if x.is_floating_point()}


def count_parameters(tensors: Tensors, learned: Tensors) -> ParameterCount:
    count = count_saved(learned, targets=[])
    if len(learned) == len(tensors):
        return count
    note = "The parameter count leaves out any statistics, target networks and optimiser state."
    return count._replace(note=note)


def as_torch(tensors: Tensors) -> Tensors:
    """Kernels are [in, out], or [height, width, in, out]. A norm calls its weight `scale`."""
    renamed = {}
    for name, tensor in tensors.items():
        if name.endswith(".kernel"):
            tensor = transposed(tensor)
        renamed[re.sub(r"\.(kernel|scale)$", ".weight", name)] = tensor.float()
    return renamed


def transposed(kernel: Tensor) -> Tensor:
    return kernel.permute(3, 2, 0, 1) if kernel.dim() == 4 else kernel.mT


def inside(tensors: Tensors, scope: str) -> Tensors:
    """The tensors under a scope, by the rest of their names. The root is ""."""
    start = f"{scope}." if scope else ""
    return {name.removeprefix(start): x for name, x in tensors.items() if name.startswith(start)}


def numbered(weights: LayerReader, stem: str) -> list[str]:
    """The modules `STEM_0`, `STEM_1` and so on. Flax numbers them as they are made."""
    pattern = re.compile(rf"{re.escape(stem)}_(\d+)\.")
    numbers = {int(found[1]) for name in weights.left if (found := pattern.match(name))}
    return [f"{stem}_{number}" for number in sorted(numbers)]


def layer_norm(weights: LayerReader, name: str) -> tuple[Tensor, Tensor]:
    return weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias")


def gru(weights: LayerReader, name: str) -> Recurrent:
    """A GRUCell. Of the three gates, only the last has a bias on the hidden state."""

    def gates(side: str, part: str) -> Tensor:
        return torch.cat([weights.tensor(f"{name}.{side}{gate}.{part}") for gate in "rzn"])

    last = weights.tensor(f"{name}.hn.bias")
    hidden_bias = torch.cat([last.new_zeros(2 * len(last)), last])
    return Recurrent(
        [[gates("i", "weight"), gates("h", "weight"), gates("i", "bias"), hidden_bias]]
    )
