"""diff, against arithmetic and against faults that are planted."""

import copy
import math

import numpy as np
import pytest
import torch

import rlzoo
from tests.support import ROOT, Calls, count, lively, plain, shaken

SMALL = {"encoder.hiddens": [8]}
RECURRENT = SMALL | {"core.size": 8, "core.prev_action": True, "core.prev_reward": True}


@torch.no_grad()
def changed(model, name, change):
    other = copy.deepcopy(model)
    change(other.get_parameter(name))
    return other


def linear(weight, bias, act="2"):
    layer = torch.nn.Linear(1, len(bias))
    layer.load_state_dict({"weight": torch.tensor(weight)[:, None], "bias": torch.tensor(bias)})
    return plain(layer, "1", act)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A recurrent policy with a privileged critic, as it was trained and as it was exported."""
    folder = tmp_path_factory.mktemp("diff")
    options = RECURRENT | {"actor_reads": ["policy"], "critic_reads": ["critic"]}
    model = lively("mlp-lstm", "Dict(policy=3, critic=5)", "Dict(a=3, b=box:2)", options=options)
    rlzoo.save(model, folder / "trained.safetensors")
    rlzoo.export(model, folder / "policy.onnx")
    # Only the memory shows this change: no single step from the first state does.
    later = changed(model, "core.cells.0.weight_hh", lambda w: w.mul_(1.1))
    rlzoo.save(later, folder / "later.safetensors")
    return folder


def test_options_layers_and_counts(cli):
    found = cli("diff", "mlp", "mlp(encoder.norm=true, encoder.hiddens=[256,8])", "--json").json
    assert found["options"] == {
        "encoder.hiddens": {"a": [256, 256], "b": [256, 8]},
        "encoder.norm": {"a": False, "b": True},
    }
    sizes = [[row[s] and row[s]["params"] for s in "ab"] for row in found["layers"]]
    assert [pair for pair in sizes if any(pair)] == [
        [5 * 256, 5 * 256],
        [None, 2 * 256],
        [257 * 256, 257 * 8],
        [None, 2 * 8],
        [257 * 2, 9 * 2],
        [257, 9],
    ]
    for side in "ab":
        for key in ("params", "macs"):
            assert sum(row[side][key] for row in found["layers"] if row[side]) == found[key][side]
    assert not any(row["moved"] for row in found["layers"])


def test_how_far_weights_moved():
    model = lively("mlp", options=SMALL)
    found = rlzoo.diff(model, changed(model, "head.out.bias", lambda b: b.add_(0.5)))
    moved = {row.name: row.moved for row in found.layers if row.moved}
    size = math.hypot(*(p.norm().item() for p in model.head.out.parameters()))
    head = moved.pop("head.out")
    assert (head.relative, head.max_abs) == pytest.approx((0.5 * 2**0.5 / size, 0.5))
    assert [(x.relative, x.max_abs) for x in moved.values()] == [(0, 0)] * 2
    # Both logits moved alike.
    assert found.actions.agreement == 1 and found.actions.max_difference < 1e-6
    lean = rlzoo.diff(model, model.for_inference())
    assert [row.moved.max_abs for row in lean.layers if row.moved] == [0, 0]
    assert lean.params == {"a": count(model), "b": count(model) - 9}


def test_actions_on_given_observations():
    rows = np.array([[-2.0], [-1.0], [0.0], [3.0]])
    a, b = (linear([slope], [0.0], "Box(-9, 9, (1,))") for slope in (1.0, 1.5))
    found = rlzoo.diff(a, b, rows).actions
    assert (found.max_difference, found.agreement, found.steps) == (1.5, 0.25, 4)
    a, b = (linear([0.0, 1.0], [0.0, shift]) for shift in (0.5, 1.5))
    found = rlzoo.diff(a, b, rows).actions
    assert (found.max_difference, found.agreement) == (1, 0.75)
    assert found.outputs["probs"] == pytest.approx(2 / (1 + math.exp(-0.5)) - 1)


def test_rare_ties_agree_and_constant_ones_do_not():
    a, b = (linear([0.0, 1.0], [100.0, 100 + shift]) for shift in (-1e-5, 1e-5))
    found = rlzoo.diff(a, b, np.arange(200.0)[:, None]).actions
    assert (found.ties, found.agreement) == (1, 1) and found.max_difference < 1e-4
    found = rlzoo.diff(a, b, np.zeros((200, 1))).actions
    assert (found.ties, found.agreement, found.max_difference) == (0, 0, 1)


def test_a_missed_reset_shows_and_nothing_is_changed():
    model = lively("lstm", "3", "box:2", options=RECURRENT).train()
    forgetful, generator = copy.deepcopy(model), torch.get_rng_state()
    assert rlzoo.diff(model, forgetful).actions.max_difference == 0
    assert model.training and torch.equal(generator, torch.get_rng_state())
    forgetful.register_forward_pre_hook(lambda _, given: (*given[:2], None))
    assert rlzoo.diff(model, forgetful).actions.max_difference > 1e-3
    found = rlzoo.diff(model, forgetful, np.ones((6, 3)), reset=[1, 0, 0, 0, 1, 0]).actions
    assert found.resets == 1 and found.max_difference > 1e-3


def test_masks_are_drawn_where_both_take_them():
    model = lively("mlp", "Dict(x=3, action_mask=MultiBinary(4))", "4", options=SMALL)
    careless = copy.deepcopy(model)
    careless.action_mask = lambda inputs: None
    assert rlzoo.diff(model, model).actions.max_difference == 0
    assert 0.5 < rlzoo.diff(model, careless).actions.agreement < 0.9


def test_actors_that_read_other_leaves():
    a, b = (lively("mlp", "Dict(x=3, y=3)", options=SMALL | {"actor_reads": [n]}) for n in "xy")
    b.load_state_dict(a.state_dict())
    rows = np.arange(6.0).reshape(2, 3)
    assert rlzoo.diff(a, b, {"x": rows, "y": rows}).actions.outputs["probs"] == 0
    assert rlzoo.diff(a, b).actions.max_difference > 0


def test_a_checkpoint_against_its_onnx_file(cli, files):
    gate = ["--fail-above", 1e-5, "--json"]
    found = cli("diff", files / "trained.safetensors", files / "policy.onnx", *gate).json
    assert found["passed"] and found["actions"]["agreement"] == 1 and found["actions"]["resets"]
    assert found["inference_macs"]["a"] == found["macs"]["b"]
    assert not any(row["moved"] for row in found["layers"])
    ran = cli("diff", files / "policy.onnx", files / "later.safetensors", *gate, status=1)
    assert ran.json["passed"] is False and "above 1e-05" in ran.err


def test_flags_go_to_the_model_that_takes_them(cli, files, tmp_path):
    pair = [files / "trained.safetensors", files / "policy.onnx"]
    cli("diff", *pair, "--set", "head.temperature=2", "--fail-above", 0.5)
    agent = f"{ROOT}/examples/plain.py:Agent"
    network = shaken(rlzoo.create_model(agent, "3", "box:1", options={"hidden": 4}))
    torch.save(network.module.state_dict(), weights := tmp_path / "a.pt")
    given = ["--set", "hidden=4", "--env", "Pendulum-v1", "--steps", 20, "--fail-above", 0]
    cli("diff", agent, agent, "--weights", weights, *given)
    cli("diff", agent, f"{agent}(--weights={weights})", *given, status=1)
    assert "no effect" in cli("diff", "mlp", "mlp", "--module", "x", status=2).err


def test_a_network_takes_the_spaces_of_a_file(cli, files):
    ran = cli("diff", "mlp", files / "trained.safetensors", "--json")
    assert ran.json["obs"]["a"] == ran.json["obs"]["b"] and "mlp takes the spaces" in ran.err


def test_an_export_keeps_the_spaces_that_it_states(cli, files, tmp_path):
    other = lively(
        "mlp", "Dict(policy=3, critic=5)", "Dict(a=3, b=Box(-9, 9, (2,)))", options=SMALL
    )
    rlzoo.save(other, file := tmp_path / "other.safetensors")
    acts = cli("diff", file, files / "policy.onnx", "--json").json["act"]
    assert acts["a"] != acts["b"]
    rlzoo.save(
        lively("mlp", "3", "Dict(a=3, b=2)", options=SMALL), file := tmp_path / "b.safetensors"
    )
    assert cli("diff", file, files / "policy.onnx", "--json").json["actions"] is None


@pytest.mark.parametrize("name", ["head.out.bias", "critic.head.layers.0.bias"])
def test_nan_never_passes(name):
    broken = changed(lively("mlp", options=SMALL), name, lambda b: b.fill_(math.nan))
    assert name in rlzoo.diff(broken, broken).failure(math.inf)


def test_an_overflow_that_clipping_hides_never_passes():
    model = linear([3e38], [0.0], "box:1")
    found = rlzoo.diff(model, model, [[2.0]])
    assert math.isnan(found.actions.max_difference) and "not finite" in found.failure(math.inf)


@pytest.mark.parametrize("other", ["lstm", "icm"])
def test_incomparable_models_never_pass(cli, other):
    assert cli("diff", "mlp", other, "--json").json["actions"] is None
    assert "cannot be compared" in cli("diff", "mlp", other, "--fail-above", "inf", status=1).err


def test_state_dicts_that_cannot_be_rebuilt(cli, tmp_path):
    for name, value in (("a.pt", 2.0), ("b.pt", 3.0)):
        torch.save({"odd.w": torch.full((2, 2, 2), value)}, tmp_path / name)
    found = cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--fail-above", 9, "--json", status=1)
    assert [row["moved"] for row in found.json["layers"]] == [{"relative": 0.5, "max_abs": 1}]


def test_the_order_of_a_files_tensors_is_of_no_account(cli, tmp_path):
    parts = {"z": torch.nn.GRU(4, 4), "n": torch.nn.BatchNorm1d(4), "a": torch.nn.Linear(4, 2)}
    torch.save(state := torch.nn.ModuleDict(parts).state_dict(), tmp_path / "a.pt")
    torch.save(dict(sorted(state.items())), tmp_path / "b.pt")
    rows = cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--json").json["layers"]
    found = [(row["name"], row["same"], row["moved"]["max_abs"]) for row in rows]
    assert found == [(name, True, 0) for name in parts]


@pytest.mark.parametrize("flags", [["--fail-above", "nan"], ["--fail-above", -1], ["--steps", 5]])
def test_slips(cli, flags):
    assert flags[0] in cli("diff", "mlp", "mlp", *flags, status=2).err


def test_other_code_lines_up_whichever_side_comes_first():
    def networks(x, critic, actor):
        value = critic(x)
        return actor(x), value

    model = lively("sb3-mlp", options=SMALL)
    towers = [model.critic.encoder.dense, model.encoder.dense]
    ends = [model.critic.head.layers[0], model.head.out]
    parts = (torch.nn.Sequential(*tower, end) for tower, end in zip(towers, ends, strict=True))
    found = rlzoo.diff(model, plain(Calls(networks, *parts)))
    assert all(row.same for row in found.layers) and found.actions.max_difference < 1e-6
    assert [row.moved.max_abs for row in found.layers if row.moved] == [0] * 4
