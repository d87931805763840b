"""Holding a checkpoint's model to what its own library computes."""

import numpy as np
import torch

import rlzoo


def steps(*shape, count=4, batch=3):
    """Observations large enough to reach a normaliser's clip."""
    return 4 * torch.randn(count, batch, *shape)


def shake_statistics(*modules):
    with torch.no_grad():
        for module in modules:
            for name, buffer in module.named_buffers():
                if name.endswith("mean"):
                    buffer.normal_()
                elif name.endswith(("var", "variance")):
                    # Some small enough for the place of epsilon to matter.
                    buffer.uniform_(0.03, 1.5).square_()
            for normaliser in (m for m in module.modules() if hasattr(m, "_std")):
                if hasattr(normaliser, "_var"):
                    normaliser._std.copy_(normaliser._var.sqrt())


def hold(model, observations, act):
    """`act` is the library's deterministic step, with its own memory."""
    actor = rlzoo.Actor(model, num_envs=observations.shape[1], backend="eager", deterministic=True)
    for obs in observations:
        with torch.no_grad():
            wanted = np.asarray(act(obs))
        got = actor(obs.numpy())
        np.testing.assert_allclose(got, wanted.reshape(got.shape), atol=1e-4, rtol=0)


def first_outputs(model, inputs):
    inputs = inputs if isinstance(inputs, dict) else {"obs": inputs}
    with torch.no_grad():
        results = model({name: x[:, None] for name, x in inputs.items()})[0]
    return {name: x[:, 0] for name, x in results.items()}


def counted(cli, path, *flags):
    return cli("inspect", path, "--json", *flags).json["params"]["total"]
