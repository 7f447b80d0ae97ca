"""The parts of GPU execution that can be checked without a GPU."""

import subprocess
import sys
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from zsdugp.backend import cuda

# Torch cannot reset these settings to their initial state, so they are changed in another process.
PRECISION_PROGRAM = """
from torch import backends
from zsdugp.backend.cuda import use_reproducible_cudnn

owners = backends, backends.cudnn, backends.cudnn.conv
for owner, precision in [(backends, "none"), *((owner, value) for owner in owners for value in ("ieee", "tf32"))]:
    owner.fp32_precision = precision
    expected = [each.fp32_precision for each in owners]
    with use_reproducible_cudnn():
        assert (backends.cudnn.conv.fp32_precision, backends.cudnn.deterministic) == ("ieee", True)
    assert [each.fp32_precision for each in owners] == expected
    assert not backends.cudnn.deterministic
"""


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has no fp32_precision")
def test_cudnn_settings_are_overridden_and_restored_for_any_fp32_precision():
    subprocess.run([sys.executable, "-c", PRECISION_PROGRAM], cwd=Path(__file__).parents[3], check=True)


def test_prefetched_work_has_the_context_of_its_caller(monkeypatch):
    monkeypatch.setattr(cuda, "_get_streams", lambda _: (Mock(), Mock()))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    session = ContextVar("session", default="none")
    session.set("scan")
    assert list(cuda.prefetch_batches((session.get() for _ in range(3)), torch.device("cuda"))) == ["scan"] * 3
