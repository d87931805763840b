"""The run folders of RL Baselines3 Zoo.

    Hopper-v3.zip, best_model.zip, rl_model_1000_steps.zip
    Hopper-v3/config.yml, args.yml, vecnormalize.pkl

On the Hugging Face Hub, config.yml and vec_normalize.pkl lie beside a single archive.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.errors import RlzooError

_CONFIG = "config.yml"
# On the Hub, RL Zoo puts this zip of logs beside the archive.
_METRICS = "train_eval_metrics.zip"
_OF_THE_RUN = re.compile(r"best_model|rl_model_\d+_steps")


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


def zoo_run(archive: Path) -> ZooRun:
    """The run that an archive belongs to. For a link, the run where it leads comes second."""
    run = _run_of(archive)
    return _run_of(archive.resolve()) if archive.is_symlink() and not run.folder else run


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
    if len(folders) == 1 and folders[0].is_dir():
        config = _hyperparameters(folders[0])
        if config or (home / f"{folders[0].name}.zip").is_file():
            return ZooRun(folders[0], config)
    archives = [path for path in home.glob("*.zip") if path.name != _METRICS]
    if archives == [archive] and (config := _hyperparameters(home)):
        return ZooRun(home, config)
    return ZooRun()


def _hyperparameters(folder: Path) -> dict[Any, Any]:
    try:
        data = read_config(folder / _CONFIG)
        # RL Zoo dumps an OrderedDict, which is written as a call on a list of pairs.
        config = dict(data[0] if isinstance(data, list) else data)
    except (RlzooError, TypeError, ValueError, LookupError):
        return {}
    return config if config.keys() & {"policy", "n_timesteps", "normalize"} else {}
