"""A bare ONNX Runtime session on the exported policy, as one would deploy it.

It takes the mode and checks nothing, so it does less than the Actor that it is compared with.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import rlzoo

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        path = rlzoo.export(model, Path(folder, "policy.onnx")).path
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def act(session, model, batch):
    """One step, which hands the state on to the next."""
    given = {name: x[:, 0].numpy() for name, x in model.example_inputs(batch, 1).items()}
    feeds = {}
    for port in session.get_inputs():
        dtype = DTYPES.get(port.type, port.type.removeprefix("tensor(").rstrip(")"))
        blank = np.full((batch, *port.shape[1:]), port.name == "action_mask", dtype)
        feeds[port.name] = given.get(port.name, blank)
    state = [name for name in feeds if name.startswith("state.")]
    wanted = [f"next_{name}" for name in state]
    wanted += [port.name for port in session.get_outputs() if port.name not in wanted]
    if not state:
        return lambda: session.run(wanted, feeds)
    return lambda: feeds.update(zip(state, session.run(wanted, feeds), strict=False))
