"""rl_games' files, against its own players."""

import copy

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from torch.nn.functional import softplus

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
from tests.support import close, count, shaken

BOX = spaces.Box(np.float32([-2, 0, -1]), np.float32([2, 1, 5]))
VECTOR = spaces.Box(-np.inf, np.inf, (5,))
INIT = {"name": "default"}
ELU = {"encoder.activation": "elu"}
CONVS = [
    {"filters": 3, "kernel_size": 4, "strides": 3, "padding": 1},
    {"filters": 5, "kernel_size": 2, "strides": 1, "padding": 0},
]


@pytest.fixture(scope="module")
def players():
    with oracle("rl_games"), pytest.MonkeyPatch.context() as patch:
        # Compiling its parts would only make them slower to start.
        patch.setattr(torch.jit, "script", lambda part: part)
        patch.setattr(torch, "compile", lambda part=None, **_: part or (lambda later: later))
        from rl_games.algos_torch import players

        yield players


def trained(players, act=BOX, obs=VECTOR, units=(8, 7), gaussian=(), config=(), **network):
    """A player with shaken weights, and its YAML."""
    gaussian = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True} | dict(
        gaussian
    )
    kinds = {
        spaces.Box: ("continuous", "continuous_a2c_logstd", players.PpoPlayerContinuous),
        spaces.Discrete: ("discrete", "discrete_a2c", players.PpoPlayerDiscrete),
        spaces.Tuple: ("multi_discrete", "multi_discrete_a2c", players.PpoPlayerDiscrete),
    }
    space, model, player = kinds[type(act)]
    model = network.pop("model", model)
    if network.get("name") == "soft_actor_critic":
        model, player = network["name"], players.SACPlayer
    params = {
        "model": {"name": model},
        "network": {
            "name": "actor_critic",
            "space": {space: gaussian | {"mu_init": INIT, "sigma_init": INIT}},
            "mlp": {"units": list(units), "activation": "elu", "initializer": INIT},
            **network,
        },
        "config": {"env_name": "", "device_name": "cpu", "normalize_input": True} | dict(config),
    }
    live = copy.deepcopy(params)
    live["config"]["env_info"] = {"observation_space": obs, "action_space": act}
    player = player(live)
    shake_statistics(shaken(player.model, 0.1))
    player.has_batch_dimension, player.batch_size = True, 3
    player.reset()
    return player, params


def save(folder, player, params=None, prefix="", **more):
    (folder / "nn").mkdir(exist_ok=True)
    model = {prefix + name: x for name, x in player.model.state_dict().items()}
    content = {"model": model, "epoch": 1, "last_mean_rewards": np.float32(7.5)}
    torch.save(content | more, folder / "nn/run.pth")
    if params:
        (folder / "params").mkdir()
        (folder / "params/agent.yaml").write_text(yaml.dump({"params": params}))
    return folder / "nn/run.pth"


def acting(player):
    return lambda obs: player.get_action(obs, True)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    "rnn",
    [
        None,
        {"name": "lstm", "layers": 2},
        {"name": "gru", "before_mlp": True, "layer_norm": True},
        {"name": "lstm", "before_mlp": True, "concat_output": True},
        {"name": "gru", "concat_input": True},
        {"name": "lstm", "concat_input": True, "concat_output": True, "layer_norm": True},
    ],
)
def test_the_sizes_show_where_the_memory_is(players, tmp_path, separate, rnn):
    memory = {"rnn": {"units": 6, "layers": 1} | rnn} if rnn else {}
    player, _ = trained(players, separate=separate, **memory)
    model = rlzoo.load(save(tmp_path, player, prefix="_orig_mod."), act_space=BOX, options=ELU)
    assert count(model) == count(player.model)
    obs = torch.randn(3, 5)
    theirs = player.model({"is_train": False, "obs": obs, "rnn_states": player.states})
    ours = first_outputs(model, obs)
    close(ours["value"], theirs["values"][:, 0].detach())
    close(ours["log_std"].exp(), theirs["sigmas"].detach())
    hold(model, steps(5), acting(player))


