"""Procedural objects: level sets of random fields, superellipses, shells and discs, with texture and phase.

They are drawn on a grid twice as fine as the image and cropped in k-space, which gives Gibbs ringing and partial
volume effects. Lengths are in pixels of the fine grid. The ranges of all distributions are empirical.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from zsdugp.operators.fourier import PLANE, crop_or_pad
from zsdugp.training.sampler import Sampler

_LESION_CELL_SIZE = 32


class Objects(NamedTuple):
    """A batch of objects on the image grid."""

    # Centred k-space (example, contrast, y, x) of three compartments, whose signals decay at different rates.
    compartments: tuple[Tensor, Tensor, Tensor]
    depth: Tensor  # (example, contrast or 1, y, x): the signed distance from the outline, positive inside
    lesion_mask: Tensor  # (example, 1, y, x)


class ObjectRenderer:
    """Renders one batch (`example_count`, `contrast_count`, *`shape`) on `device`.

    The contrasts of an example share their shapes, exactly or with a drift as in a time series.
    """

    def __init__(self, example_count: int, contrast_count: int, shape: tuple[int, int], device: torch.device) -> None:
        self._shape, self._contrast_count = shape, contrast_count
        self._sampler = sampler = Sampler(example_count, (2 * shape[0], 2 * shape[1]), device)
        self._zoom = sampler.draw_log_uniform(0.6, 1.7)
        self._is_phantom = sampler.draw_flag(0.08)
        is_drifting = sampler.draw_flag(0.3)
        drift = is_drifting * sampler.draw_log_uniform(0.02, 0.4) + sampler.draw_flag(0.04)
        self._drift_angle = drift * torch.arange(contrast_count, device=device)[:, None, None]
        self._decorrelation = sampler.draw_log_uniform(0.06, 1.5).clamp_max(1) * (1 - 0.9 * is_drifting)
        self._contrast = sampler.draw_uniform(0.25, 1)
        edge_width = torch.lerp(sampler.draw_log_uniform(0.3, 1.6), sampler.draw_uniform(0.25, 0.5), self._is_phantom)
        self._edge_width = edge_width * (0.55 * sampler.draw_field(sampler.draw_uniform(8, 30))).exp()
        self._textures = [
            self._draw_field(sampler.draw_log_uniform(low, high), sampler.draw_uniform(0, 1.2), stretch)
            for low, high, stretch in ((1, 3, 2), (2, 6, 8), (2.5, 10, 3))
        ]
        self._texture_level = sampler.draw_log_uniform(0.3, 1.6) * (1 - 0.97 * self._is_phantom)
        self._fat_probability = sampler.draw_flag(0.7)
        self._tissue_count = 0
        # Channels: intensity, fat fraction, fluid fraction, and phase offset.
        self._canvas = torch.zeros(4, example_count, contrast_count, *sampler.shape, device=device)

    def draw_objects(self, snr: Tensor) -> Objects:
        """Return the batch. `snr` (example, 1, 1, 1) sets the lesion contrast, which is near the detection limit."""
        depth = self._draw_outline()
        self._paint_tissue(torch.full_like(depth, 1e3), self._draw_value(0.3, 1), 0.1)
        self._paint_regions()
        self._paint_superellipses()
        self._paint_lines_and_spots()
        self._paint_shells(depth)
        intensity, fat_fraction, fluid_fraction, phase = self._canvas
        lesions, lesion_mask = self._draw_lesions(snr)
        support = torch.sigmoid(depth / self._edge_width)
        intensity = intensity * (1 + lesions) * support * self._draw_bias_field(depth) + self._draw_faint_objects(depth)
        background_phase, dephasing = self._draw_phase(support, intensity)
        image = torch.polar(intensity * dephasing, phase + background_phase)

        sampler = self._sampler
        fat_angle = self._draw_value(-1, 1) * sampler.draw_log_uniform(0.15, 6).clamp_max(math.pi)
        fat_angle = fat_angle + 0.6 * sampler.draw_uniform() ** 2 * self._draw_field(sampler.draw_uniform(1.5, 6), 0.4)
        fat = image * torch.polar(fat_fraction, fat_angle)
        water = image * (1 - fat_fraction)
        compartments = (water * (1 - fluid_fraction), water * fluid_fraction, fat)
        tissue, fluid, fat = (self._to_cropped_kspace(compartment) for compartment in compartments)
        return Objects((tissue, fluid, fat), depth[..., ::2, ::2] / 2, (lesion_mask * (depth > 0))[..., ::2, ::2])

    def _to_cropped_kspace(self, image: Tensor) -> Tensor:
        return crop_or_pad(torch.fft.fftshift(torch.fft.fft2(torch.fft.ifftshift(image, PLANE)), PLANE), self._shape)

    def _draw_field(
        self, sigma: Tensor, roughness: Tensor | float = 0, max_stretch: float = 2, band_pass: Tensor | float = 0
    ) -> Tensor:
        """Return a field (example, contrast, y, x) that drifts from one contrast to the next."""
        stretch = self._sampler.draw_log_uniform(1, max_stretch)
        if self._contrast_count == 1:
            return self._sampler.draw_field(sigma, roughness, stretch, band_pass)
        first, second = self._sampler.draw_field(sigma.expand(-1, 2, 1, 1), roughness, stretch, band_pass).chunk(2, 1)
        return first * self._drift_angle.cos() + second * self._drift_angle.sin()

    def _draw_value(self, low: float = 0, high: float = 1) -> Tensor:
        """Return uniform values (example, contrast, 1, 1) that are correlated between the contrasts."""
        deviation = self._decorrelation * self._sampler.draw_uniform(-1, 1, self._contrast_count)
        return low + (high - low) * ((self._sampler.draw_uniform() + deviation + 1) % 2 - 1).abs()

    def _paint_tissue(
        self, distance: Tensor, intensity: Tensor, fat_probability: float, max_texture: float = 0.15
    ) -> None:
        """Paint a tissue where `distance` is positive."""
        sampler, self._tissue_count = self._sampler, self._tissue_count + 1
        texture = max_texture * self._texture_level * sampler.draw_uniform(0.25, 1) ** 2 * self._draw_value(0.4, 1.4)
        intensity = intensity * (texture * self._textures[self._tissue_count % len(self._textures)]).exp()
        fat_fraction = self._fat_probability * sampler.draw_flag(fat_probability) * sampler.draw_uniform(0.3, 2)
        has_offset = self._fat_probability * sampler.draw_flag(0.08)
        offset = self._draw_value(-1, 1) * (has_offset * sampler.draw_log_uniform(0.15, 3.5) + 0.03 * self._contrast)
        coverage = torch.sigmoid(distance / self._edge_width)
        self._canvas[0].lerp_(intensity, coverage)
        properties = torch.broadcast_tensors(fat_fraction.clamp_max(1), sampler.draw_uniform() ** 2, offset)
        self._canvas[1:].lerp_(torch.stack(properties), coverage)

    def _draw_intensity(self) -> Tensor:
        """Return a tissue's intensity, between the underlying intensity and an independent one."""
        independent = self._draw_value(0, 1.25) ** 2
        weight = self._sampler.draw_uniform(0.3, 1.3).clamp_max(1) * self._contrast
        return torch.lerp(self._canvas[0], independent, weight)

    def _draw_omission(self, probability: float, phantom_probability: float) -> Tensor:
        """Return a distance offset that omits a shape with `probability`, or `phantom_probability` in a phantom."""
        threshold = probability + self._is_phantom * (phantom_probability - probability)
        return 1e4 * (self._sampler.draw_uniform() < threshold)

    def _draw_outline(self) -> Tensor:
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        size = uniform(0.65, 1.02) + sampler.draw_flag(0.1) * uniform(0, 0.6)
        y = (sampler.y - uniform(-0.05, 0.05)) / size
        x = (sampler.x - sampler.max_offset * uniform(-1, 1)) / uniform(0.7, 1.5)
        irregularity = uniform(0, 0.07) + sampler.draw_flag(0.2) * uniform(0.1, 0.4)
        perturbation = irregularity * (1 - self._is_phantom) * self._draw_field(uniform(14, 45), uniform(0, 0.15))
        return (1 - torch.hypot(y, x) + perturbation) * 0.85 * self._shape[0]

    def _paint_regions(self) -> None:
        """Paint nested regions, whose boundary layers model a cortex or an organ wall."""
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        for low, high in ((12, 35), (6, 18), (4, 25)):
            sigma = sampler.draw_log_uniform(low, high) * self._zoom
            field = self._draw_field(sigma, uniform(0, 0.45), band_pass=uniform(-0.5, 2).clamp(0, 1))
            field = field + uniform(0, 0.8) * sampler.draw_field(uniform(20, 50))
            distance = (field - uniform(-0.3, 1.6)) * sigma * 1.1 - self._draw_omission(0.15, 0.9)
            self._paint_tissue(distance, self._canvas[0] * (self._contrast * self._draw_value(-0.9, 0.7)).exp(), 0.06)
            self._paint_tissue(distance - uniform(2.5, 9) * self._zoom, self._draw_intensity(), 0.08)

    def _paint_superellipses(self) -> None:
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        warp = uniform(0, 4) * (1 - self._is_phantom) * self._draw_field(uniform(6, 20), 0.2)
        for index in range(5):
            y = (sampler.y - uniform(-0.7, 0.7)) * self._shape[0]
            x = sampler.x * self._shape[0] - uniform(-0.7, 0.7) * self._shape[1]
            angle, radius = uniform(0, math.pi) * sampler.draw_flag(0.7), sampler.draw_log_uniform(4, 50)
            aspect = sampler.draw_log_uniform(1, 8) ** sampler.draw_flag(0.6)
            along, across = (y * angle.cos() + x * angle.sin()) / aspect, y * angle.sin() - x * angle.cos()
            radius = radius * aspect.rsqrt()
            norm = torch.lerp(torch.hypot(along, across), along.abs().maximum(across.abs()), sampler.draw_flag(0.25))
            distance = radius - norm + warp - self._draw_omission(0.5, 0.15)
            self._paint_tissue(distance, self._draw_intensity(), 0.15)
            if index < 2:
                self._paint_tissue(distance - uniform(1, 5), self._draw_value(0, 1.3), 0.15)

    def _paint_lines_and_spots(self) -> None:
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        for low, high in ((8, 35), (4, 20), (2.5, 10)):
            sigma = sampler.draw_log_uniform(low, high) * self._zoom
            distance = self._draw_field(sigma, uniform(0, 0.35), 4).abs() * sigma * 1.4
            variation = uniform(0.5, 2.5) * (sampler.draw_field(uniform(5, 20)) - uniform(0.2, 2))
            width = sampler.draw_log_uniform(0.4, 2.5) + variation
            self._paint_tissue(width - distance - self._draw_omission(0.35, 0.9), self._draw_intensity(), 0.2)
        for _ in range(2):
            sigma = sampler.draw_log_uniform(1.5, 6)
            distance = (self._draw_field(sigma, max_stretch=4) - uniform(2.1, 3.6)) * sigma * 0.6
            self._paint_tissue(
                distance - self._draw_omission(0.1, 0.7), self._canvas[0] * self._draw_value(-1.3, 1).exp(), 0.3
            )

    def _paint_shells(self, depth: Tensor) -> None:
        """Paint shells from the inside outward, alternately dark and bright in most examples."""
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        thickness = uniform(6, 28) * self._zoom - self._draw_omission(0.15, 0.8)
        alternation = uniform(0, 0.8) * sampler.draw_flag(0.7)
        for index in range(5):
            perturbation = uniform(0.2, 2.2) * self._draw_field(sampler.draw_log_uniform(3, 18), 0.35)
            is_bright = index in (1, 3)
            target = 1.3 if is_bright else 0.8 if index == 4 else 0.2
            intensity = (self._draw_value(0.05, 1.45) * (1 - alternation) + target * alternation).square()
            intensity = intensity * (uniform(0, 0.5) * sampler.draw_field(uniform(5, 20))).exp()
            self._paint_tissue(thickness - depth + perturbation, intensity, 0.7 if is_bright else 0.3, 0.4)
            thickness = thickness * uniform(0.45, 0.88)

    def _draw_lesions(self, snr: Tensor) -> tuple[Tensor, Tensor]:
        """Return the relative contrast of small discs and squares on a jittered grid, and a mask around them."""
        sampler, size = self._sampler, _LESION_CELL_SIZE
        rows, columns = (torch.arange(length, device=sampler.device) for length in sampler.shape)

        def draw_cells(low: float, high: float, count: int = 1) -> Tensor:
            shape = (sampler.example_count, count, *(math.ceil(length / size) for length in sampler.shape))
            cells = torch.empty(shape, device=sampler.device).uniform_(low, high)
            return cells.index_select(2, rows // size).index_select(3, columns // size)

        y, x = rows[:, None] % size - draw_cells(10, 22), columns % size - draw_cells(10, 22)
        norm = torch.where(draw_cells(0, 1) < 0.15, y.abs().maximum(x.abs()), torch.hypot(y, x))
        distance = draw_cells(math.log(2), math.log(9)).exp() - norm
        distance = distance - 1e3 * (draw_cells(0, 1) > sampler.draw_uniform(-0.1, 0.35))
        contrast = (draw_cells(math.log(4), math.log(30)).exp() / snr).clamp_max(0.9) * draw_cells(-1, 1).sign()
        visibility = (draw_cells(-1, 2, self._contrast_count).clamp(0, 1) - 1) * sampler.draw_flag(0.6) + 1
        return contrast * visibility * torch.sigmoid(distance / 0.35), (distance > -3).float()

    def _draw_bias_field(self, depth: Tensor) -> Tensor:
        """Return the intensity profile of the receive coils."""
        sampler, uniform = self._sampler, self._sampler.draw_uniform
        smooth = (uniform(0, 0.3) + sampler.draw_flag(0.15) * uniform(0, 0.8)) * sampler.draw_field(uniform(30, 70))
        return (smooth + uniform(0, 1.1) * sampler.draw_flag(0.6) * (-depth.clamp_min(0) / uniform(15, 60)).exp()).exp()

    def _draw_faint_objects(self, depth: Tensor) -> Tensor:
        """Return faint signal outside the outline, which a calibration can misclassify as background."""
        sampler = self._sampler
        distance = (self._draw_field(sampler.draw_uniform(8, 20)) - sampler.draw_uniform(0.8, 2)) * 15
        intensity = sampler.draw_flag(0.15) * sampler.draw_log_uniform(0.02, 0.3)
        return intensity * torch.sigmoid(distance.minimum(-depth - 4) / self._edge_width)

    def _draw_phase(self, support: Tensor, intensity: Tensor) -> tuple[Tensor, Tensor]:
        """Return the background phase, and the signal fraction that remains after intravoxel dephasing."""
        sampler, uniform, log_uniform = self._sampler, self._sampler.draw_uniform, self._sampler.draw_log_uniform
        ramp = (uniform(-1, 1) * sampler.y + uniform(-1, 1) * sampler.x) * self._shape[0]
        phase = log_uniform(0.08, 2) * self._draw_field(uniform(30, 80)) + log_uniform(0.001, 0.12) * ramp
        phase = phase + log_uniform(0.003, 0.08) * self._draw_field(log_uniform(3, 14), 0.3)

        # Gradient echoes: the dipole field of air and of the tissues, which grows with each contrast's echo time.
        is_gradient_echo = sampler.draw_flag(0.45)
        cavities = torch.sigmoid(8 * (sampler.draw_field(uniform(8, 20)) - uniform(1.3, 3)))
        susceptibility = log_uniform(0.2, 8) * (1 - support * (1 - cavities)) + log_uniform(0.05, 1) * intensity
        frequency_y, frequency_x = sampler.frequency_y, sampler.frequency_x[: self._shape[1] + 1].abs()
        angle, squared = uniform(0, math.pi), frequency_y.square() + frequency_x.square()
        dipole = 1 / 3 - (frequency_y * angle.cos() + frequency_x * angle.sin()).square() / (squared + 1e-5)
        kernel = dipole * (-squared * (math.pi * log_uniform(1, 10)) ** 2).exp()
        field = torch.fft.irfft2(torch.fft.rfft2(susceptibility) * kernel, sampler.shape) * is_gradient_echo
        local = torch.sigmoid(3 * (sampler.draw_field(uniform(15, 40)) - uniform(0.8, 2.5)))
        field = field + is_gradient_echo * 3 * uniform() ** 2 * local * sampler.draw_field(log_uniform(7, 25), 0.1)
        field = field * self._draw_value(0.3, 1.7)
        slope = (field - field.roll(1, 2)).square() + (field - field.roll(1, 3)).square()
        independent = uniform(-1, 1, self._contrast_count) * (math.pi + self._decorrelation * (sampler.y + sampler.x))
        return phase + field + independent, (1 - 0.95 * cavities * is_gradient_echo) * (-uniform(0, 6) * slope).exp()
