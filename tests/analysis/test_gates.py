"""diff and check judge an exported file by its own outputs, on inputs where policies part."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import rlzoo
from rlzoo.data.probes import Probes
from tests.onnx_model.graphs import exported
from tests.support import Calls, lively, plain

TORQUE = "Box(-2, 2, (2,))"
FREE = {"input_names": ["obs"], "dynamic_axes": {"obs": {0: "batch"}}}


def body(outputs=2, gain=4.0):
    layers = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, outputs))
    layers[2].weight.data *= gain
    return layers


def as_onnx(folder, function, *parts, **settings):
    return exported(folder, Calls(function, *parts), torch.zeros(1, 3), **settings)


def verdicts(path, *spaces):
    checks = rlzoo.check_model(rlzoo.load(path, *spaces), raise_on_failure=False)
    return {check.name: check.status for check in checks}


@pytest.mark.parametrize(
    ("trained", "shipped", "expected", "words"),
    [
        (lambda y: y, lambda y: y, (None, None, -2, 2), "clip its actions to -2..2"),
        (lambda y: 2 * y.tanh(), torch.tanh, (2, None, None, None), "multiply its actions by 2."),
        (lambda y: 0.5 * y + 1, lambda y: y, (0.5, 1, -2, 2), "0.5, then add 1, then clip them"),
    ],
)
def test_a_missing_clip_or_scale_fails_with_its_values(tmp_path, trained, shipped, expected, words):
    layers = body()
    model = plain(Calls(lambda x, f: trained(f(x)), layers), "3", TORQUE)
    path = as_onnx(tmp_path, lambda x, f: shipped(f(x)), layers)
    for spaces in (("3", TORQUE), ()):
        found = rlzoo.diff(model, rlzoo.load(path, *spaces, options={"head.rescale": False}))
        assert words in found.failure(1e-4) and "policy.onnx" in found.failure(1e-4)
        lacks = found.actions.adaptation
        values = (lacks.scale, lacks.shift, lacks.low, lacks.high)
        assert values == tuple(x and pytest.approx([x, x], abs=1e-3) for x in expected)


def test_other_weights_are_not_taken_for_a_scale(tmp_path):
    model = plain(body(), "3", TORQUE)
    found = rlzoo.diff(model, rlzoo.load(as_onnx(tmp_path, lambda x, f: f(x), body())))
    assert found.failure(1e-4) and found.actions.adaptation is None and not found.causes


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt"])
def test_adapt_adds_what_the_caller_would(cli, tmp_path, name):
    model = lively("td3", "3", TORQUE)
    rlzoo.save(model, trained := tmp_path / "trained.safetensors")
    dense = [m for m in model.for_inference().modules() if isinstance(m, nn.Linear)]
    bare = nn.Sequential(dense[0], nn.ReLU(), dense[1], nn.ReLU(), dense[2], nn.Tanh())
    exported(tmp_path, bare, torch.zeros(1, 3))
    torch.jit.script(bare).save(tmp_path / "policy.pt")
    gate = ("diff", trained, tmp_path / name, "--fail-above", "1e-4")
    for flags in ((), ("--act", TORQUE)):
        assert "multiply its actions by 2" in cli(*gate, *flags, status=1).err
    assert "head.rescale" in cli(*gate, "--adapt", status=2).err
    cli("diff", trained, f"{tmp_path / name}(head.rescale=true)", *gate[3:], "--adapt")


class Normalised(nn.Module):
    def __init__(self, layers, clip, mean=(0.0, 1000.0, -50.0), std=(1.0, 0.5, 30.0)):
        super().__init__()
        self.layers, self.clip = layers, clip
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("var", torch.tensor(std) ** 2)

    def forward(self, x):
        x = (x - self.mean) / self.var.sqrt()
        return self.layers(x if self.clip is None else x.clamp(-self.clip, self.clip))


@pytest.mark.parametrize(("ours", "theirs"), [(5, None), (10, 5), (None, 100), (10, 10)])
@pytest.mark.parametrize("both_files", [False, True])
def test_inputs_reach_beyond_a_normalisers_clip(tmp_path, ours, theirs, both_files):
    layers, act = body(), "Box(-inf, inf, (2,))"

    def side(clip, as_file):
        network = Normalised(layers, clip)
        if as_file:
            return rlzoo.load(exported(tmp_path, network, torch.zeros(1, 3)))
        return plain(network, "3", act)

    found = rlzoo.diff(side(ours, both_files), side(theirs, True))
    assert (found.failure(1e-3) is None) == (ours == theirs)


def test_inputs_lie_around_the_mean_in_torch_and_in_a_graph(tmp_path):
    network = Normalised(body(), 5)
    for model in (
        plain(network, "3", TORQUE),
        rlzoo.load(exported(tmp_path, network, torch.zeros(1, 3))),
    ):
        rows = Probes(model).draw("typical", 4000, 1, np.random.default_rng(0))["obs"][:, 0]
        assert (rows.mean(0) - network.mean).div(network.var.sqrt()).abs().max() < 0.1
        assert rows.var(0).div(network.var).sub(1).abs().max() < 0.1


def test_a_clip_of_raw_observations_and_the_bounds_are_reached(tmp_path):
    layers, act = body(), "Box(-inf, inf, (2,))"
    file = rlzoo.load(as_onnx(tmp_path, lambda x, f: f(x), layers))
    clipped = plain(Calls(lambda x, f: f(x.clamp(-100, 100)), layers), "3", act)
    assert rlzoo.diff(clipped, file).failure(1e-2)
    limits = torch.tensor([torch.inf, 20, torch.inf])
    partly = plain(Calls(lambda x, f: f(x.clamp(-limits, limits)), layers), "3", act)
    assert rlzoo.diff(partly, file).failure(1e-2)
    # Only the bound itself shows this one, and no environment goes beyond it.
    nearly = plain(Calls(lambda x, f: f(x * (x < 1)), layers), "Box(-1, 1, (3,))", act)
    assert rlzoo.diff(nearly, file).failure(1e-2)
    harmless = plain(Calls(lambda x, f: f(x.clamp(-1, 1)), layers), "Box(-1, 1, (3,))", act)
    assert rlzoo.diff(harmless, file).failure(1e-5) is None


def test_an_observation_of_zeros_is_tried(tmp_path):
    def direction(eps):
        return lambda x, f: f(x / (x.square().sum(-1, keepdim=True).sqrt() + eps))

    model = plain(Calls(direction(1e-8), layers := body()), "3", "Box(-inf, inf, (2,))")
    without_eps = rlzoo.load(as_onnx(tmp_path, direction(0), layers))
    assert "not finite" in rlzoo.diff(model, without_eps).failure(1e-4)
    rlzoo.export(model, tmp_path / "own.onnx")
    assert rlzoo.diff(model, rlzoo.load(tmp_path / "own.onnx")).failure(1e-4) is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("training", [True, False])
def test_torchscript_that_was_saved_with_its_dropout_on_is_random(tmp_path, training):
    network = nn.Sequential(*body()[:2], nn.Dropout(), nn.Linear(16, 2))
    torch.jit.script(network.train(training)).save(path := tmp_path / "policy.pt")
    first, second = (torch.jit.load(path)(torch.ones(9, 3)) for _ in range(2))
    assert torch.equal(first, second) != training
    found = rlzoo.diff(plain(network, "3", "Box(-inf, inf, (2,))"), rlzoo.load(path))
    assert bool(found.failure(1e-4)) == training == (verdicts(path)["repeatable"] == "fail")


def test_every_note_is_in_the_json(cli, tmp_path):
    ran = cli("export", "temperature", "-o", tmp_path / "a.safetensors", "--json")
    said = [line.removeprefix("note: ") for line in ran.err.splitlines()]
    assert said and set(said) <= set(ran.json["notes"])


class Masking(nn.Module):
    def __init__(self, layers, obeys):
        super().__init__()
        self.layers, self.obeys = layers, obeys

    def forward(self, obs, action_mask):
        return (self.layers(obs) + (action_mask - 1) * (1e9 if self.obeys else 1e-9)).argmax(-1)


def test_a_file_must_obey_the_mask_by_itself(tmp_path):
    layers, example = body(4), (torch.zeros(1, 3), torch.ones(1, 4))
    names = {"input_names": ["obs", "action_mask"]}
    right = rlzoo.load(exported(tmp_path, Masking(layers, True), *example, **names))
    assert verdicts(tmp_path / "policy.onnx")["masks"] == "pass"
    deaf = rlzoo.load(exported(tmp_path, Masking(layers, False), *example, **names))
    assert verdicts(tmp_path / "policy.onnx")["masks"] == "fail"
    without = rlzoo.load(as_onnx(tmp_path, lambda x, f: f(x).argmax(-1), layers))
    assert verdicts(tmp_path / "policy.onnx")["masks"] == "skip"
    for wrong in (deaf, without):
        found = rlzoo.diff(right, wrong)
        assert "ignores the action mask" in found.failure(0.5)
        assert found.actions.illegal["a"] == 0 < found.actions.illegal["b"]
        assert rlzoo.diff(right, wrong, adapt=True).actions.agreement == 1


def test_a_file_that_samples_is_no_deterministic_policy(tmp_path):
    layers = body()
    path = as_onnx(tmp_path, lambda x, f: f(x) + torch.randn_like(f(x)), layers)
    model, file = plain(layers, "3", "Box(-inf, inf, (2,))"), rlzoo.load(path)
    assert "at random" in rlzoo.diff(model, file).failure(1e9)
    assert rlzoo.diff(model, file, adapt=True).failure(1e-4) is None
    assert verdicts(path)["repeatable"] == "fail"


def test_check_calls_a_file_in_batches(tmp_path):
    path = as_onnx(tmp_path, lambda x, f: f(x), body(), **FREE)
    assert verdicts(path)["independent-rows"] == "pass"
    quantize_dynamic(path, coarse := tmp_path / "int8.onnx")
    session, rows = onnxruntime.InferenceSession(coarse), np.float32([[1, 0.3, -1], [90, 0, 0]])
    alone, among = (session.run(None, {"obs": x})[0][0] for x in (rows[:1], rows))
    assert np.abs(alone - among).max() > 1e-2
    assert verdicts(coarse)["independent-rows"] == "fail"
    assert verdicts(as_onnx(tmp_path, lambda x, f: f(x), body()))["independent-rows"] == "skip"


def test_check_passes_nothing_that_only_rlzoo_makes_true(tmp_path):
    found = verdicts(as_onnx(tmp_path, lambda x, f: f(x), body()), "3", TORQUE)
    assert found["actions-in-space"] == "fail"
    assert found["causal"] == found["sequence-equals-steps"] == "skip"
    squashed = as_onnx(tmp_path, lambda x, f: 2 * f(x).tanh(), body())
    assert verdicts(squashed, "3", TORQUE)["actions-in-space"] == "pass"
