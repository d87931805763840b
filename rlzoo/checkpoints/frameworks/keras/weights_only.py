"""A file of `save_weights`. It has the layers' names, which mostly show their classes."""

import re
from dataclasses import replace
from itertools import pairwise

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.bare.blocks import Block, in_running_order, runs_in_a_row
from rlzoo.checkpoints.frameworks.flax.modules import respell_activation
from rlzoo.checkpoints.frameworks.keras.models import confirm_dueling, dueling_network
from rlzoo.checkpoints.frameworks.keras.weights import LayerWeights, layer_of
from rlzoo.checkpoints.policy.layers import Conv, Dense, SavedLayer
from rlzoo.checkpoints.policy.network import RAW_MEAN, Network, SavedTower
from rlzoo.checkpoints.policy.observations import image_layout, is_given_pixels, pixel_scale
from rlzoo.checkpoints.policy.outputs import MEAN_ACTIVATION, with_unknown_outputs
from rlzoo.errors import RebuildError, shorten
from rlzoo.questions import Question

# The names that Keras gives layers without weights, unless the user gives others.
_IDLE = ".*input.*|flatten|.*dropout.*|gaussian_noise|permute|activation|(leaky_)?re_lu|elu|softmax"
_POOLING = "max_pooling2d"
_SCALING = r"tf\.math\.multiply|tf_op_layer_[Mm]ul"
_JOINING = "lambda|add|subtract|tf[._].*"
_WAY_OUT = "Save the whole model, with model.save"


def weights_network(weights: LayerWeights, keeps_order: bool, answers: Answers) -> Network:
    if not keeps_order:
        weights = _by_number(weights)
    names = list(weights)
    blocks = [Block(name, [layer_of(name, weights[name])]) for name in names if weights[name]]
    others = [name for name in names if not weights[name] and not _is(f"{_IDLE}|{_POOLING}", name)]
    if value := _value_layer(blocks):
        blocks.remove(value)
    if not keeps_order:
        convs = [block for block in blocks if isinstance(block.layers[0], Conv)]
        dense = [block for block in blocks if block not in convs]
        blocks = [*in_running_order(convs, False), *in_running_order(dense, False)]
    if not runs_in_a_row(blocks):
        raise RebuildError(f"its weights do not show how its layers are joined. {_WAY_OUT}")
    layers: list[SavedLayer] = [block.layers[0] for block in blocks]
    if any(_is(_POOLING, name) for name in names):
        layers = _with_pools(blocks, names, keeps_order, answers)
    after = names[names.index(blocks[-1].name) :] if keeps_order else names
    allowed = _JOINING if value else _SCALING
    if unknown := [name for name in others if name not in after or not _is(allowed, name)]:
        raise RebuildError(
            f"its weights do not show what its layer {shorten(unknown[0])} does. {_WAY_OUT}"
        )
    value_layers = [*layers[:-1], *value.layers] if value else []
    if value and others:
        confirm_dueling(answers)
        network = dueling_network(layers, value_layers, answers)
    elif others:
        network = _scaled(layers, others[0], answers)
    else:
        network = with_unknown_outputs(layers, answers, scores="stochastic" if value else "q")
        network.critics, network.options["critic.kind"] = [value_layers] if value else [], "value"
    _use_own_slopes(network, names, answers)
    if isinstance(layers[0], Conv):
        _read_images(network, any(_is("permute", name) for name in names), answers)
    if isinstance(layers[0], Conv) or is_given_pixels(answers):
        network.options["encoder.scale"] = pixel_scale(answers)
    return network


def _is(kinds: str, name: str) -> bool:
    return bool(re.fullmatch(rf"(layers/)?({kinds})(_\d+)?", name))


def _by_number(weights: LayerWeights) -> LayerWeights:
    """Sorted, with a 0 for the first of each class, which Keras 3 gives no number."""
    numbered = {
        f"{name}_0" if re.fullmatch(r"layers/.*\D", name) else name: own
        for name, own in weights.items()
    }
    order = sorted(numbered, key=lambda name: (re.sub(r"\d+", "", name), len(name), name))
    return {name: numbered[name] for name in order}


def _value_layer(blocks: list[Block]) -> Block | None:
    """One of the last two layers, if it gives one value from what the other reads."""
    heads = [x for block in blocks[-2:] for x in block.layers if isinstance(x, Dense)]
    if len(heads) < 2 or heads[0].inputs != heads[1].inputs or runs_in_a_row(blocks[-2:]):
        return None
    values = [block for block, head in zip(blocks[-2:], heads, strict=True) if head.outputs == 1]
    hidden = [block.layers[0].weight.shape for block in blocks[-4:-2]]
    if len(values) != 1 or (len(hidden) == 2 and hidden[0] == hidden[1]):
        raise RebuildError(f"its weights do not show how its two outputs branch off. {_WAY_OUT}")
    return values[0]


def _with_pools(
    blocks: list[Block], names: list[str], is_ordered: bool, answers: Answers
) -> list[SavedLayer]:
    """The usual 2x2 pooling stands in for the answer, after the convs that the names show."""
    convs = [block.name for block in blocks if isinstance(block.layers[0], Conv)]
    listed = [name for name in names if name in convs or _is(_POOLING, name)]
    followed = [name for name, after in pairwise(listed) if after not in convs]
    pooled = followed if is_ordered else convs[: len(listed) - len(convs)]
    if not convs or len(set(pooled) & set(convs)) < len(listed) - len(convs):
        raise RebuildError("one of its max poolings follows no conv")
    pools = [[2, 2, 0] if name in pooled else [] for name in convs]
    if "encoder.pools" not in answers.options:
        about = "[kernel, stride, padding] of the max pooling after each conv"
        answers.ask(Question(about, "encoder.pools", (pools,), shapes=True))
    rows, layers = iter(pools), (block.layers[0] for block in blocks)
    return [replace(x, pool=tuple(next(rows))) if isinstance(x, Conv) else x for x in layers]


def _scaled(layers: list[SavedLayer], product: str, answers: Answers) -> Network:
    """An actor that ends in a product, as that of Keras's own example of DDPG does."""
    last = answers.setting(MEAN_ACTIVATION, "what follows its last layer", "tanh", "none")
    options = RAW_MEAN | {MEAN_ACTIVATION: last}
    if "head.mean_scale" not in answers.options:
        about = f"the factor of its {shorten(product)}, which is often the bound of its actions"
        answers.ask(Question(about, "head.mean_scale", ("FACTOR",)))
    return Network(layers, answers.box(SavedTower.of(layers).last.outputs), options=options)


def _use_own_slopes(network: Network, names: list[str], answers: Answers) -> None:
    """Keras's leaky ReLU has the slope 0.3 as a layer and 0.2 as a function; torch's has 0.01."""
    is_layer = any(_is("leaky_re_lu", name) for name in names)
    leaky = f"leakyrelu({0.3 if is_layer else 0.2})"
    respell_activation(answers, "leakyrelu", leaky)
    if is_layer:
        network.usual_activation = leaky


def _read_images(network: Network, is_permuted: bool, answers: Answers) -> None:
    layout = image_layout(SavedTower.of(network.actor), answers, "chw" if is_permuted else "hwc")
    about = "the order in which its last map is flattened"
    known = "hwc" if is_permuted or layout == "hwc" else None
    network.options["encoder.layout"] = layout
    network.options["encoder.flatten"] = answers.setting(
        "encoder.flatten", about, "chw", "hwc", found=known
    )
