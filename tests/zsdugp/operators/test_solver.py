import torch

from tests.zsdugp.operators.helpers import make_random_tensor
from zsdugp.operators.solver import solve_cg


def test_cg_solves_each_system_and_stays_finite_after_exact_convergence():
    factors = make_random_tensor(2, 1, 5, 5).real
    matrices = factors @ factors.mT + torch.eye(5)
    matrices[1] = torch.eye(5)
    rhs = make_random_tensor(2, 1, 5, 1, seed=1).real
    solution = solve_cg(lambda vector: matrices @ vector, rhs, 20)
    torch.testing.assert_close(solution, torch.linalg.solve(matrices, rhs))
