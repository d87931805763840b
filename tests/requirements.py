"""python -m tests.requirements: name what this Python lacks for `make test-gpu`.

It imports only the standard library, and installs nothing.
"""

import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

FOR_TESTS = ["hypothesis", "pytest"]
#: Only `inspect --torchinfo` and `eval --jobs` import them.
NOT_NEEDED = ["joblib", "torchinfo"]


def release(text):
    """(2, 11) of 2.11.0+cu130."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def lacks(requirements):
    """Each requirement, NAME or NAME>=VERSION, that is not met."""
    for requirement in requirements:
        name, _, least = requirement.partition(">=")
        if name in NOT_NEEDED:
            continue
        try:
            if release(version(name)) < release(least):
                yield f"{requirement} (it has {version(name)})"
        except PackageNotFoundError:
            yield requirement


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: {sys.executable} is older than Python 3.11. Choose one with PYTHON=.")
    import tomllib

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    if missing := list(lacks([*project["project"]["dependencies"], *FOR_TESTS])):
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}.\n"
            "Install them, put a folder that holds them on PYTHONPATH, or choose another Python "
            "with PYTHON=. The Tests part of docs/architecture.md shows how, without a network."
        )


if __name__ == "__main__":
    main()
