"""The acquisition stage for EPI. After it, the readouts of an EPI scan are Cartesian lines."""

from collections.abc import Iterator

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import EncodingSpace, Header
from gadget.preprocessing.acquisitions import PHASE_CORRECTION
from gadget.preprocessing.epi.cartesian import convert_reference, detect_projections, resize_centred
from gadget.preprocessing.epi.ghosts import GhostCorrector
from gadget.preprocessing.epi.navigators import detect_mirroring
from gadget.preprocessing.epi.regridding import Trajectory, compute_trajectory, project_readouts, to_lines
from gadget.preprocessing.epi.trains import EchoTrain, TrainKey, group_trains
from zsdugp.errors import InputError

_CHAIN_REMEDY = "send raw readouts, or those that have passed both EPIReconXGadget and EPICorrGadget"


def correct_epi(header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings) -> Iterator[Acquisition]:
    """Regrid the readouts of an EPI scan, remove their odd/even phase and frequency drift, and drop the navigators.

    The lines that result run forward, have the encoded matrix without oversampling, and count shots in `idx.segment`.
    Their `sample_time_us` is the dwell time that gives their noise level.

    Raises:
        InputError: the ramp shape is unknown, or navigators or polarity flags are missing.
    """
    if not any(space.epi for space in header.spaces):
        yield from acquisitions
        return
    converter = _TrainConverter(header, settings)
    for item in group_trains(acquisitions):
        if isinstance(item, EchoTrain):
            yield from converter.convert_train(item)
        else:
            yield item


