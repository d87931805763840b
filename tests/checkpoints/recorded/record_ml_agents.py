"""ML-Agents' checkpoints, each with the ONNX file that was exported with it. See recording.py."""

import functools
import itertools

import numpy as np
import onnxruntime
import torch

# It was written for the NumPy and the ONNX exporter of its time.
np.float = float
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)

# ruff: noqa: E402
from mlagents.trainers import settings
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.poca.optimizer_torch import POCASettings, TorchPOCAOptimizer
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.ppo.optimizer_torch import PPOSettings, TorchPPOOptimizer
from mlagents.trainers.sac.optimizer_torch import SACSettings, TorchSACOptimizer
from mlagents.trainers.torch_entities.networks import SharedActorCritic, SimpleActor
from mlagents_envs import base_env

from tests.checkpoints.recorded.recording import Recorder

recorder = Recorder()
torch.manual_seed(recorder.is_live)
TRAINERS = {
    "ppo": (TorchPPOOptimizer, PPOSettings),
    "sac": (TorchSACOptimizer, SACSettings),
    "poca": (TorchPOCAOptimizer, POCASettings),
}
MEMORY = settings.NetworkSettings.MemorySettings(sequence_length=4, memory_size=6)


def sensor(shape):
    kinds = base_env.DimensionProperty
    axes = (kinds.NONE, kinds.TRANSLATIONAL_EQUIVARIANCE, kinds.TRANSLATIONAL_EQUIVARIANCE)
    return base_env.ObservationSpec(shape, axes[: len(shape)], base_env.ObservationType.DEFAULT, "")


@torch.no_grad()
def shake(networks):
    """Returns the number of their parameters."""
    trained = {id(x): x for net in networks for x in net.parameters() if x.requires_grad}
    for tensor in trained.values():
        tensor.copy_(torch.from_numpy(recorder.shaken(tensor.detach().numpy().T).T))
    for module in (module for net in networks for module in net.modules()):
        if hasattr(module, "running_variance"):
            size = len(module.running_mean)
            module.update(torch.randn(20, size) * torch.linspace(0.1, 2, size) + 0.5)
    return sum(tensor.numel() for tensor in trained.values())


def twin(path, policy, shapes, squash):
    """A step by the ONNX file, one row at a time since its memory has no batch axis."""
    session, memories = onnxruntime.InferenceSession(path), {}
    spec, inputs = policy.behavior_spec.action_spec, {x.name for x in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]

    def one(row, parts):
        feeds = {f"obs_{number}": x[None] for number, x in enumerate(parts)}
        feeds["action_masks"] = np.ones((1, sum(spec.discrete_branches)), np.float32)
        start = np.zeros((1, 1, policy.export_memory_size), np.float32)
        feeds["recurrent_in"] = memories.get(row, start)
        results = session.run(names, {name: x for name, x in feeds.items() if name in inputs})
        results = dict(zip(names, results, strict=True))
        memories[row] = results.get("recurrent_out")
        means = results.get("deterministic_continuous_actions", [[]])[0]
        choices = results.get("deterministic_discrete_actions", [[]])[0]
        return np.concatenate([np.tanh(means) if squash else means, choices])

    def step(obs):
        if isinstance(obs, dict):
            parts = [obs[f"obs_{number}"] for number in range(len(shapes))]
        else:
            parts = np.split(obs, list(itertools.accumulate(x[0] for x in shapes[:-1])), 1)
        actions = np.stack([one(*pair) for pair in enumerate(zip(*parts, strict=True))])
        is_one_choice = not spec.continuous_size and spec.discrete_size == 1
        return {"action": actions[:, 0] if is_one_choice else actions}

    return step


def case(name, shapes, means, branches, trainer="ppo", *, keys=False, last=None, **network):
    rewards = {settings.RewardSignalType.EXTRINSIC: settings.RewardSignalSettings()}
    if network.pop("curious", False):
        small = settings.NetworkSettings(hidden_units=4)
        rewards[settings.RewardSignalType.CURIOSITY] = settings.CuriositySettings(
            network_settings=small
        )
    optimizer, own = TRAINERS[trainer]
    shared = {"shared_critic": True} if network.pop("shared", False) else {}
    config = settings.TrainerSettings(
        trainer_type=trainer,
        hyperparameters=own(**shared),
        network_settings=settings.NetworkSettings(hidden_units=6, **network),
        reward_signals=rewards,
    )
    spec = base_env.BehaviorSpec(list(map(sensor, shapes)), base_env.ActionSpec(means, branches))
    arguments = dict.fromkeys(("conditional_sigma", "tanh_squash"), trainer == "sac")
    arguments |= {"stream_names": ["extrinsic"]} if shared else {}
    actor = SharedActorCritic if shared else SimpleActor
    policy = TorchPolicy(0, spec, config.network_settings, actor, arguments)
    saver = TorchModelSaver(config, str(recorder.folder / name))
    saver.register(policy)
    saver.register(optimizer(policy, config))
    counted = ("Policy", "Optimizer:critic", "Optimizer:q_network", "Optimizer:value_network")
    params = shake([module for key, module in saver.modules.items() if key in counted])
    path, _ = saver.save_checkpoint("Agent", 1)
    step = twin(path, policy, shapes, last == "tanh")
    # The checkpoint under the name of its step is the same again.
    (recorder.folder / name / "Agent-1.pt").unlink()
    answers = {"options": {"head.mean_activation": last}} if last else {}
    asks = ["head.mean_activation"] if last else []
    shape = shapes[0] if len(shapes) == 1 else (sum(x[0] for x in shapes),)
    if keys:
        shape = {f"obs_{number}": own for number, own in enumerate(shapes)}
        boxes = (f"{key}=Box(-9,9,{own})" for key, own in shape.items())
        answers["obs_space"] = f"Dict({', '.join(boxes)})"
    if any(len(own) == 3 for own in shapes):
        asks.append("obs")
        answers.setdefault("obs_space", f"Box(-9,9,{shape})")
    recorder.add(f"{name}/checkpoint.pt", shape, params, step, asks=asks, **answers)


VECTORS, CAMERA = [(3,), (2,)], (1, 20, 24)
case("ppo", VECTORS, 2, (), normalize=True)
case("branches_memory", VECTORS, 0, (3, 2), keys=True, memory=MEMORY)
case("mixed_shared", VECTORS[:1], 2, (3,), shared=True, normalize=True, num_layers=1)
case("sac", VECTORS, 2, (), "sac", last="tanh")
if recorder.is_live:
    kinds = settings.EncoderType
    case("sac_bare_mean", VECTORS, 2, (), "sac", last="none", normalize=True)
    case("sac_mixed", VECTORS, 2, (3, 2), "sac", last="tanh", memory=MEMORY)
    case("poca", VECTORS, 0, (4,), "poca", normalize=True)
    case("curious", VECTORS, 2, (), curious=True, num_layers=3)
    case("many_sensors", [(2,)] * 12, 2, (), keys=True, normalize=True)
    case("camera", [CAMERA], 2, ())
    case("camera_between", [(3,), CAMERA, (2,)], 0, (3,), keys=True, normalize=True)
    case("camera_first", [CAMERA, (2,)], 2, (), "sac", keys=True, last="tanh")
    case("match3", [(2, 6, 7), (2, 5, 5)], 2, (), keys=True, vis_encode_type=kinds.MATCH3)
    case("nature", [(3, 36, 40)], 2, (), vis_encode_type=kinds.NATURE_CNN)
    case("flat", [(2, 3, 4), (2,)], 2, (), keys=True, vis_encode_type=kinds.FULLY_CONNECTED)
