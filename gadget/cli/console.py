"""Warnings, errors and progress bars, all on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from gadget.logs import forward_warnings
from zsdugp.errors import describe_error

_WARNING_PREFIX = ContextVar("prefix", default="")


def print_warnings() -> AbstractContextManager[None]:
    """Return a context in which logged warnings are printed."""
    return forward_warnings(
        lambda text: f"warning: {_WARNING_PREFIX.get()}{text}", lambda text: print(text, file=sys.stderr)
    )


@contextmanager
def prefix_warnings(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the warnings of this thread, so that concurrent scans can be told apart."""
    token = _WARNING_PREFIX.set(prefix)
    try:
        yield
    finally:
        _WARNING_PREFIX.reset(token)


def print_error(error: Exception, prefix: str = "") -> None:
    """Print `error` as one line, with `prefix` before its message."""
    print(f"error: {prefix}{describe_error(error)}", file=sys.stderr)


@contextmanager
def show_progress(label: str, quiet: bool) -> Iterator[Callable[[float], None]]:
    """Yield a callback for the completed fraction. A bar with `label` is drawn on a terminal, unless `quiet`."""
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")
    with Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
