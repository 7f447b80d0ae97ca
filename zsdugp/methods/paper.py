"""ZS-DUGP as published: it alternates eq. 8 and eq. 9, with a convolutional decoder as the prior."""

from dataclasses import replace

import torch
from torch import Tensor

from zsdugp.backend.context import DeadlineExceeded, SolveContext
from zsdugp.backend.graphs import run_graphed_loop
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.sense import unfold_image
from zsdugp.methods.vcc_sense import solve_real_image
from zsdugp.networks.adam import Adam
from zsdugp.networks.decoder import Decoder
from zsdugp.operators.phase import estimate_windowed_phase

_CG_ITERATION_COUNT = 50
# For the first round, and for later ones. At the first rate, the loss diverges after about 1,000 steps and all ReLUs
# become inactive.
_LEARNING_RATES = (1e-3, 2.5e-4)


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Reconstruct `problem` with the `paper_*` fields of `settings`. The deadline of `context` ends the rounds."""
    unfolded = unfold_image(problem)
    phase = estimate_windowed_phase(unfolded, problem.sampling, settings.phase_window)
    # The untrained decoder's output is of the order of 1.
    peak = unfolded.abs().amax((1, 2, 3, 4), keepdim=True).clamp_min(1e-12)[:, None]
    problem = replace(problem, kspace=problem.kspace / peak)
    decoder = Decoder(phase.shape, torch.Generator().manual_seed(settings.seed), phase.device)
    optimizer = Adam(decoder.weights, amsgrad=True)

    image = solve_real_image(problem, phase, settings.paper_lambda, torch.zeros_like(phase.real), _CG_ITERATION_COUNT)
    is_active = torch.ones_like(peak[:, 0], dtype=torch.bool)
    for round_context in context.split_sequential([1] * settings.paper_rounds):
        try:
            train_decoder(decoder, optimizer, image, settings.paper_steps, round_context.as_optional())
        except DeadlineExceeded:
            break
        updated = solve_real_image(problem, phase, settings.paper_lambda, decoder()[:, :, 0], _CG_ITERATION_COUNT)
        has_changed = _compute_slice_norm(updated - image) > settings.paper_tolerance * _compute_slice_norm(image)
        # A converged slice keeps its image, so that it does not depend on the rest of its batch.
        image = torch.where(is_active, updated, image)
        is_active &= has_changed
        if not is_active.any():  # the only host synchronisation of a round
            break
    return Solution(phase * image * peak[:, 0])


def train_decoder(decoder: Decoder, optimizer: Adam, image: Tensor, step_count: int, context: SolveContext) -> None:
    """Fit `decoder` to the real `image` (slice, channel, z, y, x) by `step_count` steps of `optimizer` on eq. 9."""
    target = torch.stack([image, torch.zeros_like(image)], dim=2)

    def run_step(factors: Tensor) -> None:
        with torch.enable_grad():
            loss = (decoder() - target).square().flatten(1).mean(1).sum()
        optimizer.step(torch.autograd.grad(loss, decoder.weights), factors)

    learning_rate = _LEARNING_RATES[optimizer.step_count > 0]
    run_graphed_loop(run_step, [optimizer.plan_steps([learning_rate] * step_count)], context)


def _compute_slice_norm(image: Tensor) -> Tensor:
    return torch.linalg.vector_norm(image, dim=(1, 2, 3, 4), keepdim=True)
