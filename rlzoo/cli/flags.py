"""The flags that several commands share. A command takes a whole group as one parameter."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlzoo import limits
from rlzoo.errors import RlzooError, fold
from rlzoo.files import user_path


def complete_model(incomplete: str) -> list[str]:
    from rlzoo.catalog.registry import list_models

    with suppress(RlzooError):
        return [name for name in list_models() if fold(name).startswith(fold(incomplete))]
    return []


def chosen_columns(columns: list[str] | None, data: str | None) -> str | None:
    """The values of every --columns as one text."""
    if columns and data is None:
        raise RlzooError("--columns has no effect without --data.")
    return ",".join(columns) if columns else None


MODEL_HELP = (
    "A catalogue name, file.py:factory, package.module:factory, a checkpoint or hf://ORG/REPO, "
    'with any options of its own: "mlp(shared=false)".'
)
ModelName = Annotated[
    str, Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=complete_model)
]
Batch = Annotated[int, Option(metavar="N", min=1, max=limits.BATCH, help="Batch size.")]
Seq = Annotated[int, Option(metavar="N", min=1, max=limits.SEQUENCE, help="Steps in a sequence.")]
Data = Annotated[
    str | None,
    Option(
        "--data",
        metavar="DATA",
        help='Observations: a .csv, .tsv, .json, .npy or .npz file, or numbers: "[0.1, 0.5]".',
    ),
]
DataColumns = Annotated[
    list[str] | None,
    Option(
        "--columns",
        metavar="NAME,FIRST..LAST,...",
        help="The columns of --data that are the observation, by name or by position from 0.",
    ),
]
Deterministic = Annotated[
    bool | None,
    Option("--deterministic/--sample", help="Checkpoints act deterministically; others sample."),
]
Save = Annotated[
    list[Path] | None,
    Option("--save", metavar="FILE", parser=user_path, help="Write the table: .md, .csv or .tex."),
]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="Seed of all that is random.")]


@dataclass(frozen=True)
class Spaces:
    obs: Annotated[
        str | None,
        Option(metavar="SPACE", help="Observation space: 17, 84x84x4, or as Gymnasium prints it."),
    ] = None
    act: Annotated[
        str | None,
        Option(metavar="SPACE", help="Action space: 6, box:6, or as Gymnasium prints it."),
    ] = None
    env: Annotated[
        str | None,
        Option(
            metavar="ID",
            help="The environment, which also gives the spaces: a Gymnasium id, file.py:NAME or "
            "package.module:NAME.",
        ),
    ] = None
    env_args: Annotated[
        list[str] | None,
        Option("--env-arg", metavar="KEY=VALUE", help="An argument for making the environment."),
    ] = None
    wrap: Annotated[
        list[str] | None,
        Option(
            metavar="WRAPPER",
            help="Wrap the environment, in order: atari, fire, stack:N, image, a class of "
            "gymnasium.wrappers with its arguments, or file.py:NAME. They replace those of a "
            "checkpoint's run; none leaves those out.",
        ),
    ] = None


@dataclass(frozen=True)
class Source:
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change an option; `rlzoo info` lists them."),
    ] = None
    normalize: Annotated[
        str | None,
        Option(
            metavar="FILE|none",
            help="The observation statistics that it was trained with, or none if it needs none.",
        ),
    ] = None
    module: Annotated[
        str | None, Option(metavar="ID", help="Which RLlib module or skrl agent to read.")
    ] = None
    factory: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="File saved from your own code: name that code again."),
    ] = None
    call: Annotated[
        str | None,
        Option(metavar="METHOD", help="Your own network: the method or submodule that acts."),
    ] = None
    returns: Annotated[
        str | None,
        Option(
            metavar="ROLE,...",
            help="Your own network, or an ONNX file: what each result is: logits, probs, q, "
            "q_atoms, mean, log_std, std, action, log_prob, value, dist, state, or _ to ignore it.",
        ),
    ] = None
    weights: Annotated[
        str | None,
        Option(metavar="FILE[:KEY]", help="Load trained weights into your own or a zoo network."),
    ] = None
    partial: Annotated[
        bool,
        Option(
            "--partial", help="With --weights from other spaces: copy what fits, grow the rest."
        ),
    ] = False


@dataclass(frozen=True)
class Common:
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE", parser=user_path, help="A zoo.toml to use in place of the nearest one."
        ),
    ] = None
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error.")] = False
