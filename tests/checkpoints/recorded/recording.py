"""Files that slow libraries wrote with shaken weights, and what those libraries compute from them.

`make test` reads the zips in this folder. To record them anew, after `make slow-oracles`:

    python -m tests.checkpoints.recorded.recording

`make test-all` runs each record_NAME.py again, with other weights and with the large cases too.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.oracles import oracle

HERE = Path(__file__).parent
ORACLES = {"keras": "slow/keras", "brax": "slow/jax", "flax": "slow/jax", "sbx": "slow/jax"}
ORACLES |= {"ml_agents": "slow/ml_agents", "d3rlpy": "slow/d3rlpy"}
STEPS, BATCH = 3, 4


def observations(shape, pixels=False):
    """[steps, batch, *shape], or a dict of those for a dict of shapes."""
    if isinstance(shape, dict):
        return {key: observations(own) + n for n, (key, own) in enumerate(sorted(shape.items()))}
    size = (STEPS, BATCH, *shape)
    waves = np.sin(np.arange(np.prod(size)) ** 1.5).reshape(size)
    return (127 * (1 + waves)).astype(np.uint8) if pixels else (2 * waves).astype(np.float32)


class Recorder:
    """For a script whose arguments are a folder, and `live` or `small`."""

    def __init__(self):
        self.folder, self.is_live = Path(sys.argv[1]), sys.argv[2] == "live"
        self.rng, self.cases = np.random.default_rng(int(self.is_live)), {}

    def shaken(self, array):
        fan_in = np.prod(array.shape[:-1]) if array.ndim > 1 else 10
        return (self.rng.normal(size=array.shape) * np.sqrt(2 / fan_in)).astype(np.float32)

    def add(self, file, shape, params, step, *, asks=(), pixels=False, **answers):
        """`step` gives the `action` for a batch, and any other outputs by rlzoo's names for them.

        `asks` has the keys of the questions, and `answers` the arguments of `rlzoo.load`.
        """
        given, results = observations(shape, pixels), {}
        for t in range(STEPS):
            obs = {key: x[t] for key, x in given.items()} if isinstance(given, dict) else given[t]
            for name, value in step(obs).items():
                results.setdefault(name, []).append(np.asarray(value).tolist())
        facts = {"shape": shape, "pixels": pixels, "params": int(params), "asks": sorted(asks)}
        self.cases[file] = facts | {"answers": answers, "results": results}
        (self.folder / "cases.json").write_text(json.dumps(self.cases))


def record(library, folder, mode):
    """In a process of its own, since neither JAX nor Keras can be imported and then forgotten."""
    with oracle(ORACLES[library]):
        settings = {"KERAS_BACKEND": "torch", "KERAS_HOME": str(folder.parent / "keras-home")}
        settings |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", f"tests.checkpoints.recorded.record_{library}"]
        folder.mkdir()
        subprocess.run([*command, folder, mode], env=os.environ | settings, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ORACLES:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch, name), "small")
            for marker in list(Path(scratch).rglob("commit_success.txt")):
                # Orbax writes the folder's absolute path into it.
                marker.unlink()
            shutil.make_archive(HERE / name, "zip", Path(scratch, name))
