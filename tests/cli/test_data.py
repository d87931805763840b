"""forward --data"""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3

import rlzoo
from tests.support import SpacesOnly, lively, shaken

ROWS = np.random.default_rng(0).uniform(-0.4, 0.4, (6, 4)).astype(np.float32)
FOUR = spaces.Box(-1, 1, (4,))


def near(got, wanted):
    wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else wanted
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def trained(algorithm, env, policy="MlpPolicy", **kwargs):
    agent = algorithm(policy, env, seed=0, **kwargs)
    shaken(agent.policy, 1.0)
    agent.save("agent.zip")
    return agent


def values(cli, model, data, *flags):
    return cli("forward", model, "--data", data, "--json", *flags).json["values"]


def test_a_cartpole_policy_prints_sb3s_own_probabilities(cli):
    policy = trained(PPO, "CartPole-v1").policy
    obs = torch.tensor([[0.1, 0.5, -0.1, 0.3]])
    probs = policy.get_distribution(obs).distribution.probs
    got = values(cli, "agent.zip", "[0.1, 0.5, -0.1, 0.3]")
    assert list(got) == ["action", "probs", "value"]
    near(got["probs"], probs)
    near(got["value"], policy.predict_values(obs)[:, 0])
    assert got["action"] == [int(probs.argmax())]
    for typed in ("0.1,0.5,-0.1,0.3", "[ 0.1  0.5 -0.1  0.3]", "[[.1, .5, -.1, .3]]"):
        printed = cli("forward", "agent.zip", "--data", typed).out
        assert str([round(p, 4) for p in probs[0].tolist()]) in printed


def test_q_values(cli):
    agent = trained(DQN, "CartPole-v1", buffer_size=1)
    got = values(cli, "agent.zip", "rows.npy")
    assert list(got) == ["action", "q"]
    near(got["q"], agent.q_net(torch.tensor(ROWS)))
    near(got["action"], agent.predict(ROWS, deterministic=True)[0])


@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3])
def test_mean_and_std(cli, algorithm):
    small = {} if algorithm is PPO else {"buffer_size": 1, "policy_kwargs": {"net_arch": [8]}}
    agent = trained(algorithm, SpacesOnly(FOUR, spaces.Box(0, 3, (2,))), **small)
    got, actions = values(cli, "agent.zip", "rows.npy"), agent.predict(ROWS, deterministic=True)[0]
    near(got["action"], actions)
    if algorithm is PPO:
        normal = agent.policy.get_distribution(torch.tensor(ROWS)).distribution
        wanted = {"mean": normal.mean, "std": normal.stddev}
    elif algorithm is SAC:
        mean, log_std, _ = agent.actor.get_action_dist_params(torch.tensor(ROWS))
        wanted = {"mean": mean, "std": log_std.exp()}
    else:
        wanted = {"mean": actions}
    assert got.keys() - {"action", "value"} == wanted.keys()
    for name, value in wanted.items():
        near(got[name], value)


@pytest.mark.parametrize("act", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)], ids=str)
def test_an_npz_has_an_array_for_each_leaf(cli, act):
    obs = spaces.Dict(
        speed=FOUR, gear=spaces.Discrete(3), eye=spaces.Box(0, 255, (36, 40, 3), "u1")
    )
    policy = trained(PPO, SpacesOnly(obs, act), "MultiInputPolicy", n_steps=64).policy
    eye = np.random.default_rng(0).integers(0, 256, (6, 36, 40, 3))
    rows = {"speed": ROWS, "gear": np.arange(6) % 3, "eye": eye.astype(np.uint8)}
    np.savez_compressed("rows.npz", **rows | {"eye": eye}, infos=np.array([{}]))
    found = policy.get_distribution(policy.obs_to_tensor(rows)[0]).distribution
    probs = torch.cat([d.probs for d in found], 1) if isinstance(found, list) else found.probs
    near(values(cli, "agent.zip", "rows.npz")["probs"], probs)


