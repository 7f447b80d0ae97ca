"""Reconstruction of one scan, from its header and acquisitions to ISMRMRD images."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import ismrmrd
import numpy as np

import zsdugp
from gadget.assembly.segmentation import Segmenter
from gadget.config import ScanSettings
from gadget.pipeline.diffusion_blocks import denoise_diffusion_series
from gadget.pipeline.extra_series import derive_extra_series
from gadget.pipeline.intake import Intake
from gadget.pipeline.intensity import IntensityCorrector
from gadget.pipeline.memory import MemoryBudget
from gadget.pipeline.previews import PreviewSender
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.scheduler import Scheduler
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.series import FinalSeries
from gadget.sources.acquisition_queue import AcquisitionQueue

logger = logging.getLogger(__name__)


def reconstruct_scan(
    request: ScanRequest, acquisitions: Iterable[ismrmrd.Acquisition] | AcquisitionQueue
) -> Iterator[ismrmrd.Image]:
    """Yield one image per slice, contrast, phase, set and repetition, with one series per encoding space and map.

    The images of a repetition are yielded as soon as it is complete and solved. Those of a diffusion scan
    follow in blocks of volumes.

    Args:
        request: the header, settings and callbacks of the scan.
        acquisitions: in the order of arrival. A queue must already have the acquisition stages applied.

    Raises:
        InputError: the scan is damaged, unsupported or holds no image data. Complete repetitions before the
            error have been yielded.
        CancelledError: the cancellation event of `request.context` was set.
    """
    header, settings, auxiliary_inputs = request.header, request.settings, request.auxiliary_inputs
    if auxiliary_inputs.b1 is not None and settings.qalas_protocol is None:
        raise zsdugp.InputError("a B1 map is used only for QALAS maps; give the qalas settings, or omit the B1 map")
    previews = None if request.send_preview is None else PreviewSender(request, request.send_preview)
    if not isinstance(queue := acquisitions, AcquisitionQueue):
        queue = AcquisitionQueue(preprocess_acquisitions(request.header_xml, queue, settings))
    segmenter = Segmenter(
        header,
        settings.streaming,
        has_external_calibration=auxiliary_inputs.reference is not None or auxiliary_inputs.maps is not None,
        needs_all_slices=settings.method_record.uses_prior,  # to find the central one
    )
    intake = Intake(header, queue, segmenter, MemoryBudget(settings, request.max_image_bytes), previews)
    scheduler = Scheduler(request, intake)
    series = FinalSeries(header, settings, request.dtype)
    corrector = IntensityCorrector(request, segmenter.sorter.prescan)
    image_count, shortened_count = 0, 0
    try:
        for images, is_whole_scan in denoise_diffusion_series(scheduler.solve_segments(), request):
            images = list(derive_extra_series(corrector.correct_images(images), request))
            image_count += len(images)
            shortened_count += sum(image.is_shortened for image in images)
            yield from series.make_images(images, is_whole_scan)
            del images  # not held during the next solve
    finally:
        if queue is not acquisitions:
            queue.drain(0)  # unblocks the reading thread
    if shortened_count:
        logger.warning("the time budget shortened the fit of %d of %d images", shortened_count, image_count)
    if request.keep_prior is not None and scheduler.first_prior is not None:
        request.keep_prior(scheduler.first_prior)


def reconstruct_magnitudes(
    header_xml: bytes, acquisitions: Iterable[ismrmrd.Acquisition], **setting_values: Any
) -> np.ndarray:
    """Return the images (image, y, x) of the 2D scan `header_xml` and `acquisitions`, with `setting_values`."""
    request = ScanRequest.from_xml(header_xml, ScanSettings(**setting_values))
    return np.stack([image.data[0, 0] for image in reconstruct_scan(request, acquisitions)])
