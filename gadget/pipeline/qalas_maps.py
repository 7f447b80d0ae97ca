"""The quantitative maps of a reconstructed QALAS frame."""

from dataclasses import replace

from torch import Tensor

from gadget.pipeline.request import ScanRequest
from gadget.sinks.quantities import QUANTITIES
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.qalas.matching import match_with_checked_b1


def compute_qalas_maps(
    first_image: ReconstructedImage, contrasts: Tensor, b1: Tensor, request: ScanRequest
) -> list[ReconstructedImage]:
    """Return one image for each of `QUANTITIES`.

    Args:
        first_image: the frame's first contrast, which supplies the geometry, counters and noise level.
        contrasts: the frame's complex images, (contrast, z, y, x).
        b1: the ratio of actual to nominal flip angle, broadcastable to (z, y, x).
        request: supplies the QALAS protocol and the device.
    """
    settings = request.settings.replace(device=str(request.executor.local_device))
    maps = match_with_checked_b1(contrasts, settings, b1, first_image.noise_std)
    tuning = {name: value for name, value in first_image.tuning.items() if name == "fell_back"}
    return [
        replace(first_image, pixels=item.factor * getattr(maps, item.field).numpy(), quantity=item, tuning=tuning)
        for item in QUANTITIES
    ]
