"""Counting the parameters among a file's tensors, with no network to ask."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rlzoo.errors import shorten
from rlzoo.torch_tools.tensors import Inputs

#: The shape of each tensor of a module, by its name within the module.
Shapes = dict[tuple[str, ...], tuple[int, ...]]

_STATISTICS = ("running_mean", "running_var", "running_variance", "num_batches_tracked")
_RENORM = ("ra_mean", "ra_var", "steps")
# A module that holds nothing but these is a normaliser.
_MOMENTS = {"mean", "var", "variance", "std", "count", "n", "eps", "epsilon"}
_WRAPPERS = ("_orig_mod", "module")
_TARGET = {"target", "targ", "tgt"}
_ONLINE = {"online", "main", "local", "eval", "current"}
_NETWORK = {"net", "nn", "model", "module", "q", "qf", "dqn", "ddqn", "function", "func", "dict"}
# At the end of a name these say how it is stored; `state_encoder` is another matter.
_STORED = re.compile(r"(?i)(_?(state_?dicts?|dicts?|state|weights?|params|parameters|ckpt)|_sd)+$")
_LONGEST = 200
# Random network distillation calls its fixed network a target, and that is a copy of nothing.
_RANDOM, _PREDICTOR = {"rnd", "random"}, {"predictor", "predict", "prediction", "pred"}


class Count(NamedTuple):
    params: int
    #: A sentence on what was left out.
    note: str


def count_saved(
    tensors: Inputs,
    *,
    targets: Collection[str] | None = None,
    buffers: Collection[str] = (),
    copies: Collection[str] = (),
    aids: Collection[str] = (),
) -> Count:
    """Without target networks and buffers, and with tensors that are the same memory once.

    A reader that knows its library gives the modules that are `targets`, further `buffers`,
    the tensors that are `copies` of shared ones, and `aids`: modules that are neither actor nor
    critic, such as a discriminator.
    """
    targets = list(target_networks(tensors)) if targets is None else targets
    prefixes = tuple(f"{target}." for target in targets)
    online = [name for name in tensors if not f"{name}.".startswith(prefixes)]
    unlearned = {*buffers, *statistics(tensors)}
    learned = {name: tensors[name] for name in online if name not in unlearned}
    apart = {aid: [n for n in learned if f"{n}.".startswith(f"{aid}.")] for aid in aids}
    sizes = {aid: sum(learned[n].numel() for n in names) for aid, names in apart.items() if names}
    skipped = {name for names in apart.values() for name in names}
    counted = [name for name in learned if name not in skipped]
    once = (tensors[name] for name in set(counted) - set(copies))
    distinct = {(t.data_ptr(), t.shape, t.stride()): t.numel() for t in once}
    training = ", ".join(f"{aid} ({size:,})" for aid, size in sizes.items())
    left_out = {
        f"the target network{'s' * (len(targets) > 1)} {shorten(', '.join(targets), 200)}": targets,
        "running statistics and other buffers": len(learned) < len(online),
        "the repeats of shared tensors": len(distinct) < len(counted),
        f"what only serves training: {shorten(training, 200)}": sizes,
    }
    listed = "; ".join(what for what, found in left_out.items() if found)
    how = f"leaves out {listed}" if listed else "takes in every tensor that is listed"
    return Count(sum(distinct.values()), f"The parameter count {how}.")


def statistics(tensors: Inputs) -> Iterator[str]:
    """The buffers of batch norms and of the normalisers that libraries write."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        module, _, own = name.rpartition(".")
        modules[module][name] = re.sub("^(running|current)?_", "", own)
    for names in modules.values():
        kinds = set(names.values())
        if "ra_mean" in kinds:
            yield from (name for name, kind in names.items() if kind in _RENORM)
        # A mean and a std alone could be the parameters of a policy.
        is_normaliser = kinds <= _MOMENTS and "mean" in kinds and not kinds <= {"mean", "std"}
        yield from (name for name in names if is_normaliser or name.endswith(_STATISTICS))


def target_networks(tensors: Inputs) -> Iterator[str]:
    """The modules that are named as targets, and have the shapes of one that they follow."""
    waiting: list[tuple[str, Shapes]] = [
        ("", {tuple(name.split(".")): tuple(tensor.shape) for name, tensor in tensors.items()})
    ]
    for prefix, shapes in waiting:
        children: dict[str, Shapes] = defaultdict(dict)
        for (child, *rest), shape in (item for item in shapes.items() if item[0]):
            children[child][tuple(rest)] = shape
        for child, own in children.items():
            if _words(child) & _TARGET and _is_copy(child, children, shapes, prefix):
                yield prefix + child
            elif any(_words(part) & _TARGET for name in own for part in name):
                waiting.append((f"{prefix}{child}.", own))


def _is_copy(name: str, children: dict[str, Shapes], parent: Shapes, prefix: str) -> bool:
    if _words(prefix + name) & _RANDOM:
        return False
    own = children[name]
    siblings = {other: _words(other) for other in children if not _words(other) & _TARGET}
    alike = {other: words for other, words in siblings.items() if _fits(own, children[other])}
    # critic1_target follows critic1, and target_net follows online_net.
    subject = _words(name) - _TARGET - _NETWORK
    namesakes = [words for words in alike.values() if words - _ONLINE - _NETWORK == subject]
    if any(words & _PREDICTOR for words in siblings.values()):
        # It may be the predictor's, so only its very name will do.
        return any(words - _ONLINE == _words(name) - _TARGET for words in namesakes)
    if namesakes or subject:
        return bool(namesakes)
    # Its name does not say whom it follows. A single layer may match another's shape by chance.
    is_network = bool(_words(name) & _NETWORK) or any(len(inner) > 1 for inner in own)
    has_twin = any(len(children[other]) == len(own) for other in alike)
    return is_network and (has_twin or _fits(own, parent))


def _fits(copy: Shapes, original: Shapes) -> bool:
    """A copy may lack a part, and torch.compile or DataParallel may have wrapped either."""
    ours, theirs = (
        {(tuple(p for p in name if p not in _WRAPPERS), shape) for name, shape in shapes.items()}
        for shapes in (copy, original)
    )
    return ours <= theirs


def _words(name: str) -> set[str]:
    """Of snake_case or camelCase, with numbers apart, and one word for a network or its state."""
    name = _STORED.sub("_dict", name[:_LONGEST].replace("state_dict", "dict"))
    name = re.sub(
        "(?i)(target|model)s?", r"_\1_", re.sub("(?i)net(work)?s?(?![a-z])", "_net", name)
    )
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}
