"""Zoo networks as Stable-Baselines3 policies, and their encoders as features extractors.

It needs the `sb3` extra. Archives name `ZooPolicy` and `ZooExtractor` by this module's path.
"""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.build import create_model
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.registry import load_catalog
from rlzoo.errors import RlzooError, choose, require_extra
from rlzoo.nn.layers.statistics import keeps_statistics
from rlzoo.spaces.images import is_sb3_image
from rlzoo.spaces.leaves import Leaf, leaves_of

require_extra("sb3", "rlzoo.interop.sb3", "stable_baselines3")

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from rlzoo.interop.sb3_policies.algorithms import ALGORITHMS, algorithms_for
from rlzoo.interop.sb3_policies.base import ModelPolicy
from rlzoo.interop.sb3_policies.network import NetworkRecipe, network_of, plan_for
from rlzoo.interop.sb3_policies.off_policy import ContinuousPolicy, QPolicy
from rlzoo.interop.sb3_policies.on_policy import OnPolicy

#: What an option stands for, and those of its values that SB3's own policies have too.
_BEYOND_SB3: dict[str, tuple[str, tuple[Any, ...]]] = {
    "core.kind": ("its recurrent core", ("none",)),
    "neck.block": ("its neck's blocks", ("dense",)),
    "head.block": ("its actor's blocks", ("dense",)),
    "critic.block": ("its critic's blocks", ("dense",)),
    "head.kind": ("its head", ("stochastic", "squashed", "deterministic", "q", "quantile", "none")),
    "head.dueling": ("its dueling streams", (False,)),
    "head.noisy": ("its noisy layers", (False,)),
    "critic.bins": ("its critic's bins", (None, "none")),
    "encoder.normalize": ("the updates of its running statistics", (False,)),
}


def policy(name: str, options: Mapping[str, Any] | None = None) -> type["ZooPolicy"]:
    """A class that SB3 takes in place of "MlpPolicy", and with which it trains a whole network.

    `name` is a name of the catalogue or `file.py:factory`, and `options` change it as in
    `create_model`. An algorithm that cannot train the network raises as it is constructed.

    >>> agent = SAC(policy("simba", {"critic.hiddens": [64]}), "Pendulum-v1")
    >>> agent.policy.model.name
    'simba'
    """
    network = network_of(load_catalog().get(str(name)), options)
    # SB3 pickles this class by value, so it holds plain data and no code.
    return type("ZooPolicy", (ZooPolicy,), {"network": network, "__module__": __name__})


class ZooPolicy(BasePolicy):
    """The base of what `policy` returns. An instance also derives from its algorithm's policy."""

    network: NetworkRecipe

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, ModelPolicy):
            return super().__new__(cls)
        # SB3 does not tell a policy which algorithm builds it, and SAC and TQC, for one, pass the
        # same arguments. The caller is that algorithm's `_setup_model`.
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        name = kwargs.get("algorithm") or _algorithm(cls, caller, *args, **kwargs)
        algorithm = choose("algorithm", name, ALGORITHMS)
        attributes = {"algorithm": algorithm, "rollout_steps": getattr(caller, "n_steps", 0)}
        bases = (cls, _policy_class(algorithm))
        return super().__new__(type(cls.__name__, bases, attributes | {"__module__": __name__}))


def _algorithm(
    policy: type[ZooPolicy],
    caller: object,
    observation_space: Space[Any],
    action_space: Space[Any],
    *_: Any,
    **__: Any,
) -> str:
    """The name of the calling algorithm. For another caller, the first that trains the network."""
    if not isinstance(caller, BaseAlgorithm):
        model = plan_for(policy.network, observation_space, action_space, "PPO").build(seed=0)
        return next(iter(algorithms_for(model)), "PPO")
    for base in type(caller).__mro__:
        if base.__name__ in ALGORITHMS:
            return base.__name__
    raise RlzooError(
        f"{type(caller).__name__} cannot train a zoo network. These can: {', '.join(ALGORITHMS)}.\n"
        'If yours calls its policy as one of them does, pass policy_kwargs={"algorithm": NAME}.'
    )


def _policy_class(algorithm: str) -> type[ModelPolicy]:
    if algorithm in ("RecurrentPPO", "MaskablePPO"):
        # sb3-contrib is there for those who use it, and is no part of the extra.
        from rlzoo.interop.sb3_policies.contrib import MaskablePolicy, RecurrentPolicy

        return RecurrentPolicy if algorithm == "RecurrentPPO" else MaskablePolicy
    if algorithm in ("PPO", "A2C"):
        return OnPolicy
    return QPolicy if algorithm in ("DQN", "QRDQN") else ContinuousPolicy


