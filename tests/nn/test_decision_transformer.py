"""The Decision Transformer, against transformers' class and the authors' way of acting."""

import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import rlzoo
from rlzoo import RlzooError, create_model
from tests.oracles import oracle
from tests.support import close, copy_weights, count, lively, shaken

NAME = "decision-transformer"
TINY = {"size": 8, "layers": 2, "heads": 2, "window": 3, "max_steps": 6}


def tiny(obs="5", act="box:2", **options):
    return lively(NAME, obs, act, options=TINY | options)


@pytest.fixture(scope="module")
def reference():
    with oracle("transformers"), pytest.MonkeyPatch.context() as patch:
        # It would import torchvision, which fails beside a CPU build of torch.
        patch.setitem(sys.modules, "torchvision", None)
        from transformers import DecisionTransformerConfig, DecisionTransformerModel

        def build(**config):
            return DecisionTransformerModel(DecisionTransformerConfig(**config)).eval()

        yield build


@pytest.fixture(scope="module")
def twins(reference):
    sizes = {"hidden_size": 8, "n_layer": 2, "n_head": 2, "max_ep_len": 6}
    ours, theirs = tiny(return_scale=10), shaken(reference(state_dim=5, act_dim=2, **sizes), 1)
    gpt = theirs.encoder
    embeddings = [theirs.embed_return, theirs.embed_state, theirs.embed_action]
    weights = [gpt.wpe.weight[0], *embeddings, theirs.embed_timestep, theirs.embed_ln]
    # GPT-2 keeps its matrices transposed.
    weights += [p.t() for p in gpt.h.parameters()]
    heads = [theirs.predict_action, theirs.predict_state, theirs.predict_return]
    copy_weights(ours, [*weights, gpt.ln_f, *heads])
    return ours, theirs


def test_the_count_and_the_starting_weights_are_those_of_the_class(reference):
    for features, actions in ((11, 3), (40, 1)):
        theirs = reference(state_dim=features, act_dim=actions, max_ep_len=1000)
        ours = create_model(NAME, str(features), f"box:{actions}", seed=0)
        # One word and 1,023 positions are never read.
        assert count(ours) == count(theirs) - 1024 * 128
    for own, other in zip(ours.layers.parameters(), theirs.encoder.h.parameters(), strict=True):
        assert own.std().item() == pytest.approx(other.std().item(), rel=0.05)


def test_one_pass_and_a_call_give_what_the_class_does(twins):
    ours, theirs = twins
    inputs = ours.example_inputs(4, 3)
    inputs["prev_action"] = inputs["action"].roll(1, 1)
    del inputs["prev_reward"]

    def wanted(first):
        steps = first[:, None] + torch.arange(3)
        returns = inputs["target_return"][..., None] / 10
        out = theirs(inputs["obs"], inputs["action"], None, returns, steps)
        predicted = {"predicted_obs": out.state_preds, "predicted_return": out.return_preds[..., 0]}
        return {"mean": out.action_preds, **predicted}

    close(ours.one_pass(inputs, torch.arange(4)), wanted(torch.arange(4)))
    close(ours(inputs)[0], wanted(torch.zeros(4, dtype=torch.long)))
    close(ours(inputs, only=["mean"])[0]["mean"], ours.for_inference()(inputs)[0]["mean"])
    with pytest.raises(RlzooError, match="acting sees 3"):
        ours.one_pass(ours.example_inputs(1, 4))


@torch.no_grad()
def authors_action(theirs, episode):
    """From the last three steps, padded on the left and masked, with a zero for the action."""
    recent = episode[-3:]
    columns = [torch.tensor(np.array(column))[None] for column in zip(*recent, strict=True)]
    columns.append(torch.ones(1, len(recent), dtype=torch.long))
    returns, obs, actions, steps, mask = (
        torch.cat([x.new_zeros(1, 3 - len(recent), *x.shape[2:]), x], 1) for x in columns
    )
    out = theirs(obs, actions, None, returns.float()[..., None] / 10, steps.clamp(max=5), mask)
    return out.action_preds[0, -1].numpy()


@pytest.mark.parametrize(
    "backend",
    [
        "eager",
        "onnx",
        *(pytest.param(b, marks=pytest.mark.exhaustive) for b in ("native", "compile")),
    ],
)
def test_an_actor_acts_as_the_authors_do(twins, backend):
    ours, theirs = twins
    actor, rng = rlzoo.Actor(ours, num_envs=2, backend=backend), np.random.default_rng(0)
    actor.target_return = targets = [30.0, -5.0]
    episodes = [[], []]
    for time in range(9):
        obs, reward = rng.normal(size=(2, 5)).astype("f"), rng.normal(2, 3, 2)
        reset = [time == 0, time in (0, 4, 5)]
        actions = actor(obs, reset=reset, reward=reward)
        for env, episode in enumerate(episodes):
            if reset[env]:
                episode.clear()
            left = episode[-1][0] - reward[env] if episode else targets[env]
            episode.append([left, obs[env], np.zeros(2, "f"), len(episode)])
            episode[-1][2] = authors_action(theirs, episode)
            np.testing.assert_allclose(actions[env], episode[-1][2], atol=2e-5)
    assert actor.target_return.tolist() == targets


@pytest.mark.parametrize(("act", "window"), [("box:2", 3), ("multidiscrete:2,3", 1)])
def test_steps_equal_the_sequence_with_resets(act, window):
    model = tiny("Dict(a=2, b=discrete:3)", act, window=window)
    inputs, reset = model.example_inputs(5, 12), torch.rand(5, 12) < 0.2
    whole, last = model(inputs, None, reset)
    state = model.initial_state(5)
    for t in range(12):
        outputs, state = model.one_step({n: x[:, t] for n, x in inputs.items()}, state, reset[:, t])
        close(outputs, {name: x[:, t] for name, x in whole.items()})
    close(state, last)


