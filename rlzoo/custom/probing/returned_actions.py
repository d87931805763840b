"""Reading a method that returns an action, back to the distribution that it came from."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from rlzoo.contract.actions import ActionLayout
from rlzoo.custom.calling.reading import ActionTransform, Certainty
from rlzoo.custom.probing.measured_steps import measured_steps, numpy_steps
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import MAY_KEEP_ORDER, OBS, RANDOM, before_reshaping, same
from rlzoo.graph.nodes import Node, ancestors
from rlzoo.graph.operations import ADDS, CLIPS, DIVIDES, MULTIPLIES, NORMAL_SAMPLES, SUBTRACTS
from rlzoo.questions import Question


@dataclass(frozen=True)
class PolicyTensors:
    """The tensors that decide the action, by role: nodes, keys of the result, or numbers."""

    roles: dict[str, list[Any]]
    certainty: Certainty
    #: The key of the action in the result.
    action: str | None = None
    transform: ActionTransform = field(default_factory=ActionTransform)
    assumptions: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()
    obstacle: str = ""
    #: Whether NumPy may go on to change the action in a way that could not be measured.
    unmeasured: bool = False
    #: Whether it returns its discrete action as a one-hot vector.
    one_hot: bool = False


def read_action(prober: Prober, trial: Trial, keys: list[str]) -> PolicyTensors | None:
    """The policy behind an action among these keys of the result, if one is an action."""
    layout = prober.spaces.layout
    if layout.logits and layout.means:
        return None
    if layout.logits:
        return _discrete_action(trial, layout, keys) or _one_hot_action(trial, layout, keys)
    size = trial.batch_size * layout.means
    found: list[PolicyTensors] = []
    for key in keys:
        node = trial.tensors.get(key)
        later: ActionTransform | None = ActionTransform()
        if node is None and trial.numbers[key].numel() == size:
            node, later = numpy_steps(prober, trial, key) or (None, later)
        if node is None or node.value.numel() != size or not node.value.is_floating_point():
            continue
        if RANDOM in node.origins:
            policy = _sample(node, trial, layout)
            if policy is None and not found and prober.has_values:
                policy, later = _measured_sample(prober, trial, key, node), ActionTransform()
        else:
            policy = (
                PolicyTensors({"mean": [node]}, Certainty.ACTION) if key in trial.numbers else None
            )
        if policy and (transform := followed_by(policy.transform, later or ActionTransform())):
            found.append(replace(policy, action=key, transform=transform, unmeasured=later is None))
    # The sample before its tanh is sometimes returned as well.
    return max(found, key=lambda p: (p.certainty, p.transform.units == "squashed"), default=None)


def followed_by(first: ActionTransform, later: ActionTransform) -> ActionTransform | None:
    start = _squashed(first) if later.units == "squashed" else first
    if start is None:
        return None
    s = _plus(_times(start, later.scale), later.shift)
    return replace(s, low=np.fmax(s.low, later.low), high=np.fmin(s.high, later.high))


def _discrete_action(trial: Trial, layout: ActionLayout, keys: list[str]) -> PolicyTensors | None:
    recorder, size = trial.recorder, trial.batch_size * layout.logits
    entries = trial.batch_size * sum(group.count for group in layout.groups)
    values = trial.returned_values()
    samples = list(recorder.called("multinomial", "bernoulli"))
    whole = [
        key
        for key in keys
        if values[key].numel() == entries
        and (
            not values[key].is_floating_point() or any(same(values[key], d.value) for d in samples)
        )
    ]
    if not whole:
        return None
    if samples and sum(sample.sources[0].value.numel() for sample in samples) == size:
        return PolicyTensors(_probabilities_of(samples), Certainty.SAMPLE, whole[0])
    # The best of some scores, found by torch or, once they are an array, by NumPy.
    compared = [node.sources[0] for node in recorder.called("argmax", "max")] + recorder.exits
    for scores in (node for node in compared if node.value.numel() == size):
        if logits_of_gumbel := _before_gumbel_noise(scores):
            return PolicyTensors({"logits": [logits_of_gumbel]}, Certainty.SAMPLE, whole[0])
        raw = _before_softmax(scores)
        if raw and trial.samples_on_host and scores in recorder.exits:
            # NumPy samples the action, so it need not be the likeliest one.
            return PolicyTensors({"logits": [raw]}, Certainty.SAMPLE)
        return PolicyTensors(
            {"logits": [raw]} if raw else {"q": [scores]}, Certainty.ACTION, whole[0]
        )
    return None


def _one_hot_action(trial: Trial, layout: ActionLayout, keys: list[str]) -> PolicyTensors | None:
    """The policy behind a sample that is returned as a one-hot vector."""
    for sample in trial.recorder.called("multinomial"):
        chosen = sample.value.reshape(-1, 1) == torch.arange(
            layout.logits, device=sample.value.device
        )
        for node in (trial.tensors[key] for key in keys if key in trial.tensors):
            fits = sample.sources[0].value.numel() == trial.batch_size * layout.logits
            if fits and sample in ancestors([node]) and same(node.value, chosen):
                return PolicyTensors(_probabilities_of([sample]), Certainty.SAMPLE, one_hot=True)
    return None


def _probabilities_of(samples: list[Node]) -> dict[str, list[Any]]:
    probabilities = [sample.sources[0] for sample in samples]
    logits = [_before_softmax(node) for node in probabilities]
    role = "switch_probs" if samples[0].name == "bernoulli" else "probs"
    return {"logits": logits} if all(logits) else {role: probabilities}


def _before_gumbel_noise(scores: Node) -> Node | None:
    """The argmax of logits - log(-log(uniform)) is a sample of them."""
    node = before_reshaping(scores)
    if node.name not in ADDS | SUBTRACTS or len(node.sources) != 2:
        return None
    logits, noise = sorted(node.sources, key=lambda source: RANDOM in source.origins)
    logs = sum(step.name == "log" for step in ancestors([noise]))
    return (
        logits if logs == 2 and noise.origins == {RANDOM} and RANDOM not in logits.origins else None
    )


def _before_softmax(probabilities: Node) -> Node | None:
    """The logits behind these probabilities. They keep the precision that a small one loses."""
    node = before_reshaping(probabilities)
    if node.name in DIVIDES and node.sources[-1].name == "sum":
        node = before_reshaping(node.sources[0])
    if node.name not in ("softmax", "sigmoid"):
        return None
    logits = node.sources[0].value.reshape(probabilities.value.shape)
    rebuilt = logits.softmax(-1) if node.name == "softmax" else logits.sigmoid()
    return node.sources[0] if same(rebuilt, probabilities.value) else None


def _sample(action: Node, trial: Trial, layout: ActionLayout) -> PolicyTensors | None:
    """Follow an action back to the random sample, through steps that treat each entry alone."""
    steps: list[Node] = []
    node = action
    while (roles := _sampled_from(node)) is None:
        random_nodes = [source for source in node.sources if RANDOM in source.origins]
        if len(random_nodes) == 2 and node.name in ADDS and not random_nodes[0].value.is_meta:
            # x - x.detach() + y is y, with the gradient of x.
            random_nodes = [source for source in random_nodes if source.value.any()]
        else:
            steps.append(node)
        if len(random_nodes) != 1:
            return None
        node = random_nodes[0]
    transform = ActionTransform("beta" if "beta_pairs" in roles else "action")
    for step in reversed(steps):
        if (transformed := _after(step, transform, trial, layout)) is None:
            return None
        transform = transformed
    if any(map(_is_correlated, trial.recorder.called("linalg_cholesky"))):
        return PolicyTensors(
            {}, Certainty.NONE, obstacle="its actions have a full covariance matrix"
        )
    return PolicyTensors(roles, Certainty.SAMPLE, transform=transform)


def _measured_sample(prober: Prober, trial: Trial, key: str, action: Node) -> PolicyTensors | None:
    """A normal sample whose later steps amount to an ActionTransform, as x / max(1, |x|) does."""
    before = ancestors([action])
    random_nodes = (node for node in trial.recorder.nodes if node in before and _sampled_from(node))
    sample = next(random_nodes, None)
    if sample is None or sample.value.numel() != action.value.numel():
        return None
    policy, fixed = _sample(sample, trial, prober.spaces.layout), action.origins - sample.origins
    if policy is None or policy.transform.units != "action" or fixed & trial.recorder.learned:
        return None
    transform = measured_steps(prober, trial, key, sample)
    return replace(policy, transform=replace(transform, buffers=fixed)) if transform else None


def _sampled_from(node: Node) -> dict[str, list[Any]] | None:
    """The distribution's parameters, if this node is a sample of it."""
    if node.name == "normal" and len(node.sources) > 0 and OBS in node.origins:
        return {"mean": [node.arg(0, "mean")], "std": [_spread(node.arg(1, "std"))]}
    if node.name == "select" and before_reshaping(node.sources[0]).name == "sample_dirichlet":
        return {"beta_pairs": before_reshaping(node.sources[0]).sources[:1]}
    if node.name in ADDS and len(node.sources) == 2:
        mean, noise = sorted(node.sources, key=lambda source: RANDOM in source.origins)
        if RANDOM not in mean.origins and OBS in mean.origins and (spread := _noise(noise)):
            return {"mean": [mean], **spread}
    return None


