"""ONNX files for the tests: written node by node, or by torch's quick, older exporter."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

import rlzoo


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parsed(text, opset=17, **constants):
    """A model from ONNX's own text form, with these arrays as initialisers."""
    domains = f'"" : {opset}, "com.microsoft" : 1, "mine" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{domains}]> {text}")
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def written(folder, text, opset=17, **constants):
    onnx.save(parsed(text, opset, **constants), folder / "policy.onnx")
    return folder / "policy.onnx"


def exported(folder, module, *example, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example, folder / "policy.onnx", dynamo=False, **settings)
    return folder / "policy.onnx"


def small(folder):
    """8-32-2, and the module that it came from."""
    module = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
    return exported(folder, module, torch.zeros(1, 8)), module


def acted(path, obs, *spaces, **options):
    """Deterministic actions, on which both back ends agree."""
    model = rlzoo.load(path, *spaces, **options)
    rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    first, second = (
        rlzoo.Actor(model, num_envs=rows, deterministic=True, backend=backend)(obs)
        for backend in ("onnx", "eager")
    )
    np.testing.assert_equal(first, second)
    return first


def run(path, output, **feeds):
    return onnxruntime.InferenceSession(path).run([output], feeds)[0]


def constant_node(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


class Normaliser(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("_mean", torch.randn(1, size))
        self.register_buffer("_std", torch.rand(1, size) + 0.5)

    def forward(self, x):
        return (x - self._mean) / (self._std + 0.01)


class Remembering(nn.Module):
    """Laid out as Isaac Lab's and rsl_rl's recurrent exports are."""

    def __init__(self, cell, layers):
        super().__init__()
        self.normalizer, self.rnn = Normaliser(7), cell(7, 16, layers)
        self.actor = nn.Sequential(nn.Linear(16, 8), nn.ELU(), nn.Linear(8, 3))

    def forward(self, x, h, c=None):
        x, state = self.rnn(self.normalizer(x)[None], h if c is None else (h, c))
        return self.actor(x[0]), *([state] if c is None else state)
