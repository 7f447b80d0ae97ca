"""Grouping of contrasts by edge correlation. Those of a group are solved jointly; unrelated or displaced ones apart."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.data.problem import Problem, Solution
from zsdugp.methods.estimate import estimate_snr
from zsdugp.methods.sense import unfold_image
from zsdugp.operators.filters import blur_image
from zsdugp.operators.fourier import crop_or_pad, get_spatial_axes
from zsdugp.operators.solver import to_real_imag


@dataclass(frozen=True)
class GroupingConstants:
    """All values are empirical, and dimensionless unless a unit is given."""

    sense_iteration_count: int = 8
    edge_sigma: float = 1.2  # pixels
    block_size: int = 24  # pixels
    # The blockwise edge correlation is about 0.25 between different objects, and over 0.5 between noisy echoes.
    min_correlation: float = 0.4
    # The relative difference between the correlations at shifts of +1 and -1 pixel: about 0.45 per pixel of motion.
    max_asymmetry: float = 0.35
    # Contrasts below this SNR hold only noise, as in the outer planes of a volume. Grouping them is faster.
    max_empty_snr: float = 2.5


CONSTANTS = GroupingConstants()


class ContrastGroups:
    """Splits `problem` into groups of contrasts that the method of `settings` solves jointly, and merges the solutions.

    Call `add_solution` for each problem that `iterate_problems` yields, and then read `solution`. Its tuning
    `n_joined` is the size of each contrast's group.
    """

    solution: Solution

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self._problem = problem
        self._is_grouped = problem.kspace.shape[1] > 1 and settings.method_record.is_self_tuned

    def iterate_problems(self, context: SolveContext) -> Iterator[tuple[Problem, SolveContext]]:
        """Yield each group's problem, with the previous group's network weights, and its part of `context`."""
        problem = self._problem
        if not self._is_grouped:
            yield problem, context
            return
        slices_by_group = defaultdict(list)
        for index, groups in enumerate(_find_groups(problem)):
            for contrasts in groups:
                slices_by_group[contrasts].append(index)
        self.solution = Solution(torch.empty_like(problem.zero_filled), prior=problem.prior)
        contexts = context.split_sequential([len(group) * len(slices) for group, slices in slices_by_group.items()])
        for (contrasts, slices), group_context in zip(slices_by_group.items(), contexts, strict=True):
            self._index = torch.tensor(slices)[:, None], torch.tensor(contrasts)
            group = problem if len(slices_by_group) == 1 else problem.select(slices, list(contrasts))
            prior = self.solution.prior
            yield (group if group.prior is prior else replace(group, prior=prior)), group_context

    def add_solution(self, solution: Solution) -> None:
        """Merge `solution`, which belongs to the problem that `iterate_problems` yielded last."""
        if not self._is_grouped:
            self.solution = solution
            return
        shape, group_size, merged = self._problem.kspace.shape[:2], len(self._index[1]), self.solution
        merged.image.unflatten(1, (shape[1], -1))[self._index] = solution.image.unflatten(1, (group_size, -1))
        for name in ("n_joined", *solution.tuning):
            values = merged.tuning.setdefault(name, merged.image.real.new_zeros(shape))
            values[self._index] = solution.tuning[name].float() if name in solution.tuning else group_size
        self.solution = replace(merged, prior=solution.prior)


def _find_groups(problem: Problem) -> list[list[tuple[int, ...]]]:
    """Return the contrast index groups of each slice of `problem`."""
    slice_count, contrast_count = problem.kspace.shape[:2]
    if problem.phase_contrasts:  # QALAS interleaves its contrasts, so there is no motion between them
        return [[tuple(range(contrast_count))]] * slice_count
    image = unfold_image(problem, CONSTANTS.sense_iteration_count)[:, :: problem.set_count]
    is_empty = (estimate_snr(to_real_imag(blur_image(image, 1.0))) < CONSTANTS.max_empty_snr).flatten(1)
    adjacency = _find_correlated_contrasts(image) | (is_empty[:, None] & is_empty[:, :, None])
    adjacency |= torch.eye(contrast_count, device=image.device).bool()
    for _ in range(contrast_count.bit_length()):  # transitive closure: intermediate echoes connect distant ones
        adjacency = (adjacency.float() @ adjacency.float()) > 0
    return [list(dict.fromkeys(tuple(row.nonzero().flatten().tolist()) for row in rows)) for rows in adjacency.cpu()]


def _find_correlated_contrasts(image: Tensor) -> Tensor:
    """Return boolean (slice, contrast, contrast): whether two contrasts have aligned edges, of either polarity."""
    blurred, axes = blur_image(image.abs(), CONSTANTS.edge_sigma), get_spatial_axes(image.shape)
    edges = torch.stack([blurred - blurred.roll(1, axis) for axis in axes], 2)
    blocks = _split_blocks(edges)
    gram = blocks @ blocks.mT
    norms = gram.diagonal(dim1=2, dim2=3).sqrt()
    correlation, max_correlation = gram.abs().sum(1), norms.mT @ norms
    shifted_gram = torch.stack([(blocks @ _split_blocks(edges.roll(1, axis)).mT).abs() for axis in axes])
    asymmetry = (shifted_gram - shifted_gram.mT).square().sum(0).sqrt().sum(1)
    is_correlated = correlation > CONSTANTS.min_correlation * max_correlation
    return is_correlated & (asymmetry < CONSTANTS.max_asymmetry * correlation)


def _split_blocks(edges: Tensor) -> Tensor:
    """Rearrange `edges` (slice, contrast, direction, z, y, x) to (slice, block, contrast, value)."""
    shape = edges.shape[-3:]
    sides = [min(size, CONSTANTS.block_size) for size in shape]
    edges = crop_or_pad(edges, [side * math.ceil(size / side) for size, side in zip(shape, sides, strict=True)])
    for axis, side in enumerate(sides, 3):
        edges = edges.unfold(axis, side, side)
    return edges.permute(0, 3, 4, 5, 1, 2, 6, 7, 8).flatten(5).flatten(1, 3)
