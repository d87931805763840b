"""Zoo models in TorchRL's own environments, collectors and losses."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, InitTracker, SerialEnv, set_exploration_type
from torchrl.modules import EGreedyModule, get_env_transforms_from_module, set_recurrent_mode
from torchrl.objectives import (
    ClipPPOLoss,
    DistributionalDQNLoss,
    DQNLoss,
    KLPENPPOLoss,
    SACLoss,
    SoftUpdate,
)
from torchrl.objectives.value import GAE

import rlzoo
from rlzoo import RlzooError
from rlzoo.interop.torchrl import actor, critic, sac_loss
from tests.interop.episodes import Episodes
from tests.support import close, shaken

VECTOR = Box(1, 4, (3,))
PICTURE = Box(0, 255, (8, 8, 3), np.uint8)
MIXED = Dict(z=VECTOR, inner=Dict(k=Discrete(3), n=MultiDiscrete([2, 4])))
MASKED = Dict(x=VECTOR, action_mask=MultiBinary(3))
THREE = Discrete(3)
LOPSIDED = Box(np.float32([0, -3]), np.float32([1, 5]))
SMALL = {"encoder.hiddens": [6]}
CORE = SMALL | {"core.size": 5}
FEEDBACK = {"core.prev_action": True, "core.prev_reward": True}
TOWERS = {"head.hiddens": [6], "critic.hiddens": [6]}


def built(name, options, obs=VECTOR, act=THREE):
    return shaken(rlzoo.create_model(name, obs, act, options=options))


def collected(model, policy, *, categorical=False, batches=1, transform=None):
    """Batches of [2, 12] steps, from a collector."""

    def make():
        env = Episodes(model.obs_space, model.act_space)
        return GymWrapper(env, categorical_action_encoding=categorical)

    env = SerialEnv(2, make).append_transform(transform or get_env_transforms_from_module(policy))
    env.set_seed(0)
    collector = Collector(
        env,
        policy,
        frames_per_batch=24,
        total_frames=24 * batches,
        auto_register_policy_transforms=False,
    )
    found = [batch.clone() for batch in collector]
    assert found[-1]["is_init"][:, 1:].any()
    return found[0] if batches == 1 else found


def own_pass(model, data):
    """The model's own outputs for sequences that start with an episode, from one-hot actions."""
    action = data["action"] if model.layout.means else data["action"].argmax(-1)
    inputs = {"obs": data["observation"], "action": action, "prev_action": action.roll(1, 1)}
    inputs["prev_reward"] = data["next", "reward"][..., 0].roll(1, 1)
    inputs = {name: value for name, value in inputs.items() if name in model.input_ports}
    return model(inputs, None, data["is_init"][..., 0])[0], action


def total(losses):
    return sum(value for key, value in losses.items() if key.startswith("loss"))


def without_gradient(model):
    return [n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()]


@pytest.mark.parametrize(
    ("obs", "act", "categorical"),
    [
        (VECTOR, THREE, False),
        (Discrete(4), THREE, True),
        (MIXED, MultiDiscrete([2, 3]), False),
        (MIXED, MultiDiscrete([2, 3]), True),
        (MASKED, THREE, False),
        (VECTOR, MultiDiscrete([3, 3]), False),
        (PICTURE, MultiBinary(2), False),
        (VECTOR, Box(-1, 1, (2, 2)), False),
    ],
)
def test_ppo_trains_every_weight_on_what_a_collector_gives(obs, act, categorical):
    model = built("mlp", SMALL, obs, act)
    policy, value = actor(model, categorical_action_encoding=categorical), critic(model)
    assert {*policy.parameters(), *value.parameters()} == set(model.parameters())
    data = collected(model, policy, categorical=categorical)
    losses = ClipPPOLoss(policy, value)(data)
    close(losses["kl_approx"], torch.tensor(0.0))
    total(losses).backward()
    assert without_gradient(model) == []


