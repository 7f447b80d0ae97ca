"""Joint denoising of diffusion images, which are held until a block of volumes is complete."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from ismrmrd import Acquisition

from gadget.pipeline.request import ScanRequest
from gadget.sinks.reconstructed_image import ReconstructedImage
from zsdugp.backend.context import SolveContext
from zsdugp.errors import InputError
from zsdugp.series.denoising import denoise_volumes
from zsdugp.series.shots import RealImages

# A block is released once enough volumes follow it, so that the last block is denoised almost as well. The sizes
# bound the memory and the delay.
_BLOCK_VOLUME_COUNT, _MIN_LAST_VOLUME_COUNT = 32, 16
# The images of a segment, and whether they are the whole scan.
SolvedSegment = tuple[list[ReconstructedImage], bool]


def denoise_diffusion_series(segments: Iterator[SolvedSegment], request: ScanRequest) -> Iterator[SolvedSegment]:
    """Yield `segments` in order. Those with diffusion images are merged into blocks, and denoised.

    An `InputError` of `segments` is raised after the images before it.
    """
    held: deque[list[ReconstructedImage]] = deque()
    is_whole_scan = True
    try:
        for segment in segments:
            if not held and all(image.real_images is None for image in segment[0]):
                is_whole_scan = False
                yield segment
            else:
                held.append(list(map(_drop_raw_data, segment[0])))
            del segment  # not held during the next solve
            if len(held) >= _BLOCK_VOLUME_COUNT + _MIN_LAST_VOLUME_COUNT:
                is_whole_scan = False
                yield _denoise_block([held.popleft() for _ in range(_BLOCK_VOLUME_COUNT)], request), False
    except (InputError, OSError):
        if held:
            yield _denoise_block(held, request), False
        raise
    if held:
        yield _denoise_block(held, request), is_whole_scan


def _drop_raw_data(image: ReconstructedImage) -> ReconstructedImage:
    """Retain only the headers of the readouts, from which the image takes its attributes."""
    heads = [readout.getHead() for readout in image.readouts]
    for head in heads:
        head.number_of_samples = 0
    readouts, frame = list(map(Acquisition, heads)), copy(image.frame)
    vars(frame).update(grid=image.frame.grid, contrasts=[readouts] * len(frame.contrasts), reference=[])
    return replace(image, frame=frame, readouts=readouts)


def _denoise_block(segments: Sequence[list[ReconstructedImage]], request: ScanRequest) -> list[ReconstructedImage]:
    images = [image for segment in segments for image in segment]
    slices = defaultdict(list)
    for index, image in enumerate(images):
        if image.real_images is not None and not image.extra_name:
            slices[image.frame.key.space, image.frame.key.slice, image.pixels.shape].append(index)
    for indices in slices.values():
        # A scan that is not streamed arrives as one segment of any length.
        block_count = len(indices) // (_BLOCK_VOLUME_COUNT + _MIN_LAST_VOLUME_COUNT) + 1
        for block in torch.tensor(indices).tensor_split(block_count):
            job = partial(_denoise_slice, [images[index] for index in block], request)
            context = SolveContext(cancellation=request.context.cancellation)
            for index, image in zip(block, request.worker.run(job, context), strict=True):
                images[index] = image
    return images


def _denoise_slice(
    images: list[ReconstructedImage], request: ScanRequest, context: SolveContext
) -> list[ReconstructedImage]:
    device = request.executor.local_device
    volumes = zip(*(image.real_images for image in images if image.real_images is not None), strict=True)
    pixels = denoise_volumes(RealImages(*(torch.stack(arrays).to(device) for arrays in volumes))).cpu()
    context.end_step(1)
    return [
        replace(image, pixels=volume.numpy(), tuning=image.tuning | {"n_joined": len(images)}, real_images=None)
        for image, volume in zip(images, pixels, strict=True)
    ]
