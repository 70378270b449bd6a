"""Figures in one colour-blind-safe style, with one colour for each algorithm."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedlib.data.federation import Federation
from fedlib.engine.training import Run
from fedlib.selection.fingerprints import Fingerprint

# From the palettes of Okabe and Ito, and of Paul Tol.
COLOURS = {
    "fedavg": "#333333",
    "feddyn": "#0072B2",
    "fedrs": "#D55E00",
    "scaffold": "#009E73",
    "fedlc": "#CC79A7",
    "fedavgm": "#E69F00",
    "fedprox": "#56B4E9",
    "moon": "#882255",
    "harmofl": "#999933",
    "fednova": "#332288",
    "fedadam": "#44AA99",
    "fedyogi": "#AA4499",
}
# For whatever is not a built-in algorithm.
OTHER_COLOURS = ["#004488", "#DDAA33", "#BB5566", "#999999", "#6699CC", "#997700"]
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=OTHER_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.dpi": 100,
    "font.size": 9,
    "image.cmap": "cividis",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@contextmanager
def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (3.2, 2.6), **options: Any
) -> Iterator[tuple[Figure, np.ndarray]]:
    """A figure in the library's style, and its axes as a flat array. `size` is one panel's."""
    with plt.rc_context(STYLE):
        whole = (size[0] * columns, size[1] * rows)
        figure, axes = plt.subplots(rows, columns, figsize=whole, squeeze=False, **options)
        try:
            yield figure, axes.ravel()
        finally:
            plt.close(figure)  # or a notebook would show it twice


def label_counts(federations: Federation | Mapping[str, Federation | pd.DataFrame]) -> Figure:
    """How many samples of each class each client holds."""
    if isinstance(federations, Federation):
        federations = {str(federations): federations}
    columns = min(2, len(federations))
    with panels(-(-len(federations) // columns), columns, (5, 2.9)) as (figure, axes):
        for ax, (title, source) in zip(axes, federations.items(), strict=False):
            counts = source.label_counts if isinstance(source, Federation) else source
            image = ax.imshow(
                counts.T, cmap="Blues", aspect="auto", vmin=0, interpolation="nearest"
            )
            figure.colorbar(image, label="samples")
            for axis, names in ((ax.xaxis, counts.index), (ax.yaxis, counts.columns)):
                shown = range(0, len(names), -(-len(names) // 20))
                axis.set_ticks(shown, [_text(names[position]) for position in shown], fontsize=8)
            if max(len(str(name)) for name in counts.index) > 2:
                ax.tick_params("x", labelrotation=90)
            ax.set(title=_text(title), xlabel="client")
        for ax in axes[len(federations) :]:
            ax.remove()
    return figure


def curves(
    runs: Run | list[Run] | pd.DataFrame,
    column: str | None = None,
    row: str | None = None,
    dashes: str | None = None,
) -> Figure:
    """Accuracy by round, from runs or from `fl.curves`. A band spans the seeds of one line."""
    import seaborn

    if not isinstance(runs, pd.DataFrame):
        listed = [runs] if isinstance(runs, Run) else runs
        runs = pd.concat([r.history.assign(algorithm=r.algorithm.name) for r in listed])
    data = runs.assign(accuracy=100 * runs["accuracy"]).reset_index(drop=True)
    others = itertools.cycle(OTHER_COLOURS[2:])  # the first is too near FedAvg's
    palette = {name: COLOURS.get(name) or next(others) for name in data["algorithm"].unique()}
    levels = [data[key].unique() if key else [None] for key in (row, column)]
    size = (2.7, 2.4) if row or column else (5.5, 3.3)
    with panels(len(levels[0]), len(levels[1]), size, sharex=True, sharey=True) as (figure, axes):
        legend: dict[str, Any] = {}
        for ax, cell in zip(axes, pd.MultiIndex.from_product(levels), strict=True):
            chosen = {key: value for key, value in zip((row, column), cell, strict=True) if key}
            part = data[(data[list(chosen)] == pd.Series(chosen)).all(axis=1)]
            lines = {"hue": "algorithm", "style": dashes, "palette": palette, "ax": ax}
            band = {"errorbar": ("pi", 100), "err_kws": {"alpha": 0.12, "linewidth": 0}}
            seaborn.lineplot(part, x="round", y="accuracy", **lines, **band)
            legend.update(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
            ax.legend([], []).remove()
            ax.set(title=", ".join(map(_text, chosen.values())), ylabel="test accuracy (%)")
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            ax.label_outer()
        names = [] if "algorithm" in (row, column) else [n for n in palette if n in legend]
        names += [str(name) for name in data[dashes].unique()] if dashes else []
        above: Any = {"loc": "outside upper center", "ncols": 6 if row or column else 4}
        figure.legend([legend[name] for name in names], names, **above)
    return figure


def fingerprints(named: Mapping[str, Fingerprint]) -> Figure:
    """The direction of U, which is what similarity compares, beside the subsets' mean accuracy."""
    with panels(1, 2, (4.2, 3)) as (figure, (left, right)):
        for name, found in named.items():
            sizes, length = np.arange(len(found.means)) + 1, np.linalg.norm(found.variances)
            left.plot(sizes, found.variances / (length or 1), ".-", label=_text(name))
            right.plot(sizes, 100 * found.means, ".-")
        left.set(xlabel="clients averaged", ylabel="variance of accuracy, scaled to length 1")
        right.set(xlabel="clients averaged", ylabel="mean accuracy (%)")
        for ax in (left, right):
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        left.legend()
    return figure


def _text(name: object) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return str(name).replace("$", r"\$")