def test_rows_are_consecutive_steps_for_a_model_with_memory(cli):
    kwargs = {"lstm_hidden_size": 8}
    env = SpacesOnly(FOUR, spaces.Box(-9, 9, (2,)))
    agent = trained(RecurrentPPO, env, "MlpLstmPolicy", policy_kwargs=kwargs)
    reset, state, wanted = np.arange(6) % 4 == 0, None, []
    for obs, start in zip(ROWS, reset, strict=True):
        action, state = agent.predict(obs, state, np.array([start]), deterministic=True)
        wanted.append(action)
    np.savez("rows.npz", obs=ROWS, reset=reset)
    near(values(cli, "agent.zip", "rows.npz")["action"], np.array(wanted))
    assert "as consecutive steps" in cli("forward", "agent.zip", "--data", "rows.npy").out


def test_a_model_that_reads_its_previous_action_gets_its_own_choice(cli):
    model = lively(
        "lstm", "4", "box:2", options={"core.prev_action": True, "core.prev_reward": True}
    )
    rlzoo.save(model, "model.safetensors")
    actor = rlzoo.Actor(model, backend="eager", deterministic=True)
    wanted = [actor(ROWS[n : n + 1], reset=[n == 0])[0].copy() for n in range(6)]
    near(values(cli, "model.safetensors", "rows.npy")["action"], np.array(wanted))


def test_masks_nested_actions_and_json(cli):
    data = json.dumps({"arm": {"x": [[1], [2]]}, "action_mask": [[0, 1, 0], [0, 0, 1]]})
    flags = ("--obs", "Dict(arm=Dict(x=1))", "--act", "Dict(move=3, push=box:1)")
    got = values(cli, "mlp", data, *flags)
    assert got["probs"] == [[0, 1, 0], [0, 0, 1]] and got["action"]["move"] == [1, 2]
    assert "action.push" in cli("forward", "mlp", "--data", data, *flags).out
    q = values(cli, "dqn", data, *flags[:2], "--act", "3")["q"]
    assert [[x is None for x in row] for row in q] == [[True, False, True], [True, True, False]]


def test_a_model_that_reads_more_than_observations(cli):
    flags = ("--obs", "4", "--act", "2")
    assert "action, next_obs" in cli("forward", "icm", *flags, "--data", "rows.npy", status=2).err
    rows = {"obs": ROWS, "action": np.arange(6) % 2, "next_obs": ROWS[::-1].copy()}
    np.savez("rows.npz", **rows)
    model = rlzoo.create_model("icm", "4", "2", seed=0).eval()
    outputs, _ = model({name: torch.tensor(x)[:, None] for name, x in rows.items()})
    got = values(cli, "icm", "rows.npz", *flags)
    near(got["intrinsic_reward"], outputs["intrinsic_reward"][:, 0])


def test_rows_in_several_chunks_give_the_same(cli, monkeypatch):
    whole = values(cli, "mlp", "rows.npy", "--obs", "4", "--deterministic")
    monkeypatch.setattr("rlzoo.analysis.forward._CHUNK_BYTES", 1)
    for name, rows in values(cli, "mlp", "rows.npy", "--obs", "4", "--deterministic").items():
        near(rows, whole[name])


@pytest.mark.parametrize(
    ("obs", "data", "message"),
    [
        ("4", "[1, 2, 3]", "shape (3,), but the model takes (4,), or (N, 4)"),
        ("3", "rows.npy", "shape (6, 4), but the model takes (3,)"),
        ("4", "7", "shape (), but the model takes (4,)"),
        ("2", "[[1, 2], [3]]", "rows of equal length"),
        ("2", "[1, two]", "must be numbers"),
        ("2", "[__import__('os').getpid(), 1]", "cannot read the data"),
        ("2", "", "cannot read the data"),
        ("2", "[[1, 2], [nan, 1]]", "row 1 of obs holds nan"),
        ("2", "[1, 1e39]", "does not fit float32"),
        ("Box(0, 255, (2,), uint8)", "[1, 300]", "holds 300, which does not fit uint8"),
        ("Box(0, 255, (2,), uint8)", "[0.5, 1]", "holds 0.5, which does not fit uint8"),
        ("discrete:3", "[0, 3]", "row 1 of obs holds 3, which is not in Discrete(3)"),
        ("Dict(a=4, b=1)", "rows.npy", "no array called a, b"),
        ("Dict(a=1, b=1)", '{"a": [[1], [2]], "b": [1]}', "obs.a has 2, obs.b has 1"),
        ("4", "gone.npy", "No such file"),
    ],
)
def test_data_that_does_not_fit(cli, obs, data, message):
    assert message in cli("forward", "mlp", "--obs", obs, "--data", data, status=2).err


