"""The layers of Tianshou's networks, and what a policy that was pickled whole says of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.containers.pickled_values import (
    describe_class,
)
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Dense, SavedLayer, activated
from rlzoo.checkpoints.policy.network import NATURE, with_strides
from rlzoo.errors import RebuildError

_LAYERS = ("Linear", "NoisyLinear", "LayerNorm")


def require_standard(whole: PickledModule) -> None:
    """Raise for a subclass, which may compute something else with the same layers."""
    waiting, seen = [whole] if whole else [], set[int]()
    for module in waiting:
        if not module.is_from("tianshou.", "torch."):
            name = describe_class(module.pickled.maker)
            raise RebuildError(f"it holds {name}, which is not Tianshou's")
        new = [child for child in module.children.values() if id(child.pickled) not in seen]
        seen.update(id(child.pickled) for child in new)
        waiting += new


def _activations(sequential: PickledModule) -> list[str]:
    """That of each dense layer."""
    found: list[str] = []
    for child in sequential.children.values():
        settings = child.get("eps"), child.get("elementwise_affine")
        if child.kind == "LayerNorm" and settings != (1e-5, True):
            raise RebuildError("its layer norm has settings of its own")
        if child.kind not in _LAYERS and found[-1:] == ["none"]:
            found[-1] = child.as_activation()
        elif child.kind not in _LAYERS:
            raise RebuildError(f"it has a {child.kind} where no layer can have one")
        elif child.kind != "LayerNorm":
            found.append("none")
    return found


@dataclass(frozen=True, eq=False)
class NoisyDense(Dense):
    stds: Sequence[Tensor] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, *self.stds]


@dataclass
class NetReader:
    """Takes Tianshou's networks out of a state dict. Prefixes end with a dot, or are empty."""

    weights: LayerReader
    whole: PickledModule
    #: What the user says that `Net` was given. None: it is asked for, if any layer needs it.
    activation: str | None

    def trunk(self, prefix: str) -> list[SavedLayer]:
        """A Net, a Recurrent or the Atari network, without any dueling streams."""
        weights = self.weights
        if prefix.endswith("preprocess.") and self.whole.at(prefix).get("softmax"):
            raise RebuildError("its preprocess net ends in a softmax")
        if weights.has(f"{prefix}nn"):
            return activated(weights.layers(*(prefix + n for n in ("fc1", "nn", "fc2"))), "none")
        if convs := weights.layers(f"{prefix}net", f"{prefix}module.net"):
            return activated(with_strides(convs, NATURE), "relu")
        return self.mlp(f"{prefix}model", self.activation)

    def head(self, prefix: str) -> list[SavedLayer]:
        """Actors and critics give their last MLP no choice of activation."""
        return self.mlp(prefix, "relu")

    def mlp(self, prefix: str, activation: str | None) -> list[SavedLayer]:
        """An MLP, or a bare layer or nn.Sequential in its place."""
        if self.weights.has(f"{prefix}.model"):
            prefix += ".model"
        layers = self._noisy(prefix) or self.weights.layers(prefix, norms=True)
        if stated := _activations(self.whole.at(prefix)):
            return [activated([layer], own)[0] for layer, own in zip(layers, stated, strict=True)]
        return activated(layers, activation)

    def _noisy(self, prefix: str) -> list[SavedLayer]:
        names = [n for n in self.weights.left if n.startswith(f"{prefix}.") and n.endswith(".mu_W")]
        layers: list[SavedLayer] = []
        for name in (name.removesuffix("mu_W") for name in names):
            parts = ("mu_W", "mu_bias", "sigma_W", "sigma_bias")
            weight, bias, *stds = (self.weights.tensor(name + part) for part in parts)
            self.weights.take(f"{name}eps_p", f"{name}eps_q")
            layers.append(NoisyDense(weight, bias, stds=stds))
        return layers
