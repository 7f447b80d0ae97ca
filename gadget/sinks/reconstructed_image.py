"""The pipeline's result for one image, before scaling and series numbering."""

from dataclasses import dataclass

import ismrmrd
import numpy as np

from gadget.assembly.frames import Frame
from gadget.sinks.quantities import Quantity
from zsdugp import Prior
from zsdugp.series.shots import RealImages


@dataclass(frozen=True)
class ReconstructedImage:
    """One contrast or one map of a solved frame."""

    pixels: np.ndarray  # (z, y, x): complex64 in the input's units, or float32 for a map or a real extra series
    frame: Frame
    readouts: list[ismrmrd.Acquisition]  # of its contrast
    noise_std: float
    tuning: dict[str, float]  # the parameters that the method selected
    is_shortened: bool  # the time budget truncated the fit
    prior: Prior | None = None
    quantity: Quantity | None = None
    extra_name: str = ""  # a key of `EXTRA_SERIES`, unless this is a main image or a map
    intensity_correction: str = "none"  # the origin of the receive field that was removed: "prescan" or "image"
    real_images: RealImages | None = None  # of a diffusion image that is not yet denoised with the other volumes
