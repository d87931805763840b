"""What several test files share."""

from pathlib import Path

import gymnasium
import numpy as np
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
POLICIES = [entry.name for entry in CATALOG if entry.factory == "policy"]
# For the models that take seconds to build or to decide at their real size.
SMALL = {
    "act": {"transformer.width": 8, "transformer.feed_forward": 12, "transformer.heads": 2}
    | {"transformer.encoder_layers": 2, "style.layers": 1, "style.size": 3, "chunk.horizon": 4},
    "diffusion-policy": {"unet.channels": [4, 8], "unet.groups": 2, "unet.step_size": 8}
    | {"chunk.horizon": 6, "chunk.played": 3, "diffusion.levels": 5},
    "fql": {"actor.hiddens": [16, 16], "flow.hiddens": [16, 16], "critic.hiddens": [16, 16]},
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
    return as_model(module, "net", read_space(obs, "obs"), read_space(act, "act"), by_spaces=True)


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
