"""The commands on QALAS scans."""

import json
from pathlib import Path

import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated import simulate_qalas_acquisitions, simulate_qalas_header
from tests.helpers import simulate_qalas_scan
from tests.qalas_scans import (
    FAST_OPTIONS,
    HEADER,
    HEADER_WITHOUT_TIMING,
    SHAPE,
    make_qalas_acquisitions,
    reconstruct_maps,
)
from zsdugp.simulation.head import Tissue
from zsdugp.simulation.qalas import paper_masks, simulate_qalas_lines


def test_low_resolution_b1_map_is_resampled_to_the_image(cli):
    write_scan(Path("scan.h5"), HEADER, make_qalas_acquisitions())
    np.save("b1.npy", np.where(np.arange(12)[:, None] < 6, 1.0, 0.7) * np.ones(10))
    assert cli("recon", "scan.h5", "-o", "out.npy", "--b1", "b1.npy", *FAST_OPTIONS)[0] == 0
    ratio = np.load("out_T1map.npy")[0, 0, :, 12] / reconstruct_maps()[0, :, 12].clip(1)
    np.testing.assert_allclose(ratio[14:20], 1, atol=1e-3)
    assert abs(ratio[28:34] - 1).min() > 0.01
    np.save("b1.npy", np.ones((10, 20)))
    assert "the B1 map has shape" in cli("recon", "scan.h5", "-o", "out.npy", "--b1", "b1.npy", *FAST_OPTIONS)[2]


def test_scan_without_timing_gives_no_maps(cli):
    header = HEADER_WITHOUT_TIMING.replace(
        b"<patientPosition>", b"<protocolName>3D-QALAS</protocolName><patientPosition>"
    )
    write_scan(Path("scan.h5"), header, make_qalas_acquisitions())
    status, _, errors = cli("recon", "scan.h5", "-o", "out.npy", *FAST_OPTIONS)
    assert (status, "timing is unknown" in errors, Path("out_T1map.npy").exists()) == (0, True, False)
    assert "also need qalas_cycle_ms" in cli("recon", "scan.h5", "-o", "out.npy", "--qalas-echoes", "128")[2]
    assert cli("recon", "scan.h5", "-o", "out.npy", "--qalas", "published", *FAST_OPTIONS)[0] == 0
    np.testing.assert_array_equal(np.load("out_T1map.npy")[0, 0], reconstruct_maps()[0])
    assert "out_T1map.npy is stale" in cli("recon", "scan.h5", "-o", "out.npy", *FAST_OPTIONS)[2]


def test_inspect_prints_the_timing_and_refuses_an_invalid_one(cli):
    write_scan(Path("scan.h5"), HEADER, make_qalas_acquisitions())
    assert "cycle_ms 4500, gap_ms 900" in cli("inspect", "scan.h5")[1]
    assert "give degrees" in cli("inspect", "scan.h5", "--qalas-flip-deg", "0.07")[2]


@pytest.mark.parametrize("memory_gb", ["2", "0.005"])
def test_volume_gives_maps_under_any_memory_limit(cli, memory_gb):
    masks = paper_masks(SHAPE, 2.5)
    lines, noise = simulate_qalas_lines(masks, np.linspace(-0.2, 0.2, 8), coil_count=6)
    write_scan(Path("scan.h5"), simulate_qalas_header((*SHAPE, 8), 4), simulate_qalas_acquisitions(lines, masks, noise))
    assert cli("recon", "scan.h5", "-o", "out.npy", "--preset", "fast", "--volume-memory-gb", memory_gb)[0] == 0
    t1_ms = np.load("out_T1map.npy")[0]
    assert t1_ms.shape == (*SHAPE, 8)
    np.testing.assert_allclose(np.median(t1_ms[simulate_qalas_scan().tissue == Tissue.WHITE], 0), 880, rtol=0.08)


def test_qalas_demo_is_accurate_and_labelled_as_simulated(cli):
    status, output, _ = cli("demo", "--qalas", "--preset", "fast")
    metrics = json.loads(Path("zsdugp-demo/qalas_metrics.json").read_text())
    assert (status, "simulated" in output, metrics["simulated"]) == (0, True, True)
    assert metrics["nrmse"] < 0.07
    assert all(abs(median["found"] / median["true"] - 1) < 0.035 for median in metrics["median_ms"].values())
    assert {"qalas_maps.png", "qalas_contrasts.png"} < {path.name for path in Path("zsdugp-demo").iterdir()}
