"""python -m tests.checkpoints.lerobot.record VERSION [FOLDER]: have LeRobot write and run policies.

VERSION is 3 or 4, for 0.3 and 0.4, from `make oracles slow-oracles`. Without a FOLDER it records
the small cases anew, and with one it writes all cases there.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from rlzoo.builders.backbone import import_timm
from tests.checkpoints.lerobot import folders
from tests.checkpoints.lerobot.folders import ENV, ENVS, RESET_AT, STATE, STEPS

ENTRIES = 2
# What LeRobot imports for data sets, training and robots. No policy calls any of it.
_UNUSED = (
    *("accelerate", "datasets", "datasets.utils", "datasets.utils.logging"),
    *("lerobot.datasets", "lerobot.datasets.utils", "lerobot.datasets.lerobot_dataset"),
    *("lerobot.configs.train", "lerobot.teleoperators", "lerobot.teleoperators.utils"),
)


def import_lerobot(version):
    oracles = Path(sys.prefix, "oracles")
    home = oracles / f"slow/lerobot_{version}"
    sys.path += map(str, (home, oracles / "slow/lerobot_needs", oracles / "diffusers"))
    # That makes torchvision importable beside a CPU build of torch.
    import_timm()
    for name in ("scheduling_ddim", "scheduling_ddpm"):
        importlib.import_module(f"diffusers.schedulers.{name}")
    sys.modules.update({name: MagicMock() for name in _UNUSED})
    # The package's own __init__ would import every other policy.
    sys.modules["lerobot.policies"] = package = ModuleType("lerobot.policies")
    package.__path__ = [str(home / "lerobot/policies")]


def dataset_statistics(shapes):
    found = {}
    for key, shape in (shapes | {"action": (ENTRIES,)}).items():
        shape = (3, 1, 1) if len(shape) == 3 else shape
        draws = torch.rand(200, *shape) * (1 + 3 * torch.rand(shape)) - torch.rand(shape)
        if key in (STATE, ENV):
            draws[:, 0] = 0.7
        draws = draws.double()
        own = {"mean": draws.mean(0), "std": draws.std(0), "count": torch.tensor([200])}
        own |= {"min": draws.amin(0), "max": draws.amax(0)}
        own |= {f"q{n:02}": draws.quantile(n / 100, 0) for n in (1, 10, 90, 99)}
        found[key] = {name: x.float() for name, x in own.items()}
    return found


@torch.no_grad()
def shake(policy):
    trained = dict(policy.named_parameters())
    for name, tensor in policy.state_dict().items():
        if folders.is_seeded(name):
            tensor.copy_(folders.seeded_tensor(name, tuple(tensor.shape)))
        elif name in trained and trained[name].requires_grad:
            fan_in = tensor[0].numel() if tensor.dim() > 1 else 1
            # Less would leave ACT's actions nearly deaf to its observations.
            size = 1.0 if policy.name == "act" and tensor.dim() > 1 else 0.3
            tensor.add_(torch.randn_like(tensor) * size / fan_in**0.5)


def write(name, folder):
    """Save the policy, and return its class."""
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature

    version, kind, shapes, settings = folders.CASES[name]
    modeling = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")
    policy_class = getattr(modeling, "ACTPolicy" if kind == "act" else "DiffusionPolicy")

    def feature(key, shape):
        role = "VISUAL" if len(shape) == 3 else "ENV" if key == ENV else "STATE"
        return PolicyFeature(FeatureType(role), shape)

    settings = settings | {"pretrained_backbone_weights": None, "device": "cpu"}
    if modes := settings.get("normalization_mapping"):
        settings["normalization_mapping"] = {k: NormalizationMode(x) for k, x in modes.items()}
    config = policy_class.config_class(
        input_features={key: feature(key, shape) for key, shape in shapes.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ENTRIES,))},
        **settings,
    )
    statistics = dataset_statistics(shapes)
    policy = policy_class(config, dataset_stats=statistics)
    shake(policy)
    policy.save_pretrained(folder)
    if version > 3:
        module = importlib.import_module(f"lerobot.policies.{kind}.processor_{kind}")
        for processor in getattr(module, f"make_{kind}_pre_post_processors")(config, statistics):
            processor.save_pretrained(folder)
    return policy_class


def processors(version, folder):
    if version == 3:
        return dict, torch.clone
    from lerobot.processor import PolicyProcessorPipeline, converters

    before = PolicyProcessorPipeline.from_pretrained(folder, "policy_preprocessor.json")
    after = PolicyProcessorPipeline.from_pretrained(
        folder,
        "policy_postprocessor.json",
        to_transition=converters.policy_action_to_transition,
        to_output=converters.transition_to_policy_action,
    )
    return before, after


def play(name, policy, before, after):
    """Its actions, and for Diffusion the noise that it would draw at each step."""
    observations, actions, noise = folders.observations(name), [], []
    for step in range(STEPS):
        if step in (0, RESET_AT):
            policy.reset()
        if policy.name == "diffusion":
            torch.manual_seed(step)
            count = 1 + policy.diffusion.num_inference_steps
            draws = [torch.randn(ENVS, policy.config.horizon, ENTRIES) for _ in range(count)]
            noise.append(torch.stack(draws, 1).numpy())
        torch.manual_seed(step)
        batch = before({key: torch.from_numpy(x[step]) for key, x in observations.items()})
        if STATE not in batch:
            # ACT looks at its device even where it is no feature.
            batch[STATE] = torch.zeros(0)
        actions.append(after(policy.select_action(batch)).numpy().copy())
    return {"actions": np.stack(actions), "noise": np.array(noise)}


def record(name, recording):
    torch.manual_seed(0)
    shutil.rmtree(recording, ignore_errors=True)
    policy = write(name, folder := recording / "policy").from_pretrained(folder, strict=True)
    played = play(name, policy, *processors(folders.CASES[name][0], folder))
    np.savez(recording / "played.npz", **played)
    tensors = load_file(file := folder / "model.safetensors")
    seeded = {key: list(x.shape) for key, x in tensors.items() if folders.is_seeded(key)}
    if seeded:
        file.unlink()
        save_file({key: x for key, x in tensors.items() if key not in seeded}, file)
    params = sum(p.numel() for p in policy.parameters() if p.requires_grad)
    (recording / "facts.json").write_text(json.dumps({"params": params, "seeded": seeded}) + "\n")


def main(version, folder=None):
    import_lerobot(version)
    for name, case in (folders.CASES if folder else folders.SMALL).items():
        if case[0] == int(version):
            record(name, Path(folder or folders.RECORDED) / name)


if __name__ == "__main__":
    main(*sys.argv[1:])
