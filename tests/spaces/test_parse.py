import random

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from rlzoo import RlzooError, limits
from rlzoo.envs.making import make_env
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import layout_of
from rlzoo.spaces.leaves import leaves_of
from rlzoo.spaces.parse import read_space
from tests.support import ANY_LEAF, nested

ATARI = Box(0, 255, (84, 84, 4), np.uint8)


def free(*shape):
    return Box(-np.inf, np.inf, shape)


@pytest.mark.parametrize(
    ("text", "role", "wanted"),
    [
        ("17", "obs", free(17)),
        ("6", "act", Discrete(6)),
        ("discrete:6", "obs", Discrete(6)),
        *[(t, "obs", ATARI) for t in ("84x84x4", "84X84X4", "84×84×4", "84,84,4", "(84, 84, 4)")],
        ("3x3", "obs", free(3, 3)),
        ("(17,)", "obs", free(17)),
        ("box:6", "act", Box(-1, 1, (6,))),
        ("box:13x13x5", "obs", free(13, 13, 5)),
        ("multidiscrete:3,4", "act", MultiDiscrete([3, 4])),
        ("multibinary:5", "act", MultiBinary(5)),
        ("MultiBinary([2, 3])", "act", MultiBinary([2, 3])),
        ("Discrete(3, start=10)", "act", Discrete(3, start=10)),
        ("Dict(image=84x84x4, state=9)", "obs", Dict(image=ATARI, state=free(9))),
        (
            "Tuple(multidiscrete:[3,4], box:2)",
            "act",
            Tuple([MultiDiscrete([3, 4]), Box(-1, 1, (2,))]),
        ),
        ("Tuple(3, 4)", "act", Tuple([Discrete(3), Discrete(4)])),
        (
            "Box([-1.\n  -inf], [ 2.5e+00\r\n inf], (2,), np.float32)",
            "obs",
            Box(np.float32([-1, -np.inf]), np.float32([2.5, np.inf])),
        ),
        (
            "spaces.Box(low=-np.inf, high=float('inf'), shape=(3,), dtype=np.float32)",
            "obs",
            free(3),
        ),
        (
            "Box(np.float32(-1.0), np.float32(1.0), (np.int64(2),), float32)",
            "act",
            Box(-1, 1, (2,)),
        ),
        (
            "Dict({'a': Discrete(2), 'b': Tuple((Discrete(3),))})",
            "obs",
            Dict(a=Discrete(2), b=Tuple([Discrete(3)])),
        ),
    ],
)
def test_forms(text, role, wanted):
    assert read_space(text, role) == wanted


UNREADABLE = st.sampled_from(
    [
        spaces.Text(5),
        spaces.Text(5, min_length=0, charset="a), '(b"),
        spaces.Sequence(Discrete(2)),
        spaces.Graph(Box(0, 1, (2,)), None),
        spaces.OneOf([Discrete(2), free(2)]),
    ]
)


@settings(max_examples=300)
@given(nested(ANY_LEAF | UNREADABLE))
def test_a_printed_space_reads_back(space):
    assert read_space(describe(space), "obs") == space
    # Gymnasium prints no dtype for MultiDiscrete, so hold its text to itself.
    assert repr(read_space(repr(space), "obs")) == repr(space)


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1", "MiniGrid-GoToDoor-5x5-v0"]
)
def test_what_environments_print(env_id):
    env = make_env(env_id)
    for space in (env.observation_space, env.action_space):
        assert describe(read_space(str(space), "obs")) == describe(space)


def test_shortened_bounds_are_noted_for_observations_and_refused_for_actions():
    text = str(Box(np.arange(2000, dtype="f"), np.arange(2000, dtype="f") + 1))
    notes = []
    assert read_space(text, "obs", notes) == Box(0, 2000, (2000,))
    assert "..." in notes[0]
    with pytest.raises(RlzooError, match="shortened"):
        read_space(text, "act")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a space"),
        ("84x", "whole number"),
        ("0", "at least 1"),
        ("-3", "at least 1"),
        ("discret:3", "Did you mean discrete"),
        ("Box(1, 0, (2,), float32)", "low must be below"),
        ("Box(0, 300, (2,), uint8)", "does not fit uint8"),
        ("Box(0, 1, (2,), float33)", "unknown dtype"),
        ("Box(nan, 1, (2,))", "not a number"),
        ("Dict(a=2, a=3)", "twice"),
        ("Dict(a=multidiscrete:3,4)", "needs brackets"),
        ("Dict('a.b': 2, 'a': Dict(b=2))", "both be called"),
        ("__import__('os').system('x')", "no space called"),
        ("Tuple(" * 100, "nesting"),
        ("99999x99999x3", "limit"),
        ("discrete:99999999999", "limit"),
        ("Tuple(" + "2," * (limits.SPACE_LEAVES + 1) + ")", "leaves"),
        ("1" * (limits.SPACE_TEXT + 1), "length"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(RlzooError, match=cause):
        read_space(text, "obs")


_TOKENS = [
    *"()[]{},:=x.'\"- \n", "...", "Box", "Dict", "Tuple", "Discrete", "MultiDiscrete",
    "MultiBinary", "Text", "Graph", "Sequence", "OneOf", "box:", "start=", "dtype=", "charset=",
    "inf", "None", "uint8",
    "0", "1", "3", "255", "1e999", "2.5", "9" * 25, "np.float32(", "True", "()", "[]", "(2,)",
]  # fmt: skip


@settings(max_examples=150)
@given(nested(ANY_LEAF | UNREADABLE), st.integers())
def test_damaged_text_is_read_or_refused(space, seed):
    # Making a space costs far more than reading one, so each is damaged in many ways.
    whole, rng = describe(space), random.Random(f"{seed} {space}")
    for _ in range(20):
        at = rng.randint(0, len(whole))
        inserted = "".join(rng.choices(_TOKENS, k=rng.randint(0, 3)))
        try:
            found = read_space(whole[:at] + inserted + whole[at + rng.randint(0, 6) :], "obs")
        except RlzooError:
            continue
        assert describe(read_space(describe(found), "obs")) == describe(found)


@pytest.mark.parametrize(
    ("shape", "order", "channels"),
    [
        ((3, 84, 84), "chw", 3),
        ((4, 84, 84), "chw", 4),
        ((8, 8, 111), "hwc", 111),
        ((111, 8, 8), "chw", 111),
        ((210, 160, 3), "hwc", 3),
        ((3, 210, 160), "chw", 3),
        ((5, 9, 5), "hwc", 5),
        ((84, 84), "hwc", 1),
        ((4, 84, 84, 3), "hwc", 12),
    ],
)
def test_image_layout(shape, order, channels):
    assert (layout_of(shape).order, layout_of(shape).channels) == (order, channels)


def test_leaves_go_in_sorted_order():
    space = Dict([("z", Discrete(2)), ("arm", Tuple([free(1), free(2)]))])
    assert [leaf.key("obs") for leaf in leaves_of(space)] == ["obs.arm.0", "obs.arm.1", "obs.z"]


def test_environment_errors(monkeypatch):
    with pytest.raises(RlzooError, match="Did you mean CartPole-v1"):
        make_env("CartPol-v1")
    monkeypatch.setattr("rlzoo.envs.making.installed", lambda *_: False)
    with pytest.raises(RlzooError, match="pip install ale-py"):
        make_env("ALE/Pong-v5")
