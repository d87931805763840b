"""Bounds on input, far above real use. docs/commands.md lists them, and a test compares the two."""

from numbers import Integral

from rlzoo.errors import RlzooError

SPACE_TEXT = 1_000_000
SPACE_DEPTH = 32
SPACE_LEAVES = 1_000
SPACE_AXES = 16
SPACE_VALUES = 2**26
OPTION_TEXT = 100_000
OPTION_DEPTH = 16
LAYERS = 1_000
WIDTH = 2**24
TENSORS = 20_000
BATCH = 2**24
SEQUENCE = 100_000
THREADS = 1_024
EPISODES = 1_000_000
PERTURBATIONS = 1_000
EXTENDS_DEPTH = 100
CONFIG_BYTES = 4 * 2**20
CONFIG_VALUES = 200_000
RESULTS_BYTES = 64 * 2**20
LOG_BYTES = 128 * 2**20
LOG_LINES = 2_000_000
LOG_COLUMNS = 100_000
METADATA_BYTES = 64 * 2**20
CHECKPOINT_BYTES = 2 * 2**30
CHECKPOINT_DEPTH = 32
FOLDER_ENTRIES = 10_000
PICKLE_STEPS = 1_000_000
TORCH_PICKLE_STEPS = 4_000_000
UNPACK_SECONDS = 5
SCRIPT_BYTES = 4 * 2**20
ONNX_BYTES = 2**31 - 2**24
C_BYTES = 192 * 2**20
C_STEP_SECONDS = 30
BOARD_INSTRUCTIONS = 10**9
BOARD_SECONDS = 600
ONNX_OPERATIONS = 100_000
ONNX_CALL_SECONDS = 10
DIAGRAM_BOXES = 1_000
DIAGRAM_SECONDS = 60


def within(value: int, limit: int, what: str) -> None:
    """Raise if `value` is past its limit."""
    if value > limit:
        shown = f"{value:,}" if value < 10**30 else "more than 10^30"
        raise RlzooError(f"{what} is {shown}; the limit is {limit:,}.")


def count(name: str, value: int, limit: int) -> int:
    """`value`, if it is a whole number from 1 to `limit`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= value <= limit:
        raise RlzooError(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}.")
    return int(value)
