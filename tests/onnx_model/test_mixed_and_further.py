"""One output with both kinds of action, and inputs besides the observation."""

import numpy as np
import pytest
from scipy.special import softmax

import rlzoo
from rlzoo import RlzooError
from rlzoo.spaces.describe import describe
from tests.onnx_model.graphs import acted, normal, written

OBS, MEANS, SCORES = normal(6, 4), normal(4, 2), normal(4, 3)
TUPLE, DICT = "Tuple(Box(-9,9,(2,)), discrete:3)", "Dict(a=discrete:3, b=Box(-9,9,(2,)))"
CHOSEN = "best = ArgMax<axis = 1>({}) d = Cast<to = 1>(best)"


def mixed(folder, width, body, **more):
    head = f"policy (float[N,4] obs) => (float[N,{width}] y)"
    text = f"{head} {{ m = MatMul(obs, means) s = MatMul(obs, scores) {body} }}"
    return written(folder, text, means=MEANS, scores=SCORES, **more)


def require_both(means, choices, formula=lambda x: x):
    np.testing.assert_allclose(means, formula(OBS @ MEANS), atol=1e-5)
    np.testing.assert_equal(choices, (OBS @ SCORES).argmax(1))


@pytest.mark.parametrize(
    "choice",
    [
        CHOSEN.format("s"),
        "p = Softmax(s) " + CHOSEN.format("p"),
        "drawn = Multinomial(s) d = Cast<to = 1>(drawn)",
    ],
)
@pytest.mark.parametrize("order", ["m, d", "d, m"])
def test_a_choice_beside_numbers_shows_in_the_graph(tmp_path, choice, order):
    path = mixed(tmp_path, 3, f"{choice} y = Concat<axis = 1>({order})")
    require_both(*acted(path, OBS).values())
    require_both(*acted(path, OBS, None, TUPLE))
    with pytest.raises(RlzooError, match="not of Tuple"):
        rlzoo.load(path, None, "Tuple(box:2, discrete:4)")


@pytest.mark.parametrize("scores", ["Identity", "Softmax", "LogSoftmax"])
def test_joined_parts_show_their_order_and_their_tanh(tmp_path, scores):
    path = mixed(tmp_path, 5, f"d = {scores}(s) t = Tanh(m) y = Concat<axis = 1>(d, t)")
    with pytest.raises(RlzooError, match=r"head\.rescale=true or"):
        rlzoo.load(path, None, TUPLE)
    options = {"head.rescale": True}
    require_both(*acted(path, OBS, None, TUPLE, options=options), lambda x: 9 * np.tanh(x))
    model = rlzoo.load(path, None, DICT, options=options)
    logits = model(inputs := model.example_inputs(3, 1))[0]["logits"].numpy()
    wanted = softmax(inputs["obs"].numpy() @ SCORES, -1)
    np.testing.assert_allclose(softmax(logits, -1), wanted, atol=1e-5)


@pytest.mark.parametrize("stds", [[], [normal(4, 2, seed=1)]])
def test_one_layer_is_split_by_a_tuple_and_asked_about_for_a_dict(tmp_path, stds):
    both = np.concatenate([MEANS, *stds, SCORES], 1)
    path = mixed(tmp_path, both.shape[1], "y = MatMul(obs, both)", both=both)
    require_both(*acted(path, OBS, None, TUPLE))
    assert ("log_std" in rlzoo.load(path, None, TUPLE).output_ports) == bool(stds)
    with pytest.raises(RlzooError, match=r"mean\+logits or logits\+mean.*--returns mean\+logits"):
        rlzoo.load(path, None, DICT)
    options = {"call.returns": "mean+logits"}
    found = acted(path, OBS, None, DICT, options=options)
    require_both(found["b"], found["a"])
    for act, cause in [(None, "Give the action space"), ("Tuple(box:2, discrete:9)", "do not fit")]:
        with pytest.raises(RlzooError, match=cause):
            rlzoo.load(path, None, act, options=options)


def test_a_choice_that_the_graph_hides_is_read_from_its_column(tmp_path):
    path = mixed(tmp_path, 3, f"{CHOSEN.format('s')} j = Concat<axis = 1>(d, m) y = Max(j, j)")
    require_both(*reversed(acted(path, OBS, None, "Tuple(discrete:3, Box(-9,9,(2,)))")))


TRACKER = """policy (float[1,1] time_step, float[1,4] obs)
    => (float[1,2] actions, float[1,1,3] pose) {
    actions = MatMul(obs, means) row = Cast<to = 7>(time_step) pose = Gather(poses, row) }"""


def test_an_input_that_the_action_does_not_read_may_be_left_out(cli, tmp_path):
    path = written(tmp_path, TRACKER, means=MEANS, poses=normal(9, 3))
    whole = {"obs": OBS, "time_step": np.ones((6, 1), np.float32)}
    for obs, space in [(OBS, None), (OBS, "4"), (whole, None)]:
        np.testing.assert_allclose(acted(path, obs, space), OBS @ MEANS, atol=1e-5)
    shown = cli("inspect", path, "--json").json
    assert (shown["params"]["total"], shown["ports"][0]["role"]) == (8, "always 0")
    cli("forward", path, "--env", "CartPole-v1", "--steps", 3)


@pytest.mark.parametrize("returns", [{}, {"call.returns": "action"}])
@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_a_time_that_the_action_reads_is_asked_for(tmp_path, dtype, returns):
    text = f"""policy (float[N,4] obs, {dtype}[N,1] t) => (float[N,2] y) {{
        m = MatMul(obs, means) time = Cast<to = 1>(t) y = Add(m, time) }}"""
    path, means = written(tmp_path, text, means=MEANS), OBS @ MEANS
    assert "'t'" in describe(rlzoo.load(path).obs_space)
    with pytest.raises(RlzooError, match=r"call\.further_input=step or"):
        rlzoo.load(path, "4")
    fixed = acted(path, OBS, "4", options={"call.further_input": 3})
    np.testing.assert_allclose(fixed, means + 3, atol=1e-5)
    model = rlzoo.load(path, options={"call.further_input": "step"} | returns)
    actor, time = rlzoo.Actor(model, num_envs=6, deterministic=True), np.zeros((6, 1))
    for step in range(4):
        reset = np.arange(6) == step
        time[reset] = 0
        np.testing.assert_allclose(actor(OBS, reset=reset), means + time, atol=1e-5)
        time += 1


def test_an_array_that_only_the_value_reads_may_be_left_out_and_no_other(tmp_path):
    text = """policy (float[N,4] obs, float[N,3] more) => (float[N,2] actions, float[N,1] value) {{
        actions = MatMul({}, means) value = MatMul(more, critic) }}"""
    path = written(tmp_path, text.format("obs"), means=MEANS, critic=normal(3, 1))
    assert "value" in rlzoo.load(path).output_ports
    assert "value" not in rlzoo.load(path, "4").output_ports
    path = written(tmp_path, text.format("more"), means=normal(3, 2), critic=normal(3, 1))
    with pytest.raises(RlzooError, match="takes the observation"):
        rlzoo.load(path, "4")
    with pytest.raises(RlzooError, match="has no effect"):
        rlzoo.load(path, options={"call.further_input": "step"})
