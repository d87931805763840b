"""Which network a student is, and its largest version within a limit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlzoo.analysis.fit.search import Search
from rlzoo.analysis.fit.template import Template
from rlzoo.analysis.fit.widths import attempt, find_widths
from rlzoo.bench.latency import measure_latency
from rlzoo.catalog.options.inputs import InputOptions, SetOptions, TokenOptions
from rlzoo.catalog.registry import Catalog
from rlzoo.compression.flash import constant_bytes, flash_of
from rlzoo.compression.goal import SizeLimit
from rlzoo.compression.labels import ACTION, per_entry
from rlzoo.compression.learner import product_weights, round_to_int8
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, acting_leaves, with_role
from rlzoo.data.stream import is_recurrent
from rlzoo.errors import RlzooError
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.spaces.images import is_image
from rlzoo.spaces.padding import marked
from rlzoo.spaces.ragged import KeyPath
from rlzoo.spaces.training_env import TrainingEnv, TrainingRun
from rlzoo.torch_tools.sizes import count_parameters, count_values
from rlzoo.torch_tools.tensors import Inputs

# A student may always have this many parameters, however few its teacher has.
_ALWAYS_ALLOWED = 20_000
# A compiler places a few constants differently for other values.
_FLASH_SLACK = 16
# The options that say how text, sets and grids of codes are read.
_READING = {*SetOptions.model_fields, *TokenOptions.model_fields} - {*InputOptions.model_fields}


def acting_parameters(model: Model) -> int:
    return sum(map(count_values, model.for_inference().counted_parameters().values()))


def sees_images(model: Model) -> bool:
    return any(map(is_image, acting_leaves(model.input_ports)))


def student_template(
    teacher: Model, catalog: Catalog, name: str | None, options: Mapping[str, Any]
) -> Template:
    """The model of this name, or by default one of the teacher's kind, on the teacher's spaces."""
    usual = _carried_over(teacher)
    if name is None:
        name, shape = _of_the_same_kind(teacher)
        usual |= shape
    template = Template(catalog.get(name), teacher.obs_space, _actions(teacher), options, True)
    plan = template.plan({})
    if not plan.runs_user_code:
        # As an inherited layer, an option that does not apply to these spaces is no error.
        in_effect = replace(plan, inherited=[*plan.inherited, usual]).outline().options
        applied = {key: value for key, value in usual.items() if key in in_effect}
        template = replace(template, options=applied | dict(options))
    student = template.plan({}).build(0)
    student.require_policy()
    if student.chunk_length or student.implicit or student.layout.agents != teacher.layout.agents:
        raise RlzooError(
            f"{name} cannot be the student: it must give one action in one pass, for as many "
            "agents as the teacher does."
        )
    required = (port.name for port in student.input_ports.values() if port.required)
    known = {*teacher.input_ports, "prev_reward"}
    if extra := [name for name in required if name not in known]:
        raise RlzooError(
            f"the student {name} reads {', '.join(extra)}, which the teacher does not."
        )
    return template


def _of_the_same_kind(teacher: Model) -> tuple[str, dict[str, Any]]:
    options: dict[str, Any] = {"encoder.activation": "relu", "head.log_std": "free"}
    if not teacher.layout.logits:
        # Clipping reaches a bound, which tanh only nears, and it needs no libm.
        bounded = all(box.finite for box in teacher.layout.boxes)
        head = {"kind": "deterministic", "mean_activation": "none", "rescale": bounded}
        options |= {f"head.{key}": value for key, value in head.items()}
    if is_recurrent(teacher):
        fed_back = {port.role for port in with_role(teacher.input_ports, *FEEDBACK)}
        options |= {"core.kind": "lstm", "core.size": 32}
        options |= {f"core.{role}": True for role in sorted(fed_back)}
    dense = {"encoder.hiddens": [32] if is_recurrent(teacher) else [64, 64]}
    if teacher.layout.agents:
        plain = {"input_norm": False, "encoder.norm": False, "core.norm": False}
        team = {"agent_index": True, "last_action": "core.prev_action" in options}
        return "mappo", {
            "core.kind": "none",
            "critic.kind": "none",
        } | options | dense | plain | team
    if sees_images(teacher):
        return "nature-cnn", options | {"encoder.width": 0.25, "encoder.hiddens": [64]}
    return "mlp", options | dense


def _carried_over(teacher: Model) -> dict[str, Any]:
    """The options with which a student reads what the teacher reads, and masks as it does."""
    leaves = [leaf for leaf in acting_leaves(teacher.input_ports) if not leaf.is_mask]
    kept = {"either_layout", "encoder.layout", *(f"encoder.{key}" for key in _READING)}
    options = {key: value for key, value in teacher.options.items() if key in kept and value}
    vectors = [leaf.name or "obs" for leaf in leaves if leaf.continuous and not is_image(leaf)]
    if vectors:
        options["encoder.normalize"] = vectors if sees_images(teacher) else True
        # The clip bounds an entry that is rarely anything but zero.
        options |= {"encoder.normalize_clip": 10.0, "encoder.normalize_eps": 1e-16}
    if teacher.unread or len(acting_leaves(teacher.input_ports)) < len(teacher.obs_leaves):
        options["actor_reads"] = [leaf.name for leaf in leaves]
    if not teacher.mask_leaves:
        if teacher.always_masks:
            options["mask"] = "input"
        elif any(leaf.is_mask for leaf in teacher.obs_leaves):
            options["mask"] = False
    return options


def _actions(teacher: Model) -> Space[Any]:
    """The teacher's action space, within any closer limits that its own code clips to."""
    like = torch.zeros(())
    boxes = {box.leaf.path: box for box in teacher.layout.boxes}

    def narrowed(space: Any, path: KeyPath) -> Any:
        if path not in boxes:
            return space
        low, high = (x.on(like).numpy() for x in (boxes[path].low, boxes[path].high))
        low, high = np.maximum(low, space.low), np.minimum(high, space.high)
        return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)

    return marked(teacher.act_space, narrowed)


