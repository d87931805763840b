"""Which result of a method is its action, its log-probability, its entropy and its value.

They must be told apart even when they are wrong, so no shape or value decides. What does is the
function that computed each, its name in the `return`, and what it depends on.
"""

import ast
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from rlzoo.analysis.checks.training.calling import (
    SAMPLE,
    SAMPLE_LOG_PROB,
    BatchCaller,
    TrainingMethod,
    distribution_in,
    results_of,
)
from rlzoo.analysis.checks.training.sampling import SQUASHES
from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.probing.critics import is_critic_name
from rlzoo.custom.probing.recording import OBS, RANDOM, TrialRecorder, before_reshaping, same
from rlzoo.custom.probing.signatures import function_at, syntax_of_function
from rlzoo.graph.calls import TorchCall
from rlzoo.graph.nodes import CallSite, Node, ancestors
from rlzoo.graph.operations import CONVS, RECURRENT
from rlzoo.vocabulary import (
    ACTION,
    ACTION_VALUE,
    CRITIC,
    ENTROPY,
    GAUSSIAN_MEAN,
    LOG_PROB,
    LOG_STD,
    NETWORK,
    STATE_VALUE,
    STD,
    last_part,
    meaning,
    says,
    says_only,
    words,
)

#: Among a node's origins, this stands for the actions that the method was given.
GIVEN = "<action>"
_LAYERS = CONVS | {"linear", "addmm", "matmul", *RECURRENT}
_LOGARITHMS = {"log", "log1p", "log_softmax", "logsumexp", "log_sigmoid"}
#: torch's losses that give the negative log-probability of a discrete action.
_NEGATIVE_LOG_PROBS = {
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}
_VALUE = CRITIC | STATE_VALUE | meaning("val")
_WITH_VALUE = NETWORK | meaning("state new pred get head layer fc out ext int 1 2")
_FOR_A_LOSS = meaning("value evaluate")
_LOSS, _SEVERAL = meaning("loss"), meaning("and sample")


@dataclass(frozen=True)
class TrainingResults:
    """What one recorded call shows. Results go by their position or key."""

    #: The key of a lone result is empty.
    log_prob: str | None
    #: Whether its name says that it has the other sign, as `neglogp` does.
    negated: bool
    #: Each result that may be the sampled action. The first is squashed, if any is.
    actions: list[str]
    squashed: bool
    #: Those of them that NumPy or Python made, by steps that were not seen.
    outside_torch: list[str]
    entropy: str | None
    negates_entropy: bool
    values: list[str]
    shapes: dict[str, tuple[int, ...]]
    #: Whether the results include a distribution, and whether the method sampled.
    has_distribution: bool
    samples: bool
    #: Whether it leaves a distribution on its objects, and whether anything else, as in a buffer.
    keeps_distribution: bool
    stores: bool
    #: The parameters behind the log-probability or the action, and the graph that leads to those.
    parameters: frozenset[str]
    graph: set[Node]
    #: What the first layer gets for the first row.
    first_input: Tensor | None
    #: The functions that it ran through.
    functions: set[CodeType]

    def upstream_of(self, reached: set[str]) -> set[str]:
        """The parameters whose results go into a layer that has any of these."""
        layers = (node for node in self.graph if node.name in _LAYERS)
        weights = ((x, {w.name for s in x.sources if (w := s.weight())}) for x in layers)
        return {name for layer, own in weights if own & reached for name in layer.origins}