def test_ppos_first_ratio_is_one_where_a_squashed_action_saturates():
    model = built("sac", TOWERS | {"critic.kind": "value"}, act=LOPSIDED)
    with torch.no_grad():
        for weight in model.parameter_groups()["actor"]:
            weight.mul_(3)
    policy = actor(model)
    data = collected(model, policy)
    assert (data["action"] == torch.tensor(LOPSIDED.high)).any() or (
        data["action"] == torch.tensor(LOPSIDED.low)
    ).any()
    close(ClipPPOLoss(policy, critic(model))(data)["kl_approx"], torch.tensor(0.0), 1e-3)


def test_discrete_observations_are_read_alike_in_both_encodings():
    model = built("mlp", SMALL, MIXED)
    k, n, z = torch.tensor([2, 0]), torch.tensor([[1, 3], [0, 2]]), torch.rand(2, 3)
    flags = torch.cat([torch.eye(2)[n[:, 0]], torch.eye(4)[n[:, 1]]], 1).long()
    inputs = {"obs.z": z, "obs.inner.k": k, "obs.inner.n": n}
    wanted = model({name: x[:, None] for name, x in inputs.items()})[0]["value"]
    for inner in ({"k": k, "n": n}, {"k": torch.eye(3)[k].bool(), "n": flags}):
        data = TensorDict({"seen": {"z": z, "inner": inner}}, [2])
        close(critic(model, observation_key="seen")(data)["state_value"], wanted)


@pytest.mark.parametrize(
    ("core", "options"),
    [
        ("lstm", FEEDBACK),
        ("gru", {"shared": False}),
        ("mingru", {}),
        ("gtrxl", {"core.memory": 3, "shared": "encoder"}),
    ],
)
def test_hidden_state_and_resets_match_the_models_own_pass(core, options):
    model = built("mlp", CORE | {"core.kind": core} | options)
    policy, value = actor(model), critic(model)
    first, second = collected(model, policy, batches=2)
    whole = torch.cat([first, second], 1)
    outputs, action = own_pass(model, whole)
    close(whole["action_log_prob"], model.distribution(outputs).log_prob(action))

    # The second batch starts within an episode. A next value is the following step's, if any.
    goes_on = ~second["next", "done"][:, :-1]
    for as_sequence in (False, True):
        estimate = GAE.for_recurrent(gamma=0.9, lmbda=0.9, value_network=value, average_gae=False)
        with set_recurrent_mode(as_sequence):
            data = estimate(second.clone())
        close(data["state_value"][..., 0], outputs["value"][:, 12:])
        close(data["next", "state_value"][:, :-1][goes_on], data["state_value"][:, 1:][goes_on])

    close(GAE(gamma=0.9, lmbda=0.9, value_network=value)(second)["advantage"], data["advantage"])

    flat = data.reshape(-1)
    for batch in (data, flat, flat[torch.randperm(24)]):
        with set_recurrent_mode(True):
            close(
                policy.get_dist(batch.clone()).log_prob(batch["action"]), batch["action_log_prob"]
            )
    total(ClipPPOLoss(policy, value)(data.exclude("advantage"))).backward()
    assert without_gradient(model) == []


def test_the_actor_clears_a_stored_state_where_an_episode_starts():
    policy = actor(built("gru", CORE))
    starts = torch.tensor([[True], [False]])
    data = TensorDict(observation=torch.rand(2, 3), is_init=starts, batch_size=[2])
    fresh = policy(data.clone())["logits"]
    used = policy(data.set("recurrent_state_h", torch.ones(2, 1, 5)))["logits"]
    assert torch.equal(used[0], fresh[0]) and not torch.equal(used[1], fresh[1])


def test_a_loss_backpropagates_through_time_and_not_across_episodes():
    model = built("gru", CORE)
    policy = actor(model)
    data = collected(model, policy)
    # Stored states go out of date as the weights change.
    shaken(model)
    with set_recurrent_mode(True):
        logits = policy.get_dist(data).outputs["logits"]
    wanted = own_pass(model, data)[0]["logits"]
    close(logits, wanted)
    weight = model.core.cells[0].weight_ih
    close(*(torch.autograd.grad(each.square().sum(), weight) for each in (logits, wanted)), 1e-4)


