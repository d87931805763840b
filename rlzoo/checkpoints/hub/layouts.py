"""Which files of a repository are policies, and which others each of them needs.

It goes by names and sizes alone, since nothing has been fetched yet.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath as Place

from rlzoo import limits
from rlzoo.vocabulary import NORMALISER, meaning, says

CARD = "README.md"
#: What rlzoo would import or compile, if it were a local file.
CODE = re.compile(r"\.(py|ipynb|c)(:.*)?$", re.IGNORECASE)
Sizes = Mapping[Place, int]

_WEIGHTS = (
    *(".zip", ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".cleanrl_model"),
    *(".h5", ".keras", ".msgpack", ".d3"),
)
#: These hold anything, so they count as policies only where a repository has no other.
_ANYTHING = (".pkl", ".pickle", ".npz", ".bin")
_STATISTICS = (".pkl", ".pickle", ".npz")
#: What a run saves besides its policy and its statistics.
_OF_TRAINING = meaning("buffer optimizer optimiser rng evaluation")
_LOGS = ("train_eval_metrics.zip", "*.mp4", "*.gif", "*tfevents*", "*.md")
#: A file by which a folder is one checkpoint: RLlib's, Orbax's, and an SB3 archive's content.
_MARKS = ("rllib_checkpoint.json", "module_state.pkl", "module_state.pt", "_METADATA", "data")
#: Where the frameworks look for their settings, from the folder of the weights.
_CONFIGS = (
    *("*.yaml", "*.yml", "params/*.yaml", "../params/*.yaml", "../config.yaml"),
    *("config.json", "../config.json", "../cfg.json", "params.json", "*_network_config.json"),
    *("policy_p*processor.json", "policy_p*processor_step_*.safetensors"),
)
_RL_ZOO = ("config.yml", "args.yml", "env_kwargs.yml")
_STEPS = re.compile(r"_\d+_steps$")
_SMALL_BYTES = 2**21


def policies_in(sizes: Sizes, folder: Place) -> list[Place]:
    """The files, and the folders, at or below `folder` that may be a policy."""
    visible = [
        file
        for file in sizes
        if file.is_relative_to(folder)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    marked = {file.parent for file in visible if _marks_its_folder(file, sizes)}
    # RL Zoo and huggingface_sb3 upload an archive both as it is and unzipped.
    whole = [x for x in marked if marked.isdisjoint(x.parents) and _archive_of(x) not in visible]
    loose = [x for x in visible if marked.isdisjoint(x.parents) and not _is_no_policy(x)]
    found = [*whole, *(file for file in loose if file.suffix in _WEIGHTS)]
    return sorted(found or (file for file in loose if file.suffix in _ANYTHING), key=_by_number)


def preferred(policies: list[Place], sizes: Sizes, folder: Place) -> list[Place]:
    """Those that the library of a known layout would load. Of any other layout, all."""
    # RL Zoo and huggingface_sb3.
    if archives := [x for x in policies if x.suffix == ".zip" and _has_twin(x, sizes)]:
        return archives
    # LeRobot, whose earlier saves lie under checkpoints/.
    if folder / "model.safetensors" in policies and folder / "config.json" in sizes:
        return [folder / "model.safetensors"]
    # Sample Factory, which has a folder for each policy.
    saves = [x for x in policies if re.fullmatch(r"checkpoint_p\d+", x.parent.name)]
    if saves := [x for x in saves if re.match(r"(checkpoint|best)_\d+_\d+", x.name)]:
        # Its player takes the latest, and `best_` sorts before `checkpoint_`.
        return list({save.parent: save for save in saves}.values())
    # ML-Agents, which has a folder and an ONNX file for each behaviour.
    runs = [x for x in policies if x.parent / "configuration.yaml" in sizes and x.suffix == ".onnx"]
    latest = [x for x in policies if x.name == "checkpoint.pt" and _is_of_ml_agents(x, sizes)]
    behaviours = {x.with_suffix(""): x for x in runs} | {x.parent: x for x in latest}
    return list(behaviours.values()) or policies


def files_for(policy: Place, sizes: Sizes) -> list[Place]:
    """The policy's own files, and the configs and statistics that would be read beside it."""
    if policy in sizes:
        own = [policy]
        own += [x for x in sizes if policy.suffix == ".onnx" and _is_data_of(policy, x)]
    else:
        own = [x for x in sizes if x.is_relative_to(policy) and not _is_log(x)]
        own = [file for file in own if not says(file.stem, _OF_TRAINING)]
        own = [file for file in own if not CODE.search(file.name)]
    is_archive = policy.suffix == ".zip" or policy / "policy.pth" in sizes
    beside = _beside_archive(policy, sizes) if is_archive else _beside_weights(policy.parent, sizes)
    return list(dict.fromkeys([*own, *(x for x in beside if sizes[x] <= limits.METADATA_BYTES)]))


