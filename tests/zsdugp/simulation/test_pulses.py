from dataclasses import replace

import numpy as np

from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL
from zsdugp.simulation.pulses import simulate_qalas_signals


def test_pulse_simulation_matches_analytic_low_flip_angle_limit():
    # With a negligible flip angle and a short T1, each preparation starts from thermal equilibrium.
    protocol = replace(PUBLISHED_PROTOCOL, flip_deg=0.5)
    signals = simulate_qalas_signals(protocol, np.array(100.0), np.array(50.0), 0.8) / np.sin(np.radians(0.5))
    expected = [1 - (1 - np.exp(-100 / 50)) * np.exp(-9.7 / 100), 1 - 1.8 * np.exp(-93.55 / 100), 1, 1, 1]
    np.testing.assert_allclose(signals, expected, atol=1e-3)
