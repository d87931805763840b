"""rsl_rl's CNN models: the vector groups, joined and normalised, then convs for each image."""

import math
from dataclasses import replace
from typing import Any

from rlzoo.checkpoints.frameworks.configs import Config
from rlzoo.checkpoints.frameworks.layers import Conv, Keyed, Layer
from rlzoo.checkpoints.frameworks.weights import Weights
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle, shorten
from rlzoo.spaces.leaves import leaves_of

SPELLINGS = {"lrelu": "leakyrelu", "crelu": "celu"}

_PLAIN = {"dilation": (1,), "max_pool": (False,), "padding": ("none", "zeros")}
_PLAIN |= {"global_pool": ("none", "avg")}


def with_images(
    weights: Weights,
    prefix: str,
    vector: list[Layer],
    groups: list[str],
    config: Config,
    told: Told,
) -> tuple[Keyed, dict[str, Any]]:
    """The streams, and the encoder's options. `config` is the model's `cnn_cfg`."""
    start = f"{prefix}."
    names = [
        name.removeprefix(start).split(".")[0] for name in weights.left if name.startswith(start)
    ]
    given = {} if told.obs is None else {leaf.name: leaf.shape for leaf in leaves_of(told.obs)}
    streams: dict[str, Any] = {}
    others = [name for name in groups or given or ["policy"] if name not in names]
    if others or vector:
        streams[others[0] if len(others) == 1 else "policy"] = vector
    pools = set()
    for name in dict.fromkeys(names):
        own = replace(config, data=config.data.get(name, config.data)) if config else config
        streams[name] = _convs(weights.layers(start + name), own, given.get(name))
        pools.add(own.get("global_pool"))
    if "avg" in pools and len(pools) > 1:
        raise Obstacle("its images are pooled in different ways")
    return Keyed(streams), {"encoder.flatten": "mean" if "avg" in pools else "chw"}


def _convs(layers: list[Layer], config: Config, shape: tuple[int, ...] | None) -> list[Layer]:
    if not config:
        return layers

    def setting(key: str, number: int, usual: Any) -> Any:
        value = config.get(key, usual)
        return value[number] if isinstance(value, list) else value

    activation = config.activation(config.get("activation", "elu"), SPELLINGS)
    sides, known = list((shape or ())[1:]), list[Layer]()
    for number, conv in enumerate(layers):
        for key, allowed in _PLAIN.items():
            if (value := setting(key, number, allowed[0])) not in allowed:
                raise Obstacle(f"its convs have {key}={shorten(value)}, which rlzoo lacks")
        if not isinstance(conv, Conv):
            raise Obstacle("its CNN holds more than convs")
        kernel, stride, padding = conv.weight.shape[-1], setting("stride", number, 1), 0
        if config.get("padding") == "zeros":
            # Enough to make the map `stride` times smaller, rounded down.
            pads = {math.ceil((kernel - stride - side % stride) / 2) for side in sides or [0]}
            if len(pads) > 1:
                raise Obstacle("its convs pad rows and columns differently")
            padding = pads.pop()
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        known.append(replace(conv, stride=stride, padding=padding, activation=activation))
    return known
