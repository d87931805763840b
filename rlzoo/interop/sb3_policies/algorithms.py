"""Which of SB3's algorithms can train which network, and why the others cannot."""

from collections.abc import Callable, Iterator
from functools import partial

from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.nn.layers.statistics import has_batch_norm

#: Reasons why an algorithm cannot train a model. Each names the option that removes it, if any.
Obstacles = Iterator[str]


def _actor_critic(model: Model) -> Obstacles:
    outputs = model.output_ports
    if model.layout.means and "log_std" not in outputs:
        yield "its actor is deterministic, and so has no log-probability"
    elif model.layout.logits and "logits" not in outputs:
        yield "it gives Q-values, and no policy"
    elif "value" not in outputs:
        yield "it has no state value V(s), which critic.kind=value adds"
    else:
        yield from _scalar_critic(model, "value")
    if has_batch_norm(model):
        yield "its batch norms would give other log-probabilities in training than when acting"


def _maskable(model: Model) -> Obstacles:
    if model.layout.means:
        yield "masks need discrete actions"
    yield from _actor_critic(model)


def _soft_actor_critic(model: Model, *, quantiles: bool = False) -> Obstacles:
    if model.layout.units not in ("squashed", "beta"):
        yield "its actor does not sample within the action's bounds, as head.kind=squashed does"
    elif "action" not in model.reads or "q" not in model.output_ports:
        yield "it has no Q(s, a) critic, which critic.kind=q adds"
    elif not quantiles:
        yield from _scalar_critic(model, "q")
    elif "q_quantiles" not in model.output_ports:
        yield "its critic gives no quantiles, as it does with critic.quantiles=25 and no bins"


def _crossq(model: Model) -> Obstacles:
    yield from _soft_actor_critic(model)
    if not has_batch_norm(model):
        yield "without target networks its critic needs critic.block=renorm"


def _deterministic(model: Model) -> Obstacles:
    if not model.layout.means or "log_std" in model.output_ports:
        yield "its actor is not one continuous action, as with head.kind=deterministic"
    elif "action" not in model.reads or "q" not in model.output_ports:
        yield "it has no Q(s, a) critic, which critic.kind=q adds"
    else:
        yield from _scalar_critic(model, "q")


def _q_network(model: Model, *, quantiles: bool = False) -> Obstacles:
    outputs = model.output_ports
    if "q" not in outputs or not outputs["q"].acting:
        yield "it gives no Q-value for each action, as head.kind=q does"
    elif [group.count for group in model.layout.groups] != [1]:
        yield "the action is not a single Discrete"
    elif "value" in outputs:
        yield "nothing would train its V(s), which critic.kind=none removes"
    elif quantiles:
        if "q_quantiles" not in outputs or "q_fractions" in outputs:
            yield "it gives no fixed quantiles, as head.kind=quantile does"
    elif "q_atoms" in outputs or "q_quantiles" in outputs:
        yield "its head is distributional and the loss is scalar; head.kind=q makes it scalar too"


def _scalar_critic(model: Model, name: str) -> Obstacles:
    for output, option in (("atoms", "critic.bins=None"), ("quantiles", "critic.quantiles=1")):
        if f"{name}_{output}" in model.output_ports:
            yield f"its critic is distributional and the loss is scalar; {option} makes it scalar"


#: By the name of the algorithm's class.
ALGORITHMS: dict[str, Callable[[Model], Obstacles]] = {
    "PPO": _actor_critic,
    "A2C": _actor_critic,
    "RecurrentPPO": _actor_critic,
    "MaskablePPO": _maskable,
    "SAC": _soft_actor_critic,
    "TQC": partial(_soft_actor_critic, quantiles=True),
    "CrossQ": _crossq,
    "TD3": _deterministic,
    "DDPG": _deterministic,
    "DQN": _q_network,
    "QRDQN": partial(_q_network, quantiles=True),
}


def obstacles(model: Model, algorithm: str) -> list[str]:
    """Why the algorithm cannot train all of this model; empty if it can."""
    if not model.has_log_prob:
        return ["it gives no distribution over actions, and no Q-values"]
    found = list(ALGORITHMS[algorithm](model))
    if model.state_ports and algorithm != "RecurrentPPO":
        found.append("it is recurrent, and only RecurrentPPO carries a hidden state")
    elif with_role(model.input_ports, "prev_action") and algorithm != "RecurrentPPO":
        found.append("only RecurrentPPO can carry the previous action that it reads")
    if with_role(model.input_ports, "prev_reward"):
        found.append("SB3 gives a policy no rewards, so it needs core.prev_reward=False")
    if any(group.start for group in model.layout.groups):
        found.append("SB3 counts discrete actions from 0, and these have a `start`")
    if any(box.whole for box in model.layout.boxes):
        found.append("SB3 does not round the actions of an integer Box")
    return found


def algorithms_for(model: Model) -> list[str]:
    return [algorithm for algorithm in ALGORITHMS if not obstacles(model, algorithm)]
