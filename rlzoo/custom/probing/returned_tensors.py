"""The roles of the tensors that a method returns: by --returns, key, computation or shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlzoo.contract.actions import ActionLayout
from rlzoo.custom.calling.reading import ActionTransform, Certainty
from rlzoo.custom.probing.call_search import UnusableMethodError
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import OBS, before_reshaping, same
from rlzoo.custom.probing.returned_actions import PolicyTensors, read_action
from rlzoo.errors import choose
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import ADDS, CLIPS, MULTIPLIES, REPEATS, SUBTRACTS
from rlzoo.vocabulary import (
    ACTION_VALUE,
    ACTOR,
    CRITIC,
    LOG_PROB,
    LOG_STD,
    LOGITS,
    PROBABILITIES,
    STATE_VALUE,
    STD,
    meaning,
    says,
)

_KEYS = {
    "policy": ("logits", "policy", "pi", "policy_logits", "action_logits", "action_dist_inputs"),
    "probs": ("probs", "action_probs"),
    "q": ("q", "q_values"),
    "mean": ("mean", "mu", "action"),
    "log_std": ("log_std", "logstd"),
    "std": ("std", "sigma"),
    "value": ("value", "values", "v", "baseline"),
}
_ROLE_OF_KEY = {key: role for role, keys in _KEYS.items() for key in keys}
# For the name of a variable or a layer, which may hold other words too.
_WORDS = {"log_std": LOG_STD, "std": STD | meaning("sigma"), "value": CRITIC | STATE_VALUE}
_POLICY_WORDS = (ACTOR | LOGITS | PROBABILITIES | LOG_PROB) | meaning("adv advantage") | {"a"}
_OTHER_WORDS = (CRITIC | ACTION_VALUE) | meaning("feat feature hidden embed embedding latent")
_POSITIVE = ("softplus", "exp")
_POLICY = ("policy", "probs", "switch_probs", "q", "mean", "beta", "q_atoms", "atom_logits")
ROLES = (
    *("logits", "probs", "q", "q_atoms", "mean", "log_std", "std", "action", "log_prob", "value"),
    *("dist", "state", "_"),
)


class ResultRoles:
    """Gives each key of a trial's result its role, the surest signs first."""

    def __init__(
        self, trial: Trial, layout: ActionLayout, keys: list[str], variables: dict[str, str]
    ) -> None:
        self.trial, self.layout, self.variables = trial, layout, variables
        self.nodes = {key: trial.tensors[key] for key in keys if key in trial.tensors}
        self.roles: dict[str, str] = {}
        self._by_key()
        self._by_computation()
        self.sure = set(self.roles)
        self._per_choice = self._one_for_each_choice()
        self._free_keys = self._free()
        self._by_shape()

    def policy(self) -> PolicyTensors:
        roles: dict[str, list[str]] = {}
        for key, role in self.roles.items():
            roles.setdefault(role, []).append(key)
        sure = any(self.roles[key] in _POLICY for key in self.sure)
        transform = ActionTransform("beta" if "beta" in roles else "action")
        return PolicyTensors(
            roles, Certainty.DISTRIBUTION if sure else Certainty.TENSORS, None, transform
        )

    def guessed(self) -> list[str]:
        """The keys whose order alone decided what they are, although others have their shape."""
        guessed = [key for key in self.roles if key not in {*self.sure, *self._per_choice}]
        return guessed if len({self._shape(key) for key in guessed}) < len(guessed) else []

    def rivals(self) -> list[str]:
        """The different results that could each be the scores of the discrete actions."""
        if self.layout.means or any(self.roles[key] in _POLICY for key in self.sure):
            return []
        keys = [key for key in self._free_keys if self._fits(key, "q")]
        named = [key for key in keys if says(self._name(key), _POLICY_WORDS)]
        keys = named or [key for key in keys if not says(self._name(key), _OTHER_WORDS)] or keys
        best = [self.nodes[key].value.reshape(self.trial.batch_size, -1) for key in keys]
        return keys[:1] if all(same(x, best[0]) for x in best) else keys

    def _name(self, key: str) -> str:
        """The name of the result's variable or, if it has none, of its last layer."""
        return self.variables.get(key) or _last_layer(self.nodes[key], self.trial)

    def _by_key(self) -> None:
        for key in self.nodes:
            role = _ROLE_OF_KEY.get(key.rpartition(".")[2].lower())
            # Only by name: an unnamed single number is more likely a loss.
            for_all = role in ("log_std", "std") and self._shape(key) in ((), (1,), (1, 1))
            fits = role and (self._fits(key, role) or (for_all and self.layout.means))
            if role and fits and role not in self.roles.values():
                self.roles[key] = role

    def _by_computation(self) -> None:
        free, layout = self._free(), self.layout
        if self._has_policy():
            return
        for key in free if not layout.means else ():
            node = before_reshaping(self.nodes[key])
            shape = self.nodes[key].value.shape
            if node.name == "softmax" and self._fits(key, "probs") and _sums_to_one(node, layout):
                self.roles[key] = "probs"
            elif node.name == "log_softmax" and self._fits(key, "policy"):
                self.roles[key] = "policy"
            elif node.name == "sigmoid" and not layout.groups[0].choices and self._fits(key, "q"):
                self.roles[key] = "switch_probs"
            elif (
                node.name.endswith("softmax")
                and len(shape) > 2
                and (shape[:-2].numel(), shape[-2]) == (self.trial.batch_size, layout.logits)
            ):
                self.roles[key] = "q_atoms" if node.name == "softmax" else "atom_logits"
            if self._has_policy():
                return
        means = [key for key in free if layout.means and self._fits(key, "mean")]
        if (
            not layout.logits
            and len(means) > 1
            and all(_is_above_one(self.nodes[k]) for k in means[:2])
        ):
            self.roles |= dict.fromkeys(means[:2], "beta")
        # A value has the shape of one continuous action, and may come before it.
        values = [key for key in means if says(self._name(key), _WORDS["value"])]
        if len(values) == 1 and len(means) > 1 and self._fits(values[0], "value"):
            self.roles.setdefault(values[0], "value")
            means.remove(values[0])
        # The first tensor of the action's shape is the mean, however it was made.
        for key in (key for key in self._free() if layout.means and key not in means[:1]):
            role = self._spread_or_value(key)
            taken = {"std": "log_std"}.get(role or "", role) in {
                "log_std" if r == "std" else r for r in self.roles.values()
            }
            if role and not taken and self._fits(key, role):
                self.roles[key] = role

    def _one_for_each_choice(self) -> list[str]:
        """Give their role to the scores of several discrete actions that come as a tensor each."""
        groups, size = self.layout.groups, self.trial.batch_size
        shapes = [(size, group.choices) for group in groups for _ in range(group.count)]
        lists: dict[str, list[str]] = {}
        for key in self._free():
            if not self._fits(key, "value"):
                lists.setdefault(key.rpartition(".")[0], []).append(key)
        fitting = [keys for keys in lists.values() if list(map(self._shape, keys)) == shapes]
        if self.layout.means or len(shapes) < 2 or len(fitting) != 1 or self._has_policy():
            return []
        are_probs = all(before_reshaping(self.nodes[key]).name == "softmax" for key in fitting[0])
        self.roles |= dict.fromkeys(fitting[0], "probs" if are_probs else "policy")
        return fitting[0]

    def _spread_or_value(self, key: str) -> str | None:
        node = before_reshaping(self.nodes[key])
        if _is_positive(node):
            return "std"
        for name in (self.variables.get(key, ""), _last_layer(node, self.trial)):
            if role := next((r for r, words in _WORDS.items() if says(name, words)), None):
                return role
        bounded = node.name in CLIPS or _is_scaled(node, "tanh")
        return "log_std" if bounded or (node.origins and OBS not in node.origins) else None

    def _by_shape(self) -> None:
        for role in ("policy", "value", "log_std"):
            taken = {"log_std": ("log_std", "std", "beta"), "policy": _POLICY}.get(role, (role,))
            fitting = [key for key in self._free() if self._fits(key, role)]
            fitting = (self.rivals() if role == "policy" else []) or fitting
            if fitting and set(taken).isdisjoint(self.roles.values()):
                # In (mean, log_std, value) of one continuous action, all three have one shape.
                self.roles[fitting[-1 if role == "value" and self.layout.means == 1 else 0]] = role

    def _has_policy(self) -> bool:
        return any(role in _POLICY for role in self.roles.values())

    def _free(self) -> list[str]:
        left = [key for key in self.nodes if key not in self.roles]
        # Under a key that says nothing, the only result left is read as a bare tensor is.
        is_lone = len(left) == 1 and not self._has_policy() and self._fits(left[0], "q")
        is_lone = is_lone and self.layout.logits > 1 and not says(left[0], _OTHER_WORDS)
        free = (key for key in left if is_position(key) or is_lone)
        return [key for key in free if self.nodes[key].value.is_floating_point()]

    def _shape(self, key: str) -> tuple[int, ...]:
        """The result's shape, as [batch, values] for code that takes one observation at a time."""
        node, call = self.nodes[key], self.trial.call
        if call.batched and call.form.leading == "batch":
            return tuple(node.value.shape)
        batch_size = self.trial.batch_size
        return (
            (batch_size, node.value.numel() // batch_size)
            if OBS in node.origins
            else (node.value.numel(),)
        )

    def _fits(self, key: str, role: str) -> bool:
        batch_size, logits, means = self.trial.batch_size, self.layout.logits, self.layout.means
        discrete = [] if means else [(batch_size, logits)]
        spread = [(batch_size, means), (1, means), (means,)]
        shapes: dict[str, Sequence[tuple[int, ...]]] = {
            "policy": [(batch_size, logits + n * means) for n in (0, 1, 2)],
            "q": discrete,
            "probs": discrete if all(group.choices for group in self.layout.groups) else [],
            "mean": [(batch_size, means)],
            "log_std": spread,
            "std": spread,
            "value": [(batch_size,), (batch_size, 1)] if batch_size > 1 else [(1, 1)],
        }
        return self._shape(key) in shapes[role]


def is_position(key: str) -> bool:
    return not key or key.rpartition(".")[2].isdigit()


def is_contract_name(key: str) -> bool:
    return key.lower() in _ROLE_OF_KEY


def _sums_to_one(node: Node, layout: ActionLayout) -> bool:
    """Whether it sums to 1 over each discrete action, which a softmax across the batch does not."""
    total = node.value.reshape(-1, layout.logits).sum(-1)
    return same(total, total.new_full(total.shape, sum(group.count for group in layout.groups)))


def _is_positive(node: Node) -> bool:
    """A softplus or an exponential, perhaps with a floor under it."""
    if node.name in ADDS | CLIPS | MULTIPLIES | REPEATS:
        return len(node.sources) == 1 and _is_positive(before_reshaping(node.sources[0]))
    return node.name in _POSITIVE


def _is_above_one(node: Node) -> bool:
    """softplus(x) + 1, which keeps a Beta distribution from having two peaks."""
    node = before_reshaping(node)
    return node.name in ADDS and node.arguments[1:] == [1] and _is_positive(node)


def _is_scaled(node: Node, function: str) -> bool:
    """Whether it is that function's result, times and plus some numbers."""
    scaled = False
    while node.name in ADDS | SUBTRACTS | MULTIPLIES and len(node.sources) == 1:
        node, scaled = node.sources[0], True
    return scaled and node.name == function


def _last_layer(node: Node, trial: Trial) -> str:
    """The name of the parameter that the node was last computed with."""
    while len(node.sources) == 1:
        node = node.sources[0]
    weights = (s for s in (node, *node.sources) if s.call is None)
    return next((name for s in weights for name in s.origins & trial.recorder.parameters), "")


def stated_roles(prober: Prober, trial: Trial) -> dict[str, str] | None:
    """The role that --returns gives to each key of the result."""
    if (given := prober.options.get("returns")) is None:
        return None
    words = given.split(",") if isinstance(given, str) else given
    roles = [choose("role", str(word), ROLES) for word in words]
    result = trial.result
    result = result._asdict() if hasattr(result, "_asdict") else result
    tops = [""]
    if isinstance(result, dict | tuple) or (isinstance(result, list) and len(result) == len(roles)):
        tops = list(map(str, result if isinstance(result, dict) else range(len(result))))
    if len(tops) != len(roles):
        raise UnusableMethodError(
            f"--returns names {len(roles)} results, but {trial.call.path} gives {len(tops)}."
        )
    return {
        key: role
        for top, role in zip(tops, roles, strict=True)
        for key in (*trial.tensors, *trial.numbers)
        if not top or key == top or key.startswith(f"{top}.")
    }


def stated_policy(prober: Prober, trial: Trial, stated: dict[str, str]) -> PolicyTensors:
    layout = prober.spaces.layout
    deciding = [key for key, role in stated.items() if role in ("action", "dist")]
    direct = {key: role for key, role in stated.items() if role in ROLES[:7] or role == "value"}
    policy = PolicyTensors({}, Certainty.SAMPLE)
    if deciding and set(direct.values()) <= {"value"}:
        policy = (
            read_action(prober, trial, deciding)
            or ResultRoles(trial, layout, deciding, {}).policy()
        )
    for key, role in direct.items():
        exits = (n for n in trial.recorder.exits if same(n.value, trial.numbers[key]))
        part = key if key in trial.tensors else next(exits, None)
        if part is None:
            raise UnusableMethodError(
                f"result {key or 0} of {trial.call.path} is not one that torch computed."
            )
        node: Any = trial.tensors.get(key, part)
        # The tensors of one list are joined, as the logits of several discrete actions are.
        top = key.partition(".")[0]
        listed = [x for k, x in trial.tensors.items() if k.startswith(f"{top}.")]
        if isinstance(trial.result, list) and len(set(stated.values())) == 1:
            listed = list(trial.tensors.values())
        listed = listed if role in ROLES[:3] else []
        width, extra = divmod(sum(x.value.numel() for x in listed or [node]), trial.batch_size)
        if role == "q_atoms" and before_reshaping(node).name != "softmax":
            role = "atom_logits"
        elif role == "q" and layout.logits and width > layout.logits:
            role = "q_quantiles"
        wanted = {"mean": layout.means, "value": 1} | dict.fromkeys(ROLES[:3], layout.logits)
        if role in wanted and (extra or width != wanted[role]):
            raise UnusableMethodError(
                f"--returns calls result {key or 0} {role}, which needs {wanted[role]} values for "
                f"each observation, but it is {tuple(node.value.shape)} for {trial.batch_size}."
            )
        policy.roles.setdefault(role, []).append(part)
    return replace(policy, certainty=Certainty.SAMPLE)
