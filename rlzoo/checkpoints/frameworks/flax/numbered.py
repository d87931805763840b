"""The layers of one compact module, which Flax numbers in the order in which they were made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.flax import modules
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import NATURE, atari_frames, with_strides
from rlzoo.errors import RebuildError, choose

GRU = "ScannedRNN_0.GRUCell_0"
_NORM_AFTER = "encoder.norm_after"


@dataclass
class Sides:
    """Each list runs from the observation to the outputs."""

    actor: list[SavedLayer]
    critic: list[SavedLayer] = field(default_factory=list)
    log_std: Tensor | None = None
    #: Whether the actor's last layer gives means, and then log-stds.
    doubled: bool = False


def sides_of(weights: LayerReader, answers: Answers) -> Sides:
    """Take all the tensors of a module that is one chain, or an actor's and a critic's."""
    convs = weights.layers(*modules.numbered(weights, "Conv"))
    dense = [weights.dense(name) for name in modules.numbered(weights, "Dense")]
    norms = [modules.layer_norm(weights, name) for name in modules.numbered(weights, "LayerNorm")]
    core = modules.gru(weights, GRU) if weights.has(GRU) else None
    log_std = next(iter(weights.take("log_std")), None)
    weights.require_empty()
    cut = _end_of_first_chain(dense)
    if norms:
        dense = _with_norms(dense, cut, norms, answers)
    first, second = dense[:cut], dense[cut:]
    if second and _shapes(second) == _shapes(first[-1:]) and first[-1].outputs > 1:
        sides = Sides([*first[:-1], stacked(first[-1], second[0])], doubled=True)
    else:
        sides = _actor_and_critic(first, second, answers)
    sides.log_std = log_std
    if core:
        has_one_embedding = len(first) - len(second) == 1 if second else len(first) <= 3
        if convs or not has_one_embedding:
            raise RebuildError("it does not show which of its layers come before its GRU")
        # torch's GRU has two more bias vectors, which are zero here.
        embedding = replace(dense[0], folded=-2 * core.outputs)
        for side in filter(None, (sides.actor, sides.critic)):
            side[:1] = [embedding, core]
    for side in filter(None, (sides.actor, sides.critic)):
        side[:] = with_nature_strides([*convs, *side])
    return sides


def with_nature_strides(layers: list[SavedLayer]) -> list[SavedLayer]:
    """Flax pads unless it is told not to, so the dense layer must fit the unpadded convs too."""
    strided = with_strides(layers, NATURE)
    return strided if isinstance(layers[0], Conv) and atari_frames(strided) else layers


def _shapes(layers: Sequence[Dense]) -> list[tuple[int, int]]:
    return [(layer.inputs, layer.outputs) for layer in layers]


def _mirrors(first: Sequence[Dense], second: Sequence[Dense]) -> bool:
    """Whether the second is as the end of the first, but for the width of its outputs."""
    return [x.inputs for x in first[-len(second) :]] == [x.inputs for x in second]


def _end_of_first_chain(layers: list[Dense]) -> int:
    breaks = [n for n in range(1, len(layers)) if layers[n].inputs != layers[n - 1].outputs]
    if len(breaks) > 1:
        raise RebuildError("its dense layers form more than two chains")
    # With as many actions as observations, the critic seems to go on from the actor.
    half = len(layers) // 2
    is_twin = len(layers) == 2 * half > 2 and _mirrors(layers[:half], layers[half:])
    if not breaks and is_twin and layers[-1].outputs == 1 and layers[0].inputs != layers[1].inputs:
        return half
    return breaks[0] if breaks else len(layers)


def _with_norms(
    layers: list[Dense], cut: int, norms: list[tuple[Tensor, Tensor]], answers: Answers
) -> list[Dense]:
    hidden = [n for n in range(len(layers) - 1) if n != cut - 1]
    if [layers[n].outputs for n in hidden] != [len(weight) for weight, _ in norms]:
        raise RebuildError("it does not show where its layer norms run")
    about = "whether its norms come after the activation, or before it"
    given = str(answers.setting(_NORM_AFTER, about, False, True))
    is_after = choose(_NORM_AFTER, given, ("true", "false")) == "true"
    normed = list(layers)
    for n, norm in zip(hidden, norms, strict=True):
        normed[n] = replace(layers[n], norm=norm, norm_after=is_after, norm_eps=modules.NORM_EPS)
    return normed


def _actor_and_critic(first: list[Dense], second: list[Dense], answers: Answers) -> Sides:
    """The first chain starts at the observation. The second may branch off from it."""
    if not second:
        return Sides([*first])
    if first[-1].outputs > 1 and second[-1].outputs > 1:
        raise RebuildError("it has two chains of layers, and neither ends in one value")
    places = [n for n, layer in enumerate(first) if layer.inputs == second[0].inputs]
    if _mirrors(first, second):
        places = [len(first) - len(second)]
    branch = [*first[: places[0]], *second] if len(places) == 1 else []
    if second[-1].outputs == 1:
        if not branch:
            answers.notes.append("The critic is left out, since it does not show what it reads.")
        return Sides([*first], [*branch])
    if not branch:
        raise RebuildError("it does not show which layer its policy reads")
    return Sides([*branch], [*first])
