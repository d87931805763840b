"""Checking an exported file against the eager model."""

from collections.abc import Callable

import torch

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.step import NEXT_STATE, POLICY, STATE, Step, example_feeds
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors

# Relative to the size of the values, with 1 as the least size.
TOLERANCE = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int8": 2.5e-1}
_BATCHES, _STEPS = (5, 1), 4


def exported_feeds(model: Model, batch: int, masked: bool, seed: int = 0) -> Tensors:
    """The inputs of an exported file, in which one bool mask stands for any mask leaves."""
    feeds = example_feeds(model, batch, seed)
    if not model.reads_mask_leaves:
        for leaf in model.mask_leaves:
            del feeds[leaf.key("obs")]
    generator = torch.Generator().manual_seed(seed)
    if masked:
        feeds[MASK] = torch.rand(batch, model.layout.logits, generator=generator) < 0.7
    if "reset" in feeds:
        feeds["reset"] = torch.arange(seed, seed + batch) % 3 == 2
    for name, value in feeds.items():
        if name.startswith(STATE) and value.is_floating_point():
            feeds[name] = torch.rand(value.shape, generator=generator, dtype=value.dtype) - 0.5
    return feeds


@torch.no_grad()
def verify(run: Callable[[Inputs], Tensors], model: Model, masked: bool, dtype: str) -> float:
    """The largest difference over several steps from a random state, with resets and masks."""
    step = Step(model, sample=False, expose=True)
    worst = 0.0
    for batch in _BATCHES:
        state: Tensors = {}
        for seed in range(_STEPS):
            feeds = exported_feeds(model, batch, masked, seed) | state
            wanted = step({name: value.clone() for name, value in feeds.items()})
            try:
                got = run(feeds)
            except Exception as error:
                raise RlzooError(
                    f"the exported file fails at batch {batch}: {first_line(error)}\n"
                    "Nothing was written."
                ) from error
            for name, gap in _gaps(got, wanted, model).items():
                if not gap <= TOLERANCE[dtype]:
                    raise RlzooError(
                        f"the exported file differs from the model in {name} by {gap:.3g} (batch "
                        f"{batch}, step {seed}; {TOLERANCE[dtype]:g} is allowed). "
                        "Nothing was written."
                    )
                worst = max(worst, gap)
            state = {key: wanted[NEXT_STATE + name] for name, key in step.state_keys.items()}
    return worst


def _gaps(got: Tensors, wanted: Tensors, model: Model) -> dict[str, float]:
    layout = model.layout
    policy = wanted.pop(POLICY)
    gaps = {}
    for name, value in wanted.items():
        if got[name].shape != value.shape or got[name].dtype != value.dtype:
            return {name: float("inf")}
        gap = (got[name].double() - value.double()).abs()
        gaps[name] = float(gap.max() / value.double().abs().max().clamp(min=1))
    for box in layout.boxes:
        name = box.leaf.key("action")
        # Rounding may go either way at a half.
        if box.whole and (got[name].double() - wanted[name].double()).abs().max() <= 1:
            gaps[name] = 0.0
    if layout.logits:
        # Two choices that tie within rounding are both right, so compare their scores.
        scores, zeros = policy[:, : layout.logits], torch.zeros(len(policy), layout.means)
        dist = ActionDistribution(layout, {"logits": scores, "mean": zeros, "log_std": zeros})
        best = dist.mode_leaves()
        size = scores.masked_fill(scores < ILLEGAL / 2, 0).abs().max().clamp(min=1)
        for leaf in dict.fromkeys(group.leaf for group in layout.groups):
            name = leaf.key("action")
            loss = dist.log_prob_of_leaves(best) - dist.log_prob_of_leaves(best | {leaf: got[name]})
            gaps[name] = float(loss.abs().max() / size)
    return gaps
