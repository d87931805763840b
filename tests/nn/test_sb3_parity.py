"""With the same weights, outputs equal those of SB3's own classes."""

import pytest
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.crossq.policies import CrossQPolicy
from sb3_contrib.qrdqn import policies as qrdqn
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common import policies
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from rlzoo import RlzooError, create_model
from tests.support import close, copy_weights, shaken


def pair(name, cls, obs=None, act=None):
    """Both networks, our inputs, and our outputs to come, without their time axis."""
    ours = create_model(name, obs, act)
    theirs = shaken(cls(ours.obs_space, ours.act_space, lambda _: 0.0))
    inputs = ours.example_inputs(3, 1)
    obs = {key[4:]: value[:, 0] for key, value in inputs.items() if key.startswith("obs")}
    return ours, theirs, inputs, obs.get("", obs)


@pytest.mark.parametrize(
    ("name", "cls", "obs", "act"),
    [
        ("nature-cnn", policies.ActorCriticCnnPolicy, "4x84x84", None),
        ("sb3-mlp", policies.ActorCriticPolicy, None, None),
        ("sb3-mlp", policies.ActorCriticPolicy, "discrete:16", "box:3"),
        ("sb3-multi-input", policies.MultiInputActorCriticPolicy, None, None),
        (
            "sb3-multi-input",
            policies.MultiInputActorCriticPolicy,
            "Dict(a=3, b=discrete:2)",
            "multibinary:3",
        ),
    ],
)
def test_actor_critics(name, cls, obs, act):
    ours, theirs, inputs, x = pair(name, cls, obs, act)
    free = [theirs.log_std] if ours.layout.means else []
    towers = theirs.mlp_extractor
    copy_weights(
        ours,
        [
            theirs.features_extractor,
            towers.policy_net,
            theirs.action_net,
            *free,
            towers.value_net,
            theirs.value_net,
        ],
    )
    got = ours(inputs)[0]
    dist = ours.distribution(got)
    action = dist.sample()
    value, log_prob, entropy = theirs.evaluate_actions(x, action[:, 0].float())
    close(
        (got["value"], dist.log_prob(action)[:, 0], dist.entropy()[:, 0]),
        (value, log_prob, entropy),
    )


def test_recurrent_policy():
    ours, theirs, _, _ = pair("sb3-lstm", RecurrentActorCriticPolicy)
    towers = theirs.mlp_extractor
    copy_weights(
        ours,
        [
            theirs.lstm_actor,
            towers.policy_net,
            theirs.action_net,
            theirs.lstm_critic,
            towers.value_net,
            theirs.value_net,
        ],
    )
    x, reset, action = torch.randn(3, 9, 4), torch.rand(3, 9) < 0.2, torch.randint(2, (3, 9))
    state = {name: torch.randn_like(value) for name, value in ours.initial_state(3).items()}
    got = ours({"obs": x}, state, reset)[0]
    h, c, critic_h, critic_c = (value.transpose(0, 1) for value in state.values())
    states = RNNStates((h, c), (critic_h, critic_c))
    value, log_prob, _ = theirs.evaluate_actions(
        x.flatten(0, 1), action.flatten(), states, reset.flatten().float()
    )
    close(
        (got["value"].flatten(), ours.distribution(got).log_prob(action).flatten()),
        (value[:, 0], log_prob),
    )


@pytest.mark.parametrize(("obs", "policy"), [("4x84x84", "CnnPolicy"), ("4", "MlpPolicy")])
def test_q_networks(obs, policy):
    ours, theirs, inputs, x = pair("dqn", getattr(dqn, policy), obs)
    copy_weights(ours, theirs.q_net)
    close(ours(inputs)[0]["q"][:, 0], theirs.q_net(x))
    ours, theirs, inputs, x = pair("qr-dqn", getattr(qrdqn, policy), obs)
    copy_weights(ours, theirs.quantile_net)
    close(ours(inputs)[0]["q_quantiles"][:, 0], theirs.quantile_net(x).transpose(1, 2))


