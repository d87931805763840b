"""Questions: what a trained policy's actions depend on, and nothing has told rlzoo.

Files, users' code and environments all put theirs in `Model.questions`. Counting goes on with
them open. Whatever acts calls `Model.require_answers`, which raises one error for them all.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlzoo.errors import RebuildError

#: The keys that have a flag of their own, each with its keyword in Python if it has one. Any other
#: key is an option, for --set.
_FLAGS = {
    "obs": "obs_space",
    "act": "act_space",
    "normalize": "normalize",
    "module": "module",
    "call": "call",
    "returns": "returns",
    "weights": None,
    "wrap": None,
}
#: What --normalize takes for a policy that was trained without, or whose caller applies them.
NO_STATISTICS = "none"
#: The start of a line that the command line leaves out of an error.
IN_PYTHON = "In Python: "


@dataclass(frozen=True)
class Question:
    #: What is unknown, such as "the activation of its hidden layers".
    about: str
    #: A flag without its dashes, such as `act` or `normalize`, or an option's key.
    key: str
    #: The library's usual value, or each of several that are equally likely.
    answers: tuple[Any, ...]
    #: Whether the layers' shapes or MACs depend on it.
    shapes: bool = False
    #: Answers that take another flag, as (key, value).
    alternatives: tuple[tuple[str, Any], ...] = ()
    #: Whether it asks for the weights of a network that should be trained, so that any answer it.
    until_loaded: bool = False

    @property
    def flags(self) -> str:
        """Each answer as it is typed."""
        answers = [*((self.key, answer) for answer in self.answers), *self.alternatives]
        return " or ".join(_as_flag(key, value) for key, value in answers)

    @property
    def sentence(self) -> str:
        """The question as a note, for commands that go on without an answer."""
        usually = ", usually" if len(self.answers) == 1 and not self.alternatives else ""
        return f"It does not say {self.about}. To run it, give that{usually}: {self.flags}"

    def under(self, prefix: str) -> "Question":
        """The same question, from a part whose options have this prefix."""
        key, *others = (
            key if key in _FLAGS else prefix + key
            for key in (self.key, *(key for key, _ in self.alternatives))
        )
        values = (value for _, value in self.alternatives)
        return replace(self, key=key, alternatives=tuple(zip(others, values, strict=True)))

    def to_dict(self) -> dict[str, str]:
        return {"about": self.about, "key": self.key, "flags": self.flags}

    def __str__(self) -> str:
        return f"{self.about}: {self.flags}"


def missing_statistics(evidence: str) -> Question:
    """The question for a policy whose observations were normalised by statistics that it lacks."""
    answers = ("FILE", NO_STATISTICS)
    return Question(f"its observation statistics ({evidence})", "normalize", answers)


def without(key: str, questions: Sequence[Question]) -> list[Question]:
    """The questions that stay open once the user has given this flag or option."""
    return [question for question in questions if question.key != key]


class UnansweredError(RebuildError):
    """A policy cannot act until these questions are answered. The message names every flag."""

    def __init__(self, name: str, questions: Sequence[Question], hints: Sequence[str] = ()) -> None:
        self.name, self.questions, self.hints = name, tuple(questions), tuple(hints)
        lines = [
            f"{name} does not say all that its actions depend on. Give what it was trained with:",
            *(f"  {question}" for question in questions),
        ]
        if keywords := _as_keywords(questions):
            lines.append(IN_PYTHON + keywords)
        super().__init__("\n".join([*lines, *hints]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.questions, self.hints)


def _as_flag(key: str, value: Any) -> str:
    if key == "wrap" and isinstance(value, list):
        return " ".join(_as_flag(key, wrapper) for wrapper in value)
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    if set(text) & set("([ "):
        text = '"' + text.replace('"', "") + '"'
    return f"--{key} {text}" if key in _FLAGS else f"--set {key}={text}"


def _as_keywords(questions: Sequence[Question]) -> str:
    keywords, options = [], []
    for question in questions:
        # Where several answers are as likely, a line that can be pasted would choose for the user.
        value = repr(question.answers[0]) if len(question.answers) == 1 else "<one of those>"
        if question.key not in _FLAGS:
            options.append(f"{question.key!r}: {value}")
        elif keyword := _FLAGS[question.key]:
            keywords.append(f"{keyword}={value}")
    if options:
        keywords.append(f"options={{{', '.join(options)}}}")
    return ", ".join(keywords).replace("'", '"')


class SamplingNote(str):
    """A note on what only sampled actions depend on. A deterministic run does not print it."""
