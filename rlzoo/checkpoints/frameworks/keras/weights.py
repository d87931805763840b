"""The weights in a file of Keras, layer by layer."""

import re

from torch import Tensor

from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.flax.modules import transposed
from rlzoo.checkpoints.policy.layers import Conv, Dense
from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Tensors

#: Each layer's tensors in the order in which Keras made them. Many layers have none.
LayerWeights = dict[str, list[Tensor]]

# The names that Keras gives its own tensors that no gradient changes.
_STATISTICS = re.compile(r"(^|/)(moving_mean|moving_variance|mean|variance|count)(:0)?$")


def holds_weights(hdf5: Contents) -> bool:
    """Up to version 2, Keras lists its layers. Later each has a group `vars`."""
    return lists_layers(hdf5) or any(_path(name).endswith("/vars/0") for name in hdf5.tree)


def lists_layers(hdf5: Contents) -> bool:
    return "layer_names" in hdf5.metadata or "model_weights/layer_names" in hdf5.metadata


def model_tensors(hdf5: Contents) -> Tensors:
    """Without those of an optimiser, of metrics and of random generators."""
    return {
        name: tensor
        for name, tensor in hdf5.tree.items()
        if tensor.is_floating_point() and not _serves_training(_path(name))
    }


def count_parameters(hdf5: Contents) -> ParameterCount:
    tensors = model_tensors(hdf5)
    buffers = [name for name in tensors if _STATISTICS.search(name)]
    if not lists_layers(hdf5):
        for names in _variables(hdf5).values():
            shapes = [hdf5.tree[name].shape for name in names]
            # Only a norm has three or four vectors. Normalization has a count after its two.
            if len(names) > 2 and not shapes[-1]:
                buffers += names
            elif len(names) > 2 and len(set(shapes)) == len(shapes[0]) == 1:
                buffers += names[-2:]
    return count_saved(tensors, targets=[], buffers=buffers)


def layer_weights(hdf5: Contents) -> LayerWeights:
    """By the layer's name where Keras lists them, and otherwise as `layers/dense_1`."""
    if not lists_layers(hdf5):
        return {layer: [hdf5.tree[n] for n in names] for layer, names in _variables(hdf5).items()}
    root = "" if "layer_names" in hdf5.metadata else "model_weights/"
    layers = {}
    for layer in (*hdf5.metadata[f"{root}layer_names"].splitlines(), "top_level_model_weights"):
        names = hdf5.metadata.get(f"{root}{layer}/weight_names", "").splitlines()
        layers[layer] = [hdf5.tree[f"{root}{layer}/{name}"] for name in names]
    if not layers["top_level_model_weights"]:
        del layers["top_level_model_weights"]
    return layers


def layer_of(name: str, tensors: list[Tensor]) -> Dense | Conv:
    """The dense layer or conv with this kernel, and perhaps a bias."""
    if [x.dim() for x in tensors] not in ([2], [2, 1], [4], [4, 1]):
        raise RebuildError(f"its {shorten(name)} is no plain dense layer or conv")
    kernel, *bias = (tensor.float() for tensor in tensors)
    return (Dense if kernel.dim() == 2 else Conv)(transposed(kernel), bias[0] if bias else None)


def _variables(hdf5: Contents) -> dict[str, list[str]]:
    groups = (_path(key).removesuffix("/vars/") for key in hdf5.metadata if key.endswith("/vars/"))
    layers: dict[str, list[str]] = {x: [] for x in groups if not _serves_training(x)}
    for name in sorted(hdf5.tree, key=lambda name: (len(name), name)):
        if not _serves_training(path := _path(name)):
            layers.setdefault(path.rpartition("vars/")[0].removesuffix("/"), []).append(name)
    return layers


def _path(name: str) -> str:
    """On Windows, some versions join the names of groups with backslashes."""
    return name.replace("\\", "/").replace("_layer_checkpoint_dependencies/", "layers/")


def _serves_training(path: str) -> bool:
    top = path.partition("/")[0]
    return "optimizer" in top or "metrics" in top or "/seed_generator" in path
