"""A pulse-by-pulse simulation of QALAS. It shares no formula with the closed form, so each tests the other."""

import numpy as np

from zsdugp.config.qalas_protocol import TRAIN_COUNT, QalasProtocol


def simulate_qalas_signals(
    protocol: QalasProtocol,
    t1_ms: np.ndarray,
    t2_ms: np.ndarray,
    efficiency: np.ndarray | float,
    b1: np.ndarray | float = 1,
    cycle_count: int = 6,
) -> np.ndarray:
    """Return the signed first echo (train, ...) of each train in the last cycle, for a proton density of 1.

    The simulation runs `cycle_count` cycles from thermal equilibrium. The other arguments are those of
    `zsdugp.qalas.signal.compute_qalas_signals`.
    """
    flip_rad = np.radians(protocol.flip_deg) * b1
    magnetisation, current_ms = np.ones(np.broadcast(t1_ms, t2_ms, efficiency, b1).shape), -protocol.t2_prep_ms
    pulse_factor, spacing_decay = np.cos(flip_rad), np.exp(-protocol.echo_spacing_ms / t1_ms)

    def relax_until(time_ms: float) -> np.ndarray:
        return 1 + (magnetisation - 1) * np.exp((current_ms - time_ms) / t1_ms)

    echoes = []
    for cycle, train in np.ndindex(cycle_count, TRAIN_COUNT):
        start_ms = cycle * protocol.cycle_ms + train * protocol.gap_ms
        if train == 0:
            magnetisation = relax_until(start_ms - protocol.t2_prep_ms) * np.exp(-protocol.t2_decay_ms / t2_ms)
            current_ms = start_ms - protocol.t2_prep_ms + protocol.t2_decay_ms
        elif train == 1:
            magnetisation = -efficiency * relax_until(start_ms - protocol.inversion_delay_ms - protocol.inversion_ms)
            current_ms = start_ms - protocol.inversion_delay_ms
        magnetisation, current_ms = relax_until(start_ms), start_ms
        echoes.append(magnetisation * np.sin(flip_rad))
        for _ in range(protocol.echoes):
            magnetisation = 1 + (magnetisation * pulse_factor - 1) * spacing_decay
            current_ms += protocol.echo_spacing_ms
    return np.array(echoes[-TRAIN_COUNT:])
