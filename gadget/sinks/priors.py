"""The file of saved network weights that `--save-prior` names."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gadget.sinks.atomic import write_atomically
from zsdugp import Prior
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError, OutputError

logger = logging.getLogger(__name__)


@contextmanager
def open_prior_writer(
    path: Path, settings: Settings, output_paths: Sequence[Path]
) -> Iterator[Callable[[Prior], None]]:
    """Yield a function that saves a prior atomically. Enter it before the reconstruction, to fail early.

    Args:
        path: The file to write. Only an earlier prior is overwritten.
        settings: Those of the reconstruction, whose method must return a prior.
        output_paths: The image outputs, which must not contain `path`.
    """
    if not settings.method_record.uses_prior:
        raise OutputError(f"the method {settings.method} makes no prior; use zsdugp, or omit --save-prior")
    if settings.preset == "fast":
        logger.warning("the preset fast fits no network, so the prior holds the initial weights; use balanced or best")
    for output in output_paths:
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output)):
            raise OutputError(f"the prior would be written over the output {output}; choose another name")
    try:
        if os.path.isfile(path) and path.stat().st_size:  # noqa: PTH113
            Prior.load(path)
    except InputError:
        raise OutputError(f"{path} exists and is not an earlier prior; choose another name, or delete it") from None
    with write_atomically(path) as temporary_path:
        yield lambda prior: prior.save(temporary_path)
        if not temporary_path.exists():
            raise OutputError(
                "the images were written, but no prior: the central slice was empty or its solve failed; "
                "save it from another scan"
            )