class ZooExtractor(BaseFeaturesExtractor):
    """The encoder of a zoo model. Pass `normalize_images=False` here if the policy has it."""

    def __init__(
        self,
        observation_space: Space[Any],
        model: str = "mlp",
        options: Mapping[str, Any] | None = None,
        normalize_images: bool = True,
    ) -> None:
        if load_catalog().get(model).factory != "policy":
            raise RlzooError(
                f"{model} is not a policy with an encoder. To use your own module as one, "
                "pass model='mlp' and options={'encoder.kind': 'file.py:factory'}."
            )
        options = flatten(options or {})
        if other := [
            key for key in options if not key.lower().startswith(("encoder.", "actor_reads"))
        ]:
            raise RlzooError(f"{other[0]} has no effect: SB3 takes only the model's encoder.")
        # SB3 masks by itself, so an observation key called action_mask is an input like any other.
        options = {"mask": False, **options}
        policy = create_model(model, observation_space, options=options, inference_only=True)
        if policy.state_ports:
            warnings.warn(
                f"SB3 takes only the encoder of {model}, without its recurrent core. "
                f"RecurrentPPO(policy({model!r}), env) trains all of it.",
                stacklevel=2,
            )
        if policy.options.get("critic_reads") not in (None, policy.options.get("actor_reads")):
            warnings.warn(
                f"SB3 gives its critic the same extractor as its actor, so both read only "
                f"{', '.join(policy.options['actor_reads'])}.",
                stacklevel=2,
            )
        encoder: Any = policy.encoder
        if keeps_statistics(encoder):
            warnings.warn(
                f"SB3 never updates the running statistics of {model}, so they standardise "
                "nothing. Use VecNormalize, and set encoder.normalize to False.",
                stacklevel=2,
            )
        super().__init__(observation_space, encoder.width)
        self.encoder = encoder
        self.leaves = leaves_of(observation_space)
        self.divided = [leaf for leaf in self.leaves if normalize_images and is_sb3_image(leaf)]

    def forward(self, observations: Any) -> Tensor:
        inputs = {leaf.key("obs"): self._raw(leaf, leaf.pick(observations)) for leaf in self.leaves}
        return self.encoder(inputs)  # type: ignore[no-any-return]

    def _raw(self, leaf: Leaf, x: Tensor) -> Tensor:
        """Undo SB3's preprocessing, since the encoder has its own."""
        if leaf.categorical:
            low, high = (bound.ravel() for bound in leaf.bounds)
            groups = x.reshape(len(x), -1).split((high - low + 1).tolist(), -1)
            indices = [
                flags.argmax(-1) + int(first) for flags, first in zip(groups, low, strict=True)
            ]
            return torch.stack(indices, -1).reshape(len(x), *leaf.shape)
        return x * 255 if leaf in self.divided else x


def policy_kwargs(
    model: str, options: Mapping[str, Any] | None = None, *, encoder_only: bool = False
) -> dict[str, Any]:
    """Give an SB3 policy the encoder of a zoo model.

    `model` is a name of the catalogue, and `options` are its `encoder.*` options. It raises for a
    model whose defining parts lie outside its encoder, unless `encoder_only` is set. Returns SB3's
    argument, as in `PPO("CnnPolicy", env, policy_kwargs=policy_kwargs("impala"))`.
    """
    if not encoder_only and (dropped := _outside_encoder(model)):
        raise RlzooError(
            f"SB3 takes only the encoder of {model}, and would train its own stock layers in place "
            f"of the rest. That drops {', '.join(dropped)}.\n"
            f"Train all of it with rlzoo.interop.sb3.policy({model!r}), or pass encoder_only=True."
        )
    return {
        "features_extractor_class": ZooExtractor,
        "features_extractor_kwargs": {
            "model": model,
            "options": options,
            "normalize_images": False,
        },
        "normalize_images": False,
    }


def _outside_encoder(model: str) -> list[str]:
    """The parts of a model that no `net_arch` and no choice of algorithm gives an SB3 policy."""
    entry = load_catalog().get(model)
    found = {}
    for image in (False, True):
        stated = canonical({key: x for layer in entry.layers(image) for key, x in layer.items()})
        for key, (part, stock) in _BEYOND_SB3.items():
            if key in stated and stated[key] not in stock:
                found[key] = f"{part} ({key}={stated[key]})"
    return list(found.values())
