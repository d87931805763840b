"""Finding the methods of a user's code that sample an action or give its log-probability."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rlzoo.analysis.checks.training.calling import BatchCaller, TrainingMethod
from rlzoo.analysis.checks.training.roles import TrainingResults, roles_of, says_log_prob
from rlzoo.custom.calling.call import MethodArgument, MethodCall
from rlzoo.custom.calling.holder import is_users, owner
from rlzoo.custom.calling.observation_forms import forms
from rlzoo.custom.probing.one_method import has_method
from rlzoo.custom.probing.prober import require_ordinary
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.signatures import function_at, parameters_of
from rlzoo.errors import RlzooError
from rlzoo.graph.operations import RECURRENT
from rlzoo.vocabulary import (
    ACTION,
    ACTOR,
    COPY,
    ENTROPY,
    NETWORK,
    OBSERVATION,
    UPDATING,
    last_part,
    meaning,
    opens_with,
    says,
    says_only,
)

# No method is called whose name has other words than these, since it might train or save.
_COMPUTES = (ACTION | ACTOR | ENTROPY) | meaning(
    "forward evaluate sample rsample dist distribution"
)
_FILLERS = meaning("get compute calc calculate eval select choose take and with value normal v")
#: Methods that a rollout calls, often on one observation and without gradients.
_ONLY_ACTING = meaning("act step select choose take predict")
_HOLDS_POLICY = (ACTOR | NETWORK) | meaning("ac actorcritic agent")
_WITH_ACTION = meaning("batch b mb old taken given chosen sampled raw tensor t")


@dataclass(frozen=True)
class Path:
    """A method as it can be called, and what its results are."""

    method: TrainingMethod
    roles: TrainingResults

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def has_log_prob(self) -> bool:
        return self.roles.log_prob is not None

    @property
    def log_prob_shape(self) -> tuple[int, ...]:
        return self.roles.shapes[str(self.roles.log_prob)]

    @property
    def only_acts(self) -> bool:
        call = self.method.call
        by_name = opens_with(last_part(call.path), _ONLY_ACTING) and not says_log_prob(call.path)
        return not self.method.scores and (by_name or call.form.numpy or not call.batched)


@dataclass(frozen=True)
class Paths:
    #: Those that give the log-probability of actions that they are given.
    scorers: list[Path]
    #: Those that sample an action, with or without its log-probability.
    samplers: list[Path]
    #: Why each other method that seems to score actions could not be called.
    obstacles: dict[str, str]

    def partners(self, scorer: Path, is_discrete: bool) -> list[Path]:
        """The samplers whose actions a buffer would hand to this scorer."""
        own = [x for x in self.samplers if x.method.call.path == scorer.method.call.path]
        others = [sampler for sampler in self.samplers if _goes_with(sampler, scorer, is_discrete)]
        return own or [x for x in others if x.has_log_prob] or others


def find_paths(caller: BatchCaller) -> Paths:
    finder = _Finder(caller)
    names = list(_candidates(caller))
    samplers = list(filter(None, map(finder.sampler, names)))
    scorers = list(filter(None, (finder.scorer(name, samplers) for name in names)))
    # A method that another one finishes may well leave the sum or the correction to that one.
    finishing = [x for x in (*scorers, *samplers) if x.has_log_prob and not x.only_acts]

    def is_outermost(path: Path) -> bool:
        code = getattr(inspect.unwrap(function_at(caller.network, path.name)), "__code__", None)
        return not any(
            code in other.roles.functions
            and path.name not in (other.name, other.method.call.path)
            and (other.method.scores or not path.method.scores)
            for other in finishing
        )

    scorers, samplers = (list(filter(is_outermost, paths)) for paths in (scorers, samplers))
    return Paths(scorers, samplers, finder.obstacles)


def _candidates(caller: BatchCaller) -> Iterator[str]:
    network, acting = caller.network, caller.model.readings[0].call.path
    for place, module in network.named_modules():
        parts = place.split(".") if place else []
        holds = acting.startswith(f"{place}.") or all(says(x, _HOLDS_POLICY) for x in parts)
        if len(parts) > 2 or not holds or says(place, COPY) or not is_users(owner(module)):
            continue
        for name in dir(type(owner(module))):
            path = ".".join([*parts, name])
            computes = says_only(name, _COMPUTES | {"step"}, _FILLERS) or says_log_prob(name)
            is_function = inspect.isfunction(inspect.getattr_static(owner(module), name))
            is_public = is_function and not name.startswith("_") and not says(name, UPDATING | COPY)
            if (computes and is_public and has_method(network, path)) or path == acting:
                yield path


class _Finder:
    def __init__(self, caller: BatchCaller) -> None:
        self.caller = caller
        self.acting = (caller.model.batched() or caller.model).readings[0].call
        self.obstacles: dict[str, str] = {}

    def sampler(self, path: str) -> Path | None:
        action = self._action_parameter(path)
        if action and action.default is action.empty:
            return None
        for call in self._calls(path, action, batched=(True, False)):
            if (roles := self._attempt(method := TrainingMethod(call))) is None:
                continue
            if roles.has_distribution and (roles.log_prob is None or not roles.actions):
                method = replace(method, gives_distribution=True)
                roles = self._attempt(method) or roles
            if not roles.samples:
                return None
            if roles.actions and (not call.batched or self._has_rows(roles)):
                return Path(method, roles)
        return None

    def scorer(self, path: str, samplers: list[Path]) -> Path | None:
        action = self._action_parameter(path)
        if action is None or (path == self.acting.path and self.acting.takes_action):
            return None
        methods = [TrainingMethod(call, action.name) for call in self._calls(path, action, (True,))]
        if len(self._parameters(path)) == 1 and says_log_prob(path):
            # As in rsl_rl, where acting leaves its distribution on the module.
            before = (x.method.call for x in samplers if x.roles.keeps_distribution)
            methods = [
                TrainingMethod(call, action.name, scorer=path) for call in before if call.batched
            ]
        found = next(filter(None, map(self._with_actions, methods)), None)
        if found is None:
            return None
        self.obstacles.pop(path, None)
        if not found.has_log_prob:
            return None
        # A `forward` whose only result is one number for the batch is computing a loss.
        is_loss = last_part(path) == "forward" and list(found.roles.shapes.values()) == [()]
        return None if is_loss else found

    def _with_actions(self, method: TrainingMethod) -> Path | None:
        """The method with the form of actions that suits it best, if it runs with any."""
        running = []
        for form in self.caller.action_forms(method.call):
            if roles := self._attempt(taking := replace(method, action_form=form)):
                running.append(found := Path(taking, roles))
                if not found.has_log_prob or self._scores_each_row(found):
                    return found
        in_rows = (x for x in running if is_one_for_each_row(x.log_prob_shape, self.caller.rows))
        return next(in_rows, running[0]) if running else None

    def _scores_each_row(self, scorer: Path) -> bool:
        """Whether other actions in the odd rows change those rows alone."""
        caller = self.caller
        if not is_one_for_each_row(scorer.log_prob_shape, caller.rows):
            return False
        first, second = caller.random_actions(), caller.random_actions(seed=1)
        second[::2] = first[::2]
        try:
            outcomes = [caller.run(scorer.method, actions) for actions in (first, second)]
        except RlzooError as error:
            require_ordinary(error)
            return False
        a, b = (outcome.results[str(scorer.roles.log_prob)] for outcome in outcomes)
        return same(a[::2], b[::2]) and not same(a, b, 0)

    def _has_rows(self, roles: TrainingResults) -> bool:
        """Whether it took the batch as one, and did not add an axis as for a lone observation."""
        return roles.shapes[roles.actions[0]][:1] == (self.caller.rows,)

    def _attempt(self, method: TrainingMethod) -> TrainingResults | None:
        try:
            return roles_of(self.caller, method)
        except RlzooError as error:
            require_ordinary(error)
            if method.scores:
                self.obstacles.setdefault(method.name, str(error).partition("\n")[0])
            return None

    def _parameters(self, path: str) -> list[inspect.Parameter]:
        with suppress(ValueError, TypeError):
            function = function_at(self.caller.network, path)
            return list(inspect.signature(function).parameters.values())
        return []

    def _action_parameter(self, path: str) -> inspect.Parameter | None:
        names = ACTION | {"a", "u"}
        found = (x for x in self._parameters(path) if says_only(x.name, names, _WITH_ACTION))
        return next(found, None)

    def _calls(
        self, path: str, action: inspect.Parameter | None, batched: tuple[bool, ...]
    ) -> Iterator[MethodCall]:
        """The calls to try. The observation and the hidden state are first as acting takes them."""
        acting, declared = self.acting, self._parameters(path)
        if not declared or declared[0] is action:
            return
        if declared[0].default is not declared[0].empty and not says(declared[0].name, OBSERVATION):
            return
        arguments, missing = self._arguments(path, action)
        if missing:
            if action and (says_log_prob(path) or says(path, meaning("evaluate"))):
                self.obstacles[path] = f"it needs {', '.join(missing)}: --set call.{missing[0]}=..."
            return
        has_state = any(argument.kind == "state" for argument in arguments.values())
        start = replace(acting, path=path, arguments=arguments, samples_results=False, settings={})
        if not (has_state or acting.attributes or path == acting.path):
            start = replace(start, slots={}, packed=None)
        known = acting.form
        every = [
            replace(x, pixel_scale=known.pixel_scale)
            for x in forms(self.caller.model.obs_leaves, known.key)
        ]
        every.sort(key=lambda x: (x.turned, x.flat, x.key) != (known.turned, known.flat, known.key))
        for in_batches in batched:
            if in_batches and any(slot.axis is None for slot in start.slots.values()):
                continue
            for form in every if in_batches else dict.fromkeys([known, *every]):
                if not (in_batches and form.leading == "nothing"):
                    yield replace(start, form=form, batched=in_batches)

    def _arguments(
        self, path: str, action: inspect.Parameter | None
    ) -> tuple[dict[str, MethodArgument], list[str]]:
        """The further arguments, and the names of those that nothing tells."""
        parameters = parameters_of(self.caller.prober, path)
        arguments = parameters.arguments(exploring=True)
        declared = self._parameters(path)[1:]
        for parameter in declared:
            name = parameter.name
            own = self.acting.arguments.get(name)
            is_switch = parameter.default is parameter.empty or isinstance(parameter.default, bool)
            if is_switch and (_asks_for_log_prob(name) or name.startswith("reparam")):
                arguments[name] = MethodArgument("constant", True)
            elif own and name not in parameters.switches:
                arguments[name] = own
        taken = {*arguments, action.name if action else ""}
        missing = [n for n, optional in parameters.state.items() if not optional and n not in taken]
        states = [x for x in self.acting.arguments.values() if x.kind == "state"]
        if missing and len(missing) == len(states) and not set(missing) & set(parameters.unknown):
            arguments, missing = arguments | dict(zip(missing, states, strict=True)), []
        return {n: x for n, x in arguments.items() if not action or n != action.name}, missing


def _asks_for_log_prob(name: str) -> bool:
    return says_log_prob(name) and opens_with(name, meaning("with need return compute calc get"))


def is_one_for_each_row(shape: tuple[int, ...], rows: int) -> bool:
    return shape[:1] == (rows,) and set(shape[1:]) <= {1}


def _goes_with(sampler: Path, scorer: Path, is_discrete: bool) -> bool:
    """Whether two methods run one policy on one input, and nothing hints at a step between them."""
    ours, theirs = sampler.method.call, scorer.method.call
    roles, others = sampler.roles, scorer.roles
    if sampler.method.gives_distribution or any(says(name, COPY) for name in roles.parameters):
        return False
    if roles.parameters.isdisjoint(others.parameters):
        return False
    if any(node.name in RECURRENT for node in others.graph) and not theirs.slots:
        # It may well read its rows as the steps of one episode.
        return False
    is_alike = (
        ours.path.rpartition(".")[0] == theirs.path.rpartition(".")[0] and not ours.form.numpy
    )
    if is_alike and not roles.stores:
        return True
    # It may keep another observation or action for training than it takes and gives.
    first, second = roles.first_input, others.first_input
    same_input = first is not None and second is not None and same(first, second)
    return same_input and (is_discrete or (sampler.has_log_prob and not roles.stores))
