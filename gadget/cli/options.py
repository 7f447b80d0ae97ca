"""Options that several commands share, and options generated from the fields of `Settings`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer
from pydantic.fields import FieldInfo

from gadget.sinks.registry import FORMATS, parse_output_path
from zsdugp.config.settings import Settings

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
SCAN_HELP = "Cartesian raw data: ISMRMRD, MaRGE, fastMRI or NumPy, or an MRD stream in a file, a pipe or -."
Scan = Annotated[Path, typer.Argument(help=SCAN_HELP, show_default=False)]
if TYPE_CHECKING:
    _FormatName = str
else:
    _FormatName = Literal[tuple(entry.name for entry in FORMATS)]
_FORMAT_LIST = ", ".join(f"{entry.description} ({', '.join(entry.suffixes)})" for entry in FORMATS)
_OUTPUT_HELP = f"By suffix: {_FORMAT_LIST}. A named pipe or - receives an MRD stream."
Output = Annotated[Path, typer.Option("--output", "-o", metavar="PATH", parser=parse_output_path, help=_OUTPUT_HELP)]
FormatName = Annotated[_FormatName | None, typer.Option("--format", help="Output format, if no suffix implies it.")]
OutputDirectory = Annotated[Path, typer.Option("--output", "-o", metavar="DIRECTORY", help="Output directory.")]
Complex = Annotated[bool, typer.Option("--complex", help="Write complex pixels, not magnitudes.")]
PriorFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Initial network weights, from --save-prior.")]
_B0_MAP_HELP = "Correct distortion with a B0 map: NumPy or NIfTI in Hz, or MaRGE's polynomial (.txt)."
B0MapFile = Annotated[Path | None, typer.Option("--b0-map", metavar="FILE", help=_B0_MAP_HELP)]
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9002
_PANEL, _QALAS_PANEL = "Settings", "QALAS settings"
QALAS_SETTINGS = tuple(name for name in Settings.model_fields if name.startswith("qalas"))
# Comparisons undersample k-space themselves, and keep its matrix.
HIDDEN_IN_COMPARISONS = ("matrix", "acquired_fraction", "filled_side", "independent_slices", *QALAS_SETTINGS)
Command = Callable[..., None]


def close_fifo_on_failure(command: Command) -> Command:
    """Decorate `command` so that, if it fails, the reader of a named pipe at its `output` gets end-of-file."""

    @functools.wraps(command)
    def run_command(output: Path, **arguments: Any) -> None:
        try:
            command(output=output, **arguments)
        except BaseException:
            from gadget.sinks.pipes import close_fifo

            close_fifo(output)
            raise

    return run_command


def add_settings_options(
    *hidden: str, model: type[Settings] = Settings, shown_defaults: dict[str, str] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `settings` parameter with `--config` and one flag per setting.

    Args:
        hidden: Settings that get no flag.
        model: The settings class.
        shown_defaults: By setting name, text that replaces the default in `--help`.
    """
    names = [name for name in model.model_fields if name not in hidden]
    flags = [
        _make_setting_parameter(name, model.model_fields[name], (shown_defaults or {}).get(name)) for name in names
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(config: Path | None, **arguments: Any) -> None:
            overrides = {name: value for name in names if (value := arguments.pop(name)) is not None}
            settings = model() if config is None else model.from_yaml(config)
            command(settings=settings.replace(**overrides), **arguments)

        signature = inspect.signature(command, eval_str=True)
        command_parameters = [parameter for name, parameter in signature.parameters.items() if name != "settings"]
        config = typer.Option(help="YAML file of settings. Flags override it.", metavar="FILE", rich_help_panel=_PANEL)
        parameters = [*command_parameters, _make_parameter("config", Annotated[Path | None, config]), *flags]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _make_setting_parameter(name: str, field: FieldInfo, shown_default: str | None) -> inspect.Parameter:
    """Flags are parsed as text, so that `Settings` validates them, with the same messages as for a YAML file."""
    choices = get_args(field.annotation)
    option = typer.Option(
        help=f"{field.description} One of {', '.join(choices)}." if choices else field.description,
        metavar={str: "NAME", bool: "BOOLEAN"}.get(type(field.default), "NUMBER"),
        show_default=not name.startswith("qalas_") and (shown_default or str(field.default).lower()),
        rich_help_panel=_QALAS_PANEL if name in QALAS_SETTINGS else _PANEL,
    )
    return _make_parameter(name, Annotated[str | None, option])


def _make_parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
