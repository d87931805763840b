"""A user's method as a graph that takes any batch, for export.

Code that takes one observation at a time, calls len(x), or goes through NumPy cannot be exported
with a free batch axis. It can for a batch of one, and then each operation can be given the axis.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx, nn

from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.calling.reading import Reading
from rlzoo.errors import RlzooError
from rlzoo.graph.calls import operands
from rlzoo.graph.operations import RESHAPES
from rlzoo.torch_tools.private import schema_of
from rlzoo.torch_tools.tensors import Inputs, Tensors

# These take any leading axes as they are.
_ON_LAST_AXES = (
    *("_to_copy", "clone", "alias", "detach", "full_like", "constant_pad_nd", "where"),
    *("native_layer_norm", "embedding"),
)
# These have a batch axis of their own, which ours is merged into.
_WITH_BATCH = ("convolution", "batch_norm", "pool", "upsample", "reflection_pad", "replication_pad")


class _OneElement(nn.Module):
    def __init__(self, network: nn.Module, reading: Reading, spaces: ModelSpaces) -> None:
        super().__init__()
        self.network, self.reading, self.spaces = network, reading, spaces

    def forward(self, inputs: Inputs, state: Inputs) -> tuple[Tensors, Tensors]:
        return self.reading.run(self.network, self.spaces, inputs, state, tracing=True)


class BatchedGraph:
    def __init__(
        self,
        network: nn.Module,
        reading: Reading,
        spaces: ModelSpaces,
        inputs: Inputs,
        state: Inputs,
    ) -> None:
        """`inputs` and `state` are examples with a batch of one."""
        element = _OneElement(network, reading, spaces)
        self.inputs, self.state = list(inputs), list(state)
        self.results = [list(part) for part in reading.run(network, spaces, inputs, state)]
        program = torch.export.export(element, (dict(inputs), dict(state))).run_decompositions()
        self.module = program.graph_module
        self.module.graph.eliminate_dead_code()
        self.takes = program.graph_signature.input_specs
        self.gives = [
            spec.kind.name == "USER_OUTPUT" for spec in program.graph_signature.output_specs
        ]
        # A parameter of a plain object is taken for a constant, but must stay the live tensor.
        names = {p.data_ptr(): name for name, p in element.named_parameters()}
        self.constants: dict[Any, Any] = dict(program.constants)
        self.live = {key: names.get(x.data_ptr(), key) for key, x in self.constants.items()}

    def run(self, network: nn.Module, inputs: Inputs, state: Inputs) -> tuple[Tensors, Tensors]:
        given = [inputs[name] for name in self.inputs] + [state[name] for name in self.state]
        elements = iter(x.unsqueeze(1) for x in given)
        values = [
            next(elements) if spec.target is None else self._held(network, spec.target)
            for spec in self.takes
        ]
        batched = _Batched(
            self.module, [spec.target is None for spec in self.takes], given[0].shape[0]
        )
        results = (
            x[:, 0] for x, wanted in zip(batched.run(*values), self.gives, strict=True) if wanted
        )
        outputs, after = ({name: next(results) for name in names} for names in self.results)
        return outputs, after

    def _held(self, network: nn.Module, name: str) -> Any:
        if name in self.constants and self.live[name] == name:
            return self.constants[name]
        return reduce(getattr, self.live.get(name, name).split(".")[1:], network)


class _Batched(fx.Interpreter):
    """Runs a graph of core ATen operations with one more leading axis on all that varies."""

    def __init__(self, module: fx.GraphModule, varying_inputs: list[bool], batch_size: int) -> None:
        super().__init__(module)
        self.batch_size, self.extra_traceback = batch_size, False
        inputs = module.graph.find_nodes(op="placeholder")
        self.varying = {node for node, varies in zip(inputs, varying_inputs, strict=True) if varies}

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            return fx.map_arg(node.args[0], self._with_batch_axis)
        if "_assert" in str(node.target):
            return None
        if self.varying.isdisjoint(node.all_input_nodes) or node.target is operator.getitem:
            result = super().run_node(node)
        else:
            result = self._on_batch(node)
        if not self.varying.isdisjoint(node.all_input_nodes):
            self.varying.add(node)
        return result

    def _with_batch_axis(self, node: fx.Node) -> Tensor:
        x: Tensor = self.env[node]
        return x if node in self.varying else x.expand(self.batch_size, *x.shape)

    def _on_batch(self, node: fx.Node) -> Any:
        op: Any = node.target
        name, shape = op.overloadpacket.__name__, operands(node.meta["val"])[0].shape
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if name in RESHAPES or name == "_unsafe_view":
            return args[0].reshape(-1, *shape)
        if name == "permute":
            return args[0].permute(0, *(axis % len(shape) + 1 for axis in args[1]))
        if name in ("mm", "bmm"):
            return args[0] @ args[1]
        if name == "addmm" and not kwargs:
            return self._aligned(node.args[0], 2) + args[1] @ args[2]
        if name == "expand":
            return self._aligned(node.args[0], len(shape)).expand(-1, *shape)
        if name == "copy":
            source = self._aligned(node.args[1], len(shape))
            return source.to(args[0].dtype).expand(self.batch_size, *shape)
        if name in _ON_LAST_AXES or torch.Tag.pointwise in op.tags:
            rank = 0 if name == "embedding" else len(shape)
            return op(*fx.map_arg(node.args, lambda x: self._aligned(x, rank)), **kwargs)
        if any(kind in name for kind in _WITH_BATCH) and set(node.all_input_nodes[1:]).isdisjoint(
            self.varying
        ):
            results = op(args[0].flatten(0, 1), *args[1:], **kwargs)
            first = operands(results)[0].unflatten(0, (-1, shape[0]))
            return first if isinstance(results, Tensor) else (first, *results[1:])
        return self._along_axes(node, op, kwargs)

    def _along_axes(self, node: fx.Node, op: Any, kwargs: dict[str, Any]) -> Any:
        """An operation with an argument `dim`, such as a sum, a slice or a softmax."""
        declared = schema_of(op).arguments
        if not any(argument.name in ("dim", "dims", "dim1") for argument in declared):
            raise RlzooError(
                f"{op.overloadpacket.__name__} cannot be exported in code that takes one "
                "observation at a time. Name a part that takes a batch, with --call."
            )
        positional = fx.map_arg(node.args, self._with_batch_axis)
        given = (
            dict(zip((argument.name for argument in declared), positional, strict=False)) | kwargs
        )
        rank = operands(positional)[0].dim() - 1
        values: list[Any] = [given.get(a.name, a.default_value) for a in declared]
        for number, argument in enumerate(declared):
            if argument.name.startswith("dim"):
                values[number] = _shifted(
                    values[number], rank, "List" in argument.type.annotation_str
                )
        if any(value is None for a, value in zip(declared, values, strict=True) if a.name == "dim"):
            # argmax over all axes.
            best = op(values[0].flatten(1), 1)
            return best.reshape(-1, *operands(node.meta["val"])[0].shape)
        named = {a.name: value for a, value in zip(declared, values, strict=True) if a.kwarg_only}
        return op(*values[: len(values) - len(named)], **named)

    def _aligned(self, argument: Any, rank: int) -> Any:
        """Insert axes of length 1 behind the batch axis, to broadcast as one element did."""
        x: Any = self.env[argument]
        missing = rank + 1 - x.dim() if argument in self.varying else 0
        return x[(slice(None), *[None] * missing)] if missing > 0 else x


def _shifted(axes: Any, rank: int, several: bool) -> Any:
    if several:
        return [axis % max(rank, 1) + 1 for axis in axes or range(rank)]
    return None if axes is None else axes % max(rank, 1) + 1
