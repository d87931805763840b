"""Inputs besides the observation, such as the `time_step` of a policy that tracks a motion."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlzoo.onnx_model.graph import OnnxGraph, input_names
from rlzoo.questions import Question

#: The option that fills them, and its value for counting the steps of an episode.
FURTHER_INPUT, STEP = "call.further_input", "step"


def counter_name(name: str) -> str:
    return f"{name}+1"


def with_counters(graph: OnnxGraph, names: Collection[str]) -> OnnxGraph:
    """The graph with an output that is one more than each of these inputs, to feed back to it."""
    proto = onnx.ModelProto()
    proto.CopyFrom(graph.proto)
    for info in (info for info in graph.inputs if info.name in names):
        after = counter_name(info.name)
        one = numpy_helper.from_array(np.ones((), info.dtype))
        proto.graph.node.append(helper.make_node("Constant", [], [f"{after}.one"], value=one))
        proto.graph.node.append(helper.make_node("Add", [info.name, f"{after}.one"], [after]))
        dtype = helper.np_dtype_to_tensor_dtype(info.dtype)
        proto.graph.output.append(helper.make_tensor_value_info(after, dtype, info.dims))
    return OnnxGraph(proto)


def read_for(graph: OnnxGraph, values: Collection[str]) -> set[str]:
    """All that these values are computed from."""
    nodes = graph.upstream(values, to_run=True)
    return {*values, *(name for node in nodes for name in input_names(node))}


def question(names: Collection[str]) -> Question:
    about = (
        f"what goes into its input {', '.join(names)}, which the observation lacks: the steps "
        "since the episode began, from 0, or one number"
    )
    return Question(about, FURTHER_INPUT, (STEP, "NUMBER"))
