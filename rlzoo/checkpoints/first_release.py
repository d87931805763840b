"""The `call.` options that make a file of rlzoo's first release act as it did when it was saved.

That release recorded no choice that it had made in reading a user's code. It compared no other
methods with the usual ones, took each further argument by its name, and followed no branch. It
gave every plain `forward` a batch. It also gave a `factory(obs_space, act_space)` raw pixels, and
read its `forward` by shapes alone.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlzoo.checkpoints.saving import reproduces, saved_inputs, saved_outputs
from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.acting_method import gives_the_same_policy, usual_readings
from rlzoo.custom.probing.branches import FOLLOW_BRANCHES
from rlzoo.custom.probing.call_search import BATCHED
from rlzoo.custom.probing.one_method import greedy_reading, has_method
from rlzoo.custom.probing.prober import Prober, with_nonzero_weights
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.signatures import default_of, parameters_of
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import Inputs

Options = dict[str, Any]
_ROLES = ("logits", "q", "mean", "log_std", "value")


def explicit_call_options(model: PlainModel, sample: Inputs) -> Options:
    """The first options under which the model's module gives the file's sample outputs.

    They are empty if none do, which the caller's own check of the sample then reports.
    """
    for options in _candidates(model, sample):
        twin = PlainModel(model.module, model.name, model.obs_space, model.act_space)
        with suppress(RlzooError):
            twin.read(options)
            if twin.acts and reproduces(twin, sample):
                return {f"call.{key}": value for key, value in options.items()}
    return {}


def _candidates(model: PlainModel, sample: Inputs) -> Iterator[Options]:
    prober = Prober(model.module, model, model.calling | {FOLLOW_BRANCHES: False, BATCHED: True})
    with with_nonzero_weights(model.module):
        readings = _likeliest_first(prober, model.took_spaces)
    for reading in readings:
        call, options = reading.call, _arguments(prober, reading.call) | model.calling
        options["method"] = call.path
        if call.path == "forward" and call.batched and not model.readings[0].call.batched:
            options[BATCHED] = True
        if reading.untraceable:
            options[FOLLOW_BRANCHES] = False
        for scale in dict.fromkeys((call.form.pixel_scale, 1)):
            scaled = options if call.form.pixel_scale == 1 else {"pixel_scale": scale} | options
            yield scaled
            at_scale = replace(call, form=replace(call.form, pixel_scale=scale))
            yield {"returns": _roles(prober, at_scale, sample)} | scaled


def _likeliest_first(prober: Prober, took_spaces: bool) -> list[Reading]:
    """The method that shows most, or a plainer one with the same policy; and then the others."""

    def read_by_names(prober: Prober, path: str) -> Reading:
        parameters = parameters_of(prober, path)
        start = MethodCall(path, arguments=parameters.arguments(True))
        return greedy_reading(prober, start, parameters)[1]

    readings, _ = usual_readings(prober, read_by_names)
    if took_spaces and has_method(prober.network, "forward") and "method" not in prober.options:
        readings = [reading for reading in readings if "." not in reading.call.path]
    if not (acting := [reading for reading in readings if reading.certainty > Certainty.NONE]):
        return readings
    best = max(acting, key=lambda reading: reading.certainty)
    chosen = next(r for r in acting if r is best or gives_the_same_policy(prober, r, best))
    return [chosen, *(reading for reading in readings if reading is not chosen)]


def _arguments(prober: Prober, call: MethodCall) -> Options:
    """The values that the call passes, and the defaults of what trials would otherwise supply."""
    parameters = parameters_of(prober, call.path)
    left_out = {*parameters.clocks, *parameters.previous} - call.arguments.keys()
    options = {name: default_of(prober.network, call.path, name) for name in sorted(left_out)}
    return options | {n: x.value for n, x in call.arguments.items() if x.kind == "constant"}


def _roles(prober: Prober, call: MethodCall, sample: Inputs) -> str:
    """For --returns: each result is the saved output that has its values."""
    batch_size = len(next(iter(saved_inputs(sample).values()))) if call.batched else 1
    inputs = {name: x[:batch_size, 0] for name, x in saved_inputs(sample).items()}
    trial = prober.attempt(call, inputs, prober.example_state(call, batch_size, seed=None))
    outputs = {name: x[:batch_size] for name, x in saved_outputs(sample).items() if name in _ROLES}
    roles: dict[str, str] = {}
    for key, node in trial.tensors.items() if trial else ():
        equal = (name for name, x in outputs.items() if same(node.value, x, 5e-3))
        roles.setdefault(key.partition(".")[0], next(equal, "_"))
    return ",".join(roles.values())
