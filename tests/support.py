"""What several test files share."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies as st

import rlzoo
from rlzoo.catalog.registry import load_catalog
from rlzoo.custom.wrapping import as_model
from rlzoo.spaces.leaves import assemble
from rlzoo.spaces.parse import read_space

ROOT = Path(__file__).parent.parent
CATALOG = load_catalog(ROOT / "zoo.toml")
MODELS = [entry.name for entry in CATALOG]
_LARGE = ("act", "alphazero", "bbf", "diffusion-policy", "dreamerv3-s", "drqv2", "efficientzero")
_LARGE += ("impala-lstm", "impoola", "simba-v2", "tdmpc2-19m")
#: For tests at the default sizes. `make test` leaves out the slowest.
MODELS_BY_COST = [
    pytest.param(entry.name, marks=[pytest.mark.exhaustive] if entry.name in _LARGE else [])
    for entry in CATALOG
]
POLICIES = [entry.name for entry in CATALOG if entry.factory == "policy"]
# For the models that take seconds to build or to decide at their real size.
SMALL = {
    "act": {"transformer.width": 8, "transformer.feed_forward": 12, "transformer.heads": 2}
    | {"transformer.encoder_layers": 2, "style.layers": 1, "style.size": 3, "chunk.horizon": 4},
    "diffusion-policy": {"unet.channels": [4, 8], "unet.groups": 2, "unet.step_size": 8}
    | {"chunk.horizon": 6, "chunk.played": 3, "diffusion.levels": 5},
    "fql": {"actor.hiddens": [16, 16], "flow.hiddens": [16, 16], "critic.hiddens": [16, 16]},
}
_SMALL_TEAM = {"core.size": 4, "encoder.hiddens": [6]}
#: One narrow model of each family and of each factory: its spaces and its options.
NARROW = {
    "mlp-lstm": ("5", "3", {"encoder.hiddens": [6], "core.size": 4}),
    "impala": ("9x9x2", "3", {"encoder.channels": [3], "encoder.hiddens": [6]}),
    "rainbow": ("9x9x2", "3", {"encoder.width": 0.1, "head.hiddens": [6], "head.atoms": 5}),
    "simba": ("5", "box:2", {"head.hiddens": [4], "critic.hiddens": [4]}),
    "gtrxl": (
        "5",
        "3",
        {"encoder.hiddens": [6], "core.size": 6, "core.head_size": 3, "core.memory": 3}
        | {"core.feedforward": 4},
    ),
    "deepsets": (
        "4x3",
        "3",
        {"encoder.set_hiddens": [6, 6], "encoder.hiddens": [6], "encoder.output_size": 6},
    ),
    "bbf": (
        "9x9x2",
        "3",
        {"encoder.width": 1, "encoder.channels": [3], "encoder.stage_blocks": 1}
        | {"feature_size": 6, "head.atoms": 5},
    ),
    "dreamerv3-xs": (
        "5",
        "3",
        {"width": 6, "recurrent_size": 4, "latents": 2, "classes": 3, "bins": 5},
    ),
    "tdmpc2-1m": (
        "5",
        "box:2",
        {"latent_size": 16, "width": 6, "encoder.hiddens": [6], "bins": 5},
    ),
    "decision-transformer": (
        "5",
        "box:2",
        {"size": 4, "layers": 1, "heads": 2, "window": 3, "max_steps": 6},
    ),
    "act": (
        "Dict(state=3, env=2)",
        "box:2",
        SMALL["act"] | {"transformer.encoder_layers": 1, "transformer.width": 4},
    ),
    "alphazero": ("box:2x3x4", "3", {"channels": 3, "blocks": 1, "hidden": 4}),
    "muzero": ("box:2x3x4", "3", {"channels": 3, "blocks": 1, "hidden": 4, "support": 2}),
    "efficientzero": (
        "2x20x18",
        "3",
        {"channels": 2, "hidden": 4, "head_channels": 2, "support": 2, "lstm_size": 3}
        | {"projection": 4, "predictor": 3},
    ),
    "qmix": (
        "Dict(agents=2x3, state=4)",
        "3",
        _SMALL_TEAM | {"mixer.size": 3, "mixer.hyper_size": 4},
    ),
    "mappo": ("Dict(agents=2x3, state=4)", "3", _SMALL_TEAM),
    "diffusion-policy": (
        "5",
        "box:2",
        SMALL["diffusion-policy"] | {"unet.channels": [4], "unet.kernel": 3, "unet.step_size": 4},
    ),
    "fql": ("5", "box:2", {f"{part}.hiddens": [6] for part in ("actor", "flow", "critic")}),
}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def close(got, wanted, atol=1e-5):
    torch.testing.assert_close(got, wanted, atol=atol, rtol=1e-5)


@torch.no_grad()
def copy_weights(ours, theirs):
    """Parameter by parameter, in order. A side is a module, or a list of modules and tensors."""
    for own, other in zip(_parameters(ours), _parameters(theirs), strict=True):
        assert own.squeeze().shape == other.squeeze().shape
        own.copy_(other.reshape(own.shape))


def _parameters(parts):
    parts = parts if isinstance(parts, list) else [parts]
    return [p for part in parts for p in ([part] if torch.is_tensor(part) else part.parameters())]


@torch.no_grad()
def shaken(module, size=0.3):
    """Zero biases and tiny output layers would hide a wrong wiring, so move every weight."""
    for parameter in module.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.add_(torch.randn_like(parameter) * size / fan_in**0.5)
    return module


def lively(name, *spaces, **kwargs):
    return shaken(rlzoo.create_model(name, *spaces, seed=0, **kwargs)).eval()


def narrow(name):
    obs, act, options = NARROW[name]
    return lively(name, obs, act, options=options)


def observations(model, batch, seed):
    """NumPy observations, batched as a vector environment does."""
    inputs = model.example_inputs(batch, 1, seed=seed)
    rows = {leaf.path: inputs[leaf.key("obs")][:, 0].numpy() for leaf in model.obs_leaves}
    return assemble(model.obs_space, rows.get)


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


_SHAPES = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@st.composite
def _boxes(draw, bounded):
    shape = draw(_SHAPES)
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8", "f2", "u1", "i2", "i8", "u2", "?"])))
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, bool)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    low = rng.uniform(0 if dtype.kind == "u" else -5, 3, draw(st.sampled_from([(), shape])))
    high = low + rng.uniform(1, 9, np.shape(low))
    if dtype.kind == "f" and not bounded and draw(st.booleans()):
        low, high = draw(st.sampled_from([low, -np.inf])), np.inf
    return spaces.Box(
        *(np.broadcast_to(b, shape).astype(dtype) for b in (low, high)), shape, dtype.type
    )


@st.composite
def _multi_discrete(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape = draw(_SHAPES.filter(len))
    start = rng.integers(-3, 3, shape) * draw(st.booleans())
    return spaces.MultiDiscrete(
        rng.integers(1, 4, shape), draw(st.sampled_from([np.int64, np.int8])), start=start
    )


DISCRETE = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 6), start=st.sampled_from([0, 0, 10, -2])),
    _multi_discrete(),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | _SHAPES.filter(len)),
)
BOUNDED = _boxes(bounded=True)
ANY_LEAF = DISCRETE | _boxes(bounded=False)
IMAGES = st.builds(
    lambda shape: spaces.Box(0, 255, shape, np.uint8),
    st.lists(st.integers(1, 24), min_size=2, max_size=3).map(tuple) | st.just((2, 9, 12, 3)),
)
_KEYS = st.sampled_from(["a", "type", "keys", "x.y", "0", "two words", "é'\"", "obs", "[b]"])


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.dictionaries(_KEYS, inner, min_size=1, max_size=3).map(
                lambda d: spaces.Dict(list(d.items()))
            )
            | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        ),
        max_leaves=4,
    )


class Calls(torch.nn.Module):
    """A module from a function of the observation and of some layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def plain(module, obs="4", act="2"):
    """A plain module as the Model that a user's factory would give."""
    return as_model(module, "net", read_space(obs, "obs"), read_space(act, "act"))


class SpacesOnly(gymnasium.Env):
    """Random observations, in episodes of seven steps."""

    def __init__(self, obs, act):
        self.observation_space, self.action_space, self.time = obs, act, 0

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 1.0, self.time % 7 == 0, False, {}


def exported_action(model, path, **feeds):
    """Export the model, and run the file on these tensors without rlzoo."""
    rlzoo.export(model, path)
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(feeds)["action"].detach()
    import onnxruntime

    arrays = {name: value.numpy() for name, value in feeds.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(["action"], arrays)[0])
