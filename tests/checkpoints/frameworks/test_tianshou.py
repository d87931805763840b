"""Tianshou's own policies in three versions, as state dicts and pickled whole."""

import importlib
import inspect
import pickle
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.frameworks.holding import first_outputs
from tests.oracles import oracle
from tests.support import close, count, shaken

pytestmark = pytest.mark.filterwarnings("ignore")

TORQUE, CHOICE = Box(np.float32([-2, 0]), np.float32([2, 5])), Discrete(3)
TANH = {"encoder.activation": "tanh"}
# Only its buffers, loggers and environments need these.
UNUSED = (
    "deepdiff h5py pettingzoo pettingzoo.utils.env pettingzoo.utils.wrappers tensorboard "
    "tensorboard.backend.event_processing torch.utils.tensorboard matplotlib.figure"
)


def gaussian(*arguments):
    return Independent(Normal(*(arguments if len(arguments) == 2 else arguments[0])), 1)


class Library:
    """Each version has its own names, and takes those of the arguments that it knows."""

    def __init__(self, version):
        self.version = version
        self.package = importlib.import_module("tianshou")
        homes = ["utils.net.common", "utils.net.discrete", "utils.net.continuous"]
        self.common, self.discrete, self.continuous = (
            importlib.import_module(f"tianshou.{home}") for home in homes
        )

    def make(self, home, names, **given):
        cls = next(getattr(home, name) for name in names.split() if hasattr(home, name))
        return cls(**{k: v for k, v in given.items() if k in self.arguments(cls)})

    def arguments(self, cls):
        # In version 0.5, the spaces pass through **kwargs.
        passed = {"action_space"} if self.version == 0 and hasattr(cls, "learn") else set()
        passed |= {"deterministic_eval"} if passed and cls.__name__ == "PPOPolicy" else set()
        return set(inspect.signature(cls).parameters) | passed

    def net(self, **given):
        given = {"state_shape": 5, "hidden_sizes": [8, 7], "activation": nn.Tanh} | given
        return self.common.Net(**given)

    def critic(self, trunk):
        return self.make(self.continuous, "ContinuousCritic Critic", preprocess_net=trunk)

    def algorithm(self, name, policy, **given):
        """The thing to save, and the one that acts."""
        if self.version == 2:
            modules = [m for n, m in sys.modules.items() if n.startswith("tianshou.algorithm.")]
            home = next(module for module in modules if hasattr(module, policy))
            given["policy"] = self.make(home, policy, **given)
            optim = self.package.algorithm.optim.AdamOptimizerFactory()
        else:
            optim = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        for part in ("", "actor_", "policy_", "critic_", "critic1_", "critic2_"):
            given[f"{part}optim"] = optim
        home = self.package.algorithm if self.version == 2 else self.package.policy
        made = shaken(self.make(home, f"{name}Policy {name}", **given), 1).eval()
        return made, given.get("policy", made)


