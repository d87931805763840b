"""The options of ACT and Diffusion Policy that a robot's policy needs, against arithmetic."""

import numpy as np
import pytest
import torch

from rlzoo import RlzooError, create_model
from rlzoo.build import plan_model
from tests.support import CATALOG, SMALL, close, count, exported_action, lively

CAMERAS = "Dict(left=10x12x3, right=10x12x3, state=2)"
RESNET = {"encoder.kind": "resnet", "encoder.channels": [16], "encoder.stage_blocks": [1]}
CELLS = {"encoder.flatten": "hwc", "encoder.shared": True, "transformer.cell_tokens": True}
ACT = SMALL["act"] | {"transformer.encoder_layers": 1}


def test_the_counts_of_resnet_18_and_of_an_arm_with_cameras():
    options = {"encoder.kind": "resnet", "encoder.conv_norm": "batch"}
    model = plan_model(CATALOG.get("mlp"), "224x224x3", "2", options).outline()
    # torchvision's, without its layer of 1000 classes.
    assert count(model.encoder) == 11_689_512 - 513_000
    options |= CELLS | {"encoder.conv_norm": "frozen"}
    obs = "Dict(top=480x640x3, wrist=480x640x3, state=6)"
    assert count(plan_model(CATALOG.get("act"), obs, "box:6", options).outline()) == 51_597_190


@pytest.mark.parametrize("decay", [0.0, 0.01, -2.0, 10.0])
@torch.no_grad()
def test_ensembling_is_the_weighted_mean_of_an_episodes_predictions(decay):
    spaces = "3", "Box(-inf, inf, (2,))"
    plain = lively("act", *spaces, options=ACT)
    model = create_model("act", *spaces, options=ACT | {"chunk.ensemble": decay}).eval()
    model.load_state_dict(plain.state_dict())
    obs, starts = torch.randn(2, 9, 3), [[0] * 9, [0] * 3 + [3] * 6]
    chunks = plain({"obs": obs})[0]["action_chunk"]
    got = model({"obs": obs}, None, torch.tensor(starts) == torch.arange(9))[0]["action_chunk"]
    for env, now in np.ndindex(2, 9):
        earlier = range(max(starts[env][now], now - 3), now + 1)
        weights = (-decay * torch.arange(len(earlier))).softmax(0)
        close(got[env, now, 0], weights @ torch.stack([chunks[env, t, now - t] for t in earlier]))


@pytest.mark.parametrize("name", ["act", "diffusion-policy"])
@torch.no_grad()
def test_a_centre_and_a_radius_take_the_place_of_bounds(name):
    bounded = lively(name, "3", "Box([2, -8], [6, 0], (2,))", options=SMALL[name])
    options = SMALL[name] | {"chunk.centre": [4, -4], "chunk.radius": [2, 4]}
    free = create_model(name, "3", "Box(-inf, inf, (2,))", options=options).eval()
    free.load_state_dict(bounded.state_dict())
    inputs = bounded.example_inputs(3)
    got, wanted = free(inputs)[0], bounded(inputs)[0]
    close(got["loss"], wanted["loss"])
    close(bounded.clipped(got["action_chunk"]), wanted["action_chunk"])


@torch.no_grad()
def test_losses_without_a_style_and_on_clean_actions():
    for name, option, error in (
        ("act", {"style.inferred": False}, torch.abs),
        ("diffusion-policy", {"diffusion.predicts": "actions"}, torch.square),
    ):
        options = {key: x for key, x in SMALL[name].items() if key != "style.layers"} | option
        model = lively(name, "3", "box:2", options=options)
        inputs = model.example_inputs(3)
        outputs = model(inputs)[0]
        assert outputs.keys() == model.output_ports.keys()
        close(
            outputs["loss"], error(outputs["predicted_chunk"] - inputs["target_chunk"]).mean((2, 3))
        )


def test_a_cameras_statistics_are_those_of_its_colours():
    model = create_model("mlp", "3x8x6", "2", options=RESNET | {"encoder.normalize": True})
    images = model.example_inputs(5, 2)["obs"]
    model.update_statistics({"obs": images})
    close(model.encoder.streams[0].pixels.standardize.mean, (images / 255).mean((0, 1, 3, 4)))


def test_act_with_cameras_passes_the_checks(cli):
    options = ACT | RESNET | CELLS | {"chunk.ensemble": 0.1, "transformer.pre_norm": True}
    settings = [f"--set={key}={value}" for key, value in options.items()]
    assert "0 fail" in cli("check", "act", "--obs", CAMERAS, "--act", "box:2", *settings).out


@pytest.mark.exhaustive
@torch.no_grad()
def test_act_with_cameras_and_ensembling_exports(tmp_path):
    options = ACT | RESNET | CELLS | {"chunk.ensemble": 0.1, "encoder.conv_norm": "frozen"}
    model = lively("act", CAMERAS, "box:2", options=options | {"encoder.resize": [7, 15]})
    inputs = model.example_inputs(2, 2)
    _, state = model({name: x[:, :1] for name, x in inputs.items()})
    feeds = {name: x[:, 1] for name, x in inputs.items() if name.startswith("obs")}
    feeds |= {f"state.{name}": x for name, x in state.items()}
    reset = torch.tensor([[False, False], [False, True]])
    got = exported_action(model, tmp_path / "act.onnx", reset=reset[:, 1], **feeds)
    close(got, model(inputs, None, reset)[0]["mean"][:, 1], 1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunk.ensemble": 0.1, "chunk.played": 2}, "Set chunk.played=1"),
        ({"chunk.radius": [1.0]}, "has 1 values, but the action has 2"),
        ({"encoder.flatten": "mean"}, "encoder.flatten=hwc"),
        ({"transformer.width": 6}, "a multiple of 4"),
        ({"style.reads": "left"}, "no token of its own"),
        ({"encoder.crop": [11, 4]}, "does not fit obs.left"),
        ({"encoder.channels": [8]}, "multiples of 16"),
        ({"encoder.stage_blocks": [1, 1]}, "one number for each"),
    ],
)
def test_options_that_cannot_be_built(options, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model("act", CAMERAS, "box:2", options=ACT | RESNET | CELLS | options)