def _noise(node: Node) -> dict[str, list[Any]] | None:
    """The spread of a term that is a multiple of normal noise."""
    node = _unclipped(node)
    if node.name in NORMAL_SAMPLES:
        spread = node.arg(
            2 if node.location and node.location.site.function == "normal_" else 1, "std"
        )
        return {"std": [_spread(spread if node.name == "normal" else None)]}
    if node.name in (*MULTIPLIES, "matmul") and len(node.arguments) == 2:
        factor, noise = sorted(
            node.arguments, key=lambda x: isinstance(x, Node) and RANDOM in x.origins
        )
        inner = _noise(noise)
        if inner and _is_one(inner["std"][0]):
            return {"scale_tril" if node.name == "matmul" else "std": [_spread(factor)]}
    return None


def _unclipped(node: Node) -> Node:
    while node.name in (*MAY_KEEP_ORDER, *CLIPS) and node.sources:
        node = node.sources[0]
    return node


def _spread(value: Any) -> Node | float:
    return value if isinstance(value, Node) else 1.0 if value is None else float(value)


def _is_one(spread: Node | float) -> bool:
    return (
        same(spread.value, torch.ones_like(spread.value))
        if isinstance(spread, Node)
        else spread == 1
    )


def _is_correlated(factor: Node) -> bool:
    matrix = factor.sources[0].value
    return not same(matrix, matrix.diagonal(0, -2, -1).diag_embed())


