"""Users' recurrent networks, against their own code stepped through episodes that end."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import rlzoo
from rlzoo import RlzooError
from tests.support import close, exported_action, shaken

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HIDDEN = 6


class Recurrent(nn.Module):
    """`play` gives the logits for one episode, [T, 5] -> [T, 3], through the class's own method."""

    def __init__(self, core):
        super().__init__()
        self.core, self.out = core, nn.Linear(HIDDEN, 3)

    def start(self):
        return None

    def play(self, episode):
        memory, steps = self.start(), []
        for obs in episode:
            logits, memory = self.own_step(obs[None], memory)
            steps.append(logits.flatten())
        return torch.stack(steps)

    def own_step(self, obs, memory):
        return self(obs, memory)


class Optional(Recurrent):
    def __init__(self):
        super().__init__(nn.GRUCell(5, HIDDEN))

    def forward(self, x, h=None):
        h = self.core(x, h)
        return self.out(h), h


class MixesRows(Recurrent):
    """A batch of observations would be read as one sequence."""

    def __init__(self):
        super().__init__(nn.LSTM(5, HIDDEN))

    def start(self):
        return torch.zeros(1, 1, HIDDEN), torch.zeros(1, 1, HIDDEN)

    def forward(self, x, hidden):
        x, hidden = self.core(x.view(-1, 1, 5), hidden)
        return self.out(x), hidden


class TakesDone(MixesRows):
    forward = None

    def get_action_and_value(self, x, lstm_state, done):
        keep = (1.0 - done).view(1, -1, 1)
        x, lstm_state = self.core(x[None], (keep * lstm_state[0], keep * lstm_state[1]))
        self.policy = Categorical(logits=self.out(x[0]))
        return self.policy.sample(), lstm_state

    def own_step(self, obs, memory):
        _, memory = self.get_action_and_value(obs, memory, torch.zeros(1))
        return self.policy.logits, memory


class TakesMasks(Optional):
    recurrent_hidden_state_size = HIDDEN

    def start(self):
        return torch.zeros(1, HIDDEN)

    def forward(self, inputs, rnn_hxs, masks):
        return super().forward(inputs, rnn_hxs * masks)

    def own_step(self, obs, memory):
        return self(obs, memory, torch.ones(1, 1))


class JoinedHalves(Recurrent):
    memory_size = 2 * HIDDEN

    def __init__(self):
        super().__init__(nn.LSTMCell(5, HIDDEN))

    def start(self):
        return torch.zeros(1, self.memory_size)

    def forward(self, obs, memory):
        h, c = self.core(obs, memory.chunk(2, 1))
        return self.out(h), torch.cat([h, c], 1)


class BesideTheObservation(JoinedHalves):
    memory_size = None

    def start(self):
        return torch.zeros(1, HIDDEN), torch.zeros(1, HIDDEN)

    def forward(self, inputs):
        x, (hx, cx) = inputs
        hx, cx = self.core(x, (hx, cx))
        return self.out(hx), (hx, cx)

    def own_step(self, obs, memory):
        return self((obs, memory))


class InAttributes(Recurrent):
    def __init__(self):
        super().__init__(nn.GRU(5, HIDDEN, 2))
        self.hidden = None

    def start(self):
        self.hidden = None

    def forward(self, x):
        x, self.hidden = self.core(x[None], self.hidden)
        return self.out(x[0])

    def own_step(self, obs, memory):
        return self(obs), None


class AnyName(Recurrent):
    def __init__(self):
        super().__init__(nn.Linear(5 + HIDDEN, HIDDEN))

    def forward(self, x, trace=None):
        trace = x.new_zeros(len(x), HIDDEN) if trace is None else trace
        trace = self.core(torch.cat([x, trace], 1)).tanh()
        return self.out(trace), trace


class InABuffer(AnyName):
    def __init__(self):
        super().__init__()
        self.register_buffer("trace", torch.zeros(1, HIDDEN))

    def start(self):
        self.trace = torch.zeros(1, HIDDEN)

    def forward(self, x):
        logits, self.trace = super().forward(x, self.trace)
        return logits

    def own_step(self, obs, memory):
        return self(obs), None


class InADict(Recurrent):
    def __init__(self):
        super().__init__(nn.LSTMCell(5, HIDDEN))

    def forward(self, x, state=None):
        h, c = self.core(x, state and (state["hidden"], state["cell"]))
        return self.out(h), {"cell": c, "hidden": h}


