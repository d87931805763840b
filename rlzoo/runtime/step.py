"""The one-step function that every back end and every exported file runs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rlzoo.contract.action_distribution import scores_of
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError, choose
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, float_reference

STATE, NEXT_STATE = "state.", "next_state."
GUMBEL, NORMAL, EXPLORATION = "noise.gumbel", "noise.normal", "exploration"
POLICY = "policy"

# int8 weights exist only inside ONNX Runtime; the model that it starts from is float32.
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.float32,
}
_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return choose("dtype", _DTYPE_SPELLINGS.get(name.lower(), name), DTYPES)


def snapshot(model: Model, device: torch.device, dtype: str) -> Model:
    """A copy in eval mode that later training of `model` does not change."""
    require_model(model)
    if float_reference(model).is_meta:
        raise RlzooError(f"{model.name} is on the meta device, so it has no weights to run.")
    model.require_batch_first()
    twin = copied(model, model.name).eval().requires_grad_(False).to(device)
    # Casting only when it must leaves float64 statistics as they are.
    return twin if float_reference(twin).dtype == DTYPES[dtype] else twin.to(DTYPES[dtype])


class Step(nn.Module):
    """Flat dict in, flat dict out, with no time axis.

    In: the model's inputs, `state.<name>`, `reset` and, to sample, noise.
    Out: `action` and `next_state.<name>`; with `record`, also `sample`, `log_prob` and `value`;
    with `expose`, also `policy`, which joins the outputs that decided the action.
    """

    def __init__(
        self, model: Model, *, sample: bool, record: bool = False, expose: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.sample = sample
        self.record = record
        self.expose = expose
        self.state_keys = {name: STATE + name for name in model.state_shapes()}
        self.own_keys = {*self.state_keys.values(), "reset", GUMBEL, NORMAL, EXPLORATION}
        self.compute = float_reference(model).dtype
        self.eval()

    def forward(self, feeds: Inputs) -> Tensors:
        model = self.model
        inputs = {key: value for key, value in feeds.items() if key not in self.own_keys}
        state = {name: feeds[key] for name, key in self.state_keys.items()}
        if self.compute != torch.float32:
            state = {
                n: v.to(self.compute) if v.is_floating_point() else v for n, v in state.items()
            }
        outputs, after = model.one_step(inputs, state, feeds.get("reset"))
        if self.compute != torch.float32:
            outputs = {name: at_least_float32(value) for name, value in outputs.items()}
        if EXPLORATION in feeds:
            outputs[EXPLORATION] = feeds[EXPLORATION]
        dist = model.distribution(outputs)
        if self.sample:
            sample = dist.sample_leaves(feeds.get(GUMBEL), feeds.get(NORMAL))
        else:
            sample = dist.mode_leaves()
        action = dist.fit_leaves(sample)
        result = {leaf.key("action"): action[leaf] for leaf in dist.layout.leaves}
        if self.record:
            result |= {leaf.key("sample"): value.clone() for leaf, value in sample.items()}
            normal = feeds.get(NORMAL)
            if normal is None and dist.continuous:
                normal = torch.zeros_like(dist.mean)
            result["log_prob"] = dist.log_prob_of_leaves(sample, normal)
            if "value" in outputs:
                result["value"] = outputs["value"]
        if self.expose:
            result[POLICY] = policy_outputs(outputs)
        for name in self.state_keys:
            result[NEXT_STATE + name] = at_least_float32(after[name])
        return result


def policy_outputs(outputs: Mapping[str, Tensor]) -> Tensor:
    """Logits or Q-values, means and log-stds, side by side."""
    parts = (scores_of(outputs), outputs.get("mean"), outputs.get("log_std"))
    return torch.cat([part for part in parts if part is not None], -1)


def example_feeds(model: Model, batch: int, seed: int = 0) -> Tensors:
    """Random inputs for a deterministic Step of `model`, with the initial state and no reset."""
    inputs = model.example_inputs(batch, 1, seed=seed)
    feeds = {
        name: value[:, 0].contiguous()
        for name, value in inputs.items()
        if name.partition(".")[0] not in ("action", "next_obs")
    }
    state = model.initial_state(batch)
    if state or any(name.startswith("prev_") for name in model.reads):
        feeds["reset"] = torch.zeros(batch, dtype=torch.bool, device=float_reference(model).device)
    # Cloned, since one tensor used for two entries exports without error and wrongly.
    return feeds | {STATE + name: at_least_float32(x).detach().clone() for name, x in state.items()}
