"""Estimates that the slices of a single-coil scan share."""

from dataclasses import dataclass

from torch import Tensor

from zsdugp.backend.device import upload_tensor


@dataclass(frozen=True)
class PooledEstimates:
    """Means over slices, weighted by their signal. Tensors are (contrast, 1, 1, 1), on the CPU."""

    signal_power: Tensor  # of a typical slice, in noise variances
    values: dict[int | str, Tensor]  # the decay slope by axis, and the "confidence" in conjugate symmetry

    def select_contrasts(self, contrasts: list[int]) -> "PooledEstimates":
        return PooledEstimates(
            self.signal_power[contrasts], {key: each[contrasts] for key, each in self.values.items()}
        )

    def blend_estimate(self, key: int | str, estimate: Tensor, signal_power: Tensor) -> Tensor:
        """Return the mean of a slice's `estimate` and the pooled value `key`, weighted by their signal powers.

        A typical slice moves halfway, since its tissues differ from the others', and an empty one all the way.
        """
        pooled, pooled_power = (upload_tensor(each, estimate.device) for each in (self.values[key], self.signal_power))
        return estimate.lerp(pooled, pooled_power / (pooled_power + signal_power))
