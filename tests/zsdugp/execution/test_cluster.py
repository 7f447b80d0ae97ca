"""A real `dask scheduler` and two `dask worker` processes, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions, make_header_xml, read_pixels, simulate_coil_volume, simulate_head_scan
from tests.scans import run_pipeline
from tests.streams import make_stream_scan, reconstruct_offline
from zsdugp.simulation.patterns import Pattern

distributed = pytest.importorskip("distributed")

FAST = zsdugp.Settings(preset="fast", device="cpu")
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """The scheduler's address and the workers. This process has as many threads as they, which makes sums alike."""
    directory, thread_count = tmp_path_factory.mktemp("dask"), torch.get_num_threads()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with ExitStack() as stack:

        def start(*arguments):
            loopback = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
            command = [sys.executable, "-m", "dask", *arguments, *loopback, "--scheduler-file", "scheduler.json"]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(
            scheduler_file=directory / "scheduler.json", timeout=60, set_as_default=False
        ) as client:
            client.wait_for_workers(2, 60)
        torch.set_num_threads(1)
        stack.callback(torch.set_num_threads, thread_count)
        yield json.loads((directory / "scheduler.json").read_text())["address"], workers


def make_slices(count):
    """Too large to share a batch."""
    lines = Pattern(2, 6 / 8).embedded_lines(96)[:, None]
    return np.stack([simulate_head_scan(coil_count=9, seed=seed).kspace * lines for seed in range(count)])[
        :, None, :, None
    ]


@pytest.mark.parametrize("make", [lambda: make_slices(3), lambda: simulate_coil_volume(10, (64, 64), 8)])
def test_cluster_result_equals_local_result(dask, make):
    fractions = []
    with zsdugp.Cluster(dask[0], "cpu") as cluster:
        result = zsdugp.reconstruct(make(), settings=FAST, progress=fractions.append, cluster=cluster)
    local = zsdugp.reconstruct(make(), settings=FAST)
    np.testing.assert_array_equal(result.image, local.image)
    assert torch.equal(result.prior.weights, local.prior.weights)
    assert max(fractions) == pytest.approx(1)


def test_concurrent_files_are_independent_of_failed_ones(dask, cli):
    write_scan(Path("a.h5"), *make_stream_scan())
    write_scan(Path("b.h5"), *make_stream_scan((96, 80), 9))
    header, acquisitions = make_stream_scan(gains=(1,))
    write_scan(Path("sparse.h5"), header, [line for line in acquisitions if line.idx.kspace_encode_step_1 % 2 == 0])
    Path("empty.h5").write_text("")
    scans, options = ("a.h5", "sparse.h5", "empty.h5", "b.h5"), ("--preset", "fast", "--device", "cpu", "-q")
    status, _, err = cli("recon", *scans, "-o", "shared", "--scheduler", dask[0], *options)
    assert (status, "sparse.h5: coil maps cannot be made" in err, "2 of 4 scans failed" in err) == (1, True, True)
    cli("recon", *scans, "-o", "local", *options)
    assert sorted(path.name for path in Path("shared").iterdir()) == ["a.h5", "b.h5"]
    for name in ("a.h5", "b.h5"):
        np.testing.assert_array_equal(read_pixels(f"shared/{name}"), read_pixels(f"local/{name}"))


@pytest.mark.parametrize(
    ("end_tag", "elements"),
    [
        (b"</encodingLimits>", b""),
        (b"</encodingLimits>", b"<repetition><maximum>9</maximum></repetition>"),
        (b"</ismrmrdHeader>", b"<sequenceParameters>" + b"<diffusion/>" * 3 + b"</sequenceParameters>"),
    ],
    ids=["independent", "long", "diffusion"],
)
def test_dynamic_series_on_a_cluster_has_the_pixels_of_one_process(dask, end_tag, elements):
    kspace, header = simulate_head_scan((32, 24), 2).kspace, make_header_xml((32, 24))
    header = header.replace(end_tag, elements + end_tag)
    lines = [
        line for index in range(3) for line in make_acquisitions((1 + index) * kspace, range(10, 32), repetition=index)
    ]
    with zsdugp.Cluster(dask[0], "cpu") as cluster:
        pixels = [image.data[0, 0] for image in run_pipeline(header, lines, FAST, cluster=cluster)]
    np.testing.assert_array_equal(pixels, reconstruct_offline(header, lines, preset="fast", device="cpu"))


def test_worker_warning_is_logged_by_the_client(dask, caplog):
    kspace = (
        simulate_head_scan(coil_count=2).kspace * Pattern(6, 6 / 8, n_calibration_lines=8).embedded_lines(96)[:, None]
    )
    with zsdugp.Cluster(dask[0], "cpu") as cluster:
        zsdugp.reconstruct(kspace[None, :, None], settings=FAST.replace(method="sense"), cluster=cluster)
    assert "higher than the number of coils" in caplog.text


def test_cluster_result_is_unchanged_after_worker_failure(dask):
    address, workers = dask
    with zsdugp.Cluster(address, "cpu") as cluster:
        start = time.monotonic()

        def kill_one(_):
            if time.monotonic() > start + 0.3:
                workers[0].kill()

        result = zsdugp.reconstruct(make_slices(6), settings=FAST, progress=kill_one, cluster=cluster)
    assert workers[0].wait(10) != 0
    np.testing.assert_array_equal(result.image, zsdugp.reconstruct(make_slices(6), settings=FAST).image)


def test_wait_for_workers_times_out(dask, monkeypatch):
    monkeypatch.setattr("zsdugp.execution.cluster._WORKER_TIMEOUT_S", 0.5)
    with zsdugp.Cluster(dask[0], "cpu") as cluster, pytest.raises(zsdugp.ClusterError, match="has no worker"):
        zsdugp.reconstruct(make_slices(2), progress=lambda _: [worker.kill() for worker in dask[1]], cluster=cluster)


@pytest.mark.parametrize("is_listening", [False, True])
def test_port_without_scheduler_gives_a_one_line_error(tmp_path, is_listening):
    program = (
        "import zsdugp.execution.cluster as c; c._CONNECT_TIMEOUT_S = 0.5; from gadget.cli.main import main; main()"
    )
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if is_listening:
            silent.listen()
        options = "-o", tmp_path / "out.h5", "--scheduler", f"127.0.0.1:{silent.getsockname()[1]}"
        command = [sys.executable, "-c", program, "recon", "a.h5", *options]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n"), "no dask scheduler answers" in result.stderr) == (1, 1, True)


def test_scheduler_without_the_package_is_a_cluster_error(tmp_path):
    (tmp_path / "zsdugp.py").write_text("raise ModuleNotFoundError('zsdugp')")
    loopback = "--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
    command = [sys.executable, "-m", "dask", "scheduler", *loopback]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "Scheduler at:" in line)
            with pytest.raises(zsdugp.ClusterError, match="the scheduler lacks zsdugp"):
                zsdugp.Cluster(address, "cpu")
        finally:
            process.kill()