@pytest.mark.parametrize(
    ("name", "options", "act"),
    [("gru", CORE, THREE), ("sac", TOWERS, LOPSIDED), ("td3", TOWERS, LOPSIDED)],
)
def test_deterministic_actions_are_those_of_rlzoos_actor(name, options, act):
    model = built(name, options, act=act)
    policy = actor(model, categorical_action_encoding=True)
    env = GymWrapper(Episodes(VECTOR, act), categorical_action_encoding=True)
    env = env.append_transform(get_env_transforms_from_module(policy))
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        data = env.rollout(12, policy, break_when_any_done=False)
    own = rlzoo.Actor(model, backend="eager", deterministic=True)
    for step in data:
        got = own(step["observation"][None].numpy(), reset=step["is_init"].numpy())
        close(torch.as_tensor(got[0]), step["action"])


def test_the_distribution_samples_as_torchs_do():
    model = built("mlp", SMALL, act=LOPSIDED)
    policy, data = actor(model), TensorDict(observation=torch.rand(4, 3), batch_size=[4])
    ours = policy.get_dist(data)
    theirs = torch.distributions.Normal(data["mean"], data["log_std"].exp())
    samples = ours.sample((5,))
    close(ours.log_prob(samples), theirs.log_prob(samples).sum(-1))
    close(ours.entropy(), theirs.entropy().sum(-1))
    batch = collected(model, policy)
    close(KLPENPPOLoss(policy, critic(model))(batch)["kl"].max(), torch.tensor(0.0))


def test_a_mask_beside_the_observation_applies():
    mask = torch.tensor([False, True, False]).expand(50, 3)
    data = TensorDict(observation=torch.rand(50, 3), legal=mask, batch_size=[50])
    for name in ("mlp", "dqn", "c51"):
        chosen = actor(built(name, SMALL), action_mask_key="legal")(data.clone())["action"]
        assert torch.equal(chosen.bool(), mask)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sac", TOWERS | SMALL),
        ("simba", TOWERS),
        ("sac", TOWERS | CORE | {"core.kind": "lstm", "shared": "encoder"}),
    ],
)
def test_sac_trains_the_models_own_critics(name, options):
    model = built(name, options, act=LOPSIDED)
    before = copy.deepcopy(model)
    loss = sac_loss(model, loss_function="l2", alpha_init=1e-9)
    loss.make_value_estimator(gamma=0.0)
    updater = SoftUpdate(loss, tau=0.25)
    close(model.state_dict(), before.state_dict(), 0)
    data = collected(model, loss.actor_network)
    assert LOPSIDED.contains(data["action"][0, 0].numpy())
    model.update_statistics({"obs": data["observation"]})

    losses = loss(data)
    errors = own_pass(model, data)[0]["q"] - data["next", "reward"]
    close(losses["loss_qvalue"], errors.square().sum(-1).mean())
    total(losses).backward()
    torch.optim.Adam(loss.parameters(), 0.01).step()
    for key, weight in model.named_parameters():
        assert not torch.equal(weight, before.get_parameter(key)), key
    updater.step()
    old, new = (each.critic.head.critics[-1][0].weight for each in (before, model))
    target = loss.target_qvalue_network_params["model/critic/head/critics/0/0/weight"]
    close(target[-1], old.lerp(new, 0.25))
    # Once more, now that the weights behind the loss's views have changed.
    total(loss(data)).backward()


