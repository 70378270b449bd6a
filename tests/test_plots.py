import re
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd

import fedlib as fl

from support import blobs, small_recipe

AWKWARD = [r"$\oops{$", "<b>bold</b>", "a & b"]


def test_class_names_stay_text(tmp_path):
    x, y = np.zeros((30, 2)), AWKWARD * 10
    federation = fl.Federation(fl.Dataset(x, y, x, y), fl.partition.ById(y))
    for markup in (federation._repr_html_(), federation.label_counts._repr_html_()):
        assert "<b>bold" not in markup
        assert "&lt;b&gt;bold" in markup
        assert not re.search(r"\$[^<]*\$", markup)  # which MathJax would typeset
    figure = fl.plots.label_counts(federation)
    figure.savefig(tmp_path / "counts.png")  # a formula would fail to parse
    shown = [label.get_text().replace(r"\$", "$") for label in figure.axes[0].get_yticklabels()]
    assert shown == sorted(AWKWARD)


def test_each_algorithm_keeps_its_colour_and_the_style_does_not_leak():
    assert set(fl.plots.COLOURS) == set(fl.algorithms.BY_NAME)
    assert len(set(fl.plots.COLOURS.values())) == len(fl.algorithms.ALL)
    runs = [fl.train(blobs(), name, small_recipe()) for name in ("fedrs", "fedavg")]
    before = matplotlib.rcParams["font.size"]
    [legend] = fl.plots.curves(runs).legends
    colours = [line.get_color() for line in legend.get_lines()]
    assert list(map(matplotlib.colors.to_hex, colours)) == ["#d55e00", "#333333"]
    assert matplotlib.rcParams["font.size"] == before


def test_different_work_gets_different_lines_and_seeds_share_one():
    work = [
        ("fedprox:mu=0.001", 0.05, 0),
        ("fedprox:mu=1", 0.05, 0),
        ("fedprox:mu=1", 0.05, 1),
        ("fedprox:mu=1", 0.2, 0),
    ]
    jobs = [fl.Job(blobs(), a, small_recipe(learning_rate=rate), seed) for a, rate, seed in work]
    runs = [fl.train(job.federation, job.algorithm, job.recipe, job.seed) for job in jobs]
    for source in (runs, fl.curves(fl.sweep(jobs))):
        figure = fl.plots.curves(source)
        assert len({line.get_color() for line in figure.axes[0].lines}) == 3
        assert figure.legends[0].texts[2].get_text() == "fedprox:mu=1, learning_rate 0.2"


def test_confusion_and_clients_keep_names_as_text(tmp_path):
    x, y = np.eye(3)[np.arange(60) % 3], AWKWARD * 20
    data = fl.Dataset(x, y, x, y, clients=sorted(y), test_clients=sorted(y))
    run = fl.train(fl.Federation(data), recipe=fl.Recipe(rounds=9))
    assert run.confusion.to_numpy().tolist() == (20 * np.eye(3)).tolist()
    for figure in (
        fl.plots.confusion(run),
        fl.plots.clients(run),
        fl.plots.clients(fl.baselines(run)),
    ):
        figure.savefig(tmp_path / "figure.png")
        assert r"\$\oops{\$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]


def test_a_line_is_the_mean_of_its_seeds_and_a_band_spans_them(tmp_path):
    rows = [
        {"algorithm": "fedavg", "skew": skew, "net": net, "seed": seed, "round": round_}
        | {"accuracy": (round_ + seed**2) / 10, "logged": round_ + seed}
        for skew, net in [(AWKWARD[0], "a"), (AWKWARD[0], AWKWARD[0]), ("even", "a")]
        for seed in (0, 1, 2)
        for round_ in (1, 2)
    ]
    figure = fl.plots.curves(pd.DataFrame(rows), column="skew", dashes="net")
    figure.savefig(tmp_path / "figure.png")
    assert [len(ax.lines) for ax in figure.axes] == [2, 1]
    assert [text.get_text() for text in figure.legends[0].texts] == ["fedavg", "a", r"\$\oops{\$"]
    [line], [band] = figure.axes[1].lines, figure.axes[1].collections
    np.testing.assert_allclose(line.get_ydata(), [80 / 3, 110 / 3])
    assert set(band.get_paths()[0].vertices[:, 1].round()) == {10, 20, 50, 60}


def test_saving_a_run_imports_neither_the_plots_nor_what_they_need(tmp_path):
    code = (
        "import sys, fedlib as fl\n"
        "federation = fl.Federation('digits', fl.partition.IID())\n"
        "run = fl.train(federation, recipe=fl.Recipe('mlp:4', 1))\n"
        "fl.save(run, sys.argv[1])\n"
        "assert not {'fedlib.plots', 'fedlib.selection', 'seaborn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
