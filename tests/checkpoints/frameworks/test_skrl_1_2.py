"""The models of skrl 1.1 and 1.2, whose YAML holds the arguments of its instantiators."""

import sys

import gymnasium
import pytest
import safetensors.torch
import torch
from torch import nn

import rlzoo
from tests.checkpoints.frameworks.holding import counted, first_outputs, hold, steps
from tests.checkpoints.frameworks.test_skrl import BOX, ELU, SCALER, VECTOR, write_yaml
from tests.oracles import oracle
from tests.support import close, count, shaken

LAYERS = {"hiddens": [8, 7], "hidden_activation": ["elu", "elu"]}
# As Isaac Lab wrote them.
STATED = LAYERS | {"clip_actions": False, "output_activation": "", "output_scale": 1.0}
GAUSSIAN = {"clip_log_std": True, "min_log_std": -20.0, "max_log_std": 2.0, "initial_log_std": 0}


@pytest.fixture(scope="module")
def library():
    with oracle("skrl_1_2"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "gym", gymnasium)
        from skrl.utils.model_instantiators import torch as instantiators

        yield instantiators


def trained(library, folder, policy, value, *, shared=False):
    """Its file, its YAML, and its models."""
    config = {"policy": policy, "value": value}
    policy, value = (
        own | {"input_shape": library.Shape.STATES, "output_shape": output}
        for own, output in ((policy, library.Shape.ACTIONS), (value, library.Shape.ONE))
    )
    if shared:
        both = library.shared_model(VECTOR, BOX, "cpu", "", list(config), [policy, value], False)
    models = nn.ModuleDict(
        {
            "policy": both if shared else library.gaussian_model(VECTOR, BOX, "cpu", **policy),
            "value": both if shared else library.deterministic_model(VECTOR, BOX, "cpu", **value),
        }
    )
    shaken(models, 0.3)
    torch.save({role: model.state_dict() for role, model in models.items()}, folder / "agent.pt")
    return folder / "agent.pt", {"models": config}, models


def computing(models, role="policy"):
    return lambda obs: models[role].compute({"states": obs}, role)[0].detach()


@pytest.mark.parametrize(
    ("policy", "value", "shared", "has_value"),
    [
        (STATED | GAUSSIAN, STATED, True, True),
        (STATED | GAUSSIAN | {"output_scale": 2}, STATED | {"output_scale": 2}, True, False),
        (LAYERS | {"output_scale": 2}, LAYERS, False, False),
        ({"hiddens": [8, 7]}, {"hiddens": [6], "output_activation": None}, False, True),
        (STATED | {"hiddens": [8, 7, 6]}, STATED, False, True),
    ],
)
def test_what_the_yaml_leaves_out_has_its_default(
    library, tmp_path, policy, value, shared, has_value
):
    path, config, models = trained(library, tmp_path, policy, value, shared=shared)
    write_yaml(tmp_path, config)
    model, obs = rlzoo.load(path), torch.randn(3, 5)
    hold(model, steps(5), computing(models))
    assert ("value" in model.output_ports) == has_value
    if has_value:
        close(first_outputs(model, obs)["value"], computing(models, "value")(obs)[:, 0])


def test_a_list_of_activations_that_is_too_short_is_not_stretched(library, tmp_path):
    policy = {"hiddens": [8, 7, 6], "hidden_activation": ["relu", "tanh"]}
    path, config, _ = trained(library, tmp_path, policy, STATED)
    write_yaml(tmp_path, config)
    with pytest.raises(rlzoo.RlzooError, match="one hidden_activation for each layer"):
        rlzoo.load(path)


def test_a_scaler_that_only_the_yaml_has_is_asked_about(library, tmp_path):
    path, config, _ = trained(library, tmp_path, STATED, STATED)
    write_yaml(tmp_path, config | {"agent": {"state_preprocessor": SCALER}})
    with pytest.raises(rlzoo.RlzooError, match="--normalize FILE or"):
        rlzoo.load(path)


def test_without_a_yaml_the_output_is_asked_for(library, tmp_path, cli):
    squashing = STATED | GAUSSIAN | {"output_activation": "tanh"}
    path, _, models = trained(library, tmp_path, squashing, STATED, shared=True)
    flags = ["--set", "encoder.activation=elu"]
    assert "head.mean_activation=tanh or" in cli("forward", path, *flags, status=2).err
    told = rlzoo.load(path, options=ELU | {"head.mean_activation": "tanh"})
    hold(told, steps(5), computing(models))
    path, _, models = trained(library, tmp_path, STATED, STATED)
    assert "head.mean_activation=none or" in cli("forward", path, *flags, status=2).err
    assert "tanh" not in cli("forward", path, *flags, "--set", "head.mean_activation=none").err
    told = rlzoo.load(path, options=ELU | {"head.mean_activation": "none"})
    hold(told, steps(5), computing(models))


def test_a_shared_model_counts_once_in_a_safetensors_file_too(library, tmp_path, cli):
    path, _, models = trained(library, tmp_path, STATED | GAUSSIAN, STATED, shared=True)
    flat = {f"{r}.{n}": x.clone() for r, own in torch.load(path).items() for n, x in own.items()}
    safetensors.torch.save_file(flat, tmp_path / "agent.safetensors")
    assert counted(cli, tmp_path / "agent.safetensors") == count(models)
