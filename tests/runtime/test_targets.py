"""Exports for other runtimes: old opsets, chosen ports, TensorRT's dtypes, libtorch and int8."""

import json
import re
import warnings

import gymnasium
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.runtime.export.portable.dtypes import cast_bytes_first
from rlzoo.runtime.export.portable.opsets import lower_opset, tidy
from tests.support import Calls, SpacesOnly, close, count, lively, plain


def run(graph, **feeds):
    session = onnxruntime.InferenceSession(graph)
    results = session.run(None, {name: np.asarray(x) for name, x in feeds.items()})
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def suits_tensorrt(path):
    """No float64 anywhere, and a uint8 input goes to a cast alone."""
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    graph = onnx.shape_inference.infer_shapes(graph).graph
    values = (*graph.input, *graph.output, *graph.value_info)
    dtypes = {v.name: v.type.tensor_type.elem_type for v in values}
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert TensorProto.DOUBLE not in dtypes.values()
    images = {port.name for port in graph.input if dtypes[port.name] == TensorProto.UINT8}
    assert {node.op_type for node in graph.node if images & set(node.input)} <= {"Cast"}
    return graph


def load_script(path, **extra):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(path, **extra)


def test_a_game_engine_gets_q_values_under_its_own_names_in_opset_13(cli, tmp_path):
    rlzoo.save(model := lively("pqn", "12x12x2", "3"), saved := tmp_path / "a.safetensors")
    flags = "--opset 13 --outputs q,action --batch 2 --rename obs=obs_0 --rename q=relu --json"
    report = cli("export", saved, "-o", path := tmp_path / "a.onnx", *flags.split()).json
    assert (report["opset"], report["ir_version"], report["batch"]) == (13, 7, 2)
    assert (list(report["inputs"]), list(report["outputs"])) == (["obs_0"], ["relu", "action"])
    written, graph = onnx.load(path), suits_tensorrt(path)
    assert (written.ir_version, [entry.version for entry in written.opset_import]) == (7, [13])
    assert [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim] == [2, 12, 12, 2]
    inputs = model.example_inputs(2, 1, seed=5)
    got, wanted = run(path, obs_0=inputs["obs"][:, 0]), model(inputs)[0]["q"][:, 0].detach()
    close(got["relu"], wanted)
    close(got["action"], wanted.argmax(1))


def test_float64_statistics_and_spaces_leave_the_graph_and_lose_nothing(tmp_path):
    obs = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    act = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float64)
    options = {"encoder.normalize": True, "encoder.normalize_double": True}
    model = lively("sb3-lstm", obs, act, options=options)
    # Rounded to float32, this mean would be off by a fortieth of its std.
    for layer in (layer for layer in model.modules() if isinstance(layer, Standardize)):
        layer.mean.fill_(1000.1), layer.var.fill_(1e-6)
    x = (1000.1 + 1e-3 * torch.randn(9, 3, dtype=torch.float64)).float()
    model.head.out.bias.data = torch.tensor([9.0, 0.0])
    written = rlzoo.export(model, path := tmp_path / "a.onnx", outputs="action,mean,std,value")
    suits_tensorrt(path)
    assert onnx.load(path).ir_version == 9 and written.inputs["obs"]["dtype"] == "float32"
    state = {f"state.{name}": value for name, value in model.initial_state(9).items()}
    got = run(path, obs=x, reset=np.ones(9, bool), **state)
    with torch.no_grad():
        wanted = {name: y[:, 0] for name, y in model({"obs": x.double()[:, None]})[0].items()}
    close(got["mean"], wanted["mean"])
    close(got["value"], wanted["value"])
    close(got["std"], wanted["log_std"].exp())
    assert all(act.contains(action) for action in got["action"].double().numpy())


class Modern(nn.Module):
    """Operators whose present forms came after opset 13."""

    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm([2, 4]), nn.Linear(3, 3)

    def forward(self, x):
        x = nn.functional.mish(self.norm(x.float().reshape(-1, 2, 4) / 50)).tril(2)
        a, b = nn.functional.hardswish(x).flatten(1).chunk(3, 1)[:2]
        return self.out(nn.functional.gelu(a) + b.amax(1, keepdim=True) + x.mean((1, 2))[:, None])


def test_newer_operators_are_written_with_older_ones(tmp_path):
    network, obs = Modern(), torch.randint(256, (6, 8), dtype=torch.uint8)
    space = gymnasium.spaces.Box(0, 255, (8,), np.uint8)
    model = rlzoo.wrap(network, space, "3", returns="logits")
    rlzoo.export(model, path := tmp_path / "a.onnx", opset=13, outputs=["probs"])
    suits_tensorrt(path)
    close(run(path, obs=obs)["probs"], network(obs).softmax(1).detach())


