"""The reading that --returns states."""

from dataclasses import replace
from typing import Any

from rlzoo.custom.calling.reading import Certainty
from rlzoo.custom.probing.call_search import Unusable
from rlzoo.custom.probing.recording import before_reshaping, same
from rlzoo.custom.probing.returned_actions import Policy, read_action
from rlzoo.custom.probing.returned_tensors import Results
from rlzoo.custom.probing.subject import Subject, Trial
from rlzoo.errors import choose

ROLES = (
    *("logits", "probs", "q", "q_atoms", "mean", "log_std", "std", "action", "log_prob", "value"),
    *("dist", "state", "_"),
)


def stated_roles(subject: Subject, trial: Trial) -> dict[str, str] | None:
    """The role that --returns gives to each key of the result."""
    if (given := subject.options.get("returns")) is None:
        return None
    words = given.split(",") if isinstance(given, str) else given
    roles = [choose("role", str(word), ROLES) for word in words]
    result = trial.result
    result = result._asdict() if hasattr(result, "_asdict") else result
    tops = [""]
    if isinstance(result, dict | tuple) or (isinstance(result, list) and len(result) == len(roles)):
        tops = list(map(str, result if isinstance(result, dict) else range(len(result))))
    if len(tops) != len(roles):
        raise Unusable(
            f"--returns names {len(roles)} results, but {trial.call.path} gives {len(tops)}."
        )
    return {
        key: role
        for top, role in zip(tops, roles, strict=True)
        for key in (*trial.tensors, *trial.numbers)
        if not top or key == top or key.startswith(f"{top}.")
    }


def stated_policy(subject: Subject, trial: Trial, stated: dict[str, str]) -> Policy:
    layout = subject.spaces.layout
    deciding = [key for key, role in stated.items() if role in ("action", "dist")]
    direct = {key: role for key, role in stated.items() if role in ROLES[:7] or role == "value"}
    policy = Policy({}, Certainty.SAMPLE)
    if deciding and set(direct.values()) <= {"value"}:
        policy = (
            read_action(subject, trial, deciding) or Results(trial, layout, deciding, {}).policy()
        )
    for key, role in direct.items():
        exits = (n for n in trial.recorder.exits if same(n.value, trial.numbers[key]))
        part = key if key in trial.tensors else next(exits, None)
        if part is None:
            raise Unusable(
                f"result {key or 0} of {trial.call.path} is not one that torch computed."
            )
        node: Any = trial.tensors.get(key, part)
        width, extra = divmod(node.value.numel(), trial.rows)
        if role == "q_atoms" and before_reshaping(node).name != "softmax":
            role = "atom_logits"
        elif role == "q" and layout.logits and width > layout.logits:
            role = "q_quantiles"
        wanted = {"mean": layout.means, "value": 1} | dict.fromkeys(ROLES[:3], layout.logits)
        if role in wanted and (extra or width != wanted[role]):
            raise Unusable(
                f"--returns calls result {key or 0} {role}, which needs {wanted[role]} values for "
                f"each observation, but it is {tuple(node.value.shape)} for {trial.rows}."
            )
        policy.roles.setdefault(role, []).append(part)
    return replace(policy, certainty=Certainty.SAMPLE)