@pytest.mark.parametrize("before", [False, True])
def test_equal_sizes_leave_the_memorys_place_to_ask(players, tmp_path, cli, before):
    rnn = {"name": "gru", "units": 5, "layers": 1, "before_mlp": before}
    player, params = trained(players, spaces.Discrete(4), units=[5], rnn=rnn)
    path = save(tmp_path, player)
    assert counted(cli, path) == count(player.model)
    with pytest.raises(
        RlzooError, match=r"--set core\.before_mlp=false or --set core\.before_mlp=true"
    ):
        rlzoo.load(path, options=ELU)
    hold(rlzoo.load(path, options=ELU | {"core.before_mlp": before}), steps(5), acting(player))
    player.reset()
    hold(rlzoo.load(save(tmp_path, player, params)), steps(5), acting(player))


def test_bounds_are_asked_for_with_the_activation(players, tmp_path, cli):
    error = cli("forward", save(tmp_path, trained(players)[0]), status=2).err
    assert '--act "Box(-1,1,(3,))"' in error and "--set encoder.activation=elu" in error


@pytest.mark.parametrize("clips", [False, True])
def test_isaac_labs_yaml_says_everything(players, tmp_path, clips):
    gaussian = {"mu_activation": "None" if clips else "tanh", "fixed_sigma": False}
    config = {"clip_actions": clips, "normalize_value": True}
    player, params = trained(players, spaces.Box(-3, 3, (2,)), gaussian=gaussian, config=config)
    params["env"] = {"clip_observations": 2.0, "clip_actions": 3.0}
    model = rlzoo.load(save(tmp_path, player, params))
    hold(model, steps(5), lambda obs: acting(player)(obs.clamp(-2, 2)))


@pytest.mark.parametrize(("isaac", "clips"), [("lab", False), ("gym", False), ("gym", True)])
def test_the_environments_clips_apply_whatever_the_player_does(players, tmp_path, isaac, clips):
    player, params = trained(players, spaces.Box(-1, 1, (2,)), config={"clip_actions": clips})
    player.model.a2c_network.mu.weight.data *= 9
    config = {"params": params | {"env": {"clip_observations": 2.0, "clip_actions": 0.5}}}
    if isaac == "gym":
        task = {"env": {"clipObservations": 2.0, "clipActions": 0.5}}
        config = {"train": {"params": params}, "task": task}
    path = save(tmp_path, player)
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    hold(rlzoo.load(path), steps(5), lambda obs: acting(player)(obs.clamp(-2, 2)).clamp(-0.5, 0.5))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("settings", "std"),
    [
        ({"sigma_parametrization": "softplus", "min_sigma": "5e-2"}, lambda x: softplus(x) + 0.05),
        ({"sigma_parametrization": "scalar", "min_sigma": 0.2}, lambda x: softplus(x - 0.2) + 0.2),
        ({"sigma_parametrization": "linear"}, lambda x: softplus(x - 1e-3) + 1e-3),
        ({"min_sigma": 0.3, "logstd_bounds": [0.1, 0.2]}, lambda x: x.clamp(0.1, 0.2).exp() + 0.3),
    ],
)
def test_the_stds_of_version_2(players, tmp_path, fixed, settings, std):
    """Version 1.6.5 ignores these settings, so the log of its std is the learned value."""
    player, params = trained(players, gaussian={"fixed_sigma": fixed} | settings)
    model, obs = rlzoo.load(save(tmp_path, player, params), act_space=BOX), torch.randn(3, 5)
    learned = player.model({"is_train": False, "obs": obs})["sigmas"].detach().log()
    close(first_outputs(model, obs)["log_std"].exp(), std(learned))


def test_an_activation_of_the_stds(players, tmp_path):
    player, params = trained(players, gaussian={"sigma_activation": "tanh"})
    model, obs = rlzoo.load(save(tmp_path, player, params), act_space=BOX), torch.randn(3, 5)
    wanted = player.model({"is_train": False, "obs": obs})["sigmas"].detach()
    close(first_outputs(model, obs)["log_std"].exp(), wanted)


