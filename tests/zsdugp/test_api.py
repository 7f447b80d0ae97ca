"""The conveniences of `zsdugp.reconstruct`: keyword settings, short layouts and coil maps."""

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import ifft, nrmse, simulate_coil_volume, simulate_head_scan, simulate_volume_kspace
from tests.regression.cases import SHAPE, make_slice
from zsdugp.simulation.patterns import Pattern

SCAN = simulate_head_scan(SHAPE, 6)
POCS = zsdugp.Settings(method="pocs")


def test_keywords_override_settings_and_a_matrix_tuple_is_an_array_shape():
    result = zsdugp.reconstruct(make_slice(), settings=zsdugp.Settings(seed=3), method="pocs", matrix=(64, 48))
    assert result.settings == zsdugp.Settings(seed=3, method="pocs", matrix="48x64")
    assert result.image.shape == (1, 1, 64, 48)
    with pytest.raises(zsdugp.SettingsError, match="did you mean 'method'"):
        zsdugp.reconstruct(make_slice(), metod="pocs")


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("coil_count", "index"), [(1, np.s_[0, 0, 0]), (6, np.s_[0, :, 0]), (6, np.s_[:, :, 0])])
def test_short_layouts_give_the_image_of_the_full_layout(coil_count, index, convert):
    kspace = make_slice(coil_count, min(coil_count, 2))
    short, expected = convert(kspace[index]), zsdugp.reconstruct(kspace, settings=POCS).image[index[::2]]
    np.testing.assert_array_equal(zsdugp.reconstruct(short, settings=POCS).image, expected)
    np.testing.assert_array_equal(zsdugp.reconstruct(short, short != 0, settings=POCS).image, expected)


def test_other_arguments_omit_the_same_axes():
    mask, repeats = Pattern(2, 6 / 8).get_regular_lines(SHAPE[0])[:, None], np.stack([SCAN.kspace] * 2)
    result = zsdugp.reconstruct(SCAN.kspace, mask, SCAN.kspace[:, 16:32], repeats=repeats, settings=POCS)
    expected = zsdugp.reconstruct(SCAN.kspace[None, :, None], mask, SCAN.kspace[:, None, 16:32], settings=POCS)
    assert nrmse(result.image, expected.image[0, 0]) < 1e-4


def test_partitions_are_not_taken_for_coils(caplog):
    kspace = simulate_volume_kspace()
    assert nrmse(zsdugp.reconstruct(kspace, method="zero-fill").image, ifft(kspace, (0, 1, 2))) < 1e-4
    assert "partitions of a volume" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"smoothing": 2, "max_coils": 5, "method": "adaptive"}])
def test_returned_maps_turn_the_image_into_the_coil_images(settings):
    result = zsdugp.reconstruct(SCAN.kspace, settings=POCS, return_maps=True, **settings)
    assert nrmse(result.maps * result.image, ifft(SCAN.clean_kspace)) < 0.08
    assert zsdugp.reconstruct(SCAN.kspace, settings=POCS).maps is None


def test_given_maps_are_returned_unchanged():
    maps = 3j * zsdugp.reconstruct(SCAN.kspace, settings=POCS, return_maps=True).maps
    assert nrmse(zsdugp.reconstruct(SCAN.kspace, maps=maps, settings=POCS, return_maps=True).maps, maps) < 1e-3


def test_maps_of_a_volume_are_on_the_grid_of_its_image():
    result = zsdugp.reconstruct(simulate_coil_volume(4), method="sense", matrix=(6, 48, 36), return_maps=True)
    assert result.maps.shape == (4, 6, 48, 36)
    is_object = abs(result.image[0]) > 0.3 * abs(result.image).max()
    assert np.median(np.linalg.norm(result.maps, axis=0)[is_object]) == pytest.approx(1, abs=0.05)


def test_dir_lists_the_api():
    assert {"reconstruct", "Result", "Settings"} <= set(dir(zsdugp))
    assert all(hasattr(zsdugp, name) for name in dir(zsdugp))
