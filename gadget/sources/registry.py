"""The input formats. To add one, write a module that defines a `Source`, and list it in `SOURCES`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from ismrmrd import Acquisition

from gadget.mrd.decoding import read_header
from gadget.mrd.protocol import Message
from gadget.sources import cfl, fastmri, hdf5, matlab, mrd1, mrd2, numpy_kspace
from gadget.sources.source import STDIO_PATH, InputFile, Source
from gadget.sources.twix import source as twix
from zsdugp.errors import InputError

# The first source that detects an input reads it, so a specific test precedes a more general one.
SOURCES: tuple[Source, ...] = (
    cfl.SOURCE,
    matlab.HDF5_SOURCE,
    fastmri.SOURCE,
    hdf5.SOURCE,
    matlab.SOURCE,
    numpy_kspace.SOURCE,
    twix.SOURCE,
    mrd1.SOURCE,
    mrd2.SOURCE,
)


def detect_source(file: InputFile) -> Source:
    """Return the first of `SOURCES` that detects `file`, or raise `InputError`."""
    for source in SOURCES:
        if source.detect(file):
            return source
    names = ", ".join(source.name for source in SOURCES)
    raise InputError(f"it is in none of the supported formats ({names}); convert the scan to ISMRMRD")


def open_scan(file: InputFile) -> tuple[Message, Iterable[Acquisition | Message]]:
    """Return the header of `file` and the items after it: a list, or an iterator that closes `file` at its end.

    Raises:
        InputError: the input is unreadable, damaged or of an unknown format. The iterator can raise it too.
    """
    with ExitStack() as stack:
        stack.enter_context(_add_path_to_errors(file))
        stack.enter_context(closing(file))
        items = detect_source(file).read(file)
        remaining = iter(items) if isinstance(items, list) else _iterate_within(stack.pop_all(), items)
    return read_header(remaining), list(remaining) if isinstance(items, list) else remaining


def _iterate_within(stack: ExitStack, items: Iterable[Acquisition | Message]) -> Iterator[Acquisition | Message]:
    with stack:
        yield from items


@contextmanager
def _add_path_to_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        name = "standard input" if file.path == STDIO_PATH else file.path
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
