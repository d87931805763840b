"""What a framework declares, and what the frameworks that save state dicts share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint, Rebuilt
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.policy.network import Network, SavedTower
from rlzoo.checkpoints.policy.placement import translate
from rlzoo.checkpoints.statistics import stray_statistics, with_default_clip
from rlzoo.checkpoints.statistics_files import read_statistics, statistics_beside
from rlzoo.errors import RebuildError, RlzooError, first_line, shorten
from rlzoo.questions import missing_statistics

# What a reader runs into where the tensors or the config are not as its library writes them.
_UNEXPECTED = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RuntimeError)


@dataclass(frozen=True)
class Framework:
    """A library whose checkpoints rlzoo knows, in whatever container they come."""

    name: str
    recognises: Callable[[Contents], bool]
    read: Callable[[Contents, LoadFlags], Checkpoint]
    #: Which of `module` and `factory` it takes. The other is an error.
    flags: tuple[str, ...] = ()
    #: For a format that runs as it is, and is not rebuilt: the only options that it takes.
    options: tuple[str, ...] | None = None
    #: Whether its files are finished policies, and not checkpoints of training.
    is_export: bool = False


def state_dict_framework(
    name: str,
    recognises: Callable[[Contents], bool],
    network: Callable[[Contents, Answers], Network | Rebuilt],
    *,
    count: Callable[[Contents], ParameterCount] = lambda contents: count_saved(contents.tensors),
    hint: str = "",
    presses_fire: bool = False,
    statistics_clip: float | None = None,
    statistics_file: str = "",
) -> Framework:
    """A framework that saves tensors, and leaves the rest to a config or to the user's answers.

    Args:
        name: The library's name.
        recognises: Tells its files by the names of their tensors.
        network: Gives the layers of a `policy` as a `Network`, or the options and weights of any
            family as `Rebuilt`. It is called again whenever the user's answers change, and raises
            RebuildError for a network that is not the library's standard one.
        count: Counts the parameters, also of a network that cannot be rebuilt.
        hint: A sentence on where the library keeps the answers, for the error that asks.
        presses_fire: Whether its Atari wrappers press FIRE to start a game or a life.
        statistics_clip: Where it clips normalised observations, for statistics that do not say.
        statistics_file: The file beside a checkpoint in which it saves observation statistics.
    """

    def describe(contents: Contents, answers: Answers) -> Network | Rebuilt:
        if isinstance(found := network(contents, answers), Network):
            has_own = (contents.path.parent / statistics_file).is_file()
            _ask_for_missing_statistics(found, contents, answers, looks_beside=not has_own)
        return found

    def read(contents: Contents, flags: LoadFlags) -> Checkpoint:
        checkpoint = Checkpoint(contents.path, name, contents.tensors, *count(contents))
        checkpoint.hint, checkpoint.presses_fire = hint, presses_fire
        checkpoint.as_in_training = partial(with_default_clip, clip=statistics_clip)
        if flags.normalize is None and (beside := contents.path.parent / statistics_file).is_file():
            checkpoint.statistics = read_statistics(beside)
        return rebuilt_from(checkpoint, partial(describe, contents))

    return Framework(
        name, lambda found: bool(found.tensors) and recognises(found), read, ("module",)
    )


def rebuilt_from(
    checkpoint: Checkpoint, describe: Callable[[Answers], Network | Rebuilt]
) -> Checkpoint:
    """Give the checkpoint a translation that follows the user's answers, and return it."""

    def rebuild(answers: Answers) -> Rebuilt:
        try:
            found = describe(answers)
            if isinstance(found, Rebuilt):
                return found
            return Rebuilt(*translate(found, answers), found.act_space)
        except RlzooError:
            raise
        except _UNEXPECTED as error:
            raise RebuildError(
                f"its tensors and settings are not those of a standard network of "
                f"{checkpoint.source} ({first_line(error)})"
            ) from error

    checkpoint.rebuild = rebuild
    checkpoint.translate_with(Answers(checkpoint.path))
    return checkpoint


def _ask_for_missing_statistics(
    network: Network, contents: Contents, answers: Answers, *, looks_beside: bool
) -> None:
    actor = SavedTower.of(network.actor)
    if any(stream.normaliser for stream in actor.streams.values()):
        return
    if network.normalised:
        answers.ask(missing_statistics(network.normalised))
    elif stray := stray_statistics(contents.values, {actor.inputs}):
        answers.ask(missing_statistics(f"the file holds {shorten(stray)}"))
    elif looks_beside and (file := statistics_beside(contents.path, {actor.inputs})):
        answers.ask(missing_statistics(f"{file} lies beside it"))
