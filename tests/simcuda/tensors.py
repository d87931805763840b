"""Tensors that say that they are on cuda:0, and CUDA's rules for the operators on them."""

from contextlib import nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from tests.simcuda import graphs
from tests.simcuda.kernels import CUDA_ONLY

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their result is a Python value, or has a shape that depends on the values.
_WAITING = {
    aten._linalg_check_errors,
    aten._local_scalar_dense,
    aten._unique2,
    aten.allclose,
    aten.bincount,
    aten.equal,
    aten.histc,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


class DeviceTensor(torch.Tensor):
    """`held` is a CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            held.shape,
            strides=held.stride(),
            storage_offset=held.storage_offset(),
            dtype=held.dtype,
            device=DEVICE,
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.held})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self.detach().cpu().numpy()


class Factories(TorchDispatchMode):
    """Also sees the operators that are given no DeviceTensor, such as zeros(3, device="cuda")."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _dispatch(func, args, kwargs):
    given = tree_leaves((args, kwargs))
    on_device = [x for x in given if isinstance(x, DeviceTensor)]
    if not on_device and not any(isinstance(x, torch.device) and x.type == "cuda" for x in given):
        return func(*args, **kwargs)
    if _is_composite(func):
        # In inference mode these arrive whole, and they choose their kernels by the device.
        with Factories():
            return func._op_dk(_COMPOSITE, *args, **kwargs)
    on_host = [x for x in given if torch.is_tensor(x) and not isinstance(x, DeviceTensor)]
    ends_on_device = (kwargs.get("device") or DEVICE).type == "cuda"
    _require_one_device(func, args, on_device, on_host)
    if func.overloadpacket is aten._to_copy and bool(on_device) != ends_on_device:
        graphs.wait("a copy between the host and the device")
    elif _waits(func, args, kwargs, on_host):
        graphs.wait(func)
    results = _compute(func, args, kwargs)
    if not func._schema.returns:
        return None
    if func._schema.is_mutable and func.overloadpacket.__name__.endswith("_"):
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, DeviceTensor(results))
        return args[0]
    if "out" in kwargs:
        return kwargs["out"]
    if not ends_on_device:
        return results
    # A view is an inference tensor exactly if its base is.
    with torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext():
        return tree_map(lambda x: DeviceTensor(x) if torch.is_tensor(x) else x, results)


@cache
def _is_composite(func):
    name = func.name()
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def _require_one_device(func, args, on_device, on_host):
    """Only copies, indices and scalars that are read may come from the host."""
    operator = func.overloadpacket
    if operator in (aten._to_copy, aten.copy_) or operator.__name__.endswith("_like"):
        return
    if operator in _INDEXING:
        if not isinstance(args[0], DeviceTensor):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        on_host = [x for x in on_host if not any(x is index for index in args[1])]
    if on_device and any(x.dim() or (func._schema.is_mutable and x is args[0]) for x in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def _waits(func, args, kwargs, on_host):
    operator = func.overloadpacket
    if operator is aten.copy_ and on_host:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return not (non_blocking and hasattr(on_host[0].untyped_storage(), "pinned"))
    if operator in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not all(isinstance(index, DeviceTensor) for index in indices):
            return True
        # x[mask] = 0 becomes masked_fill. Any other mask is first turned into positions.
        fills = operator is not aten.index and len(indices) == 1 and bool(on_host)
        return not fills and any(index.dtype == torch.bool for index in indices)
    if operator is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return operator in _WAITING


def _compute(func, args, kwargs):
    graphs.finish_replays()
    graph = graphs.being_captured()

    def on_cpu(x):
        if isinstance(x, DeviceTensor):
            return x.held
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if graph and torch.is_tensor(x) and func.overloadpacket is not aten.copy_:
            # A scalar on the host is an argument of the kernel: a graph keeps the value it had.
            return x.clone()
        return x

    args, kwargs = tree_map(on_cpu, (args, kwargs))
    kernel = CUDA_ONLY.get(func.overloadpacket, func)
    recorded = graph and not func.is_view and torch.Tag.inplace_view not in func.tags
    with torch.inference_mode(False), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        if recorded and func._schema.is_mutable:
            graph.overwritten += [(x, x.clone()) for x in tree_leaves(kwargs.get("out", args[0]))]
        results = kernel(*args, **kwargs)
    if recorded:
        graph.kernels.append((kernel, args, kwargs, results))
    return results
