"""What each output of a graph is: as the user says, by its name, or by how it is computed."""

import re
from collections.abc import Callable, Iterator

from rlzoo.errors import RebuildError, RlzooError, choose, shorten
from rlzoo.graph.operations import SAMPLES
from rlzoo.onnx_model import names
from rlzoo.onnx_model.graph import MOVING, OnnxGraph, source_names
from rlzoo.onnx_model.inputs import BatchedValue
from rlzoo.onnx_model.mixed import MIXED_ROLES
from rlzoo.vocabulary import CRITIC, LOG_STD, says

Roles = dict[str, str]

#: The roles that decide the action. Of those that a graph has, the first is used.
DECIDING = ("action", "mean", "dist", "logits", "probs", "q", *MIXED_ROLES)
_ROLES = (*DECIDING, "log_std", "std", "log_prob", "value", "state", "_")
_LAYER_ROLES = {"value": CRITIC | {"vf"}, "log_std": LOG_STD}
# A sum over the action's entries, or the entry of the choice that was made.
_LOG_PROB_ENDS = ("ReduceSum", "GatherElements")


def stated_roles(graph: OnnxGraph, text: str) -> Roles:
    """From `--returns`: one role for each output, in the file's order."""
    roles = [choose("role", role, _ROLES) for role in text.split(",")]
    outputs = [info.name for info in graph.outputs]
    if len(roles) != len(outputs):
        raise RlzooError(
            f"--returns names {len(roles)} roles, but the graph's outputs are "
            f"{shorten(', '.join(outputs), 200)}. Give one for each, with _ for those to ignore."
        )
    if not set(roles) & set(DECIDING):
        raise RlzooError(f"--returns needs one of {', '.join(DECIDING)}, to act by.")
    stated = dict(zip(outputs, roles, strict=True))
    return _only(stated, _most_direct(stated))


def read_roles(
    graph: OnnxGraph, outputs: list[BatchedValue], known: Roles, width: int | None
) -> Roles:
    """The role of every output. `width` is that of the action space, if one was given."""
    roles = {}
    for found in outputs:
        role = known.get(found.name) or names.output_role(found.name)
        if not role and (found.name not in graph.varying or found.dtype.kind not in "biuf"):
            role = "_"
        if role:
            roles[found.name] = role
    # A policy may well return the logarithms of all its probabilities.
    roles |= {s.name: "logits" for s in outputs if roles.get(s.name) == "log_prob" and s.size > 1}
    unknown = [found for found in outputs if found.name not in roles]
    if set(roles.values()) & set(DECIDING):
        _require_no_rival(outputs, roles | dict(_by_computation(graph, unknown)))
    else:
        roles |= dict(_by_computation(graph, unknown))
        unknown = [found for found in unknown if found.name not in roles]
        # A state's value is one number, and `joint_values` are not.
        wide = [s for s in outputs if names.output_role(s.name) == "value" and s.size > 1]
        unknown += [found for found in wide if unknown and found.name not in known]
        tests: list[Callable[[BatchedValue], bool]] = [
            lambda found: True,
            lambda found: found.dtype.kind in "iu",
            lambda found: found.size == width,
        ]
        fitting = (list(filter(test, unknown)) for test in tests)
        chosen = next((found for found in fitting if len(found) == 1), None)
        if chosen is None:
            raise _question(outputs, roles, unknown)
        roles[chosen[0].name] = "action"
    return _without_repeats(graph, {s.name: roles.get(s.name, "_") for s in outputs})


def sampling_ops(graph: OnnxGraph, values: list[str]) -> set[str]:
    return {node.op_type for node in graph.upstream(values)} & SAMPLES


def weights_behind(graph: OnnxGraph, value: str) -> list[str]:
    """The names of the matrices that a value is computed with, in order."""
    read = (name for node in graph.upstream([value]) for name in source_names(node))
    return [name for name in read if name in graph.constants and graph.constants[name].ndim > 1]


def _by_computation(graph: OnnxGraph, outputs: list[BatchedValue]) -> Iterator[tuple[str, str]]:
    """The roles that follow from how outputs are computed. SB3's recipe leaves them unnamed."""
    for found in outputs if len(outputs) > 1 else ():
        last = (weights_behind(graph, found.name) or [""])[-1]
        role = next((role for role, words in _LAYER_ROLES.items() if says(last, words)), None)
        end = graph.op_type(graph.origin(found.name, MOVING))
        if role and end in ("Gemm", "MatMul", "Add") and (role != "value" or found.size == 1):
            yield found.name, role
        elif found.dtype.kind == "f" and not found.row and end in _LOG_PROB_ENDS:
            yield found.name, "log_prob"


def _require_no_rival(outputs: list[BatchedValue], roles: Roles) -> None:
    """A name such as `latent_mean` only decides if no other output could be the action."""
    if estimates := list(filter(names.may_be_an_estimate, _most_direct(roles))):
        rivals = [
            found
            for found in outputs
            if roles.get(found.name, "action") in DECIDING
            and not names.may_be_an_estimate(found.name)
        ]
        if rivals:
            raise _question(outputs, roles | dict.fromkeys(estimates, "_"), rivals)


def _without_repeats(graph: OnnxGraph, roles: Roles) -> Roles:
    """Keep one of several outputs that each say how to act."""
    chosen = _most_direct(roles)
    # ML-Agents gives each action sampled and not, and once gave it a third time as `action`.
    for sign in ("deterministic", "continuous_|discrete_"):
        chosen = [name for name in chosen if re.match(sign, name)] or chosen
    chosen = [name for name in chosen if not sampling_ops(graph, [name])] or chosen
    kinds = {name.removeprefix("deterministic_") for name in chosen}
    halves = kinds == {"continuous_actions", "discrete_actions"}
    if len(chosen) > 1 and roles[chosen[0]] == "action" and not halves:
        raise RebuildError(
            f"any of its outputs {shorten(', '.join(chosen), 200)} may be the action. "
            f"{advice(_only(roles, chosen[:1]))}"
        )
    return _only(roles, chosen)


def _most_direct(roles: Roles) -> list[str]:
    best = next(role for role in DECIDING if role in roles.values())
    # Means and logits are the two halves of a mixed action.
    kept = {best, "logits"} if best == "mean" else {best}
    return [name for name, role in roles.items() if role in kept]


def _only(roles: Roles, chosen: list[str]) -> Roles:
    """The roles, with every output that would decide the action ignored unless it is `chosen`."""
    return {n: "_" if role in DECIDING and n not in chosen else role for n, role in roles.items()}


def _question(
    outputs: list[BatchedValue], roles: Roles, unknown: list[BatchedValue]
) -> RebuildError:
    likely = {found.name: roles.get(found.name, "_") for found in outputs}
    if likely[first := (unknown or outputs)[0].name] not in DECIDING:
        likely[first] = "action"
    listed = shorten(", ".join(f"{found.name} {list(found.row)}" for found in outputs), 200)
    return RebuildError(
        f"it does not say which of its outputs is the action: {listed}. {advice(likely)}"
    )


def advice(likely: Roles) -> str:
    return (
        f"Give each output a role, in order, as in --returns {','.join(likely.values())} "
        f"(the roles: {', '.join(_ROLES)})."
    )
