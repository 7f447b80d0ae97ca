"""Random scalars and fields for a batch of examples. They need no host synchronisation, so CUDA graphs record them."""

import math

import torch
from torch import Tensor


class Sampler:
    """Draws values that broadcast to (`example_count`, contrast, *`shape`) on `device`, from the global generator."""

    def __init__(self, example_count: int, shape: tuple[int, int], device: torch.device) -> None:
        self.example_count, self.shape, self.device = example_count, shape, device
        self.y = torch.linspace(-1, 1, shape[0], device=device)[:, None]
        self.x = torch.linspace(-1, 1, shape[1], device=device) * (shape[1] / shape[0])
        # A narrow grid is a band of columns through the field of view, at this distance from its centre.
        self.max_offset = max(0.35, 0.95 - shape[1] / shape[0])
        self.frequency_y = torch.fft.fftfreq(shape[0], device=device)[:, None]
        self.frequency_x = torch.fft.fftfreq(shape[1], device=device)

    def draw_uniform(self, low: float = 0, high: float = 1, count: int = 1) -> Tensor:
        """Return (example, `count`, 1, 1), uniform between `low` and `high`."""
        return torch.empty(self.example_count, count, 1, 1, device=self.device).uniform_(low, high)

    def draw_log_uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        """Return (example, `count`, 1, 1), log-uniform between `low` and `high`."""
        return self.draw_uniform(math.log(low), math.log(high), count).exp()

    def draw_flag(self, probability: float, count: int = 1) -> Tensor:
        """Return (example, `count`, 1, 1): 1 with `probability`, else 0."""
        return (self.draw_uniform(count=count) < probability).float()

    def draw_field(
        self, sigma: Tensor, roughness: Tensor | float = 0, stretch: Tensor | float = 1, band_pass: Tensor | float = 0
    ) -> Tensor:
        """Return a periodic Gaussian field of variance 1, with one plane for each value of `sigma`.

        Args:
            sigma: (example, count, 1, 1), the correlation length in pixels.
            roughness: the amplitude of an octave that is three times finer.
            stretch: the aspect ratio of the features, which have a random orientation.
            band_pass: from 0 to 1, how far low frequencies are removed. At 1 the level sets form narrow winding bands.
        """
        angle, frequency_x = self.draw_uniform(0, math.pi), self.frequency_x[: self.shape[1] // 2 + 1].abs()
        along = self.frequency_y * angle.cos() + frequency_x * angle.sin()
        across = self.frequency_y * angle.sin() - frequency_x * angle.cos()
        exponent = 2 * (math.pi * sigma) ** 2 * (along.square() * stretch + across.square() / stretch)
        spectrum = (1 + band_pass * (exponent - 1)) * (-exponent).exp() + roughness / 3 * (-exponent / 9).exp()
        noise = torch.randn(spectrum.shape, dtype=torch.complex64, device=self.device)
        field = torch.fft.irfft2(spectrum * noise, self.shape)
        return field * field.square().mean((2, 3), keepdim=True).clamp_min(1e-30).rsqrt()
