"""Files of Keras 2, whose TensorFlow is no oracle here: written with h5py, held to arithmetic."""

import json

import h5py
import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.errors import RebuildError
from tests.checkpoints.frameworks.holding import counted
from tests.checkpoints.recorded.opening import extracted, in_process  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")
RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(16, 4)).astype(np.float32)
RELU = {"encoder.activation": "relu"}


def dense(inputs, outputs):
    return [RNG.normal(size=shape).astype("f4") / 2 for shape in ((inputs, outputs), outputs)]


def through(x, *layers, slope=0):
    for kernel, bias in layers[:-1]:
        x = np.maximum(y := x @ kernel + bias, slope * y)
    return x @ layers[-1][0] + layers[-1][1]


def write(path, weights, config=None, backend="tensorflow"):
    with h5py.File(path, "w") as file:
        root = file
        if config:
            file.attrs["model_config"] = json.dumps(config).encode()
            file["optimizer_weights/Adam/dense/kernel/m:0"] = np.ones((4, 6), "f4")
            root = file.create_group("model_weights")
        root.attrs.update(layer_names=np.array(list(weights), "S"), backend=backend)
        for layer, arrays in weights.items():
            names = [f"{layer}/{part}:0" for part in ("kernel", "bias")[: len(arrays)]]
            group = root.create_group(layer)
            group.attrs["weight_names"] = np.array(names, "S") if names else np.array([])
            group.update(zip(names, arrays, strict=True))
    return path


def layer(kind, name, *calls, **config):
    return {"class_name": kind, "config": config | {"name": name}, "inbound_nodes": list(calls)}


def reads(*names):
    return [[name, 0, 0, {}] for name in names]


def functional(*layers):
    layers = [layer("InputLayer", "x", batch_input_shape=[None, 4]), *layers]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["config"]["name"], 0, 0]]}
    return {"class_name": "Model", "config": {"layers": layers} | ends}


def actions(model):
    return rlzoo.Actor(model, num_envs=len(OBS), backend="eager", deterministic=True)(OBS)


def q_values(model):
    return model({"obs": torch.from_numpy(OBS)[:, None]})[0]["q"][:, 0].detach()


def test_an_early_sequential_is_a_list_with_no_input_layer(tmp_path, cli):
    weights = {"a": dense(4, 6), "leaky": [], "b": dense(6, 3)}
    config = [layer("Dense", "a", batch_input_shape=[None, 1, 4], activation="linear")]
    config += [layer("LeakyReLU", "leaky", alpha=0.3), layer("Dense", "b", activation="linear")]
    path = write(tmp_path / "dqn.h5", weights, {"class_name": "Sequential", "config": config})
    assert counted(cli, path) == 5 * 6 + 7 * 3
    assert "--act discrete:3" in cli("forward", path, status=2, columns=200).err
    wanted = through(OBS, weights["a"], weights["b"], slope=0.3)
    np.testing.assert_allclose(q_values(rlzoo.load(path, "4", "discrete:3")), wanted, atol=1e-5)


def operation(name, function, first, /, **keywords):
    return layer("TFOpLambda", name, [first, 0, 0, keywords], function=function)


def op_layer(name, op, *inputs, **constants):
    return layer("TensorFlowOpLayer", name, reads(*inputs), node_def={"op": op}, **constants)


STREAMS = [
    layer("Dense", "trunk", reads("x"), activation="relu"),
    *(layer("Dense", name, reads("trunk"), activation="linear") for name in "va"),
]


