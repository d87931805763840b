"""The params/ folder that Isaac Lab, mjlab and unitree_rl_lab write for a run, read as data."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.checkpoints.robot.settings import named_settings, plain
from rlzoo.errors import RlzooError
from rlzoo.hub import place_of
from rlzoo.spaces.training_env import RobotTask

Tasks = Iterator[tuple[str, dict[str, Any]]]

# A checkpoint lies in the run's folder, or in nn/, checkpoints/ or exported/ inside it.
_FOLDERS = ("params", "../params", ".")
_FILES = ("env.yaml", "deploy.yaml")
_LIBRARIES = ("isaaclab.", "omni.isaac.", "mjlab.")
_PERIODS = ("sim.dt", "sim.mujoco.timestep")
#: For each of the library's action classes: what it sets, and what `use_default_offset` adds.
_JOINT_ACTIONS = {
    "JointPositionAction": ("position targets", "default pose"),
    "JointVelocityAction": ("velocity targets", "default velocity"),
    "JointEffortAction": ("torques", "offset"),
}
_NOT_SHOWN = ("class_type", "debug_vis", "asset_name", "entity_name", "transmission_type")
_GAINS = (
    *("joint_names_expr", "target_names_expr", "stiffness", "damping"),
    *("effort_limit", "effort_limit_sim"),
)
_CLIPS = ("clip_actions", "params.env.clip_actions", "params.env.clip_observations")


def tasks_beside(checkpoint: Path, *, is_export: bool) -> list[RobotTask]:
    """What the config of the checkpoint's environment leaves to the robot, if there is one."""
    homes = dict.fromkeys((place_of(checkpoint).parent, checkpoint.absolute().parent))
    paths = (home / folder / name for home in homes for folder in _FOLDERS for name in _FILES)
    # Path.is_file would raise for a folder that may not be entered.
    path = next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113
    if path is None:
        return []
    source = f"params/{path.name}" if path.parent.name == "params" else path.name
    try:
        env = _mapping(read_config(path))
    except RlzooError as error:
        reason = str(error).replace(str(path), "It")
        return [RobotTask(f"Look up the action's scale and offset yourself. {reason}", {}, source)]
    if not env.keys() & {"actions", "decimation", "action_scale", "control"}:
        return []
    agent = _agent(path.with_name("agent.yaml"))
    found = [*_rate(env), *_observation(env, agent), *_actions(env), *_robot(env)]
    read = ["observations", "actions", "commands"]
    if any(_rate(env)):
        read += ["decimation", "step_dt"]
    found += named_settings({key: value for key, value in env.items() if key not in read})
    tasks = [RobotTask(task, plain(values), source) for task, values in found]
    # A rebuilt network clips by itself, but the library exports the bare one.
    clips = {key: size for key in _CLIPS if isinstance(size := _at(agent, key), int | float)}
    if is_export and (clips := {key: size for key, size in clips.items() if size}):
        task = "Clip to ± these sizes, next to the network, unless the file does."
        tasks.append(RobotTask(task, plain(clips), source.replace(path.name, "agent.yaml")))
    return tasks


def _agent(path: Path) -> dict[Any, Any]:
    try:
        return _mapping(read_config(path))
    except RlzooError:
        # Where it matters to the network, its framework asks for it.
        return {}


def _rate(env: dict[Any, Any]) -> Tasks:
    step = next(filter(None, (_at(env, key) for key in _PERIODS)), None)
    count = env.get("decimation") or _at(env, "control.decimation")
    if "step_dt" in env:
        step, count = env["step_dt"], 1
    try:
        period = float(step) * float(count)  # type: ignore[arg-type]
        values = {"rate_hz": float(f"{1 / period:.9g}"), "period_s": float(f"{period:.9g}")}
    except (TypeError, ValueError, ArithmeticError):
        return
    yield f"Call the policy at {1 / period:,.5g} Hz.", values


