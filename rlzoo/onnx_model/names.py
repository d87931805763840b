"""What exporters and their users call the inputs and outputs of a policy."""

import re

# The first that matches a whole name gives its role.
_OUTPUT_ROLES = {
    r"version_number|memory_size|.*_output_shape|is_continuous_control": "_",
    r"(.*_)?(neg_?)?log_?(probs?|p|pi|pacs?)": "log_prob",
    r"(.*_)?log_?(std|sigma)s?": "log_std",
    r"(.*_)?stds?": "std",
    r"(.*_)?logits?(_\d+)?": "logits",
    r"(.*_)?prob(s|abilities)?": "probs",
    r"q(s|_?val(ue)?s?)?|action_values?": "q",
    r"(.*_)?(mus?|means?|loc)(_actions?)?": "mean",
    r"(.*_)?(values?|critic)(_.*)?|vf?(_preds?)?": "value",
    r"(?!(last|prev|previous)_)(.*_)?(actions?|act)(_out(put)?)?": "action",
}
# Words before a role's that still leave it the action's, as `latent` or `contact` do not.
_OF_THE_ACTION = re.compile(
    r"((actions?|act|policy|pi|actor|agent|model|output|out|dist|gaussian|continuous|discrete"
    r"|deterministic|masked|raw|log)_)*(mus?|means?|loc|logits?|prob(s|abilities)?)(_actions?|_\d+)?"
)
# Words that tell a state's input from its output, and nothing else.
_DIRECTIONS = {"in", "ins", "input", "out", "outs", "output", "next", "new", "prev", "initial"}


def words(name: str) -> str:
    """`hiddenState.1` and `hidden_state:0` as `hidden_state`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"[.:]\d+$", "", name))
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def output_role(name: str) -> str | None:
    matches = (role for form, role in _OUTPUT_ROLES.items() if re.fullmatch(form, words(name)))
    return next(matches, None)


def may_be_an_estimate(name: str) -> bool:
    """Whether it may be the mean or the scores of something else, as `velocity_mean` is."""
    is_statistic = output_role(name) in ("mean", "logits", "probs")
    return is_statistic and not _OF_THE_ACTION.fullmatch(words(name))


def stem(name: str) -> str:
    """What `h_in` and `h_out`, `h0` and `hn`, or `state.h` and `next_state.h` have in common."""
    kept = "_".join(word for word in words(name).split("_") if word not in _DIRECTIONS)
    return re.sub(r"^([hc])_?[0n]$", r"\1", kept)


def is_mask(name: str) -> bool:
    return words(name) in ("action_mask", "action_masks")
