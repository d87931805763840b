"""The measurements that the checks of a training path share."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from rlzoo.analysis.checks.training.calling import BatchCaller, CallResults
from rlzoo.analysis.checks.training.density import Density, densities, error_against
from rlzoo.analysis.checks.training.methods import Path, find_paths


@dataclass(frozen=True)
class DensityComparison:
    """The log-probability that one method claims, against how another, or itself, samples."""

    claimant: Path
    sampler: Path
    #: The largest error in nats, or 0, by the key of each action that could be judged.
    errors: dict[str, float]
    #: Whether it is the log-probability of the sample before its tanh.
    fits_before_squash: bool
    #: Whether it would be right with the other sign.
    is_negated: bool


class TrainingEvidence:
    """A network's training paths, and what calls of them show. Each is measured once."""

    def __init__(self, caller: BatchCaller) -> None:
        self.caller, self.paths = caller, find_paths(caller)
        self.scorers = self.paths.scorers
        #: The samplers that also give a log-probability.
        self.samplers = [path for path in self.paths.samplers if path.has_log_prob]
        self._outcomes: dict[int, CallResults] = {}

    def partners(self, scorer: Path) -> list[Path]:
        return self.paths.partners(scorer, bool(self.caller.choices))

    def outcome(self, path: Path) -> CallResults:
        """One call, on random actions if it takes any, with the gradients of its results."""
        if id(path) not in self._outcomes:
            roles, caller = path.roles, self.caller
            keys = (roles.log_prob, roles.entropy, *roles.values, *roles.actions)
            actions = caller.random_actions() if path.method.scores else None
            self._outcomes[id(path)] = caller.run(
                path.method, actions, gradients_of=tuple(key for key in keys if key is not None)
            )
        return self._outcomes[id(path)]

    def is_reparameterised(self, sampler: Path) -> bool:
        """Whether a gradient flows through the action, as SAC's policy loss needs."""
        keys = [] if sampler.method.scores or self.caller.choices else sampler.roles.actions
        return any(any(self.outcome(sampler).gradients[key].values()) for key in keys[:1])

    @cached_property
    def in_updates(self) -> list[Path]:
        """The paths that an update calls on a batch, as opposed to those that only act."""
        samplers = [] if self.scorers else [path for path in self.samplers if not path.only_acts]
        return self.scorers + [
            path
            for path in samplers
            if path.method.gives_distribution or self.is_reparameterised(path)
        ]

    def log_prob(self, path: Path, outcome: CallResults) -> Tensor | None:
        """As [B], summed over the action's entries. None if its shape does not allow that."""
        caller, roles = self.caller, path.roles
        values = outcome.results[str(roles.log_prob)]
        if values.shape[:1] != (caller.rows,):
            return None
        values = values.reshape(caller.rows, -1) * (-1 if roles.negated else 1)
        if not path.method.scores and caller.choices == [values.shape[1]]:
            # Discrete SAC gives that of every action.
            action = outcome.results[roles.actions[0]].reshape(-1, 1).long()
            return values.gather(1, action.clamp(0, values.shape[1] - 1))[:, 0]
        return values.sum(-1) if values.shape[1] in (1, caller.width) else None

    def scored(self, scorer: Path, actions: Tensor, seed: int = 0) -> Tensor | None:
        caller = self.caller
        given = actions.reshape(caller.rows, caller.width).to(caller.random_actions().dtype)
        return self.log_prob(scorer, caller.run(scorer.method, given, seed=seed))

    @cached_property
    def comparisons(self) -> list[DensityComparison]:
        pairs = [(sampler, sampler) for sampler in self.samplers]
        for scorer in self.scorers:
            # Those with a log-probability of their own are compared with that.
            pairs += [(scorer, x) for x in self.partners(scorer)[:1] if not x.has_log_prob]
        return [self._compared(*pair) for pair in pairs]

    def _compared(self, claimant: Path, sampler: Path) -> DensityComparison:
        caller = self.caller

        def measure() -> tuple[dict[str, Tensor | None], dict[str | int, Density]]:
            outcome = caller.run(sampler.method)
            claims = {
                key: self.scored(claimant, outcome.results[key])
                if claimant.method.scores
                else self.log_prob(sampler, outcome)
                for key in sampler.roles.actions
            }
            return claims, densities(caller, sampler, outcome)

        # Two policies, so that a missing term of the std does not pass for a constant.
        policies = [measure()]
        with caller.smaller_weights():
            policies.append(measure())

        def error(action: str, sample: str | int, sign: int = 1) -> float | None:
            pairs = [(claims[action], true.get(sample)) for claims, true in policies]
            known = [(sign * claim, true) for claim, true in pairs if claim is not None and true]
            return error_against(known, exact=bool(caller.choices)) if known else None

        first = sampler.roles.actions[0]
        errors = {key: error(key, key) for key in sampler.roles.actions}
        for key in sampler.roles.outside_torch if not caller.choices else ():
            # NumPy may have squashed it, which a rollout is free to do.
            errors[key] = None if errors[key] else errors[key]
        inputs = [key for key in policies[0][1] if isinstance(key, int)]
        return DensityComparison(
            claimant,
            sampler,
            {key: error for key, error in errors.items() if error is not None},
            any(error(first, position) == 0 for position in inputs),
            error(first, first, -1) == 0,
        )