@pytest.fixture(scope="module", params=[0, 1, 2])
def library(request):
    with (
        oracle("tianshou_needs"),
        oracle(f"tianshou_{request.param}"),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in UNUSED.split():
            patch.setitem(
                sys.modules, name, MagicMock(__version__="99", AECEnv=type("Env", (), {}))
            )
        patch.setitem(sys.modules, "numba", SimpleNamespace(njit=lambda function: function))
        yield Library(request.param)


def discrete_ppo(lib):
    trunk = lib.net(norm_layer=nn.LayerNorm)
    parts = {"preprocess_net": trunk, "action_shape": 3, "hidden_sizes": [6]}
    actor = lib.make(lib.discrete, "DiscreteActor Actor", **parts)
    given = {"actor": actor, "critic": lib.critic(trunk), "dist_fn": Categorical}
    return "PPO", "DiscreteActorPolicy", given, CHOICE, TANH


def continuous_ppo(lib):
    parts = {"preprocess_net": lib.net(), "action_shape": 2, "max_action": 1.5}
    actor = lib.make(lib.continuous, "ContinuousActorProbabilistic ActorProb", **parts)
    given = {"actor": actor, "critic": lib.critic(lib.net()), "dist_fn": gaussian}
    told = {"head.mean_activation": "tanh", "head.mean_scale": 1.5, "head.rescale": True}
    return "PPO", "ProbabilisticActorPolicy", given, TORQUE, TANH | told


def off_policy(lib, actor):
    first, second = (lib.critic(lib.net(action_shape=2, concat=True)) for _ in range(2))
    return {"actor": actor, "critic": first, "critic1": first, "critic2": second}


def sac(lib):
    parts = {"preprocess_net": lib.net(), "action_shape": 2, "unbounded": True}
    names = "ContinuousActorProbabilistic ActorProb"
    actor = lib.make(lib.continuous, names, conditioned_sigma=True, **parts)
    return (
        "SAC",
        "SACPolicy",
        off_policy(lib, actor),
        TORQUE,
        TANH | {"head.mean_activation": "none"},
    )


def td3(lib):
    parts = {"preprocess_net": lib.net(), "action_shape": 2}
    actor = lib.make(lib.continuous, "ContinuousActorDeterministic Actor", **parts)
    told = TANH | {"head.mean_scale": 1}
    return "TD3", "ContinuousDeterministicPolicy", off_policy(lib, actor), TORQUE, told


def dueling_dqn(lib):
    net = lib.net(action_shape=3, dueling_param=({"hidden_sizes": [6]}, {"hidden_sizes": [6]}))
    told = TANH | {"head.activation": "relu"}
    return "DQN", "DiscreteQLearningPolicy", {"model": net, "target_update_freq": 9}, CHOICE, told


def drqn(lib):
    net = lib.common.Recurrent(layer_num=2, state_shape=5, action_shape=3, hidden_layer_size=6)
    return "DQN", "DiscreteQLearningPolicy", {"model": net}, CHOICE, {}


def rainbow(lib):
    noisy = {"linear_layer": lib.discrete.NoisyLinear}
    net = lib.net(action_shape=3, num_atoms=5, softmax=True, dueling_param=(noisy, noisy))
    return "C51", "C51Policy", {"model": net, "num_atoms": 5}, CHOICE, TANH


def qr_dqn(lib):
    given = {"model": lib.net(action_shape=3, num_atoms=4), "num_quantiles": 4}
    return "QRDQN", "QRDQNPolicy", given, CHOICE, TANH


def require_same_actions(lib, policy, model, normalised=lambda x: x):
    actor, state = rlzoo.Actor(model, num_envs=16, backend="eager", deterministic=True), None
    for step in range(3):
        x = model.example_inputs(16, 1, seed=step)["obs"][:, 0].numpy()
        result = policy(lib.package.data.Batch(obs=normalised(x), info={}), state)
        wanted, state = policy.map_action(lib.package.data.to_numpy(result.act)), result.state
        np.testing.assert_allclose(actor(x), wanted, atol=1e-4)


def built(lib, recipe):
    name, policy, given, act, told = recipe(lib)
    given |= {"action_space": act, "deterministic_eval": True, "action_scaling": act is TORQUE}
    saved, policy = lib.algorithm(name, policy, **given)
    for name, constant in saved.named_parameters():
        if name.endswith("support"):
            constant.copy_(torch.linspace(-3, 5, 5))
    networks = nn.ModuleList(x for x in given.values() if isinstance(x, nn.Module))
    return (
        saved,
        policy,
        act,
        told,
        sum(p.numel() for p in networks.parameters() if p.requires_grad),
    )


@pytest.mark.parametrize(
    "recipe", [discrete_ppo, continuous_ppo, sac, td3, dueling_dqn, drqn, rainbow, qr_dqn]
)
def test_actions_equal_the_policys(library, tmp_path, recipe):
    saved, policy, act, told, parameters = built(library, recipe)
    torch.save(saved.state_dict(), path := tmp_path / "policy.pth")
    model = rlzoo.load(path, None, act, options=told)
    assert count(model) == read_checkpoint(path, LoadFlags()).params == parameters
    require_same_actions(library, policy, model)
    for key in told:
        with pytest.raises(RlzooError, match=f"--set {key}="):
            rlzoo.load(path, None, act, options={k: v for k, v in told.items() if k != key})
    torch.save(saved, path)
    model = rlzoo.load(path)
    assert count(model) == read_checkpoint(path, LoadFlags()).params == parameters
    require_same_actions(library, policy, model)


def test_statistics_that_are_saved_beside_it_are_used(library, tmp_path):
    saved, policy, act, told, _ = built(library, continuous_ppo)
    statistics = library.package.utils.RunningMeanStd()
    statistics.update(np.random.default_rng(0).normal(1, 0.1, (9, 5)))
    torch.save({"model": saved.state_dict(), "obs_rms": statistics}, path := tmp_path / "a.pth")
    model = rlzoo.load(path, None, act, options=told)
    require_same_actions(library, policy, model, statistics.norm)
    torch.save(saved.state_dict(), path)
    (tmp_path / "env_obs_rms.pkl").write_bytes(pickle.dumps(statistics))
    model = rlzoo.load(path, None, act, options=told)
    require_same_actions(library, policy, model, statistics.norm)
    model = rlzoo.load(path, None, act, options=told, normalize="none")
    require_same_actions(library, policy, model)


def test_an_actor_alone_does_not_say_what_its_outputs_are(library, tmp_path):
    state = discrete_ppo(library)[2]["actor"].state_dict(prefix="actor.net.module.")
    torch.save(state, path := tmp_path / "policy.pth")
    with pytest.raises(RlzooError, match=r"--act discrete:3 or --act \"Box"):
        rlzoo.load(path, options=TANH)
    assert "VectorEnvNormObs" in " ".join(rlzoo.load(path, None, "3", options=TANH).assumptions)


@pytest.mark.parametrize("library", [2], indirect=True)
def test_the_atari_networks(library, tmp_path):
    atari = importlib.import_module("tianshou.env.atari.atari_network")
    features = atari.DQNet(1, 84, 84, 3, features_only=True, output_dim_added_layer=8)
    trunk = atari.ScaledObsInputActionReprNet(features)
    actor = library.discrete.DiscreteActor(preprocess_net=trunk, action_shape=3)
    cases = [
        ("PPO", "DiscreteActorPolicy", {"actor": actor, "critic": library.critic(trunk)}, {}),
        (
            "DQN",
            "DiscreteQLearningPolicy",
            {"model": atari.DQNet(1, 84, 84, 3)},
            {"encoder.scale": 1},
        ),
    ]
    for name, kind, given, told in cases:
        given |= {"action_space": CHOICE, "deterministic_eval": True}
        saved, policy = library.algorithm(name, kind, **given)
        torch.save(saved.state_dict(), path := tmp_path / "policy.pth")
        model = rlzoo.load(path, None, CHOICE, options=told)
        inputs = model.example_inputs(2, 1)
        outputs = model(inputs)[0]
        scores = outputs["q"] if name == "DQN" else outputs["logits"].softmax(-1)
        wanted = policy(library.package.data.Batch(obs=inputs["obs"][:, 0], info={})).logits
        torch.testing.assert_close(scores[:, 0], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("library", [1], indirect=True)
def test_a_trunk_counts_once_only_if_all_of_it_is_shared(library, tmp_path):
    for recipe in (discrete_ppo, continuous_ppo):
        saved, *_, parameters = built(library, recipe)
        state = {n: x * ("bias" not in n) for n, x in saved.state_dict().items()}
        torch.save(state | {"disc_net.last.model.0.weight": torch.ones(1, 7)}, tmp_path / "a.pth")
        assert read_checkpoint(tmp_path / "a.pth", LoadFlags()).params == parameters


@pytest.mark.parametrize("library", [1], indirect=True)
def test_discrete_sac_is_not_taken_for_td3(library, tmp_path):
    actor = discrete_ppo(library)[2]["actor"]
    critic = library.discrete.Critic(library.net(), last_size=3)
    given = {"actor": actor, "critic": critic, "critic2": None, "action_space": CHOICE}
    saved, policy = library.algorithm("DiscreteSAC", "", **given)
    torch.save(saved.state_dict(), path := tmp_path / "policy.pth")
    with pytest.raises(RlzooError, match="--act discrete:3 or"):
        rlzoo.load(path, options=TANH)
    require_same_actions(library, policy, rlzoo.load(path, None, "3", options=TANH))


@pytest.mark.parametrize("library", [1], indirect=True)
def test_a_preprocess_net_that_ends_otherwise_is_not_passed_over(library, tmp_path):
    def actor(**settings):
        return library.discrete.Actor(library.net(**settings), 3)

    torch.save(actor(softmax=True), path := tmp_path / "actor.pth")
    with pytest.raises(RlzooError, match="ends in a softmax"):
        rlzoo.load(path)
    torch.save(actor(action_shape=6).state_dict(), path)
    assert "no action_shape" in str(rlzoo.load(path, None, "3", options=TANH).assumptions)
    for settings in ({"action_shape": 3}, {"action_shape": 6, "norm_layer": nn.LayerNorm}):
        torch.save((made := actor(**settings)).state_dict(), path)
        size, obs = settings["action_shape"], torch.randn(4, 5)
        with pytest.raises(RlzooError, match=rf"--set config\.action_shape={size} or"):
            rlzoo.load(path, None, "3", options=TANH)
        model = rlzoo.load(path, None, "3", options=TANH | {"config.action_shape": size})
        close(first_outputs(model, obs)["logits"].softmax(-1), made(obs)[0].detach())
