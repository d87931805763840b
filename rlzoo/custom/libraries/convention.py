"""What each library's file says: how its modules are built, and how they are called."""

import itertools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.contract.actions import discrete_spans, one_hot
from rlzoo.contract.ports import Role
from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.leaves import Leaf, assemble
from rlzoo.torch_tools.tensors import Inputs, Tensors, flatten_last, join

#: Before the names of the hidden state that only a critic has.
CRITIC = "critic."


def derives_from(kind: type, package: str, *names: str) -> bool:
    """Whether a class has one of these classes of that package as a base. It imports nothing."""
    return any(
        base.__name__ in names and _is_from(base.__module__, package) for base in kind.__mro__
    )


@lru_cache(1024)
def _is_from(module: str, package: str) -> bool:
    """An editable install is loaded as the user's own code, under a private name."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    folders = itertools.takewhile(lambda x: (x / "__init__.py").is_file(), Path(file).parents)
    return module.partition(".")[0] == package or package in (x.name for x in folders)


@dataclass(frozen=True)
class Step:
    """What a module is given for one step. Every tensor leads with the batch axis."""

    spaces: ModelSpaces
    #: The observation's leaves by their input's name: int64 if discrete, and floats otherwise.
    leaves: Inputs
    #: The model's inputs, for those besides the observation.
    inputs: Inputs
    #: An entry is missing in the first trial call, unless `initial_state` gives it.
    state: Inputs
    #: A tensor with the dtype and the device of the network.
    like: Tensor

    @property
    def batch_size(self) -> int:
        return next(iter(self.leaves.values())).shape[0]

    def nested(self, convert: Callable[[Leaf, Tensor], Any] = lambda leaf, x: x) -> Any:
        """The observation in new dicts and tuples, which the module may take apart."""
        given = (leaf for leaf in self.spaces.leaves if leaf.key("obs") in self.leaves)
        by_path = {leaf.path: convert(leaf, self.leaves[leaf.key("obs")]) for leaf in given}
        return assemble(self.spaces.obs_space, by_path.get)

    def flat(self, leaves: Sequence[Leaf]) -> Tensor:
        """These leaves as one vector, with discrete values as one-hot."""
        parts = []
        for leaf in leaves:
            x, axes = self.leaves[leaf.key("obs")], len(leaf.shape)
            if leaf.categorical:
                parts.append(one_hot(x, axes, discrete_spans(leaf), self.like.dtype))
            else:
                parts.append(flatten_last(x, axes))
        return join(parts)

    def action(self, role: Role = "action") -> Any:
        """An action among the inputs, nested as its space is."""
        by_path = {}
        for leaf in self.spaces.layout.leaves:
            x = self.inputs[leaf.key(role)]
            by_path[leaf.path] = x.to(self.like.dtype) if leaf.continuous else x.long()
        return assemble(self.spaces.layout.space, by_path.get)


@dataclass(frozen=True)
class Part:
    """The distribution of a part of the action."""

    #: One of torch's. With any other, the model gives only the deterministic action.
    distribution: Any
    #: Whether a sample goes through a tanh.
    squashed: bool = False
    #: The range that a tanh's or a Beta's values are stretched over.
    low: Any = -1.0
    high: Any = 1.0


@dataclass(frozen=True)
class Decision:
    """What a module gave for one step."""

    #: The library's deterministic action, nested as its space is. None if the module gives none.
    action: Any = None
    #: In the order of the action's leaves. Empty if the module has no distribution.
    parts: Sequence[Part] = ()
    #: The next hidden state, batch first.
    state: Inputs = field(default_factory=dict)
    #: Any further outputs, such as the value.
    outputs: Inputs = field(default_factory=dict)


@dataclass(frozen=True)
class Constructor:
    """The arguments with which a library calls the constructor of one of its modules."""

    #: By the names that --set has for them. A subclass may call them otherwise.
    positional: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)
    #: Keywords for a constructor that names them.
    offered: dict[str, Any] = field(default_factory=dict)
    #: The arguments whose values have the user's options in them already.
    applied: tuple[str, ...] = ()
    #: For each of those that is a dict of settings, the keys that the library itself reads.
    settings: Mapping[str, Collection[str]] = field(default_factory=dict)
    #: What is called with the class and the arguments, if the library does more than call it.
    build: Callable[..., Any] | None = None


class Convention:
    """How one library calls its modules. It holds no module, since models are copied."""

    library: ClassVar[str]
    #: Whether a module looks its observations up by key, so that those it ignores can be left out.
    looks_up_keys: ClassVar[bool] = False
    #: The method that gives the deterministic action.
    method: str

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        #: The options under `call.`, and the keys of those that have an effect.
        self.options, self.known = options, set[str]()
        #: Whether the library maps a continuous action from -1..1 onto the bounds.
        self.rescales = False
        #: The inputs that acting needs besides the observation.
        self.reads: tuple[Role, ...] = ()
        #: Whether its critics need an action.
        self.judges_actions = False
        #: The forms of the observation to try. The first in which the module runs is taken.
        self.forms = [ObservationForm()]
        self.notes: list[str] = []
        self.questions: list[Question] = []

    @staticmethod
    def recognises(kind: type) -> bool:
        raise NotImplementedError

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        """The ways to try. `given` has the user's options as nested dicts."""
        return []

    def initial_state(self, network: Any) -> Tensors:
        """Without a batch axis. Whatever else a call returns as state starts from zeros."""
        return {}

    def act(self, network: Any, step: Step) -> Decision:
        raise NotImplementedError

    def sampled_from(self, network: Any, step: Step) -> Sequence[Part]:
        """The distribution, for a library in which that takes a call of its own."""
        return ()

    def criticise(self, network: Any, step: Step) -> Decision:
        """Run the critics, directly after `act`. An action among the inputs is not rescaled."""
        return Decision()

    def other_calls(self, network: Any) -> list[tuple[tuple[Role, ...], str]]:
        """For a module that cannot act: each set of inputs and method with which `run` may work."""
        return []

    def run(self, network: Any, step: Step) -> Decision:
        raise NotImplementedError

    def predicted(self, network: Any, step: Step) -> Tensor | None:
        """The action for the environment, if a module has a method for that outside torch."""
        return None

    def switch(self, key: str, default: bool) -> bool:
        """The option `call.KEY`, which is true or false."""
        self.known.add(key)
        if not isinstance(value := self.options.get(key, default), bool):
            raise RlzooError(f"call.{key} must be true or false, not {shorten(repr(value))}.")
        return value


def torch_parts(distributions: Any, **ranges: Any) -> list[Part]:
    """A Part for a torch distribution, or for each in a list. Empty for anything else."""
    found = distributions if isinstance(distributions, list | tuple) else [distributions]
    if not all(isinstance(each, torch.distributions.Distribution) for each in found):
        return []
    return [Part(each, **ranges) for each in found]
