"""`zsdugp evaluate`: compare the methods on a retrospectively undersampled scan."""

from __future__ import annotations

import logging
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gadget.cli.console import show_progress
from gadget.cli.inputs import read_input
from gadget.cli.options import HIDDEN_IN_COMPARISONS, OutputDirectory, Quiet, add_settings_options
from gadget.cli.report import COMPARISON_FILE_NAMES, FAST_METHODS, check_report_directory, report_comparison
from zsdugp.backend.context import Progress, SolveContext
from zsdugp.config.limits import check_size
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError, SettingsError

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)


@add_settings_options("method", *HIDDEN_IN_COMPARISONS)
def evaluate(
    scan: Annotated[Path, typer.Argument(help="A fully sampled scan, in any format that recon takes.")],
    settings: Settings,
    output: OutputDirectory = Path("zsdugp-evaluation"),
    fraction: Annotated[str, typer.Option(metavar="NUMBER", help="Partial Fourier fraction: 5/8, 0.75.")] = "5/8",
    skipped: Annotated[Literal["early", "late"], typer.Option(help="The ky side that is skipped.")] = "early",
    acceleration: Annotated[
        int | None, typer.Option(help="Keep every Nth line.", show_default="2, or 1 with one coil")
    ] = None,
    calibration_lines: Annotated[int, typer.Option(min=6, help="Number of ACS lines.")] = 24,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method", "--methods", metavar="NAMES", help="Repeat it, or use commas.", show_default="all but paper"
        ),
    ] = None,
    slice_index: Annotated[
        int | None,
        typer.Option("--slice", min=0, help="Index from 0, in position order.", show_default="the middle one"),
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Undersample one slice of a fully sampled scan, and score the methods against the full image."""
    names = [name.strip() for text in methods or [*FAST_METHODS, settings.method] for name in text.split(",")]
    method_names = [settings.replace(method=name).method for name in dict.fromkeys(names)]
    try:
        acquired_fraction = float(Fraction(fraction))
    except (ValueError, ArithmeticError):
        raise SettingsError(f"--fraction cannot be {fraction!r}: write it as 5/8 or 0.625") from None
    check_report_directory(output, COMPARISON_FILE_NAMES)
    kspace, noise = _read_slice(scan, slice_index, settings)

    from zsdugp.evaluation.comparison import compare_methods
    from zsdugp.simulation.patterns import Pattern

    acceleration = min(2, kspace.shape[1]) if acceleration is None else acceleration
    pattern = Pattern(acceleration, acquired_fraction, skipped, calibration_lines)
    with show_progress("Comparing methods", quiet) as progress:
        context = SolveContext(Progress(progress))
        solve_settings = settings.replace(emi_channels="none")  # reading has removed the sense channels
        comparison = compare_methods(kspace, pattern, method_names, solve_settings, context, noise)
    report_comparison(comparison, pattern, settings, output, quiet)
    if not quiet:
        typer.echo(f"\nWrote {output / 'comparison.png'} and {output / 'metrics.json'}.", err=True)


def _read_slice(path: Path, index: int | None, settings: Settings) -> tuple[np.ndarray, np.ndarray | None]:
    """Return k-space (contrast, coil, y, x), and the noise scan (coil, sample) if there is one."""
    from gadget.assembly.assembler import assemble_frame
    from gadget.assembly.sorting import sort_frames
    from gadget.mrd.decoding import filter_acquisitions
    from gadget.mrd.header import parse_header
    from gadget.preprocessing.chain import preprocess_acquisitions
    from zsdugp.operators.fourier import to_image
    from zsdugp.operators.sampling import Sampling

    header_message, messages = read_input(path)
    header = parse_header(header_message.body)
    frames = sort_frames(header, preprocess_acquisitions(header_message.body, filter_acquisitions(messages), settings))
    if frames[0].bands:
        raise InputError("this is a multiband scan, so it gives no reference; give a fully sampled single-band scan")
    slices = [frame for frame in frames if frame.key[:-1] == frames[0].key[:-1]]
    frame = slices[0] if slices[0].is_volume else slices[_select_slice_index(index, len(slices))]
    assembled = assemble_frame(frame, header, Settings(method="zero-fill"))
    for repair in assembled.repairs:
        logger.warning("%s", repair)
    check_size(assembled.lines.contrast_count, assembled.lines.samples.shape[1], assembled.frame.grid.solved_shape)
    kspace, mask = assembled.lines.to_dense(assembled.frame.grid.solved_shape)
    if frame.is_volume and Sampling(mask).is_accelerated:  # gaps along z are not visible in a single plane
        raise InputError("the volume is accelerated, so it gives no reference; give a fully sampled scan")
    planes = to_image(kspace, (-3,))
    plane = planes[:, :, _select_slice_index(index, planes.shape[2]) if frame.is_volume else 0]
    return plane.numpy(), None if assembled.noise is None else assembled.noise.numpy()


def _select_slice_index(index: int | None, slice_count: int) -> int:
    if index is not None and index >= slice_count:
        raise InputError(f"there is no slice {index}; choose one from 0 to {slice_count - 1}")
    return slice_count // 2 if index is None else index
