import numpy as np
import pytest

import zsdugp
from tests.helpers import nrmse, rss, simulate_head_scan
from zsdugp.methods import paper
from zsdugp.simulation.patterns import Pattern


def run_paper(kspace, **changes):
    return zsdugp.reconstruct(kspace[:, :, None], settings=zsdugp.Settings(method="paper", **changes)).image[:, 0]


@pytest.mark.parametrize(("coil_count", "acceleration"), [(1, 1), (8, 2)])
def test_paper_reconstructs_two_contrasts_with_opposite_halves(coil_count, acceleration):
    full = np.stack([simulate_head_scan((64, 60), coil_count, 200).kspace * gain for gain in (1, 0.6)])
    masks = np.stack([Pattern(acceleration, 6 / 8, side, 16).embedded_lines(64) for side in ("early", "late")])
    images = run_paper(full * masks[:, None, :, None], paper_rounds=2, paper_steps=25)
    for image, kspace in zip(images, full, strict=True):
        assert nrmse(abs(image), rss(kspace)) < 0.12


@pytest.mark.parametrize(("tolerance", "step_count"), [(0, 6), (0.9, 2)])
def test_step_count_follows_schedule_until_convergence(tolerance, step_count, monkeypatch):
    steps, step = [], paper.Adam.step
    monkeypatch.setattr(paper.Adam, "step", lambda *arguments: steps.append(step(*arguments)))
    run_paper(simulate_head_scan((32, 32), 1).kspace[None], paper_rounds=3, paper_steps=2, paper_tolerance=tolerance)
    assert len(steps) == step_count


def test_defaults_match_published_schedule():
    settings = zsdugp.Settings()
    assert (settings.paper_rounds, settings.paper_steps, settings.paper_lambda) == (15, 1000, 0.1)