def test_the_tanh_model_is_played_otherwise_than_it_is_trained(players, tmp_path):
    player, params = trained(players, spaces.Box(-1, 1, (2,)), model="continuous_a2c_tanh")
    path, obs = save(tmp_path, player, params), torch.randn(3, 5)
    with pytest.raises(RlzooError, match=r"kind=squashed or --set head\.kind=stochastic"):
        rlzoo.load(path, act_space="box:2")
    played = rlzoo.load(path, act_space="box:2", options={"head.kind": "stochastic"})
    hold(played, steps(5), acting(player))
    model = rlzoo.load(path, act_space="box:2", options={"head.kind": "squashed"})
    hold(model, steps(5), lambda x: player.model({"is_train": False, "obs": x})["mus"].tanh())
    learned = player.model.a2c_network.sigma.detach()
    close(first_outputs(model, obs)["log_std"][0].exp(), softplus(learned) + 1e-3)


def test_a_model_saved_without_its_statistics_asks(players, tmp_path):
    player, params = trained(players, spaces.Discrete(2))
    del player.model.running_mean_std
    with pytest.raises(RlzooError, match=r"names a normaliser.*--normalize FILE or"):
        rlzoo.load(save(tmp_path, player, params))


def test_several_choices_and_a_central_value(players, tmp_path, cli):
    player, _ = trained(players, spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4)]))
    central = trained(players, spaces.Discrete(2), spaces.Box(0, 1, (9,)))[0].model
    del central.a2c_network.logits
    nets = {f"model.{name}": x for name, x in central.state_dict().items()}
    path = save(tmp_path, player, assymetric_vf_nets=nets, env_state={"goal": torch.ones(3)})
    assert counted(cli, path) == count(player.model) + count(central)
    hold(rlzoo.load(path, options=ELU), steps(5), acting(player))


def test_old_files_have_their_statistics_beside_the_model_and_layer_norms(players, tmp_path):
    player, _ = trained(players)
    net = player.model.a2c_network
    net.actor_mlp = shaken(
        net._build_sequential_mlp(5, [8, 7], "elu", torch.nn.Linear, False, "layer_norm")
    )
    model = {n: x for n, x in player.model.state_dict().items() if n.startswith("a2c_network")}
    path = save(
        tmp_path, player, model=model, running_mean_std=player.model.running_mean_std.state_dict()
    )
    hold(rlzoo.load(path, act_space=BOX, options=ELU), steps(5), acting(player))


@pytest.mark.parametrize("permute", [False, True])
def test_convs(players, tmp_path, cli, permute):
    obs = spaces.Box(0, 255, (12, 15, 2) if permute else (2, 12, 15), np.uint8)
    cnn = {"type": "conv2d", "activation": "elu" if permute else "tanh", "initializer": INIT}
    cnn |= {"convs": CONVS, "permute_input": permute}
    player, params = trained(
        players, obs=obs, cnn=cnn, separate=permute, config={"normalize_input": permute}
    )
    path = save(tmp_path, player, None if permute else params)
    assert counted(cli, path) == count(player.model)
    assert "--obs" in cli("forward", path, status=2).err
    options = ELU | {"encoder.filters": [[3, 4, 3, 1], [5, 2, 1]]} if permute else {}
    model = rlzoo.load(path, obs, BOX, options=options)
    assert count(model) == count(player.model)
    hold(model, torch.randint(256, (2, 3, *obs.shape), dtype=torch.uint8), acting(player))


