"""The series that the setting `extra_series` adds: some need further solves, and the others follow from the images."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gadget.assembly.frames import Frame
from gadget.pipeline.noise_replicas import CONSTANTS, estimate_noise_maps
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.solving import solve_frames
from gadget.pipeline.volume_series import get_series_key, solve_series_frames
from gadget.sinks.extra_series import CONVENTIONAL_METHOD
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.backend.context import SolveContext

logger = logging.getLogger(__name__)


def solve_with_extra_series(
    frames: list[Frame], request: ScanRequest, context: SolveContext
) -> list[ReconstructedImage]:
    """Return the images of `solve_series_frames`, and then the conventional and noise images that `request` needs."""
    names = request.settings.extra_series_names
    has_conventional, has_noise = "conventional" in names or "difference" in names, "noise" in names
    replica_count = CONSTANTS.counts[request.settings.preset] * has_noise
    image_context, conventional_context, noise_context = context.split_sequential([4, has_conventional, replica_count])
    if has_noise and any(get_series_key(frame, request) for frame in frames):
        logger.warning("extra_series includes noise, so the volumes are solved as with independent_volumes")
    outputs = (solve_frames if has_noise else solve_series_frames)(frames, request, image_context)
    images = [image for image in outputs if image.quantity is None]
    if has_conventional:
        settings = request.settings.replace(method=CONVENTIONAL_METHOD, qalas="off")
        conventional = solve_frames(frames, replace(request.with_prior(None), settings=settings), conventional_context)
        outputs += [replace(image, extra_name="conventional") for image in conventional]
    if has_noise:
        outputs += estimate_noise_maps(frames, images, request.with_prior(images[0].prior), noise_context)
    return outputs


def derive_extra_series(images: Sequence[ReconstructedImage], request: ScanRequest) -> Iterator[ReconstructedImage]:
    """Yield the final `images` of a segment that `request` asks for, and their phase and difference images."""
    names = request.settings.extra_series_names
    convert = np.asarray if np.issubdtype(request.dtype, np.complexfloating) else np.abs
    conventional = {_get_key(image): image for image in images if image.extra_name == "conventional"}
    for image in images:
        if image.extra_name in ("", *names):
            yield image
        if image.extra_name or image.quantity is not None:
            continue
        if "phase" in names:
            yield replace(image, pixels=np.angle(image.pixels), extra_name="phase", intensity_correction="none")
        if "difference" in names:
            pixels = convert(image.pixels) - convert(conventional[_get_key(image)].pixels)
            yield replace(image, pixels=pixels, extra_name="difference")


def _get_key(image: ReconstructedImage) -> tuple[int, ...]:
    return *image.frame.key, image.readouts[0].idx.contrast
