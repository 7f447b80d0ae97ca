import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gadget.cli.app import run_command

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate-device", action="store_true", help="run the tests that are marked emulated")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")
    if item.get_closest_marker("emulated") and not item.config.getoption("--emulate-device"):
        pytest.skip("the emulated device is slow and changes torch for the whole process; pass --emulate-device")


@pytest.fixture(autouse=True)
def freeze_garbage_collector(request):
    """A server collects garbage after each scan, which is slow unless frozen. Hypothesis must find its own objects."""
    if request.node.get_closest_marker("hypothesis"):
        gc.unfreeze()
    else:
        gc.freeze()


@pytest.fixture(scope="session")
def reference_data():
    directory = os.environ.get("ZSDUGP_REFERENCE_DATA")
    if not directory:
        pytest.skip("ZSDUGP_REFERENCE_DATA does not name a directory of real scans")
    return Path(directory)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in an empty directory, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_command([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return invoke_command
