"""From a name on the Hub to a checkpoint in the cache, with what belongs beside it."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.containers.configs import parse_config
from rlzoo.checkpoints.hub import layouts
from rlzoo.errors import RlzooError
from rlzoo.files import read_text
from rlzoo.hub import HubName, Repository
from rlzoo.spaces.training_env import ENV_ID


class Fetched(NamedTuple):
    path: Path
    #: A sentence on which file and commit that is.
    note: str
    #: The environment that the model card names, where no config does.
    env_id: str | None


def fetch_checkpoint(text: StrPath) -> Fetched:
    name = HubName.parse(text)
    if layouts.CODE.search(name.file):
        raise RlzooError(
            f"{name} is code, and rlzoo runs none from the Hub. Download it, read it, and give "
            "its path."
        )
    repository = Repository.open(name)
    sizes = {PurePosixPath(file): size for file, size in repository.sizes.items()}
    policy, others = _chosen(name, repository, sizes)
    files = layouts.files_for(policy, sizes)
    card = PurePosixPath(layouts.CARD)
    is_small = sizes.get(card, limits.CONFIG_BYTES) < limits.CONFIG_BYTES
    # The card speaks of the repository, and so of this policy only if there is no other.
    reads_card = is_small and layouts.needs_card(policy, files) and _is_main(policy, sizes)
    wanted = [*files, card] if reads_card and not repository.unreached else files
    folder = repository.fetch([str(file) for file in wanted])
    note = f"It is {name.at('/'.join(policy.parts))}, at commit {repository.commit[:8]}"
    if others:
        note += f", which its library would choose among {others + 1:,} saves"
    note += f". It is from the cache, since {repository.unreached}" if repository.unreached else "."
    return Fetched(folder / policy, note, _environment(folder / card) if reads_card else None)


def _chosen(
    name: HubName, repository: Repository, sizes: layouts.Sizes
) -> tuple[PurePosixPath, int]:
    """The policy that the name stands for, and how many others it was preferred to."""
    # SB3's own load adds the suffix too.
    for file in (name.file, f"{name.file}.zip"):
        if file in repository.sizes:
            return PurePosixPath(file), 0
    folder = PurePosixPath(name.file)
    inside = sorted(str(file) for file in sizes if file.is_relative_to(folder))
    if not inside:
        raise repository.missing_error(name.file or "files")
    policies = layouts.policies_in(sizes, folder)
    if not policies:
        raise repository.choice_error(
            f"{name} holds no file that is named like a checkpoint. If one is, give it:", inside
        )
    best = layouts.preferred(policies, sizes, folder)
    if len(best) > 1:
        listed = [str(file) for file in reversed(best)]
        raise repository.choice_error(
            f"{name} holds several checkpoints. Give one of them:", listed
        )
    return best[0], len(policies) - 1


def _is_main(policy: PurePosixPath, sizes: layouts.Sizes) -> bool:
    root = PurePosixPath()
    return layouts.preferred(layouts.policies_in(sizes, root), sizes, root) == [policy]


def _environment(card: Path) -> str | None:
    """The id under which the uploaders record the return, in the YAML that starts the card."""
    with suppress(RlzooError, LookupError, TypeError, ValueError):
        _, head, _ = read_text(card, limits.CONFIG_BYTES).split("---\n", 2)
        (model,) = parse_config(head, card)["model-index"]
        (name,) = {result["dataset"]["name"] for result in model["results"]}
        return name if ENV_ID.fullmatch(name) else None
    return None
