"""A simulated scan of an unshielded Halbach scanner, reconstructed with one more correction at each step."""

import numpy as np
import torch

from zsdugp.backend.context import SolveContext
from zsdugp.config.settings import Settings
from zsdugp.distortion.correction import correct_distortion
from zsdugp.operators.fourier import PLANE, to_image
from zsdugp.reconstruction import reconstruct
from zsdugp.simulation.distortion import encode_off_resonance, simulate_halbach_field
from zsdugp.simulation.interference import add_sense_channels
from zsdugp.simulation.scanner import simulate_scan

_SNR, _INTERFERENCE_AMPLITUDE, _SENSE_NOISE_STD = 15, 0.25, 0.02
_PIXEL_BANDWIDTH_HZ, _MAX_DISPLACEMENT_PIXELS, _SKIPPED_FRACTION = 150, 8, 3 / 8


def run_low_field_steps(shape: tuple[int, int], settings: Settings, context: SolveContext) -> dict[str, np.ndarray]:
    """Return the magnitude (y, x) of `shape` after each step, by title, and last the truth.

    The steps use `settings`, and report their progress to `context`.
    """
    scan = simulate_scan(shape, 1, _SNR)
    truth = to_image(torch.from_numpy(scan.clean_kspace[0]), PLANE).numpy()
    b0_hz = simulate_halbach_field(shape, _MAX_DISPLACEMENT_PIXELS * _PIXEL_BANDWIDTH_HZ)
    kspace = encode_off_resonance(truth, b0_hz, _PIXEL_BANDWIDTH_HZ) + (scan.kspace - scan.clean_kspace)
    channels = add_sense_channels(kspace, _INTERFERENCE_AMPLITUDE, _SENSE_NOISE_STD)
    channels[:, : round(_SKIPPED_FRACTION * shape[0])] = 0
    steps: dict[str, tuple[np.ndarray, dict[str, object]]] = {
        "imaging coil, zero-filled": (channels[:1], {"method": "zero-fill", "gibbs_suppression": False}),
        "EMI cancelled": (channels, {"method": "zero-fill", "gibbs_suppression": False}),
        f"reconstructed by {settings.method}": (channels, {"gibbs_suppression": False}),
        "ringing suppressed": (channels, {"gibbs_suppression": True}),
    }
    images, contexts = {}, context.split_sequential([1, 1, 20, 20])
    for (title, (samples, changes)), step_context in zip(steps.items(), contexts, strict=True):
        step_settings = settings.replace(matrix="auto", emi_channels="auto", **changes)
        images[title] = image = reconstruct(samples, settings=step_settings, context=step_context).image
    images |= {"B0 corrected": correct_distortion(image, b0_hz, _PIXEL_BANDWIDTH_HZ), "truth": truth}
    return {title: abs(image) for title, image in images.items()}
