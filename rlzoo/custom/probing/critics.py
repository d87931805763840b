"""Finding and calling the critics that the acting method leaves out."""

from collections.abc import Iterator
from dataclasses import replace

from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.calling.reading import OTHER, STATE, Reading
from rlzoo.custom.probing import hidden_state
from rlzoo.custom.probing.call_search import find_call
from rlzoo.custom.probing.interpretation import with_sources
from rlzoo.custom.probing.one_method import has_method
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.custom.probing.recording import OBS
from rlzoo.custom.probing.signatures import parameters_of
from rlzoo.errors import RlzooError
from rlzoo.vocabulary import ACTION_VALUE, CRITIC, STATE_VALUE, last_part, says

_METHODS = ("get_value", "get_values", "value", "v", "critic", "evaluate", "forward")


def is_critic_name(name: str) -> bool:
    """Whether a module of this name is a critic, or holds one."""
    return says(name, CRITIC | STATE_VALUE | ACTION_VALUE | {"actorcritic"})


def critic_readings(prober: Prober, acting: Reading, left_out: tuple[str, ...]) -> list[Reading]:
    """A reading for each call that reaches more parameters. `left_out` names target networks."""
    unused = {name for name, _ in prober.network.named_parameters()} - acting.parameters
    unused = {name for name in unused if not name.startswith(tuple(f"{n}." for n in left_out))}
    readings: list[Reading] = []
    has_value = "value" in acting.sources
    for path in _paths(prober):
        part = path.rpartition(".")[0]
        if path == acting.call.path or not any(name.startswith(part) for name in unused):
            continue
        if reading := _read(prober, path, acting, unused, has_value):
            readings.append(reading)
            unused -= reading.parameters
            has_value |= "value" in reading.sources
    return readings


def is_encoder_name(name: str) -> bool:
    return "enc" in name or "feature" in name


def _paths(prober: Prober) -> Iterator[str]:
    modules = [name for name, _ in prober.network.named_modules() if name.count(".") < 2]
    parts = [name for name in modules if is_critic_name(last_part(name))]
    paths = [name for name in _METHODS if name not in modules] + [f"{n}.forward" for n in parts]
    return (path for path in paths if has_method(prober.network, path))


def _read(
    prober: Prober, path: str, acting: Reading, unused: set[str], has_value: bool
) -> Reading | None:
    parameters = parameters_of(prober, path)
    start = MethodCall(path, arguments=parameters.arguments(True))
    given = {n: a for n, a in acting.call.arguments.items() if a.kind == "state"}
    if not given and all(parameters.state.values()):
        parameters = replace(parameters, state={}, optional=[])
    if parameters.state:
        # It reads the actor's hidden state, as that was before the step.
        if len(given) != len(parameters.state):
            return None
        shared = dict(zip(parameters.state, given.values(), strict=True))
        start = replace(start, arguments={**start.arguments, **shared}, slots=acting.call.slots)
    used = {name.partition(".")[0] for name in acting.parameters}
    encoders = list(filter(is_encoder_name, sorted(used)))
    encoders = [acting.call.encoder] if acting.call.encoder else encoders
    for encoder in (None, *encoders):
        try:
            found = find_call(
                prober,
                replace(start, encoder=encoder),
                parameters,
                "critic.",
                acting.call.form.pixel_scale,
            )
        except RlzooError as error:
            require_ordinary(error)
            continue
        trial, layout = found.trial, prober.spaces.layout
        results = {
            key: n for key, n in trial.tensors.items() if OBS in n.origins and n.origins & unused
        }
        numbers = [key for key, node in results.items() if node.value.numel() == trial.batch_size]
        if trial.call.takes_action and numbers and not layout.logits:
            roles = {"q": numbers}
        elif numbers and not has_value and not trial.call.takes_action:
            roles = {"value": numbers[:1]}
        else:
            name = path.removesuffix(".forward")
            keys = [
                key for key, node in results.items() if node.value.numel() % trial.batch_size == 0
            ]
            roles = {f"{OTHER}output.{name}.{key}".rstrip("."): [key] for key in keys}
        if roles:
            own = replace(
                trial.call,
                slots={n: s for n, s in trial.call.slots.items() if n not in start.slots},
            )
            after = hidden_state.next_state(replace(trial, call=own), None) or {}
            return with_sources(trial, roles | {STATE + name: [x] for name, x in after.items()})
    return None
