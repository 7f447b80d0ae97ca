import numpy as np
import pytest
import torch

from tests.helpers import fft, make_random_complex
from zsdugp.data.problem import Problem
from zsdugp.methods.vcc_sense import solve_real_image
from zsdugp.simulation.patterns import Pattern


@pytest.mark.parametrize("shape", [(8, 6), (7, 9)])
@pytest.mark.parametrize("coil_count", [1, 3])
def test_real_solve_equals_explicit_virtual_conjugate_coil_system(shape, coil_count):
    maps, phase = make_random_complex(coil_count, *shape), np.exp(1j * make_random_complex(*shape, seed=1).real)
    mask = Pattern(2, 5 / 8).get_regular_lines(shape[0])[:, None].repeat(shape[1], 1)
    kspace = make_random_complex(coil_count, *shape, seed=2) * mask
    prior_mean, weight = make_random_complex(*shape, seed=3).real, 0.1

    def mirror_kspace(array):
        rows, columns = ((2 * (size // 2) - np.arange(size)) % size for size in shape)
        return array[..., rows, :][..., columns]

    # Eq. 4: real coils stacked on virtual ones, whose data are conjugated and mirrored. The unknown is complex.
    pixels = np.eye(mask.size).reshape(-1, 1, *shape)
    real_coils = fft(pixels * maps * phase) * mask
    virtual_coils = fft(pixels * (maps * phase).conj()) * mirror_kspace(mask)
    matrix = np.concatenate([real_coils, virtual_coils], axis=1).reshape(mask.size, -1).T
    data = np.concatenate([kspace, mirror_kspace(kspace).conj()]).ravel()
    normal = matrix.conj().T @ matrix + weight * np.eye(mask.size)
    expected = np.linalg.solve(normal, matrix.conj().T @ data + weight * prior_mean.ravel()).reshape(shape)

    arrays = kspace, maps, phase, prior_mean, mask
    kspace, maps, phase, prior_mean, mask = (torch.from_numpy(array)[None].unsqueeze(-3) for array in arrays)
    problem = Problem(kspace[None], mask, maps[None], torch.zeros(1, 1, 1, *shape))
    actual = solve_real_image(problem, phase[None], weight, prior_mean[None], 200)[0, 0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-8)
