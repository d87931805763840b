"""With the same weights, DreamerV3 computes what RLlib's own classes do."""

import math

import pytest
import torch
from torch.nn import functional

from rlzoo import create_model
from rlzoo.contract.returns import symlog
from tests.support import close, copy_weights, count, shaken

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

from ray.rllib.algorithms.dreamerv3.dreamerv3_catalog import DreamerV3Catalog

B, T = 2, 4
SIZES = {
    "XS": ("dreamerv3-xs", {}),
    "S": ("dreamerv3-s", {}),
    "M": ("dreamerv3-s", {"width": 640, "depth": 3, "recurrent_size": 1024}),
    "L": ("dreamerv3-s", {"width": 768, "depth": 4, "recurrent_size": 2048}),
    "XL": ("dreamerv3-s", {"width": 1024, "depth": 5, "recurrent_size": 4096}),
}
CHANNELS = {"M": 48, "L": 64, "XL": 96}


def built(size, obs, act):
    """Ours, and RLlib's world model, actor and critic."""
    name, options = SIZES[size]
    if "x" in obs and size in CHANNELS:
        options = options | {"encoder.channels": CHANNELS[size]}
    model = create_model(name, obs, act, options=options)
    catalog = DreamerV3Catalog(
        model.obs_space, model.act_space, {"model_size": size, "batch_length_T": T}
    )
    catalog.is_gray_scale = obs.endswith("x1")
    coders = {"encoder": catalog.build_encoder("torch"), "decoder": catalog.build_decoder("torch")}
    world = catalog.build_world_model("torch", **coders)
    return model, world, catalog.build_actor("torch"), catalog.build_critic("torch")


def pairs(model, world, actor, critic):
    return [
        (model.start, [world.initial_h]),
        (model.encoder, world.encoder),
        (model.recurrence, world.sequence_model),
        (model.posterior, [world.posterior_mlp, world.posterior_representation_layer]),
        (model.prior, world.dynamics_predictor),
        (model.reward, world.reward_predictor),
        (model.continues, world.continue_predictor),
        (model.decoder, world.decoder),
        (model.actor, [actor.mlp, *([actor.std_mlp] if model.layout.means else [])]),
        (model.critic, [critic.mlp, critic.return_layer]),
    ]


def noise_for(z):
    """So far out that the draw is this one-hot, however unlikely it is."""
    return 20 * z.detach().round() - 10


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("obs", "act"), [("64x64x3", "box:5"), ("64x64x1", "18"), ("39", "box:4")])
def test_every_size_has_rllibs_count(size, obs, act):
    with torch.device("meta"):
        model, world, actor, critic = built(size, obs, act)
    averaged = count(critic.mlp_ema) + count(critic.return_layer_ema)
    assert count(model) == count(world) + (count(actor) - 2) + (count(critic) - averaged)


@pytest.mark.parametrize(
    ("size", "obs", "act"),
    [
        ("XS", "64x64x3", "6"),
        ("XS", "5", "3"),
        ("S", "7", "box:3"),
        pytest.param("S", "64x64x1", "box:2", marks=pytest.mark.exhaustive),
    ],
)
def test_sequences_and_dreams_equal_rllibs(size, obs, act):
    model, *theirs = built(size, obs, act)
    world, actor, critic = map(shaken, theirs)
    for ours, other in pairs(model, *theirs):
        copy_weights(ours, other)
    inputs = model.example_inputs(B, T)
    inputs["obs"] = inputs["obs"] if "x" in obs else 30 * inputs["obs"]
    reset = torch.tensor([[0, 0, 1, 0], [0, 1, 0, 0]], dtype=torch.bool)

    def floats(action):
        return action if model.layout.means else functional.one_hot(action, int(act)).float()

    first = reset | (torch.arange(T) == 0)
    wanted = world.forward_train(
        inputs["obs"] / 128 - 1 if "x" in obs else inputs["obs"],
        floats(inputs["prev_action"]).roll(-1, 1),
        first,
    )
    h, z = wanted["h_states_BxT"], wanted["z_posterior_states_BxT"]
    noise = noise_for(z).unflatten(0, (B, T))
    outputs, state = model(inputs | {"noise.latent": noise}, None, reset)
    got = {name: x.flatten(0, 1) for name, x in outputs.items()}
    close(got["z"], z)
    close(got["posterior"], wanted["z_posterior_probs_BxT"])
    close(got["prior"], wanted["z_prior_probs_BxT"])
    close(got["reconstruction"].flatten(1), wanted["obs_distribution_means_BxT"], 1e-4)
    target = model.reconstruction_targets(inputs)["reconstruction"]
    close(target.flatten(0, 1), wanted["sampled_obs_symlog_BxT"])

    def same_heads(got, h, z):
        close(got["h"], h)
        for name, head in (("reward", world.reward_predictor), ("value", critic)):
            mean, logits = head(h, z, return_logits=True)
            close(got[f"{name}_logits"], logits)
            close(symlog(got[name]), mean, 1e-4)
        close(got["continue_logit"], world.continue_predictor(h, z, True)[1].logits)
        box = [got["mean"], got["log_std"].exp()] if model.layout.means else [got["logits"]]
        close(torch.cat(box, -1), actor(h, z, return_distr_params=True)[1])

    same_heads(got, h, z)

    # Through z, the reconstruction's gradient reaches the start and the encoder.
    ours = torch.autograd.grad(
        got["reconstruction"].square().mean(), [model.start.h, next(model.encoder.parameters())]
    )
    loss = wanted["obs_distribution_means_BxT"].square().mean()
    others = torch.autograd.grad(loss, [world.initial_h, next(world.encoder.parameters())])
    for own, other in zip(ours, others, strict=True):
        close(own / other.abs().max(), other / other.abs().max(), 1e-3)

    action = inputs["prev_action"][:, 0]
    h = world.sequence_model(floats(action), state["h"], state["z"])
    z, prior = world.dynamics_predictor(h, return_z_probs=True)
    dreamed, _ = model.imagine(state, action, noise_for(z))
    close(dreamed["prior"], prior)
    same_heads(dreamed, h, z)

    start = model.initial_state(1)
    for name, value in world.get_initial_state().items():
        close(start[name][0], value.float())


def test_dense_layers_start_as_rllibs_do():
    for ours, theirs in pairs(*built("XS", "64", "box:32")):
        theirs = theirs if isinstance(theirs, list) else [theirs]
        others = [p for x in theirs for p in ([x] if torch.is_tensor(x) else x.parameters())]
        for own, other in zip(ours.parameters(), others, strict=True):
            spread = other.detach().square().mean().sqrt()
            error = 5 * spread / math.sqrt(other.numel())
            assert abs(own.detach().square().mean().sqrt() - spread) <= error