class HalvesSwapped(BesideTheObservation):
    def forward(self, x, hx, cx):
        hx, cx = self.core(x, (hx, cx))
        return self.out(hx), cx, hx

    def own_step(self, obs, memory):
        logits, cx, hx = self(obs, *memory)
        return logits, (hx, cx)


KINDS = [Optional, MixesRows, TakesDone, TakesMasks, JoinedHalves, BesideTheObservation]
KINDS += [AnyName, InABuffer, InADict, HalvesSwapped]


@pytest.mark.parametrize("kind", [*KINDS, InAttributes])
@torch.no_grad()
def test_each_environment_remembers_its_own_episode(kind):
    network = shaken(kind(), 1)
    model = rlzoo.wrap(network, "box:5", "3")
    obs, reset = torch.randn(2, 7, 5), torch.zeros(2, 7, dtype=torch.bool)
    reset[1, 4] = True
    got = model({"obs": obs}, None, reset)[0]["logits"].log_softmax(-1)
    actor = rlzoo.Actor(model, num_envs=2, deterministic=True, backend="eager")
    actions = [actor(obs[:, t].numpy(), reset=reset[:, t].numpy()).tolist() for t in range(7)]
    episodes = [network.play(part) for part in (obs[0], obs[1, :4], obs[1, 4:])]
    wanted = torch.cat(episodes).view(2, 7, 3)
    close(got, wanted.log_softmax(-1))
    assert actions == wanted.argmax(-1).T.tolist()


@pytest.mark.parametrize(("kind", "suffix"), [(Optional, ".onnx"), (InAttributes, ".pt2")])
@torch.no_grad()
def test_an_export_carries_the_state(kind, suffix, tmp_path):
    network, obs = shaken(kind(), 1), torch.randn(4, 2, 5)
    model = rlzoo.wrap(network, "box:5", "box:3")
    state = model({"obs": obs[:, :1]})[1]
    feeds = {f"state.{name}": value for name, value in state.items()}
    reset = torch.tensor([False, False, False, True])
    got = exported_action(model, tmp_path / f"a{suffix}", obs=obs[:, 1], reset=reset, **feeds)
    wanted = [network.play(episode)[-1] for episode in (*obs[:3], obs[3, 1:])]
    close(got, torch.stack(wanted).clamp(-1, 1))


class Forgets(Optional):
    def forward(self, x, h):
        return self.out(self.core(x, h))


class StartsElsewhere(Optional):
    def forward(self, x, h=None):
        return super().forward(x, torch.ones(len(x), HIDDEN) if h is None else h)


class LearnsItsStart(InAttributes):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(2, 1, HIDDEN))

    def forward(self, x):
        self.hidden = self.first.clone() if self.hidden is None else self.hidden
        return super().forward(x)


class InAnArray(Optional):
    def __init__(self):
        super().__init__()
        self.last = np.zeros((1, HIDDEN), np.float32)

    def forward(self, x):
        logits, h = super().forward(x, torch.tensor(self.last))
        self.last[:] = h.detach().numpy()
        return logits


class InAList(Recurrent):
    def __init__(self):
        super().__init__(nn.Linear(5, HIDDEN))
        self.seen = []

    def forward(self, x):
        self.seen.append(self.core(x))
        return self.out(sum(self.seen))


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        (Forgets, "does not return the next one"),
        (StartsElsewhere, "that is not zero"),
        (LearnsItsStart, "that is not zero"),
        (InAnArray, "keeps last for its next call"),
        (InAList, "keeps seen for its next call"),
    ],
)
def test_memory_that_cannot_be_carried_is_refused(kind, says):
    with pytest.raises(RlzooError, match=says):
        rlzoo.Actor(rlzoo.wrap(kind(), "box:5", "3"))


def test_a_state_that_goes_nowhere_is_an_error():
    class Features(Recurrent):
        def forward(self, x):
            return self.out(features := self.core(x)), features

    with pytest.raises(RlzooError, match="no argument or attribute"):
        rlzoo.wrap(Features(nn.Linear(5, HIDDEN)), "box:5", "3", returns="logits,state")


def test_a_state_argument_that_is_ignored_is_no_memory():
    class ByOption(Recurrent):
        recurrent_hidden_state_size = 1

        def forward(self, x, rnn_hxs):
            return self.out(self.core(x)), rnn_hxs

    assert rlzoo.wrap(ByOption(nn.Linear(5, HIDDEN)), "box:5", "3").initial_state(2) == {}
