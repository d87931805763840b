"""From a trial of one method to its Reading."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.reading import DECIDING, OTHER, SPREADS, STATE, Certainty, Reading
from rlzoo.custom.probing import hidden_state
from rlzoo.custom.probing.bounds import beta_onto_bounds, ends_in_tanh
from rlzoo.custom.probing.branches import checked_against_the_code, without_a_policy
from rlzoo.custom.probing.call_search import UnusableMethodError, WorkingCall
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import MAY_KEEP_ORDER, OBS, RANDOM, before_reshaping, same
from rlzoo.custom.probing.returned_actions import PolicyTensors, read_action
from rlzoo.custom.probing.returned_tensors import (
    ResultRoles,
    is_contract_name,
    is_position,
    stated_policy,
    stated_roles,
)
from rlzoo.custom.probing.signatures import ACTING_METHOD, returned_names
from rlzoo.graph.nodes import Node, ancestors
from rlzoo.graph.operations import RECURRENT, UNIFORM_SAMPLES
from rlzoo.questions import Question
from rlzoo.torch_tools.tensors import Constant

_Q_NETWORK = re.compile(r"DQN|Dueling|^Q(?![a-z])|Q_?[Nn]et|Rainbow")
_Q_VARIABLE = re.compile(r"q(s|_?val\w*|_\w+)?", re.IGNORECASE)


def read(prober: Prober, found: WorkingCall) -> Reading:
    trial = found.trial
    stated = stated_roles(prober, trial)
    state_keys = (
        None if stated is None else [key for key, role in stated.items() if role == "state"]
    )
    after = hidden_state.next_state(trial, state_keys or None)
    if state_keys and not trial.call.slots:
        raise UnusableMethodError(
            f"--returns calls a result state, but rlzoo finds no argument or attribute in which "
            f"{trial.call.path} takes that back."
        )
    if found.carried and after is None:
        raise UnusableMethodError(
            f"{trial.call.path} takes a hidden state, but does not return the next one."
        )
    keys = [key for key in (*trial.tensors, *trial.numbers) if key not in (after or {}).values()]
    policy = (
        _guessed(prober, trial, keys) if stated is None else stated_policy(prober, trial, stated)
    )
    roles = dict(policy.roles)
    if (policy.action is not None or policy.one_hot) and "value" not in roles and stated is None:
        roles |= value_beside(trial, keys, roles)
    if trial.call.takes_action and list(roles) == ["value"]:
        roles = {"q": roles["value"]}
    if policy.action is None and not policy.one_hot:
        roles |= _others(trial, keys or list(trial.tensors), roles)
    roles |= {STATE + name: [(after or {})[name]] for name in found.carried}
    policy = beta_onto_bounds(prober, policy)
    reading = replace(
        with_sources(trial, roles),
        certainty=policy.certainty,
        transform=policy.transform,
        action=policy.action,
        ends_in_tanh=ends_in_tanh(prober, trial, policy),
        assumptions=(*found.assumptions, *policy.assumptions),
        questions=(*found.questions, *policy.questions),
        obstacle=policy.obstacle,
    )
    reading = _with_support(prober, trial, roles, _note_dropped_state(prober, found, reading))
    if reading.obstacle or trial.call.takes_action or roles.keys().isdisjoint(DECIDING):
        return without_a_policy(prober, trial, reading)
    if not prober.has_values:
        return reading
    return checked_against_the_code(prober, trial, reading, roles, policy)


def with_sources(trial: Trial, roles: dict[str, list[Any]]) -> Reading:
    """Make a Reading of these roles.

    It uses keys of the result where it can, since the code then runs without interception.
    """
    recorder = trial.recorder
    parts = [part for found in roles.values() for part in found]
    nodes = {part: trial.tensors.get(part, part) for part in parts}
    entries = recorder.entries if trial.call.form.numpy else {}
    intercepts = any(isinstance(part, Node) for part in parts) or bool(entries)
    deciding = trial.nodes_of(roles, DECIDING)
    noisy = bool(trial.recorder.samples_behind(deciding))
    # A uniform sample beside the policy decides whether to explore, and must be kept from it.
    intercepts |= any(recorder.called(*UNIFORM_SAMPLES)) and bool(deciding) and not noisy

    def source(role: str, part: Any) -> Any:
        if not intercepts or isinstance(part, float):
            return part
        # From before any detach or copy to the CPU, where only the values matter.
        keeps_shape = role in SPREADS or role.startswith(OTHER)
        return (nodes[part] if keeps_shape else before_reshaping(nodes[part])).location

    used = (node.origins for node in nodes.values() if isinstance(node, Node))
    return Reading(
        trial.call,
        {role: tuple(source(role, part) for part in found) for role, found in roles.items()},
        entries=entries,
        takes_length=recorder.takes_length,
        parameters=frozenset[str]().union(*used) & recorder.parameters,
        deciding=frozenset[str]().union(*(node.origins for node in deciding)) & recorder.parameters,
        comparisons=len(recorder.comparisons()),
        quiets_noise=noisy and intercepts,
        preparation=_preparation(trial),
        explores=trial.samples_on_host,
    )


def _preparation(trial: Trial) -> tuple[str, ...]:
    recorder = trial.recorder
    layers = (node for node in recorder.nodes if node.origins & recorder.parameters)
    first = next((ancestors([node]) for node in layers if OBS in node.origins), set())
    steps = (n for n in recorder.nodes if n in first and n.origins.isdisjoint(recorder.parameters))
    return tuple(n.name for n in steps if OBS in n.origins and n.name not in MAY_KEEP_ORDER)


def value_beside(
    trial: Trial, keys: list[str], roles: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """Find a state value: one number for each observation that is not computed from the policy."""
    parts = [trial.tensors.get(part, part) for found in roles.values() for part in found]
    policy = {before_reshaping(part) for part in parts if isinstance(part, Node)}
    arrays = [
        n for n in trial.recorder.exits if any(same(n.value, x) for x in trial.numbers.values())
    ]
    for node in (*(trial.tensors[key] for key in keys if key in trial.tensors), *arrays):
        number = node.value.numel() == trial.batch_size and node.value.is_floating_point()
        learned = OBS in node.origins and node.origins & trial.recorder.parameters
        if (
            number
            and learned
            and RANDOM not in node.origins
            and policy.isdisjoint(ancestors([node]))
        ):
            return {"value": [node]}
    return {}


def _guessed(prober: Prober, trial: Trial, keys: list[str]) -> PolicyTensors:
    layout, path = prober.spaces.layout, trial.call.path
    named = any(not is_position(key) and key.rpartition(".")[2] != "action" for key in keys)
    policy = read_action(prober, trial, keys)
    if policy and not (named and policy.certainty < Certainty.SAMPLE):
        return policy
    variables = returned_names(prober.network, path)
    results = ResultRoles(trial, layout, keys, variables)
    policy = results.policy()
    (key, *_) = policy.roles.get("policy", [None])
    if key is not None and RANDOM in trial.tensors[key].origins and path != "forward":
        return PolicyTensors(
            {}, Certainty.NONE, obstacle="it samples in a way that rlzoo cannot read"
        )
    if key is not None and key not in results.sure:
        network = type(owner(prober.network)).__name__
        if not layout.means and (
            _Q_NETWORK.search(network) or _Q_VARIABLE.fullmatch(variables.get(key, ""))
        ):
            policy.roles["q"] = policy.roles.pop("policy")
    if list(policy.roles) == ["policy"] and not layout.logits and ACTING_METHOD.fullmatch(path):
        return replace(policy, certainty=Certainty.ACTION)
    ambiguity, ways = _rival_roles(results)
    guessed = results.guessed()
    if not (ambiguity or guessed):
        return policy
    order = ", ".join(f"[{key}] {results.roles[key]}" for key in guessed or results.roles)
    note = (
        "Some of its results have the same shape, so their order decided what each is: "
        f"{order}. --returns overrides."
    )
    policy = replace(policy, assumptions=(note,))
    if not ambiguity and any("." in key for key in results.roles):
        # --returns has no way to name a part of a result.
        return policy
    ambiguity = ambiguity or "some of its results have the same shape"
    ways = ways or [_as_stated(results, {}), "ROLE,..."]
    question = Question(f"what each result of {path} is ({ambiguity})", "returns", tuple(ways))
    return replace(policy, questions=(question,))


def _rival_roles(results: ResultRoles) -> tuple[str, list[str]]:
    """Describe two readings that would act differently, and give the --returns for each."""
    guessed, rivals = results.guessed(), results.rivals()
    if len(guessed) == 2 and "log_std" not in results.roles.values():
        ambiguity = "two of its results may be a mean with a log-std, or with a value"
        ways = [dict(zip(guessed, ("mean", role), strict=True)) for role in ("log_std", "value")]
    elif len(rivals) > 1:
        ambiguity = f"{len(rivals)} of its results have the shape of the actions' scores"
        ways = [dict.fromkeys(rivals, "_") | {key: "logits"} for key in rivals[:2]]
    else:
        return "", []
    return ambiguity, [_as_stated(results, way) for way in ways]


def _as_stated(results: ResultRoles, changes: dict[str, str]) -> str:
    """The roles of the results, with these changes, as --returns takes them."""
    keys = results.trial.tensors
    tops = dict.fromkeys((key.partition(".")[0] for key in keys), "_")
    tops |= {key.partition(".")[0]: "state" for key in keys if key not in results.nodes}
    policy = "logits" if results.layout.logits else "mean"
    known = {k: policy if r == "policy" else r for k, r in results.roles.items() if k in tops}
    return ",".join((tops | known | changes).values())


def _others(trial: Trial, keys: list[str], roles: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """The results that have no role, but an entry for each observation."""
    taken = [part for found in roles.values() for part in found]
    left = [
        key
        for key in keys
        if key in trial.tensors
        and key not in taken
        and (
            trial.tensors[key].value.shape[:1] == (trial.batch_size,)
            or (trial.batch_size == 1 and OBS in trial.tensors[key].origins)
        )
    ]
    decided = bool(roles.keys() - {"value", "log_std", "std"})
    others = {}
    for number, key in enumerate(left):
        name = "features" if number == 0 and not decided else f"output.{key}"
        others[OTHER + (name if is_position(key) or is_contract_name(key) else key)] = [key]
    return others


def _with_support(
    prober: Prober, trial: Trial, roles: dict[str, list[Any]], reading: Reading
) -> Reading:
    (part, *_) = roles.get("q_atoms") or roles.get("atom_logits") or [None]
    if part is None:
        return reading
    atoms = (
        trial.tensors.get(part, part).value.numel()
        // trial.batch_size
        // prober.spaces.layout.logits
    )
    for held in attributes(prober.network).values():
        if isinstance(held, torch.Tensor) and held.numel() == atoms and not held.is_meta:
            steps = held.flatten().diff()
            if (steps > 0).all() and same(steps, steps.mean().expand_as(steps), 1e-3):
                return replace(reading, support=Constant(held.flatten().tolist()))
    note = (
        "The returns that its atoms stand for are kept elsewhere, so Q-values count atoms from 0. "
        "Any evenly spaced support gives the same actions."
    )
    return replace(reading, support=Constant(np.arange(atoms))).assuming(note)


def _note_dropped_state(prober: Prober, found: WorkingCall, reading: Reading) -> Reading:
    trial, path = found.trial, found.trial.call.path
    layers = list(trial.recorder.called(*RECURRENT))
    one_step = any(x.sources[0].value.shape[:-1].numel() == trial.batch_size for x in layers)
    cells = sum(x.location is not None and x.location.position == 0 for x in layers)
    if found.carried or not one_step or cells > 2:
        return reading
    fact = f"{path} runs a recurrent layer for one step, but neither takes nor keeps its state"
    question = Question(f"whether it acts without hidden state ({fact})", "call", (path, "METHOD"))
    return reading.assuming(
        f"{fact}, so it has no hidden state. If another method does, name it with --call.",
        None if prober.options.get("method") == path else question,
    )
