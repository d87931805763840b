"""ONNX files that are split, cut, damaged or hostile."""

import pickle
import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import rlzoo
from rlzoo import errors, limits
from tests.onnx_model.graphs import Remembering, acted, exported, normal, parsed, small, written

PLAIN = "g (float[1, 4] obs) => (float[1, 2] actions) { actions = MatMul(obs, w) }"


def refused(path, match):
    with pytest.raises(rlzoo.RlzooError, match=match):
        rlzoo.load(path)


def split(folder, location, **entries):
    """A file whose one weight is said to lie at `location`."""
    model = parsed(PLAIN, w=normal(4, 2))
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "policy.onnx").write_bytes(model.SerializeToString())
    return folder / "policy.onnx"


def test_external_data_is_read_only_from_the_files_folder(tmp_path):
    folder, data = tmp_path / "run", normal(4, 2).tobytes()
    (folder / "weights").mkdir(parents=True)
    for file in (tmp_path / "outside", folder / "policy.onnx.data", folder / "weights" / "w"):
        file.write_bytes(data)
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    for location in ("policy.onnx.data", "weights/w", "weights\\w"):
        got = acted(split(folder, location), np.eye(4, dtype=np.float32))
        np.testing.assert_allclose(got, normal(4, 2))
    inside = folder / "policy.onnx.data"
    for location in ("../outside", "..\\outside", inside, "link", "up/outside", "C:w", ""):
        refused(split(folder, location), "outside its folder")
    refused(split(folder, "gone.data"), "gone.data, which is missing")
    refused(split(folder, "weights"), "not a regular file")
    refused(split(folder, inside.name, offset=8, length=32), "cut short")
    refused(split(folder, inside.name, length=16), "damaged")


def test_external_data_of_a_node_in_a_branch_is_held_to_the_folder_too(tmp_path):
    model = onnx.load(split(tmp_path, "../outside"), load_external_data=False)
    node = helper.make_node("Constant", [], ["inner"], value=model.graph.initializer.pop())
    branch = helper.make_graph([node], "branch", [], [onnx.ValueInfoProto(name="inner")])
    model.graph.node.append(helper.make_node("If", ["obs"], ["w"], then_branch=branch))
    (tmp_path / "policy.onnx").write_bytes(model.SerializeToString())
    refused(tmp_path / "policy.onnx", "outside its folder")


def with_functions(levels, calls):
    header = '<domain: "mine", opset_import: ["" : 17, "mine" : 1]>'
    text = (
        "g (float[1, 4] obs) => (float[1, 2] actions) { a = mine.F0(obs) actions = MatMul(a, w) }"
    )
    for level in range(levels):
        steps = " ".join(f"x{i + 1} = mine.F{level + 1}(x{i})" for i in range(calls))
        text += f" {header} F{level} (x0) => (x{calls}) {{ {steps} }}"
    return f"{text} {header} F{levels} (x) => (y) {{ y = Relu(x) }}"


def test_functions_are_written_out_within_limits(tmp_path):
    path = written(tmp_path, with_functions(2, 2), w=normal(4, 2))
    wanted = normal(3, 4).clip(0) @ normal(4, 2)
    np.testing.assert_allclose(acted(path, normal(3, 4)), wanted, atol=1e-6)
    refused(written(tmp_path, with_functions(25, 2), w=normal(4, 2)), "number of operations")
    refused(written(tmp_path, with_functions(99, 1), w=normal(4, 2)), "nesting of its functions")
    text = with_functions(2, 1).replace("Relu", "mine.F0")
    refused(written(tmp_path, text, w=normal(4, 2)), "calls itself")


