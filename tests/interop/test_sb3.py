"""Zoo encoders as features extractors of SB3."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rlzoo
from rlzoo import RlzooError
from rlzoo.interop.sb3 import ZooExtractor, policy_kwargs
from rlzoo.torch_tools.copies import copied
from tests.support import SpacesOnly, close

VECTOR = Box(-3, 3, (5,))
# SB3 takes `image` for pixels, but not `grid`.
PIXELS = {"image": Box(0, 255, (40, 44, 3), np.uint8), "grid": Box(0, 255, (2, 3), np.uint8)}
MIXED = Dict(z=VECTOR, **PIXELS, action_mask=MultiBinary(3), k=Discrete(3))
THREE = Discrete(3)


def test_a_zoo_encoder_learns_cartpole():
    kwargs = policy_kwargs("mlp", {"encoder.hiddens": [64]}) | {"net_arch": [64]}
    agent = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=0),
        n_steps=64,
        batch_size=256,
        learning_rate=2e-3,
        policy_kwargs=kwargs,
        seed=0,
        device="cpu",
    )
    before = agent.policy.features_extractor.encoder.state_dict()
    before = {name: weight.clone() for name, weight in before.items()}
    judge = make_vec_env("CartPole-v1", 5, seed=1)
    rounds = (agent.learn(4_000, reset_num_timesteps=False) for _ in range(10))
    assert any(evaluate_policy(trained, judge, 5)[0] > 195 for trained in rounds)
    after = agent.policy.features_extractor.encoder.state_dict()
    assert not any(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("divided", [True, False])
@pytest.mark.parametrize("model", ["impala", "drqv2", "multi-stream", "mlp"])
def test_the_extractor_sees_what_the_encoder_expects(model, divided):
    kwargs = {
        "features_extractor_class": ZooExtractor,
        "features_extractor_kwargs": {"model": model},
    }
    agent = PPO(
        "MultiInputPolicy",
        SpacesOnly(MIXED, THREE),
        1e-3,
        8,
        8,
        policy_kwargs=kwargs if divided else policy_kwargs(model),
        device="cpu",
    )
    policy = agent.learn(8).policy
    x = policy.obs_to_tensor(MIXED.sample())[0]
    close(
        policy.extract_features(x),
        policy.features_extractor.encoder({f"obs.{k}": v for k, v in x.items()}),
        1e-3,
    )


def test_the_extractor_says_what_it_leaves_out():
    with pytest.warns(UserWarning, match="without its recurrent core"):
        ZooExtractor(VECTOR, "mlp-lstm")
    with pytest.raises(RlzooError, match="no effect"):
        ZooExtractor(VECTOR, "mlp", {"head.hiddens": [8]})
    with pytest.warns(UserWarning, match="VecNormalize"):
        ZooExtractor(VECTOR, "simba")


def test_the_critics_leaves_never_reach_the_extractor():
    space = Dict(policy=Box(0, 1), critic=Box(0, 1))
    with pytest.warns(UserWarning, match="both read only policy"):
        extractor = ZooExtractor(space, "rsl-rl", {"encoder.hiddens": []})
    assert extractor({"policy": torch.ones(1, 1), "critic": torch.zeros(1, 1)}).tolist() == [[1]]


@pytest.mark.parametrize(
    ("model", "dropped"),
    [
        ("bro", "critic.block=bro"),
        ("crossq", "head.block=renorm"),
        ("simba", "head.block=simba.*running statistics"),
        ("lstm", "its recurrent core"),
        ("rainbow", "c51.*dueling.*noisy"),
    ],
)
def test_a_model_that_is_more_than_its_encoder_is_refused(model, dropped):
    with pytest.raises(RlzooError, match=dropped):
        policy_kwargs(model)


@pytest.mark.filterwarnings("ignore:SB3 takes only")
def test_an_archive_that_was_trained_under_such_a_name_opens(tmp_path):
    kwargs = policy_kwargs("lstm", {"encoder.hiddens": [4]}, encoder_only=True)
    agent = PPO("MlpPolicy", SpacesOnly(VECTOR, THREE), policy_kwargs=kwargs, device="cpu")
    agent.save(path := tmp_path / "agent.zip")
    x = torch.randn(4, 5)
    wanted = PPO.load(path, device="cpu").policy.get_distribution(x).distribution.logits
    close(rlzoo.load(path)({"obs": x[:, None]})[0]["logits"][:, 0].log_softmax(-1), wanted)


def test_a_policy_with_gsde_is_copied_with_its_noise_and_passes_check():
    own = PPO(
        "MlpPolicy", "Pendulum-v1", use_sde=True, policy_kwargs={"net_arch": [4]}, device="cpu"
    ).policy
    noise = own.action_dist.exploration_mat
    twin = copied(own, "policy").action_dist.exploration_mat
    assert not noise.is_leaf and twin is not noise and torch.equal(twin, noise)
    rlzoo.check_model(rlzoo.wrap(own, own.observation_space, own.action_space))
