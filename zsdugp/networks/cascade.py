"""The convolutional network of one cascade of the unrolled solve."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, relu

FEATURE_COUNT, CONDITION_COUNT = 16, 12
# Image sides must be multiples of this downsampling factor.
TOTAL_STRIDE = 8
# The architecture is empirical. Saved weights depend on these values and on the order of the layers.
_FINE_WIDTH, _COARSE_WIDTH, _COARSE_HIDDEN_WIDTH = 48, 64, 24
# The real and imaginary update, and the logarithms of their weights.
_OUTPUT_COUNT = 4
_STATE_DECAY = 0.7  # the weight of the previous cascade's state


class _Convolution(nn.Conv2d):
    def reset_parameters(self) -> None:
        """Skip the random initialisation, which is slow and would advance the caller's generator."""


class _Linear(nn.Linear):
    reset_parameters = _Convolution.reset_parameters


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, from `width` feature maps to `hidden_width` and back, with a skip connection."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.first = _Convolution(width, hidden_width, 3, padding=1)
        self.second = _Convolution(hidden_width, width, 3, padding=1)

    def forward(self, state: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`state` is (plane, width, y, x). `modulation` (plane, 2 * hidden width, 1, 1) holds a gain and a bias."""
        hidden = self.first(state)
        if modulation is not None:
            gain, bias = modulation.chunk(2, 1)
            hidden = torch.addcmul(bias, hidden, 1 + gain)
        return self.second(relu(hidden, inplace=True)).add_(state)


class Cascade(nn.Module):
    """A residual U-Net at 1/2, 1/4 and 1/8 resolution, whose hidden state is an input of the next cascade.

    `hidden_width` is that of its two blocks at 1/2 resolution, which take most of the time.
    """

    def __init__(self, hidden_width: int) -> None:
        super().__init__()
        self.stem = _Convolution(FEATURE_COUNT, _FINE_WIDTH, 2, stride=2)
        self.fine_blocks = nn.ModuleList(ResidualBlock(_FINE_WIDTH, hidden_width) for _ in range(2))
        self.middle_blocks = nn.ModuleList(ResidualBlock(_COARSE_WIDTH, _COARSE_HIDDEN_WIDTH) for _ in range(2))
        self.coarse_block = ResidualBlock(_COARSE_WIDTH, _COARSE_HIDDEN_WIDTH)
        self.fine_down = _Convolution(_FINE_WIDTH, _COARSE_WIDTH, 2, stride=2)
        self.middle_down = _Convolution(_COARSE_WIDTH, _COARSE_WIDTH, 2, stride=2)
        self.coarse_up = _Convolution(_COARSE_WIDTH, 4 * _COARSE_WIDTH, 1)
        self.middle_up = _Convolution(_COARSE_WIDTH, 4 * _FINE_WIDTH, 1)
        self.neighbour_mixing = _Convolution(_FINE_WIDTH, _FINE_WIDTH, 1, bias=False)
        self.embedding = _Linear(CONDITION_COUNT + _FINE_WIDTH, _COARSE_WIDTH)
        self.modulation = _Linear(_COARSE_WIDTH, 4 * hidden_width)
        self.head = _Convolution(_FINE_WIDTH, 4 * _OUTPUT_COUNT, 3, padding=1)

    def initialise_weights(self) -> None:
        """Draw random weights, under which the cascade leaves the prior's mean unchanged. `__init__` draws none."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.Conv2d.reset_parameters(layer)
            elif isinstance(layer, nn.Linear):
                nn.Linear.reset_parameters(layer)
        for parameter in (*self.head.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(parameter)

    def forward(
        self, features: Tensor, state: Tensor | None, condition: Tensor, pooling_weights: Tensor, neighbours: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the output (plane, 4, y, x) and the new state (plane, width, y / 2, x / 2).

        Args:
            features: (plane, FEATURE_COUNT, y, x).
            state: of the previous cascade, or None in the first.
            condition: (plane, CONDITION_COUNT), which describes the sampling.
            pooling_weights: (plane, 1, y / 2, x / 2), with a sum of 1 in each plane.
            neighbours: (plane, neighbour) indices of the planes that each plane shares features with.
        """
        fine = self.stem(features)
        if state is not None:
            fine = fine.add(state, alpha=_STATE_DECAY)
        pooled = (fine.abs() * pooling_weights.to(fine.dtype)).sum((2, 3))
        embedding = nn.functional.silu(self.embedding(torch.cat([condition, pooled], 1)))
        first_modulation, last_modulation = self.modulation(embedding)[..., None, None].chunk(2, 1)

        fine = self.fine_blocks[0](fine, first_modulation)
        if neighbours.shape[1]:
            shared = self.neighbour_mixing(fine).permute(0, 2, 3, 1)
            fine = fine + gather_planes(shared, neighbours).mean(1).permute(0, 3, 1, 2)
        middle = self.middle_blocks[0](relu(self.fine_down(fine), inplace=True))
        middle = middle + pixel_shuffle(self.coarse_up(self.coarse_block(self.middle_down(middle))), 2)
        fine = fine + pixel_shuffle(self.middle_up(self.middle_blocks[1](middle)), 2)
        fine = self.fine_blocks[1](fine, last_modulation)
        return pixel_shuffle(self.head(fine), 2).float(), fine


def gather_planes(planes: Tensor, indices: Tensor) -> Tensor:
    """Return (plane, neighbour, ...) from `planes` (plane, ...) and `indices` (plane, neighbour)."""
    # Each column is a permutation, so its gradient has no concurrent sums and is deterministic on a GPU.
    return torch.stack([planes.index_select(0, column) for column in indices.unbind(1)], 1)