def graph_of(text, opset=18):
    return ir.from_onnx_text(f'<ir_version: 9, opset_import: ["" : {opset}]> graph {text}')


def test_an_operator_that_an_opset_lacks_is_named_with_the_opset_that_it_needs():
    text = "(float[1,1,2,2] x, float[1,2,2,2] at) => (float[1,1,2,2] y) {y = GridSample(x, at)}"
    with pytest.raises(RlzooError, match="GridSample needs opset 16"):
        lower_opset(graph_of(text), 13)


@pytest.mark.parametrize(
    ("call", "needs"),
    [
        ('ScatterElements<reduction = "none">(x, i, x)', 13),
        ('ScatterElements<reduction = "add">(x, i, x)', 16),
        ('ScatterElements<reduction = "max">(x, i, x)', 18),
        ('ScatterND<reduction = "min">(x, i, x)', 18),
        ('Pad<mode = "reflect">(x, pads)', 13),
        ('Pad<mode = "wrap">(x, pads)', 19),
        ('Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, "", v)', 19),
        ('GridSample<mode = "cubic">(x, x)', 20),
        ("RoiAlign(x, x, pads)", 16),
        ("BatchNormalization(x, v, v, v, v)", 13),
        ("BatchNormalization(x, half, half, v, v)", 15),
        ("Gelu(x)", 20),
    ],
)
def test_what_an_operator_took_on_later_needs_that_opset(call, needs):
    given = "float[1,1,2,2] x, int64[1,1,2,2] i, int64[8] pads, float[1] v, float16[1] half"
    for opset in range(13, 19):
        graph = graph_of(f"({given}) => (float[1,1,2,2] y) {{y = {call}}}")
        if opset < needs:
            with pytest.raises(RlzooError, match=f"needs opset {needs}"):
                lower_opset(graph, opset)
        else:
            lower_opset(graph, opset)
            onnx.checker.check_model(ir.to_proto(graph))


def test_a_circular_padding_is_written_without_the_mode_of_opset_19(tmp_path):
    ring = nn.Conv2d(1, 2, 3, padding=(1, 2), padding_mode="circular")
    network = nn.Sequential(nn.Unflatten(1, (1, 2, 3)), ring, nn.Flatten(), nn.Linear(20, 3))
    model, obs = rlzoo.wrap(network, "6", "3", returns="logits"), torch.randn(5, 6)
    rlzoo.export(model, path := tmp_path / "a.onnx", opset=18, outputs=["probs"])
    assert "Pad" not in {node.op_type for node in onnx.load(path).graph.node}
    close(run(path, obs=obs)["probs"], network(obs).softmax(1).detach())


def test_bytes_are_moved_as_floats_but_still_wrap_around_in_arithmetic():
    graph = graph_of(
        """(uint8[2,3] x) => (float[3,4] moved, uint8[3,2] doubled) {
            t = Transpose(x)  both = Concat<axis = 1>(t, t)
            moved = Cast<to = 1>(both)  doubled = Add(t, t) }"""
    )
    x = np.arange(120, 132, 2, dtype=np.uint8).reshape(2, 3)
    cast_bytes_first(graph), tidy(graph)
    graph = ir.to_proto(graph)
    assert [node.op_type for node in graph.graph.node if "x" in node.input] == ["Cast"]
    assert helper.get_attribute_value(graph.graph.node[0].attribute[0]) == TensorProto.FLOAT
    got = run(graph.SerializeToString(), x=x)
    assert got["moved"].tolist() == np.tile(x.T, 2).tolist()
    assert got["doubled"].tolist() == (x.T + x.T).tolist()


@pytest.mark.parametrize(
    ("file", "asked", "said"),
    [
        ("a.onnx", {"opset": 12}, "from 13"),
        ("a.pt", {"opset": 13}, r"--opset has no effect on \.pt\. It is for \.onnx"),
        ("a.safetensors", {"batch": 1}, "--batch has no effect"),
        ("a.onnx", {"batch": 0}, "--batch must be"),
        ("a.onnx", {"outputs": "q"}, "no output 'q'.*logits.*probs.*value"),
        ("a.onnx", {"outputs": ","}, "--outputs takes names"),
        ("a.onnx", {"rename": ["obs"]}, "OLD=NEW"),
        ("a.onnx", {"rename": {"ob": "x"}}, "no port 'ob'.*obs, action"),
        ("a.onnx", {"rename": {"obs": "action"}}, "obs and action the same name"),
        ("a.onnx", {"data": np.zeros((5, 3))}, r"has shape \(5, 3\)"),
        ("a.onnx", {"env": "Pendulum-v1"}, "cannot play this environment"),
    ],
)
def test_what_cannot_be_had_is_named(tmp_path, file, asked, said):
    with pytest.raises(RlzooError, match=said):
        rlzoo.export(create_model("mlp", "4", "2"), tmp_path / file, **asked)
    assert not list(tmp_path.iterdir())


