"""hf://ORG/REPO[@REVISION][/FILE]: listing and fetching the files of a model on the Hub.

huggingface_hub does the work, so its cache, token, endpoint, progress bars and offline mode apply.
"""

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from rlzoo import limits
from rlzoo.errors import RlzooError, first_line, nearest, require_extra, shorten
from rlzoo.files import user_path

# A Path made of the name keeps only one of its slashes.
_SCHEME = re.compile(r"hf://?")
_PART = r"\w[\w.-]*"
_NAME = re.compile(
    rf"{_SCHEME.pattern}(?P<repository>{_PART}/{_PART})"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<file>.*))?",
    re.ASCII,
)
_OTHER_KINDS = ("datasets", "spaces", "buckets")
_MOST_LISTED = 10
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_on_hub(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(_SCHEME.match(os.fspath(name)))


@dataclass(frozen=True)
class HubName:
    repository: str
    #: A branch, a tag or a commit. None stands for the main branch.
    revision: str | None = None
    #: A file or a folder in the repository, or nothing.
    file: str = ""

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> Self:
        text = os.fspath(name)
        found = _NAME.fullmatch(text)
        revision = unquote(found["revision"]) if found and found["revision"] else None
        if found is None or (revision is not None and not _stays_inside(revision)):
            raise RlzooError(
                f"cannot read {shorten(text, 200)!r}. Write hf://ORG/REPO[@REVISION][/FILE], as "
                "in hf://sb3/ppo-LunarLander-v2."
            )
        if found["repository"].partition("/")[0] in _OTHER_KINDS:
            raise RlzooError(
                f"{shorten(text, 200)} is no model repository, and rlzoo reads only those. "
                "Download its file with `hf download`, and give the path."
            )
        return cls(found["repository"], revision, (found["file"] or "").strip("/"))

    def at(self, file: str) -> Self:
        return replace(self, file=file)

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.file}".removesuffix("/")


@dataclass(frozen=True)
class Repository:
    """One commit of a repository."""

    name: HubName
    commit: str
    #: The size of each file, by its path.
    sizes: dict[str, int]
    #: Why only the cache can be used, if so.
    unreached: str = ""

    @classmethod
    def open(cls, name: HubName) -> Self:
        """List it. As in huggingface_hub itself, the cache stands in where the Hub fails."""
        require_extra("hub", f"opening {name}", "huggingface_hub")
        from huggingface_hub import HfApi, constants
        from huggingface_hub.errors import RevisionNotFoundError

        name, api = name.at(""), HfApi(library_name="rlzoo")
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            commit = str(
                api.model_info(name.repository, revision=name.revision, timeout=timeout).sha
            )
            entries = _cached_tree(name, commit) or api.list_repo_tree(
                name.repository, recursive=True, revision=commit
            )
            return cls(name, commit, _sizes(name, entries))
        except RlzooError:
            raise
        except Exception as error:
            folder = None if isinstance(error, RevisionNotFoundError) else _cached_snapshot(name)
            if folder is None:
                cause = _cause(name, error)
                raise RlzooError(f"cannot open {name}, which is not cached: {cause}") from error
            tree = _cached_tree(name, folder.name)
            sizes = _sizes(name, tree) if tree else _sizes_on_disk(name, folder)
            return cls(name, folder.name, sizes, _cause(name, error))

    def fetch(self, files: Collection[str]) -> Path:
        """The folder in the cache that has at least these files, laid out as the repository is."""
        from huggingface_hub import snapshot_download

        size = sum(self.sizes[file] for file in files)
        what = f"the size of {self.name.at(max(files, key=self.sizes.__getitem__))} in bytes"
        limits.within(size, limits.CHECKPOINT_BYTES, f"{what}, with the files that go with it,")
        folder = _cached_snapshot(self.name)
        if not self.unreached and self._lacks(folder, files):
            try:
                snapshot_download(
                    self.name.repository,
                    revision=self.name.revision,
                    allow_patterns=[glob.escape(file) for file in files],
                    library_name="rlzoo",
                )
            except Exception as error:
                raise RlzooError(f"cannot fetch {self.name}: {_cause(self.name, error)}") from error
            folder = _cached_snapshot(self.name)
        if lacking := self._lacks(folder, files):
            cause = self.unreached or "the repository changed in the meantime. Try again."
            raise RlzooError(f"cannot fetch {self.name.at(lacking[0])}: {cause}")
        assert folder is not None
        return folder

    def _lacks(self, folder: Path | None, files: Collection[str]) -> list[str]:
        if folder is None or folder.name != self.commit:
            return list(files)
        return [file for file in files if not (folder / file).is_file()]

    def choice_error(self, problem: str, files: Sequence[str]) -> RlzooError:
        """An error that lists these files, each as it would be named."""
        lines = [f"  {self.name.at(file)}" for file in files[:_MOST_LISTED]]
        if len(files) > _MOST_LISTED:
            lines.append(f"  and {len(files) - _MOST_LISTED:,} more")
        if self.unreached:
            lines.append(f"That is by the cache, since {self.unreached}")
        return RlzooError("\n".join([problem, *lines]))

    def missing_error(self, file: str) -> RlzooError:
        problem = f"{self.name} has no {shorten(file, 200)}.{nearest(file, self.sizes)} It has:"
        return self.choice_error(problem, sorted(self.sizes))


