"""An accelerator that is emulated on the CPU. It enforces CUDA's rules for mixing devices, and records host reads."""

import traceback
from collections import Counter
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
# These accept indices on the CPU.
INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their results, or the size of their results.
SYNCHRONISING_OPERATIONS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._linalg_check_errors}


@cache
def get_device():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(rename="emulated")
    return torch.device("emulated", 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=get_device(), **layout)
        torch._C._set_conj(tensor, values.is_conj())
        torch._C._set_neg(tensor, values.is_neg())
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError(f"{operation} ran outside emulate_device")

    def tolist(self):
        return self.cpu().tolist()


class DeviceMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.host_reads = Counter()  # by the names of the calling functions

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), operation.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        returns_device = kwargs["device"].type != "cpu" if kwargs.get("device") else bool(on_device)
        if not on_device and not returns_device:
            return operation(*args, **kwargs)
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        is_indexing = packet in INDEXING_OPERATIONS and isinstance(args[0], DeviceTensor)
        operands = [args[0], *args[2:3]] if is_indexing else tensors
        has_cpu_operand = any(each.ndim and not isinstance(each, DeviceTensor) for each in operands)
        if on_device and has_cpu_operand and packet is not aten.copy_:
            raise RuntimeError(f"{operation} got tensors on two devices")
        has_mask = is_indexing and any(isinstance(each, DeviceTensor) and each.dtype == torch.bool for each in args[1])
        if packet in SYNCHRONISING_OPERATIONS or has_mask or (on_device and not returns_device):
            self.host_reads[tuple(frame.f_code.co_name for frame, _ in traceback.walk_stack(None))] += 1
        args_on_cpu, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.values_on_cpu, (args, kwargs))
        result = operation(*args_on_cpu, **kwargs)
        if packet.__name__.endswith("_"):
            return args[0]
        return tree_map(lambda leaf: DeviceTensor(leaf) if returns_device and torch.is_tensor(leaf) else leaf, result)


@contextmanager
def emulate_device():
    """Yield the mode whose tensors are on `get_device()`."""
    get_device()
    # Otherwise `torch.tensor` would copy to the device without passing through the mode.
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        with DeviceMode() as mode, torch.autograd.set_multithreading_enabled(False):
            yield mode
    finally:
        torch._C._set_only_lift_cpu_tensors(False)
