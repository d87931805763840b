"""Networks that act in two calls, as `pi(encode(obs))`."""

from dataclasses import replace

from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.acting_method import acting_reading
from rlzoo.custom.probing.critics import is_critic_name, is_encoder_name
from rlzoo.custom.probing.one_method import ENCODED_BY, has_method
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.errors import RlzooError
from rlzoo.questions import Question

_KEY = f"call.{ENCODED_BY}"


def encoded_if_needed(prober: Prober) -> Reading:
    """The reading to act by, behind the network's encoder if no method takes the observation."""
    if ENCODED_BY in prober.options or not (encoders := _encoders(prober)):
        return acting_reading(prober)
    try:
        reading = acting_reading(prober)
    except RlzooError as error:
        require_ordinary(error)
        if not (found := _behind(prober, encoders)):
            raise
        return _asking(found[0], tuple(each.call.encoder for each in found))
    # Features that are as wide as the observation let the method run on either.
    unused = {
        name for name, _ in prober.network.named_parameters() if is_encoder_name(name)
    } - reading.parameters
    for encoder in encoders if unused and reading.certainty > Certainty.NONE else ():
        trial = prober.attempt(replace(reading.call, encoder=encoder))
        if trial and any(unused & node.origins for node in trial.recorder.nodes):
            return _asking(reading, ("none", encoder))
    return reading


def _encoders(prober: Prober) -> list[str]:
    """Empty for a network with a `forward`, which is the whole of it."""
    if has_method(prober.network, "forward"):
        return []
    if has_method(prober.network, "encode"):
        return ["encode"]
    names = (name for name, _ in prober.network.named_children())
    return [name for name in names if is_encoder_name(name) and not is_critic_name(name)]


def _behind(prober: Prober, encoders: list[str]) -> list[Reading]:
    """The readings that act behind one of these."""
    found = []
    for name in encoders:
        options = {**prober.options, ENCODED_BY: name}
        try:
            found.append(acting_reading(Prober(prober.network, prober.model, options)))
        except RlzooError as error:
            require_ordinary(error)
    return [reading for reading in found if reading.certainty > Certainty.NONE]


def _asking(reading: Reading, answers: tuple[str | None, ...]) -> Reading:
    if len(answers) == 1:
        return reading
    about = f"what the observation goes through before {reading.call.path}"
    return reading.assuming(
        f"Nothing says {about}, and {answers[0]} is assumed. --set {_KEY}={answers[1]} overrides.",
        Question(about, _KEY, answers, shapes=True),
    )
