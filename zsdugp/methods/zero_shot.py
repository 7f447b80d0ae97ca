"""The zero-shot fit: a few training steps of the last cascades on data simulated from the current scan."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zsdugp.backend.context import SolveContext
from zsdugp.data.problem import Problem
from zsdugp.methods.network_input import build_central_input
from zsdugp.methods.simulated_data import ExampleSimulator, transform_anatomy
from zsdugp.networks.features import NetworkInput
from zsdugp.networks.optimizer import MuonOptimizer
from zsdugp.networks.prior import FORMAT_VERSION, Prior
from zsdugp.networks.unrolled import SolveState, run_cascades, start_solve
from zsdugp.networks.weights import build_network, flatten_weights, get_network
from zsdugp.operators.filters import compute_power

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitConstants:
    """Tuned on cuts of real scans that differ from the error benchmark's."""

    learning_rate: float = 0.003  # Muon's, at the first step; it falls to zero over the second half
    frozen_cascade_count: int = 3  # the first cascades keep their weights, so they run once for each example
    steps_per_example: int = 2
    max_example_pixel_count: int = 40_000  # larger examples, as of 2D masks, get proportionally fewer steps
    downscale_factors: tuple[float, ...] = (1.15, 1.0, 1.3)  # along y; the examples cycle through them


CONSTANTS = FitConstants()


class _Example(NamedTuple):
    truth: Tensor  # complex (1, channel, z, y, x)
    state: SolveState  # after the frozen cascades


def fit_weights(
    weights: Tensor, scan: NetworkInput, estimate: Tensor, step_count: int, seed: int, context: SolveContext
) -> Tensor:
    """Return `weights` after training on `estimate`, or unchanged if that raises the error of a held-out example.

    Args:
        weights: float16 (weight,), which gave `estimate`.
        scan: one slice.
        estimate: its complex image (1, channel, z, y, x).
        step_count: the number of training steps.
        seed: of the examples.
        context: receives the progress, and raises `DeadlineExceeded` if it is optional and its deadline passes.
    """
    generator, cascades = torch.Generator().manual_seed(seed), get_network(weights, estimate.device).cascades
    frozen, initial = cascades[: CONSTANTS.frozen_cascade_count], cascades[CONSTANTS.frozen_cascade_count :]
    simulator = ExampleSimulator(scan)
    anatomies = [transform_anatomy(scan, estimate, factor) for factor in CONSTANTS.downscale_factors]

    def draw_example(index: int) -> _Example:
        truth, simulated = simulator.simulate_example(anatomies[index % len(anatomies)], generator)
        return _Example(truth, run_cascades(frozen, start_solve(simulated)))

    fitted, examples = build_network(weights, estimate.device).cascades[len(frozen) :], [draw_example(0)]
    max_step_count = step_count * CONSTANTS.max_example_pixel_count // examples[0].truth.numel()
    step_count = min(step_count, max(max_step_count, CONSTANTS.steps_per_example))
    example_count = math.ceil(step_count / CONSTANTS.steps_per_example)
    optimizer = MuonOptimizer(fitted.named_parameters())
    for step in context.iterate_steps(step_count):
        if 0 < step < example_count:
            examples.append(draw_example(step))
        with torch.enable_grad():
            loss = _compute_loss(fitted, examples[step % example_count])
        gradients = torch.autograd.grad(loss, optimizer.parameters, materialize_grads=True)
        optimizer.step(gradients, CONSTANTS.learning_rate * min(1, 2 * (1 - step / step_count)))
    held_out = draw_example(0)
    has_improved = _compute_loss(fitted, held_out) < _compute_loss(initial, held_out)
    return flatten_weights(frozen + fitted) if has_improved else weights


def select_prior(problem: Problem, seed: int) -> Prior:
    """Return `problem.prior` if it has less error than the initial weights on examples drawn with `seed`, or those."""
    prior, initial = problem.prior, Prior.from_initial_weights()
    if prior is None:
        return initial
    if prior.version != FORMAT_VERSION:
        logger.warning(
            "the prior has format %d, whose network this release does not use, so the shipped weights apply; "
            "save a new one with --save-prior",
            prior.version,
        )
        return initial
    if prior.is_fitted_to_scan:
        return prior
    scan = build_central_input(problem)
    estimate = get_network(initial.weights, scan.zero_filled.device)(scan).image
    return prior if _has_lower_loss(prior.weights, initial.weights, scan, estimate, seed) else initial


def _has_lower_loss(weights: Tensor, other_weights: Tensor, scan: NetworkInput, estimate: Tensor, seed: int) -> bool:
    """Return whether `weights` have less error than `other_weights` on simulated scans of `estimate`."""
    generator, difference = torch.Generator().manual_seed(seed), torch.zeros((), device=estimate.device)
    simulator = ExampleSimulator(scan)
    for factor in CONSTANTS.downscale_factors:
        truth, simulated = simulator.simulate_example(transform_anatomy(scan, estimate, factor), generator)
        example = _Example(truth, start_solve(simulated))
        loss, other_loss = (
            _compute_loss(get_network(each, estimate.device).cascades, example) for each in (weights, other_weights)
        )
        difference += loss - other_loss
    return bool(difference < 0)


def _compute_loss(cascades: nn.ModuleList, example: _Example) -> Tensor:
    image = run_cascades(cascades, example.state).image
    magnitude_error = ((compute_power(image) + 1e-3).sqrt() - (compute_power(example.truth) + 1e-3).sqrt()).square()
    return (compute_power(image - example.truth) + magnitude_error).mean().log()
