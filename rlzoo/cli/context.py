"""What a command is given besides its own arguments."""

import dataclasses
import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rlzoo.cli.flags import Common
from rlzoo.cli.output import Output

if TYPE_CHECKING:
    from rlzoo.catalog.registry import Catalog


@dataclasses.dataclass(frozen=True)
class Context:
    out: Output
    common: Common
    #: What to close when the command ends.
    cleanup: ExitStack

    @functools.cached_property
    def catalog(self) -> "Catalog":
        from rlzoo.catalog.registry import load_catalog

        return load_catalog(self.common.config)
