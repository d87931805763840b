"""Pictures: their arrows and costs against networks whose wiring and arithmetic are known."""

import html
import math
import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import errors, limits
from rlzoo.analysis.diagram.choosing import diagram
from rlzoo.analysis.diagram.labels import box_label
from rlzoo.analysis.diagram.mermaid import mermaid_text
from rlzoo.analysis.diagram.saving import save_diagram
from rlzoo.analysis.summary import summarize
from tests.support import CATALOG

needs_graphviz = pytest.mark.skipif(not errors.installed("pygraphviz"), reason="no plot extra")
ODD_NAMES = ['a"]; x -> y <b>&amp;\\N\\', "$$x^2$$ `a` _b_ %%{#}", "直 direction LR|fa:fa-car"]


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def picture(network, depth=None, act="4"):
    model = network if isinstance(network, rlzoo.Model) else rlzoo.wrap(network, "8", act)
    return diagram(model, summarize(model), depth)


def repeats(box):
    return [r for r in (box.repeat, *(frame.repeat for frame in box.frames)) if r]


def arrows(drawn):
    def name(box):
        return name(next(iter(box.sources))) if box.kind == "fork" else box.name or box.title

    return {(name(a), name(b)) for a, b, _ in drawn.arrows() if b.kind != "fork"}


def dense(count):
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


def tower(blocks):
    def block():
        return Net(lambda m, x: x + m.b(m.a(x).relu()), a=nn.Linear(8, 5), b=nn.Linear(5, 8))

    stack = nn.Sequential(*(block() for _ in range(blocks)))
    return Net(lambda m, x: m.out(m.stack(x)), stack=stack, out=nn.Linear(8, 4))


def zoo():
    """The last of each family, and the others with --exhaustive."""
    entries = list(CATALOG)
    quick = {entry.family: entry.name for entry in entries}.values()
    slow = pytest.mark.exhaustive
    return [pytest.param(e.name, marks=() if e.name in quick else slow) for e in entries]


@pytest.mark.parametrize("name", zoo())
def test_boxes_add_up_to_the_counts(name):
    model = rlzoo.create_model(name)
    summary = summarize(model)
    for depth in (None, 2):
        drawn = diagram(model, summary, depth)
        macs = {box: box.macs * math.prod(r.times for r in repeats(box)) for box in drawn.boxes}
        assert sum(macs.values()) == summary.macs.total
        assert sum(count for box, count in macs.items() if box.acting) == summary.macs.inference
        copies = [math.prod(r.times for r in repeats(b) if not r.same_weights) for b in macs]
        params = sum(box.params * count for box, count in zip(macs, copies, strict=True))
        assert params == summary.params.total
        assert all(source in macs for source, _, _ in drawn.arrows())
        acting = {port.name for port in model.output_ports.values() if port.acting}
        assert acting == {box.title for box in macs if box.kind == "output" and box.acting}


def test_each_memory_loops_through_its_own_cell():
    drawn = picture(rlzoo.create_model("actor-critic-lstm"))
    states = [box for box in drawn.boxes if box.kind == "state"]
    assert [(box.title, box.acting) for box in states] == [("h", True), ("critic.h", False)]
    for state in states:
        (cell,) = state.sources
        assert state in cell.sources and cell.acting == state.acting and cell.title == "LSTMCell"


def test_a_learned_first_state_takes_no_parameters_from_a_layer():
    model = rlzoo.create_model("dreamerv3-xs", "3", options={"width": 8, "recurrent_size": 4})
    boxes = picture(model).boxes
    assert [box.params for box in boxes if box.kind == "state"] == [0, 0, 0]
    assert sum(box.params for box in boxes) == sum(p.numel() for p in model.parameters())


def test_an_input_that_only_a_mask_hides_from_the_action_is_not_drawn_as_acting():
    boxes = picture(rlzoo.create_model("decision-transformer", options={"size": 8})).boxes
    (action,) = (box for box in boxes if box.title == "action")
    idle = [box.title for box in boxes if box.kind == "input" and not box.acting]
    assert idle == ["action"] and not any(box.acting for box in boxes if action in box.sources)


def test_a_closed_row_of_layers_is_titled_by_its_name():
    (box,) = (box for box in picture(tower(2), depth=1).boxes if box.kind == "block")
    label = box_label(box)
    assert label.title == "stack" and "stack" not in " ".join(label.small)


def test_arrows_have_the_shapes_of_leaves_and_slices():
    drawn = picture(rlzoo.create_model("sac", "Dict(arm=7, goal=3)", "box:2"))
    shapes = {(a.title, b.title): shape for a, b, shape in drawn.arrows()}
    leaves = {(source, shape) for (source, _), shape in shapes.items() if source[:3] == "obs"}
    assert leaves == {("obs.arm", (7,)), ("obs.goal", (3,))}
    assert shapes["Linear", "mean"] == (2,)
    assert not any(map(repeats, drawn.boxes)), "twin critics are both drawn"


def test_repeated_blocks_fold_and_depth_unfolds():
    drawn = picture(tower(7))
    first = {("obs", "stack.0.a"), ("stack.0.a", "stack.0.b"), ("stack.0.b", "add")}
    assert arrows(drawn) == first | {("obs", "add"), ("add", "out"), ("out", "logits")}
    (fork,) = (box for box in drawn.boxes if box.kind == "fork")
    assert [r.times for r in repeats(fork)] == [7], "the skip starts inside the repeat"
    assert "×7" in mermaid_text(drawn)
    for depth, kind, count in ((1, "block", 1), (2, "block", 7), (3, "layer", 15)):
        boxes = picture(tower(7), depth).boxes
        assert sum(box.kind == kind for box in boxes) == count and not any(map(repeats, boxes))


