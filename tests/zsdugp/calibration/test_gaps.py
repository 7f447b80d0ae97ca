import numpy as np
import pytest
import torch

from tests.helpers import (
    make_random_complex,
    nrmse,
    rss,
    solve_slice,
)
from tests.zsdugp.calibration.phantoms import extract_reference, make_ellipse, simulate_kspace, undersample
from zsdugp.calibration.gaps import fill_isolated_gaps


@pytest.mark.parametrize("missing_offsets", [[0], [2], [-1, 0], [-4, 1]])
def test_isolated_gap_in_reference_preserves_image(missing_offsets):
    kspace = simulate_kspace(make_ellipse(48, (0.7, 0.6)))
    reference = extract_reference(kspace)
    reference[:, :, 12 + np.array(missing_offsets)] = 0
    assert nrmse(abs(solve_slice(undersample(kspace, 2, 0), "sense", calibration=reference)), rss(kspace)) < 0.02


def test_missing_sample_is_interpolated():
    expected = torch.from_numpy(simulate_kspace(make_ellipse(48, (0.7, 0.6))))[None]
    mask = torch.ones(48, 48, dtype=torch.bool)
    mask[25, 23] = False
    kspace, filled_mask = fill_isolated_gaps(expected * mask, mask)
    assert filled_mask.all()
    assert (kspace - expected).norm() < 0.05 * expected[..., 25, 23].norm()


@pytest.mark.parametrize("acs_line_count", [0, 12])
def test_regular_undersampling_is_not_interpolated(acs_line_count):
    kspace = torch.from_numpy(undersample(make_random_complex(1, 2, 48, 48), 2, acs_line_count))
    mask = kspace[0, 0] != 0
    assert torch.equal(fill_isolated_gaps(kspace, mask)[1], mask)
