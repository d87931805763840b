"""What a model takes: its spaces, its input ports, and what it refuses."""

from collections.abc import Collection, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.declared import DeclaredGraph
from rlzoo.contract.ports import SCALARS, TARGET_RETURN, Port, Ports, Role, by_name
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of, sample_leaf
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.tensors import Inputs, Tensors, flatten_last, float_reference, join


class Interface(nn.Module):
    """The part of `Model` that follows from its spaces and declarations, with nothing computed."""

    name: str
    #: Inputs besides the observation: prev_action, prev_reward, target_return, action, next_obs.
    reads: tuple[Role, ...] = ()
    #: The kinds of input that a caller may leave out.
    optional_reads: tuple[Role, ...] = ()
    #: The inputs of the observation that the critic reads and acting does not.
    critic_inputs: tuple[str, ...] = ()
    #: The leaves of the observation that it leaves out, and that a caller may pass all the same.
    unread: frozenset[str] = frozenset()
    #: The noise inputs without which it acts badly, and which an exported file therefore takes.
    acting_noise: tuple[str, ...] = ()
    #: What stands for the input `target_return` where a caller gives none.
    target_return: float = 0.0
    #: Whether its outputs choose an action.
    acts: bool = True
    #: Whether it can be called at all. A user's network that cannot is still counted.
    runs: bool = True
    #: Whether the observation's mask leaves also feed the network, so that it cannot do without.
    reads_mask_leaves: bool = True
    #: Why it cannot act, if more is known than that its outputs do not fit.
    obstacle: str = ""
    #: Whether it stands for an exported file, around which rlzoo clips, scales and masks.
    exported: bool = False
    #: False in the copy of such a model that gives only what the file itself does.
    adapts: bool = True
    #: Whether such a file takes `reset`, and clears its hidden state by itself.
    resets_itself: bool = False
    #: Only for a network that torch does not compute, and so cannot trace, train, cast or move.
    declared_graph: DeclaredGraph | None = None

    def bind(self, obs_space: Space[Any], act_space: Space[Any]) -> None:
        """Set the spaces. `create_model` does so for a subclass that passed none."""
        self.obs_space = obs_space
        self.act_space = act_space
        self.obs_leaves = [leaf for leaf in leaves_of(obs_space) if leaf.readable]
        self.layout = ActionLayout(act_space)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        self.mask_leaves = masks if sum(leaf.size for leaf in masks) == self.layout.logits else []
        #: Whether an exported file takes `action_mask` without being asked to.
        self.always_masks = bool(self.mask_leaves)
        if not self.obs_leaves:
            raise RlzooError(
                f"no network can read {shorten(describe(obs_space))}. The observation needs a "
                "Box, Discrete, MultiDiscrete or MultiBinary somewhere."
            )

    def bind_agents(self, count: int) -> None:
        """Give actions, masks and the policy's outputs an axis of agents, after [B, T]."""
        self.layout = self.layout.for_agents(count)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        fit = sum(leaf.size for leaf in masks) == count * self.layout.logits
        self.mask_leaves = masks if fit and all(f.shape[:1] == (count,) for f in masks) else []
        self.always_masks = bool(self.mask_leaves)

    def _leave_out(self, names: Collection[str]) -> None:
        """These leaves of the observation stay in its space, but are no inputs."""
        self.unread = self.unread.union(names)
        self.obs_leaves = [leaf for leaf in self.obs_leaves if leaf.key("obs") not in names]

    # Inputs

    @cached_property
    def input_ports(self) -> Ports:
        """The observation, what `reads` names, the mask, and what `noise_shapes` names."""
        unread = [] if self.reads_mask_leaves else self.mask_leaves
        roles: tuple[Role, ...] = ("obs", *(role for role in self.reads if role not in SCALARS))
        actions = self.layout.joint_leaves()
        ports = [
            Port.of_leaf(
                leaf,
                role,
                acting=role in ("obs", "prev_action"),
                required=role not in self.optional_reads and leaf not in unread,
            )
            for role in roles
            for leaf in (self.obs_leaves if role in ("obs", "next_obs") else actions)
        ]
        optional = (*self.optional_reads, TARGET_RETURN)
        ports += [Port(r, r, required=r not in optional) for r in SCALARS if r in self.reads]
        if self.layout.logits:
            ports.append(Port(MASK, "mask", self.layout.mask_shape, torch.bool, required=False))
        for name, shape in self.noise_shapes().items():
            acting = name in self.acting_noise
            ports.append(Port(name, "noise", shape, acting=acting, required=False))
        return by_name(ports)

    def aim_for(self, target_return: float) -> None:
        """Set the return that stands for the input `target_return`, also in Actors made later."""
        if TARGET_RETURN not in self.input_ports:
            raise RlzooError(f"a target return would have no effect: {self.name} reads none.")
        if not (isinstance(target_return, Real) and abs(float(target_return)) <= 1e30):
            given = shorten(repr(target_return))
            raise RlzooError(f"the target return must be a number within 1e30 of 0, not {given}.")
        self.target_return = float(target_return)

    def _with_target(self, inputs: Any) -> Any:
        """[B, T, ...] inputs with `target_return`. Faulty ones are left for validation to name."""
        first = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else None
        if not isinstance(first, Tensor) or TARGET_RETURN in inputs:
            return inputs
        usual = first.new_full(first.shape[:2], self.target_return, dtype=torch.float32)
        return {**inputs, TARGET_RETURN: usual}

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        """Unit normal inputs `noise.<name>` that replace its own draws. Each may be left out."""
        return {}

    def input_leaves(self) -> dict[str, Leaf]:
        """Each input that comes from a space, by name."""
        return {name: port.leaf for name, port in self.input_ports.items() if port.leaf}

    def example_inputs(self, batch: int = 1, time: int = 1, *, seed: int = 0) -> Tensors:
        """Random values in the spaces, on the model's device. Masks allow every action."""
        if batch < 1 or time < 1:
            raise RlzooError(f"batch and time must be at least 1, not {batch} and {time}.")
        rng = np.random.default_rng(seed)
        device = float_reference(self).device
        inputs = {}
        for name, port in self.input_ports.items():
            shape = (batch, time, *port.shape)
            if port.role in ("mask", "noise"):
                continue
            if device.type == "meta":
                inputs[name] = torch.empty(shape, dtype=port.dtype, device=device)
            elif port.leaf is None:
                inputs[name] = torch.from_numpy(rng.standard_normal(shape, np.float32))
            elif port.leaf in self.mask_leaves:
                inputs[name] = torch.ones(shape, dtype=port.dtype)
            else:
                inputs[name] = torch.from_numpy(sample_leaf(port.leaf, (batch, time), rng))
        return {name: tensor_on(value, device) for name, value in inputs.items()}

    def draw_noise(
        self, batch: int, time: int, generator: torch.Generator | None = None
    ) -> Tensors:
        """Unit normals for the noise inputs that acting needs, on the model's device."""
        device = float_reference(self).device
        return {
            name: torch.randn(batch, time, *shape, generator=generator, device="cpu").to(device)
            for name, shape in self.noise_shapes().items()
            if name in self.acting_noise
        }

    def action_mask(self, inputs: Inputs) -> Tensor | None:
        """The mask to apply to the logits or Q-values, if there is one."""
        return self.given_mask(inputs) if self.adapts else None

    def given_mask(self, inputs: Inputs) -> Tensor | None:
        """What is legal by both the `action_mask` input and the observation's own mask leaves."""
        mask = inputs[MASK].bool() if MASK in inputs else None
        if self.mask_leaves and self.mask_leaves[0].key("obs") in inputs:
            agent_axes = len(self.layout.agents)
            flags = [
                flatten_last(inputs[leaf.key("obs")].bool(), len(leaf.shape) - agent_axes)
                for leaf in self.mask_leaves
            ]
            mask = join(flags) if mask is None else mask & join(flags)
        return mask

    # Refusals

    def require_fitting_masks(self) -> None:
        """For a family whose encoder leaves the observation's mask out, which must then mask."""
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        if masks and (entries := sum(leaf.size for leaf in masks)) != self.layout.logits:
            raise RlzooError(
                f"the observation's {MASK} has {entries} entries, but the action needs "
                f"{self.layout.logits}. Give the matching --act."
            )
        self.mask_leaves, self.always_masks = masks, bool(masks)

    def require_running(self) -> None:
        if not self.runs:
            raise RlzooError(f"{self.name} can be inspected, but not run: {self.obstacle}")

    def require_torch(self, treated: str) -> None:
        if self.declared_graph is not None:
            raise RlzooError(
                f"{self.name} cannot be {treated}: it is a finished graph, which runs as it was "
                "exported, on the CPU. Use the checkpoint that it came from."
            )

    def require_policy(self) -> None:
        if not self.acts and self.obstacle:
            raise UnfitSpaceError(f"{self.name} cannot act: {self.obstacle}")
        if not self.acts:
            raise UnfitSpaceError(
                f"{self.name} is not a policy: it gives no logits, mean or Q-values for "
                f"{shorten(describe(self.act_space))}, so it cannot act."
            )
