"""Files that the release saved from a user's code act as they did, also once saved again."""

import json

import numpy as np
import pytest

import rlzoo
from tests.released.observe import FILES

FOLDER = FILES / "own-code"
#: The release's deterministic and then sampled actions, on `observations`.
ACTIONS = json.loads((FOLDER / "actions.json").read_text())


def observations(space):
    ramp = np.arange(4 * np.prod(space.shape)).reshape(4, *space.shape)
    return (ramp * 37 % 256 if space.dtype == np.uint8 else 12 * np.cos(ramp)).astype(space.dtype)


def actions(model):
    actors = [
        rlzoo.Actor(model, num_envs=4, deterministic=deterministic, backend="eager", seed=0)
        for deterministic in (True, False)
    ]
    return [actor(observations(model.obs_space)).tolist() for actor in actors]


@pytest.mark.parametrize("name", ACTIONS)
def test_a_file_of_the_users_code(name, tmp_path):
    factory = f"{FOLDER}/nets.py:{name}"
    model = rlzoo.load(FOLDER / f"{name}.safetensors", factory=factory)
    rlzoo.save(model, tmp_path / "again.safetensors")
    for loaded in (model, rlzoo.load(tmp_path / "again.safetensors", factory=factory)):
        np.testing.assert_allclose(actions(loaded), ACTIONS[name], atol=1e-5)


def test_another_method_can_be_named_and_the_pixel_scale_stays():
    path, factory = FOLDER / "QNetwork.safetensors", f"{FOLDER}/nets.py:QNetwork"
    model = rlzoo.load(path, factory=factory, options={"call.method": "forward"})
    assert model.options["call.pixel_scale"] == 1 and "q" in model.output_ports