def test_an_opset_that_onnx_runtime_cannot_check_is_refused_before_the_export(tmp_path):
    with pytest.raises(RlzooError, match="from 13 to") as refusal:
        rlzoo.export(create_model("sb3-mlp"), tmp_path / "a.onnx", opset=999)
    newest = int(re.findall(r"to (\d+)", str(refusal.value))[0])
    assert rlzoo.export(create_model("sb3-mlp"), tmp_path / "a.onnx", opset=newest).opset == newest


def test_torchscript_takes_an_observation_and_returns_the_action(cli, tmp_path):
    model = lively("sac", "5", "box:2").for_inference()
    rlzoo.export(model, path := tmp_path / "a.pt")
    script, inputs = load_script(path), model.example_inputs(7, 1)
    dist = model.distribution(model(inputs)[0])
    for obs in (inputs["obs"][:, 0], inputs["obs"][:, 0].double()):
        close(script(obs), dist.to_action(dist.mode())[:, 0].detach())
    assert not script(obs).requires_grad
    assert cli("inspect", path, "--json").json["params"]["total"] == count(model)


def test_torchscript_with_memory_takes_and_returns_the_state(tmp_path):
    model = lively("lstm", "4", "box:2")
    written = rlzoo.export(model, path := tmp_path / "a.pt", rename={"obs": "it's"})
    script = load_script(path, _extra_files=(extra := {"rlzoo.json": ""}))
    assert json.loads(extra["rlzoo.json"])["inputs"] == written.inputs
    assert written.forward.startswith("forward(it_s, state_h, state_c, reset=None) -> (action, ")
    inputs, reset = model.example_inputs(2, 4), torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]]).bool()
    wanted = model(inputs, None, reset)[0]["mean"].detach().clamp(-1, 1)
    state = list(model.initial_state(2).values())
    for time in range(4):
        action, *state = script(inputs["obs"][:, time], *state, *[reset[:, time]] * (time == 2))
        close(action, wanted[:, time])


def test_torchscript_keeps_no_single_branch_of_the_code(tmp_path):
    network = Calls(lambda x: x[:, :2] if x.abs().max() < 50 else x[:, 2:])
    with pytest.raises(RlzooError, match=r"branches on a value at test_targets\.py, line \d+"):
        rlzoo.export(plain(network), tmp_path / "a.pt")


class Squares(SpacesOnly):
    """A bright square on black: nothing like noise."""

    def __init__(self):
        super().__init__(
            gymnasium.spaces.Box(0, 255, (36, 36, 2), np.uint8), gymnasium.spaces.Discrete(3)
        )
        self.shown = []

    def reset(self, *, seed=None, options=None):
        self.shown.append(image := np.zeros((36, 36, 2), np.uint8))
        row, column = self.np_random.integers(24, size=2)
        image[row : row + 12, column : column + 12] = 255
        return image, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_int8_covers_convs_and_its_drift_is_that_of_the_file_on_those_observations(tmp_path):
    model, env = lively("nature-cnn", "36x36x2", "3"), Squares()
    asked = {"dtype": "int8", "outputs": "logits", "batch": 1, "opset": 13}
    written = rlzoo.export(model, path := tmp_path / "a.onnx", env=env, **asked)
    large = [t for t in suits_tensorrt(path).initializer if sum(n > 1 for n in t.dims) > 1]
    # The third conv covers its input, and so is a matrix product.
    assert sorted(len(t.dims) for t in large) == [2, 2, 2, 4, 4]
    assert {t.data_type for t in large} == {TensorProto.INT8}
    images, session = np.stack(env.shown[:512]), onnxruntime.InferenceSession(path)
    got = np.concatenate([session.run(None, {"obs": image[None]})[0] for image in images])
    wanted = model({"obs": torch.from_numpy(images)[:, None]})[0]["logits"][:, 0].detach().numpy()
    assert written.drift.max_abs == pytest.approx(np.abs(got - wanted).max(), rel=1e-2)
    assert written.drift.observations == 512 and 0 < written.drift.relative < 0.1


def test_an_actor_in_int8_copes_with_images_that_it_was_not_calibrated_on():
    model, env = lively("nature-cnn", "36x36x2", "box:3"), Squares()
    images = np.stack([env.reset()[0] for _ in range(32)])
    actor = rlzoo.Actor(model, num_envs=32, backend="onnx", dtype="int8", deterministic=True)
    assert "made-up images" in actor.backend_note
    for _ in range(2):
        wanted = model({"obs": torch.from_numpy(images)[:, None]})[0]["mean"][:, 0].detach()
        close(torch.from_numpy(actor(images)), wanted.clamp(-1, 1), 0.1 * wanted.abs().max().item())
        # The ranges must follow the weights.
        next(model.parameters()).data.mul_(4)
        actor.load_weights(model)
