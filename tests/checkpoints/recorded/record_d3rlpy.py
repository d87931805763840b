"""d3rlpy's .d3 files, and those of `save_model`. See recording.py."""

import dataclasses
import json

import numpy as np
import torch
from d3rlpy import algos, models, preprocessing
from d3rlpy.base import LearnableConfigWithShape

from tests.checkpoints.recorded.recording import Recorder

recorder = Recorder()
torch.manual_seed(recorder.is_live)
COUNTED = ("policy", "imitator", "q_funcs", "value_func")
LOW, HIGH = np.array([-3.0, 0.0, -1.0, 0.5]), np.array([3.0, 0.1, 2.0, 4.0])
STANDARD = preprocessing.StandardObservationScaler(mean=LOW, std=HIGH)
MIN_MAX = preprocessing.MinMaxObservationScaler(minimum=LOW, maximum=HIGH)
BOUNDS = preprocessing.MinMaxActionScaler(minimum=LOW[:2], maximum=HIGH[:2])
PIXELS = preprocessing.PixelObservationScaler()


def vector(**settings):
    return models.VectorEncoderFactory([6, 5], **settings)


def case(name, kind, encoder, shape=(4,), *, inner=None, asks=(), answers=None, **settings):
    """`inner` saves only the state dicts: "beside" their params.json, or "alone"."""
    fields = [field.name for field in dataclasses.fields(kind)]
    settings |= {key: encoder for key in fields if key.endswith("encoder_factory")}
    algorithm = kind(**settings).create("cpu")
    is_discrete = algorithm.get_action_type().name == "DISCRETE"
    algorithm.create_impl(shape, size := 3 if is_discrete else 2)
    modules = [module for key, module in vars(algorithm.impl.modules).items() if key in COUNTED]
    trained = {id(x): x for module in modules for x in module.parameters()}
    with torch.no_grad():
        for tensor in trained.values():
            tensor.copy_(torch.from_numpy(recorder.shaken(tensor.detach().numpy().T).T))
        for key, buffer in (pair for module in modules for pair in module.named_buffers()):
            if "running" in key:
                buffer.uniform_(0.3, 2)
    (recorder.folder / name).mkdir()
    file = f"{name}/model.pt" if inner else f"{name}/model.d3"
    (algorithm.save_model if inner else algorithm.save)(str(recorder.folder / file))
    if inner == "beside":
        config = LearnableConfigWithShape(shape, size, algorithm.config).serialize_to_dict()
        (recorder.folder / name / "params.json").write_text(json.dumps(config))

    def step(obs):
        results = {"action": algorithm.predict(obs)}
        if is_discrete and not hasattr(algorithm.impl.modules, "policy") and "BC" not in str(kind):
            each = (algorithm.predict_value(obs, np.full(len(obs), n)) for n in range(size))
            results["q"] = np.stack(list(each), 1)
        policy = getattr(algorithm.impl.modules, "policy", None)
        if hasattr(policy, "_logstd") and not algorithm.observation_scaler:
            results["log_std"] = policy(torch.from_numpy(obs)).logstd.detach().expand(len(obs), -1)
        return results

    params, pixels = sum(x.numel() for x in trained.values()), len(shape) == 3
    recorder.add(file, shape, params, step, asks=asks, pixels=pixels, **answers or {})


RELU = {"options": {"encoder.activation": "relu"}, "normalize": "none"}
QUANTILES = models.QRQFunctionFactory(n_quantiles=4)
case("cql", algos.CQLConfig, vector(), observation_scaler=STANDARD, action_scaler=BOUNDS)
case("iql", algos.IQLConfig, vector(activation="swish", use_layer_norm=True), inner="beside")
case("dqns", algos.DQNConfig, vector(use_batch_norm=True), n_critics=2, q_func_factory=QUANTILES)
case("bc", algos.DiscreteBCConfig, vector(last_activation="tanh"), observation_scaler=MIN_MAX)
ASKS, WIDE = ["act", "encoder.activation", "normalize"], "Box([-3,0],[3,0.1])"
SCALED = RELU | {"act_space": WIDE, "options": RELU["options"] | {"head.rescale": True}}
case(
    "td3", algos.TD3Config, vector(), inner="alone", asks=ASKS, answers=SCALED, action_scaler=BOUNDS
)
if recorder.is_live:
    names = "AWAC BC CalQL DDPG PRDC ReBRAC SAC TD3PlusBC DoubleDQN NFQ DiscreteCQL DiscreteSAC"
    for each in names.split():
        kind = getattr(algos, f"{each}Config")
        case(each, kind, models.DefaultEncoderFactory("gelu"))
        is_discrete = kind().create("cpu").get_action_type().name == "DISCRETE"
        told = RELU | {"act_space": "3" if is_discrete else "Box(-1,1,(2,))"}
        asks = ASKS[1:] if each == "DiscreteSAC" else ASKS
        case(f"{each}_alone", kind, vector(), inner="alone", asks=asks, answers=told)
    case("stochastic_bc", algos.BCConfig, vector(), policy_type="stochastic", action_scaler=BOUNDS)
    case("dropout", algos.SACConfig, vector(dropout_rate=0.3, exclude_last_activation=True))
    case("quantile_critics", algos.SACConfig, vector(use_batch_norm=True), q_func_factory=QUANTILES)
    shared = models.MeanQFunctionFactory(share_encoder=True)
    case("shared", algos.DQNConfig, vector(use_layer_norm=True), n_critics=3, q_func_factory=shared)
    small = models.PixelEncoderFactory([[4, 3, 2], [5, 2, 1]], 7, "tanh", use_batch_norm=True)
    case("pixels", algos.DQNConfig, small, (2, 9, 11), n_critics=2, observation_scaler=PIXELS)
    case("pixels_sac", algos.SACConfig, small, (2, 9, 11), observation_scaler=PIXELS)
    nature = models.DefaultEncoderFactory()
    case("nature", algos.DiscreteBCConfig, nature, (2, 36, 44), observation_scaler=PIXELS)
