"""Reading what a plain module returns as logits, a Gaussian and a value."""

import math

import torch

from rlzoo.contract.actions import ActionLayout
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.torch_tools.tensors import Tensors

_NAMES = {
    "policy": ("logits", "policy", "pi", "policy_logits", "action_logits", "action_dist_inputs"),
    "probs": ("probs", "action_probs"),
    "q": ("q", "q_values"),
    "mean": ("mean", "mu", "action"),
    "log_std": ("log_std", "logstd"),
    "std": ("std", "sigma"),
    "value": ("value", "values", "v", "baseline"),
}
_ROLE_OF_NAME = {name: role for role, names in _NAMES.items() for name in names}


class Roles:
    """Which tensor is what, decided once from a trial batch: by name first, then by width."""

    #: Set when the reading is a guess.
    doubt: str | None = None

    def __init__(
        self, tensors: Tensors, batch: int, layout: ActionLayout, context: BuildContext
    ) -> None:
        self.layout = layout
        self.roles: dict[str, str] = {}
        shapes = {key: tuple(value.shape) for key, value in tensors.items()}
        logits, means = layout.logits, layout.means
        allowed: dict[str, list[tuple[int, ...]]] = {
            "policy": [(batch, logits + means), (batch, logits + 2 * means)],
            "q": [] if means else [(batch, logits)],
            "probs": [] if means else [(batch, logits)],
            "mean": [(batch, means)],
            "log_std": [(batch, means), (1, means), (means,)],
            "value": [(batch,), (batch, 1)],
        }
        allowed["std"] = allowed["log_std"]
        if any(group.choices is None for group in layout.groups):
            allowed["probs"] = []
        if means:
            allowed["policy"].append((batch, logits))
        for key, shape in shapes.items():
            role = _ROLE_OF_NAME.get(key.rpartition(".")[2].lower())
            # Only by name: an unnamed single number is more likely a loss.
            for_all = role in ("log_std", "std") and means and shape in ((), (1,), (1, 1))
            if role and (shape in allowed[role] or for_all) and role not in self.roles.values():
                self.roles[key] = role
        positional = [k for k, x in tensors.items() if _is_position(k) and x.is_floating_point()]
        for role in ("policy", "value", "log_std"):
            if role in self.roles.values() or (role == "policy" and self._decided()):
                continue
            free = [key for key in positional if key not in self.roles]
            if fitting := [key for key in free if shapes[key] in allowed[role]]:
                # In (mean, log_std, value) of one continuous action, all three have one shape.
                self.roles[fitting[-1 if role == "value" and means == 1 else 0]] = role
        self.others = [k for k, s in shapes.items() if k not in self.roles and s[:1] == (batch,)]
        if not self.roles and not self.others:
            found = ", ".join(map(str, shapes.values())) or "no tensor"
            raise RlzooError(
                f"{context.name} must return tensors whose first axis is the batch, alone or in a "
                f"tuple or dict. For a batch of {batch} it returned {found}."
            )
        names = self.name(tensors, torch.Size([batch]))
        self.acts = (not logits or "logits" in names or "q" in names) and (
            not means or "mean" in names
        )
        context.note(self._explained(names))
        guessed = [key for key in positional if key in self.roles]
        if len({shapes[key] for key in guessed}) < len(guessed):
            self.doubt = (
                "Some of the module's outputs have the same shape, so their order decided what "
                f"each is: {', '.join(f'[{key}] {self.roles[key]}' for key in guessed)}. To be "
                "sure, return a dict with the keys mean, log_std or std, and value."
            )
            context.note(self.doubt)

    def name(self, tensors: Tensors, leading: torch.Size) -> Tensors:
        """The tensors under the contract's names, with the `leading` axes restored."""
        logits, means = self.layout.logits, self.layout.means
        outputs: Tensors = {}
        for key, role in self.roles.items():
            x = tensors[key]
            if role == "value":
                outputs[role] = x.reshape(leading)
            elif role in ("log_std", "std"):
                x = x.log() if role == "std" else x
                outputs["log_std"] = x.expand(math.prod(leading), means).reshape(*leading, means)
            elif role == "probs":
                outputs["logits"] = x.clamp(min=1e-30).log().reshape(*leading, logits)
            elif role == "policy":
                x = x.reshape(*leading, x.shape[-1])
                ends = {"logits": (0, logits), "mean": (logits, logits + means)}
                ends["log_std"] = (logits + means, logits + 2 * means)
                outputs |= {n: x[..., a:b] for n, (a, b) in ends.items() if a < b <= x.shape[-1]}
            else:
                outputs[role] = x.reshape(*leading, x.shape[-1])
        for number, key in enumerate(self.others):
            first = "features" if number == 0 and not self._decided() else f"output.{key}"
            taken = _is_position(key) or key.lower() in _ROLE_OF_NAME
            outputs[first if taken else key] = tensors[key].reshape(
                *leading, *tensors[key].shape[1:]
            )
        return outputs

    def _decided(self) -> bool:
        return any(role in ("policy", "probs", "q", "mean") for role in self.roles.values())

    def _explained(self, names: Tensors) -> str:
        read = f"The module's output is read as {', '.join(names)}."
        if self.acts:
            return read
        logits, means = self.layout.logits, self.layout.means
        widths = f"{logits + means} or {logits + 2 * means}" if means else logits
        return (
            f"{read} It cannot act: that needs a tensor of [batch, {widths}] for these actions, "
            "alone, in a tuple, or under a key such as logits, mean or q."
        )


def _is_position(key: str) -> bool:
    return not key or key.rpartition(".")[2].isdigit()
