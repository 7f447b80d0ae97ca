import numpy as np
import pytest

import zsdugp
from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, nrmse, simulate_head_scan, simulate_volume_kspace
from zsdugp.methods.single_coil import slabs


def reconstruct_volume(kspace, method="adaptive", **settings):
    """Return the image (z, y, x) of single-coil `kspace` (z, y, x)."""
    settings = zsdugp.Settings(method=method, preset="fast", **settings)
    return zsdugp.reconstruct(kspace[None, None], settings=settings).image[0]


def truncate_partitions(kspace, partition_count):
    return kspace * (np.arange(len(kspace)) < partition_count)[:, None, None]


@pytest.mark.parametrize(("full_count", "acquired_count"), [(10, 7), (20, 14), (11, 8)])
def test_skipped_partitions_are_extrapolated_from_narrow_symmetric_band(full_count, acquired_count):
    clean = simulate_volume_kspace((full_count, 40, 36))
    scan, truth = truncate_partitions(add_noise(clean, 0.1), acquired_count), ifft(clean, VOLUME_AXES)
    errors = [nrmse(reconstruct_volume(scan, method), truth) for method in ("zsdugp", "adaptive", "pocs", "zero-fill")]
    assert errors[0] < 1.02 * errors[1] < 0.9 * min(errors[2:])


def test_volume_solve_has_lower_error_than_planewise_solve():
    clean = simulate_volume_kspace((20, 40, 36))
    scan, truth = truncate_partitions(add_noise(clean, 0.15), 14), ifft(clean, VOLUME_AXES)
    planes = ifft(scan, (1,)).transpose(1, 0, 2)[:, None, None, None]
    separate = zsdugp.reconstruct(planes, settings=zsdugp.Settings(method="adaptive", preset="fast")).image[:, 0, 0]
    assert nrmse(reconstruct_volume(scan), truth) < 0.9 * nrmse(separate.transpose(1, 0, 2), truth)


def test_partial_fourier_on_every_axis_has_lower_error_than_zero_filling():
    clean = simulate_volume_kspace((16, 40, 36))
    scan, truth = truncate_partitions(add_noise(clean, 0.03), 12), ifft(clean, VOLUME_AXES)
    scan[:, :10], scan[..., :8] = 0, 0
    assert nrmse(reconstruct_volume(scan), truth) < 0.8 * nrmse(ifft(scan, VOLUME_AXES), truth)


@pytest.mark.parametrize("shape", [(2, 8, 8), (3, 9, 40), (40, 8, 9)])
def test_minimum_size_volume_is_reconstructed(shape):
    kspace = simulate_volume_kspace(shape)
    result = zsdugp.reconstruct(add_noise(kspace, 0.01)[None, None], noise=add_noise(np.zeros((1, 500)), 0.01))
    assert nrmse(result.image[0], ifft(kspace, VOLUME_AXES)) < 0.05


def test_slab_solve_matches_unsplit_solve(monkeypatch):
    scan = truncate_partitions(add_noise(simulate_volume_kspace((12, 40, 64)), 0.08), 9)
    unsplit = reconstruct_volume(scan)
    monkeypatch.setattr(slabs, "MAX_FITTED_VOXELS", 2**12)
    difference = np.linalg.norm(reconstruct_volume(scan) - unsplit, axis=(0, 1))
    assert 0 < difference.max() < 0.03 * np.linalg.norm(unsplit, axis=(0, 1)).max()


def test_network_does_not_raise_error_of_anisotropic_pixels():
    clean = simulate_head_scan((160, 160), 1).clean_kspace[:, 68:92]
    scan, truth = add_noise(clean, 0.05) * (np.arange(24) < 15)[:, None], ifft(clean)
    assert nrmse(reconstruct_volume(scan, "zsdugp"), truth) < 1.05 * nrmse(reconstruct_volume(scan), truth)


@pytest.mark.parametrize("side", ["early", "late"])
@pytest.mark.parametrize("is_volume", [False, True])
def test_samples_on_filled_side_are_treated_as_skipped(side, is_volume):
    kspace = add_noise(simulate_volume_kspace() if is_volume else simulate_head_scan((40, 36), 1).clean_kspace, 0.05)
    axis = 0 if is_volume else 1
    is_measured = np.arange(kspace.shape[axis]) < kspace.shape[axis] * 3 // 4
    is_measured = np.expand_dims(is_measured if side == "late" else is_measured[::-1], (1 - axis, 2))
    image = reconstruct_volume(kspace, acquired_fraction="6/8", filled_side=side)
    np.testing.assert_array_equal(image, reconstruct_volume(kspace * is_measured))


@pytest.mark.parametrize(("matrix", "shape"), [("64x64", (12, 64, 64)), ("36x81x25", (25, 81, 36))])
def test_matrix_zero_pads_kspace_and_preserves_intensity(matrix, shape):
    scan = truncate_partitions(add_noise(simulate_volume_kspace(), 0.05), 9)
    margins = [
        (new // 2 - old // 2, new - old - (new // 2 - old // 2)) for old, new in zip(scan.shape, shape, strict=True)
    ]
    unpadded, image = reconstruct_volume(scan), reconstruct_volume(scan, matrix=matrix)
    padded = ifft(np.pad(fft(unpadded, VOLUME_AXES), margins), VOLUME_AXES) * np.sqrt(np.prod(shape) / scan.size)
    np.testing.assert_allclose(image, padded, atol=1e-4)
    assert abs(image).mean() == pytest.approx(abs(unpadded).mean(), rel=0.03)


@pytest.mark.parametrize("partition_count", [1, 4])
def test_matrix_interpolates_multi_coil_image(partition_count):
    is_central = np.arange(partition_count) == partition_count // 2
    kspace = simulate_head_scan((48, 40), 4).kspace[None, :, None] * is_central[:, None, None]
    settings = zsdugp.Settings(method="sense", matrix="80x96" + "x8" * (partition_count > 1))
    image = zsdugp.reconstruct(kspace, mask=True, settings=settings).image[0]
    assert image.shape == (1 if partition_count == 1 else 8, 96, 80)
    unpadded = np.linalg.norm(ifft(kspace[0], VOLUME_AXES), axis=0)[0]
    assert nrmse(abs(image[-1, ::2, ::2]), unpadded) < 0.03


@pytest.mark.parametrize(("matrix", "message"), [("36x20", "36x40"), ("64x64x4", "only for a 3D"), ("5000x64", "4096")])
def test_invalid_matrix_raises_settings_error(matrix, message):
    with pytest.raises(zsdugp.SettingsError, match=message):
        reconstruct_volume(simulate_head_scan((40, 36), 1).kspace, matrix=matrix)
