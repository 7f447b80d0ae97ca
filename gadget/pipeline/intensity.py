"""Removal of the receive coils' shading, with one field for all images of a scan."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from ismrmrd import Acquisition
from torch.nn.functional import interpolate

from gadget.assembly.prescan import assemble_prescan, compute_voxel_steps
from gadget.pipeline.request import ScanRequest
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.backend.context import SolveContext
from zsdugp.calibration.receive_field.from_image import estimate_image_field
from zsdugp.calibration.receive_field.from_prescan import estimate_prescan_fields
from zsdugp.calibration.receive_field.voxels import Volume
from zsdugp.errors import InputError

logger = logging.getLogger(__name__)

# A prescan is used if its object holds this fraction of the images' energy. The rest allows for motion and ghosts.
_MIN_COVERAGE = 0.9
_MIN_SNR = 3  # of the voxels that count toward that energy
# The field is sampled on at most this many voxels a side, and then interpolated.
_MAX_SAMPLED_SIZE = 128


class IntensityCorrector:
    """Applies the setting `intensity_correction` of `request`. The sorter appends the scan's prescan to `prescan`."""

    def __init__(self, request: ScanRequest, prescan: list[Acquisition]) -> None:
        self._request, self._prescan = request, prescan
        self._source = {"auto": "prescan", "image": "image"}.get(request.settings.intensity_correction)
        if self._source == "prescan" and request.auxiliary_inputs.maps is not None:
            self._source = None  # the given maps have set the intensity
        self._fields: dict[int, Volume] = {}  # logarithmic: one for all slices, or one by slice counter
        self._gains: dict[tuple[int, int], np.ndarray] = {}  # by encoding space and slice
        self._is_stacked = False

    def correct_images(self, images: list[ReconstructedImage]) -> list[ReconstructedImage]:
        """Return the `images` of a segment, corrected except for maps. The first repetition sets the field."""
        if self._source == "image" or (self._source and (self._prescan or self._fields)):
            context = SolveContext(cancellation=self._request.context.cancellation)
            images = self._request.worker.run(partial(self._correct_segment, images), context)
        self._prescan.clear()
        return images

    def _correct_segment(self, images: list[ReconstructedImage], _: SolveContext) -> list[ReconstructedImage]:
        contrasts = [image for image in images if not image.extra_name and image.quantity is None]
        for repetition in sorted({image.frame.key.repetition for image in contrasts}):
            if self._source and not self._fields:
                self._estimate_fields([image for image in contrasts if image.frame.key.repetition == repetition])
        if not self._fields and self._source == "image":
            logger.warning("the images show no tissue above the noise, so their intensity is not corrected")
        return [self._correct_image(image) if self._fields and image.quantity is None else image for image in images]

    def _estimate_fields(self, images: Sequence[ReconstructedImage]) -> None:
        positions = {(*image.readouts[0].position, *image.readouts[0].slice_dir) for image in images}
        self._is_stacked = self._source == "image" and len(positions) == 1
        slices = defaultdict(list)
        for image in images:
            slices[image.frame.key.space, image.frame.key.slice].append(image)
        magnitudes = [(index, self._locate_magnitude(members)) for (_, index), members in slices.items()]
        if self._source == "image":
            noise_std = float(np.median([image.noise_std for image in images]))
            if (field := estimate_image_field([volume for _, volume in magnitudes], noise_std)) is not None:
                self._fields = {0: field}
            return
        try:
            self._fields = self._estimate_prescan_fields(images[0], magnitudes)
        except InputError as error:
            logger.warning("the body-coil prescan is not used, since %s; set intensity_correction to image", error)
            self._source = None

    def _estimate_prescan_fields(
        self, first_image: ReconstructedImage, magnitudes: Sequence[tuple[int, Volume]]
    ) -> dict[int, Volume]:
        """`magnitudes` are the images by slice counter, which the prescan must cover."""
        prescans = assemble_prescan(self._prescan, first_image.frame, self._request.header)
        log_fields, masks = estimate_prescan_fields(*zip(*prescans.values(), strict=True))
        fields, objects = (dict(zip(prescans, volumes, strict=True)) for volumes in (log_fields, masks))
        peak, total, covered = max(volume.values.max() for _, volume in magnitudes), 0.0, 0.0
        for index, volume in magnitudes:
            if len(objects) > 1 and index not in objects:
                raise InputError(f"it lacks slice {index}")
            power = (volume.values / (peak or 1)).square() * (volume.values > _MIN_SNR * first_image.noise_std)
            total += float(power.sum())
            covered += float((power * _sample_volume(_select_slice(objects, index), volume, "zeros")).sum())
        if covered < _MIN_COVERAGE * total:
            raise InputError(f"its object holds only {covered / total:.0%} of the energy of the images")
        return fields

    def _locate_magnitude(self, images: Sequence[ReconstructedImage]) -> Volume:
        """Return the mean magnitude of the `images` of one slice. Slices with one position are stacked."""
        line, frame, magnitude = images[0].readouts[0], images[0].frame, sum(abs(image.pixels) for image in images)
        steps = compute_voxel_steps(line, frame.grid.fov_mm, shape := images[0].pixels.shape)
        centre = torch.tensor(line.position[:]) + self._is_stacked * frame.key.slice * shape[0] * steps[0]
        return Volume.from_centre(torch.as_tensor(magnitude) / len(images), centre, steps)

    def _correct_image(self, image: ReconstructedImage) -> ReconstructedImage:
        if (key := (image.frame.key.space, image.frame.key.slice)) not in self._gains:
            field = _select_slice(self._fields, image.frame.key.slice)
            self._gains[key] = _sample_volume(field, self._locate_magnitude([image]), "border").neg().exp().numpy()
        return replace(image, pixels=image.pixels * self._gains[key], intensity_correction=str(self._source))


def _select_slice(volumes: dict[int, Volume], index: int) -> Volume:
    return volumes[min(volumes, key=lambda other: abs(other - index))]


def _sample_volume(source: Volume, target: Volume, padding_mode: str) -> torch.Tensor:
    """Return the values of `source` at the voxels (z, y, x) of `target`."""
    shape = target.values.shape
    values = source.sample_values(target.compute_positions([min(n, _MAX_SAMPLED_SIZE) for n in shape]), padding_mode)
    return interpolate(values[None, None], shape, mode="trilinear", align_corners=True)[0, 0]
