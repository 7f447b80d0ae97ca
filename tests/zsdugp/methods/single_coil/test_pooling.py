import json

import numpy as np

import zsdugp
from tests.helpers import add_noise, make_acquisitions, nrmse
from tests.scans import ADAPTIVE, make_scan_header, run_pipeline
from zsdugp.simulation.scanner import simulate_low_field_scan

SHAPE, LINES = (48, 40), range(16, 48)
CLEAN = np.stack([simulate_low_field_scan(SHAPE, seed=seed).clean_kspace for seed in range(3)])
# The last slice lies at the end of the object, and is too faint for estimates of its own.
KSPACE = add_noise(CLEAN * np.reshape([1, 1, 0.03], (3, 1, 1, 1)), 0.05) * np.isin(np.arange(48), LINES)[:, None]


def reconstruct_stack(kspace=KSPACE, **settings):
    return zsdugp.reconstruct(kspace[:, None, :, None], settings=ADAPTIVE, **settings)


def test_faint_slice_takes_the_estimates_of_the_others():
    pooled, independent = reconstruct_stack(), reconstruct_stack(independent_slices=True)
    for name in ("decay_y", "symmetry_trust"):
        expected = independent.tuning[name][:2].mean()
        assert abs(pooled.tuning[name][2] - expected) < 0.2 * abs(independent.tuning[name][2] - expected)
    assert np.ptp(pooled.noise_std) < np.ptp(independent.noise_std)


def test_slices_with_different_noise_levels_stay_independent():
    kspace = KSPACE[:2] * np.reshape([1, 10], (2, 1, 1, 1))
    assert np.array_equal(reconstruct_stack(kspace).image, reconstruct_stack(kspace, independent_slices=True).image)


def test_pipeline_pools_like_the_array_interface():
    lines = [line for index in range(3) for line in make_acquisitions(KSPACE[index], LINES, slice=index)]
    images, expected = list(run_pipeline(make_scan_header(SHAPE), lines, ADAPTIVE)), reconstruct_stack()
    assert nrmse(np.array([image.data for image in images]), abs(expected.image)) < 1e-3
    assert abs(json.loads(images[2].meta["zsdugp_tuning"])["decay_y"] - expected.tuning["decay_y"][2]) < 1e-3
