"""A few steps of an exported file, recorded here so that a board can repeat them."""

from dataclasses import dataclass

import numpy as np
import torch

from rlzoo.contract.action_distribution import scores_of
from rlzoo.contract.actions import ActionLayout
from rlzoo.data.agreement import score_groups
from rlzoo.data.probes import Probes
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.policy import TOLERANCE, Runner, narrowed
from rlzoo.runtime.step import RESET
from rlzoo.torch_tools.tensors import Array, Arrays, Inputs, Tensors
from rlzoo.torch_tools.tolerance import Tolerance

#: Whether an episode starts at each step. The second reset has a hidden state to clear.
_STARTS = (True, False, True, False, False, False)
# Images would fill the flash, so inputs this large get only one short episode.
_MANY_BYTES, _FEW_STARTS = 4096, (True, False)
_TRIES = 8
# Another processor or libm rounds differently, by far less than this.
_ROUNDING = Tolerance(TOLERANCE["float32"], least_size=0.1)


@dataclass(frozen=True)
class Recording:
    #: [steps]
    starts: Array
    #: [steps, ...] for each input and result, and [1, ...] for the hidden state after the last.
    values: Arrays

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.starts, *self.values.values()))

    def allowed(self, name: str) -> float:
        """How far a board's result may be from the recorded one."""
        return float(_ROUNDING.allowed(torch.from_numpy(self.values[name])))


@torch.no_grad()
def record(step: FileStep, run: Runner) -> Recording:
    """Consecutive steps on typical observations, with random masks and noise."""
    probes, rng = Probes(step.model), np.random.default_rng(0)
    as_in_file = narrowed if step.options.without_double else dict
    given = step.given_inputs()

    def drawn(starts: bool) -> Tensors:
        feeds = step.varied_example(1, int(rng.integers(2**31)))
        if not step.observed:
            typical = probes.draw("typical", 1, 1, rng)
            feeds |= {name: x[:, 0] for name, x in typical.items() if name in feeds}
        if RESET in feeds:
            feeds[RESET] = torch.tensor([starts])
        return as_in_file(feeds)

    example = drawn(True)
    episodes = _STARTS if sum(example[n].nbytes for n in given) < _MANY_BYTES else _FEW_STARTS
    steps: list[Tensors] = []
    state: Tensors = {}
    for starts in episodes:
        for _ in range(_TRIES):
            feeds = drawn(starts) | state
            results = run(feeds)
            if _is_clear_choice(step.model.layout, results):
                break
        state = {pair.before: results.pop(pair.after) for pair in step.state}
        steps.append({name: feeds[name] for name in given} | results)
    values = {name: torch.cat([each[name] for each in steps]) for name in steps[0]} | state
    return Recording(np.array(episodes), {name: x.numpy() for name, x in values.items()})


def _is_clear_choice(layout: ActionLayout, results: Inputs) -> bool:
    """Where the two best discrete actions nearly tie, a board may rightly choose the other."""
    if not layout.logits or (scores := scores_of(results)) is None:
        return True
    groups = (group for group in score_groups(layout, scores) if group.shape[-1] > 1)
    gaps = (group.topk(2).values.diff().abs().min() for group in groups)
    return all(gap > _ROUNDING.allowed(scores) for gap in gaps)
