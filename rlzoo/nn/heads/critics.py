"""The last layers of critics."""

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.heads import ActionValueOptions, CriticOptions, ValueOptions
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import Role, output
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.dense import mlp, output_layer, projection, stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32

# Beyond this, a return overflows float32.
_MOST_SYMLOG = 88


class CriticHead(nn.Module):
    """[..., features] -> estimates of the return: one number, quantiles, or bins.

    An output `q` comes with `q_quantiles`, or with `q_logits` and `q_atoms`, and is their mean.
    """

    reads: tuple[Role, ...] = ()

    def __init__(self, options: CriticOptions, name: str, *shape: int) -> None:
        super().__init__()
        self.estimate = name
        self.quantiles = Quantiles(options.quantiles) if options.quantiles > 1 else None
        self.bins = _bins(options)
        self.points = options.bins or options.quantiles
        more = ("logits", "atoms") if self.bins else ("quantiles",) if self.quantiles else ()
        self.outputs = [output(name, *shape, acting=False)]
        self.outputs += [output(f"{name}_{x}", *shape, self.points, acting=False) for x in more]

    def can_run(self, inputs: Inputs) -> bool:
        return True

    def judges_policy(self, inputs: Inputs) -> bool:
        """Whether it is given an action with gradients, which makes its estimate a policy loss."""
        return False

    def _estimates(self, points: Tensor) -> Tensors:
        name, points = self.estimate, at_least_float32(points)
        if self.bins is not None:
            atoms = points.softmax(-1)
            return {name: self.bins.mean(atoms), f"{name}_logits": points, f"{name}_atoms": atoms}
        if self.quantiles is not None:
            return {f"{name}_quantiles": points, name: points.mean(-1)}
        return {name: points.squeeze(-1)}


class ValueHead(CriticHead):
    def __init__(
        self, features: int, options: ValueOptions, context: BuildContext, name: str = "value"
    ) -> None:
        super().__init__(options, name)
        self.layers = mlp(features, self.points, options)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensors:
        return self._estimates(self.layers(x))


class ActionValueHead(CriticHead):
    """`q` is [..., critics]."""

    reads = ("action",)

    def __init__(self, features: int, options: ActionValueOptions, context: BuildContext) -> None:
        super().__init__(options, "q", options.count)
        self.action = ActionFeatures(ActionLayout(context.act_space), "action")
        first = projection(features, options)
        self.projection = unless_empty(first)
        self.critics = nn.ModuleList()
        for _ in range(options.count):
            hidden = stack(first.width + self.action.width, options)
            last = output_layer(hidden.width, self.points, options)
            self.critics.append(nn.Sequential(*hidden, last))

    def can_run(self, inputs: Inputs) -> bool:
        return self.action.given(inputs)

    def judges_policy(self, inputs: Inputs) -> bool:
        names = (leaf.key("action") for leaf in self.action.layout.leaves)
        return any(name in inputs and inputs[name].requires_grad for name in names)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensors:
        x = x if self.projection is None else self.projection(x)
        x = torch.cat([x, self.action(inputs, x.dtype)], -1)
        return self._estimates(torch.stack([critic(x) for critic in self.critics], -2))


def over_symlog_bins(layers: OutputOptions, bins: int, reach: float) -> ValueOptions:
    """These layers, and a last one that starts at zero, for symlog bins within ±`reach`."""
    own = {"bins": bins, "v_min": -reach, "v_max": reach, "bin_scale": "symlog"}
    return ValueOptions.model_validate(dict(layers) | own | {"output_init": "zeros"})


def _bins(options: CriticOptions) -> Bins | None:
    if options.bins is None:
        return None
    if options.quantiles > 1:
        raise RlzooError(
            "a critic predicts bins or quantiles, not both. "
            "Set critic.quantiles=1 or critic.bins=unset."
        )
    if options.v_min >= options.v_max:
        raise RlzooError("critic.v_min must be below critic.v_max.")
    sigma = options.sigma if options.targets == "hl-gauss" else None
    bins = Bins(options.bins, options.v_min, options.v_max, options.bin_scale, sigma)
    if options.bin_scale == "symlog" and max(-options.v_min, options.v_max) > _MOST_SYMLOG:
        raise RlzooError(
            f"on the symlog scale, critic.v_min and critic.v_max must lie within ±{_MOST_SYMLOG}: "
            "20 already stands for a return of 485 million."
        )
    return bins
