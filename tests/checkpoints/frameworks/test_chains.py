"""Bare state dicts and pickled modules of hand-written networks, against their own forward."""

import re
import shlex
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.frameworks.holding import first_outputs, hold, shake_statistics, steps
from tests.support import close, count, shaken, write

RELU = {"encoder.activation": "relu"}
TANH = RELU | {"head.mean_activation": "tanh"}
RAW = RELU | {"head.mean_activation": "none"}
UNIT = "Box(-1,1,(2,))"


class Net(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Linear(*part) if isinstance(part, tuple) else part)
        shake_statistics(shaken(self).eval())

    def through(self, names, x):
        """These layers in a row, with ReLU between them."""
        *hidden, last = (self.get_submodule(name) for name in names.split())
        for layer in hidden:
            x = layer(x).relu()
        return last(x)


def mlp(*widths, between=(nn.ReLU,)):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), *(make() for make in between)]
    return nn.Sequential(*layers[: -len(between)])


@pytest.fixture
def saved(tmp_path):
    def save(content, name="run.pth"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


def asked(path, *spaces, options=None):
    checkpoint = read_checkpoint(path, LoadFlags())
    checkpoint.model(*spaces, options=options, to_count=True)
    return {question.key for question in checkpoint.questions}


@pytest.mark.parametrize(
    ("made", "order"),
    [
        ("fc1 fc2 fc3 fc4", "fc1 fc2 fc3 fc4"),
        ("fc1 fc3 fc2 fc4", "fc1 fc2 fc3 fc4"),
        ("first second third last", "first second third last"),
        ("out l1 l2 l3", "l1 l2 l3 out"),
        ("fc1 fc2 fc2a q_values", "fc1 fc2 fc2a q_values"),
        ("l1 l2 l3 value", "l1 l2 l3 value"),
    ],
)
def test_layers_run_in_a_row_whatever_their_names(saved, made, order):
    shapes = dict(zip(order.split(), [(5, 8), (8, 8), (8, 8), (8, 3)], strict=True))
    net = Net(**{name: shapes[name] for name in made.split()})
    model, obs = rlzoo.load(saved(net.state_dict()), None, "3", options=RELU), torch.randn(4, 5)
    close(first_outputs(model, obs)["q"], net.through(order, obs).detach())
    assert count(model) == count(net)


def test_one_message_asks_for_all_and_each_flag_runs(cli, saved):
    path = saved(Net(fc1=(5, 8), fc2=(8, 4)).state_dict())
    error = cli("forward", path, status=2).err
    lines = [line.partition(": --")[2] for line in error.splitlines() if line.startswith("  ")]
    acts, lasts, activations = (
        [shlex.split(x) for x in f"--{line}".split(" or ")] for line in lines
    )
    assert [flag[1] for flag in acts] == ["discrete:4", "Box(-1,1,(4,))", "Box(-1,1,(2,))"]
    assert "--weights" in error
    for act, last, activation in zip(acts, [*lasts, *lasts], activations * 2, strict=False):
        cli("forward", path, *act, *last, *activation)
    shown = cli("inspect", path, "--json").json
    assert (shown["params"]["total"], shown["macs"]["total"], shown["act"]) == (84, 72, None)


def test_the_formula_of_a_continuous_action_follows_the_flags(saved):
    net = Net(l1=(5, 8), l2=(8, 2))
    path, wide = saved(net.state_dict()), "Box(-2,4,(2,))"
    assert asked(path, None, wide) == {"head.mean_activation", "head.rescale", *RELU}
    for act, options, formula in [
        (UNIT, TANH, torch.tanh),
        (wide, RAW, lambda y: y.clamp(-2, 4)),
        (wide, TANH | {"head.rescale": False}, torch.tanh),
        (wide, TANH | {"head.rescale": True}, lambda y: 1 + 3 * y.tanh()),
        (wide, TANH | {"head.mean_scale": 1.5}, lambda y: 1.5 * y.tanh()),
        ("Box(-2,2,(1,))", TANH | {"head.rescale": True}, lambda y: 2 * y[:, :1].tanh()),
        ("Box(-2,2,(1,))", RELU | {"head.kind": "squashed"}, lambda y: 2 * y[:, :1].tanh()),
        ("Box(-2,2,(1,))", TANH | {"head.rescale": False}, lambda y: y[:, :1].tanh()),
        ("MultiBinary(2)", RELU, lambda y: y > 0),
    ]:
        model = rlzoo.load(path, None, act, options=options)
        hold(model, steps(5), lambda obs, formula=formula: formula(net.through("l1 l2", obs)))


def test_a_std_is_a_layer_or_a_vector_and_saved_bounds_hold(saved):
    net = Net(linear1=(5, 8), mean_linear=(8, 2), log_std_linear=(8, 2))
    model = rlzoo.load(saved(net.state_dict()), None, UNIT, options=TANH)
    hold(model, steps(5), lambda obs: net.through("linear1 mean_linear", obs).tanh())
    wanted = net.through("linear1 log_std_linear", obs := torch.randn(3, 5)).clamp(-20, 2)
    close(first_outputs(model, obs)["log_std"], wanted.detach())
    bounds = {"action_scale": torch.tensor(3.0), "action_bias": torch.ones(2)}
    model = rlzoo.load(path := saved(net.state_dict() | bounds), options=RELU)
    hold(model, steps(5), lambda obs: 1 + 3 * net.through("linear1 mean_linear", obs).tanh())
    assert read_checkpoint(path, LoadFlags()).params == count(net)
    net = Net(log_std=nn.Parameter(torch.zeros(1, 2)), body=mlp(5, 8, 2))
    model = rlzoo.load(saved(net.state_dict()), options=RAW)
    hold(model, steps(5), net.body)
    close(first_outputs(model, obs)["log_std"], net.log_std.expand(3, 2).detach())


@pytest.mark.parametrize(
    ("parts", "actor", "critic"),
    [
        ({"fc1": (5, 8), "fc2": (8, 8), "pi": (8, 3), "v": (8, 1)}, "fc1 fc2 pi", "fc1 fc2 v"),
        ({"body": (5, 8), "value_head": (8, 1), "out": (8, 3)}, "body out", "body value_head"),
        (
            {"critic1": (5, 7), "actor1": (5, 3), "critic2": (7, 1)},
            "actor1",
            "critic1 critic2",
        ),
        (
            {"fc": (5, 8), "fc_a": (8, 8), "out_a": (8, 3), "fc_v": (8, 8), "out_v": (8, 1)},
            "fc fc_a out_a",
            "fc fc_v out_v",
        ),
    ],
)
def test_an_actor_and_a_critic(saved, parts, actor, critic):
    net, obs = Net(**parts), torch.randn(4, 5)
    model = rlzoo.load(saved({"model": net.state_dict(), "step": 3}), None, "3", options=RELU)
    outputs = first_outputs(model, obs)
    close(outputs["logits"], net.through(actor, obs).detach())
    close(outputs["value"], net.through(critic, obs)[:, 0].detach())
    assert count(model) == count(net)


def test_a_dueling_network_needs_only_its_activation(saved):
    net = Net(feature=(5, 8), state_value=mlp(8, 6, 1), advantage=mlp(8, 6, 3))
    model, obs = rlzoo.load(saved(net.state_dict()), options=RELU), torch.randn(4, 5)
    value, advantage = (net.through(f"feature {n}", obs) for n in ("state_value", "advantage"))
    close(first_outputs(model, obs)["q"], (value + advantage - advantage.mean(-1, True)).detach())


def test_a_training_checkpoint_with_targets_and_q_critics(cli, saved):
    nets = {"actor": mlp(5, 8, 2), "q1": mlp(7, 6, 1), "q2": mlp(7, 6, 1)}
    content = {f"{name}_state_dict": net.state_dict() for name, net in nets.items()}
    content |= {"actor_target_state_dict": mlp(5, 8, 2).state_dict(), "step": torch.tensor(3)}
    model = rlzoo.load(saved(content), None, UNIT, options=TANH)
    hold(model, steps(5), lambda obs: nets["actor"](obs).tanh())
    inputs = model.example_inputs(3, 1)
    both = torch.cat([inputs["obs"], inputs["action"]], -1)
    close(model(inputs)[0]["q"], torch.cat([nets["q1"](both), nets["q2"](both)], -1))
    content["q1_state_dict"] = Net(fc1=(5, 6), fc2=(8, 1)).state_dict()
    model = rlzoo.load(saved(content), None, UNIT, options=TANH)
    hold(model, steps(5), lambda obs: nets["actor"](obs).tanh())
    assert any("critic is left out" in note for note in model.assumptions)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("after", [False, True])
def test_a_norm_is_asked_about_unless_a_sequential_places_it(cli, saved, norm, after):
    net = Net(fc1=(5, 8), fc2=(8, 6), fc3=(6, 2), n1=norm(8), n2=norm(6))
    hidden = [(net.fc1, net.n1), (net.fc2, net.n2)]
    rows = [(fc, nn.ReLU(), n) if after else (fc, n, nn.ReLU()) for fc, n in hidden]
    row = nn.Sequential(*rows[0], *rows[1], net.fc3)
    path = saved(net.state_dict())
    assert asked(path, None, UNIT, options=RAW) == {"encoder.norm_after"}
    for file, options in (
        (path, {"encoder.norm_after": after}),
        (saved(row.state_dict(), "b"), {}),
    ):
        model = rlzoo.load(file, None, UNIT, options=TANH | options)
        hold(model, steps(5), lambda obs: row(obs).tanh())
    params = cli("inspect", path, "--json").json["params"]
    assert params["total"] == params["inference"] == count(net)


def test_a_batch_norm_on_the_input_or_after_one_of_two_equal_layers(saved):
    net = Net(bn0=nn.BatchNorm1d(5), fc1=(5, 8), fc2=(8, 8), bn=nn.BatchNorm1d(8), fc3=(8, 2))
    tensors = {n: x for n, x in net.state_dict().items() if "tracked" not in n}
    model = rlzoo.load(saved(tensors), None, UNIT, options=TANH | {"encoder.norm_after": False})
    hold(
        model, steps(5), lambda x: net.fc3(net.bn(net.through("fc1 fc2", net.bn0(x))).relu()).tanh()
    )


def test_dropout_in_a_sequential_is_confirmed_first(saved):
    net = Net(actor=mlp(5, 8, 8, 3, between=(nn.ReLU, nn.Dropout)), critic=mlp(5, 8, 1))
    path = saved(net.state_dict())
    assert asked(path, None, "3", options=RELU) == {"other_layers"}
    model = rlzoo.load(path, None, "3", options=RELU | {"other_layers": "ignore"})
    hold(model, steps(5), lambda obs: net.actor(obs).argmax(-1))


def test_a_layer_that_may_be_an_embedding_is_confirmed_first(saved):
    net = Net(first=nn.Linear(6, 6, bias=False), last=(6, 3))
    path, spaces = saved(net.state_dict()), ("discrete:6", "3")
    assert asked(path, *spaces, options=RELU) == {"first_layer"}
    assert not asked(path, "6", "3", options=RELU)
    model = rlzoo.load(path, *spaces, options=RELU | {"first_layer": "linear"})
    outputs, _ = model({"obs": torch.arange(6)[:, None]})
    close(outputs["q"][:, 0], net.through("first last", torch.eye(6)))


def test_a_group_norm_after_a_conv_is_refused(saved):
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    with pytest.raises(RlzooError, match="such as a GroupNorm"):
        rlzoo.load(saved(nn.Sequential(*layers).state_dict()), "2x5x5", "3", options=RELU)


def test_convs_ask_for_their_strides_and_the_pixels(saved):
    net = Net(conv1=nn.Conv2d(2, 3, 3, 2), conv2=nn.Conv2d(3, 4, 2), fc=(36, 3))
    path = saved(net.state_dict())
    with pytest.raises(RlzooError, match=r"(?s)encoder\.scale.*encoder\.filters.*--obs"):
        rlzoo.load(path, None, "3", options=RELU)
    options = RELU | {"encoder.filters": [[3, 3, 2], [4, 2, 1]], "encoder.scale": 1}
    model, obs = rlzoo.load(path, "Box(0,1,(2,9,9))", "3", options=options), torch.rand(3, 2, 9, 9)
    wanted = net.fc(net.through("conv1 conv2", obs).relu().flatten(1))
    close(first_outputs(model, obs)["q"], wanted.detach())


def test_a_discrete_observation_is_one_hot(saved):
    net = Net(fc1=(5, 8), out=(8, 3))
    model, obs = (
        rlzoo.load(saved(net.state_dict()), "discrete:5", "3", options=RELU),
        torch.arange(5),
    )
    close(first_outputs(model, obs)["q"], net.through("fc1 out", torch.eye(5)).detach())


def test_a_file_without_order_runs_if_only_one_fits(tmp_path):
    net, path = Net(stem=(5, 8), middle=(8, 8), head=(8, 3)), tmp_path / "a.safetensors"
    safetensors.torch.save_file(net.state_dict(), path)
    model = rlzoo.load(path, None, "3", options=RELU)
    hold(model, steps(5), lambda obs: net.through("stem middle head", obs).argmax(-1))
    safetensors.torch.save_file(net.state_dict() | Net(later=(8, 8)).state_dict(), path)
    with pytest.raises(RlzooError, match="keeps no order"):
        rlzoo.load(path, None, "3", options=RELU)


@pytest.mark.parametrize(
    ("content", "name", "reason"),
    [
        (Net(fcs1=(5, 8), fc2=(10, 6), fc3=(6, 1)), "a.pt", "do not show them to run in a row"),
        (Net(fc1=(5, 8), fc2=(8, 1)), "ppo_critic.pt", "a critic, and no policy"),
        (Net(fc1=(5, 8), fc2=(8, 8), value=(8, 1)), "a.pt", "end in a value"),
        (Net(fc1=(5, 8), alpha=(8, 2), beta=(8, 2)), "a.pt", "in a row"),
        (Net(fc1=(5, 8), rnn=nn.GRU(8, 8), fc2=(8, 2)), "a.pt", "no place for its tensor rnn"),
        (Net(fc=(5, 2), gain=nn.Parameter(torch.ones(5))), "a.pt", "no place for its tensor gain"),
        (Net(fc1=(5, 8), act=nn.PReLU(), fc2=(8, 2)), "a.pt", "no dense layer, conv or norm"),
        (Net(i=(5, 8), b1=mlp(8, 6, 8), b2=mlp(8, 6, 8), o=(8, 2)), "a.pt", "residual"),
    ],
)
def test_what_is_no_chain_is_counted_and_names_the_other_route(saved, content, name, reason):
    path = saved(content.state_dict(), name)
    assert read_checkpoint(path, LoadFlags()).params == count(content)
    with pytest.raises(RlzooError, match=f"{reason}.*class as MODEL.*--weights"):
        rlzoo.load(path, None, UNIT, options=TANH)


def test_one_of_several_agents_is_chosen(saved):
    nets = {name: shaken(mlp(2, 8, 2)) for name in ("left", "right")}
    path = saved({name: net.state_dict() for name, net in nets.items()})
    with pytest.raises(RlzooError, match="--module: left, right"):
        rlzoo.load(path, None, UNIT, options=TANH)
    model = rlzoo.load(path, None, UNIT, options=TANH, module="right")
    hold(model, steps(2), lambda obs: nets["right"](obs).tanh())


@pytest.mark.parametrize("name", ["obs_mean obs_std", "normalizer.min normalizer.max"])
def test_statistics_in_the_file_are_asked_about(saved, name):
    tensors = Net(fc=(5, 2)).state_dict() | {key: torch.ones(5) for key in name.split()}
    assert asked(saved(tensors), None, UNIT, options=TANH) == {"normalize"}


def test_so_are_arrays_and_objects_beside_the_weights(saved):
    weights, mean = Net(fc=(5, 2)).state_dict(), np.zeros(5)
    for content, keys in [
        ([mean[:3], mean[:3], mean[3:], mean[3:], weights], {"normalize"}),
        ([mlp(5, 4, 2), RunningMeanStd(shape=(5,))], {"normalize"}),
        ({"model": weights, "low": mean, "high": mean}, {"normalize"}),
        ([mlp(5, 4, 2), None, np.float64(3)], set()),
        ({"model": weights, "scores": [0.5] * 9, "sizes": [8] * 5, "obs_dim": 5}, set()),
    ]:
        assert asked(saved(content), None, UNIT, options=TANH) == keys


def test_the_users_own_class_is_asked_nothing_that_it_says_itself(cli, saved, tmp_path):
    source = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(5, 2)
        self.register_buffer("obs_mean", torch.zeros(5))
        self.register_buffer("obs_std", torch.ones(5))
    def forward(self, obs):
        return self.fc((obs - self.obs_mean) / self.obs_std).softmax(-1)
"""
    path = saved(
        Net(fc=(5, 2)).state_dict() | {"obs_mean": torch.ones(5), "obs_std": torch.ones(5)}
    )
    model = f"{write(tmp_path, 'own_chain.py', source)}:Net"
    cli("forward", model, "--obs", 5, "--act", 2, "--weights", path)


def test_a_pickled_sequential_says_everything(cli, saved):
    net = nn.Sequential(
        nn.Flatten(),
        nn.Sequential(nn.Linear(5, 8, False), nn.BatchNorm1d(8, 0.1), nn.LeakyReLU(0.3)),
        nn.Dropout(),
        nn.Linear(8, 7),
        nn.GELU("tanh"),
        nn.LayerNorm(7, 0.2),
        nn.Linear(7, 2),
    )
    shake_statistics(shaken(net).eval())
    hold(rlzoo.load(saved(net + nn.Sequential(nn.Tanh()))), steps(5), lambda x: net(x).tanh())
    model = rlzoo.load(saved(net + nn.Sequential(nn.Softmax(-1))))
    close(first_outputs(model, obs := torch.randn(3, 5))["logits"], net(obs).detach())
    path = saved(net)
    assert asked(path) == {"act"}
    hold(rlzoo.load(path, None, "Box(-inf,inf,(2,))"), steps(5), net)
    assert cli("inspect", path, "--json").json["params"]["inference"] == count(net)


def test_a_pickled_sequential_of_convs(saved):
    convs = [nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ELU(), nn.Conv2d(3, 4, 3, 1, "same")]
    net = nn.Sequential(*convs, nn.MaxPool2d(2), nn.ELU(), nn.Flatten(), nn.Linear(16, 3))
    shake_statistics(shaken(net).eval())
    model = rlzoo.load(saved(net), "Box(0,1,(2,9,9))", "3", options={"encoder.scale": 1})
    close(first_outputs(model, obs := torch.rand(3, 2, 9, 9))["q"], net(obs).detach())


def test_a_pickled_class_is_asked_only_what_its_sequentials_leave_open(saved):
    net = Net(actor=mlp(5, 8, 2, between=(nn.SiLU,)), critic=mlp(5, 8, 1))
    path = saved(net)
    assert asked(path, None, UNIT) == {"head.mean_activation"}
    net = Net(body=mlp(5, 8, 7, between=(nn.SiLU,)), head=nn.Sequential(nn.Linear(7, 2), nn.Tanh()))
    path = saved({"policy": net})
    assert asked(path, None, UNIT) == {"encoder.activation"}
    model = rlzoo.load(path, None, UNIT, options={"encoder.activation": "elu"})
    hold(model, steps(5), lambda obs: net.head(functional.elu(net.body(obs))))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_pickled_layer_of_other_code_is_refused(saved):
    hooked = nn.Linear(8, 2)
    hooked.register_forward_hook(print)
    for last, reason in [
        (Doubled(8, 2), "Doubled"),
        (hooked, "hook"),
        (nn.Sequential(nn.Linear(8, 2), nn.Softmax(0)), "over the features"),
        (nn.Sequential(nn.Tanh(), nn.Linear(8, 2)), "unusual place"),
    ]:
        with pytest.raises(RlzooError, match=re.escape(reason)):
            rlzoo.load(saved(nn.Sequential(nn.Linear(5, 8), nn.ReLU(), last)), None, "2")


@pytest.mark.parametrize(
    ("parts", "doubted"),
    [
        ({"fc1": (5, 8), "adv": (8, 3), "fc2": (8, 8), "val": (8, 1)}, "fc2"),
        ({"encoder": (5, 8), "policy": (8, 3), "predictor": (8, 8)}, "predictor"),
        ({"fc": (5, 8), "q_hidden": (8, 8), "logits": (8, 3)}, "q_hidden"),
        ({"fc": (5, 8), "value_fc": (8, 8), "action_out": (8, 3)}, "value_fc"),
    ],
)
def test_a_layer_that_may_or_may_not_act_is_not_guessed(saved, parts, doubted):
    with pytest.raises(RlzooError, match=f"its {doubted} .*--weights"):
        rlzoo.load(saved(Net(**parts).state_dict()), None, "3", options=RELU)


def test_flattened_pixels_ask_for_their_factor(saved):
    net, frames = Net(fc1=(48, 8), fc2=(8, 3)), "Box(0,255,(4,4,3),uint8)"
    path, obs = saved(net.state_dict()), torch.randint(256, (2, 4, 4, 3), dtype=torch.uint8)
    assert asked(path, frames, "3", options=RELU) == {"encoder.scale"}
    model = rlzoo.load(path, frames, "3", options=RELU | {"encoder.scale": 1 / 255})
    close(first_outputs(model, obs)["q"], net.through("fc1 fc2", obs.flatten(1) / 255).detach())


@pytest.mark.parametrize(
    ("kernels", "suggested"),
    [((3, 2), "[[3,3,STRIDE,PADDING],[4,2,STRIDE,PADDING]]"), ((8, 4), "[[3,8,4,")],
)
def test_strides_are_suggested_only_where_they_are_usual(saved, kernels, suggested):
    net = Net(conv1=nn.Conv2d(2, 3, kernels[0]), conv2=nn.Conv2d(3, 4, kernels[1]), fc=(36, 3))
    with pytest.raises(RlzooError, match=re.escape(suggested)):
        rlzoo.load(saved(net.state_dict()), None, "3", options=RELU)


def test_a_critics_value_may_be_listed_before_its_hidden_layer(saved):
    net = Net(fc=(5, 8), policy=(8, 3), value_head=(8, 1), value_hidden=(8, 8))
    model = rlzoo.load(saved(net.state_dict()), None, "3", options=RELU)
    hold(model, steps(5), lambda obs: net.through("fc policy", obs).argmax(-1))
