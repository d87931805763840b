"""Which observation keys are sets, their masks, texts and grids of codes, by the options."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.declaration import ObservationKey, Options, named, under
from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.spaces.padding import is_sequence_of_arrays, is_text, marked
from rlzoo.spaces.ragged import PRESENT, PaddedSequence, PaddedText, single

_NO_PICTURE: dict[str, Any] = {"could_be_image": False, "looks_like_image": False, "pixels": False}
_NO_NUMBERS: dict[str, Any] = {"box": False, "discrete": False}
_NO_MASK, _INVERTED = "no-mask", "not:"
_MASK_WORDS = ("mask", "valid", "present", "alive", "exist")
_DOUBTFUL_WORDS = ("pad", "invalid", "action")
_USUAL_TOKENS = {"words": 64, "bytes": 256}

DescribedKeys = dict[Leaf, ObservationKey]


def with_roles(options: Options | None, context: BuildContext, reads_masks: bool) -> BuildContext:
    """The context with the keys that feed the encoder. A set's key has the space of one element."""
    if not isinstance(options, EncoderOptions):
        pads = not isinstance(options, InputOptions)
        return context.with_encoder_keys(reads_masks, pads=pads)
    space = marked(context.obs_space, lambda leaf, _: _read_as(leaf, options))
    context = replace(context, obs_space=space).with_encoder_keys(reads_masks)
    leaves = {leaf: _padded(leaf, key) for leaf, key in context.leaves.items()}
    leaves |= _sets(options, leaves, context)
    if options.sets is True and not any(key.set_name for key in leaves.values()):
        raise UnfitSpaceError(
            f"{context.name} needs a set, such as 16x8 for 16 elements of 8 features, but the "
            f"observation is {shorten(describe(space))}."
        )
    leaves |= _codes(options, leaves)
    for key in leaves.values():
        if key.set_name:
            context.sets.setdefault(key.set_name, []).append(key.name)
    return replace(context, leaves=dict(map(_per_element, leaves.items())))


def _read_as(space: Space[Any], options: EncoderOptions) -> Space[Any]:
    if options.max_elements and isinstance(space, spaces.Sequence) and is_sequence_of_arrays(space):
        return PaddedSequence(space, options.max_elements)
    if not (options.text and is_text(space)):
        return space
    limit = _USUAL_TOKENS[options.text]
    if isinstance(space, spaces.Text):
        widest = max((len(x.encode(errors="replace")) for x in space.character_set), default=1)
        limit = max(1, space.max_length * (widest if options.text == "bytes" else 1))
    vocabulary = options.vocabulary if options.text == "words" else None
    return PaddedText(space, options.max_tokens or limit, vocabulary)


def _padded(leaf: Leaf, key: ObservationKey) -> ObservationKey:
    if not isinstance(leaf, PaddedLeaf):
        return key
    if isinstance(leaf.source, PaddedText):
        return replace(key, text=True, **_NO_NUMBERS)
    name = ".".join(map(str, leaf.origin)) or "obs"
    is_mask = leaf.path == (*leaf.origin, PRESENT)
    return _mask(key, name) if is_mask else replace(key, set_name=name, **_NO_PICTURE)


def _mask(key: ObservationKey, set_name: str, inverted: bool = False) -> ObservationKey:
    return replace(
        key, set_name=set_name, marks="padding" if inverted else "elements", **_NO_NUMBERS
    )


