import numpy as np
import pytest

import zsdugp
from tests.helpers import VOLUME_AXES, fft


def compute_holdout_error(kspace, mask):
    """Return the NRMSE of the samples outside `mask`, which is 1 for zero filling."""
    image = zsdugp.reconstruct((kspace * mask)[None, None], settings=zsdugp.Settings(preset="fast")).image[0]
    is_withheld = (kspace != 0) & ~mask
    return np.linalg.norm((fft(image, VOLUME_AXES) - kspace)[is_withheld]) / np.linalg.norm(kspace[is_withheld])


@pytest.mark.parametrize("direction", [1, -1])
def test_fast_spin_echo_has_lower_error_than_zero_filling_on_either_side(direction, reference_data):
    kspace = np.load(reference_data / "data/kspace/lowfield_brain_a.npz")["kspace_slices"][2, 0]
    assert compute_holdout_error(kspace, (np.arange(117) >= 44)[::direction, None]) < 0.85


def test_knee_partitions_are_extrapolated_from_three_symmetric_ones(reference_data):
    kspace = np.load(reference_data / "data/kspace/lowfield_knee_3d.npz")["kspace"][0, 0, :, 36:84, 36:84]
    assert compute_holdout_error(kspace, (np.arange(28) < 16)[:, None, None]) < 0.4
