import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequential
from torch import nn
from torchrl import modules
from torchrl.data import Bounded, OneHot
from torchrl.envs import ExplorationType, set_exploration_type, step_mdp

import rlzoo
from rlzoo.spaces.leaves import leaves_of
from tests.custom.libraries.playing import (
    BOX,
    ENVS,
    Case,
    assert_plays_alike,
    assert_works_everywhere,
    macs_of,
    space,
)
from tests.support import close, count, shaken

RANGE = {"low": torch.tensor(BOX.low), "high": torch.tensor(BOX.high)}
SPEC = Bounded(RANGE["low"], RANGE["high"], (3,))


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def normal(kind=modules.TanhNormal, key="observation", inputs=5, **keywords):
    net = Module(nn.Sequential(mlp(inputs, 6), NormalParamExtractor()), [key], ["loc", "scale"])
    return modules.ProbabilisticActor(
        net,
        ["loc", "scale"],
        distribution_class=kind,
        distribution_kwargs=keywords,
        return_log_prob=True,
        default_interaction_type=ExplorationType.RANDOM,
    )


def choosing(kind, in_keys=("logits",)):
    net = Module(mlp(5, 4), ["observation"], ["logits"])
    return modules.ProbabilisticActor(net, in_keys, distribution_class=kind)


def actor_and_value():
    trunk = Module(nn.Linear(5, 7), ["observation"], ["hidden"])
    value = modules.ValueOperator(nn.Linear(7, 1), ["hidden"])
    return modules.ActorValueOperator(trunk, normal(key="hidden", inputs=7, **RANGE), value)


def recurrent(kind):
    core = kind(input_size=5, hidden_size=6, num_layers=2, in_key="observation", out_key="memory")
    return Sequential(core, normal(key="memory", inputs=6, **RANGE))


def greedy():
    actor = modules.QValueActor(mlp(5, 4), spec=OneHot(4))
    return Sequential(actor, modules.EGreedyModule(OneHot(4), eps_init=1.0))


def noisy():
    actor = modules.Actor(mlp(5, 3))
    squash = modules.TanhModule(["action"], spec=SPEC)
    return Sequential(actor, squash, modules.AdditiveGaussianModule(SPEC))


def delta():
    net = Module(mlp(5, 3), ["observation"], ["param"])
    return modules.ProbabilisticActor(
        net, ["param"], distribution_class=modules.TanhDelta, distribution_kwargs=RANGE
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(5, 10)

    def forward(self, x):
        logits, loc, scale = self.net(x).split([4, 3, 3], -1)
        return logits, loc, scale.exp()


def composite():
    keys = [("params", "pick", "logits"), ("params", "move", "loc"), ("params", "move", "scale")]
    kinds = {"pick": torch.distributions.Categorical, "move": modules.IndependentNormal}
    return modules.ProbabilisticActor(
        Module(TwoHeads(), ["observation"], keys),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds},
    )


MASKED = spaces.Dict(observation=space("5"), action_mask=spaces.MultiBinary(4))
MODULES = {
    "tanh": (lambda: normal(**RANGE), "5", BOX),
    "tanh-unscaled": (normal, "5", BOX),
    "tanh-of-loc": (lambda: normal(tanh_loc=True, **RANGE), "5", BOX),
    "normal": (lambda: normal(modules.IndependentNormal), "5", BOX),
    "truncated": (lambda: normal(modules.TruncatedNormal, **RANGE), "5", BOX),
    "categorical": (lambda: choosing(torch.distributions.Categorical), "5", "4"),
    "one-hot": (lambda: choosing(modules.OneHotCategorical), "5", "4"),
    "masked": (
        lambda: choosing(modules.MaskedCategorical, {"logits": "logits", "mask": "action_mask"}),
        MASKED,
        "4",
    ),
    "composite": (composite, "5", spaces.Dict(pick=spaces.Discrete(4), move=BOX)),
    "with-value": (actor_and_value, "5", BOX),
    "lstm": (lambda: recurrent(modules.LSTMModule), "5", BOX),
    "gru": (lambda: recurrent(modules.GRUModule), "5", BOX),
    "q": (greedy, "5", "4"),
    "delta": (delta, "5", BOX),
    "safe": (lambda: modules.Actor(mlp(5, 3), spec=SPEC, safe=True), "5", BOX),
    "ddpg": (noisy, "5", BOX),
}


def as_collector(policy, act):
    carried = TensorDict({}, [ENVS])

    def step(obs, reset):
        nonlocal carried
        data = carried.update(obs if isinstance(obs, dict) else {"observation": obs})
        data["is_init"] = torch.as_tensor(reset)[:, None]
        if "action_mask" in data:
            data["action_mask"] = data["action_mask"].bool()
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            data = policy(data)
        carried = step_mdp(data, keep_other=False) if "next" in data else TensorDict({}, [ENVS])
        found = {}
        for leaf in leaves_of(act):
            x = data[leaf.name or "action"].numpy()
            x = x.argmax(-1) if leaf.categorical and x.ndim == 2 else x
            found[leaf.name] = np.clip(x, *leaf.bounds)
        return found.get("", found)

    return step


