"""The C that repeats recorded steps, for a file's self-test and for the emulated board."""

import zlib
from importlib import resources

import numpy as np

from rlzoo.compiler.c_text import as_numbers, block, c_type, function, literal, quoted
from rlzoo.runtime.export.c_ports import Interface
from rlzoo.runtime.export.c_recording import Recording
from rlzoo.runtime.export.c_source import CSource


def self_test(interface: Interface, source: CSource, recording: Recording) -> str:
    """What to append to the file. A few steps cannot show every weight, so those get a checksum."""
    # C does not say which bits a NaN has.
    summed = {name: x for name, x in source.constants.items() if not np.isnan(x).any()}
    lines, crc = [f"static {interface.name}_state state;"], 0
    parts = [recorded_steps(interface, source, recording)]
    if summed:
        parts.append(_piece("checksum.h"))
        lines.append("uint32_t crc = 0;")
        for name, array in summed.items():
            lines.append(f"crc = checksum(crc, {name}, {array.nbytes}, {array.itemsize});")
            crc = zlib.crc32(array.astype(array.dtype.newbyteorder("<")).tobytes(), crc)
        lines.append(f"if (crc != {crc:#010x}u) return 1;")
    lines.append("return first_mismatch(&state) ? 2 : 0;")
    return "\n" + "\n\n".join([*parts, function(interface.self_test_signature, lines)]) + "\n"


def recorded_steps(
    interface: Interface, source: CSource, recording: Recording, step_call: str = "{};"
) -> str:
    """`first_mismatch(state)`, which gives 0 or the number of a step, and what that needs.

    `step_call` is the statement around the call of the step.
    """
    values = recording.values
    arrays = {name: f"recorded{number}" for number, name in enumerate(values)}
    outputs = {port.name: f"result{number}" for number, port in enumerate(interface.outputs)}
    steps = len(recording.starts)

    def row(name: str) -> str:
        return f"{arrays[name]} + {values[name][0].size} * step"

    def comparison(name: str, got: str, wanted: str, failure: str) -> str:
        dtype, size = values[name].dtype, values[name][0].size
        differs = f"memcmp({got}, {wanted}, {size * dtype.itemsize})"
        if dtype.kind == "f":
            allowed = literal(recording.allowed(name), np.dtype(np.float32))
            differs = f"!are_near_{c_type(dtype)}({got}, {wanted}, {size}, {allowed})"
        return f"if ({differs}) return {failure};"

    arguments = ["state", *(row(port.name) for port in interface.inputs), *outputs.values()]
    results = outputs | {name: view.pointer for name, view in source.deciding.items()}
    each_step = [
        f"if (recorded_starts[step]) {interface.name}_reset(state);",
        step_call.format(f"{interface.name}_step({', '.join(arguments)})"),
        *(comparison(name, got, row(name), "step + 1") for name, got in results.items()),
    ]
    lines = [f"static {p.type} {outputs[p.name]}[{p.example.size}];" for p in interface.outputs]
    lines += block(f"for (int step = 0; step < {steps}; ++step)", each_step)
    lines += [
        comparison(port.name, f"state->{port.identifier}", arrays[port.name], str(steps))
        for port in interface.memory
    ]
    compared = [*results, *(port.name for port in interface.memory)]
    floats = {c_type(values[name].dtype) for name in compared if values[name].dtype.kind == "f"}
    signature = f"static int first_mismatch({interface.name}_state *state)"
    parts = [
        as_numbers("recorded_starts", recording.starts),
        *(f"/* {quoted(name)} */\n{as_numbers(arrays[name], values[name])}" for name in values),
        *(_piece("are_near.h").replace("ELEMENT", kind) for kind in sorted(floats)),
        function(signature, [*lines, "return 0;"]),
    ]
    return "\n\n".join(parts)


def _piece(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8").strip()
