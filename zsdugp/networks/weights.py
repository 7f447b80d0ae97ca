"""The network's weights as one half-precision vector, which NumPy stores without pickle."""

from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zsdugp.networks.unrolled import UnrolledNetwork

INITIAL_WEIGHTS_PATH = Path(__file__).with_name("initial_weights.npy")


def flatten_weights(network: torch.nn.Module) -> Tensor:
    """Return all parameters of `network` as float16 (weight,) on the CPU."""
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).half().cpu()


def build_network(weights: Tensor, device: torch.device) -> UnrolledNetwork:
    """Return a new trainable network on `device`, with the `weights` (weight,) of `flatten_weights`."""
    with device:
        network = UnrolledNetwork()
    parameters = list(network.parameters())
    parts = weights.to(device).split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.detach().copy_(part.view(parameter.shape))
    return network


@lru_cache(maxsize=4)
def get_network(weights: Tensor, device: torch.device) -> UnrolledNetwork:
    """Return a frozen network on `device`, which all slices and threads with the same `weights` object share."""
    return build_network(weights, device).requires_grad_(False)


def load_weights(path: Path) -> Tensor:
    """Read the weights (weight,) from the `.npy` file at `path`."""
    return torch.from_numpy(np.load(path, allow_pickle=False))


@cache
def get_initial_weights() -> Tensor:
    """Return the shipped weights. Every call returns the same object, which is the cache key of `get_network`."""
    return load_weights(INITIAL_WEIGHTS_PATH)
