"""From the calls of a traced pass to boxes: one for each closed layer, port and loose call."""

from collections import Counter
from collections.abc import Collection, Iterator

from rlzoo.analysis.counting.layers import layer_rows
from rlzoo.analysis.counting.shapes import Shapes
from rlzoo.analysis.counting.trace import Trace
from rlzoo.analysis.diagram.boxes import Box, BoxShape, Frame, Repeat, squeezed
from rlzoo.analysis.outline import OutlineRow, outline
from rlzoo.contract.model import Model
from rlzoo.custom.plain import PlainModel
from rlzoo.graph.nodes import LayerVisit, Loop, Node, ancestors
from rlzoo.torch_tools.sizes import count_values

# In an ONNX graph these read a tensor only for its size.
_SIZES = ("Shape", "Size")


class DrawnCalls:
    """The calls that are worth drawing, and the layers that each ran in."""

    def __init__(self, model: Model, trace: Trace, shapes: Shapes) -> None:
        self.trace, self.shapes = trace, shapes
        ports = trace.model.output_ports
        self.outputs = {n: x for n, x in trace.outputs.items() if n in ports} or trace.outputs
        self.acting = trace.needed_for(name for name, port in ports.items() if port.acting)
        self.acting -= _unread_in_acting(trace)
        self.sizes = {name: count_values(x) for name, x in model.counted_parameters().items()}
        costly = (node for node in trace.nodes if node.macs != 0)
        live = ancestors((*self.outputs.values(), *trace.state_out.values(), *costly))
        self.nodes = [node for node in trace.nodes if node in live]

        #: The table's rows, and the name that each has there with those of the rows above it.
        self.rows: dict[str, OutlineRow] = {}
        self.names: dict[str, str] = {}
        # The user's network is the whole picture, and no part of it.
        self.root = "module" if isinstance(model, PlainModel) else ""
        above: list[str] = []
        layers = layer_rows(model, trace, shapes, None, {})
        for row in outline(model, layers):
            above[row.level :] = ["" if row.layer.name == self.root else row.name]
            self.rows[row.layer.name] = row
            self.names[row.layer.name] = ".".join(filter(None, above))
        for layer in layers:
            parent, _, name = layer.name.rpartition(".")
            # Its parts get a frame even if they are lists, as an actor and a critic often are.
            if self.root and parent == self.root and layer.name not in self.rows:
                counts = layer.subtree_params, layer.subtree_macs
                self.rows[layer.name] = OutlineRow(layer, 0, name, "", [], *counts, False, True)
                self.names[layer.name] = name

        self.paths = {node: self._path(node, n) for n, node in enumerate(self.nodes)}
        self.members: dict[LayerVisit, list[Node]] = {}
        for node, path in self.paths.items():
            for call in path:
                self.members.setdefault(call, []).append(node)
        #: The calls that can be opened, since other layers run in them.
        self.blocks = dict.fromkeys(call for path in self.paths.values() for call in path[:-1])

    def _path(self, node: Node, number: int) -> tuple[LayerVisit, ...]:
        """Lists of layers have no row in the table, and no place here."""
        path = node.within
        if node.macs != 0 and node.layer != (path[-1][0] if path else ""):
            # No hook sees the layers in TorchScript or in a declared graph.
            path += ((node.layer, -1 - number),)
        shown = (call for call in path if call[0] in self.rows and call[0] != self.root)
        return tuple(call for call in shown if "parametrizations" not in call[0].split("."))

    def types_in(self, call: LayerVisit) -> list[str]:
        """Its own type, and then that of each innermost layer with MACs that runs in it."""
        inner = dict.fromkeys(self.paths[x][-1] for x in self.members[call] if x.macs != 0)
        return [self.rows[x[0]].type for x in (call, *(x for x in inner if x not in self.blocks))]

    def boxes(self, opened: Collection[LayerVisit]) -> list[Box]:
        trace = self.trace
        inputs = {name: self._input(name, node) for name, node in trace.inputs.items()}
        states = {name: self._state(name) for name in trace.state_in}
        owners = {trace.inputs[name]: box for name, box in inputs.items()}
        owners |= {trace.state_in[name]: box for name, box in states.items()}
        frames = {call: Frame(self.names[call[0]], self.rows[call[0]].type) for call in opened}
        loops: dict[Loop, Frame] = {}
        inner: dict[LayerVisit | Node, Box] = {}
        for node, path in self.paths.items():
            depth = next((n for n, call in enumerate(path) if call not in frames), len(path))
            key: LayerVisit | Node = path[depth] if depth < len(path) else node
            if key not in inner:
                inner[key] = self._operation(key) if isinstance(key, Node) else self._layer(key)
                inner[key].frames = _with_loop([frames[c] for c in path[:depth]], node, path, loops)
            box = owners[node] = inner[key]
            box.calls.append(node.name.lower())
            rounds = node.loop.rounds if node.loop and loops.get(node.loop) in box.frames else 1
            box.macs += (node.macs or 0) // rounds
            box.uncounted |= node.macs is None
            box.acting |= node in self.acting
            box.shape = self._shape(node)
            for source, shape in self._reads(node):
                self._connect(source, box, shape, owners)

        outputs = [self._output(name, node, owners) for name, node in self.outputs.items()]
        for name in states.keys() & trace.state_out.keys():
            self._connect(trace.state_out[name], states[name], None, owners)
        return [*inputs.values(), *states.values(), *inner.values(), *outputs]

    def _connect(self, node: Node, box: Box, shape: BoxShape, owners: dict[Node, Box]) -> None:
        """Through the nodes that stand for no call, such as a write to a part of a tensor."""
        waiting = [node]
        for node in waiting:
            if node in owners:
                if owners[node] is not box:
                    box.sources.setdefault(owners[node], shape)
            elif node.parameter is not None:
                box.weights[node.name] = self.sizes.get(node.name, 0)
            else:
                waiting += node.sources

    def _reads(self, node: Node) -> Iterator[tuple[Node, BoxShape]]:
        if node.source_shapes:
            yield from zip(node.sources, map(squeezed, node.source_shapes), strict=True)
        elif node.name not in _SIZES:
            yield from ((source, self._shape(source)) for source in node.sources)

    def _shape(self, node: Node) -> BoxShape:
        if node.call is None:
            return squeezed(self.shapes.get(node.layer)) if node.layer else None
        return None if node.call.out.is_nested else squeezed(node.call.out.shape)

    def _input(self, name: str, node: Node) -> Box:
        port = self.trace.model.input_ports.get(name)
        shape = squeezed(port.shape) if port else None
        return Box("input", name, shape=shape, acting=node in self.acting)

    def _state(self, name: str) -> Box:
        node, port = self.trace.state_in[name], self.trace.model.state_ports.get(name)
        shape = squeezed(port.shape) if port else None
        box = Box("state", name, shape=shape, acting=node in self.acting)
        # The first state may be learned.
        self._connect(node, box, None, {})
        return box

    def _output(self, name: str, node: Node, owners: dict[Node, Box]) -> Box:
        port = self.trace.model.output_ports.get(name)
        box = Box("output", name, shape=squeezed(port.shape) if port else None)
        box.acting = bool(port and port.acting)
        self._connect(node, box, self._shape(node), owners)
        return box

    def _operation(self, node: Node) -> Box:
        return Box("operation", node.name.lower())

    def _layer(self, call: LayerVisit) -> Box:
        row, name = self.rows[call[0]], self.names[call[0]]
        if call not in self.blocks:
            return Box("layer", row.type or row.layer.type, name, row.settings)
        types = Counter(self.types_in(call)[1:])
        contents = [f"{count} {kind}" for kind, count in types.items()]
        contents[:1] = [f"with {first}" for first in contents[:1]]
        return Box("block", row.type or row.layer.type, name, row.settings or contents)


def _unread_in_acting(trace: Trace) -> set[Node]:
    """The inputs that only training gives, and the calls that prepare nothing but those.

    The graph alone cannot tell: a mask may hide such an input from the action.
    """
    ports = trace.model.input_ports
    unread = {x for name, x in trace.inputs.items() if name in ports and not ports[name].acting}
    others = {*trace.inputs.values(), *trace.state_in.values()} - unread
    for node in trace.nodes:
        if node.macs != 0 or not others.isdisjoint(node.sources):
            others.add(node)
        elif not unread.isdisjoint(node.sources):
            unread.add(node)
    return unread


def _with_loop(
    frames: list[Frame], node: Node, path: tuple[LayerVisit, ...], loops: dict[Loop, Frame]
) -> tuple[Frame, ...]:
    """These frames and that of the node's loop, unless all of the loop lies in a closed box."""
    if (loop := node.loop) and (outside := sum(c in loop.within for c in path)) <= len(frames):
        repeat = Repeat(loop.rounds, side_by_side=False, same_weights=True, last="")
        frames.insert(outside, loops.setdefault(loop, Frame(repeat=repeat)))
    return tuple(frames)
