"""From a user's factory, or from a network that exists already, to a Model."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

from gymnasium import Space
from torch import nn
from torch.nn.parameter import is_lazy

from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK
from rlzoo.custom.calling.attributes import SELF, set_attributes, set_options
from rlzoo.custom.calling.holder import as_module
from rlzoo.custom.constructing.factory import Construction, constructions
from rlzoo.custom.constructing.usage import parameters_of
from rlzoo.custom.description import describe_parts
from rlzoo.custom.filled_values import FilledValues, takes_a_side_for_channels
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.importing.reference import import_factory
from rlzoo.custom.importing.skipped_changes import INITIAL
from rlzoo.custom.libraries.choosing import read_network
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.libraries.table import require_runnable
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.prober import require_ordinary
from rlzoo.errors import MissingError, RlzooError, is_interrupt
from rlzoo.guard.scope import guard, reporting
from rlzoo.spaces.parse import SpaceLike, read_space
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.sizes import count_parameters
from rlzoo.torch_tools.tensors import Inputs, float_reference

#: The options under this prefix say how to call the network, and do not go to its constructor.
_CALL = "call."
_ALWAYS_CALLING = (f"{_CALL}method", f"{_CALL}returns")


def wrap(
    module: object,
    obs_space: SpaceLike,
    act_space: SpaceLike,
    *,
    call: str | None = None,
    returns: str | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """Read an existing network as a Model. `rlzoo.wrap` describes the arguments."""
    flags = {f"{_CALL}method": call, f"{_CALL}returns": returns}
    given = {key: value for key, value in flags.items() if value is not None} | dict(options or {})
    if unknown := [key for key in given if not key.startswith(_CALL)]:
        raise RlzooError(f"{unknown[0]} has no effect: wrap takes only options under {_CALL}")
    spaces = read_space(obs_space, "obs"), read_space(act_space, "act")
    guard.enable()
    with reporting() as notes:
        model = as_model(module, type(module).__name__, *spaces, given)
    model.notes += notes
    model.options, model.loaded = given, True
    model.training = getattr(module, "training", True)
    for assumption in model.assumptions:
        warnings.warn(f"{model.name}: {assumption}", stacklevel=2)
    return model


def from_factory(
    reference: str,
    name: str,
    obs_space: Space[Any],
    act_space: Space[Any],
    options: Mapping[str, Any],
    attributes: Mapping[str, Any],
    saved: Inputs,
) -> Model:
    """Build the first construction that runs, or else one that can still be counted.

    `saved` is the state dict of a file that was saved from this factory. Of several constructions,
    one that has its shapes is taken.
    """
    calling = {key: value for key, value in options.items() if key.startswith(_CALL)}
    if calling and "call" in parameters_of(import_factory(reference)):
        # The factory's own option of that name comes first.
        calling = {k: v for k, v in calling.items() if k in _ALWAYS_CALLING}
    own = {key: value for key, value in options.items() if key not in calling}
    spaces = obs_space, act_space
    model, built = _first_that_runs(reference, name, spaces, own, calling, attributes, saved)
    model.built_from = built.built_from
    if not isinstance(model, PlainModel):
        return model
    model.took_spaces = bool(built.call.spaces)
    if isinstance(model, LibraryModel):
        model.takes = built.call.takes

    def rebuild(changes: Mapping[str, Any]) -> PlainModel | None:
        same_method = calling | {f"{_CALL}method": model.readings[0].call.path}
        same_method = calling if isinstance(model, LibraryModel) else same_method
        try:
            with generators_restored(), redirect_stderr(io.StringIO()):
                other, _ = _first_that_runs(
                    reference, name, spaces, own | dict(changes), same_method, attributes, saved
                )
        except RlzooError as error:
            if is_interrupt(error):
                raise
            return None
        return other if isinstance(other, PlainModel) and _has_shapes(other.module, saved) else None

    filled = FilledValues(model, built.call, {**own, **attributes})
    if model.acts and (defaults := filled.inner_sizes(rebuild)):
        return from_factory(reference, name, *spaces, {**options, **defaults}, attributes, saved)
    filled.add_questions(rebuild)
    return model


def _first_that_runs(
    reference: str,
    name: str,
    spaces: tuple[Space[Any], Space[Any]],
    options: Mapping[str, Any],
    calling: Mapping[str, Any],
    attributes: Mapping[str, Any],
    saved: Inputs,
) -> tuple[Model, Construction]:
    def is_likely(built: Construction) -> bool:
        if saved:
            return _has_shapes(as_module(built.network, name), saved)
        # A conv over rows in place of channels may well run on a square image, and be wrong.
        return not takes_a_side_for_channels(built.network, spaces[0])

    arguments = {key: value for key, value in options.items() if not key.startswith(SELF)}
    afterwards = {
        key.removeprefix(SELF): value
        for key, value in options.items()
        if key not in arguments and not (isinstance(value, str) and value == INITIAL)
    }
    candidates = _likely_first(constructions(reference, arguments, *spaces), is_likely)
    failures = []
    for built in candidates:
        set_attributes(built.network, attributes)
        set_options(built.network, afterwards)
        try:
            model = as_model(built.network, name, *spaces, calling)
        except RlzooError as error:
            require_ordinary(error)
            failures.append((built, error))
        else:
            model.notes[:0] = built.notes
            model.questions = (*built.questions, *model.questions)
            return model, built
    if missing := [error for _, error in failures if isinstance(error, MissingError)]:
        raise missing[0]
    built, failure = failures[0]
    module = as_module(built.network, name)
    # Without values, a failure may be the meta device's own.
    blamed = calling or isinstance(module, Model) or float_reference(module).is_meta
    if blamed:
        raise failure
    model = PlainModel(module, name, *spaces)
    model.obstacle = str(failure)
    model.notes = [
        *built.notes,
        f"It cannot be run, only counted: {failure}",
        *describe_parts(model),
    ]
    networks = (other.network for other, _ in failures)
    likely = (n for n in networks if not takes_a_side_for_channels(n, spaces[0]))
    if len({count_parameters(as_module(n, name)) for n in (module, *likely)}) > 1:
        model.assumes_sizes = True
        model.notes.append("The counts assume that call. It can also be built to another size.")
    return model, built


def _likely_first(
    candidates: Iterator[Construction], is_likely: Callable[[Construction], bool]
) -> Iterator[Construction]:
    unlikely = []
    for built in candidates:
        if is_likely(built):
            yield built
        else:
            unlikely.append(built)
    yield from unlikely


def _has_shapes(module: nn.Module, saved: Inputs) -> bool:
    """Whether each of the module's parameters has the shape that it has in the file, if any."""
    prefix = "" if isinstance(module, Model) else "module."
    return all(
        is_lazy(parameter) or saved.get(prefix + name, parameter).shape == parameter.shape
        for name, parameter in module.named_parameters()
    )


