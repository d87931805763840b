"""What d3rlpy's files need besides the actions, which test_recorded.py holds."""

import json

import pytest
import torch

import rlzoo
from rlzoo import RlzooError
from tests.checkpoints.frameworks.holding import counted
from tests.checkpoints.recorded.opening import cases_of, extracted


def test_several_q_networks_count_as_in_the_file(cli, tmp_path):
    params = cli("inspect", extracted("d3rlpy", "dqns/model.d3", tmp_path), "--json").json["params"]
    assert params["total"] == params["inference"] == cases_of("d3rlpy")["dqns/model.d3"]["params"]


@pytest.mark.parametrize(
    ("keys", "value", "reason"),
    [
        ("type", "crr", "crr, does not act by one pass"),
        ("params.actor_encoder_factory.type", "mine", "type mine"),
        ("params.actor_encoder_factory.params.activation", "geglu", "geglu"),
        ("params.observation_scaler.type", "tuple", "scaler is tuple"),
        ("params.action_scaler.type", "mine", "scaler is mine"),
    ],
)
def test_what_rlzoo_lacks_is_counted_and_named(cli, tmp_path, keys, value, reason):
    path = extracted("d3rlpy", "iql/model.pt", tmp_path)
    config = json.loads(path.with_name("params.json").read_text())
    *holders, key = keys.split(".")
    part = config["config"]
    for holder in holders:
        part = part[holder]
    part[key] = value
    path.with_name("params.json").write_text(json.dumps(config))
    assert counted(cli, path) == cases_of("d3rlpy")["iql/model.pt"]["params"]
    with pytest.raises(RlzooError, match=reason):
        rlzoo.load(path)


def test_a_model_of_the_data_shows_without_a_config(tmp_path):
    path = extracted("d3rlpy", "td3/model.pt", tmp_path)
    torch.save(torch.load(path) | {"vae_decoder": torch.nn.Linear(2, 2).state_dict()}, path)
    with pytest.raises(RlzooError, match="does not act by one pass"):
        rlzoo.load(path)
