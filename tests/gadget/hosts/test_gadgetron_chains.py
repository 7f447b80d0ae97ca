"""The shipped chains on a real Gadgetron, with its own client.

Gadgetron listens on every interface, so all of it runs in a network namespace that has only loopback.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from gadget.sources.hdf5 import read_scan
from tests import qalas_scans
from tests.helpers import read_pixels, simulate_qalas_scan
from tests.streams import (
    CLOSE,
    GAINS,
    compute_scaled_nrmse,
    encode_acquisitions,
    encode_text,
    make_stream_scan,
    parse_response,
    reconstruct_offline,
)
from zsdugp.simulation.head import Tissue

pytestmark = pytest.mark.skipif(not shutil.which("gadgetron"), reason="gadgetron is not on PATH")

ROOT = Path(__file__).parents[3]
CHAINS = sorted((ROOT / "config_xml").glob("*.xml"))
ZSDUGP = [sys.executable, "-c", "from gadget.cli.main import main; main()"]
WAIT_FOR_PORT = "for _ in $(seq 600); do (: </dev/tcp/127.0.0.1/$0) 2>/dev/null && exit; sleep 0.1; done; exit 1"


@pytest.fixture(scope="module")
def run_in_namespace(tmp_path_factory):
    """Yield a function that runs a command in a namespace with Gadgetron, and `zsdugp serve` on port 9012."""
    home = tmp_path_factory.mktemp("gadgetron")
    shutil.copytree(ROOT / "config_xml", home / "share/gadgetron/config")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "HOME": str(home), "GADGETRON_HOME": str(home)}
    with ExitStack() as stack:
        log = stack.enter_context((home / "log").open("w"))

        def start_process(command, **streams):
            process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=log, **streams))
            stack.callback(process.kill)
            return process

        namespace_process = start_process(
            ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo && exec sleep 1h"], stdout=subprocess.PIPE
        )
        if not namespace_process.stdout.readline():
            pytest.skip("a network namespace cannot be made with unshare and ip")
        nsenter = ["nsenter", "-t", str(namespace_process.pid), "-U", "-n", "--preserve-credentials"]

        def run_command(*command, **options):
            command = [*nsenter, *map(str, command)]
            return subprocess.run(command, env=environment, capture_output=True, timeout=180, **options)

        start_process([*nsenter, sys.executable, Path(__file__).with_name("storage_stub.py"), "9112"])
        start_process([*nsenter, *ZSDUGP, "serve", "--port", "9012"])
        start_process([*nsenter, "gadgetron", "-E", "http://127.0.0.1:9112", "-W", home], stdout=log)
        for port in (9002, 9012):
            run_command("bash", "-c", WAIT_FOR_PORT, port, check=True)
        yield run_command


@pytest.fixture
def run_client(run_in_namespace, tmp_path):
    """Return a function that runs Gadgetron's client, and returns its stdout and the final pixels or None."""

    def send_scan(header, acquisitions, *chain, waveform=False):
        source, output = tmp_path / "scan.h5", tmp_path / "out.h5"
        write_scan(source, header, acquisitions)
        if waveform:
            with closing(ismrmrd.Dataset(source)) as dataset:
                dataset.append_waveform(ismrmrd.Waveform.from_array(np.ones((2, 8), np.uint32)))
        output.unlink(missing_ok=True)
        result = run_in_namespace(
            "gadgetron_ismrmrd_client", "-f", source, "-o", output, "-G", "dataset", *chain, check=True
        )
        if not output.exists():
            return result.stdout.decode(), None
        with h5py.File(output) as file:
            assert sorted(file["dataset"]) == ["image_0", "image_100"]
        return result.stdout.decode(), read_pixels(output)

    return send_scan


def prewhiten_lines(noise, *lines):
    """Return `lines` as NoiseAdjustGadget outputs them, up to a scale factor."""
    transform = np.linalg.inv(np.linalg.cholesky(noise.data @ noise.data.conj().T))
    return [ismrmrd.Acquisition(line.getHead(), (transform @ line.data).astype(np.complex64)) for line in lines]


def write_modified_chain(tmp_path, chain, old, new):
    xml = (ROOT / "config_xml" / f"zsdugp_{chain}.xml").read_text()
    assert old in xml
    (tmp_path / "chain.xml").write_text(xml.replace(old, new))
    return "-C", tmp_path / "chain.xml"


@pytest.mark.parametrize("uses_connect_mode", [False, True], ids=["as shipped", "connect"])
@pytest.mark.parametrize("chain", [path.stem.removeprefix("zsdugp_") for path in CHAINS])
def test_chain_preserves_intensity_ratios(run_client, tmp_path, chain, uses_connect_mode):
    header, acquisitions = make_stream_scan(coil_count=1 if chain == "low_field" else 4)
    if chain == "multi_contrast":
        acquisitions = [ismrmrd.Acquisition.from_bytes(line.to_bytes()) for line in acquisitions]
        for line in acquisitions:
            line.idx.contrast, line.idx.slice, line.position[2] = line.idx.slice, 0, 0
    chain_options = "-c", f"zsdugp_{chain}.xml"
    if uses_connect_mode and chain != "connect":
        execute = '<execute type="python" name="gadget" target="run"/>'
        chain_options = write_modified_chain(tmp_path, chain, execute, '<connect address="127.0.0.1" port="9012"/>')
    stdout, pixels = run_client(header, acquisitions, *chain_options, waveform=True)

    assert "ERROR" not in stdout
    assert (pixels.dtype, pixels.max()) == (np.uint16, 4095)
    expected = reconstruct_offline(header, acquisitions if chain == "low_field" else prewhiten_lines(*acquisitions))
    assert compute_scaled_nrmse(pixels, expected) < (0.001 if chain == "low_field" else 0.01)
    levels = pixels[:, expected[0] > 0.3 * expected[0].max()].mean(1)
    np.testing.assert_allclose(levels / levels[0], GAINS, rtol=0.05)


