"""The causes for which torchinfo's totals differ from ours. Their amounts add up to the gap.

torchinfo has a row for each call of a layer. It takes the mult-adds of a layer without sublayers
as its weights and biases times one or two axes of its output, and gives other layers none.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torchinfo.layer_info import LayerInfo

from rlzoo.analysis.counting.costs import Costs
from rlzoo.contract.groups import lies_in
from rlzoo.graph.nodes import Node
from rlzoo.torch_tools.sizes import count_values

#: A cause, a layer's name, and what that adds to torchinfo's total.
DifferenceTerm = tuple[str, str, int]

CAUSES = {
    "target-networks": "torchinfo counts target networks, which are copies",
    "tied-weights": "torchinfo counts a shared tensor in each layer that holds it",
    "pruned-weights": "torchinfo leaves out the weights that pruning has masked",
    "packed-weights": "torchinfo does not see the weights of quantised layers",
    "containers": "torchinfo counts the parameters of a sublayer again in a layer that holds it",
    "not-shown": "the file also holds networks that are not built, which torchinfo is not given",
    "pass-size": "this pass does not cost one step's MACs times its rows and steps, as when steps "
    "share work",
    "discarded": "the code also computes results that no output uses, which rlzoo leaves out",
    "loop-rounds": "torchinfo is shown one round of each loop, such as one denoising step",
    "torchscript": "torchinfo cannot see inside TorchScript",
    "functional": "torchinfo sees only calls of layers, and misses products that functions compute",
    "no-product": "torchinfo counts weights that are in no matrix product, such as a norm's",
    "extra-weights": "torchinfo takes each tensor that is named a weight for a product, such as a "
    "noisy layer's scales",
    "biases": "torchinfo counts a mult-add for each bias",
    "leading-axes": "torchinfo takes the first axis of a dense layer's output for all its rows, "
    "and so misses steps, tokens and agents",
    "recurrent-cell": "torchinfo takes a recurrent cell's hidden size for a number of steps",
    "transposed-conv": "torchinfo counts a transposed conv at each output position, where it works "
    "at each input position",
    "estimate": "torchinfo's estimate from weights and output shape is not what the layer computes",
    "unexplained": "rlzoo finds no cause for this part",
}


def parameter_terms(costs: Costs, rows: Sequence[LayerInfo]) -> Iterator[DifferenceTerm]:
    """From our count, by way of torch's list of parameters, to torchinfo's total."""
    model, counted = costs.trace.model, costs.model.counted_parameters()
    names = {module: name for name, module in model.named_modules()}
    for name in counted.keys() - dict(model.named_parameters()).keys():
        yield "packed-weights", name.rpartition(".")[0], -count_values(counted[name])
    # The size, as torchinfo takes it, of each parameter that no row has been credited with.
    unseen = {}
    for name, parameter in model.named_parameters():
        layer = name.rpartition(".")[0]
        unseen[id(parameter)] = kept = _unmasked(model, name, parameter)
        yield "pruned-weights", layer, kept - count_values(parameter)
        if name not in counted:
            cause = "target-networks" if lies_in(name, model.target_networks) else "tied-weights"
            yield cause, layer, count_values(parameter)
    first_calls = [row for row in rows if not row.is_recursive]
    for row in first_calls:
        if row.is_leaf_layer:
            new = sum(unseen.pop(id(parameter), 0) for parameter in row.module.parameters())
            yield "tied-weights", names[row.module], row.num_params - new
    # A container is given all its parameters less those of the rows below it. The innermost one
    # that holds a parameter should have it, and no other.
    for row in sorted(first_calls, key=lambda row: -row.depth):
        if not row.is_leaf_layer:
            new = sum(unseen.pop(id(parameter), 0) for parameter in row.module.parameters())
            yield "containers", names[row.module], max(row.leftover_params(), 0) - new


def mac_terms(
    costs: Costs, steps: int, rows: Sequence[LayerInfo], nodes: Sequence[Node]
) -> Iterator[DifferenceTerm]:
    """From our MACs times `steps`, by way of the calls that the pass made, to torchinfo's total."""
    model = costs.trace.model
    ours: Counter[str] = Counter()
    whole: Counter[str] = Counter()
    one_round: Counter[str] = Counter()
    for node in costs.trace.nodes:
        ours[node.layer] += steps * (node.macs or 0)
    for node in nodes:
        whole[node.layer] += node.macs or 0
        one_round[node.layer] += (node.macs or 0) // (node.loop.rounds if node.loop else 1)
    calls: dict[nn.Module, list[LayerInfo]] = defaultdict(list)
    for row in rows:
        if row.is_leaf_layer and row.macs:
            calls[row.module].append(row)
    for name, module in model.named_modules():
        discarded = model.discards_results and (steps == 1 or not ours[name])
        yield "discarded" if discarded else "pass-size", name, whole[name] - ours[name]
        yield "loop-rounds", name, one_round[name] - whole[name]
        for cause, amount in _in_layer(module, calls[module], one_round[name]):
            yield cause, name, amount


def _in_layer(layer: nn.Module, calls: list[LayerInfo], done: int) -> Iterator[tuple[str, int]]:
    """From the MACs that the layer has `done` to those that torchinfo gives its calls."""
    theirs = sum(call.macs for call in calls)
    if not theirs:
        yield "torchscript" if isinstance(layer, torch.jit.ScriptModule) else "functional", -done
        return
    if not done:
        yield "no-product", theirs
        return
    parameters = dict(layer.named_parameters())
    weights = {name: x for name, x in parameters.items() if "weight" in name}
    dense = sum(x.numel() for x in weights.values())
    kept = sum(_unmasked(layer, name, x) for name, x in weights.items())
    biases = sum(_unmasked(layer, n, x) for n, x in parameters.items() if "bias" in n)
    uses, uneven = divmod(theirs, kept + biases)
    if uneven:
        yield "estimate", theirs - done
        return
    yield "biases", uses * biases
    yield "pruned-weights", uses * (kept - dense)
    sizes = [x.numel() for x in weights.values()]
    yield _wrong_uses(layer, calls, sizes, done), uses * dense - done


def _wrong_uses(layer: nn.Module, calls: list[LayerInfo], weights: list[int], done: int) -> str:
    """Why torchinfo is wrong about how often the weights of these sizes are used, if it is."""
    if not weights:
        return "functional"
    if getattr(layer, "transposed", False):
        return "transposed-conv"
    rows = sum(math.prod(call.output_size[:-1]) for call in calls)
    if rows * sum(weights) == done:
        return "recurrent-cell" if isinstance(layer, nn.RNNCellBase) else "leading-axes"
    return "extra-weights" if rows * max(weights) == done else "estimate"


def _unmasked(module: nn.Module, name: str, parameter: nn.Parameter) -> int:
    if nn.parameter.is_lazy(parameter):
        return 0
    return LayerInfo.get_param_count(module, name, parameter)[0]
