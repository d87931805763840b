"""Whole zoo networks in SB3's and sb3-contrib's own algorithms."""

import base64
import copy
import json
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rlzoo
from rlzoo import RlzooError
from rlzoo.interop.sb3 import ZooPolicy, policy
from tests.interop.episodes import Episodes
from tests.support import close, shaken

VECTOR = Box(1, 4, (3,))
MIXED = Dict(z=VECTOR, image=Box(0, 255, (9, 8, 3), np.uint8), k=Discrete(3), m=MultiBinary(2))
SIDES = Dict(policy=VECTOR, critic=Box(-9, 0, (2,)))
MASKED = Dict(x=VECTOR, action_mask=MultiBinary(3))
THREE = Discrete(3)
LOPSIDED = Box(np.float32([0, -3]), np.float32([1, 5]))
SMALL = {"encoder.hiddens": [6]}
CORE = SMALL | {"core.size": 5}
TOWERS = {"head.hiddens": [6], "critic.hiddens": [6]}
CONVS = {"encoder.kind": "conv", "encoder.filters": [[2, 3, 2]]}
SCALAR_V2 = TOWERS | {"critic.bins": None}
# With a tiny std, rounding alone would move a log-probability.
V2_WITH_VALUE = SCALAR_V2 | {"critic.kind": "value", "head.log_std_min": -2}


def agent_of(algorithm, name, options, obs=VECTOR, act=THREE, env=None, **settings):
    if algorithm in (PPO, RecurrentPPO, MaskablePPO):
        usual = {"n_steps": 12, "batch_size": 8, "n_epochs": 1}
    elif algorithm is A2C:
        usual = {"n_steps": 12}
    else:
        usual = {"learning_starts": 16, "batch_size": 8, "buffer_size": 64, "train_freq": 1}
    env = env or DummyVecEnv([lambda: Episodes(obs, act)] * 2)
    return algorithm(policy(name, options), env, seed=0, device="cpu", **usual | settings)


ON_POLICY = [
    (PPO, "mlp", SMALL | CONVS, MIXED, MultiDiscrete([2, 3])),
    (PPO, "rsl-rl", SMALL | {"encoder.normalize": True}, SIDES, LOPSIDED),
    (PPO, "simba-v2", V2_WITH_VALUE, VECTOR, Box(-2, 2, (2, 2))),
    (A2C, "sb3-mlp", SMALL | {"head.kind": "beta"}, Discrete(4), LOPSIDED),
    (A2C, "mlp", SMALL, MASKED, THREE),
    (MaskablePPO, "mlp", SMALL, VECTOR, THREE),
    (MaskablePPO, "mlp", SMALL, VECTOR, MultiBinary(2)),
    (RecurrentPPO, "mlp-lstm", CORE | {"core.layers": 2, "encoder.normalize": True}, VECTOR, THREE),
    (RecurrentPPO, "gru", CORE | CONVS | {"shared": False}, MIXED, MultiBinary(2)),
    (RecurrentPPO, "mingru", CORE | {"core.prev_action": True}, VECTOR, LOPSIDED),
    (RecurrentPPO, "gtrxl", CORE | {"core.memory": 3, "core.prev_action": True}, VECTOR, THREE),
    (RecurrentPPO, "mlp", SMALL, VECTOR, THREE),
]
OFF_POLICY = [
    (SAC, "simba", TOWERS, VECTOR, LOPSIDED),
    (SAC, "simba-v2", SCALAR_V2, VECTOR, Box(-2, 2, (2, 2))),
    (SAC, "sac", TOWERS | SMALL | CONVS | {"shared": True}, MIXED, LOPSIDED),
    (TQC, "bro", TOWERS | {"critic.quantiles": 5}, VECTOR, LOPSIDED),
    (CrossQ, "crossq", TOWERS, VECTOR, LOPSIDED),
    (TD3, "td3", TOWERS | SMALL | {"shared": "encoder"}, VECTOR, LOPSIDED),
    (DDPG, "td3", TOWERS | {"head.block": "renorm"}, VECTOR, LOPSIDED),
    (DQN, "rainbow", SMALL | {"head.kind": "q", "encoder.normalize": True}, VECTOR, THREE),
    (DQN, "pqn", SMALL, MASKED, THREE),
    (QRDQN, "qr-dqn", SMALL | {"head.quantiles": 4}, MASKED, THREE),
]


def cases(table):
    names = [f"{algorithm.__name__}-{name}" for algorithm, name, *_ in table]
    return pytest.mark.parametrize("case", table, ids=names)