def needs_card(policy: Place, files: Collection[Place]) -> bool:
    """Whether only the model card names its environment, as for huggingface_sb3 and CleanRL."""
    is_of_rl_zoo = any(file.name == "args.yml" for file in files)
    return policy.suffix in (".zip", ".cleanrl_model") and not is_of_rl_zoo


def _beside_weights(home: Place, sizes: Sizes) -> Iterator[Place]:
    # Sample Factory keeps its milestones one folder further down.
    patterns = ["../../config.json"] if home.name == "milestones" else _CONFIGS
    for pattern in patterns:
        folder, *names = home, *pattern.split("/")
        for name in names[:-1]:
            folder = folder.parent if name == ".." else folder / name
        yield from (x for x in sizes if x.parent == folder and fnmatchcase(x.name, names[-1]))
    yield from (x for x in sizes if x.parent == home and _is_named_as_statistics(x))


def _beside_archive(archive: Place, sizes: Sizes) -> Iterator[Place]:
    home = archive.parent
    others = [x for x in sizes if x.parent == home and x.suffix == ".zip" and not _is_log(x)]
    # Beside the only archive that is fetched, another archive's config would pass for its own.
    owns_config = others in ([], [archive]) or _has_twin(archive, sizes)
    # A folder with archives of its own is another run.
    runs = {x.parent for x in sizes if x.suffix == ".zip"}
    for file in sizes:
        is_below = file.parent.parent == home and file.parent not in (home, *runs)
        if file.parent != home and not is_below:
            continue
        steps = _STEPS.search(file.stem)
        if file.name in _RL_ZOO:
            if is_below or owns_config:
                yield file
        elif file.suffix in _STATISTICS and not says(file.stem, _OF_TRAINING):
            is_likely = _is_named_as_statistics(file) or sizes[file] < _SMALL_BYTES
            if is_likely and (steps is None or archive.stem.endswith(steps[0])):
                yield file


def _marks_its_folder(file: Place, sizes: Sizes) -> bool:
    return file.name in _MARKS and (file.name != "data" or file.with_name("policy.pth") in sizes)


def _archive_of(folder: Place) -> Place:
    return Place(f"{folder}.zip")


def _has_twin(archive: Place, sizes: Sizes) -> bool:
    return archive.with_suffix("") / "policy.pth" in sizes


def _is_of_ml_agents(file: Place, sizes: Sizes) -> bool:
    return file.parent.parent / "configuration.yaml" in sizes


def _is_data_of(graph: Place, file: Place) -> bool:
    """Whether it has a name that exporters give to the weights of a large ONNX file."""
    names = (f"{graph.name}.data", f"{graph.name}_data", f"{graph.stem}.data")
    return file.parent == graph.parent and file.name in names


def _is_log(file: Place) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in _LOGS)


def _is_named_as_statistics(file: Place) -> bool:
    return file.suffix in _STATISTICS and says(file.stem, NORMALISER)


def _is_no_policy(file: Place) -> bool:
    if file.suffix == ".zip":
        # Its name is often an environment's, which may have any word in it.
        return _is_log(file)
    is_processor = fnmatchcase(file.name, "policy_p*processor_*")
    return is_processor or _is_named_as_statistics(file) or says(file.stem, _OF_TRAINING)


def _by_number(place: Place) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(place))
