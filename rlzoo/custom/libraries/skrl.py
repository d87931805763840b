"""skrl's models, of versions 1 and 2."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.contract.ports import Role
from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.libraries.convention import (
    Constructor,
    Convention,
    Decision,
    Part,
    Step,
    derives_from,
    torch_parts,
)
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.modes import in_mode
from rlzoo.torch_tools.tensors import Tensors, flatten_last, join

_SAMPLING = (
    "GaussianMixin",
    "MultivariateGaussianMixin",
    "CategoricalMixin",
    "MultiCategoricalMixin",
)


class SkrlModel(Convention):
    library = "skrl"
    method = "act"

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        super().__init__(network, spaces, options)
        self.known.add("role")
        self.role = str(options.get("role", "policy"))
        self.samples = derives_from(type(network), "skrl", *_SAMPLING) and self.role != "value"
        self.is_shared = self.samples and derives_from(type(network), "skrl", "DeterministicMixin")
        #: The layers and the width of each tensor of the hidden state.
        self.sizes = network.get_specification().get("rnn", {}).get("sizes", [])
        # Version 2 calls the observation so, and keeps "states" for what a critic knows besides.
        self.keys = ["observations", "states"] if hasattr(network, "num_states") else ["states"]
        if getattr(network, "num_states", 0) not in (0, network.num_observations):
            self.keys.remove("states")

    @staticmethod
    def recognises(kind: type) -> bool:
        return derives_from(kind, "skrl", "Model") and issubclass(kind, torch.nn.Module)

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        device = torch.get_default_device()
        offered = {"observation_space": obs, "action_space": act, "device": device}
        return [Constructor(offered=offered | {"state_space": obs, "num_envs": 1})]

    def initial_state(self, network: Any) -> Tensors:
        return {f"h{n}": torch.zeros(size[0], *size[2:]) for n, size in enumerate(self.sizes)}

    def act(self, network: Any, step: Step) -> Decision:
        result, extras = self._call(network, step, self.role)
        state, layout = self._next_state(step, extras), step.spaces.layout
        if self.samples:
            action = extras.get("mean_actions", result)
            return Decision(_unflattened(action, step), self._parts(network), state)
        width = result.shape[1:].numel()
        if self.role != "value" and not layout.means and width == layout.logits:
            return Decision(result.argmax(-1), state=state)
        if self.role != "value" and not layout.logits and width == layout.means:
            return Decision(_unflattened(result, step), state=state)
        outputs = {"value": result.reshape(-1)} if width == 1 else {"features": result}
        return Decision(state=state, outputs=outputs)

    def criticise(self, network: Any, step: Step) -> Decision:
        if not self.is_shared:
            return Decision()
        value, _ = self._call(network, step, "value")
        return Decision(outputs={"value": value.reshape(step.batch_size)})

    def other_calls(self, network: Any) -> list[tuple[tuple[Role, ...], str]]:
        return [] if self.samples else [(("action",), "act")]

    def run(self, network: Any, step: Step) -> Decision:
        """For a critic of actions."""
        leaves = step.spaces.layout.leaves
        parts = [flatten_last(step.inputs[leaf.key("action")], len(leaf.shape)) for leaf in leaves]
        q, extras = self._call(network, step, "critic", taken_actions=join(parts).to(step.like))
        return Decision(state=self._next_state(step, extras), outputs={"q": q})

    def _call(self, network: Any, step: Step, role: str, **more: Tensor) -> tuple[Tensor, Any]:
        # skrl's environments give one vector, in which a discrete value is its number.
        leaves = [flatten_last(step.leaves[x.key("obs")], len(x.shape)) for x in step.spaces.leaves]
        inputs: dict[str, Any] = dict.fromkeys(self.keys, join(leaves)) | more
        if self.sizes:
            inputs["rnn"] = [x.transpose(0, 1).contiguous() for x in step.state.values()]
        if self.sizes and network.training:
            # In train mode, a recurrent model cuts the batch into sequences.
            with in_mode(network, training=False):
                result = network.act(inputs, role=role)
        else:
            result = network.act(inputs, role=role)
        return result[0], result[-1]

    def _next_state(self, step: Step, extras: Any) -> Tensors:
        after = extras["rnn"] if self.sizes else []
        return {name: x.transpose(0, 1) for name, x in zip(step.state, after, strict=True)}

    def _parts(self, network: Any) -> list[Part]:
        if derives_from(type(network), "skrl", "MultiCategoricalMixin"):
            # `distribution` gives only the first of them.
            return torch_parts(getattr(network, "_mc_distributions", None))
        return torch_parts(network.distribution(role=self.role))


def _unflattened(action: Tensor, step: Step) -> Any:
    layout = step.spaces.layout
    sizes = [leaf.size for leaf in layout.leaves]
    if len(sizes) == 1 and not layout.leaves[0].path:
        return action
    paths = (leaf.path for leaf in layout.leaves)
    return assemble(layout.space, dict(zip(paths, action.split(sizes, -1), strict=True)).get)
