"""Stacks: sets of independent slices that share one fitted network. A multi-coil volume is the stack of its planes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from zsdugp.backend.context import SolveContext
from zsdugp.config.presets import FIT_COST
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.result import Result, concatenate_results
from zsdugp.errors import InputError
from zsdugp.execution.batch import solve_batch
from zsdugp.execution.executors import Executor
from zsdugp.execution.planes import VolumePlanes, resize_axis
from zsdugp.execution.planning import SliceSource, Task, get_max_thread_count, plan_batches
from zsdugp.execution.pooling import pool_slices
from zsdugp.networks.prior import Prior, needs_fit
from zsdugp.operators.extent import Extent
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import GRID, crop_or_pad, interpolate_image, to_kspace
from zsdugp.operators.gibbs import suppress_ringing
from zsdugp.operators.sampling import Sampling, find_full_axes

# The planes of a volume take this many times as long as the restoration of the axis across them.
_PLANES_COST = 9


class Stack:
    """Plans the tasks of independent slices, and combines their results."""

    def __init__(self, source: SliceSource, settings: Settings, executor: Executor, context: SolveContext) -> None:
        self._source, self._settings, self._executor, self._context = source, settings, executor, context

    def plan_fit(self, prior: Prior | None) -> tuple[list[Task], SolveContext]:
        """Return the task that fits the network to the central slice, if the other slices need one."""
        count = self._source.shape[0]
        if count == 1 or not needs_fit(self._settings, prior, self._source.shape):
            return [], self._context
        context = self._split_context()[0].with_time_fraction(FIT_COST / (FIT_COST + count))
        return [Task(self._source, range(count // 2, count // 2 + 1), self._settings, prior)], context

    def plan_slices(self, prior: Prior | None, fits: Sequence[Result[Tensor]]) -> tuple[list[Task], SolveContext]:
        """Return the tasks of the remaining slices, with the network of `fits`, which are the results of `plan_fit`."""
        if fits:  # an empty slice returns no prior, and the others must still not each fit their own
            prior = fits[0].prior or replace(prior or Prior.from_initial_weights(), is_fitted_to_scan=True)
        shape, max_count, device = self._source.shape, self._source.max_dense_sample_count, self._executor.device
        batches = plan_batches(shape, device, max_count, device.type != "cpu" and not self._executor.is_remote)
        batch_sample_count = len(batches[0]) * shape[1:].numel()
        thread_count = get_max_thread_count(batch_sample_count, max_count) if shape[-3] == 1 else 1
        if fits and len(batches[0]) == 1:
            del batches[shape[0] // 2]  # the fit has solved it
        tasks = [Task(self._source, indices, self._settings, prior, thread_count) for indices in batches]
        return tasks, self._split_context()[1] if fits else self._context

    def combine_results(self, fits: Sequence[Result[Tensor]], batches: Sequence[Result[Tensor]]) -> Result[Tensor]:
        if sum(len(batch.image) for batch in batches) < (count := self._source.shape[0]):
            batches = [*batches[: count // 2], *fits, *batches[count // 2 :]]
        result = concatenate_results(batches)
        return replace(result, prior=fits[0].prior, shortened=result.shortened or fits[0].shortened) if fits else result

    def _split_context(self) -> list[SolveContext]:
        return self._context.split_sequential([FIT_COST, self._source.shape[0]])


class _VolumeStack(Stack):
    """The planes across the fully sampled `axis` of a volume."""

    def __init__(
        self, volume: KSpace, axis: int, settings: Settings, executor: Executor, context: SolveContext
    ) -> None:
        self._axis, self._shape = axis, settings.get_image_shape(volume.shape[-3:])
        rows, columns = (size for other, size in zip(GRID, self._shape, strict=True) if other != axis)
        planes = VolumePlanes(volume, volume.mask, axis)
        super().__init__(planes, settings.replace(matrix=f"{columns}x{rows}"), executor, context)

    def combine_results(self, fits: Sequence[Result[Tensor]], batches: Sequence[Result[Tensor]]) -> Result[Tensor]:
        volume = _to_volume(super().combine_results(fits, batches), self._axis)
        if self._settings.gibbs_suppression:  # each plane has had its own axes treated
            volume = replace(volume, image=suppress_ringing(volume.image, [self._axis]))
        gain = math.sqrt(self._shape[self._axis] / self._source.shape[0])
        return _replace_image(volume, interpolate_image(volume.image, self._shape).contiguous().mul_(gain))


class _PartialVolumeStack(Stack):
    """A volume with no complete axis. One is taken as complete for the planes, and restored in the combined image."""

    def __init__(self, volume: KSpace, settings: Settings, executor: Executor, context: SolveContext) -> None:
        self._axis, self._window, plane_mask = _find_separable_axis(volume.mask)
        self._grid, self._volume_settings = list(volume.shape[-3:]), settings
        context, self._restoration_context = context.split_sequential([_PLANES_COST, 1])
        context = context.with_time_fraction(_PLANES_COST / (_PLANES_COST + 1))
        plane_settings = settings.replace(matrix="auto", gibbs_suppression=False)
        super().__init__(VolumePlanes(volume, plane_mask, self._axis), plane_settings, executor, context)

    def combine_results(self, fits: Sequence[Result[Tensor]], batches: Sequence[Result[Tensor]]) -> Result[Tensor]:
        """Solve the combined image as a single-coil scan, which lacks only what lies outside the window."""
        volume, settings = _to_volume(super().combine_results(fits, batches), self._axis), self._volume_settings
        lines = self._window.flatten(0, 1).flatten(1)
        is_partial = any(Extent.from_mask(line.tolist()).skipped for line in lines if line.any())
        has_shape = list(volume.image.shape[-3:]) == settings.get_image_shape(self._grid)
        if has_shape and not is_partial and not settings.gibbs_suppression:
            self._restoration_context.end_step(1)
            return volume
        samples = crop_or_pad(to_kspace(volume.image), self._grid)
        kspace = KSpace(samples[:, :, None], crop_or_pad(self._window.expand(volume.image.shape), self._grid))
        # The planes are denoised already, so no network runs again, and little more is smoothed.
        method = (settings.method_record.restoration_method or settings.method) if is_partial else "zero-fill"
        task = Task(kspace, range(1), settings.replace(method=method, smoothing=1, preset="fast"), None)
        (restored,) = self._executor.map(solve_batch, [task], self._restoration_context)
        tuning = dict(volume.tuning)
        if restored.fell_back:  # it counts as one more plane
            fraction = tuning.get("fell_back", 0 * restored.tuning["fell_back"])
            tuning["fell_back"] = fraction.clamp_min(1 / max(self._grid))
        volume = replace(volume, tuning=tuning, shortened=volume.shortened or restored.shortened)
        return _replace_image(volume, restored.image)


def split_into_stacks(kspace: KSpace, settings: Settings, executor: Executor, context: SolveContext) -> Iterator[Stack]:
    """Yield one stack of all slices or single-coil volumes, and otherwise one for each volume."""
    if not _needs_planes(kspace, settings):
        yield Stack(pool_slices(kspace, settings, context), settings, executor, context)
        return
    count, grid = kspace.shape[0], kspace.shape[-3:]
    for index, volume_context in enumerate(context.split_sequential([1] * count)):
        volume = kspace.select_slices(slice(index, index + 1))
        volume_context = volume_context.with_time_fraction(1 / (count - index))
        if axes := find_full_axes(volume.mask):
            yield _VolumeStack(volume, min(axes, key=grid.__getitem__), settings, executor, volume_context)
        else:
            yield _PartialVolumeStack(volume, settings, executor, volume_context)


def _needs_planes(kspace: KSpace, settings: Settings) -> bool:
    """Coil maps are estimated in planes. An unaccelerated single coil needs none, so its volumes stay whole."""
    if kspace.shape[-3] == 1:
        return False
    if kspace.shape[2] > 1 or not settings.method_record.supports_volumes:
        return True
    return Sampling(kspace.mask.any(0).any(0)[None]).is_accelerated


def _find_separable_axis(mask: Tensor) -> tuple[int, Tensor, Tensor]:
    """Factor `mask` (1, contrast, z, y, x) into a gap-free window along one axis and the mask of the planes."""
    for axis in reversed(GRID):
        window = mask.any([other for other in GRID if other != axis], keepdim=True)
        across = mask.any(axis, keepdim=True)
        if (window & across == mask).all() and (
            extent := Extent.from_mask(window.any((0, 1)).flatten().tolist())
        ).step == 1:
            window = resize_axis(window, axis, extent.band)  # more planes would only interpolate
            return axis, window, across.expand(*map(max, across.shape, window.shape))
    raise InputError("this volume has gaps along all three axes, which is not supported; its readouts must have none")


def _to_volume(planes: Result[Tensor], axis: int) -> Result[Tensor]:
    return replace(
        planes,
        image=planes.image[:, :, 0].movedim(0, axis)[None],
        maps=None if planes.maps is None else planes.maps[:, :, 0].movedim(0, axis)[None],
        noise_std=planes.noise_std.mean()[None],
        tuning={name: values.mean(0)[None] for name, values in planes.tuning.items()},
    )


def _replace_image(volume: Result[Tensor], image: Tensor) -> Result[Tensor]:
    """Return `volume` with an `image` on another grid, and its coil maps resampled to that grid."""
    if volume.maps is not None and volume.maps.shape[-3:] != image.shape[-3:]:
        volume = replace(volume, maps=resample_image(volume.maps, image.shape[-3:]))
    return replace(volume, image=image)
