import numpy as np
import pytest

from zsdugp.evaluation.tensors import fit_tensor_maps
from zsdugp.simulation.series import make_diffusion_table


def test_tensor_fit_recovers_an_oblique_tensor():
    b_values, directions = make_diffusion_table(6)
    axis = np.array([2, 3, 6]) / 7
    tensor = 1e-3 * (0.4 * np.eye(3) + 1.2 * np.outer(axis, axis))
    signals = 5 * np.exp(-b_values * np.einsum("vi,ij,vj->v", directions, tensor, directions))
    maps = fit_tensor_maps(signals[:, None], b_values, directions)
    assert (maps["ADC"][0], maps["FA"][0]) == pytest.approx((0.8e-3, 0.5**0.5))
