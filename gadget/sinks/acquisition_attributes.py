"""The meta attributes that describe an image's diffusion weighting and its EPI phase encoding."""

from collections import Counter
from itertools import pairwise

import ismrmrd

from gadget.mrd.diffusion import DiffusionWeighting
from gadget.mrd.header import Header
from gadget.mrd.readouts import is_calibration_only
from gadget.sinks.reconstructed_image import ReconstructedImage
from gadget.sinks.spool import AnyImage

B_VALUE, DIFFUSION_DIRECTION = "zsdugp_b_value", "zsdugp_diffusion_direction"
PHASE_ENCODING_SIGN, EFFECTIVE_ECHO_SPACING = "zsdugp_phase_encoding_sign", "zsdugp_effective_echo_spacing_ms"
# Of the steps between consecutive lines. Centre-out trains have no single direction, and reach 1/2.
_MIN_BLIP_FRACTION = 2 / 3


def make_acquisition_attributes(
    source: ReconstructedImage, central_readout: ismrmrd.Acquisition, header: Header
) -> dict[str, str | list[str]]:
    """Return the attributes of `source`, of a scan with `header`. There are none unless it is diffusion or EPI."""
    attributes: dict[str, str | list[str]] = {}
    if weighting := header.diffusion.get_weighting(central_readout):
        attributes[B_VALUE] = f"{weighting.b_value:.9g}"
        attributes[DIFFUSION_DIRECTION] = [f"{cosine:.9f}" for cosine in weighting.direction]
    space = source.frame.space
    if space.epi and (blip := _find_blip(source.readouts)):
        # A positive frequency offset shifts the image in the direction of the blips. That is `phase_dir` if the line
        # counter increases, for Siemens too: its opposite Fourier sign is a conjugation, which moves nothing.
        attributes[PHASE_ENCODING_SIGN] = "1" if blip > 0 else "-1"
        lobe_ms = space.epi.duration_us / 1000 if space.epi.ramp_up_us else 0
        if echo_spacing_ms := header.sequence.get_common_value("echo_spacing") or lobe_ms:
            grid = source.frame.grid
            oversampling = grid.solved_shape[1] / grid.image_shape[1]
            attributes[EFFECTIVE_ECHO_SPACING] = f"{echo_spacing_ms * oversampling / abs(blip):.9g}"
    return attributes


def _find_blip(readouts: list[ismrmrd.Acquisition]) -> int:
    """Return the step of the line counter from echo to echo, or 0 if there is no common one."""
    lines = [readout.idx.kspace_encode_step_1 for readout in readouts if not is_calibration_only(readout)]
    steps = Counter(later - earlier for earlier, later in pairwise(lines))
    return next((step for step, count in steps.items() if count >= _MIN_BLIP_FRACTION * steps.total()), 0)


def get_weighting(image: AnyImage) -> DiffusionWeighting | None:
    """Return the diffusion weighting in the attributes of `image`, if it has one."""
    meta = image.meta
    if B_VALUE not in meta:
        return None
    return DiffusionWeighting(float(meta[B_VALUE]), tuple(map(float, meta[DIFFUSION_DIRECTION])))
