"""Removal of the Nyquist ghost and the frequency drift from the echo trains of one scan."""

from typing import NamedTuple

import numpy as np

from gadget.mrd.header import Header
from gadget.preprocessing.epi.navigators import NavigatorFit, fit_navigators, fit_readout_error, measure_drift
from gadget.preprocessing.epi.refinement import fit_residual_phase, remove_residual_phase
from gadget.preprocessing.epi.trains import EchoTrain
from zsdugp.errors import InputError

# A train with this many times the energy of the one that gave a slice's residual phase gives a better one.
_MIN_REFIT_ENERGY_RATIO = 2


class _SliceKey(NamedTuple):
    space: int
    slice: int
    coil_count: int
    is_reference: bool

    @classmethod
    def from_train(cls, train: EchoTrain) -> "_SliceKey":
        return cls(train.key.space, train.key.slice, train.key.shape[0], train.key.is_reference)


class _ResidualPhase(NamedTuple):
    coefficients: np.ndarray | None = None  # of forward minus reversed echoes; None if there was no ghost
    energy: float = 0  # of the train that it was fitted to


class GhostCorrector:
    """Keeps what the earlier trains of each slice have measured. Its size does not grow with the repetitions."""

    def __init__(self, header: Header, is_refined: bool) -> None:
        """With `is_refined`, the phase that the navigators leave is fitted to the image data of a scan of `header`."""
        self._header, self._is_refined = header, is_refined
        self._first_fits: dict[_SliceKey, NavigatorFit] = {}
        self._latest_fits: dict[_SliceKey, NavigatorFit] = {}
        self._readout_errors: dict[_SliceKey, np.ndarray | None] = {}  # of the first navigators
        self._residual_phases: dict[tuple[_SliceKey, int], _ResidualPhase] = {}  # by slice and contrast

    def add_navigators(self, train: EchoTrain, projections: np.ndarray) -> None:
        """Use the navigators `train`, with `projections` (echo, coil, x), for the later trains of their slice."""
        key = _SliceKey.from_train(train)
        fit = self._latest_fits[key] = fit_navigators(projections, train.polarities)
        if key not in self._first_fits:
            corrected = _remove_odd_even_phase(projections, train.polarities, fit)
            self._first_fits[key], self._readout_errors[key] = fit, fit_readout_error(corrected, train.polarities)

    def remove_drift(self, train: EchoTrain, samples: np.ndarray, sample_times: np.ndarray) -> np.ndarray:
        """Return the raw `samples` (echo, coil, sample) of `train` at the frequency of its slice's first navigators.

        `sample_times` (sample,) count from the middle of a readout, in echo spacings.
        """
        key = self._find_navigators(_SliceKey.from_train(train))
        if not (drift := measure_drift(self._latest_fits[key], self._first_fits[key])):
            return samples
        centre_echo = abs(train.lines - self._header.spaces[train.key.space].centre_line).argmin()
        times = np.add.outer(np.arange(len(samples)) - centre_echo, sample_times)
        return samples * np.exp(-1j * (drift * times).astype(np.float32))[:, None]

    def remove_ghost(self, train: EchoTrain, projections: np.ndarray) -> np.ndarray:
        """Return the `projections` (echo, coil, x) of `train` without the differences between the polarities."""
        key = self._find_navigators(_SliceKey.from_train(train))
        projections = _remove_odd_even_phase(projections, train.polarities, self._latest_fits[key])
        if (readout_error := self._readout_errors[key]) is not None:
            differences = (projections.reshape(-1, len(readout_error)) @ readout_error).reshape(projections.shape)
            projections -= differences * (train.polarities[:, None, None] / 2).astype(np.float32)
        return self._refine_projections(train, projections) if self._is_refined else projections

    def _find_navigators(self, key: _SliceKey) -> _SliceKey:
        """Return `key` if it has navigators. Otherwise a reference and an image use each other's."""
        for candidate in (key, key._replace(is_reference=not key.is_reference)):
            if candidate in self._latest_fits:
                return candidate
        raise InputError(
            f"slice {key.slice} of this EPI scan has no navigators before its echo train, so its Nyquist ghost cannot "
            "be corrected; keep the readouts without phase encoding, of both polarities, and flag them "
            "ACQ_IS_PHASECORR_DATA"
        )

    def _refine_projections(self, train: EchoTrain, projections: np.ndarray) -> np.ndarray:
        steps = set(np.diff(train.lines).tolist())
        if len(steps) != 1 or 0 in steps or not np.diff(train.polarities).all():
            return projections
        step, key = steps.pop(), (_SliceKey.from_train(train), train.key.contrast)
        order = slice(None, None, 1 if step > 0 else -1)
        projections, sign = projections[order], train.polarities[order][0]
        stored = self._residual_phases.get(key, _ResidualPhase())
        energy = np.square(abs(projections), dtype=float).sum()
        coefficients = None if stored.coefficients is None else sign * stored.coefficients
        # A series keeps the fit of its start, since a new one would add temporal noise. Diffusion gradients have their
        # own eddy currents, which the navigators precede.
        is_stronger = energy > _MIN_REFIT_ENERGY_RATIO * stored.energy
        weighting = self._header.diffusion.get_weighting(train.readouts[0])
        if is_stronger or (weighting and weighting.b_value):
            is_aliased = abs(step) > 1 or self._header.spaces[train.key.space].multiband_factor > 1
            coefficients = fit_residual_phase(projections, coefficients, is_aliased)
        if is_stronger:
            self._residual_phases[key] = _ResidualPhase(None if coefficients is None else sign * coefficients, energy)
        return (projections if coefficients is None else remove_residual_phase(projections, coefficients))[order]


def _remove_odd_even_phase(projections: np.ndarray, polarities: np.ndarray, fit: NavigatorFit) -> np.ndarray:
    return projections * np.exp(-0.5j * np.outer(polarities, fit.odd_even_phase).astype(np.float32))[:, None]
