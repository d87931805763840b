"""What models with a tower that acts, and maybe one that only trains, have in common."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from rlzoo.contract.model import Model
from rlzoo.contract.ports import Ports, by_name
from rlzoo.contract.validation import with_time
from rlzoo.errors import RlzooError
from rlzoo.nn.layers.renorm import renormalises, update_renorms
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared, float_reference


class TwoSided(Model):
    """A subclass declares its `state_ports`, and every episode starts from zeros."""

    def initial_state(self, batch: int) -> Tensors:
        if batch < 1:
            raise RlzooError(f"batch must be at least 1, not {batch}.")
        like = float_reference(self)
        return {name: like.new_zeros(batch, *p.shape) for name, p in self.state_ports.items()}

    def carried(self, after: Inputs, state: Inputs, reset: Tensor | None) -> Tensors:
        """The memory of a tower that did not run stays, but does not outlive its episode."""
        ended = reset.any(1) if reset is not None and reset.dim() == 2 else reset
        return {n: after[n] if n in after else cleared(state[n], ended) for n in self.state_ports}

    def update_statistics(self, inputs: Inputs) -> None:
        super().update_statistics(inputs)
        if renormalises(self):
            steps = with_time(self.input_ports, inputs)
            update_renorms(self, lambda: self(steps))

    @cached_property
    def input_ports(self) -> Ports:
        """The critic's own leaves may be left out, unless its memory needs every step."""
        needed = any(not port.acting for port in self.state_ports.values())
        return by_name(
            replace(port, acting=False, required=needed) if name in self.critic_inputs else port
            for name, port in super().input_ports.items()
        )
