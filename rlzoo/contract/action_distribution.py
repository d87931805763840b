"""The distribution over a whole action."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout, Bounds
from rlzoo.contract.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Component,
    DiscreteComponent,
    EpsilonGreedy,
    Gaussian,
    SquashedGaussian,
)
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RlzooError
from rlzoo.spaces.leaves import Leaf, assemble
from rlzoo.torch_tools.tensors import Inputs, cast, flatten_last, join, split, unflatten_last

ByLeaf = dict[Leaf, Tensor]


def scores_of(outputs: Inputs) -> Tensor | None:
    """What decides the discrete actions: the logits or, in a Q-network, the Q-values."""
    if "logits" in outputs or "mean" in outputs:
        return outputs.get("logits")
    return outputs.get("q")


class ActionDistribution:
    """Independent distributions over the parts of an action space.

    Values are nested as the space is, with `start` added. Samples of a plain Gaussian are not
    clipped, so that their log-probability is right; `to_action` brings them into the space.
    `exploration` is epsilon for Q-values, and the noise's std for a mean without a log-std: one
    number, or one for each batch element.
    """

    def __init__(
        self, layout: ActionLayout, outputs: Inputs, exploration: Tensor | float = 0.0
    ) -> None:
        self.layout = layout
        self.discrete: list[DiscreteComponent] = []
        self.continuous: list[Component] = []
        if layout.logits:
            self.scores = _output(scores_of(outputs), "logits", layout.logits)
            greedy = "logits" not in outputs
            parts = split(self.scores, layout.group_widths)
            for group, part in zip(layout.groups, parts, strict=True):
                shaped = group.shaped(part)
                if group.choices is None:
                    self.discrete.append(Bernoulli(shaped))
                else:
                    self.discrete.append(
                        EpsilonGreedy(shaped, _by_batch_element(exploration, shaped))
                        if greedy
                        else Categorical(shaped)
                    )
        if layout.means:
            self.mean = _output(outputs.get("mean"), "mean", layout.means)
            log_std = outputs.get("log_std")
            if log_std is None:
                log_std = (
                    (torch.zeros_like(self.mean) + _by_batch_element(exploration, self.mean))
                    .clamp(min=1e-12)
                    .log()
                )
            elif log_std.dim() < self.mean.dim():
                log_std = log_std.expand_as(self.mean)
            means, log_stds = split(self.mean, layout.box_widths), split(log_std, layout.box_widths)
            self.continuous = list(map(self._gaussian, layout.boxes, means, log_stds))

    def sample(self, generator: torch.Generator | None = None) -> Any:
        return self._nested(self.sample_leaves(*self._noise(generator)))

    def sample_with_log_prob(self, generator: torch.Generator | None = None) -> tuple[Any, Tensor]:
        """Unlike `log_prob(sample())`, exact for a squashed action that rounds to its bound."""
        gumbel, normal = self._noise(generator)
        sample = self.sample_leaves(gumbel, normal)
        return self._nested(sample), self.log_prob_of_leaves(sample, normal)

    def mode(self) -> Any:
        return self._nested(self.mode_leaves())

    def to_action(self, sample: Any) -> Any:
        """A sample or mode as the environment takes it: clipped, rounded and in its dtype."""
        return self._nested(self.fit_leaves(self._by_leaf(sample)))

    def log_prob(self, action: Any) -> Tensor:
        leaves = self._by_leaf(action).items()
        return self.log_prob_of_leaves({leaf: self._aligned(leaf, x) for leaf, x in leaves})

    def entropy(self) -> Tensor:
        return self._total([component.entropy() for component in self._components])

    def kl(self, other: "ActionDistribution") -> Tensor:
        """KL(self || other)."""
        shapes = self._leading, other._leading
        if len(shapes[0]) != len(shapes[1]):
            raise RlzooError(
                f"kl needs the same leading axes on both sides, not {shapes[0]} and {shapes[1]}."
            )
        return self._total(
            [a.kl(b) for a, b in zip(self._components, other._components, strict=True)]
        )

    def sample_leaves(self, gumbel: Tensor | None, normal: Tensor | None) -> ByLeaf:
        """A sample from given noise: Gumbel, shaped as the logits, and normal, as the mean."""
        layout = self.layout
        noise: list[Tensor] = []
        if gumbel is not None:
            parts = zip(layout.groups, split(gumbel, layout.group_widths), strict=True)
            noise += [group.shaped(part) for group, part in parts]
        if normal is not None:
            noise += split(normal, layout.box_widths)
        return self._leaves([p.sample(n) for p, n in zip(self._components, noise, strict=True)])

    def mode_leaves(self) -> ByLeaf:
        return self._leaves([component.mode() for component in self._components])

    def fit_leaves(self, sample: ByLeaf) -> ByLeaf:
        return sample | {box.leaf: box.fit(sample[box.leaf]) for box in self.layout.boxes}

    def log_prob_of_leaves(self, action: ByLeaf, normal: Tensor | None = None) -> Tensor:
        """`normal` is the noise that the action was sampled from, if it is known."""
        values = []
        taken: dict[Leaf, int] = {}
        for group in self.layout.groups:
            leaf, value = group.leaf, action[group.leaf].long()
            if group.count != leaf.size:
                first = taken.get(leaf, 0)
                value = flatten_last(value, len(leaf.shape)).narrow(-1, first, group.count)
                taken[leaf] = first + group.count
            values.append(value - group.start if group.start else value)
        values += [flatten_last(action[box.leaf], len(box.shape)) for box in self.layout.boxes]
        terms = [
            component.log_prob(value)
            for component, value in zip(self._components, values, strict=True)
        ]
        if normal is not None:
            pairs = zip(self.continuous, split(normal, self.layout.box_widths), strict=True)
            for number, (component, noise) in enumerate(pairs, len(self.discrete)):
                if isinstance(component, SquashedGaussian):
                    terms[number] = component.log_prob_of_sample(noise)
        return self._total(terms)

    def _noise(self, generator: torch.Generator | None) -> tuple[Tensor | None, Tensor | None]:
        gumbel = normal = None
        if self.discrete:
            exponential = torch.empty_like(self.scores).exponential_(generator=generator)
            gumbel = -exponential.clamp(min=1e-20).log()
        if self.continuous:
            normal = torch.empty_like(self.mean).normal_(generator=generator)
        return gumbel, normal

    @property
    def _leading(self) -> tuple[int, ...]:
        return tuple((self.scores if self.discrete else self.mean).shape[:-1])

    @property
    def _components(self) -> list[Component]:
        return [*self.discrete, *self.continuous]

    def _gaussian(self, box: Bounds, mean: Tensor, log_std: Tensor) -> Component:
        if self.layout.units == "action":
            return Gaussian(mean, log_std)
        centre, radius = box.centre.on(mean), box.radius.on(mean)
        if self.layout.units == "beta":
            return Beta(mean, log_std, centre - radius, 2 * radius)
        if self.layout.units == "squashed":
            return SquashedGaussian(Gaussian(mean, log_std), centre, radius)
        return Gaussian(centre + radius * mean, log_std + radius.log())

    def _leaves(self, values: list[Tensor]) -> ByLeaf:
        """One value for each component -> one for each part of the action."""
        layout = self.layout
        parts: dict[Leaf, list[Tensor]] = {}
        for group, value in zip(layout.groups, values, strict=False):
            parts.setdefault(group.leaf, []).append(value + group.start if group.start else value)
        leaves = {}
        for leaf, found in parts.items():
            whole = found[0] if len(found) == 1 else unflatten_last(join(found), leaf.shape)
            leaves[leaf] = cast(whole, layout.dtypes[leaf])
        for box, value in zip(layout.boxes, values[len(layout.groups) :], strict=True):
            leaves[box.leaf] = unflatten_last(value, box.shape)
        return leaves

    def _total(self, terms: list[Tensor]) -> Tensor:
        leading = len(self._leading)
        sums = [t.flatten(leading).sum(-1) if t.dim() > leading else t for t in terms]
        return sum(sums[1:], sums[0])

    def _nested(self, leaves: ByLeaf) -> Any:
        by_path = {leaf.path: value for leaf, value in leaves.items()}
        return assemble(self.layout.space, by_path.__getitem__)

    def _aligned(self, leaf: Leaf, value: Tensor) -> Tensor:
        """Broadcast only axis for axis: [B, ...] actions against [B, 1] would give [B, B]."""
        leading = self._leading
        given = value.shape[: max(value.dim() - len(leaf.shape), 0)]
        if value.shape == (*given, *leaf.shape):
            if given.numel() == 1:
                given = torch.Size([1] * len(leading))
            # A density may be taken at many points at once.
            pairs = zip(given, leading, strict=False)
            if len(given) == len(leading) and all(
                n in (1, m) or (m == 1 and not self.discrete) for n, m in pairs
            ):
                shape = map(max, given, leading)
                return value.reshape((*given, *leaf.shape)).expand((*shape, *leaf.shape))
        raise RlzooError(
            f"{leaf.key('action')} has shape {tuple(value.shape)}, but this distribution's "
            f"samples have {(*leading, *leaf.shape)}."
        )

    def _by_leaf(self, action: Any) -> ByLeaf:
        device = (self.scores if self.discrete else self.mean).device
        return {
            leaf: torch.as_tensor(leaf.pick(action), device=device) for leaf in self.layout.leaves
        }


def _by_batch_element(level: Tensor | float, like: Tensor) -> Tensor | float:
    """The exploration `level`, shaped to broadcast along the first axes of `like`."""
    if not isinstance(level, Tensor) or not level.dim():
        return level
    return level[(..., *(None,) * (like.dim() - level.dim()))]


def _output(tensor: Tensor | None, name: str, width: int) -> Tensor:
    if tensor is None:
        raise RlzooError(f"the model gives no `{name}`, so it cannot choose these actions.")
    if tensor.shape[-1] != width:
        raise RlzooError(
            f"the model's `{name}` is {tensor.shape[-1]} wide, but the action space needs {width}."
        )
    return tensor


class ImplicitDistribution(ActionDistribution):
    """For a policy without a density. It samples by its noise inputs, so a sample is `mean`."""

    def __init__(self, layout: ActionLayout, outputs: Inputs, name: str) -> None:
        if CHUNK in outputs:
            layout.require("continuous", f"{name}, which gives an {CHUNK},")
            if "mean" not in outputs:
                outputs = {"mean": outputs[CHUNK][..., 0, :]}
        super().__init__(layout, outputs)
        self.name = name

    def sample_leaves(self, gumbel: Tensor | None, normal: Tensor | None) -> ByLeaf:
        return self.mode_leaves()

    def log_prob_of_leaves(self, action: ByLeaf, normal: Tensor | None = None) -> NoReturn:
        raise no_density(self.name, "log-probability")

    def entropy(self) -> NoReturn:
        raise no_density(self.name, "entropy")

    def kl(self, other: ActionDistribution) -> NoReturn:
        raise no_density(self.name, "KL divergence")


def no_density(name: str, wanted: str, advice: str = "") -> RlzooError:
    return RlzooError(
        f"{name} has no {wanted}: it gives actions, and no density over them. "
        + (advice or "Train it by a loss on its outputs, or choose a model with a distribution.")
    )
