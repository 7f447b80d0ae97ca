"""Removal of the phase differences between the shots or averages of an image."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from zsdugp.calibration.shots.adjacent_lines import ShotOffsets, align_adjacent_lines
from zsdugp.calibration.shots.common_lines import align_common_lines
from zsdugp.calibration.shots.phase_maps import estimate_phase_maps, make_direct_model
from zsdugp.calibration.shots.unfolding import compute_coil_maps, make_sense_model, solve_common_image
from zsdugp.config.limits import MIN_ACS_LINE_COUNT
from zsdugp.data.lines import Lines
from zsdugp.operators.coils import compute_compression_matrix
from zsdugp.operators.filters import compute_peak_component, compute_power, resample_image
from zsdugp.operators.fourier import crop_or_pad, to_image, to_kspace
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.operators.sampling import Sampling

logger = logging.getLogger(__name__)

_X_AXIS = (-1,)


@dataclass(frozen=True)
class AlignmentConstants:
    """Empirical."""

    coil_count: int = 8  # virtual coils that phases are estimated from
    # Samples along each axis of the central k-space that phase maps are estimated from, in 2D and in 3D.
    slice_size: int = 48
    volume_size: int = 24
    max_line_count: int = 512  # central lines that constant phases are estimated from
    compression_line_count: int = 64  # central lines that the virtual coils are estimated from
    min_symmetric_radius: int = 3  # lines that a shot needs on both sides of the centre, for a phase map
    max_segment_count: int = 32  # with more, the segment counter indexes single lines, not shots
    # A shot with at least this fraction of the strongest one's energy can be the phase reference.
    min_reference_energy: float = 0.25
    # A spike has this multiple of the variance between shots of all but `max_spike_count` samples.
    min_spike_ratio: float = 30
    max_spike_count: int = 2


CONSTANTS = AlignmentConstants()


def align_shots(lines: Lines, averages: Tensor, segments: Tensor, calibration: Tensor | None = None) -> None:
    """Remove the phase differences between the segments of each average, and then between averages, in place.

    Args:
        lines: with one row for each readout, so that a position can occur several times.
        averages: the average counter (line,) of each row.
        segments: the segment counter (line,) of each row.
        calibration: centred reference k-space (contrast, coil, z, y, x).
    """
    if calibration is not None:  # the strongest reference contrast is used for all contrasts
        energies = compute_power(calibration / compute_peak_component(calibration)).flatten(1).sum(1)
        calibration = calibration[energies.argmax()]
    for contrast in range(lines.contrast_count):
        is_in_contrast = (lines.positions[:, 0] == contrast) & lines.is_measured.any(1)
        for average in averages[is_in_contrast].unique():
            (rows,) = (is_in_contrast & (averages == average)).nonzero().T
            if 1 < len(segments[rows].unique()) <= CONSTANTS.max_segment_count:
                _ShotAligner(lines, rows, segments[rows], calibration).align()
        (rows,) = is_in_contrast.nonzero().T
        if len(averages[rows].unique()) > 1:
            _ShotAligner(lines, rows, averages[rows], calibration).align()


def align_repeats(repeats: Tensor, calibration: Tensor | None) -> Tensor:
    """Return `repeats` (repeat, volume, contrast, coil, z, y, x), zero where not acquired, with equal phases.

    `calibration` is (volume, reference contrast, coil, z, y, x).
    """
    aligned = repeats.clone()
    for index, volume in enumerate(aligned.movedim(3, -2).unbind(1)):  # (repeat, contrast, z, y, coil, x)
        is_acquired = volume.any((-2, -1))
        indices, samples = is_acquired.nonzero(), volume[is_acquired]
        positions = indices[:, 1:] - torch.tensor([0, volume.shape[2] // 2, volume.shape[3] // 2])
        lines = Lines(samples, samples.any(1), positions, volume.shape[1])
        align_shots(lines, indices[:, 0], 0 * indices[:, 0], None if calibration is None else calibration[index])
        volume[is_acquired] = samples
    return aligned


class _ShotAligner:
    """Aligns the `rows` of `lines` that belong to one contrast. `labels` (row,) identify the shot of each row."""

    def __init__(self, lines: Lines, rows: Tensor, labels: Tensor, calibration: Tensor | None) -> None:
        self.lines, self.rows, self.calibration = lines, rows, calibration
        self.shots, self.positions = labels.unique(return_inverse=True)[1], lines.positions[rows, 1:]
        self.shot_count = int(self.shots.max()) + 1
        # The smallest grid (z, y, x) that holds all lines, and its centre.
        radii = torch.maximum(-self.positions.amin(0), self.positions.amax(0) + 1).tolist()
        self.is_volume = bool(self.positions[:, 0].any())
        self.grid = 2 * radii[0] if self.is_volume else 1, 2 * radii[1], lines.samples.shape[2]
        max_size = CONSTANTS.volume_size if self.is_volume else CONSTANTS.slice_size
        self.centre_grid = tuple(min(size, max_size) for size in self.grid)
        central_indices = self.positions.abs().sum(1).argsort(stable=True)[: CONSTANTS.compression_line_count]
        central = self._read_samples(central_indices, self.centre_grid[2])
        scale = compute_peak_component(central)
        samples = (central / scale).transpose(0, 1).flatten(1)
        # (virtual coil, coil)
        self.transform = compute_compression_matrix(samples @ samples.mH, CONSTANTS.coil_count) / scale

    def align(self) -> None:
        """Remove constant phases, then phase maps where the data determine them, in place. Warn of what remains."""
        offsets = self._remove_constant_phases()
        # Only a shot that crosses the k-space centre shows its phase map.
        central_shots = [shot for shot, mask in enumerate(self._gather_centre()[1]) if _covers_centre(mask)]
        if len(central_shots) > 1 and not any(map(self._is_accelerated, central_shots)):
            self._remove_phase_maps(central_shots)
        elif len(central_shots) == self.shot_count and (calibration := self._find_sense_calibration()) is not None:
            self._remove_phase_maps_by_sense(calibration)
        elif offsets.is_position_inferred and offsets.is_constant:
            logger.warning(
                "interleaved shots differ in phase and no reference shows the position, so the object was centred in "
                "the FOV along the phase encoding; acquire calibration lines, or check its position"
            )
        elif not offsets.is_constant:
            logger.warning(
                "the phase between interleaved shots varies over the image, so ghosts remain; "
                "removing them needs a 2D scan with several coils and calibration lines"
            )

    def _read_samples(self, selection: Tensor, width: int) -> Tensor:
        """Return the central `width` samples (line, coil, x) of the rows in `selection`."""
        return self.lines.samples.narrow(2, self.grid[2] // 2 - width // 2, width)[self.rows[selection]]

    def _select_shot(self, shot: int) -> Lines:
        rows = self.rows[self.shots == shot]
        positions = self.lines.positions[rows] * torch.tensor([0, 1, 1])
        return Lines(self.lines.samples[rows], self.lines.is_measured[rows], positions, 1)

    def _is_accelerated(self, shot: int) -> bool:
        mask = torch.zeros(1, *self.grid[:2], 1, dtype=torch.bool)
        z, y = self._get_indices(shot)
        mask[0, z, y] = True
        return Sampling(mask).is_accelerated

    def _get_indices(self, shot: int) -> tuple[Tensor, ...]:
        """Return the indices of the shot's lines along z and y of `grid`."""
        return tuple((self.positions[self.shots == shot] + torch.tensor(self.grid[:2]) // 2).T)

    def _gather_kspace(self, grid: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return k-space (shot, virtual coil, z, y, x) on `grid`, and its mask (shot, z, y, x)."""
        is_inside = (2 * self.positions.abs() <= torch.tensor(grid[:2])).all(1)
        rows = self.rows[is_inside]
        samples = self.transform @ self._read_samples(is_inside, grid[2])
        positions = torch.cat([self.shots[:, None], self.positions], 1)[is_inside]
        is_measured = crop_or_pad(self.lines.is_measured[rows], grid[2:])
        return Lines(samples, is_measured, positions, self.shot_count).to_dense(grid)

    def _gather_centre(self) -> tuple[Tensor, Tensor]:
        return self._gather_kspace(self.centre_grid)

    def _select_reference_shot(self, kspace: Tensor) -> int:
        """Return the first strong shot. It keeps its phase, so that contrasts and frames stay comparable."""
        energies = compute_power(kspace).flatten(1).sum(1)
        return int((energies >= CONSTANTS.min_reference_energy * energies.max()).int().argmax())

    def _remove_constant_phases(self) -> ShotOffsets:
        """Align the shots by their common lines, and the remaining groups of shots by their adjacent lines."""
        width = min(self.grid[2], CONSTANTS.slice_size)
        positions, line_indices = self.positions.unique(dim=0, return_inverse=True)
        ranks = (positions / torch.tensor(self.grid[:2])).norm(dim=1).argsort(stable=True).argsort()
        is_used = ranks[line_indices] < CONSTANTS.max_line_count
        positions = positions[ranks.argsort()[: CONSTANTS.max_line_count]].numpy()
        index = self.shots[is_used].numpy(), ranks[line_indices[is_used]].numpy()
        hybrid = np.zeros((self.shot_count, len(positions), len(self.transform), width), complex)
        hybrid[index] = to_image(self.transform @ self._read_samples(is_used, width), _X_AXIS)
        is_acquired = hybrid.any((2, 3))

        is_common = is_acquired.sum(0) > 1
        factors, groups = np.ones(self.shot_count, complex), np.arange(self.shot_count)
        if is_common.any():
            common = hybrid[:, is_common]
            factors, groups = align_common_lines(common.reshape(*common.shape[:2], -1), is_acquired[:, is_common])
        offsets = ShotOffsets(factors)
        line_groups = groups[is_acquired.argmax(0)]
        if len(used_groups := np.unique(line_groups)) > 1:
            weights = is_acquired * (groups[:, None] == line_groups)
            merged = np.einsum("sl,slcx->lcx", factors[:, None] * weights / np.maximum(weights.sum(0), 1), hybrid)
            reference = None
            if self.calibration is not None:
                calibration = self._compress_coils(crop_or_pad(self.calibration, (width,)))
                reference = to_image(calibration, _X_AXIS).numpy().astype(complex)
            group_factors = np.ones(self.shot_count, complex)
            indices = np.searchsorted(used_groups, line_groups)
            offsets = align_adjacent_lines(merged, positions, indices, reference)
            group_factors[used_groups] = offsets.factors
            factors *= group_factors[groups]
        factors *= factors[self._select_reference_shot(torch.from_numpy(hybrid))].conj()
        for shot in np.flatnonzero(abs(factors - 1) > 1e-6):
            self.lines.samples[self.rows[self.shots == shot]] *= complex(factors[shot])
        return offsets

    def _compress_coils(self, kspace: Tensor) -> Tensor:
        return torch.tensordot(self.transform, kspace, 1)

    def _remove_phase_maps(self, central_shots: list[int]) -> None:
        """Remove the phase maps of `central_shots`, which have no aliases."""
        kspace, masks = (array[central_shots] for array in self._gather_centre())
        mask = masks.all(0)
        if not mask.any():
            return
        mask &= ~_find_spikes(kspace * mask)
        residual_count = (len(central_shots) - 1) * len(self.transform) * int(mask.sum())
        shape = (len(central_shots), 1, *self.centre_grid)
        model = make_direct_model(to_image(kspace * mask))
        phases = estimate_phase_maps(model, shape, self._select_reference_shot(kspace), residual_count)
        if phases is None:
            return
        for shot, phase in zip(central_shots, phases, strict=True):
            self._demodulate_shot(shot, phase[0])

    def _remove_phase_maps_by_sense(self, calibration: Tensor) -> None:
        """Remove the phase maps of undersampled 2D shots, with coil maps from `calibration` (coil, 1, y, x).

        Each shot is completed by SENSE, so that its lines can be demodulated.
        """
        kspace, masks = self._gather_centre()
        line_masks, shape = masks[:, 0].any(-1), (self.shot_count, 1, *self.centre_grid)
        residual_count = (len(self.transform) * int(line_masks.sum()) - int(line_masks.any(0).sum())) * shape[-1]
        maps = compute_coil_maps(self._compress_coils(calibration), self.centre_grid)
        model = make_sense_model(to_image(kspace, _X_AXIS), line_masks, maps)
        phases = estimate_phase_maps(model, shape, self._select_reference_shot(kspace), residual_count)
        if phases is None:
            return
        kspace, masks = self._gather_kspace(self.grid)
        phases = compute_unit_phase(resample_image(phases, self.grid))
        maps = compute_coil_maps(calibration / compute_peak_component(calibration), self.grid)
        gain = float(self.transform[0].norm())
        virtual_maps = self._compress_coils(maps) / gain
        image = solve_common_image(to_image(kspace, _X_AXIS), masks[:, 0].any(-1), virtual_maps, phases)
        for shot, phase in enumerate(phases):
            self._demodulate_shot(shot, phase[0], maps * (image * phase / gain))

    def _find_sense_calibration(self) -> Tensor | None:
        """Return a fully sampled centre (coil, 1, y, x) of the reference or a shot, if SENSE can unfold the shots."""
        max_acceleration = len(self.positions.unique(dim=0)) / int(self.shots.bincount().min())
        if self.is_volume or len(self.transform) < max(2, max_acceleration):
            return None
        if self.calibration is not None:
            return _crop_full_centre(self.calibration)
        for shot in range(self.shot_count):
            kspace, _ = self._select_shot(shot).to_dense(self.centre_grid)
            if (block := _crop_full_centre(kspace[0])) is not None:
                return block
        return None

    def _demodulate_shot(self, shot: int, phase: Tensor, estimate: Tensor | None = None) -> None:
        """Remove `phase` (z, y, x) from the shot's lines. Coil images `estimate` supply the lines that it lacks."""
        lines, rows, (z, y) = self._select_shot(shot), self.rows[self.shots == shot], self._get_indices(shot)
        factor = compute_unit_phase(resample_image(phase, self.grid)).conj()
        for coil in range(lines.samples.shape[1]):  # one at a time bounds the memory of a volume
            kspace, mask = replace(lines, samples=lines.samples[:, coil, None]).average().to_dense(self.grid)
            if estimate is not None:
                kspace = torch.where(mask, kspace, to_kspace(estimate[coil]))
            self.lines.samples[rows, coil] = to_kspace(factor * to_image(kspace))[0, 0, z, y] * lines.is_measured


def _find_spikes(kspace: Tensor) -> Tensor:
    """Return the mask (z, y, x) of samples that vary far more than the rest in `kspace` (shot, coil, z, y, x).

    Near the k-space centre, a phase map could imitate part of a spike.
    """
    variances = compute_power(kspace - kspace.mean(0)).sum((0, 1))
    largest = variances.flatten().topk(min(CONSTANTS.max_spike_count + 1, variances.numel())).values
    return variances > CONSTANTS.min_spike_ratio * largest[-1]


def _covers_centre(mask: Tensor) -> bool:
    """Return whether `mask` (z, y, x) extends far enough to both sides of the centre for a phase map."""
    return bool(mask.any()) and all(
        extent.symmetric_radius >= min(CONSTANTS.min_symmetric_radius, extent.size // 2 - 1)
        for extent in Sampling(mask[None]).extents[0]
    )


def _crop_full_centre(kspace: Tensor) -> Tensor | None:
    """Return the fully sampled lines of `kspace` (coil, 1, y, x) that are symmetric about the centre, if enough."""
    is_acquired = kspace.any(0)[0].any(-1)
    size = 0
    while size < len(is_acquired) and crop_or_pad(is_acquired, (size + 1,)).all():
        size += 1
    return crop_or_pad(kspace, (size, min(size, kspace.shape[-1]))) if size >= MIN_ACS_LINE_COUNT else None
