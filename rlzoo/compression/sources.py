"""Where the states to learn come from: play in an environment, or a log."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlzoo.compression.labels import Labeller
from rlzoo.compression.replay import MOST_BYTES
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.data.stream import Chunk, ObservationStream
from rlzoo.envs.adapters import Env
from rlzoo.envs.rollout import BatchStep, Episode, Rollout
from rlzoo.errors import RlzooError
from rlzoo.evaluation.environments import EnvPool
from rlzoo.runtime.actor import Actor
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import Tensors

_ENVIRONMENTS = 16
_ROUND_STEPS, _ROUNDS_HELD = 8192, 16
_RECENT_EPISODES = 16
_LEAST_LOG = 20
# A log's copies are moved by up to this many of each entry's standard deviations.
_MOST_JITTER = 0.3


def steps_in_a_round(teacher: Model) -> int:
    """Fewer for images, so that the replay still holds several rounds."""
    ports = with_role(teacher.input_ports, "obs")
    step_bytes = sum(int(np.prod(port.shape)) * port.dtype.itemsize for port in ports)
    return max(min(_ROUND_STEPS, MOST_BYTES // _ROUNDS_HELD // step_bytes), 4 * _ENVIRONMENTS)


class Play:
    """Environments that go on from round to round, whoever acts in them."""

    def __init__(
        self, teacher: Model, pool: EnvPool, max_steps: int | None, next_seed: Callable[[], int]
    ) -> None:
        self._teacher, self._pool, self._max_steps = teacher, pool, max_steps
        self._next_seed, self._label = next_seed, Labeller(teacher)
        self.batch = 1 if pool.is_single else _ENVIRONMENTS
        self._steps = steps_in_a_round(teacher) // self.batch
        self._envs: dict[int, Env] = {}
        self._rollout: Iterator[BatchStep] | None = None
        #: Those of the latest episodes since `restart`.
        self.returns: deque[float] = deque(maxlen=_RECENT_EPISODES)

    def restart(self) -> None:
        """Give the environments back, so that the next round starts new episodes."""
        while self._envs:
            self._pool.give_back(self._envs.popitem()[1])
        self._rollout = None
        self.returns.clear()

    def collect(self, actor: Actor, is_late: Callable[[], bool]) -> Chunk:
        """A round of the Actor's play, with the teacher's labels. Another Actor needs `restart`."""
        first = self._rollout is None
        if self._rollout is None:
            self._rollout = self._start(actor)
        rows = []
        for step in itertools.islice(self._rollout, self._steps):
            rows.append(self._seen | step.inputs)
            self.returns.extend(episode.total_reward for episode in step.ended)
            if is_late():
                break
        inputs = {n: torch.from_numpy(np.stack([row[n] for row in rows], 1)) for n in rows[0]}
        ports = self._teacher.input_ports
        inputs = {
            name: x.to(ports[name].dtype) if name in ports else x for name, x in inputs.items()
        }
        reset = inputs.pop("reset")
        return self._label(Chunk(inputs, reset, first))

    def _start(self, actor: Actor) -> Iterator[BatchStep]:
        teacher, batch = self._teacher, self.batch
        ports = with_role(teacher.input_ports, "prev_action")
        previous = {port.name: np.zeros((batch, *port.shape)) for port in ports}
        all_legal = np.ones((batch, *teacher.layout.mask_shape), bool)

        def act(obs: Any, *, reset: Any, mask: Any, reward: Any) -> Any:
            # The teacher may need neither of these, while the student does.
            reset = np.array([episode.length == 0 for episode in rollout.batch])
            reward = np.array([episode.reward for episode in rollout.batch], np.float32)
            self._seen: dict[str, Any] = {"reset": reset, "prev_reward": reward, **previous}
            if teacher.layout.logits:
                self._seen[MASK] = all_legal
            action = actor(obs, reset=reset, mask=mask, reward=reward)
            # Copies, since an environment may scale its action in place.
            previous.update({x.name: np.array(x.leaf.pick(action)) for x in ports if x.leaf})
            return action

        rollout = Rollout(teacher, act, self._next_episode, batch, self._max_steps)
        return iter(rollout)

    def _next_episode(self, place: int) -> Episode:
        if place in self._envs:
            self._pool.give_back(self._envs.pop(place))
        seed = self._next_seed()
        self._envs[place] = self._pool.take(seed)
        return Episode(self._envs[place], seed)


class Log:
    """A log, read again and again. Its last tenth is held out, and the one before chooses.

    They are cut from the end, since neighbouring steps are nearly the same.
    """

    def __init__(self, teacher: Model, stream: ObservationStream, *, holds_out: bool) -> None:
        if stream.total < _LEAST_LOG:
            raise RlzooError(
                f"the data has {stream.total:,} observations, which is too few to learn from and "
                f"hold some out. Give at least {_LEAST_LOG}; it takes thousands to learn well."
            )
        self._teacher, self._stream, self._label = teacher, stream, Labeller(teacher)
        self._steps = steps_in_a_round(teacher)
        tenth = stream.total // 10 if holds_out else 0
        self.learned = range(stream.total - 2 * tenth)
        self.for_choice = range(self.learned.stop, stream.total - tenth)
        self.held_out = range(self.for_choice.stop, stream.total)
        self.spread = self._spread()
        self._endless = (chunk for _ in itertools.count() for chunk in self._part(self.learned))

    def collect(self, *, jitter: bool) -> Chunk:
        """The next steps, with labels. With `jitter` they are moved to states nearby."""
        chunks: list[Chunk] = []
        while sum(chunk.reset.numel() for chunk in chunks) < self._steps / 2:
            chunks.append(next(self._endless))
        inputs = {n: torch.cat([x.inputs[n] for x in chunks], 1) for n in chunks[0].inputs}
        reset = torch.cat([chunk.reset for chunk in chunks], 1)
        if jitter:
            amounts = _MOST_JITTER * torch.rand(reset.shape).square()
            for name, spread in self.spread.items():
                noise = torch.randn(inputs[name].shape) * spread
                noise *= amounts.view(*reset.shape, *[1] * spread.dim())
                inputs[name] = inputs[name] + noise.to(inputs[name].dtype)
        return self._label(Chunk(inputs, reset, chunks[0].first))

    def labelled(self, part: range) -> Iterator[Chunk]:
        """A part of the log as it is. For a recurrent policy an episode starts with it."""
        return map(Labeller(self._teacher), self._part(part))

    def _part(self, part: range) -> Iterator[Chunk]:
        start = 0
        for chunk in self._stream.chunks(self._steps):
            steps = slice(max(part.start - start, 0), max(part.stop - start, 0))
            first, start = start <= part.start, start + chunk.reset.numel()
            chunk = chunk.end_to_end().map(lambda x: x[:, steps], first=first)  # noqa: B023
            if chunk.reset.numel():
                reset = chunk.reset.clone()
                reset[:, 0] |= first
                yield replace(chunk, reset=reset)
            if start >= part.stop:
                return

    def _spread(self) -> Tensors:
        """Of each entry of the floating-point observations."""
        ports = with_role(self._teacher.input_ports, "obs")
        names = [
            port.name
            for port in ports
            if port.dtype.is_floating_point and port.leaf and not port.leaf.is_mask
        ]
        rows = next(self._part(self.learned)).inputs
        return {name: rows[name][0].std(0, correction=0).float() for name in names}
