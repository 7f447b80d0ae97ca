"""DICOM and meta attributes that come from the header."""

import shutil
import subprocess
from pathlib import Path

import pydicom
import pytest

import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions, make_header_xml, simulate_head_scan
from tests.scans import run_pipeline

SHAPE = (16, 12)
KSPACE = simulate_head_scan(SHAPE, 1).kspace


def make_header(elements, vendor=None):
    return make_header_xml(SHAPE, vendor=vendor).replace(b"</ismrmrdHeader>", f"{elements}</ismrmrdHeader>".encode())


def convert_to_dicom(cli, header, lines):
    write_scan(Path("scan.h5"), header, lines)
    assert cli("recon", "scan.h5", "-o", "out.dcm", "--method", "zero-fill")[0] == 0
    return [pydicom.dcmread(path) for path in sorted(Path("out.dcm").iterdir())]


@pytest.mark.parametrize(("vendor", "trigger_times_ms"), [("SIEMENS", [10, 50]), ("Other", [None, None])])
def test_dicom_describes_protocol_inversion_and_trigger(cli, vendor, trigger_times_ms):
    measurement = f"<initialSeriesNumber>7</initialSeriesNumber><protocolName>{'cine' * 20}</protocolName>"
    elements = f"<measurementInformation>{measurement}</measurementInformation>"
    header = make_header(elements + "<sequenceParameters><TI>900</TI></sequenceParameters>", vendor)
    lines = [
        line
        for phase in (0, 1)
        for line in make_acquisitions(KSPACE, phase=phase, physiology_time_stamp=(4 + 16 * phase, 0, 0))
    ]
    datasets = convert_to_dicom(cli, header, lines)
    assert [dataset.get("TriggerTime") for dataset in datasets] == trigger_times_ms
    assert (datasets[0].InversionTime, datasets[0].SeriesNumber) == (900, 7001)
    assert datasets[0].SeriesDescription == ("cine" * 20)[:54] + "_ZERO-FILL"
    if shutil.which("dciodvfy"):
        assert b"Error" not in subprocess.run(["dciodvfy", datasets[0].filename], capture_output=True).stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("A\u00a0B^C\u3000D", "A B^C D"), ("A^B=山田^太郎=やまだ", "A^B=山田^太郎=やまだ"), ("A=B=C=D", "A=B=C")],
)
def test_dicom_patient_name_keeps_words_and_component_groups(cli, name, expected):
    header = make_header("").replace(b"Private^Name", name.encode())
    (dataset,) = convert_to_dicom(cli, header, make_acquisitions(KSPACE))
    assert str(dataset.PatientName) == expected


@pytest.mark.parametrize(
    ("counter", "expected"), [("contrast", [("2", "100"), ("4", "200")]), ("set", [("2", None)] * 2)]
)
def test_meta_has_the_echo_and_inversion_time_of_its_contrast(counter, expected):
    header = make_header("<sequenceParameters><TE>2</TE><TE>4</TE><TI>100</TI><TI>200</TI></sequenceParameters>")
    lines = [line for index in (0, 1) for line in make_acquisitions(KSPACE, **{counter: index})]
    images = run_pipeline(header, lines, zsdugp.Settings(method="zero-fill"))
    assert [(image.meta["EchoTime"], image.meta.get("InversionTime")) for image in images] == expected


def convert_scan_with(cli, measurement="", elements="", vendor="SIEMENS", patient=b"Private^Name", **fields):
    """Return the one data set of a scan whose header has `elements`, and `measurement` in `measurementInformation`."""
    shutil.rmtree("out.dcm", ignore_errors=True)
    header = make_header(f"<measurementInformation>{measurement}</measurementInformation>{elements}", vendor)
    (dataset,) = convert_to_dicom(cli, header.replace(b"Private^Name", patient), make_acquisitions(KSPACE, **fields))
    if shutil.which("dciodvfy"):
        assert b"Error" not in subprocess.run(["dciodvfy", dataset.filename], capture_output=True).stderr
    return dataset


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("<sequence_type>Flash</sequence_type><TI>900</TI>", (["GR", "IR"], "SP")),
        ("<sequence_type>SSFP</sequence_type>", ("GR", "SS")),
        ("<sequence_type>TurboSpinEcho</sequence_type>", ("SE", "SK")),
        ("<sequence_type>se_2d</sequence_type>", ("SE", "NONE")),
        ("<sequence_type>EPI</sequence_type><TR>2000</TR>", ("EP", "SK")),
        ("<sequence_type>Pulseq</sequence_type>", ("RM", "NONE")),
    ],
)
def test_dicom_scanning_sequence_follows_sequence_type(cli, parameters, expected):
    dataset = convert_scan_with(cli, elements=f"<sequenceParameters>{parameters}</sequenceParameters>")
    assert (dataset.ScanningSequence, dataset.SequenceVariant) == expected
    assert dataset.ImageType[:3] == ["ORIGINAL", "PRIMARY", "M"]


def test_dicom_dates_come_from_the_header_and_siemens_time_stamps(cli):
    measurement = "<seriesDate>2025-12-31</seriesDate><seriesTime>23:59:30</seriesTime>"
    dataset = convert_scan_with(cli, measurement, acquisition_time_stamp=24_600)
    assert (dataset.StudyDate, dataset.SeriesDate, dataset.SeriesTime) == ("20251231", "20251231", "235930")
    assert (dataset.AcquisitionDate, dataset.AcquisitionTime) == ("20260101", "000101.500")
    study = "<studyInformation><studyDate>2025-03-04</studyDate><studyTime>10:11:12</studyTime></studyInformation>"
    dataset = convert_scan_with(cli, "<seriesDate>2025-13-01</seriesDate>", study, "Other", acquisition_time_stamp=9)
    assert (dataset.SeriesDate, dataset.ContentTime, dataset.get("AcquisitionTime")) == ("20250304", "101112", None)
    dataset = convert_scan_with(cli, "", study, acquisition_time_stamp=11 * 1_440_000)
    assert (dataset.StudyTime, dataset.SeriesDate, dataset.SeriesTime) == ("101112", "20250304", "110000.000")


def test_dicom_scans_of_one_exam_share_a_study_and_sort_by_measurement(cli):
    def convert_measurement(measurement_id, **arguments):
        return convert_scan_with(cli, f"<measurementID>{measurement_id}</measurementID>", **arguments)

    first, second = convert_measurement("45_10_11_98"), convert_measurement("45_10_11_102")
    assert (first.SeriesNumber, second.SeriesNumber) == (98001, 102001)
    assert first.StudyInstanceUID == second.StudyInstanceUID
    others = [convert_measurement(text) for text in ("45_10_12_98", "45_0_0_98", "45_0_0_99")]
    others.append(convert_measurement("45_10_11_98", patient=b"Other^Name"))
    assert len({dataset.StudyInstanceUID for dataset in (first, *others)}) == 5
