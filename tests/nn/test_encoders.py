"""1-D convs, text, grids of codes, and timm's networks."""

import json
import zlib

import numpy as np
import pytest
import torch
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.builders.backbone import import_timm
from rlzoo.errors import installed
from tests.support import close, count, lively

CONV1D = {"encoder.kind": "conv1d", "encoder.filters": [[16, 5, 2]], "encoder.hiddens": []}
RESNET = {"encoder.kind": "timm", "encoder.name": "timm/resnet18.a1_in1k"}
needs_timm = pytest.mark.skipif(not installed("timm"), reason="needs the timm extra")


def passes(model):
    return "fail" not in {check.status for check in rlzoo.check_model(model)}


def test_conv1d_on_a_scan_in_either_layout():
    first, last = (lively("mlp", obs, options=CONV1D) for obs in ("3x360", "360x3"))
    last.load_state_dict(first.state_dict())
    x = torch.randn(2, 3, 360)
    wanted = functional.conv1d(x, *first.encoder.parameters(), stride=2).relu()
    assert count(first.encoder) == 256 and wanted.shape == (2, 16, 178)
    close(first.encoder({"obs": x}), wanted.flatten(1))
    close(last.encoder({"obs": x.mT}), wanted.flatten(1))
    assert rlzoo.summarize(first).macs.total == 16 * 178 * (15 + 3)
    assert passes(first)


@pytest.mark.parametrize(("obs", "flat"), [("box:3x1x360", "3x360"), ("box:360x1x3", "360x3")])
def test_a_scan_may_be_shaped_as_an_image_of_one_row(obs, flat, tmp_path):
    model, plain = (lively("mlp", space, options=CONV1D) for space in (obs, flat))
    plain.load_state_dict(model.state_dict())
    rlzoo.save(model, tmp_path / "m.safetensors")
    x = model.example_inputs(2, 3)["obs"]
    found = rlzoo.load(tmp_path / "m.safetensors")({"obs": x})[0]
    close(found["logits"], plain({"obs": x.squeeze(-2)})[0]["logits"])


def test_a_circular_scan_has_no_seam():
    options = {"encoder.padding": "circular", "encoder.flatten": "mean", "encoder.norm": True}
    encoder = lively("mlp", "Dict(goal=2, lidar=36)", options=CONV1D | options).encoder
    goal, x = torch.randn(1, 2), torch.randn(1, 36)
    turned = [encoder({"obs.goal": goal, "obs.lidar": x.roll(n, 1)}) for n in (0, 6)]
    assert encoder.width == 2 + 16
    close(*turned)


