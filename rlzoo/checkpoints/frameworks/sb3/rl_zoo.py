"""The run folders of RL Baselines3 Zoo.

    Hopper-v3.zip, best_model.zip, rl_model_1000_steps.zip
    Hopper-v3/config.yml, args.yml, vecnormalize.pkl

On the Hugging Face Hub, config.yml and vec_normalize.pkl lie beside ALGO-ENV.zip.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.errors import RlzooError
from rlzoo.hub import place_of
from rlzoo.spaces.training_env import ENV_ID, TrainingRun

_CONFIG = "config.yml"
# On the Hub, RL Zoo puts this zip of logs beside the archive.
_METRICS = "train_eval_metrics.zip"
_OF_THE_RUN = re.compile(r"best_model|rl_model_\d+_steps")
# Gymnasium's wrappers that only change observations, actions or time.
_GYMNASIUM_WRAPPERS = {
    *("TimeLimit", "ClipAction", "RescaleAction", "StickyAction", "DelayObservation"),
    *("DtypeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
    *("GrayscaleObservation", "MaxAndSkipObservation", "RescaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
}
_MINIGRID_WRAPPERS = {
    f"{name}ObsWrapper"
    for name in ("Flat", "Img", "Fully", "RGBImg", "RGBImgPartial", "OneHotPartial")
}
#: By package and class, the --wrap that does the same. Old runs call RL Zoo's package `utils`.
_SAME_AS = {
    **{(package, name): name for package in ("gym", "gymnasium") for name in _GYMNASIUM_WRAPPERS},
    **{
        (package, name): f"minigrid.wrappers:{name}"
        for package in ("minigrid", "gym_minigrid")
        for name in _MINIGRID_WRAPPERS
    },
    **{(package, "TimeFeatureWrapper"): "time" for package in ("sb3_contrib", "rl_zoo3", "utils")},
    **{(package, "HistoryWrapper"): "history" for package in ("rl_zoo3", "utils")},
    **{(package, "FrameSkip"): "repeat" for package in ("rl_zoo3", "utils")},
    ("gym", "GrayScaleObservation"): "GrayscaleObservation",
    ("rl_zoo3", "YAMLCompatResizeObservation"): "ResizeObservation",
}
_ONLY_LOG = ("Monitor", "VecMonitor", "RecordEpisodeStatistics")
# Episodes are whole games with their true scores, whatever these were in training.
_ATARI_TRAINING_ONLY = ("terminal_on_life_loss", "clip_reward")
_ATARI_DEFAULTS = {"noop_max": 30, "frame_skip": 4, "action_repeat_probability": 0}


@dataclass(frozen=True)
class ZooRun:
    """Without a folder, it is the empty one of an archive that lies in no such run."""

    folder: Path | None = None
    #: The hyperparameters of config.yml, if there is one.
    config: dict[Any, Any] = field(default_factory=dict)

    @property
    def normalises(self) -> bool | None:
        """Whether the config has VecNormalize change the observations. None without a config."""
        if not self.config:
            return None
        setting = self.config.get("normalize", False)
        if isinstance(setting, dict):
            return bool(setting.get("norm_obs", True))
        # RL Zoo evaluates text such as "dict(norm_obs=False)".
        return bool(setting) and not re.search(r"norm_obs\W+False", str(setting))

    @property
    def presses_fire(self) -> bool:
        return "atari_wrappers.AtariWrapper" in str(self.config.get("env_wrapper"))

    def environment(self) -> TrainingRun:
        """The environment as RL Zoo's enjoy.py would make it, from args.yml and config.yml."""
        if self.folder is None:
            return TrainingRun()
        args = _read_mapping(self.folder / "args.yml")
        env_id = str(args.get("env") or self.folder.name)
        # The Hub has a file of its own for the arguments.
        sources = (args.get("env_kwargs"), self.config.get("env_kwargs"))
        given = next(filter(None, sources), None) or _read_mapping(self.folder / "env_kwargs.yml")
        arguments = given if isinstance(given, dict) else {}
        return TrainingRun(
            env_id if ENV_ID.fullmatch(env_id) else None,
            {str(key): value for key, value in arguments.items() if key != "render_mode"},
            *self._wrappers(),
        )

    def _wrappers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """All wrappers as --wrap takes them, and the unknown ones among them."""
        named: list[tuple[Any, Any]] = []
        for key in ("env_wrapper", "vec_env_wrapper"):
            entries = self.config.get(key) or []
            for entry in entries if isinstance(entries, list) else [entries]:
                named += entry.items() if isinstance(entry, dict) else [(entry, {})]
        frames = self.config.get("frame_stack")
        texts, unknown = [], []
        for number, (path, given) in enumerate(named, 1):
            module, _, name = str(path).rpartition(".")
            package = module.partition(".")[0]
            arguments = given if isinstance(given, dict) else {}
            if name in _ONLY_LOG:
                continue
            if (package, name) == ("stable_baselines3", "AtariWrapper"):
                if number == len(named) and (text := _atari(arguments, frames or 1)):
                    texts.append(text)
                    frames = None
                    continue
                arguments = arguments | dict.fromkeys(_ATARI_TRAINING_ONLY, False)
            texts.append(_call(_SAME_AS.get((package, name), f"{module}:{name}"), arguments))
            if (package, name) not in _SAME_AS:
                unknown.append(texts[-1])
        if frames:
            texts.append(_call("stack", {"frames": frames, "padding": "zero"}))
        return tuple(texts), tuple(unknown)