def local_file(name: str | os.PathLike[str], suffixes: tuple[str, ...]) -> Path:
    """The path that a user gave, or the file on the Hub that they named, fetched.

    A name without a FILE stands for the repository's only file with one of these suffixes.
    """
    if not is_on_hub(name):
        return user_path(name)
    wanted = HubName.parse(name)
    repository = Repository.open(wanted)
    found = [wanted.file] if wanted.file else [x for x in repository.sizes if x.endswith(suffixes)]
    if len(found) > 1:
        raise repository.choice_error(f"{wanted} holds several such files. Give one:", found)
    if not found or found[0] not in repository.sizes:
        raise repository.missing_error(wanted.file or f"{' or '.join(suffixes)} file")
    return repository.fetch(found) / found[0]


def place_of(path: Path) -> Path:
    """Where a file really lies, with links followed. One in the Hub's cache lies at its link.

    That cache keeps a commit as links into a store of files without names, which also holds those
    of other commits.
    """
    real = path.resolve()
    if not (path.is_symlink() and real.exists()):
        return real
    link = path.absolute().parent.resolve() / path.name
    for snapshots in (folder for folder in link.parents if folder.name == "snapshots"):
        stores = (snapshots.parent / "blobs", snapshots.parent.parent / "blobs")
        if snapshots.parent.name.startswith("models--") and any(map(real.is_relative_to, stores)):
            return link
    return place_of(link.parent / link.readlink())


def _cached_snapshot(name: HubName) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        only_the_folder: dict[str, Any] = {"ignore_patterns": "*", "local_files_only": True}
        return Path(snapshot_download(name.repository, revision=name.revision, **only_the_folder))
    return None


def _cached_tree(name: HubName, commit: str) -> list[Any]:
    """The listing that a download keeps, also of the files that it did not fetch."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        return get_cached_repo_tree(name.repository, revision=commit)
    return []


def _sizes(name: HubName, entries: Iterable[Any]) -> dict[str, int]:
    files = (entry for entry in _few(name, entries) if hasattr(entry, "size"))
    return {file.path: file.size for file in files if _stays_inside(file.path)}


def _sizes_on_disk(name: HubName, folder: Path) -> dict[str, int]:
    files = sorted(path for path in _few(name, folder.rglob("*")) if path.is_file())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def _few(name: HubName, entries: Iterable[Any]) -> list[Any]:
    listed = list(islice(entries, limits.FOLDER_ENTRIES + 1))
    if len(listed) > limits.FOLDER_ENTRIES:
        raise RlzooError(
            f"{name} holds more files than the limit of {limits.FOLDER_ENTRIES:,}. Download the "
            "checkpoint with `hf download`, and give its path."
        )
    return listed


def _stays_inside(path: str) -> bool:
    return not {"", ".", ".."}.intersection(re.split(r"[/\\]", path))


def _cause(name: HubName, error: BaseException) -> str:
    """Why a request failed, and the way out."""
    from huggingface_hub import constants, errors

    # A download reports a failed request as a file that is not in the cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set."
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{name.repository}"
            return f"it is gated. Ask for access at {page}, and then {_LOG_IN}."
        case errors.RepositoryNotFoundError():
            return f"there is no such repository, or it is private. Check the name, or {_LOG_IN}."
        case errors.RevisionNotFoundError():
            return f"it has no branch, tag or commit called {shorten(name.revision or 'main')}."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            said = f" ({shorten(error.server_message, 200)})" if error.server_message else ""
            is_refused = status in (401, 403, 404)
            advice = f"Check the name, or {_LOG_IN}." if is_refused else "Try again later."
            return f"{constants.ENDPOINT} answered with the status {status}{said}. {advice}"
        case errors.HFValidationError():
            return f"that is not the name of a repository ({first_line(error)})."
        case OSError() if error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return f"the cache cannot be written ({first_line(error)}). HF_HUB_CACHE moves it."
    return (
        f"{constants.ENDPOINT} cannot be reached ({first_line(error)}). Check the network, and "
        "any proxy or HF_ENDPOINT."
    )
