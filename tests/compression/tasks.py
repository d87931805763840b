"""Small tasks, and teachers that solve them by a formula."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import rlzoo

STEPS = 8


class Task(gymnasium.Env):
    """It logs each seed, and can raise Ctrl-C at a given step."""

    seeds, steps, interrupt_at = [], 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Task.seeds.append(seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        self.time, Task.steps = self.time + 1, Task.steps + 1
        if Task.steps == Task.interrupt_at:
            raise KeyboardInterrupt
        reward = float(self.reward(action))
        obs, info = self.observe()
        return obs, reward, self.time == STEPS, False, info


class Aim(Task):
    """Entries of very different size, and bounds that are not around zero."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(np.float32([0, -0.01]), np.float32([100, 0.01]))

    def observe(self):
        self.x = np.float32([5000, 0, 7] + [1000, 1e-4, 0] * self.np_random.normal(size=3))
        return self.x, {}

    def reward(self, action):
        wanted = np.clip([(self.x[0] - 4000) / 20, 50 * self.x[1]], [0, -0.01], [100, 0.01])
        return -np.abs((action - wanted) / [100, 0.02]).sum()


class Aimer(rlzoo.Model):
    def compute(self, inputs, state, reset):
        x = inputs["obs"]
        return {"mean": torch.stack([(x[..., 0] - 4000) / 20, 50 * x[..., 1]], -1)}, {}


class Pick(Task):
    """The largest entry that is legal. An illegal action raises."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)

    def observe(self):
        self.x = np.float32(self.np_random.uniform(-1, 1, 3))
        self.legal = np.arange(3) != self.np_random.integers(3)
        return self.x, {"action_mask": self.legal}

    def reward(self, action):
        assert self.legal[action]
        return self.x[action]


class Picker(rlzoo.Model):
    def compute(self, inputs, state, reset):
        return {"q": self.layout.masked(100 + inputs["obs"], self.action_mask(inputs))}, {}


class Cue(Task):
    """Only the first observation shows which action pays."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def observe(self):
        if not self.time:
            self.cue = self.np_random.integers(2)
        return np.float32([0 if self.time else 2 * self.cue - 1]), {}

    def reward(self, action):
        return self.time > STEPS // 2 and action == self.cue


class Rememberer(rlzoo.Model):
    def initial_state(self, batch):
        return {"sum": torch.zeros(batch, 1)}

    def forward(self, inputs, state=None, reset=None):
        total, sums = (state or self.initial_state(len(inputs["obs"])))["sum"], []
        for time, x in enumerate(inputs["obs"].unbind(1)):
            total = x + (total if reset is None else total * ~reset[:, time, None])
            sums.append(torch.cat([-total, total], -1))
        return {"logits": torch.stack(sums, 1)}, {"sum": total}


class Side(Task):
    """One half of the image is the brighter."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def observe(self):
        self.side = self.np_random.integers(2)
        image = self.np_random.integers(0, 100, (16, 16, 3), np.uint8)
        image[8 * self.side :][:8] += 100
        return image, {}

    def reward(self, action):
        return action == self.side


class Looker(rlzoo.Model):
    def compute(self, inputs, state, reset):
        halves = inputs["obs"].float().flatten(-3).unflatten(-1, (2, -1))
        return {"logits": halves.mean(-1)}, {}


def taught(kind, task):
    teacher = kind(task.observation_space, task.action_space)
    teacher.loaded, teacher.always_masks = True, task is Pick
    return teacher
