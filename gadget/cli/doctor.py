"""`zsdugp doctor`: check the installation."""

import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

import zsdugp
from gadget.cli.store import AeTitle, Pacs
from gadget.config import ScanSettings
from gadget.sinks.pacs import DEFAULT_CALLING_TITLE, PacsClient
from zsdugp.errors import ZsdugpError

# A status and its explanation. A check that fails raises instead.
_Finding = tuple[Literal["ok", "skipped", "warning"], str]

# The distribution of each module that some command imports.
_LIBRARIES = {
    **{name: name for name in ("torch", "numpy", "scipy", "h5py", "ismrmrd", "gadgetron", "pydicom", "nibabel")},
    **{
        "matplotlib": "matplotlib",
        "PIL": "pillow",
        "skimage": "scikit-image",
        "prometheus_client": "prometheus-client",
    },
}
_EXTRA_MODULES = {"siemens": "twixtools", "pacs": "pynetdicom", "cluster": "distributed", "mrd2": "mrd"}
_CHAIN_NAMES = "zsdugp_parallel.xml", "zsdugp_multi_contrast.xml", "zsdugp_low_field.xml", "zsdugp_connect.xml"
# Gadgetron's interpreter prints the release that it would run.
_GADGET_PROBE = "import gadgetron, gadget, zsdugp; print(zsdugp.__version__)"
_PROBE_TIMEOUT_S = 60
_PHANTOM_SHAPE, _PHANTOM_COIL_COUNT = (64, 64), 8
# The phantom's magnitude NRMSE is 0.06 with the default method, 0.11 with SENSE and 0.21 with zero filling.
_MAX_PHANTOM_NRMSE = 0.1


def doctor(
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N, for the phantom.")] = "auto",
    pacs: Pacs = None,
    ae_title: AeTitle = DEFAULT_CALLING_TITLE,
) -> None:
    """Check the libraries, the GPU, Gadgetron's paths and a PACS, and reconstruct a small phantom."""
    checks: dict[str, Callable[[], _Finding]] = {
        "zsdugp": _describe_installation,
        "Libraries": _check_libraries,
        "Extras": _list_extras,
        "GPU": _check_gpu,
        "Gadgetron": _check_gadgetron,
        "PACS": partial(_check_pacs, None if pacs is None else PacsClient(pacs, ae_title)),
        "Phantom": partial(_check_phantom, ScanSettings(device=device)),
    }
    failed_names = []
    for name, run_check in checks.items():
        try:
            finding: tuple[str, str] = run_check()
        except Exception as error:
            finding = "FAILED", str(error) if isinstance(error, ZsdugpError) else f"{type(error).__name__}: {error}"
            failed_names.append(name)
        typer.echo(f"{name:11}{finding[0]:9}{finding[1]}")
    if failed_names:
        raise ZsdugpError(f"these checks failed: {', '.join(failed_names)}")


def _describe_installation() -> _Finding:
    directory = Path(zsdugp.__file__).parent
    return "ok", f"{zsdugp.__version__} in {directory}; Python {platform.python_version()} at {sys.executable}"


def _check_libraries() -> _Finding:
    for module, distribution in _LIBRARIES.items():
        try:
            import_module(module)
        except Exception as error:
            raise ZsdugpError(f"cannot import {module} ({error}); reinstall {distribution}") from None
    return "ok", ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES.values())


def _list_extras() -> _Finding:
    states = {extra: "installed" if find_spec(module) else "not installed" for extra, module in _EXTRA_MODULES.items()}
    return "ok", ", ".join(f"{extra} {state}" for extra, state in states.items())


def _check_gpu() -> _Finding:
    import torch

    if torch.cuda.is_available():
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        names = ", ".join(f"{device.name} ({device.total_memory / 1e9:.0f} GB)" for device in devices)
        return "ok", f"{names}; CUDA {torch.version.cuda}"
    if shutil.which("nvidia-smi") is None:
        return "skipped", f"no NVIDIA driver; torch uses {torch.get_num_threads()} CPU threads"
    if torch.version.cuda is None:
        return "warning", "an NVIDIA driver is installed, but torch is a CPU build; install a CUDA build"
    return "warning", f"torch (CUDA {torch.version.cuda}) sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _check_gadgetron() -> _Finding:
    executable = shutil.which("gadgetron")
    if not (home := os.environ.get("GADGETRON_HOME") or (executable and Path(executable).resolve().parents[1])):
        return "skipped", "no gadgetron on PATH, and no GADGETRON_HOME; `zsdugp serve` needs neither"
    directory = Path(home, "share/gadgetron/config")
    if missing_names := [name for name in _CHAIN_NAMES if not (directory / name).is_file()]:
        raise ZsdugpError(f"{directory} lacks {', '.join(missing_names)}; copy config_xml/*.xml there")
    if (python := shutil.which("python") or shutil.which("python3")) is None:
        raise ZsdugpError("neither python nor python3 is on PATH; add the environment of zsdugp to Gadgetron's PATH")
    # In `directory`, so that a checkout in the working directory does not pass for an installation.
    probe = subprocess.run(
        [python, "-c", _GADGET_PROBE], capture_output=True, text=True, cwd=directory, timeout=_PROBE_TIMEOUT_S
    )
    if (version := probe.stdout.strip()) != zsdugp.__version__:
        state = "cannot import the gadget" if probe.returncode else f"has zsdugp {version}"
        raise ZsdugpError(f"Gadgetron would run {python}, which {state}; run `pip install .` with that Python")
    return "ok", f"the chains are in {directory}, and {python} imports the gadget"


def _check_pacs(client: PacsClient | None) -> _Finding:
    if client is None:
        return "skipped", "give --pacs to test one"
    client.send_echo()
    return "ok", f"{client.address} answers a C-ECHO from {client.calling_title}"


def _check_phantom(settings: ScanSettings) -> _Finding:
    import numpy as np
    import torch

    from gadget.pipeline import ScanRequest, reconstruct_scan
    from gadget.sources.simulated import simulate_acquisitions, simulate_header
    from zsdugp.operators.fourier import PLANE, to_image
    from zsdugp.simulation.patterns import Pattern
    from zsdugp.simulation.scanner import simulate_scan

    scan, pattern = simulate_scan(_PHANTOM_SHAPE, _PHANTOM_COIL_COUNT), Pattern(3, 6 / 8, n_calibration_lines=16)
    request, start_time = ScanRequest.from_xml(simulate_header(_PHANTOM_SHAPE, pattern), settings), time.perf_counter()
    (image,) = reconstruct_scan(request, simulate_acquisitions(scan.kspace[None], scan.noise, pattern))
    expected = np.linalg.norm(to_image(torch.from_numpy(scan.clean_kspace), PLANE).numpy(), axis=0)
    nrmse = np.linalg.norm(image.data[0, 0] - expected) / np.linalg.norm(expected)
    method, elapsed_s = image.meta["zsdugp_method"], time.perf_counter() - start_time
    text = f"{method} on {request.executor.local_device} in {elapsed_s:.1f} s, NRMSE {nrmse:.3f}"
    if not nrmse < _MAX_PHANTOM_NRMSE or method != settings.method:
        raise ZsdugpError(
            f"{text}; expected {settings.method} below {_MAX_PHANTOM_NRMSE}, so reinstall zsdugp and torch"
        )
    return "ok", text
