import re

import matplotlib
import numpy as np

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
    run = fl.train(
        fl.Federation(fl.Dataset(x, y, x, y, clients=sorted(y))), recipe=fl.Recipe(rounds=9)
    )
    assert run.confusion.to_numpy().tolist() == (20 * np.eye(3)).tolist()
    for figure in (
        fl.plots.confusion(run),
        fl.plots.clients(run),
        fl.plots.clients(fl.baselines(run)),
    ):
        figure.savefig(tmp_path / "figure.png")
        assert r"\$\oops{\$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
