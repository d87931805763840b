"""rsl_rl's files, against four major versions of the library."""

import copy
import importlib

import pytest
import torch
import yaml

import rlzoo
from rlzoo.errors import RlzooError
from tests.checkpoints.frameworks.holding import (
    counted,
    first_outputs,
    hold,
    shake_statistics,
    steps,
)
from tests.oracles import oracle
from tests.support import close, copy_weights, count, shaken

ELU = {"encoder.activation": "elu"}
RUN = {"iter": 3, "infos": None}
GROUPS = {"policy": ["policy"], "actor": ["policy"], "student": ["policy"]}
GROUPS |= {"critic": ["critic"], "teacher": ["critic"]}


@pytest.fixture(scope="module")
def versions():
    """Each version's `modules`, and from 4 its `models` too."""
    found = {}
    with oracle("robotics_needs"):
        for version in (2, 3, 4, 6):
            with oracle(f"rsl_rl_{version}"):
                names = ("modules", "models") if version > 3 else ("modules",)
                found[version] = {
                    key: value
                    for name in names
                    for key, value in vars(importlib.import_module(f"rsl_rl.{name}")).items()
                }
        yield found


def sides(obs, width=7):
    return {"policy": obs, "critic": torch.randn(len(obs), width)}


def save(folder, content, config=None):
    torch.save(content | RUN, folder / "model_3.pt")
    if config:
        (folder / "params").mkdir()
        (folder / "params/agent.yaml").write_text(yaml.dump(config))
    return folder / "model_3.pt"


def lively(module, size=0.1):
    shake_statistics(shaken(module, size))
    module.eval()
    return module


@pytest.mark.parametrize("rnn", [None, "lstm", "gru"])
@pytest.mark.parametrize(("critic", "key"), [(7, None), (5, "critic_obs"), (7, "privileged_obs")])
def test_versions_1_and_2(versions, tmp_path, cli, critic, rnn, key):
    library = versions[2]
    memory = {"rnn_type": rnn, "rnn_hidden_dim": 6, "rnn_num_layers": 2} if rnn else {}
    kind = library["ActorCriticRecurrent" if rnn else "ActorCritic"]
    policy = lively(kind(5, critic, 3, [8, 9], [10], **memory))
    content, norms = {"model_state_dict": policy.state_dict()}, [torch.nn.Identity()] * 2
    if key:
        norms = [lively(library["EmpiricalNormalization"]([n])) for n in (5, critic)]
        for name, norm in zip(("obs", key), norms, strict=True):
            content[f"{name}_norm_state_dict"] = norm.state_dict()
    path = save(tmp_path, content)
    model = rlzoo.load(path, options=ELU)
    assert count(model) == count(policy)
    hold(model, steps(5), lambda obs: policy.act_inference(norms[0](obs)))
    obs = sides(torch.randn(3, 5), critic)
    inputs = {f"obs.{k}": x for k, x in obs.items()} if critic != 5 else obs["critic"]
    found = first_outputs(model, inputs)
    close(found["value"], policy.evaluate(norms[1](obs["critic"]))[:, 0].detach(), 1e-4)
    close(found["log_std"][0].exp(), policy.std.detach())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ActorCritic", {"actor_obs_normalization": True, "noise_std_type": "log"}),
        ("ActorCritic", {"critic_obs_normalization": True, "state_dependent_std": True}),
        ("ActorCriticRecurrent", {"actor_obs_normalization": True, "rnn_hidden_dim": 6}),
        ("StudentTeacher", {"student_obs_normalization": True, "teacher_obs_normalization": True}),
        ("StudentTeacherRecurrent", {"rnn_hidden_dim": 6, "teacher_recurrent": True}),
    ],
)
def test_version_3_with_its_yaml(versions, tmp_path, cli, kind, settings):
    roles = ("actor", "critic") if "Actor" in kind else ("student", "teacher")
    settings = (
        settings | {f"{role}_hidden_dims": [8, 9] for role in roles} | {"activation": "crelu"}
    )
    policy = lively(versions[3][kind](sides(torch.zeros(3, 5)), GROUPS, 3, **settings))
    config = {"policy": settings | {"class_name": kind}, "clip_actions": None}
    path = save(tmp_path, {"model_state_dict": policy.state_dict()}, config)
    assert counted(cli, path) == count(policy)
    options = {"encoder.activation": "celu"} if kind == "ActorCriticRecurrent" else {}
    hold(rlzoo.load(path, options=options), steps(5), lambda obs: policy.act_inference(sides(obs)))