class Students:
    """The versions of one template, from the narrowest up."""

    def __init__(self, teacher: Model, template: Template, dtype: str, seed: int) -> None:
        self.template, self._dtype, self._seed = template, dtype, seed
        self._usual = template.plan({}).build(seed)
        self._widths = find_widths(template, self._usual, ())
        self._observed: Inputs = self._usual.example_inputs(16, 1)
        # What is left to the code around the teacher is left to that around the student.
        taught = teacher.training_env
        self._training_env = TrainingEnv(
            presses_fire=taught.presses_fire,
            run=TrainingRun(robot=taught.run.robot),
            stacking=taught.stacking,
        )
        #: A larger student would be slow to train, and no longer small.
        self.most_parameters = max(acting_parameters(teacher), _ALWAYS_ALLOWED)

    def fit_to(self, labelled: Inputs) -> None:
        """Give later students the statistics and the size of actions that these steps show."""
        self._observed, layout = labelled, self._usual.layout
        if self.template.options.get("head.mean_activation") != "none":
            return
        actions = labelled[ACTION]
        if layout.units == "rescaled":
            actions = (actions - per_entry(layout, "centre")) / per_entry(layout, "radius")
        size = float(f"{float(actions.square().mean().sqrt()):.1g}") or 1.0
        options = {"head.mean_scale": size, **self.template.options}
        self.template = replace(self.template, options=options)

    def build(self, changed: Mapping[str, Any]) -> Model:
        """An untrained student, ready to be exported."""
        student = self.template.plan(changed).build(self._seed).eval().requires_grad_(False)
        ports = student.input_ports
        student.update_statistics({n: x for n, x in self._observed.items() if n in ports})
        for layer in student.modules():
            if isinstance(layer, Standardize):
                # An entry that has not moved yet may move later.
                layer.var[layer.var <= (1e-6 * layer.mean).square()] = 1.0
        if self._dtype == "int8":
            round_to_int8(product_weights(student))
        student.loaded, student.training_env = True, self._training_env
        return student

    @cached_property
    def smallest(self) -> dict[str, Any]:
        """The options of the narrowest version that can be built."""
        search = self._search(count_parameters, 1)
        return min(search.trials, key=lambda trial: trial.cost).options

    def cost(self, student: Model, limit: SizeLimit) -> float:
        if limit.figure == "params":
            return count_parameters(student)
        if limit.figure == "latency_s":
            return measure_latency(student).seconds
        return flash_of(student, self._dtype).total + _FLASH_SLACK

    def require_possible(self, limit: SizeLimit) -> None:
        if (least := self.cost(self.build(self.smallest), limit)) > limit.most:
            raise RlzooError(
                f"no student is within {limit.text(limit.most)}. The smallest "
                f"{self.template.entry.name} for these spaces takes {limit.text(least)}."
            )

    def require_within(self, student: Model, limit: SizeLimit) -> None:
        """The last word on flash belongs to the trained weights."""
        if (size := flash_of(student, self._dtype).total) > limit.most:
            raise RlzooError(
                f"the trained student takes {limit.text(size)}, more than it did untrained, and "
                f"is over the limit. Nothing was written. Ask for {size - limit.most:.0f} fewer."
            )

    def largest(self, limit: SizeLimit | None, parameters: float) -> dict[str, Any]:
        """The options of the widest version within the limit and so many parameters."""
        parameters = min(parameters, self.most_parameters)
        options = self._within(count_parameters, parameters)
        if limit is None or options == self.smallest:
            return options
        if limit.figure == "params":
            return self._within(count_parameters, min(parameters, limit.most))
        if limit.figure == "latency_s":
            return self._quick_enough(options, limit)
        return self._small_enough(options, limit)

    def _small_enough(self, options: dict[str, Any], limit: SizeLimit) -> dict[str, Any]:
        """Only a build shows the size of the code, which changes little with the widths."""
        constants = partial(constant_bytes, dtype=self._dtype)
        if constants(self.build(options)) > limit.most:
            options = self._within(constants, limit.most)
        while options != self.smallest:
            student = self.build(options)
            if (excess := self.cost(student, limit) - limit.most) <= 0:
                break
            options = self._within(constants, constants(student) - excess)
        return options

    def _quick_enough(self, widest: dict[str, Any], limit: SizeLimit) -> dict[str, Any]:
        if self.cost(self.build(widest), limit) <= limit.most:
            return widest
        search = Search(
            self._widths, lambda x: self.cost(self.build(x), limit), limit.most, noisy=True
        )
        search.narrow_down()
        return best.options if (best := search.best()) else self.smallest

    def _within(self, cost: Callable[[Model], float], most: float) -> dict[str, Any]:
        search = self._search(cost, most)
        search.top_up()
        return best.options if (best := search.best()) else self.smallest

    def _search(self, cost: Callable[[Model], float], most: float) -> Search:
        def cost_of(options: dict[str, Any]) -> float | None:
            version = attempt(self.template, self._usual, options)
            return None if isinstance(version, RlzooError) else cost(version)

        search = Search(self._widths, cost_of, most)
        search.narrow_down()
        return search
