"""The cost of one call of `imagine`, from which a planner's follows."""

from dataclasses import dataclass

import numpy as np
import torch

from rlzoo.analysis.graph.nodes import ancestors
from rlzoo.analysis.graph.recorder import Recorder
from rlzoo.analysis.graph.trace import Trace
from rlzoo.contract.declared import Bound
from rlzoo.spaces.leaves import assemble, sample_leaf
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.sizes import count_values
from rlzoo.torch_tools.tensors import float_reference


@dataclass(frozen=True)
class ImaginedStep:
    """For one latent and one action, with all that the step predicts."""

    macs: int
    params: int


def imagined_step(real: Trace) -> tuple[ImaginedStep | None, dict[str, Bound]]:
    """The cost, and whether it is a bound. The step starts from the outputs and state of a call."""
    model = real.model
    if not model.imagines:
        return None, {}
    rng, device = np.random.default_rng(0), float_reference(model).device
    action = {
        leaf.path: tensor_on(torch.from_numpy(sample_leaf(leaf, (1,), rng)), device)
        for leaf in model.layout.leaves
    }
    recorder = Recorder(model)
    with probing(model, model.name), without_validation(), torch.random.fork_rng(devices=[]):
        start = {name: value[:, -1] for name, value in real.results.items()}
        start |= model.initial_state(1)
        with watching(model, recorder.enter, recorder.leave), recorder:
            results = model.imagine(start, assemble(model.act_space, action.__getitem__))
    made = ancestors(node for part in results for node in recorder.makers(part).values())
    read = {node.name for node in made if node.parameter is not None}
    params = sum(count_values(p) for name, p in model.counted_parameters().items() if name in read)
    step = ImaginedStep(sum(node.macs or 0 for node in recorder.nodes), params)
    exact = all(node.macs is not None for node in recorder.nodes) and not recorder.scripted
    return step, {} if exact else {"imagined_step.macs": "lower"}
