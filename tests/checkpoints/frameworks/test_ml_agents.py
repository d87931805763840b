"""What ML-Agents' checkpoints need besides the actions, which test_recorded.py holds."""

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import RlzooError
from tests.checkpoints.frameworks.holding import counted, first_outputs, hold, steps
from tests.checkpoints.recorded.opening import cases_of, extracted
from tests.support import close

GAUSSIAN = "action_model._continuous_distribution"


def opened(folder, name):
    path = extracted("ml_agents", f"{name}/checkpoint.pt", folder)
    return path, torch.load(path)


def test_diff_holds_a_checkpoint_to_its_twin(cli, tmp_path):
    path, _ = opened(tmp_path, "branches_memory")
    twin, space = path.with_name("Agent-1.onnx"), "Dict(obs_0=3, obs_1=2)"
    assert "1,024 of 1,024" in cli("diff", path, twin, "--obs", space).out


def test_noise_is_a_third_too_and_stale_constants_do_not_matter(tmp_path):
    path, content = opened(tmp_path, "ppo")
    content["Policy"]["continuous_act_size_vector"] += 1
    torch.save(content, path)
    log_std = first_outputs(rlzoo.load(path), torch.randn(1, 5))["log_std"]
    close(log_std.exp(), content["Policy"][f"{GAUSSIAN}.log_sigma"].exp() / 3)


def test_a_file_of_2021_has_its_critic_in_the_policy(cli, tmp_path):
    path, content = opened(tmp_path, "ppo")
    actor = rlzoo.Actor(rlzoo.load(path), num_envs=3, backend="eager", deterministic=True)
    critic = {f"critic.{name}": x for name, x in content.pop("Optimizer:critic").items()}
    content["Policy"] = {
        name.replace("_body_endoder", "linear_encoder"): x
        for name, x in (content["Policy"] | critic).items()
        if "observation_encoder" not in name
    }
    torch.save(content, path)
    hold(model := rlzoo.load(path), steps(5), lambda obs: actor(obs.numpy()))
    assert "value" in model.output_ports
    assert counted(cli, path) == cases_of("ml_agents")["ppo/checkpoint.pt"]["params"]


def test_a_mixed_action_may_be_a_tuple(tmp_path):
    path, _ = opened(tmp_path, "mixed_shared")
    obs, own = steps(3)[0].numpy(), {"num_envs": 3, "backend": "eager", "deterministic": True}
    wanted = rlzoo.Actor(rlzoo.load(path), **own)(obs)
    choice, means = rlzoo.Actor(rlzoo.load(path, None, "Tuple(discrete:3, box:2)"), **own)(obs)
    assert (choice == wanted["discrete"]).all() and (means == wanted["continuous"]).all()
    with pytest.raises(RlzooError, match="fit an action"):
        rlzoo.load(path, None, "Tuple(discrete:4, box:2)")


def test_attention_is_counted_and_points_to_the_twin(cli, tmp_path):
    path, content = opened(tmp_path, "ppo")
    before = counted(cli, path)
    content["Policy"] |= nn.Linear(2, 2).state_dict(
        prefix="network_body.observation_encoder.rsa.q."
    )
    torch.save(content, path)
    assert counted(cli, path) == before + 6
    assert "Give the ONNX file" in cli("forward", path, status=2, columns=400).err
