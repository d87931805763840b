"""The network behind each `factory` of zoo.toml, and the notes that commands print about it."""

from collections.abc import Callable, Iterator

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.settings import Settings
from rlzoo.models.act import ACT
from rlzoo.models.alphazero import AlphaZero
from rlzoo.models.bbf import BBF
from rlzoo.models.curiosity import ICM, RND
from rlzoo.models.decision_transformer import DecisionTransformer
from rlzoo.models.diffusion import DiffusionPolicy
from rlzoo.models.dreamer import DreamerV3
from rlzoo.models.efficientzero import EfficientZero
from rlzoo.models.fql import FQL
from rlzoo.models.mappo import MAPPO
from rlzoo.models.muzero import MuZero
from rlzoo.models.policy.build import build_policy
from rlzoo.models.policy.network import Policy
from rlzoo.models.qmix import ValueFactorisation
from rlzoo.models.search import SearchModel
from rlzoo.models.tdmpc2 import TDMPC2
from rlzoo.models.zoo_model import ZooModel
from rlzoo.nn.layers.statistics import has_batch_norm

FAMILIES: dict[str, Callable[[Settings, BuildContext], ZooModel]] = {
    "policy": build_policy,
    "bbf": BBF,
    "dreamerv3": DreamerV3,
    "tdmpc2": TDMPC2,
    "decision-transformer": DecisionTransformer,
    "act": ACT,
    "alphazero": AlphaZero,
    "muzero": MuZero,
    "efficientzero": EfficientZero,
    "qmix": ValueFactorisation,
    "mappo": MAPPO,
    "diffusion-policy": DiffusionPolicy,
    "fql": FQL,
    "icm": ICM,
    "rnd": RND,
}

_BATCH_STATISTICS = (
    "In train mode, {} uses the batch's statistics. Acting uses running ones, which change only "
    "through model.update_statistics."
)


def build_family(factory: str, settings: Settings, context: BuildContext) -> ZooModel:
    model = FAMILIES[factory](settings, context)
    model.settle_stages()
    for note in _notes(model, context):
        context.note(note)
    return model


def _notes(model: ZooModel, context: BuildContext) -> Iterator[str]:
    match model:
        case Policy() if has_batch_norm(model):
            yield _BATCH_STATISTICS.format("batch renormalisation")
        case DreamerV3() if not all(box.finite for box in model.layout.boxes):
            yield "The action has no bounds, but DreamerV3's means stay within -1..1."
        case TDMPC2():
            yield (
                "It acts by its policy head. The authors plan with MPPI over imagined steps, which "
                "is an algorithm and not part of the network."
            )
            if any(key.looks_like_image for key in context.inputs):
                yield "The encoder is not the authors' for images; the other parts are theirs."
        case DecisionTransformer():
            yield (
                f"Each action reruns the last {model.window.length:,} steps (window), with the "
                "return that is still to go: target_return, less the rewards so far."
            )
        case SearchModel():
            for name, count in model.encoder.constant_planes.items():
                planes = "1 constant plane" if count == 1 else f"{count:,} constant planes"
                yield f"{name} joins the board as {planes}."
            yield (
                f"{context.name} acts by its policy head. Its authors act by a tree search over "
                "this network, which rlzoo does not run."
            )
            yield _BATCH_STATISTICS.format("a batch norm")
