"""Things in a network that are legal but probably not meant."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlzoo.analysis.graph import coverage
from rlzoo.analysis.graph.trace import Node, Trace, ancestors
from rlzoo.contract.model import Model
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.sizes import count_values

_CONVS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_LAYERS = _CONVS | {"linear", "addmm", "matmul", "mm"}
_SHAPING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("contiguous", "getitem", "clone", "to", "float", "movedim", "detach", "split", "chunk"),
}
_LINEAR = _SHAPING | {
    *("pad", "cat", "dropout", "batch_norm", "mean"),
    *(f"{kind}{n}d" for kind in ("dropout", "avg_pool", "adaptive_avg_pool") for n in (1, 2, 3)),
}
_SCALING = {"mul", "div", "truediv", "add", "sub", "rmul", "radd", "neg"}
_ACTIVATIONS = {
    *(
        "relu",
        "relu6",
        "leaky_relu",
        "prelu",
        "elu",
        "selu",
        "celu",
        "gelu",
        "silu",
        "mish",
        "tanh",
    ),
    *("sigmoid", "softmax", "softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish"),
}
# The last layer of RLlib's default CNN, at 43%, costs 32 times VisionNetwork. A padded 3x3 conv
# stays below this down to a 3x3 map.
_MUCH_PADDING = 0.4
# Scaled or standardised pixels stay far below this, and random raw ones far above.
_RAW_PIXEL = 32


@dataclass(frozen=True)
class Finding:
    code: str
    layer: str
    message: str


def find(model: Model, trace: Trace, used: set[str]) -> list[Finding]:
    """`used` names the parameters that some output depends on."""
    found = [
        *_linear_chains(trace),
        *_activation_on_logits(trace),
        *_image_findings(model, trace),
        *_padding(trace),
        *_unused(model, used),
        *_unregistered(trace),
        *_uncounted(trace),
    ]
    return list(dict.fromkeys(found))


def _finding(code: str, node: Node, text: str) -> Finding:
    return Finding(code, node.layer, f"{_name(node)} {text}")


def _name(node: Node) -> str:
    return node.layer or f"The model's own {node.name}"


def _is_layer(node: Node) -> bool:
    """A product of data with a weight, as opposed to one of two activations."""
    return node.name in _LAYERS and any(map(_is_weight, node.sources))


def _is_weight(node: Node) -> bool:
    while node.parameter is None and len(node.sources) == 1:
        node = node.sources[0]
    return node.parameter is not None


def _is_linear(node: Node) -> bool:
    data = [source for source in node.sources if not _is_weight(source)]
    return node.name in _LINEAR or (node.name in _SCALING and len(data) == 1)


def _linear_chains(trace: Trace) -> Iterator[Finding]:
    results = {
        node for name, node in (trace.outputs | trace.state_out).items() if name != "features"
    }
    # An activation whose result is thrown away separates nothing.
    live = ancestors((*trace.outputs.values(), *trace.state_out.values()))
    for node in filter(_is_layer, trace.nodes):
        # A grouped conv before a pointwise one is a deliberate factorisation.
        if node.name in _CONVS and node.call and node.call.arg(6, "groups", 1) > 1:
            continue
        following, waiting, seen = [], [node], {node}
        while waiting and not results.intersection(waiting):
            users = [
                user for step in waiting for user in step.users if user in live and user not in seen
            ]
            seen.update(users)
            following += [user for user in users if not _is_linear(user)]
            waiting = list(filter(_is_linear, users))
        if following and not waiting and all(map(_is_layer, following)):
            yield _finding(
                "linear-chain",
                node,
                f"feeds {_name(following[0])} with nothing non-linear between them, so the two "
                "can do no more than one layer. Add an activation, or remove one of them.",
            )


def _activation_on_logits(trace: Trace) -> Iterator[Finding]:
    name = "logits" if {"logits", "mean"} & trace.outputs.keys() else "q"
    node = trace.outputs.get(name)
    while node and node.sources and (_is_linear(node) or _keeps_logits(node)):
        node = node.sources[-1 if node.name == "where" else 0]
    if node and node.name in _ACTIVATIONS:
        what = "logits" if name == "logits" else "Q-values"
        yield _finding(
            "activation-on-logits",
            node,
            f"applies {node.name} to the {what}, which limits the values that they can take. "
            "End in a plain dense layer.",
        )


def _keeps_logits(node: Node) -> bool:
    """Masking, and normalising as log_softmax or torch's Categorical does."""
    normalises = node.name == "sub" and node.sources[-1].name == "logsumexp"
    return normalises or node.name in ("where", "masked_fill", "log_softmax")


def _image_findings(model: Model, trace: Trace) -> Iterator[Finding]:
    needs = coverage.needs(trace.nodes)
    for leaf in model.obs_leaves:
        name = leaf.key("obs")
        readers = list(_first_layers(trace.inputs[name]))
        for node, path in readers if holds_pixels(leaf) else ():
            assert node.call is not None
            measurable = node.call.out.is_floating_point() and not node.call.out.is_meta
            if measurable and "norm" not in node.name and _keeps_pixels(path):
                yield _finding(
                    "unscaled-pixels",
                    node,
                    f"gets {name} with values up to 255, which saturates a fresh network. Divide "
                    "by 255 first (encoder.scale), unless its weights were trained this way.",
                )
        convs = [(n, path) for n, path in readers if n.name == "conv2d" and len(leaf.shape) >= 2]
        for conv, path in convs:
            yield from _channel_axis(conv, path, leaf)
        if convs and len(convs) == len(readers):
            yield from _unread(convs, name, needs)


