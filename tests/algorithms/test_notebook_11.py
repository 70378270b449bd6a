"""What notebook 11 says of its live runs is true of them."""

import json

import matplotlib
import numpy as np

import common


def test_its_findings():
    path = common.ROOT / "notebooks/11_threats_and_budgets.ipynb"
    scope, prose = {}, ""
    with matplotlib.rc_context():
        for cell in json.loads(path.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), scope)
            else:
                prose += "".join(cell["source"])

    attacked = scope["attacked"].pivot_table("accuracy", "attackers", "rule")
    assert attacked["mean"][20] < 12
    assert attacked["mean"][0] - attacked["median"][20] < 5
    assert attacked["trimmed"][20] > 85 > 35 > attacked["trimmed"][30]
    assert attacked.loc[0].idxmin() == "krum"
    assert np.ptp(attacked["krum"]) < 5

    spent = scope["spent"].pivot_table("accuracy", "epsilon", "clients")
    assert f"At ε = {spent.index[1]:.1f}," in prose
    assert spent[700].iloc[1] > 75 > 25 > spent[4].max()

    runs = {keep: [scope["compressed"][keep, seed] for seed in (0, 1)] for keep in (1, 0.1, 0.01)}
    scores = {keep: 100 * np.mean([run.score for run in pair]) for keep, pair in runs.items()}
    sent = {keep: pair[0].history["megabytes"].iloc[-1] for keep, pair in runs.items()}
    assert scores[1] - scores[0.1] < 3 < 10 < scores[1] - scores[0.01]
    assert f"saves {1 - sent[0.1] / sent[1]:.0%} of the traffic" in prose
    assert f"a hundredth saves {1 - sent[0.01] / sent[1]:.0%}" in prose
    assert f"{sent[1] / (2 * sent[0.01] - sent[1]):.0f} times smaller" in prose
