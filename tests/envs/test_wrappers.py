"""Stacked frames and Atari's preprocessing, against the libraries' own classes."""

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from rlzoo.envs.fitting import TrainedSpace, wrap
from rlzoo.envs.making import make_env
from rlzoo.envs.stacking import conventions_for
from rlzoo.envs.wrappers import WrapperSpec
from rlzoo.spaces.leaves import forms_of, leaves_of
from tests.support import SpacesOnly


def wrapped(env, *texts, library=None, saved=None):
    def takes(space):
        return forms_of(space) == forms_of(saved)

    trained = library and TrainedSpace(saved, takes, conventions_for(library))
    return wrap(env, list(map(WrapperSpec.parse, texts)), trained)[0]


class Noise(SpacesOnly):
    def __init__(self, obs):
        super().__init__(obs, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset()


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def played(env, steps=16):
    """The observations that an agent would act on, over resets too."""
    seen = [env.reset(seed=1)[0]]
    for _ in range(steps):
        obs, _, ended, cut_short, _ = env.step(0)
        seen.append(env.reset()[0] if ended or cut_short else obs)
    return seen


def assert_same_as_vector(ours, theirs):
    assert ours.observation_space == theirs.observation_space
    seen = played(ours)
    theirs.seed(1)
    obs = theirs.reset()
    for own in seen:
        for leaf in leaves_of(ours.observation_space):
            np.testing.assert_array_equal(leaf.pick(own), leaf.pick(obs)[0], strict=True)
        obs, *_ = theirs.step([0])


SB3_STACKS = {
    "vector": (spaces.Box(np.float32([0, 1]), np.float32([2, 3])), {}),
    "table": (spaces.Box(0, 1, (2, 5)), {}),
    "channels last": (picture(8, 9, 3), {}),
    "channels first": (picture(2, 8, 9), {}),
    "floats are no picture": (spaces.Box(0, 1, (2, 8, 9)), {}),
    "told first": (spaces.Box(0, 1, (2, 8, 9)), {"channels_order": "first"}),
    "dict": (spaces.Dict(a=picture(1, 8, 9), b=spaces.Box(0, 1, (3,))), {}),
    "transposed": (picture(7, 7, 3), {}),
}


@pytest.mark.parametrize("case", SB3_STACKS)
def test_frames_are_stacked_as_in_sb3(case):
    space, kwargs = SB3_STACKS[case]
    theirs = DummyVecEnv([lambda: Noise(space)])
    theirs = VecFrameStack(
        VecTransposeImage(theirs) if case == "transposed" else theirs, 3, **kwargs
    )
    ours = wrapped(Noise(space), "stack:3", library="sb3", saved=theirs.observation_space)
    assert_same_as_vector(ours, theirs)


def test_without_a_checkpoint_frames_are_stacked_as_in_gymnasium():
    for text, padding in (("stack:3", "reset"), ("stack(3, padding=zero)", "zero")):
        theirs = wrappers.FrameStackObservation(Noise(picture(4, 5)), 3, padding_type=padding)
        np.testing.assert_array_equal(played(wrapped(Noise(picture(4, 5)), text)), played(theirs))


@pytest.mark.rllib
def test_frames_are_stacked_as_in_rllib():
    from ray.rllib.connectors.common.frame_stacking import FrameStacking
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.env.wrappers.atari_wrappers import FrameStack

    space = picture(4, 5, 1)
    theirs = FrameStack(Noise(space), 3)
    known = {"library": "rllib", "saved": theirs.observation_space}
    np.testing.assert_array_equal(played(wrapped(Noise(space), "stack:3", **known)), played(theirs))

    frames = played(Noise(space), 1)
    episode = SingleAgentEpisode(
        observations=frames,
        observation_space=space,
        actions=[0],
        rewards=[0],
        len_lookback_buffer=0,
    )
    batch = FrameStacking(num_frames=3)(rl_module=None, batch={}, episodes=[episode])
    ours = wrapped(Noise(space), "stack:3", **known | {"library": "rllib-connector"})
    np.testing.assert_array_equal([played(ours, 1)[-1]], *batch["obs"].values())


@pytest.mark.rllib
def test_atari_has_the_size_and_the_scale_of_rllibs():
    pytest.importorskip("cv2")
    from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

    theirs = wrap_atari_for_new_api_stack(make_env("PongNoFrameskip-v4"), framestack=4)
    saved = theirs.observation_space
    ours = wrapped(make_env("PongNoFrameskip-v4"), "atari", library="rllib", saved=saved)
    assert ours.observation_space == saved
    # The no-ops and FIRE differ, so the ball and the bats may be elsewhere.
    assert (played(ours, 30)[-1] == played(theirs, 30)[-1]).mean() > 0.98


def test_sb3s_own_atari_wrapper_can_be_named():
    pytest.importorskip("cv2")
    theirs = VecFrameStack(DummyVecEnv([lambda: AtariWrapper(make_env("PongNoFrameskip-v4"))]), 4)
    texts = ("stable_baselines3.common.atari_wrappers:AtariWrapper", "stack:4")
    known = {"library": "sb3", "saved": theirs.observation_space}
    assert_same_as_vector(wrapped(make_env("PongNoFrameskip-v4"), *texts, **known), theirs)


def test_atari_gives_the_pixels_of_sb3s_wrapper():
    pytest.importorskip("cv2")
    ours = wrapped(make_env("PongNoFrameskip-v4"), "atari")
    theirs = AtariWrapper(make_env("PongNoFrameskip-v4"))
    played(ours, 30), theirs.reset(seed=0)
    theirs.unwrapped.restore_state(ours.unwrapped.clone_state())
    for _ in range(5):
        np.testing.assert_array_equal(ours.step(2)[0][-1], theirs.step(2)[0][..., 0])


@pytest.mark.parametrize(
    ("env_id", "every_frame"),
    [
        ("ALE/Pong-v5", True),
        ("ALE/Pong-v5", False),
        ("Pong-v4", True),
        ("PongNoFrameskip-v4", True),
    ],
)
def test_an_atari_action_lasts_four_frames(env_id, every_frame):
    pytest.importorskip("cv2")
    env = wrapped(make_env(env_id, every_frame=every_frame), "atari")
    env.reset(seed=0)
    numbers = [env.step(0)[-1]["episode_frame_number"] for _ in range(4)]
    assert np.diff(numbers).tolist() == [4, 4, 4]


@pytest.mark.parametrize("texts", [["fire"], ["fire", "atari"], ["atari(fire=true)"]])
def test_fire_serves_every_game_and_life_despite_sticky_actions(texts):
    pytest.importorskip("cv2")
    env = wrapped(make_env("ALE/Breakout-v5", every_frame=texts != ["fire"]), *texts)
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(500))
    for _ in range(20):
        env.reset()
        env.step(0)
        # The ball's height, which is 0 until it is served.
        assert env.unwrapped.ale.getRAM()[101]


def test_fire_is_pressed_as_by_sb3s_wrapper():
    pytest.importorskip("cv2")
    ours = wrapped(make_env("BreakoutNoFrameskip-v4"), "atari(fire=true)")
    ours.set_wrapper_attr("noop_max", 0)
    theirs = AtariWrapper(make_env("BreakoutNoFrameskip-v4"), 0, terminal_on_life_loss=False)
    np.testing.assert_array_equal(ours.reset(seed=0)[0][-1], theirs.reset(seed=0)[0][..., 0])
    np.testing.assert_array_equal(ours.unwrapped.ale.getRAM(), theirs.unwrapped.ale.getRAM())
