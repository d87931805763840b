"""SB3's features extractors as encoders: its own, a zoo model's, or a user's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import torch
from gymnasium import Space
from torch import Tensor

from rlzoo import limits
from rlzoo.build import plan_model
from rlzoo.builders.context import BuildContext
from rlzoo.builders.sides import with_sides
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical, resolve
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import load_catalog
from rlzoo.checkpoints.answers import LoadFlags, named_code
from rlzoo.checkpoints.containers.pickled_values import as_setting, describe_class
from rlzoo.checkpoints.containers.pickles import PickledName, as_dict
from rlzoo.checkpoints.translation import Translation, UnclaimedTensors
from rlzoo.custom.encoder import TORCH_CLASS
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.spaces.images import is_sb3_channels_first, is_sb3_image
from rlzoo.spaces.leaves import leaves_of, size_of
from rlzoo.torch_tools.tensors import Tensors

_STANDARD = {
    PickledName(f"stable_baselines3.common.{module}", name)
    for module in ("torch_layers", "policies")
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
_ZOO = PickledName("rlzoo.interop.sb3", "ZooExtractor")
_NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
_MOST_VALUES = 300
_NAME_IT = "Name its code: --factory FILE.py:CLASS, or factory= in rlzoo.load"


@dataclass(frozen=True)
class SavedPolicy:
    #: A key of `FAMILIES`.
    family: str
    #: The arguments of its class, with what is no plain value as it was pickled.
    arguments: dict[Any, Any]
    #: Without those of target networks.
    tensors: Tensors
    #: SB3's major and minor version; (0, 0) from before it was recorded.
    version: tuple[int, ...]
    #: The algorithm's attributes, if there is an archive.
    algorithm: dict[str, Any] = field(default_factory=dict)

    def setting(self, key: str, default: Any) -> Any:
        return as_setting(self.arguments.get(key, default))


def images_of_either_layout(space: Space[Any]) -> list[str]:
    """The observation keys that SB3's `predict` takes channels first or last."""
    return [leaf.name or "obs" for leaf in leaves_of(space) if is_sb3_channels_first(leaf)]


class Extractor(Protocol):
    options: dict[str, Any]
    #: Where each of the encoder's features is among the extractor's, if they differ in order.
    columns: Tensor | None

    def place(self, tensors: UnclaimedTensors, theirs: str, ours: str, into: Translation) -> None:
        """Move the tensors of one instance into the translation."""


@dataclass
class _StandardExtractor:
    """Nature convs for the images, and the other observations flattened."""

    space: Space[Any]
    options: dict[str, Any]
    columns: Tensor | None = None

    def place(self, tensors: UnclaimedTensors, theirs: str, ours: str, into: Translation) -> None:
        images, sizes, into.parts[ours] = [], {}, []
        for leaf in leaves_of(self.space):
            prefix = f"{theirs}.extractors.{leaf.name}" if leaf.path else theirs
            sizes[leaf.path] = size_of(leaf.space)
            if layers := tensors.take(f"{prefix}.cnn", f"{prefix}.linear"):
                images.append(leaf.name or "obs")
                into.parts[ours] += layers
                sizes[leaf.path] = len(layers[-1])
                into.options["encoder.image_hiddens"] = [len(layers[-1])]
        if images:
            into.options |= {
                "encoder.kind": "conv",
                "encoder.images": images,
                "encoder.filters": _NATURE,
                "encoder.layout": "chw",
                "encoder.flatten": "chw",
            }
        # SB3 joins a Dict's keys in the space's own order, and rlzoo in sorted order.
        order = [(key,) for key in getattr(self.space, "spaces", ())]
        if order and order != list(sizes):
            spans = torch.arange(sum(sizes.values())).split([sizes[path] for path in order])
            self.columns = torch.cat([spans[order.index(path)] for path in sizes])


@dataclass
class _NamedExtractor:
    """An extractor whose tensors keep their names, apart from a prefix on either side."""

    options: dict[str, Any]
    their_start: str = ""
    our_start: str = ""
    columns: Tensor | None = field(default=None, init=False)

    def place(self, tensors: UnclaimedTensors, theirs: str, ours: str, into: Translation) -> None:
        start = f"{theirs}.{self.their_start}"
        for name in [name for name in tensors.left if name.startswith(start)]:
            into.named[f"{ours}.{self.our_start}{name.removeprefix(start)}"] = tensors.left.pop(
                name
            )