def test_noise_dependency_from_earlier_measurement_is_used(run_client, tmp_path):
    header, (noise, *lines) = make_stream_scan()
    labels = "".join(f"<coilLabel><coilNumber>{n}</coilNumber><coilName>C{n}</coilName></coilLabel>" for n in range(4))
    header = header.replace(b"</acquisitionSystemInformation>", labels.encode() + b"</acquisitionSystemInformation>")
    chain = write_modified_chain(tmp_path, "connect", "integer", "float")
    stdout, pixels = run_client(header.replace(b"0_0_0_1", b"0_0_0_7"), [noise], *chain)
    assert ("ERROR" in stdout, pixels) == (False, None)

    dependency = b"<dependencyType>Noise</dependencyType><measurementID>0_0_0_7</measurementID>"
    end = b"</measurementInformation>"
    dependent_header = header.replace(end, b"<measurementDependency>" + dependency + b"</measurementDependency>" + end)
    with_noise, without_noise = run_client(dependent_header, lines, *chain)[1], run_client(header, lines, *chain)[1]
    np.testing.assert_array_equal(with_noise, run_client(header, [noise, *lines], *chain)[1])
    assert with_noise.max() > 10 * without_noise.max()


@pytest.mark.parametrize("chain", ["parallel", "connect"])
def test_setting_error_reaches_client(run_client, tmp_path, chain):
    header, acquisitions = make_stream_scan()
    stdout, pixels = run_client(
        header, acquisitions * 100, *write_modified_chain(tmp_path, chain, '"pixels"', '"pixel"')
    )
    assert ("did you mean 'pixels'" in stdout, pixels) == (True, None)


def test_read_error_reaches_client(run_client, tmp_path):
    header, acquisitions = make_stream_scan()
    trigger = '<property name="trigger_dimension" value="slice"/>'
    buckets = f"<gadget><dll>gadgetron_mricore</dll><classname>AcquisitionAccumulateTriggerGadget</classname>{trigger}"
    chain = write_modified_chain(tmp_path, "connect", "<external>", buckets + "</gadget><external>")
    assert "the chain sends buckets" in run_client(header, acquisitions * 100, *chain)[0]


@pytest.mark.parametrize("gadgets", [[], ["AcquisitionAccumulateTrigger", "BucketToBuffer"]], ids=["lines", "buffers"])
def test_chain_with_preprocessing_gadgets_has_low_nrmse(run_client, tmp_path, reference_data, gadgets):
    names = ["AsymmetricEchoAdjustRO", "RemoveROOversampling", *gadgets]
    upstream_gadgets = "".join(
        f"<gadget><dll>gadgetron_mricore</dll><classname>{name}Gadget</classname></gadget>" for name in names
    )
    raw = read_scan(reference_data / "gadgetron/scan.h5")
    chain = write_modified_chain(tmp_path, "connect", "<external>", upstream_gadgets + "<external>")
    truth = np.load(reference_data / "gadgetron/truth.npz")["rss"]
    assert compute_scaled_nrmse(run_client(raw.header_xml, raw.acquisitions, *chain)[1], truth) < 0.123


def test_send_command_works_with_gadgetron(run_in_namespace, run_client, tmp_path):
    _, expected = run_client(*make_stream_scan(), "-c", "zsdugp_connect.xml")
    send = [*ZSDUGP, "send", tmp_path / "scan.h5", "-o", tmp_path / "sent.h5"]
    result = run_in_namespace(*send, "-c", "zsdugp_connect.xml", "--seed", 4, check=True)
    np.testing.assert_array_equal(read_pixels(tmp_path / "sent.h5"), expected)
    assert b"did not use seed" in result.stderr
    result = run_in_namespace(*send, *write_modified_chain(tmp_path, "connect", '"pixels"', '"pixel"'))
    assert (result.returncode, b"did you mean 'pixels'" in result.stderr) == (1, True)
    assert run_in_namespace(*send, "-c", "missing.xml").returncode == 1


def test_chain_runs_in_stream_mode(run_in_namespace):
    header, acquisitions = make_stream_scan(coil_count=1)
    command = ["gadgetron", "--from_stream", "-c", "zsdugp_low_field.xml", "-E", "http://127.0.0.1:9112"]
    result = run_in_namespace(
        *command, input=encode_text(3, header) + encode_acquisitions(acquisitions) + CLOSE, check=True
    )
    assert (
        compute_scaled_nrmse(parse_response(result.stdout).get_pixels(), reconstruct_offline(header, acquisitions))
        < 0.001
    )


def test_qalas_maps_are_in_milliseconds(run_in_namespace, tmp_path):
    source, output = tmp_path / "scan.h5", tmp_path / "out.h5"
    write_scan(source, qalas_scans.HEADER, qalas_scans.make_qalas_acquisitions())
    chain = "-c", "zsdugp_multi_contrast.xml"
    run_in_namespace("gadgetron_ismrmrd_client", "-f", source, "-o", output, "-G", "dataset", *chain, check=True)
    with h5py.File(output) as file:
        maps = np.array([file[f"dataset/image_{index}/data"][0, 0, 0] for index in (1, 2)])
    np.testing.assert_allclose(
        np.median(maps[:, simulate_qalas_scan().tissue == Tissue.WHITE], 1), [850, 65], rtol=0.06
    )
