"""Acting on a model's own tensors, and noticing when they are no longer the model's."""

import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlzoo.contract.model import Model, require_model, require_weights
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.snapshot import DTYPES
from rlzoo.torch_tools.copies import attribute_tensors, deep_copy
from rlzoo.torch_tools.private import (
    children_of,
)
from rlzoo.torch_tools.tensors import float_reference

_ANEW = "Make a new Actor."
#: A dict in which a module keeps something, its key there, and its name in the model.
Place = tuple[dict[str, Any], str, str]


class LiveWeights:
    """`twin` is a frozen model in eval mode, whose tensors are views of the model's memory."""

    def __init__(self, model: Model, device: torch.device, dtype: str) -> None:
        require_model(model)
        model.require_torch("read live")
        _require_as_asked(model, device, dtype)
        model.require_batch_first()
        self.model = model
        held = [x for module in model.modules() for _, x in attribute_tensors(module)]
        views = {id(x): _view(x) for x in (*model.parameters(), *model.buffers(), *held)}
        try:
            self.twin: Model = deep_copy(model, dict(views)).eval()
        except (RuntimeError, TypeError) as error:
            raise RlzooError(f"{model.name} cannot be copied: {first_line(error)}") from error
        # A plain call does not pay for watching the critic.
        acting = {
            name for name, _ in self.twin.for_inference().named_modules(remove_duplicate=False)
        }
        #: By whether a call also runs the critic.
        self.watches = Watch(model, views, acting), Watch(model, views, None)

    def follow(self) -> None:
        """Point the twin at tensors that have taken the place of others, or say why it cannot."""
        self.watches[True].follow()
        for watch in self.watches:
            watch.remember()


class Watch:
    """Where the model keeps the children and tensors of some modules, and what was there."""

    def __init__(self, model: Model, views: dict[int, Tensor], modules: set[str] | None) -> None:
        named = model.named_modules(remove_duplicate=False)
        chosen = [(path, part) for path, part in named if modules is None or path in modules]
        children = [
            place
            for path, part in chosen
            for place in _places(path, children_of(part), nn.Module)
            if modules is None or place[2] in modules
        ]
        self._children = [(place, place[0][place[1]]) for place in children]
        registered = [
            place
            # Parameters first, so that an error names one that the user knows.
            for register in ("_parameters", "_buffers")
            for path, part in chosen
            for place in _places(path, getattr(part, register), Tensor)
        ]
        loose = [place for path, part in chosen for place in _places(path, vars(part), Tensor)]
        self._loose = {name for _, _, name in loose}
        self._views = [(place, views[id(place[0][place[1]])]) for place in (*registered, *loose)]
        places = [*registered, *loose, *children]
        self._holders = [holder for holder, _, _ in places]
        self._keys = [key for _, key, _ in places]
        self.remember()

    def remember(self) -> None:
        self._held: list[Any] = list(map(dict.get, self._holders, self._keys))
        self._tensors = [x for x in self._held if _has_address(x)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def changed(self) -> bool:
        """Every call asks this, so it loops only inside builtins."""
        same = all(map(operator.is_, map(dict.get, self._holders, self._keys), self._held))
        return not same or list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def follow(self) -> None:
        for (holder, key, name), child in self._children:
            if holder.get(key) is not child:
                raise RlzooError(f"the model's {name} was replaced under a live Actor. {_ANEW}")
        found: dict[int, tuple[Tensor, Tensor]] = {}
        for (holder, key, name), view in self._views:
            now = holder.get(key)
            if (form := _form(now)) != _form(view):
                # A plain attribute may be a result that training left there.
                if name in self._loose:
                    continue
                raise RlzooError(
                    f"the model's {name} is now {form}, but this live Actor was made for "
                    f"{_form(view)}. Undo that, or make a new Actor."
                )
            earlier = found.setdefault(id(view), (view, cast(Tensor, now)))[1]
            untied = _has_address(now) and earlier.data_ptr() != cast(Tensor, now).data_ptr()
            if untied and name not in self._loose:
                raise RlzooError(f"the model's {name} is no longer tied to another. {_ANEW}")
        for view, now in found.values():
            view.data = now.detach()


def _places(path: str, holder: Any, kind: type) -> Iterator[Place]:
    for key, value in holder.items():
        if isinstance(value, kind):
            yield holder, key, f"{path}.{key}".lstrip(".")


def _view(x: Tensor) -> Tensor:
    return nn.Parameter(x.detach(), False) if isinstance(x, nn.Parameter) else x.detach()


def _has_address(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided


def _form(x: object) -> str:
    if not isinstance(x, Tensor):
        return "gone"
    order = "" if not _has_address(x) or x.is_contiguous() else ", not contiguous"
    return f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)} on {x.device}{order}"


def _require_as_asked(model: Model, device: torch.device, dtype: str) -> None:
    like = float_reference(model)
    require_weights(model)
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise RlzooError(f"live=True cannot follow the TorchScript parts of {model.name}.")
    if like.device != torch.empty(0, device=device).device:
        raise RlzooError(
            f"live=True copies nothing, but the model is on {like.device} and the Actor on "
            f"{device}. Pass device={str(like.device)!r}, or move the model."
        )
    if dtype == "int8" or like.dtype != DTYPES[dtype]:
        held = str(like.dtype).removeprefix("torch.")
        raise RlzooError(
            f"live=True copies nothing, but the model is {held} and the Actor {dtype}. "
            "Give them one dtype, or use load_weights."
        )
