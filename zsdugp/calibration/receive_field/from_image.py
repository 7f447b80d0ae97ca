"""A receive field from magnitude images alone.

If no edge lies between two nearby voxels, the logarithm of their ratio is a difference of the field. A smooth field is
fitted to many such pairs. Its prior favours a constant Laplacian: the log sensitivity of one coil is nearly harmonic,
and that of a ring of coils is a bowl. The field can therefore rise steeply toward a coil, but hardly follow a lesion.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import avg_pool3d, normalize

from zsdugp.calibration.receive_field.voxels import Volume


@dataclass(frozen=True)
class ImageFieldConstants:
    """Empirical, from simulated heads and discs. Lengths are fractions of the tissue's largest extent."""

    max_size: int = 128  # voxels along each axis, after pooling
    # Tissue exceeds this multiple of the noise, and this fraction of the 99th percentile of the voxels that do.
    min_snr: float = 3
    min_intensity: float = 0.08
    min_voxel_count: int = 100  # with less tissue there is no estimate
    # Random straight paths join the pairs. One crosses an edge if its roughness, the largest deviation of a step from
    # their mean, exceeds the factor times this quantile of all paths' roughness.
    path_count: int = 16000
    path_lengths: tuple[float, float] = (0.04, 0.12)
    step_count: int = 4
    edge_factor: float = 1.5
    roughness_quantile: float = 0.3
    # The field is a sum of the cosines of lowest frequency in a box, which exceeds the tissue by the margin.
    basis_size: int = 160
    margin: float = 0.2
    grid_size: int = 96  # voxels along each axis of the box
    # Weights of the prior, per squared roughness, so that a textured image gets a stiffer field than a phantom.
    ridge_weight: float = 0.002
    laplacian_weight: float = 0.005
    laplacian_count: int = 2000  # tissue voxels at which it is evaluated
    min_roughness: float = 0.003
    # The scale of the Geman-McClure loss, as a difference of log intensity, in the first and last iteration.
    loss_scales: tuple[float, float] = (0.2, 0.03)
    iteration_count: int = 12


CONSTANTS = ImageFieldConstants()


def estimate_image_field(images: Sequence[Volume], noise_std: float) -> Volume | None:
    """Return the logarithm of the receive field, with a median of 0 in tissue, or None if `images` have no tissue.

    Args:
        images: the magnitudes of slices or volumes, in any orientations.
        noise_std: the noise of one voxel, in their units.
    """
    positions, values = map(torch.cat, zip(*map(_pool_voxels, images), strict=True))
    bright, axes = values[values > CONSTANTS.min_snr * noise_std], normalize(images[0].steps)
    peak = float(bright.kthvalue(math.ceil(0.99 * len(bright))).values) if len(bright) else math.inf
    is_tissue = values > max(CONSTANTS.min_snr * noise_std, CONSTANTS.min_intensity * peak)
    if is_tissue.sum() < CONSTANTS.min_voxel_count:
        return None
    positions, values = positions[is_tissue] @ axes.T, (values[is_tissue] / peak).log()
    low, high = positions.aminmax(dim=0)
    extent_mm = float((high - low).max())
    origin, lengths = low - CONSTANTS.margin * extent_mm, high - low + 2 * CONSTANTS.margin * extent_mm
    is_spanned = high - low > 1e-3 * extent_mm  # a single slice has no field along its normal

    orders = torch.cartesian_prod(*(torch.arange(32 if is_axis_spanned else 1) for is_axis_spanned in is_spanned))
    frequencies, indices = (orders * extent_mm / (2 * lengths)).norm(dim=1).sort(stable=True)
    orders, frequencies = orders[indices[: CONSTANTS.basis_size]], frequencies[: CONSTANTS.basis_size]

    def compute_basis(voxels: Tensor) -> Tensor:
        return _compute_cosines((positions[voxels] - origin) / lengths, orders).prod(0)

    paths = _draw_paths(positions / extent_mm, is_spanned)
    first, last, roughness = _select_pairs(paths, values)
    tissue_basis = compute_basis(paths[0, : CONSTANTS.laplacian_count])
    laplacian = ((tissue_basis - tissue_basis.mean(0)) * (2 * torch.pi * frequencies) ** 2).double()
    penalty = CONSTANTS.laplacian_weight * laplacian.T @ laplacian / len(laplacian)
    penalty += CONSTANTS.ridge_weight * (1 + frequencies**2).square().diag()
    pair_basis, differences = compute_basis(first) - compute_basis(last), values[first] - values[last]
    coefficients = _fit_differences(pair_basis, differences, roughness**2 * penalty)
    size, tissue_field = CONSTANTS.grid_size, tissue_basis @ coefficients
    along_z, along_y, along_x = _compute_cosines(torch.linspace(0, 1, size)[:, None].expand(-1, 3), orders)
    field = ((coefficients * along_z[:, None] * along_y) @ along_x.T).clamp(*tissue_field.aminmax())
    return Volume(field - tissue_field.median(), origin @ axes, axes * (lengths / (size - 1))[:, None])