class _TrainConverter:
    """The header is the same for raw readouts and for those corrected upstream, so the readouts decide."""

    def __init__(self, header: Header, settings: ScanSettings) -> None:
        self._header, self._ghosts = header, GhostCorrector(header, settings.ghost_refinement)
        self._shot_indices: dict[TrainKey, tuple[int, int]] = {}  # (repetition, index) of the latest shot
        self._has_reversed_readouts = self._has_navigators = False
        self._is_flipped: bool | None = None  # whether reversed readouts are stored against their time order
        self._is_projected: bool | None = None  # whether readouts that were corrected upstream run along x

    def convert_train(self, train: EchoTrain) -> list[Acquisition]:
        """Return the Cartesian lines of `train`, or none for navigators."""
        key, is_forward = train.key, train.polarities.min() > 0
        if key.space >= len(self._header.spaces):
            return train.readouts
        space = self._header.spaces[key.space]
        if key.is_reference and is_forward and not key.is_navigator:
            return convert_reference(train, self._header, self._is_projection(train))
        if not space.epi:
            return train.readouts
        self._has_reversed_readouts |= not is_forward
        if key.is_navigator:
            self._add_navigators(train, space)
            return []
        if self._has_reversed_readouts:
            lines, dwell_us = self._correct_raw(train)
        else:
            lines, dwell_us = self._convert_corrected(train, space), train.readouts[0].sample_time_us
        segment = None if self._header.diffusion.counter == "segment" else self._count_shot(key)
        return train.make_readouts(lines, dwell_us, key.space, segment)

    def _correct_raw(self, train: EchoTrain) -> tuple[np.ndarray, float]:
        """Return the lines (echo, coil, kx) of a raw `train`, and the dwell time in us that gives their noise level."""
        trajectory, samples = self._get_trajectory(train), self._orient_samples(train)
        if not np.isfinite(samples).all():
            raise InputError(f"slice {train.key.slice} holds NaN or infinite samples; convert the scan again")
        if self._is_projection(train):
            raise InputError(f"the EPI readouts run along x, but some are flagged ACQ_IS_REVERSE; {_CHAIN_REMEDY}")
        if not samples.any():  # its navigators are empty too
            return np.zeros((*samples.shape[:2], trajectory.column_count)), trajectory.effective_dwell_us
        projections = self._project_samples(train, self._ghosts.remove_drift(train, samples, trajectory.times))
        return to_lines(self._ghosts.remove_ghost(train, projections)), trajectory.effective_dwell_us

    def _get_trajectory(self, train: EchoTrain) -> Trajectory:
        space, first, sample_count = self._header.spaces[train.key.space], train.readouts[0], train.key.shape[1]
        if space.epi and space.epi.sample_count not in (0, sample_count, first.number_of_samples):
            raise InputError(
                f"an EPI readout has {sample_count} samples, but the header's numSamples is "
                f"{space.epi.sample_count:g}; {_CHAIN_REMEDY}"
            )
        echo_spacing_us = 1000 * self._header.sequence.get_common_value("echo_spacing")
        return compute_trajectory(space, sample_count, first.sample_time_us, echo_spacing_us)

    def _orient_samples(self, train: EchoTrain) -> np.ndarray:
        """Return the samples (echo, coil, sample) of `train` in time order."""
        samples, is_reversed = train.stack_samples(), train.polarities < 0
        if self._is_flipped:
            samples[is_reversed] = samples[is_reversed, :, ::-1]
        return samples

    def _project_samples(self, train: EchoTrain, samples: np.ndarray) -> np.ndarray:
        first, fov_mm = train.readouts[0], self._header.spaces[train.key.space].encoded.fov_mm[2]
        offset_mm = float(np.dot(first.position[:], first.read_dir[:]))
        # Rounding lets the slices of an oblique stack share one cached matrix.
        offset_fov = round(offset_mm / fov_mm, 5) if fov_mm and np.isfinite(offset_mm) else 0
        offset_fov *= -1 if self._header.conventions.flips_images else 1
        return project_readouts(samples, train.polarities, self._get_trajectory(train), offset_fov)

    def _add_navigators(self, train: EchoTrain, space: EncodingSpace) -> None:
        samples = train.stack_samples()
        # ACQ_IS_NAVIGATION_DATA also marks motion navigators, which have their own readout or phase encoding.
        has_other_readout = space.epi and space.epi.sample_count not in (0, samples.shape[-1])
        if not train.readouts[0].flags & PHASE_CORRECTION and (has_other_readout or np.ptp(train.lines)):
            return
        self._has_navigators |= len(samples) > 1
        if not (np.ptp(train.polarities) and samples.any((1, 2)).all() and np.isfinite(samples).all()):
            return
        if self._is_flipped is None:
            self._is_flipped = detect_mirroring(self._project_samples(train, samples), train.polarities)
        self._ghosts.add_navigators(train, self._project_samples(train, self._orient_samples(train)))

    def _convert_corrected(self, train: EchoTrain, space: EncodingSpace) -> np.ndarray:
        """Return the lines (echo, coil, kx) of a `train` that an upstream gadget has regridded and corrected."""
        samples, size = train.stack_samples(), space.encoded.matrix[2]
        if self._has_navigators or samples.shape[-1] not in (size, space.recon.matrix[2]):
            evidence = "navigators" if self._has_navigators else f"{samples.shape[-1]} samples for a matrix of {size}"
            raise InputError(
                f"this EPI scan has {evidence}, so it is not yet corrected, but no readout is flagged ACQ_IS_REVERSE; "
                "flag the reversed echoes, and store their samples in time order"
            )
        return resize_centred(to_lines(samples) if self._is_projection(train) else samples, size)

    def _is_projection(self, train: EchoTrain) -> bool:
        """Return whether the readouts of `train` run along x. The first train with clear signal decides."""
        has_image_width = train.key.shape[1] in (space.recon.matrix[2] for space in self._header.spaces if space.epi)
        if has_image_width and self._is_projected is None:
            self._is_projected = detect_projections(train.stack_samples())
        return has_image_width and bool(self._is_projected)

    def _count_shot(self, key: TrainKey) -> int:
        """Return the index of a new train among those with `key`."""
        repetition, index = self._shot_indices.get(key._replace(repetition=0), (None, 0))
        index = index + 1 if repetition == key.repetition else 0
        self._shot_indices[key._replace(repetition=0)] = key.repetition, index
        return index