def _sets(options: EncoderOptions, leaves: DescribedKeys, context: BuildContext) -> DescribedKeys:
    free = {f.name: leaf for leaf, f in leaves.items() if f.axes and not (f.set_name or f.text)}
    inputs = [leaves[leaf] for leaf in free.values()]
    if isinstance(options.sets, list):
        padded = {key.set_name for key in leaves.values()}
        names = [name for name in dict.fromkeys(options.sets) if name not in padded]
    else:
        names = [name for name, leaf in free.items() if options.sets and _is_table(leaf)]
    if options.set_masks and len(options.set_masks) != len(names):
        raise RlzooError(
            f"encoder.set_masks needs one entry for each set ({', '.join(names) or 'none'}). "
            f"Write {_NO_MASK} for a set that has none."
        )
    changed: DescribedKeys = {}
    for number, name in enumerate(names):
        members = [free[member] for member in under(name, inputs, "encoder.sets")]
        if len({leaf.shape[0] for leaf in members}) > 1 or any(f in changed for f in members):
            raise RlzooError(f"the keys of the set {name} must be its own, and equally long.")
        flags = {n: leaves[leaf] for n, leaf in free.items() if _could_mask(leaf, members)}
        if options.set_masks is None:
            given = _likely_mask(name, list(flags), names)
        else:
            given = options.set_masks[number] if options.set_masks else _NO_MASK
        if given != _NO_MASK:
            [key] = named("encoder.set_masks", [given.removeprefix(_INVERTED)], flags.values())
            mask = free[key.name]
            # Arrays that share a mask describe the same elements.
            marking = _mask(key, name, given.startswith(_INVERTED))
            name = changed.setdefault(mask, marking).set_name
            members = [leaf for leaf in members if leaf is not mask]
        changed |= {f: replace(leaves[f], set_name=name, **_NO_PICTURE) for f in members}
        context.key_settings[f"the mask of set {number + 1}"] = given
    return changed


def _is_table(leaf: Leaf) -> bool:
    column_of_flags = leaf.shape[1:] == (1,) and _has(leaf.name, _MASK_WORDS)
    return len(leaf.shape) == 2 and not leaf.is_mask and not column_of_flags


def _could_mask(leaf: Leaf, members: list[Leaf]) -> bool:
    low, high = leaf.bounds
    flags = _has(leaf.name, _MASK_WORDS) or bool((low == 0).all() and (high == 1).all())
    length = members[0].shape[0]
    return flags and leaf.shape in ((length,), (length, 1)) and [leaf] != members


def _likely_mask(name: str, flags: list[str], sets: list[str]) -> str:
    """The flags that are named after the set, lie beside it, or are the only ones left."""

    def named_after(name: str) -> list[str]:
        stem = re.sub("(ie)?s$", "", name.lower())
        return [
            flag
            for flag in flags
            if re.search(rf"(?<![a-z]){re.escape(stem)}(y|s|ies)?(?![a-z])", flag.lower())
        ]

    taken = {flag for other in sets for flag in named_after(other)}
    left = [flag for flag in flags if flag not in taken and flag not in sets]
    beside = [flag for flag in left if flag.rpartition(".")[0] == name.rpartition(".")[0]]
    likely = named_after(name) or beside or left
    likely = [flag for flag in likely if _has(flag, _MASK_WORDS)] or likely
    if not likely:
        return _NO_MASK
    if len(likely) > 1 or _has(likely[0], _DOUBTFUL_WORDS) or not _has(likely[0], _MASK_WORDS):
        raise RlzooError(
            f"cannot tell whether {' or '.join(likely)} marks the elements of the set {name}. Set "
            f"encoder.set_masks={likely[0]} if it is true for real elements, {_INVERTED}"
            f"{likely[0]} if it is true for padding, or {_NO_MASK}."
        )
    return likely[0]


def _has(name: str, words: tuple[str, ...]) -> bool:
    return any(word in name.lower() for word in words)


def _codes(options: EncoderOptions, leaves: DescribedKeys) -> DescribedKeys:
    free = {f: leaf for leaf, f in leaves.items() if f.axes and not (f.set_name or f.text)}
    if isinstance(options.codes, list):
        chosen = named("encoder.codes", options.codes, free)
    elif options.codes:
        chosen = list(_integer_grids(free))
        if not chosen:
            raise RlzooError("encoder.codes finds no grid of integers. Name the keys to embed.")
    else:
        return {}
    changed = {}
    for key in chosen:
        grid = 2 <= key.axes <= 4
        changed[free[key]] = replace(
            key,
            codes=True,
            could_be_image=grid,
            looks_like_image=grid,
            pixels=False,
            **_NO_NUMBERS,
        )
    return changed


def _integer_grids(free: dict[ObservationKey, Leaf]) -> Iterator[ObservationKey]:
    return (
        f for f, leaf in free.items() if f.axes > 1 and leaf.dtype.kind in "iu" and not leaf.binary
    )


def _per_element(item: tuple[Leaf, ObservationKey]) -> tuple[Leaf, ObservationKey]:
    leaf, key = item
    if not key.set_name or key.marks:
        return item
    return Leaf(leaf.path, single(leaf.space)), replace(key, elements=leaf.shape[0])
