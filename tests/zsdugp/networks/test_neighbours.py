import pytest
import torch

from zsdugp.networks.neighbours import find_neighbours, predict_detail

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("shape", "plane", "expected"),
    [
        ((2, 1, 1, 1), 1, []),
        ((2, 2, 2, 1), 5, [7]),
        ((1, 9, 1, 1), 4, [2, 3, 5, 6]),
        ((1, 1, 1, 8), 3, [1, 2, 4, 5]),
        ((1, 3, 1, 4), 5, [1, 4, 6, 9]),
    ],
)
def test_neighbours_stay_within_slice_and_map_set(shape, plane, expected):
    assert sorted(find_neighbours(torch.Size(shape), CPU)[plane].tolist()) == expected


def test_regression_predicts_shared_detail_and_ignores_independent_detail():
    shared, independent = 5 * torch.randn(2, 32, 32, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    detail = torch.stack([shared, -0.5j * shared, independent])
    predicted = predict_detail(detail, find_neighbours(torch.Size((1, 3, 1, 1)), CPU))
    assert (predicted[:2] - detail[:2]).norm() < 0.05 * detail[:2].norm()
    assert predicted[2].norm() < 0.2 * detail[2].norm()