@pytest.mark.parametrize(("obs", "policy"), [("17", "MlpPolicy"), ("3x40x40", "CnnPolicy")])
def test_continuous_control(obs, policy):
    ours, theirs, inputs, x = pair("sac", getattr(sac, policy), obs)
    actor = theirs.actor
    last = [
        torch.cat(tensors)
        for tensors in zip(actor.mu.parameters(), actor.log_std.parameters(), strict=True)
    ]
    copy_weights(ours, [actor.features_extractor, actor.latent_pi, *last, theirs.critic])
    got = {name: value[:, 0] for name, value in ours(inputs)[0].items()}
    close((got["mean"], got["log_std"]), actor.get_action_dist_params(x)[:2])
    close(got["q"], torch.cat(theirs.critic(x, inputs["action"][:, 0]), -1))

    ours, theirs, inputs, x = pair("td3", getattr(td3, policy), obs)
    if policy == "CnnPolicy":
        # For pixels SB3 switches to 256-256, which is an option here.
        ours = create_model(
            "td3", obs, options={"head.hiddens": [256, 256], "critic.hiddens": [256, 256]}
        )
    copy_weights(ours, [theirs.actor, theirs.critic])
    got = ours(inputs)[0]
    close(got["mean"][:, 0], theirs.actor(x))
    close(got["q"][:, 0], torch.cat(theirs.critic(x, inputs["action"][:, 0]), -1))


def off_policy_pair(name, cls):
    ours, theirs, _, _ = pair(name, cls)
    actor = theirs.actor
    halves = zip(actor.mu.parameters(), actor.log_std.parameters(), strict=True)
    copy_weights(ours, [actor.latent_pi, *map(torch.cat, halves), theirs.critic])
    return ours, theirs


def test_tqc():
    ours, theirs = off_policy_pair("tqc", TQCPolicy)
    inputs = ours.example_inputs(3, 1)
    got = {name: value[:, 0] for name, value in ours(inputs)[0].items()}
    x, action = inputs["obs"][:, 0], inputs["action"][:, 0]
    close((got["mean"], got["log_std"]), theirs.actor.get_action_dist_params(x)[:2])
    close(got["q_quantiles"], theirs.critic(x, action))


def test_crossq_in_warm_up_after_it_and_in_eval_mode():
    ours, theirs = off_policy_pair("crossq", CrossQPolicy)
    counters = [x for m in (ours, theirs) for x in m.buffers() if x.dtype == torch.int64]
    kept = ("mean", "var", "count", "steps")
    for seed, (training, steps) in enumerate([(True, 0), (True, 100_001), (False, 7)]):
        for counter in counters:
            counter.fill_(steps)
        inputs = ours.train(training).example_inputs(16, 1, seed=seed)
        inputs["obs"] = 5 * inputs["obs"] + 4
        x, action = inputs["obs"][:, 0], inputs["action"][:, 0]
        got = ours(inputs)[0]
        mean, _, _ = theirs.train(training).actor.get_action_dist_params(x)
        q = torch.cat(theirs.critic(x, action), -1)
        close((got["mean"][:, 0], got["q"][:, 0]), (mean, q), 2e-4)
        if training:
            ours.eval().update_statistics({"obs": x, "action": action})
        close(*([x for k, x in m.state_dict().items() if k.endswith(kept)] for m in (ours, theirs)))
        assert not any(layer.training for layer in ours.modules())


def test_crossq_takes_a_single_row_and_refuses_a_batch_that_would_spoil_it():
    model = create_model("crossq", options={"critic.hiddens": [4]})
    row, rows = model.example_inputs(1, 1), model.example_inputs(4, 1)
    close(model(row)[0], model.eval()(row)[0])
    for inputs, cause in (
        (row, "at least two"),
        (rows | {"action": rows["action"] / 0}, "not finite"),
    ):
        with pytest.raises(RlzooError, match=cause):
            model.update_statistics(inputs)
    assert not any(x for name, x in model.named_buffers() if name.endswith("count"))


def test_crossq_keeps_its_statistics_out_of_half_precision():
    model = create_model("crossq", inference_only=True).eval()
    model.head.hidden[0].var.fill_(1e6)
    inputs = {"obs": 1e3 * model.example_inputs(3, 1)["obs"]}
    close(model(inputs)[0]["mean"], model.half()(inputs)[0]["mean"], 1e-2)


def test_the_documented_options_give_the_multi_input_q_network():
    options = {"encoder.image_hiddens": [256], "encoder.hiddens": [], "head.hiddens": [64, 64]}
    ours = create_model("dqn", "Dict(im=3x48x64, v=5)", options=options)
    theirs = shaken(dqn.MultiInputPolicy(ours.obs_space, ours.act_space, lambda _: 0.0))
    copy_weights(ours, theirs.q_net)
    inputs = ours.example_inputs(3, 1)
    obs = {key[4:]: value[:, 0] for key, value in inputs.items()}
    close(ours(inputs)[0]["q"][:, 0], theirs.q_net(obs))
