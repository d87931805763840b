"""A Model whose steps a compiled .c file computes."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.c_model.compiled import STARTED, STRUCT, CompiledFile
from rlzoo.c_model.record import Pointer
from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import only_chosen
from rlzoo.contract.model import Model, step_by_step
from rlzoo.contract.ports import CHUNK, FEEDBACK, TARGET_RETURN, Ports, by_name, fed_only, output
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.declared import DeclaredGraph, DeclaredLayer, FilePort, Operation
from rlzoo.spaces.leaves import MASK, Leaf
from rlzoo.torch_tools.tensors import ILLEGAL, Arrays, Constant, Inputs, Tensors

#: The entries of the hidden state, with the fields of a row that hold them.
STATE = {"started": STARTED, "struct": STRUCT}
_UNCOUNTED = ("params.total", "params.inference", "memory.weights_bytes")
# A file with more bytes of state than this has convs or very wide layers, and slow steps.
_TRIAL_STEPS, _FEW_TRIAL_STEPS, _LARGE_STATE = 32, 2, 2**16


class CModel(Model):
    """It gives the file's own actions: nothing is clipped, scaled or masked around it."""

    loaded = exported = resets_itself = True

    def __init__(self, file: CompiledFile, obs_space: Space[Any], act_space: Space[Any]) -> None:
        super().__init__(obs_space, act_space)
        self.name, self.file, record = file.name, file, file.record
        if record.agents:
            self.bind_agents(record.agents)
        for box in self.layout.boxes:
            box.low, box.high = (Constant(end, np.float64) for end in (-np.inf, np.inf))
        self._inputs = {port.name: port for port in record.inputs}
        self._results = {port.name: port for port in record.outputs}
        roles = (*FEEDBACK, TARGET_RETURN)
        self.reads = tuple(r for r in roles if any(name.startswith(r) for name in self._inputs))
        self.optional_reads, self.target_return = (TARGET_RETURN,), record.target_return
        self.always_masks = MASK in self._inputs
        self.mask_leaves = self.mask_leaves if self.always_masks else []
        self.reads_mask_leaves = any(leaf.key("obs") in self._inputs for leaf in self.mask_leaves)
        self.acting_noise = tuple(self.noise_shapes())
        self.implicit = bool(self.acting_noise) and not self.layout.logits
        #: The file's own logits or Q-values, if it gives them.
        self.scores = next((name for name in ("logits", "q") if self._has_scores(name)), None)
        self._gives_action = self._gives("action")
        self._require_fitting_ports()
        self.recurrent = self._remembers()
        self.step = DeclaredLayer("C", [f"{record.prefix}_step"], None)
        self.declared_graph = self._declared()
        self.eval()

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return step_by_step(self.one_step, inputs, state, reset)

    def one_step(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        before = {STATE[name]: x.numpy() for name, x in state.items()}
        if before and reset is not None:
            # The struct stays, so that it is the file's own reset that clears it.
            before[STARTED] = before[STARTED] * ~reset.numpy()
        rows = self.file.step(self._feeds(inputs), before or None)
        results = {name: torch.from_numpy(rows[name].copy()) for name in self._results}
        after = {name: torch.from_numpy(rows[STATE[name]].copy()) for name in state}
        return self._outputs(results, self.action_mask(inputs)), after

    def initial_state(self, batch: int) -> Tensors:
        if not self.recurrent:
            return {}
        shapes = {"started": (batch,), "struct": (batch, self.file.state_bytes)}
        return {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {n: port.shape for n, port in self._inputs.items() if n.startswith("noise.")}

    @cached_property
    def input_ports(self) -> Ports:
        """An observation key that the file does not take, such as a critic's, may be left out."""
        fed = {*self._inputs, *(leaf.key("obs") for leaf in self.mask_leaves)}
        return fed_only(super().input_ports, fed)

    @cached_property
    def output_ports(self) -> Ports:
        layout, ports = self.layout, []
        if layout.logits:
            ports.append(output(self.scores or "logits", *layout.mask_shape))
        if layout.means:
            ports.append(output("mean", *layout.agents, layout.means))
        if self._gives(CHUNK):
            length = self._results[layout.leaves[0].key(CHUNK)].shape[0]
            ports.append(output(CHUNK, length, layout.means))
        if "value" in self._results:
            ports.append(output("value", *self._results["value"].shape, acting=False))
        return by_name(ports)

    def _feeds(self, inputs: Inputs) -> Arrays:
        if (mask := self.given_mask(inputs)) is not None:
            inputs = {**inputs, MASK: mask}
        batch = len(next(iter(inputs.values())))
        # Without a mask every action is legal, and without noise the file gives its mode.
        usual = {MASK: True, TARGET_RETURN: self.target_return}
        return {
            name: inputs[name].detach().numpy()
            if name in inputs
            else np.full((batch, *port.shape), usual.get(name, 0))
            for name, port in self._inputs.items()
        }

    def _outputs(self, results: Tensors, mask: Tensor | None) -> Tensors:
        """A model's outputs that lead to the action which the file gave."""
        layout = self.layout
        outputs = {name: results[name] for name in self.output_ports.keys() & results.keys()}
        for name, kind in (("mean", "action"), (CHUNK, CHUNK)):
            if name in self.output_ports:
                leading = self.output_ports[name].shape[:-1]
                means = _joined(results, [box.leaf for box in layout.boxes], kind, leading)
                outputs[name] = means if means.is_floating_point() else means.double()
        if not layout.logits:
            return outputs
        name = self.scores or "logits"
        if self._gives_action:
            outputs[name] = self._choosing(results, mask)
        outputs[name] = layout.masked(outputs[name], mask)
        return outputs

    def _choosing(self, results: Tensors, mask: Tensor | None) -> Tensor:
        """The file's own scores where its action follows from them, and else that action alone."""
        layout = self.layout
        discrete = [leaf for leaf in layout.leaves if not leaf.continuous]
        chosen = _joined(results, discrete, "action", layout.agents)
        logits = only_chosen(layout.groups, chosen, self.name)
        if ((layout.masked(logits, mask) == ILLEGAL) & (logits >= 0)).any():
            way_out = "Check any edits." if self.always_masks else "Export it with --mask."
            raise RlzooError(f"{self.name} chose an action that the mask forbids. {way_out}")
        if self.scores is None:
            return logits
        scores, means = results[self.scores], torch.zeros(*logits.shape[:-1], layout.means)
        mode = ActionDistribution(layout, {"logits": scores, "mean": means}).mode_leaves()
        best = {leaf.key("action"): value for leaf, value in mode.items()}
        same = _joined(best, discrete, "action", layout.agents) == chosen
        keeps = same.all(-1, keepdim=True) | scores.isnan().any(-1, keepdim=True)
        return torch.where(keeps, scores, logits)

    def _gives(self, kind: str) -> bool:
        return all(leaf.key(kind) in self._results for leaf in self.layout.leaves)

    def _has_scores(self, name: str) -> bool:
        return name in self._results and self._results[name].shape == self.layout.mask_shape

    def _require_fitting_ports(self) -> None:
        if not (self._gives_action or (self.scores and not self.layout.means)):
            raise RlzooError(
                f"it gives only {shorten(', '.join(self._results))}, and not the whole action. "
                "Export it with action among its --outputs."
            )
        shapes = {name: port.shape for name, port in self.input_ports.items()}
        shapes |= {leaf.key("action"): leaf.shape for leaf in self.layout.joint_leaves()}
        actions = (port for name, port in self._results.items() if name in shapes)
        for port in (*self._inputs.values(), *actions):
            if shapes.get(port.name) != port.shape:
                raise RlzooError(
                    f"the record at its top is damaged: {shorten(port.name)} does not fit its "
                    "spaces. Export the policy again."
                )

    def _remembers(self) -> bool:
        """Whether a step depends on earlier ones, which an edit may have brought about."""
        file = self.file
        steps = _TRIAL_STEPS if file.state_bytes < _LARGE_STATE else _FEW_TRIAL_STEPS
        inputs = self.example_inputs(2, steps)

        def outputs(batch: int, *, carried: bool) -> list[bytes]:
            """Of the first environment, at each step."""
            found, rows = [], file.rows(batch, with_state=True)
            for now in range(steps):
                feeds = self._feeds({name: x[:batch, now] for name, x in inputs.items()})
                rows = file.step(feeds, {STARTED: rows[STARTED] * carried, STRUCT: rows[STRUCT]})
                found.append(b"".join(rows[name][0].tobytes() for name in self._results))
            return found

        alone = outputs(1, carried=True)
        if alone != outputs(2, carried=True):
            raise RlzooError(
                "it keeps values outside its state, so that environments would disturb each "
                f"other. Move them into {file.record.prefix}_state, in the header."
            )
        as_written = not file.record.recurrent and file.state_bytes == file.record.state_bytes
        return not as_written or alone != outputs(1, carried=False)

    def _declared(self) -> DeclaredGraph:
        """One operation, since nothing is known of what the file does inside."""
        record, state = self.file.record, STATE if self.recurrent else {}
        before, after = ({name: f"{when}.{name}" for name in state} for when in ("state", "next"))
        reads, writes = [*self._inputs, *before.values()], ["results", *after.values()]
        ports = [_listed("input", port) for port in record.inputs]
        ports += [_listed("output", port) for port in record.outputs]
        return DeclaredGraph(
            [Operation("C", "step", reads, writes, None, self.file.state_bytes)],
            {},
            {name: name for name in self._inputs},
            before,
            after,
            {name: ["results"] for name in self.output_ports},
            ports,
            dict.fromkeys(_UNCOUNTED, "lower"),
        )


def _joined(results: Inputs, leaves: list[Leaf], kind: str, leading: tuple[int, ...]) -> Tensor:
    """These parts of an action side by side, as [B, *leading, entries]."""
    return torch.cat([results[f.key(kind)].reshape(-1, *leading, f.size) for f in leaves], -1)


def _listed(side: Literal["input", "output"], port: Pointer) -> FilePort:
    return FilePort(side, port.name, port.dtype, list(port.shape), port.name.partition(".")[0])
