"""The frameworks whose state dicts rlzoo knows. The first that recognises a file reads it."""

from rlzoo.checkpoints.frameworks import rl_games, rsl_rl
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.skrl import agents

FRAMEWORKS: tuple[Framework, ...] = (
    rsl_rl.FRAMEWORK,
    rl_games.FRAMEWORK,
    agents.FRAMEWORK,
)  # fmt: skip
