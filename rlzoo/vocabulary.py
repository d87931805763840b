"""What people call the parts of an agent, and the one way in which names are read.

A name is split into whole words, whether it is written in snake_case, in camelCase or with dots.
A meaning is a set of words. So `targetCritic2` says TARGET and CRITIC, and `threshold` is not OLD.
"""

import re
from functools import lru_cache

Meaning = frozenset[str]


def meaning(text: str) -> Meaning:
    """The words of this text, each also with the s of a plural."""
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))


# Networks
ACTOR = meaning("actor policy pi")
CRITIC = meaning("critic value baseline")
#: Letters that name a critic among networks or outputs. Elsewhere they may be a position or speed.
STATE_VALUE, ACTION_VALUE = meaning("v vf"), meaning("q qf")
TARGET = meaning("target targ tgt")
#: A network that follows another, as PPO's `policy_old` does too.
COPY = TARGET | meaning("old")
ONLINE = meaning("online main local eval current")
#: Words that only say that something is a network, or the saved form of one.
NETWORK = meaning("net network nn model module")
STORED = meaning("statedict dict state weight param parameter ckpt sd")
#: What DataParallel and torch.compile put into the names of tensors.
WRAPPERS = ("module", "_orig_mod")
#: The keys that only an optimiser's state dict has.
OPTIMISER_KEYS = ("param_groups", "exp_avg", "square_avg", "momentum_buffer")

# Inputs and outputs
OBSERVATION = meaning("obs ob observation state input")
ACTION = meaning("action act")
REWARD = meaning("reward rew return ret")
MASK = meaning("mask")
PREVIOUS = meaning("prev previous last")
LOGITS = meaning("logit")
PROBABILITIES = meaning("prob probabilities")
LOG_PROB = meaning("logprob logp logpi logpac neglogprob neglogp neglogpac")
ENTROPY = meaning("entropy entropies ent")
GAUSSIAN_MEAN = meaning("mean mu loc")
LOG_STD = meaning("logstd logstddev logsigma logsig")
HIDDEN_STATE = meaning("hidden state hstate hxs memory memories carry")
#: An LSTM's two states as people abbreviate them, which count only as a whole name.
CELL_STATE = meaning("h c hc hx cx ht ct mem")
EPISODE_END = meaning("done reset terminal first episodestart")
EPISODE_GOES_ON = meaning("notdone nonterminal")

# Acting and training
EXPLORATION = meaning("explore exploring exploration exploratory")
EPSILON = meaning("eps epsilon egreedy egreed")
NOISE = meaning("noise")
STEP = meaning("step timestep frame episode")
#: What a method's name starts with that trains, saves or loads, and so does not act.
UPDATING = meaning("update learn train save load optimize optimise store")

# The columns of a log
CLOCK = STEP | meaning(
    "t time timestamp stamp date datetime clock elapsed sec second nsec nanosec tick index idx seq "
    "row sample iter iteration"
)
#: What else the name of such a column may say: its unit, and whose clock it is.
CLOCK_QUALIFIERS = meaning(
    "s m n u ms us ns id no number count header field sim wall ros unix epoch utc global log"
)

# Statistics
MEAN = meaning("mean")
STD = meaning("std stddev")
VARIANCE = meaning("var variance")
SPREAD = STD | VARIANCE | meaning("sigma m2")
COUNT = meaning("count counter n")
NORMALISER = meaning(
    "normalizer normaliser normalize normalise normalized normalised normalization normalisation "
    "unnormalize denormalize rms scaler running moving stat statistic"
)

# Two words that mean something else together, and are read as one however they are written.
_PHRASES = (LOG_PROB | LOG_STD | EPISODE_GOES_ON) | meaning(
    "actorcritic statedict rmsnorm episodestart egreedy egreed m2 tm1"
)
# The words that people run together, as in `targetnet` and `qvalues`.
_JOINABLE = (
    (ACTOR | CRITIC | COPY | ONLINE | NETWORK | ACTION | MEAN | STD | NORMALISER | _PHRASES)
    | meaning("encoder head layer batch obs norm val vec hidden state lstm rnn gru mask noise")
    | {"q", "qf", "v", "vf", "dqn"}
) - {"pi", "pis"}
_LONGEST_NAME, _LONGEST_WORD = 200, 30


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a name in lower case, with numbers apart: `QNet2` is ("q", "net", "2")."""
    found: list[str] = []
    for piece in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name[-_LONGEST_NAME:]):
        for word in _taken_apart(piece.lower()) or (piece.lower(),):
            if found and found[-1] + word in _PHRASES:
                found[-1] += word
            else:
                found.append(word)
    return tuple(found)


def says(name: str, wanted: Meaning) -> bool:
    """Whether any word of the name has this meaning."""
    return not wanted.isdisjoint(words(name))


def says_only(name: str, wanted: Meaning, besides: Meaning = frozenset()) -> bool:
    """Whether the name has this meaning, and no other words than those of `besides`."""
    return says(name, wanted) and (wanted | besides).issuperset(words(name))


def opens_with(name: str, wanted: Meaning, after: Meaning = frozenset()) -> bool:
    """Whether the name's first word has this meaning. Words of `after` may come before it."""
    return next((word for word in words(name) if word not in after), "") in wanted


def last_part(name: str) -> str:
    """A dotted name without the names of what holds it."""
    return name.rpartition(".")[2]


def without_wrappers(name: str) -> str:
    """A dotted name as it would be without DataParallel and torch.compile."""
    *holders, own = name.split(".")
    return ".".join([*(part for part in holders if part not in WRAPPERS), own])


def _taken_apart(run: str) -> tuple[str, ...]:
    """The known words that a run of letters consists of. Returns () if there are no such words."""
    if run in _JOINABLE:
        return (run,)
    if len(run) <= _LONGEST_WORD:
        for cut in range(len(run) - 1, 0, -1):
            if run[:cut] in _JOINABLE and (rest := _taken_apart(run[cut:])):
                return (run[:cut], *rest)
    return ()
