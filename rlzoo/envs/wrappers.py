"""Parsing what `--wrap` takes, and applying it to an environment."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from rlzoo import limits
from rlzoo.catalog.options.values import literal, parse_expression
from rlzoo.catalog.references import is_reference
from rlzoo.custom.importing.reference import import_object
from rlzoo.envs import atari, features
from rlzoo.envs.adapters import Env, as_env, failing_as
from rlzoo.envs.stacking import FrameConvention, stacked
from rlzoo.errors import RlzooError, fold, nearest, shorten
from rlzoo.spaces.describe import describe

_CALL = re.compile(r"(?s)(.+\.(?:py|ipynb):[\w.]+|[^(]+?)\s*(\(.*\))?")
_COUNTED = re.compile(r"(?i)^(stack|history|repeat):(?=[-\d])(.*)")
_FORMS = (
    "Use atari, fire, stack:N, image, time, history:N, repeat:N, a class of gymnasium.wrappers "
    'such as "ResizeObservation(shape=[64,64])", or file.py:NAME.'
)


@dataclass(frozen=True)
class ShortWrappers:
    """The wrappers that have a short name, each as the method of that name."""

    convention: FrameConvention
    #: Whether `atari` presses FIRE unless it is told not to.
    fires: bool = False
    #: How frames were stacked, and the flag that would pad them otherwise.
    notes: list[str] = field(default_factory=list)

    def atari(
        self,
        env: Env,
        size: int | None = None,
        frames: int = 4,
        padding: str | None = None,
        fire: bool | None = None,
    ) -> Env:
        size = self.convention.atari_size if size is None else size
        fire = self.fires and atari.can_fire(env) if fire is None else fire
        convention = self._padded(padding, "atari(", frames)
        return atari.prepared(env, convention, size, frames, fire)

    def fire(self, env: Env) -> Env:
        return atari.Fire(env)

    def stack(self, env: Env, frames: int, padding: str | None = None) -> Env:
        return stacked(env, frames, self._padded(padding, f"stack({frames}, ", frames))

    def image(self, env: Env) -> Env:
        space = env.observation_space
        if not isinstance(space, spaces.Dict) or "image" not in space.spaces:
            raise RlzooError(
                f"it needs a Dict with the key 'image', not {shorten(describe(space))}."
            )
        return TransformObservation(env, lambda obs: obs["image"], space["image"])

    time = staticmethod(features.RemainingTime)
    history = staticmethod(features.History)
    repeat = staticmethod(features.ActionRepeat)

    def _padded(self, padding: str | None, call: str, frames: int) -> FrameConvention:
        convention = self.convention.padded(padding)
        if padding is None and frames != 1:
            other = "reset" if convention.padding == "zero" else "zero"
            self.notes.append(
                f'Frames are stacked {convention}. --wrap "{call}padding={other})" overrides.'
            )
        return convention


_SHORT = ("atari", "fire", "stack", "image", "time", "history", "repeat")


@dataclass(frozen=True)
class WrapperSpec:
    """The name and the arguments of one `--wrap`."""

    text: str
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str) -> "WrapperSpec":
        """`NAME`, `NAME(1, key=value)` or `stack:N`. Nothing is evaluated."""
        limits.within(len(text), limits.OPTION_TEXT, "the length of a wrapper's text")
        found = _CALL.fullmatch(_COUNTED.sub(r"\1(\2)", text.strip()))
        try:
            call = parse_expression(f"f{found[2] or '()'}" if found else "")
            if not found or not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
                raise ValueError
            args = [literal(node) for node in call.args]
            kwargs = {str(keyword.arg): literal(keyword.value) for keyword in call.keywords}
        except (ValueError, RecursionError):
            raise RlzooError(
                f"cannot read --wrap {shorten(text)!r}: its arguments must be numbers, words or "
                f"lists, in one pair of brackets.\n{_FORMS}"
            ) from None
        return cls(text, _known(found[1]), args, kwargs)

    @property
    def follows_convention(self) -> bool:
        return self.name in ("atari", "stack")

    def apply(self, env: Env, short: ShortWrappers) -> Env:
        args, kwargs = self.args, self.kwargs
        if is_reference(self.name):
            make = import_object(self.name)
        elif self.name in _SHORT:
            make = getattr(short, self.name)
        else:
            make = getattr(gymnasium.wrappers, self.name)
            args = [_for_gymnasium(value) for value in args]
            kwargs = {key: _for_gymnasium(value) for key, value in kwargs.items()}
            if self.name in ("RescaleAction", "RescaleObservation"):
                # Those two take their bounds only as numbers or arrays.
                args = [_as_bound(value) for value in args]
                kwargs = {key: _as_bound(value) for key, value in kwargs.items()}
        try:
            with failing_as("wrap"):
                _require_arguments(make, args, kwargs)
                wrapped = make(env, *args, **kwargs)
        except RlzooError as error:
            cause = str(error).removeprefix("cannot wrap: ")
            if cause == "AssertionError":
                cause = f"it refuses these arguments, or {describe(env.observation_space)}."
            elif "Disable frame-skipping" in cause:
                cause += "\n--env-arg frameskip=1 does that."
            raise RlzooError(f"cannot apply --wrap {shorten(self.text)}: {cause}") from error
        return as_env(self.name, wrapped) if is_reference(self.name) else wrapped


def _known(name: str) -> str:
    """The wrapper's name as its class or method spells it. Raises if there is no such wrapper."""
    name = re.sub(r"^(gym(nasium)?\.)?wrappers\.", "", name)
    classes = [other for other in gymnasium.wrappers.__all__ if other != "vector"]
    known = {fold(other): other for other in (*_SHORT, *classes)}
    if is_reference(name) and not fold(name).startswith("stack:"):
        return name
    if fold(name) not in known:
        raise RlzooError(
            f"unknown wrapper {shorten(name)!r}.{nearest(name, known.values())}\n{_FORMS}"
        )
    return known[fold(name)]


def _require_arguments(make: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    signature = inspect.signature(make)
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError as error:
        taken = ", ".join(list(signature.parameters)[1:]) or "no arguments"
        raise RlzooError(f"{error}. It takes {taken}.") from None


def _as_bound(value: Any) -> Any:
    is_numbers = isinstance(value, tuple) and all(isinstance(x, int | float) for x in value)
    return np.array(value, np.float32) if is_numbers else value


def _for_gymnasium(value: Any) -> Any:
    """Gymnasium's wrappers need tuples for lists, and NumPy's types in place of their names."""
    if isinstance(value, str) and re.fullmatch(r"(u?int|float)(8|16|32|64)", value):
        return np.dtype(value).type
    return tuple(value) if isinstance(value, list) else value
