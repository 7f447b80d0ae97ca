import json

import numpy as np

from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions, make_header_xml, nrmse, rss, simulate_head_scan
from tests.scans import NOISE, ZERO_FILL, make_scan_header, run_pipeline
from zsdugp.simulation.interference import add_sense_channels

SHAPE = (64, 96)
KSPACE = simulate_head_scan(SHAPE, 1, 20).kspace
CHANNELS = np.roll(add_sense_channels(KSPACE, 0.3, 0.005), 1, 0)
HEADER = make_header_xml(SHAPE)


def test_every_repetition_is_cancelled_and_records_the_reduction():
    acquisitions = make_acquisitions(CHANNELS, range(4), flags=NOISE)
    for repetition in range(2):
        acquisitions += make_acquisitions(CHANNELS, repetition=repetition)
    images = list(run_pipeline(HEADER, iter(acquisitions), ZERO_FILL))
    assert len(images) == 2
    for image in images:
        assert nrmse(image.data[0, 0], rss(KSPACE)) < 0.03
        assert json.loads(image.meta["zsdugp_tuning"])["emi_reduction_db"] > 10
    assert acquisitions[0].active_channels == 4


def test_setting_overrides_the_detection(caplog):
    def count_channels(header, emi_channels):
        settings = ZERO_FILL.replace(emi_channels=emi_channels)
        return preprocess_acquisitions(header, make_acquisitions(CHANNELS), settings)[0].active_channels

    high_field_header = make_scan_header(SHAPE)
    assert count_channels(HEADER, "none") == count_channels(high_field_header, "auto") == 4
    assert count_channels(high_field_header, "0,2") == 2
    assert not caplog.text
    assert count_channels(HEADER, "1") == 3
    assert "includes [1], with MR signal" in caplog.text


def test_array_scan_is_released_after_its_kspace_centre():
    lines = make_acquisitions(simulate_head_scan(SHAPE, 4, 20).kspace)
    source = iter(lines)
    assert next(iter(preprocess_acquisitions(HEADER, source, ZERO_FILL))) is lines[0]
    assert next(source) is lines[36]


def test_inspect_shows_the_role_of_each_channel(cli, tmp_path):
    write_scan(tmp_path / "scan.h5", HEADER, make_acquisitions(CHANNELS))
    assert "1 imaging, 0,2,3 EMI sense" in cli("inspect", "scan.h5")[1]
    (series,) = json.loads(cli("inspect", "scan.h5", "--json")[1])["series"]
    assert series["channel_roles"] == ["emi", "imaging", "emi", "emi"]


def test_evaluate_removes_named_sense_channels_once(cli, tmp_path):
    write_scan(tmp_path / "scan.h5", HEADER, make_acquisitions(CHANNELS))
    assert cli("evaluate", "scan.h5", "--method", "zero-fill", "--emi-channels", "0,2,3")[0] == 0