def model_of(library, role, outputs, rnn=None, **settings):
    memory = {"rnn_type": rnn, "rnn_hidden_dim": 6 + outputs} if rnn else {}
    kind = library["RNNModel" if rnn else "MLPModel"]
    return lively(kind(sides(torch.zeros(3, 5)), GROUPS, role, outputs, **settings, **memory))


@pytest.mark.parametrize("rnns", [(None, None), ("lstm", None), (None, "gru"), ("gru", "lstm")])
@pytest.mark.parametrize("version", [4, 6])
def test_later_versions_have_a_model_for_each_side(versions, tmp_path, version, rnns):
    library = versions[version]
    own = {"hidden_dims": (8, 9), "activation": "lrelu", "obs_normalization": True}
    other = {"hidden_dims": (4,), "activation": "tanh"}
    noise = {"stochastic": True}
    if version == 6:
        noise = {"distribution_cfg": {"class_name": library["GaussianDistribution"]}}
    actor = model_of(library, "actor", 3, rnns[0], **own, **noise)
    critic = model_of(library, "critic", 1, rnns[1], **other)
    content = {"actor_state_dict": actor.state_dict(), "critic_state_dict": critic.state_dict()}
    model = rlzoo.load(save(tmp_path, content, {"policy": {}, "actor": own, "critic": other}))
    assert count(model) == count(actor) + count(critic)
    hold(model, steps(5), lambda obs: actor(sides(obs)))
    obs = sides(torch.randn(3, 5))
    found = first_outputs(model, {f"obs.{key}": x for key, x in obs.items()})
    close(found["value"], critic(obs)[:, 0].detach())


@pytest.mark.parametrize(
    ("name", "settings", "kind", "act"),
    [
        ("HeteroscedasticGaussian", {"std_type": "log"}, "stochastic", None),
        ("Beta", {"action_range": (-2.0, 3.0)}, "beta", "Box(-2,3,(3,))"),
        (None, {}, "deterministic", None),
    ],
)
def test_a_doubled_last_layer_is_asked_about(versions, tmp_path, cli, name, settings, kind, act):
    own = {"hidden_dims": [8], "activation": "elu"}
    head = name and settings | {"class_name": versions[6][f"{name}Distribution"]}
    student = model_of(versions[6], "student", 3 if name else 6, **own, distribution_cfg=head)
    teacher = model_of(versions[6], "teacher", 3, **own)
    content = {
        "student_state_dict": student.state_dict(),
        "teacher_state_dict": teacher.state_dict(),
    }
    path = save(tmp_path, content)
    with pytest.raises(RlzooError, match=r"--set head\.kind=stochastic or "):
        rlzoo.load(path, options=ELU)
    shown = cli("inspect", path, "--json").json
    assert shown["params"]["total"] == count(student) + count(teacher)
    assert shown["params"]["inference"] == count(student)
    told = rlzoo.load(path, act_space=act, options=ELU | {"head.kind": kind})
    hold(told, steps(5), lambda obs: student(sides(obs)))
    head = name and settings | {"class_name": f"{name}Distribution"}
    save(tmp_path, content, {"student": own | {"distribution_cfg": head}})
    hold(rlzoo.load(path), steps(5), lambda obs: student(sides(obs)))


@pytest.mark.parametrize("limits", [[0.1, 1], [1.5, 2], [0.5, 0.5]])
@pytest.mark.parametrize("form", ["scalar", "log"])
@pytest.mark.parametrize("name", ["GaussianDistribution", "HeteroscedasticGaussianDistribution"])
def test_the_std_stays_in_its_range(versions, tmp_path, name, form, limits):
    own, head = {"hidden_dims": [8], "activation": "elu"}, {"std_type": form, "std_range": limits}
    made = head | {"class_name": versions[6][name]}
    actor, obs = model_of(versions[6], "actor", 2, **own, distribution_cfg=made), torch.randn(3, 5)
    for learned in actor.distribution.parameters():
        learned.data = torch.tensor([0.01, 3.0] if form == "scalar" else [-5.0, 1.0])
    config = {"actor": own | {"distribution_cfg": head | {"class_name": name}}}
    model = rlzoo.load(save(tmp_path, {"actor_state_dict": actor.state_dict()}, config))
    actor(sides(obs), stochastic_output=True)
    close(first_outputs(model, obs)["log_std"].exp(), actor.output_std.detach())


