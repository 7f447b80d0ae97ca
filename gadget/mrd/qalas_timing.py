"""QALAS timing in a header."""

import logging
import re

from gadget.mrd.header import Header
from zsdugp.config.settings import SettingsT
from zsdugp.errors import InputError, SettingsError

logger = logging.getLogger(__name__)

# A shorter TR is the echo spacing, not the duration of the QALAS cycle.
_MIN_CYCLE_MS = 1000


def apply_header_timing(settings: SettingsT, header: Header) -> SettingsT:
    """Return `settings` with the QALAS timing completed from `header`.

    The precedence is: `settings`, user parameters of the same name, then the flip angle and TR.
    """
    if settings.qalas == "off":
        return settings
    names = {_normalise_name(name): name for name in type(settings).model_fields if name.startswith("qalas_")}
    header_values: dict[str, str] = {}
    for parameter_name, text in header.user_parameters:
        name, value = names.get(_normalise_name(parameter_name)), text[:60]
        if name and header_values.setdefault(name, value) != value:
            raise InputError(f"the header gives {name} more than once, with different values; keep one")
    setting_values = {name: value for name in names.values() if (value := getattr(settings, name))}
    if not (header_values or setting_values or settings.qalas == "published"):
        if "qalas" in header.protocol_name.lower():
            logger.warning("the protocol is named QALAS, but its timing is unknown; for maps, give the qalas settings")
        return settings
    sequence_values = {"qalas_flip_deg": header.sequence.get_common_value("flipAngle_deg")}
    if (repetition_time_ms := header.sequence.get_common_value("TR")) >= _MIN_CYCLE_MS:
        sequence_values["qalas_cycle_ms"] = repetition_time_ms
    try:
        merged = settings.replace(**(sequence_values | header_values | setting_values))
    except SettingsError as error:
        raise InputError(f"in the header, {error}") from None
    if not (protocol := merged.qalas_protocol):
        return merged
    # Every value is made explicit, so that the images record the timing that was used.
    return merged.replace(**{f"qalas_{name}": value for name, value in vars(protocol).items()})


def _normalise_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
