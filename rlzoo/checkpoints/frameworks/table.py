"""The frameworks whose state dicts rlzoo knows. The first that recognises a file reads it."""

from rlzoo.checkpoints.frameworks import cleanrl, rl_games, sample_factory
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.rsl_rl import runs
from rlzoo.checkpoints.frameworks.skrl import agents
from rlzoo.checkpoints.frameworks.tianshou import policies

FRAMEWORKS: tuple[Framework, ...] = (
    runs.FRAMEWORK,
    rl_games.FRAMEWORK,
    sample_factory.FRAMEWORK,
    policies.FRAMEWORK,
    agents.FRAMEWORK,
    cleanrl.FRAMEWORK,
)
