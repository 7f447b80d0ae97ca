"""Conversion of a frame's readouts to tensors: centred k-space lines, calibration data and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from ismrmrd import Acquisition
from torch import Tensor
from torch.nn.functional import max_pool1d

from gadget.assembly.frames import Frame, group_by_contrast
from gadget.assembly.grid import Grid
from gadget.assembly.kspace_centre import find_reference_centre
from gadget.assembly.placement import PlacedLine, drop_filled_readouts, place_readouts, stack_lines
from gadget.assembly.validation import check_lines
from gadget.mrd.header import Header
from gadget.mrd.readouts import trim_readout
from zsdugp.calibration.phase_reference import get_window_shape, select_phase_coil
from zsdugp.calibration.shots.alignment import align_shots
from zsdugp.config.settings import Settings
from zsdugp.data.lines import Lines
from zsdugp.operators.fourier import crop_readout_fov, get_offsets

# Removing oversampling blurs the truncated end of an asymmetric echo over about this many output samples.
_GUARD_SAMPLE_COUNT = 2
# To bound the memory, more averages are merged into this many repeats, or the next number that divides them evenly.
_TARGET_REPEAT_COUNT = 8
# Lines are processed in blocks of this many samples, which fit in the CPU cache.
_BLOCK_SAMPLE_COUNT = 2**18
# The calibration data of a volume are cropped to this many lines along z and y.
_MAX_VOLUME_ACS_SIZE, _MAX_MULTI_CONTRAST_ACS_SIZE = 48, 32


@dataclass(frozen=True)
class AssembledFrame:
    """The inputs of a frame's reconstruction."""

    frame: Frame
    lines: Lines  # with the averages combined
    calibration: Tensor | None  # (reference contrast, coil, z, y, x)
    noise: Tensor | None  # (coil, sample)
    repeats: list[Lines]  # of a single coil, each the mean of a group of averages
    repairs: list[str]  # warnings for the user

    @property
    def phase_coil(self) -> Tensor:
        """Weights (coil,) of the virtual coil that defines the image phase."""
        if self.calibration is not None:
            return select_phase_coil(self.calibration[None])[0, 0]
        return select_phase_coil(self.lines.to_dense(get_window_shape(self.frame.grid.solved_shape))[0][None])[0, 0]


class _ShotLabels(NamedTuple):
    """The counters (line,) of each row of `Lines`."""

    averages: Tensor
    passes: Tensor  # the averages, split where a line is repeated with the same counters
    segments: Tensor


def assemble_frame(frame: Frame, header: Header, settings: Settings) -> AssembledFrame:
    """Centre the lines of `frame`, remove readout oversampling, and combine averages after aligning their phases.

    Args:
        header: gives the noise bandwidth.
        settings: give the acquired fraction, and whether the method uses repeats.
    """
    repairs, repeats = check_lines(frame), []
    calibration = _assemble_reference(frame) if frame.reference else None
    contrasts = [drop_filled_readouts(readouts, frame.grid, settings) for readouts in frame.contrasts]
    lines, shots = _assemble_lines(contrasts, frame)
    if shots is not None:
        if frame.bands:  # interleaved shots cannot be unfolded with the coil maps of one slice
            align_shots(lines, shots.passes, 0 * shots.segments)
        else:
            align_shots(lines, shots.passes, shots.segments, calibration)
        if frame.averages and settings.method_record.is_self_tuned:
            count = len(frame.averages)
            repeat_count = next((size for size in range(_TARGET_REPEAT_COUNT, count) if count % size == 0), count)
            groups = torch.tensor(frame.averages).reshape(repeat_count, -1)
            repeats = [lines.average(torch.isin(shots.averages, group)) for group in groups]
        lines = lines.average()
    return AssembledFrame(frame, lines, calibration, pool_noise(frame.noise, frame, header), repeats, repairs)


def make_calibration(lines: Lines, grid: Grid) -> Tensor:
    """Return the k-space (contrast, coil, z, y, x) of reference `lines` on `grid`, cropped for a volume."""
    *line_shape, column_count = grid.solved_shape
    if line_shape[0] > 1:
        max_size = _MAX_VOLUME_ACS_SIZE if lines.contrast_count == 1 else _MAX_MULTI_CONTRAST_ACS_SIZE
        line_shape = [min(size, max_size) for size in line_shape]
    return lines.to_dense([*line_shape, column_count])[0]


