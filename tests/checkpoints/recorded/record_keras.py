"""Keras 3's files, made on its torch back end. See recording.py."""

import keras
import numpy as np
from keras import layers, ops

from tests.checkpoints.recorded.recording import Recorder

recorder = Recorder()
CHOICES = {"asks": ["act"], "act_space": "discrete:3"}
RELU = {"encoder.activation": "relu"}
WEIGHTS = {
    "asks": ["act", *RELU, "head.mean_activation"],
    "act_space": "discrete:3",
    "options": RELU,
}


def greedy(q):
    return {"action": q.argmax(-1), "q": q}


def chosen(scores):
    return {"action": scores.argmax(-1)}


def case(files, body, shape=(4,), results=greedy, **told):
    if isinstance(body, list):
        model = keras.Sequential([keras.Input(shape), *body])
    elif isinstance(model := body, keras.Model):
        model(np.zeros((1, *shape), np.float32))
    else:
        model = keras.Model(x := keras.Input(shape), body(x))
    for weight in model.weights:
        if "float" in weight.dtype:
            values = recorder.shaken(weight.numpy())
            weight.assign(values**2 + 0.1 if "variance" in weight.name else values)
    for layer in model.layers:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    params = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    for file in files.split():
        (model.save_weights if ".weights" in file else model.save)(recorder.folder / file)
        recorder.add(file, shape, params, lambda x: results(model.predict_on_batch(x)), **told)


def dense(*widths, last=None):
    return [*(layers.Dense(width, "relu") for width in widths[:-1]), layers.Dense(widths[-1], last)]


def through(x, *widths, last=None):
    for layer in dense(*widths, last=last):
        x = layer(x)
    return x


def dueling(join, hiddens=(5,)):
    def body(x):
        x = layers.Dense(6, "relu")(x)
        return join(through(x, *hiddens, 1), through(x, *hiddens, 3))

    return body


def centred(value, advantages):
    return value + (advantages - ops.mean(advantages, axis=1, keepdims=True))


def by_lambda(value, advantages):
    code = eval("lambda x: centred(*x)", {"centred": centred})
    return layers.Lambda(code, output_shape=(3,))([value, advantages])


def actor_critic(x):
    x = layers.Dense(6, "tanh")(x)
    return [through(x, 5, 1), through(x, 3, last="softmax")]


def convs(data_format="channels_last"):
    first = layers.Conv2D(3, 3, 2, "same", data_format, activation="relu")
    return [first, layers.Conv2D(2, (2, 1), data_format=data_format, activation="relu")]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.action = dense(6, 5, 3)

    def call(self, x):
        return self.action(self.body(self.stem(x)))


case("chain.h5 chain.keras", dense(6, 5, 3), **CHOICES)
case("deep.keras", dense(*[6] * 11, 3), **CHOICES)
case("deep.weights.h5", dense(*[6] * 11, 3), **WEIGHTS)
case("subclassed.weights.h5", Subclassed(), **WEIGHTS)
normed = [layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.LeakyReLU()]
normed += [layers.Dropout(0.5), layers.Dense(5, "leaky_relu"), layers.LayerNormalization()]
case("normed.h5 normed.keras", [layers.Flatten(), *normed, layers.Dense(3)], (2, 3), **CHOICES)
body = [layers.Rescaling(0.5, 1), layers.Normalization(), layers.Dense(6, "gelu"), layers.Dense(3)]
case("standardised.keras", body, **CHOICES)
case("ddpg.keras", lambda x: through(x, 6, 2, last="tanh") * 2.0, results=lambda y: {"action": y})
case("a2c.keras", actor_critic, results=lambda y: chosen(y[1]) | {"value": y[0][:, 0]})
case("dueling.h5 dueling.keras", dueling(centred))
case("max.keras", dueling(lambda v, a: v + a - ops.max(a, -1, True)), results=chosen)
told = {"asks": ["head.dueling"], "options": {"head.dueling": True}}
case("lambda.h5", dueling(by_lambda), **told)
told = {"asks": ["head.dueling", *RELU], "options": told["options"] | RELU}
case("lambda.weights.h5", dueling(by_lambda, ()), **told)
body = [layers.Rescaling(1 / 255), *convs(), layers.Flatten(), *dense(6, 3)]
case("convs.h5 convs.keras", body, (8, 6, 2), pixels=True, **CHOICES)
body = [*convs("channels_first"), layers.Flatten(), *dense(3)]
case("channels_first.keras", body, (2, 8, 6), **CHOICES)
body = [layers.Permute((2, 3, 1)), *convs(), layers.GlobalAveragePooling2D(), *dense(3)]
case("pooled.keras", body, (2, 8, 6), **CHOICES)
options = RELU | {"encoder.filters": [[3, 3, 2, "same"], [2, [2, 1], 1, 0]], "encoder.scale": 1}
told = {"asks": [*WEIGHTS["asks"], "encoder.filters", "encoder.scale", "obs"], "options": options}
body = [*convs(), layers.Flatten(), *dense(3)]
case("convs.weights.h5", body, (8, 6, 2), obs_space="Box(-9,9,(8,6,2))", **WEIGHTS | told)
body = [layers.Conv2D(3, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(2, 2)]
body += [layers.ReLU(), layers.Flatten(), *dense(3)]
options = options | {"encoder.filters": [[3, 3, 1], [2, 2, 1]], "encoder.pools": [[2, 2, 0], []]}
told = {"asks": [*told["asks"], "encoder.pools"], "options": options}
case("max_pool.weights.h5", body, (9, 8, 2), obs_space="Box(-9,9,(9,8,2))", **WEIGHTS | told)
body = [layers.Conv2D(3, 3), layers.MaxPooling2D(3, 2), layers.ReLU(), layers.GlobalMaxPooling2D()]
case("max_pool.keras", [*body, *dense(3)], (9, 8, 2), **CHOICES)
if recorder.is_live:
    names = "relu6 sigmoid elu selu celu silu swish mish softplus softsign hard_silu hard_tanh"
    for name in names.split():
        case(f"{name}.keras", [layers.Dense(6, name), layers.Dense(3)], **CHOICES)
    for n, layer in enumerate((layers.ReLU(6), layers.ReLU(negative_slope=0.1), layers.ELU(0.5))):
        case(f"layer{n}.keras", [layers.Dense(6), layer, layers.Dense(3)], **CHOICES)
    body = [layers.Dense(6, layers.LeakyReLU(0.1)), layers.BatchNormalization(), layers.Dense(3)]
    case("norm_after.keras", body, **CHOICES)
    body = [layers.Conv2D(3, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    case("conv_norm.keras", [*body, *dense(3)], (8, 6, 2), **CHOICES)
    body = [*convs("channels_first"), layers.Flatten("channels_first"), *dense(3)]
    case("moved_last.keras", body, (2, 8, 6), **CHOICES)
    given = layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])
    case("given_statistics.keras", [given, *dense(6, 3)], **CHOICES)
