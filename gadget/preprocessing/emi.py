"""Cancellation of electromagnetic interference with sense channels, which are then removed from the readouts."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import PROTON_HZ_PER_T, Header
from gadget.mrd.readouts import get_line_counters, is_noise
from gadget.preprocessing.acquisitions import Cancellation, build_readout, drain_buffer, is_image_line
from zsdugp.emi.detection import CONSTANTS, detect_echoes, find_sense_channels, is_centre_sampled, select_probe_lines
from zsdugp.emi.transfer import compute_reduction_db, subtract_interference

logger = logging.getLogger(__name__)

# Stronger magnets stand in an RF cage, so their scans are not buffered for the detection.
_MAX_DETECTED_FIELD_T = 0.6


def cancel_emi(header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings) -> Iterator[Acquisition]:
    """Subtract the interference that the sense channels predict, one repetition at a time, and remove them."""
    is_shielded = (header.field_strength_t or header.frequency_hz / PROTON_HZ_PER_T) > _MAX_DETECTED_FIELD_T
    if settings.emi_channels == "none" or (settings.emi_channels == "auto" and is_shielded):
        yield from acquisitions
        return
    buffered, slices = _buffer_probe_lines(header, acquisitions, stops_at_echoes=settings.emi_channels == "auto")
    channel_count = next((line.active_channels for line in chain(*slices, filter(is_noise, buffered))), 0)
    channels = settings.get_emi_channels(channel_count) if channel_count else ()
    probes = [
        _make_probe(header, lines)
        for lines in slices
        if lines[0].active_channels == channel_count and is_centre_sampled(_compute_distances(header, lines))
    ]
    if channels is None:
        channels = find_sense_channels(probes) if probes else ()
    elif echo_channels := [channel for channel in channels if any(detect_echoes(probe)[channel] for probe in probes)]:
        logger.warning(
            "emi_channels includes %s, with MR signal, so signal is subtracted from the image", echo_channels
        )
    del slices, probes
    acquisitions = chain(drain_buffer(buffered), acquisitions)
    if not channels:
        yield from acquisitions
        return
    for readouts in _split_repetitions(acquisitions):
        _cancel_readouts(readouts, channels, channel_count)
        yield from drain_buffer(readouts)


def _buffer_probe_lines(
    header: Header, acquisitions: Iterator[Acquisition], stops_at_echoes: bool
) -> tuple[list[Acquisition], list[list[Acquisition]]]:
    """Return the readouts of the first repetition, and its image lines by slice and contrast.

    With `stops_at_echoes`, it returns no lines, and returns early, once the scan is known to have no sense channel.
    """
    slices: dict[tuple[object, ...], list[Acquisition]] = defaultdict(list)
    buffered, repetition = [], None
    for readout in acquisitions:
        buffered.append(readout)
        if stops_at_echoes and readout.active_channels == 1:
            return buffered, []
        if not is_image_line(readout) or readout.encoding_space_ref >= len(header.spaces):
            continue
        if repetition not in (None, readout.idx.repetition):
            break
        repetition = readout.idx.repetition
        lines = slices[readout.encoding_space_ref, readout.idx.slice, readout.idx.contrast, readout.data.shape]
        lines.append(readout)
        count = CONSTANTS.min_line_count
        is_due = len(lines) % count == 0 and any(_compute_distance(header, line) <= 1 for line in lines[-count:])
        if stops_at_echoes and is_due and detect_echoes(_make_probe(header, lines)).all():
            return buffered, []
    return buffered, list(slices.values())


def _compute_distance(header: Header, readout: Acquisition) -> float:
    """Return the distance of `readout` from the k-space centre, in lines."""
    space, (partition, line) = header.spaces[readout.encoding_space_ref], get_line_counters(readout)
    return math.hypot((partition - space.centre_partition) * space.plan.is_volume, line - space.centre_line)


def _compute_distances(header: Header, lines: Sequence[Acquisition]) -> np.ndarray:
    return np.array([_compute_distance(header, line) for line in lines])


def _make_probe(header: Header, lines: Sequence[Acquisition]) -> np.ndarray:
    indices = select_probe_lines(_compute_distances(header, lines))
    return np.stack([lines[index].data for index in indices], 1)


def _split_repetitions(acquisitions: Iterator[Acquisition]) -> Iterator[list[Acquisition]]:
    readouts: list[Acquisition] = []
    repetition = None
    for readout in acquisitions:
        if is_image_line(readout):
            if repetition not in (None, readout.idx.repetition):
                yield readouts
                readouts = []
            repetition = readout.idx.repetition
        readouts.append(readout)
    yield readouts


def _cancel_readouts(readouts: list[Acquisition], sense_channels: tuple[int, ...], channel_count: int) -> None:
    """Replace each of `readouts` that has `channel_count` channels. Those with equal sampling share a fit."""
    groups = defaultdict(list)
    for index, readout in enumerate(readouts):
        if readout.active_channels == channel_count and readout.number_of_samples:
            groups[readout.number_of_samples, str(readout.sample_time_us)].append(index)
    is_imaging = ~np.isin(np.arange(channel_count), sense_channels)
    for indices in groups.values():
        samples = np.stack([readouts[index].data for index in indices], 1)
        cancelled = subtract_interference(samples[is_imaging], samples[~is_imaging])
        cancellation = Cancellation(sense_channels, compute_reduction_db(samples[is_imaging], cancelled))
        for index, line in zip(indices, np.ascontiguousarray(cancelled.swapaxes(0, 1), np.complex64), strict=True):
            head = ismrmrd.AcquisitionHeader.from_buffer_copy(readouts[index].getHead())
            head.active_channels = len(line)
            readouts[index] = build_readout(cancellation, head, line, readouts[index].traj)
