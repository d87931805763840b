"""Whole processes against `python -c "import torch"`, in interleaved rounds."""

import subprocess
import sys
from pathlib import Path

from race import duration, header, race, row, speedup

SCRIPT = Path(__file__).parents[1] / "examples/ppo.py"
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "rlzoo list": ["-m", "rlzoo", "list"],
    "rlzoo inspect vision": ["-m", "rlzoo", "inspect", "vision"],
    "rlzoo inspect act": ["-m", "rlzoo", "inspect", "act"],
    "rlzoo inspect diffusion-policy": ["-m", "rlzoo", "inspect", "diffusion-policy"],
    "rlzoo inspect examples/ppo.py:Agent": ["-m", "rlzoo", "inspect", f"{SCRIPT}:Agent"],
}


def process(arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


if __name__ == "__main__":
    times = race({name: process(arguments) for name, arguments in COMMANDS.items()}, rounds=5)
    header("Process", "Time", "Against import torch")
    for name in COMMANDS:
        row(name, duration(times[name]), f"{speedup(times, name, 'import torch'):.2f}x")
