import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.zsdugp.qalas.protocols import ALTERNATIVE_PROTOCOL
from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL
from zsdugp.qalas.signal import compute_qalas_signals
from zsdugp.simulation.pulses import simulate_qalas_signals


@given(
    protocol=st.sampled_from([PUBLISHED_PROTOCOL, ALTERNATIVE_PROTOCOL]),
    tissue=st.tuples(st.floats(100, 5000), st.floats(10, 2500), st.floats(0.5, 1), st.floats(0.5, 1.5)),
)
def test_closed_form_matches_pulse_simulation(protocol, tissue):
    closed_form = compute_qalas_signals(protocol, *torch.tensor(tissue, dtype=torch.float64))
    expected = simulate_qalas_signals(protocol, *np.array(tissue), cycle_count=14)
    np.testing.assert_allclose(closed_form, expected, atol=1e-8)
