"""Every model of the catalogue, on its own spaces and on generated ones."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rlzoo
from rlzoo import RlzooError, create_model
from rlzoo.spaces.leaves import assemble
from rlzoo.spaces.ragged import repeated
from rlzoo.spaces.teams import mapped
from tests.support import (
    ANY_LEAF,
    BOUNDED,
    CATALOG,
    DISCRETE,
    IMAGES,
    MODELS,
    MODELS_BY_COST,
    SMALL,
    close,
    count,
    lively,
    nested,
    observations,
)

# Published or measured counts of the reference implementations, on the default spaces.
PARAMETERS = {
    "vision": 1_005_623, "lstm": 339_845, "mlp": 67_843, "cnn": 1_220_663, "mlp-lstm": 594_179,
    "actor-critic": 134_915, "temperature": 2_051, "icm": 437_826, "nature-cnn": 1_687_719,
    "nature-cnn-lstm": 2_007_591, "sb3-mlp": 9_155, "sb3-lstm": 577_987, "sb3-multi-input": 380_517,
    "impala": 626_256, "impoola": 409_488, "impala-lstm": 1_618_391, "dqn": 1_687_206,
    "dueling-dqn": 3_293_863, "c51": 1_841_106, "rainbow": 6_868_842, "qr-dqn": 2_299_728,
    "iqn": 1_891_046, "pqn": 1_688_550, "r2d2": 4_328_609, "sac": 217_870, "td3": 389_708,
    "drqv2": 7_276_628, "simba": 4_351_373, "bro": 2_379_476, "gtrxl": 74_755, "rnd": 3_881_280,
    "rsl-rl": 380_825, "rsl-rl-recurrent": 1_025_817, "tqc": 230_206, "crossq": 2_233_228,
    "deepsets": 116_736 + 129 * 5, "set-transformer": 441_088 + 129 * 5,
    "fast-td3": 1_587_536, "simba-v2": 4_695_409, "bbf": 38_503_589,
    "alphazero": 2_998_461, "muzero": 730_681, "efficientzero": 8_350_312,
    "decision-transformer": 727_695,
    "vdn": 28_297, "qmix": 46_058, "mappo": 64_934,
    "dreamerv3-xs": 8_262_440, "dreamerv3-s": 17_922_952,
    "tdmpc2-1m": 1_214_651, "tdmpc2-5m": 4_960_618, "tdmpc2-19m": 18_062_442,
    "gru": 3 * 256 * (25 + 256 + 2) + 257 * 128 + 129 * 128 + 129 * 5,
    "mingru": 2 * 25 * 256 + 257 * 128 + 129 * 128 + 129 * 5,
    "actor-critic-lstm": 2 * (594_179 - 257 * 3) + 257 * 3,
    "multi-stream": 784 + 8_224 + 32_832 + 524_416 + 2_560 + 385 * 256 + 2 * 641 * 256 + 257 * 7,
    "act": 40_188_622, "diffusion-policy": 65_783_298, "fql": 3_247_634,
}  # fmt: skip
# At full width, the checks of these take half a minute.
NARROWED = SMALL | {"bbf": {"encoder.width": 0.25, "feature_size": 16}}
NARROWED |= {name: {"channels": 8} for name in ("alphazero", "muzero", "efficientzero")}
NARROWED |= {
    name: {"width": 16, "recurrent_size": 8, "latents": 2, "encoder.channels": 2}
    for name in ("dreamerv3-xs", "dreamerv3-s")
}
NARROWED |= {"decision-transformer": {"size": 8, "window": 3}}
NARROWED |= {f"tdmpc2-{size}": {"width": 16, "latent_size": 16} for size in ("1m", "5m", "19m")}


@pytest.mark.parametrize("name", MODELS_BY_COST)
def test_counts_and_checks(name):
    model = create_model(name, seed=0)
    summary = rlzoo.summarize(model)
    assert summary.params.total == count(model) == PARAMETERS[name]
    assert sum(layer.params for layer in summary.layers) == summary.params.total
    assert sum(layer.macs for layer in summary.layers) == summary.macs.total
    found = {finding.code for finding in summary.findings}
    assert found <= {"mostly-padding", "unread-pixels"}
    checked = create_model(name, seed=0, options=NARROWED[name]) if name in NARROWED else model
    assert "pass" in {check.status for check in rlzoo.check_model(checked)}

    lean = create_model(name, seed=0, inference_only=True)
    assert count(lean) == summary.params.inference
    assert rlzoo.summarize(lean).macs.total == summary.macs.inference
    for key, tensor in lean.state_dict().items():
        assert torch.equal(tensor, model.state_dict()[key])


@pytest.mark.parametrize(
    ("name", "obs", "act", "options", "parameters"),
    [
        ("vision", None, None, {"shared": False}, 2_009_447),
        ("vision", "96x96x3", "box:3", {}, 1_004_599),
        ("dqn", "box:4x4x1", "2", {"encoder.kind": "dense"}, 17 * 256 + 257 * 256 + 257 * 2),
        ("multi-stream", None, None, {"encoder.fusion_bias": False}, 997_367 - 3 * 256),
        ("cnn", "64x64x3", "15", {}, 205_824),
        ("sb3-mlp", "17", "box:6", {}, 11_085),
        ("sb3-mlp", "discrete:16", "4", {}, 10_821),
        ("dqn", "4", "2", {}, 4_610),
        ("qr-dqn", "4", "2", {}, 30_480),
        ("pqn", "4", "2", {}, 11_342),
        ("impala", None, None, {"encoder.width": 2}, 1_441_680),
        ("impoola", "210x160x3", None, {"encoder.width": 1}, 110_160),
        ("impala-lstm", None, None, {"core.kind": "none"}, 1_091_038),
        ("drqv2", None, "box:21", {"head.projection": 100, "critic.projection": 100}, 11_396_623),
        ("simba", None, None, {"critic.count": 2}, 8_566_670),
        ("bro", None, None, {"critic.quantiles": 1}, 2_277_902),
        ("mingru", None, None, {"core.layers": 2}, PARAMETERS["mingru"] + 131_072),
        ("mingru", "256", None, {"core.expansion": 1.5}, PARAMETERS["mingru"] - 12_800 + 294_912),
    ],
)
def test_variants_match_their_references(name, obs, act, options, parameters):
    assert count(create_model(name, obs, act, options=options)) == parameters


@pytest.mark.parametrize("name", MODELS)
def test_no_tensor_strays_from_the_device(name):
    model = create_model(name, options=SMALL.get(name)).to("meta")
    for time in (1, 3):
        reset = torch.zeros(2, time, dtype=torch.bool, device="meta")
        outputs, state = model(model.example_inputs(2, time), model.initial_state(2), reset)
        results = [*outputs.values(), *state.values()]
        if model.acts:
            dist = model.distribution(outputs)
            results.append(dist.to_action(dist.sample()))
            results += [dist.log_prob(dist.mode()), dist.entropy()] if model.has_log_prob else []
        assert all(value.is_meta for value in results)


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_cuda_agrees_and_trains(name):
    model = create_model(name, seed=0, options=NARROWED.get(name))
    assert {c.name: c.status for c in rlzoo.check_model(model)}["cuda-agrees"] == "pass"
    model.cuda()
    outputs, _ = model(model.example_inputs(3, 5), None, torch.rand(3, 5, device="cuda") < 0.3)
    sum(value.sum() for value in outputs.values() if value.requires_grad).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(data=st.data())
def test_generated_spaces(name, data):
    entry = CATALOG.get(name)
    obs = data.draw(nested(ANY_LEAF | IMAGES))
    if ("x" in entry.obs and data.draw(st.booleans())) or name in NEED_AN_IMAGE:
        obs = spaces.Dict(rest=obs, image=data.draw(IMAGES), text=spaces.Text(3))
    if entry.family == "sets":
        obs = spaces.Sequence(data.draw(nested(ANY_LEAF)))
    leaves = {"q-network": DISCRETE, "continuous": BOUNDED}.get(entry.family, ANY_LEAF)
    if agents := (2,) * (entry.family == "multi-agent"):
        rows = mapped(data.draw(nested(ANY_LEAF | IMAGES)), lambda leaf: repeated(leaf, 2))
        obs = spaces.Dict(agents=rows, state=data.draw(nested(ANY_LEAF | IMAGES)))
        leaves = DISCRETE if entry.factory == "qmix" else ANY_LEAF
    act = data.draw(nested(BOUNDED if entry.factory in ("tdmpc2", *SMALL) else leaves))
    if entry.factory == "decision-transformer":
        act = data.draw(nested(BOUNDED) | nested(DISCRETE))
    if entry.family == "search":
        obs = spaces.Dict(board=data.draw(IMAGES), rest=data.draw(st.sampled_from(BESIDE_A_BOARD)))
        choice = st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-2, 10))
        act = data.draw(nested(DISCRETE) if name == "alphazero" else choice)
    # An encoder's options depend on the space.
    narrow = {key: x for key, x in NARROWED.get(name, {}).items() if "encoder." not in key}
    model = create_model(name, obs, act, options=narrow, seed=0).eval()
    outputs, _ = model(model.example_inputs(2, 3), model.initial_state(2), torch.rand(2, 3) < 0.3)
    assert all(value.shape[:2] == (2, 3) and value.isfinite().all() for value in outputs.values())
    if model.acts:
        actor = rlzoo.Actor(model, num_envs=2, backend="eager", seed=0)
        record = actor.step(observations(model, 2, 0)) if model.has_log_prob else None
        action = record.action if record else actor(observations(model, 2, 0))
        last = (1, 1) if agents else 1
        rows = {f.path: np.asarray(f.pick(action)[last]) for f in model.layout.leaves}
        assert act.contains(assemble(act, rows.__getitem__))
        assert all(rows[leaf.path].dtype == leaf.dtype for leaf in model.layout.leaves)
        assert record is None or np.isfinite(record.log_prob).all()


BESIDE_A_BOARD = [spaces.Text(3), spaces.Discrete(3), spaces.Box(-1, 1, ()), spaces.MultiBinary(2)]
NEED_AN_IMAGE = {
    "cnn",
    "vision",
    "nature-cnn",
    "nature-cnn-lstm",
    "impala",
    "impoola",
    "impala-lstm",
    "drqv2",
    "bbf",
}


@pytest.mark.parametrize("core", ["none", "lstm", "gru", "mingru", "gtrxl"])
@pytest.mark.parametrize(
    ("encoder", "head"),
    [
        ("dense", "iqn"),
        ("conv", "squashed"),
        ("impala", "stochastic"),
        ("multi-stream", "c51"),
        ("dense", "deterministic"),
    ],
)
def test_parts_combine(encoder, core, head):
    options = {
        "encoder.kind": encoder,
        "core.kind": core,
        "head.kind": head,
        "core.prev_action": True,
    }
    options |= {"core.size": 12, "core.layers": 2} if core != "none" else {}
    options |= {"shared": False} if head in ("squashed", "stochastic") else {}
    act = "box:2" if head in ("squashed", "deterministic") else "multidiscrete:2,3"
    model = create_model("mlp", "Dict(image=12x12x2, n=discrete:3)", act, options=options, seed=0)
    assert "pass" in {check.status for check in rlzoo.check_model(model)}


@pytest.mark.parametrize(
    ("name", "obs", "act", "cause", "fits"),
    [
        ("vision", "17", None, "needs an image", "mlp"),
        ("dqn", "4", "box:2", "needs discrete actions", "sac"),
        ("sac", None, "3", "needs Box actions", "dqn"),
        ("td3", None, "Box(-inf, inf, (2,))", "finite bounds", "mlp"),
    ],
)
def test_a_senseless_pair_is_refused_with_the_models_that_fit(name, obs, act, cause, fits):
    with pytest.raises(RlzooError, match=rf"(?s){cause}.*Models for these spaces: .*\b{fits}\b"):
        create_model(name, obs, act)


def test_a_refusal_that_an_option_brings_names_the_option():
    with pytest.raises(RlzooError, match=r"mlp takes these spaces without head.kind=beta\.$"):
        create_model("mlp", "4", "3", options={"head.kind": "beta"})


def test_a_team_is_offered_only_models_for_teams():
    with pytest.raises(RlzooError, match=r"Models for these spaces: mappo \("):
        create_model("qmix", None, "box:2")


@pytest.mark.parametrize(
    "obs", ["box:13x13x5", "210x160x3", "64x64x3", "3x1x200", "4x84x84x3", "84x84"]
)
@pytest.mark.parametrize("name", ["vision", "nature-cnn", "drqv2"])
def test_default_filters_fit_any_image(name, obs):
    model = create_model(name, obs, inference_only=True)
    assert model(model.example_inputs(2, 1))[0]["features"].isfinite().all()
    assert name != "vision" or "84x84" in obs or any("derived" in note for note in model.notes)


def test_layouts_and_frames_are_the_same_picture():
    last, first = lively("vision", "20x24x6"), lively("vision", "6x20x24")
    frames = lively("vision", "2x20x24x3")
    first.load_state_dict(last.state_dict())
    frames.load_state_dict(last.state_dict())
    x = last.example_inputs(2, 1)["obs"]
    wanted = last({"obs": x})[0]["logits"]
    close(first({"obs": x.movedim(-1, 2)})[0]["logits"], wanted)
    close(frames({"obs": torch.stack(x.split(3, -1), 2)})[0]["logits"], wanted)


@pytest.mark.parametrize(
    ("obs", "scale"),
    [("8x8x1", 1 / 255), ("Box(0, 255, (3, 8, 8), float32)", 1 / 255), ("box:8x8x2", 1)],
)
def test_pixels_are_scaled_in_the_network(obs, scale):
    model, raw = lively("vision", obs), lively("vision", obs, options={"encoder.scale": 1})
    raw.load_state_dict(model.state_dict())
    x = model.example_inputs(2, 1)["obs"]
    close(model({"obs": x})[0]["logits"], raw({"obs": x * scale})[0]["logits"])
    assert any("scaled" in note for note in model.notes)


def test_same_padding_never_crops():
    options = {
        "encoder.filters": [[1, 1, 4]],
        "encoder.activation": "none",
        "encoder.init": "ones",
        "encoder.bias": False,
    }
    model = create_model("cnn", "box:12x12x1", options=options)
    x = torch.arange(144.0).reshape(1, 1, 12, 12, 1)
    close(model({"obs": x})[0]["features"].flatten(), x[0, 0, ::4, ::4].flatten())


def test_discrete_leaves_are_one_hot_from_their_start():
    model = create_model("lstm", "Tuple(Discrete(3, start=10), MultiDiscrete([2 3], start=[0 -1]))")
    encoded = model.encoder({"obs.0": torch.tensor([11]), "obs.1": torch.tensor([[1, -1]])})
    assert encoded.tolist() == [[0, 1, 0, 0, 1, 1, 0, 0]]
    embedded = create_model("lstm", model.obs_space, options={"encoder.embedding": 4})
    assert count(embedded.encoder) == 8 * 4 and embedded.encoder.width == 3 * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda x, s, r: (x, {**s, "h": s["h"][:1]}, r),
            r"'h' has shape \(1, 1, 256\).*\(2, 1, 256\)",
        ),
        (lambda x, s, r: (x, {}, r), "'h' is missing"),
        (lambda x, s, r: ({"obs": x["obs"][:, 0]}, s, r), r"needs \[B, T, 25\]"),
        (lambda x, s, r: ({**x, "mask": r}, s, r), "would be ignored"),
        (lambda x, s, r: ({}, s, r), "obs is missing"),
        (lambda x, s, r: (x["obs"], s, r), "must be a dict"),
        (lambda x, s, r: (x, s, r.float()), "reset must be bool"),
        (lambda x, s, r: ({**x, "action_mask": r}, s, r), "action_mask"),
    ],
)
def test_wrong_arguments_are_named(change, cause):
    model = create_model("lstm")
    good = model.example_inputs(2, 3), model.initial_state(2), torch.zeros(2, 3, dtype=torch.bool)
    with pytest.raises(RlzooError, match=cause):
        model(*change(*good))


def test_a_seed_repeats_and_leaves_torch_alone():
    before = torch.get_rng_state()
    first, again, other = (create_model("mlp", seed=seed).head.out.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_empty_leaf_is_left_out():
    model = create_model("lstm", "Dict(a=Box(0, 1, (0,)), b=3)")
    assert model.encoder.width == 3 and "obs.a is left out" in model.notes[0]
