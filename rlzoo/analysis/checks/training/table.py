"""The checks of a training path, which only a user's own code has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gymnasium import spaces

from rlzoo.analysis.checks.probe import Failure, Probe, Skip
from rlzoo.analysis.checks.training import properties
from rlzoo.analysis.checks.training.calling import BatchCaller
from rlzoo.analysis.checks.training.entropy_and_value import entropy_and_value
from rlzoo.analysis.checks.training.evidence import TrainingEvidence
from rlzoo.contract.model import Model
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.prober import require_ordinary, with_nonzero_weights
from rlzoo.errors import RlzooError, first_line

FOUND = "training-path"
_ONE_ACTION = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Inputs beyond this would saturate every unit.
_LARGEST_INPUT = 1000


def training_path(evidence: TrainingEvidence) -> str:
    for path in (x for x in (*evidence.scorers, *evidence.samplers) if not x.only_acts):
        try:
            evidence.outcome(path)
        except RlzooError as error:
            require_ordinary(error)
            raise Failure(f"{path.name} raises once gradients are on: {error}") from error
    for name, obstacle in evidence.paths.obstacles.items():
        raise Skip(f"{name} could not be called on a batch with actions: {obstacle}")
    scorers, samplers = ([x.name for x in paths] for paths in (evidence.scorers, evidence.samplers))
    found = {"called with given actions": scorers, "called to sample": samplers}
    return "; ".join(f"{how}: {', '.join(names)}" for how, names in found.items() if names)


#: Each returns what it saw, or raises Failure or Skip.
TRAINING_PROPERTIES: dict[str, Callable[[TrainingEvidence], str]] = {
    FOUND: training_path,
    "log-prob-rows": properties.log_prob_rows,
    "log-prob-of-action": properties.log_prob_of_action,
    "log-prob-as-acted": properties.log_prob_as_acted,
    "log-prob-gradient": properties.log_prob_gradient,
    "squash-correction": properties.squash_correction,
    "entropy-and-value": entropy_and_value,
}


def holds(name: str, evidence: TrainingEvidence) -> str:
    """What the check saw. Code that refuses rlzoo's call may well take those of its own loop."""
    try:
        return TRAINING_PROPERTIES[name](evidence)
    except RlzooError as error:
        require_ordinary(error)
        raise Skip(f"a call of it raised: {first_line(error)}") from error


@contextmanager
def training_evidence(model: Model) -> Iterator[TrainingEvidence | None]:
    """For a copy of the model. None unless a method of the user's may give a log-probability."""
    if type(model) is not PlainModel or not isinstance(model.act_space, _ONE_ACTION):
        yield None
        return
    probe = Probe(model)
    assert isinstance(probe.model, PlainModel)
    inputs = {name: x.flatten(0, 1) for name, x in probe.modest_inputs(_LARGEST_INPUT).items()}
    # Behind a last layer that starts at zero, every action is as likely as any other.
    with with_nonzero_weights(probe.model):
        evidence = TrainingEvidence(BatchCaller(probe.model, inputs))
        yield (
            evidence if evidence.scorers or evidence.samplers or evidence.paths.obstacles else None
        )


def reached_by_log_probs(model: Model) -> set[str]:
    """The model's parameters to which the user's own log-probabilities give a gradient."""
    reached: set[str] = set()
    # The check of the training path reports a method that raises.
    with suppress(RlzooError), training_evidence(model) as evidence:
        if evidence is None:
            return reached
        for path in evidence.in_updates:
            gradients = evidence.outcome(path).gradients[str(path.roles.log_prob)]
            reached |= {f"module.{name}" for name, is_nonzero in gradients.items() if is_nonzero}
    return reached
