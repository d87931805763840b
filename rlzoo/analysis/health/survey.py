"""One pass over all the observations, which keeps sums and a small sample of them."""

import math
from collections import Counter
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rlzoo.analysis.health.finished_graph import FinishedGraph
from rlzoo.analysis.health.influence import SampledSteps, observed
from rlzoo.analysis.health.normalisers import Normalisers, recorded_normalisers
from rlzoo.analysis.health.policy import PolicyStatistics
from rlzoo.analysis.health.recording import FeatureRecorder, recording
from rlzoo.analysis.health.smoothness import ActionChanges
from rlzoo.analysis.health.units import LayerSurvey
from rlzoo.contract.ports import with_role
from rlzoo.data.agreement import deterministic_action
from rlzoo.data.stream import Chunk, Stepper, is_recurrent, model_calls
from rlzoo.errors import RlzooError
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned, non_finite

#: How many observations are kept to measure influence, and how many steps to measure recall.
SAMPLE, RUN = 128, 256


class Survey:
    def __init__(self, stepper: Stepper, total: int) -> None:
        self._stepper, model = stepper, stepper.model
        self.model, self._recurrent = model, is_recurrent(model)
        self.layers, self.behaviour = LayerSurvey(), PolicyStatistics(model)
        self.normalisers, self.changes = Normalisers(model.input_ports), ActionChanges()
        declared = model.declared_graph
        self._graph = FinishedGraph(model, declared) if declared else None
        self.seen = 0
        #: How many values of each input and output are not finite.
        self.bad_inputs: Counter[str] = Counter()
        self.bad_outputs: Counter[str] = Counter()
        #: For each leaf, which of its entries have ever differed from the first observation.
        self.varying: Tensors = {}
        #: For each leaf, how often each entry has been well outside the bounds of its Box.
        self.outside: Tensors = {}
        self._first: Tensors = {}
        # At random, since every n-th step may always meet the same phase of an episode.
        self._picks = np.sort(np.random.default_rng(0).choice(total, min(SAMPLE, total), False))
        self._sample: list[SampledSteps] = []
        self._run: list[SampledSteps] = []

    def add(self, chunk: Chunk) -> None:
        self._note_inputs(chunk.inputs)
        with recording(self.model) as recorder:
            calls = model_calls(chunk, self.model, stepwise=True)
            results = [self._step(recorder, call) for call in calls]
            self.layers.add(list(recorder.uses()))
            self.normalisers.add(recorded_normalisers(recorder))
        outputs = {name: torch.cat([x[name][:, 0] for x in results]).cpu() for name in results[0]}
        for name in outputs.keys() & {"logits", "q"}:
            # Minus infinity is a fair score for a masked action, unless all have it.
            scores = outputs[name]
            forbidden = scores.isneginf() & ~scores.isneginf().all(-1, keepdim=True)
            outputs[name] = scores.float().masked_fill(forbidden, torch.finfo(torch.float32).min)
        self.bad_outputs.update(non_finite(outputs))
        self.behaviour.add(outputs)
        if self.model.acts:
            self._note_changes(outputs, chunk)

    @property
    def last_layer(self) -> str:
        """The name of the layer that gives the action."""
        return next((x.name for x in reversed(self.layers.units.values()) if x.acting), "")

    @property
    def first_constant_layer(self) -> str:
        """The name of the actor's first layer whose output never varies, if there is one."""
        return next((x.name for x in self.layers.units.values() if x.acting and not x.varies), "")

    def sample(self) -> SampledSteps:
        return _joined(self._sample, 0)

    def run(self) -> SampledSteps:
        """The first steps of the first sequence."""
        return _joined(self._run, 1)

    def _note_inputs(self, inputs: Inputs) -> None:
        self.bad_inputs.update(non_finite(inputs))
        for port in observed(self.model):
            rows = inputs[port.name].flatten(0, 1)
            differs = (rows != self._first.setdefault(port.name, rows[0].clone())).any(0)
            self.varying[port.name] = differs | self.varying.get(port.name, False)
            if port.leaf and _is_vector(port.leaf):
                counts = _well_outside(rows, port.leaf).sum(0)
                self.outside[port.name] = counts + self.outside.get(port.name, 0)

    def _note_changes(self, outputs: Inputs, chunk: Chunk) -> None:
        batch, time = chunk.reset.shape
        action = deterministic_action(self.model.distribution(outputs))
        if self._recurrent:
            # Its rows come step after step, and those of other models sequence after sequence.
            action = {
                leaf: x.unflatten(0, (time, batch)).transpose(0, 1) for leaf, x in action.items()
            }
        self.changes.add(action, chunk)

    def _step(self, recorder: FeatureRecorder, call: Chunk) -> Inputs:
        model, stepper = self.model, self._stepper
        inputs, reset = stepper.prepare(call)
        self._keep(SampledSteps(inputs, dict(stepper.state), reset))
        if model.acts and any(p.name not in inputs for p in with_role(model.input_ports, "action")):
            # A Q critic judges the policy's own action.
            dist = model.distribution(model(cloned(inputs), stepper.state, reset)[0])
            inputs |= {leaf.key("action"): x for leaf, x in deterministic_action(dist).items()}
        self._look_inside(inputs, stepper.state, reset)
        outputs = stepper.step(inputs, reset, recorder.step)
        if model.acts and with_role(model.input_ports, "prev_action"):
            stepper.took(deterministic_action(model.distribution(outputs)))
        self.seen += len(reset)
        return outputs

    def _look_inside(self, inputs: Inputs, state: Inputs, reset: Tensor) -> None:
        """An ONNX graph makes no torch calls to record, so its inner values are fetched."""
        if self._graph is not None:
            step = {name: x[:, 0] for name, x in inputs.items()}
            fetch = partial(self.model.inner_values, inputs=step, state=state, reset=reset[:, 0])
            try:
                uses, normalisers = self._graph.look(fetch)
            except RlzooError:
                # Such as for a layer inside a loop, whose values the graph does not give out.
                self._graph = None
            else:
                self.layers.add(uses)
                self.normalisers.add(normalisers)

    def _keep(self, steps: SampledSteps) -> None:
        start, end = np.searchsorted(self._picks, [self.seen, self.seen + len(steps.reset)])
        if end > start:
            self._sample.append(_rows(steps, (self._picks[start:end] - self.seen).tolist()))
        if self._recurrent and len(self._run) < RUN:
            self._run.append(_rows(SampledSteps(steps.inputs, {}, steps.reset), [0]))


