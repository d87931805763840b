"""The layers of Tianshou's networks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rlzoo.checkpoints.frameworks.known_convs import NATURE, with_strides
from rlzoo.checkpoints.frameworks.layers import Dense, Layer, activated
from rlzoo.checkpoints.frameworks.tianshou.objects import Module
from rlzoo.checkpoints.frameworks.weights import Weights
from rlzoo.errors import Obstacle


@dataclass(frozen=True, eq=False)
class Noisy(Dense):
    stds: Sequence[Tensor] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, *self.stds]


@dataclass
class Nets:
    """Prefixes end with a dot, unless they are empty."""

    weights: Weights
    whole: Module
    #: What the user says that `Net` was given. None: it is asked for, if any layer needs it.
    activation: str | None

    def trunk(self, prefix: str) -> list[Layer]:
        """A Net, a Recurrent or the Atari network, without any dueling streams."""
        weights = self.weights
        if prefix.endswith("preprocess.") and self.whole.at(prefix).get("softmax"):
            raise Obstacle("its preprocess net ends in a softmax")
        if weights.has(f"{prefix}nn"):
            return activated(weights.layers(*(prefix + n for n in ("fc1", "nn", "fc2"))), "none")
        if convs := weights.layers(f"{prefix}net", f"{prefix}module.net"):
            return activated(with_strides(convs, NATURE), "relu")
        return self.mlp(f"{prefix}model", self.activation)

    def head(self, prefix: str) -> list[Layer]:
        """Actors and critics give their last MLP no choice of activation."""
        return self.mlp(prefix, "relu")

    def mlp(self, prefix: str, activation: str | None) -> list[Layer]:
        """An MLP, or a bare layer or nn.Sequential in its place."""
        prefix += ".model" * self.weights.has(f"{prefix}.model")
        layers = self._noisy(prefix) or self.weights.layers(prefix, norms=True)
        if stated := self.whole.at(prefix).activations():
            return [activated([layer], own)[0] for layer, own in zip(layers, stated, strict=True)]
        return activated(layers, activation)

    def _noisy(self, prefix: str) -> list[Layer]:
        names = [n for n in self.weights.left if n.startswith(f"{prefix}.") and n.endswith(".mu_W")]
        layers: list[Layer] = []
        for name in (name.removesuffix("mu_W") for name in names):
            parts = ("mu_W", "mu_bias", "sigma_W", "sigma_bias")
            weight, bias, *stds = (self.weights.tensor(name + part) for part in parts)
            self.weights.take(f"{name}eps_p", f"{name}eps_q")
            layers.append(Noisy(weight, bias, stds=stds))
        return layers


def by_quantile(layer: Layer, quantiles: int) -> Layer:
    """Tianshou's last rows go action by action, and the zoo's quantile by quantile."""
    assert isinstance(layer, Dense)
    weight, *bias = (
        x.unflatten(0, (-1, quantiles)).transpose(0, 1).flatten(0, 1) for x in layer.tensors
    )
    return replace(layer, weight=weight, bias=bias[0] if bias else None)
