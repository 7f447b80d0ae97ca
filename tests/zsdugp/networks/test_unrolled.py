from dataclasses import replace

import pytest
import torch

from zsdugp.networks.weights import get_initial_weights, get_network
from zsdugp.operators.encoding import SenseOperator
from zsdugp.operators.fourier import mirror_grid
from zsdugp.training.scans import BatchSpec, simulate_batch

CPU = torch.device("cpu")


def simulate_seeded_batch(spec, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return simulate_batch(spec, CPU)


def run_network(scan):
    return get_network(get_initial_weights(), CPU)(scan)


def measure_difference(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "spec",
    [
        BatchSpec(2, (41, 27), 1),
        BatchSpec(1, (40, 9), 6, contrast_count=6),
        BatchSpec(2, (48, 32), 8, set_count=2),
        BatchSpec(1, (33, 40), 8, contrast_count=2, pattern="plane"),
    ],
)
def test_tracked_residual_matches_encoding_operator(spec):
    batch = simulate_seeded_batch(spec)
    state = run_network(batch.scan)
    assert state.image.shape == batch.truth.shape
    expected = batch.scan.zero_filled - batch.scan.encoding.normal(state.image)
    assert measure_difference(state.residual, expected) < 1e-3


def test_early_and_late_partial_fourier_give_conjugate_images():
    scan = simulate_seeded_batch(BatchSpec(1, (41, 33), 8), seed=1).scan
    assert scan.skipped.any()
    mask = torch.ones(1, 1, 41, 33, dtype=torch.bool)
    encoding = SenseOperator(
        scan.encoding.maps.conj().resolve_conj(), mask, mirror_grid(scan.encoding.sample_weights[:, :, 0])
    )
    conjugate = replace(scan, encoding=encoding, zero_filled=scan.zero_filled.conj(), skipped=mirror_grid(scan.skipped))
    assert measure_difference(run_network(conjugate).image.conj(), run_network(scan).image) < 1e-3


def test_slice_is_independent_of_its_batch():
    scan = simulate_seeded_batch(BatchSpec(3, (40, 32), 4, contrast_count=2)).scan
    encoding = SenseOperator(
        scan.encoding.maps[1:2], torch.ones(2, 1, 40, 32).bool(), scan.encoding.sample_weights[1:2, :, 0]
    )
    single_slice = type(scan)(encoding, scan.zero_filled[1:2], scan.background_mask[1:2], scan.skipped[1:2])
    assert measure_difference(run_network(single_slice).image, run_network(scan).image[1:2]) < 1e-3