def weights(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def batch_of(space, size):
    batched = gymnasium.vector.utils.batch_space(space, size)
    batched.seed(int(torch.randint(2**31, ())))
    return batched.sample()


def require_same_actions(agent, model, obs_space, steps=6):
    """SB3's `predict` against rlzoo's Actor, in three environments whose episodes differ."""
    actor = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True)
    state, start = None, np.ones(3, bool)
    for step in range(steps):
        obs, masks = batch_of(obs_space, 3), {}
        if isinstance(agent, MaskablePPO):
            masks = {"action_masks": np.tile(agent.env.envs[0].action_masks(), (3, 1))}
        wanted, state = agent.predict(obs, state, start, deterministic=True, **masks)
        got = actor(obs, reset=start, mask=masks.get("action_masks"))
        np.testing.assert_allclose(got, wanted, atol=1e-5)
        start = np.arange(3) == step - 1


@cases(ON_POLICY + OFF_POLICY)
def test_every_weight_trains_and_the_archive_acts_alike_in_both_libraries(case, tmp_path):
    algorithm, name, _, obs_space, _ = case
    agent = agent_of(*case)
    model = shaken(agent.policy.model)
    before = weights(model)
    agent.learn(24)
    assert [n for n, weight in weights(model).items() if torch.equal(weight, before[n])] == []
    assert model.name == name

    agent.save(path := tmp_path / "agent.zip")
    opened = rlzoo.load(path)
    close(opened.state_dict(), model.state_dict(), 0)
    require_same_actions(agent, opened, obs_space)
    again = algorithm.load(path, agent.env, device="cpu")
    require_same_actions(again, opened, obs_space, steps=2)
    again.learn(24)


@cases(ON_POLICY)
def test_training_recomputes_what_the_buffer_holds(case):
    agent = agent_of(*case)
    shaken(agent.policy.model)
    # The second rollout starts within an episode, and after the statistics have moved.
    agent.learn(24)
    _, callback = agent._setup_learn(24, reset_num_timesteps=False)
    agent.collect_rollouts(agent.env, callback, agent.rollout_buffer, 12)
    assert agent.rollout_buffer.episode_starts[1:].any()
    agent.policy.set_training_mode(True)
    for batch in agent.rollout_buffer.get(9):
        context, real = (), slice(None)
        if isinstance(agent, RecurrentPPO):
            context, real = (batch.lstm_states, batch.episode_starts), batch.mask > 0
        elif isinstance(agent, MaskablePPO):
            context = (batch.action_masks,)
        values, log_prob, entropy = agent.policy.evaluate_actions(
            batch.observations, batch.actions, *context
        )
        assert log_prob.shape == entropy.shape == batch.old_log_prob.shape
        close(log_prob[real], batch.old_log_prob[real], 1e-4)
        close(values[real, 0], batch.old_values[real], 1e-4)


@pytest.mark.parametrize("core", ["lstm", "gru", "mingru", "gtrxl"])
def test_a_recurrent_rollout_is_the_models_own_pass_over_the_sequence(core):
    options = CORE | {"core.kind": core, "core.prev_action": True, "shared": False}
    agent = agent_of(RecurrentPPO, "mlp", options, act=LOPSIDED)
    model, buffer = shaken(agent.policy.model), agent.rollout_buffer
    _, callback = agent._setup_learn(24)
    agent.collect_rollouts(agent.env, callback, buffer, 12)

    def by_row(steps):
        return torch.as_tensor(steps).transpose(0, 1)

    taken = torch.tensor(np.array([env.taken for env in agent.env.envs]))
    inputs = {"obs": by_row(buffer.observations), "prev_action": taken.roll(1, 1)}
    outputs, _ = model(inputs, None, by_row(buffer.episode_starts).bool())
    close(outputs["value"], by_row(buffer.values))
    close(model.distribution(outputs).log_prob(by_row(buffer.actions)), by_row(buffer.log_probs))

    # The value that ends a rollout, or a truncated episode, comes from the critic's pair alone.
    obs, states, starts = torch.ones(2, 3), agent._last_lstm_states, torch.zeros(2)
    close(agent.policy.predict_values(obs, states.vf, starts), agent.policy(obs, states, starts)[1])


