"""Whether a network is called by a library's convention, or is read from trial calls."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import nn

from rlzoo.custom.calling.holder import owner
from rlzoo.custom.libraries.convention import derives_from
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.libraries.table import convention_of
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.one_method import ENCODED_BY
from rlzoo.questions import missing_statistics


def read_network(
    module: nn.Module,
    name: str,
    obs_space: Space[Any],
    act_space: Space[Any],
    options: Mapping[str, Any],
) -> PlainModel:
    """`options` are those under `call.`. A named method, or roles, set a convention aside."""
    parts = dict(module.named_modules(remove_duplicate=False))

    def by_convention(part: str) -> LibraryModel | None:
        is_stated = "returns" in options or ENCODED_BY in options
        if is_stated or (kind := convention_of(type(parts.get(part)))) is None:
            return None
        model = LibraryModel(module, name, obs_space, act_space, kind, part)
        model.read({key: value for key, value in options.items() if key != "method"})
        return model

    is_algorithm = derives_from(type(owner(module)), "stable_baselines3", "BaseAlgorithm")
    if model := by_convention(str(options.get("method", "policy" if is_algorithm else ""))):
        if is_algorithm and getattr(owner(module).get_vec_normalize_env(), "norm_obs", False):
            model.questions += (missing_statistics("its environment is a VecNormalize"),)
        return model
    plain = PlainModel(module, name, obs_space, act_space)
    plain.read(options)
    part = plain.acting_part.removeprefix("module.")
    is_whole = "method" not in options and not plain.readings[0].call.encoder
    if part and is_whole and (model := by_convention(part)):
        # Whether that part is the whole policy stays as open as it was.
        asked = plain.readings[0].questions if model.acts else ()
        model.questions += tuple(question for question in asked if question.key == "call")
        return model if plain.acts or not plain.readings[0].obstacle else plain
    return plain
