"""Texture, and objects unlike the training shapes: a learned prior must not invent or erase structure."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import zsdugp
from tests.helpers import add_noise, fft, ifft, nrmse, rss, simulate_head_scan, solve_slice
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SIZE = 96
COIL_COUNTS_AND_ACCELERATIONS = [(1, 1), (8, 3)]


def draw_grid():
    y, x = np.indices((2 * SIZE, 2 * SIZE))
    return np.where((y % 14 < 3) | (x % 18 < 3), 0.15, 1)


def draw_text():
    canvas = Image.new("F", (2 * SIZE, 2 * SIZE), 0.4)
    ImageDraw.Draw(canvas).multiline_text((36, 36), "Hamburg\nfox 8306\nEFHIB\nquiz", 1, ImageFont.load_default(26))
    return np.asarray(canvas)


def simulate_coil_images(fine_image, coil_count):
    y, x = np.meshgrid(*[np.linspace(-1, 1, 2 * SIZE)] * 2, indexing="ij")
    image = fine_image * (np.hypot(y, x) < 0.85) * np.exp(1j * (x + y**2)) * simulate_coil_maps(y.shape, coil_count)
    return ifft(fft(image)[:, SIZE // 2 : -SIZE // 2, SIZE // 2 : -SIZE // 2]) / 2


def get_lines(acceleration):
    return Pattern(acceleration, 5 / 8).embedded_lines(SIZE)[:, None]


def measure_texture(image):
    return np.median(abs(image - ndimage.gaussian_filter(image, 1.2))[30:66, 30:66])


@pytest.mark.parametrize(("coil_count", "acceleration"), COIL_COUNTS_AND_ACCELERATIONS)
@pytest.mark.parametrize("draw_object", [draw_grid, draw_text])
def test_out_of_distribution_object_has_lower_mean_and_peak_error_than_sense(draw_object, coil_count, acceleration):
    clean = fft(simulate_coil_images(draw_object(), coil_count))
    kspace, truth = add_noise(clean, 0.02) * get_lines(acceleration), rss(clean)
    learned, sense = abs(solve_slice(kspace, preset="balanced")), abs(solve_slice(kspace, "sense"))
    assert nrmse(learned, truth) < 0.7 * nrmse(sense, truth)
    assert abs(learned - truth).max() < abs(sense - truth).max()


@pytest.mark.parametrize(("coil_count", "acceleration"), COIL_COUNTS_AND_ACCELERATIONS)
def test_pure_noise_gives_no_structure(coil_count, acceleration):
    kspace = add_noise(np.zeros((coil_count, SIZE, SIZE)), 1) * get_lines(acceleration)
    maps = {"maps": simulate_coil_maps((SIZE, SIZE), coil_count)[:, None]} if coil_count > 1 else {}
    learned, sense = (abs(solve_slice(kspace, method, "balanced", **maps)) for method in ("zsdugp", "sense"))
    # The largest of this many Rayleigh samples is about 3.6 times their median.
    assert learned.max() < 5 * np.median(learned)
    assert ndimage.gaussian_filter(learned, 2).max() < 1.1 * ndimage.gaussian_filter(sense, 2).max()


@pytest.mark.parametrize(("coil_count", "acceleration"), COIL_COUNTS_AND_ACCELERATIONS)
def test_texture_decreases_with_smoothing(coil_count, acceleration):
    full = add_noise(fft(simulate_coil_images(1, coil_count)), 0.03)
    kspace = (full * get_lines(acceleration))[None, :, None]
    textures = []
    for smoothing in (0.2, 1, 4):
        image = zsdugp.reconstruct(kspace, settings=zsdugp.Settings(preset="fast", smoothing=smoothing)).image[0, 0]
        textures.append(measure_texture(abs(image)) / measure_texture(rss(full)))
    assert textures[0] > 0.8
    assert textures[0] > textures[1] > 0.5
    assert textures[2] < 0.25


def test_texture_correlates_with_measured_noise_and_is_independent_of_seed():
    clean, lines = simulate_head_scan((SIZE, 80)).clean_kspace, get_lines(2)
    scans = [add_noise(clean, 0.02, seed) * lines for seed in (1, 2)]
    learned, sense = (
        np.subtract(*(abs(solve_slice(scan, method)) for scan in scans)) for method in ("zsdugp", "sense")
    )
    is_tissue = rss(clean) > 0.3
    assert np.corrcoef(learned[is_tissue], sense[is_tissue])[0, 1] > 0.6
    np.testing.assert_array_equal(solve_slice(scans[0], seed=1), solve_slice(scans[0], seed=2))


@pytest.mark.parametrize("acceleration", [1, 2])
def test_background_has_no_noise_floor_of_all_coils(acceleration):
    clean = fft(simulate_coil_images(1, 8))
    background = abs(solve_slice(add_noise(clean, 0.02) * get_lines(acceleration)))[:8, :8]
    assert background.mean() < 1.2 * 0.02
