"""The ISMRMRD layer: sources, k-space assembly, sinks, the pipeline, its hosts and the command line."""

import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gadget.pipeline.files import KSpaceFrame, read_kspace, reconstruct_file

__all__ = ["KSpaceFrame", "read_kspace", "reconstruct_file", "run"]


def run(connection: Any) -> None:
    """The Gadgetron gadget: `<execute type="python" name="gadget" target="run"/>`."""
    from gadget.hosts.gadgetron import run_gadget  # deferred, so that `zsdugp --help` starts quickly

    run_gadget(connection)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gadget' has no attribute {name!r}")
    # Deferred, since it imports torch. Importing ismrmrd enables all warnings in the process, and then emits some.
    with warnings.catch_warnings(record=True):
        from gadget.pipeline import files

    return getattr(files, name)


def __dir__() -> list[str]:
    return __all__
