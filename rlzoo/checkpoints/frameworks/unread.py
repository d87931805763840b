"""Libraries whose checkpoints rlzoo can name, but not read."""

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.errors import RlzooError


def _is_stable_baselines(contents: Contents) -> bool:
    """A zip, or in older versions a pickled pair of the settings and the arrays."""
    if {"data", "parameters"} <= set(contents.members):
        return True
    tree = contents.tree
    is_pair = isinstance(tree, list) and len(tree) == 2 and isinstance(tree[0], dict)
    return is_pair and {"policy", "observation_space", "action_space"} <= tree[0].keys()


def _refuse(contents: Contents, flags: LoadFlags) -> Checkpoint:
    raise RlzooError(
        "it is from stable-baselines, the TensorFlow 1 library before Stable-Baselines3, and rlzoo "
        "does not read those. Export its policy to ONNX, as with tf2onnx."
    )


STABLE_BASELINES = Framework("stable-baselines", _is_stable_baselines, _refuse)
