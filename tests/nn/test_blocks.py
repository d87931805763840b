"""The public blocks: built from plain numbers, they are the zoo's own and compute the same."""

import doctest
import inspect
import re

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
import rlzoo.nn as blocks
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.models.families import FAMILIES
from tests.support import ROOT, close, lively, narrow

HIDDEN = {"encoder.hiddens": [5], "core.size": 4}
#: A model with its observation and options, the place of the block in it, and the block's numbers.
IN_THE_ZOO = {
    "NatureEncoder": ("nature-cnn", "2x40x40", {}, "encoder.streams.0.convs", [(2, 40, 40)]),
    "ImpalaEncoder": ("impala", "2x12x12", {}, "encoder.streams.0.convs", [(2, 12, 12)]),
    "LSTMCore": ("lstm", "3", HIDDEN, "core", [5, 4]),
    "GRUCore": ("gru", "3", HIDDEN, "core", [5, 4]),
    "MinGRUCore": ("mingru", "3", HIDDEN, "core", [5, 4]),
    "GTrXLCore": ("gtrxl", "3", HIDDEN, "core", [5, 4]),
    "SimBaBlock": (
        "simba",
        "3",
        {"head.hiddens": [5], "critic.hiddens": [2]},
        "head.hidden.1",
        [5],
    ),
    "BROBlock": ("bro", "3", {"head.hiddens": [5], "critic.hiddens": [2]}, "head.hidden.3", [5]),
    "NoisyLinear": ("rainbow", "3", {"encoder.hiddens": [5]}, "head.actions.0", [5, 64]),
    "DuelingHead": ("dueling-dqn", "3", {"encoder.hiddens": [5]}, "head", [5, 6, [64]]),
}


def run_example(public):
    name = public.__name__
    names = {"np": np, "torch": torch, "nn": nn, "rlzoo": rlzoo, name: public}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", ["create_model", "input_arrays", "Bins", "Quantiles"])
def test_the_examples_of_the_contract_run(name):
    run_example(getattr(rlzoo, name))


@pytest.mark.parametrize("name", blocks.__all__)
def test_each_docstring_has_its_paper_its_shapes_and_an_example_that_runs(name):
    block = getattr(blocks, name)
    run_example(block)
    assert re.search(r", (19|20)\d\d\)", block.__doc__)
    assert re.search(r"\] -> .*\[", block.__doc__)
    assert f"`{name}" in (ROOT / "docs/training.md").read_text("utf-8")


@pytest.mark.parametrize("name", IN_THE_ZOO)
def test_a_block_with_its_defaults_is_the_one_in_the_zoo(name):
    model, obs, options, place, numbers = IN_THE_ZOO[name]
    theirs = lively(model, obs, options=options).get_submodule(place)
    block = getattr(blocks, name)(*numbers).eval()
    assert type(block) is type(theirs)
    block.load_state_dict(theirs.state_dict())
    x = torch.randn(2, *numbers[0]) if "Encoder" in name else torch.randn(2, 3, 5)
    close(block(x), theirs(x))


@pytest.mark.parametrize("kind", [blocks.LSTMCore, blocks.GRUCore])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_cores_run_under_vmap(kind, bias):
    core, x = kind(3, 4, 2, bias=bias), torch.randn(2, 3, 5, 3)
    reset = torch.rand(2, 3, 5) < 0.3
    got = torch.vmap(lambda x, reset: core(x, None, reset)[0])(x, reset)
    close(got.flatten(0, 1), core(x.flatten(0, 1), None, reset.flatten(0, 1))[0])


def test_a_mingru_remembers_across_zeros_only_with_a_span():
    def kept(core):
        """The share of a difference in the hidden state that is left after ten blank steps."""
        _, state = core(
            torch.zeros(2, 10, 3), {"h": torch.arange(2.0).view(2, 1, 1).expand(2, 1, 6)}
        )
        return state["h"][1, 0] - state["h"][0, 0]

    close(kept(blocks.MinGRUCore(3, 6)), torch.full((6,), 0.5**10))
    with_span = rlzoo.create_model("mingru", "3", options={"core.size": 6, "core.span": 64}).core
    close(kept(with_span), (1 - 1 / torch.tensor([2, 4, 8, 16, 32, 64])) ** 10)


def test_dreamer_is_an_rssm():
    model = narrow("dreamerv3-xs")
    rssm = blocks.RSSM(model.encoder.width, 3, 4, width=6, latents=2, classes=3)
    assert isinstance(model, blocks.RSSM)
    rssm.load_state_dict({key: model.state_dict()[key] for key in rssm.state_dict()})
    inputs = model.example_inputs(2, 4) | {"noise.latent": torch.randn(2, 4, 2, 3)}
    reset, action = torch.rand(2, 4) < 0.3, torch.eye(3)[inputs["prev_action"]]
    got, state = rssm(model.encoder(inputs), action, None, reset, inputs["noise.latent"])
    wanted, wanted_state = model(inputs, None, reset, only=got)
    close((got, state), (wanted, wanted_state))


def test_an_image_that_is_too_small_is_named():
    with pytest.raises(rlzoo.RlzooError, match=r"\(84, 84, 4\), as \(channels, height, width\)"):
        blocks.NatureEncoder((84, 84, 4))


def test_tdmpc2s_equations_give_its_outputs():
    model = narrow("tdmpc2-1m")
    inputs = model.example_inputs(2, 3)
    z, a = model.encode(inputs), inputs["action"]
    got = {"latent": z, "next_latent": model.next(z, a)}
    close(got | model.pi(z) | model.reward(z, a) | model.q(z, a), model(inputs)[0])
    with pytest.raises(rlzoo.RlzooError, match="inference only, so it has no dynamics"):
        model.for_inference().next(z, a)


def test_every_factory_has_a_network():
    assert FAMILIES.keys() == FACTORIES.keys()


@pytest.mark.parametrize("name", ["sac", "impala", "tdmpc2-1m"])
def test_zoo_toml_leads_to_a_networks_code_within_400_lines(name):
    catalogue = (ROOT / "zoo.toml").read_text("utf-8")
    listed = re.search(rf"((?:# Code: .*\n)+)\[models\.{name}\]", catalogue)[1]
    files = [ROOT / "rlzoo" / path for path in re.findall(r"\S+\.py", listed)]
    assert sum(len(file.read_text("utf-8").splitlines()) for file in files) <= 400
    with torch.device("meta"):
        model = rlzoo.create_model(name)
    homes = {inspect.getfile(type(part)) for part in model.modules() if list(part.parameters())}
    ours = {home for home in homes if home.startswith(str(ROOT / "rlzoo"))}
    # These two only call their children: a Stack, and a critic that shares the actor's features.
    containers = {
        str(ROOT / "rlzoo" / f) for f in ("nn/layers/dense.py", "models/policy/critic.py")
    }
    assert ours - containers <= set(map(str, files))


@pytest.mark.parametrize("name", ["LSTMCore", "GRUCore", "MinGRUCore", "GTrXLCore"])
def test_a_core_refuses_floats_that_may_mean_done_or_its_opposite(name):
    with pytest.raises(rlzoo.RlzooError, match=r"done\.bool\(\)"):
        getattr(blocks, name)(3, 4)(torch.zeros(2, 5, 3), None, torch.ones(2, 5))
