"""Conversion of a caller's arrays to tensors, with errors that name the argument."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from zsdugp.errors import InputError

Array = np.ndarray | Tensor
ArrayT = TypeVar("ArrayT", np.ndarray, Tensor)


def to_tensor(name: str, array: Any) -> Tensor:
    """Return the argument `name` as a CPU tensor, without a copy where possible."""
    if isinstance(array, Tensor):
        return array.detach().cpu()
    values = np.asarray(array)
    if values.dtype.kind not in "biufc" or values.dtype.char in "gG":  # torch has no long doubles
        raise InputError(f"{name} has type {values.dtype}; pass an array of numbers, in at most double precision")
    # torch takes no read-only, reversed or byte-swapped arrays.
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def to_complex_tensor(name: str, array: Any, allows_real: bool = True) -> Tensor:
    """Return the argument `name` as a finite complex64 CPU tensor."""
    values = to_tensor(name, array)
    if not (allows_real or values.is_complex()):
        raise InputError(f"{name} is real; pass complex k-space, not an image or separate real and imaginary parts")
    values = values.to(torch.complex64).resolve_conj()
    if values.numel() and not torch.stack(torch.view_as_real(values).aminmax()).isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values; correct their source, or set them to zero to skip them")
    return values


def broadcast_argument(name: str, array: Tensor, shape: Sequence[int], axis_names: str) -> Tensor:
    """Return the argument `name` broadcast to `shape`, whose axes an error calls `axis_names`."""
    try:
        return array.broadcast_to(shape)
    except RuntimeError:
        raise InputError(
            f"{name} has shape {tuple(array.shape)}, which does not broadcast to ({axis_names}) = {tuple(shape)}"
        ) from None
