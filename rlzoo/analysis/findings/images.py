"""How a network reads its images."""

from collections.abc import Iterator

import numpy as np

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings import coverage
from rlzoo.analysis.findings.finding import Fault, fault_at
from rlzoo.contract.ports import with_role
from rlzoo.graph.nodes import Node
from rlzoo.spaces.images import RAW_PIXEL, holds_pixels
from rlzoo.spaces.leaves import Leaf

#: A call with products or a norm that an input reaches first, and the calls on the way to it.
Reader = tuple[Node, list[Node]]

# The last layer of RLlib's default CNN, at 43%, costs 32 times VisionNetwork. A padded 3x3 conv
# stays below this down to a 3x3 map.
_MUCH_PADDING = 0.4
_MOST_COLOURS = 4


def unscaled_pixels(costs: Costs) -> Iterator[Fault]:
    for name, leaf, readers in _observations(costs):
        for node, path in readers if not costs.on_meta and holds_pixels(leaf) else ():
            in_floats = node.call is not None and node.call.out.is_floating_point()
            if in_floats and "norm" not in node.name and _keeps_pixels(path):
                yield fault_at(
                    node,
                    f"gets {name} with values up to 255, which saturates a fresh network. Divide "
                    "by 255 first (encoder.scale), unless its weights were trained this way.",
                )


def mistaken_channel_axis(costs: Costs) -> Iterator[Fault]:
    for name, leaf, readers in _observations(costs):
        for conv, path in _convs(leaf, readers):
            channels, height, width = shape = _map_read_by(_with_padding(conv, path))[-3:]
            read = f"reads {name} as {channels} channels of {height}x{width}"
            if _other_end_is_channels(leaf.shape, channels, height, width):
                advice = "Move the channels first (encoder.layout)."
                yield fault_at(conv, f"{read}, which looks like the wrong axis. {advice}")
            if channels > 1 and any(_scrambles(node, shape) for node in path):
                cause = "after a reshape from channels-last, which scrambles the pixels"
                yield fault_at(conv, f"{read} {cause}. Use permute.")


def unread_pixels(costs: Costs) -> Iterator[Fault]:
    needs = coverage.needs(costs.trace.nodes)
    for name, leaf, readers in _observations(costs):
        read = [_pixels_read(conv, path, needs) for conv, path in _convs(leaf, readers)]
        sizes = {(len(rows), len(columns)) for rows, columns in read}
        if len(read) < len(readers) or len(sizes) != 1:
            continue
        rows, columns = (np.any(flags, 0) for flags in zip(*read, strict=True))
        missed = [
            f"{(~flags).sum()} of {len(flags)} {axis}"
            for flags, axis in ((rows, "rows"), (columns, "columns"))
            if not flags.all()
        ]
        if missed:
            yield fault_at(
                readers[0][0],
                f"and the convs after it never read {' and '.join(missed)} of {name}. Pad, or "
                "choose kernels and strides that reach every pixel.",
            )


def mostly_padding(costs: Costs) -> Iterator[Fault]:
    for node in costs.trace.nodes:
        if node.name == "conv2d" and (share := coverage.padding_share(node)) >= _MUCH_PADDING:
            yield fault_at(
                node,
                f"spends {share:.0%} of its products on zero padding, and costs "
                f"{(node.macs or 0) / costs.macs.total:.0%} of the model's MACs. Use valid padding "
                "or a smaller kernel.",
            )


def _observations(costs: Costs) -> Iterator[tuple[str, Leaf, list[Reader]]]:
    for port in with_role(costs.model.input_ports, "obs"):
        if port.leaf:
            yield port.name, port.leaf, list(_readers(costs.trace.inputs[port.name]))


def _readers(source: Node) -> Iterator[Reader]:
    waiting: list[Reader] = [(source, [])]
    seen = {source}
    while waiting:
        node, path = waiting.pop()
        for user in [user for user in dict.fromkeys(node.users) if user not in seen]:
            seen.add(user)
            if user.macs != 0 or "norm" in user.name:
                yield user, path
            else:
                waiting.append((user, [*path, user]))


def _convs(leaf: Leaf, readers: list[Reader]) -> list[Reader]:
    return [(node, path) for node, path in readers if node.name == "conv2d" and len(leaf.shape) > 1]


def _with_padding(conv: Node, path: list[Node]) -> Node:
    """The conv, or the padding layer that it begins with."""
    return path[-1] if path and path[-1].name == "pad" else conv


def _map_read_by(node: Node) -> tuple[int, ...]:
    assert node.call is not None
    return tuple(node.call.arg(0, "input").shape)


def _keeps_pixels(path: list[Node]) -> bool:
    """Whether the large values are still the pixels', and not those of a leaf joined to them."""
    calls = [node.call for node in path if node.call is not None and node.name != "cat"]
    return all(call.out.float().abs().max() > RAW_PIXEL for call in calls)


def _other_end_is_channels(given: tuple[int, ...], channels: int, height: int, width: int) -> bool:
    """Whether an observation of this shape makes a likelier picture when read the other way round.

    Channels lie at one end, so a thin axis in the middle, as in 3x1x360, is no sign of a mistake.
    """
    if given[-3:] == (channels, height, width):
        end, middle = width, height
    elif given[-3:] == (height, width, channels):
        end, middle = height, width
    else:
        end, middle = sorted((height, width))
    if len(given) < 3 or end >= channels or end == middle:
        return False
    if channels == middle:
        return True
    if end > _MOST_COLOURS or channels <= _MOST_COLOURS:
        return False
    # Many scans side by side also have a thin end. But they are long, and have no colours.
    like_a_picture = middle <= 4 * channels or (end >= 3 and channels >= 16)
    return like_a_picture if middle > _MOST_COLOURS else channels >= 16 * max(middle, end)


def _scrambles(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether it reshapes [height, width, channels] to this shape, which has its channels first."""
    if node.name not in ("view", "reshape") or node.call is None:
        return False
    turned = (*shape[1:], shape[0])
    return _map_read_by(node)[-3:] == turned != shape == tuple(node.call.out.shape[-3:])


def _pixels_read(
    conv: Node, path: list[Node], needs: dict[Node, coverage.PixelsNeeded]
) -> coverage.PixelsNeeded:
    first = _with_padding(conv, path)
    # Whatever else uses the same map, such as a pool, reads it too.
    need = needs.get(path[-1 if first is conv else -2]) if len(path) > 1 else None
    return need or coverage.input_need(first, needs.get(first), _map_read_by(first))
