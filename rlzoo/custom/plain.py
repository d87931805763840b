"""A user's unchanged network as a Model."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.catalog.options.values import nest
from rlzoo.contract.model import Model, step_by_step
from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.calling.holder import idle_copies, set_mode
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.description import describe_readings, why_it_cannot_act
from rlzoo.custom.probing.branches import FOLLOW_BRANCHES
from rlzoo.custom.probing.call_search import BATCHED
from rlzoo.custom.probing.critics import critic_readings, is_critic_name
from rlzoo.custom.probing.encoders import encoded_if_needed
from rlzoo.custom.probing.one_method import ENCODED_BY, batched_reading
from rlzoo.custom.probing.prober import Prober, with_nonzero_weights
from rlzoo.custom.probing.recording import same
from rlzoo.errors import RlzooError
from rlzoo.spaces.images import holds_pixels
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, cleared, float_reference


class PlainModel(Model):
    """Calls a user's module in the way that `read` has found.

    Until `read` has succeeded, the model has no outputs and can only be counted.
    """

    exploration = 0.1
    acts = runs = False
    wraps_module = True
    #: Whether its factory took the two spaces by position, on which old saved files depend.
    took_spaces = False

    def __init__(
        self, module: nn.Module, name: str, obs_space: Space[Any], act_space: Space[Any]
    ) -> None:
        super().__init__(obs_space, act_space)
        self.name, self.module = name, module
        self.spaces = ModelSpaces(obs_space, self.obs_leaves, self.layout)
        #: The method that acts, then any critics that it leaves out.
        self.readings: list[Reading] = []
        self.graphs: dict[int, Any] = {}
        self.target_networks = self._prefixed(idle_copies(module, set()))
        self.idle_parts = ("module",)

    def read(self, options: Mapping[str, Any]) -> None:
        """Find out how to call the network and what it gives. `options` are those under `call.`."""
        options = nest(options)
        self.calling = options
        prober = Prober(self.module, self, options)
        with with_nonzero_weights(self.module):
            acting = encoded_if_needed(prober)
            copies = idle_copies(self.module, set(acting.parameters))
            self.readings = [acting, *critic_readings(prober, acting, copies)]
        self.runs = True
        self._require_effect(options)
        used = set[str]().union(*(reading.parameters for reading in self.readings))
        self.target_networks = self._prefixed(copies)
        self.idle_parts = self._prefixed(
            tuple(
                name
                for name, part in self.module.named_children()
                if name not in copies
                and (is_critic_name(name) or acting.call.path != "forward")
                and next(part.parameters(), None) is not None
                # A trial call does not show what TorchScript runs.
                and not isinstance(part, torch.jit.ScriptModule)
                and not any(key.startswith(f"{name}.") for key in used)
            )
        )
        if any(question.key == "call" for question in acting.questions):
            # Another of its methods may be the one that reads these, as a sampling one reads a std.
            own = (name for name, _ in self.module.named_parameters(recurse=False))
            self.idle_parts += self._prefixed(tuple(name for name in own if name not in used))
        self.discards_results = any(reading.locations for reading in self.readings)
        self.layout = acting.transform.layout(self.layout)
        self._declare_action()
        self.acts = acting.certainty > Certainty.NONE
        names = list(self.declare_outputs_of_call())
        covered = (not self.layout.logits or {"logits", "q"} & set(names)) and (
            not self.layout.means or "mean" in names
        )
        self.acts = self.acts and bool(covered)
        self.obstacle = "" if self.acts else why_it_cannot_act(acting, self.layout)
        self.assumptions = acting.assumptions
        self.questions = acting.questions if self.acts else ()
        self.notes += [*describe_readings(self, self.readings, names), *self.assumptions]
        if acting.transform.buffers:
            self.register_load_state_dict_pre_hook(_require_same_bounds)  # type: ignore[no-untyped-call]

    @property
    def acting_part(self) -> str:
        """The name of the submodule whose method acts. It is empty for the network's own method."""
        part = self.readings[0].call.path.rpartition(".")[0] if self.readings else ""
        return f"module.{part}" if part in dict(self.module.named_modules()) and part else ""

    def _require_effect(self, options: Mapping[str, Any]) -> None:
        known = {"method", "returns", ENCODED_BY}.union(*(r.call.arguments for r in self.readings))
        if any(map(holds_pixels, self.obs_leaves)):
            known.add("pixel_scale")
        if self.readings[0].ends_in_tanh:
            known.add("rescale")
        if self.readings[0].call.path == "forward" and options.get(BATCHED) is True:
            known.add(BATCHED)
        if self.readings[0].untraceable:
            known.add(FOLLOW_BRANCHES)
        if unknown := [key for key in options if key not in known]:
            raise RlzooError(
                f"call.{unknown[0]} has no effect on {self.name}, which is called through "
                f"{self.readings[0].call.path}. It takes: call.{', call.'.join(sorted(known))}."
            )

    def declare_outputs_of_call(self) -> list[str]:
        prober = Prober(self.module, self, {})
        with prober.undisturbed():
            inputs = {n: x[:, 0] for n, x in self.example_inputs(1, 1).items()}
            return list(self._step(inputs, self.initial_state(1), None)[0])

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        leaf = self.obs_leaves[0]
        first = inputs[leaf.key("obs")]
        if first.dim() == len(leaf.shape) + 1:
            return self._step(inputs, state, reset)
        return step_by_step(self._step, inputs, state if self.state_ports else {}, reset)

    def _step(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> tuple[Tensors, Tensors]:
        state = {name: cleared(x, reset) for name, x in state.items()}
        inputs = {**inputs, **{n: cleared(inputs[n], reset) for n in self._fed_back()}}
        has_action = self.layout.leaves[0].key("action") in inputs
        outputs: Tensors = {}
        after: Tensors = {}
        for number, reading in enumerate(self.readings):
            if reading.call.takes_action and not has_action:
                after |= {name: state[name] for name in reading.state_names}
                continue
            if number in self.graphs:
                own, own_state = self.graphs[number].run(self.module, inputs, state)
            else:
                own, own_state = reading.run(self.module, self.spaces, inputs, state)
            if "q" in outputs and "q" in own:
                own["q"] = torch.cat([outputs["q"], own["q"]], -1)
            outputs, after = outputs | own, after | own_state
        for name in ("logits", "q") if self.acts and self.layout.logits else ():
            if name in outputs:
                scores = at_least_float32(outputs[name])
                outputs[name] = self.layout.masked(scores, self.action_mask(inputs))
        return outputs, after

    def initial_state(self, batch: int) -> Tensors:
        like = float_reference(self)
        return {
            name: like.new_zeros(batch, *reading.call.slots[name].entry_shape)
            for reading in self.readings
            for name in reading.state_names
        }

    def for_inference(self) -> Self:
        if len(self.readings) < 2:
            return self
        lean = shallow_copy(self)
        lean.readings = self.readings[:1]
        lean._declare_action()
        return lean

    def batched(self) -> Self | None:
        if all(reading.call.batched for reading in self.readings):
            return self
        prober = Prober(self.module, self, self.calling)
        with with_nonzero_weights(self.module):
            acting = batched_reading(prober, self.readings[0])
        if acting is None:
            return None
        twin = shallow_copy(self)
        twin.readings = [acting, *self.readings[1:]]
        return twin

    def for_tracing(self) -> Self:
        from rlzoo.custom.calling.batched_graph import BatchedGraph

        for reading in self.readings:
            if reading.untraceable:
                raise RlzooError(f"{reading.untraceable}. {_way_to_export(reading)}")
        twin = shallow_copy(self)
        inputs = {name: x[:, 0] for name, x in self.example_inputs(3, 1).items()}
        state = {name: torch.full_like(x, 0.25) for name, x in self.initial_state(3).items()}
        for number, reading in enumerate(self.readings):
            if reading.call.takes_action or reading.exports_as_it_is:
                continue
            names = [*(leaf.key("obs") for leaf in self.obs_leaves), *self._fed_back()]
            taken = {name: inputs[name] for name in names}
            single = [{name: x[:1].clone() for name, x in part.items()} for part in (taken, state)]
            graph = twin.graphs[number] = BatchedGraph(self.module, reading, self.spaces, *single)
            got, wanted = (
                graph.run(self.module, taken, state),
                reading.run(self.module, self.spaces, taken, state),
            )
            tolerance = max(1e-3, 100 * torch.finfo(float_reference(self).dtype).eps)
            for name, value in (wanted[0] | wanted[1]).items():
                if not same((got[0] | got[1])[name], value, tolerance):
                    raise RlzooError(
                        f"{reading.call.path} computes its {name} partly outside torch, where an "
                        "export cannot follow. Name a part that takes tensors, with --call."
                    )
        return twin

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_mode(self.module, mode)
        return self

    def _declare_action(self) -> None:
        takers = [reading.call.takes_action for reading in self.readings]
        self.reads = ("action",) if any(takers) else ()
        self.reads += ("prev_action",) if self._fed_back() else ()
        self.optional_reads = () if takers[0] else ("action",)

    def _fed_back(self) -> list[str]:
        """The names of the inputs from the step before that the method which acts takes."""
        if self.readings and self.readings[0].call.takes_previous_action:
            return [leaf.key("prev_action") for leaf in self.layout.leaves]
        return []

    def _prefixed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"module.{name}" for name in names)


def _way_to_export(reading: Reading) -> str:
    if reading.prepares_in_numpy:
        return (
            "If that step normalises, name the network behind it with --call PART, and give the "
            "statistics with --normalize FILE. Otherwise use eager or .safetensors."
        )
    return (
        "Use eager or .safetensors, write it in torch (torch.where), or --call a part without it."
    )


def _require_same_bounds(model: Any, weights: Inputs, prefix: str, *_: Any) -> None:
    """Refuse weights that change the buffers from which the action's scale and shift were read."""
    for name in model.readings[0].transform.buffers:
        own = reduce(getattr, name.split("."), model.module)
        given = weights.get(f"{prefix}module.{name}")
        if given is not None and not same(own, given.to(own.dtype)):
            raise RlzooError(
                f"{name} is {given.flatten().tolist()} in these weights and "
                f"{own.flatten().tolist()} in the network, so they were trained for other bounds. "
                "Give those with --act."
            )
