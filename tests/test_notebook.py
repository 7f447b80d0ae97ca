import json
from pathlib import Path

import matplotlib.pyplot as plt


def test_example_notebook_runs_and_ranks_the_default_method_first(tmp_path, monkeypatch):
    cells = json.loads((Path(__file__).parents[1] / "docs/example.ipynb").read_text())["cells"]
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    variables = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    plt.close("all")
    assert min(variables["errors"], key=variables["errors"].get) == "zsdugp"
    assert variables["image"].data.shape == (1, 1, 128, 96)
