"""DreamerV3 beyond what RLlib's classes take: other spaces, its draws, training and acting."""

import re

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.policy import exported_step, verified
from tests.support import close, count, lively, observations

TINY = {"width": 16, "recurrent_size": 8, "latents": 4, "classes": 5}
IMAGES = TINY | {"encoder.channels": 2}
MIXED = "Dict(image=21x18x3, x=2x3, n=discrete:4)", "Tuple(box:2, discrete:3, multibinary:2)"


def tiny(obs="3", act="4"):
    return lively("dreamerv3-xs", obs, act, options=IMAGES if re.search(r"\dx\d", obs) else TINY)


def noisy(model, batch, time):
    return model.example_inputs(batch, time) | {"noise.latent": torch.randn(batch, time, 4, 5)}


def test_counts_and_costs_by_arithmetic():
    assert count(create_model("dreamerv3-xs", "4", "2")) == 3_157_509
    summary = rlzoo.summarize(create_model("dreamerv3-xs", "7", "box:3", options=TINY))
    d, h, z, a = 16, 8, 20, 3
    recurrence, prior = (z + a) * d + (h + d) * 3 * h, h * d + d * z
    actor, others = 2 * ((h + z) * d + d * a), 3 * (h + z) * d + d * (255 + 255 + 1)
    acting = 7 * d + recurrence + (d + h) * d + d * z + prior + actor
    assert summary.macs.inference == acting
    assert summary.macs.total == acting + prior + others + (h + z) * d + d * 7
    assert summary.imagined_step.macs == recurrence + prior + actor + others


def test_draws_follow_the_posterior_and_no_noise_gives_its_mode():
    model, rows = tiny(), 20_000
    one = model.example_inputs(1, 1)
    same = {name: x.expand(rows, *x.shape[1:]) for name, x in one.items()}
    drawn, _ = model(same | {"noise.latent": torch.randn(rows, 1, 4, 5)}, only=["z", "posterior"])
    close(drawn["z"].mean(0), drawn["posterior"][0], 0.015)
    assert drawn["z"].unique().tolist() == [0, 1] and (drawn["z"].sum(-1) == 1).all()
    for given in (one, one | {"noise.latent": torch.zeros(1, 1, 4, 5)}):
        z = model(given)[0]["z"]
        assert torch.equal(z.argmax(-1), drawn["posterior"][:1].argmax(-1))


def test_a_state_of_zeros_starts_an_episode_and_reads_no_action():
    model = tiny()
    inputs = noisy(model, 2, 3)
    wanted = model(inputs)
    inputs["prev_action"][:, 0] = (inputs["prev_action"][:, 0] + 1) % 4
    close(model(inputs, {n: torch.zeros_like(x) for n, x in wanted[1].items()}), wanted)


def test_an_imagined_step_is_the_real_one_before_its_observation():
    model = tiny(*MIXED)
    inputs = noisy(model, 2, 4)
    # A Gaussian's samples often lie beyond the bounds.
    inputs["prev_action.0"][0] = torch.tensor([3.0, -2.0])
    outputs, _ = model(inputs)
    action = tuple(inputs[f"prev_action.{n}"][:, 1:] for n in range(3))
    dreamed, state = model.imagine({name: x[:, :-1] for name, x in outputs.items()}, action)
    for name in ("h", "prior"):
        close(dreamed[name], outputs[name][:, 1:])
    assert torch.equal(state["z"].argmax(-1), dreamed["prior"].argmax(-1))
    for wrong, cause in [
        (({}, action), "needs `h`"),
        ((state, tuple(x[0] for x in action)), "action.0 has shape"),
        ((state, action[:2]), r"action.2 must be a tensor .* shape \(2, 3, 2\)"),
        ((state, None), "action.0 must be a tensor"),
        ((state, action, torch.zeros(4, 5)), r"noise has shape \(4, 5\)"),
    ]:
        with pytest.raises(RlzooError, match=cause):
            model.imagine(*wrong)


def test_mixed_spaces_pass_the_checks_and_are_reconstructed_leaf_by_leaf():
    model = create_model("dreamerv3-xs", *MIXED, options=IMAGES, seed=0)
    rlzoo.check_model(model)
    inputs = model.example_inputs(2, 3)
    targets, (outputs, _) = model.reconstruction_targets(inputs), model(inputs)
    assert all(outputs[name].shape == x.shape for name, x in targets.items())
    close(targets["reconstruction.image"], inputs["obs.image"] / 128 - 1)
    close(targets["reconstruction.x"], inputs["obs.x"].sign() * inputs["obs.x"].abs().log1p())
    close(targets["reconstruction.n"], torch.eye(4)[inputs["obs.n"]])


def test_layouts_and_frames_are_reconstructed_as_they_came():
    last, first, frames = map(tiny, ("20x24x6", "6x20x24", "2x20x24x3"))
    inputs = last.example_inputs(2, 2)
    wanted = last(inputs)[0]["reconstruction"]
    for model, arranged in [
        (first, lambda x: x.movedim(-1, 2)),
        (frames, lambda x: torch.stack(x.split(3, -1), 2)),
    ]:
        model.load_state_dict(last.state_dict())
        outputs, _ = model(inputs | {"obs": arranged(inputs["obs"])})
        close(outputs["reconstruction"], arranged(wanted))


