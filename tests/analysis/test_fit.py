"""fit: budgets are met, widths stay in proportion, and what is printed builds that model."""

import shlex

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.fit.search import Search
from rlzoo.analysis.fit.widths import ScalableWidths
from rlzoo.build import plan_model
from rlzoo.catalog.options.values import parse_settings, set_flags
from rlzoo.catalog.registry import load_catalog
from tests.support import CATALOG, MODELS, count, write

NETS = """
import torch
from torch import nn

WIDE = 32

class Atoms(nn.Module):
    def __init__(self, obs_dim, act_dim, d=WIDE, sizes=(16, 8), depth=1, hidden_atoms=5, lr=0.1):
        super().__init__()
        widths = [obs_dim, *[d] * depth, *sizes]
        pairs = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(widths, widths[1:])]
        self.body = nn.Sequential(*sum(pairs, ()))
        self.out, self.atoms = nn.Linear(widths[-1], act_dim * hidden_atoms), hidden_atoms

    def forward(self, x):
        return self.out(self.body(x)).unflatten(-1, (-1, self.atoms)).mean(-1)

class Attends(nn.Module):
    def __init__(self, obs_dim, act_dim, d=24, heads=6):
        super().__init__()
        self.first, self.out = nn.Linear(obs_dim, d), nn.Linear(d, act_dim)
        self.attention = nn.MultiheadAttention(d, heads, batch_first=True)

    def forward(self, x):
        x = self.first(x)[:, None]
        return self.out(self.attention(x, x, x)[0][:, 0])

def fixed(obs_dim, act_dim):
    return nn.Linear(obs_dim, act_dim)

def encoder(obs_space, act_space, units=8):
    return nn.Sequential(nn.Linear(obs_space.shape[0], units), nn.Tanh())
"""


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fit"), "nets.py", NETS)


def mlp_params(width):
    return 5 * width + (width + 1) * width + (width + 1) * 3


ONE_OF_EACH = {(entry.family, entry.factory): entry.name for entry in CATALOG}.values()


@pytest.mark.parametrize(
    "name",
    [n if n in ONE_OF_EACH else pytest.param(n, marks=pytest.mark.exhaustive) for n in MODELS],
)
@pytest.mark.parametrize("figure", ["params", pytest.param("macs", marks=pytest.mark.exhaustive)])
def test_every_model_lands_within_five_percent(name, figure, tmp_path):
    budget = {"params": 1_500_000, "macs": 30_000_000}[figure]
    if (name, figure) == ("diffusion-policy", "macs"):
        budget *= 100  # A decision is 100 passes. The next test has the smaller budget.
    found = rlzoo.fit(name, **{figure: budget})
    assert 0.95 * budget <= getattr(found, figure) <= budget
    entry = load_catalog(write(tmp_path, "zoo.toml", found.toml)).get(f"{name}-fit")
    flags = parse_settings(found.flags[1::2])
    first, second = (
        plan_model(entry).outline(),
        plan_model(CATALOG.get(name), options=flags).outline(),
    )
    assert first.options == second.options and count(first) == found.params


def test_steps_too_coarse_for_five_percent_are_noted():
    found = rlzoo.fit("diffusion-policy", macs="30M")
    assert found.macs <= 30e6 and "more than 5% below" in found.notes[0]
    for place in range(3):
        wider = list(found.options["unet.channels"])
        wider[place] += 8  # The norms' groups must divide it.
        model = rlzoo.create_model(found.model, options=found.options | {"unet.channels": wider})
        assert Costs(model).macs.total > 30e6


def test_it_is_the_largest():
    for budget, width in ((mlp_params(300), 300), (mlp_params(300) - 1, 299)):
        assert rlzoo.fit("mlp", params=budget).options == {"encoder.hiddens": [width] * 2}


def test_only_declared_widths_scale_and_in_proportion():
    found = rlzoo.fit("iqn", macs="40M")
    assert found.varied == {"encoder.width": 1.0, "head.hiddens": [512]}
    assert found.options["head.hiddens"][0] == pytest.approx(
        512 * found.options["encoder.width"], 0.01
    )
    assert 38e6 <= found.macs <= 40e6


def test_coarse_channels_move_one_by_one():
    found = rlzoo.fit("impala", macs="3M")
    assert 0.95 * 3e6 <= found.macs <= 3e6 and "encoder.channels" in found.options
    assert Costs(rlzoo.create_model("impala", options=found.options)).macs.total == found.macs


@pytest.mark.parametrize("key", ["arm", "$arm"])
def test_the_printed_command_quotes_a_dict_for_a_shell(cli, key):
    given = ("fit", "mlp", "--obs", f"Dict('{key}': 3, 'goal': 2)", "--params", "5k")
    obs, out = cli(*given, "--json").json["obs"], cli(*given).out
    assert (f'--obs "{obs}"' if key == "arm" else f"--obs {shlex.quote(obs)}") in out


