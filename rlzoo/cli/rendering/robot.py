"""What `inspect` and `export` print of the work that is left to a robot's code."""

import itertools
from collections.abc import Sequence
from typing import Any

from rlzoo.cli.output import Column, Output
from rlzoo.spaces.training_env import RobotTask

_MOST_VALUES, _LONGEST_VALUE = 200, 2000


def show_robot_tasks(out: Output, tasks: Sequence[RobotTask]) -> None:
    for source, own in itertools.groupby(tasks, lambda task: task.source):
        out.heading(f"The robot's code must still do this (from {source})")
        for task in own:
            out.paragraph(task.task, "- ")
            _show_values(out, task.values)


def _show_values(out: Output, values: dict[str, Any]) -> None:
    names = values.get("joint_names")
    joints = len(names) if isinstance(names, list) and len(names) <= _MOST_VALUES else 0
    by_joint = {key: x for key, x in values.items() if _is_list_of(x, joints)}
    if joints > 1 and len(by_joint) > 1:
        keys = [key for key in by_joint if key != "joint_names"]
        headers = [Column(key.removeprefix("joint_"), right=True) for key in keys]
        rows = [
            [f"    {_text(name)}", *(_text(by_joint[key][row]) for key in keys)]
            for row, name in enumerate(by_joint["joint_names"])
        ]
        out.table([Column("    joint"), *headers], rows)
        values = {key: value for key, value in values.items() if key not in by_joint}
    for name, value in itertools.islice(values.items(), _MOST_VALUES):
        text = _text(value, nested=False)
        if len(text) > _LONGEST_VALUE:
            text = f"{text[:_LONGEST_VALUE]} ... (--json has all)"
        if len(name) + len(text) < 74:
            out.line(f"    {name}: {text}" if text else f"    {name}")
        else:
            out.line(f"    {name}:")
            out.paragraph(text, " " * 6)
    if len(values) > _MOST_VALUES:
        out.line(f"    {len(values) - _MOST_VALUES:,} more; --json has all.")


def _is_list_of(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count


def _text(value: Any, nested: bool = True) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{key} {_text(item)}" for key, item in value.items())
        return f"{{{text}}}" if nested else text
    if isinstance(value, list):
        if len(value) > 2 and all(item == value[0] for item in value):
            return f"{_text(value[0])} for all {len(value):,}"
        text = ", ".join(map(_text, value))
        return f"[{text}]" if nested else text
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.7g}" if isinstance(value, float) else str(value)
