"""The training scripts run, and their live Actor follows the updates. Solving takes minutes."""

import runpy
import sys
from functools import partial

import pytest
import torch

import rlzoo
from tests.support import ROOT, close, observations


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ppo", "--total-steps 1024"), ("sac", "--total-steps 12 --learning-starts 8")],
)
def test_a_training_script_runs(name, arguments, tmp_path, monkeypatch):
    script = str(ROOT / "examples" / f"train_{name}.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    # Choosing a back end would take longer than all the rest.
    monkeypatch.setattr(rlzoo, "Actor", partial(rlzoo.Actor, backend="eager"), raising=False)
    names = runpy.run_path(script, run_name="__main__")
    saved, actor = rlzoo.load(f"{name}.safetensors"), names["actor"]
    torch.manual_seed(1)
    start = rlzoo.create_model(names["args"].model, saved.obs_space, saved.act_space)
    assert not any(map(torch.equal, saved.parameters(), start.parameters()))
    actor.deterministic, obs = True, observations(saved, actor.num_envs, 0)
    fresh = rlzoo.Actor(saved, num_envs=actor.num_envs, deterministic=True)
    close(actor.step(obs).log_prob, fresh.step(obs).log_prob)
