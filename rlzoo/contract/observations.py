"""From what environments give to the arrays that a model takes."""

from typing import Any

import numpy as np

from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError
from rlzoo.spaces.leaves import PaddedLeaf
from rlzoo.spaces.padding import padded_batch


def input_arrays(model: Model, obs: Any) -> dict[str, np.ndarray[Any, Any]]:
    """A batch of observations, as a vector environment gives it, by the names of the inputs.

    Sequences are padded and texts tokenised. A rollout buffer or an exported file takes these.

    >>> model = rlzoo.create_model("mlp", "Dict(arm=3, goal=2)")
    >>> list(input_arrays(model, {"arm": np.zeros((8, 3)), "goal": np.ones((8, 2))}))
    ['obs.arm', 'obs.goal']
    """
    require_model(model)
    arrays = {}
    for leaf in model.obs_leaves:
        try:
            value = padded_batch(leaf, obs) if isinstance(leaf, PaddedLeaf) else leaf.pick(obs)
        except (LookupError, TypeError):
            raise RlzooError(
                f"the observation has no {leaf.key('obs')}. It must be nested as the space is."
            ) from None
        arrays[leaf.key("obs")] = np.asarray(value)
    return arrays
