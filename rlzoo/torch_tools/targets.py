"""Finding target networks by their names and shapes, in a module or in a state dict."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor, nn

from rlzoo import vocabulary
from rlzoo.vocabulary import COPY, ONLINE, STORED, TARGET, WRAPPERS, meaning, says, words

#: The shape of each tensor of a module, by its name within the module.
_TensorShapes = dict[tuple[str, ...], tuple[int, ...]]

# Words that say that something is a network, and not which one.
_ANY_NETWORK = vocabulary.NETWORK | vocabulary.ACTION_VALUE | meaning("dqn ddqn function func dict")
# Random network distillation calls its fixed network a target, and that is a copy of nothing.
_RANDOM, _PREDICTOR = meaning("rnd random"), meaning("predictor predict prediction pred")


def target_networks(tensors: Mapping[str, Tensor]) -> dict[str, str | None]:
    """The modules that are named as copies, and have the shapes of the module that they follow.

    Returns the dotted name of each, with that of its original. The original is None for a target
    that lies inside the network that it copies.
    """
    found: dict[str, str | None] = {}
    everything = {tuple(name.split(".")): _shape(x) for name, x in tensors.items()}
    waiting: list[tuple[str, _TensorShapes]] = [("", everything)]
    for prefix, shapes in waiting:
        children: dict[str, _TensorShapes] = defaultdict(dict)
        for (child, *rest), shape in (item for item in shapes.items() if item[0]):
            children[child][tuple(rest)] = shape
        for child, own in children.items():
            may_be_copy = says(child, COPY) and not says(prefix + child, _RANDOM)
            if may_be_copy and (original := _original(child, children, shapes)) is not None:
                found[prefix + child] = prefix + original if original else None
            elif any(says(part, COPY) for name in own for part in name):
                waiting.append((f"{prefix}{child}.", own))
    return found


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """A lazy layer that was never called has no shape yet."""
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _original(name: str, children: dict[str, _TensorShapes], parent: _TensorShapes) -> str | None:
    """The sibling that this module copies; "" if it copies its parent, and None if nothing."""
    own, said = children[name], _words(name) - COPY
    siblings = {other: _words(other) for other in children if not says(other, COPY)}
    alike = [other for other in siblings if _fits(own, children[other])]
    if any(says(other, _PREDICTOR) for other in siblings):
        # It may be the predictor's, so only its very name will do.
        return next((other for other in alike if siblings[other] - ONLINE == said), None)
    # critic1_target follows critic1, and target_net follows online_net.
    subject = said - _ANY_NETWORK
    namesakes = [other for other in alike if siblings[other] - ONLINE - _ANY_NETWORK == subject]
    if namesakes or subject:
        same_words = [other for other in namesakes if siblings[other] - ONLINE == said]
        return next(iter(same_words + namesakes), None)
    # Its name does not say whom it follows. A single layer may match another's shape by chance.
    is_network = bool(said) or (says(name, TARGET) and any(len(inner) > 1 for inner in own))
    if not is_network:
        return None
    twins = [other for other in alike if len(children[other]) == len(own)]
    if twins:
        return twins[0]
    return "" if _fits(own, parent) else None


def _words(name: str) -> set[str]:
    """Its words, with one word for all that say "network", and one for all that say "saved"."""
    found = ["net" if word in vocabulary.NETWORK else word for word in words(name)]
    # Only at the end do these say how it is stored: `state_encoder` is another matter.
    stored = set()
    while found and found[-1] in STORED:
        found.pop()
        stored = {"dict"}
    return {"dict" if word == "statedict" else word for word in found} | stored


def _fits(copy: _TensorShapes, original: _TensorShapes) -> bool:
    """A copy may lack a part, and torch.compile or DataParallel may have wrapped either."""
    ours, theirs = (
        {(tuple(p for p in name if p not in WRAPPERS), shape) for name, shape in shapes.items()}
        for shapes in (copy, original)
    )
    return ours <= theirs
