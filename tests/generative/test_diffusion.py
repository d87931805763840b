"""Diffusion Policy, against diffusers' schedulers and its U-Net written out."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.build import plan_model
from tests.oracles import oracle
from tests.support import CATALOG, SMALL, close, count, lively, shaken

NAME = "diffusion-policy"


def tiny(act="box:2", **options):
    changed = {key.replace("__", "."): value for key, value in options.items()}
    return lively(NAME, "3", act, options=SMALL[NAME] | changed)


@pytest.fixture(scope="module")
def schedulers():
    with oracle("diffusers"):
        from diffusers.schedulers.scheduling_ddim import DDIMScheduler
        from diffusers.schedulers.scheduling_ddpm import DDPMScheduler

        yield {"ddpm": DDPMScheduler, "ddim": DDIMScheduler}


def costs(observed, entries):
    """The parameters and the MACs of one pass of the U-Net, at its default widths."""
    layers = [(256, 1024, 1), (1024, 256, 1), (256 * 5, 256, 16), (256, entries, 16)]
    norms = 2 * 256
    stages = [(entries, 256, 16), (256, 512, 8), (512, 1024, 4), (1024, 1024, 4)]
    for first, c, length in (*stages, (2048, 512, 4), (1024, 256, 8)):
        for given in (first, c):
            layers += [(5 * given, c, length), (5 * c, c, length), (256 + 2 * observed, 2 * c, 1)]
            layers += [(given, c, length)] * (given != c)
            norms += 4 * c
    layers += [(3 * 256, 256, 8), (3 * 512, 512, 4), (4 * 512, 512, 4), (4 * 256, 256, 8)]
    return norms + sum((n + 1) * c for n, c, _ in layers), sum(map(math.prod, layers))


def test_the_count_on_any_spaces():
    assert costs(20, 2)[0] == 65_783_298
    assert count(plan_model(CATALOG.get(NAME), "53", "box:7").outline()) == costs(53, 7)[0]


def test_a_decision_costs_all_its_steps_and_is_spread_over_the_chunk(cli):
    one = costs(20, 2)[1]
    shown = cli("inspect", NAME, "--set", "diffusion.steps=10", "--json").json
    wanted = {"macs": 10 * one, "passes": 10, "chunk": 8, "macs_per_step": 10 * one // 8}
    assert shown["decision"] == wanted and shown["macs"]["inference"] == 10 * one
    assert any("no log-probability" in note for note in shown["notes"])


@torch.no_grad()
def test_the_u_net_written_out():
    unet = tiny(unet__channels=[4, 8, 12], chunk__horizon=8).unet
    actions, level, seen = torch.randn(5, 8, 2), torch.arange(5), torch.randn(5, 6)
    angles = level[:, None] * torch.exp(torch.arange(4) * -math.log(10_000) / 3)
    first, _, second = unet.condition.layers
    step = second(functional.mish(first(torch.cat([angles.sin(), angles.cos()], 1))))
    condition = functional.mish(torch.cat([step, seen], 1))

    def unit(layers, x):
        conv, norm = layers[:2]
        x = functional.conv1d(x, conv.weight, conv.bias, padding=2)
        return functional.mish(functional.group_norm(x, 2, norm.weight, norm.bias))

    def blocks(stage, x):
        for block in stage.blocks:
            scale, shift = block.film(condition).reshape(5, 2, -1, 1).unbind(1)
            kept = (block.shortcut or nn.Identity())(x)
            x = unit(block.second, scale * unit(block.first, x) + shift) + kept
        return x

    half = blocks(unet.down[0], unet.down[0].halve(blocks(unet.first, actions.mT)))
    quarter = blocks(unet.down[1], unet.down[1].halve(half))
    x = blocks(unet.middle, quarter)
    for up, skip in zip(unet.up, (quarter, half), strict=True):
        x = up.stretch(blocks(up, torch.cat([x, skip], 1)))
    close(unet(actions, level, seen), unet.out[3](unit(unet.out, x)).mT)


@pytest.mark.parametrize(
    ("sampler", "levels", "steps"),
    [("ddpm", 100, 100), ("ddpm", 100, 7), ("ddim", 100, 10), ("ddim", 20, 6), ("ddim", 20, 1)],
)
@torch.no_grad()
def test_sampling_equals_diffusers(schedulers, sampler, levels, steps):
    model = tiny(diffusion__levels=levels, diffusion__steps=steps, diffusion__sampler=sampler)
    theirs = schedulers[sampler](levels, beta_schedule="squaredcos_cap_v2", clip_sample=True)
    theirs.set_timesteps(steps)
    obs, start = torch.randn(4, 2, 3), torch.randn(4, 6, 2)
    x, generator = start, torch.Generator().manual_seed(1)
    for level in theirs.timesteps:
        predicted = model.unet(x, level, obs.flatten(1))
        x = theirs.step(predicted, level, x, generator=generator).prev_sample

    inputs = {"obs": obs, "noise.start": start[:, None].expand(4, 2, 6, 2)}
    if sampler == "ddpm":
        generator.manual_seed(1)
        drawn = torch.stack([torch.randn(4, 6, 2, generator=generator) for _ in range(steps)], 1)
        inputs["noise.steps"] = drawn[:, None].expand(4, 2, steps, 6, 2)
    # The horizon starts at the older observation, so the first action lies in the past.
    close(model(inputs)[0]["action_chunk"][:, 1], x[:, 1:4], 1e-4)
    assert (x.abs() < 0.99).any()


@torch.no_grad()
def test_training_noises_the_target_as_diffusers_does(schedulers):
    model = tiny("Box(2, 6, (2,))", diffusion__levels=100)
    theirs = schedulers["ddpm"](100, beta_schedule="squaredcos_cap_v2")
    obs, target, added = torch.randn(3, 3), torch.rand(3, 6, 2) * 2 - 1, torch.randn(3, 6, 2)
    level, padding = torch.tensor([0, 42, 99]), torch.arange(6) >= torch.tensor([[6], [4], [1]])
    inputs = {"obs": obs, "target_chunk": 4 + 2 * target, "target_padding": padding}
    inputs |= {"noise.added": added, "noise.level": torch.special.ndtri((level + 0.5) / 100)}
    outputs, _ = model({n: x[:, None] for n, x in inputs.items()}, only=["loss"])
    predicted = model.unet(theirs.add_noise(target, added, level), level, obs.repeat(1, 2))
    close(outputs["loss"][:, 0], ((predicted - added) ** 2 * ~padding[..., None]).mean((1, 2)))


def test_actions_are_mapped_onto_the_bounds():
    inputs = {"obs": torch.randn(2, 1, 3), "noise.start": torch.randn(2, 1, 6, 2)}
    unit, wide = tiny(), tiny("Box([2, -8], [6, 0], (2,))")
    wide.load_state_dict(unit.state_dict())
    wanted = torch.tensor([4, -4]) + torch.tensor([2, 4]) * unit(inputs)[0]["action_chunk"]
    close(wide(inputs)[0]["action_chunk"], wanted)


@pytest.mark.parametrize("envs", [1, 2, 6])
@torch.no_grad()
def test_the_actors_quicker_convs_change_nothing(envs, monkeypatch):
    monkeypatch.setattr("rlzoo.runtime.backends.tuning._MANY_WEIGHTS", 1)
    few = {"diffusion__levels": 100, "diffusion__steps": 2}
    actor = rlzoo.Actor(tiny(**few), num_envs=envs, backend="eager", deterministic=True)
    model, obs = shaken(tiny(**few), 0.1), torch.randn(envs, 1, 3)
    actor.load_weights(model)
    actor(obs[:, 0].numpy())
    wanted = model({"obs": obs})[0]["action_chunk"][:, 0]
    close(torch.from_numpy(actor.state["action_chunk"]), wanted, 1e-4)
    assert (wanted.abs() < 0.99).any()


def test_few_steps_choose_ddim_and_keep_the_weights():
    whole, few = tiny(), tiny(diffusion__steps=2)
    few.load_state_dict(whole.state_dict())
    assert "noise.steps" in whole.input_ports and "noise.steps" not in few.input_ports


def test_the_window_repeats_the_first_observation_of_an_episode():
    model = tiny(chunk__window=3)
    x, reset = torch.arange(5.0).reshape(1, 5, 1).expand(1, 5, 3), torch.arange(5)[None] == 3
    seen, _ = model.window(x, model.initial_state(1), reset)
    assert seen[0, :, ::3].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4]]


def test_diagnose_says_when_it_takes_fewer_steps(monkeypatch):
    monkeypatch.setattr("rlzoo.analysis.health.diagnosis._MOST_MACS", 1)
    report = rlzoo.diagnose(tiny(), torch.randn(8, 3).numpy())
    assert any("4 denoising steps in place of 5" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"diffusion.steps": 6}, "more than diffusion.levels=5"),
        ({"unet.channels": [4, 7]}, "multiples of unet.groups=2"),
        ({"unet.channels": []}, "at least one"),
        ({"unet.kernel": 4}, "be odd"),
        ({"unet.step_size": 7}, "be even"),
        ({"chunk.horizon": 7}, "a multiple of 2"),
        ({"chunk.played": 6}, "holds 5 actions from the present on"),
    ],
)
def test_options_that_cannot_be_built(options, cause):
    with pytest.raises(RlzooError, match=cause):
        create_model(NAME, options=SMALL[NAME] | options)
