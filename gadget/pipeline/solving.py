"""Reconstruction of one batch of frames."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import zsdugp
from gadget.assembly.assembler import AssembledFrame, assemble_frame
from gadget.assembly.frames import Frame
from gadget.assembly.multiband import split_frame
from gadget.pipeline.distortion import correct_frames
from gadget.pipeline.qalas_maps import compute_qalas_maps
from gadget.pipeline.request import ScanRequest
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.backend.context import SolveContext
from zsdugp.config.limits import MAX_SAMPLES
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import map_arrays
from zsdugp.data.validation import attach_caipi_shifts, attach_calibration, build_dense_kspace, build_line_kspace
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import crop_or_pad, mirror_grid
from zsdugp.operators.phase import compute_unit_phase
from zsdugp.series.reference import VolumeSolver

logger = logging.getLogger(__name__)

SeriesFunction = Callable[[KSpace, VolumeSolver], zsdugp.Result[Tensor]]


def solve_frames(
    frames: list[Frame],
    request: ScanRequest,
    context: SolveContext,
    max_sample_count: int | None = None,
    perturb: Callable[[AssembledFrame], AssembledFrame] | None = None,
    solve: SeriesFunction | None = None,
) -> list[ReconstructedImage]:
    """Return one image per contrast and QALAS map of each frame, oriented and cropped as the header states.

    Args:
        frames: one batch from `group_into_batches`.
        request: supplies the header, settings, auxiliary inputs and executor.
        context: the progress, deadline and cancellation of this batch.
        max_sample_count: if given, only about this many central k-space samples of each coil are used.
        perturb: turns each frame's k-space into a noise replica, for which no maps are computed.
        solve: replaces `zsdugp.reconstruct`, for the multi-coil 2D slices of a series.
    """
    header, settings, auxiliary_inputs = request.header, request.settings, request.auxiliary_inputs

    def assemble_with_inputs(frame: Frame) -> AssembledFrame:
        return auxiliary_inputs.apply_to_frame(assemble_frame(frame, header, settings), header)

    def get_phase_coil(frame: Frame) -> Tensor:
        cache = request.phase_coils if solve else {}  # only a series is never solved from an unfinished frame
        if frame.key not in cache:
            cache[frame.key] = assemble_with_inputs(frame).phase_coil
        return cache[frame.key]

    phase_coil = None
    if any(frame.phase_reference for frame in frames) and not frames[0].is_empty:
        phase_coil = torch.stack([get_phase_coil(frame.phase_reference or frame) for frame in frames])
    items = list(map(assemble_with_inputs, frames))
    items = items if perturb is None else list(map(perturb, items))
    for repair in dict.fromkeys(repair for item in items for repair in item.repairs):
        logger.warning("%s", repair)
    grid, axis_count = frames[0].grid, 3 if frames[0].is_volume else 2
    full_shape, image_shape = grid.solved_shape, settings.get_image_shape(grid.image_shape)
    max_size = round(max_sample_count ** (1 / axis_count)) if max_sample_count else max(full_shape)
    kspace_shape = [min(size, max_size) for size in full_shape]
    # The whole encoded field of view, at the voxel size that the setting `matrix` specifies.
    shape = [round(size * new / old) for size, new, old in zip(full_shape, image_shape, grid.image_shape, strict=True)]
    matrix = "x".join(map(str, reversed(shape))) if tuple(kspace_shape) == full_shape else "auto"
    slice_frames = [part for frame in frames for part in split_frame(frame)]
    b1_maps = [auxiliary_inputs.get_b1_map(frame, image_shape) for frame in slice_frames if settings.qalas_protocol]
    batch_request = replace(request, settings=settings.replace(matrix=matrix, acquired_fraction=1, emi_channels="none"))
    result = _solve_batch(items, kspace_shape, phase_coil, batch_request, context, solve)
    result = _split_bands(result, len(frames[0].bands)) if frames[0].bands else result
    images = result.image
    if list(images.shape[-3:]) != shape:
        images = _upsample_images(images, shape) * math.sqrt(math.prod(kspace_shape) / math.prod(full_shape))
    images, b0_tuning = correct_frames(orient_images(images, image_shape, request), slice_frames, request)
    outputs = [
        ReconstructedImage(
            images[index, contrast].numpy(),
            frame,
            readouts,
            float(result.noise_std[index]),
            {name: float(values[index, contrast]) for name, values in result.tuning.items()} | b0_tuning[index],
            result.shortened,
            result.prior,
        )
        for index, frame in enumerate(slice_frames)
        for contrast, readouts in enumerate(frame.contrasts)
    ]
    for index, b1 in enumerate(b1_maps if perturb is None else ()):
        outputs += compute_qalas_maps(outputs[index * images.shape[1]], images[index], b1, request)
    return outputs


def orient_images(images: Tensor, shape: Sequence[int], request: ScanRequest) -> Tensor:
    """Return solved `images` (..., z, y, x) in the orientation of the vendor of `request`, and cropped to `shape`."""
    return crop_or_pad(mirror_grid(images) if request.header.conventions.flips_images else images, shape)


def _solve_batch(
    items: list[AssembledFrame],
    grid: list[int],
    phase_coil: Tensor | None,
    request: ScanRequest,
    context: SolveContext,
    solve: SeriesFunction | None,
) -> zsdugp.Result[Tensor]:
    settings, auxiliary_inputs, first = request.settings, request.auxiliary_inputs, items[0]
    contrast_count, coil_count = first.lines.contrast_count, first.lines.samples.shape[1]
    settings.check_contrasts(contrast_count)
    if auxiliary_inputs.prior is not None:
        auxiliary_inputs.prior.check_method(settings)
    if not any(item.lines.is_measured.any() for item in items):  # an empty slice keeps its index in the series
        zeros = torch.zeros(len(items), contrast_count, *grid, dtype=torch.complex64)
        return zsdugp.Result(zeros, torch.zeros(len(items)), settings, "cpu", shortened=False)
    maps = [auxiliary_inputs.get_maps(item, grid) for item in items]
    max_dense_count = min(settings.max_dense_sample_count, MAX_SAMPLES)

    def stack_cropped(arrays: Iterable[Tensor | None]) -> Tensor | None:
        present = [crop_or_pad(array, list(map(min, array.shape[-3:], grid))) for array in arrays if array is not None]
        return None if not present else present[0][None] if len(present) == 1 else torch.stack(present)

    calibration, coil_maps = stack_cropped(item.calibration for item in items), stack_cropped(maps)
    reconstruct = partial(
        zsdugp.reconstruct,
        calibration=calibration,
        maps=coil_maps,
        noise=first.noise,
        caipi_shifts=first.frame.caipi_shifts,
        settings=settings,
        prior=auxiliary_inputs.prior,
        cluster=request.executor,
        context=context,
    )
    if first.frame.is_volume and coil_count > 1 and contrast_count * coil_count * math.prod(grid) > max_dense_count:
        volume = build_line_kspace(first.lines, grid, settings, max_dense_count)
        return reconstruct(volume, phase_coil=first.phase_coil if phase_coil is None else phase_coil)
    kspace, mask = map(stack_cropped, zip(*(item.lines.to_dense(grid) for item in items), strict=True))
    assert kspace is not None
    if solve is not None:
        data = build_dense_kspace(kspace, mask, settings)
        data = attach_calibration(data, (len(items),), calibration, coil_maps, first.noise, phase_coil)
        data = attach_caipi_shifts(data, first.frame.caipi_shifts, settings)
        return solve(data, VolumeSolver(settings, auxiliary_inputs.prior, request.executor, context))
    repeats = None
    if first.repeats:
        item_repeats = [torch.stack([lines.to_dense(grid)[0] for lines in item.repeats]) for item in items]
        repeats = torch.stack(item_repeats, 1)
        repeats = torch.where(repeats != 0, repeats, kspace)  # zeros mark lines that a repeat did not acquire
    return reconstruct(kspace, mask, repeats=repeats, phase_coil=phase_coil)


def _split_bands(result: zsdugp.Result[Tensor], band_count: int) -> zsdugp.Result[Tensor]:
    """Return a multiband `result` with its bands moved from z to the slice axis."""
    image = result.image.expand(-1, -1, band_count, -1, -1).movedim(2, 1).flatten(0, 1)[:, :, None]
    return replace(map_arrays(lambda array: array.repeat_interleave(band_count, 0), result), image=image)


def _upsample_images(images: Tensor, shape: list[int]) -> Tensor:
    """Interpolate (..., z, y, x) to `shape`. The magnitude is interpolated separately, to avoid phase cancellation."""
    return resample_image(images.abs(), shape).clamp_min(0) * compute_unit_phase(resample_image(images, shape))
