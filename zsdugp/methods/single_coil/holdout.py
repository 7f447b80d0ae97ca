"""Hold-out validation of conjugate symmetry: withhold the outer lines of the short side, and predict them."""

from dataclasses import replace

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.backend.device import upload_tensor
from zsdugp.data.problem import Problem
from zsdugp.methods.reweighting import estimate_pilot
from zsdugp.methods.single_coil.model import SignalModel
from zsdugp.methods.single_coil.slabs import solve_in_slabs
from zsdugp.operators.fourier import GRID, mirror_grid, orient_vector, to_image
from zsdugp.operators.sampling import get_offsets_toward_skipped


def build_holdout_mask(problem: Problem) -> Tensor:
    """Return boolean (contrast, z, y, x): the outer third of each short side of `problem`, and at least one line."""
    masks = torch.zeros_like(problem.mask)
    for mask, extents in zip(masks, problem.sampling.extents, strict=True):
        for axis, extent in zip(GRID, extents, strict=True):
            if extent.skipped is not None:
                mask |= orient_vector(axis, get_offsets_toward_skipped(extent) > extent.symmetric_radius * 2 // 3)
    return masks & problem.mask


def predict_holdout(
    model: SignalModel, holdout_mask: Tensor, round_count: int, context: SolveContext
) -> tuple[Tensor, Tensor]:
    """Return the images (slice, contrast, z, y, x) of the withheld samples, as measured and as predicted.

    Their mean power is that of one withheld sample, in units of the noise variance.

    Args:
        model: the scan.
        holdout_mask: from `build_holdout_mask`. Only samples whose conjugate was measured are withheld.
        round_count: the number of reweighting rounds of the prediction.
        context: receives the progress.
    """
    problem, weights = model.problem, model.problem.encoding.sample_weights[:, :, 0]
    is_withheld = model.echo.centre_kspace(upload_tensor(holdout_mask, weights.device).expand_as(weights))
    is_withheld = is_withheld & (mirror_grid(weights) > 0)
    reduced = replace(problem, kspace=problem.kspace * ~is_withheld[:, :, None], sample_weights=weights * ~is_withheld)

    def solve_slab(slab: Problem, slab_context: SolveContext) -> Tensor:
        return estimate_pilot(slab, round_count, slab_context).image

    predicted = problem.encoding.forward(solve_in_slabs(solve_slab, reduced, context))
    window = is_withheld * is_withheld.float().mean(GRID, keepdim=True).clamp_min(1e-6).rsqrt()
    return to_image(problem.kspace[:, :, 0] * window), to_image(predicted[:, :, 0] * window)
