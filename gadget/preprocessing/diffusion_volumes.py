"""Separation of diffusion volumes whose counter does not distinguish frames, so that they are never averaged."""

from collections import defaultdict
from collections.abc import Iterator

from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.diffusion import DiffusionScheme, DiffusionWeighting
from gadget.mrd.header import Header
from gadget.preprocessing.acquisitions import copy_readout, is_encoded, is_image_line

_FRAME_COUNTERS = ("contrast", "phase", "repetition", "set")


def separate_diffusion_volumes(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Give each weighting in the average, segment or a user counter its own `idx.repetition`, and keep that counter."""
    scheme = header.diffusion
    if scheme.reads_b_matrix and not scheme.weightings:
        return _number_by_b_matrix(scheme, acquisitions)
    if scheme.counter and scheme.counter not in _FRAME_COUNTERS:
        return _number_by_counter(scheme, acquisitions)
    return acquisitions


def _number_by_counter(scheme: DiffusionScheme, acquisitions: Iterator[Acquisition]) -> Iterator[Acquisition]:
    for readout in acquisitions:
        if is_encoded(readout):
            repetition = readout.idx.repetition * len(scheme.weightings) + scheme.get_index(readout)
            readout = _replace_repetition(readout, repetition)
        yield readout


def _number_by_b_matrix(scheme: DiffusionScheme, acquisitions: Iterator[Acquisition]) -> Iterator[Acquisition]:
    """No counter is named, so volumes count in their order. One weighting per repetition leaves the counter as is."""
    volumes: dict[tuple[int, ...], dict[tuple[int, DiffusionWeighting], int]] = defaultdict(dict)
    for readout in acquisitions:
        if (weighting := scheme.get_weighting(readout)) and is_image_line(readout):
            counters = readout.idx
            repetitions = volumes[counters.slice, counters.contrast, counters.phase, counters.set]
            next_repetition = max(counters.repetition, next(reversed(repetitions.values()), -1) + 1)
            repetition = repetitions.setdefault((counters.repetition, weighting), next_repetition)
            readout = _replace_repetition(readout, repetition)
        yield readout


def _replace_repetition(readout: Acquisition, repetition: int) -> Acquisition:
    if repetition != readout.idx.repetition:
        readout = copy_readout(readout)
        readout.idx.repetition = repetition
    return readout
