"""A model as a TensorDict module: its inputs and hidden state by TorchRL's names."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.func import functional_call
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer
from torchrl.modules import recurrent_mode

from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, Port, with_role
from rlzoo.errors import RlzooError
from rlzoo.interop.torchrl_modules.actions import decoded
from rlzoo.interop.torchrl_modules.sequences import Runs
from rlzoo.torch_tools.modes import in_mode
from rlzoo.torch_tools.private import is_vmapped
from rlzoo.torch_tools.tensors import Inputs, Tensors

Key = str | tuple[str, ...]
IS_INIT, STEP_NUMBER = "is_init", "recurrent_state_number"


class Primer(TensorDictPrimer):  # type: ignore[misc]
    """Starts each episode from zeros, and hands on the action and the reward if they are read."""

    def __init__(self, primers: dict[Key, Any], action: Port | None) -> None:
        super().__init__(primers, expand_specs=True)
        self.action = action

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> Any:
        batch_shape = tensordict.batch_size
        if self.action and self.action.leaf:
            action = decoded(self.action.leaf, tensordict["action"], batch_shape)
            next_tensordict["prev_action"] = action
        if "prev_reward" in self.primers:
            next_tensordict["prev_reward"] = next_tensordict["reward"].reshape(batch_shape).float()
        return super()._step(tensordict, next_tensordict)


class ModelRunner(TensorDictModuleBase):
    """Runs a model, and owns only the given `parameters` of it.

    TorchRL's losses swap a module's tensors for detached, stacked or target ones. So the model is
    no submodule, and each call lends it the tensors that this module then has.
    """

    model: Model
    in_keys: list[Any]
    out_keys: list[Any]

    def __init__(
        self,
        model: Model,
        parameters: Iterable[nn.Parameter],
        keys: Mapping[str, Key],
        out_keys: list[Key],
    ) -> None:
        """`keys` has the TensorDict's key for each input that it reads."""
        super().__init__()
        vars(self)["model"] = model
        owned = set(parameters)
        weights = {name: p for name, p in model.named_parameters() if p in owned}
        #: The model's own tensors that this module holds too, by their names in the model.
        self.originals: Tensors = {**weights, **dict(model.named_buffers())}
        for name, tensor in self.originals.items():
            register: Any = self.register_parameter if name in weights else self.register_buffer
            register(_without_dots(name), tensor)
        self.input_keys = dict(keys)
        self.state_keys = {n: f"recurrent_state_{n.replace('.', '_')}" for n in model.state_ports}
        self.carried = [*self.state_keys.values(), STEP_NUMBER] if self.state_keys else []
        self.in_keys = [*keys.values(), *self.carried, *([IS_INIT] if self.carried else [])]
        self.out_keys = [*out_keys, *(("next", key) for key in self.carried)]

    def make_tensordict_primer(self) -> Any:
        """The transform that TorchRL's `get_primers_from_module` and its collectors look for."""
        model = self.model
        ports: dict[Key, Port] = {key: model.state_ports[n] for n, key in self.state_keys.items()}
        ports |= {port.name: port for port in with_role(model.input_ports, *FEEDBACK)}
        primers = {key: Unbounded(port.shape, dtype=port.dtype) for key, port in ports.items()}
        if self.carried:
            primers[STEP_NUMBER] = Unbounded((1,), dtype=torch.int64)
        return Primer(primers, ports.get("prev_action"))

    def lacks_transforms(self, what: str) -> RlzooError:
        return RlzooError(
            f"{self.model.name} reads {what}, which the environment does not hand on. Add that: "
            "env = env.append_transform(torchrl.modules.get_env_transforms_from_module(actor))"
        )

    def entry(self, tensordict: TensorDictBase, key: Key) -> Tensor:
        value: Tensor | None = tensordict.get(key, None)
        if value is None and key in (IS_INIT, *FEEDBACK):
            raise self.lacks_transforms(str(key))
        if value is None:
            found = ", ".join(map(str, tensordict.exclude("next").keys(True, True)))
            raise RlzooError(
                f"{self.model.name} reads {key!r}, but the TensorDict has {found}. "
                "observation_key= names the key of an observation."
            )
        return value

    def inputs_of(self, tensordict: TensorDictBase) -> Tensors:
        """[steps, ...] each, with all batch axes joined."""
        inputs = {}
        for name, key in self.input_keys.items():
            port, value = self.model.input_ports[name], self.entry(tensordict, key)
            if port.leaf:
                value = decoded(port.leaf, value, tensordict.batch_size)
            inputs[name] = value.reshape(-1, *port.shape).to(port.dtype)
        return inputs

    def state_of(self, tensordict: TensorDictBase, device: torch.device) -> Tensors:
        """The hidden state that is stored with each step, or zeros."""
        state = {}
        for name, key in self.state_keys.items():
            port, value = self.model.state_ports[name], tensordict.get(key, None)
            if value is None:
                value = torch.zeros(
                    tensordict.numel(), *port.shape, dtype=port.dtype, device=device
                )
            state[name] = value.reshape(-1, *port.shape)
        return state

    def numbering(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Whether each step starts an episode, and its number; shaped as the batch."""
        is_init = self.entry(tensordict, IS_INIT).reshape(tensordict.batch_size)
        unnumbered = torch.zeros_like(is_init, dtype=torch.int64)
        return is_init, tensordict.get(STEP_NUMBER, unnumbered).reshape(is_init.shape)

    def outputs_of(self, tensordict: TensorDictBase, names: list[str]) -> Tensors:
        """These outputs, shaped as the batch. Each run of steps starts from its stored state.

        Outside of TorchRL's recurrent mode, which its losses set, each step is a run of its own.
        """
        inputs = self.inputs_of(tensordict)
        state = self.state_of(tensordict, next(iter(inputs.values())).device)
        # GAE maps over the batch itself, whose runs can then not be laid out.
        has_time = tensordict.ndim and not any(map(is_vmapped, inputs.values()))
        if state and has_time and recurrent_mode():
            runs = Runs(*self.numbering(tensordict))
            inputs = {name: runs.spread(value) for name, value in inputs.items()}
            state = {name: value[runs.first] for name, value in state.items()}
            outputs = {n: runs.gather(x) for n, x in self.call(inputs, state, names)[0].items()}
        else:
            outputs, _ = self.step(inputs, state, names)
        return self.as_batch(tensordict, outputs)

    def as_batch(self, tensordict: TensorDictBase, steps: Inputs) -> Tensors:
        return {n: x.reshape((*tensordict.batch_size, *x.shape[1:])) for n, x in steps.items()}

    def step(
        self, inputs: Inputs, state: Inputs, only: list[str] | None
    ) -> tuple[Tensors, Tensors]:
        outputs, state = self.call({n: x.unsqueeze(1) for n, x in inputs.items()}, state, only)
        return {name: value[:, 0] for name, value in outputs.items()}, state

    def call(
        self, inputs: Inputs, state: Inputs, only: list[str] | None
    ) -> tuple[Tensors, Tensors]:
        in_loss = bool(recurrent_mode())
        tensors = {name: getattr(self, _without_dots(name)) for name in self.originals}
        if in_loss:
            # TorchRL never updates its copies of buffers, so targets read the model's statistics.
            device = next(iter(inputs.values())).device
            tensors |= {name: x.to(device) for name, x in self.model.named_buffers()}
        swapped = {name: x for name, x in tensors.items() if x is not self.originals[name]}
        # In train mode, a batch norm would mix the environments of a collector.
        with in_mode(self.model, training=in_loss and self.training):
            result: tuple[Tensors, Tensors] = (
                functional_call(self.model, swapped, (inputs, state), {"only": only})
                if swapped
                else self.model(inputs, state, only=only)
            )
        return result


def _without_dots(name: str) -> str:
    """TorchRL's losses allow no dot in the name of a tensor."""
    return f"model/{name.replace('.', '/')}"
