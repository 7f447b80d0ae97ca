"""Inputs for the operator tests."""

import torch

from tests.helpers import make_random_complex

# (z, y, x): even, odd and non-square slices, and volumes.
SHAPES = [(1, 8, 8), (1, 9, 7), (1, 10, 13), (4, 7, 8), (5, 8, 9)]


def make_random_tensor(*shape, seed=0):
    """Return a complex128 tensor of `shape`."""
    return torch.from_numpy(make_random_complex(*shape, seed=seed))
