"""Other RL libraries, each installed apart from NAME.txt in this folder by `make oracles`.

`make slow-oracles` installs those in slow/, which go by "slow/NAME" and serve `exhaustive` tests.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def oracle(name):
    """Makes that folder importable, and forgets its modules after, so that versions take turns."""
    folder = Path(sys.prefix, "oracles", name)
    if not (folder / ".installed").exists():
        pytest.skip(f"it needs `make {'slow-oracles' if '/' in name else 'oracles'}`")
    sys.path.insert(0, str(folder))
    before = {module.partition(".")[0] for module in sys.modules}
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        packages = {path.name for path in folder.iterdir()} - before
        for module in [m for m in sys.modules if m.partition(".")[0] in packages]:
            del sys.modules[module]
