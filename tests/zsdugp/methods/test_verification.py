from dataclasses import replace

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import nrmse, rss, simulate_head_scan
from tests.scans import run_pipeline
from tests.streams import make_stream_scan
from zsdugp.methods import adaptive
from zsdugp.operators.fourier import to_image, to_kspace
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

FAST = zsdugp.Settings(method="adaptive", preset="fast")


def simulate_kspace(coil_count=8):
    lines = Pattern(min(coil_count, 2), 5 / 8).embedded_lines(96)[:, None]
    return (simulate_head_scan(coil_count=coil_count).kspace * lines)[None, :, None]


def corrupt_skipped_lines(image):
    kspace = to_kspace(image)
    kspace[..., :20, :] += kspace.abs().max() / 3
    return to_image(kspace)


@pytest.fixture
def corrupt_solution(monkeypatch):
    """Return a function that patches the adaptive method to transform the first slice of each batch."""

    def patch_solve(transform):
        solve = adaptive.solve

        def solve_and_corrupt(*arguments):
            solution = solve(*arguments)
            return replace(solution, image=torch.cat([transform(solution.image[:1]), solution.image[1:]]))

        monkeypatch.setattr(adaptive, "solve", solve_and_corrupt)

    return patch_solve


@pytest.mark.parametrize("coil_count", [1, 8])
@pytest.mark.parametrize(
    "transform", [lambda x: x * torch.nan, lambda x: x.roll(2, -2), lambda x: 0.7 * x, corrupt_skipped_lines]
)
def test_failed_slice_falls_back_to_sense_and_other_slice_is_unchanged(coil_count, transform, corrupt_solution, caplog):
    kspace = np.stack([simulate_kspace(coil_count)] * 2)
    intact = zsdugp.reconstruct(kspace, settings=FAST)
    assert not intact.fell_back
    corrupt_solution(transform)
    result = zsdugp.reconstruct(kspace, settings=FAST)
    assert result.fell_back
    assert result.tuning["fell_back"].tolist() == [[1], [0]]
    assert "the output is the SENSE image" in caplog.text
    assert nrmse(result.image[0], zsdugp.reconstruct(kspace[0], settings=zsdugp.Settings(method="sense")).image) < 1e-3
    np.testing.assert_array_equal(result.image[1], intact.image[1])


def test_fallback_is_recorded_in_image_metadata(corrupt_solution):
    corrupt_solution(lambda image: image * torch.inf)
    header, acquisitions = make_stream_scan()
    failed, intact, _ = (image.meta for image in run_pipeline(header, list(acquisitions), FAST))
    assert (failed["zsdugp_method"], intact["zsdugp_method"]) == ("sense", "adaptive")
    assert "fit failed: SENSE" in failed["ImageComments"]
    assert "failed" not in intact["ImageComments"]


@pytest.mark.parametrize("method", ["adaptive", "sense", "pocs"])
@pytest.mark.parametrize(
    "transform", [lambda x: x[:, ::-1], lambda x: x[..., ::-1], np.conj, lambda x: np.roll(x, 1, 0)]
)
def test_inconsistent_maps_raise_input_error(method, transform):
    maps, settings = simulate_coil_maps((96, 80), 8), FAST.replace(method=method)
    result = zsdugp.reconstruct(simulate_kspace(), maps=maps[:, None], settings=settings)
    assert nrmse(abs(result.image[0, 0]) * np.linalg.norm(maps, axis=0), rss(simulate_head_scan().clean_kspace)) < 0.15
    with pytest.raises(zsdugp.InputError, match="coil maps contradict the data"):
        zsdugp.reconstruct(simulate_kspace(), maps=transform(maps)[:, None], settings=settings)


def test_inconsistent_calibration_logs_warning(caplog):
    zsdugp.reconstruct(simulate_kspace(), calibration=simulate_head_scan().kspace[::-1, None, 36:60], settings=FAST)
    assert "contradict their calibration" in caplog.text


def test_masked_maps_are_accepted_in_low_signal_slice():
    maps = simulate_coil_maps((96, 80), 8)[None, :, None] * np.ones((2, 1, 1, 1, 1))
    maps[1, ..., 4:, :] = 0
    result = zsdugp.reconstruct(np.stack([simulate_kspace(), 0.03 * simulate_kspace()]), maps=maps, settings=FAST)
    expected = zsdugp.reconstruct(simulate_kspace(), maps=maps[0], settings=FAST).image
    np.testing.assert_allclose(result.image[0], expected, atol=1e-3)