class _Recording:
    """One call of a method, with what the functions that computed each node are named for."""

    def __init__(self, caller: BatchCaller, method: TrainingMethod) -> None:
        rows = torch.arange(caller.rows if method.call.batched else 1)
        self.rows = len(rows)
        self.computed_as: dict[Node, frozenset[str]] = {}
        self.functions: set[CodeType] = set()
        self._start = sys._getframe()
        with caller.prober.undisturbed() as self.changed:
            caller.model.train()
            observations = caller.observations(method, rows)
            self.recorder = TrialRecorder(caller.network, observations)
            actions = method.action_form(caller.random_actions()) if method.scores else None
            if actions is not None:
                self.recorder.node_of(actions).origins = frozenset([GIVEN])
            interceptor = Interceptor(observer=self._observe)
            self.result = interceptor.call(
                lambda: caller.invoke(method, rows, actions, observations)
            )
            self.results = interceptor.call(lambda: results_of(method, self.result))
            held = attributes(caller.network).items()
            self.distributions = {key for key, x in held if distribution_in(x) is not None}
        self.nodes = {key: self._node_of(x) for key, x in self.results.items()}
        self.names = {key: last_part(key) for key in self.nodes}
        self.names |= _returned_names(caller, method, self.result)

    def _observe(self, call: TorchCall, site: CallSite) -> None:
        known = len(self.recorder.nodes)
        self.recorder.observe(call, site)
        names = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._start:
            self.functions.add(code := frame.f_code)
            names.append(code.co_name)
            frame = frame.f_back
        if role := next(filter(None, map(_role_by_name, names)), None):
            self.computed_as |= dict.fromkeys(self.recorder.nodes[known:], role)

    def _node_of(self, result: Tensor) -> Node:
        """For what went through NumPy or Python, that is the tensor that left torch."""
        node = self.recorder.node_of(result)
        exits = (x for x in reversed(self.recorder.exits) if same(x.value, result.detach()))
        return node if node.origins else next(exits, node)

    def role_of(self, key: str) -> frozenset[str] | None:
        """What the result is named for, or else the nearest function behind it."""
        if role := _role_by_name(self.names[key]):
            return role
        level, seen = [self.nodes[key]], set[Node]()
        while level:
            if roles := [self.computed_as[node] for node in level if node in self.computed_as]:
                return roles[0]
            seen.update(level)
            level = list(dict.fromkeys(x for node in level for x in node.sources if x not in seen))
        return None


