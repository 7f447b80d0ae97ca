"""The echo shift and the signal decay of a diffusion shot, both of which violate conjugate symmetry."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor
from zsdugp.data.kspace import KSpace
from zsdugp.methods.single_coil.decay import compute_envelope, estimate_decay_slopes
from zsdugp.methods.single_coil.echo import Echo
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import GRID, PLANE, crop_or_pad, get_offsets, mirror_grid, to_image, to_kspace
from zsdugp.operators.multiband import concatenate_bands, split_bands
from zsdugp.operators.sampling import Sampling


@dataclass(frozen=True)
class EchoTrainConstants:
    """Empirical values."""

    min_shift: float = 0.07  # of the matrix, for recentring; the network estimates a smaller one as phase
    min_symmetric_radius: int = 2  # samples; an echo nearer the edge of the acquired region cannot be located
    min_echo_power: float = 100  # noise variances; nor can a weaker one
    pooled_shot_count: int = 15  # the median decay of this many shots corrects the T2 weighting
    max_ignored_shift: int = 1  # lines; rounding alone moves an echo this far


CONSTANTS = EchoTrainConstants()


@dataclass(frozen=True)
class EchoTrain:
    """Of one slice or multiband group, on the CPU."""

    shifts: Tensor  # (contrast, 2): of the echo along y and x, in samples
    envelope: Tensor  # (1, contrast, 1, y, x): the relative signal of each sample, which is 1 at the echo
    echo_lines: Tensor  # (contrast, band): the offset of the echo along y, or NaN if it is not located
    decay_rates: Tensor  # (contrast, band): the fall of the log signal from one line to the next, or NaN

    @classmethod
    def from_image(cls, image: Tensor, kspace: KSpace) -> EchoTrain:
        """Fit to the SENSE `image` (1, contrast, 1, band * y, x) of `kspace`, in units of the noise."""
        bands = split_bands(image, len(kspace.caipi_shifts) or 1)
        sampling = Sampling(crop_or_pad(kspace.mask[0], bands.shape[-3:]))
        covered = upload_tensor(sampling.covered, image.device).expand(bands.shape).float()
        samples = to_kspace(bands) * covered
        echo = Echo.from_kspace(samples, sampling, is_shared=False)
        symmetric_band = echo.centre_kspace(samples) * mirror_grid(echo.centre_kspace(covered))
        noise_variance = image.real.new_full((len(bands), 1, 1, 1, 1), sampling.central_acceleration)
        slopes = estimate_decay_slopes(symmetric_band, echo, noise_variance, [-2])
        is_located = torch.minimum(*echo.symmetric_radii.values()) >= CONSTANTS.min_symmetric_radius
        is_located &= compute_power(samples).amax(GRID, keepdim=True) > CONSTANTS.min_echo_power * noise_variance
        grid = samples.new_empty(*bands.shape[:2], *kspace.shape[-3:])
        envelope = compute_envelope(slopes, echo, grid) ** (bands.shape[-2] / grid.shape[-2])
        envelope = torch.where(is_located, envelope, 1).mean(0, keepdim=True).cpu()

        shifts = torch.stack([(echo.shifts[axis] * is_located)[0].flatten() for axis in PLANE], 1).cpu()
        is_distant = shifts.abs() > CONSTANTS.min_shift * torch.tensor(bands.shape[-2:])
        # Simultaneous slices each have their own echo, so no shift centres all of them.
        shifts = shifts * is_distant * (len(bands) == 1)
        arrays = echo.shifts[-2], slopes[-2] * (-2 / bands.shape[-2])
        return cls(shifts, envelope, *(torch.where(is_located, each, torch.nan).flatten(1).T.cpu() for each in arrays))

    def remove_decay(self, samples: Tensor) -> Tensor:
        """Return `samples` (1, contrast, coil, 1, y, x) divided by the envelope."""
        return samples / self.envelope[:, :, None]

    def apply_decay(self, image: Tensor, band_count: int) -> Tensor:
        """Return `image` (1, channel, 1, `band_count` * y, x) as a fully sampled echo train would show it."""
        kspace = to_kspace(split_bands(image, band_count)).unflatten(1, (len(self.shifts), -1))
        envelope = upload_tensor(crop_or_pad(self.envelope, kspace.shape[-3:]), image.device)
        return concatenate_bands(to_image(kspace * envelope[:, :, None]).flatten(1, 2), band_count)

    def correct_kspace(self, kspace: KSpace) -> KSpace:
        """Return the one slice `kspace` without the decay, and with its echoes at the centre."""
        samples, mask = self.remove_decay(kspace.samples), kspace.mask.clone()
        for contrast, axis in product(range(len(self.shifts)), PLANE):
            shift, size = int(self.shifts[contrast, axis]), mask.shape[axis]
            rolled = mask[:, contrast].roll(-shift, axis)
            if not torch.equal(rolled, mask[:, contrast]):  # wrapped lines would lie on the wrong side of the echo
                rolled.narrow(axis, size - shift if shift > 0 else 0, abs(shift)).fill_(False)
            samples[:, contrast], mask[:, contrast] = samples[:, contrast].roll(-shift, axis), rolled
        return replace(kspace, samples=samples, mask=mask)

    def make_phase_ramp(self, shape: torch.Size) -> Tensor:
        """Return the factor that moves the echoes of a corrected image of `shape` (1, channel, 1, y, x) back."""
        shifts = self.shifts.repeat_interleave(shape[1] // len(self.shifts), 0)[:, None, None, None]
        y, x = (get_offsets(size) / size for size in shape[-2:])
        return torch.exp(2j * math.pi * (shifts[..., 0] * y[:, None] + shifts[..., 1] * x))


@dataclass(frozen=True)
class EchoHistory:
    """The echoes of a slice's earlier shots. A shifted echo has another echo time, which would bias the ADC."""

    first_lines: Tensor  # `EchoTrain.echo_lines` of the first shot
    decay_rates: tuple[Tensor, ...] = ()  # of the latest shots

    def append_train(self, train: EchoTrain) -> EchoHistory:
        return replace(self, decay_rates=(*self.decay_rates, train.decay_rates)[-CONSTANTS.pooled_shot_count :])

    def compute_gain(self, train: EchoTrain) -> Tensor:
        """Return the factor (contrast, band, 1, 1) that gives the shot `train` the T2 weighting of the first."""
        rates, delay = torch.stack(self.decay_rates).nanquantile(0.5, 0), train.echo_lines - self.first_lines
        return torch.where(delay.abs() > CONSTANTS.max_ignored_shift, torch.exp(rates * delay), 1)[..., None, None]
