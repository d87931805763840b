"""The frameworks whose state dicts rlzoo knows. The first that recognises a file reads it."""

from rlzoo.checkpoints.frameworks import rsl_rl
from rlzoo.checkpoints.frameworks.framework import Framework

FRAMEWORKS: tuple[Framework, ...] = (
    rsl_rl.FRAMEWORK,
)  # fmt: skip
