"""What exporters and their users call the inputs and outputs of a policy."""

import re

from rlzoo import vocabulary
from rlzoo.vocabulary import ACTION, CRITIC, GAUSSIAN_MEAN, meaning, says, says_only

# Outputs of ML-Agents that only describe the file.
_CONSTANTS = ("version_number", "memory_size", "is_continuous_control")
_BY_LAST_WORD = {
    "log_prob": vocabulary.LOG_PROB,
    "log_std": vocabulary.LOG_STD,
    "std": vocabulary.STD,
    "logits": vocabulary.LOGITS,
    "probs": vocabulary.PROBABILITIES,
}
_VALUES, _OUTPUT = meaning("value val"), meaning("out output")
# Words beside a role's that still leave it the action's, as `latent` or `contact` do not.
_OF_THE_ACTION = (ACTION | vocabulary.ACTOR | _OUTPUT) | meaning(
    "agent model dist gaussian continuous discrete deterministic masked raw log"
)
# Words that tell a state's input from its output, and nothing else.
_DIRECTIONS = _OUTPUT | meaning("in input next new prev initial")


def output_role(name: str) -> str | None:
    """The role, as --returns spells it, that an output's name gives it."""
    words = _words(name)
    plain = "_".join(words)
    if not words:
        return None
    if plain in _CONSTANTS or plain.endswith("_output_shape"):
        return "_"
    if words[-1].isdigit() and says("_".join(words[-2:]), vocabulary.LOGITS):
        return "logits"
    for role, last_words in _BY_LAST_WORD.items():
        if words[-1] in last_words:
            return role
    if says_only(plain, meaning("q"), _VALUES) or plain in ("action_value", "action_values"):
        return "q"
    if _ends_in(words, GAUSSIAN_MEAN, before=ACTION):
        return "mean"
    if says(plain, CRITIC) or says_only(plain, vocabulary.STATE_VALUE, meaning("pred")):
        return "value"
    if _ends_in(words, ACTION, before=_OUTPUT) and words[0] not in vocabulary.PREVIOUS:
        return "action"
    return None


def may_be_an_estimate(name: str) -> bool:
    """Whether it may be the mean or the scores of something else, as `velocity_mean` is."""
    if output_role(name) not in ("mean", "logits", "probs"):
        return False
    known = _OF_THE_ACTION | GAUSSIAN_MEAN | vocabulary.LOGITS | vocabulary.PROBABILITIES
    return not all(word in known or word.isdigit() for word in _words(name))


def stem(name: str) -> str:
    """What `h_in` and `h_out`, `h0` and `hn`, or `state.h` and `next_state.h` have in common."""
    kept = "_".join(word for word in _words(name) if word not in _DIRECTIONS)
    return re.sub(r"^([hc])_?[0n]$", r"\1", kept)


def is_mask(name: str) -> bool:
    return says(name, ACTION) and says_only("_".join(_words(name)), vocabulary.MASK, ACTION)


def _words(name: str) -> tuple[str, ...]:
    """Without the number that exporters add, as in `hiddenState.1` and `hidden_state:0`."""
    return vocabulary.words(re.sub(r"[.:]\d+$", "", name))


def _ends_in(
    words: tuple[str, ...], wanted: vocabulary.Meaning, before: vocabulary.Meaning
) -> bool:
    """Whether it has this meaning as its last word, or just `before` a last word of another."""
    return words[-1] in wanted or (len(words) > 1 and words[-2] in wanted and words[-1] in before)