def _observation(env: dict[Any, Any], agent: dict[Any, Any]) -> Tasks:
    groups = _mapping(env.get("observations"))
    if any(_is_term(group) for group in groups.values()):
        # A deploy.yaml has the actor's terms alone.
        groups = {"policy": groups}
    read = _at(agent, "obs_groups.actor") or _at(agent, "obs_groups.policy")
    usual = [name for name in ("actor", "policy") if name in groups][:1]
    for name in read if isinstance(read, list) else usual or list(groups):
        group = _mapping(groups.get(str(name)))
        listed = _mapping(group.get("terms", group))
        terms = {key: _term(key, term, group) for key, term in listed.items() if _is_term(term)}
        if not terms:
            continue
        task = f"Build the observation group {name} from these terms, in this order."
        if any({"clip", "scale"} <= term.keys() for term in terms.values()):
            task += " Clip a term before you scale it."
        if any("history_length" in term for term in terms.values()):
            task += " A term's history stays together, with the oldest step first."
        yield task, terms


def _is_term(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("func", "scale", "clip"))


def _term(name: Any, term: dict[Any, Any], group: dict[Any, Any]) -> dict[str, Any]:
    function = _last_name(term.get("func"))
    own = term if group.get("history_length") is None else group
    modifiers = term.get("modifiers") if isinstance(term.get("modifiers"), list) else None
    found = {
        "function": function if function != name else None,
        "joints": _at(term, "params.asset_cfg.joint_names"),
        "modifiers": [_last_name(_at(modifier, "func")) for modifier in modifiers or ()],
        "clip": term.get("clip"),
        "scale": term.get("scale"),
        "history_length": own.get("history_length"),
    }
    return {key: value for key, value in found.items() if value}


def _actions(env: dict[Any, Any]) -> Tasks:
    terms = {name: x for name, x in _mapping(env.get("actions")).items() if isinstance(x, dict)}
    for number, (name, term) in enumerate(terms.items(), 1):
        values = {key: x for key, x in term.items() if key not in _NOT_SHOWN and x is not None}
        kind = _action_class(str(name), term)
        if kind in _JOINT_ACTIONS:
            target, default = _JOINT_ACTIONS[kind]
            offset = default if values.pop("use_default_offset", False) else "offset"
            if offset != "offset":
                # The library then ignores it.
                values.pop("offset", None)
            task = f"Set the joints' {target} to {offset} + scale × action"
            task += ", then clip them." if "clip" in values else "."
            task += _joint_order(values.pop("preserve_order", None))
        else:
            task = f"Do with the action what {kind} does, with these settings."
        if len(terms) > 1:
            task = f"For part {number} of the action's {len(terms)} ({name}): {task}"
        yield task, values


def _action_class(name: str, term: dict[Any, Any]) -> str:
    """The library's class by its short name, and anybody else's in full, since it may differ."""
    if "class_type" not in term:
        # mjlab names no class, and a deploy.yaml calls each term by its class.
        return "JointPositionAction" if name == "joint_pos" else name
    full = str(term["class_type"])
    return _last_name(full) if full.startswith(_LIBRARIES) else full


def _joint_order(is_preserved: Any) -> str:
    if is_preserved:
        return " The joints are in this order, and those of one pattern in the simulator's."
    return " The joints are in the simulator's order, which this file does not record."


def _robot(env: dict[Any, Any]) -> Tasks:
    """The default pose and the gains of each body that the actions drive."""
    terms = map(_mapping, _mapping(env.get("actions")).values())
    names = [term.get("asset_name") or term.get("entity_name") for term in terms]
    for name in dict.fromkeys(map(str, filter(None, names))) or ["robot"]:
        places = (f"scene.{name}", f"scene.entities.{name}", name, f"{name}_cfg")
        robot = next(filter(None, (_mapping(_at(env, place)) for place in places)), env)
        pose = _at(robot, "init_state.joint_pos") or _at(robot, "init_state.default_joint_angles")
        if isinstance(pose, dict):
            whose = "the" if name == "robot" else f"{name}'s"
            patterns = "The names are regular expressions, and any other joint is at 0."
            yield f"Take this as {whose} default pose. {patterns}", pose
        actuators = robot.get("actuators") or _at(robot, "articulation.actuators")
        if isinstance(actuators, list):
            actuators = {f"actuator {n}": actuator for n, actuator in enumerate(actuators)}
        gains = {
            group: {key: own[key] for key in _GAINS if _mapping(own).get(key) is not None}
            for group, own in _mapping(actuators).items()
        }
        if any(gains.values()):
            yield "Drive the joints with these gains and limits.", gains


def _at(config: Any, keys: str) -> Any:
    for key in keys.split("."):
        config = _mapping(config).get(key)
    return config


def _mapping(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _last_name(reference: Any) -> str:
    return str(reference or "").replace(":", ".").rpartition(".")[2]
