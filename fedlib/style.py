"""One colour-blind-safe look for every figure, with one colour for each algorithm."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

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
    "fedbn": "#117733",
    "fedper": "#CC6677",
    "alone": "#999999",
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
    "figure.facecolor": "white",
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


def line_colours(lines: Mapping[str, str]) -> dict[str, str]:
    """An algorithm's first line has its colour."""
    owned = {COLOURS.get(algorithm.partition(":")[0]) for algorithm in lines.values()}
    others = itertools.cycle(c for c in OTHER_COLOURS[2:] + OTHER_COLOURS[:2] if c not in owned)
    palette: dict[str, str] = {}
    for line, algorithm in lines.items():
        own = COLOURS.get(algorithm.partition(":")[0])
        palette[line] = own if own and own not in palette.values() else next(others)
    return palette


def by_round(ax: Axes, ylabel: str) -> None:
    """Finish a panel of curves."""
    ax.set(xlabel="round", ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    for line in ax.lines:
        if len(line.get_xydata()) == 1:  # type: ignore[arg-type]
            line.set_marker("o")


def add_legend(figure: Figure, key: Mapping[str, Line2D]) -> None:
    longest = max((len(name) for name in key), default=0)
    columns = max(1, int(figure.get_figwidth() * 13 // (8 + longest)))
    figure.legend(key.values(), map(literal, key), loc="outside upper center", ncols=columns)


def literal(name: object) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return str(name).replace("$", r"\$")
