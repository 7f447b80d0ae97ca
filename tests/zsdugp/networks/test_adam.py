import pytest
import torch

from zsdugp.networks.adam import Adam


def draw_kernels(width):
    return torch.randn(width, 2, 3, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_matches_torch_adamw(amsgrad):
    actual, expected = ([draw_kernels(width) for width in (1, 5)] for _ in range(2))
    optimizer, reference = Adam(actual, amsgrad), torch.optim.AdamW(expected, lr=0.05, amsgrad=amsgrad)
    for factors in [*optimizer.plan_steps([0.05] * 12), *optimizer.plan_steps([0.05] * 8)]:
        optimizer.step([4 * (weight - 1) ** 3 for weight in actual], factors)
        reference.zero_grad()
        sum((weight - 1).pow(4).sum() for weight in expected).backward()
        reference.step()
    torch.testing.assert_close(actual, expected)
