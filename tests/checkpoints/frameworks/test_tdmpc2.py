"""Files as TD-MPC2 saves them. It is no package, so its formulas are written out here."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError
from tests.checkpoints.frameworks.holding import counted, first_outputs, hold, steps
from tests.support import close, count, shaken

LATENT, ACTIONS, BINS = 16, 3, 5


def mlp(inputs, outputs, is_latent=False):
    layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([inputs, 6, 6, outputs]))
    for layer in layers if is_latent else layers[:-1]:
        layer.ln = nn.LayerNorm(layer.out_features)
    return shaken(layers)


def run(layers, *inputs):
    x, (*hidden, last) = torch.cat(inputs, -1), layers
    for layer in hidden:
        x = functional.mish(layer.ln(layer(x)))
    if hasattr(last, "ln"):
        return last.ln(last(x)).unflatten(-1, (-1, 8)).softmax(-1).flatten(-2)
    return last(x)


def mean_of(logits):
    scaled = logits.softmax(-1) @ torch.linspace(-10, 10, BINS)
    return scaled.sign() * scaled.abs().expm1()


def agent(task=0):
    both = LATENT + task + ACTIONS
    parts = {"_encoder": nn.ModuleDict({"state": mlp(5 + task, LATENT, True)})}
    parts |= {"_dynamics": mlp(both, LATENT, True), "_reward": mlp(both, BINS)}
    parts |= {"_pi": mlp(LATENT + task, 2 * ACTIONS), "_termination": mlp(LATENT + task, 1)}
    return nn.ModuleDict(parts), nn.ModuleList(mlp(both, BINS) for _ in range(2))


def saved(folder, model, critics, form, **more):
    each = [critic.state_dict() for critic in critics]
    stacks = {name: torch.stack([own[name] for own in each]) for name in each[0]}
    if form == "numbered":
        stacks = dict(enumerate(stacks.values()))
    starts = {"numbered": ["_target_Qs.params"]}.get(
        form, ["_detach_Qs_params", "_target_Qs_params"]
    )
    tensors = {f"{s}.{n}": x.clone() for s in ["_Qs.params", *starts] for n, x in stacks.items()}
    if form == "templates":
        tensors |= critics[0].state_dict(prefix="_Qs.module.")
        tensors |= {f"_target_Qs.module.{name}": x.to("meta") for name, x in each[0].items()}
    tensors |= {"log_std_min": torch.tensor(-10), "log_std_dif": torch.tensor(12)}
    tensors |= {"_Qs.params.__batch_size": torch.Size([2]), "_Qs.params.__device": None}
    torch.save({"model": model.state_dict() | tensors | more}, folder / "final.pt")
    return folder / "final.pt"


@pytest.mark.parametrize("form", ["named", "numbered", "templates"])
@torch.no_grad()
def test_each_part_computes_as_its_authors(cli, tmp_path, form):
    model, critics = agent()
    ours = rlzoo.load(path := saved(tmp_path, model, critics, form))
    assert counted(cli, path) == count(model) + count(critics)
    encoder = model["_encoder"]["state"]
    hold(ours, steps(5), lambda obs: run(model["_pi"], run(encoder, obs))[:, :ACTIONS].tanh())
    obs, action = torch.randn(4, 5), torch.rand(4, ACTIONS)
    outputs, z = first_outputs(ours, {"obs": obs, "action": action}), run(encoder, obs)
    close(outputs["next_latent"], run(model["_dynamics"], z, action))
    close(outputs["reward"], mean_of(run(model["_reward"], z, action)), 1e-2)
    close(outputs["q"], torch.stack([mean_of(run(q, z, action)) for q in critics], 1), 1e-2)


@torch.no_grad()
def test_one_of_several_tasks(tmp_path):
    (model, critics), table = agent(task=4), 2 * torch.randn(2, 4)
    more = {"_task_emb.weight": table, "_action_masks": torch.tensor([[1.0, 1, 1], [1, 1, 0]])}
    path = saved(tmp_path, model, critics, "named", **more)
    for options, reason in (({}, "task=NUMBER"), ({"task": 2}, "from 0 to 1")):
        with pytest.raises(RlzooError, match=reason):
            rlzoo.load(path, options=options)
    obs, action = torch.randn(3, 4), torch.rand(3, 2)
    outputs = first_outputs(
        rlzoo.load(path, "4", options={"task": 1}), {"obs": obs, "action": action}
    )
    task, zero = functional.normalize(table)[1].expand(3, 4), torch.zeros(3, 1)
    z = run(model["_encoder"]["state"], obs, zero, task)
    close(outputs["mean"], run(model["_pi"], z, task)[:, :2])
    close(outputs["next_latent"], run(model["_dynamics"], z, task, action, zero))
