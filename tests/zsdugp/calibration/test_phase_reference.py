"""The virtual coil that defines the image phase."""

import numpy as np
import pytest

import zsdugp
from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, nrmse, simulate_head_scan, solve_slice
from tests.scans import KSPACE, SHAPE
from tests.zsdugp.calibration.phantoms import SENSE, make_ellipse


def simulate_coil_images_with_null():
    """Return an image (y, x) and coil images (coil, y, x) whose strongest combination has a null near the centre."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, 48)] * 2, indexing="ij")
    position = x + 1j * y - 0.1
    maps = np.stack([position, np.full_like(position, 0.3), 0.5 * position**2])
    image = make_ellipse(48, (0.85, 0.8))
    return image, image * maps / np.linalg.norm(maps, axis=0)


def count_singularities(image, is_inside):
    """Return the number of 2x2 pixel loops of `image` (..., y, x) within `is_inside` (y, x) whose phase winds."""
    corners = [np.s_[..., :-1, :-1], np.s_[..., :-1, 1:], np.s_[..., 1:, 1:], np.s_[..., 1:, :-1]]
    winding = sum(np.angle(image[corners[index - 1]].conj() * image[corners[index]]) for index in range(4))
    return np.count_nonzero((abs(winding) > np.pi) & np.all([is_inside[corner] for corner in corners], axis=0))


@pytest.mark.parametrize("method", ["zero-fill", "sense", "pocs"])
def test_default_phase_has_no_singularity(method):
    image, coil_images = simulate_coil_images_with_null()
    kspace = add_noise(fft(coil_images), 0.005)
    kspace[:, :12] = 0
    assert count_singularities(coil_images[0], image != 0) == 1
    assert count_singularities(solve_slice(kspace, method), image != 0) == 0


def test_volume_phase_is_continuous_without_singularity():
    image, coil_images = simulate_coil_images_with_null()
    kspace = add_noise(fft(coil_images[:, None].repeat(4, 1), VOLUME_AXES), 0.005)
    result = zsdugp.reconstruct(kspace[None], settings=SENSE).image[0]
    assert count_singularities(result, image != 0) == 0
    assert nrmse(result[0], result[-1]) < 0.02


def test_phase_coil_with_null_does_not_change_magnitude():
    kspace = add_noise(fft(simulate_coil_images_with_null()[1]), 0.005)
    kspace[:, :12] = 0
    result = solve_slice(kspace, "pocs", phase_coil=np.eye(3)[0])
    np.testing.assert_allclose(abs(result), abs(solve_slice(kspace, "pocs")), atol=1e-4)


def test_phase_is_stable_between_two_coils_of_equal_strength():
    coil = simulate_head_scan(SHAPE, 1, 200).kspace[0]
    first, second = (solve_slice(np.stack([gain * coil, 1j * coil]), "zero-fill") for gain in (0.999, 1.001))
    assert abs(np.angle(np.vdot(first, second))) < 0.01


def test_phase_coil_argument_sets_the_phase():
    image, coil_image = solve_slice(KSPACE, "zero-fill", phase_coil=np.eye(6)[2]), ifft(KSPACE[2])
    assert np.vdot(image, coil_image).real > 0.99 * np.vdot(abs(image), abs(coil_image))
    with pytest.raises(zsdugp.InputError, match="phase_coil"):
        solve_slice(KSPACE, phase_coil=np.ones(5))
