"""RLlib's and SB3's own networks, doing the same work as rlzoo's. No Ray cluster is started."""

import logging
import os
import warnings

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
warnings.simplefilter("ignore")

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import (
    DefaultPPOTorchRLModule,
)
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import (
    LSTMContainingRLModule,
)
from ray.rllib.models.catalog import MODEL_DEFAULTS
from ray.rllib.models.torch.visionnet import VisionNetwork
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

logging.getLogger("ray").setLevel(logging.ERROR)

VECTOR = spaces.Box(-np.inf, np.inf, (25,), np.float32)
IMAGE = spaces.Box(0, 255, (84, 84, 4), np.uint8)
IMAGE_FIRST = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(6)


def rllib_vision():
    return VisionNetwork(IMAGE, ACTIONS, 6, dict(MODEL_DEFAULTS), "vision")


def rllib_act(name, obs, device="cpu"):
    """NumPy observations to sampled NumPy actions through RLlib's module."""

    def sampled(logits):
        return TorchCategorical.from_logits(logits).sample().cpu().numpy()

    def tensor():
        return torch.from_numpy(obs).to(device)

    if name == "vision":
        network = rllib_vision().to(device).eval()
        return torch.no_grad()(lambda: sampled(network.forward({"obs": tensor()}, [], None)[0]))
    if name == "mlp":
        module = DefaultPPOTorchRLModule(
            observation_space=VECTOR,
            action_space=ACTIONS,
            model_config=DefaultModelConfig(),
            catalog_class=PPOCatalog,
        ).to(device)
        return lambda: sampled(module.forward_exploration({"obs": tensor()})["action_dist_inputs"])
    module = LSTMContainingRLModule(
        observation_space=VECTOR, action_space=ACTIONS, model_config={}
    ).to(device)
    state = {key: torch.zeros(len(obs), 256, device=device) for key in "hc"}

    def act():
        out = module.forward_exploration({"obs": tensor()[:, None], "state_in": state})
        state.update(out["state_out"])
        return sampled(out["action_dist_inputs"][:, 0])

    return act


class VisionExtractor(BaseFeaturesExtractor):
    """VisionNetwork's convs, as an SB3 user would write them."""

    def __init__(self, space):
        super().__init__(space, 256)
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, 4, 2), nn.ReLU()),
            *(nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
            *(nn.Conv2d(32, 256, 11), nn.ReLU(), nn.Flatten()),
        )

    def forward(self, x):
        return self.layers(x)


def sb3_lstm():
    return RecurrentActorCriticPolicy(
        VECTOR,
        ACTIONS,
        lambda _: 0.0,
        net_arch=[128, 128],
        activation_fn=nn.ReLU,
        shared_lstm=True,
        enable_critic_lstm=False,
    )


def sb3_act(name, obs, device="cpu"):
    """SB3's `predict`, sampling, on a policy of the same architecture."""
    if name == "lstm":
        policy, state = sb3_lstm().to(device), [None]

        def act():
            action, state[0] = policy.predict(obs, state[0])
            return action

        return act
    if name == "mlp":
        policy = ActorCriticPolicy(VECTOR, ACTIONS, lambda _: 0.0, net_arch=[256, 256])
    else:
        extractor = {"features_extractor_class": VisionExtractor} if name == "vision" else {}
        policy = ActorCriticCnnPolicy(IMAGE_FIRST, ACTIONS, lambda _: 0.0, **extractor)
    policy.to(device)
    return lambda: policy.predict(obs)[0]


def sb3_lstm_sequences():
    """The `lstm` model's layers, with sb3-contrib's step loop for resets. Time is folded in."""
    lstm = nn.LSTM(25, 256)
    dense = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    layers = nn.ModuleList([lstm, dense, nn.Linear(128, 6), nn.Linear(128, 1)])

    def run(obs, reset):
        state = (torch.zeros(1, len(obs), 256), torch.zeros(1, len(obs), 256))
        process = RecurrentActorCriticPolicy._process_sequence
        features = dense(process(obs.flatten(0, 1), state, reset.flatten().float(), lstm)[0])
        return layers[2](features), layers[3](features)

    return layers, run
