"""What differs between a CPU and a GPU. The numerical code is the same on both."""

import torch
from torch import Tensor

from zsdugp.errors import DeviceError

CPU = torch.device("cpu")
# Complex samples that one batch of slices may hold.
_GPU_BATCH_SAMPLES, _CPU_BATCH_SAMPLES = 2**25, 2**17


def select_device(name: str) -> torch.device:
    """Return the device that the setting `device` names."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= gpu_count:
            raise DeviceError(f"device {name} is not available: torch sees {gpu_count} CUDA devices; use auto or cpu")
    return device


def upload_tensor(array: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU array to `device`. Pinned memory makes that several times faster, and asynchronous."""
    if device.type == "cuda" and array.is_cpu:
        array = torch.empty(array.shape, dtype=array.dtype, pin_memory=True).copy_(array)
    return array.to(device, non_blocking=device.type == "cuda")


def prefers_few_launches(device: torch.device) -> bool:
    """Return whether few large operations are faster (GPU) than small ones that stay in the cache (CPU)."""
    return device.type != "cpu"


def get_batch_size(device: torch.device, samples_per_item: int) -> int:
    """Return how many slices or coils to process at once."""
    sample_count = _GPU_BATCH_SAMPLES if prefers_few_launches(device) else _CPU_BATCH_SAMPLES
    return max(1, sample_count // samples_per_item)
