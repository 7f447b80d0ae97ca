"""NL-Bayes denoising of a homodyne image, guided by the method's estimate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.data.problem import Problem
from zsdugp.methods.estimate import Estimate
from zsdugp.methods.regularisers.block_matching import BlockSearch
from zsdugp.methods.regularisers.nl_bayes import PatchGroups
from zsdugp.methods.reweighting import compute_debias_fraction
from zsdugp.operators.filters import blur_image
from zsdugp.operators.fourier import mirror_grid, to_image
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.operators.solver import to_complex, to_real_imag


@dataclass(frozen=True)
class _Profile:
    slice_search: BlockSearch
    volume_search: BlockSearch
    part_count: int  # 1 denoises the real part only, and 2 the imaginary part too
    threshold: float  # see `PatchGroups`
    outlier_distance: float  # see `PatchGroups.denoise_images`


@dataclass(frozen=True)
class DenoisingConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    single_contrast: _Profile = _Profile(
        BlockSearch(patch_shape=(1, 5, 5), stride=(1, 4, 4), radius=(0, 9, 9), group_size=36),
        BlockSearch(patch_shape=(3, 3, 3), stride=(2, 3, 3), radius=(2, 4, 4), group_size=40),
        part_count=1,
        threshold=0.8,
        outlier_distance=0.1,
    )
    # The patches are smaller, since other contrasts predict a pixel better than distant neighbours do.
    multi_contrast: _Profile = _Profile(
        BlockSearch(patch_shape=(1, 2, 2), stride=(1, 2, 2), radius=(0, 5, 5), group_size=36, margin=1),
        BlockSearch(patch_shape=(2, 2, 2), stride=(2, 2, 2), radius=(2, 3, 3), group_size=48),
        part_count=2,
        threshold=1.0,
        outlier_distance=0.25,
    )
    phase_sigma: float = 1.5  # pixels
    max_chunk_size: int = 4  # contrasts that are denoised jointly
    high_snr_retention: float = 0.3  # fraction of the estimated noise that is retained, since it includes faint edges


CONSTANTS = DenoisingConstants()


def denoise_estimate(problem: Problem, estimate: Estimate, pass_count: int, context: SolveContext) -> Tensor:
    """Return the complex image (slice, contrast, z, y, x) of `problem` after `pass_count` passes.

    `estimate` guides the first pass, and each pass guides the next. Only the last preserves outlier patches, since
    the residual noise of `estimate` would create false outliers. `context` receives the progress.
    """
    contrast_count, depth = estimate.phase.shape[1:3]
    profile = CONSTANTS.single_contrast if contrast_count == 1 else CONSTANTS.multi_contrast
    search = profile.slice_search if depth == 1 else profile.volume_search
    chunk_count = math.ceil(contrast_count / CONSTANTS.max_chunk_size)
    sample_weights, maps = problem.encoding.sample_weights[:, :, 0], problem.maps[:, :, 0]
    symmetric_weights = sample_weights.square() + mirror_grid(sample_weights.square())
    noise_spectrum = torch.where(symmetric_weights > 0, 1 / symmetric_weights, 0)  # of the real or imaginary part

    def split_chunks(real_imag: Tensor) -> list[Tensor]:
        """Return the views (contrast, part, z, y, x) that are denoised jointly."""
        return [chunk for each in real_imag[:, :, : profile.part_count] for chunk in each.tensor_split(chunk_count)]

    image = estimate.image
    groups: list[PatchGroups] = []
    for index, pass_context in enumerate(context.split_sequential([1] * pass_count)):
        phase, is_last = compute_unit_phase(blur_image(image, CONSTANTS.phase_sigma)), index == pass_count - 1
        # Homodyne detection of the data residual, which corrects for the estimated imaginary part and the decay.
        residual = (problem.kspace - problem.encoding.forward(image))[:, :, 0]
        real_imag = to_real_imag(image * maps * phase.conj())
        noisy = real_imag + to_real_imag(to_image(2 * noise_spectrum * sample_weights * residual) * phase.conj())
        guides = split_chunks(real_imag)
        groups = groups or [
            PatchGroups(guide[:, 0], spectra.flatten(0, 1), search, profile.threshold)
            for guide, spectra in zip(guides, split_chunks(noise_spectrum[:, :, None].expand_as(noisy)), strict=True)
        ]
        outlier_distance = profile.outlier_distance if is_last else None
        steps = pass_context.iterate_steps(len(groups))
        for step, chunk, guide in zip(steps, split_chunks(noisy), guides, strict=True):
            denoised = groups[step].denoise_images(chunk.flatten(0, 1), guide.flatten(0, 1), outlier_distance)
            guide.copy_(denoised.view_as(guide))
        if is_last:
            retention = CONSTANTS.high_snr_retention * compute_debias_fraction(estimate.real_imag)
            real_imag[:, :, 0].lerp_(noisy[:, :, 0], retention)
        image = to_complex(real_imag) * phase / maps
    return image
