"""How an option is declared: its help, when it takes effect, and what it changes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from rlzoo.errors import RlzooError, nearest


@dataclass(frozen=True)
class ObservationKey:
    """One array of the observation that feeds the encoder, described as options need it."""

    #: As options name it. An observation that is a single array goes by `obs`.
    name: str
    axes: int
    box: bool
    discrete: bool
    could_be_image: bool
    looks_like_image: bool
    #: Whether it could be an image and is bounded 0..255.
    pixels: bool
    shape: tuple[int, ...] = ()
    #: The set that it is a part or the mask of, and the most elements that this has.
    set_name: str = ""
    elements: int = 0
    #: For a set's mask: whether it is true for the `elements` or for the `padding`.
    marks: str = ""
    text: bool = False
    codes: bool = False

    @property
    def has_own_stream(self) -> bool:
        """Whether every kind of encoder reads it in the same way."""
        return bool(self.set_name or self.text or self.codes)


@dataclass(frozen=True)
class Scope:
    """The spaces, and which other parts the model has."""

    inputs: Sequence[ObservationKey]
    box_action: bool
    bounded_action: bool
    discrete_action: bool
    binary_action: bool
    core: bool
    critic: bool
    #: Whether the critic has its own core and neck, and whether its own encoder too.
    critic_tower: bool
    critic_encoder: bool
    #: Whether the observation has a Sequence, and whether text, even if nothing reads them.
    sequence: bool = False
    text: bool = False


def named(
    key: str, names: Iterable[str], candidates: Iterable[ObservationKey]
) -> list[ObservationKey]:
    """The observation keys that the option `key` lists. Each must be among the candidates."""
    known, wanted = {found.name: found for found in candidates}, dict.fromkeys(names)
    for name in wanted:
        if name not in known:
            raise RlzooError(
                f"{key} names {name!r}, which is not among the keys that it can apply to "
                f"({', '.join(known) or 'none'}).{nearest(name, known)}"
            )
    return [found for name, found in known.items() if name in wanted]


def under(name: str, inputs: Sequence[ObservationKey], key: str = "") -> list[str]:
    """The observation key `name`, or those nested in it. With an option's `key`, one must exist."""
    found = [each.name for each in inputs if f"{each.name}.".startswith(f"{name}.")]
    if name in found:
        return [name]
    return found if found or not key else [each.name for each in named(key, [name], inputs)]


#: What an option changes, which tells whether two models act alike on the same weights.
#:   outputs   what those weights compute, so the two values must be equal
#:   per_key   the same, but with several spellings, so the result for each key is compared
#:   tensors   the state dict's names or shapes and nothing else, so comparing those is enough
#:   training  only the starting weights, a loss, or the default exploration
#:   unknown   it goes to a user's code, so only running the two models can tell
Change = Literal["outputs", "per_key", "tensors", "training", "unknown"]


@dataclass(frozen=True)
class Need:
    """What a model must have for an option to take effect: in words, and as a test."""

    text: str
    #: Called with the option's own group.
    met: Callable[[Any, Scope], object]


ALWAYS = Need("", lambda options, scope: True)


@dataclass(frozen=True)
class Effect:
    needs: Need = ALWAYS
    changes: Change = "outputs"


@dataclass(frozen=True)
class Widens:
    """In an option's type: its numbers are widths, which `fit` scales together."""

    #: For a factor on widths: the options of its group that it multiplies. Each is a list of
    #: widths, or of rows that start with one.
    multiplies: tuple[str, ...] = ()


def option(
    default: Any,
    meaning: str,
    *,
    needs: Need = ALWAYS,
    changes: Change = "outputs",
    **bounds: Any,
) -> Any:
    field = Field(default, description=meaning, **bounds)
    field.metadata.append(Effect(needs, changes))
    return field


class Options(BaseModel):
    """The options of one part."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def inherits(cls, key: str) -> bool:
        """Whether a value set for another kind of this part carries over to this kind."""
        return key in cls.model_fields

    @classmethod
    def widens(cls, key: str) -> Widens | None:
        """The mark of a width, however deep in the option's type it lies."""
        field = cls.model_fields.get(key)
        parts = [] if field is None else [field.annotation, *field.metadata]
        for part in parts:
            if isinstance(part, Widens):
                return part
            parts += get_args(part)
        return None

    @classmethod
    def effect(cls, key: str) -> Effect:
        if key not in cls.model_fields:
            return Effect(changes="unknown")
        return next(item for item in cls.model_fields[key].metadata if isinstance(item, Effect))


class ModelOptions(Options):
    """The options without a dot, which belong to a model as a whole."""

    def reads_masks(self) -> bool:
        """Whether the observation key action_mask feeds the encoder."""
        return False
