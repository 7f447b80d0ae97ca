"""A volume as independent planes: transformed along a fully sampled axis, and placed on the grid a few at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from zsdugp.calibration.phase_reference import get_window_shape, select_phase_coil
from zsdugp.data.kspace import KSpace
from zsdugp.data.lines import BLOCK_LINE_COUNT, Lines
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import GRID, crop_or_pad, to_image


class VolumePlanes:
    """The `SliceSource` of one volume's planes.

    Args:
        volume: dense, or as lines, which are then overwritten.
        plane_mask: (1, contrast, z, y, x), the mask of the planes. Its size along `axis` is their count.
        axis: the axis across the planes, from -3 (z) to -1 (x).
    """

    def __init__(self, volume: KSpace, plane_mask: Tensor, axis: int) -> None:
        self._axis, self._grid, plane_count = axis, list(plane_mask.shape[-3:]), plane_mask.shape[axis]
        lines = {"samples": volume.lines or Lines.from_dense(volume.samples[0], volume.mask[0])}
        if volume.noise_realisation is not None:
            lines["noise_realisation"] = Lines.from_dense(volume.noise_realisation[0], volume.mask[0])
        lines["samples"].apply_mask(volume.mask[0])
        self._inputs = _cut_calibration(volume, lines["samples"], plane_mask, axis)
        self._hybrid_lines = {name: _transform_lines(each, axis, plane_count) for name, each in lines.items()}
        self.shape, self.max_dense_sample_count = self._inputs.shape, volume.max_dense_sample_count

    def select_slices(self, indices: slice) -> KSpace:
        planes = range(self.shape[0])[indices]
        arrays = {name: self._place_on_grid(lines, planes) for name, lines in self._hybrid_lines.items()}
        return replace(self._inputs.select_slices(indices), **arrays)  # type: ignore[arg-type]

    def _place_on_grid(self, lines: Lines, planes: range) -> Tensor:
        grid = self._grid.copy()
        grid[self._axis] = len(planes)
        if self._axis == -1:
            lines = replace(lines, samples=lines.samples[..., planes.start : planes.stop])
        else:
            positions = lines.positions.clone()
            positions[:, self._axis + 4] += self.shape[0] // 2 - planes.start - len(planes) // 2
            lines = replace(lines, positions=positions)  # `to_dense` omits the lines of other planes
        return _to_slices(lines.to_dense(grid)[0], self._axis)


def resize_axis(kspace: Tensor, axis: int, size: int) -> Tensor:
    """Crop or pad one axis of centred (..., z, y, x)."""
    return crop_or_pad(kspace, [size if other == axis else kspace.shape[other] for other in GRID])


def _to_slices(array: Tensor, axis: int) -> Tensor:
    """Return (..., z, y, x) as (plane, ..., 1, row, column)."""
    return array.movedim(axis, 0).unsqueeze(-3)


def _cut_calibration(volume: KSpace, lines: Lines, plane_mask: Tensor, axis: int) -> KSpace:
    """Return the planes with every input but their samples, which are a meta tensor."""
    grid, plane_count = plane_mask.shape[-3:], plane_mask.shape[axis]
    samples = torch.empty(*volume.shape[1:3], *grid, device="meta")
    planes = KSpace(_to_slices(samples, axis), _to_slices(plane_mask[0], axis), returns_maps=volume.returns_maps)
    reference = None if volume.calibration is None else resize_axis(volume.calibration, axis, plane_count)
    if reference is not None:
        is_acquired = reference[0].any(1)
        planes = replace(
            planes,
            calibration=_to_slices(to_image(reference[0], (axis,)), axis),
            calibration_mask=_to_slices(is_acquired.any(axis, keepdim=True).expand_as(is_acquired), axis),
        )
    if volume.maps is not None:
        maps = volume.maps if volume.maps.shape[-3:] == grid else resample_image(volume.maps, grid)
        planes = replace(planes, maps=_to_slices(maps[0], axis))
    # Every plane gets the same virtual coil, or the phase would jump from one to the next.
    if (phase_coil := volume.phase_coil) is None:
        source = lines.to_dense(get_window_shape(volume.shape[-3:]))[0][None] if reference is None else reference
        phase_coil = select_phase_coil(source)
    noise = None if volume.noise is None else volume.noise.expand(plane_count, -1, -1)
    return replace(planes, noise=noise, phase_coil=phase_coil.expand(plane_count, -1, -1))


def _transform_lines(lines: Lines, axis: int, plane_count: int) -> Lines:
    """Return `lines` in image space along `axis`, in their own memory where it is large enough."""
    return _transform_readouts(lines, plane_count) if axis == -1 else _transform_across_lines(lines, axis, plane_count)


def _transform_readouts(lines: Lines, plane_count: int) -> Lines:
    line_count, coil_count, width = lines.samples.shape
    hybrid = lines.samples if width >= plane_count else lines.samples.new_empty(line_count, coil_count, plane_count)
    for source, target in zip(lines.samples.split(BLOCK_LINE_COUNT), hybrid.split(BLOCK_LINE_COUNT), strict=True):
        target[..., :plane_count] = to_image(crop_or_pad(source, (plane_count,)), (-1,))
    return replace(lines, samples=hybrid[..., :plane_count])


def _transform_across_lines(lines: Lines, axis: int, plane_count: int) -> Lines:
    column, other_column = axis + 4, -axis - 1  # of `positions`
    indices = lines.positions[:, column] + plane_count // 2
    (rows,) = ((indices >= 0) & (indices < plane_count)).nonzero().T
    groups, group_indices = lines.positions[rows][:, [0, other_column]].unique(dim=0, return_inverse=True)
    table = torch.full((len(groups), plane_count), -1)  # the row of each line
    table[group_indices, indices[rows]] = rows
    if len(missing := (table < 0).nonzero()):
        table[table < 0] = len(lines.samples) + torch.arange(len(missing))
        positions = torch.empty(len(missing), 3, dtype=torch.long)
        positions[:, [0, other_column]], positions[:, column] = groups[missing[:, 0]], missing[:, 1] - plane_count // 2
        samples, is_measured = (
            torch.cat([array, array.new_zeros(len(missing), *array.shape[1:])])
            for array in (lines.samples, lines.is_measured)
        )
        lines = Lines(samples, is_measured, torch.cat([lines.positions, positions]), lines.contrast_count)
    for group_rows in table:
        lines.samples[group_rows] = to_image(lines.samples[group_rows], (-3,))
    return lines