def _atari(arguments: dict[Any, Any], frames: Any) -> str | None:
    """rlzoo's `atari` for SB3's AtariWrapper, unless that had settings which it lacks."""
    settings = {key: x for key, x in arguments.items() if key not in _ATARI_TRAINING_ONLY}
    size = settings.pop("screen_size", 84)
    if _ATARI_DEFAULTS | settings != _ATARI_DEFAULTS:
        return None
    return _call("atari", {"size": size, "frames": frames, "padding": "zero"})


def _call(name: str, arguments: dict[Any, Any]) -> str:
    # Gym's ResizeObservation took one number for a square.
    if name == "ResizeObservation" and isinstance(side := arguments.get("shape"), int):
        arguments = {"shape": [side, side]}
    listed = ",".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"{name}({listed})" if listed else name


def zoo_run(archive: Path) -> ZooRun:
    """The run that an archive belongs to. For a link, the run where it leads comes second."""
    run = _run_of(archive)
    return _run_of(place_of(archive)) if archive.is_symlink() and not run.folder else run


def runs_beside(archive: Path) -> list[ZooRun]:
    """The configs in the archive's folder and one folder down, whichever archive they are for."""
    home = archive.parent
    below = [file.parent for file in sorted(home.glob(f"*/{_CONFIG}"))]
    # A folder with archives of its own is another run.
    folders = [home, *(folder for folder in below if not any(folder.glob("*.zip")))]
    return [ZooRun(folder, config) for folder in folders if (config := _hyperparameters(folder))]


def _run_of(archive: Path) -> ZooRun:
    home = archive.parent
    folders = [home / archive.stem]
    if _OF_THE_RUN.fullmatch(archive.stem):
        files = [*home.glob(f"*/{_CONFIG}"), *home.glob("*/vecnormalize.pkl")]
        found = {file.parent for file in files}
        # A folder with archives of its own is another run.
        folders = [folder for folder in found if not any(folder.glob("*.zip"))]
    # On the Hub, the folder of the archive's name holds the archive itself, unzipped.
    if len(folders) == 1 and folders[0].is_dir() and not (folders[0] / "policy.pth").exists():
        config = _hyperparameters(folders[0])
        if config or (home / f"{folders[0].name}.zip").is_file():
            return ZooRun(folders[0], config)
    archives = [path for path in home.glob("*.zip") if path.name != _METRICS]
    is_own = archives == [archive] or archive.name == _name_on_hub(home)
    if is_own and (config := _hyperparameters(home)):
        return ZooRun(home, config)
    return ZooRun()


def _name_on_hub(folder: Path) -> str:
    args = _read_mapping(folder / "args.yml")
    return f"{args.get('algo')}-{args.get('env')}.zip".replace("/", "-")


def _hyperparameters(folder: Path) -> dict[Any, Any]:
    config = _read_mapping(folder / _CONFIG)
    return config if config.keys() & {"policy", "n_timesteps", "normalize"} else {}


def _read_mapping(path: Path) -> dict[Any, Any]:
    try:
        data = read_config(path)
        # RL Zoo dumps an OrderedDict, which is written as a call on a list of pairs.
        return dict(data[0] if isinstance(data, list) else data)
    except (RlzooError, TypeError, ValueError, LookupError):
        return {}
