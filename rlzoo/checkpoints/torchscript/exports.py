"""A TorchScript file as a checkpoint: rebuilt if it has a known form, and listed if not."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.frameworks.framework import rebuilt_from
from rlzoo.checkpoints.frameworks.layers import Dense
from rlzoo.checkpoints.frameworks.network import RAW_MEAN, Network
from rlzoo.checkpoints.questions import Told, has_other_bounds
from rlzoo.checkpoints.reader import Flags, Reader
from rlzoo.checkpoints.torch_files import is_torchscript
from rlzoo.checkpoints.torchscript.archive import Archive
from rlzoo.checkpoints.torchscript.forms import Form, recognise
from rlzoo.checkpoints.torchscript.formula import read_formula, unknown
from rlzoo.errors import Obstacle
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import leaves_of


def _read(path: Path, flags: Flags) -> Checkpoint:
    archive = Archive.read(path)
    tensors, count = archive.contents()
    checkpoint = Checkpoint(
        path, f"TorchScript {archive.root.kind}", tensors, *count, exported=True
    )
    try:
        form = recognise(*read_formula(archive))
    except Obstacle as obstacle:
        checkpoint.obstacle = str(obstacle)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        checkpoint.obstacle = str(unknown("is not written as torch writes it"))
    else:
        return rebuilt_from(checkpoint, lambda told: _network(form, told))
    return checkpoint


def _network(form: Form, told: Told) -> Network:
    if any(buffer.any() for buffer in form.memory):
        told.notes.append(
            "It was saved in mid-episode. Its memory starts at zero, as after a reset."
        )
    last = form.layers[-1]
    assert isinstance(last, Dense)
    act_space, options = _head(form, last.outputs, told)
    if told.obs is not None and any(map(holds_pixels, leaves_of(told.obs))):
        about = "whether it takes pixels as 0..1 or as 0..255"
        options["encoder.scale"] = told.setting("encoder.scale", about, 1 / 255, 1)
    return Network(form.layers, act_space, options=options, activation="none")


def _head(form: Form, outputs: int, told: Told) -> tuple[Space[Any], dict[str, Any]]:
    if form.bounds is not None:
        low, high = (np.broadcast_to(np.ravel(bound), outputs // 2) for bound in form.bounds)
        if form.head == "squashed":
            told.notes.append("The limits of its std are not in the file; only sampling uses them.")
        return told.saved_box(low, high), {"head.kind": form.head}
    if form.head == "stochastic":
        told.assume(
            "head.std_form",
            "The half of its outputs that it drops is read as stds, which only sampling uses. "
            "For log-stds, --set head.std_form=log.",
        )
        return told.box(outputs // 2), {"head.std_form": "plain"}
    has_choices = told.act is not None and not isinstance(told.act, spaces.Box)
    if form.head == "logits" or (has_choices and form.activation == "none"):
        return told.choices(outputs), {}
    space = told.box(outputs)
    options = RAW_MEAN | {"head.mean_activation": form.activation}
    if told.act is None:
        choices = f", or says that they are the logits of choices: --act {outputs}"
        plain = outputs > 1 and form.activation == "none"
        told.notes.append(
            f"Its outputs are the action itself. --act gives bounds{choices * plain}."
        )
    elif form.activation == "tanh" and has_other_bounds(space):
        about = "whether the -1..1 of its tanh stands for the action's bounds"
        options["head.rescale"] = told.setting("head.rescale", about, True, False)
    return space, options


READER = Reader("TorchScript files", is_torchscript, _read)
