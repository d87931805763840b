"""Calling a user's method as a training loop does: on a batch, in train mode, with gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from rlzoo.analysis.checks.training.sampling import ChosenNoise
from rlzoo.custom.calling.call import MethodCall, resolve
from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.own_action import returned
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.prober import Prober
from rlzoo.torch_tools.modes import in_mode
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

#: The keys of a sample from a distribution that a method returns, and of its log-probability.
SAMPLE, SAMPLE_LOG_PROB = "<sample>", "<log_prob>"
#: Turns [B, width] actions into the tensor that a method takes.
ActionForm = Callable[[Tensor], Tensor]
#: Which normal sample of a call is moved, in which entry, and by how many standard deviations.
Shift = tuple[int, int, float]
_LEAST_ROWS = 13
# Keeps a tanh of the sample away from saturation, where codes differ by their epsilons.
_MOST_NOISE = 1.5


@dataclass(frozen=True)
class TrainingMethod:
    """A way to call one method: to score actions that it is given, or else to sample its own."""

    call: MethodCall
    #: The parameter that takes the actions, and their form. None for a call that samples.
    action_parameter: str | None = None
    action_form: ActionForm = torch.clone
    #: A method that takes the actions alone, and scores them by what `call` has left behind.
    scorer: str | None = None
    #: Whether the result is a distribution, which training then samples and scores.
    gives_distribution: bool = False

    @property
    def name(self) -> str:
        return self.scorer or self.call.path

    @property
    def scores(self) -> bool:
        return self.action_parameter is not None


@dataclass
class CallResults:
    """The results of a call, by their position or key, and what ChosenNoise saw of it."""

    results: Tensors
    normal_samples: int
    choices: list[tuple[Tensor, Tensor]]
    before_squash: list[Tensor]
    #: For the results that were asked for: each parameter that their gradient reaches, and whether
    #: it is other than zero there.
    gradients: dict[str, dict[str, bool]] = field(default_factory=dict)


class BatchCaller:
    """Makes those calls on one batch of observations. `inputs` are [N, ...], and N is enough."""

    def __init__(self, model: PlainModel, inputs: Inputs) -> None:
        self.model, self.network = model, model.module
        self.prober = Prober(model.module, model, model.calling)
        space = model.act_space
        self.width = math.prod(space.shape or ())
        #: How many values each entry of a discrete action has. Empty for a continuous one.
        self.choices: list[int] = []
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.choices = np.ravel(sizes).tolist()
        elif isinstance(space, spaces.MultiBinary):
            self.choices = [2] * self.width
        # Unlike the other axes, so that a shape tells them apart.
        self.rows = next(n for n in count(_LEAST_ROWS) if n not in (self.width, sum(self.choices)))
        self.inputs = {name: x[: self.rows] for name, x in inputs.items()}
        self.trainable = {n: p for n, p in self.network.named_parameters() if p.requires_grad}

    def random_actions(self, seed: int = 0) -> Tensor:
        """Continuous ones lie in 0..1, where a Normal, its tanh and a Beta all have a density."""
        uniform = torch.rand(self.rows, self.width, generator=torch.Generator().manual_seed(seed))
        if self.choices:
            return (uniform * torch.tensor(self.choices)).floor()
        return (0.1 + 0.8 * uniform).to(float_reference(self.network).dtype)

    def action_forms(self, call: MethodCall) -> Iterator[ActionForm]:
        """The ways in which replay buffers hold actions, the usual one first."""
        layouts: list[ActionForm] = [
            lambda a: a.reshape(len(a), *self.model.act_space.shape or ()),
            lambda a: a.squeeze(1) if self.model.act_space.shape else a,
            lambda a: a.T,
        ]
        if call.slots or call.form.leading == "batch and time":
            layouts.append(lambda a: a.unsqueeze(1))
        for dtype in (torch.int64, torch.float32) if self.choices else (None,):
            for layout in layouts:
                yield lambda a, layout=layout, dtype=dtype: layout(a).to(dtype, copy=True)  # type: ignore[misc]
        if len(self.choices) == 1:
            yield lambda a: F.one_hot(a[:, 0].long(), self.choices[0]).float()

    def run(
        self,
        method: TrainingMethod,
        actions: Tensor | None = None,
        *,
        shift: Shift | None = None,
        seed: int = 0,
        gradients_of: tuple[str, ...] = (),
        repeats: int = 1,
    ) -> CallResults:
        """One call on all rows, `repeats` times over. A method that takes no batch gets each alone.

        The network is left as it was, and an error in the user's code is an RlzooError.
        """
        rows = torch.arange(self.rows).repeat(repeats)
        with self.prober.undisturbed(), in_mode(self.model, training=True), torch.enable_grad():
            parts = [rows] if method.call.batched else rows.split(1)
            each = [self._once(method, part, actions, shift, seed) for part in parts]
            outcome = each[0] if method.call.batched else _joined(each)
            # Inside the block, since restoring the network would invalidate the graph.
            outcome.gradients = {key: self._reached(outcome.results[key]) for key in gradients_of}
        outcome.results = {key: x.detach() for key, x in outcome.results.items()}
        return outcome

    def invoke(
        self, method: TrainingMethod, rows: Tensor, actions: Tensor | None, observations: Tensors
    ) -> Any:
        """The method's result for these rows. `actions` are in its own form already."""
        call, inputs = method.call, self.inputs_of(rows)
        if method.action_parameter and not method.scorer:
            call = call.with_constant(method.action_parameter, actions)
        state = {n: x[rows] for n, x in self.prober.example_state(call, self.rows).items()}
        with seeded(call):
            result, _ = call.make(
                self.network, self.model.spaces, inputs, observations, state, None
            )
        return resolve(self.network, method.scorer)(actions) if method.scorer else result

    def inputs_of(self, rows: Tensor) -> Tensors:
        return {name: x[rows] for name, x in self.inputs.items()}

    def observations(self, method: TrainingMethod, rows: Tensor) -> Tensors:
        return method.call.observations(self.network, self.model.spaces, self.inputs_of(rows))

    @contextmanager
    def smaller_weights(self) -> Iterator[None]:
        """Another policy for the block, further from saturation. No weight changes sign."""
        before = {parameter: parameter.data for parameter in self.trainable.values()}
        try:
            for parameter, values in before.items():
                parameter.data = values / 2
            yield
        finally:
            for parameter, values in before.items():
                parameter.data = values

    def noise(self, sample: int) -> Tensor:
        """The noise of a call's n-th normal sample, as [B, width]."""
        generator = torch.Generator().manual_seed(sample)
        uniform = torch.rand(self.rows, self.width, generator=generator, dtype=torch.float64)
        return _MOST_NOISE * (2 * uniform - 1)

    def _once(
        self,
        method: TrainingMethod,
        rows: Tensor,
        actions: Tensor | None,
        shift: Shift | None,
        seed: int,
    ) -> CallResults:
        def noise(sample: int) -> Tensor:
            values = self.noise(sample)[rows]
            if shift and shift[0] == sample:
                values[:, shift[1]] += shift[2]
            return values

        given = None if actions is None else method.action_form(actions[rows])
        observations = self.observations(method, rows)
        torch.default_generator.manual_seed(seed * self.rows + int(rows[0]))
        with ChosenNoise(len(rows), self.width, None if method.scores else noise) as seen:
            results = results_of(method, self.invoke(method, rows, given, observations))
        return CallResults(results, seen.normal_samples, seen.choices, seen.before_squash)

    def _reached(self, result: Tensor) -> dict[str, bool]:
        if not (result.requires_grad and self.trainable):
            return {}
        found = torch.autograd.grad(
            result,
            list(self.trainable.values()),
            torch.randn_like(result),
            retain_graph=True,
            allow_unused=True,
        )
        named = zip(self.trainable, found, strict=True)
        return {name: bool(x.to_dense().any()) for name, x in named if x is not None}