def test_one_pass_is_what_acting_gives_on_other_bounds():
    model = tiny(act="Box(2, 6, (2,))")
    inputs = model.example_inputs(4, 3)
    inputs["prev_action"] = inputs["action"].roll(1, 1)
    outputs = model.one_pass(inputs)
    close(outputs, model(inputs)[0])
    close(model.distribution(outputs).mode(), 4 + 2 * outputs["mean"])


def test_a_decision_costs_its_whole_window():
    tokens = 3 * 20
    layer = tokens * 12 * 128 * 128 + 2 * tokens * tokens * 128
    wanted = 20 * (1 + 11 + 3) * 128 + 3 * layer + 128 * 3
    assert rlzoo.summarize(create_model(NAME)).macs.inference == wanted


def test_descent_teaches_it_to_follow_the_target():
    model = create_model(NAME, "5", "box:1", options=TINY | {"size": 16}, seed=0)
    inputs = model.example_inputs(32, 3)
    del inputs["prev_reward"]
    inputs["action"] = 0.8 * inputs["target_return"].sign()[..., None]
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(60):
        loss = (model.one_pass(inputs)["mean"] - inputs["action"]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.3 * losses[0]
    actor = rlzoo.Actor(model, num_envs=2, backend="eager")
    actor.target_return = [1, -1]
    assert np.sign(actor(np.zeros((2, 5), "f"))).tolist() == [[1], [-1]]
    assert {*model.parameter_groups()["actor"]} == {*model.for_inference().parameters()}


def test_rewards_still_count_in_half_precision():
    actor = rlzoo.Actor(tiny(), backend="eager", dtype="bfloat16")
    actor.state = actor.state | {"step": np.array([300.0]), "earned": np.array([1000.0])}
    actor(np.zeros((1, 5), "f"), reward=[1.0])
    assert (actor.state["step"], actor.state["earned"]) == (301, 1001)


def test_the_target_reaches_a_file_and_the_command_line(cli, tmp_path):
    model = tiny("3", "Box(-2, 2, (1,))", layers=1, target_return=3)
    model.aim_for(-7)
    rlzoo.save(model, saved := tmp_path / "a.safetensors")
    rlzoo.export(model, exported := tmp_path / "a.onnx")

    def played(file, *flags):
        ran = cli("forward", file, "--env", "Pendulum-v1", "--steps", 8, "--json", *flags).json
        return ran["rollout"]["unfinished_return"]

    usual, other = played(saved), played(saved, "--target-return", 500)
    assert usual == played(saved, "--target-return", -7) != pytest.approx(other)
    assert played(exported) == pytest.approx(usual)
    assert played(exported, "--target-return", 500) == pytest.approx(other)
    assert "reads none" in cli("forward", "mlp", "--target-return", 1, status=2).err


def test_forward_takes_the_flag_for_random_input_and_for_data(cli):
    command = "forward", f"{NAME}(size=8, window=1)", "--obs", 1, "--target-return", 5
    for given in ((), ("--data", "[0.5]")):
        assert cli(*command, *given, "--json").json["state"]["returns"]["max"] == 5
    assert "samples" not in cli(*command, "--data", "[0.5]").out
    twice = cli(*command, "--data", '{"obs": [0.5], "target_return": 2}', status=2)
    assert "its own target_return" in twice.err


def test_a_users_model_gets_its_target_where_a_caller_gives_none():
    class Aiming(rlzoo.Model):
        reads = ("target_return",)

        def forward(self, inputs, state=None, reset=None):
            return {"mean": inputs["target_return"][..., None] / 10}, {}

    low, high = (Aiming(Box(-1, 1, (2,)), Box(-1, 1, (1,))) for _ in range(2))
    high.aim_for(3)
    close(high({"obs": torch.zeros(2, 1, 2)})[0]["mean"], torch.full((2, 1, 1), 0.3))
    assert rlzoo.diff(low, high).actions.max_difference == pytest.approx(0.3)
    assert rlzoo.Actor(high, backend="eager")(np.zeros((1, 2), "f")) == pytest.approx(0.3)


def test_diagnose_finds_the_window():
    model = shaken(tiny(window=4), 1)
    found = rlzoo.diagnose(model, np.random.default_rng(0).normal(size=(24, 5)))
    assert found.to_dict()["policy"]["memory_steps"] == 3


def test_what_it_cannot_do_is_said():
    actor = rlzoo.Actor(tiny(), backend="eager")
    with pytest.raises(RlzooError, match="no log-probability"):
        actor.step(np.zeros((1, 5), "f"))
    for value in (float("nan"), "high", [1, 2]):
        with pytest.raises(RlzooError, match="target_return"):
            actor.target_return = value
    other = rlzoo.Actor(create_model("mlp"), backend="eager")
    with pytest.raises(RlzooError, match="reads none"):
        other.target_return = 1
    assert other.target_return is None and actor.target_return == 0
    model = tiny()
    for first_step in (-1, 0.5, "0", [1, 2, 3]):
        with pytest.raises(RlzooError, match="first_step must be"):
            model.one_pass(model.example_inputs(2, 2), first_step)
    with pytest.raises(RlzooError, match="must be a dict"):
        model.one_pass(torch.zeros(2, 2, 5))
    with pytest.raises(RlzooError, match="finite bounds, or discrete"):
        tiny(act="Tuple(box:2, discrete:2)")
    with pytest.raises(RlzooError, match="multiple of heads"):
        tiny(heads=3)
