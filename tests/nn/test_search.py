"""AlphaZero, MuZero and EfficientZero, against their counts and formulas written out."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.build import plan_model
from rlzoo.nn.layers.statistics import BatchNorm
from tests.support import CATALOG, close, count, exported_action, lively

TINY = {
    "alphazero": {"channels": 4, "blocks": 2, "hidden": 8},
    "muzero": {"channels": 4, "blocks": 1, "hidden": 8, "support": 3},
    "efficientzero": {"channels": 4, "hidden": 8, "head_channels": 2, "support": 3}
    | {"lstm_size": 6, "horizon": 2, "projection": 8, "predictor": 5},
}
BOARDS = {"alphazero": "box:3x4x5", "muzero": "box:3x4x5", "efficientzero": "3x35x20"}


def tiny(name, obs=None, act="Discrete(3, start=2)"):
    model = lively(name, obs or BOARDS[name], act, options=TINY[name])
    model.update_statistics(model.example_inputs(16, 2, seed=5))
    return model


def conv(given, channels):
    return 9 * given * channels + 2 * channels


def dense(given, width):
    return (given + 1) * width


def alphazero_count(c, h, w, a):
    heads = 130 * 3 + dense(2 * h * w, a) + dense(h * w, 128) + 129
    return conv(c, 128) + 20 * conv(128, 128) + heads


def muzero_count(c, h, w, a):
    heads = [
        65 * n + dense(n * h * w, 64) + dense(64, out) for n, out in ((2, 21), (2, 21), (4, a))
    ]
    return conv(c, 64) + conv(65, 64) + 18 * conv(64, 64) + sum(heads)


def efficientzero_count(c, h, w, a):
    cells = -(-h // 16) * -(-w // 16)
    convs = conv(c, 32) + 2 * conv(32, 32) + conv(32, 64) + 9 * 32 * 64 + 11 * conv(64, 64)
    ends = ((16 * cells, a), (16 * cells, 601), (512, 601))
    heads = sum(67 * 16 + dense(given, 32) + 64 + dense(32, out) for given, out in ends)
    lstm = 4 * 512 * (16 * cells + 512 + 2) + 1024
    projection = dense(64 * cells, 1024) + 2 * dense(1024, 1024) + 3 * 2048
    predictor = dense(1024, 512) + 1024 + dense(512, 1024)
    return convs + conv(65, 64) + heads + lstm + projection + predictor


@pytest.mark.parametrize(
    ("name", "formula", "published", "parameters"),
    [
        ("alphazero", alphazero_count, (17, 9, 9, 82), 2_998_461),
        ("muzero", muzero_count, (3, 6, 7, 7), 730_681),
        ("efficientzero", efficientzero_count, (12, 96, 96, 6), 8_350_312),
    ],
)
def test_counts_on_any_board(name, formula, published, parameters):
    assert formula(*published) == parameters
    boards = {
        "119x8x8": (119, 8, 8),
        "3x3x2": (2, 3, 3),
        "210x160x3": (3, 210, 160),
        "4x65x33x3": (12, 65, 33),
        "Dict(board=6x7, turn=discrete:2)": (3, 6, 7),
    }
    for obs, shape in boards.items():
        with torch.device("meta"):
            assert count(create_model(name, obs, "11")) == formula(*shape, 11)


class Layers:
    """The weights of a part, taken in the order in which a formula names them."""

    def __init__(self, *parts):
        kinds = nn.Conv2d | nn.Linear | nn.LSTMCell | BatchNorm
        self.left = [x for part in parts for x in part.modules() if isinstance(x, kinds)]

    def conv(self, x, stride=1):
        layer = self.left.pop(0)
        return functional.conv2d(x, layer.weight, layer.bias, stride, layer.weight.shape[-1] // 2)

    def fc(self, x):
        layer = self.left.pop(0)
        return x.flatten(1) @ layer.weight.T + layer.bias

    def bn(self, x):
        layer = self.left.pop(0)
        scaled = (x.movedim(1, -1) - layer.mean) / (layer.var + 1e-5).sqrt()
        return (scaled * layer.weight + layer.bias).movedim(-1, 1)

    def unit(self, x, stride=1):
        return self.bn(self.conv(x, stride)).relu()

    def block(self, x):
        return (x + self.bn(self.conv(self.unit(x)))).relu()


def scalar(logits):
    """The expectation, through the inverse of MuZero's transform as its paper gives it."""
    y = logits.double().softmax(-1) @ torch.arange(-3.0, 4.0).double()
    root = ((1 + 4 * 0.001 * (y.abs() + 1 + 0.001)).sqrt() - 1) / (2 * 0.001)
    return (y.sign() * (root**2 - 1)).float()


