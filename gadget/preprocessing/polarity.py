"""Bipolar echoes that are stored in time order without ACQ_IS_REVERSE.

Some writers negate `read_dir` instead, MRIReco.jl even for monopolar Bruker echoes, and others set nothing. So the
header only names the candidates, and their projections along the readout decide.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import trim_readout
from gadget.preprocessing.acquisitions import REVERSE, copy_readout, drain_buffer, is_encoded, project_readout

logger = logging.getLogger(__name__)

_MAX_OPPOSITE_COSINE = -0.99
# The projections are compared after each block of this many candidates.
_BLOCK_SIZE = 16
# One orientation must leave less than this fraction of the other's mismatch: to decide early, and at the end.
_EARLY_MISMATCH_RATIO, _FINAL_MISMATCH_RATIO = 0.2, 0.6
# A projection shows an object if its peak has this many times the power of its lowest decile.
_MIN_PEAK_RATIO = 10


@dataclass
class _Projections:
    """Power (coil, x) summed over lines, by (slice, shape of the readouts)."""

    first_echo: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)
    candidate: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    def add_readout(self, readout: Acquisition, is_candidate: bool) -> None:
        samples, powers = trim_readout(readout)[0], self.candidate if is_candidate else self.first_echo
        key = readout.idx.slice, *samples.shape
        powers[key] = powers.get(key, 0) + abs(project_readout(samples)) ** 2

    def detect_reversal(self, max_ratio: float, min_peak_ratio: float = 0) -> bool | None:
        """Return whether the candidates are mirrored along x, or None if neither orientation fits clearly better."""
        direct_mismatch = mirrored_mismatch = 0.0
        for key in sorted(self.candidate.keys() & self.first_echo.keys()):
            powers = self.first_echo[key], self.candidate[key]
            if all(power.sum(0).max() > min_peak_ratio * np.quantile(power.sum(0), 0.1) for power in powers):
                first, candidate = (np.sqrt(power / power.sum()) for power in powers)
                weight = powers[0].sum()
                direct_mismatch += weight * np.square(first - candidate).sum()
                mirrored_mismatch += weight * np.square(first - np.roll(candidate[:, ::-1], 1, 1)).sum()
        if min(direct_mismatch, mirrored_mismatch) >= max_ratio * max(direct_mismatch, mirrored_mismatch):
            return None
        return mirrored_mismatch < direct_mismatch


class _EchoClassifier:
    """Compares each readout with the first of its slice."""

    def __init__(self, header: Header) -> None:
        self._may_reverse_odd_echoes = header.conventions.omits_reverse_flag
        self._first_echoes: dict[tuple[int, int], tuple[int, list[float]]] = {}  # (contrast, read_dir)

    def classify_readout(self, readout: Acquisition) -> tuple[bool, bool, bool]:
        """Return whether `readout` is of the first echo, has a negated `read_dir`, and may be reversed."""
        if not is_encoded(readout):
            return False, False, False
        counters = readout.idx
        if (key := (readout.encoding_space_ref, counters.slice)) not in self._first_echoes:
            self._first_echoes[key] = counters.contrast, readout.read_dir[:]
        first_contrast, first_direction = self._first_echoes[key]
        if counters.contrast == first_contrast:
            return True, False, False
        is_negated = sum(a * b for a, b in zip(readout.read_dir, first_direction, strict=True)) < _MAX_OPPOSITE_COSINE
        is_odd = self._may_reverse_odd_echoes and (counters.contrast - first_contrast) % 2 == 1
        return False, is_negated, (is_negated or is_odd) and not readout.flags & REVERSE


def flag_reversed_echoes(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Give all echoes the first one's `read_dir`, and set ACQ_IS_REVERSE on those with the opposite polarity."""
    classifier = _EchoClassifier(header)
    first_echo_lines: list[Acquisition] = []  # of the current repetition
    for readout in acquisitions:
        is_first_echo, is_negated, is_candidate = classifier.classify_readout(readout)
        if is_candidate:
            break
        if is_first_echo:
            if first_echo_lines and first_echo_lines[-1].idx.repetition != readout.idx.repetition:
                first_echo_lines.clear()
            first_echo_lines.append(readout)
        yield _restore_readout(readout, is_negated, is_reversed=False)
    else:
        return

    buffered, is_reversed = _detect_polarity(readout, acquisitions, classifier, first_echo_lines)
    if is_reversed is None and not is_negated:
        logger.warning(
            "this vendor's converter does not flag bipolar echoes, and the object is too symmetric to show their "
            "polarity; if the readout is bipolar, set ACQ_IS_REVERSE on every second echo, or its image is mirrored"
        )
    elif is_reversed and not is_negated:
        logger.warning("every second echo is mirrored along the readout but lacks ACQ_IS_REVERSE, so it is reversed")
    is_reversed = is_negated if is_reversed is None else is_reversed
    for readout in chain(drain_buffer(buffered), acquisitions):
        _, is_negated, is_candidate = classifier.classify_readout(readout)
        yield _restore_readout(readout, is_negated, is_candidate and is_reversed)


def _detect_polarity(
    first: Acquisition,
    acquisitions: Iterator[Acquisition],
    classifier: _EchoClassifier,
    first_echo_lines: list[Acquisition],
) -> tuple[list[Acquisition], bool | None]:
    """Buffer readouts until the candidates' polarity is clear, at most to the end of the repetition of `first`."""
    projections, buffered, candidate_count = _Projections(), [], 0
    for readout in drain_buffer(first_echo_lines):
        projections.add_readout(readout, is_candidate=False)
    for readout in chain([first], acquisitions):
        buffered.append(readout)
        is_first_echo, _, is_candidate = classifier.classify_readout(readout)
        if not (is_first_echo or is_candidate):
            continue
        if readout.idx.repetition != first.idx.repetition:
            break
        projections.add_readout(readout, is_candidate)
        candidate_count += is_candidate
        if is_candidate and candidate_count % (_BLOCK_SIZE * len(projections.candidate)) == 0:
            is_reversed = projections.detect_reversal(_EARLY_MISMATCH_RATIO, _MIN_PEAK_RATIO)
            if is_reversed is not None:
                return buffered, is_reversed
    return buffered, projections.detect_reversal(_FINAL_MISMATCH_RATIO)


def _restore_readout(readout: Acquisition, is_negated: bool, is_reversed: bool) -> Acquisition:
    if is_negated or is_reversed:
        readout = copy_readout(readout)
        readout.read_dir[:] = [0.0 - cosine if is_negated else cosine for cosine in readout.read_dir]
        readout.flags |= REVERSE * is_reversed
    return readout
