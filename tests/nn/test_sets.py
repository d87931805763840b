"""Sets: the papers' formulas, and that neither order nor padding changes anything."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlzoo
from rlzoo import RlzooError, create_model
from tests.support import close, count, exported_action, lively, write

OBSTACLES = "Dict(me=4, obstacles=Sequence(Box(3)))"
SMALL = {"encoder.set_pooling": "attention", "encoder.set_width": 8, "encoder.set_points": 3}
POOLINGS = [*({"encoder.set_pooling": way} for way in ("mean", "sum", "max")), SMALL]


def logits(model, arrays):
    return model({name: torch.as_tensor(x)[:, None] for name, x in arrays.items()})[0]["logits"]


@pytest.mark.parametrize(
    ("obs", "features"),
    [("16x8", 8), ("200x31", 31), ("Sequence(Dict(at=2, kind=discrete:5))", 7)],
)
def test_counts_depend_only_on_an_elements_width(obs, features):
    more = (features - 8) * 128
    assert count(create_model("deepsets", obs).encoder) == 116_736 + more
    # Keys and values of the first block, and queries of the second.
    assert count(create_model("set-transformer", obs).encoder) == 441_088 + 3 * more


def test_deepsets_is_its_formula():
    model = lively("deepsets")
    x = h = torch.randn(2, 16, 8)
    layers = [m for m in model.encoder.modules() if isinstance(m, torch.nn.Linear)]
    for a, b, c, d in (layers[:4], layers[4:]):
        h = d(c(b(a(h).relu()).relu()).relu())
        h = h.mean(1) if h.dim() == 3 else h
    close(model.encoder({"obs": x}), h)


def test_the_set_transformer_is_its_formula():
    def attend(block, queries, context):
        q, k, v = block.query(queries), block.key(context), block.value(context)
        heads = zip(q.split(32, 1), k.split(32, 1), v.split(32, 1), strict=True)
        x = q + torch.cat([(q @ k.T / 128**0.5).softmax(1) @ v for q, k, v in heads], 1)
        return x + block.out(x).relu()

    encoder = lively("set-transformer").encoder
    network = encoder.streams[0].network
    x = h = torch.randn(16, 8)
    for layer in network.induced:
        h = attend(layer.attend, h, attend(layer.summary.attend, layer.summary.points, h))
    h = attend(network.pool.attend, network.pool.points, h)
    for block in network.blocks:
        h = attend(block, h, h)
    close(encoder({"obs": x[None]}), encoder.dense(h))


@pytest.mark.parametrize("options", POOLINGS)
def test_a_masked_array_is_its_real_rows_in_any_order(options):
    options = options | {"encoder.sets": True}
    padded = lively("mlp", "Dict(units=7x3, units_mask=multibinary:7)", options=options)
    bare = lively("mlp", "3x3", options=options)
    bare.load_state_dict(padded.state_dict())
    real, rows, mask = torch.randn(3, 3), torch.full((2, 7, 3), torch.nan), torch.zeros(2, 7)
    rows[0, [5, 0, 3]], mask[0, [5, 0, 3]] = real, 1
    found = logits(padded, {"obs.units": rows, "obs.units_mask": mask})
    close(found[:1], logits(bare, {"obs": real[None]}))
    empty = logits(padded, {"obs.units": torch.randn(1, 7, 3), "obs.units_mask": mask[1:]})
    close(found[1:], empty)
    found.sum().backward()
    assert all(p.grad.isfinite().all() for p in padded.encoder.parameters())


@pytest.mark.parametrize(
    ("obs", "sets"),
    [
        ("pos=4x3, speed=4x1, mask=4x1", [["pos", "speed", "mask"]]),
        ("allies=4x3, ally_mask=4, enemies=4x2", [["allies", "ally_mask"], ["enemies"]]),
        (
            "a=Dict(x=4x3, valid=4), b=Dict(x=4x3, valid=4)",
            [["a.x", "a.valid"], ["b.x", "b.valid"]],
        ),
        ("x=4x3, action_mask=multibinary:4", [["x"]]),
    ],
)
def test_each_set_finds_its_mask(obs, sets):
    model = create_model("deepsets", f"Dict({obs})")
    assert model.encoder.keys == [[f"obs.{name}" for name in names] for names in sets]
    assert model(model.example_inputs(2, 3))[0]["features"].shape == (2, 3, 128)


def test_statistics_are_of_real_elements():
    options = {"encoder.normalize": True}
    model = create_model("deepsets", "Dict(mask=multibinary:3, x=3x1)", options=options)
    x = torch.tensor([[[1.0], [100], [3]]])
    model.update_statistics({"obs.x": x, "obs.mask": torch.tensor([[1, 0, 1]])})
    assert model.encoder.streams[0].parts[0].standardize.mean.tolist() == [2]


@pytest.mark.parametrize("flags", ["padding_mask", "doors"])
def test_a_doubtful_mask_is_asked_for(flags):
    obs = f"Dict(x=4x2, {flags}=multibinary:4)"
    with pytest.raises(RlzooError, match=f"encoder.set_masks={flags}"):
        create_model("deepsets", obs)
    ways = (flags, f"not:{flags}")
    one, other = (lively("deepsets", obs, options={"encoder.set_masks": way}) for way in ways)
    other.load_state_dict(one.state_dict())
    x, mask = torch.randn(1, 4, 2), torch.tensor([[1, 0, 0, 1]])
    close(
        logits(one, {"obs.x": x, f"obs.{flags}": mask}),
        logits(other, {"obs.x": x, f"obs.{flags}": 1 - mask}),
    )


@pytest.mark.parametrize("name", ["mlp", "dqn", "lstm", "multi-stream", "icm"])
def test_other_models_read_a_sequence_only_when_told(name):
    model = create_model(name, OBSTACLES)
    assert "obs.obstacles is left out; encoder.max_elements" in model.notes[0]
    assert [leaf.name for leaf in model.obs_leaves] == ["me"]
    reading = create_model(name, OBSTACLES, options={"encoder.max_elements": 5})
    assert reading.input_ports["obs.obstacles.elements"].shape == (5, 3)
    assert reading.obs_space == model.obs_space
    assert "fail" not in {check.status for check in rlzoo.check_model(reading)}


def test_obstacles_in_any_order_and_number(tmp_path):
    model = lively(
        "set-transformer", OBSTACLES, "box:2", options=SMALL | {"encoder.max_elements": 4}
    )
    rlzoo.save(model, tmp_path / "m.safetensors")
    roomy = rlzoo.load(tmp_path / "m.safetensors")
    wider = create_model("set-transformer", OBSTACLES, "box:2", options=SMALL)
    wider.load_state_dict(roomy.state_dict())
    a, b, c = np.random.default_rng(0).normal(size=(3, 3))
    obs = {"me": np.zeros((4, 4), "f4"), "obstacles": ((a, b, c), (c, a, b), (a, b), ())}
    actors = [
        rlzoo.Actor(m, num_envs=4, backend="eager", deterministic=True) for m in (roomy, wider)
    ]
    actions = actors[0](obs)
    np.testing.assert_allclose(actions[0], actions[1], atol=1e-5)
    assert not np.allclose(actions[0], actions[2], atol=1e-4)
    np.testing.assert_allclose(actors[1](obs), actions, atol=1e-5)
    feeds = {name: torch.from_numpy(x) for name, x in rlzoo.input_arrays(model, obs).items()}
    close(exported_action(model, tmp_path / "m.onnx", **feeds), torch.from_numpy(actions))
    from_file = rlzoo.Actor(rlzoo.load(tmp_path / "m.onnx"), num_envs=4, deterministic=True)
    np.testing.assert_allclose(from_file(obs), actions, atol=1e-5)
    with pytest.raises(RlzooError, match=r"5 elements.*at most 4.*encoder\.max_elements"):
        actors[0](obs | {"obstacles": [[a] * 5] * 4})
    with pytest.raises(RlzooError, match="one for each environment"):
        actors[0](obs | {"obstacles": (a, b, c, a)})


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("nest", [spaces.Tuple, lambda parts: spaces.Dict(a=parts[0], b=parts[1])])
def test_elements_may_nest_and_be_stacked(stack, nest):
    element = nest([spaces.Box(1, 2, (2,)), spaces.Discrete(3, start=5)])
    space = spaces.Sequence(element, stack=stack, seed=0)
    model = create_model("deepsets", space)
    obs = [space.sample(mask=(length, None)) for length in (2, 1, 5)]
    arrays = rlzoo.input_arrays(model, obs)
    assert arrays["obs.mask"].sum(1).tolist() == [2, 1, 5]
    action = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True)(obs)
    assert action.tolist() == logits(model, arrays)[:, 0].argmax(-1).tolist()


def test_data_holds_sequences_ragged_or_masked(cli, tmp_path):
    def values(data):
        result = cli("forward", "deepsets", "--obs", OBSTACLES, "--data", data, "--json")
        return result.json["values"]["value"]

    me, a, b = [0, 1, 2, 3], [1, 2, 3], [-4, 5, 6]
    ragged = values(json.dumps({"me": [me] * 3, "obstacles": [[a, b], [a], []]}))
    assert len(set(ragged)) == 3
    assert values(json.dumps({"me": me, "obstacles": [b, a]})) == pytest.approx(ragged[:1])
    mask = [[1, 1], [0, 1], [0, 0]]
    np.savez(tmp_path / "d.npz", me=[me] * 3, obstacles=[[b, a]] * 3, obstacles_mask=mask)
    assert values(str(tmp_path / "d.npz")) == pytest.approx(ragged)


def test_inspect_names_what_a_set_reads(cli):
    shown = cli("inspect", "set-transformer", "--obs", OBSTACLES, columns=160).out
    assert "obs.obstacles.mask" in shown and "a set of at most 64 elements" in shown


def test_an_environment_with_a_sequence(cli, tmp_path):
    source = (
        "from gymnasium import spaces\nfrom tests.support import SpacesOnly\n"
        "def make():\n"
        "    obs = spaces.Sequence(spaces.Box(0, 1, (3,)), seed=0)\n"
        "    return SpacesOnly(obs, spaces.Discrete(2))\n"
    )
    env = f"{write(tmp_path, 'crowd.py', source)}:make"
    play = ("forward", "deepsets", "--env", env, "--steps", "20", "--backend", "eager")
    assert "20" in cli(*play).out
    cli("diagnose", "deepsets", "--env", env, "--steps", "20")
    assert "at most 1" in cli(*play, "--set", "encoder.max_elements=1", status=2).err