def _pool_voxels(image: Volume) -> tuple[Tensor, Tensor]:
    """Return the positions (voxel, 3) and values (voxel,) of `image`, averaged down to at most `max_size` a side."""
    factors = [math.ceil(size / CONSTANTS.max_size) for size in image.values.shape]
    values, scales = avg_pool3d(image.values[None], factors)[0], torch.tensor(factors).float()
    pooled = Volume(values, image.origin + (scales - 1) / 2 @ image.steps, scales[:, None] * image.steps)
    return pooled.compute_positions().flatten(0, 2), values.flatten()


def _draw_paths(positions: Tensor, is_spanned: Tensor) -> Tensor:
    """Return the voxels (point, path) nearest to random line segments. `positions` (voxel, 3) are in extents."""
    generator, count = torch.Generator().manual_seed(0), CONSTANTS.path_count
    starts = positions[torch.randint(len(positions), (count,), generator=generator)]
    directions = normalize(torch.randn(count, 3, generator=generator) * is_spanned)
    offsets = torch.linspace(*CONSTANTS.path_lengths, count)[:, None] * directions
    points = starts + torch.linspace(0, 1, CONSTANTS.step_count + 1)[:, None, None] * offsets
    return torch.from_numpy(KDTree(positions.numpy(), balanced_tree=False).query(points.numpy())[1])


def _select_pairs(paths: Tensor, values: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return both ends (pair,) of the `paths` that cross no edge of `values` (voxel,), and their nominal roughness."""
    paths = paths[:, paths[0] != paths[-1]]
    steps = values[paths].diff(dim=0)
    roughness = (steps - steps.mean(0)).abs().amax(0)
    nominal = max(float(roughness.quantile(CONSTANTS.roughness_quantile)), CONSTANTS.min_roughness)
    paths = paths[:, roughness < CONSTANTS.edge_factor * nominal]
    return paths[0], paths[-1], nominal


def _compute_cosines(coordinates: Tensor, orders: Tensor) -> Tensor:
    """Return the factors (3, point, function) of the basis `orders` (function, 3) at `coordinates` (point, 3)."""
    return torch.cos(torch.pi * coordinates.T[:, :, None] * orders.T[:, None])


def _fit_differences(basis: Tensor, differences: Tensor, penalty: Tensor) -> Tensor:
    """Return the coefficients (function,) that fit `differences` (pair,), by iteratively reweighted least squares.

    `basis` is (pair, function), and the quadratic `penalty` is (function, function) in double precision.
    """
    coefficients = torch.zeros(len(penalty))
    first_exponent, last_exponent = map(math.log10, CONSTANTS.loss_scales)
    for scale in torch.logspace(first_exponent, last_exponent, CONSTANTS.iteration_count):
        weights = 1 / (1 + ((differences - basis @ coefficients) / scale) ** 2) ** 2
        weighted = basis.T * (weights / weights.sum())
        coefficients = torch.linalg.solve(weighted @ basis + penalty, (weighted @ differences).double()).float()
    return coefficients
