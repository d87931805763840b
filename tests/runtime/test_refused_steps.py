"""An Actor gives a legal, finite action, or names the cause and keeps its state."""

import numpy as np
import pytest
import torch

from rlzoo import Actor, Model, RlzooError, create_model
from tests.support import Calls, lively, plain

OBS = np.ones((2, 4), np.float32)
FEEDBACK = {"core.prev_action": True, "core.prev_reward": True}
CPU = [(name, "cpu") for name in ("eager", "onnx", "native")]
CUDA = [pytest.param((name, "cuda"), marks=pytest.mark.cuda) for name in ("eager", "cudagraph")]


@pytest.fixture(scope="module", params=[*CPU, *CUDA], ids="-".join)
def twins(request):
    """An Actor to be given bad input, and one with the same seed that never is."""
    backend, device = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    options = FEEDBACK | {"encoder.hiddens": [64, 64], "encoder.activation": "relu"}
    model = lively("actor-critic-lstm", "Dict(a=4, b=4)", "Tuple(3, box:2)", options=options)
    # Large enough that the largest float32 overflows in the first layer.
    next(model.parameters()).data *= 10
    tried = Actor(model, num_envs=2, backend=backend, device=device, seed=0)
    return tried, Actor(model, num_envs=2, backend="eager", device=device, seed=0)


@pytest.mark.parametrize("method", ["__call__", "step"])
@pytest.mark.parametrize(
    ("b", "more", "cause"),
    [
        (OBS * np.float32([[1], [np.nan]]), {}, "obs.b holds NaN in environment 1"),
        (OBS * np.inf, {"reset": [True, False]}, "infinity in obs.b"),
        (np.full((2, 4), 1e300), {}, "obs.b holds values too large for float32"),
        (OBS * 3.4e38, {}, r"largest input is 3\.4e\+38, in obs\.b"),
        (OBS, {"reward": [0, np.nan]}, "reward holds NaN"),
        (OBS, {"reward": np.array([None, 1])}, "reward must be an array of numbers.*NoneType"),
        (OBS, {"reward": np.array(["1", "2"])}, "reward must be an array of numbers.*str"),
        (OBS, {"reset": np.array([None, True])}, "reset must be an array of numbers"),
        (OBS, {"mask": np.full((2, 3), np.nan)}, "mask must be bool"),
    ],
)
def test_a_refused_step_leaves_no_trace(twins, method, b, more, cause):
    tried, spared = twins
    good = {"a": OBS, "b": OBS}
    before = tried.state
    with pytest.raises(RlzooError, match=cause):
        getattr(tried, method)({"a": OBS, "b": b}, **more)
    np.testing.assert_equal(tried.state, before)
    got, wanted = (vars(actor.step(good)) for actor in (tried, spared))
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, None])
def test_a_bad_state_is_refused_whole(value):
    actor = Actor(create_model("lstm", "4"), backend="eager")
    zeros = actor.state
    with pytest.raises(RlzooError, match="state entry 'c'"):
        actor.state = {"h": zeros["h"] + 1, "c": np.full(zeros["c"].shape, value)}
    np.testing.assert_equal(actor.state, zeros)


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, "fp32"), (np.inf, "fp32"), (1e5, "fp16")])
def test_a_bad_weight_is_named_and_nothing_is_loaded(value, dtype):
    settings = {"num_envs": 2, "backend": "eager", "dtype": dtype, "deterministic": True}
    actor, broken = Actor(lively("mlp", "4", "box:2"), **settings), lively("mlp", "4", "box:2")
    broken.head.out.weight.data[0, 0], before = value, actor(OBS)
    with pytest.raises(RlzooError, match=r"head\.out\.weight .* Nothing was loaded"):
        actor.load_weights(broken)
    np.testing.assert_array_equal(actor(OBS), before)
    with pytest.raises(RlzooError, match=r"head\.out\.weight"):
        Actor(broken, **settings)


def test_infinities_that_the_network_copes_with_are_no_error():
    options = {"encoder.normalize": True, "encoder.normalize_clip": 5}
    model = lively("mlp", "4", "box:2", options=options)
    actor = Actor(model, num_envs=2, backend="eager", deterministic=True)
    np.testing.assert_array_equal(actor(OBS * np.inf), actor(OBS * 100))
    own_mask = plain(Calls(lambda x: x.masked_fill(x < 0, -torch.inf)), act="4")
    actor = Actor(own_mask, backend="eager")
    assert {actor(np.float32([[-1, -1, 0, -1]])).item() for _ in range(10)} == {2}
    with pytest.raises(RlzooError, match="every legal choice"):
        actor(-OBS[:1])


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_a_masked_choice_never_wins(backend):
    actor = Actor(plain(Calls(lambda x: x * 2), act="4"), backend=backend, deterministic=True)
    for score in (-1e12, -np.inf):
        with pytest.raises(RlzooError, match="every legal choice"):
            actor(np.float32([[0, score, score, 0]]), mask=[[0, 1, 1, 0]])
        assert actor(np.float32([[9, score, 1, 0]]), mask=[[0, 1, 1, 0]]) == 2
    assert actor(np.float32([[0, 0, 0, 1]]), mask=[[0, 0, 0, 0]]) == 3


class Delayed(Model):
    """Its logits are the observation of two steps ago, whatever the mask."""

    def initial_state(self, batch):
        return {"new": torch.zeros(batch, 4), "old": torch.zeros(batch, 4)}

    def compute(self, inputs, state, reset):
        logits = state["old"].reshape(inputs["obs"].shape)
        return {"logits": logits}, {"new": inputs["obs"].reshape(-1, 4), "old": state["new"]}


def test_a_handed_on_state_survives_and_an_ignored_mask_is_named():
    like = create_model("mlp", "4", "4")
    actor = Actor(Delayed(like.obs_space, like.act_space), backend="eager", deterministic=True)
    assert [actor(row[None]).item() for row in np.eye(4)[[3, 2, 1, 0]]] == [0, 0, 3, 2]
    with pytest.raises(RlzooError, match="mask forbids"):
        actor(OBS[:1], mask=[[1, 0, 1, 1]])