@pytest.mark.parametrize("act", [THREE, MultiDiscrete([2, 3]), MultiBinary(2)])
def test_maskable_ppo_takes_no_illegal_action(act):
    agent = agent_of(MaskablePPO, "mlp", SMALL, act=act).learn(24)
    assert np.reshape(agent.env.envs[0].taken, (12, -1))[:, 0].min() == 1
    assert agent.policy.model.always_masks


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_statistics_are_those_of_the_rollouts_and_only_training_moves_them(algorithm):
    agent = agent_of(algorithm, "mlp", SMALL | {"encoder.normalize": True}, n_epochs=2)
    agent.predict(np.full(3, 99.0))
    statistics = agent.learn(24).policy.model.encoder.streams[0].standardize
    agent.predict(np.full(3, 99.0))
    seen = torch.as_tensor(agent.rollout_buffer.observations)
    assert statistics.count == 24
    close((statistics.mean, statistics.var), (seen.mean(0), seen.var(0, correction=0)))


@cases([case for case in OFF_POLICY if case[0] is not CrossQ])
def test_targets_move_by_tau_and_take_over_the_statistics(case):
    is_q = case[0] in (DQN, QRDQN)
    settings = {DQN: {"target_update_interval": 2}, TD3: {"policy_delay": 1}}
    settings = settings.get(DQN if is_q else case[0], {})
    agent = agent_of(*case, tau=0.25, **settings).learn(20)
    model, target = agent.policy.model, shaken(agent.policy.target)
    before = weights(target)
    if is_q:
        agent._on_step()
    else:
        agent.train(1, 8)
    followed = {id(p) for group in model.parameter_groups().values() for p in group}
    if case[0] in (SAC, TQC):
        followed -= {id(p) for p in model.parameter_groups()["actor"]}
    for name, weight in model.named_parameters():
        moved = before[name].lerp(weight, 0.25) if id(weight) in followed else before[name]
        close(target.get_parameter(name), moved)
    for name, buffer in model.named_buffers():
        if name.endswith(".count"):
            assert buffer > 0
        else:
            close(target.get_buffer(name), buffer)
    assert model.training and not target.training


def test_replayed_batches_give_the_statistics():
    model = agent_of(SAC, "simba", TOWERS, act=LOPSIDED).learn(40).policy.model
    for encoder in (model.encoder, model.critic.encoder):
        close(encoder.streams[0].standardize.mean, torch.full((3,), 2.5), 0.5)


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [(SAC, {}), (TD3, {"head.kind": "deterministic"}), (PPO, {"critic.kind": "value"})],
)
def test_weights_return_to_the_sphere(algorithm, more):
    agent = agent_of(algorithm, "simba-v2", SCALAR_V2 | more, act=LOPSIDED, learning_rate=0.05)
    matrices = [p for p in agent.learn(22).policy.model.parameters() if p.dim() == 2]
    lengths = torch.cat([matrix.norm(dim=1) for matrix in matrices])
    close(lengths, torch.ones_like(lengths))


def test_sac_sees_actions_and_densities_in_its_own_units():
    agent = agent_of(SAC, "sac", TOWERS, act=LOPSIDED)
    model, obs = agent.policy.model, torch.rand(5, 3)
    action, log_prob = agent.actor.action_log_prob(obs)
    unscaled = torch.as_tensor(agent.policy.unscale_action(action.detach().numpy()))
    outputs, _ = model({"obs": obs[:, None], "action": unscaled[:, None]})
    theirs = SquashedDiagGaussianDistribution(2)
    theirs.proba_distribution(outputs["mean"][:, 0], outputs["log_std"][:, 0])
    close(log_prob, theirs.log_prob(action), 1e-3)
    close(torch.cat(agent.critic(obs, action), 1), outputs["q"][:, 0])


def test_the_actors_loss_reaches_only_the_actor():
    agent = agent_of(SAC, "sac", TOWERS | SMALL | {"shared": True}, act=LOPSIDED)
    obs = torch.rand(5, 3)
    sum(agent.critic(obs, agent.actor.action_log_prob(obs)[0])).sum().backward()
    reached = {n for n, p in agent.policy.model.named_parameters() if p.grad is not None}
    assert {name.partition(".")[0] for name in reached} == {"head"}
    assert all(p.requires_grad for p in agent.policy.model.parameters())


def test_noisy_layers_explore():
    agent = agent_of(DQN, "dqn", SMALL | {"head.noisy": True, "head.noisy_std": 5})
    obs = np.ones((50, 3), np.float32)
    assert len(set(agent.predict(obs)[0])) > 1
    assert len(set(agent.predict(obs, deterministic=True)[0])) == 1


def test_hindsight_replay_works():
    env = BitFlippingEnv(3, continuous=True, max_steps=3)
    agent = agent_of(SAC, "simba", TOWERS, env=env, replay_buffer_class=HerReplayBuffer)
    assert agent.learn(20)._n_updates == 4


