import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import add_noise, fft, nrmse
from zsdugp.networks import unrolled
from zsdugp.networks.region import WHOLE_PLANE, find_signal_region
from zsdugp.simulation.head import simulate_head
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE, MARKER_INDEX = (96, 128), (40, 110)


def find_region(object_index, residual_index=None):
    background_mask, residual = torch.ones(1, 1, 1, 100, 70), torch.zeros(1, 1, 1, 100, 70, dtype=torch.complex64)
    background_mask[0, 0, 0][object_index] = 0
    if residual_index:
        residual[0, 0, 0][residual_index] = 3j
    return find_signal_region(background_mask, residual, torch.tensor(0.25))


def test_region_contains_the_object_and_stays_inside_the_plane():
    assert find_region(np.s_[40:60, :5]) == np.s_[32:64, 0:16]
    assert find_region(np.s_[1:, 66:]) == np.s_[0:100, 56:70]
    assert find_region(np.s_[:0]) == np.s_[0:16, 0:16]


def test_region_contains_signal_that_the_calibration_missed():
    assert find_region(np.s_[40:60, :5], (50, 40))[1] == slice(0, 48)


@pytest.mark.parametrize("marker_amplitude", [0, 0.5])
def test_skipping_the_background_preserves_the_image(marker_amplitude, monkeypatch):
    truth, regions = np.zeros(SHAPE, complex), []
    truth[24:72, 16:64], truth[MARKER_INDEX] = simulate_head((48, 48), np.random.default_rng(0)), marker_amplitude
    kspace = add_noise(fft(truth * simulate_coil_maps(SHAPE, 6)), 0.02)
    kspace = (kspace * Pattern(2, 6 / 8).embedded_lines(SHAPE[0])[:, None])[None, :, None]

    def record_region(*arguments):
        regions.append(find_signal_region(*arguments))
        return regions[-1]

    monkeypatch.setattr(unrolled, "find_signal_region", record_region)
    image = abs(zsdugp.reconstruct(kspace, preset="fast", device="cpu").image[0, 0])
    monkeypatch.setattr(unrolled, "find_signal_region", lambda *_: WHOLE_PLANE)
    expected = abs(zsdugp.reconstruct(kspace, preset="fast", device="cpu").image[0, 0])
    assert (regions[0][1].stop > MARKER_INDEX[1]) == bool(marker_amplitude)
    assert nrmse(image[24:72, 16:64], expected[24:72, 16:64]) < 0.01
    assert image[:, -8:].mean() == pytest.approx(expected[:, -8:].mean(), rel=0.1)  # the box is invisible
    assert image[MARKER_INDEX] == pytest.approx(expected[MARKER_INDEX], abs=0.02)
