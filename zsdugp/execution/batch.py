"""The solve of one task on one device: calibration, the method, and the check against the data."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.backend.cuda import is_out_of_memory, prefetch_batches, release_memory, use_device
from zsdugp.backend.device import CPU
from zsdugp.backend.graphs import prevent_capture
from zsdugp.calibration.multiband import calibrate_multiband
from zsdugp.calibration.normalisation import normalise_kspace
from zsdugp.calibration.output_mapping import OutputMapping
from zsdugp.calibration.preparation import calibrate_batch
from zsdugp.calibration.slice_model import SliceModel
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.plausibility import check_plausible
from zsdugp.data.problem import Problem, Solution
from zsdugp.data.result import Result
from zsdugp.errors import DeviceError, ZsdugpError
from zsdugp.execution.planning import get_slices_per_batch
from zsdugp.methods.contrast_groups import ContrastGroups
from zsdugp.methods.verification import verify_solution
from zsdugp.networks.prior import Prior
from zsdugp.operators.gibbs import suppress_ringing

logger = logging.getLogger(__name__)


class _CalibratedBatch(NamedTuple):
    """Slices with equal masks, on the device."""

    indices: Tensor  # (slice,), among those of the task
    has_samples: Tensor  # boolean (contrast,); the other contrasts stay zero
    scale: Tensor  # (slice,): the divisor of the samples
    problem: Problem
    output_mapping: OutputMapping


def solve_batch(
    kspace: KSpace, settings: Settings, prior: Prior | None, device: torch.device, context: SolveContext
) -> Result[Tensor]:
    """Return the images (slice, contrast, z, y, x) of dense `kspace`, on the CPU.

    If a GPU runs out of memory, the remaining slices are solved in smaller batches, and finally on the CPU.
    """
    output, solve = _OutputBuffer(kspace, settings), settings.method_record.solve
    batch_size = min(get_slices_per_batch(device, kspace.shape[1:].numel()), kspace.shape[0])
    while True:
        batches = _calibrate_batches(kspace, output.is_done, batch_size, settings, prior, device)
        try:
            with use_device(device), closing(prefetch_batches(batches, device)) as prefetched:
                for batch in prefetched:
                    batch_context = output.select_context(context, len(batch.indices))
                    groups = ContrastGroups(batch.problem, settings)
                    for problem, group_context in groups.iterate_problems(batch_context):
                        groups.add_solution(solve(problem, settings, group_context))
                    solution = verify_solution(groups.solution, batch.problem, settings, kspace.maps is not None)
                    output.store_solution(batch, solution, batch_context)
                    del batch, groups, problem, solution
            context.end_step(1)
            return output.to_result(device)
        except RuntimeError as error:
            if device.type != "cuda" or not is_out_of_memory(error):
                raise
        batches = batch = groups = problem = solution = None  # type: ignore[assignment]
        gc.collect()  # the traceback of the error can still reference the batch
        release_memory(device)
        batch_size, device = _reduce_memory_use(batch_size, device, settings)


def _reduce_memory_use(batch_size: int, device: torch.device, settings: Settings) -> tuple[int, torch.device]:
    if batch_size > 1:
        return batch_size // 2, device
    if settings.device != "auto":
        raise DeviceError(f"device {device} has too little free memory for one slice; free it, or set device to auto")
    logger.warning("the GPU has too little free memory for one slice, so the CPU takes over")
    return batch_size, CPU


def _calibrate_batches(
    kspace: KSpace, is_done: Tensor, batch_size: int, settings: Settings, prior: Prior | None, device: torch.device
) -> Iterator[_CalibratedBatch]:
    """Yield the slices that have samples and are not done."""
    image_shape = settings.get_image_shape(kspace.shape[-3:])
    calibrate = calibrate_multiband if kspace.caipi_shifts else calibrate_batch
    for start in range(0, len(is_done), batch_size):
        if is_done[start : start + batch_size].all():
            continue
        slices = kspace.select_slices(slice(start, start + batch_size), device)
        with prevent_capture(device):
            slices, scale = normalise_kspace(slices)
        for group in slices.group_slices_by_mask():
            has_samples = slices.mask[group[0]].flatten(1).any(1)
            if not has_samples.any() or not (indices := [index for index in group if not is_done[start + index]]):
                continue
            is_whole = len(indices) == len(scale)
            batch, batch_scale = (
                (slices, scale) if is_whole else (slices.select_slices(indices, device), scale[indices])
            )
            if not has_samples.all():
                batch = batch.select_contrasts(has_samples)
            models = [model for index in indices if kspace.models and (model := kspace.models[start + index])]
            with prevent_capture(device):
                if models:
                    model = SliceModel.from_models(models, device)
                    problem = model.build_problem(batch.samples * batch_scale.view(-1, *[1] * 5), batch.mask[0], prior)
                    output_mapping, batch_scale = model.output_mapping, model.scale
                else:
                    check_plausible(batch, min(settings.max_coils, batch.shape[2]))
                    problem, output_mapping = calibrate(batch, settings, image_shape, prior)
            yield _CalibratedBatch(start + torch.tensor(indices), has_samples, batch_scale, problem, output_mapping)


class _OutputBuffer:
    """Collects the finished slices on the CPU, so that a retry repeats none of them."""

    def __init__(self, kspace: KSpace, settings: Settings) -> None:
        slice_count, contrast_count, *self._grid = kspace.mask.shape
        shape = settings.get_image_shape(self._grid)
        if kspace.caipi_shifts:  # the bands are returned along z
            shape[0] = self._grid[0] = len(kspace.caipi_shifts)
        self.is_done = torch.zeros(slice_count, dtype=torch.bool)
        self._images = torch.zeros(slice_count, contrast_count, *shape, dtype=torch.complex64)
        self._noise_std, self._settings, self._was_truncated = torch.zeros(slice_count), settings, False
        self._tuning: dict[str, Tensor] = defaultdict(lambda: torch.zeros(slice_count, contrast_count))
        self._prior: Prior | None = None
        self._models: list[SliceModel | None] = [None] * len(kspace.models)
        self._caipi_shifts = kspace.caipi_shifts
        self._maps = self._images.new_zeros(slice_count, kspace.shape[2], *shape) if kspace.returns_maps else None

    def select_context(self, context: SolveContext, slice_count: int) -> SolveContext:
        """Return the part of the progress and of the remaining time that the next `slice_count` slices get."""
        done_count, total_count = int(self.is_done.sum()), len(self.is_done)
        context = context.select_range(done_count / total_count, (done_count + slice_count) / total_count)
        return context.with_time_fraction(slice_count / (total_count - done_count))

    def store_solution(self, batch: _CalibratedBatch, solution: Solution, context: SolveContext) -> None:
        index = batch.indices[:, None], batch.has_samples
        image = suppress_ringing(solution.image) if self._settings.gibbs_suppression else solution.image
        image = batch.output_mapping.restore_image(image, solution.coil_residual)
        self._images[index] = (image * batch.scale[:, None, None, None, None]).cpu()
        for name, values in solution.tuning.items():
            self._tuning[name][index] = values.float().cpu()
        self._noise_std[batch.indices] = (batch.output_mapping.noise_std * batch.scale).cpu()
        if self._maps is not None:
            self._maps[batch.indices] = batch.output_mapping.restore_maps(batch.problem.maps).cpu()
        if self._models and batch.has_samples.all():
            calibration = batch.problem.maps, batch.problem.background_mask, batch.output_mapping, batch.scale
            model = SliceModel(*calibration, solution.image, self._caipi_shifts)
            for position, slice_index in enumerate(batch.indices):
                self._models[slice_index] = model.select_slice(position)
        self._prior = solution.prior
        self._was_truncated |= context.deadline.was_truncated
        self.is_done[batch.indices] = True
        context.end_step(1)

    def to_result(self, device: torch.device) -> Result[Tensor]:
        if not self._images.isfinite().all():
            raise ZsdugpError("the image exceeds the range of float32; scale the samples down")
        # Interpolation to a larger matrix must keep the intensity.
        images = self._images.mul_(math.sqrt(self._images.shape[2:].numel() / math.prod(self._grid)))
        tuning = dict(self._tuning)
        return Result(
            images,
            self._noise_std,
            self._settings,
            str(device),
            self._was_truncated,
            tuning,
            self._prior,
            self._maps,
            tuple(self._models),
        )
