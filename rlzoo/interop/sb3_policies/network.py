"""Building the network that `policy(name, options)` stands for, once SB3 knows the spaces."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypedDict

from gymnasium import Space

from rlzoo.build import Plan, plan_model
from rlzoo.catalog.config import Definition
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.values import flatten, plain
from rlzoo.catalog.registry import BUILT_IN, Entry, load_catalog
from rlzoo.checkpoints.frameworks.sb3.extractors import images_of_either_layout
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, UnfitSpaceError
from rlzoo.interop.sb3_policies.algorithms import algorithms_for, obstacles
from rlzoo.spaces.leaves import leaves_of


class NetworkRecipe(TypedDict):
    """A catalogue entry and options as plain values, so that an archive needs no zoo.toml."""

    name: str
    factory: str
    lineage: list[dict[str, Any]]
    options: dict[str, Any]


def network_of(entry: Entry, options: Mapping[str, Any] | None = None) -> NetworkRecipe:
    if entry.factory in FACTORIES and entry.factory != "policy":
        raise RlzooError(
            f"no algorithm of SB3 trains {entry.name}, which needs losses of its own. SB3 trains "
            "actor-critics and Q-networks, such as mlp, lstm, impala, sac, simba, td3 and dqn."
        )
    if not isinstance(options or {}, Mapping):
        raise RlzooError('options must be a dict such as {"core.size": 128}.')
    return NetworkRecipe(
        name=entry.name,
        factory=entry.factory,
        lineage=[definition.model_dump(exclude_defaults=True) for definition in entry.lineage],
        options={key: plain(value) for key, value in flatten(options or {}).items()},
    )


def plan_for(network: NetworkRecipe, obs: Space[Any], act: Space[Any], algorithm: str) -> Plan:
    lineage = tuple(Definition(**definition) for definition in network["lineage"])
    entry = Entry(network["name"], network["factory"], BUILT_IN, lineage=lineage)
    plan = plan_model(entry, obs, act, network["options"])
    if plan.factory != "policy":
        return plan
    # SB3 hands images over channels first, and its `predict` takes them either way.
    for_sb3: dict[str, Any] = {"either_layout": images_of_either_layout(obs)}
    if algorithm == "MaskablePPO" and not any(leaf.continuous for leaf in leaves_of(act)):
        for_sb3["head.binary_pairs"] = True
        if not any(leaf.is_mask for leaf in leaves_of(obs)):
            for_sb3["mask"] = "input"
    # First, so that an entry with another kind of head drops what that head lacks.
    return replace(plan, inherited=[for_sb3, *plan.inherited])


def build_network(
    network: NetworkRecipe, obs: Space[Any], act: Space[Any], algorithm: str
) -> Model:
    """The model. Raises if the algorithm cannot train it, and names the pairs that work."""
    plan = plan_for(network, obs, act, algorithm)
    try:
        model = plan.build()
    except UnfitSpaceError as error:
        raise UnfitSpaceError(f"{error}\n{_other_networks(obs, act, algorithm)}") from None
    if reasons := obstacles(model, algorithm):
        others = ", ".join(algorithms_for(model)) or "none in SB3, as it stands"
        raise RlzooError(
            f"{algorithm} cannot train {model.name}: {'. Also, '.join(reasons)}.\n"
            f"Algorithms that can: {others}.\n{_other_networks(obs, act, algorithm)}"
        )
    model.training_env = replace(model.training_env, stacking="sb3")
    return model


def _other_networks(obs: Space[Any], act: Space[Any], algorithm: str) -> str:
    names = ", ".join(_trainable(obs, act, algorithm)) or "none"
    return f"Networks that {algorithm} trains on these spaces: {names}."


def _trainable(obs: Space[Any], act: Space[Any], algorithm: str) -> Iterator[str]:
    for entry in load_catalog():
        if entry.origin == BUILT_IN:
            with suppress(RlzooError):
                outline = plan_for(network_of(entry), obs, act, algorithm).outline()
                if not obstacles(outline, algorithm):
                    yield entry.name