def extractor_of(
    saved: SavedPolicy, space: Space[Any], flags: LoadFlags, notes: list[str]
) -> Extractor:
    kind = saved.arguments.get("features_extractor_class")
    arguments = as_dict(saved.arguments.get("features_extractor_kwargs") or {})
    images = [leaf.name or "obs" for leaf in leaves_of(space) if is_sb3_image(leaf)]
    divided = images if saved.setting("normalize_images", True) else []
    if kind is None or (isinstance(kind, PickledName) and kind in _STANDARD):
        _require_no_factory(flags)
        if unknown := set(arguments) - {"features_dim", "cnn_output_dim", "normalized_image"}:
            raise RebuildError(
                f"its policy has the unknown setting {shorten(min(map(str, unknown)))}"
            )
        return _StandardExtractor(space, {"encoder.hiddens": [], "encoder.scaled": divided})
    if kind == _ZOO:
        if (images if as_setting(arguments.get("normalize_images", True)) else []) != divided:
            raise RebuildError("its policy and its ZooExtractor differ in normalize_images")
        return _NamedExtractor(_zoo_options(arguments, space, flags), their_start="encoder.")
    options = _users_options(describe_class(kind), arguments, flags, notes)
    return _NamedExtractor(
        options | {"encoder.sb3_inputs": {"scaled": divided}}, our_start="module."
    )


def _users_options(
    name: str, arguments: dict[Any, Any], flags: LoadFlags, notes: list[str]
) -> dict[str, Any]:
    """The code that the user names, with the arguments that the file has for it."""
    if flags.factory is None:
        raise RebuildError(f"it has a custom features extractor, {name}. {_NAME_IT}")
    reference = named_code(flags.factory, flags.config)
    given = reference.rpartition(":")[2]
    is_the_class = given.rpartition(".")[2] == name.partition(" ")[0].rpartition(".")[2]
    if not is_the_class:
        notes.append(f"{given} stands in for its features extractor, {name}.")
    options: dict[str, Any] = {"encoder.kind": reference}
    for key, value in arguments.items():
        try:
            if not isinstance(key, str) or key in CustomEncoderOptions.model_fields:
                raise TypeError("no option can have this name")
            options[f"encoder.{key}"] = _plain(value, count())
        except (TypeError, LookupError, AttributeError):
            if is_the_class:
                raise RebuildError(
                    f"rlzoo cannot pass on its extractor's argument {shorten(key)}. Give --factory "
                    "a function that takes the space and the other arguments, and adds it"
                ) from None
            notes.append(f"The extractor's argument {shorten(key)} is left to {given}.")
    return options


def _zoo_options(arguments: dict[Any, Any], space: Space[Any], flags: LoadFlags) -> dict[str, Any]:
    """The options of the encoder that `ZooExtractor` builds from these arguments."""
    name, catalog = str(as_setting(arguments.get("model", "mlp"))), load_catalog(flags.config)
    if name not in catalog:
        raise RebuildError(
            f"its encoder is that of {shorten(name)}, which is not in the catalogue. Give the "
            "zoo.toml that has it with --config"
        )
    try:
        given = canonical(flatten(_plain(arguments.get("options") or {}, count(), "")))
    except (TypeError, LookupError, AttributeError):
        raise RebuildError("the options of its encoder hold code or objects") from None
    layers = [*plan_model(catalog.get(name), space, options=given).inherited, given]
    context = BuildContext(name, space, space).with_encoder_keys(reads_masks=True)
    values = with_sides(resolve(FACTORIES["policy"], layers, {}), context, layers)[0].values()
    options = {key: value for key, value in values.items() if key.startswith("encoder.")}
    if not is_reference(kind := options["encoder.kind"]):
        _require_no_factory(flags)
        # Where the policy has two extractors, both are the actor's.
        options |= {"encoder.critic_hiddens": None, "encoder.critic_normalize": None}
    elif flags.factory is None:
        raise RebuildError(f"its encoder is your own, {shorten(kind)}. {_NAME_IT}")
    else:
        options["encoder.kind"] = named_code(flags.factory, flags.config)
    return options | dict.fromkeys(("actor_reads", "critic_reads"), values["actor_reads"])


def _require_no_factory(flags: LoadFlags) -> None:
    if flags.factory is not None:
        raise RlzooError(
            "--factory has no effect on it: it is for rlzoo's and other libraries' files that were "
            "saved with your own code, and this has none."
        )


def _plain(value: Any, visits: Iterator[int], torch_class: str = TORCH_CLASS) -> Any:
    """An argument as an option holds it: plain values, and torch's layers by name."""
    # A pickle can hold itself.
    limits.within(next(visits), _MOST_VALUES, "the number of values in an extractor's argument")
    if isinstance(value, PickledName) and value.module.startswith("torch.nn."):
        if torch_class and not value.module.startswith("torch.nn.modules."):
            raise TypeError("a layer was expected")
        return torch_class + value.name
    if isinstance(value, list):
        return [_plain(item, visits, torch_class) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, visits, torch_class) for key, item in value.items()}
    return as_setting(value)