def test_a_loop_and_an_ensemble_are_told_from_a_stack():
    def loop(m, x):
        for _ in range(5):
            x = x - m.layers[0](x).tanh()
        return m.out(x.sin())

    def ensemble(m, x):
        return m.out(torch.stack([layer(x).relu() for layer in m.layers]).mean(0))

    for run, count, wanted in ((loop, 1, (5, False, True)), (ensemble, 3, (3, True, False))):
        boxes = picture(Net(run, layers=dense(count), out=nn.Linear(8, 4))).boxes
        ((repeat,),) = (repeats(box) for box in boxes if box.name.startswith("layers"))
        assert (repeat.times, repeat.side_by_side, repeat.same_weights) == wanted


def test_equal_layers_with_their_own_skips_do_not_fold():
    def unet(m, x):
        skips = [x := layer(x).relu() for layer in m.down]
        for layer in m.up:
            x = layer(x) + skips.pop()
        return m.out(x)

    drawn = picture(Net(unet, down=dense(3), up=dense(3), out=nn.Linear(8, 4)))
    assert not any(map(repeats, drawn.boxes))
    assert {(f"down.{n}", "add") for n in range(3)} <= arrows(drawn)


def test_a_free_std_does_not_come_from_the_mean_and_idle_weights_are_named():
    network = Net(
        lambda m, x: torch.distributions.Normal(m.mu(x), m.spread.exp()),
        mu=nn.Linear(8, 3),
        spread=nn.Parameter(torch.zeros(3)),
        idle=nn.Linear(5, 5),
    )
    drawn = picture(network, act="box:3")
    (std,) = next(box for box in drawn.boxes if box.title == "log_std").sources
    assert (std.sources, std.params) == ({}, 3)
    assert drawn.caption[-1].startswith("Not drawn: 30 params")


@pytest.mark.skipif(not errors.installed("onnx", "onnxruntime"), reason="no onnx extra")
def test_an_onnx_file_is_drawn(cli, tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    sizes = {"w": (8, 5), "v": (5, 4)}
    weights = [numpy_helper.from_array(torch.randn(s).numpy(), n) for n, s in sizes.items()]
    steps = [("MatMul", ["obs", "w"], "a"), ("Relu", ["a"], "b"), ("MatMul", ["b", "v"], "logits")]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])]
        for name, size in (("obs", 8), ("logits", 4))
    ]
    nodes = [helper.make_node(kind, reads, [out]) for kind, reads, out in steps]
    graph = helper.make_graph(nodes, "policy", *ends, weights)
    file = tmp_path / "policy.onnx"
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), file)
    cli("inspect", file, "--act", "4", "--plot", tmp_path / "a.mmd")
    text = (tmp_path / "a.mmd").read_text("utf-8")
    assert re.search(r"MatMul \+ ReLU.*40 params · 40 MACs", text)
    assert re.findall(r'-->\|"(\d+)"', text) == ["8", "5", "4"]


@pytest.fixture(scope="module")
def odd():
    parts = nn.ModuleDict({name: nn.Linear(8 + n, 9 + n) for n, name in enumerate(ODD_NAMES)})
    run = lambda m, x: m.out(nn.Sequential(*m.parts.values())(x))  # noqa: E731
    return picture(Net(run, parts=parts, out=nn.Linear(11, 4)))


def test_names_stay_text_in_mermaid(odd):
    labels = re.findall(r'<br/>([^"<]*)', mermaid_text(odd))
    plain = [re.sub(r"#\d+;", "", label) for label in labels]
    assert not re.search(r"[<>&$`%#|\\\]]|fa:|direction ", "".join(plain))
    read = html.unescape(re.sub(r"#(\d+;)", r"&#\1", " ".join(labels)))
    assert all(name in read for name in ODD_NAMES)


@needs_graphviz
def test_names_stay_text_in_svg(odd, tmp_path):
    save_diagram(odd, tmp_path / "a.svg")
    root = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert all(name in "".join(root.itertext()) for name in ODD_NAMES)
    assert len(root.findall(".//*[@class='edge']")) == 5


@needs_graphviz
def test_every_format_is_written(cli, tmp_path):
    starts = {"a.PNG": b"\x89PNG", "a.pdf": b"%PDF", "a.mmd": b"flowchart"}
    ran = cli("inspect", "sb3-lstm", "--json", *(f"--plot={tmp_path / name}" for name in starts))
    assert ran.json["model"] == "sb3-lstm" and ran.err.count("saved") == 3
    assert all((tmp_path / name).read_bytes().startswith(x) for name, x in starts.items())


def test_refusals_name_the_way_out(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(errors, "installed", lambda *modules: "pygraphviz" not in modules)
    assert 'pip install ".[plot]"' in cli("inspect", "mlp", "--plot", "a.svg", status=2).err
    assert ".mmd" in cli("inspect", "mlp", "--plot", "a.jpg", status=2).err
    assert "does not exist" in cli("inspect", "mlp", "--plot", "no/a.mmd", status=2).err
    cli("inspect", "mlp", "--plot", "a.mmd")
    monkeypatch.setattr(limits, "DIAGRAM_BOXES", 3)
    assert "--depth" in cli("inspect", "mlp", "--plot", "b.mmd", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["a.mmd"]
