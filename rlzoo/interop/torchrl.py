"""Zoo models as TorchRL modules that share their weights. It needs the `torchrl` extra."""

from typing import Any

from torch import nn

from rlzoo.contract.model import Model, require_model
from rlzoo.contract.ports import FEEDBACK, with_role
from rlzoo.errors import RlzooError, require_extra, shorten
from rlzoo.models.policy.network import Policy
from rlzoo.nn.layers.statistics import has_batch_norm
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import MASK, Leaf
from rlzoo.torch_tools.copies import shallow_copy

require_extra("torchrl", "rlzoo.interop.torchrl", "torchrl", "tensordict")

from torchrl.envs import ExplorationType
from torchrl.modules import DistributionalQValueActor, ProbabilisticActor, QValueActor
from torchrl.objectives import SACLoss

from rlzoo.interop.torchrl_modules.actions import PolicyDistribution, action_spec
from rlzoo.interop.torchrl_modules.network import Key
from rlzoo.interop.torchrl_modules.sides import ActorNetwork, CriticNetwork, carries_critic


def actor(
    model: Model,
    *,
    categorical_action_encoding: bool = False,
    observation_key: Key | None = None,
    action_mask_key: Key | None = None,
) -> Any:
    """The model's policy as a ProbabilisticActor or, for a Q-network, a QValueActor.

    Discrete actions are one-hot unless `categorical_action_encoding` is set, as for `GymEnv`.
    `observation_key` is the key of the observation, or the one that a Dict's keys lie under.
    `action_mask_key` names a mask that is no part of the model's observation.

    >>> env = GymEnv("CartPole-v1")
    >>> env.rollout(5, actor(rlzoo.create_model("mlp", "4", "2")))["action"].shape
    torch.Size([5, 2])
    """
    _require_usable(model)
    keys = _input_keys(model, observation_key, for_critic=carries_critic(model))
    if action_mask_key is not None:
        if MASK not in model.input_ports:
            raise RlzooError(f"a mask needs discrete actions, and {model.name} has none.")
        keys[MASK] = action_mask_key
    network = ActorNetwork(model, keys)
    leaf = model.layout.leaves[0]
    spec = action_spec(leaf, categorical_action_encoding)
    if "q" not in network.outputs:
        return ProbabilisticActor(
            network,
            in_keys=network.outputs,
            spec=spec,
            distribution_class=PolicyDistribution,
            distribution_kwargs={
                "layout": model.layout,
                "exploration": model.exploration,
                "spec": spec,
                "on_policy": "value" in model.output_ports,
            },
            default_interaction_type=ExplorationType.RANDOM,
            return_log_prob=leaf.categorical or leaf.binary or "log_std" in network.outputs,
        )
    if leaf.shape or "q_quantiles" in model.output_ports:
        raise RlzooError(
            f"TorchRL's DQN losses cannot train {model.name}. They take a single Discrete action, "
            "and head.kind=q or c51, as in dqn, dueling-dqn, pqn, r2d2, c51 and rainbow."
        )
    if network.is_distributional:
        bins: Any = model.bins
        support = bins.support().to(next(model.parameters()).device)
        greedy = DistributionalQValueActor(network, support, spec=spec, make_log_softmax=False)
    else:
        greedy = QValueActor(network, spec=spec)
    if not categorical_action_encoding:
        greedy.module[-1].register_forward_hook(_first_of_ties)
    return greedy


def _first_of_ties(module: Any, inputs: Any, step: Any) -> None:
    """TorchRL marks every action whose Q-value is the largest, and its losses then go wrong."""
    marked = step["action"]
    step["action"] = marked * (marked.cumsum(-1) == 1)
    if "chosen_action_value" in module.out_keys:
        step["chosen_action_value"] = (step["action"] * step["action_value"]).sum(-1, keepdim=True)


def critic(model: Model, *, observation_key: Key | None = None) -> Any:
    """The model's V(s) as a module that writes `state_value`, or its first Q(s, a).

    That one reads `action` and writes `state_action_value`. `SACLoss` and `TD3Loss` would train
    new copies of it, and leave the model's own as it is; `sac_loss` trains the model's.
    `observation_key` is as in `actor`.

    >>> critic(rlzoo.create_model("mlp", "4", "2")).out_keys
    ['state_value']
    """
    return _critics(model, observation_key)[0]


