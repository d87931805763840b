"""Finding a network's state dict among the tensors of a training checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rlzoo.checkpoints.counting import statistics
from rlzoo.contract.groups import lies_in
from rlzoo.errors import RlzooError, nearest, shorten
from rlzoo.text import some_of
from rlzoo.torch_tools.targets import target_networks
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import COPY, NETWORK, STORED, last_part, says, without_wrappers, words

_SHOWN = 6


class MisfitError(RlzooError):
    """No tensors of the file have the network's names and shapes."""


@dataclass(frozen=True)
class _Match:
    """The tensors under `key` in the file are those of `part` of the network, or of all of it."""

    key: str
    part: str
    tensors: Tensors


class FoundWeights(NamedTuple):
    #: By the network's names.
    tensors: Tensors
    #: A sentence on where in the file they were.
    note: str
    #: The keys of those places.
    places: list[str]


def find_whole(
    saved: Tensors, own: Tensors, path: Path, key: str, name: str, *, is_object: bool
) -> FoundWeights:
    """The tensors that fit exactly. Only a plain object's networks may be saved one by one."""
    groups = _groups(saved, key, path)
    whole = _fits(groups, own, "", exact=True)
    fits = [_choose(whole, path)] if whole else _by_parts(groups, own, path, exact=True)
    if fits and not whole:
        fits += _loose(groups, own, fits)
    covered = sum(len(fit.tensors) for fit in fits) == len(own)
    if not fits or not (covered or key or is_object):
        raise MisfitError(_mismatch(groups, own, path, name, is_object))
    loaded = _with_shared(fits, own)
    untouched = [name for name in own if name not in loaded]
    return FoundWeights(loaded, _note(fits, path, untouched), [fit.key for fit in fits])


def find_similar(saved: Tensors, own: Tensors, path: Path, key: str) -> Tensors:
    """Those of the place in the file that has most of the network's names, whatever the shapes."""
    groups = _groups(saved, key, path)
    whole = _fits(groups, own, "", exact=True) or _fits(groups, own, "", exact=False)
    if whole:
        return _choose(whole, path).tensors
    names = _bare(own)
    places = [
        _Match(place, "", {names.get(bare, n): group[n] for bare, n in _bare(group).items()})
        for place, group in groups.items()
    ]
    shared = {place.key: len(place.tensors.keys() & own.keys()) for place in places}
    most = max(shared.values())
    try:
        parts = _with_shared(_by_parts(groups, own, path, exact=False), own)
    except RlzooError:
        if not most:
            raise
        parts = {}
    if len(parts) > most or not most:
        return parts
    return _choose([place for place in places if shared[place.key] == most], path).tensors


def shares_names(saved: Tensors, own: Tensors) -> bool:
    """Whether any of the file's tensors is named as one of the network's, or of its parts'."""
    ends = tuple(f".{name.partition('.')[2] if name.count('.') > 2 else name}" for name in own)
    return any(f".{name}".endswith(ends) for name in _bare(saved))


def _with_shared(fits: list[_Match], own: Tensors) -> Tensors:
    """A tensor that two parts share is loaded through either name."""
    loaded = {name: tensor for fit in fits for name, tensor in fit.tensors.items()}
    by_identity = {_identity(own[name]): tensor for name, tensor in loaded.items()}
    return {
        n: by_identity[_identity(t)] for n, t in own.items() if _identity(t) in by_identity
    } | loaded


def _identity(tensor: Tensor) -> object:
    return (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())


def _groups(saved: Tensors, key: str, path: Path) -> dict[str, Tensors]:
    """For each place in the file at or below `key`, its tensors by their names from there."""
    groups: dict[str, Tensors] = {}
    for name, tensor in saved.items():
        parts = name.split(".")
        for cut in range(len(parts)):
            groups.setdefault(".".join(parts[:cut]), {})[".".join(parts[cut:])] = tensor
    if key and key not in groups:
        tops = [name for name in groups if name and "." not in name]
        has = f"It has {shorten(', '.join(tops), 200)}." if tops else "Leave the key out."
        raise RlzooError(
            f"{path} has no tensors under {shorten(key)!r}.{nearest(key, groups)} {has}"
        )
    return {k: group for k, group in groups.items() if not key or lies_in(k, (key,))}


def _bare(tensors: Tensors) -> dict[str, str]:
    """Names without their wrappers -> the names as they are."""
    bare = {without_wrappers(name): name for name in tensors}
    return bare if len(bare) == len(tensors) else {name: name for name in tensors}


def _fits(groups: dict[str, Tensors], own: Tensors, part: str, exact: bool) -> list[_Match]:
    start = f"{part}." if part else ""
    wanted = {name.removeprefix(start): t for name, t in own.items() if name.startswith(start)}
    names, fits = _bare(wanted), []
    for key, group in groups.items():
        if len(group) == len(wanted) and (theirs := _bare(group)).keys() == names.keys():
            tensors = {start + names[name]: group[theirs[name]] for name in names}
            if not exact or all(
                tensor.shape == own[name].shape for name, tensor in tensors.items()
            ):
                fits.append(_Match(key, part, tensors))
    return fits


def _choose(fits: list[_Match], path: Path) -> _Match:
    placed = {f"{fit.key}.{n}".lstrip("."): x for fit in fits for n, x in fit.tensors.items()}
    targets = tuple(f"{target}." for target in target_networks(placed))
    first, *others = [fit for fit in fits if not f"{fit.key}.".startswith(targets)] or fits
    pairs = ((t, other.tensors.get(n, t)) for other in others for n, t in first.tensors.items())
    if all(torch.equal(*pair) for pair in pairs):
        return first
    shown = dict.fromkeys(without_wrappers(f"{fit.key}.").rstrip(".") or fit.key for fit in fits)
    raise RlzooError(
        f"{path} has several sets of weights that fit, and they differ: "
        f"{shorten(', '.join(shown), 200)}. Choose one, as in --weights {path}:{first.key}"
    )


