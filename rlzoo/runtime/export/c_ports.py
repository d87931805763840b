"""What a user of an exported C file sees: its names, its state, and its header."""

import re
import textwrap
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlzoo.compiler.c_text import c_type, quoted
from rlzoo.errors import RlzooError, shorten
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.step import RESET
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Array, Arrays

RUNNING, WORK = "running", "work_"
_USUAL_OUTPUTS = ("logits", "probs", "q", "mean", "log_std", "std", "value", "features")
_MEANINGS = {
    "prev_action": "the action taken at the step before; ignored after a reset",
    "prev_reward": "the reward that came with this observation; ignored after a reset",
    "target_return": "the return to aim for in this episode; the rewards count it down",
    "mask": "true for each choice that is allowed",
    "noise": "unit normal noise",
}
_SELF_TEST = (
    "Returns 0 if the policy works here, 1 if its constants are damaged, and 2 if a few recorded "
    "steps give other results. It has a state of its own, in static memory."
)


@dataclass(frozen=True)
class CPort:
    name: str
    identifier: str
    #: A value without the batch axis.
    example: Array
    meaning: str

    @property
    def type(self) -> str:
        return c_type(self.example.dtype)


class Interface:
    def __init__(self, header: Path, step: FileStep, feeds: Arrays, results: Arrays) -> None:
        self.header_name, self.has_self_test = header.name, step.options.self_test
        name = _identifier(header.stem)
        self.name = name if name[:1].isalpha() else f"policy_{name}".rstrip("_")
        self._model = model = step.model
        self._taken = {"state", RUNNING}
        self._known = {*step.ports, *_USUAL_OUTPUTS}
        spaces = {f.key("obs"): f for f in model.obs_leaves}
        spaces |= {f.key("action"): f for f in model.layout.joint_leaves()}
        meanings = {name: shorten(describe(leaf.space), 200) for name, leaf in spaces.items()}
        meanings |= {n: _MEANINGS[p.role] for n, p in step.ports.items() if p.role in _MEANINGS}

        def ports(arrays: Arrays, names: list[str]) -> list[CPort]:
            return [self._port(n, arrays[n][0, ...], meanings.get(n, "")) for n in names]

        given = step.given_inputs()
        after = [pair.after for pair in step.state]
        self.inputs = ports(feeds, given)
        self.outputs = ports(results, [name for name in results if name not in after])
        self.memory = ports(feeds, [pair.before for pair in step.state])
        self.resets = RESET in step.ports

    def _port(self, name: str, example: Array, meaning: str) -> CPort:
        if example.dtype == np.float16:
            raise RlzooError(f"{name} is float16, which C99 lacks. Make that space float32.")
        # A name of the user's own could be a keyword, or hide something that the file uses.
        known = name in self._known or name.startswith("action")
        identifier = base = _identifier(name if known else f"out {name}")
        number = 1
        while identifier in self._taken:
            identifier = f"{base}_{(number := number + 1)}"
        self._taken.add(identifier)
        return CPort(name, identifier, example, meaning)

    def state(self, work: dict[np.dtype[Any], int]) -> np.dtype[Any]:
        """The struct, with the widest members first so that none is padded."""
        members = [(port.identifier, port.example.dtype, port.example.size) for port in self.memory]
        members += [(WORK + dtype.name, dtype, count) for dtype, count in work.items()]
        members.sort(key=lambda member: -member[1].itemsize)
        fields = [(name, dtype, (max(count, 1),)) for name, dtype, count in members]
        return np.dtype([*fields, (RUNNING, bool)], align=True)

    @property
    def reset_signature(self) -> str:
        return f"void {self.name}_reset({self.name}_state *state)"

    @property
    def step_signature(self) -> str:
        parameters = [f"{self.name}_state *state"]
        parameters += [f"const {port.type} *{port.identifier}" for port in self.inputs]
        parameters += [f"{port.type} *{port.identifier}" for port in self.outputs]
        return f"void {self.name}_step({', '.join(parameters)})"

    @property
    def self_test_signature(self) -> str:
        return f"int {self.name}_self_test(void)"

    @property
    def functions(self) -> list[str]:
        verbs = ["reset", "step", "self_test"] if self.has_self_test else ["reset", "step"]
        return [f"{self.name}_{verb}" for verb in verbs]

    def header(self, state: np.dtype[Any], flash: int, unchecked: str | None) -> str:
        upper, ports = self.name.upper(), [*self.inputs, *self.outputs]
        about = [
            f"The deterministic policy {quoted(self._model.name)}, exported by rlzoo.",
            "C99 that needs only libm. Scaling, memory, masks and bounds are inside.",
            f"Flash: {flash:,} bytes of constants, and the code.",
            f"RAM: {state.itemsize:,} bytes for each state, and the stack.",
            f"NOT CHECKED against the model: {quoted(unchecked)}." if unchecked else "",
        ]
        members = [
            f"    {c_type(state[n].base)} {n}{''.join(f'[{k}]' for k in state[n].shape)};"
            for n in state.names or ()
        ]
        stepping = ["One step for one environment. Arrays are row-major, and must hold no NaN."]
        for side, group in (("in", self.inputs), ("out", self.outputs)):
            for port in group:
                known_as = "" if port.identifier == port.name else f" ({quoted(port.name)})"
                shape = "".join(f"[{length}]" for length in port.example.shape) or "[1]"
                meaning = quoted(port.meaning)[1:-1]
                stepping.append(
                    f"{side}: {port.identifier}{known_as}, {port.type}{shape}: {meaning}"
                )
        # Ports may differ only in letter case, so theirs is kept.
        sizes = [f"#define {upper}_{self._macro(p, ports)}_SIZE {p.example.size}" for p in ports]
        parts = [
            _comment(*about),
            f"#ifndef RLZOO_{upper}_H\n#define RLZOO_{upper}_H",
            "#include <stdbool.h>\n#include <stdint.h>",
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "\n".join([_comment("The number of values behind each pointer."), *sizes]),
            "\n".join(
                [
                    _comment(
                        "One environment's memory, if any, and the room that a step works in."
                    ),
                    *("typedef struct {", *members, f"}} {self.name}_state;"),
                ]
            ),
            f"{_comment('Call this before the first step of each episode.')}\n"
            f"{self.reset_signature};",
            f"{_comment(*stepping)}\n{self.step_signature};",
        ]
        if self.has_self_test:
            parts.append(f"{_comment(_SELF_TEST)}\n{self.self_test_signature};")
        return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif\n"])

    @staticmethod
    def _macro(port: CPort, ports: list[CPort]) -> str:
        alike = [other for other in ports if other.identifier.upper() == port.identifier.upper()]
        return port.identifier.upper() if len(alike) == 1 else port.identifier


def _identifier(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", letters))


def _comment(*paragraphs: str) -> str:
    lines = [line for p in paragraphs for line in textwrap.wrap(p, 94, subsequent_indent="    ")]
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "\n".join(["/*", *(f" * {line}" for line in lines), " */"])
