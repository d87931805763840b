"""How much flash a student takes."""

import re
from dataclasses import dataclass

from rlzoo.compression.learner import product_weights
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, is_interrupt
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.runtime.export.c import texts_of
from rlzoo.runtime.export.cortex_m.building import flash_bytes, require_tools
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.torch_tools.sizes import count_parameters

_FLOAT = 4
# Comments, and the values of constants.
_NO_CODE = re.compile(r"/\*.*?\*/|= \{.*?\};", re.DOTALL)
_TOKEN = re.compile(r"\w+|[^\w\s]")
# Dense, conv, recurrent and attention students take from 0.3 to 0.7.
_BYTES_PER_TOKEN = 1


@dataclass(frozen=True)
class Flash:
    total: int
    is_estimate: bool


def constant_bytes(student: Model, dtype: str) -> int:
    """About what its weights and statistics take, from their shapes alone."""
    rounded = product_weights(student) if dtype == "int8" else []
    steps = sum(weight.numel() for weight in rounded)
    scales = sum(len(weight) for weight in rounded)
    standardised = sum(x.mean.numel() for x in student.modules() if isinstance(x, Standardize))
    return steps + _FLOAT * (count_parameters(student) - steps + scales + 2 * standardised)


def flash_of(student: Model, dtype: str) -> Flash:
    """Its constants and code as built with -Os for a Cortex-M4, or an upper estimate of those."""
    source, header = texts_of(student, ExportOptions(dtype))
    try:
        require_tools("counting flash")
    except RlzooError:
        code = _NO_CODE.sub("", source.text)
        return Flash(source.constant_bytes + _BYTES_PER_TOKEN * len(_TOKEN.findall(code)), True)
    return Flash(flash_bytes(source.text, {"policy.h": header}), False)


def flash_if_any(student: Model, dtype: str) -> Flash | None:
    """None for a student that has no C, or where the extra for C is missing."""
    try:
        return flash_of(student, dtype)
    except RlzooError as error:
        if is_interrupt(error):
            raise
        return None