def _loose(groups: dict[str, Tensors], own: Tensors, fits: list[_Match]) -> list[_Match]:
    """The network's tensors that belong to no part, such as a log-std, from beside the parts."""
    place = fits[0].key.rpartition(".")[0]
    beside = groups.get(place, {})
    return [
        _Match(f"{place}.{name}".lstrip("."), name, {name: beside[name]})
        for name, tensor in own.items()
        if "." not in name and name in beside and beside[name].shape == tensor.shape
    ]


def _by_parts(groups: dict[str, Tensors], own: Tensors, path: Path, exact: bool) -> list[_Match]:
    """A file with some of the network's parts, each whole. Empty if any of it does not fit."""
    parts = list(dict.fromkeys(name.partition(".")[0] for name in own if "." in name))
    top = min(groups, key=len)
    fitting = {part: _fits(groups, own, part, exact) for part in parts}
    chosen = [
        _choose(named, path)
        for part, fits in fitting.items()
        if (named := [fit for fit in fits if _is_key_of(fit.key, part)])
    ]
    if not chosen:
        targets = target_networks(own)
        online = [fits for part, fits in fitting.items() if fits and part not in targets]
        if len(online) > 1:
            online = [fits for fits in online if _mentions(f"{path.stem} {top}", fits[0].part)]
            if len(online) != 1:
                raise RlzooError(
                    f"{path} fits several parts of the network, and names none. Put the part's "
                    f"name into the file's, as in {path.stem}_{parts[0]}{path.suffix}."
                )
        chosen = [_choose(online[0], path)] if online else []
    taken = {id(tensor) for fit in chosen for tensor in fit.tensors.values()}
    for fit in chosen:
        # What else stands beside a part must be a loose value or a copy, or it is another network.
        beside = groups.get(fit.key.rpartition(".")[0], {}) if fit.key != top else {}
        others = [n for n, t in beside.items() if id(t) not in taken and "." in n]
        if any(not says(n, COPY | {"ema"}) for n in {*others} - {*statistics(beside)}):
            return []
    # PPO's `policy_old` is what acts, and holds the same weights between updates.
    for fit in list(chosen):
        olds = (f"{fit.part}_old", f"old_{fit.part}")
        free = [old for old in olds if all(old != other.part for other in chosen)]
        chosen += [same for old in free for same in fitting.get(old, []) if same.key == fit.key]
    return chosen


def _subject(name: str) -> list[str]:
    """Its words, without those that only say that it is a saved network."""
    return sorted(word for word in words(name) if word not in NETWORK | STORED)


def _is_key_of(key: str, part: str) -> bool:
    """Whether a key such as `agent.actor_state_dict` ends with the part's name."""
    name = last_part(without_wrappers(f"{key}.").rstrip("."))
    return name == part or (bool(_subject(part)) and _subject(name) == _subject(part))


def _mentions(text: str, part: str) -> bool:
    return bool(_subject(part)) and set(_subject(part)) <= set(_subject(text))


def _note(fits: list[_Match], path: Path, untouched: list[str]) -> str:
    def place(fit: _Match) -> str:
        return f"{path.name}:{fit.key}" if fit.key else path.name

    if not fits[0].part:
        return f"The weights are from {place(fits[0])}."
    note = f"Weights were loaded for {', '.join(f'{f.part} (from {place(f)})' for f in fits)}."
    left = dict.fromkeys(name.partition(".")[0] for name in untouched)
    return f"{note} These stay untrained: {', '.join(left)}." if left else note


def _mismatch(
    groups: dict[str, Tensors], own: Tensors, path: Path, name: str, by_parts: bool
) -> str:
    """How the place in the file that is most like the network, or like a part of it, differs."""
    targets = [own]
    for part in dict.fromkeys(n.partition(".")[0] for n in own if by_parts and "." in n):
        targets.append({n.partition(".")[2]: t for n, t in own.items() if n.startswith(f"{part}.")})
    sides = [{bare: each[n] for bare, n in _bare(each).items()} for each in targets]
    places = {
        k: {bare: group[n] for bare, n in _bare(group).items()} for k, group in groups.items()
    }
    # On a tie the whole network wins, which comes first.
    key, wanted = max(
        ((key, side) for side in sides for key in places),
        key=lambda pair: len(places[pair[0]].keys() & pair[1].keys()),
    )
    saved = places[key]
    shapes = [
        f"{n} is {list(saved[n].shape)} in the file and {list(t.shape)} in the network"
        for n, t in wanted.items()
        if n in saved and saved[n].shape != t.shape
    ]
    lists = {
        "Shapes differ": shapes,
        "Missing from the file": [n for n in wanted if n not in saved],
        "Only in the file": [shorten(n) for n in saved if n not in wanted],
    }
    lines = [
        f"{path}{':' if key else ''}{shorten(key)} does not fit {name}, so nothing was loaded."
    ]
    for title, items in lists.items():
        lines += [f"{title}: {some_of(items, _SHOWN)}."] if items else []
    lines.append("Check the spaces and --set, or name a place in it: --weights FILE:KEY")
    return "\n".join([*lines, "To copy what fits and grow the rest, add --partial."])