def _after(
    step: Node, s: ActionTransform, trial: Trial, layout: ActionLayout
) -> ActionTransform | None:
    """Extend the transform by this step. Returns None if the result is no ActionTransform."""
    if step.name in MAY_KEEP_ORDER and before_reshaping(step) is not step:
        return s
    if step.name == "tanh":
        return _squashed(s)
    fixed = [source for source in step.sources if RANDOM not in source.origins]
    origins = frozenset[str]().union(*(source.origins for source in fixed))
    if OBS in origins or origins & trial.recorder.learned:
        return None
    s = replace(s, buffers=s.buffers | origins)
    given = [x for x in step.arguments if x not in set(step.sources) - set(fixed)]
    if step.name in CLIPS:
        low, high = (_entries(step.arg(n, name), layout) for n, name in ((1, "min"), (2, "max")))
        return replace(s, low=np.fmax(s.low, low), high=np.fmin(s.high, high))
    if len(given) != 1:
        return None
    other, first = _entries(given[0], layout), given[0] is not step.arguments[0]
    if step.name in MULTIPLIES:
        return _times(s, other)
    if step.name in DIVIDES and first:
        return _times(s, 1 / other)
    if step.name in ADDS or (step.name in SUBTRACTS and first):
        return _plus(s, other if step.name in ADDS else -other)
    return None


def _squashed(s: ActionTransform) -> ActionTransform | None:
    untouched = s.units == "action" and np.all(s.scale == 1) and not np.any(s.shift)
    return replace(s, units="squashed") if untouched and np.all(np.isinf(s.low)) else None


def _plus(s: ActionTransform, term: Any) -> ActionTransform:
    return replace(s, shift=s.shift + term, low=s.low + term, high=s.high + term)


def _times(s: ActionTransform, factor: Any) -> ActionTransform:
    with np.errstate(invalid="ignore"):
        ends = s.low * factor, s.high * factor
    return replace(
        s, scale=s.scale * factor, shift=s.shift * factor, low=np.fmin(*ends), high=np.fmax(*ends)
    )


def _entries(value: Any, layout: ActionLayout) -> Any:
    """A constant as one number, or one for each entry of the action. NaN if it is absent."""
    if not isinstance(value, Node):
        return np.nan if value is None else float(value)
    if value.value.is_meta:
        return 1.0
    flat = value.value.detach().double().cpu().numpy().ravel()
    return flat[: layout.means] if len(flat) > 1 else float(flat[0])