def _keeps_pixels(path: list[Node]) -> bool:
    """Whether the large values are still the pixels', and not those of a leaf joined to them."""
    calls = [node.call for node in path if node.call is not None and node.name != "cat"]
    return all(call.out.float().abs().max() > _RAW_PIXEL for call in calls)


def _first_layers(source: Node) -> Iterator[tuple[Node, list[Node]]]:
    """The first calls with weights or products that an input reaches, and a path to each."""
    waiting: list[tuple[Node, list[Node]]] = [(source, [])]
    seen = {source}
    while waiting:
        node, path = waiting.pop()
        for user in [user for user in dict.fromkeys(node.users) if user not in seen]:
            seen.add(user)
            if user.macs or "norm" in user.name:
                yield user, path
            else:
                waiting.append((user, [*path, user]))


def _channel_axis(conv: Node, path: list[Node], leaf: Leaf) -> Iterator[Finding]:
    assert conv.call is not None
    first = path[-1].call if path and path[-1].name == "pad" else conv.call
    assert first is not None
    channels, height, width = shape = tuple(first.arg(0, "input").shape[-3:])
    read = f"reads {leaf.key('obs')} as {channels} channels of {height}x{width}"
    square = any(a == b for a, b in itertools.pairwise(leaf.shape))
    one_is_channels = square and height != width and channels in (height, width)
    if channels > min(height, width) and (
        one_is_channels or min(height, width) <= 4 < max(height, width)
    ):
        advice = "which looks like the wrong axis. Move the channels first (encoder.layout)."
        yield _finding("channel-axis", conv, f"{read}, {advice}")
    for call in (node.call for node in path if node.name in ("view", "reshape") and node.call):
        turned = tuple(call.args[0].shape[-3:]) == (height, width, channels) != shape
        if turned and channels > 1 and tuple(call.out.shape[-3:]) == shape:
            advice = "after a reshape from channels-last, which scrambles the pixels. Use permute."
            yield _finding("channel-axis", conv, f"{read} {advice}")


def _read_by(conv: Node, path: list[Node], needs: dict[Node, coverage.Need]) -> coverage.Need:
    reader = path[-1] if path and path[-1].name == "pad" else conv
    assert reader.call is not None
    shape = reader.call.arg(0, "input").shape
    # Whatever else uses the same map, such as a pool, reads it too.
    need = needs.get(path[-2 if reader is not conv else -1]) if len(path) > 1 else None
    return need or coverage.input_need(reader, needs.get(reader), shape)


def _unread(
    convs: list[tuple[Node, list[Node]]], name: str, needs: dict[Node, coverage.Need]
) -> Iterator[Finding]:
    """What none of an image's first convs reads."""
    read = [_read_by(conv, path, needs) for conv, path in convs]
    if len({(len(rows), len(columns)) for rows, columns in read}) > 1:
        return
    rows, columns = (np.any(flags, 0) for flags in zip(*read, strict=True))
    missed = [
        f"{(~flags).sum()} of {len(flags)} {axis}"
        for flags, axis in ((rows, "rows"), (columns, "columns"))
        if not flags.all()
    ]
    if missed:
        yield _finding(
            "unread-pixels",
            convs[0][0],
            f"and the convs after it never read {' and '.join(missed)} of {name}. Pad, or choose "
            "kernels and strides that reach every pixel.",
        )


def _padding(trace: Trace) -> Iterator[Finding]:
    total = sum(node.macs or 0 for node in trace.nodes)
    for node in trace.nodes:
        if node.name == "conv2d" and (share := coverage.padding_share(node)) >= _MUCH_PADDING:
            yield _finding(
                "mostly-padding",
                node,
                f"spends {share:.0%} of its products on zero padding, and costs "
                f"{(node.macs or 0) / total:.0%} of the model's MACs. Use valid padding or a "
                "smaller kernel.",
            )


def _unused(model: Model, used: set[str]) -> Iterator[Finding]:
    counts: dict[str, dict[str, int]] = {}
    for name, parameter in model.named_parameters():
        if name not in used:
            layer, _, own = name.rpartition(".")
            counts.setdefault(layer, {})[own] = count_values(parameter)
    for layer, sizes in counts.items():
        yield Finding(
            "unused-parameters",
            layer,
            f"{layer or 'The model'} has {sum(sizes.values()):,} parameters ({', '.join(sizes)}) "
            "that no output uses. Call it in forward, or remove it.",
        )


def _unregistered(trace: Trace) -> Iterator[Finding]:
    counts: Counter[str] = Counter()
    for layer, tensor in trace.unregistered:
        counts[layer] += tensor.numel()
    for layer, count in counts.items():
        yield Finding(
            "unregistered-parameters",
            layer,
            f"{layer or 'The model'} uses {count:,} trainable values that are not among its "
            "parameters, so they are not trained, saved or counted. Make layers in __init__, keep "
            "them in an nn.ModuleList or nn.ModuleDict, and wrap a tensor in nn.Parameter last.",
        )


def _uncounted(trace: Trace) -> Iterator[Finding]:
    for node in trace.nodes:
        if node.macs is None:
            yield Finding(
                "uncounted-operation",
                node.layer,
                f"{node.layer or 'The model'} calls {node.name}, whose MACs rlzoo cannot count. "
                "The totals leave it out, so read them as a lower bound.",
            )
