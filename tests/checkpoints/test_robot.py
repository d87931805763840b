"""inspect and export tell what a run's files leave to the robot's code, with the values."""

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import rlzoo

AGENT = "clip_actions: 3.0\npolicy: {actor_hidden_dims: [8], activation: elu}\n"
ISAAC_LAB = """
sim: {dt: 0.005}
decimation: 4
scene:
  robot:
    init_state:
      pos: !!python/tuple [0.0, 0.0, 0.4]
      joint_pos: {.*_hip: 0.125, .*_knee: -1.375}
    actuators:
      legs: {joint_names_expr: [.*], stiffness: 25.0, damping: 0.5, friction: 0.7}
observations:
  policy:
    history_length: 2
    joint_vel:
      func: isaaclab.envs.mdp.observations:joint_vel_rel
      params: {asset_cfg: {joint_ids: !!python/object/apply:builtins.slice [null, null, null]}}
      clip: !!python/tuple [-.inf, 100.0]
      scale: 0.05
      history_length: 0
    height_scan: null
    base_height: {func: "isaaclab.envs.mdp.observations:base_height", scale: null}
  critic:
    secret: {func: "isaaclab.envs.mdp.observations:base_lin_vel"}
actions:
  legs:
    class_type: isaaclab.envs.mdp.actions.joint_actions:JointPositionAction
    asset_name: robot
    joint_names: [left_hip, left_knee]
    scale: 0.25
    offset: 9.0
    preserve_order: true
    use_default_offset: true
rewards: {action_rate: {weight: -0.01}}
"""
MJLAB = """
sim: {mujoco: {timestep: 0.002}}
decimation: 5
scene:
  entities:
    dog:
      init_state: {joint_pos: {.*_knee: -1.375}}
      articulation: {actuators: [{target_names_expr: [.*], stiffness: 25.0}]}
observations:
  actor:
    terms:
      joint_pos: {func: !!python/name:mjlab.envs.mdp.observations.joint_pos_rel ''}
actions:
  joint_pos: {entity_name: dog, scale: {.*_knee: 0.25}, use_default_offset: true}
"""
DIRECT = """
sim: {dt: 0.005}
decimation: 2
action_scale: 0.25
action_space: 2
action_rate_reward_scale: -0.01
robot_cfg: {init_state: {joint_pos: {.*_knee: -1.375}}}
"""
DEPLOY = """
step_dt: 0.01
default_joint_pos: [0.125, -1.375]
actions: {JointPositionAction: {scale: [0.25, 0.25], offset: [0.125, -1.375]}}
observations: {joint_vel_rel: {scale: [0.05, 0.05], history_length: 3}}
"""


@pytest.fixture
def run(tmp_path):
    def write(env, name="env.yaml", agent=AGENT):
        folder = tmp_path / "run"
        (folder / "params").mkdir(parents=True, exist_ok=True)
        (folder / "params" / name).write_text(env)
        (folder / "params" / "agent.yaml").write_text(agent)
        actor = nn.Sequential(nn.Linear(6, 8), nn.ELU(), nn.Linear(8, 2))
        weights = actor.state_dict(prefix="actor.") | {"std": torch.ones(2)}
        torch.save({"model_state_dict": weights, "iter": 3, "infos": None}, folder / "model_3.pt")
        return folder / "model_3.pt"

    return write


