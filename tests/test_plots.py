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
    assert len(set(fl.plots.COLOURS.values())) == 12
    runs = [fl.train(blobs(), name, small_recipe()) for name in ("fedrs", "fedavg")]
    before = matplotlib.rcParams["font.size"]
    [legend] = fl.plots.curves(runs).legends
    colours = [line.get_color() for line in legend.get_lines()]
    assert list(map(matplotlib.colors.to_hex, colours)) == ["#d55e00", "#333333"]
    assert matplotlib.rcParams["font.size"] == before