def test_the_printed_command_builds_it(cli):
    model = "lstm(neck.activation=leaky_relu(0.2), core.prev_reward=true)"
    given = ["--env", "Pendulum-v1", "--vary", "CORE.size", "--inference-only", "--params", "20k"]
    found = cli("fit", model, *given, "--json").json
    assert list(found["varied"]) == ["core.size"] and found["latency_s"] is None
    line = next(x for x in cli("fit", model, *given).out.splitlines() if x.startswith("rlzoo "))
    built = cli(*shlex.split(line)[1:], "--json").json
    assert (built["params"]["total"], built["macs"]["total"]) == (found["params"], found["macs"])


def test_values_read_back():
    options = {"a": "64", "b": "x y", "c": [[1, [2, 3], "same"]], "d": 1e-8, "e": None, "f": "é,b"}
    assert parse_settings(set_flags(options)[1::2]) == options


def test_a_users_widths_are_found_by_what_they_do(nets, tmp_path):
    found = rlzoo.fit(f"{nets}:Atoms", params="20k")
    assert found.varied == {"d": 32, "sizes": [16, 8]} and 19_000 <= found.params <= 20_000
    config = write(tmp_path, "zoo.toml", found.toml)
    assert count(rlzoo.create_model("atoms-fit", config=config)) == found.params
    assert rlzoo.fit(f"{nets}:Atoms", params=3100, vary="depth").options == {"depth": 3}
    inside = rlzoo.fit("mlp", params=803, options={"encoder.kind": f"{nets}:encoder"})
    assert inside.options["encoder.units"] == 100


def test_a_width_that_heads_must_divide(nets):
    def params(d):
        return 5 * d + 4 * d * (d + 1) + 2 * (d + 1)

    assert rlzoo.fit(f"{nets}:Attends", params=params(65)).options == {"d": 60}


@pytest.mark.parametrize(
    ("name", "options"),
    [("dreamerv3-xs", {}), ("pqn", {}), ("simba", {}), ("mlp", {"encoder.norm": True})],
)
def test_the_smallest_version_still_sees(name, options):
    with pytest.raises(rlzoo.RlzooError, match="smallest has") as refusal:
        rlzoo.fit(name, params=1, options=options)
    flags = shlex.split(str(refusal.value).partition("parameters: ")[2])
    model = rlzoo.create_model(name, options=options | parse_settings(flags[1::2]))
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)):
        first, second = torch.randn(2, 32, *norm.normalized_shape)
        assert not torch.equal(*(nn.LayerNorm.forward(norm, x) for x in (first, second)))


def test_a_checkpoints_architecture(cli, tmp_path):
    options = {"encoder.hiddens": [40, 20], "core.kind": "gru", "core.size": 10, "shared": False}
    trained = rlzoo.create_model("mlp", "7", "box:2", options=options | {"head.log_std_min": None})
    rlzoo.save(trained, file := tmp_path / "a.safetensors")
    found = cli("fit", file, "--params", count(trained), "--json").json
    flags = parse_settings(found["flags"][1::2])
    same = rlzoo.create_model(found["model"], found["obs"], found["act"], options=flags)
    assert same.options == rlzoo.load(file).options
    assert rlzoo.fit(file, params="50k").options["core.size"] > 10


def test_an_impossible_latency_names_the_quickest(cli):
    given = ["fit", "mlp", "--backend", "eager", "--latency"]
    assert "The quickest that was tried" in cli(*given, "1ns", status=2).err


def test_a_noisy_cost_takes_few_trials():
    widths = ScalableWidths({"w": 256}, {("w", ()): 256})
    search = Search(widths, lambda options: 10 + options["w"] ** 2 / 1e4, 50, noisy=True)
    search.narrow_down()
    assert 47.5 <= search.best().cost <= 50 and len(search.trials) <= 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["mlp", "--params", 5],
            f"smallest has {mlp_params(1)} parameters: --set encoder.hiddens=[1,1]",
        ),
        (["mlp"], "give one budget"),
        (["mlp", "--params", 500, "--macs", 500], "give one budget"),
        (["mlp", "--params", 500, "--vary", "encoder.hidden"], "Did you mean encoder.hiddens?"),
        (["mlp", "--params", 500, "--vary", "shared"], "nothing to scale"),
        (["mlp", "--params", "1M", "--vary", "head.temperature"], "does not change"),
        (["mlp", "--params", 500, "--weights", __file__], "no effect"),
        (["icm", "--latency", "1ms"], "not a policy"),
        (["NETS:fixed", "--params", 500], "no option that sets a width"),
    ],
)
def test_refusals(cli, nets, arguments, message):
    arguments = [str(word).replace("NETS", str(nets)) for word in arguments]
    assert message in cli("fit", *arguments, status=2).err