def as_model(
    network: object,
    name: str,
    obs_space: Space[Any],
    act_space: Space[Any],
    calling: Mapping[str, Any] | None = None,
) -> Model:
    """Make the network a Model and run it once, so that its faults show when it is built."""
    if not isinstance(network, Model):
        require_runnable(type(network), name)
        options = {key.removeprefix(_CALL): x for key, x in (calling or {}).items()}
        return read_network(as_module(network, name), name, obs_space, act_space, options)
    if calling:
        raise RlzooError(f"{next(iter(calling))} has no effect on {name}, which is an rlzoo.Model.")
    if not hasattr(network, "obs_space"):
        network.bind(obs_space, act_space)
    with probing(network, name):
        result = network(network.example_inputs(2, 1), network.initial_state(2), None)
    if not isinstance(result, tuple) or [isinstance(r, Mapping) for r in result] != [True, True]:
        raise RlzooError(
            f"{name}.forward must return (outputs, state), two dicts of tensors; a model without "
            "a hidden state returns {} as its state."
        )
    network.acts = network.acts and not result[0].keys().isdisjoint(("logits", "mean", "q", CHUNK))
    if network.acts:
        misnamed = result[0].keys() & {"std", "sigma", "logstd"}
        if misnamed and "mean" in result[0] and "log_std" not in result[0]:
            raise RlzooError(
                f"{name} returns {min(misnamed)}, which would be ignored. A Model gives the "
                "logarithm of its std as log_std."
            )
        network.distribution(result[0])
    return network
