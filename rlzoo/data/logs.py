"""The arrays that a log holds beside its observations, under the names that libraries give them."""

import math
from collections.abc import Collection

import numpy as np

from rlzoo.contract.ports import TARGET_RETURN
from rlzoo.data.sources import NamedArrays
from rlzoo.errors import RlzooError, fold
from rlzoo.spaces.leaves import MASK

_SYNONYMS = {
    "reset": ("resets", "episode_start", "episode_starts", "is_first", "is_init", "first"),
    MASK: ("action_masks", "avail_actions", "legal_actions", "legal_actions_mask"),
    "prev_action": ("prev_actions",),
    "prev_reward": ("prev_rewards",),
}
#: What a step's own action and reward are called. The next step reads them as the previous ones.
_OWN = {"prev_action": ("action", "actions"), "prev_reward": ("reward", "rewards")}
#: Flags on the last step of an episode.
_ENDS = (
    *("episode_ends", "is_last", "terminal", "terminals", "timeouts"),
    *("terminated", "terminateds", "terminations", "truncated", "truncateds", "truncations"),
)
# SB3's replay buffer sets `dones` on an episode's last step, and CleanRL's rollouts on its first.
_START_OR_END = ("done", "dones")
_MASK_OR_END = ("mask", "masks")
#: The number of the episode that each step belongs to.
_EPISODES = ("episode", "episode_id", "episode_index")


def is_logged_beside(name: str) -> bool:
    """Whether this names something that a log holds beside its observations."""
    groups = (_SYNONYMS, *_SYNONYMS.values(), *_OWN.values(), _ENDS, _START_OR_END, _MASK_OR_END)
    known = (*(name for group in groups for name in group), "next_obs", TARGET_RETURN)
    return fold(name) in map(fold, known)


def with_input_names(
    found: NamedArrays, inputs: Collection[str], leading: tuple[int, ...], *, recurrent: bool
) -> NamedArrays:
    """Add to `found` the model inputs that it holds under another name.

    `leading` is the (N,) or (B, T) of the observations. Raises if an array could change an action
    and its name does not say what it means.
    """
    spellings = {fold(name): name for name in found if f"obs.{name}" not in inputs}

    def among(names: tuple[str, ...]) -> list[str]:
        return [spellings[fold(name)] for name in names if fold(name) in spellings]

    named = dict(found)
    for name, synonyms in _SYNONYMS.items():
        if name in inputs and (given := among((name, *synonyms))):
            named[name] = found[given[0]]
    for name, synonyms in _OWN.items():
        if name in inputs and name not in named and (given := among(synonyms)):
            named[name] = lambda read=found[given[0]]: _one_step_later(read(), len(leading) - 1)
    if recurrent and "reset" not in named:
        if ends := among(_ENDS):
            named["reset"] = lambda: _starts_after({name: found[name]() for name in ends}, leading)
        elif numbers := among(_EPISODES):
            named["reset"] = lambda: _starts_of(numbers[0], found[numbers[0]](), leading)
        elif unclear := among(_START_OR_END):
            raise RlzooError(
                f"the data's {unclear[0]} decides where the hidden state is reset, but libraries "
                "disagree on which step it marks. Rename it to reset if it marks the first step "
                "of an episode, as in CleanRL, or to episode_ends if it marks the last, as in SB3."
            )
    unread = (MASK in inputs and MASK not in named) or (recurrent and "reset" not in named)
    if unread and (unclear := among(_MASK_OR_END)):
        raise RlzooError(
            f"the data's {unclear[0]} may hold the legal actions, or mark where episodes go on. "
            f"Give the former as {MASK}, and the first step of each episode as reset."
        )
    return named


def _one_step_later(values: np.ndarray, time_axis: int) -> np.ndarray:
    """The first step keeps its value. It starts an episode, so the model does not read it."""
    if values.ndim <= time_axis:
        return values
    steps = np.arange(values.shape[time_axis])
    return values.take(np.maximum(steps - 1, 0), time_axis)


def _starts_after(ends: dict[str, np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
    ended = np.any([_by_step(name, flags, leading) for name, flags in ends.items()], axis=0)
    return _one_step_later(ended, len(leading) - 1)


def _starts_of(name: str, episodes: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    episodes = _by_step(name, episodes, leading)
    return np.asarray(episodes != _one_step_later(episodes, len(leading) - 1))


def _by_step(name: str, values: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    if values.size != math.prod(leading):
        raise RlzooError(f"{name} has shape {values.shape}, but the observations {leading}.")
    return values.reshape(leading)
