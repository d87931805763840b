"""TD-MPC2's agents, as the zoo's own `tdmpc2`, which acts by the policy and does not plan."""

from itertools import count, takewhile

import torch
from gymnasium import spaces
from torch import Tensor

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.checkpoint import Rebuilt
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.translation import Translation, widths
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.questions import SamplingNote
from rlzoo.spaces.leaves import size_of

_LAYER = ("weight", "bias", "ln.weight", "ln.bias")
_COPIES = ("_detach_Qs", "_Qs.module.")
_TARGETS = ("_target_Qs", "_target_Qs_params")
_BUFFERS = ("log_std_min", "log_std_dif", "_action_masks")


def _model(contents: Contents) -> Contents:
    return contents.part("model") if "model" in contents.dicts else contents


def _recognises(contents: Contents) -> bool:
    return all(map(_model(contents).has, ("_dynamics.0.ln", "_pi.0.ln", "_Qs.params")))


def _count(contents: Contents) -> ParameterCount:
    model = _model(contents)
    copies = [name for name in model.tensors if name.startswith(_COPIES)]
    targets = list(filter(model.has, _TARGETS))
    return count_saved(model.tensors, targets=targets, buffers=_BUFFERS, copies=copies)


def _mlp(weights: LayerReader, prefix: str) -> list[Tensor]:
    layers = takewhile(weights.has, (f"{prefix}.{number}" for number in count()))
    return [
        tensor for layer in layers for tensor in weights.take(*(f"{layer}.{n}" for n in _LAYER))
    ]


def _network(contents: Contents, answers: Answers) -> Rebuilt:
    weights = LayerReader(_model(contents).tensors)
    if weights.has("_encoder.rgb"):
        raise RebuildError("its encoder shifts each image at random, also when it acts")
    names = ("_encoder.state", "_pi", "_dynamics", "_reward")
    encoder, policy, dynamics, reward = (_mlp(weights, name) for name in names)
    # Older files number the critics' tensors one after another, in the same order.
    numbered = takewhile(weights.left.__contains__, (f"_Qs.params.{n}" for n in count()))
    stacks = [weights.tensor(name) for name in numbered] or _mlp(weights, "_Qs.params")
    critics = [list(own) for own in zip(*stacks, strict=True)]
    if weights.has("_task_emb"):
        _for_one_task(encoder, policy, [dynamics, reward, *critics], weights, answers)
    limits = [float(x) for x in weights.take("log_std_min", "log_std_dif")]
    weights.take("_termination", "_detach_Qs", "_detach_Qs_params", "_Qs.module", *_TARGETS)
    weights.require_empty()
    options = {"latent_size": len(encoder[-1]), "width": len(policy[0]), "bins": len(reward[-1])}
    options |= {"depth": len(widths(policy)) - 1, "critics": len(critics)}
    layers = {"hiddens": widths(encoder)[:-1], "activation": "mish", "norm": True, "norm_eps": 1e-5}
    translation = Translation(
        options | {f"encoder.{key}": x for key, x in layers.items()} | {"encoder.scale": 1.0},
        {"encoder": encoder[:-4], "to_latent": encoder[-4:], "policy": policy}
        | {"dynamics": dynamics, "reward": reward, "critic": [x for own in critics for x in own]},
        factory="tdmpc2",
    )
    _explain(limits, answers)
    inputs, actions = encoder[0].shape[1], len(policy[-1]) // 2
    obs = spaces.Box(-torch.inf, torch.inf, (inputs,))
    if answers.obs is not None and size_of(answers.obs) != inputs:
        raise answers.misfit("obs", obs)
    act = spaces.Box(-1, 1, (actions,)) if answers.act is None else answers.box(actions)
    return Rebuilt(translation, answers.obs or obs, act)


def _for_one_task(
    encoder: list[Tensor],
    policy: list[Tensor],
    others: list[list[Tensor]],
    weights: LayerReader,
    answers: Answers,
) -> None:
    """Take a task's embedding into each first layer's bias, and leave out the padding."""
    table, masks = weights.tensor("_task_emb.weight"), weights.tensor("_action_masks")
    about = f"which of its tasks to act in, from 0 to {len(table) - 1} in the order of its task set"
    is_open = "task" not in answers.options
    task = answers.setting("task", about, "NUMBER")
    task = 0 if is_open else task
    if type(task) is not int or not 0 <= task < len(table):
        raise RlzooError(f"task must be from 0 to {len(table) - 1}, not {shorten(task)}.")
    embedding = table[task] / table[task].norm().clamp(min=1)
    latent, actions = len(encoder[-1]), masks[task].bool()

    def without_task(layers: list[Tensor], before: int, kept: slice | Tensor) -> None:
        first, own, rest = layers[0].tensor_split([before, before + len(embedding)], 1)
        layers[:2] = torch.cat([first, rest[:, kept]], 1), layers[1] + own @ embedding

    without_task(encoder, encoder[0].shape[1] - len(embedding), slice(0))
    if answers.obs is not None:
        # A task's observation is padded with zeros to the size of the largest.
        encoder[0] = encoder[0][:, : size_of(answers.obs)]
    without_task(policy, latent, slice(0))
    policy[-2:] = (tensor[actions.repeat(2)] for tensor in policy[-2:])
    for layers in others:
        without_task(layers, latent, actions)


def _explain(limits: list[float], answers: Answers) -> None:
    answers.notes.append(
        "It acts by its policy, as TD-MPC2 does with mpc=false. By default that plans, which "
        "gives other actions and the published returns."
    )
    answers.assume(
        "simplex_size",
        "Its simnorm_dim is taken as 8 and its bins as -10..10, the defaults; --set simplex_size "
        "and bin_range override.",
    )
    if limits not in ([], [-10, 12]):
        answers.notes.append(
            SamplingNote("Only to sample, its log-std is kept in -10..2, and not as it was.")
        )


FRAMEWORK = state_dict_framework("TD-MPC2", _recognises, _network, count=_count)
