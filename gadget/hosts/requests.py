"""Parsing of a client's configuration and parameters. They can only set fields of `HostSettings`."""

import json
import logging
import re
from typing import Any, get_args
from xml.etree import ElementTree

from gadget.config import HostSettings
from gadget.mrd.protocol import Message, MessageId
from zsdugp.config.methods import METHODS
from zsdugp.config.settings import Preset
from zsdugp.errors import SettingsError

logger = logging.getLogger(__name__)

# Scanners send a second name under these keys. The last one that is not empty applies.
_NAME_KEYS = ("config", "customconfig")


def is_from_gadgetron(config: Message) -> bool:
    """Return whether `config` is a bare `<configuration>` element. A client sends a name or a whole chain."""
    return _is_xml(config) and not re.search(r"<(\w+:)?(stream|gadget)\b", config.text)


def _is_xml(config: Message) -> bool:
    return config.id == MessageId.CONFIG_TEXT and config.text.strip()[:1] in ("", "<")


def apply_request(settings: HostSettings, config: Message, parameters: list[tuple[str, Any]]) -> HostSettings:
    """Return `settings`, overridden by `config` and then by the (name, value) pairs of `parameters`."""
    if is_xml := _is_xml(config):
        settings = settings.with_parameters(_parse_properties(config.body))
    names = ["" if is_xml else config.text, *(str(dict(parameters).get(key) or "") for key in _NAME_KEYS)]
    settings = _apply_config_name(settings, next((name.strip() for name in reversed(names) if name.strip()), ""))
    return settings.with_parameters((name, value) for name, value in parameters if name not in _NAME_KEYS)


def parse_parameters(message: Message) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs of a `message` with `{"parameters": {...}}`. Other text is log output."""
    if not message.text.lstrip().startswith("{") and '"parameters"' not in message.text:
        return []
    try:
        # As pairs, so that a repeated name is detected.
        entries = json.loads(message.text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"the parameters are not valid JSON ({error}); correct the syntax") from None
    entries = entries if isinstance(entries, tuple) else (("", None),)
    groups = [value for name, value in entries if name == "parameters"]
    is_flat = not groups and any(name != "version" for name, _ in entries)
    if is_flat or not all(isinstance(group, tuple) for group in groups):
        raise SettingsError('the JSON has no object named parameters; write it as {"parameters": {"preset": "fast"}}')
    return [pair for group in groups for pair in group]


def _apply_config_name(settings: HostSettings, name: str) -> HostSettings:
    if name in METHODS:
        return settings.replace(method=name)
    if name in get_args(Preset):
        return settings.replace(preset=name)
    if name and not name.startswith(("zsdugp", "openrecon", "default")):
        logger.warning("the config name %r is neither a method nor a preset, and is ignored", name[:40])
    return settings


def _parse_properties(xml: bytes) -> list[tuple[str, str]]:
    """Return the (name, value) pairs of a gadget's `<configuration>`, or of the one in a chain's `<external>`."""
    if re.fullmatch(rb"\s*(<\?xml[^>]*>)?\s*", xml):  # what Gadgetron sends when the chain has no <configuration>
        return []
    try:
        root = ElementTree.fromstring(xml.strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SettingsError(f"the configuration is not well-formed XML ({error}); correct the syntax") from None
    is_chain = root.find("{*}stream") is not None or root.find("{*}gadget") is not None
    return list(map(_parse_property, root.findall(".//{*}external/{*}configuration/*") if is_chain else root))


def _parse_property(element: ElementTree.Element) -> tuple[str, str]:
    """Like Gadgetron's gadgets, accept the name and the value as attributes or as child elements."""
    name, value = (element.get(part, element.findtext(f"{{*}}{part}")) for part in ("name", "value"))
    if element.tag.rpartition("}")[2] != "property" or name is None or value is None:
        raise SettingsError('write each setting of the configuration as <property name="preset" value="fast"/>')
    return name, value
