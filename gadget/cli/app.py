"""The typer application. It turns each `ZsdugpError` into one line on standard error and exit status 1."""

import sys
from typing import Annotated

import typer

import zsdugp
from gadget.cli.console import print_error, print_warnings
from gadget.cli.demo import demo
from gadget.cli.doctor import doctor
from gadget.cli.evaluate import evaluate
from gadget.cli.inspection import inspect
from gadget.cli.recon import recon
from gadget.cli.replay import replay
from gadget.cli.send import send
from gadget.cli.serve import serve
from gadget.cli.store import store

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which can hold a patient's header
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, recon, inspect, evaluate, serve, send, replay, store, doctor):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"zsdugp {zsdugp.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Partial Fourier MRI reconstruction with a network fitted to the scan. For research, not for diagnosis."""


def run_command(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments` (by default `sys.argv`) in this process, and raise `SystemExit`."""
    try:
        with print_warnings():
            app(arguments, prog_name="zsdugp")
    except (zsdugp.ZsdugpError, MemoryError) as error:
        print_error(error)
        sys.exit(1)