def test_flags_and_bounds(cli):
    assert "no effect" in cli("forward", "mlp", "--data", "1", "--batch", "2", status=2).err
    warned = cli("forward", "mlp", "--obs", "Box(0, 1, (1,))", "--data", "[[2], [1]]").err
    assert "outside Box(0.0, 1.0, (1,), float32) in 1 of 2 rows" in warned


class _Touches:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_bad_files(cli, tmp_path, monkeypatch):
    def refusal(name):
        return cli("forward", "mlp", "--obs", "4", "--data", name, status=2).err

    np.save("objects.npy", np.array([_Touches()]))
    np.savez("objects.npz", obs=np.array([_Touches()]))
    assert "never unpickled" in refusal("objects.npy") and "never" in refusal("objects.npz")
    assert not (tmp_path / "unpickled").exists()
    np.save("complex.npy", ROWS * 1j)
    assert "not real numbers" in refusal("complex.npy")
    np.save("none.npy", ROWS[:0])
    assert "no rows" in refusal("none.npy")
    torch.save(torch.tensor(ROWS), "rows.pt")
    assert "holds no arrays" in refusal("rows.pt")
    np.savez("rows.npz", obs=ROWS)
    for name in ("rows.npy", "rows.npz"):
        for length in (20, -20):
            (tmp_path / "cut").write_bytes((tmp_path / name).read_bytes()[:length])
            assert "cut short" in refusal("cut")
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**13, 4)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("obs.npy", header.getvalue())
    assert "too small for its shape" in refusal("claims.npz")
    np.savez_compressed("large.npz", obs=np.zeros((10**6, 4), np.float32))
    monkeypatch.setattr("rlzoo.memory.available", lambda: 10**7)
    assert "Save fewer rows" in refusal("large.npz")


def test_a_logs_own_names_are_read_or_named_in_an_error(cli, tmp_path):
    options = {"encoder.hiddens": [8], "core.size": 8, "core.prev_action": True}
    options |= {"core.prev_reward": True}
    rlzoo.save(lively("mlp-lstm", "3", "4", options=options), path := tmp_path / "a.safetensors")
    rng = np.random.default_rng(0)
    obs, legal = rng.normal(size=(6, 3)), rng.random((6, 4)) < 0.6
    starts, actions, rewards = np.arange(6) % 3 == 0, rng.integers(0, 4, 6), rng.normal(size=6)

    def run(status=0, **arrays):
        np.savez(tmp_path / "log.npz", obs=obs, **arrays)
        ran = cli("forward", path, "--data", tmp_path / "log.npz", "--json", status=status)
        return ran.err if status else ran.json["values"]["probs"]

    before = {"prev_action": np.roll(actions, 1), "prev_reward": np.roll(rewards, 1)}
    wanted = run(reset=starts, action_mask=legal, **before)
    assert wanted != run(action_mask=legal, **before)
    own = {"action_masks": legal, "actions": actions, "rewards": rewards}
    assert run(episode_starts=starts, **own) == wanted
    assert run(terminals=np.arange(6) == 5, timeouts=np.arange(6) == 2, **own) == wanted
    assert "episode_ends" in run(status=2, dones=starts)
    assert "action_mask" in run(status=2, masks=legal, reset=starts)
