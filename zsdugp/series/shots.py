"""Diffusion shots. Each is solved with its own echo shift, decay and phase, and is then reduced to a real image."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.calibration.slice_model import SliceModel
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import Result, concatenate_results, select_result
from zsdugp.methods.sense import unfold_image
from zsdugp.operators.filters import apply_ramp, blur_by_matrices
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.series.echo_train import EchoHistory, EchoTrain
from zsdugp.series.reference import Reference, SliceState, VolumeSolver, estimate_phase, measure_energies
from zsdugp.series.update import solve_update


@dataclass(frozen=True)
class ShotConstants:
    """Empirical values."""

    sense_iteration_count: int = 16  # of the image that checks the calibration and shows the echo train
    imaginary_power: float = 4  # noise variances; the phase follows half of an imaginary part with this power
    significant_powers: tuple[float, float] = (1.5, 3)  # of an imaginary change, over that of the noise
    power_sigma: float = 3  # pixels: the Gaussian window of those powers


CONSTANTS = ShotConstants()


class RealImages(NamedTuple):
    """Images (..., z, y, x) in the caller's units, without the phase and the decay of their shot."""

    phase: Tensor  # complex, of magnitude 1
    remainder: Tensor  # complex: what the decay and the imaginary part add to `estimate`
    estimate: Tensor  # denoised by the method
    measured: Tensor  # consistent with the data. Its noise has a mean of 0, so means of shots have no noise floor
    noise: Tensor  # synthetic, with the distribution of the noise in `measured`

    def compose_image(self, real_part: Tensor) -> Tensor:
        """Return the complex image of `real_part`, which takes the role of `estimate`."""
        return self.phase * (real_part + self.remainder)


def solve_shots(
    states: Sequence[SliceState], kspace: KSpace, solver: VolumeSolver
) -> tuple[Result[Tensor], list[RealImages | None]]:
    """Solve the multi-coil 2D slices `kspace`, with the calibration in their `states` wherever it fits the data.

    Returns:
        The method's result, whose images the real images (contrast, band, y, x) of each slice supersede. A slice
        with an empty contrast has none.
    """
    if not kspace.mask.flatten(2).any(2).all():
        return solver.solve(kspace, []), [None] * len(states)
    slices = [kspace.select_slices([index]) for index in range(len(states))]
    models = [_select_model(state, shot, solver) for state, shot in zip(states, slices, strict=True)]
    trains = [
        EchoTrain.from_image(model.image[:, :: model.maps.shape[1]], shot)
        for model, shot in zip(models, slices, strict=True)
    ]
    corrected = [train.correct_kspace(shot) for train, shot in zip(trains, slices, strict=True)]
    samples, mask = (torch.cat([getattr(shot, name) for shot in corrected]) for name in ("samples", "mask"))
    groups = defaultdict(list)  # slices with as many sets of maps share batches
    for index, model in enumerate(models):
        groups[model.maps.shape].append(index)

    results: dict[int, Result[Tensor]] = {}
    real_images: list[RealImages | None] = [None] * len(states)
    for indices in groups.values():
        group = replace(kspace, samples=samples, mask=mask).select_slices(indices)
        solved = solver.solve(group, [models[index] for index in indices])
        for position, (index, solution) in enumerate(zip(indices, solved.models, strict=True)):
            assert solution is not None
            results[index] = select_result(solved, position)
            real_images[index] = _make_real_images(slices[index], solution, trains[index], states[index], solver)
    return concatenate_results([results[index] for index in range(len(states))]), real_images


def average_shots(shots: Sequence[RealImages]) -> RealImages:
    """Return the mean of the repeats `shots` of one volume, with the phase of the first."""
    _, *demodulated = zip(*shots, strict=True)
    return RealImages(shots[0].phase, *(torch.stack(arrays).mean(0) for arrays in demodulated))


def _select_model(state: SliceState, kspace: KSpace, solver: VolumeSolver) -> SliceModel:
    """Return a calibration that fits the one slice `kspace`, with its SENSE image. A new one may enter `state`."""

    def unfold_shot(model: SliceModel) -> tuple[SliceModel, list[float]]:
        device = solver.executor.local_device
        problem = SliceModel.from_models([model], device).build_problem(
            upload_tensor(kspace.samples, device), kspace.mask[0]
        )
        image = unfold_image(problem, CONSTANTS.sense_iteration_count)
        return replace(model, image=image.cpu()), measure_energies(problem, image)[0]

    if (previous := state.reference) is not None and torch.equal(previous.mask, kspace.mask[0]):
        model, energies = unfold_shot(previous.model)
        if previous.fits(*energies):
            return model
    model, (energy, residual_energy) = unfold_shot(solver.calibrate(kspace))
    # A corrupted shot fits no calibration, and must not become the reference.
    if previous is None or energy > previous.energy or previous.fits(energy, residual_energy):
        state.reference = Reference.from_model(model, kspace)
    return model


def _make_real_images(
    kspace: KSpace, model: SliceModel, train: EchoTrain, state: SliceState, solver: VolumeSolver
) -> RealImages:
    """Return the real images of the one slice `kspace`. `model` holds the solution of `train.correct_kspace`."""
    device = solver.executor.local_device
    model = SliceModel.from_models([model], device)
    ramp = upload_tensor(train.make_phase_ramp(model.image.shape), device)
    image, phase = model.image * ramp, estimate_phase(model) * ramp
    # Where the phase is too rough for its smooth estimate, the real part alone would lose signal.
    demodulated = image * phase.conj()
    imaginary_power = demodulated.imag.square()
    imaginary = demodulated.imag * imaginary_power / (imaginary_power + CONSTANTS.imaginary_power)
    phase = phase * compute_unit_phase(torch.complex(demodulated.real.clamp_min(1), imaginary))

    problem = model.build_problem(upload_tensor(train.remove_decay(kspace.samples), device), kspace.mask[0])
    change = solve_update(problem, problem.zero_filled - problem.encoding.normal(image), phase)
    state.shot_count += 1
    rng = np.random.default_rng([solver.settings.seed, state.shot_count])
    white = torch.view_as_complex(torch.from_numpy(rng.standard_normal((*problem.kspace.shape, 2), np.float32)))
    noise = solve_update(problem, problem.encoding.adjoint(upload_tensor(white, device)) / math.sqrt(2), phase)
    # The imaginary part of the change is kept only where it exceeds the noise, which would add a floor.
    change_power, noise_power = (
        blur_by_matrices(array.imag.square(), CONSTANTS.power_sigma) for array in (change, noise)
    )
    imaginary = change.imag * apply_ramp(change_power / noise_power.clamp_min(1e-12), *CONSTANTS.significant_powers)
    decayed = train.apply_decay(image + 1j * phase * imaginary, problem.band_count)

    arrays = phase * (image.abs() + 1), decayed, image, image + phase * change, phase * noise
    carrier, *outputs = (model.restore_image(array, kspace.shape)[0].cpu() for array in arrays)
    history = state.echo_history = (state.echo_history or EchoHistory(train.echo_lines)).append_train(train)
    phase = compute_unit_phase(carrier)
    decayed, image, measured, noise = (output * phase.conj() * history.compute_gain(train) for output in outputs)
    return RealImages(phase, decayed - image.real, *(array.real.contiguous() for array in (image, measured, noise)))