@pytest.mark.parametrize("bound", [1, 2])
def test_sac(players, tmp_path, cli, bound):
    act = spaces.Box(-bound, bound, (3,))
    player, _ = trained(players, act, name="soft_actor_critic", log_std_bounds=[-5, 2])
    net, path = player.model.sac_network, tmp_path / "sac.pth"
    content = {
        name: getattr(net, name).state_dict() for name in ("actor", "critic", "critic_target")
    }
    torch.save(content | {"running_mean_std": player.model.running_mean_std.state_dict()}, path)
    assert counted(cli, path) == count(net.actor) + count(net.critic)
    with pytest.raises(RlzooError, match="bounds of its actions"):
        rlzoo.load(path, options=ELU)
    if bound > 1:
        with pytest.raises(RlzooError, match=r"rescale=true or --set head\.rescale=false"):
            rlzoo.load(path, act_space=act, options=ELU)
    told = {"head.rescale": False} if bound > 1 else {}
    model = rlzoo.load(path, act_space=act, options=ELU | told)
    hold(model, steps(5), acting(player))
    # Only later versions save log_alpha, and their players map the action onto the bounds.
    torch.save(torch.load(path) | {"log_alpha": torch.zeros(())}, path)
    hold(
        rlzoo.load(path, act_space=act, options=ELU), steps(5), lambda x: bound * acting(player)(x)
    )
    obs, action = torch.randn(3, 5), torch.rand(3, 3)
    wanted = torch.cat(net.critic(player.model.norm_obs(obs), action), 1).detach()
    close(first_outputs(model, {"obs": obs, "action": action})["q"], wanted)


def test_d2rl_is_counted_and_says_why_it_cannot_run(players, tmp_path, cli):
    player, _ = trained(
        players, mlp={"units": [8, 8], "activation": "elu", "initializer": INIT, "d2rl": True}
    )
    shown = cli("inspect", save(tmp_path, player), "--json").json
    assert shown["params"]["total"] == count(player.model) and "d2rl" in shown["obstacle"]


def test_the_layer_norm_of_convs_holds_only_buffers(players, tmp_path, cli):
    cnn = {"type": "conv2d", "activation": "elu", "initializer": INIT, "convs": CONVS}
    image = spaces.Box(0, 1, (12, 12, 1))
    player, _ = trained(players, obs=image, cnn=cnn, normalization="layer_norm")
    assert counted(cli, save(tmp_path, player)) == count(player.model)


@pytest.mark.parametrize("reference", ["${.last}", "${....config.squash}", "${params.again}"])
def test_hydras_references_are_followed(players, tmp_path, reference):
    player, params = trained(players, gaussian={"mu_activation": "tanh"})
    params["network"]["space"]["continuous"] |= {"mu_activation": reference, "last": "tanh"}
    params["config"] |= {"squash": "tanh", "num_actors": "${....task.env.numEnvs}"}
    params["again"] = "${.config.squash}"
    hold(rlzoo.load(save(tmp_path, player, params), act_space=BOX), steps(5), acting(player))


@pytest.mark.parametrize("reference", ["${...squash}", "${if:${a},tanh,None}", "${.mu_activation}"])
def test_a_reference_that_leads_nowhere_is_asked_about(players, tmp_path, reference):
    player, params = trained(players, gaussian={"mu_activation": "tanh"})
    params["network"]["space"]["continuous"]["mu_activation"] = reference
    path, key = save(tmp_path, player, params), "config.params.network.space.continuous"
    with pytest.raises(RlzooError, match=f"--set {key}.mu_activation=VALUE"):
        rlzoo.load(path, act_space=BOX)
    for answer in (f"{key}.mu_activation", "head.mean_activation"):
        hold(rlzoo.load(path, act_space=BOX, options={answer: "tanh"}), steps(5), acting(player))


def test_a_network_that_is_not_the_librarys_is_asked_about(players, tmp_path):
    player, params = trained(players)
    params["network"]["name"], key = "mine", "config.params.network.name"
    path = save(tmp_path, player, params)
    with pytest.raises(RlzooError, match=f"--set {key}=actor_critic"):
        rlzoo.load(path, act_space=BOX)
    hold(rlzoo.load(path, act_space=BOX, options={key: "actor_critic"}), steps(5), acting(player))
