"""Text files beside an output. The `.json` file holds the fingerprint that protects all of them."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gadget.mrd.header import parse_header
from gadget.sinks.atomic import write_atomically
from gadget.sinks.fingerprint import ScanIdentity, has_fingerprint
from zsdugp.errors import OutputError

logger = logging.getLogger(__name__)

# The last is replaced first, so that the others never exist without it.
_SUFFIXES = (".bval", ".bvec", ".json")


class SidecarWriter:
    """Writes the sidecars of `scan`, in `directory` and named `stem` with a suffix."""

    def __init__(self, directory: Path, stem: str, scan: ScanIdentity, replaces_other_scans: bool) -> None:
        self._paths = {suffix: directory / (stem + suffix) for suffix in _SUFFIXES}
        self._scan, self._replaces_other_scans = scan, replaces_other_scans

    def check_expected_targets(self) -> None:
        """Raise `OutputError` if a sidecar that the scan's header implies would replace another's file."""
        if any(map(os.path.lexists, self._paths.values())):
            header = parse_header(self._scan.header.body)
            if header.diffusion.weightings:
                self._check_targets(_SUFFIXES)
            elif any(space.epi for space in header.spaces):
                self._check_targets([".json"])

    def stage_files(self, texts: Mapping[str, str], stack: ExitStack) -> None:
        """Write `texts`, by suffix, to temporary files that replace their targets when `stack` is closed."""
        for suffix, path in self._paths.items():
            if suffix in texts:
                stage = write_atomically(path, partial(self._check_targets, [suffix]))
                stack.enter_context(stage).write_text(texts[suffix], "utf-8")
            elif os.path.lexists(path) and has_fingerprint(self._paths[".json"]):
                logger.warning("%s is stale, because this reconstruction has no such file; delete it", path)

    def _check_targets(self, suffixes: Iterable[str]) -> None:
        fingerprint = "" if self._replaces_other_scans else self._scan.fingerprint
        for path in map(self._paths.__getitem__, suffixes):
            if path.exists() and path.stat().st_size and not has_fingerprint(self._paths[".json"], fingerprint):
                raise OutputError(
                    f"{path} exists and is not an earlier output of this scan; choose another name, or delete it"
                )
