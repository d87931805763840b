from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.runtime import tracing
from rlzoo.runtime.export.table import FORMATS
from rlzoo.runtime.step import Step
from tests.runtime.variants import VARIANTS, traced
from tests.support import POLICIES, ROOT, Calls, close, exported_action, lively, plain


def runner(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(
        zip(
            names,
            map(torch.from_numpy, session.run(None, {k: v.numpy() for k, v in feeds.items()})),
            strict=True,
        )
    )


def test_a_variant_holds_no_layer_or_operation_of_its_own():
    class Operations(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return func(*args, **kwargs or {})

    of_variants, of_others = set(), set()
    for name in POLICIES:
        seen = of_variants if name in VARIANTS else of_others
        step = Step(create_model(name), sample=True, record=True)
        # A class that only fills its base with layers adds no code to a trace.
        seen.update(type(part).forward for part in step.modules())
        feeds = step.example(1)
        with torch.no_grad(), Operations():
            step(feeds)
    assert not of_variants - of_others


@pytest.mark.parametrize(("name", "suffix"), traced(".onnx", ".pt2"))
def test_every_policy_exports_and_acts_the_same(name, suffix, tmp_path):
    model = lively(name).for_inference()
    rlzoo.export(model, path := tmp_path / f"policy{suffix}")
    assert list(tmp_path.iterdir()) == [path]
    run, inputs, reset = runner(path), model.example_inputs(2, 4, seed=7), torch.rand(2, 4) < 0.3
    dist = model.distribution(model(inputs, None, reset)[0])
    state = model.initial_state(2)
    for time in range(4):
        feeds = {name: value[:, time] for name, value in inputs.items()}
        feeds |= {"reset": reset[:, time]} if state else {}
        got = run(feeds | {f"state.{name}": value for name, value in state.items()})
        close(got["action"], dist.to_action(dist.mode())[:, time], 1e-4)
        state = {name: got[f"next_state.{name}"] for name in state}


def test_names_of_inputs_and_outputs(tmp_path):
    obs, act = (
        "Dict(action_mask=multibinary:3, arm=Tuple(2, discrete:3), image=8x8x1)",
        "Dict(fire=3, move=box:2)",
    )
    model = create_model(
        "actor-critic-lstm", obs, act, options={"core.prev_action": True, "core.prev_reward": True}
    )
    rlzoo.export(model, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert [port.name for port in session.get_inputs()] == [
        *("obs.arm.0", "obs.arm.1", "obs.image", "prev_action.fire", "prev_action.move"),
        *("prev_reward", "reset", "state.h", "state.c", "action_mask"),
    ]
    assert [port.name for port in session.get_outputs()] == [
        "action.fire",
        "action.move",
        "next_state.h",
        "next_state.c",
    ]
    assert all(port.shape[0] == "batch" for port in session.get_inputs())
    assert bytes(ROOT) not in (tmp_path / "a.onnx").read_bytes()


def test_a_mask_on_request(tmp_path):
    rlzoo.export(create_model("mlp", "4", "5"), tmp_path / "a.onnx", mask=True)
    got = runner(tmp_path / "a.onnx")(
        {"obs": torch.randn(5, 4), "action_mask": torch.eye(5, dtype=torch.bool)}
    )
    assert got["action"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("file", "dtype", "share"),
    [
        ("a.onnx", "int8", 0.3),
        ("a.onnx", "float16", 0.55),
        ("a.pt2", "bfloat16", 0.6),
        ("a.safetensors", "float16", 0.55),
    ],
)
def test_lower_precisions_are_smaller_and_report_their_drift(tmp_path, file, dtype, share):
    model = lively("lstm")
    written = rlzoo.export(model, tmp_path / file, dtype=dtype)
    assert written.bytes < share * 4 * 339_845
    assert 0 < written.drift.relative < 0.1


def test_it_overwrites_only_with_force_and_a_wrong_file_never_takes_the_name(tmp_path, monkeypatch):
    path = tmp_path / "a.onnx"
    path.write_text("mine")
    with pytest.raises(RlzooError, match="--force"):
        rlzoo.export(create_model("lstm"), path)
    export = tracing.to_onnx
    monkeypatch.setattr(
        tracing,
        "to_onnx",
        lambda step, *a, **k: export(
            type(step)(lively("mlp").for_inference(), step.options), *a, **k
        ),
    )
    with pytest.raises(RlzooError, match="differs from the model"):
        rlzoo.export(create_model("mlp"), path, force=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"
    monkeypatch.undo()
    rlzoo.export(create_model("mlp", "25"), path, force=True)
    assert np.prod(onnxruntime.InferenceSession(path).get_inputs()[0].shape[1:]) == 25


def test_what_a_format_cannot_hold_is_named(tmp_path):
    with pytest.raises(RlzooError, match="it's"):
        rlzoo.export(create_model("mlp", 'Dict("it\'s": 3)'), tmp_path / "a.pt2")
    model = create_model("mlp")
    model.head.out.weight.data[0, 0] = 1e5
    with pytest.raises(RlzooError, match="too large for float16"):
        rlzoo.export(model, tmp_path / "a.safetensors", dtype="float16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, suffix):
    path, real = tmp_path / f"a{suffix}", FORMATS[suffix]

    def write(*arguments):
        path.write_text("mine")
        return real.write(*arguments)

    monkeypatch.setitem(FORMATS, suffix, replace(real, write=write))
    with pytest.raises(RlzooError, match="--force"):
        rlzoo.export(create_model("mlp", options={"encoder.hiddens": [4]}), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_weight_that_is_not_finite_is_named(tmp_path, suffix):
    model = create_model("mlp")
    model.head.out.weight.data[0, 0] = np.nan
    with pytest.raises(RlzooError, match=r"head\.out\.weight is NaN"):
        rlzoo.export(model, tmp_path / f"a{suffix}")
    assert not list(tmp_path.iterdir())


def test_an_old_onnxscript_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing.metadata, "version", lambda name: "0.5.7")
    with pytest.raises(RlzooError, match=r"onnxscript 0\.6 or later, and 0\.5\.7"):
        rlzoo.export(create_model("mlp"), tmp_path / "a.onnx")
    # A network that no other test has left in the cache.
    model = create_model("mlp", options={"encoder.hiddens": [57]})
    assert "onnxscript 0.6" in rlzoo.Actor(model).backend_note


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x[:, :2] if x.sum() > 0 else x[:, 2:], ["branches on a value"]),
        (lambda x: torch.from_numpy(x.numpy()[:, :2]), ["not call NumPy"]),
        (lambda x: 1 / 0 if torch.compiler.is_exporting() else x[:, :2], []),
    ],
)
def test_advice_fits_the_failure(tmp_path, function, advice):
    with pytest.raises(RlzooError, match="export failed") as failure:
        rlzoo.export(plain(Calls(function)), tmp_path / "a.pt2")
    signs = ("branches on a value", "not call NumPy", "len(x).")
    assert [sign for sign in signs if sign in str(failure.value)] == advice


def test_code_that_takes_the_length_of_a_batch_exports_for_any_batch(tmp_path):
    network, obs = Calls(lambda x: x.reshape(len(x), 2, 2).sum(-1)), torch.randn(11, 4)
    close(exported_action(plain(network), tmp_path / "a.pt2", obs=obs), network(obs).argmax(-1))


def test_the_actor_follows_a_subclass_that_changes_its_inputs():
    model, obs = lively("mlp", "4", "box:2"), torch.randn(2, 4)

    class Flipped(type(model)):
        def __call__(self, inputs, *rest):
            return super().__call__({"obs": -inputs["obs"]}, *rest)

    wanted = model({"obs": -obs[:, None]})[0]["mean"][:, 0].detach().clamp(-1, 1)
    model.__class__ = Flipped
    actor = rlzoo.Actor(model, num_envs=2, backend="eager", deterministic=True)
    close(torch.from_numpy(actor(obs.numpy())), wanted)


def test_the_actor_and_the_export_follow_the_forward_of_a_subclass(tmp_path):
    model = lively("gru", "4", "box:2")

    class Mirrored(type(model)):
        def forward(self, inputs, state=None, reset=None):
            outputs, state = super().forward(inputs, state, reset)
            return outputs | {"mean": -outputs["mean"]}, state

    obs = torch.randn(2, 4)
    wanted = -model({"obs": obs[:, None]})[0]["mean"][:, 0].detach().clamp(-1, 1)
    model.__class__ = Mirrored
    for backend in ("eager", "onnx"):
        actor = rlzoo.Actor(model, num_envs=2, backend=backend, deterministic=True)
        close(torch.from_numpy(actor(obs.numpy())), wanted)
    written = rlzoo.export(model, tmp_path / "a.pt2")
    feeds = {"obs": obs, "reset": torch.ones(2, dtype=torch.bool)}
    feeds["state.h"] = torch.zeros(2, *written.inputs["state.h"]["shape"])
    close(runner(tmp_path / "a.pt2")(feeds)["action"], wanted)
