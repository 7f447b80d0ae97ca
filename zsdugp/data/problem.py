"""The input and output of a method: a prewhitened, coil-compressed batch of slices, and its images."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from zsdugp.data.pooled import PooledEstimates
from zsdugp.networks.prior import Prior
from zsdugp.operators.encoding import EncodingFactory, EncodingOperator, SenseOperator, get_background_weight
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import get_offsets, take_planes, to_image, to_kspace
from zsdugp.operators.sampling import Sampling
from zsdugp.operators.virtual_coils import build_compressed_encoding

_SAMPLE_FIELDS = ("kspace", "sample_weights", "noise_realisation", "is_outlier_candidate")


@dataclass(frozen=True)
class Problem:
    """An inverse problem for an image (slice, channel, z, y, x), with one channel for each contrast and map set.

    The noise has variance 1 in every sample, and the maps have norm 1 at every pixel. Only
    `methods.single_coil` builds maps of a lower norm, for columns with more noise.
    """

    kspace: Tensor  # (slice, contrast, coil, z, y, x), zero where not acquired
    mask: Tensor  # boolean (contrast, z, y, x), on the CPU
    maps: Tensor  # (slice, set, coil, z, y, x)
    background_mask: Tensor  # (slice, set, z, y, x): 0 in the object, rising to 1 where calibration found no signal
    sample_weights: Tensor | None = None  # (slice, contrast, z, y, x): each sample's gain, if it differs from `mask`
    noise_realisation: Tensor | None = None  # with the shape and noise statistics of `kspace`, and no signal
    is_outlier_candidate: Tensor | None = None  # boolean, like `sample_weights`: samples that may be spikes
    phase_contrasts: tuple[int, ...] = ()  # if all contrasts share a phase: those in which no signal is negative
    prior: Prior | None = None  # the network to start from, instead of the initial weights
    make_encoding: EncodingFactory = SenseOperator  # from `maps`, `mask` and `sample_weights`
    is_final: bool = True  # false if the caller fits the denoised solution to the data, and restores its noise, itself
    pooled: PooledEstimates | None = None  # over all slices of a single-coil scan
    band_count: int = 1  # of a multiband scan, whose simultaneous slices are concatenated along y
    compresses_coils: bool = False  # whether `encoding` omits virtual coils without signal, for many iterations

    @property
    def set_count(self) -> int:
        return self.maps.shape[1]

    @cached_property
    def sampling(self) -> Sampling:
        """The sampling pattern of each channel."""
        return Sampling(self.mask.repeat_interleave(self.set_count, 0), self.band_count)

    @cached_property
    def encoding(self) -> EncodingOperator:
        if self.compresses_coils and self.band_count == 1:
            energy = compute_power(self.kspace).flatten(2).sum(2).amax(1)
            return build_compressed_encoding(self.maps, self.mask, self.background_mask, energy)
        return self.make_encoding(self.maps, self.mask, self.sample_weights)

    @cached_property
    def zero_filled(self) -> Tensor:
        """The adjoint applied to the data (slice, channel, z, y, x)."""
        return self.encoding.adjoint(self.kspace)

    @cached_property
    def background_weight(self) -> Tensor:
        """The Tikhonov weight (slice, channel, z, y, x) that suppresses signal outside the object."""
        return get_background_weight(self.background_mask, len(self.mask))

    def select(self, slices: list[int], contrasts: list[int]) -> Problem:
        """Return the problem restricted to the indices `slices` and `contrasts`."""
        arrays = {name: getattr(self, name) for name in _SAMPLE_FIELDS}
        return replace(
            self,
            **{name: array[slices][:, contrasts] for name, array in arrays.items() if array is not None},
            mask=self.mask[contrasts],
            pooled=self.pooled and self.pooled.select_contrasts(contrasts),
            maps=self.maps[slices],
            background_mask=self.background_mask[slices],
        )

    def move_axes(self, source: tuple[int, ...], destination: tuple[int, ...]) -> Problem:
        """Return the scan with the spatial axes `source` moved to `destination`, as by `torch.movedim`."""
        if source == destination:
            return self
        arrays = {name: getattr(self, name) for name in (*_SAMPLE_FIELDS, "mask", "maps", "background_mask")}
        moved = {name: array.movedim(source, destination) for name, array in arrays.items() if array is not None}
        return replace(self, **{name: array.contiguous() for name, array in moved.items()})

    def select_planes(self, axis: int, planes: Tensor) -> Problem:
        """Return the scan with its FOV cropped to `planes` (slice or 1, plane) of a fully sampled `axis`."""
        size, count = self.mask.shape[axis], planes.shape[1]
        nearest = (get_offsets(count, planes.device) * size // count + size // 2).clamp(0, size - 1)
        return replace(
            self,
            kspace=to_kspace(take_planes(to_image(self.kspace, (axis,)), axis, planes), (axis,)),
            mask=self.mask.narrow(axis, 0, 1).repeat_interleave(count, axis),
            maps=take_planes(self.maps, axis, planes),
            background_mask=take_planes(self.background_mask, axis, planes),
            sample_weights=None if self.sample_weights is None else self.sample_weights.index_select(axis, nearest),
        )


@dataclass(frozen=True)
class Solution:
    """The result of a method, in the units of its `Problem`."""

    image: Tensor  # (slice, channel, z, y, x)
    tuning: dict[str, Tensor] = field(default_factory=dict)  # (slice, contrast): the parameters that the method set
    prior: Prior | None = None  # the network that solved the batch
    coil_residual: Tensor | None = None  # coil images (slice, contrast, coil, z, y, x) outside the span of the maps
