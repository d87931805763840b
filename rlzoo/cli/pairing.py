"""From two MODELs and one set of flags to the two sides of a diff."""

from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

from rlzoo.analysis.diff.layers import DiffSide, side_of, side_of_file
from rlzoo.analysis.diff.record import judged, why_incomparable
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.load import open_checkpoint
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Source, Spaces
from rlzoo.cli.request import Request
from rlzoo.contract.model import Model
from rlzoo.errors import RebuildError, RlzooError
from rlzoo.questions import NO_STATISTICS, UnansweredError


def open_pair(
    context: Context,
    names: tuple[str, str],
    source: Source,
    environment: Environment,
    seed: int,
    *,
    adapt: bool,
    must_act: bool,
) -> list[DiffSide]:
    """Each flag goes to the models that take it. Without spaces, a file lends its own.

    Unless they `must_act`, a model with open questions is still compared by its layers.
    """
    takers = [_Taker.of(Request(context, name, source)) for name in names]
    shares = [ours.share(source, theirs) for ours, theirs in zip(takers, takers[::-1], strict=True)]
    if source.normalize is not None:
        shares = _with_statistics(context, names, shares)
    requests = [Request(context, name, share) for name, share in zip(names, shares, strict=True)]
    files = [request.checkpoint() for request in requests]
    environment.share_run(files)
    built: dict[int, Model | RebuildError] = {}
    lender: Model | None = None
    for number in sorted((0, 1), key=lambda number: _ignorance(files[number])):
        request, file = requests[number], files[number]
        built[number] = model = _build(request, file, environment, seed, lender)
        if (
            file
            and isinstance(model, Model)
            and _ignorance(file) < 2
            and environment.flags == Spaces()
        ):
            lender = model
    # Checkpoints of two runs often have one file name.
    same_name = len({getattr(model, "name", None) for model in built.values()}) == 1
    sides = []
    for number, (request, file) in enumerate(zip(requests, files, strict=True)):
        if isinstance(model := built[number], Model):
            model.name = request.typed if same_name else model.name
        sides.append(_side(model, file, request.typed, adapt, must_act))
    return sides


def _side(
    model: Model | RebuildError, file: Checkpoint | None, name: str, adapt: bool, must_act: bool
) -> DiffSide:
    if isinstance(model, RebuildError):
        obstacle = model
    elif questions := judged(model, adapt).open_questions:
        obstacle = file.unanswered(questions) if file else UnansweredError(name, questions)
    else:
        return side_of(model)
    if must_act and isinstance(obstacle, UnansweredError):
        raise obstacle
    if file and file.tensors:
        return side_of_file(file, name, str(obstacle))
    if isinstance(model, RebuildError):
        raise obstacle
    return replace(side_of(model), obstacle=str(obstacle))


@dataclass(frozen=True)
class _Taker:
    """Which of a command's flags a model can use."""

    flags: set[str]
    #: The keys of --set, for a file that takes only a few.
    options: tuple[str, ...] | None = None

    @classmethod
    def of(cls, request: Request) -> Self:
        if request.is_file:
            _, framework = open_checkpoint(request.name)
            returns = ["returns"] if "call.returns" in (framework.options or ()) else []
            return cls({*framework.flags, *returns}, framework.options)
        flags = {"weights", "partial"}
        if request.context.catalog.get(request.name).factory not in FACTORIES:
            flags |= {"call", "returns"}
        return cls(flags | ({"module"} if request.source.weights else set()))

    def share(self, source: Source, other: Self) -> Source:
        """Without what is meant for the other model. What neither takes stays, to be refused."""
        others: dict[str, Any] = {f: getattr(Source(), f) for f in other.flags - self.flags}
        settings = source.settings or []
        if (self.options is None) != (other.options is None):
            few, finished = self.options or other.options or (), self.options is not None
            settings = [s for s in settings if (s.partition("=")[0].strip() in few) == finished]
        return replace(source, settings=settings, **others)


def _with_statistics(
    context: Context, names: tuple[str, str], shares: list[Source]
) -> list[Source]:
    """--normalize only for the models with the best claim to it.

    An exported file that got it too would pass for a policy whose statistics it lacks.
    """
    given, bare = shares[0].normalize, [replace(share, normalize=None) for share in shares]
    claims = [_claim(Request(context, name, own)) for name, own in zip(names, bare, strict=True)]
    if max(claims) == _Claim.NONE and given != NO_STATISTICS:
        raise RlzooError(
            "neither model asks for --normalize, and each is an exported file or has its own. "
            f'Name the one that it is for: "{names[0]}(--normalize={given})"'
        )
    if claims[0] != claims[1]:
        context.out.note(f"--normalize goes to {names[claims.index(max(claims))]} alone.")
    pairs = zip(shares, bare, claims, strict=True)
    return [share if claim == max(claims) else other for share, other, claim in pairs]


class _Claim(IntEnum):
    #: An exported file, or a model with the flag in its own brackets.
    NONE = 0
    #: A network, or a training checkpoint with no sign of statistics.
    POSSIBLE = 1
    #: It has found statistics beside it, which the flag replaces.
    REPLACING = 2
    #: It asks for statistics.
    NEEDED = 3


def _claim(request: Request) -> _Claim:
    """`request` is without the shared flag."""
    if request.source.normalize is not None:
        return _Claim.NONE
    origin = None if request.is_file else request.origin()
    file = request.checkpoint() or (origin and origin.checkpoint)
    if file and not file.knows("normalize"):
        return _Claim.NEEDED
    if request.is_file and open_checkpoint(request.name)[1].is_export:
        return _Claim.NONE
    return _Claim.REPLACING if file and file.statistics else _Claim.POSSIBLE


def _ignorance(file: Checkpoint | None) -> int:
    """How little a model says about its spaces."""
    if file is None:
        return 3
    if not (file.knows("obs") and file.knows("act")):
        return 2
    return int(file.obs_space is None or file.exported)


def _build(
    request: Request,
    file: Checkpoint | None,
    environment: Environment,
    seed: int,
    lender: Model | None,
) -> Model | RebuildError:
    def on(spaces: Environment) -> Model | RebuildError:
        try:
            model = request.model(spaces, checkpoint=file, seed=seed, to_count=True)
        except RebuildError as obstacle:
            return obstacle
        if model.declared_graph is not None:
            model.require_running()
        return model

    if lender is None or not _ignorance(file):
        return on(environment)
    own = None
    # A flag may need bounds that only the lender has. If that fails too, the error comes again.
    with suppress(RlzooError):
        own = on(environment) if file else None
    if isinstance(own, Model) and file and _ignorance(file) < 2 and _suits(own, lender):
        return own
    spaces: list[Any] = [lender.obs_space, lender.act_space]
    with suppress(RlzooError):
        if isinstance(lent := on(Environment(request.context, Spaces(*spaces))), Model):
            request.context.out.note(
                f"{lent.name} takes the spaces of {lender.name}; --obs and --act override them."
            )
            return lent
    return on(environment) if own is None else own


def _suits(model: Model, other: Model) -> bool:
    """Whether the two can be compared, and `model` knows all the bounds that `other` does."""
    pairs = zip(model.layout.boxes, other.layout.boxes, strict=False)
    return not why_incomparable(model, other) and all(
        ours.finite >= theirs.finite for ours, theirs in pairs
    )
