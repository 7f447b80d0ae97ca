"""Grouping of readouts into echo trains."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.readouts import is_calibration_only, make_flag_mask, trim_readout
from gadget.preprocessing.acquisitions import (
    AUXILIARY,
    PHASE_CORRECTION,
    REVERSE,
    build_readout,
    get_cancellation,
    has_samples,
)

# Pulseq's NAV label becomes ACQ_IS_NAVIGATION_DATA.
_NAVIGATOR = PHASE_CORRECTION | make_flag_mask(ismrmrd.ACQ_IS_NAVIGATION_DATA)
# The navigators of Siemens' functional EPI also serve as real-time feedback.
_FEEDBACK = make_flag_mask(ismrmrd.ACQ_IS_RTFEEDBACK_DATA)
_LAST_IN_SLICE = make_flag_mask(ismrmrd.ACQ_LAST_IN_SLICE)


class TrainKey(NamedTuple):
    """What the readouts of one train share. `segment` is not among them, since Siemens stores the polarity there."""

    is_navigator: bool
    is_reference: bool
    space: int
    slice: int
    repetition: int
    set: int
    phase: int
    contrast: int
    average: int
    partition: int
    shape: tuple[int, ...]  # (coil, sample)


@dataclass(frozen=True)
class EchoTrain:
    """Consecutive navigators, or the phase-encoded readouts of one excitation, in time order."""

    key: TrainKey
    readouts: list[Acquisition]

    @cached_property
    def polarities(self) -> np.ndarray:
        """(echo,): 1 for a forward readout and -1 for a reversed one."""
        return np.array([-1 if readout.flags & REVERSE else 1 for readout in self.readouts])

    @cached_property
    def lines(self) -> np.ndarray:
        """(echo,): the line counters."""
        return np.array([readout.idx.kspace_encode_step_1 for readout in self.readouts])

    def stack_samples(self) -> np.ndarray:
        """Return the samples (echo, coil, sample), without those to discard."""
        return np.stack([trim_readout(readout)[0] for readout in self.readouts])

    def make_readouts(
        self, lines: np.ndarray, dwell_us: float, space_index: int, segment: int | None
    ) -> list[Acquisition]:
        """Return forward copies of the readouts, with the centred `lines` (echo, coil, kx) and the other fields given.

        A `segment` of None keeps that counter.
        """
        copies, size = [], lines.shape[-1]
        for readout, line in zip(self.readouts, np.ascontiguousarray(lines, np.complex64), strict=True):
            head = readout.getHead()
            head.number_of_samples, head.center_sample, head.sample_time_us = size, size // 2, dwell_us
            head.discard_pre = head.discard_post = head.trajectory_dimensions = 0
            head.encoding_space_ref = space_index
            head.flags &= ~REVERSE
            if segment is not None:
                head.idx.segment = segment
            copies.append(build_readout(get_cancellation(readout), head, line))
        return copies


def group_trains(acquisitions: Iterator[Acquisition]) -> Iterator[EchoTrain | Acquisition]:
    """Yield the echo trains of `acquisitions`, each as soon as its end is known, and all other readouts as they are."""
    train, has_early_end_flag = None, False
    for readout in acquisitions:
        flags = readout.flags & ~_FEEDBACK if readout.flags & PHASE_CORRECTION else readout.flags
        if flags & AUXILIARY & ~_NAVIGATOR or not has_samples(readout):
            yield readout
            continue
        key = _make_key(readout)
        if train is not None and not _continues_train(train, key, readout):
            yield train
            train = None
        if train is None or (train.key.is_reference and not key.is_reference):
            train = EchoTrain(key, [] if train is None else train.readouts)
        train.readouts.append(readout)
        if flags & _LAST_IN_SLICE and not key.is_navigator:
            has_early_end_flag |= len(train.readouts) == 1  # some writers set the flag on every line
            if not has_early_end_flag:
                yield train
                train = None
    if train is not None:
        yield train


def _make_key(readout: Acquisition) -> TrainKey:
    counters, is_navigator = readout.idx, bool(readout.flags & _NAVIGATOR)
    return TrainKey(
        is_navigator,
        is_calibration_only(readout),
        readout.encoding_space_ref,
        counters.slice,
        counters.repetition,
        counters.set,
        counters.phase,
        counters.contrast,
        0 if is_navigator else counters.average,  # Siemens counts the third navigator as a second average
        counters.kspace_encode_step_2,
        (readout.active_channels, readout.number_of_samples - readout.discard_pre - readout.discard_post),
    )


def _continues_train(train: EchoTrain, key: TrainKey, readout: Acquisition) -> bool:
    """Return whether `readout`, with `key`, is the next echo of `train`, whose blips all have the same sign."""
    if key.is_navigator or key._replace(is_reference=train.key.is_reference) != train.key:
        return key == train.key
    previous = train.readouts[-1]
    first, last, line = (each.idx.kspace_encode_step_1 for each in (train.readouts[0], previous, readout))
    if key.is_reference != is_calibration_only(previous):  # embedded ACS lines lie between the image lines
        return abs(line - last) == 1 and bool((readout.flags ^ previous.flags) & REVERSE)
    return (last - first) * (line - last) >= 0