def _is_vector(leaf: Leaf) -> bool:
    return leaf.continuous and len(leaf.shape) <= 1 and not isinstance(leaf, PaddedLeaf)


def _well_outside(rows: Tensor, leaf: Leaf) -> Tensor:
    """By over a tenth of the range, since environments overshoot their own bounds a little."""
    low, high = leaf.bounds
    runs = [len(list(run)) for _, run in groupby(zip(low.ravel(), high.ravel(), strict=True))]
    if math.gcd(*runs) > 1:
        # SB3 repeats each bound of a stack in place, although its frames follow one another.
        low, high = low.min(), high.max()
    least, most = (torch.tensor(bound, dtype=torch.float32) for bound in (low, high))
    margin, rows = (most - least) / 10 + 1e-3, rows.cpu()
    # Zeros pad a stack, whatever the bounds.
    return ((rows < least - margin) | (rows > most + margin)) & (rows != 0)


def _rows(steps: SampledSteps, rows: list[int]) -> SampledSteps:
    inputs, state = ({n: x[rows] for n, x in part.items()} for part in (steps.inputs, steps.state))
    return SampledSteps(inputs, state, steps.reset[rows])


def _joined(parts: list[SampledSteps], axis: int) -> SampledSteps:
    names = [name for name in parts[0].inputs if all(name in part.inputs for part in parts)]
    return SampledSteps(
        {name: torch.cat([part.inputs[name] for part in parts], axis) for name in names},
        {name: torch.cat([part.state[name] for part in parts]) for name in parts[0].state},
        torch.cat([part.reset for part in parts], axis),
    )
