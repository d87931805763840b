"""The options that other libraries' policies need, each against its arithmetic."""

import math

import pytest
import torch
from torch.nn.functional import layer_norm, softplus

import rlzoo
from tests.support import close, count, lively

BARE = {"encoder.hiddens": []}
UNBOUNDED = "Box(-inf, inf, (2,))"
X = torch.linspace(-4, 4, 30).reshape(2, 5, 3)


def outputs(model):
    return model({"obs": X})[0]


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, lambda x, var: (x - 1) / (var + 0.1).sqrt()),
        ({"normalize_eps_on": "std"}, lambda x, var: (x - 1) / (var.sqrt() + 0.1)),
        ({"normalize_clip": 2}, lambda x, var: ((x - 1) / (var + 0.1).sqrt()).clamp(-2, 2)),
        ({"clip": 2, "scale": 3}, lambda x, var: (3 * x.clamp(-2, 2) - 1) / (var + 0.1).sqrt()),
    ],
)
def test_normalisers(options, formula):
    encoder = {"hiddens": [], "normalize": True, "normalize_eps": 0.1, **options}
    model, var = lively("mlp", "3", options={"encoder": encoder}), torch.tensor([0.0, 0.5, 9.0])
    model.encoder.streams[0].standardize.mean.fill_(1)
    model.encoder.streams[0].standardize.var.copy_(var)
    close(outputs(model)["features"], formula(X, var))


@pytest.mark.parametrize("actors", [True, False])
def test_only_one_side_standardises(actors):
    options = {"encoder.normalize": actors, "encoder.critic_normalize": not actors}
    keys = lively("sb3-mlp", options=options).state_dict()
    assert [key.startswith("encoder") for key in keys if key.endswith("mean")] == [actors]


@pytest.mark.parametrize(("form", "std"), [("plain", torch.abs), ("softplus", softplus)])
def test_a_std_that_is_no_log(form, std):
    options = {"head.std_form": form, "head.log_std_init": -1.0}
    model = rlzoo.create_model("sb3-mlp", "3", "box:2", options=options)
    close(outputs(model)["log_std"], torch.full((2, 5, 2), -1.0))
    close(std(model.head.log_std.weight).log(), torch.full((2,), -1.0))
    model = lively("mlp", "3", "box:2", options={"head.std_form": form, **BARE})
    learned = model.head.out(X)[..., 2:]
    close(outputs(model)["log_std"].exp()[learned > 0], std(learned)[learned > 0])
    assert outputs(model)["log_std"].isfinite().all()


@pytest.mark.parametrize(
    ("act", "head", "formula"),
    [
        (UNBOUNDED, {}, lambda y: y),
        ("Box(0, 4, (2,))", {"rescale": True}, lambda y: 2 + 2 * y.clamp(-1, 1)),
        (UNBOUNDED, {"mean_activation": "tanh", "mean_scale": 3}, lambda y: 3 * y.tanh()),
        (UNBOUNDED, {"mean_clip": 2, "mean_bound": "tanh"}, lambda y: 2 * (y / 2).tanh()),
        (
            "Box(0, 4, (2,))",
            {"kind": "deterministic", "mean_scale": 2},
            lambda y: 2 + 2 * (2 * y.tanh()).clamp(-1, 1),
        ),
        (
            UNBOUNDED,
            {"kind": "deterministic", "rescale": False, "mean_activation": "none"},
            lambda y: y,
        ),
    ],
)
def test_bounding(act, head, formula):
    model = lively("mlp", "3", act, options={"head": head | {"output_bias": False}, **BARE})
    (weight,) = model.head.parameters()
    dist = model.distribution(outputs(model))
    close(dist.to_action(dist.mode()), formula(X @ weight[:2].T))


def test_a_beta_head():
    model = lively("mlp", "3", "Box(-1, 3, (2,))", options={"head.kind": "beta", **BARE})
    wanted = torch.distributions.Beta(*(softplus(model.head.layers(X)) + 1).chunk(2, -1))
    dist, unit = model.distribution(outputs(model)), wanted.sample()
    close(dist.mode(), 4 * wanted.mean - 1)
    close(dist.log_prob(4 * unit - 1), (wanted.log_prob(unit) - math.log(4)).sum(-1), 1e-3)


@pytest.mark.parametrize(("into", "around"), [(True, False), (False, True), (True, True)])
def test_a_core_with_a_norm_and_the_observation_beside_it(into, around):
    core = {"kind": "gru", "size": 4, "norm": True, "concat_input": into, "concat_output": around}
    model = lively("mlp", "3", options={"encoder.hiddens": [5], "core": core, "shared": "encoder"})
    x, hidden = X[:, 0], model.encoder.dense(X[:, 0])
    y = model.core.cells[0](torch.cat([hidden, x], -1) if into else hidden)
    y = layer_norm(y, (4,), model.core_norm.weight, model.core_norm.bias)
    close(outputs(model)["features"][:, 0], torch.cat([y, x], -1) if around else y)


@pytest.mark.parametrize(
    ("critic", "params"),
    [
        ({"core": "none"}, 3 + 1),
        ({"core": "gru", "core_size": 2}, 3 * 2 * (3 + 2 + 2) + 2 + 1),
        ({"core_layers": 2}, 4 * 4 * (3 + 4 + 2) + 4 * 4 * (4 + 4 + 2) + 4 + 1),
    ],
)
def test_a_critic_with_a_core_of_its_own(critic, params):
    options = {"shared": False, "core.size": 4, "neck.hiddens": [], "critic": critic}
    model = lively("lstm", "3", options=options)
    assert count(model.critic) == params
    assert outputs(model)["value"].shape == (2, 5)


def test_a_norm_after_the_activation():
    options = {"encoder": {"hiddens": [4], "norm": True, "norm_after": True}}
    model = lively("mlp", "3", options=options)
    linear, _, norm = model.encoder.dense
    close(outputs(model)["features"], norm(linear(X).tanh()))


def test_max_pooling_after_a_conv_and_over_the_last_map():
    encoder = {"filters": [[3, 3, 1, "valid"], [4, 2, 1, "valid"]], "pools": [[3, 2, 1], []]}
    options = {"encoder": encoder | {"flatten": "max", "hiddens": [], "layout": "chw"}}
    model, x = (
        lively("vision", "Box(-1,1,(2,11,9))", "3", options=options),
        torch.randn(4, 2, 11, 9),
    )
    first, second = (m for m in model.encoder.modules() if isinstance(m, torch.nn.Conv2d))
    wanted = second(torch.max_pool2d(first(x).relu(), 3, 2, 1)).relu().amax((2, 3))
    close(model.encoder({"obs": x}), wanted)
    for pools, cause in [([[2, 2, 2], []], "half the kernel"), ([[]], "a row for each")]:
        with pytest.raises(rlzoo.RlzooError, match=cause):
            lively("vision", "9x9x2", "3", options={"encoder": encoder | {"pools": pools}})