def roles_of(caller: BatchCaller, method: TrainingMethod) -> TrainingResults:
    """Record one call. An error in the user's code is an RlzooError."""
    seen = _Recording(caller, method)
    nodes, recorder, names, rows = seen.nodes, seen.recorder, seen.names, seen.rows
    learned = [
        key
        for key, node in nodes.items()
        if node.value.is_floating_point()
        and (node.origins & recorder.parameters or _is_cut_off(key, seen, method))
        and (names[key] in _NEGATIVE_LOG_PROBS or not says(names[key], _LOSS))
    ]
    values = [key for key in learned if says_only(names[key], _VALUE, _WITH_VALUE)]
    values = [key for key in values if GIVEN not in nodes[key].origins]
    entropies = [key for key in learned if key not in values and seen.role_of(key) == ENTROPY]
    entropy = next(iter(entropies), None)
    free = [key for key in learned if key not in (*values, *entropies)]
    log_prob = _log_prob_among(free, seen, method, beside_entropy=bool(entropies))
    actions = [
        key
        for key, node in nodes.items()
        if node.value.numel() == rows * caller.width
        and (RANDOM in node.origins or not node.origins)
        and key not in (log_prob, entropy, *values)
        and not says_log_prob(names[key])
    ]
    actions = [SAMPLE] if SAMPLE in actions else actions
    squashed = [key for key in actions if not caller.choices and _is_squashed(nodes[key])]
    behind = [nodes[key] for key in (actions if log_prob is None else [log_prob])]
    graph = ancestors(behind)
    layers = (x for x in recorder.nodes if x in graph and x.name in _LAYERS and OBS in x.origins)
    first = next((x.sources[0].value for x in layers), None)
    return TrainingResults(
        log_prob=log_prob,
        negated=_is_negated(method.name) or (log_prob is not None and _is_negated(names[log_prob])),
        actions=list(dict.fromkeys(squashed + actions)),
        squashed=bool(squashed),
        outside_torch=[key for key in actions if not nodes[key].origins],
        entropy=entropy,
        negates_entropy=entropy is not None and _is_negated(names[entropy]),
        values=values,
        shapes={key: tuple(x.shape) for key, x in seen.results.items()},
        has_distribution=distribution_in(seen.result) is not None,
        samples=any(RANDOM in node.origins for node in recorder.nodes) or bool(recorder.exits),
        keeps_distribution=not seen.distributions.isdisjoint(seen.changed),
        stores=not seen.distributions.issuperset(seen.changed),
        parameters=frozenset(name for x in behind for name in x.origins & recorder.parameters),
        graph=graph,
        first_input=None if first is None else first.flatten()[: first.numel() // rows],
        functions=seen.functions,
    )


def _is_cut_off(key: str, seen: _Recording, method: TrainingMethod) -> bool:
    """Whether it is the log-probability of given actions, made anew from NumPy or Python values."""
    # A method that gives nothing else may be meant for a rollout or a log.
    is_for_update = method.scores and not says_log_prob(method.name)
    return is_for_update and bool(seen.recorder.exits) and seen.role_of(key) == LOG_PROB


def _log_prob_among(
    keys: list[str], seen: _Recording, method: TrainingMethod, *, beside_entropy: bool
) -> str | None:
    nodes = seen.nodes
    if SAMPLE in nodes:
        return SAMPLE_LOG_PROB
    found = [key for key in keys if says_log_prob(seen.names[key])]
    # A helper that is named for it may give the action too, which then comes first.
    found += [key for key in reversed(keys) if seen.role_of(key) == LOG_PROB]
    found += [key for key in keys if seen.names[key] in _NEGATIVE_LOG_PROBS]
    if method.scores:
        found += [key for key in keys if _scores_by_hand(nodes[key], seen.rows)]
    found.sort(key=lambda key: nodes[key].origins.isdisjoint((GIVEN, RANDOM)))
    name = last_part(method.name)
    if method.scores and (beside_entropy or (says(name, ACTION) and says(name, _FOR_A_LOSS))):
        # Such a method takes the action for nothing else, so this is whatever result is left.
        found += [
            key
            for key in keys
            if RANDOM not in nodes[key].origins
            and "." not in key
            and (nodes[key].value.numel() == seen.rows or nodes[key].name == "log_softmax")
            and not says(seen.names[key], _VALUE | ACTION_VALUE | GAUSSIAN_MEAN | LOG_STD | STD)
            and not all(map(is_critic_name, nodes[key].origins & seen.recorder.parameters))
        ]
    return next(iter(found), None)


def says_log_prob(name: str) -> bool:
    found = words(name)
    is_density = "log" in found and says(name, meaning("density likelihood lik pdf probability"))
    return says(name, LOG_PROB) or is_density or found == ("lp",)


def _role_by_name(name: str) -> frozenset[str] | None:
    """None also for a name such as `get_action_and_log_prob`, which stands for several results."""
    if says(name, _SEVERAL) or (name.startswith("get") and says(name, ACTION)):
        return None
    if says(name, ENTROPY):
        return None if says_log_prob(name) or name in _NEGATIVE_LOG_PROBS else ENTROPY
    return LOG_PROB if says_log_prob(name) else None


def _is_negated(name: str) -> bool:
    if name in _NEGATIVE_LOG_PROBS:
        # Those are returned behind a minus, which the name does not show.
        return False
    return any(word.startswith("neg") or word == "nll" for word in words(name))


def _scores_by_hand(node: Node, rows: int) -> bool:
    """Whether it is a logarithm for each row that depends on the given action, as no Q-value is."""
    if GIVEN not in node.origins or node.value.numel() != rows:
        return False
    last = before_reshaping(node).name
    logarithms = _LOGARITHMS | _NEGATIVE_LOG_PROBS
    return last not in _LAYERS and any(x.name in logarithms for x in ancestors([node]))


def _is_squashed(action: Node) -> bool:
    return any(node.name in SQUASHES and RANDOM in node.origins for node in ancestors([action]))


def _returned_names(caller: BatchCaller, method: TrainingMethod, result: Any) -> dict[str, str]:
    """The name of each result by its position, where all `return`s of that length agree on it."""
    tree = syntax_of_function(function_at(caller.network, method.name))
    keys = [str(n) for n in range(len(result))] if type(result) is tuple else [""]
    returns = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value]
    parts = [value.elts if isinstance(value, ast.Tuple) else [value] for value in returns]
    by_position = zip(*(map(_subject, x) for x in parts if len(x) == len(keys)), strict=True)
    named = zip(keys, by_position, strict=False)
    return {key: names[0] for key, names in named if len(set(names)) == 1}


def _subject(node: Any) -> str:
    """`critic` of `self.critic(x).squeeze(-1)`: the name that tensor operations start from."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch")), args=[first, *_]):
            return _subject(first)
        case ast.Call(func=inner) | ast.Subscript(value=inner) | ast.UnaryOp(operand=inner):
            return _subject(inner)
        case ast.Attribute(value=inner, attr=name):
            return _subject(inner) if hasattr(Tensor, name) else name
    return str(getattr(node, "id", ""))
