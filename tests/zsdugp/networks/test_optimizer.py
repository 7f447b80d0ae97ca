import torch

from zsdugp.networks.optimizer import MuonOptimizer


def test_optimizer_orthogonalises_hidden_kernels_and_follows_sign_elsewhere():
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(4, 3, 3, 3, generator=generator) * torch.logspace(-1, 1, 4).view(4, 1, 1, 1)] * 2
    hidden, head = torch.zeros(2, 4, 3, 3, 3)
    MuonOptimizer([("hidden", hidden), ("head", head)]).step(gradients, 0.5)
    left, _, right = torch.linalg.svd(gradients[0].flatten(1), full_matrices=False)
    torch.testing.assert_close(left.mT @ hidden.flatten(1) @ right.mT, -0.5 * torch.eye(4), atol=0.17, rtol=0)
    torch.testing.assert_close(head, -0.0625 * gradients[1].sign(), atol=1e-3, rtol=0)


def test_optimizer_ignores_non_finite_gradient():
    bias = torch.ones(3)
    MuonOptimizer([("bias", bias)]).step([torch.tensor([1, torch.nan, 2])], 0.5)
    assert bias.tolist() == [1, 1, 1]
