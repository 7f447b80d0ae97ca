"""The one entry point from k-space to image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zsdugp.backend.context import Progress, ProgressCallback, SolveContext
from zsdugp.backend.device import select_device
from zsdugp.calibration.interference import cancel_emi
from zsdugp.calibration.repeats import apply_repeats
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import Result, concatenate_results, map_arrays
from zsdugp.data.short_layout import ShortLayout
from zsdugp.data.tensors import Array
from zsdugp.data.validation import attach_caipi_shifts, attach_calibration, build_dense_kspace, check_repeats
from zsdugp.errors import InputError, SettingsError
from zsdugp.execution import Executor, LocalExecutor
from zsdugp.execution.batch import solve_batch
from zsdugp.execution.stacks import split_into_stacks
from zsdugp.networks.prior import Prior


def reconstruct(
    kspace: Array | KSpace,
    mask: Array | None = None,
    calibration: Array | None = None,
    maps: Array | None = None,
    noise: Array | None = None,
    repeats: Array | None = None,
    settings: Settings | None = None,
    progress: ProgressCallback | None = None,
    prior: Prior | None = None,
    cluster: Executor | None = None,
    phase_coil: Array | None = None,
    *,
    caipi_shifts: Sequence[float] | None = None,
    return_maps: bool = False,
    context: SolveContext | None = None,
    **setting_values: Any,
) -> Result[Any]:
    """Reconstruct Cartesian k-space. Leading axes are slices of one scan. Arrays are NumPy or torch.

    Args:
        kspace: complex (..., contrast, coil, z, y, x), with its centre at `n // 2`, or a `KSpace` with its own mask.
            (y, x), (coil, y, x) and (contrast, coil, y, x) work too; the other arrays then omit the same axes.
        mask: broadcasts to (..., contrast, z, y, x). By default, the samples that are not zero.
        calibration: reference k-space (..., [contrast,] coil, z, y, x), centred, zero where not acquired.
            By default, the ACS lines of `kspace`.
        maps: coil sensitivity maps (..., coil, z, y, x), instead of `calibration`.
        noise: samples (coil, sample) of the noise in `kspace`, for prewhitening. By default it is measured in `kspace`.
        repeats: the averages that `kspace` is the mean of, stacked first. They replace `noise`. Their phases are
            aligned and their spikes rejected, for every method but zero-fill.
        settings: by default, `Settings()`.
        progress: called repeatedly with the completed fraction.
        prior: network weights to start from, instead of the shipped ones.
        cluster: a `zsdugp.Cluster`, whose workers solve the slices or planes.
        phase_coil: weights (..., coil) of the sum of coils whose phase the image takes. By default each slice takes
            that of a uniform sum without nulls, so pass one for images whose phases will be compared.
        caipi_shifts: for a multiband scan, the shift of each simultaneous slice toward higher y, in FOVs. `calibration`
            then has their unshifted single-band references as its contrasts, and the image has the slices along z.
        return_maps: whether to fill `Result.maps`, which is as large as one contrast of `kspace`.
        context: the progress, deadline and cancellation of an enclosing job, instead of `progress`.
        **setting_values: any setting by name, such as `method="pocs"` or `matrix=(192, 192)`. They override `settings`.

    Raises:
        InputError: an array has the wrong shape or holds NaN, coil maps cannot be made or contradict the data, or
            `prior` comes with another method than zsdugp.
        DeviceError: the device in `settings` is missing or out of memory.
    """
    settings = Settings() if settings is None else settings
    _check_argument_types(settings, prior, cluster)
    settings = settings.replace(**setting_values) if setting_values else settings
    layout = ShortLayout.from_kspace(kspace)
    kspace, repeats, mask = layout.expand_kspace(kspace), layout.expand_kspace(repeats), layout.expand_mask(mask)
    calibration, maps = layout.expand_coil_array(calibration), layout.expand_coil_array(maps)
    executor = cluster or LocalExecutor(select_device(settings.device))
    context = (context or SolveContext(Progress(progress))).with_timeout(settings.time_budget)
    # The zero-shot fit needs gradients, whatever mode the caller is in.
    with torch.inference_mode(False), torch.no_grad():
        data = kspace if isinstance(kspace, KSpace) else build_dense_kspace(kspace, mask, settings)
        data = attach_calibration(data, tuple(kspace.shape[:-5]), calibration, maps, noise, phase_coil)
        data = attach_caipi_shifts(data, caipi_shifts, settings)
        repeats = None if repeats is None else check_repeats(repeats, kspace.shape)
        data, repeats, emi_tuning = cancel_emi(data, repeats, settings)
        if repeats is not None:
            data = apply_repeats(data, repeats, settings, has_noise_scan=noise is not None)
        if prior is not None:
            prior.check_method(settings)
        data, results = replace(data, returns_maps=return_maps), []
        for stack in split_into_stacks(data, settings, executor, context):
            fits = executor.map(solve_batch, *stack.plan_fit(prior))
            results.append(stack.combine_results(fits, executor.map(solve_batch, *stack.plan_slices(prior, fits))))
            prior = results[-1].prior or prior
    result = concatenate_results(results)
    result = replace(result, settings=settings, tuning=result.tuning | emi_tuning)
    return layout.reduce_result(_to_caller_format(result, kspace))


def _check_argument_types(settings: object, prior: object, cluster: object) -> None:
    if not isinstance(settings, Settings):
        raise SettingsError(f"settings is a {type(settings).__name__}; pass zsdugp.Settings(...)")
    if not isinstance(prior, Prior | None):
        raise InputError(f"prior is a {type(prior).__name__}; pass an earlier Result.prior, or zsdugp.Prior.load(path)")
    if not (cluster is None or isinstance(cluster, Executor)):
        raise InputError(f"cluster is a {type(cluster).__name__}; pass zsdugp.Cluster(address)")


def _to_caller_format(result: Result[Tensor], kspace: Array | KSpace) -> Result[Any]:
    """Return `result` with the leading axes, the array type and the device of `kspace`."""

    def convert_array(array: Tensor) -> Array:
        array = array.reshape((*kspace.shape[:-5], *array.shape[1:]))
        if isinstance(kspace, Tensor):
            return array.to(kspace.device)
        return array if isinstance(kspace, KSpace) else array.numpy()

    prior = result.prior and replace(result.prior, is_fitted_to_scan=False)
    return map_arrays(convert_array, replace(result, prior=prior))
