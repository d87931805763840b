"""A model's declared ports against what it really takes and gives."""

import copy

import pytest
import torch

import rlzoo
from rlzoo import create_model
from tests.support import ROOT, close, lively

SMALL = {"encoder.hiddens": [4], "core.size": 4}


def declared(ports):
    return {name: (port.shape, port.acting) for name, port in ports.items()}


def test_a_policy_with_everything():
    options = {"shared": False, "core.prev_action": True, "core.prev_reward": True}
    options |= SMALL | {"critic.kind": "q", "critic.quantiles": 5}
    obs = "Dict(action_mask=multibinary:3, image=2x2x1)"
    model = create_model("mlp-lstm", obs, "Dict(a=3, b=box:2)", options=options)
    assert [(p.name, p.role, p.acting, p.required) for p in model.input_ports.values()] == [
        ("obs.action_mask", "obs", True, False),
        ("obs.image", "obs", True, True),
        ("prev_action.a", "prev_action", True, True),
        ("prev_action.b", "prev_action", True, True),
        ("action.a", "action", False, False),
        ("action.b", "action", False, False),
        ("prev_reward", "prev_reward", True, True),
        ("action_mask", "mask", True, False),
    ]
    assert model.input_ports["obs.image"].dtype == torch.uint8
    assert declared(model.state_ports) == {
        **dict.fromkeys(("h", "c"), ((1, 4), True)),
        **dict.fromkeys(("critic.h", "critic.c"), ((1, 4), False)),
    }
    assert declared(model.output_ports) == {
        "features": ((4,), False),
        "q": ((2,), False),
        "q_quantiles": ((2, 5), False),
        "logits": ((3,), True),
        "mean": ((2,), True),
        "log_std": ((2,), True),
    }
    lean = model.for_inference()
    for ports in ("input_ports", "state_ports"):
        assert list(getattr(lean, ports)) == [
            n for n, p in getattr(model, ports).items() if p.acting
        ]
    assert "q" not in lean.output_ports and model.critic is not None


def test_a_users_model_declares_nothing_and_has_ports_too():
    class Lean(type(create_model(f"{ROOT}/examples/recurrent.py:Elman"))):
        extra = True

        def initial_state(self, batch):
            own = {"count": torch.zeros(batch, dtype=torch.int64)} if self.extra else {}
            return super().initial_state(batch) | own

        def for_inference(self):
            lean = copy.copy(self)
            lean.extra = False
            return lean

    like = create_model("mlp")
    model = Lean(like.obs_space, like.act_space, size=5)
    assert declared(model.state_ports) == {"h": ((5,), True), "count": ((), False)}
    assert model.state_ports["count"].dtype == torch.int64
    assert list(model.for_inference().state_ports) == ["h"]
    assert declared(model.output_ports) == {"logits": ((2,), True), "value": ((), False)}


@pytest.mark.parametrize("how", ["subclass", "attribute", "hook"])
def test_one_step_is_a_call_for_one_step(how):
    model = lively("mlp-lstm", options=SMALL)
    family = type(model)

    def flipped(result):
        return result[0] | {"logits": -result[0]["logits"], "own": result[0]["value"]}, result[1]

    inputs, state = model.example_inputs(2, 1), model.initial_state(2)
    wanted = flipped(model(inputs, state, None))
    if how == "subclass":
        forward = lambda self, *given: flipped(family.forward(self, *given))  # noqa: E731
        model.__class__ = type("Flipped", (family,), {"forward": forward})
    elif how == "attribute":
        model.forward = lambda *given: flipped(family.forward(model, *given))
    else:
        model.register_forward_hook(lambda module, given, result: flipped(result))
    outputs, after = model.one_step({"obs": inputs["obs"][:, 0]}, state, None)
    close((outputs, after), ({n: x[:, 0] for n, x in wanted[0].items()}, wanted[1]))
    assert "own" in model.output_ports


@pytest.mark.parametrize(
    ("name", "act", "left_out", "cause"),
    [
        ("sac", "Tuple(box:1, box:1)", ["action.1"], "action.1 is missing"),
        ("rnd", "2", ["obs", "next_obs"], "obs is missing"),
        ("icm", "2", ["next_obs"], "next_obs is missing"),
    ],
)
def test_optional_inputs_come_whole_or_not_at_all(name, act, left_out, cause):
    model = create_model(name, "3", act)
    inputs = {n: x for n, x in model.example_inputs().items() if n not in left_out}
    with pytest.raises(rlzoo.RlzooError, match=cause):
        model(inputs)


@pytest.mark.parametrize("obs", ["5x6x2", "2x5x6"])
def test_either_layout_reads_both_as_channels_first(obs):
    options = {"encoder.hiddens": [3], "encoder.normalize": True}
    model = lively("mlp", obs, options=options | {"either_layout": ["obs"]})
    first = lively("mlp", "2x5x6", options=options)
    first.load_state_dict(model.state_dict())
    image = first.example_inputs(2, 3)["obs"]
    for given in (image, image.movedim(2, -1)):
        model.update_statistics({"obs": given})
        first.update_statistics({"obs": image})
        close(model({"obs": given}), first({"obs": image}))