def results_of(method: TrainingMethod, result: Any) -> Tensors:
    """The tensors and numbers of a result, with a sample if it is a distribution to sample."""
    found = returned(result)
    if method.gives_distribution and (policy := distribution_in(result)) is not None:
        sample = policy.rsample() if getattr(policy, "has_rsample", False) else policy.sample()
        found |= {SAMPLE: sample, SAMPLE_LOG_PROB: policy.log_prob(sample)}
    return found


def distribution_in(result: Any) -> Any:
    """The first distribution among the results, of torch's classes or of the user's own."""
    parts = result.values() if isinstance(result, dict) else result
    for part in parts if isinstance(result, dict | tuple) else [result]:
        if all(callable(getattr(type(part), name, None)) for name in ("sample", "log_prob")):
            return part
    return None


def _joined(each: list[CallResults]) -> CallResults:
    """Calls on single rows as if they were one call, with each result as [B, entries]."""
    keys = [key for key in each[0].results if all(key in one.results for one in each)]
    return replace(
        each[0],
        results={key: torch.stack([x.results[key].flatten() for x in each]) for key in keys},
        choices=[
            (torch.cat([x for x, _ in rows]), torch.cat([chance for _, chance in rows]))
            for rows in zip(*(one.choices for one in each), strict=False)
        ],
        before_squash=[
            torch.cat(rows) for rows in zip(*(one.before_squash for one in each), strict=False)
        ],
    )
