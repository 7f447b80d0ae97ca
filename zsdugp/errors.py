"""Errors that the user can correct. Each message names the cause and the remedy."""

# The message for Python's own `MemoryError`.
OUT_OF_MEMORY = "out of memory; close other programs, or use a machine with more memory"


class ZsdugpError(Exception):
    """Base of every error that zsdugp raises deliberately."""


class InputError(ZsdugpError, ValueError):
    """An array or file is missing, damaged or of a kind that is not supported."""


class CalibrationError(InputError):
    """The scan is undersampled and has no ACS lines or reference scan for coil maps."""


class OutputError(ZsdugpError):
    """An output cannot be written, or would replace something that must be kept."""


class SettingsError(ZsdugpError, ValueError):
    """A setting is unknown or out of range."""


class DeviceError(ZsdugpError, RuntimeError):
    """The requested device is missing, or is out of memory."""


class ClusterError(ZsdugpError, RuntimeError):
    """The cluster cannot be reached, or cannot do the work."""


def describe_error(error: Exception) -> str:
    """Return a one-line message, for a host that continues with its next scan."""
    if isinstance(error, ZsdugpError):
        return str(error)
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    return f"the reconstruction failed ({type(error).__name__}: {str(error)[:200]}); try the method sense"
