"""Utilities of the stages: readout classification, copying, buffering, and projections along the readout."""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.readouts import NON_IMAGING_FLAGS, is_calibration_only, make_flag_mask

REVERSE = make_flag_mask(ismrmrd.ACQ_IS_REVERSE)
PHASE_CORRECTION = make_flag_mask(ismrmrd.ACQ_IS_PHASECORR_DATA)
SURFACE_COIL = make_flag_mask(ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA)
AUXILIARY = NON_IMAGING_FLAGS | make_flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)


class Cancellation(NamedTuple):
    """What EMI cancellation did to a readout."""

    sense_channels: tuple[int, ...]  # among the raw channels; they were removed
    reduction_db: float


class CancelledReadout(Acquisition):
    """A readout after EMI cancellation. The ISMRMRD header has no field for its record."""

    cancellation: Cancellation


def get_cancellation(readout: Acquisition) -> Cancellation | None:
    """Return the record of the EMI cancellation of `readout`, if it had any."""
    return readout.cancellation if isinstance(readout, CancelledReadout) else None


def build_readout(
    cancellation: Cancellation | None,
    head: ismrmrd.AcquisitionHeader,
    samples: np.ndarray,
    trajectory: np.ndarray | None = None,
) -> Acquisition:
    """Return an acquisition of `head`, `samples` (coil, sample) and `trajectory`, which records any `cancellation`."""
    if cancellation is None:
        return Acquisition(head, samples, trajectory)
    readout = CancelledReadout(head, samples, trajectory)
    readout.cancellation = cancellation
    return readout


def has_samples(readout: Acquisition) -> bool:
    """Return whether `readout` has samples other than those to discard."""
    return bool(readout.active_channels and readout.number_of_samples > readout.discard_pre + readout.discard_post)


def is_encoded(readout: Acquisition) -> bool:
    """Return whether `readout` is a k-space line of an image or of its calibration."""
    return not readout.flags & AUXILIARY and has_samples(readout)


def is_image_line(readout: Acquisition) -> bool:
    """Return whether `readout` is a k-space line that is not only for calibration."""
    return is_encoded(readout) and not is_calibration_only(readout)


def copy_readout(readout: Acquisition, samples: np.ndarray | None = None) -> Acquisition:
    """Return a copy with its own header, and with `samples` (coil, sample) if they are given."""
    samples = readout.data if samples is None else np.ascontiguousarray(samples, np.complex64)
    head = ismrmrd.AcquisitionHeader.from_buffer_copy(readout.getHead())
    return build_readout(get_cancellation(readout), head, samples, readout.traj)


def forward_until(
    predicate: Callable[[Acquisition], bool], acquisitions: Iterator[Acquisition]
) -> Generator[Acquisition, None, Acquisition | None]:
    """Yield `acquisitions` up to the first that satisfies `predicate`, and return that one, or None at the end."""
    for readout in acquisitions:
        if predicate(readout):
            return readout
        yield readout
    return None


def buffer_repetition(first: Acquisition, acquisitions: Iterator[Acquisition]) -> list[Acquisition]:
    """Return `first` and its successors, up to and including the first image line of another repetition.

    The sorter keeps a whole repetition anyway, so the buffer adds latency but no memory.
    """
    buffered = [first]
    for readout in acquisitions:
        buffered.append(readout)
        if readout.idx.repetition != first.idx.repetition and is_image_line(readout):
            break
    return buffered


def drain_buffer(buffered: list[Acquisition]) -> Iterator[Acquisition]:
    """Yield and remove each readout, so that a stage does not keep it alive for the rest of the scan."""
    buffered.reverse()
    while buffered:
        yield buffered.pop()


def project_readout(samples: np.ndarray) -> np.ndarray:
    """Return the inverse FFT of `samples` (..., sample) in double precision, with the FOV centre at index 0."""
    return np.fft.ifft(np.nan_to_num(samples, posinf=0, neginf=0).astype(complex), norm="ortho")
