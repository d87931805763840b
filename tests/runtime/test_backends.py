"""One body holds every back end, for every policy, to the model's own forward."""

import numpy as np
import pytest
import torch

from rlzoo import Actor
from rlzoo.runtime.backends.compiled import Compiled
from rlzoo.runtime.backends.table import BACKENDS
from rlzoo.runtime.backends.tuned_layers import MishByExp
from rlzoo.runtime.devices import exact_on
from rlzoo.runtime.step import Step
from tests.runtime.variants import marks
from tests.support import POLICIES, lively, observations, shaken

ONE_FOR_EACH_CORE = ("mlp", "lstm", "gru", "mingru", "gtrxl")
WITH_CALLS = (("actor-critic-lstm", "onnx"), ("mlp", "compile"))
MIXED = """Dict(a=Discrete(3, start=10), b=MultiBinary([2, 2]),
    c=Box(-2, 6, (2,), float64), d=MultiDiscrete([2 3]), e=Box(0, 9, (), uint8))"""


def cases():
    for name in POLICIES:
        yield pytest.param(name, "onnx", "cpu", marks=marks(name, "back end"))
        yield pytest.param(name, "native", "cpu", marks=pytest.mark.exhaustive)
        yield pytest.param(
            name,
            "compile",
            "cpu",
            marks=[] if name in ONE_FOR_EACH_CORE else pytest.mark.exhaustive,
        )
        for backend in ("eager", "cudagraph"):
            yield pytest.param(name, backend, "cuda", marks=pytest.mark.cuda)
    yield pytest.param("lstm", "compile", "cuda", marks=pytest.mark.cuda)


@pytest.fixture(autouse=True)
def _exact_on_cuda(request):
    with exact_on(torch.device("cuda" if request.node.get_closest_marker("cuda") else "cpu")):
        yield


def same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


def legal_mask(model, batch, rng):
    """A random mask that leaves something legal in every discrete action."""
    mask = torch.from_numpy(rng.random((batch, *model.layout.mask_shape)) < 0.6)
    return (model.layout.masked(torch.zeros(mask.shape), mask) == 0).numpy()


def hold_to_eager(model, backend, device="cpu", batch=3, steps=12, masked=False, calls=True):
    """Without `calls`, only `step` runs on the back end. Its graph contains that of a call."""
    actors = [
        Actor(model, num_envs=batch, backend=b, device=d, seed=1)
        for b, d in ((backend if calls else "eager", device), ("eager", "cpu"))
    ]
    actors[0]._programs._backend = backend
    rng = np.random.default_rng(0)
    for step in range(steps):
        if step == steps // 2:
            shaken(model)
            for actor in actors:
                actor.load_weights(model)
        given = {"reset": rng.random(batch) < 0.3, "reward": rng.normal(size=batch)}
        if masked:
            given["mask"] = legal_mask(model, batch, rng)
        obs = observations(model, batch, step)
        got, wanted = (vars(actor.step(obs, **given)) for actor in actors)
        same(got, wanted)
        same(actors[0].state, actors[1].state)
    same(*(actor(obs) for actor in actors))
    assert type(actors[0]._programs.get((True, True, masked))) is BACKENDS[backend]
    # A doubted step is run again on eager, which would hide a back end that gives NaN.
    assert not actors[0]._programs._careful
    if masked:
        # With nothing legal a step is always doubted, and counts as unmasked.
        nothing = np.zeros_like(given["mask"])
        same(*(vars(actor.step(obs, mask=nothing, reward=given["reward"])) for actor in actors))


@pytest.mark.parametrize(("name", "backend", "device"), list(cases()))
def test_back_ends_equal_eager(name, backend, device):
    # Batch 1 has rewrites of its own, so half of the models take that path.
    batch = 1 + 2 * (POLICIES.index(name) % 2 == 1)
    calls = device == "cuda" or (name, backend) in WITH_CALLS
    hold_to_eager(lively(name), backend, device, batch, calls=calls)