def test_oversized_nested_and_endless_graphs_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "policy.onnx"
    model = parsed(PLAIN, w=normal(4, 2))
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    path.write_bytes(model.SerializeToString())
    refused(path, "claims more values")

    def field(tag, content):
        size = len(content)
        return bytes([tag, size & 127 | 128, size >> 7]) + content

    graph = b""
    for _ in range(500):
        # A graph's node, that node's attribute, and that attribute's graph.
        graph = field(0x0A, field(0x2A, field(0x32, graph)))
    path.write_bytes(b"\x08\x09" + field(0x3A, graph))
    refused(path, "damaged")

    body = "a = ConstantOfShape(size)  b = ReduceSum<keepdims = 0>(a)  actions = Add(obs, b)"
    text = f"g (float[1, 4] obs) => (float[1, 4] actions) {{ {body} }}"
    refused(written(tmp_path, text, size=[2**20, 2**20]), "memory")
    refused(written(tmp_path, PLAIN.replace("(obs, w)", "(obs, actions)")), "circle")
    refused(written(tmp_path, PLAIN.replace("4", "99999, 99999"), w=normal(4, 2)), "in its inputs")
    refused(written(tmp_path, PLAIN.replace("float", "string"), w=normal(4, 2)), "plain numbers")
    refused(written(tmp_path, PLAIN), "nothing in it gives 'w'")

    text = """g (float[1, 4] obs) => (float[1, 4] actions) {
        actions = Loop(turns, go, obs) <body = turn (int64 i, bool on, float[1, 4] x)
            => (bool still, float[1, 4] y) { still = Identity(on)  y = Relu(x) }>
    }"""
    monkeypatch.setattr(limits, "ONNX_CALL_SECONDS", 0.05)
    refused(written(tmp_path, text, turns=2**60, go=True), "one call takes over")
    with path.open("ab") as file:
        file.truncate(limits.CHECKPOINT_BYTES + 1)
    refused(path, "the limit is")


def test_without_the_extra_its_install_command_is_named(cli, tmp_path, monkeypatch):
    path = written(tmp_path, PLAIN, w=normal(4, 2))
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert 'pip install ".[onnx]"' in cli("inspect", path, status=2, columns=200).err


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path, _ = small(tmp_path)
    whole = path.read_bytes()
    for size in (*range(1, len(whole), 37), *range(len(whole) - 8, len(whole))):
        path.write_bytes(whole[:size])
        refused(path, "cut short|not a checkpoint")


def test_a_damaged_file_opens_or_is_refused_in_words(tmp_path):
    state = [torch.zeros(1, 1, 16)] * 2
    path = exported(tmp_path, Remembering(nn.LSTM, 1), torch.zeros(1, 7), *state)
    whole, rng, opened = path.read_bytes(), random.Random(0), 0
    # Damage to a weight's values only gives other weights.
    weights = [tensor.raw_data for tensor in onnx.load(path).graph.initializer]
    spans = [range(start := whole.find(data), start + len(data)) for data in weights]
    places = [place for place in range(len(whole)) if not any(place in span for span in spans)]
    for _ in range(180):
        damaged = bytearray(whole)
        for place in rng.sample(places, rng.choice([1, 1, 3])):
            damaged[place] = rng.choice([0, 1, 255, damaged[place] ^ 1 << rng.randrange(8)])
        path.write_bytes(damaged)
        with suppress(rlzoo.RlzooError):
            model = rlzoo.load(path)
            rlzoo.summarize(model)
            model(model.example_inputs(2, 2))
            opened += 1
    assert 10 < opened < 140


def test_a_long_graph_with_a_sparse_weight_is_pickled(tmp_path):
    chain = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(600))
    model = parsed(
        f"g (float[1, 2] x0) => (float[1, 2] actions) {{ {chain} actions = MatMul(x600, w) }}"
    )
    values = helper.make_tensor("w", onnx.TensorProto.FLOAT, [2], [2, 3])
    places = helper.make_tensor("at", onnx.TensorProto.INT64, [2], [0, 3])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    (path := tmp_path / "policy.onnx").write_bytes(model.SerializeToString())
    copy = pickle.loads(pickle.dumps(rlzoo.load(path)))
    outputs, _ = copy({"obs": torch.ones(1, 1, 2)})
    assert outputs["mean"].flatten().tolist() == [2, 3]
