"""What decides whether an option takes effect, besides the other options of its own part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlzoo.errors import RlzooError, nearest


@dataclass(frozen=True)
class Input:
    """One leaf that feeds the encoder, in the terms that options choose leaves by."""

    #: As options name it. An observation that is a single leaf goes by `obs`.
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

    inputs: Sequence[Input]
    box_action: bool
    bounded_action: bool
    discrete_action: bool
    binary_action: bool
    core: bool
    critic: bool
    #: Whether the critic has its own core and neck, and whether its own encoder too.
    critic_tower: bool
    critic_encoder: bool
    #: Whether the observation has a Sequence, and text, be they read or not.
    sequence: bool = False
    text: bool = False


def named(key: str, names: Iterable[str], candidates: Iterable[Input]) -> list[Input]:
    """The inputs that the option `key` lists, each of which must be among the candidates."""
    known, wanted = {found.name: found for found in candidates}, dict.fromkeys(names)
    for name in wanted:
        if name not in known:
            raise RlzooError(
                f"{key} names {name!r}, which is not among the leaves that it can apply to "
                f"({', '.join(known) or 'none'}).{nearest(name, known)}"
            )
    return [found for name, found in known.items() if name in wanted]


def under(name: str, inputs: Sequence[Input], key: str = "") -> list[str]:
    """The leaf of this name, or those nested in it. The option `key`, if given, must find one."""
    found = [leaf.name for leaf in inputs if f"{leaf.name}.".startswith(f"{name}.")]
    if name in found:
        return [name]
    return found if found or not key else [leaf.name for leaf in named(key, [name], inputs)]
