"""What the names of a constructor's arguments usually mean, and a script's own defaults."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

_COUNT = "(n|num|nb|number|numberof|dim|d|size)"
_SIZE = "(dim|dims|dimension|dimensions|size|n|num|count|len)"
_ACTION = "(a|ac|act|acts|action|actions)"
# Where two names could both be the observation, as obs_dim and state_dim, the earlier one is.
_SIDES = (
    ("obs", "(o|ob|obs|observation|observations)"),
    ("obs", "(s|state|states)"),
    ("obs", "(in|inp|input|inputs)"),
    ("act", f"{_ACTION}|discreteactions"),
    ("act", "(out|output|outputs)"),
)
_FORMS = {
    "size": f"{_COUNT}(@)|(@)(space)?{_SIZE}|(@)features",
    "shape": "(@)(space)?shape|shape(@)",
    "space": "(single)?(@)(space|spaces|spec)?",
}
_OTHERS = {
    "obs size": "(n|num)(features|(actor|critic)obs)",
    "obs shape": "(img|image|frame)shape",
    "channels": "(n|num)?(in|input|img|image|obs)(channels?|ch|chans|c)|historylength|channelsin",
    "channels?": "(n|num)?(channels?|frames)|c|framestack|(n|num)stack|stackedframes",
    "height": "h|(screen|img|image|input|obs)height|(screen|img|image|frame)size",
    "width": "w|(screen|img|image|input|obs)width",
    "high": f"max{_ACTION}|{_ACTION}(max|high|limit|lim|bound|bounds|range|upperbound)|high",
    "low": f"min{_ACTION}|{_ACTION}(min|low|lowerbound)|low",
    "scale": f"{_ACTION}scale",
    "centre": f"{_ACTION}bias",
    "continuous": "(has|is|if|use)?continuous(actions?(space)?)?|(is)?actions?continuous",
    "discrete": "(has|is|if|use)?discrete(action|actionspace)?|(is)?actions?discrete",
    "device": "device|dvc|dev",
    "cuda": "(use|is)?(cuda|gpu)",
    "env": "(vec|v|train|gym)?(env|envs|environment)",
    "settings": "(all|model|net|agent)?(args|cfg|config)|opts?|conf|configs|configuration"
    "|h?params|hps?|hyperparam(s|eters)|settings|options|flags",
}
# Values that only training reads, by the words of a name.
_HARMLESS: dict[str, Any] = {
    r"use_(tb|wandb|tensorboard|grad_clip|lr_decay|adv_norm)|set_adam_eps|verbose": False,
    r"(\w+_)?seed": 0,
    r"(\w+_)?(lr|learning_rate)(_[a-z]+)?": 1e-3,
    r"gamma|discount(_factor)?|(gae_)?(lambda_?|lamda|lambd|lam|lmbda)": 0.99,
    r"(\w+_)?tau|polyak": 0.005,
    r"(\w+_)?betas": (0.9, 0.999),
    r"(adam|optim)_eps": 1e-8,
    r"weight_decay|l2_reg|(entropy|ent|value|value_loss|vf)_coeff?(_decay)?": 0.0,
    r"eps_clip|clip_(param|rate|range|ratio|coef)|(max_)?grad_(norm|clip)|norm_clip": 0.2,
    r"(\w+_)?(batch_size|epochs?)|(replay_)?buffer_(size|capacity)|max_train_steps|num_envs": 1,
    r"\w*update_(freq|frequency|interval|every|every_steps)": 1,
    r"replay_buffer|logger|writer": None,
}
_SETTINGS_CLASS = re.compile(r"\w*(Args|Arguments|Config|Cfg|Hyperparameters|HParams)")


def meaning(name: str) -> str | None:
    """Such as "obs size", "act space", "high" or "settings"; None for a name that says nothing."""
    return _ranked(name)[0]


def outranked(name: str, others: Collection[str], *, optional: bool = False) -> bool:
    """Whether, beside these other names, the name more likely means something else."""
    meant, rank = _ranked(name)
    if name.lower() == "h":
        return "w" not in map(str.lower, others)
    side = "obs" if meant == "channels?" else (meant or "").partition(" ")[0]
    vague = meant == "channels?" or name in ("a", "act", "s", "o")
    for other, better in (_ranked(other) for other in others if other != name):
        same_side = side in ("obs", "act") and (other or "").startswith(side)
        if same_side and (vague or ((other == meant or optional) and better < rank)):
            return True
    return False


@lru_cache(1024)
def _ranked(name: str) -> tuple[str | None, int]:
    word = name.lower().replace("_", "")
    if word in ("sizes", "dims", "nums", "numbers"):
        return None, 0
    for rank, (side, words) in enumerate(_SIDES):
        for form, pattern in _FORMS.items():
            if re.fullmatch(pattern.replace("@", words), word):
                return f"{side} {form}", rank
    found = (meant for meant, pattern in _OTHERS.items() if re.fullmatch(pattern, word))
    return next(found, None), len(_SIDES)


def harmless(name: str) -> list[Any]:
    """A list with one value if the name cannot change a network, and otherwise empty."""
    return [value for pattern, value in _HARMLESS.items() if re.fullmatch(pattern, name.lower())][
        :1
    ]


def script_defaults(tree: ast.Module) -> dict[str, Any]:
    """The literal defaults of a script's argument parser, or of its class of settings."""
    found: dict[str, list[Any]] = {}
    for node in ast.walk(tree):
        for name, default in _declared(node):
            with suppress(ValueError, TypeError):
                found.setdefault(name, []).append(ast.literal_eval(default))
    # Two parsers that disagree leave the choice to the user.
    return {
        name: all_[0] for name, all_ in found.items() if all_ and all_.count(all_[0]) == len(all_)
    }


def _declared(node: ast.AST) -> list[tuple[str, ast.expr]]:
    if isinstance(node, ast.ClassDef) and _SETTINGS_CLASS.fullmatch(node.name):
        return [
            (
                ast.unparse(part.targets[0] if isinstance(part, ast.Assign) else part.target),
                part.value,
            )
            for part in node.body
            if isinstance(part, ast.Assign | ast.AnnAssign) and part.value
        ]
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") != "add_argument":
        return []
    named = {keyword.arg: keyword.value for keyword in node.keywords}
    flags = [str(flag.value) for flag in node.args if isinstance(flag, ast.Constant)]
    flags.sort(key=lambda flag: not flag.startswith("--"))
    switch = {"store_true": False, "store_false": True}.get(
        getattr(named.get("action"), "value", "")
    )
    default = named.get("default", None if switch is None else ast.Constant(switch))
    if not flags or default is None:
        return []
    # argparse passes a default that is text through the argument's type.
    if isinstance(text := getattr(default, "value", None), str) and "type" in named:
        try:
            default = ast.Constant(
                {"int": int, "float": float, "str": str}[ast.unparse(named["type"])](text)
            )
        except (KeyError, ValueError):
            return []
    name = getattr(named.get("dest"), "value", flags[0].lstrip("-").replace("-", "_"))
    return [(name, default)]