def onnx_file(path, **metadata):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "w"], ["actions"])],
        "policy",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, 6])],
        [helper.make_tensor_value_info("actions", TensorProto.FLOAT, [1, 2])],
        [onnx.numpy_helper.from_array(torch.randn(6, 2).numpy(), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def tasks(path):
    return rlzoo.load(path).training_env.run.robot


def test_an_isaac_lab_run(cli, run):
    path = run(ISAAC_LAB)
    rate, observed, action, pose, gains = cli("inspect", path, "--json").json["robot"]
    assert rate["values"] == {"rate_hz": 50, "period_s": 0.02}
    joint_vel = {"function": "joint_vel_rel", "clip": ["-inf", 100], "scale": 0.05}
    assert list(observed["values"].items()) == [
        ("joint_vel", joint_vel | {"history_length": 2}),
        ("base_height", {"history_length": 2}),
    ]
    assert "default pose + scale × action" in action["task"] and "in this order" in action["task"]
    assert action["values"] == {"joint_names": ["left_hip", "left_knee"], "scale": 0.25}
    assert pose["values"] == {".*_hip": 0.125, ".*_knee": -1.375}
    assert gains["values"] == {
        "legs": {"joint_names_expr": [".*"], "stiffness": 25, "damping": 0.5}
    }
    shown = cli("inspect", path).out.partition("The robot's code")[2].partition("Notes")[0]
    assert {"    scale: 0.25", "    .*_knee: -1.375"} <= set(shown.splitlines())
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("env", "name"), [(MJLAB, "env.yaml"), (DIRECT, "env.yaml"), (DEPLOY, "deploy.yaml")]
)
def test_other_layouts(run, env, name):
    found = tasks(run(env, name))
    assert found[0].values["rate_hz"] == 100 and found[0].source == f"params/{name}"
    assert "0.25" in str(found) and "-1.375" in str(found) and "-0.01" not in str(found)


def test_a_formula_is_given_only_where_the_file_settles_it(run):
    def action(old, new):
        return tasks(run(ISAAC_LAB.replace(old, new)))[2]

    own = action("isaaclab.envs.mdp.actions.joint_actions", "mine")
    assert "mine:JointPositionAction" in own.task and "×" not in own.task
    fixed = action("use_default_offset: true", "use_default_offset: false")
    assert "to offset + scale" in fixed.task and fixed.values["offset"] == 9
    assert "does not record" in action("preserve_order: true", "preserve_order: false").task


@pytest.mark.parametrize(
    "suffix", [".safetensors", pytest.param(".onnx", marks=pytest.mark.exhaustive)]
)
def test_an_export_tells_and_keeps_them(cli, run, tmp_path, suffix):
    path, out = run(ISAAC_LAB), tmp_path / f"policy{suffix}"
    wanted = cli("inspect", path, "--json").json["robot"]
    assert cli("export", path, "-o", out, "--json").json["robot"] == wanted
    assert cli("inspect", out, "--json").json["robot"] == wanted
    assert ".*_knee: -1.375" in cli("export", path, "-o", out, "--force").out


def test_onnx_metadata(cli, tmp_path):
    path = onnx_file(
        tmp_path / "policy.onnx",
        run_path="team/run7",
        joint_names="left_hip,left_knee",
        default_joint_pos="0.125,-1.375",
        joint_stiffness="[40.0, 99.5]",
        action_scale="0.25",
        observation_names="joint_pos,actions",
    )
    observed, driven = cli("inspect", path, "--json").json["robot"]
    assert observed["values"] == {"observation_names": ["joint_pos", "actions"]}
    assert driven["values"]["default_joint_pos"] == [0.125, -1.375]
    lines = [line.split() for line in cli("inspect", path).out.splitlines()]
    assert ["left_knee", "-1.375", "99.5"] in lines and ["action_scale:", "0.25"] in lines


def test_only_the_librarys_own_export_lacks_the_clip(cli, run):
    path = run(ISAAC_LAB)
    assert "clip_actions" not in str(tasks(path))
    exported = onnx_file(path.parent / "exported" / "policy.onnx")
    assert cli("inspect", exported, "--json").json["robot"][-1]["values"] == {"clip_actions": 3}


def test_they_are_shown_while_a_question_is_open(cli, run):
    shown = cli("inspect", run(ISAAC_LAB, agent="seed: 1"), "--json").json
    assert shown["questions"] and len(shown["robot"]) == 5


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ("actions: [1, 2\n", "It is damaged"),
        ("name: my-conda-env\ndependencies: [numpy]\n", ""),
        ("actions: 3\nobservations: [1]\nscene: {robot: 2}\nsim: {dt: x}\ndecimation: 4", "Apply"),
    ],
)
def test_an_odd_file_does_not_stop_the_policy(run, env, says):
    found = " ".join(task.task for task in tasks(run(env)))
    assert says in found and bool(found) == bool(says)
