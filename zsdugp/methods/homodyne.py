"""Homodyne detection (Noll et al., IEEE Trans Med Imaging 1991; 10:154), after SENSE has unfolded the image."""

import math

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.sense import unfold_image
from zsdugp.operators.extent import Extent
from zsdugp.operators.fourier import compute_outer_product, mirror_grid, to_image, to_kspace
from zsdugp.operators.phase import estimate_windowed_phase
from zsdugp.operators.sampling import get_offsets_toward_skipped


def solve(problem: Problem, settings: Settings, context: SolveContext) -> Solution:
    """Return the homodyne image of `problem`, with the phase estimated through `settings.phase_window`."""
    image = unfold_image(problem)
    phase = estimate_windowed_phase(image, problem.sampling, settings.phase_window)
    window = torch.stack([compute_outer_product([*map(_build_taper, axes)]) for axes in problem.sampling.extents])
    # The weights of a sample and its conjugate sum to 2, for any number of partial axes.
    weights = (2 * window / (window + mirror_grid(window)).clamp_min(1e-6)).to(image.device)
    return Solution(phase * (to_image(to_kspace(image) * weights) * phase.conj()).real)


def _build_taper(extent: Extent) -> Tensor:
    """Return (size,): 1 on acquired lines, tapered to 0 over the outer half of the short side to limit ringing."""
    if extent.skipped is None:
        return torch.ones(extent.size)
    edge = extent.symmetric_radius + 1
    return torch.sin(math.pi / 2 * (2 * (edge - get_offsets_toward_skipped(extent)) / edge).clamp(0, 1)).square()
