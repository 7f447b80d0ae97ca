"""Conversion of a `Problem` to the input of the unrolled network."""

from dataclasses import replace

from zsdugp.backend.device import upload_tensor
from zsdugp.data.problem import Problem
from zsdugp.networks.features import NetworkInput
from zsdugp.operators.fourier import mirror_grid


def find_network_axes(problem: Problem) -> tuple[int, int]:
    """Return the most undersampled axis of `problem` and the longest other in-plane axis: the network's y and x."""
    extents = problem.sampling.extents[0]
    row_axis = min((-2, -1, -3), key=lambda axis: extents[axis].fraction / extents[axis].step)
    column_axis = max((axis for axis in (-1, -2) if axis != row_axis), key=lambda axis: extents[axis].size)
    return row_axis, column_axis


def build_input(problem: Problem) -> NetworkInput:
    """Return the input for all slices of `problem`, whose most undersampled axis must be y."""
    if problem.sample_weights is None:
        is_skipped = upload_tensor(~problem.sampling.covered[None, :: problem.set_count], problem.kspace.device)
    else:  # the weights may be centred on the echo, unlike the mask
        is_skipped = problem.sample_weights == 0
    return NetworkInput(problem.encoding, problem.zero_filled, problem.background_mask, is_skipped.float())


def build_central_input(problem: Problem) -> NetworkInput:
    """Return the input for the central slice of `problem`."""
    slice_count, contrast_count = problem.kspace.shape[:2]
    return build_input(problem if slice_count == 1 else problem.select([slice_count // 2], [*range(contrast_count)]))


def build_mirrored_input(problem: Problem) -> NetworkInput:
    """Return the input for the mirrored, conjugated image of `problem`, which has the same sampling mask."""
    kspace, maps = (array.conj().resolve_conj() for array in (problem.kspace, mirror_grid(problem.maps)))
    return build_input(replace(problem, kspace=kspace, maps=maps, background_mask=mirror_grid(problem.background_mask)))
