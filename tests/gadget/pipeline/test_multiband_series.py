"""Multiband fMRI and diffusion scans, which reuse the calibration of their first volume."""

import json

import numpy as np

import zsdugp
from tests.diffusion_scans import format_diffusion
from tests.helpers import fft, ifft, nrmse, rss
from tests.multiband_scans import (
    SHAPE,
    collapse_stack,
    make_collapsed_lines,
    make_multiband_header,
    make_references,
    simulate_stack,
)
from tests.scans import run_pipeline

STACK, SHIFTS, SETTINGS = simulate_stack(2), (0, 1 / 3), zsdugp.Settings(preset="fast")


def reconstruct_series(xml, stacks):
    """Return the magnitudes (repetition, slice, y, x) and the tuning of the last image."""
    acquisitions = make_references(STACK)
    for repetition, stack in enumerate(stacks):
        acquisitions += make_collapsed_lines(collapse_stack(stack, SHIFTS), range(12, SHAPE[0]), repetition=repetition)
    images = list(run_pipeline(xml, iter(acquisitions), SETTINGS))
    pixels = np.reshape([image.data[0, 0] for image in images], (len(stacks), len(STACK), *SHAPE))
    return pixels, json.loads(images[-1].meta["zsdugp_tuning"])


def test_activation_stays_in_its_slice():
    limits = b"<repetition><maximum>99</maximum></repetition></encodingLimits>"
    region = np.zeros((len(STACK), *SHAPE), bool)
    region[1, 28:32, 10:14] = True
    active = fft(ifft(STACK) * (1 + 0.05 * region[:, None]))
    pixels, tuning = reconstruct_series(
        make_multiband_header(2, 2).replace(b"</encodingLimits>", limits), [STACK, STACK, active]
    )
    change, expected = pixels[2] - pixels[1], 0.05 * np.array(list(map(rss, STACK)))[region]
    assert "relative_change" in tuning
    assert max(map(nrmse, pixels[1], map(rss, STACK))) < 0.12
    assert 0.9 < change[region].sum() / expected.sum() < 1.05
    assert np.linalg.norm(change[0]) < 0.08 * np.linalg.norm(change[1])


def test_diffusion_volumes_keep_the_attenuation_of_each_slice():
    weightings = format_diffusion([(0, (0, 0, 0)), (1000, (1, 0, 0))])
    xml = make_multiband_header(2, 2).replace(
        b"</encoding>", f"</encoding><sequenceParameters>{weightings}</sequenceParameters>".encode()
    )
    factors = np.array([0.3 * np.exp(2j), 0.6 * np.exp(-1j)])
    pixels, tuning = reconstruct_series(xml, [STACK, STACK * factors[:, None, None, None]])
    assert tuning["n_joined"] == 2
    assert max(map(nrmse, pixels[0], map(rss, STACK))) < 0.12
    np.testing.assert_allclose((pixels[0] * pixels[1]).sum((1, 2)) / (pixels[0] ** 2).sum((1, 2)), abs(factors), 0.03)
