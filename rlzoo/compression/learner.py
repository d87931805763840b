"""A student's gradient steps, with the rounding to int8 in the loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rlzoo.compression.labels import ImitationLoss
from rlzoo.compression.replay import Replay, Windows
from rlzoo.contract.model import Model
from rlzoo.data.stream import is_recurrent
from rlzoo.errors import NonFiniteError
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.sizes import count_parameters
from rlzoo.torch_tools.tensors import Inputs, Tensors

# Up to so many parameters. Beyond, it falls as the layers widen.
LEARNING_RATE, _FEW_PARAMETERS = 1e-2, 4000
_BATCH, _IMAGE_BATCH = 256, 64
_WINDOWS, _WINDOW_STEPS = 16, 64
_MOST_GRADIENT = 1.0
_PRODUCTS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.RNNCellBase


def product_weights(model: nn.Module) -> list[nn.Parameter]:
    """The weights that int8 holds: the matrices and kernels, with their outputs first."""
    layers = (layer for layer in model.modules() if isinstance(layer, _PRODUCTS))
    return [x for layer in layers for x in layer.parameters(recurse=False) if x.dim() > 1]


@torch.no_grad()
def round_to_int8(weights: Sequence[Tensor]) -> None:
    """In place, to whole multiples of a scale for each output, as an export in int8 does."""
    for weight in weights:
        rows = weight.flatten(1).abs().amax(1).clamp_(min=1e-30).div_(127)
        scale = rows.view(-1, *[1] * (weight.dim() - 1))
        weight.div_(scale).round_().mul_(scale)


class Learner:
    """Trains a copy of `student` on a device, and hands the result back with `publish`."""

    def __init__(
        self,
        student: Model,
        loss: ImitationLoss,
        replays: Sequence[Replay],
        *,
        dtype: str,
        device: torch.device,
        sees_images: bool,
    ) -> None:
        self.student, self._replays, self._device = student, replays, device
        # In eval mode, since what is trained must be what acts.
        self._model = copied(student, student.name).to(device).eval().requires_grad_(True)
        self._loss = loss.to(device)
        self._parameters = list(self._model.parameters())
        self._rounded = product_weights(self._model) if dtype == "int8" else []
        self._rate = LEARNING_RATE * min(_FEW_PARAMETERS / count_parameters(student), 1) ** 0.5
        self._optimiser = torch.optim.Adam(self._parameters, self._rate, (0.9, 0.99), fused=True)
        self._windows: list[Windows] = []
        self._states: list[Inputs] = []
        #: The steps that one update learns from.
        self.batch = _IMAGE_BATCH if sees_images else _BATCH
        if is_recurrent(student):
            count = _WINDOWS // 4 if sees_images else _WINDOWS
            self.batch = count * _WINDOW_STEPS
            self._windows = [Windows(replay, count, _WINDOW_STEPS) for replay in replays]
            self._states = [self._model.initial_state(count) for _ in replays]
        self._updates = 0

    def update(self, rate: float) -> Tensor:
        """One step, at this share of the learning rate, on each replay in turn. Gives its loss."""
        turn, self._updates = self._updates % len(self._replays), self._updates + 1
        if self._windows:
            inputs, reset = self._windows[turn].next()
        else:
            inputs, reset = self._replays[turn].random_steps(self.batch)
        inputs = {name: x.to(self._device) for name, x in inputs.items()}
        # The gradient at the rounded weights moves the exact ones (Courbariaux et al., 2015).
        with self._as_exported(), torch.enable_grad():
            loss = self._loss(self._model.distribution(self._outputs(inputs, reset, turn)), inputs)
            self._optimiser.zero_grad()
            loss.backward()
        if self._windows:
            nn.utils.clip_grad_norm_(self._parameters, _MOST_GRADIENT)
        self._optimiser.param_groups[0]["lr"] = rate * self._rate
        self._optimiser.step()
        self._model.after_update()
        return loss.detach()

    def publish(self) -> None:
        """Give `student` the current weights, rounded."""
        if not all(weight.isfinite().all() for weight in self._parameters):
            raise NonFiniteError(
                "the student's training diverged. Try another --student or --seed."
            )
        with self._as_exported():
            self.student.load_state_dict(self._model.state_dict())

    def _outputs(self, inputs: Tensors, reset: Tensor, turn: int) -> Tensors:
        model = self._model
        own = {name: x for name, x in inputs.items() if name in model.input_ports}
        if not self._windows:
            return model(own)[0]  # type: ignore[no-any-return]
        outputs, state = model(own, self._states[turn], reset.to(self._device))
        self._states[turn] = {name: x.detach() for name, x in state.items()}
        return outputs  # type: ignore[no-any-return]

    @contextmanager
    def _as_exported(self) -> Iterator[None]:
        exact = [weight.detach().clone() for weight in self._rounded]
        round_to_int8(self._rounded)
        try:
            yield
        finally:
            for weight, values in zip(self._rounded, exact, strict=True):
                weight.detach().copy_(values)
