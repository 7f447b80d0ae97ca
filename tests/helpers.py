"""Simulated data, metrics, and a Fourier transform that shares no code with the product."""

from dataclasses import replace
from functools import cache

import h5py
import ismrmrd
import numpy as np
from scipy import ndimage

import zsdugp
from zsdugp.config.presets import SCHEDULES
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.qalas import simulate_qalas_plane
from zsdugp.simulation.scanner import simulate_scan


def fft(image, axes=(-2, -1)):
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(image, axes), axes=axes, norm="ortho"), axes)


def ifft(kspace, axes=(-2, -1)):
    return np.fft.fftshift(np.fft.ifftn(np.fft.ifftshift(kspace, axes), axes=axes, norm="ortho"), axes)


def rss(kspace):
    return np.linalg.norm(ifft(kspace), axis=-3)


def nrmse(image, truth):
    """Return the NRMSE where `truth` exceeds a tenth of its maximum."""
    is_object = abs(truth) > 0.1 * abs(truth).max()
    return np.linalg.norm((image - truth)[is_object]) / np.linalg.norm(truth[is_object])


def make_random_complex(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


@cache
def simulate_head_scan(shape=(96, 80), coil_count=8, snr=60, seed=0):
    return simulate_scan(shape, coil_count, snr, seed)


def solve_slice(kspace, method="zsdugp", preset="fast", seed=0, device="cpu", **arguments):
    """Return the image (y, x) of one slice of `kspace` (coil, y, x)."""
    settings = zsdugp.Settings(method=method, preset=preset, seed=seed, device=device)
    return zsdugp.reconstruct(kspace[None, :, None], settings=settings, **arguments).image[0, 0]


def disable_fit(monkeypatch):
    """Make the preset `balanced` skip the zero-shot fit, and change nothing else."""
    monkeypatch.setitem(SCHEDULES, "balanced", replace(SCHEDULES["balanced"], fit_step_count=0))


def make_header_xml(encoded, recon=None, fov=None, recon_fov=None, centre=None, mode=None, vendor=None, extra=""):
    """Sizes are (y, x). Pixels are 1 mm unless a field of view is given."""

    def make_space_xml(name, matrix, size):
        size = size or matrix
        return (
            f"<{name}><matrixSize><x>{matrix[1]}</x><y>{matrix[0]}</y><z>1</z></matrixSize>"
            f"<fieldOfView_mm><x>{size[1]}</x><y>{size[0]}</y><z>5</z></fieldOfView_mm></{name}>"
        )

    limits = f"<kspace_encoding_step_1><center>{centre}</center></kspace_encoding_step_1>" if centre else ""
    parallel = f"<parallelImaging><calibrationMode>{mode}</calibrationMode></parallelImaging>" if mode else ""
    return (
        '<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">'
        "<subjectInformation><patientName>Private^Name</patientName></subjectInformation>"
        f"<acquisitionSystemInformation><systemVendor>{vendor or ''}</systemVendor></acquisitionSystemInformation>"
        f"<encoding>{make_space_xml('encodedSpace', encoded, fov)}"
        f"{make_space_xml('reconSpace', recon or encoded, recon_fov or (None if recon else fov))}"
        f"<encodingLimits>{limits}</encodingLimits>{parallel}{extra}</encoding></ismrmrdHeader>"
    ).encode()


def make_acquisition(samples, line=0, flags=(), **fields):
    """`fields` are those of the acquisition's header or of its counters."""
    acquisition = ismrmrd.Acquisition.from_array(np.array(samples, np.complex64, order="C"))
    directions = {"read_dir": (1, 0, 0), "phase_dir": (0, 1, 0), "slice_dir": (0, 0, 1)}
    defaults = {"center_sample": samples.shape[1] // 2, "kspace_encode_step_1": int(line), **directions}
    for name, value in (defaults | fields).items():
        setattr(acquisition.idx if hasattr(acquisition.idx, name) else acquisition, name, value)
    for flag in flags:
        acquisition.set_flag(flag)
    return acquisition


def make_acquisitions(kspace, lines=None, **fields):
    """Return one acquisition for each of the `lines` of (coil, y, x)."""
    lines = range(kspace.shape[1]) if lines is None else lines
    return [make_acquisition(kspace[:, line], line, **fields) for line in lines]


def read_pixels(path):
    """Return the first series (image, y, x) of an ISMRMRD file."""
    with h5py.File(path) as file:
        data = file["dataset/image_0/data"][:, 0, 0]
    return data["real"] + 1j * data["imag"] if data.dtype.names else data


VOLUME_AXES = (-3, -2, -1)


@cache
def simulate_volume_kspace(shape=(12, 40, 36), seed=0):
    """Return the k-space (z, y, x) of an asymmetric textured ellipsoid with a smooth phase and a peak of about 1."""
    fine = [2 * size for size in shape]
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in fine), indexing="ij")
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=fine), [size / 20 for size in fine])
    is_object = (z / 0.8) ** 2 + ((y - 0.05) / 0.8) ** 2 + (x / 0.7) ** 2 < 1
    image = is_object * np.where(field > 0, 1, 0.5) * np.exp(1j * (0.8 * z + x * y))
    band = tuple(slice(size - size // 2, 2 * size - size // 2) for size in shape)
    return (fft(image, VOLUME_AXES)[band] / 8**0.5).astype(np.complex64)


def add_noise(kspace, std, seed=0):
    return (kspace + std / 2**0.5 * make_random_complex(*kspace.shape, seed=seed)).astype(np.complex64)


@cache
def simulate_qalas_scan(shape=(48, 40), coil_count=8):
    return simulate_qalas_plane(shape, coil_count, snr=80)


def simulate_coil_volume(plane_count=8, shape=(40, 36), coil_count=4):
    """Return k-space (1, coil, z, y, x) of different heads along z, at 2x and 6/8 along y."""
    planes = np.stack([simulate_head_scan(shape, coil_count, seed=seed).kspace for seed in range(plane_count)], 1)
    lines = Pattern(2, 6 / 8, n_calibration_lines=16).embedded_lines(shape[0])[:, None]
    return (fft(planes, (1,)) * lines)[None].astype(np.complex64)