def test_a_clip_inside_a_heads_own_range_is_not_dropped(versions, tmp_path):
    own, head = {"hidden_dims": [8], "activation": "elu"}, {"class_name": "BetaDistribution"}
    made = {"class_name": versions[6]["BetaDistribution"]}
    actor = model_of(versions[6], "actor", 2, **own, distribution_cfg=made)
    config = {"actor": own | {"distribution_cfg": head}, "clip_actions": 0.01}
    path = save(tmp_path, {"actor_state_dict": actor.state_dict()}, config)
    with pytest.raises(RlzooError, match=r"--set config\.clip_actions=none"):
        rlzoo.load(path)
    model = rlzoo.load(path, options={"config.clip_actions": "none"})
    hold(model, steps(5), lambda obs: actor(sides(obs)))


def test_sac_keeps_its_bounds_and_counts_no_target(versions, tmp_path, cli):
    library, obs = versions[6], sides(torch.randn(3, 5))
    head = {
        "class_name": library["SquashedGaussianDistribution"],
        "action_range": ([-1, 0], [2, 5]),
    }
    actor = model_of(library, "actor", 2, hidden_dims=[8], distribution_cfg=head)
    critics = torch.nn.ModuleList(
        lively(library["QMLPModel"](obs, GROUPS, "critic", 1, 2, [6])) for _ in range(2)
    )
    content = {"actor_state_dict": actor.state_dict(), "log_alpha": torch.zeros(1)}
    content |= {f"{name}_state_dict": critics.state_dict() for name in ("critic", "target_critic")}
    path = save(tmp_path, content | {"rnd_state_dict": torch.nn.Linear(2, 2).state_dict()})
    assert counted(cli, path) == count(actor) + count(critics)
    model, action = rlzoo.load(path, options=ELU), torch.rand(3, 2)
    hold(model, steps(5), lambda obs: actor(sides(obs)))
    found = first_outputs(model, {f"obs.{key}": x for key, x in obs.items()} | {"action": action})
    close(found["q"], torch.cat([critic(obs, action) for critic in critics], 1).detach())


@pytest.mark.parametrize(
    ("version", "more"),
    [
        (3, {}),
        (3, {"norm": "batch", "max_pool": [True, False]}),
        (4, {"global_pool": "avg"}),
        (4, {"norm": ["none", "batch"], "max_pool": True, "global_pool": "max"}),
        (6, {"padding": "zeros"}),
        (6, {"padding": "zeros", "norm": "layer", "max_pool": True}),
    ],
)
def test_convs_beside_a_vector(versions, tmp_path, cli, version, more):
    cnn = {"output_channels": [3, 4], "kernel_size": [5, 3], "stride": [2, 1], "activation": "tanh"}
    obs = {"policy": torch.randn(3, 5), "depth": torch.randn(3, 1, 18, 22)}
    groups = dict.fromkeys(("policy", "actor", "critic"), ("policy", "depth"))
    if version == 3:
        own = {"actor_hidden_dims": [8], "actor_obs_normalization": True}
        own |= {"actor_cnn_cfg": cnn | more, "critic_cnn_cfg": cnn | more, "activation": "elu"}
        policy = lively(versions[3]["ActorCriticCNN"](obs, groups, 3, **own))
        content, config = {"model_state_dict": policy.state_dict()}, {"policy": own}
    else:
        own = {"hidden_dims": [8], "activation": "elu", "cnn_cfg": cnn | more}
        policy = lively(versions[version]["CNNModel"](obs, groups, "actor", 3, **own))
        content, config = {"actor_state_dict": policy.state_dict()}, {"actor": own}
    path = save(tmp_path, content, config | {"obs_groups": groups})
    model = rlzoo.load(path, space := "Dict(policy=5, depth=Box(-9,9,(1,18,22)))")
    assert counted(cli, path, "--obs", space) == count(policy)
    assert (count(model) == count(policy)) == ("batch" not in str(more))
    found = first_outputs(model, {f"obs.{key}": x for key, x in obs.items()})["mean"]
    close(found, getattr(policy, "act_inference", policy)(obs).detach())


