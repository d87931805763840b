"""Sample Factory's own actor-critics, saved as its learner saves them."""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.oracles import oracle
from tests.support import close, count, shaken

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

VECTOR, IMAGE = Box(-9, 9, (5,)), Box(0, 255, (2, 36, 44), np.uint8)
TORQUE = Box(-np.inf, np.inf, (2,))
CONFIG = {
    "actor_critic_share_weights": True,
    "adaptive_stddev": True,
    "continuous_tanh_scale": 0.0,
    "decoder_mlp_layers": [],
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": [6],
    "encoder_mlp_layers": [8, 7],
    "initial_stddev": 1.0,
    "nonlinearity": "elu",
    "normalize_input": True,
    "normalize_input_keys": None,
    "normalize_returns": True,
    "obs_scale": 1.0,
    "obs_subtract_mean": 0.0,
    "policy_init_gain": 1.0,
    "policy_initialization": "torch_default",
    "rnn_num_layers": 1,
    "rnn_size": 6,
    "rnn_type": "gru",
    "use_rnn": True,
}


@pytest.fixture(scope="module")
def library():
    with oracle("sample_factory"), pytest.MonkeyPatch.context() as patch:
        # Only its workers need these.
        for name in ("signal_slot", "signal_slot.signal_slot"):
            patch.setitem(sys.modules, name, MagicMock())
        yield importlib.import_module("sample_factory.model.actor_critic")


def trained(library, folder, obs, act, settings):
    config = CONFIG | settings
    keyed = obs if isinstance(obs, Dict) else Dict(obs=obs)
    theirs = shaken(library.create_actor_critic(SimpleNamespace(**config), keyed, act))
    theirs.normalize_obs(
        {k: torch.tensor(np.array([s.sample() for _ in range(9)])) for k, s in keyed.items()}
    )
    (folder / "config.json").write_text(json.dumps(config))
    (path := folder / "checkpoint_p0" / "checkpoint_1.pth").parent.mkdir()
    torch.save({"model": theirs.state_dict(), "best_performance": np.float64(3)}, path)
    return theirs.eval(), path


@pytest.mark.parametrize(
    ("obs", "act", "settings"),
    [
        (VECTOR, TORQUE, {"obs_scale": 2.0, "obs_subtract_mean": 0.5}),
        (VECTOR, Discrete(4), {"rnn_type": "lstm", "rnn_num_layers": 2, "decoder_mlp_layers": [5]}),
        (VECTOR, Tuple([TORQUE, Discrete(3)]), {"use_rnn": False, "nonlinearity": "tanh"}),
        (VECTOR, Tuple([Discrete(2), Discrete(3)]), {"normalize_input": False}),
        (
            VECTOR,
            TORQUE,
            {
                "actor_critic_share_weights": False,
                "adaptive_stddev": False,
                "continuous_tanh_scale": 0.3,
                "decoder_mlp_layers": [5],
            },
        ),
        (IMAGE, Discrete(3), {"obs_scale": 255.0, "encoder_conv_architecture": "convnet_impala"}),
        (IMAGE, Discrete(3), {"obs_scale": 255.0, "encoder_conv_architecture": "resnet_impala"}),
        (
            Dict(obs=IMAGE, goal=VECTOR),
            Discrete(3),
            {
                "obs_scale": 255.0,
                "normalize_input_keys": ["goal"],
                "encoder_conv_architecture": "convnet_atari",
            },
        ),
    ],
)
def test_outputs_equal_the_librarys(library, tmp_path, obs, act, settings):
    theirs, path = trained(library, tmp_path, obs, act, settings)
    model = rlzoo.load(path, obs if isinstance(obs, Dict) else None, act)
    assert count(model) == read_checkpoint(path, LoadFlags()).params == count(theirs)
    inputs = model.example_inputs(2, 3)
    outputs, _ = model(inputs)
    names = [name for name in ("mean", "log_std", "logits") if name in outputs]
    state = torch.zeros(2, sum(x[0].numel() for x in model.initial_state(1).values()))
    for step in range(3):
        now = {name.removeprefix("obs."): x[:, step] for name, x in inputs.items()}
        wanted = theirs(theirs.normalize_obs(now), state)
        state = wanted["new_rnn_states"]
        close(torch.cat([outputs[n][:, step] for n in names], -1), wanted["action_logits"], 1e-4)
        close(outputs["value"][:, step], wanted["values"], 1e-4)


def test_what_is_not_said_is_asked_for(library, tmp_path, cli):
    theirs, path = trained(library, tmp_path, VECTOR, TORQUE, {})
    asked = cli("forward", path, status=2).err
    assert "--act discrete:4" in asked and "activation" not in asked
    (tmp_path / "config.json").unlink()
    assert cli("inspect", path, "--json").json["params"]["total"] == count(theirs)
    with pytest.raises(RlzooError, match=r"--set encoder\.activation=elu"):
        rlzoo.load(path, None, TORQUE)


@pytest.mark.parametrize("key", ["encoder_mlp_layers", "decoder_mlp_layers"])
def test_the_config_of_another_network_is_not_used(library, tmp_path, key):
    _, path = trained(library, tmp_path, VECTOR, TORQUE, {"decoder_mlp_layers": [5]})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: [8]}))
    with pytest.raises(RlzooError, match="does not describe this network"):
        rlzoo.load(path, act_space=TORQUE)


def test_without_the_config_the_shift_of_an_image_is_named(library, tmp_path):
    settings = {"obs_scale": 128.0, "obs_subtract_mean": 128.0, "use_rnn": False}
    theirs, path = trained(library, tmp_path, IMAGE, Discrete(3), settings)
    (tmp_path / "config.json").unlink()
    options = {"encoder.activation": "elu", "encoder.scale": 1 / 128}
    assert "--set encoder.offset" in str(rlzoo.load(path, options=options).assumptions)
    model = rlzoo.load(path, options=options | {"encoder.offset": -1})
    inputs = model.example_inputs(2, 1)
    wanted = theirs(theirs.normalize_obs({"obs": inputs["obs"][:, 0]}), torch.zeros(2, 1))
    close(model(inputs)[0]["logits"][:, 0], wanted["action_logits"], 1e-4)
