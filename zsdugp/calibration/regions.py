"""Selection of the fully sampled k-space regions (ACS) that coil maps are estimated from."""

from torch import Tensor

from zsdugp.calibration.gaps import fill_isolated_gaps
from zsdugp.config.limits import MIN_ACS_LINE_COUNT
from zsdugp.data.kspace import KSpace
from zsdugp.errors import CalibrationError
from zsdugp.operators.coils import mix_coils
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import crop_or_pad
from zsdugp.operators.sampling import find_sampled_block

_MAX_BLOCK_SIZE = 24  # samples along each axis; empirical, as is `_PEAK_TOLERANCE`
# The central region that holds every block: an echo is at most one block size from the centre.
_SEARCH_SIZE = 3 * _MAX_BLOCK_SIZE + 2
# An echo within this many samples of the centre counts as centred, so that a slice gets the same block in any batch.
_PEAK_TOLERANCE = 3


def extract_calibration_blocks(batch: KSpace, transform: Tensor) -> list[Tensor]:
    """Return a fully sampled region (slice, coil, y, x) of each contrast of `batch`.

    They come from its reference, or else from its image data, in the coils of `transform` (slice, new coil, coil).
    Raises `CalibrationError` if there are too few ACS lines.
    """
    if batch.calibration is None or batch.calibration_mask is None:
        name, kspace, masks = "the scan", batch.samples, batch.mask[0]
    else:
        name, kspace, masks = "the calibration", batch.calibration, batch.calibration_mask[0]
    shape = [min(size, _SEARCH_SIZE) for size in kspace.shape[-2:]]
    kspace, masks = mix_coils(transform, crop_or_pad(kspace, shape))[..., 0, :, :], crop_or_pad(masks, shape)[:, 0]
    blocks = [
        _extract_block(*fill_isolated_gaps(contrast, mask))
        for contrast, mask in zip(kspace.unbind(1), masks, strict=True)
    ]
    max_width = max(map(_get_width, blocks))
    if max_width < MIN_ACS_LINE_COUNT:
        raise CalibrationError(
            f"coil maps cannot be made: the fully sampled centre of {name} has {max_width} of the "
            f"{MIN_ACS_LINE_COUNT} required ACS lines; acquire calibration lines, or give --reference or --maps "
            "(in Python, `calibration` or `maps`)"
        )
    # A narrow block would shrink the kernel for all.
    return [block for block in blocks if _get_width(block) >= min(max_width, _MAX_BLOCK_SIZE // 2)]


def _extract_block(kspace: Tensor, mask: Tensor) -> Tensor:
    """Return the block around the echo of `kspace` (slice, coil, y, x): ESPIRiT needs samples on all its sides."""
    centre = mask.shape[0] // 2, mask.shape[1] // 2
    peak = divmod(int(compute_power(kspace).sum((0, 1)).argmax()), mask.shape[1])
    central = kspace[(..., *find_sampled_block(mask, centre, _MAX_BLOCK_SIZE))]
    distance = max(abs(centre_index - peak_index) for centre_index, peak_index in zip(centre, peak, strict=True))
    if not _PEAK_TOLERANCE < distance <= _MAX_BLOCK_SIZE:  # a more distant peak is a spike or noise
        return central
    shifted = kspace[(..., *find_sampled_block(mask, peak, _MAX_BLOCK_SIZE))]
    return shifted if _get_width(shifted) >= _get_width(central) else central


def _get_width(block: Tensor) -> int:
    return min(block.shape[-2:])