def test_torchrls_own_sac_loss_takes_the_two_modules():
    model = built("sac", TOWERS, act=LOPSIDED)
    policy, value = actor(model), critic(model)
    data = collected(model, policy)
    close(value(data.clone())["state_action_value"], own_pass(model, data)[0]["q"][..., :1])
    loss = SACLoss(policy, value)
    SoftUpdate(loss, tau=0.1)
    total(loss(data.reshape(-1))).backward()
    assert loss.target_entropy == -2
    assert without_gradient(loss) == without_gradient(model.head) == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("dqn", SMALL | {"encoder.normalize": True}), ("r2d2", CORE | {"head.hiddens": [16]})],
)
def test_the_dqn_loss_is_the_td_error_of_the_models_own_pass(name, options):
    model = built(name, options)
    policy = actor(model)
    loss = DQNLoss(policy, reduction="none")
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    exploring = TensorDictSequential(policy, EGreedyModule(policy.spec, eps_init=0.5))
    data = collected(model, exploring)
    # The target network must see these too.
    model.update_statistics({"obs": data["observation"]})

    outputs, action = own_pass(model, data)
    chosen = outputs["q"].gather(-1, action[..., None])[:, :-1, 0]
    target = data["next", "reward"][:, :-1, 0] + 0.9 * outputs["q"][:, 1:].amax(-1)
    goes_on, losses = ~data["next", "done"][:, :-1, 0], loss(data)["loss"]
    close(losses[:, :-1][goes_on], (chosen - target).square()[goes_on], 1e-4)
    losses.mean().backward()
    assert without_gradient(model) == []


@pytest.mark.parametrize("name", ["dqn", "c51"])
def test_equal_q_values_give_one_action(name):
    model = rlzoo.create_model(name, "4", "3")
    for parameter in model.parameters():
        parameter.data.fill_(0.01)
    step = actor(model)(TensorDict({"observation": torch.ones(2, 4)}, [2]))
    assert step["action"].tolist() == [[1, 0, 0]] * 2
    if name == "dqn":
        close(step["chosen_action_value"], step["action_value"][:, :1])


def test_rainbow_explores_by_its_noise_and_trains_in_the_distributional_loss():
    model = built("rainbow", SMALL | {"head.noisy_std": 1, "head.atoms": 5})
    policy, same = actor(model), TensorDict(observation=torch.ones(50, 3), batch_size=[50])
    assert len(policy(same.clone())["action"].unique(dim=0)) > 1
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        wanted = model.eval()({"obs": torch.ones(50, 1, 3)})[0]["q"][:, 0].argmax(-1)
        assert torch.equal(policy(same)["action"].argmax(-1), wanted)
    loss = DistributionalDQNLoss(policy, gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    loss(collected(model, policy).reshape(-1))["loss"].backward()
    assert without_gradient(model) == []


@pytest.mark.parametrize(
    ("wrap", "name", "spaces", "message"),
    [
        (critic, "dqn", ("3", "2"), r"DQNLoss takes actor\(model\)"),
        (critic, "tqc", ("3", "box:1"), "distributional"),
        (sac_loss, "td3", ("3", "box:1"), "stochastic actor"),
        (actor, "qr-dqn", ("3", "2"), "head.kind=q or c51"),
        (actor, "vdn", (), "single agent"),
        (actor, "mlp", ("3", Dict(a=THREE)), "must be one Box"),
        (actor, "mlp", (Tuple([VECTOR, THREE]), "2"), "Make it a Dict"),
    ],
)
def test_what_torchrl_cannot_train_is_refused(wrap, name, spaces, message):
    with pytest.raises(RlzooError, match=message):
        wrap(rlzoo.create_model(name, *spaces))


def test_missing_and_transformed_inputs_are_named():
    data = TensorDict(observation=torch.rand(2, 3), pixels=torch.rand(2, 8, 8, 3), batch_size=[2])
    with pytest.raises(RlzooError, match=r"is_init.*get_env_transforms_from_module"):
        actor(built("gru", CORE))(data)
    model = built("gru", CORE)
    with pytest.raises(RlzooError, match=r"hidden state.*get_env_transforms_from_module"):
        collected(model, actor(model), transform=InitTracker())
    with pytest.raises(RlzooError, match="after its transforms"):
        actor(built("mlp", SMALL, PICTURE))(data)
    with pytest.raises(RlzooError, match="after its transforms"):
        actor(built("mlp", SMALL, Box(0, 9, (3,), np.int64)))(data)
    with pytest.raises(RlzooError, match=r"reads 'action_mask'.*has observation, pixels"):
        actor(built("mlp", SMALL, MASKED))(data)