@pytest.mark.parametrize(
    ("algorithm", "name", "act", "message"),
    [
        (SAC, "bro", LOPSIDED, r"critic.quantiles=1.*\n.*can: TQC\.\n.*: sac, crossq, simba\."),
        (PPO, "lstm", THREE, r"recurrent.*\n.*can: RecurrentPPO\.\n.*: mlp, "),
        (DQN, "rainbow", THREE, r"distributional.*\n.*none.*\n.*: dqn, dueling-dqn, pqn\."),
    ],
)
def test_a_refusal_names_the_pairs_that_work(algorithm, name, act, message):
    with pytest.raises(RlzooError, match=message):
        agent_of(algorithm, name, {}, act=act)


@pytest.mark.parametrize(
    ("algorithm", "name", "options", "act", "message"),
    [
        (SAC, "simba-v2", TOWERS, LOPSIDED, "critic.bins=None"),
        (SAC, "td3", TOWERS, LOPSIDED, "can: TD3, DDPG"),
        (SAC, "mlp", SMALL, LOPSIDED, "can: PPO, A2C, RecurrentPPO"),
        (TD3, "sac", TOWERS, LOPSIDED, "can: SAC"),
        (TQC, "sac", TOWERS, LOPSIDED, "no quantiles"),
        (CrossQ, "sac", TOWERS, LOPSIDED, "renorm"),
        (PPO, "sac", TOWERS, LOPSIDED, "critic.kind=value"),
        (PPO, "sac", TOWERS, THREE, "needs Box actions"),
        (PPO, "dqn", SMALL, THREE, "can: DQN"),
        (PPO, "mlp", SMALL | {"critic.bins": 5}, THREE, "distributional"),
        (PPO, "mlp", SMALL | {"encoder.block": "renorm"}, THREE, "batch norms"),
        (PPO, "mlp", SMALL, Discrete(3, start=1), "`start`"),
        (MaskablePPO, "gru", CORE, THREE, "can: RecurrentPPO"),
        (RecurrentPPO, "gru", CORE | {"core.prev_reward": True}, THREE, "prev_reward=False"),
        (DQN, "qr-dqn", SMALL, THREE, "can: QRDQN"),
        (DQN, "r2d2", CORE, THREE, "it is recurrent"),
        (QRDQN, "iqn", SMALL, THREE, "no fixed quantiles"),
        (PPO, "dreamerv3-xs", {}, THREE, "losses of its own"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(algorithm, name, options, act, message, monkeypatch):
    # Listing the other networks builds them all.
    monkeypatch.setattr("rlzoo.interop.sb3_policies.network.load_catalog", list)
    with pytest.raises(RlzooError, match=message):
        agent_of(algorithm, name, options, act=act)


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(RlzooError, match="net_arch"):
        agent_of(PPO, "mlp", SMALL, policy_kwargs={"net_arch": [4]})
    with pytest.raises(RlzooError, match="gSDE"):
        agent_of(SAC, "sac", TOWERS, act=LOPSIDED, use_sde=True)
    with pytest.raises(RlzooError, match=r"TRPO cannot.*These can: PPO"):
        TRPO(policy("mlp"), Episodes(VECTOR, THREE))
    with pytest.raises(RlzooError, match="no effect"):
        agent_of(PPO, "mlp", {"head.log_std": "free"})


def test_subclasses_of_a_policy_and_of_an_algorithm_work():
    class Counting(policy("mlp", SMALL)):
        calls = 0

        def evaluate_actions(self, *arguments):
            self.calls += 1
            return super().evaluate_actions(*arguments)

    class Mine(A2C):
        pass

    agent = Mine(Counting, Episodes(VECTOR, THREE), device="cpu").learn(10)
    assert agent.policy.calls == 2 and isinstance(agent.policy.optimizer, torch.optim.RMSprop)
    assert Counting(VECTOR, THREE, lambda _: 1e-3).algorithm == "PPO"


@cases([ON_POLICY[7], OFF_POLICY[0]])
def test_a_policy_is_copied_and_saved_by_itself(case, tmp_path):
    agent = agent_of(*case).learn(24)
    agent.policy.save(path := tmp_path / "policy.pt")
    model = rlzoo.load(path, normalize="none")
    twin = copy.deepcopy(agent.policy)
    shaken(agent.policy)
    for other in (twin, ZooPolicy.load(path, "cpu")):
        require_same_actions(other, model, VECTOR, steps=2)


def test_vecnormalize_beside_the_archive_is_applied(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Episodes(SIDES, LOPSIDED)]))
    agent = agent_of(PPO, "rsl-rl", SMALL, env=env, batch_size=6).learn(24)
    agent.save(tmp_path / "agent.zip")
    with pytest.raises(RlzooError, match="VecNormalize"):
        rlzoo.load(tmp_path / "agent.zip")
    env.save(tmp_path / "vecnormalize.pkl")
    obs, model = batch_of(SIDES, 3), rlzoo.load(tmp_path / "agent.zip")
    outputs, _ = model({f"obs.{key}": torch.as_tensor(x)[:, None] for key, x in obs.items()})
    seen = agent.policy.obs_to_tensor(env.normalize_obs(obs))[0]
    close(outputs["value"], agent.policy.predict_values(seen))
    close(outputs["mean"][:, 0], agent.policy.get_distribution(seen).mode())


@cases([(SAC, "simba", TOWERS), (PPO, "mlp", SMALL | {"encoder.normalize": True})])
def test_vecnormalize_goes_in_front_of_the_networks_own_statistics(case, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Episodes(VECTOR, LOPSIDED)] * 2))
    agent = agent_of(*case, env=env)
    shaken(agent.policy.model)
    agent.learn(24).save(archive := tmp_path / "agent.zip")
    env.save(statistics := tmp_path / "vecnormalize.pkl")
    rlzoo.save(rlzoo.load(archive), saved := tmp_path / "saved.safetensors")
    obs = batch_of(VECTOR, 3)
    wanted, _ = agent.predict(env.normalize_obs(obs), deterministic=True)
    for model in rlzoo.load(archive), rlzoo.load(archive, normalize=statistics), rlzoo.load(saved):
        actor = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True)
        np.testing.assert_allclose(actor(obs), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "obs", [Box(0, 255, (5,), np.uint8), Dict(x=VECTOR, action_mask=Box(0, 1, (3,)))]
)
def test_normalised_integers_and_masks_are_refused(obs):
    env = VecNormalize(DummyVecEnv([lambda: Episodes(obs, THREE)] * 2))
    with pytest.raises(RlzooError, match="has fractions"):
        agent_of(PPO, "mlp", SMALL, env=env).learn(24)


