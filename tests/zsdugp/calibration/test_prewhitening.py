import torch

from tests.helpers import simulate_head_scan
from zsdugp.calibration.prewhitening import compute_covariance, compute_whitening_matrix


def test_prewhitened_noise_has_identity_covariance():
    noise = torch.from_numpy(simulate_head_scan().noise)
    whitened = compute_whitening_matrix(compute_covariance(noise)) @ noise
    torch.testing.assert_close(compute_covariance(whitened), torch.eye(8, dtype=whitened.dtype), atol=1e-4, rtol=0)
