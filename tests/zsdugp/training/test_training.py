import numpy as np
import pytest
import torch

from zsdugp.networks.unrolled import UnrolledNetwork
from zsdugp.networks.weights import build_network, get_initial_weights
from zsdugp.training import trainer
from zsdugp.training.__main__ import train_weights
from zsdugp.training.scans import BatchSpec, simulate_batch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def restore_global_state():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("spec", [BatchSpec(8, (48, 32), 1), BatchSpec(8, (48, 32), 8, set_count=2)])
def test_simulated_data_match_truth_up_to_noise_and_model_error(spec):
    scan, truth, _ = simulate_batch(spec, CPU)
    residual_power = (scan.zero_filled - scan.encoding.normal(truth)).abs().square().sum(1).mean((1, 2, 3))
    noise_power = spec.set_count * (scan.encoding.sample_weights > 0).flatten(1).float().mean(1)
    assert 0.5 < (residual_power / noise_power).median() < 2


def test_shipped_weights_have_lower_loss_than_untrained_network():
    batch = simulate_batch(BatchSpec(4, (64, 40), 8), CPU)
    with torch.no_grad():
        trained, untrained = (
            trainer.compute_loss(network(batch.scan).image, batch).exp()
            for network in (build_network(get_initial_weights(), CPU), UnrolledNetwork.from_random_weights())
        )
    assert trained < 0.7 * untrained


def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CPU_BATCH_SPECS", (BatchSpec(1, (24, 24), 4), BatchSpec(1, (24, 24), 1, 2)))
    arguments = {"steps": 2, "seed": 3, "checkpoint_interval": 1, "device": "cpu"}
    train_weights(tmp_path / "uninterrupted", **arguments)

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("builtins.print", raise_interrupt)
        train_weights(tmp_path / "resumed", **arguments)
    after_first_step = np.load(tmp_path / "resumed/weights.npy")
    train_weights(tmp_path / "resumed", **arguments)
    np.testing.assert_array_equal(
        np.load(tmp_path / "resumed/weights.npy"), np.load(tmp_path / "uninterrupted/weights.npy")
    )
    assert not np.array_equal(after_first_step, np.load(tmp_path / "uninterrupted/weights.npy"))
