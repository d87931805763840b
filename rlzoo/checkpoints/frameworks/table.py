"""The frameworks that rlzoo knows."""

from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks import (
    cleanrl,
    ml_agents,
    onnx_files,
    sample_factory,
    spinning_up,
    tdmpc2,
    unread,
    zoo,
)
from rlzoo.checkpoints.frameworks.bare import chains
from rlzoo.checkpoints.frameworks.c_files import C_FILE
from rlzoo.checkpoints.frameworks.d3rlpy import algorithms as d3rlpy
from rlzoo.checkpoints.frameworks.flax import brax
from rlzoo.checkpoints.frameworks.flax import scripts as flax
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.keras import files as keras
from rlzoo.checkpoints.frameworks.lerobot import policies as lerobot
from rlzoo.checkpoints.frameworks.rl_games import networks as rl_games
from rlzoo.checkpoints.frameworks.rllib import folders as rllib
from rlzoo.checkpoints.frameworks.rsl_rl import runs as rsl_rl
from rlzoo.checkpoints.frameworks.sb3 import files as sb3
from rlzoo.checkpoints.frameworks.sb3 import lone_weights as sb3_weights
from rlzoo.checkpoints.frameworks.skrl import agents as skrl
from rlzoo.checkpoints.frameworks.tianshou import policies as tianshou
from rlzoo.checkpoints.frameworks.torchscript import exports as torchscript

#: The first that recognises a file reads it.
FRAMEWORKS = (
    zoo.FRAMEWORK,
    onnx_files.FRAMEWORK,
    torchscript.FRAMEWORK,
    sb3.FRAMEWORK,
    sb3.SBX,
    rllib.FRAMEWORK,
    lerobot.FRAMEWORK,
    keras.FRAMEWORK,
    brax.FRAMEWORK,
    flax.FRAMEWORK,
    rsl_rl.FRAMEWORK,
    rl_games.FRAMEWORK,
    sample_factory.FRAMEWORK,
    tianshou.FRAMEWORK,
    skrl.FRAMEWORK,
    ml_agents.FRAMEWORK,
    d3rlpy.FRAMEWORK,
    tdmpc2.FRAMEWORK,
    spinning_up.FRAMEWORK,
    cleanrl.FRAMEWORK,
)
BARE = chains.FRAMEWORK
#: The search of a folder passes over these: loose tensors lie beside many a checkpoint.
_LOOSE = (unread.STABLE_BASELINES, sb3_weights.FRAMEWORK, BARE)


def framework_of(contents: Contents) -> Framework | None:
    known = (C_FILE, *FRAMEWORKS, *_LOOSE)
    return next((found for found in known if found.recognises(contents)), None)
