"""What lies between an encoder and a head. An actor has one, and a critic may."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from rlzoo.catalog.options.cores import CoreOptions, MemoryOptions
from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.contract.ports import Port, Role
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.cores.feedback import Feedback
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.layers.dense import Stack, stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, cast, join


class Tower:
    """[..., encoded] -> feedback -> core -> neck -> [..., width]

    A mixin rather than a module, since state dicts name these parts directly: `core.cells.0`.
    """

    #: What sets its state entries apart from those of the model's other tower.
    state_prefix = ""
    #: The model's name for each of the core's state entries.
    state_keys: Mapping[str, str] = MappingProxyType({})

    def build_tower(
        self,
        encoder: Any,
        options: CoreOptions,
        settings: Settings,
        context: BuildContext,
        memory: bool = True,
    ) -> None:
        """Without `memory`, a dense layer as wide as the core takes the core's place."""
        before, after = self._take_joined(encoder, options, settings)
        feedback = Feedback(encoder.width + before, options, context)
        self.feedback = feedback if feedback.reads else None
        self.feedback_reads: tuple[Role, ...] = feedback.reads
        self.core: Any = build_part(options, context, feedback.width) if memory else None
        width, stand_in, normed = feedback.width, [], False
        if isinstance(options, MemoryOptions):
            stand_in = [] if memory else [nn.Linear(width, options.size)]
            width, normed = options.size + after * memory, options.norm and memory
        self.core_norm = nn.LayerNorm(width - after) if normed else None
        neck = stack(width, settings.group("neck", StackOptions))
        self.neck = unless_empty(Stack.of([*stand_in, *neck], neck.width))
        self.width = neck.width
        entries = () if self.core is None else self.core.shapes
        self.state_keys = {name: self.state_prefix + name for name in entries}

    def _take_joined(
        self, encoder: Any, options: CoreOptions, settings: Settings
    ) -> tuple[int, int]:
        """How many of the encoder's joined inputs go into the core, and how many around it."""
        self.skips: tuple[int, bool, bool] | None = None
        if not any(_concatenates(settings.groups["core"])):
            return 0, 0
        if not isinstance(encoder, Encoder):
            raise RlzooError("core.concat_input and core.concat_output need a built-in encoder.")
        encoder.appends_joined = True
        before, after = _concatenates(options)
        self.skips = (encoder.width, before, after)
        return before * encoder.joined_width, after * encoder.joined_width

    def memory_ports(self, acting: bool) -> list[Port]:
        keys = self.state_keys.items()
        return [Port(key, "state", self.core.shapes[name], acting=acting) for name, key in keys]

    def remember(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.core(x, state, reset)  # type: ignore[no-any-return]

    def after_encoder(
        self, x: Tensor, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        after: Tensors = {}
        around = None
        if self.skips is not None:
            width, into_core, around_core = self.skips
            around = x[..., width:] if around_core else None
            x = x if into_core else x[..., :width]
        if self.feedback is not None:
            x = self.feedback(x, inputs, reset)
        if self.core is not None:
            own = {name: cast(state[key], x.dtype) for name, key in self.state_keys.items()}
            x, own = self.remember(x, own, reset)
            after = {key: own[name] for name, key in self.state_keys.items()}
            x = x if self.core_norm is None else self.core_norm(x)
            x = x if around is None else join([x, around])
        return x if self.neck is None else self.neck(x), after


def _concatenates(core: Options) -> tuple[bool, bool]:
    if isinstance(core, MemoryOptions):
        return core.concat_input, core.concat_output
    return False, False
