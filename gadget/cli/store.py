"""`zsdugp store`: send DICOM outputs to a PACS, and the PACS options of other commands."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gadget.cli.options import Quiet
from gadget.sinks.pacs import DEFAULT_CALLING_TITLE, PacsClient, PacsError, list_dicom_files
from zsdugp.errors import InputError

_PACS_METAVAR = "TITLE@HOST:PORT"
Pacs = Annotated[str | None, typer.Option(metavar=_PACS_METAVAR, help="DICOM receiver, such as a PACS.")]
AeTitle = Annotated[str, typer.Option(metavar="TITLE", help="This sender's AE title, for --pacs.")]


def store(
    directories: Annotated[list[Path], typer.Argument(metavar="DIRECTORY...", help="DICOM outputs of zsdugp.")],
    pacs: Annotated[str, typer.Option(metavar=_PACS_METAVAR, help="DICOM receiver, such as a PACS.")],
    ae_title: AeTitle = DEFAULT_CALLING_TITLE,
    quiet: Quiet = False,
) -> None:
    """Send DICOM images to a PACS by C-STORE, for example again after a failure. The files are kept."""
    client = PacsClient(pacs, ae_title)
    for directory in directories:
        store_directory(client, directory, quiet)


def store_directory(client: PacsClient, directory: Path, quiet: bool) -> None:
    """Send the DICOM files under `directory` with `client`, and print their number unless `quiet`."""
    if not (paths := list_dicom_files(directory)):
        raise InputError(f"{directory} is not a directory with .dcm files; give a DICOM output of zsdugp")
    try:
        client.store_files(paths)
    except PacsError as error:
        command = ["zsdugp", "store", str(directory), "--pacs", client.address, "--ae-title", client.calling_title]
        raise PacsError(f"{error}; all images are kept, so send them again with: {shlex.join(command)}") from None
    if not quiet:
        typer.echo(f"Sent {len(paths)} image{'s' * (len(paths) > 1)} to {client.address}.", err=True)
