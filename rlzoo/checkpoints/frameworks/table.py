"""The frameworks whose state dicts rlzoo knows. The first that recognises a file reads it."""

from pathlib import Path

from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks import cleanrl, sample_factory
from rlzoo.checkpoints.frameworks.framework import Framework, Saved
from rlzoo.checkpoints.frameworks.rl_games import networks
from rlzoo.checkpoints.frameworks.rsl_rl import runs
from rlzoo.checkpoints.frameworks.skrl import agents
from rlzoo.checkpoints.frameworks.tianshou import policies
from rlzoo.torch_tools.tensors import Tensors

FRAMEWORKS: tuple[Framework, ...] = (
    runs.FRAMEWORK,
    networks.FRAMEWORK,
    sample_factory.FRAMEWORK,
    policies.FRAMEWORK,
    agents.FRAMEWORK,
    cleanrl.FRAMEWORK,
)


def count_flat(path: Path, tensors: Tensors) -> ParameterCount:
    """For a format without nesting, which keeps what torch.save would under dotted names."""
    content: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        entry, _, own = name.partition(".")
        content.setdefault(entry, {})[own] = tensor
    saved = Saved.of(path, content, tensors)
    framework = next((known for known in FRAMEWORKS if tensors and known.recognises(saved)), None)
    return framework.count(saved) if framework else count_saved(tensors)
