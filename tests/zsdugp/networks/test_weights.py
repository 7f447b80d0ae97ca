import torch

from zsdugp.networks.weights import INITIAL_WEIGHTS_PATH, build_network, flatten_weights, get_initial_weights

CPU = torch.device("cpu")


def test_shipped_weights_are_small_and_round_trip_without_using_global_generator():
    assert INITIAL_WEIGHTS_PATH.stat().st_size < 5e6
    generator_state = torch.get_rng_state()
    assert torch.equal(flatten_weights(build_network(get_initial_weights(), CPU)), get_initial_weights())
    assert torch.equal(torch.get_rng_state(), generator_state)
