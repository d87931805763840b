"""What an exported .c file says of itself, as JSON in a comment at its top."""

import json
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.training_env import RobotTask, Stacking

_VERSION = 1
_FIRST_RELEASE = b"/* Written by rlzoo, with functions from emx-onnx-cgen. */"
_RECORD = re.compile(rb"/\* rlzoo reads this record, version (\d{1,9}):\s(.*?)\*/", re.DOTALL)
_Size = Annotated[int, Field(ge=0, le=limits.SPACE_VALUES)]


class Pointer(BaseModel):
    """One pointer of the step. `name` is the model's, and `shape` is without a batch axis."""

    name: str
    dtype: Annotated[str, Field(pattern=r"^(bool|float(32|64)|u?int(8|16|32|64))$")]
    shape: tuple[_Size, ...]


class FileRecord(BaseModel):
    #: What the names of its functions and of its state start with.
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")]
    obs: str
    act: str
    #: In the order of the step's parameters.
    inputs: list[Pointer]
    outputs: list[Pointer]
    #: Whether a step depends on earlier ones, and the size of its state, both as it was written.
    recurrent: bool
    state_bytes: int
    agents: Annotated[int, Field(ge=1, le=limits.SPACE_VALUES)] | None = None
    #: As `marks_of` gives it.
    padding: str = "{}"
    target_return: float = 0.0
    #: Whose way of stacking frames it was trained with.
    library: Stacking = "gymnasium"
    presses_fire: bool = False
    robot: tuple[RobotTask, ...] = ()

    def comment(self) -> str:
        text = json.dumps(self.model_dump(mode="json", exclude_defaults=True))
        # These could end the comment, or start a trigraph. JSON has them only inside strings.
        text = text.replace("*", r"\u002a").replace("?", r"\u003f")
        return f"/* rlzoo reads this record, version {_VERSION}:\n{text} */"

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            start = file.read(limits.METADATA_BYTES)
        if not (found := _RECORD.search(start)):
            if _FIRST_RELEASE in start:
                raise RlzooError(
                    "an earlier rlzoo wrote it, which left no record of its spaces. Export the "
                    "policy again."
                )
            raise RlzooError(
                "it lacks the record that `rlzoo export` writes at the top of a .c file. rlzoo "
                "runs no other C, since it could not tell how to call it."
            )
        if (version := int(found[1])) != _VERSION:
            raise RlzooError(f"its record has version {version}. Upgrade rlzoo to open it.")
        try:
            return cls.model_validate_json(found[2])
        except ValidationError as error:
            fault = error.errors()[0]
            said = ": ".join([*map(str, fault["loc"][:1]), fault["msg"]])
            raise RlzooError(
                f"the record at its top is damaged ({shorten(said)}). Export the policy again."
            ) from None
