"""The blocks that the zoo's networks are made of. They take plain numbers, and fit any nn.Module.

docs/training.md lists them. `rlzoo.builders` makes them from a model's options and spaces.
"""

from rlzoo.nn.cores.gtrxl import GTrXLCore
from rlzoo.nn.cores.mingru import MinGRUCore
from rlzoo.nn.cores.recurrent import GRUCore, LSTMCore
from rlzoo.nn.cores.rssm import RSSM
from rlzoo.nn.encoders.conv import NatureEncoder
from rlzoo.nn.encoders.impala import ImpalaEncoder
from rlzoo.nn.heads.q import DuelingHead, NoisyLinear
from rlzoo.nn.layers.residual import BROBlock, SimBaBlock

__all__ = [
    "RSSM",
    "BROBlock",
    "DuelingHead",
    "GRUCore",
    "GTrXLCore",
    "ImpalaEncoder",
    "LSTMCore",
    "MinGRUCore",
    "NatureEncoder",
    "NoisyLinear",
    "SimBaBlock",
]
