"""From a trial of one method to its Reading."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.reading import OTHER, SPREADS, STATE, Certainty, Reading, Stretch
from rlzoo.custom.probing import memory
from rlzoo.custom.probing.call_search import Found, Unusable
from rlzoo.custom.probing.confirmation import confirmed
from rlzoo.custom.probing.recording import DRAW, OBS, RECURRENT, RESHAPING, Node, same
from rlzoo.custom.probing.returned_actions import Policy, read_action
from rlzoo.custom.probing.returned_tensors import Results, is_contract_name, is_position
from rlzoo.custom.probing.signatures import returned_names
from rlzoo.custom.probing.stated import stated_policy, stated_roles
from rlzoo.custom.probing.subject import Subject, Trial
from rlzoo.torch_tools.tensors import Constant

_Q_NETWORK = re.compile(r"DQN|Dueling|^Q(?![a-z])|Q_?[Nn]et|Rainbow")
_Q_VARIABLE = re.compile(r"q(s|_?val\w*|_\w+)?", re.IGNORECASE)
ACTING_METHOD = re.compile(r"(.*\.)?(act|act_\w+|\w+_action|predict)")


def read(subject: Subject, found: Found) -> Reading:
    trial = found.trial
    stated = stated_roles(subject, trial)
    told = None if stated is None else [key for key, role in stated.items() if role == "state"]
    after = memory.next_memory(trial, told or None)
    if told and not trial.call.slots:
        raise Unusable(
            f"--returns calls a result state, but rlzoo finds no argument or attribute in which "
            f"{trial.call.path} takes that back."
        )
    if found.carried and after is None:
        raise Unusable(f"{trial.call.path} takes a memory, but does not return the next one.")
    keys = [key for key in (*trial.tensors, *trial.numbers) if key not in (after or {}).values()]
    policy = (
        _guessed(subject, trial, keys) if stated is None else stated_policy(subject, trial, stated)
    )
    roles = dict(policy.roles)
    if policy.action is not None and "value" not in roles and stated is None:
        roles |= value_beside(trial, keys, roles)
    if trial.call.takes_action and list(roles) == ["value"]:
        roles = {"q": roles["value"]}
    if policy.action is None:
        roles |= _others(trial, keys or list(trial.tensors), roles)
    roles |= {STATE + name: [(after or {})[name]] for name in found.carried}
    policy = _onto_bounds(subject, policy)
    reading = replace(
        with_sources(trial, roles),
        certainty=policy.certainty,
        stretch=policy.stretch,
        action=policy.action,
        assumptions=(*found.assumptions, *policy.assumptions, *_forgetting(found)),
        obstacle=policy.obstacle,
    )
    return confirmed(subject, _with_support(subject, trial, roles, reading))


def with_sources(trial: Trial, roles: dict[str, list[Any]]) -> Reading:
    """Keys of the result where those will do, since the code can then run without interception."""
    recorder = trial.recorder
    parts = [part for found in roles.values() for part in found]
    nodes = {part: trial.tensors.get(part, part) for part in parts}
    entries = recorder.entries if trial.call.form.numpy else {}
    intercepts = any(isinstance(part, Node) for part in parts) or bool(entries)

    def source(role: str, part: Any) -> Any:
        if not intercepts or isinstance(part, float):
            return part
        # From before any detach or copy to the CPU, where only the values matter.
        keeps_shape = role in SPREADS or role.startswith(OTHER)
        return (nodes[part] if keeps_shape else nodes[part].unshaped()).tap

    used = (node.origins for node in nodes.values() if isinstance(node, Node))
    return Reading(
        trial.call,
        {role: tuple(source(role, part) for part in found) for role, found in roles.items()},
        entries=entries,
        takes_length=recorder.takes_length,
        parameters=frozenset[str]().union(*used) & recorder.parameters,
        preparation=_preparation(trial),
        explores=trial.draws_on_host,
    )


def _preparation(trial: Trial) -> tuple[str, ...]:
    recorder = trial.recorder
    layers = (node for node in recorder.nodes if node.origins & recorder.parameters)
    first = next((node.ancestors() for node in layers if OBS in node.origins), set())
    steps = (n for n in recorder.nodes if n in first and n.origins.isdisjoint(recorder.parameters))
    return tuple(n.function for n in steps if OBS in n.origins and n.function not in RESHAPING)


def value_beside(
    trial: Trial, keys: list[str], roles: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """One number for each row that is not computed from the policy, as its entropy is."""
    parts = [trial.tensors.get(part, part) for found in roles.values() for part in found]
    policy = {part.unshaped() for part in parts if isinstance(part, Node)}
    arrays = [
        n for n in trial.recorder.exits if any(same(n.value, x) for x in trial.numbers.values())
    ]
    for node in (*(trial.tensors[key] for key in keys if key in trial.tensors), *arrays):
        number = node.value.numel() == trial.rows and node.value.is_floating_point()
        learned = OBS in node.origins and node.origins & trial.recorder.parameters
        if number and learned and DRAW not in node.origins and policy.isdisjoint(node.ancestors()):
            return {"value": [node]}
    return {}


def _guessed(subject: Subject, trial: Trial, keys: list[str]) -> Policy:
    layout, path = subject.spaces.layout, trial.call.path
    named = any(not is_position(key) and key.rpartition(".")[2] != "action" for key in keys)
    policy = read_action(subject, trial, keys)
    if policy and not (named and policy.certainty < Certainty.SAMPLE):
        return policy
    variables = returned_names(subject.network, path)
    results = Results(trial, layout, keys, variables)
    policy = results.policy()
    (key, *_) = policy.roles.get("policy", [None])
    if key is not None and DRAW in trial.tensors[key].origins and path != "forward":
        return Policy({}, Certainty.NONE, obstacle="it samples in a way that rlzoo cannot read")
    if key is not None and key not in results.sure and not subject.by_spaces:
        network = type(owner(subject.network)).__name__
        if not layout.means and (
            _Q_NETWORK.search(network) or _Q_VARIABLE.fullmatch(variables.get(key, ""))
        ):
            policy.roles["q"] = policy.roles.pop("policy")
    if list(policy.roles) == ["policy"] and not layout.logits and ACTING_METHOD.fullmatch(path):
        return replace(policy, certainty=Certainty.ACTION)
    if not subject.by_spaces and (question := _question(results)):
        return replace(policy, obstacle=question)
    if guessed := results.guessed():
        order = ", ".join(f"[{key}] {results.roles[key]}" for key in guessed)
        doubt = (
            "Some of its results have the same shape, so their order decided what each is: "
            f"{order}. --returns overrides."
        )
        return replace(policy, assumptions=(doubt,))
    return policy


def _question(results: Results) -> str:
    """What to ask, where two readings would act differently and nothing decides."""
    trial, guessed, rivals = results.trial, results.guessed(), results.rivals()
    if len(guessed) == 2 and "log_std" not in results.roles.values():
        doubt = "two of its results may be a mean with a log-std, or with a value"
        ways = [dict(zip(guessed, ("mean", role), strict=True)) for role in ("log_std", "value")]
    elif len(rivals) > 1:
        doubt = f"{len(rivals)} of its results have the shape of the actions' scores"
        ways = [dict.fromkeys(rivals, "_") | {key: "logits"} for key in rivals[:2]]
    else:
        return ""
    tops = dict.fromkeys((key.partition(".")[0] for key in trial.tensors), "_")
    tops |= {key.partition(".")[0]: "state" for key in trial.tensors if key not in results.nodes}
    known = {key: role for key, role in results.roles.items() if key in tops and role != "policy"}
    flags = (f"--returns {','.join((tops | known | way).values())}" for way in ways)
    return f"{doubt}. Say which: {' or '.join(flags)}"


def _others(trial: Trial, keys: list[str], roles: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """The results with no role that still have a row for each observation."""
    taken = [part for found in roles.values() for part in found]
    rows = (trial.rows,)
    left = [
        key
        for key in keys
        if key in trial.tensors
        and key not in taken
        and (
            trial.tensors[key].value.shape[:1] == rows
            or (rows == (1,) and OBS in trial.tensors[key].origins)
        )
    ]
    decided = bool(roles.keys() - {"value", "log_std", "std"})
    others = {}
    for number, key in enumerate(left):
        name = "features" if number == 0 and not decided else f"output.{key}"
        others[OTHER + (name if is_position(key) or is_contract_name(key) else key)] = [key]
    return others


def _onto_bounds(subject: Subject, policy: Policy) -> Policy:
    """A Beta's 0..1 stands for the bounds. A tanh's -1..1 may, but is taken at its word."""
    stretch, boxes = policy.stretch, subject.spaces.layout.boxes
    if stretch.units == "action" or not all(box.finite for box in boxes):
        return policy
    low, high = (np.concatenate([box.leaf.bounds[n].ravel() for box in boxes]) for n in (0, 1))
    own = (0, 1) if stretch.units == "beta" else (-1, 1)
    if (
        np.any(stretch.scale != 1)
        or np.any(stretch.shift)
        or (np.all(low == own[0]) and np.all(high == own[1]))
    ):
        return policy
    if stretch.units == "squashed":
        note = (
            "Its actions stay within -1..1, whatever the bounds. If your loop rescales them, "
            "rescale rlzoo's too."
        )
        return replace(policy, assumptions=(note,))
    note = "Its Beta distribution lies in 0..1, and is stretched over the action's bounds."
    return replace(
        policy, stretch=Stretch("beta", high - low, low), action=None, assumptions=(note,)
    )


def _with_support(
    subject: Subject, trial: Trial, roles: dict[str, list[Any]], reading: Reading
) -> Reading:
    (part, *_) = roles.get("q_atoms") or roles.get("atom_logits") or [None]
    if part is None:
        return reading
    atoms = (
        trial.tensors.get(part, part).value.numel() // trial.rows // subject.spaces.layout.logits
    )
    for held in attributes(subject.network).values():
        if isinstance(held, torch.Tensor) and held.numel() == atoms and not held.is_meta:
            steps = held.flatten().diff()
            if (steps > 0).all() and same(steps, steps.mean().expand_as(steps), 1e-3):
                return replace(reading, support=Constant(held.flatten().tolist()))
    note = (
        "The returns that its atoms stand for are kept elsewhere, so Q-values count atoms from 0. "
        "Any evenly spaced support gives the same actions."
    )
    return replace(
        reading, support=Constant(np.arange(atoms)), assumptions=(*reading.assumptions, note)
    )


def _forgetting(found: Found) -> list[str]:
    layers = found.trial.recorder.called(*RECURRENT)
    one_step = any(x.sources[0].value.shape[:-1].numel() == found.trial.rows for x in layers)
    cells = sum(
        x.tap is not None and x.tap.position == 0 for x in found.trial.recorder.called(*RECURRENT)
    )
    if found.carried or not one_step or cells > 2:
        return []
    return [
        f"{found.trial.call.path} runs a recurrent layer for one step, but neither takes nor keeps "
        "its state, so it has no memory. If another method does, name it with --call."
    ]
