import json
from pathlib import Path

from gadget.cli import demo


def test_diffusion_demo_beats_pocs_and_writes_bids_files(cli, monkeypatch):
    monkeypatch.setattr(demo, "_DIFFUSION_SHAPE", (48, 48))
    monkeypatch.setattr(demo, "_DIRECTION_COUNT", 6)
    status, output, _ = cli("demo", "--diffusion", "--preset", "fast")
    errors = json.loads(Path("zsdugp-demo/diffusion_metrics.json").read_text())["map_errors"]
    assert (status, "simulated" in output) == (0, True)
    assert all(errors["zsdugp"][name]["nrmse"] < errors["pocs"][name]["nrmse"] for name in ("ADC", "FA"))
    assert {"diffusion_maps.png", "simulated_dwi.bvec"} < {path.name for path in Path("zsdugp-demo").iterdir()}


def test_demo_scans_are_mutually_exclusive(cli):
    status, _, error = cli("demo", "--diffusion", "--qalas")
    assert status != 0 and "--qalas and --diffusion are mutually exclusive" in error
