"""`zsdugp inspect`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.image import imread

from gadget.sinks.hdf5 import write_scan
from tests.helpers import make_acquisitions, make_random_complex
from tests.scans import CALIBRATION_ONLY, KSPACE, make_partial_fourier_scan, make_scan_header, make_volume_acquisitions


def test_slice_summary_and_mask_show_the_sampling_and_omit_the_patient_name(cli):
    lines = make_acquisitions(KSPACE[:, 16:, 14:], range(0, 48, 2), center_sample=14)
    lines += make_acquisitions(KSPACE[:, 20:44], flags=CALIBRATION_ONLY)
    subject = "<subjectInformation><patientName>Private</patientName></subjectInformation><measurementInformation>"
    write_scan(Path("scan.h5"), make_scan_header(mode="separate", replace=("<measurementInformation>", subject)), lines)
    status, text, errors = cli("inspect", "scan.h5", "--mask", "mask.png")
    assert (status, errors, "Private" in text) == (0, "", False)
    for part in (
        "6 coils",
        "2x acceleration",
        "0.75 along x, early",
        "0.75 along y, early",
        "separate, 24 lines",
        "puts it at 16",
    ):
        assert part in text
    assert abs((imread("mask.png") == 1).sum() / (256 * 224) - 0.75 * 0.75 / 2) < 0.01


def test_volume_summary_as_json_gives_the_sampling_of_each_axis(cli):
    z, y = np.indices((24, 40))
    acquired = (
        (((y % 2 == 0) & ((z + y // 2) % 2 == 0)) | ((abs(z - 11.5) < 4) & (abs(y - 19.5) < 4)))
        & (z < 18)
        & (abs(y - 20) < 16)
    )
    write_scan(
        Path("scan.h5"),
        make_scan_header((24, 40, 16)),
        make_volume_acquisitions(make_random_complex(2, 24, 40, 16), acquired),
    )
    summary = json.loads(cli("inspect", "scan.h5", "--json")[1])
    ((sampling,),) = (series["sampling"] for series in summary["series"])
    assert (sampling["acceleration"], sampling["z"]["skipped"], sampling["z"]["fraction"]) == (4, "late", 0.75)
    assert (sampling["y"]["skipped"], sampling["y"]["resolution"]) == (None, 0.75)
    assert summary["series"][0]["encoded_matrix"] == [16, 40, 24]
    assert summary["repairs"] == []
    assert 0.3 < summary["memory_gb"] < 1


def test_inspect_does_not_import_torch_and_refuses_unsupported_scans(cli):
    write_scan(Path("scan.h5"), make_scan_header(), make_partial_fourier_scan())
    program = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules));"
    program += "from gadget.cli.main import main; main()"
    assert subprocess.check_output([sys.executable, "-c", program, "inspect", "scan.h5"], text=True).endswith("False\n")
    write_scan(Path("radial.h5"), make_scan_header(replace=("cartesian", "radial")), make_partial_fourier_scan())
    assert cli("inspect", "radial.h5")[:2] == (1, "")