def test_legal_actions_share_the_softmax_however_likely_an_illegal_one_is():
    model = tiny()
    with torch.no_grad():
        model.actor.layers[-1].weight.zero_()
        model.actor.layers[-1].bias.copy_(torch.tensor([50, 0, np.log(3), 0]))
    mask = torch.tensor([[[False, True, True, False]]])
    logits = model(model.example_inputs() | {"action_mask": mask})[0]["logits"]
    close(logits.softmax(-1).flatten(), torch.tensor([0, 0.25, 0.745, 0]) / 0.995)


def test_only_runs_just_what_is_asked_for():
    model = tiny("8x8x1")
    inputs = noisy(model, 2, 2)
    whole, after = model(inputs)
    for name in whole:
        close(model(inputs, only=[name]), ({name: whole[name]}, after))
    ran = []
    for part in (model.actor, model.decoder, model.reward, model.continues):
        part.register_forward_hook(lambda *_: ran.append(1))
    model(inputs, only=["value"])
    assert not ran


def test_descent_lowers_the_world_models_loss_and_raises_a_dreamed_reward():
    model = create_model("dreamerv3-xs", "Dict(a=8x8x1, b=3)", "box:1", options=IMAGES, seed=0)
    inputs, groups = model.example_inputs(8, 3), model.parameter_groups()
    assert groups["actor"] == [*model.actor.parameters()] and not groups["shared"]
    assert groups["critic"] == [*model.critic.parameters()]
    reward, targets = 3 * inputs["prev_action"][..., 0], model.reconstruction_targets(inputs)

    def world():
        out, _ = model(inputs | {"noise.latent": torch.randn(8, 3, 4, 5)})
        errors = [(out[name] - x).square().flatten(2).sum(-1) for name, x in targets.items()]
        kl = (out["posterior"] * (out["posterior"] / out["prior"]).log()).sum((-2, -1))
        ends = -torch.nn.functional.logsigmoid(out["continue_logit"])
        terms = [*errors, model.bins.loss(out["reward_logits"], reward), ends, kl.clamp(min=1)]
        return torch.stack(terms).mean((1, 2))

    def dream():
        out, state = model(inputs, only=["mean", "log_std"])
        action = model.distribution(out).mode()[:, -1]
        return -model.imagine(state, action)[0]["reward"].mean()[None]

    for losses, group, steps in ((world, "world", 60), (dream, "actor", 10)):
        optimiser, before = torch.optim.Adam(groups[group], 1e-2), losses()
        for _ in range(steps):
            optimiser.zero_grad()
            losses().sum().backward()
            optimiser.step()
        after = losses()
        assert (after[:4] < before[:4]).all() and after.sum() < before.sum()


@pytest.mark.parametrize(
    "backend",
    ["onnx", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("native", "compile"))],
)
def test_a_back_end_acts_as_eager_does(backend):
    model = tiny("Dict(a=9x9x1, b=3)", "Tuple(box:2, discrete:3)")
    actors = [rlzoo.Actor(model, num_envs=3, backend=name, seed=1) for name in ("eager", backend)]
    for step in range(5):
        reset = np.arange(3) == step
        wanted, got = (actor(observations(model, 3, step), reset=reset) for actor in actors)
        close(got, wanted, 1e-4)


def test_a_nan_is_not_hidden_by_the_draw():
    actor = rlzoo.Actor(tiny(), backend="eager")
    with pytest.raises(RlzooError, match="NaN"):
        actor(np.array([[0, np.nan, 0]], np.float32))


@pytest.mark.parametrize(
    "suffix", ["onnx", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("pt2", "pt", "c"))]
)
def test_a_file_takes_the_latents_noise(suffix, tmp_path):
    written = rlzoo.export(tiny(), tmp_path / f"a.{suffix}")
    assert {"noise.latent", "prev_action"} <= set(written.inputs)


def test_a_file_may_break_a_tie_in_a_draw_but_may_not_draw_wrongly():
    model = lively("dreamerv3-xs", "3", "4", options=TINY | {"latents": 4000})
    step, flips = exported_step(model, ExportOptions()), []

    def off_by(error):
        def run(feeds):
            noise = feeds["noise.latent"]
            got = step(feeds | {"noise.latent": noise + error * (2 * torch.rand_like(noise) - 1)})
            flips.append(not torch.equal(got["next_state.z"], step(feeds)["next_state.z"]))
            return got

        return run

    verified(off_by(9e-5), step, None)
    assert any(flips)
    with pytest.raises(RlzooError, match=r"differs from the model in next_state\.z"):
        verified(off_by(1e-2), step, None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_fewer_bits_are_exported_though_they_tip_some_draws(dtype, tmp_path):
    model = create_model("dreamerv3-xs", "4", "2", seed=0)
    # One tipped draw changes every later step, so this is drift, and no fault of the file's.
    written = rlzoo.export(model, tmp_path / "a.onnx", dtype=dtype, allow_drift=True)
    assert written.drift.changed > 0.1


def test_what_it_cannot_read_is_said():
    notes = tiny("Dict(a=3, b=Text(4))", "Box(-inf, inf, (2,))").notes
    assert "obs.b is left out, since dreamerv3-xs cannot read" in notes[0]
    assert "means stay within -1..1" in notes[1]
    with pytest.raises(RlzooError, match="It needs a Box, Discrete"):
        create_model("dreamerv3-xs", "Text(4)")
    with pytest.raises(RlzooError, match="has 3 entries, but the action needs 4"):
        tiny("Dict(a=3, action_mask=multibinary:3)")