def test_an_archive_needs_no_zoo_toml_and_holds_no_code(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    entry = '[models.mine]\nextends = "gru"\noptions = { core.size = 4, neck.activation = "elu" }'
    (tmp_path / "zoo.toml").write_text(entry)
    agent = agent_of(RecurrentPPO, "mine", {}, act=LOPSIDED)
    agent.save("agent.zip")
    (tmp_path / "zoo.toml").unlink()
    assert cli("inspect", "agent.zip", "--json").json["params"]["total"] == sum(
        p.numel() for p in agent.policy.parameters()
    )
    require_same_actions(RecurrentPPO.load("agent.zip"), rlzoo.load("agent.zip"), VECTOR)

    entry = json.loads(zipfile.ZipFile("agent.zip").read("data"))["policy_class"]
    pickled = base64.b64decode(entry[":serialized:"])
    assert b"rlzoo.interop.sb3" in pickled
    assert b"sb3_policies" not in pickled and b"_make_function" not in pickled


def test_a_network_of_your_own_trains_and_opens_with_its_code(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, obs_space, act_space):\n"
        "        super().__init__()\n"
        "        self.actor, self.critic = nn.Linear(3, 3), nn.Linear(3, 1)\n"
        "    def forward(self, obs):\n"
        "        return {'logits': self.actor(obs), 'value': self.critic(obs)}\n"
    )
    agent = agent_of(PPO, name := f"{tmp_path / 'net.py'}:Net", {})
    before = weights(agent.policy)
    agent.learn(24).save(path := tmp_path / "agent.zip")
    assert not any(torch.equal(x, before[n]) for n, x in weights(agent.policy).items())
    with pytest.raises(RlzooError, match="--factory"):
        rlzoo.load(path)
    require_same_actions(agent, rlzoo.load(path, factory=name), VECTOR)


@pytest.mark.exhaustive
def test_archives_load_in_a_fresh_process(tmp_path):
    code = ["import numpy as np", "from stable_baselines3 import *", "from sb3_contrib import *"]
    for number, case in enumerate([ON_POLICY[5], ON_POLICY[10], *OFF_POLICY[:2], OFF_POLICY[7]]):
        agent = agent_of(*case).learn(24)
        agent.save(tmp_path / f"{number}.zip")
        wanted = agent.predict(np.ones((1, 3)), deterministic=True)[0].tolist()
        got = f"{case[0].__name__}.load('{number}').predict(np.ones((1, 3)), deterministic=True)"
        code.append(f"assert {got}[0].tolist() == {wanted}")
    subprocess.run([sys.executable, "-c", "\n".join(code)], cwd=tmp_path, check=True)
