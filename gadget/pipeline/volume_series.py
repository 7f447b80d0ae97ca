"""Frames of a long series or a diffusion scan, which reuse what the earlier volumes of their slice have solved."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import groupby

from ismrmrd import Acquisition
from torch import Tensor

from gadget.assembly.frames import Frame
from gadget.mrd.readouts import get_line_counters
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.solving import orient_images, solve_frames
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp import Result
from zsdugp.backend.context import SolveContext
from zsdugp.data.kspace import KSpace
from zsdugp.series.reference import SliceState, VolumeSolver
from zsdugp.series.shots import RealImages, average_shots, solve_shots
from zsdugp.series.tracking import track_volume

# A scan whose header states this many repetitions is a long series.
_MIN_REPETITION_COUNT = 10


def get_series_key(frame: Frame, request: ScanRequest) -> Hashable | None:
    """Return the key that the frames of one series share, or None if `frame` is solved independently."""
    settings, key = request.settings, frame.key
    if settings.independent_volumes or not settings.method_record.is_self_tuned or settings.qalas_protocol:
        return None
    if frame.coil_count == 1 or frame.is_volume or frame.is_empty:
        return None
    if _is_diffusion(frame, request):
        return key.space, key.slice, len(frame.contrasts), frame.coil_count
    if frame.space.plan.repetition_count >= _MIN_REPETITION_COUNT and not frame.is_time_averaged:
        return key._replace(repetition=0), len(frame.contrasts), frame.coil_count
    return None


def solve_series_frames(frames: list[Frame], request: ScanRequest, context: SolveContext) -> list[ReconstructedImage]:
    """Like `solve_frames`, but with `request.series_states`. The frames of a series must be solved in their order.

    Diffusion images still need `denoise_diffusion_series`.
    """
    if not any(get_series_key(frame, request) for frame in frames):
        return solve_frames(frames, request, context)

    def get_batch_key(frame: Frame) -> Hashable:
        return frame.key[:-1], get_series_key(frame, request) is None, _is_diffusion(frame, request)

    batches, images = [list(batch) for _, batch in groupby(frames, get_batch_key)], []
    for batch, batch_context in zip(batches, context.split_sequential(list(map(len, batches))), strict=True):
        if get_series_key(batch[0], request) is None:
            images += solve_frames(batch, request, batch_context)
        elif _is_diffusion(batch[0], request):
            images += _solve_averages(batch, request, batch_context)
        else:
            solve = partial(track_volume, _get_states(batch, request))
            images += solve_frames(batch, request, batch_context, solve=solve)
    return images


def _get_states(frames: list[Frame], request: ScanRequest) -> list[SliceState]:
    return [request.series_states.setdefault(get_series_key(frame, request), SliceState()) for frame in frames]


def _solve_averages(frames: list[Frame], request: ScanRequest, context: SolveContext) -> list[ReconstructedImage]:
    """Solve each average of `frames` as a shot of its own, and combine them without their phases."""
    averages = [_split_averages(frame) for frame in frames]
    repeats = defaultdict(list)  # by frame and contrast
    for index, shot_context in enumerate(context.split_sequential([1] * max(map(len, averages)))):
        shots = [parts[index] for parts in averages if index < len(parts)]
        for image in _solve_shots(shots, request, shot_context):
            repeats[image.frame.key, image.readouts[0].idx.contrast].append(image)
        if image.prior is not None:  # only the first shot fits the network
            request = request.with_prior(image.prior)
    return list(map(_combine_repeats, repeats.values()))


def _solve_shots(frames: list[Frame], request: ScanRequest, context: SolveContext) -> list[ReconstructedImage]:
    real_images: list[RealImages | None] = [None] * len(frames)

    def solve(kspace: KSpace, solver: VolumeSolver) -> Result[Tensor]:
        result, real_images[:] = solve_shots(_get_states(frames, request), kspace, solver)
        return result

    images = solve_frames(frames, request, context, solve=solve)
    for index, image in enumerate(images):
        slice_index, contrast = divmod(index, len(image.frame.contrasts))
        frame_index, band = divmod(slice_index, len(frames[0].slice_keys))
        if (shot := real_images[frame_index]) is not None:
            arrays = (orient_images(array[contrast, band, None], image.pixels.shape, request) for array in shot)
            images[index] = replace(image, real_images=RealImages(*arrays))
    return images


def _is_diffusion(frame: Frame, request: ScanRequest) -> bool:
    return request.header.diffusion.get_weighting(frame.contrasts[0][0]) is not None


def _split_averages(frame: Frame) -> list[Frame]:
    """Return a frame for each average, or `frame` itself unless they all have the same lines."""
    averages: dict[int, list[list[Acquisition]]] = defaultdict(lambda: [[] for _ in frame.contrasts])
    for contrast, readouts in enumerate(frame.contrasts):
        for readout in readouts:
            averages[readout.idx.average][contrast].append(readout)
    if len(averages) == 1:
        return [frame]
    first, *others = ([set(map(get_line_counters, lines)) for lines in each] for each in averages.values())
    if any(other != first for other in others):
        return [frame]
    return [replace(frame, contrasts=contrasts) for contrasts in averages.values()]


def _combine_repeats(repeats: list[ReconstructedImage]) -> ReconstructedImage:
    """Return the mean of the images `repeats` of one contrast, with the phase and the readouts of the first."""
    if not (shots := [image.real_images for image in repeats if image.real_images is not None]):
        return repeats[0]
    mean = average_shots(shots)
    return replace(
        repeats[0],
        pixels=mean.compose_image(mean.estimate).numpy(),
        noise_std=repeats[0].noise_std / len(shots) ** 0.5,
        tuning={name: value for image in reversed(repeats) for name, value in image.tuning.items()},
        is_shortened=any(image.is_shortened for image in repeats),
        real_images=mean,
    )