def test_convs_without_a_config_ask_how_their_last_map_is_pooled(versions, tmp_path):
    cnn = {"output_channels": [3, 4], "kernel_size": 3, "norm": "batch", "global_pool": "max"}
    obs = {"policy": torch.randn(3, 5), "depth": torch.randn(3, 1, 12, 16)}
    own = {"hidden_dims": [8], "cnn_cfg": cnn | {"max_pool": [True, False]}}
    policy = lively(versions[6]["CNNModel"](obs, {"actor": tuple(obs)}, "actor", 3, **own))
    path = save(tmp_path, {"actor_state_dict": policy.state_dict()})
    space = "Dict(policy=5, depth=Box(-9,9,(1,12,16)))"
    options = ELU | {"encoder.filters": [[3, 3, 1], [4, 3, 1]]}
    with pytest.raises(
        RlzooError, match=r"flatten=mean or --set encoder\.flatten=max\n.*\[\[3,2,1\],\[\]\]"
    ):
        rlzoo.load(path, space, options=options)
    model = rlzoo.load(path, space, options=options | {"encoder.flatten": "max"})
    found = first_outputs(model, {f"obs.{key}": x for key, x in obs.items()})["mean"]
    close(found, policy(obs).detach())


def test_a_forks_own_layers_are_counted_and_not_run(versions, tmp_path, cli):
    policy = versions[2]["ActorCritic"](5, 5, 3, [8], [8])
    policy.adaptation = torch.nn.Linear(9, 2)
    norm = versions[2]["EmpiricalNormalization"]([5]).state_dict()
    path = save(tmp_path, {"model_state_dict": policy.state_dict(), "obs_norm_state_dict": norm})
    assert counted(cli, path) == count(policy)
    assert "adaptation" in cli("forward", path, "--set", "encoder.activation=elu", status=2).err


@pytest.mark.parametrize(
    ("name", "kind", "widths"),
    [
        ("rsl-rl", "MLPModel", {"hidden_dims": [512, 256, 128]}),
        ("rsl-rl-recurrent", "RNNModel", {}),
    ],
)
def test_the_zoos_models_are_the_librarys(versions, name, kind, widths):
    ours = rlzoo.create_model(name, options={"encoder.normalize": True})
    inputs = ours.example_inputs(2, 3)
    seen = [{n: inputs[f"obs.{n}"][:, time] for n in ("policy", "critic")} for time in range(3)]
    gaussian = {"distribution_cfg": {"class_name": versions[6]["GaussianDistribution"]}}
    actor, critic = (
        versions[6][kind](seen[0], GROUPS, side, width, obs_normalization=True, **widths, **more)
        for side, width, more in (("actor", 12, gaussian), ("critic", 1, {}))
    )
    close(ours.head.log_std.weight, actor.distribution.std_param)
    parts = []
    for tower, theirs in ((ours, lively(actor)), (ours.critic, lively(critic))):
        parts += [getattr(theirs, part, None) for part in ("rnn", "mlp", "distribution")]
        statistics = tower.encoder.streams[0].standardize
        statistics.mean.copy_(theirs.obs_normalizer.mean)
        statistics.var.copy_(theirs.obs_normalizer.std.square())
    copy_weights(ours, [part for part in parts if part is not None])
    got = ours(inputs)[0]
    for time, obs in enumerate(seen):
        actor(obs, stochastic_output=True)
        close(got["mean"][:, time], actor.output_mean)
        close(got["log_std"][:, time].exp(), actor.output_std)
        close(got["value"][:, time], critic(obs)[:, 0])


@pytest.mark.parametrize("last", [None, "tanh"])
def test_a_network_of_its_own_config_overrules_the_models(versions, tmp_path, last):
    library, ignored = versions[6], {"hidden_dims": [8], "activation": "relu"}
    network = {"hidden_dims": [8], "last_activation": last}
    own = ignored | {"network_cfg": network | {"class_name": library["MLP"]}}
    head = {"class_name": library["GaussianDistribution"]}
    actor = model_of(library, "actor", 3, **copy.deepcopy(own), distribution_cfg=head)
    critic = model_of(library, "critic", 1, **own)
    content = {"actor_state_dict": actor.state_dict(), "critic_state_dict": critic.state_dict()}
    stated = ignored | {"network_cfg": network | {"class_name": "MLP"}}
    model = rlzoo.load(save(tmp_path, content, {"actor": stated, "critic": stated}))
    hold(model, steps(5), lambda obs: actor(sides(obs)))
    assert ("value" in model.output_ports) == (last is None)
    if last is None:
        obs = sides(torch.randn(3, 5))
        found = first_outputs(model, {f"obs.{key}": x for key, x in obs.items()})
        close(found["value"], critic(obs)[:, 0].detach())
