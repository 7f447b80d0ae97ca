"""The `Writer` protocol, its implementation for files and directories, and `open_writer`."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import ismrmrd

from gadget.sinks.atomic import write_atomically, write_directory_atomically
from gadget.sinks.checks import check_output, is_pipe, is_zsdugp_output
from gadget.sinks.extra_series import EXTRA_SERIES
from gadget.sinks.fingerprint import ScanIdentity, has_fingerprint
from gadget.sinks.pipes import PipeWriter
from gadget.sinks.quantities import QUANTITIES
from gadget.sinks.registry import OutputFormat
from gadget.sinks.sidecars import SidecarWriter
from gadget.sinks.spool import ImageSpool, StoredImage, sort_images
from zsdugp.errors import OutputError, ZsdugpError, describe_error

logger = logging.getLogger(__name__)


class Writer(Protocol):
    """Receives the images of one scan."""

    image_count: int

    def check_target(self) -> None:
        """Raise `OutputError` if the output would replace the images of another scan."""

    def append(self, image: ismrmrd.Image) -> None:
        """Add `image` to the output."""

    def commit(self) -> None:
        """Finish writing the appended images."""


class FileWriter:
    """Spools images to disk and writes them at `commit`. The files replace their targets when `stack` is closed."""

    def __init__(
        self, path: Path, output_format: OutputFormat, scan: ScanIdentity, replaces_other_scans: bool, stack: ExitStack
    ) -> None:
        self.image_count, self.has_final_images = 0, False
        self._path, self._format, self._scan = path, output_format, scan
        self._replaces_other_scans, self._stack = replaces_other_scans, stack
        self._sidecars = SidecarWriter(path.parent, _split_suffix(path, output_format)[0], scan, replaces_other_scans)
        self._temporary_path = self._stage_target(path)
        self._spool = stack.enter_context(closing(ImageSpool(self._temporary_path.parent)))
        self._images: list[StoredImage] = []

    def check_target(self, path: Path | None = None) -> None:
        """Raise `OutputError` if `path`, by default the output, is known to hold the images of another scan."""
        path = path or self._path
        if self._format.has_sidecars and not self.image_count:
            self._sidecars.check_expected_targets()
        if self._format.header_suffix:
            path = path.with_suffix(self._format.header_suffix)
            if path.exists() and not has_fingerprint(path):
                raise OutputError(f"{path} exists and is not an earlier output of zsdugp; choose another name")
        if self._replaces_other_scans or not path.exists():
            return
        if self._format.is_directory:
            is_replaceable = is_zsdugp_output(path, self._format) and all(
                file.name.startswith(self._scan.file_prefix) for file in path.iterdir()
            )
        else:
            is_replaceable = not path.stat().st_size or has_fingerprint(path, self._scan.fingerprint)
        if not is_replaceable:
            raise OutputError(f"{path} holds another scan's images; choose another name, or delete it")

    def append(self, image: ismrmrd.Image) -> None:
        self._images.append(self._spool.store(image))
        self.image_count += 1
        self.has_final_images |= not self._images[-1].is_preview

    def commit(self) -> None:
        images = sort_images(self._images)
        if self.has_final_images and not self._format.keeps_previews:
            images = [image for image in images if not image.is_preview]
        self.image_count = len(images)
        map_paths, images_by_path = get_map_paths(self._path, self._format), defaultdict(list)
        extra_paths = get_extra_series_paths(self._path, self._format, EXTRA_SERIES)
        for image in images:
            path = map_paths.get(image.quantity_name) or extra_paths.get(image.extra_name, self._path)
            images_by_path[path].append(image)
        module, main_images = self._format.load_module(), images_by_path.pop(self._path)
        self._write_file(self._path, self._temporary_path, main_images)
        if self._format.has_sidecars:
            self.check_target()  # the sidecars are replaced before the image
            self._sidecars.stage_files(module.make_sidecars(main_images, self._scan), self._stack)
        for path in dict.fromkeys(map_paths.values()):
            if path not in images_by_path and os.path.lexists(path):
                logger.warning("%s is stale, because this reconstruction has no quantitative maps; delete it", path)
        for name, path in extra_paths.items():
            if path not in images_by_path and path.is_file() and has_fingerprint(path, self._scan.fingerprint):
                logger.warning("%s is stale, because extra_series does not include %s; delete it", path, name)
        for path, maps in images_by_path.items():
            check_output(path, [self._scan.input_path], self._format.name)
            self._write_file(path, self._stage_target(path), maps)

    def _write_file(self, path: Path, temporary_path: Path, images: list[StoredImage]) -> None:
        module = self._format.load_module()
        module.write_images(temporary_path, images, self._scan)
        if self._format.header_suffix:
            header_path = self._stage_target(path.with_suffix(self._format.header_suffix))
            header_path.write_text(module.make_header_file(images, self._scan))

    def _stage_target(self, path: Path) -> Path:
        stage = write_directory_atomically if self._format.is_directory else write_atomically
        return self._stack.enter_context(stage(path, partial(self.check_target, path)))


def get_map_paths(path: Path, output_format: OutputFormat) -> dict[str, Path]:
    """Return the file of each quantitative map by quantity name; none if the output `path` holds the maps itself."""
    labels = {quantity.name: "maps" if output_format.combines_maps else quantity.name for quantity in QUANTITIES}
    return _get_labelled_paths(path, output_format, labels)


def get_extra_series_paths(path: Path, output_format: OutputFormat, names: Iterable[str]) -> dict[str, Path]:
    """Return the file of each extra series in `names`; none if the output `path` holds several series itself."""
    return _get_labelled_paths(path, output_format, {name: name for name in names})


def _get_labelled_paths(path: Path, output_format: OutputFormat, labels: dict[str, str]) -> dict[str, Path]:
    if output_format.supports_map_series:
        return {}
    stem, suffix = _split_suffix(path, output_format)
    return {name: path.with_name(f"{stem}_{label}{suffix}") for name, label in labels.items()}


def _split_suffix(path: Path, output_format: OutputFormat) -> tuple[str, str]:
    """Return the name of `path` without the suffix of `output_format`, and that suffix as it is spelled."""
    suffix = next((path.name[-len(end) :] for end in output_format.suffixes if path.name.lower().endswith(end)), "")
    return path.name.removesuffix(suffix), suffix


@contextmanager
def open_writer(
    path: Path,
    output_format: OutputFormat,
    scan: ScanIdentity,
    keeps_partial_output: Callable[[Exception], bool],
    replaces_other_scans: bool = False,
) -> Iterator[Writer]:
    """Yield a writer, and commit it at the end of the block. Enter it before the reconstruction, to fail early.

    Args:
        path: A file, a directory, a named pipe, or `-` for standard output.
        output_format: The result of `check_output` for `path`.
        scan: The scan that the images come from.
        keeps_partial_output: Given an error of the block, whether to write the images so far to a new output.
        replaces_other_scans: Whether the output of another scan may be overwritten.
    """
    if is_pipe(path):
        pipe_writer = PipeWriter(path, output_format, scan.header)
        try:
            yield pipe_writer
        except Exception:
            with suppress(OutputError):
                pipe_writer.commit(is_complete=False)
            raise
        pipe_writer.commit()
        return
    with ExitStack() as stack:
        writer = FileWriter(path, output_format, scan, replaces_other_scans, stack)
        try:
            yield writer
        except Exception as error:
            # An earlier output of this scan may be complete.
            has_earlier_output = any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size
            is_write_error = isinstance(error, OutputError | OSError)
            if not writer.has_final_images or has_earlier_output or is_write_error or not keeps_partial_output(error):
                raise
            try:
                writer.commit()
            except OutputError:
                raise error from None
            cause = describe_error(error)
        else:
            writer.commit()
            return
    raise ZsdugpError(f"{cause} (the {writer.image_count} images before this error were written to {path})")