def sac_loss(model: Model, *, observation_key: Key | None = None, **settings: Any) -> Any:
    """TorchRL's SACLoss on the model's actor and on all of its critics. `settings` go to it.

    Optimise `loss.parameters()`: the loss holds the critics stacked, and the model's weights become
    views of that stack. `observation_key` is as in `actor`.

    >>> loss = sac_loss(rlzoo.create_model("sac", "3", "box:1"))
    >>> optimizer = torch.optim.Adam(loss.parameters())
    """
    critics = _critics(model, observation_key)
    if critics[0].output != "q" or "log_std" not in model.output_ports:
        raise RlzooError(
            f"SAC needs a stochastic actor and a Q(s, a) critic, and {model.name} lacks one. "
            "Choose sac or simba, or set head.kind=squashed and critic.kind=q."
        )
    policy = actor(model, observation_key=observation_key)
    loss = SACLoss(policy, critics, num_qvalue_nets=len(critics), **settings)
    # Of a weight that all critics have in common, the loss holds only a view.
    loss.common_weights = nn.ParameterList()
    for name, weight in critics[0].named_parameters():
        stack = loss.qvalue_network_params[name]
        if isinstance(stack, nn.Parameter):
            for each, own in zip(critics, stack.data, strict=True):
                each.get_parameter(name).data = own
        else:
            loss.common_weights.append(weight)
    return loss


def _critics(model: Model, observation_key: Key | None) -> list[CriticNetwork]:
    _require_usable(model)
    outputs = model.output_ports
    name = "value" if "value" in outputs else "q"
    if name not in outputs or outputs[name].acting:
        raise RlzooError(
            f"{model.name} has no critic. A Q-network needs none: DQNLoss takes actor(model). "
            "For another, set critic.kind=value or q."
        )
    if f"{name}_atoms" in outputs or f"{name}_quantiles" in outputs:
        raise RlzooError(
            f"the critic of {model.name} is distributional, and the losses of PPO and SAC are "
            "scalar. Set critic.bins=None and critic.quantiles=1, or choose mlp, sac or simba."
        )
    if name == "value" and has_batch_norm(model):
        raise RlzooError(
            f"the batch norms of {model.name} would give other log-probabilities in training than "
            "when acting. Choose a network without them."
        )
    keys = _input_keys(model, observation_key, for_critic=True)
    if name == "q":
        keys["action"] = "action"
    count = outputs[name].shape[0] if outputs[name].shape else 1
    models = [_with_one_critic(model, index) for index in range(count)] if count > 1 else [model]
    return [CriticNetwork(each, keys) for each in models]


def _with_one_critic(model: Model, index: int) -> Model:
    """The model on the same tensors, with only one of its Q(s, a) critics."""
    if not isinstance(model, Policy) or model.critic is None:
        raise RlzooError(
            f"TorchRL takes one Q(s, a) in each module, and those of {model.name} cannot be taken "
            "apart. Choose a model such as sac or simba."
        )
    twin, own = shallow_copy(model), shallow_copy(model.critic)
    head: Any = shallow_copy(own.head)
    head.critics = head.critics[index : index + 1]
    twin.critic, own.head = own, head
    return twin


def _require_usable(model: Model) -> None:
    require_model(model)
    model.require_policy()
    model.require_answers()
    if not model.has_log_prob or model.layout.agents or "target_return" in model.reads:
        raise RlzooError(
            f"TorchRL's losses cannot train {model.name}. They train a single agent's actor-critic "
            "or Q-network, such as mlp, lstm, sac, simba and dqn."
        )
    leaf = model.layout.leaves[0]
    if leaf.path or (leaf.categorical and leaf.bounds[0].any()):
        raise RlzooError(
            f"the action is {shorten(describe(model.act_space))}. For TorchRL it must be one Box, "
            "Discrete, MultiDiscrete or MultiBinary, without a `start`."
        )


def _input_keys(model: Model, observation_key: Key | None, *, for_critic: bool) -> dict[str, Key]:
    """The TensorDict's key for each input of the model."""
    keys: dict[str, Key] = {
        port.name: _observation_key(port.leaf, observation_key)
        for port in with_role(model.input_ports, "obs")
        if port.leaf and (port.acting or for_critic)
    }
    return keys | {port.name: port.name for port in with_role(model.input_ports, *FEEDBACK)}


def _observation_key(leaf: Leaf, given: Key | None) -> Key:
    """Where `GymEnv` puts this part of the observation, unless a key is given."""
    if any(not isinstance(step, str) for step in leaf.path):
        raise RlzooError("TorchRL has no keys for the parts of a Tuple. Make it a Dict.")
    prefix = (given,) if isinstance(given, str) else given or ()
    if path := (*prefix, *map(str, leaf.path)):
        return path[0] if len(path) == 1 else path
    is_picture = holds_pixels(leaf) and len(leaf.shape) == 3 and leaf.shape[-1] == 3
    return "pixels" if is_picture else "observation"
