"""The `.mat` files of the MaRGE console. `gadget.sources.marge` describes its axes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import make_header, make_noise_readout, make_readout
from gadget.mrd.protocol import Message, MessageId
from gadget.sources.marge import make_direction_fields, parse_axes
from zsdugp.config.limits import check_size
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError

# The current name, then that of the console's early versions.
_KSPACE_KEYS = ("kSpace3D", "rawdata")
_AVERAGE_KEYS = ("data_full", "dataFull")
# RareDoubleImage: its `kSpace3D` is the transform of a mean of magnitudes, and these hold the measurements.
_ECHO_SUFFIXES = ("_odd_echoes", "_even_echoes")
_ECHO_KEYS = tuple(name + suffix for name in ("kSpace3D", "data_full") for suffix in _ECHO_SUFFIXES)
_PARAMETER_KEYS = (
    "nPoints",
    "fov",
    "dfov",
    "axesOrientation",
    "parFourierFraction",
    "k_fill",
    "data_noise",
    "larmorFreq",
    "rd_direction",
    "acqTime",
)
VARIABLE_NAMES = (*_KSPACE_KEYS, *_AVERAGE_KEYS, *_ECHO_KEYS, *_PARAMETER_KEYS)
SIGNATURE_NAMES = (*_KSPACE_KEYS, *_ECHO_KEYS, "nPoints")  # any of them identifies a file as MaRGE's


def convert_variables(fields: Mapping[str, np.ndarray]) -> Iterator[Message | Acquisition]:
    """Yield the header, the noise readouts and the k-space lines of a file's `VARIABLE_NAMES`."""
    suffixes = [suffix for suffix in _ECHO_SUFFIXES if f"kSpace3D{suffix}" in fields] or [""]
    kspaces = {suffix: _get_kspace(fields, suffix) for suffix in suffixes}  # (z, y, x)
    shape = kspaces[suffixes[0]].shape
    if any(kspace.shape != shape for kspace in kspaces.values()):
        raise InputError("the k-spaces of its odd and even echoes differ in shape; save the scan from MaRGE again")
    axes = parse_axes(_get_numbers(fields, "axesOrientation", [0, 1, 2]))
    fov_mm = 10 * _get_numbers(fields, "fov", [0, 0, 0])[axes[::-1]]
    is_readout_reversed = _get_numbers(fields, "rd_direction", [1])[0] < 0
    position_mm = tuple(_get_numbers(fields, "dfov", [0, 0, 0]))
    dwell_us = 1000 * _get_numbers(fields, "acqTime", [0])[0] / shape[2]
    geometry = {"position": position_mm, "sample_time_us": dwell_us, **make_direction_fields(axes, is_readout_reversed)}
    yield Message(MessageId.HEADER, make_header(shape, fov_mm, 1e6 * _get_numbers(fields, "larmorFreq", [0])[0]))

    noise = fields.get("data_noise", np.zeros(0))
    for samples in noise if np.iscomplexobj(noise) and noise.ndim == 2 and noise.shape[1] < 2**16 else []:
        yield make_noise_readout(samples[None])
    measured = {suffix: _crop_to_measured_partitions(fields, kspace) for suffix, kspace in kspaces.items()}
    averages = (_get_averages(fields, kspace, suffix) for suffix, kspace in measured.items())
    for average, average_kspace in enumerate(chain.from_iterable(averages)):
        for partition, line in np.ndindex(average_kspace.shape[:2]):
            readout = make_readout(average_kspace[None, partition, line], **geometry)
            counters = readout.idx
            counters.average, counters.kspace_encode_step_2, counters.kspace_encode_step_1 = average, partition, line
            yield readout


def _get_kspace(fields: Mapping[str, np.ndarray], suffix: str) -> np.ndarray:
    name = next((name + suffix for name in _KSPACE_KEYS if name + suffix in fields), None)
    if name is None:
        raise InputError("it holds no kSpace3D; give the .mat file of a Cartesian MaRGE scan, saved after its analysis")
    kspace = fields[name]
    if not (np.iscomplexobj(kspace) and kspace.ndim in (2, 3)):
        raise InputError(f"its {name} is not one complex array (slice, phase, read); save each k-space in that layout")
    kspace = np.array(kspace, ndmin=3)
    stated_shape = _get_numbers(fields, "nPoints", kspace.shape[::-1])
    if tuple(stated_shape[::-1]) != kspace.shape:
        raise InputError(
            f"its {name} has shape {kspace.shape}, which is not nPoints in the order (slice, phase, read); "
            "correct one of them"
        )
    check_size(1, 1, kspace.shape)
    return kspace


def _get_numbers(fields: Mapping[str, np.ndarray], name: str, default: Sequence[float]) -> np.ndarray:
    values = np.ravel(fields.get(name, default))
    if values.dtype.kind not in "iuf" or len(values) != len(default) or not np.isfinite(values).all():
        raise InputError(f"its {name} is not {len(default)} real numbers; save the scan from MaRGE again")
    return values.astype(float)


def _crop_to_measured_partitions(fields: Mapping[str, np.ndarray], kspace: np.ndarray) -> np.ndarray:
    """Return `kspace` (z, y, x) without the partitions that the console left empty or filled by POCS."""
    (fraction,) = _get_numbers(fields, "parFourierFraction", [1])
    if len(kspace) == 1 or not 0.5 < fraction < 1:
        return kspace
    # Whether `k_fill` names POCS or not, partitions beyond the fraction were never measured.
    if kspace[round(len(kspace) * fraction) :].any() or "POCS" in str(fields.get("k_fill")):
        return kspace[: Settings(acquired_fraction=fraction).get_filled_lines(len(kspace)).start]
    return kspace[: round(len(kspace) * fraction)]


def _get_averages(fields: Mapping[str, np.ndarray], kspace: np.ndarray, suffix: str) -> np.ndarray:
    """Return (average, z, y, x): the individual averages if their mean is `kspace`, otherwise `kspace` alone."""
    for name in _AVERAGE_KEYS:
        averages = fields.get(name + suffix, np.zeros(0))
        if np.iscomplexobj(averages) and averages.ndim == 4 and len(averages) > 1:
            averages = averages[:, : len(kspace)]
            mean = averages.mean(0)
            if mean.shape == kspace.shape and np.allclose(abs(mean), abs(kspace), rtol=1e-3, atol=0):
                # Only the mean has been shifted to the chosen field of view.
                return averages * np.exp(1j * np.angle(kspace * mean.conj()))
    return kspace[None]
