"""Parts against torch's own modules, or against their formulas written out."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rlzoo import RlzooError, create_model
from tests.support import close, copy_weights, lively


@pytest.mark.parametrize("share", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("kind", "stock"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_sequences_with_resets_equal_a_loop_over_torch(kind, stock, bias, share):
    # Long and wide enough to be run in several calls of the kernel.
    options = {"core.kind": kind, "core.layers": 2, "core.size": 128, "core.bias": bias}
    core, theirs = (
        create_model("lstm", "5", options=options).core,
        stock(5, 128, 2, bias, batch_first=True),
    )
    copy_weights(core, theirs)
    x, reset = torch.randn(48, 45, 5), torch.rand(48, 45) < share
    state = {name: torch.randn(48, 2, 128) for name in core.shapes}
    y, after = core(x, state, reset)

    hidden, steps = [value.transpose(0, 1) for value in state.values()], []
    for time in range(45):
        hidden = [(h * ~reset[None, :, time, None]).contiguous() for h in hidden]
        step, hidden = theirs(x[:, time : time + 1], hidden if kind == "lstm" else hidden[0])
        hidden = list(hidden) if kind == "lstm" else [hidden]
        steps.append(step)
    wanted = [torch.cat(steps, 1), *(h.transpose(0, 1) for h in hidden)]
    close([y, *after.values()], wanted)
    ours = torch.autograd.grad(
        sum(t.square().mean() for t in (y, *after.values())), core.parameters()
    )
    close(
        ours, torch.autograd.grad(sum(t.square().mean() for t in wanted), theirs.parameters()), 1e-6
    )


@pytest.mark.parametrize("name", ["lstm", "gru", "mingru", "gtrxl"])
@pytest.mark.parametrize("cut", [1, 4, 12])
def test_segments_equal_one_pass(name, cut):
    model = lively(
        name, options={"core.layers": 2} | ({"core.memory": 5} if name == "gtrxl" else {})
    )
    x, reset = model.example_inputs(3, 13)["obs"], torch.rand(3, 13) < 0.15
    whole, end = model({"obs": x}, None, reset)
    first, middle = model({"obs": x[:, :cut]}, None, reset[:, :cut])
    second, state = model({"obs": x[:, cut:]}, middle, reset[:, cut:])
    close(torch.cat([first["logits"], second["logits"]], 1), whole["logits"])
    close(state, end)


@pytest.mark.parametrize("memory", [5, 70])
@pytest.mark.parametrize("rate", [0, 0.03])
def test_a_long_gtrxl_sequence_has_the_outputs_and_gradients_of_its_steps(memory, rate):
    core = lively("gtrxl", options={"core.layers": 2, "core.memory": memory}).core.double()
    x = torch.randn(3, 150, core.width, dtype=torch.float64, requires_grad=True)
    reset = torch.rand(3, 150) < rate
    state = {"memory": torch.randn(3, 2, memory, core.width, dtype=torch.float64)}
    whole, end = core(x, state, reset if rate else None)
    steps = []
    for time in range(150):
        y, state = core(x[:, time, None], state, reset[:, time, None])
        steps.append(y)
    steps = torch.cat(steps, 1)
    close(whole, steps)
    close(end, state)
    close(*(torch.autograd.grad(y.square().sum(), x) for y in (whole, steps)))


def test_mingru_by_its_formula():
    core = create_model("mingru", "5", options={"core.size": 4}).core
    x, h = torch.randn(2, 7, 5), torch.randn(2, 4)
    y, _ = core(x, {"h": h[:, None]}, None)
    for time in range(7):
        candidate, gate = (x[:, time] @ next(core.parameters()).T).chunk(2, -1)
        h = torch.lerp(
            h, torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid()), gate.sigmoid()
        )
        close(y[:, time], h)


def run(model, **extra):
    inputs = model.example_inputs(3, 2) | extra
    return inputs, model(inputs)[0]


def test_impala_by_its_description():
    model = lively("impala", "17x20x3")
    inputs, outputs = run(model)
    convs = iter(m for m in model.modules() if isinstance(m, nn.Conv2d))
    x = inputs["obs"].flatten(0, 1).permute(0, 3, 1, 2) / 255
    for _ in range(3):
        x = F.max_pool2d(next(convs)(x), 3, 2, 1)
        for _ in range(2):
            inner = next(convs)(x.relu())
            x = x + next(convs)(inner.relu())
    close(outputs["features"].flatten(0, 1), model.encoder.dense[0](x.relu().flatten(1)).relu())


def test_rainbow_by_its_formulas():
    model = lively("rainbow", "4", "3")
    noise = torch.randn(model.noise_shapes()["noise.weights"])
    _, outputs = run(model, **{"noise.weights": noise})
    left = noise.sign() * noise.abs().sqrt()

    def noisy(layer, x):
        nonlocal left
        before, after, left = left.tensor_split(
            [layer.in_features, layer.in_features + layer.out_features]
        )
        return F.linear(
            x,
            layer.weight + layer.weight_std * after.outer(before),
            layer.bias + layer.bias_std * after,
        )

    advantage, value = (
        noisy(stream[2], noisy(stream[0], outputs["features"]).relu()).unflatten(-1, (-1, 51))
        for stream in (model.head.actions, model.head.value)
    )
    atoms = (value + advantage - advantage.mean(-2, keepdim=True)).softmax(-1)
    close(outputs["q_atoms"], atoms)
    close(outputs["q"], atoms @ torch.linspace(-10, 10, 51))


@pytest.mark.parametrize("name", ["rainbow", "iqn"])
def test_noise_is_drawn_only_in_train_mode(name):
    model = create_model(name, "4").eval()
    before = torch.get_rng_state()
    assert torch.equal(run(model)[1]["q"], run(model)[1]["q"])
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(run(model.train())[1]["q"], run(model)[1]["q"])


def test_iqn_by_its_formula():
    model = lively("iqn", "4")
    _, outputs = run(model)
    basis = torch.cos(math.pi * torch.arange(1, 65) * outputs["q_fractions"][..., None])
    mixed = outputs["features"][..., None, :] * model.head.embed[0](basis).relu()
    first, _, last = model.head.actions
    close(outputs["q"], last(first(mixed).relu()).mean(-2), 1e-4)
    close(outputs["q_fractions"][0, 0], (torch.arange(32) + 0.5) / 32)


def test_simba_and_bro_blocks():
    x = torch.randn(3, 17)
    stem, (norm, grow, _, shrink), last = (hidden := lively("simba").head.hidden)
    close(hidden(x), last(stem(x) + shrink(grow(norm(stem(x))).relu())))
    stem, norm, _, (first, first_norm, _, second, second_norm) = (
        hidden := lively("bro").head.hidden
    )
    y = norm(stem(x)).relu()
    close(hidden(x), y + second_norm(second(first_norm(first(y)).relu())))


@pytest.mark.parametrize("at", range(1, 7))
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("kind", ["lstm", "gru", "mingru", "gtrxl"])
def test_a_reset_ends_what_a_broken_observation_began(kind, poison, at):
    model = create_model("lstm", "5", options={"core.kind": kind, "core.layers": 2})
    obs, reset = torch.randn(2, 7, 5), torch.zeros(2, 7, dtype=torch.bool)
    obs[0, at // 2], reset[0, at] = poison, True
    outputs, state = model({"obs": obs}, None, reset)
    fresh, fresh_state = model({"obs": obs[:1, at:]})
    assert outputs["logits"][0, at - 1].isnan().all()
    close(outputs["logits"][:1, at:], fresh["logits"])
    close([value[:1] for value in state.values()], list(fresh_state.values()))
    close(outputs["logits"][1:], model({"obs": obs[1:]})[0]["logits"])


def test_feedback_is_clipped_encoded_and_zero_at_a_reset():
    feedback = create_model("r2d2", "4", "3", options={"core.reward_clip": 1}).feedback
    inputs = {"prev_reward": torch.tensor([5.0, 5.0]), "prev_action": torch.tensor([2, 2])}
    joined = feedback(torch.zeros(2, 0), inputs, torch.tensor([False, True]))
    assert joined.tolist() == [[1, 0, 0, 1], [0, 1, 0, 0]]


def test_critics_that_take_an_action_are_skipped_without_one():
    model = create_model("bro")
    inputs, outputs = run(model)
    assert outputs["q"].shape == (3, 2, 2) and outputs["q_quantiles"].shape == (3, 2, 2, 100)
    assert "q" not in model({"obs": inputs["obs"]})[0]


def test_running_statistics_change_only_on_request():
    model = create_model("simba")
    batches = [torch.randn(n, 3, 17) * 4 + 2 for n in (5, 9)]
    stats = model.encoder.streams[0].standardize
    model({"obs": batches[0]})
    assert not stats.mean.any()
    for batch in batches:
        model.update_statistics({"obs": batch})
    rows = torch.cat(batches).flatten(0, 1)
    close(model.encoder({"obs": rows}), (rows - rows.mean(0)) / rows.std(0, correction=0))


def test_rnd_bonus_loss_and_frozen_target():
    model = create_model("rnd", "4")
    inputs, outputs = run(model)
    errors = (
        model.predictor({"obs": inputs["next_obs"]}) - model.target({"obs": inputs["next_obs"]})
    ) ** 2
    close(outputs["intrinsic_reward"], errors.sum(-1) / 2)
    close(outputs["loss"], errors.mean(-1))
    assert not any(parameter.requires_grad for parameter in model.target.parameters())


def test_icm_on_continuous_actions():
    model = create_model(
        "icm", "12x12x3", "Box(0, 4, (2,))", options={"detach_target": True, "eta": 0.5}
    )
    inputs, outputs = run(model)
    guess = model.inverse_net(torch.cat([outputs["phi"], outputs["next_phi"]], -1))
    close(outputs["inverse_loss"], 0.5 * (guess - (inputs["action"] / 2 - 1)).square().sum(-1))
    close(outputs["intrinsic_reward"], 0.5 * outputs["forward_loss"])
    assert torch.autograd.grad(
        outputs["forward_loss"].sum(), outputs["next_phi"], allow_unused=True
    ) == (None,)


@pytest.mark.parametrize(
    ("name", "key", "gain"),
    [
        ("nature-cnn", "encoder.streams.0.convs.2.weight", 2**0.5),
        ("nature-cnn", "head.out.weight", 0.01),
        ("nature-cnn-lstm", "core.cells.0.weight_hh", 1),
        ("sb3-lstm", "critic.neck.0.weight", 2**0.5),
        ("impala", "critic.head.layers.0.weight", 1),
        ("r2d2", "core.cells.0.weight_hh", 1),
        ("drqv2", "head.layers.0.weight", 1),
        ("rnd", "target.1.0.weight", 2**0.5),
    ],
)
def test_orthogonal_weights_have_their_gain(name, key, gain):
    values = torch.linalg.svdvals(create_model(name).state_dict()[key].flatten(1))
    close(values, torch.full_like(values, gain), 1e-4)


def test_other_initialisers():
    vision = create_model("vision", options={"encoder.hiddens": [32]})
    close(vision.encoder.dense[0].weight.norm(dim=1), torch.ones(32))
    close(vision.critic.head.layers[0].weight.norm(), torch.tensor(0.01))
    assert np.isclose(create_model("pqn").encoder.dense[0].weight.var().item(), 2 / 3136, rtol=0.02)
    assert create_model("r2d2").core.cells[0].bias_ih.unflatten(0, (4, -1)).mean(1).tolist() == [
        0,
        1,
        0,
        0,
    ]
    gru = create_model("gru", options={"core.init": "constant(2)", "core.bias_init": "ones_"})
    assert [parameter.unique().item() for parameter in gru.core.parameters()] == [2, 2, 1, 1]
    close(create_model("rainbow").head.value[0].weight_std.unique(), torch.tensor([0.5 / 56]))


def test_statistics_take_images_in_either_layout():
    options = {"encoder.normalize": True, "either_layout": ["obs"]}
    model = create_model("nature-cnn", "40x40x3", "2", options=options)
    red = torch.zeros(2, 2, 40, 40, 3, dtype=torch.uint8)
    red[..., 0] = 255
    model.update_statistics({"obs": red})
    close(model.encoder.streams[0].pixels.standardize.mean.mean((1, 2)), torch.tensor([1.0, 0, 0]))


@pytest.mark.parametrize(
    "obs",
    [
        torch.ones(2, 3, 34),
        torch.ones(0, 3, 17),
        torch.ones(2, 17) / 0,
        torch.full((2, 17), 1e20),
        np.ones((2, 17)),
        None,
    ],
)
def test_statistics_refuse_what_would_spoil_them(obs):
    model = create_model("simba")
    with pytest.raises(RlzooError, match="the input obs is"):
        model.update_statistics({"obs": obs})
    assert model.encoder.streams[0].standardize.count == 0


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [(torch.ones(2, 3), "must be a dict"), ({"next_obs.a": torch.ones(2, 3)}, "obs.b is missing")],
)
def test_rnd_names_what_is_wrong_with_its_statistics_input(inputs, cause):
    model = create_model("rnd", "Dict(a=3, b=2)")
    with pytest.raises(RlzooError, match=cause):
        model.update_statistics(inputs)


def test_no_previous_action_is_the_nearest_one_in_the_bounds():
    act = "Box([290, 1, -2], [300, 1, 2], (3,), float32)"
    feedback = create_model("mlp", "4", act, options={"core.prev_action": True}).feedback
    inputs = {"prev_action": torch.tensor([[295.0, 1, 1]] * 2)}
    joined = feedback(torch.zeros(2, 0), inputs, torch.tensor([False, True]))
    assert joined.tolist() == [[0, 0, 0.5], [-1, -1, 0]]


def test_a_choice_outside_its_space_is_embedded_as_zeros():
    options = {"encoder.embedding": 2, "encoder.hiddens": []}
    model = create_model("mlp", "multidiscrete:3,4", options=options)
    table, zeros = model.encoder.streams[0].table.weight, torch.zeros(2)
    features = model({"obs": torch.tensor([[[3, 0], [0, 4], [-1, 3]]])})[0]["features"]
    wanted = [zeros, table[3], table[0], zeros, zeros, table[6]]
    close(features.flatten(), torch.cat(wanted))


@pytest.mark.parametrize("other", ["box:16x16", "3"])
def test_scaling_goes_to_the_leaves_with_convs(other):
    options = {"encoder.images": ["board"], "encoder.scale": 0.5}
    model = create_model("nature-cnn", f"Dict(board=box:8x8, other={other})", options=options)
    board, flat = model.encoder.streams
    assert (board.pixels.scale, flat.scale) == (0.5, 1)


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("nature-cnn", {"encoder.images": []}, "names no observation key"),
        ("sac", {"head.log_std": "free", "head.log_std_max": -1}, "no gradient"),
    ],
)
def test_options_that_would_defeat_themselves(name, options, says):
    with pytest.raises(RlzooError, match=says):
        create_model(name, options=options)


@pytest.mark.parametrize("obs", ["16x16x3", "15x16x1"])
def test_a_strided_pointwise_conv_trains(obs):
    model = create_model("vision", obs, options={"encoder.filters": [[2, 1, 2]]})
    inputs = model.example_inputs(24, 1)
    with torch.no_grad():
        wanted = model(inputs)[0]["logits"]
    for _ in range(50):
        logits = model(inputs)[0]["logits"]
        logits.sum().backward()
    close(logits, wanted)