def built(name):
    make, obs, act = MODULES[name]
    policy, act = shaken(make(), 1), space(act, "act")
    return Case(policy, space(obs), act, as_collector(policy, act))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_acts_as_under_deterministic_exploration(name):
    case = built(name)
    model = case.wrapped()
    assert_plays_alike(model, case.theirs)
    summary = rlzoo.summarize(model)
    assert (summary.params.total, summary.macs.total) == (
        count(case.network),
        macs_of(case.network),
    )
    assert model.implicit == (name == "truncated")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in MODULES if name not in ("truncated", "delta")])
def test_a_wrapped_module_checks_and_exports(name, tmp_path):
    assert_works_everywhere(built(name), tmp_path)


@pytest.mark.exhaustive
def test_a_distribution_that_branches_on_its_bounds_is_refused_by_an_export(tmp_path):
    with pytest.raises(rlzoo.RlzooError, match=r"continuous\.py, line \d+"):
        rlzoo.export(built("delta").wrapped(), tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()


def test_the_density_and_the_value_are_torchrls():
    case = built("with-value")
    model = case.wrapped()
    inputs = model.example_inputs(4, 1)
    data = case.network(TensorDict({"observation": inputs["obs"][:, 0]}, [4]))
    outputs = {name: x[:, 0] for name, x in model(inputs)[0].items()}
    close(outputs["value"], data["state_value"][:, 0])
    close(model.distribution(outputs).log_prob(data["action"]), data["action_log_prob"], 1e-2)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.baseline = normal(**RANGE), nn.Linear(5, 1)


@pytest.mark.parametrize("call", [None, "actor"])
def test_a_part_that_acts_keeps_its_tanh(call):
    agent = shaken(Agent(), 1)
    assert_plays_alike(rlzoo.wrap(agent, "5", BOX, call=call), as_collector(agent.actor, BOX))


def test_what_keys_do_not_say_takes_a_flag():
    net = Module(mlp(5, 3), ["observation"], ["torque"])
    assert not rlzoo.wrap(net, "5", BOX).acts
    assert rlzoo.wrap(net, "5", BOX, options={"call.action": "torque"}).acts
    pixels = Module(modules.ConvNet(3, num_cells=[2], kernel_sizes=8), ["pixels"], ["action"])
    assert [x.key for x in rlzoo.wrap(pixels, "8x8x3", "box:2").questions] == ["call.pixel_scale"]
    with pytest.raises(rlzoo.RlzooError, match=r"reads a, b\. Give --obs as a Dict"):
        rlzoo.wrap(Module(nn.Bilinear(2, 2, 3), ["a", "b"], ["action"]), "2", BOX)


SCRIPT = """
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

net = nn.Sequential(nn.LazyLinear(4), NormalParamExtractor())
policy = ProbabilisticActor(
    TensorDictModule(net, ["observation"], ["loc", "scale"]),
    ["loc", "scale"],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
)
"""


def test_a_scripts_policy_takes_weights_and_is_saved(project, cli):
    project.write(SCRIPT)
    weights = {"weight": torch.eye(4), "bias": torch.zeros(4)}
    torch.save({f"module.0.module.0.{name}": x for name, x in weights.items()}, "actor.pt")
    flags = ["--act", "Box(-2, 2, (2,))", "--weights", "actor.pt"]
    cli("export", "train.py:policy", *flags, "-o", "saved.safetensors")
    for model in (
        ["train.py:policy", *flags],
        ["saved.safetensors", "--factory", "train.py:policy"],
    ):
        shown = cli("forward", *model, "--data", "[0.5, -1, 0, 0]", "--json").json
        np.testing.assert_allclose(np.ravel(shown["action"]), 2 * np.tanh([0.5, -1]), atol=1e-5)


def test_a_users_module_is_told_where_an_episode_starts():
    class Core(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.first = nn.GRUCell(5, 4), nn.Parameter(torch.ones(4))

        def forward(self, x, hidden, is_init):
            return (self.cell(x, torch.where(is_init, self.first, hidden)),) * 2

    core = Module(Core(), ["observation", "hidden", "is_init"], ["memory", ("next", "hidden")])
    policy = shaken(Sequential(core, normal(key="memory", inputs=4, **RANGE)), 1)
    hidden = torch.zeros(ENVS, 4)

    def theirs(obs, reset):
        nonlocal hidden
        given = {"observation": obs, "hidden": hidden, "is_init": reset[:, None]}
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            data = policy(TensorDict(given, [ENVS]))
        hidden = data["next", "hidden"]
        return data["action"]

    assert_plays_alike(rlzoo.wrap(policy, "5", BOX, options={"call.state.hidden": 4}), theirs)
