"""The policies of rsl_rl 3, and the models of its later versions."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.libraries.convention import (
    CRITIC,
    Constructor,
    Convention,
    Decision,
    Part,
    Step,
    derives_from,
    torch_parts,
)
from rlzoo.errors import MissingError, RlzooError, shorten
from rlzoo.spaces.leaves import leaves_of, total_size
from rlzoo.torch_tools.tensors import Tensors

# The group that rsl_rl gives to a set of observations which has no group of its own name.
_POLICY = "policy"


class RslRlModule(Convention):
    library = "rsl_rl"
    looks_up_keys = True

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        super().__init__(network, spaces, options)
        self.is_model = _is_model(type(network))
        self.method = "forward" if self.is_model else "act_inference"
        #: For an observation that is no Dict: the groups under which it is given.
        self.groups: list[str] = []
        if not spaces.leaves[0].path:
            own = getattr(network, "obs_groups", {})
            sets = {_POLICY: own} if self.is_model else own
            acting = [*sets.get(_POLICY, []), *getattr(network, "obs_groups_2d", [])]
            if len(acting) > 1:
                names = shorten(", ".join(acting), 200)
                raise RlzooError(f"it reads {names}. Give --obs as a Dict that has those keys.")
            self.groups = [*acting, *(x for groups in sets.values() for x in groups)] or [_POLICY]

    @staticmethod
    def recognises(kind: type) -> bool:
        """The policies of version 3 have no common base, and those before take no groups."""
        if _is_model(kind):
            return True
        if not (issubclass(kind, nn.Module) and hasattr(kind, "act_inference")):
            return False
        constructors = (vars(base).get("__init__") for base in kind.__mro__)
        plain = filter(inspect.isfunction, constructors)
        return any("obs_groups" in inspect.signature(each).parameters for each in plain)

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        example = {leaf.name or _POLICY: torch.zeros(1, *leaf.shape) for leaf in leaves_of(obs)}
        actions = total_size(act)
        obs_set = given.get("obs_set", "actor")
        own = dict(given.get("obs_groups", {}))
        groups = {name: [x] if isinstance(x, str) else list(x) for name, x in own.items()}
        if not leaves_of(obs)[0].path:
            example |= {name: example[_POLICY] for names in groups.values() for name in names}
        usual = groups.get(_POLICY) or ([_POLICY] if _POLICY in example else list(example))
        for name in [obs_set] if _is_model(kind) else [_POLICY, "critic", "teacher"]:
            if name not in {*groups, *example} and _POLICY not in {*groups, *example} and usual[1:]:
                raise MissingError(
                    f"{kind.__name__} needs to know which observations it reads, in their order. "
                    f'Add: --set "obs_groups.{name}=[{shorten(", ".join(usual), 200)}]"'
                )
            groups.setdefault(name, [name] if name in example else usual)
        arguments = {"obs": _as_groups(example, 1), "obs_groups": groups}
        if not _is_model(kind):
            return [Constructor(arguments | {"num_actions": actions}, applied=("obs_groups",))]
        width = 1 if obs_set == "critic" else actions
        arguments |= {"obs_set": obs_set, "output_dim": width}
        return [Constructor(arguments, applied=("obs_groups",))]

    def act(self, network: Any, step: Step) -> Decision:
        method = network if self.is_model else network.act_inference
        result, state = self._call(network, method, step, "")
        if result.shape[1:] == (1,) and step.spaces.layout.means != 1:
            return Decision(state=state, outputs={"value": result[:, 0]})
        return Decision(result, state=state)

    def sampled_from(self, network: Any, step: Step) -> Sequence[Part]:
        if not self.is_model:
            self._call(network, network.act, step, "")
            return torch_parts(network.distribution)
        self._call(network, lambda obs: network(obs, stochastic_output=True), step, "")
        own = network.distribution
        if derives_from(type(own), "rsl_rl", "SquashedGaussianDistribution"):
            low, high = own.range_offset - own.range_scale, own.range_offset + own.range_scale
            return [Part(torch.distributions.Normal(*own.params), True, low, high)]
        if derives_from(type(own), "rsl_rl", "BetaDistribution"):
            return [Part(torch.distributions.Beta(*own.params), False, *own.action_range)]
        return torch_parts(getattr(own, "_distribution", own))

    def criticise(self, network: Any, step: Step) -> Decision:
        if self.is_model or not hasattr(network, "evaluate"):
            return Decision()
        result, state = self._call(network, network.evaluate, step, CRITIC)
        if hasattr(network, "teacher"):
            return Decision(state=state, outputs={"output.teacher": result})
        return Decision(state=state, outputs={"value": result.reshape(step.batch_size)})

    def _call(self, network: Any, method: Any, step: Step, prefix: str) -> tuple[Tensor, Tensors]:
        """Call a method. Its recurrent layers keep their hidden state in an attribute."""
        memories = list(_memories(network))
        before = []
        for name, memory, attribute in memories:
            keys = (f"{prefix}{name}.{half}" for half in "hc")
            given = [step.state[k].transpose(0, 1).contiguous() for k in keys if k in step.state]
            before.append(given[0] if len(given) == 1 else tuple(given) or None)
            setattr(memory, attribute, before[-1])
        obs = dict.fromkeys(self.groups, step.nested()) or step.nested()
        result = method(_as_groups(obs, step.batch_size))
        state = {}
        for (name, memory, attribute), old in zip(memories, before, strict=True):
            if (new := getattr(memory, attribute)) is not old:
                for half, x in zip("hc", new if isinstance(new, tuple) else [new], strict=False):
                    state[f"{prefix}{name}.{half}"] = x.transpose(0, 1)
        return result, state


def _is_model(kind: type) -> bool:
    return derives_from(kind, "rsl_rl", "MLPModel")


def _as_groups(obs: dict[str, Tensor], batch_size: int) -> Any:
    tensordict = sys.modules.get("tensordict")
    return tensordict.TensorDict(obs, [batch_size]) if tensordict else obs


def _memories(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for name, module in network.named_modules():
        if derives_from(type(module), "rsl_rl", "Memory", "RNN"):
            # Version 3.0 has the plural.
            yield (
                name,
                module,
                "hidden_state" if hasattr(module, "hidden_state") else "hidden_states",
            )
