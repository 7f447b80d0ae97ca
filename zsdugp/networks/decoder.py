"""The paper's six-block convolutional decoder, which generates an image from a fixed random latent input."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d

from zsdugp.backend.device import upload_tensor

_LATENT_WIDTH = 24
# (width, convolution count before the upsampling) of the first five blocks. A width counts feature maps.
_BLOCKS = ((48, 1), (96, 2), (96, 2), (96, 2), (96, 2))
_LAST_BLOCK_WIDTHS = (64, 32)


class Decoder:
    """One network for each slice of `shape` (slice, channel, 1, y, x), run as grouped convolutions on `device`.

    `generator` draws the latent input and the initial weights, which are the same for every slice.
    """

    def __init__(self, shape: Sequence[int], generator: torch.Generator, device: torch.device) -> None:
        self.shape = tuple(shape)
        slice_count, channel_count, _, *plane_shape = shape
        latent_shape = [math.ceil(size / 2 ** len(_BLOCKS)) for size in plane_shape]
        latent = torch.randn(1, _LATENT_WIDTH, *latent_shape, generator=generator)
        self._latent = latent.repeat(1, slice_count, 1, 1).to(device)

        layers = []  # (output width, whether it upsamples)
        for width, convolution_count in _BLOCKS:
            layers += [(width, False)] * convolution_count + [(width, True)]
        layers += [(width, False) for width in (*_LAST_BLOCK_WIDTHS, 2 * channel_count)]
        self._is_upsampling = [is_upsampling for _, is_upsampling in layers]
        self.weights = []
        for input_width, output_width in pairwise([_LATENT_WIDTH, *(width for width, _ in layers)]):
            # He initialisation, drawn once on the CPU, so that it depends on neither the device nor the slice index.
            kernels = (2 / (9 * input_width)) ** 0.5 * torch.randn(output_width, input_width, 3, 3, generator=generator)
            self.weights.append(upload_tensor(kernels, device).repeat(slice_count, 1, 1, 1).requires_grad_())

    def __call__(self) -> Tensor:
        """Return the real and imaginary parts (slice, channel, 2, 1, y, x)."""
        slice_count, channel_count, _, row_count, column_count = self.shape
        features = self._latent
        for index, (weight, is_upsampling) in enumerate(zip(self.weights, self._is_upsampling, strict=True)):
            features = features.relu() if index else features
            if is_upsampling:
                features = conv_transpose2d(features, weight, stride=2, padding=1, output_padding=1, groups=slice_count)
            else:
                features = conv2d(features, weight, padding=1, groups=slice_count)
        return features[0, :, :row_count, :column_count].unflatten(0, (slice_count, channel_count, 2, 1))
