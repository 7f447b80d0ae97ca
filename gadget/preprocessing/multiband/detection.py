"""Detection of multiband scans whose header does not declare them, and whose single-band reference has no flag."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.preprocessing.acquisitions import is_image_line
from zsdugp.errors import InputError

# A repeated line holds other slices if its own first version leaves this fraction of its energy, and theirs lower
# that residual by this factor. Empirical.
_MIN_RESIDUAL, _MAX_RESIDUAL_RATIO = 0.02, 0.25


def detect_unmarked_multiband(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Reject a scan that images all slices once, and then repeats a fraction of them with the signal of the others.

    siemens_to_ismrmrd drops the flag of the single-band reference, so that it resembles a first repetition.

    Raises:
        InputError: at the end of the first repetition that repeats a slice.
    """
    space, repetition = header.spaces[0], None
    if space.multiband_factor > 1 or space.plan.is_volume:
        yield from acquisitions
        return
    lines: dict[int, list[Acquisition]] = defaultdict(list)  # the first two central lines of each slice
    for readout in acquisitions:
        counters = readout.idx
        if counters.repetition != repetition and is_image_line(readout):
            repetition = counters.repetition
            if any(len(versions) > 1 for versions in lines.values()):
                _check_repeated_lines(lines)
                yield readout
                yield from acquisitions
                return
        if counters.kspace_encode_step_1 == space.centre_line and is_image_line(readout):
            versions, other_counters = lines[counters.slice], (counters.contrast, counters.set, counters.phase)
            if len(versions) < 2 and not any((readout.encoding_space_ref, *other_counters)):
                versions.append(readout)
        yield readout
    _check_repeated_lines(lines)


def _check_repeated_lines(lines: dict[int, list[Acquisition]]) -> None:
    repeated = [[line.data.ravel() for line in versions] for versions in lines.values() if len(versions) == 2]
    others = [versions[0].data.ravel() for versions in lines.values() if len(versions) == 1]
    if not repeated or not others or len(others) % len(repeated):
        return
    samples = [*others, *(line for pair in repeated for line in pair)]
    if len({len(line) for line in samples}) > 1 or not np.isfinite(samples).all():
        return
    energy = own_residual = joint_residual = 0.0
    for first, second in repeated:
        energy += float(np.linalg.norm(second.astype(complex)) ** 2)
        own_residual += _compute_residual([first], second)
        joint_residual += _compute_residual([first, *others], second)
    if own_residual > _MIN_RESIDUAL * energy and joint_residual < _MAX_RESIDUAL_RATIO * own_residual:
        raise InputError(
            f"{len(repeated)} of {len(repeated) + len(others)} slices are repeated with the others' signal, as in "
            "a multiband (simultaneous multi-slice) scan, but the header declares none; give the .dat file, or add "
            "parallelImaging/multiband/multiband_factor and mark the single-band reference with idx.user[0] = 1"
        )


def _compute_residual(regressors: list[np.ndarray], line: np.ndarray) -> float:
    design = np.array(regressors, complex).T
    return float(np.linalg.norm(line - design @ np.linalg.lstsq(design, line, rcond=None)[0]) ** 2)