def pool_noise(scans: Sequence[Acquisition], frame: Frame, header: Header) -> Tensor | None:
    """Return the samples (coil, sample) of the noise `scans` of `header`, scaled to the bandwidth of `frame`."""
    if not scans:
        return None
    dwell_us = frame.contrasts[0][0].sample_time_us
    scaled = []
    for scan in scans:
        ratio = scan.sample_time_us / dwell_us if 0 < scan.sample_time_us < math.inf and 0 < dwell_us < math.inf else 1
        scaled.append(trim_readout(scan)[0] * math.sqrt(ratio / header.relative_noise_bandwidth))
    return torch.from_numpy(np.concatenate(scaled, axis=1))


def _assemble_reference(frame: Frame) -> Tensor:
    centre = None if frame.is_time_averaged else find_reference_centre(frame.reference, frame.grid.centre)
    lines, shots = _assemble_lines(group_by_contrast(frame.reference), frame, centre)
    if shots is not None and not frame.is_time_averaged:
        align_shots(lines, shots.passes, shots.segments)
    return make_calibration(lines if shots is None else lines.average(), frame.grid)


def _assemble_lines(
    contrasts: Sequence[Sequence[Acquisition]], frame: Frame, centre: Sequence[int] | None = None
) -> tuple[Lines, _ShotLabels | None]:
    """Return one row for each acquired readout on the grid, and their labels unless all are of one shot."""
    grid, placed_lines, labels, repeat_counts = frame.grid, [], [], dict[tuple[int, ...], int]()
    positions: list[int] = []  # (contrast, z, y) of each line, flattened
    for contrast, readouts in enumerate(contrasts):
        for line in place_readouts(readouts, frame, centre):
            if line.is_on_grid and line.has_data:
                counters = line.readout.idx
                position, average, segment = (contrast, *line.offsets), counters.average, counters.segment
                repeat_index = repeat_counts.get(key := (*position, average, segment), 0)
                repeat_counts[key] = repeat_index + 1
                placed_lines.append(_correct_crop_offset(line) if grid.was_cropped else line)
                positions += position
                labels.append((average, repeat_index << 16 | average, segment))

    coil_count, encoded_width = contrasts[0][0].active_channels, grid.encoded_shape[2]
    samples = torch.empty(len(placed_lines), coil_count, grid.column_count, dtype=torch.complex64)
    mask = torch.empty(len(placed_lines), grid.column_count, dtype=torch.bool)
    block_size = max(1, _BLOCK_SAMPLE_COUNT // (coil_count * encoded_width))
    for start in range(0, len(placed_lines), block_size):
        block = slice(start, start + block_size)
        block_samples, block_mask = map(torch.from_numpy, stack_lines(placed_lines[block], encoded_width))
        samples[block], mask[block] = _remove_oversampling(block_samples, block_mask, grid)
    lines = Lines(samples, mask, torch.from_numpy(np.array(positions, np.int64).reshape(-1, 3)), len(contrasts))
    return lines, _ShotLabels(*torch.tensor(labels).T) if len(set(labels)) > 1 else None


def _correct_crop_offset(line: PlacedLine) -> PlacedLine:
    """Undo the one-pixel shift of Gadgetron's crop to an odd length."""
    if (length := line.readout.number_of_samples) % 2 == 0:
        return line
    ramp = np.exp(2j * np.pi / length * (np.arange(line.samples.shape[1]) - line.centre_index))
    return line._replace(samples=line.samples * ramp)


def _remove_oversampling(samples: Tensor, mask: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Crop the readout FOV of `samples` (line, coil, x), and resample their `mask` (line, x)."""
    sample_count, column_count = samples.shape[-1], grid.column_count
    if column_count == sample_count and not grid.was_cropped:
        return samples, mask
    if mask.all():
        return crop_readout_fov(samples, column_count), mask[:, :column_count]
    ratio = sample_count / column_count
    guard = round(_GUARD_SAMPLE_COUNT * ratio)
    is_near_gap = max_pool1d((~mask).float(), 2 * guard + 1, stride=1, padding=guard) > 0
    nearest = ((get_offsets(column_count) * ratio).round().long() + sample_count // 2).clamp(0, sample_count - 1)
    mask = ~is_near_gap[:, nearest]
    return crop_readout_fov(samples, column_count) * mask[:, None], mask
