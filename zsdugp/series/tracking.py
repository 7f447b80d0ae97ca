"""Long series, such as fMRI: each volume is its slice's reference image plus a linear estimate of the change.

A denoiser would remove an activation that is as weak as the noise. The linear estimate keeps it, and uses no other
volume than the reference. A volume that differs too much from the reference is solved in full, and replaces it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.calibration.slice_model import SliceModel
from zsdugp.data.kspace import KSpace
from zsdugp.data.problem import Problem
from zsdugp.data.result import Result, concatenate_results, select_result
from zsdugp.methods.multiband import unfold_residual
from zsdugp.operators.filters import apply_ramp, blur_by_matrices, compute_power
from zsdugp.operators.fourier import GRID, PLANE, mirror_grid
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.series.reference import Reference, SliceState, VolumeSolver, measure_energies
from zsdugp.series.update import solve_update


@dataclass(frozen=True)
class TrackingConstants:
    """Empirical values. Sigmas are Gaussian widths in pixels."""

    phase_sigma: float = 5  # of the phase change since the reference, from breathing and drift
    multiband_weight: float = 0.005  # the Tikhonov weight of the slice separation for that phase
    # A change at the level of the noise is low-pass filtered. The filter has a gain of 1/2 where |kx| + |ky| is this
    # many cycles per pixel, which keeps 93% of a change in 3x3 pixels at 6/8.
    cutoff: float = 0.63
    filter_order: int = 4
    # The filter is released where the local power of what it would remove is between these multiples of the noise's.
    detail_powers: tuple[float, float] = (2.5, 5)
    detail_sigma: float = 2
    # A new reference is solved if the change exceeds this fraction of the image, beyond this multiple of the noise
    # energy. A translation by about 0.7 pixels causes that in a head.
    max_relative_change: float = 0.1
    noise_allowance: float = 2.5


CONSTANTS = TrackingConstants()


def track_volume(states: Sequence[SliceState], kspace: KSpace, solver: VolumeSolver) -> Result[Tensor]:
    """Return the images of the multi-coil 2D slices `kspace`, and update the reference in each of their `states`."""
    results: dict[int, Result[Tensor]] = {}
    for references in _group_references(kspace, [state.reference for state in states]):
        results |= {index: result for index, result, is_valid in _track_batch(kspace, references, solver) if is_valid}
    if indices := [index for index in range(len(states)) if index not in results]:
        solved = solver.solve(kspace.select_slices(indices), [None] * len(indices))
        for position, (index, model) in enumerate(zip(indices, solved.models, strict=True)):
            results[index] = select_result(solved, position)
            if model is not None:
                # The reference volume takes the same linear step, so that it has the noise of the others.
                reference = states[index].reference = Reference.from_model(model, kspace.select_slices([index]))
                ((_, tracked, _),) = _track_batch(kspace, {index: reference}, solver)
                results[index] = replace(results[index], image=tracked.image)
    solver.context.end_step(1)
    return concatenate_results([results[index] for index in range(len(states))])


def _group_references(kspace: KSpace, references: Sequence[Reference | None]) -> Iterator[dict[int, Reference]]:
    """Yield batches of the slices of `kspace` that have the mask of their reference, as references by index."""
    for indices in kspace.group_slices_by_mask():
        groups: dict[torch.Size, dict[int, Reference]] = defaultdict(dict)
        for index in indices:
            if (reference := references[index]) is not None and torch.equal(reference.mask, kspace.mask[index]):
                groups[reference.model.maps.shape][index] = reference
        yield from groups.values()


def _track_batch(
    kspace: KSpace, references: dict[int, Reference], solver: VolumeSolver
) -> list[tuple[int, Result[Tensor], bool]]:
    """Return each slice's index and result, and whether its reference still applies."""
    device, smoothing = solver.executor.local_device, solver.settings.smoothing
    batch = kspace.select_slices(list(references), device)
    model = SliceModel.from_models([reference.model for reference in references.values()], device)
    phase = upload_tensor(torch.cat([reference.phase for reference in references.values()]), device)
    problem = model.build_problem(batch.samples, batch.mask[0])
    encoding, zero_filled = problem.encoding, problem.zero_filled

    if problem.band_count > 1:  # a change in one slice must not appear as phase in the others
        unfolded = model.image + unfold_residual(problem, model.image, CONSTANTS.multiband_weight)
        correlation = unfolded * model.image.conj()
    else:
        correlation = zero_filled * encoding.normal(model.image).conj()
    drift = compute_unit_phase(blur_by_matrices(correlation, CONSTANTS.phase_sigma))
    prediction, phase = model.image * drift, phase * drift
    residual = zero_filled - encoding.normal(prediction)
    change = solve_update(problem, residual, phase)
    energies = measure_energies(problem, prediction + phase * change)
    image = prediction + phase * _filter_change(problem, change, residual * phase.conj(), smoothing)

    change_energy, image_energy = (compute_power(array).flatten(1).sum(1) for array in (residual, zero_filled))
    noise_energy = CONSTANTS.noise_allowance * problem.set_count * int(problem.mask.sum()) / smoothing**2
    relative_change = ((change_energy - noise_energy).clamp_min(0) / image_energy.clamp_min(1)).sqrt().cpu()
    images = model.restore_image(image, kspace.shape).cpu()
    tuning = {"relative_change": relative_change[:, None].expand(images.shape[:2])}
    noise_std = (model.output_mapping.noise_std * model.scale).cpu()
    result = Result(images, noise_std, solver.settings, str(device), False, tuning, solver.prior)
    is_small = (relative_change <= CONSTANTS.max_relative_change).tolist()
    return [
        (index, select_result(result, position), is_small[position] and reference.fits(*energies[position]))
        for position, (index, reference) in enumerate(references.items())
    ]


def _filter_change(problem: Problem, change: Tensor, residual: Tensor, smoothing: float) -> Tensor:
    """Apply a Wiener filter to `change`, except where its data `residual` has clearly more detail than noise."""
    covered = problem.sampling.covered.float()
    # Lines without a conjugate partner have twice the noise variance.
    precision = torch.fft.ifftshift(covered + mirror_grid(covered), GRID) / 2
    rows, columns = (torch.fft.fftfreq(size).abs() for size in change.shape[-2:])
    penalty = smoothing**2 * ((rows[:, None] + columns) / CONSTANTS.cutoff) ** CONSTANTS.filter_order
    stop_band = penalty / (precision + penalty)
    noise_power = (stop_band.square() * torch.fft.ifftshift(problem.sampling.mask, GRID)).mean(GRID, keepdim=True)
    stop_band, noise_power = (upload_tensor(array, change.device) for array in (stop_band, noise_power / smoothing**2))
    detail, residual_detail = torch.fft.ifftn(
        torch.fft.fftn(torch.stack([change, residual]), dim=PLANE) * stop_band, dim=PLANE
    )
    relative_power = blur_by_matrices(compute_power(residual_detail), CONSTANTS.detail_sigma) / noise_power
    return change - detail * (1 - apply_ramp(relative_power, *CONSTANTS.detail_powers))