def with_action(latent, action):
    plane = ((action - 2) / 3)[:, None, None, None] * torch.ones_like(latent[:, :1])
    return torch.cat([latent, plane], 1)


def first_step(model):
    inputs = model.example_inputs(4, 1)
    outputs, _ = model(inputs)
    for name in outputs:
        close(model(inputs, only=[name])[0], {name: outputs[name]}, 0)
    assert outputs.keys() == model.output_ports.keys()
    return {name: x[:, 0] for name, x in (inputs | outputs).items()}


def test_alphazero():
    model = tiny("alphazero")
    got, f = first_step(model), Layers(model)
    x = f.block(f.block(f.unit(got["obs"])))
    close(got["logits"], f.fc(f.unit(x)))
    close(got["value"], f.fc(f.fc(f.unit(x)).relu()).tanh()[:, 0])
    assert not f.left


def test_muzero():
    model = tiny("muzero")
    got = first_step(model)

    def scaled(x):
        low, high = x.flatten(2).aminmax(dim=2)
        spread = high - low + 1e-5 * (high - low < 1e-5)
        return (x - low[..., None, None]) / spread[..., None, None]

    def head(f, x):
        return f.fc(functional.elu(f.fc(f.conv(x))))

    def predicted(latent):
        f = Layers(model.prediction, model.policy, model.value)
        x = f.block(latent)
        logits, value = head(f, x), head(f, x)
        return {"logits": logits, "value": scalar(value), "value_logits": value}

    f = Layers(model.representation, model.dynamics, model.reward)
    latent = scaled(f.block(f.unit(got["obs"])))
    x = f.block(f.unit(with_action(latent, got["action"])))
    reward = head(f, x)
    step = {"reward": scalar(reward), "reward_logits": reward}
    wanted = {"latent": latent, "next_latent": scaled(x), **predicted(latent), **step}
    close({name: got[name] for name in wanted}, wanted, 1e-4)
    imagined = (step | predicted(scaled(x)), {"latent": scaled(x)})
    close(model.imagine(got, got["action"]), imagined, 1e-4)
    assert not model.rescale(torch.ones(1, 1, 2, 2)).any()


def test_efficientzero():
    model = tiny("efficientzero")
    got = first_step(model)

    def end(f, x):
        return f.fc(f.bn(f.fc(x)).relu())

    def projected(latent, predict):
        f = Layers(model.projection, model.predictor)
        x = f.bn(f.fc(f.bn(f.fc(f.bn(f.fc(latent)).relu())).relu()))
        return end(f, x) if predict else x

    def check_heads(outputs, latent):
        f = Layers(model.prediction, model.policy, model.value)
        x = f.block(latent)
        close(outputs["logits"], end(f, f.unit(x)), 1e-4)
        close(outputs["value"], scalar(end(f, f.unit(x))), 1e-4)

    f = Layers(model.representation)
    x = f.block(f.unit(got["obs"] / 255, 2))
    x = f.block((f.bn(f.conv(f.unit(x, 2))) + f.conv(x, 2)).relu())
    for _ in range(2):
        x = f.block(functional.avg_pool2d(x, 3, 2, 1))
    assert x.shape[1:] == (4, 3, 2) and not f.left
    close(got["latent"], x, 1e-4)
    close(got["projection"], projected(x, False), 1e-4)
    check_heads(got, x)

    state, action = got, got["action"]
    for step in range(4):
        if step % 2 == 0:
            h = c = torch.zeros(4, 6)
        f = Layers(model.dynamics, model.value_prefix)
        x = f.block((x + f.bn(f.conv(with_action(x, action)))).relu())
        reduced = f.unit(x).flatten(1)
        h, c = f.left.pop(0)(reduced, (h, c))
        prefix = scalar(end(f, f.bn(h).relu()))
        outputs, state = model.imagine(state, action)
        close(outputs["value_prefix"], prefix, 1e-4)
        check_heads(outputs, x)
        if step == 0:
            close((got["value_prefix"], got["prediction"]), (prefix, projected(x, True)), 1e-4)


def test_an_imagined_step_of_muzero_costs_its_dynamics_and_prediction():
    convs = 42 * 9 * 64 * (65 + 12 * 64)
    heads = sum(42 * 64 * n + 42 * n * 64 + 64 * out for n, out in ((2, 21), (2, 21), (4, 7)))
    assert rlzoo.summarize(create_model("muzero")).imagined_step.macs == convs + heads
    assert rlzoo.summarize(tiny("alphazero")).imagined_step is None


