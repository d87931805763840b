"""Whether an SB3 agent saw normalised observations, as far as its archive's last two show.

`_last_obs` is what the policy saw last. `_last_original_obs` depends on the algorithm:

                under VecNormalize              without it
    on-policy   the run's first one, raw        None
    off-policy  the same observation, raw       the one before
"""

from typing import Any, Literal, get_args

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.pickled_values import as_array
from rlzoo.checkpoints.pickles import as_dict
from rlzoo.spaces.leaves import leaves_of

Normalised = Literal["no", "unknown", "likely", "yes"]
Array = np.ndarray[Any, Any]

_DEFAULT_CLIP = 10


def were_normalised(seen: Any, original: Any, space: Space[Any], off_policy: bool) -> Normalised:
    """`seen` and `original` are those two entries, as `read_pickle` returns them."""
    if original is None:
        return "unknown" if seen is None else "no"
    verdicts: list[Normalised] = ["no"]
    for leaf in leaves_of(space):
        if not isinstance(leaf.space, spaces.Box):
            continue
        if seen is None:
            # Loading an agent with a new environment clears it.
            return "unknown" if off_policy else "yes"
        pair = (as_array(as_dict(x)[leaf.path[0]] if leaf.path else x) for x in (seen, original))
        verdicts.append(_judge(next(pair), next(pair), leaf.space, off_policy))
    return max(verdicts, key=get_args(Normalised).index)


def _judge(seen: Array, original: Array, box: spaces.Box, off_policy: bool) -> Normalised:
    same_form = (seen.shape, seen.dtype) == (original.shape, original.dtype)
    # What VecNormalize has changed is float32, unless a wrapper around it stacked the frames.
    if seen.dtype.kind != "f" or (same_form and seen.dtype != np.float32):
        return "no"
    if np.array_equal(seen, original):
        return "no"
    if not off_policy or not same_form:
        return "yes"
    # What is left to tell is whether these are one observation in two units, or two in a row.
    inside = [((box.low <= x) & (x <= box.high)).all() for x in (seen, original)]
    if (inside[1] and not inside[0]) or _is_rescaled(seen, original):
        return "yes"
    size, original_size = np.abs(seen).max(), np.abs(original).max()
    other_units = not size / 10 < original_size < size * 10
    return "likely" if 0.5 < size <= _DEFAULT_CLIP and other_units else "unknown"


def _is_rescaled(seen: Array, original: Array) -> bool:
    """Whether each feature has one shift and scale in all environments. Any two would fit one."""
    if len(np.unique(original, axis=0)) < 3:
        return False
    centred, raw = (x - x.mean(0, np.float64) for x in (seen, original))
    scale = np.divide(centred.std(0), raw.std(0), np.ones(raw.shape[1:]), where=raw.std(0) > 0)
    fits = (np.abs(centred - raw * scale) <= 1e-4 * centred.std(0)).all()
    return bool(fits) and not np.allclose(scale, 1, atol=0.01)
