"""The chains and the Docker files, as far as they can be checked without Gadgetron and Docker."""

import base64
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml

import zsdugp
from gadget.cli.options import DEFAULT_PORT
from gadget.config import HostSettings
from gadget.hosts.monitoring import PORT_OFFSET, Metrics, MonitoringServer
from gadget.hosts.requests import apply_request
from gadget.mrd.protocol import Message, MessageId

ROOT = Path(__file__).parents[1]
LABEL = json.loads((ROOT / "docker/openrecon_label.json").read_text())


@pytest.mark.parametrize("name", ["parallel", "low_field", "multi_contrast", "epi", "connect"])
def test_chain_has_valid_settings_and_no_scaling_gadget(name):
    xml = (ROOT / f"config_xml/zsdugp_{name}.xml").read_bytes()
    assert apply_request(HostSettings(), Message(MessageId.CONFIG_TEXT, xml), []).pixels == "integer"
    stages = [stage.findtext("classname", stage.tag) for stage in ElementTree.fromstring(xml).find("stream")]
    assert stages == ["NoiseAdjustGadget"] * (name != "low_field") + ["external", "ImageFinishGadget"]


def test_dockerfile_embeds_the_openrecon_label():
    (encoded,) = re.findall(r'metadata:1\.1\.0"="(.*)"', (ROOT / "docker/server.Dockerfile").read_text())
    assert json.loads(base64.b64decode(encoded)) == LABEL
    assert LABEL["general"]["version"] == zsdugp.__version__
    assert "license_string" not in LABEL["general"]  # the scanner would require a licence of that name


def test_server_accepts_every_label_value():
    def apply_label_values(**changes):
        values = {parameter["id"]: parameter["default"] for parameter in LABEL["parameters"]} | changes
        config = Message(MessageId.CONFIG_NAME, b"openrecon")
        return apply_request(HostSettings(), config, list(values.items())).model_dump()

    assert apply_label_values() == HostSettings().model_dump()
    for parameter in LABEL["parameters"]:
        for choice in parameter.get("values", []):
            assert choice["id"] in apply_label_values(**{parameter["id"]: choice["id"]}).values()


def test_label_conforms_to_openrecon_schema():
    if not (schema := os.environ.get("ZSDUGP_OPENRECON_SCHEMA")):
        pytest.skip("ZSDUGP_OPENRECON_SCHEMA does not name OpenReconSchema_1.1.0.json")
    validator = jsonschema.Draft7Validator(json.loads(Path(schema).read_bytes()))
    assert not list(validator.iter_errors(LABEL))


def test_ports_are_published_to_loopback_only():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values()
    assert {port.split(":")[0] for service in services for port in service["ports"]} == {"127.0.0.1"}


def test_compose_health_check_follows_the_health_endpoint():
    _, _, *arguments = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["server"]["healthcheck"][
        "test"
    ]
    metrics = Metrics()
    with MonitoringServer(metrics, "127.0.0.1", 0, 0) as server, server.serve_in_background():
        default_address, address = f"127.0.0.1:{DEFAULT_PORT + PORT_OFFSET}", f"127.0.0.1:{server.server_address[1]}"
        assert default_address in arguments[-1]
        command = [sys.executable, *(argument.replace(default_address, address) for argument in arguments)]
        assert subprocess.run(command, capture_output=True).returncode == 1
        metrics.heartbeat_time = math.inf
        assert subprocess.run(command, capture_output=True).returncode == 0
