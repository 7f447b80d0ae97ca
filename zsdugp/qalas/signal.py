"""The steady-state signal of QALAS, in closed form."""

import math

import torch
from torch import Tensor

from zsdugp.config.qalas_protocol import TRAIN_COUNT, QalasProtocol


def compute_qalas_signals(
    protocol: QalasProtocol, t1_ms: Tensor, t2_ms: Tensor, efficiency: Tensor, b1: Tensor
) -> Tensor:
    """Return the signed first echo (train, ...) of each train, for a proton density of 1. The tensors broadcast.

    Args:
        protocol: the sequence timing.
        t1_ms: the longitudinal relaxation time.
        t2_ms: the transverse relaxation time.
        efficiency: of the inversion; 1 is complete.
        b1: scales the flip angle of the trains. The preparation pulses are taken as adiabatic.
    """
    # Every stage is linear, so the state is (slope, offset): Mz = slope * (Mz at the first train) + offset.

    def relax_state(state: tuple[Tensor, Tensor], decay: Tensor, limit: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        return state[0] * decay, limit + (state[1] - limit) * decay

    def compute_t1_decay(time_ms: float) -> Tensor:
        return torch.exp(-time_ms / t1_ms)

    flip_rad = math.radians(protocol.flip_deg) * b1
    # Each echo multiplies the distance to the spoiled gradient-echo steady state by the same factor.
    echo_decay = compute_t1_decay(protocol.echo_spacing_ms) * flip_rad.cos()
    train_decay = echo_decay**protocol.echoes
    train_limit = -torch.expm1(-protocol.echo_spacing_ms / t1_ms) / (1 - echo_decay)
    gap_decay = compute_t1_decay(protocol.gap_ms - protocol.train_ms)

    def apply_train(state: tuple[Tensor, Tensor], delay_decay: Tensor) -> tuple[Tensor, Tensor]:
        """Return `state` after one train and the delay that follows it."""
        return relax_state(relax_state(state, train_decay, train_limit), delay_decay)

    states = [(torch.ones_like(train_decay), torch.zeros_like(train_decay))]  # at the start of each train
    slope, offset = apply_train(states[0], compute_t1_decay(protocol.wait_to_invert_ms))
    inverted = -efficiency * slope, -efficiency * offset
    states.append(relax_state(inverted, compute_t1_decay(protocol.inversion_delay_ms)))
    while len(states) < TRAIN_COUNT:
        states.append(apply_train(states[-1], gap_decay))
    slope, offset = apply_train(states[-1], compute_t1_decay(protocol.wait_to_prepare_ms))
    t2_decay = torch.exp(-protocol.t2_decay_ms / t2_ms)
    prepared = t2_decay * slope, t2_decay * offset
    slope, offset = relax_state(prepared, compute_t1_decay(protocol.t2_prep_ms - protocol.t2_decay_ms))
    steady_state = offset / (1 - slope)
    return torch.stack([slope * steady_state + offset for slope, offset in states]) * flip_rad.sin()
