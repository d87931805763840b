"""Counting the parameters among a file's tensors, with no network to ask."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rlzoo.checkpoints.containers.reparametrised import helper_buffers
from rlzoo.contract.groups import lies_in
from rlzoo.errors import shorten
from rlzoo.torch_tools.targets import target_networks
from rlzoo.torch_tools.tensors import Inputs
from rlzoo.vocabulary import (
    COUNT,
    MEAN,
    NORMALISER,
    OBSERVATION,
    STD,
    VARIANCE,
    last_part,
    meaning,
    says,
    says_only,
)

_BATCH_NORM = ("running_mean", "running_var", "running_variance", "num_batches_tracked")
_RENORM = ("ra_mean", "ra_var", "steps")
_MOMENTS = MEAN | STD | VARIANCE | COUNT | meaning("eps epsilon")
_RUNNING = meaning("running current")
# LeRobot keeps a range or quantiles, such as `q01`.
_RANGES, _QUANTILES = meaning("min max q"), meaning("01 10 90 99")


class ParameterCount(NamedTuple):
    params: int
    #: A sentence on what was left out.
    note: str


def count_saved(
    tensors: Inputs,
    *,
    targets: Collection[str] | None = None,
    buffers: Collection[str] = (),
    copies: Collection[str] = (),
    aids: Collection[str] = (),
) -> ParameterCount:
    """Count the parameters, without target networks and buffers, and a shared tensor once.

    A framework that knows more gives the modules that are `targets`, further `buffers`,
    the tensors that are `copies` of shared ones, and `aids`: modules that are neither actor nor
    critic, such as a discriminator.
    """
    targets = list(target_networks(tensors)) if targets is None else targets
    prefixes = tuple(f"{target}." for target in targets)
    online = [name for name in tensors if not f"{name}.".startswith(prefixes)]
    unlearned = {*buffers, *statistics(tensors), *helper_buffers(tensors)}
    learned = {name: tensors[name] for name in online if name not in unlearned}
    apart = {aid: [n for n in learned if lies_in(n, (aid,))] for aid in aids}
    sizes = {aid: sum(learned[n].numel() for n in names) for aid, names in apart.items() if names}
    skipped = {name for names in apart.values() for name in names}
    counted = [name for name in learned if name not in skipped]
    once = (tensors[name] for name in set(counted) - set(copies))
    distinct = {(t.data_ptr(), t.shape, t.stride()): t.numel() for t in once}
    training = ", ".join(f"{aid} ({size:,})" for aid, size in sizes.items())
    networks = "networks" if len(targets) > 1 else "network"
    left_out = {
        f"the target {networks} {shorten(', '.join(targets), 200)}": targets,
        "running statistics and other buffers": len(learned) < len(online),
        "the repeats of shared tensors": len(distinct) < len(counted),
        f"what only serves training: {shorten(training, 200)}": sizes,
    }
    listed = "; ".join(what for what, found in left_out.items() if found)
    how = f"leaves out {listed}" if listed else "takes in every tensor that is listed"
    return ParameterCount(sum(distinct.values()), f"The parameter count {how}.")


def statistics(tensors: Inputs) -> Iterator[str]:
    """The names of the buffers of batch norms, and of the normalisers that libraries write."""
    modules: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        modules[name.rpartition(".")[0]].append(name)
    for module, names in modules.items():
        owns = [last_part(name) for name in names]
        is_normaliser = _is_normaliser(module, owns)
        for name, own in zip(names, owns, strict=True):
            is_renorm = "ra_mean" in owns and own in _RENORM
            if is_normaliser or is_renorm or own.endswith(_BATCH_NORM) or _is_of_observations(own):
                yield name


def _is_normaliser(module: str, owns: list[str]) -> bool:
    """Whether a module with these tensors holds statistics and nothing else."""
    if says(module, NORMALISER | meaning("norm")):
        return all(says_only(own, _MOMENTS | _RANGES, _RUNNING | _QUANTILES) for own in owns)
    if not all(says_only(own, _MOMENTS, _RUNNING) for own in owns):
        return False
    # A mean and a std alone could be the parameters of a policy.
    return any(says(own, MEAN) for own in owns) and not all(says(own, MEAN | STD) for own in owns)


def _is_of_observations(own: str) -> bool:
    """Whether it is named like `obs_mean`."""
    return says(own, OBSERVATION) and says_only(own, MEAN | STD | VARIANCE, OBSERVATION | _RUNNING)
