"""`zsdugp demo`: simulate, reconstruct and evaluate a scan."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gadget.cli.console import show_progress
from gadget.cli.jobs import Job
from gadget.cli.options import HIDDEN_IN_COMPARISONS, OutputDirectory, Quiet, add_settings_options
from gadget.cli.report import (
    COMPARISON_FILE_NAMES,
    DIFFUSION_FILE_NAMES,
    FAST_METHODS,
    QALAS_FILE_NAMES,
    check_report_directory,
    report_comparison,
    report_diffusion,
    report_qalas,
)
from gadget.sinks.atomic import write_atomically
from zsdugp.backend.context import Progress, SolveContext
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError, OutputError, SettingsError

_SHAPE = (224, 192)
_COIL_COUNT = 8
_LOW_FIELD_SHAPE = (144, 128)
_DIFFUSION_SHAPE, _DIRECTION_COUNT, _DIFFUSION_SNR = (96, 96), 20, 15
_STEPS_FILE_NAME = "steps.png"


@add_settings_options(*HIDDEN_IN_COMPARISONS)
def demo(
    settings: Settings,
    output: OutputDirectory = Path("zsdugp-demo"),
    low_field: Annotated[
        bool, typer.Option("--low-field", help="One noisy coil, with EMI cancellation and B0 correction.")
    ] = False,
    qalas: Annotated[bool, typer.Option("--qalas", help="T1 and T2 maps from five contrasts at 16.3x.")] = False,
    diffusion: Annotated[
        bool, typer.Option("--diffusion", help="ADC and FA maps from raw EPI with the phase of motion.")
    ] = False,
    quiet: Quiet = False,
) -> None:
    """Simulate a scan of a head, reconstruct it, and compare the methods."""
    flags = [
        name for name, is_set in (("--qalas", qalas), ("--low-field", low_field), ("--diffusion", diffusion)) if is_set
    ]
    if len(flags) > 1:
        raise SettingsError(f"{' and '.join(flags)} are mutually exclusive; give one of them")
    if qalas:
        check_report_directory(output, QALAS_FILE_NAMES)
        _run_qalas_demo(settings, output, quiet)
    elif diffusion:
        check_report_directory(output, DIFFUSION_FILE_NAMES)
        _run_diffusion_demo(settings, output, quiet)
    else:
        check_report_directory(output, [*COMPARISON_FILE_NAMES, *[_STEPS_FILE_NAME] * low_field])
        _run_comparison_demo(settings, output, low_field, quiet)


def _check_demo_paths(scan_path: Path, images_path: Path) -> None:
    from gadget.mrd.builders import is_generated_header
    from gadget.sinks.checks import check_output
    from gadget.sources.hdf5_files import open_hdf5

    check_output(images_path, [])
    if not os.path.lexists(scan_path):
        return
    # The stored header is tested, since reading a MaRGE export would generate one too.
    with suppress(InputError), open_hdf5(scan_path) as file:
        if is_generated_header(file["dataset/xml"][0]):
            return
    raise OutputError(f"{scan_path} exists and is not from an earlier demo; change --output")


def _run_qalas_demo(settings: Settings, output_directory: Path, quiet: bool) -> None:
    """Use the paper's ky-kz plane, stored as a 2D slice whose skipped samples are zero."""
    from gadget.sinks.hdf5 import write_scan
    from gadget.sources.simulated import simulate_qalas_acquisitions, simulate_qalas_header
    from zsdugp.simulation.qalas import ACCELERATION, COIL_COUNT, SHAPE, VOXEL_MM, paper_masks, simulate_qalas_plane

    plane, masks = simulate_qalas_plane(), paper_masks()
    scan_path, images_path = output_directory / "simulated_qalas.h5", output_directory / "simulated_qalas_images.h5"
    _check_demo_paths(scan_path, images_path)
    with write_atomically(scan_path) as temporary_path:
        lines = (plane.kspace * masks[:, None]).swapaxes(1, 2)[masks.any(2)]
        acquisitions = simulate_qalas_acquisitions(lines, masks[:, None].max(3), plane.noise)
        write_scan(temporary_path, simulate_qalas_header((1, *SHAPE), VOXEL_MM), acquisitions)
    images: list[Any] = []
    settings = settings.replace(matrix="auto", qalas="auto")
    job = Job(scan_path, images_path, settings, quiet=quiet, replaces_other_scans=True, on_image=images.append)
    job.reconstruct_scan()
    report_qalas(plane, masks, images, output_directory, quiet)
    if not quiet:
        figures = " and ".join(str(output_directory / name) for name in QALAS_FILE_NAMES[1:])
        subject = f"A simulated QALAS plane, {COIL_COUNT} coils and {ACCELERATION}x"
        _print_demo_summary(subject, figures, scan_path, images_path)


