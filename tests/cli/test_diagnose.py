import json
import re
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.data.reading import read_observations
from rlzoo.runtime.playing import own_play

X = np.random.default_rng(0).standard_normal((90, 4), np.float32)


@pytest.mark.parametrize("form", ["npy", "compressed", "by columns", "big-endian double"])
def test_a_file_gives_what_python_does(form, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rlzoo.analysis.health.diagnosis._MOST_ROWS", 32)
    model = rlzoo.create_model("dqn", "4", "2")
    rlzoo.save(model, tmp_path / "m.safetensors")
    file = tmp_path / ("x.npz" if form == "compressed" else "x.npy")
    array = {"by columns": np.asfortranarray(X), "big-endian double": X.astype(">f8")}.get(form, X)
    np.savez_compressed(file, obs=array) if form == "compressed" else np.save(file, array)
    (shown,) = cli("diagnose", tmp_path / "m.safetensors", "--data", file, "--json").json["models"]
    wanted = json.loads(json.dumps(rlzoo.diagnose(model, X).to_dict()))
    assert shown.keys() == wanted.keys()
    assert all(shown[key] == wanted[key] for key in ("layers", "policy", "inputs", "findings"))


def test_a_file_is_never_held_whole(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2000, 40, 40, 3), np.uint8))
    stream = read_observations(rlzoo.create_model("nature-cnn", "40x40x3"), str(tmp_path / "x.npy"))
    tracemalloc.start()
    rows = sum(chunk.reset.numel() for chunk in stream.chunks(20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 2000 and peak < 2000 * 40 * 40 * 3 / 8


def test_a_wrong_row_is_named_by_its_place_in_the_file(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1500) // 1400 * 9)
    flags = ("--obs", "Discrete(3)", "--data", tmp_path / "x.npy")
    assert "row 1400 of obs holds 9" in cli("diagnose", "dqn", *flags, status=2).err


def test_the_observations_of_an_environment_are_those_of_the_policy():
    env = gymnasium.make("CartPole-v1")
    model = rlzoo.create_model("dqn", env.observation_space, env.action_space)
    chunks = list(own_play(model, env, 40, 3, deterministic=True).chunks(16))
    actor, done = rlzoo.Actor(model, backend="eager", deterministic=True), True
    seen = torch.cat([chunk.inputs["obs"][0] for chunk in chunks]).numpy()
    for step, reset in enumerate(torch.cat([chunk.reset[0] for chunk in chunks]).tolist()):
        if done:
            obs, _ = env.reset(seed=None if step else 3)
        assert reset == done and (seen[step] == obs).all()
        obs, _, done, _, _ = env.step(actor(obs[None])[0])
    assert step == 39


def test_a_sac_archive_with_a_large_bias_is_stuck(cli, tmp_path):
    from stable_baselines3 import SAC

    agent = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [32]})
    agent.actor.mu.bias.data.fill_(25)
    agent.save(tmp_path / "sac.zip")
    ran = cli("diagnose", tmp_path / "sac.zip", "--env", "Pendulum-v1", "--steps", 50)
    assert "stuck-actions: action[0] is at its upper bound in 100% of the steps" in ran.out


def test_a_run_is_shown_in_the_order_of_its_steps_and_drawn(cli, tmp_path):
    env = gymnasium.make("CartPole-v1")
    model = rlzoo.create_model("sb3-mlp", env.observation_space, env.action_space)
    for step, scale in ((900, 1), (2000, 1000), (10000, torch.nan)):
        model.encoder.dense[0].weight.data *= scale
        rlzoo.save(model, tmp_path / f"$a$_{step}.safetensors")
    flags = ("--env", "CartPole-v1", "--steps", 40, "--plot", tmp_path / "trend.svg")
    ran = cli("diagnose", *sorted(tmp_path.iterdir()), *flags, columns=200)
    labels = [line.split()[0] for line in ran.out.splitlines() if line[:7].strip()[:1].isdigit()]
    assert labels == ["900", "2,000", "10,000"]
    assert "saturated-units in 2,000:" in ran.out and "non-finite in 10,000:" in ran.out
    assert "10,000: The environment was played at random" in ran.out
    picture = (tmp_path / "trend.svg").read_text("utf-8")
    assert all(text in picture for text in ("$a$_*", "encoder.dense.0", "saturated-units"))


