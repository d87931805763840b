"""A Model whose steps ONNX Runtime computes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import GIVEN_STATISTICS, Model, step_by_step
from rlzoo.contract.ports import CHUNK, FEEDBACK, TARGET_RETURN, Ports, by_name, fed_only, output
from rlzoo.errors import RlzooError, shorten
from rlzoo.onnx_model.arrays import Values, as_dtype, library_of
from rlzoo.onnx_model.inputs import slot as slot_of
from rlzoo.onnx_model.joining import TracedRunner, joined
from rlzoo.onnx_model.layers import declare
from rlzoo.onnx_model.parameters import GraphParameters, graph_statistics
from rlzoo.onnx_model.roles import sampling_ops
from rlzoo.onnx_model.runner import GraphRunner, agree
from rlzoo.onnx_model.wiring import RESET, Wiring
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.statistics import MeanStd, held_statistics
from rlzoo.torch_tools.tensors import Array, Arrays, Inputs, Tensors, torch_dtype

# A state entry of our own, for a graph that starts an episode from something other than zeros.
_STARTED = "started"


class SharedGraph:
    """What the copies of a model share."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.parameters = GraphParameters(wiring.graph, wiring.measured)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.wiring,)


class OnnxModel(Model):
    """Its parameters are copies for counting. Changing them would not change the graph."""

    loaded = exported = True

    def __init__(self, name: str, file: SharedGraph, *, inference_only: bool = False) -> None:
        wiring = file.wiring
        super().__init__(wiring.obs_space, wiring.acting.act_space)
        self.name, self._file = name, file
        self.layout = ActionLayout(self.act_space, wiring.acting.units)
        for count in wiring.agents:
            self.bind_agents(count)
        self.obstacle = wiring.obstacle
        self.runs = self.acts = not wiring.obstacle
        self.reads = tuple(r for r in FEEDBACK if any(name.startswith(r) for name in wiring.feeds))
        if TARGET_RETURN in wiring.feeds:
            self.reads, self.optional_reads = (*self.reads, TARGET_RETURN), (TARGET_RETURN,)
            self.target_return = _stated_target(wiring.graph.metadata)
        self.reads_mask_leaves = any(leaf.key("obs") in wiring.feeds for leaf in self.mask_leaves)
        self.always_masks |= MASK in wiring.feeds and bool(self.layout.logits)
        self.acting_noise = tuple(
            t.name for t in wiring.graph.inputs if t.name in self.noise_shapes()
        )
        self.implicit = bool(self.acting_noise) and not self.layout.logits
        actions = [name for name, role in wiring.roles.items() if role in ("action", "mean")]
        self.only_samples = bool(sampling_ops(wiring.graph, actions))
        self.has_mode = not wiring.samples_itself
        self.resets_itself = RESET in wiring.feeds
        self.questions = (*wiring.questions, *wiring.acting.questions)
        self.assumptions = tuple(wiring.notes)
        self.notes = [*self.assumptions, *self._remarks()]

        outputs = wiring.acting.outputs.items()
        self._outputs = {n: parts for n, parts in outputs if n != "value" or not inference_only}
        results = [replace(s.slot, agents=1) for parts in self._outputs.values() for s in parts]
        results += [after for _, after in wiring.state.values()]
        given = [*wiring.feeds.values(), *(before for before, _ in wiring.state.values())]
        self._runner = GraphRunner(wiring.graph, given, results, wiring.batch)
        self._inner: dict[tuple[str, ...], GraphRunner] = {}
        self._only_acts = inference_only or not self.acts
        nodes = wiring.graph.nodes
        if inference_only and self.acts:
            nodes = wiring.graph.upstream(slot.name for slot in results)
        self._needs_start = self.runs and RESET in wiring.feeds and self._starts_elsewhere()
        layers, self.declared_graph = declare(wiring, file.parameters, nodes, dir(self))
        for layer_name, layer in layers.items():
            self.add_module(layer_name, layer)
        self.eval()

    def forward(
        self,
        inputs: Inputs,
        state: Inputs | None = None,
        reset: Tensor | None = None,
        only: Iterable[str] | None = None,
    ) -> tuple[Tensors, Tensors]:
        self.require_running()
        return super().forward(inputs, state, reset, only)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return step_by_step(self.one_step, inputs, state, reset)

    def one_step(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        given = dict(inputs)
        if (mask := self.given_mask(inputs)) is not None:
            # The contract leaves a choice with nothing legal unmasked.
            given[MASK] = self.layout.masked(torch.zeros(mask.shape), mask) == 0
        if isinstance(self._runner, TracedRunner):
            outputs, after = self.step_arrays(given, state, reset)
        else:
            arrays, before = ({n: x.detach().numpy() for n, x in d.items()} for d in (given, state))
            results = self.step_arrays(arrays, before, None if reset is None else reset.numpy())
            outputs, after = ({n: torch.from_numpy(x) for n, x in d.items()} for d in results)
        for name in outputs.keys() & {"logits", "q"}:
            outputs[name] = self.layout.masked(outputs[name], self.action_mask(inputs))
        return outputs, after

    def normalised(self, inputs: Inputs) -> Inputs:
        """Statistics are applied where the graph is fed, which every way of calling passes."""
        return inputs

    def step_arrays(
        self,
        inputs: Mapping[str, Values],
        state: Mapping[str, Values],
        reset: Values | None,
        threads: int | None = None,
    ) -> tuple[dict[str, Values], dict[str, Values]]:
        """One step on NumPy arrays or, in the copy `for_tracing`, on tensors."""
        wiring, rows = self._file.wiring, len(next(iter(inputs.values())))
        results = self._runner(self._feeds(inputs, state, reset, rows), rows, threads)
        outputs = {}
        for name, sources in self._outputs.items():
            parts = [source.read(results[source.slot.name]) for source in sources]
            value = parts[0] if len(parts) == 1 else library_of(parts[0]).concatenate(parts, -1)
            value = value.reshape(rows, *wiring.agents, -1) if wiring.agents else value
            outputs[name] = as_dtype(value[:, 0] if name == "value" else value, np.float32)
        return outputs, self._state_after(results, state)

    def next_state(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> Tensors:
        wiring, rows = self._file.wiring, len(next(iter(inputs.values())))
        runner = self._runner_for(tuple(after.name for _, after in wiring.state.values()))
        given, before = ({n: x.numpy() for n, x in part.items()} for part in (inputs, state))
        feeds = self._feeds(given, before, None if reset is None else reset.numpy(), rows)
        after = self._state_after(runner(feeds, rows) if wiring.state else {}, before)
        return {name: torch.from_numpy(x) for name, x in after.items()}

    def _state_after(self, results: Arrays, state: Mapping[str, Values]) -> dict[str, Values]:
        after = {
            name: as_dtype(results[slot.name].reshape(state[name].shape), state[name].dtype)
            for name, (_, slot) in self._file.wiring.state.items()
        }
        if self._needs_start:
            after[_STARTED] = library_of(state[_STARTED]).ones_like(state[_STARTED])
        return after

    def _runner_for(self, names: tuple[str, ...]) -> GraphRunner:
        """One that computes just these values of the graph."""
        if names not in self._inner:
            wiring = self._file.wiring
            known = wiring.measured.values.keys() - wiring.measured.rounds.keys()
            if unknown := [name for name in names if name not in known]:
                raise RlzooError(f"the shape of {shorten(unknown[0])} is not known.")
            slots = [slot_of(wiring.measured, name, wiring.batch) for name in names]
            self._inner[names] = GraphRunner(wiring.graph, self._runner.inputs, slots, wiring.batch)
        return self._inner[names]

    def inner_values(
        self, names: Collection[str], *, inputs: Inputs, state: Inputs, reset: Tensor
    ) -> Tensors:
        wiring, runner, rows = self._file.wiring, self._runner_for(tuple(names)), len(reset)
        given, before = ({n: x.numpy() for n, x in part.items()} for part in (inputs, state))
        found = runner(self._feeds(given, before, reset.numpy(), rows), rows) if names else {}
        values = {s.name: torch.tensor(found[s.name]).reshape(rows, *s.row) for s in runner.outputs}
        return {name: x if name in wiring.graph.varying else x[0] for name, x in values.items()}

    def _feeds(
        self,
        inputs: Mapping[str, Values],
        state: Mapping[str, Values],
        reset: Values | None,
        rows: int,
    ) -> dict[str, Values]:
        wiring, library = self._file.wiring, library_of(next(iter(inputs.values())))
        if self._needs_start:
            reset = (state[_STARTED] == 0) | (False if reset is None else reset)
        if (statistics := self.given_statistics) is not None and library is torch:
            inputs = statistics(inputs)
        elif statistics is not None:
            raw = {name: torch.tensor(x) for name, x in inputs.items()}
            inputs = {name: x.numpy() for name, x in statistics(raw).items()}
        feeds = {}
        for name, slot in wiring.feeds.items():
            value = reset if name == RESET else inputs.get(name)
            if value is not None and name in wiring.scales:
                value = value * wiring.scales[name]
            # Without a mask every action is legal, and without noise the graph gives its mode.
            usual = self.target_return if name == TARGET_RETURN else name == MASK
            usual = wiring.fixed.get(name, usual)
            feeds[slot.name] = library.full((rows, slot.size), usual) if value is None else value
        # A file with a `reset` input is meant to clear its own state.
        clears = self.adapts or not self.resets_itself
        for name, (slot, _) in wiring.state.items():
            value = state[name].reshape(rows, slot.size)
            if clears and reset is not None and (library is torch or reset.any()):
                value = library.where(reset[:, None], library.zeros_like(value), value)
            feeds[slot.name] = value
        return feeds

    def initial_state(self, batch: int) -> Tensors:
        state = {}
        for name, (slot, _) in self._file.wiring.state.items():
            dtype = torch.float32 if slot.dtype.kind == "f" else torch_dtype(slot.dtype)
            state[name] = torch.zeros(batch, *slot.row, dtype=dtype)
        return state | ({_STARTED: torch.zeros(batch)} if self._needs_start else {})

    def for_inference(self) -> Self:
        if self._only_acts:
            return self
        [lean] = self._acting_part
        lean.training_env = self.training_env
        if self.given_statistics is not None:
            setattr(lean, GIVEN_STATISTICS, self.given_statistics)
        return lean if self.adapts else lean.unadapted()

    def for_tracing(self) -> Self:
        twin = shallow_copy(self)
        twin._runner = TracedRunner(self._runner)
        return twin

    def completed(self, traced: onnx.ModelProto) -> onnx.ModelProto:
        return joined(traced, self._runner)

    @property
    def rows_in_a_call(self) -> int | None:
        """How many observations the graph takes at a time; None for any number."""
        return None if self._runner.takes_any_batch else self._runner.batch

    def batched(self) -> Self | None:
        wiring = self._file.wiring
        if wiring.batch > 1:
            return self
        dims = {info.name: info.dims for info in wiring.graph.inputs}
        slots = [slot for slot in self._runner.inputs if slot.name in dims]
        if not all(s.axis is not None and isinstance(dims[s.name][s.axis], str) for s in slots):
            return None
        twin = shallow_copy(self)
        twin._runner = self._runner.in_one_call()
        return twin

    def input_statistics(self) -> Iterator[MeanStd]:
        graph = self._file.wiring.graph

        def constant(name: str) -> Array:
            if (value := graph.constants.get(name)) is None:
                runner = self._runner_for((name,))
                value = runner(runner.trial_feeds(1), 1)[name]
            return value.astype(np.float64).ravel()

        if self.given_statistics is not None:
            yield from held_statistics(self.given_statistics)
        # They only guide where inputs are drawn, and a graph may hide a constant's shape.
        with suppress(RlzooError):
            yield from graph_statistics(graph, constant)

    @cached_property
    def _acting_part(self) -> tuple[Self]:
        # In a tuple, so that it does not become a submodule.
        return (type(self)(self.name, self._file, inference_only=True),)

    @cached_property
    def input_ports(self) -> Ports:
        """A leaf that the graph has no input for, such as a critic's own, may be left out."""
        fed = {*self._file.wiring.feeds, *(leaf.key("obs") for leaf in self.mask_leaves)}
        return fed_only(super().input_ports, fed)

    @cached_property
    def output_ports(self) -> Ports:
        if not self.runs:
            # Any of the file's outputs may then be needed.
            return by_name([output("file")])
        shapes = {n: [sum(source.width for source in parts)] for n, parts in self._outputs.items()}
        if CHUNK in shapes:
            shapes[CHUNK].insert(0, self._outputs[CHUNK][0].slot.row[0])
        return by_name(
            output(name, acting=False)
            if name == "value"
            else output(name, *self.layout.agents, *shape)
            for name, shape in shapes.items()
        )

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        feeds = self._file.wiring.feeds.items()
        return {name: slot.row for name, slot in feeds if name.startswith("noise.")}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(not name.startswith(f"{GIVEN_STATISTICS}.") for name in state_dict):
            self.require_torch("given other weights")
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _starts_elsewhere(self) -> bool:
        """Whether a step after `reset` differs from one on a state of zeros."""
        wiring, runner = self._file.wiring, self._runner
        feeds = runner.trial_feeds(1)
        carried = [slot for name, slot in wiring.feeds.items() if name.startswith(FEEDBACK)]
        carried += [slot for slot, _ in wiring.state.values()]
        feeds |= {slot.name: np.zeros((1, slot.size)) for slot in carried}
        flag = wiring.feeds[RESET].name
        return not agree(*(runner(feeds | {flag: np.array([on])}, 1) for on in (True, False)))

    def _remarks(self) -> Iterator[str]:
        wiring, parameters = self._file.wiring, self._file.parameters
        if wiring.obstacle:
            yield f"It cannot run as it is: {wiring.obstacle}"
        if doubtful := parameters.doubtful:
            count = sum(parameters.value(name).size for name in doubtful)
            yield (
                f"The graph does not show whether {shorten(', '.join(doubtful), 200)} "
                f"({count:,} values) were trained. They are not counted as parameters."
            )


def _stated_target(metadata: Mapping[str, str]) -> float:
    text = metadata.get("rlzoo.target_return", "0")
    try:
        return float(text)
    except ValueError:
        raise RlzooError(f"its rlzoo.target_return is {text[:40]!r}, and no number.") from None