def test_the_batch_norm_is_torchs_once_it_has_statistics():
    model = create_model("alphazero", BOARDS["alphazero"], "3", options=TINY["alphazero"])
    (layer, norm, _), theirs = model.stem, nn.BatchNorm2d(4)
    for seed, theirs.momentum in enumerate((1.0, 0.1, 0.1)):
        obs = model.example_inputs(5, 1, seed=seed)["obs"][:, 0]
        close(norm(layer(obs)), theirs(layer(obs)))
        model.update_statistics({"obs": obs})
    close(norm.eval()(layer(obs)), theirs.eval()(layer(obs)))


@pytest.mark.parametrize("name", TINY)
def test_descent_lowers_the_loss_and_moves_every_parameter(name):
    model = create_model(name, BOARDS[name], "3", options=TINY[name], seed=0)
    steps, before = model.example_inputs(8, 3), [p.clone() for p in model.parameters()]
    moves, returns = steps.get("action", torch.arange(24).view(8, 3) % 3), torch.rand(8, 3)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(20):
        outputs, _ = model({"obs": steps["obs"]})
        loss = -model.distribution(outputs).log_prob(moves).mean()
        loss += (outputs["value"] - returns).square().mean()
        state = {"latent": outputs["latent"][:, 0]} if model.imagines else {}
        for t in range(2 * model.imagines):
            predicted, state = model.imagine(state, moves[:, t])
            reward = predicted.get("reward_logits", predicted.get("value_prefix_logits"))
            loss += model.bins.loss(reward, returns[:, t]).mean()
            if name == "efficientzero":
                seen = model.project(outputs["latent"][:, t + 1]).detach()
                guess = model.project(state["latent"], predict=True)
                loss += 1 - torch.cosine_similarity(guess, seen).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert not any(map(torch.equal, before, model.parameters()))

    groups, lean = model.parameter_groups(), model.for_inference()
    assert {*groups["actor"], *groups["shared"]} == {*lean.parameters()}
    assert groups["critic"] == [*model.value.parameters()]
    assert ("world" in groups) == model.imagines and not lean.imagines


@pytest.mark.parametrize(
    "name", [n if n == "muzero" else pytest.param(n, marks=pytest.mark.exhaustive) for n in TINY]
)
def test_a_masked_board_with_another_leaf_is_exported(name, tmp_path):
    model = tiny(name, f"Dict(board={BOARDS[name]}, turn=discrete:2, action_mask=multibinary:3)")
    inputs = model.example_inputs(3, 1)
    mask = inputs["obs.action_mask"] = torch.tensor([[[0, 1, 0]], [[1, 0, 0]], [[1, 1, 1]]])
    wanted = model.distribution(model(inputs)[0]).mode()[:, 0]
    assert wanted[:2].tolist() == [3, 2]
    feeds = {name: inputs[name][:, 0] for name in ("obs.board", "obs.turn")}
    close(exported_action(model, tmp_path / "a.onnx", **feeds, action_mask=mask[:, 0] > 0), wanted)
    assert any("policy head" in note for note in model.notes)


@pytest.mark.parametrize("name", TINY)
def test_it_plays_pong(cli, name):
    flags = ["--set", "channels=2", "--set", "blocks=1", "--env", "ALE/Pong-v5", "--steps", 3]
    assert cli("forward", name, *flags, "--json").json["rollout"]["steps"] == 3


def test_an_untrained_alphazero_is_uncertain_even_of_a_board_of_bytes():
    model = create_model("alphazero", "17x9x9", options={"channels": 16}, seed=0).eval()
    assert model.distribution(model(model.example_inputs(4, 1))[0]).entropy().mean() > 2


@pytest.mark.parametrize(
    ("name", "obs", "act", "cause"),
    [
        ("alphazero", "4", "2", "needs one board or image"),
        ("muzero", "Dict(a=3x6x7, b=3x6x7)", "2", "needs one board or image"),
        ("alphazero", "3x6x7", "box:2", "needs discrete actions"),
        ("efficientzero", "3x6x7", "multidiscrete:2,3", "needs one Discrete action"),
        ("muzero", "3x6x7", "box:2", "needs one Discrete action"),
        ("muzero", "3x6x7", "multibinary:1", "needs one Discrete action"),
        ("muzero", "Dict(a=3x6x7, action_mask=multibinary:3)", "2", "has 3 entries"),
    ],
)
def test_an_unfit_space_is_told_what_the_family_takes(name, obs, act, cause):
    with pytest.raises(RlzooError, match=cause):
        plan_model(CATALOG.get(name), obs, act).build()
