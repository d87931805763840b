"""The head of a network whose file does not say what its outputs mean."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rlzoo.checkpoints.answers import Answers, box_text, has_other_bounds, is_bounded
from rlzoo.checkpoints.policy.layers import SavedLayer
from rlzoo.checkpoints.policy.network import Network, SavedTower
from rlzoo.errors import RebuildError
from rlzoo.questions import Question, SamplingNote
from rlzoo.spaces.leaves import size_of

MEAN_ACTIVATION = "head.mean_activation"
_SOFTMAX = ("softmax", "logsoftmax")
#: These leave the largest output the largest.
_KEEP_ORDER = (None, "none", "tanh", "sigmoid", *_SOFTMAX)


def with_unknown_outputs(
    actor: Sequence[SavedLayer],
    answers: Answers,
    *,
    last: str | None = None,
    scores: str = "q",
    std: Tensor | None = None,
    doubled: bool = False,
    is_whole: bool = False,
) -> Network:
    """The network, after asking for the action space and for what follows its last layer.

    Args:
        actor: Its layers.
        answers: What the user has said.
        last: The activation of the last layer, if the file says it.
        scores: The head for discrete actions, "q" or "stochastic". Both take the largest output.
        std: A free log-std.
        doubled: Whether the last layer is known to give means and then log-stds.
        is_whole: Whether the file holds the whole computation, so that no code scales a tanh.
    """
    outputs = SavedTower.of(actor).last.outputs
    has_std = std is not None or doubled
    if answers.act is not None:
        is_box = has_std or isinstance(answers.act, spaces.Box)
    else:
        is_box = has_std or outputs == 1 or last == "tanh"
    if is_box:
        given = answers.act is not None and 2 * size_of(answers.act) == outputs
        doubled = doubled or (given and std is None)
        return _continuous(actor, answers, last, std, doubled, is_whole)
    if answers.act is None and last not in _SOFTMAX:
        _ask_for_either(outputs, answers, last)
    return _discrete(actor, answers, last, scores)


def _ask_for_either(outputs: int, answers: Answers, last: str | None) -> None:
    about = "its actions, with the bounds of continuous ones"
    halved = (("act", box_text(outputs // 2)),) if outputs % 2 == 0 else ()
    if halved:
        about += f" (its {outputs} outputs may also be means and then stds)"
    spaces = (f"discrete:{outputs}", box_text(outputs))
    answers.ask(Question(about, "act", spaces, alternatives=halved))
    if last is None and MEAN_ACTIVATION not in answers.options:
        about = "what follows its last layer, if its actions are continuous"
        answers.ask(Question(about, MEAN_ACTIVATION, ("tanh", "none")))


def _discrete(
    actor: Sequence[SavedLayer], answers: Answers, last: str | None, scores: str
) -> Network:
    outputs = SavedTower.of(actor).last.outputs
    last = answers.options.pop(MEAN_ACTIVATION, last)
    if last not in _KEEP_ORDER and answers.act is not None:
        raise RebuildError(f"its outputs pass through {last}, and so are no logits or Q-values")
    if isinstance(answers.act, spaces.MultiBinary) and size_of(answers.act) == outputs:
        return Network(actor, answers.act)
    kind = "stochastic" if last in _SOFTMAX else scores
    if answers.act is not None and last not in _SOFTMAX:
        read, other = ("Q-values", "stochastic") if kind == "q" else ("logits", "q")
        answers.assume(
            "head.kind",
            SamplingNote(
                f"Its action is the largest output. Only to sample or explore, the outputs are "
                f"read as {read}; --set head.kind={other} overrides."
            ),
        )
    return Network(actor, answers.discrete(outputs), options={"head.kind": kind})


def _continuous(
    actor: Sequence[SavedLayer],
    answers: Answers,
    last: str | None,
    std: Tensor | None,
    doubled: bool,
    is_whole: bool,
) -> Network:
    size = SavedTower.of(actor).last.outputs // (2 if doubled else 1)
    if answers.act is None and is_whole and last == "tanh":
        space: Any = spaces.Box(-1, 1, (size,))
    else:
        is_raw = answers.options.get(MEAN_ACTIVATION, last) == "none" and size > 1
        space = answers.box(size, needs_bounds=not is_raw)
    kind = answers.options.pop("head.kind", None)
    about = "what follows its last layer"
    stated = "tanh" if kind == "squashed" else last
    last = str(answers.setting(MEAN_ACTIVATION, about, "tanh", "none", found=stated)).lower()
    rescale = answers.options.pop("head.rescale", True if kind == "squashed" else None)
    is_scaled = "head.mean_scale" in answers.options
    if rescale is None and last == "tanh" and has_other_bounds(space) and not is_scaled:
        about = "whether the -1..1 of a tanh is mapped onto the action's bounds"
        answers.ask(Question(about, "head.rescale", (False, True)))
    options: dict[str, Any] = {MEAN_ACTIVATION: last, "head.rescale": rescale or False}
    if std is None and not doubled:
        return Network(actor, space, options=options | {"head.kind": kind or "deterministic"})
    # A std from the last layer and a tanh onto the bounds are how SAC acts.
    spans_bounds = is_bounded(space) and (rescale or not has_other_bounds(space))
    is_sac = doubled and last == "tanh" and spans_bounds and not is_scaled
    if (kind := kind or ("squashed" if is_sac else "stochastic")) == "squashed":
        options = {"head.log_std_min": -20.0, "head.log_std_max": 2.0}
    answers.assume(
        "head.std_form",
        SamplingNote(
            "Its deterministic action needs no std. Only to sample, the stds are read as log-stds; "
            "--set head.std_form=softplus or plain overrides."
        ),
    )
    return Network(actor, space, std=std, options=options | {"head.kind": kind})
