"""FastTD3, SimbaV2 and BBF against their formulas written out."""

import math
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from tests.support import close, count, exported_action, lively

TINY_BBF = {"encoder.width": 0.25, "feature_size": 8, "head.atoms": 5}
TINY_SIMBA = {"head.hiddens": [8], "critic.hiddens": [6], "critic.bins": 7}


def dense(*widths):
    return sum((a + 1) * b for a, b in pairwise(widths))


def sphere(inputs, width, blocks, *outputs):
    heads = sum(width * width + width + (width + 1) * n for n in outputs)
    return (inputs + 2) * width + blocks * (8 * width * width + 5 * width) + heads


def convs(*channels):
    return sum((9 * a + 1) * b for a, b in pairwise(channels))


def test_counts_on_other_spaces():
    with torch.device("meta"):
        td3, simba = (
            create_model(n, "Dict(a=40, b=5)", "box:21") for n in ("fast-td3", "simba-v2")
        )
        bbf = create_model("bbf", "3x64x50", "18")
    assert count(td3) == dense(45, 512, 256, 128, 21) + 2 * dense(66, 1024, 512, 256, 101)
    assert count(simba) == sphere(45, 128, 1, 21, 21) + sphere(66, 512, 2, 101)
    acting = convs(3, *[64] * 5, *[128] * 10) + dense(8 * 7 * 128, 2048, 51 * 19)
    assert count(bbf.for_inference()) == acting
    assert count(bbf) == acting + convs(128 + 18, 128, 128) + dense(2048, 2048)


def test_fast_td3s_q_is_the_mean_over_its_bins():
    model = create_model("fast-td3", seed=0)
    inputs = model.example_inputs(2, 1)
    outputs, _ = model(inputs)
    logits = model.critic.head.critics[1](torch.cat([inputs["obs"], inputs["action"]], -1))
    close(outputs["q"][..., 1], logits.softmax(-1) @ torch.linspace(-250, 250, 101), 1e-4)
    last = model.head.layers[-1]
    assert last.weight.std().item() == pytest.approx(0.01, rel=0.1) and not last.bias.any()


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def test_simba_v2():
    model = lively("simba-v2", "3", "box:2", options=TINY_SIMBA)
    inputs, weights = model.example_inputs(4, 1), model.parameters()

    def trunk(x, width, blocks):
        x = unit(functional.pad(x, (0, 1), value=3))
        x = unit(x @ next(weights).T * next(weights))
        for _ in range(blocks):
            y = (x @ next(weights).T * next(weights)).relu() + 1e-8
            y = unit(y @ next(weights).T)
            x = unit(x + next(weights) * math.sqrt(width) / (blocks + 1) * (y - x))
        return x

    def head(x):
        return (x @ next(weights).T * next(weights)) @ next(weights).T + next(weights)

    x = trunk(inputs["obs"], 8, 1)
    wanted = {"mean": head(x), "log_std": -10 + 6 * (1 + head(x).tanh())}
    logits = head(trunk(torch.cat([inputs["obs"], inputs["action"]], -1), 6, 2))
    wanted["q"] = logits.softmax(-1) @ torch.linspace(-5, 5, 7)[:, None]
    close(model(inputs, only=wanted)[0], wanted)
    assert next(weights, None) is None


def test_simba_v2_starts_on_the_sphere_and_returns_to_it():
    model = create_model("simba-v2", "3", "box:2", options=TINY_SIMBA)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p[0].item() for p in model.head.parameters() if p.dim() == 1]
    assert vectors == pytest.approx([(2 / 8) ** 0.5, (2 / 32) ** 0.5, 8**-0.5, 1, 0, 1, 0])

    def off():
        return max((p.norm(dim=1) - 1).abs().max() for p in matrices)

    assert off() < 1e-6
    sum(x.sum() for x in model(model.example_inputs(4, 1))[0].values()).backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    assert off() > 0.1
    places = [p.data_ptr() for p in matrices]
    model.after_update()
    assert off() < 1e-6 and places == [p.data_ptr() for p in matrices]


def test_bbf():
    model = lively("bbf", "12x22x2", "3", options=TINY_BBF)
    inputs, weights = model.example_inputs(2, 2), model.parameters()

    def conv(x):
        return functional.conv2d(x, next(weights), next(weights), padding=1)

    def scaled(x):
        x = x.relu().permute(0, 2, 3, 1).flatten(1)
        x = x - x.min(1, keepdim=True).values
        return x / (x.max(1, keepdim=True).values + 1e-5)

    x = inputs["obs"].flatten(0, 1).permute(0, 3, 1, 2) / 255
    for _ in range(3):
        pads = (x.shape[3] % 2, 1, x.shape[2] % 2, 1)
        x = functional.max_pool2d(functional.pad(conv(x), pads, value=-math.inf), 3, 2)
        for _ in range(2):
            x = x + conv(conv(x.relu()).relu())
    latent, projection = scaled(x), (next(weights), next(weights))
    hidden = functional.linear(latent, *projection).relu()
    advantage = functional.linear(hidden, next(weights), next(weights)).view(4, 3, 5)
    value = functional.linear(hidden, next(weights), next(weights))[:, None]
    atoms = (value + advantage - advantage.mean(1, keepdim=True)).softmax(-1)
    planes = functional.one_hot(inputs["action"].flatten(), 3)[..., None, None].expand(4, 3, 2, 3)
    x = torch.cat([latent.view(4, 2, 3, 8).permute(0, 3, 1, 2), planes], 1)
    following = scaled(conv(conv(x).relu()))
    prediction = functional.linear(functional.linear(following, *projection), *weights)

    outputs, _ = model(inputs)
    close(outputs["q"].flatten(0, 1), atoms @ torch.linspace(-10, 10, 5))
    close(outputs["prediction"].flatten(0, 1), prediction)
    imagined, state = model.imagine(outputs, inputs["action"])
    close(imagined["prediction"].flatten(0, 1), prediction)
    close(state["latent"].flatten(0, 1), following)
    for name in outputs:
        close(model(inputs, only=[name])[0], {name: outputs[name]})
    with pytest.raises(RlzooError, match=r"needs \(2, 2\)"):
        model.imagine(outputs, inputs["action"][:, 0])
    with pytest.raises(RlzooError, match="no transition model"):
        model.for_inference().imagine(outputs, inputs["action"])
    world = [*model.transition.parameters(), *model.predictor.parameters()]
    assert model.parameter_groups()["world"] == world


def test_bbf_on_several_leaves_is_checked_and_exported_with_its_mask(tmp_path):
    obs = "Dict(a=13x12x3, b=2, c=3x8x8, action_mask=multibinary:4)"
    model = lively("bbf", obs, "multibinary:2", options=TINY_BBF)
    assert {c.name: c.status for c in rlzoo.check_model(model)}["masks"] == "pass"
    inputs = model.example_inputs(3, 1)
    mask = inputs["obs.action_mask"] = torch.tensor([[[0, 1, 1, 0]], [[1, 0, 0, 1]], [[1] * 4]])
    wanted = model.distribution(model(inputs)[0]).mode()[:, 0]
    assert wanted[:2].tolist() == [[1, 0], [0, 1]]
    feeds = {name: inputs[name][:, 0] for name in ("obs.a", "obs.b", "obs.c")}
    close(exported_action(model, tmp_path / "bbf.pt2", **feeds, action_mask=mask[:, 0] > 0), wanted)