@pytest.mark.parametrize("name", ["mlp", "sac", "actor-critic-lstm"])
def test_a_step_compiles_as_one_graph(name):
    step = Step(lively(name), sample=True, masked=False, record=True, checked=True)
    feeds = step.example(2)
    whole = torch.compile(lambda: step(feeds), fullgraph=True, backend="eager")
    same(whole(), step(feeds))


@pytest.mark.parametrize(
    ("name", "obs", "act", "options"),
    [
        (
            "lstm",
            "Dict(x=Tuple(discrete:3, multibinary:2), y=Box(0, 9, (2,), int16), t=Text(1, 3))",
            MIXED,
            {"core.prev_action": True},
        ),
        (
            "vision",
            "Dict(image=21x30x3, frames=2x9x9x3, n=multidiscrete:[2,3])",
            "multidiscrete:3,3",
            {"encoder.embedding": 3},
        ),
        ("rainbow", "Dict(action_mask=multibinary:5, obs=3)", "multidiscrete:2,3", {}),
    ],
)
def test_onnx_on_odd_spaces_with_masks(name, obs, act, options):
    hold_to_eager(lively(name, obs, act, options=options), "onnx", masked=True, calls=False)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", POLICIES)
def test_the_eager_actor_equals_one_pass_over_the_sequence(name, batch):
    model, time = lively(name), 5
    actor = Actor(model, num_envs=batch, backend="eager", deterministic=True)
    inputs, reset = model.example_inputs(batch, time), torch.rand(batch, time) < 0.3
    reward = inputs.get("prev_reward", torch.zeros(batch, time))
    records = []
    for step in range(time):
        obs = {
            key[4:]: value[:, step].numpy()
            for key, value in inputs.items()
            if key.startswith("obs")
        }
        records.append(
            actor.step(
                obs.get("", obs), reset=reset[:, step].numpy(), reward=reward[:, step].numpy()
            )
        )
    actions = torch.from_numpy(np.stack([record.action for record in records], 1))
    if "prev_action" in inputs:
        inputs["prev_action"] = torch.cat([torch.zeros_like(actions[:, :1]), actions[:, :-1]], 1)
    outputs, state = model(inputs, None, reset)
    dist = model.distribution(outputs)
    same(actions, dist.to_action(dist.mode()))
    same({name: torch.from_numpy(actor.state[name]) for name in state}, state)
    if "value" in outputs:
        same(torch.from_numpy(np.stack([record.value for record in records], 1)), outputs["value"])


def test_more_models_than_torchs_limit_are_each_compiled(monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=counting, **k))
    limit = torch.compiler.config.recompile_limit
    for width in range(1, limit + 4):
        Compiled.whole_model(torch.nn.Linear(2, width))(torch.ones(2))
    assert (len(graphs), torch.compiler.config.recompile_limit) == (limit + 3, limit)


def test_tuning_leaves_hooked_and_subclassed_layers_to_compute_what_they_do():
    class Doubled(torch.nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    model = lively("nature-cnn", "40x40x3", "box:2")
    conv = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
    conv.register_forward_hook(lambda module, given, result: -result)
    name, dense = next((n, m) for n, m in model.named_modules() if type(m) is torch.nn.Linear)
    model.set_submodule(name, Doubled(dense.in_features, dense.out_features))
    obs = observations(model, 1, 0)
    wanted = model({"obs": torch.from_numpy(obs)[None]})[0]["mean"][0].detach()
    same(
        torch.from_numpy(Actor(model, backend="eager", deterministic=True).step(obs).sample), wanted
    )


def test_mish_by_one_exp_is_torchs():
    sizes = torch.cat([torch.logspace(-30, 38, 200), torch.linspace(0, 100, 500)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])])
    wanted = torch.nn.functional.mish(x.double()).float()
    torch.testing.assert_close(MishByExp()(x), wanted, rtol=1e-6, atol=1e-36, equal_nan=True)
