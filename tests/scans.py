"""A small simulated scan, and functions that write it in the conventions of each converter and reconstruct it."""

import ismrmrd
import numpy as np

import zsdugp
from gadget.mrd.builders import make_header
from gadget.pipeline import ScanRequest, reconstruct_scan
from tests.helpers import fft, ifft, make_acquisition, make_acquisitions, nrmse, rss, simulate_head_scan

SHAPE = (64, 56)
KSPACE = simulate_head_scan(SHAPE, 6, 200).kspace
GROUND_TRUTH = rss(simulate_head_scan(SHAPE, 6, 200).clean_kspace)
PARTIAL_FOURIER_LINES = range(20, 64)
CALIBRATION_ONLY = [ismrmrd.ACQ_IS_PARALLEL_CALIBRATION]
CALIBRATION_AND_IMAGING = [ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING]
NOISE, REVERSE = [ismrmrd.ACQ_IS_NOISE_MEASUREMENT], [ismrmrd.ACQ_IS_REVERSE]
SENSE, ZERO_FILL = zsdugp.Settings(method="sense"), zsdugp.Settings(method="zero-fill")
ADAPTIVE = zsdugp.Settings(method="adaptive", preset="fast")


def make_scan_header(
    matrix=SHAPE, fov=None, recon=None, recon_fov=None, centre=None, vendor="", mode="embedded", replace=()
):
    """Sizes are ([z,] y, x), with 1 mm voxels by default. `replace` holds pairs of old and new text."""
    matrix, fov, recon, recon_fov = (
        None if sizes is None else (1, *sizes)[-3:] for sizes in (matrix, fov, recon, recon_fov)
    )
    xml = make_header(matrix, fov or matrix, 63.5e6, recon=recon and (recon, recon_fov or recon)).decode()
    xml = xml.replace("<relativeRec", f"<systemVendor>{vendor}</systemVendor><relativeRec").replace("embedded", mode)
    if centre is not None:
        xml = xml.replace(f"<center>{matrix[1] // 2}</center>", f"<center>{centre}</center>", 1)
    for old, new in zip(replace[::2], replace[1::2], strict=True):
        assert old in xml
        xml = xml.replace(old, new)
    return xml.encode()


def run_pipeline(xml, acquisitions, settings, dtype=np.float32, **fields):
    """Return an iterator over the scan's ISMRMRD images. `fields` are those of `ScanRequest`."""
    return reconstruct_scan(ScanRequest.from_xml(xml, settings, dtype=dtype, **fields), acquisitions)


def reconstruct_images(xml, acquisitions, settings=ADAPTIVE, **arguments):
    """Return the complex pixels (image, z, y, x)."""
    return np.array([image.data[0] for image in run_pipeline(xml, acquisitions, settings, np.complex64, **arguments)])


def reconstruct_single_image(xml, acquisitions, settings=ZERO_FILL, **arguments):
    """Return the complex `ismrmrd.Image` of a scan with one slice or volume."""
    (image,) = run_pipeline(xml, acquisitions, settings, np.complex64, **arguments)
    return image


def reconstruct_magnitude(xml, acquisitions, **arguments):
    """Return the magnitude (y, x) of a single-slice scan."""
    ((pixels,),) = reconstruct_images(xml, acquisitions, **arguments)
    return abs(pixels)


def make_partial_fourier_scan(kspace=KSPACE, **fields):
    return make_acquisitions(kspace, PARTIAL_FOURIER_LINES, **fields)


def assert_images_close(pixels, expected=None, tolerance=0.02):
    """Assert an NRMSE below `tolerance`, by default against the image of the standard partial Fourier scan."""
    expected = reconstruct_magnitude(make_scan_header(), make_partial_fourier_scan()) if expected is None else expected
    assert pixels.shape == expected.shape
    assert nrmse(pixels, expected) < tolerance


def enlarge_fov(kspace, shape):
    """Return the `kspace` (coil, ...) of the same object, with its FOV zero-padded to `shape`."""
    sizes = zip(kspace.shape[1:], shape, strict=True)
    margins = [(new // 2 - old // 2, new - old - new // 2 + old // 2) for old, new in sizes]
    axes = tuple(range(1, kspace.ndim))
    return fft(np.pad(ifft(kspace, axes), [(0, 0), *margins]), axes)


def flip_about_origin(pixels):
    """Reverse every axis about the origin, which is at `n // 2`."""
    return np.roll(np.flip(pixels), [1 - size % 2 for size in pixels.shape], tuple(range(pixels.ndim)))


def make_volume_acquisitions(kspace, is_acquired=True, **fields):
    """Return one acquisition for each line of `kspace` (coil, z, y, x) in the mask `is_acquired` (z, y)."""
    indices = np.argwhere(np.broadcast_to(is_acquired, kspace.shape[1:3]))
    return [make_acquisition(kspace[:, z, y], y, kspace_encode_step_2=z, **fields) for z, y in indices]