def _run_diffusion_demo(settings: Settings, output_directory: Path, quiet: bool) -> None:
    import numpy as np

    from gadget.pipeline.scan import reconstruct_magnitudes
    from gadget.sinks.hdf5 import write_scan
    from gadget.sources.simulated_epi import EpiProtocol
    from gadget.sources.simulated_series import simulate_series_scan
    from zsdugp.simulation.series import make_diffusion_table, simulate_diffusion

    scan_path, images_path = output_directory / "simulated_diffusion.h5", output_directory / "simulated_dwi.nii.gz"
    _check_demo_paths(scan_path, images_path)
    table = make_diffusion_table(_DIRECTION_COUNT)
    series = simulate_diffusion(_DIFFUSION_SHAPE, _COIL_COUNT, *table)
    protocol = EpiProtocol(noise_std=series.get_noise_std(_DIFFUSION_SNR))
    header_xml, stream = simulate_series_scan(series.kspace, protocol, table)
    acquisitions = list(stream)
    with write_atomically(scan_path) as temporary_path:
        write_scan(temporary_path, header_xml, acquisitions)
    images: list[Any] = []
    settings = settings.replace(matrix="auto")
    job = Job(scan_path, images_path, settings, quiet=quiet, replaces_other_scans=True, on_image=images.append)
    job.reconstruct_scan()
    volumes = {
        "pocs": reconstruct_magnitudes(header_xml, acquisitions, method="pocs", device=settings.device),
        settings.method: np.stack([image.data[0, 0] for image in images[: len(series.truth)]]),
    }
    report_diffusion(series, table, volumes, output_directory, quiet)
    if not quiet:
        subject = f"A simulated diffusion scan, {_DIRECTION_COUNT} directions at 6/8 and an SNR of {_DIFFUSION_SNR}"
        _print_demo_summary(subject, str(output_directory / DIFFUSION_FILE_NAMES[1]), scan_path, images_path)


def _run_comparison_demo(settings: Settings, output_directory: Path, low_field: bool, quiet: bool) -> None:
    from gadget.sinks.hdf5 import write_scan
    from gadget.sources.simulated import simulate_acquisitions, simulate_header
    from zsdugp.evaluation.comparison import compare_methods
    from zsdugp.simulation.patterns import Pattern
    from zsdugp.simulation.scanner import simulate_low_field_scan, simulate_scan

    pattern = Pattern(acceleration=1 if low_field else 3, fraction=5 / 8)
    scan = simulate_low_field_scan(_LOW_FIELD_SHAPE) if low_field else simulate_scan(_SHAPE, _COIL_COUNT)
    scan_path, images_path = output_directory / "simulated_scan.h5", output_directory / "simulated_images.h5"
    _check_demo_paths(scan_path, images_path)
    with write_atomically(scan_path) as temporary_path:
        acquisitions = simulate_acquisitions(scan.kspace[None], scan.noise, pattern)
        write_scan(temporary_path, simulate_header(scan.kspace.shape[1:], pattern), acquisitions)
    Job(scan_path, images_path, settings, quiet=quiet, replaces_other_scans=True).reconstruct_scan()

    methods = list(dict.fromkeys([*FAST_METHODS, settings.method]))
    with show_progress("Comparing methods", quiet) as progress:
        kspace, clean_kspace, context = scan.kspace[None], scan.clean_kspace[None], SolveContext(Progress(progress))
        comparison = compare_methods(kspace, pattern, methods, settings, context, scan.noise, clean_kspace)
    report_comparison(comparison, pattern, settings, output_directory, quiet)
    figures = str(output_directory / COMPARISON_FILE_NAMES[1])
    if low_field:
        _draw_low_field_steps(settings, output_directory / _STEPS_FILE_NAME, quiet)
        figures += f", and {output_directory / _STEPS_FILE_NAME} for EMI cancellation and B0 correction"
    if not quiet:
        setup = "one coil at low field" if low_field else f"{_COIL_COUNT} coils, {pattern.acceleration}x"
        subject = f"A simulated head, {setup} and 5/8, against its noise-free image"
        _print_demo_summary(subject, figures, scan_path, images_path)


def _draw_low_field_steps(settings: Settings, path: Path, quiet: bool) -> None:
    from gadget.sinks.figures import draw_steps
    from zsdugp.evaluation.low_field_steps import run_low_field_steps

    with show_progress("Correcting step by step", quiet) as progress:
        images = run_low_field_steps(_LOW_FIELD_SHAPE, settings, SolveContext(Progress(progress)))
    with write_atomically(path) as temporary_path:
        draw_steps(temporary_path, images)


def _print_demo_summary(subject: str, figures: str, scan_path: Path, images_path: Path) -> None:
    typer.echo(f"\n{subject}.\nSee {figures}. The raw data are {scan_path}, and the images {images_path}.", err=True)
