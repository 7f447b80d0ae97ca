"""Descriptions of diffusion weightings for generated scans."""

import numpy as np


def format_diffusion(weightings, counter="repetition"):
    """Return the children of `sequenceParameters` for `weightings`, which are (b-value, LPS direction)."""
    return f"<diffusionDimension>{counter}</diffusionDimension>" + "".join(
        f"<diffusion><gradientDirection><rl>{rl}</rl><ap>{ap}</ap><fh>{fh}</fh></gradientDirection>"
        f"<bvalue>{b_value}</bvalue></diffusion>"
        for b_value, (rl, ap, fh) in weightings
    )


def encode_b_matrix(b_value, direction):
    """Return the seven ICE parameters in which Siemens stores `b_value` and the unit vector `direction`."""
    x, y, z = direction
    elements = b_value * np.array([x * abs(x), y * abs(y), z * abs(z), x * y, x * z, y * z, 1])
    return tuple(((elements.round().astype(int) + 16384) % 2**16).tolist())
