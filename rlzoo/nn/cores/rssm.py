"""DreamerV3's recurrent state-space model, and the dense block that all of DreamerV3 uses."""

import math

import torch
from torch import Tensor, nn

from rlzoo.nn.cores.core import stacked, unstacked
from rlzoo.nn.layers.by_name import initialised
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, cast, cleared, join

#: The authors' factor makes up for cutting the normal at two sigmas, which RLlib does not do.
INIT = "xavier_normal(gain=1.1368472343385565)"
NORM_EPS = 1e-3


class RSSM(nn.Module):
    """The recurrent state-space model of DreamerV3 (Hafner et al., 2023).

        h = recurrence(previous h, previous z, previous action)
        z ~ posterior(embedding, h) after an observation, or z ~ prior(h) in imagination

    [B, T, embedding], [B, T, actions] -> `h`, [B, T, size], and the one-hots `z` with their
    `posterior` and `prior`, [B, T, latents, classes] each. The hidden state is the last `h` and
    `z`, and `started`, which is 0 until an episode's first step. `noise` is unit normal and shaped
    as `z`; it samples `z`, which is the mode without it.

    >>> rssm = RSSM(embedding=48, actions=6, size=64, latents=8, classes=16)
    >>> embedding, prev_action = torch.randn(4, 10, 48), torch.zeros(4, 10, 6)
    >>> seen, state = rssm(embedding, prev_action, noise=torch.randn(4, 10, 8, 16))
    >>> seen["h"].shape, seen["posterior"].shape == seen["prior"].shape
    (torch.Size([4, 10, 64]), True)
    >>> rssm.imagine_step(state["h"], state["z"], torch.zeros(4, 6))["z"].shape
    torch.Size([4, 8, 16])
    """

    def __init__(
        self,
        embedding: int,
        actions: int,
        size: int = 256,
        *,
        width: int = 256,
        latents: int = 32,
        classes: int = 32,
        unimix: float = 0.01,
    ) -> None:
        super().__init__()
        self.add_rssm(embedding, actions, size, width, (latents, classes), unimix)

    def add_rssm(
        self, embedding: int, actions: int, size: int, width: int, z: tuple[int, int], unimix: float
    ) -> None:
        """Create the layers. A subclass may call it later, to put layers of its own first."""
        self.start, self.restart, self.draw = LearnedStart(size), Restart(), OneHotSample()
        self.recurrence = Recurrence(math.prod(z) + actions, size, width)
        self.posterior = Categoricals(embedding + size, width, z, unimix)
        self.prior = Categoricals(size, width, z, unimix)

    def initial_state(self, batch: int) -> Tensors:
        # A first step takes h and z from the weights again, so that their gradients arrive.
        h, z = (x.detach() for x in self.start(self.prior))
        return {"h": h.repeat(batch, 1), "z": z.repeat(batch, 1, 1), "started": h.new_zeros(batch)}

    def forward(
        self,
        embedding: Tensor,
        prev_action: Tensor,
        state: Inputs | None = None,
        reset: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> tuple[Tensors, Tensors]:
        """What `observe` gives, with the `prior` at each step."""
        if state is None:
            state = self.initial_state(len(embedding))
        outputs, next_state = self.observe(embedding, prev_action, state, reset, noise)
        return outputs | {"prior": self.prior(outputs["h"])}, next_state

    def observe(
        self,
        embedding: Tensor,
        prev_action: Tensor,
        state: Inputs,
        reset: Tensor | None,
        noise: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        """`h`, `z` and `posterior` for [B, T] steps, or [B] for one; and the next hidden state."""
        start = self.start(self.prior)

        def step(
            state: Inputs, x: Tensor, action: Tensor, reset: Tensor | None, noise: Tensor | None
        ) -> Tensors:
            h = self.recurrence(*self.restart(state, action, reset, start))
            posterior = self.posterior(join([x, h]))
            return {"h": h, "z": cast(self.draw(posterior, noise), h.dtype), "posterior": posterior}

        if embedding.dim() == 2:
            outputs = step(state, embedding, prev_action, reset, noise)
            return outputs, state_after(outputs)
        absent = [None] * embedding.shape[1]
        resets, noises = (absent if x is None else unstacked(x) for x in (reset, noise))
        steps = []
        for now in zip(unstacked(embedding), unstacked(prev_action), resets, noises, strict=True):
            steps.append(step(state, *now))
            state = state_after(steps[-1])
        return {name: stacked([each[name] for each in steps]) for name in steps[0]}, dict(state)

    def imagine_step(
        self, h: Tensor, z: Tensor, action: Tensor, noise: Tensor | None = None
    ) -> Tensors:
        """The next `h`, the `prior` there, and a `z` from it."""
        h = self.recurrence(h, z, action)
        prior = self.prior(h)
        return {"h": h, "z": cast(self.draw(prior, noise), h.dtype), "prior": prior}


def state_after(step: Inputs) -> Tensors:
    """The hidden state that follows a step's `h` and `z`."""
    h = step["h"]
    return {"h": h, "z": step["z"], "started": h.new_ones(h.shape[:-1])}


def dense_blocks(features: int, width: int, depth: int) -> Stack:
    """`depth` linear layers without a bias, each followed by layer norm and SiLU."""
    layers: list[nn.Module] = []
    for _ in range(depth):
        linear = initialised(nn.Linear(features, width, bias=False), INIT, "default")
        layers += [linear, nn.LayerNorm(width, NORM_EPS), nn.SiLU()]
        features = width
    return Stack(layers, width)


def dreamer_mlp(
    features: int, width: int, depth: int, outputs: int, init: str = INIT, bias_init: str = "zeros"
) -> Stack:
    """Dense blocks, then a linear layer with these initialisers."""
    blocks = dense_blocks(features, width, depth)
    return Stack([*blocks, initialised(nn.Linear(width, outputs), init, bias_init)], outputs)


def with_uniform(logits: Tensor, share: float) -> Tensor:
    """Probabilities over the last axis, of which this share is spread evenly."""
    return (1 - share) * logits.softmax(-1) + share / logits.shape[-1]


class Recurrence(nn.Module):
    """h, z and an action -> the next h: a block, then a GRU with one norm over its gates."""

    def __init__(self, features: int, size: int, width: int) -> None:
        super().__init__()
        self.block = dense_blocks(features, width, 1)
        self.gates = initialised(nn.Linear(size + width, 3 * size, bias=False), INIT, "zeros")
        self.norm = nn.LayerNorm(3 * size, NORM_EPS)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = self.block(join([z.flatten(-2), action]))
        gates: Tensor = self.norm(self.gates(join([h, x])))
        reset, candidate, update = gates.chunk(3, -1)
        update = (update - 1).sigmoid()
        return update * (reset.sigmoid() * candidate).tanh() + (1 - update) * h


class Categoricals(nn.Module):
    """[..., features] -> [..., latents, classes] probabilities."""

    def __init__(self, features: int, width: int, shape: tuple[int, int], unimix: float) -> None:
        super().__init__()
        self.shape, self.unimix = shape, unimix
        # A bias of zero would leave all classes tied at the start, where h is zero.
        self.layers = dreamer_mlp(features, width, 1, math.prod(shape), bias_init="default")

    def forward(self, x: Tensor) -> Tensor:
        return with_uniform(at_least_float32(self.layers(x)).unflatten(-1, self.shape), self.unimix)


class OneHotSample(nn.Module):
    """[..., classes] probabilities -> a one-hot sample that has their gradient.

    The noise is unit normal. Zeros, or none, give the mode.
    """

    def forward(self, probs: Tensor, noise: Tensor | None) -> Tensor:
        scores = probs
        if noise is not None:
            # Each class waits an exponential time at its own rate, and the first to end wins.
            uniform = 0.5 + 0.5 * (at_least_float32(noise) / math.sqrt(2)).erf()
            scores = probs / -uniform.clamp(1e-7, 1 - 1e-7).log()
        # The difference also keeps a NaN, which the argmax alone would hide.
        return _mode(scores) + (probs - probs.detach())


class LearnedStart(nn.Module):
    """The learned first h, and the prior's mode there as the first z, for a batch of one."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.h = nn.Parameter(torch.zeros(size))

    def forward(self, prior: Categoricals) -> tuple[Tensor, Tensor]:
        h = self.h.tanh().unsqueeze(0)
        return h, cast(_mode(prior(h)), h.dtype)


class Restart(nn.Module):
    """Replaces h, z and the action by the learned start and zeros where an episode starts."""

    def forward(
        self, state: Inputs, action: Tensor, reset: Tensor | None, start: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        # No discrete action stands for none, so the state itself tells the first step.
        first = state["started"] == 0
        first = first if reset is None else first | reset
        h = torch.where(first[:, None], start[0], state["h"])
        return h, torch.where(first[:, None, None], start[1], state["z"]), cleared(action, first)


def _mode(scores: Tensor) -> Tensor:
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(-1, keepdim=True) == classes).to(scores.dtype)