def test_an_onnx_file_is_measured_inside_its_graph(cli, tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    rng = np.random.default_rng(0)
    held = {"mean": np.full(4, 0.1), "std": np.array([1, 1, 0.01, 1])}
    held |= {"w": rng.normal(size=(4, 8)) * [[1], [0], [1], [1]], "v": rng.normal(size=(8, 2))}
    obs, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name, width in (("obs", 4), ("logits", 2))
    )
    steps = ("Sub obs mean a", "Div a std b", "MatMul b w c", "Tanh c d", "MatMul d v logits")
    nodes = [
        helper.make_node(kind, names[:-1], names[-1:]) for kind, *names in map(str.split, steps)
    ]
    tensors = [numpy_helper.from_array(x.astype(np.float32), name) for name, x in held.items()]
    graph = helper.make_graph(nodes, "g", [obs], [logits], tensors)
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "p.onnx")
    np.save(tmp_path / "x.npy", X)
    flags = ("--act", 2, "--data", tmp_path / "x.npy", "--json")
    (shown,) = cli("diagnose", tmp_path / "p.onnx", *flags).json["models"]
    scores, layer = (X - held["mean"]) / held["std"], shown["layers"][0]
    assert layer["saturated"] == pytest.approx((abs(np.tanh(scores @ held["w"])) > 0.99).mean())
    assert layer["weight_norm"] == pytest.approx(np.linalg.norm(held["w"]))
    (far,) = shown["inputs"]["out_of_range"]
    assert (far["name"], far["share"]) == ("obs[2]", (abs(scores[:, 2]) > 5).mean())
    assert [x["name"] for x in shown["inputs"]["entries"] if x["ignored"]] == ["obs[1]"]
    assert [x["code"] for x in shown["findings"]] == ["inputs-out-of-range", "saturated-units"]
    assert "cannot be seen" in shown["notes"][-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "needs real observations"),
        (("--data", "[1]", "--steps", 5), "no effect with --data"),
        (("--env", "CartPole-v1", "--obs", 3), "does not match CartPole-v1"),
        (("--env", "CartPole-v1", "--plot", "trend.gif"), "must end in .png"),
    ],
)
def test_wrong_requests(cli, flags, message):
    assert message in cli("diagnose", "mlp", *flags, status=2).err


def test_every_note_and_warning_is_in_the_json(cli):
    flags = ("--env", "CartPole-v1", "--wrap", "NormalizeObservation", "--steps", 20, "--json")
    twice = ("--set", "encoder.activation=elu", "--set", "encoder.activation=relu")
    ran = cli("diagnose", "sb3-mlp", *flags, *twice)
    printed = [line.partition(": ")[2] for line in ran.err.splitlines()]
    assert len(printed) == 2 and ran.json["notes"] == printed


@pytest.mark.parametrize(
    ("names", "joined"),
    [
        (["a_100", "a_20", "a_3"], [3]),
        (["seed_1", "seed_2"], []),
        (["ppo", "dqn"], []),
        (["a_20_seed1", "a_20_seed2", "final", "a_3_seed1", "a_3_seed2"], [2, 2]),
        (["wide_1", "wide_2"], []),
    ],
)
def test_the_plot_joins_points_only_along_one_run(cli, tmp_path, names, joined):
    files = [tmp_path / f"{name}.safetensors" for name in names]
    for file in files:
        options = {"encoder.hiddens": [9 if file.stem == "wide_2" else 8]}
        rlzoo.save(rlzoo.create_model("mlp", options=options), file)
    np.save(tmp_path / "obs.npy", np.random.default_rng(0).normal(size=(8, 4)))
    cli("diagnose", *files, "--data", tmp_path / "obs.npy", "--plot", tmp_path / "a.svg")
    # The first line in the ink of the policy's panels is the entropy's.
    line = re.search(
        r'<path d="([^"]*)" clip-path="[^"]*" style="fill: none; stroke: #333333;',
        (tmp_path / "a.svg").read_text("utf-8"),
    )
    assert [1 + part.count("L") for part in line[1].split("M") if "L" in part] == joined


def test_an_export_shows_the_statistics_that_its_checkpoint_does(tmp_path):
    import onnx
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(make_vec_env("CartPole-v1"))
    envs.obs_rms.mean, envs.obs_rms.var = np.full(4, 0.1), np.array([1, 1, 1e-4, 1])
    PPO("MlpPolicy", envs, policy_kwargs={"net_arch": [8]}).save(tmp_path / "ppo.zip")
    envs.save(tmp_path / "stats.pkl")
    model = rlzoo.load(tmp_path / "ppo.zip", normalize=tmp_path / "stats.pkl")
    rlzoo.export(model, path := tmp_path / "policy.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node].count("Sub") == 2
    [far] = rlzoo.diagnose(rlzoo.load(path), X).inputs.out_of_range
    assert (far.name, far.share) == ("obs[2]", (abs(X[:, 2] - 0.1) > 0.05).mean())
