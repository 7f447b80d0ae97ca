"""A grid of discs in a Halbach field that displaces them by up to 8 pixels."""

import numpy as np

from zsdugp.simulation.distortion import encode_off_resonance, simulate_halbach_field

SHAPE, PIXEL_BANDWIDTH_HZ, SHIFT_US = (80, 96), 150, 150
FIELD_HZ = simulate_halbach_field(SHAPE, 8 * PIXEL_BANDWIDTH_HZ)
_Y, _X = np.indices(SHAPE)
_CENTRES = [(y, x) for y in range(16, 65, 12) for x in range(12, 85, 12) if np.hypot(y / 32 - 1.25, x / 38 - 1.25) <= 1]
_RADII = np.array([np.hypot(_Y - y, _X - x) for y, x in _CENTRES])
DISCS = (1 / (1 + np.exp(2 * (_RADII - 3.5)))).sum(0) * np.exp(0.02j * (_X - _Y))


def encode_discs(shift_us=0, field_hz=FIELD_HZ):
    return encode_off_resonance(DISCS, field_hz, PIXEL_BANDWIDTH_HZ, shift_us)


def measure_disc_errors(image):
    """Return the largest error of a disc's centroid in pixels, and the largest relative error of its plateau."""
    weights = np.array([abs(each) ** 2 * (_RADII < 6) for each in (image, DISCS)])
    centroids = (weights * (_X + 1j * _Y)).sum((2, 3)) / weights.sum((2, 3))
    plateaus = [(abs(each) * (_RADII < 2.5)).sum((1, 2)) for each in (image, DISCS)]
    return abs(centroids[0] - centroids[1]).max(), abs(plateaus[0] / plateaus[1] - 1).max()


def assert_discs_restored(image):
    position_error, intensity_error = measure_disc_errors(image)
    assert position_error < 0.3
    assert intensity_error < 0.05