@pytest.mark.parametrize(
    ("obs", "options", "cause"),
    [
        ("2x4", CONV1D, "longer than the 4 values"),
        ("8x8x3", CONV1D, "one or two axes"),
        ("4", {"encoder.text": "words"}, "needs text"),
        ("4", {"encoder.max_elements": 3}, "needs a Sequence"),
        ("4", {"encoder.sets": True}, "needs a set"),
        ("3x3", {"encoder.codes": True}, "no grid of integers"),
        ("Box(0, inf, (3, 3), int64)", {"encoder.codes": True}, "finite bounds"),
    ],
)
def test_what_cannot_be_read_so_is_refused(obs, options, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model("mlp", obs, options=options)


def test_text_is_tokenised_as_documented():
    def tokens(line, **options):
        options = {f"encoder.{k}": v for k, v in ({"text": "words"} | options).items()}
        model = create_model("mlp", "Text(4)", options=options)
        return rlzoo.input_arrays(model, [line])["obs"][0].tolist()

    hashed = [zlib.crc32(word) % 2000 + 1 for word in (b"go", b",", b"left")]
    assert tokens("Go, left") == [*hashed, 0]
    assert tokens("left go", vocabulary=["go", "left"]) == [2, 1, 0, 0]
    assert tokens("é", text="bytes") == [0xC3 + 1, 0xA9 + 1, 0, 0]
    with pytest.raises(RlzooError, match=r"5 tokens.*at most 4"):
        tokens("a b c d e")
    with pytest.raises(RlzooError, match="the word 'up'"):
        tokens("go up", vocabulary=["go"])


def test_the_order_of_words_counts(cli):
    data = json.dumps(["red on blue", "blue on red", "Red on  blue", ""])
    shown = cli(
        "forward",
        "mlp",
        "--obs",
        "Text(20)",
        "--set",
        "encoder.text=words",
        "--data",
        data,
        "--json",
    )
    a, b, c, _ = shown.json["values"]["value"]
    assert a == pytest.approx(c) != b


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_minigrid_with_its_mission_and_codes(cli, tmp_path, name):
    env = ("--env", "MiniGrid-GoToDoor-5x5-v0")
    assert "obs.mission is left out; encoder.text" in " ".join(
        cli("inspect", name, *env).out.split()
    )
    path = str(tmp_path / "m.safetensors")
    options = ("--set", "encoder.text=words", "--set", "encoder.codes=image")
    cli("export", name, *env, *options, "-o", path)
    cli("forward", path, *env, "--steps", "5", "--backend", "eager")
    model = rlzoo.load(path)
    assert model.input_ports["obs.mission"].shape == (64,) and passes(model)


def test_cells_share_codes_and_channels_do_not():
    options = {"encoder.codes": True, "encoder.code_width": 2, "encoder.hiddens": []}
    flat = create_model("mlp", "Box([1, 0], [3, 4], (5, 5, 2), int8)", options=options).encoder
    [table] = flat.parameters()
    x = torch.stack([torch.randint(1, 4, (1, 5, 5)), torch.randint(0, 5, (1, 5, 5))], -1)
    assert table.shape == (3 + 5, 2)
    close(flat({"obs": x}), table[x + torch.tensor([-1, 3])].flatten(1))

    last, first = (
        lively("cnn", f"Box(0, 4, {shape}, uint8)", options=options)
        for shape in ("(5, 5, 2)", "(2, 5, 5)")
    )
    first.load_state_dict(last.state_dict())
    close(first.encoder({"obs": x.movedim(-1, 1)}), last.encoder({"obs": x}))


@needs_timm
def test_a_pretrained_resnet_is_timms_and_opens_without_the_hub(tmp_path, monkeypatch):
    timm = import_timm()
    options = RESNET | {"encoder.pretrained": True, "encoder.frozen": True}
    model = create_model("mlp", "32x32x3", options=options).train()
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    x = model.example_inputs(2, 1)["obs"]
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    wanted = theirs(((x[:, 0] / 255 - mean) / std).movedim(-1, 1))
    close(model({"obs": x})[0]["features"][:, 0], wanted, 1e-4)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 513 * 3

    rlzoo.save(model, tmp_path / "m.safetensors")
    asked, create = [], timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: asked.append(k) or create(*a, **k))
    loaded = rlzoo.load(tmp_path / "m.safetensors")
    assert asked and not any(given["pretrained"] for given in asked)
    actor = rlzoo.Actor(loaded, num_envs=2, backend="eager", deterministic=True)
    value = model({"obs": x})[0]["value"][:, 0].detach()
    np.testing.assert_allclose(actor.step(x[:, 0].numpy()).value, value, atol=1e-4)


@needs_timm
def test_timm_takes_any_number_of_channels():
    model = create_model("mlp", "5x32x32", options=RESNET | {"encoder.pretrained": True})
    assert count(model.encoder) == 11_176_512 + 2 * 64 * 7 * 7
    assert model(model.example_inputs(1, 2))[0]["features"].shape == (1, 2, 512)
    small = create_model("mlp", "32x32", options=RESNET | {"encoder.name": "test_resnet"})
    assert passes(small)
    with pytest.raises(RlzooError, match="resnet18"):
        create_model("mlp", "8x8x3", options=RESNET | {"encoder.name": "resnt18"})
    with pytest.raises(RlzooError, match=r"no weights called 'a1'.*a1_in1k"):
        create_model("mlp", "8x8x3", options=RESNET | {"encoder.name": "resnet18.a1"})
