"""Averages and shots with different phases give the image of the same scan with equal phases."""

from functools import cache

import numpy as np
import pytest

import zsdugp
from gadget.assembly.assembler import assemble_frame
from gadget.assembly.sorting import sort_frames
from gadget.mrd.header import parse_header
from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, make_acquisitions, nrmse, rss, simulate_volume_kspace
from tests.scans import (
    CALIBRATION_ONLY,
    KSPACE,
    PARTIAL_FOURIER_LINES,
    ZERO_FILL,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
)

Y, X = np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 56), indexing="ij")
PHASES_RAD = {
    "equal": [0] * 4,
    "constant": [0, 1.5, -2.6, 2.2],
    "linear": [0, 1.2 + Y - 0.6 * X, -0.9 - 2 * Y + 3 * X, 2 + 0.5 * Y + X],
    "curved": [0, 1 + 2 * X * Y, np.sin(3 * Y + X) - 2, 2 * X**2 - Y],
}
ACS_LINES = set(range(22, 42))
# The counter that distinguishes the shots, the lines of each, and whether there is a separate reference.
PATTERNS = {
    "same lines": ("average", [PARTIAL_FOURIER_LINES] * 4, False),
    "central repeats": ("average", [range(64), range(16, 48)], False),
    "odd and even": ("average", [range(0, 64, 2), range(1, 64, 2), range(0, 64, 2)], False),
    "odd and even, reference": ("average", [range(0, 64, 2), range(1, 64, 2), range(0, 64, 2)], True),
    "odd and even, embedded": ("average", [sorted(ACS_LINES | {*range(first, 64, 2)}) for first in (0, 1)], False),
    "accelerated": ("average", [range(0, 64, 2)] * 3, True),
    "interleaved": ("segment", [range(first, 64, 3) for first in range(3)], False),
    "interleaved, reference": ("segment", [range(first, 64, 3) for first in range(3)], True),
    "blocks": ("segment", np.split(np.arange(64), [20, 30, 40]), False),
}


def compute_rss_image(acquisitions):
    """Return the root sum of squares of the combined lines, which involves no coil maps."""
    parsed_header = parse_header(make_scan_header(mode="separate"))
    (frame,) = sort_frames(parsed_header, acquisitions)
    return rss(assemble_frame(frame, parsed_header, ZERO_FILL).lines.to_dense((1, 64, 56))[0][0, :, 0].numpy())


@cache
def reconstruct_shots(pattern, coil_count, phase_kind):
    counter, shot_lines, has_reference = PATTERNS[pattern]
    acquisitions = make_acquisitions(KSPACE[:coil_count], range(20, 44), flags=CALIBRATION_ONLY) * has_reference
    for shot, (lines, phase_rad) in enumerate(zip(shot_lines, PHASES_RAD[phase_kind], strict=False)):
        coil_images = ifft(add_noise(KSPACE[:coil_count], 0.005, shot))
        acquisitions += make_acquisitions(fft(coil_images * np.exp(1j * phase_rad)), lines, **{counter: shot})
    return compute_rss_image(acquisitions)


@pytest.mark.parametrize("coil_count", [1, 6])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_constant_phases_are_removed(pattern, coil_count):
    expected = reconstruct_shots(pattern, coil_count, "equal")
    assert nrmse(reconstruct_shots(pattern, coil_count, "constant"), expected) < 0.02


@pytest.mark.parametrize("phase_kind", ["linear", "curved"])
@pytest.mark.parametrize(
    ("pattern", "coil_count"),
    [
        ("same lines", 1),
        ("same lines", 6),
        ("central repeats", 1),
        ("odd and even, reference", 6),
        ("odd and even, embedded", 6),
        ("accelerated", 6),
        ("interleaved, reference", 6),
    ],
)
def test_smooth_phases_are_removed(pattern, coil_count, phase_kind, caplog):
    expected = reconstruct_shots(pattern, coil_count, "equal")
    assert nrmse(reconstruct_shots(pattern, coil_count, phase_kind), expected) < 0.04
    assert "shots" not in caplog.text


@pytest.mark.parametrize("pattern", ["odd and even", "interleaved", "interleaved, reference", "blocks"])
def test_consistent_shots_are_unchanged(pattern, caplog):
    assert nrmse(reconstruct_shots.__wrapped__(pattern, 6, "equal"), rss(KSPACE)) < 0.02
    assert not caplog.text


def test_displaced_reference_does_not_shift_consistent_shots():
    reference = make_acquisitions(fft(np.roll(ifft(KSPACE), 6, 1)), range(20, 44), flags=CALIBRATION_ONLY)
    shots = [line for shot in range(8) for line in make_acquisitions(KSPACE, range(shot, 64, 8), segment=shot)]
    assert nrmse(compute_rss_image(reference + shots), rss(KSPACE)) < 0.005


@pytest.mark.parametrize("extra_lines", [range(10), range(24, 40), [*range(29), *range(35, 64)]])
def test_incomplete_last_cardiac_phases_are_discarded(extra_lines, caplog):
    phases = []
    for phase in range(5):
        phases += make_acquisitions(KSPACE, None if phase < 3 else extra_lines, phase=phase)
    assert len(reconstruct_images(make_scan_header(), phases, ZERO_FILL)) == 3
    assert caplog.messages == [
        "incomplete cardiac phases from idx.phase 3 on are discarded, since only some heartbeats reached them"
    ]


def test_smooth_phases_that_cannot_be_removed_give_warning(caplog):
    reconstruct_shots("interleaved", 1, "linear")
    assert "ghosts remain" in caplog.text


def test_opposite_averages_of_volume_keep_phase_between_contrasts():
    kspace, acquisitions = simulate_volume_kspace()[None], []
    for contrast, average in np.ndindex(2, 2):
        shot_phase = (-np.exp(1j * np.linspace(0, 2, 12)[:, None, None])) ** average
        shot = fft(ifft(kspace, VOLUME_AXES) * 1j**contrast * shot_phase, VOLUME_AXES)
        acquisitions += make_volume_acquisitions(add_noise(shot, 0.01, average), contrast=contrast, average=average)
    for contrast, image in enumerate(reconstruct_images(make_scan_header((12, 40, 36)), acquisitions, ZERO_FILL)):
        assert nrmse(image, 1j**contrast * ifft(kspace[0], VOLUME_AXES)) < 0.02


def test_alignment_does_not_raise_noise_floor():
    kspaces = [add_noise(0 * KSPACE[:1], 1, seed) for seed in range(8)]
    lines = [line for average, kspace in enumerate(kspaces) for line in make_acquisitions(kspace, average=average)]
    (image,) = reconstruct_images(make_scan_header(), lines, ZERO_FILL)
    np.testing.assert_allclose(image, ifft(np.mean(kspaces, 0)), atol=1e-5)


@pytest.mark.parametrize("coil_count", [1, 6])
def test_repeats_argument_removes_smooth_phases(coil_count):
    coil_images = ifft(KSPACE[:coil_count])
    repeats = np.stack([fft(coil_images * np.exp(1j * phase)) for phase in PHASES_RAD["linear"]])[:, None, :, None]
    image = zsdugp.reconstruct(repeats.mean(0), repeats=repeats, settings=zsdugp.Settings(method="sense")).image
    assert nrmse(abs(image[0, 0]), rss(KSPACE[:coil_count])) < 0.03
