"""Counting the parameters of files that name no network."""

import pytest
import safetensors.torch
import torch
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import nn
from torch.nn.utils import parametrizations, prune

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.support import count

NET, LAYER = 5 * 32 + 33 * 2, 5 * 4


def net():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))


def layer():
    return nn.Linear(4, 4)


def read(folder, content):
    torch.save(content, folder / "a.pt")
    return read_checkpoint(folder / "a.pt", LoadFlags())


def stepped_optimiser():
    optimiser = torch.optim.Adam((module := net()).parameters())
    module(torch.ones(4)).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


@pytest.mark.parametrize("form", ["dicts", "nested", "prefixes", "safetensors"])
@pytest.mark.parametrize(
    ("make", "counted", "targets"),
    [
        (net, "q", "q_target"),
        (layer, "q", "q_target"),
        (net, "policy_net", "target_net"),
        (net, "online", "target"),
        (net, "agent", "target"),
        (net, "qnetwork_local", "qnetwork_target"),
        (net, "model_state_dict", "target_model_state_dict"),
        (net, "actor critic1 critic2", "critic1_target targetCritic2"),
        (net, "policy", "targetnet"),
        (net, "ac", "ac_targ"),
        (net, "policy_net_state", "target_net_state"),
        (net, "model_state_dict", "target_net_state"),
        (net, "policy_net", "target_qnet"),
        (net, "online_params", "targetQNetworkParams"),
        (net, "actor_sd critic_sd", "critic_target_weights"),
        (net, "q predictor target", "q_target"),
        (net, "policy", "policy_old"),
        (net, "actor critic", "oldActor"),
        (net, "policy policy_threshold golden_policy retarget_policy", ""),
        (net, "predictor_net target_net", ""),
        (net, "rnd_model rnd_target", ""),
        (net, "state_encoder target_encoder", ""),
        (net, "target", ""),
        (layer, "hidden target", ""),
        (layer, "policy_head target_head", ""),
    ],
)
def test_only_copies_are_left_out_and_each_is_named(tmp_path, form, make, counted, targets):
    modules = nn.ModuleDict({name: make() for name in f"{counted} {targets}".split()})
    dicts = {name: module.state_dict() for name, module in modules.items()}
    if form == "safetensors":
        safetensors.torch.save_file(modules.state_dict(), tmp_path / "a.safetensors")
        found = read_checkpoint(tmp_path / "a.safetensors", LoadFlags())
    else:
        content = {"dicts": dicts, "nested": {"saved": dicts}, "prefixes": modules.state_dict()}
        found = read(tmp_path, {**content[form], "optimizer": stepped_optimiser(), "step": 3})
    assert found.params == len(counted.split()) * (NET if make is net else LAYER)
    assert all(name in found.count_note for name in targets.split())
    assert ("target" in found.count_note) == bool(targets)


def test_a_target_of_other_shapes_is_no_copy(tmp_path):
    content = {"q": net().state_dict(), "q_target": layer().state_dict()}
    assert read(tmp_path, content).params == NET + LAYER
    content = {"encoder": net().state_dict(), "target": net()[:1].state_dict()}
    assert read(tmp_path, content).params == NET + 5 * 32


def test_targets_inside_their_network_in_lists_and_of_compiled_networks(tmp_path):
    holder = net()
    holder.target = net()
    assert read(tmp_path, holder.state_dict()).params == NET
    lists = {name: [net().state_dict(), net().state_dict()] for name in ("qs", "target_qs")}
    assert read(tmp_path, lists).params == 2 * NET
    wrapped = {"q": net().state_dict(prefix="_orig_mod."), "q_target": net().state_dict()}
    assert read(tmp_path, wrapped).params == NET


def test_tied_weights_count_once_and_statistics_not_at_all(tmp_path, cli):
    tied = layer()
    found = read(tmp_path, nn.Sequential(tied, nn.BatchNorm1d(4), tied).state_dict())
    assert "statistics" in found.count_note and "shared" in found.count_note
    assert cli("inspect", found.path, "--json").json["params"]["total"] == LAYER + 8
    assert "--weights" in cli("export", found.path, "-o", tmp_path / "a.onnx", status=2).err


def test_dicts_that_refer_to_themselves_or_multiply_are_refused(tmp_path):
    circle, tree = {}, {"weight": torch.ones(1)}
    circle["next"] = circle
    for _ in range(30):
        tree = {"left": tree, "right": tree}
    for content, cause in [(circle, "no state dict"), (tree, "limit")]:
        with pytest.raises(RlzooError, match=cause):
            read(tmp_path, content)


def test_inspect_says_what_its_count_leaves_out(tmp_path, cli):
    content = {"q": net().state_dict(), "q_target": net().state_dict()}
    shown = cli("inspect", read(tmp_path, content).path, "--json").json
    assert shown["params"]["total"] == 226 and len(shown["tensors"]) == 8
    assert "The parameter count leaves out the target network q_target." in shown["notes"]
    assert "target" not in cli("inspect", read(tmp_path, content["q"]).path).out


def test_batch_renormalisation_counts_without_its_statistics(tmp_path):
    module = nn.Sequential(BatchRenorm1d(4), net())
    assert read(tmp_path, module.state_dict()).params == NET + 2 * 4


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_masks_and_power_iterations_are_no_parameters(tmp_path, change):
    change((module := net())[0])
    assert read(tmp_path, module.state_dict()).params == count(module)


@pytest.mark.parametrize(
    ("names", "counted"),
    [
        ("normalize_inputs.buffer_observation_state.{mean,std}", False),
        ("unnormalize_outputs.buffer_action.{min,max}", False),
        ("obs_{mean,std}", False),
        ("head.{mean,std}", True),
    ],
)
def test_a_mean_and_a_std_are_statistics_if_their_names_say_so(tmp_path, names, counted):
    start, ends = names.rstrip("}").split("{")
    tensors = net().state_dict() | {start + end: torch.ones(4) for end in ends.split(",")}
    safetensors.torch.save_file(tensors, path := tmp_path / "model.safetensors")
    assert read_checkpoint(path, LoadFlags()).params == (NET + 8 if counted else NET)


@pytest.mark.parametrize(
    ("other", "counted"),
    [("policy_old", 1), ("targetPolicy", 1), ("target_encoder", 2), ("retarget_policy", 2)],
)
def test_a_module_and_its_state_dict_count_alike(tmp_path, other, counted):
    class Agent(nn.ModuleDict):
        def forward(self, obs):
            return self["policy"](obs)

    agent = Agent({"policy": net(), other: net()})
    summary = rlzoo.summarize(rlzoo.wrap(agent, "4", "2"))
    assert summary.params.total == read(tmp_path, agent.state_dict()).params == counted * NET
