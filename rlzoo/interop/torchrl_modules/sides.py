"""What the actor and the critic of a model each write into a TensorDict."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import recurrent_mode

from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_names
from rlzoo.interop.torchrl_modules.network import STEP_NUMBER, Key, ModelRunner
from rlzoo.interop.torchrl_modules.sequences import first_numbers, is_first
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, cleared


def carries_critic(model: Model) -> bool:
    """Whether the critic has a hidden state of its own. No collector runs it, so the actor must."""
    return any(not port.acting for port in model.state_ports.values())


class ActorNetwork(ModelRunner):
    """Writes the outputs that choose an action and, when acting, the next hidden state."""

    def __init__(self, model: Model, keys: Mapping[str, Key]) -> None:
        groups = model.parameter_groups()
        owned = ["actor", "shared", "critic"] if carries_critic(model) else ["actor", "shared"]
        acting = acting_names(model.output_ports)
        out_keys: list[Key] = ["action_value"] if acting == ["q"] else [*acting]
        super().__init__(model, [p for group in owned for p in groups[group]], keys, out_keys)
        self.is_distributional = acting == ["q"] and "q_atoms" in model.output_ports
        self.outputs = ["q", "q_atoms"] if self.is_distributional else acting
        self.out_keys += self.carried

    def forward(self, tensordict: TensorDictBase) -> Any:
        if recurrent_mode():
            outputs = self.outputs_of(tensordict, self.outputs)
        else:
            outputs = self.act(tensordict)
        return tensordict.update(self.renamed(outputs))

    def act(self, tensordict: TensorDictBase) -> Tensors:
        inputs = self.inputs_of(tensordict)
        device = next(iter(inputs.values())).device
        state = self.state_of(tensordict, device)
        if state:
            is_init, number = self.numbering(tensordict)
            if (is_first(number) & ~is_init).any():
                raise self.lacks_transforms("its hidden state")
            # Training starts from what is stored with a step, so that is where a reset must show.
            number = torch.where(is_init, first_numbers(number), number)
            state = {name: cleared(value, is_init.flatten()) for name, value in state.items()}
            self.store(tensordict, (), state, number)
        if exploration_type() in (ExplorationType.RANDOM, None):
            for name, shape in self.model.noise_shapes().items():
                inputs[name] = torch.randn(tensordict.numel(), *shape, device=device)
        only = None if carries_critic(self.model) else self.outputs
        outputs, state = self.step(inputs, state, only)
        if state:
            self.store(tensordict, ("next",), state, torch.where(number > 0, number + 1, 0))
        return self.as_batch(tensordict, {name: outputs[name] for name in self.outputs})

    def store(
        self,
        tensordict: TensorDictBase,
        place: tuple[str, ...],
        state: Inputs,
        number: torch.Tensor,
    ) -> None:
        for name, value in self.as_batch(tensordict, state).items():
            tensordict.set((*place, self.state_keys[name]), value)
        tensordict.set((*place, STEP_NUMBER), number.unsqueeze(-1))

    def renamed(self, outputs: Tensors) -> dict[str, Any]:
        if not self.is_distributional:
            return {"action_value": outputs["q"]} if "q" in outputs else outputs
        # TorchRL takes log-probabilities, [..., atoms, actions]. An illegal action gets no more
        # than the lowest return.
        atoms = outputs["q_atoms"]
        lowest = (torch.arange(atoms.shape[-1], device=atoms.device) == 0).to(atoms.dtype)
        atoms = torch.where(outputs["q"].unsqueeze(-1) > ILLEGAL / 2, atoms, lowest)
        return {"action_value": atoms.clamp(min=1e-30).log().transpose(-1, -2)}


class CriticNetwork(ModelRunner):
    """Writes V(s) or one Q(s, a), as [..., 1]."""

    def __init__(self, model: Model, keys: Mapping[str, Key]) -> None:
        groups = model.parameter_groups()
        self.output = "value" if "value" in model.output_ports else "q"
        self.key = "state_value" if self.output == "value" else "state_action_value"
        super().__init__(model, groups["critic"] + groups["shared"], keys, [self.key])

    def forward(self, tensordict: TensorDictBase) -> Any:
        estimate = self.outputs_of(tensordict, [self.output])[self.output]
        return tensordict.set(self.key, estimate.reshape(*tensordict.batch_size, 1))
