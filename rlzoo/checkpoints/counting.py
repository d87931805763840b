"""Counting the parameters among a file's tensors, with no network to ask."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rlzoo.checkpoints.containers.reparametrised import helper_buffers
from rlzoo.errors import shorten
from rlzoo.torch_tools.tensors import Inputs

#: The shape of each tensor of a module, by its name within the module.
_ModuleShapes = dict[tuple[str, ...], tuple[int, ...]]

_STATISTICS = ("running_mean", "running_var", "running_variance", "num_batches_tracked")
_RENORM = ("ra_mean", "ra_var", "steps")
# A module that holds nothing but these is a normaliser.
_MOMENTS = {"mean", "var", "variance", "std", "count", "n", "eps", "epsilon"}
_WRAPPERS = ("_orig_mod", "module")
# So is one that holds these, if its name says so.
_RANGES = {"min", "max", "q01", "q10", "q90", "q99"}
_NORMALISER = re.compile(r"(?i)normali[sz]|(?<![a-z])(norm|rms|scaler|stats|statistics)(?![a-z])")
_LOOSE_MOMENT = re.compile(r"(obs|observation|state|input)s?_(mean|std|var)")
#: What the names of a network's slow copies say.
TARGET = {"target", "targ", "tgt"}
_COPY = {*TARGET, "old"}
_ONLINE = {"online", "main", "local", "eval", "current"}
_NETWORK = {"net", "nn", "model", "module", "q", "qf", "dqn", "ddqn", "function", "func", "dict"}
# At the end of a name these say how it is stored; `state_encoder` is another matter.
_STORED = re.compile(r"(?i)(_?(state_?dicts?|dicts?|state|weights?|params|parameters|ckpt)|_sd)+$")
_LONGEST = 200
# Random network distillation calls its fixed network a target, and that is a copy of nothing.
_RANDOM, _PREDICTOR = {"rnd", "random"}, {"predictor", "predict", "prediction", "pred"}


class ParameterCount(NamedTuple):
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
) -> ParameterCount:
    """Without target networks and buffers, and with tensors that are the same memory once.

    A reader that knows its library gives the modules that are `targets`, further `buffers`,
    the tensors that are `copies` of shared ones, and `aids`: modules that are neither actor nor
    critic, such as a discriminator.
    """
    targets = list(target_networks(tensors)) if targets is None else targets
    prefixes = tuple(f"{target}." for target in targets)
    online = [name for name in tensors if not f"{name}.".startswith(prefixes)]
    unlearned = {*buffers, *statistics(tensors), *helper_buffers(tensors)}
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
    return ParameterCount(sum(distinct.values()), f"The parameter count {how}.")


def statistics(tensors: Inputs) -> Iterator[str]:
    """The buffers of batch norms and of the normalisers that libraries write."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        module, _, own = name.rpartition(".")
        modules[module][name] = re.sub("^(running|current)?_", "", own)
    for module, names in modules.items():
        kinds = set(names.values())
        if "ra_mean" in kinds:
            yield from (name for name, kind in names.items() if kind in _RENORM)
        # A mean and a std alone could be the parameters of a policy.
        is_normaliser = kinds <= _MOMENTS and "mean" in kinds and not kinds <= {"mean", "std"}
        is_named = kinds <= _MOMENTS | _RANGES and _NORMALISER.search(module)
        for name, kind in names.items():
            is_statistic = name.endswith(_STATISTICS) or _LOOSE_MOMENT.fullmatch(kind)
            if is_normaliser or is_named or is_statistic:
                yield name


def target_networks(tensors: Inputs) -> Iterator[str]:
    """The modules that are named as targets, and have the shapes of one that they follow."""
    waiting: list[tuple[str, _ModuleShapes]] = [
        ("", {tuple(name.split(".")): tuple(tensor.shape) for name, tensor in tensors.items()})
    ]
    for prefix, shapes in waiting:
        children: dict[str, _ModuleShapes] = defaultdict(dict)
        for (child, *rest), shape in (item for item in shapes.items() if item[0]):
            children[child][tuple(rest)] = shape
        for child, own in children.items():
            if words(child) & _COPY and _is_copy(child, children, shapes, prefix):
                yield prefix + child
            elif any(words(part) & _COPY for name in own for part in name):
                waiting.append((f"{prefix}{child}.", own))


def _is_copy(
    name: str, children: dict[str, _ModuleShapes], parent: _ModuleShapes, prefix: str
) -> bool:
    if words(prefix + name) & _RANDOM:
        return False
    own = children[name]
    siblings = {other: words(other) for other in children if not words(other) & _COPY}
    alike = {other: said for other, said in siblings.items() if _fits(own, children[other])}
    # critic1_target follows critic1, and target_net follows online_net.
    subject = words(name) - _COPY - _NETWORK
    namesakes = [said for said in alike.values() if said - _ONLINE - _NETWORK == subject]
    if any(said & _PREDICTOR for said in siblings.values()):
        # It may be the predictor's, so only its very name will do.
        return any(said - _ONLINE == words(name) - _COPY for said in namesakes)
    if namesakes or subject:
        return bool(namesakes)
    # Its name does not say whom it follows. A single layer may match another's shape by chance.
    is_network = bool(words(name) & _NETWORK) or any(len(inner) > 1 for inner in own)
    has_twin = any(len(children[other]) == len(own) for other in alike)
    return is_network and (has_twin or _fits(own, parent))


def _fits(copy: _ModuleShapes, original: _ModuleShapes) -> bool:
    """A copy may lack a part, and torch.compile or DataParallel may have wrapped either."""
    ours, theirs = (
        {(tuple(p for p in name if p not in _WRAPPERS), shape) for name, shape in shapes.items()}
        for shapes in (copy, original)
    )
    return ours <= theirs


def words(name: str) -> set[str]:
    """Of snake_case or camelCase, with numbers apart, and one word for a network or its state."""
    name = _STORED.sub("_dict", name[:_LONGEST].replace("state_dict", "dict"))
    name = re.sub("(?i)net(work)?s?(?![a-z])", "_net", name)
    # People write targetnet and qtarget, but retarget and targeted are other words.
    name = re.sub("(?i)(?<!re)(target|model)(?!ed|ing)s?", r"_\1_", name)
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}