@pytest.mark.parametrize(
    "joins",
    [
        [
            operation("mean", "math.reduce_mean", "a", axis=1, keepdims=True),
            operation("centred", "math.subtract", "a", y=["mean", 0, 0], name=None),
            operation("q", "__operators__.add", "v", y=["centred", 0, 0], name=None),
        ],
        [
            op_layer("mean", "Mean", "a", constants={"1": 1}),
            layer("Add", "sum", reads("v", "a")),
            op_layer("q", "Sub", "sum", "mean", constants={}),
        ],
    ],
)
def test_a_dueling_head_of_tensorflows_operations(tmp_path, joins):
    weights = {"trunk": dense(4, 6), "v": dense(6, 1), "a": dense(6, 3)}
    model = rlzoo.load(write(tmp_path / "dqn.h5", weights, functional(*STREAMS, *joins)))
    value, advantages = (through(OBS, weights["trunk"], weights[name]) for name in "va")
    wanted = value + advantages - advantages.mean(1, keepdims=True)
    np.testing.assert_allclose(q_values(model), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ([layer("Lambda", "code", reads("a"))], "is a Lambda"),
        ([layer("Subtract", "q", reads("v", "a"))], "does not add the advantages"),
        ([layer("Multiply", "q", reads("v", "a"))], "no place for its Multiply"),
        ([operation("q", "math.multiply", "a", y=-1.0)], "no place for its Multiply"),
        ([layer("Activation", "q", reads("a"), activation="hard_sigmoid")], "hard_sigmoid"),
        ([layer("Dropout", "q", [["a", 0, 0, {"training": True}]])], "training=True"),
        ([layer("LSTM", "q", reads("a"))], "no place for its LSTM"),
        (
            [operation("m", "math.reduce_mean", "a", axis=0), layer("Add", "q", reads(*"vam"))],
            "does not run over the actions",
        ),
    ],
)
def test_what_rlzoo_lacks_is_named_and_still_counted(tmp_path, cli, last, reason):
    weights = {"trunk": dense(4, 6), "v": dense(6, 1), "a": dense(6, 3)}
    path = write(tmp_path / "model.h5", weights, functional(*STREAMS, *last))
    with pytest.raises(RebuildError, match=reason):
        rlzoo.load(path, None, "discrete:3")
    assert counted(cli, path) == 5 * 6 + 7 + 7 * 3


def test_weights_of_an_actor_that_ends_in_a_product(tmp_path, cli):
    layers = {"dense": dense(4, 6), "dense_1": dense(6, 6), "dense_2": dense(6, 1)}
    path = write(tmp_path / "actor.h5", {"input_1": [], **layers, "tf.math.multiply": []})
    asked = {question["key"] for question in cli("inspect", path, "--json").json["questions"]}
    assert asked == {"encoder.activation", "head.mean_activation", "head.mean_scale"}
    model = rlzoo.load(path, options=RELU | {"head.mean_activation": "tanh", "head.mean_scale": 2})
    wanted = 2 * np.tanh(through(OBS, *layers.values()))
    np.testing.assert_allclose(actions(model), wanted, atol=1e-5)


def test_a_leaky_relu_has_the_slope_of_keras(tmp_path, cli):
    first, last = dense(4, 6), dense(6, 3)
    path = write(tmp_path / "dqn.h5", {"dense": first, "leaky_re_lu": [], "dense_1": last})
    assert "leakyrelu(0.3)" in cli("forward", path, status=2, columns=200).err
    model = rlzoo.load(path, None, "discrete:3", options={"encoder.activation": "leaky_relu"})
    np.testing.assert_allclose(q_values(model), through(OBS, first, last, slope=0.3), atol=1e-5)


CONV = [np.ones((2, 2, 1, 3), "f4"), np.ones(3, "f4")]


@pytest.mark.parametrize(
    ("weights", "backend", "reason"),
    [
        ({"lambda": [], "dense": dense(4, 3)}, "tensorflow", "its layer lambda"),
        ({"dense": dense(4, 3), "lambda": []}, "tensorflow", "its layer lambda"),
        ({"conv2d": CONV, "dense": dense(12, 3)}, "theano", "Theano"),
        (
            {
                "t": dense(4, 6),
                "h": dense(6, 6),
                "g": dense(6, 6),
                "v": dense(6, 1),
                "a": dense(6, 3),
            },
            "tensorflow",
            "how its two outputs branch off",
        ),
    ],
)
def test_weights_that_do_not_show_their_network(tmp_path, weights, backend, reason):
    with pytest.raises(RebuildError, match=reason):
        rlzoo.load(write(tmp_path / "w.h5", weights, backend=backend), None, "3", options=RELU)


def test_pixels_that_the_model_does_not_rescale_are_asked_about(tmp_path):
    path, frames = extracted("keras", "channels_first.keras", tmp_path), "Box(0,255,(2,8,6),uint8)"
    with pytest.raises(RebuildError, match=r"--set encoder\.scale=0\.0039"):
        rlzoo.load(path, frames, "3")
    told = rlzoo.load(path, frames, "3", options={"encoder.scale": 1 / 255})
    pixels = torch.randint(256, (4, 1, 2, 8, 6), dtype=torch.uint8)
    as_in_keras = rlzoo.load(path, None, "3")({"obs": pixels / 255})[0]["q"]
    torch.testing.assert_close(told({"obs": pixels})[0]["q"], as_in_keras)
    rlzoo.load(extracted("keras", "convs.keras", tmp_path), "Box(0,255,(8,6,2),uint8)", "3")
