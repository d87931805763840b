"""What Keras saves: an HDF5 file of a model or of its weights, and a .keras archive."""

import json
from functools import partial
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.array_stores import HDF5, read_hdf5
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.folders import files_inside
from rlzoo.checkpoints.frameworks.framework import Framework, rebuilt_from
from rlzoo.checkpoints.frameworks.keras import weights
from rlzoo.checkpoints.frameworks.keras.models import model_network
from rlzoo.checkpoints.frameworks.keras.nodes import output_nodes
from rlzoo.checkpoints.frameworks.keras.weights_only import weights_network
from rlzoo.checkpoints.policy.layers import Conv
from rlzoo.checkpoints.policy.network import Network
from rlzoo.errors import RebuildError

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"


def _recognises(contents: Contents) -> bool:
    if contents.container == HDF5:
        return weights.holds_weights(contents)
    return {_CONFIG, _WEIGHTS} <= set(contents.members)


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    config: str | bytes | None
    if contents.container == HDF5:
        hdf5, config = contents, contents.metadata.get("model_config")
    else:
        if contents.path.is_dir():
            files_inside(contents.path)
        hdf5 = read_hdf5(contents.path, contents.read(_WEIGHTS, limits.CHECKPOINT_BYTES))
        config = contents.read(_CONFIG, limits.CONFIG_BYTES)
    tensors, count = weights.model_tensors(hdf5), weights.count_parameters(hdf5)
    checkpoint = Checkpoint(contents.path, "Keras", tensors, *count)
    checkpoint.hint = "The training script has the answers."
    return rebuilt_from(checkpoint, partial(_network, hdf5, json.loads(config) if config else None))


def _network(hdf5: Contents, config: Any, answers: Answers) -> Network:
    layers, by_name = weights.layer_weights(hdf5), weights.lists_layers(hdf5)
    if config is None:
        network = weights_network(layers, by_name, answers)
    else:
        network = model_network(output_nodes(config, layers, by_name), answers)
    backend = hdf5.metadata.get("backend", hdf5.metadata.get("model_weights/backend"))
    has_convs = any(isinstance(layer, Conv) for layer in network.actor)
    if has_convs and by_name and backend in (None, "theano"):
        raise RebuildError("its convs are from Keras 1 or Theano, which lay kernels out otherwise")
    return network


FRAMEWORK = Framework("Keras", _recognises, _read)
