"""The frameworks that rlzoo knows."""

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.named_tensors import named_buffers
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.frameworks import cleanrl, onnx_files, sample_factory, zoo
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.rl_games import networks as rl_games
from rlzoo.checkpoints.frameworks.rllib import folders as rllib
from rlzoo.checkpoints.frameworks.rsl_rl import runs as rsl_rl
from rlzoo.checkpoints.frameworks.sb3 import files as sb3
from rlzoo.checkpoints.frameworks.skrl import agents as skrl
from rlzoo.checkpoints.frameworks.tianshou import policies as tianshou
from rlzoo.checkpoints.frameworks.torchscript import exports as torchscript
from rlzoo.errors import RlzooError

#: The first that recognises a file reads it.
FRAMEWORKS = (
    zoo.FRAMEWORK,
    onnx_files.FRAMEWORK,
    torchscript.FRAMEWORK,
    sb3.FRAMEWORK,
    rllib.FRAMEWORK,
    rsl_rl.FRAMEWORK,
    rl_games.FRAMEWORK,
    sample_factory.FRAMEWORK,
    tianshou.FRAMEWORK,
    skrl.FRAMEWORK,
    cleanrl.FRAMEWORK,
)


def _list_tensors(contents: Contents, flags: LoadFlags) -> Checkpoint:
    if not (tensors := contents.stored_tensors):
        raise RlzooError("it holds no state dict.")
    count = count_saved(tensors, buffers=named_buffers(contents.tree))
    reason = "it is a bare state dict, which names no spaces, layers or activations"
    return Checkpoint(contents.path, contents.container, tensors, *count, rebuild_error=reason)


#: For the tensors of any other code, which can be listed, counted and given as --weights.
BARE = Framework(
    "a bare state dict", lambda found: found.tree is not None, _list_tensors, ("module",)
)


def framework_of(contents: Contents) -> Framework | None:
    return next((found for found in (*FRAMEWORKS, BARE) if found.recognises(contents)), None)
