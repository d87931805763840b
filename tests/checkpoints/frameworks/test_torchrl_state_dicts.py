"""TorchRL saves bare state dicts, which act as its modules do once the flags are given."""

import pytest
import torch
from torch import nn

import rlzoo
from tests.checkpoints.frameworks.holding import hold, steps
from tests.support import count, shaken

modules = pytest.importorskip("torchrl.modules")
data = pytest.importorskip("torchrl.data")
tensordict = pytest.importorskip("tensordict")
TANH = {"encoder.activation": "tanh"}


def acting(actor):
    def act(obs):
        with tensordict.nn.set_interaction_type(tensordict.nn.InteractionType.DETERMINISTIC):
            return actor(tensordict.TensorDict({"observation": obs}, [len(obs)]))["action"]

    return act


@pytest.mark.parametrize("is_free", [False, True])
def test_a_probabilistic_actor(tmp_path, is_free):
    scale = tensordict.nn.AddStateIndependentNormalScale(2)
    last = scale if is_free else tensordict.nn.NormalParamExtractor()
    net = nn.Sequential(modules.MLP(5, 2 if is_free else 4, num_cells=[8, 7]), last)
    actor = modules.ProbabilisticActor(
        tensordict.nn.TensorDictModule(shaken(net), ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 4.0},
    )
    torch.save(actor.state_dict(), path := tmp_path / "actor.pt")
    options = TANH | {"head.mean_activation": "tanh", "head.rescale": True}
    hold(
        model := rlzoo.load(path, None, "Box(-2,4,(2,))", options=options), steps(5), acting(actor)
    )
    assert count(model) == count(actor)


def test_a_q_value_actor(tmp_path):
    net = shaken(modules.MLP(5, 3, num_cells=[8, 7]))
    actor = modules.QValueActor(net, spec=data.Categorical(3))
    torch.save(actor.state_dict(), path := tmp_path / "actor.pt")
    hold(rlzoo.load(path, None, "3", options=TANH), steps(5), acting(actor))
