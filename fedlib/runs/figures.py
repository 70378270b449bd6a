"""The figures that are saved with a run, and in its report."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedlib import algorithms, metrics, style
from fedlib.runs.training import Run


def history(run: Run) -> Figure:
    name = algorithms.label(run.algorithm)
    colour = style.line_colours({name: name})[name]
    scored = run.history.dropna(subset=run.metric)
    with style.panels(size=(5.5, 3.3)) as (figure, [ax]):
        [line] = ax.plot(scored["round"], 100 * scored[run.metric], color=colour)
        style.by_round(ax, f"test {metrics.NAMES[run.metric]} (%)")
        style.add_legend(figure, {name: line})
    return figure


def gains(table: pd.DataFrame) -> Figure:
    """The intervals behind the verdicts of `fl.baselines`."""
    rows = np.arange(len(table))
    measures = [("auc_gain", 100, "AUC gained (points)"), ("loss_gain", 1, "log loss saved")]
    with style.panels(1, 2, (3.8, min(7, 1.2 + 0.25 * len(rows))), sharey=True) as (figure, axes):
        for ax, (name, unit, label) in zip(axes, measures, strict=True):
            ax.axvline(0, color="grey", linewidth=0.8)
            ax.hlines(rows, unit * table[f"{name}_low"], unit * table[f"{name}_high"], alpha=0.5)
            ax.plot(unit * table[name], rows, "o", markersize=5 if len(rows) < 40 else 2)
            ax.locator_params("x", nbins=5)
            ax.set(xlabel=f"{label} by joining", ylim=(len(rows) - 0.5, -0.5))
        named = rows[:: -math.ceil(len(rows) / 40)][::-1]
        names = [_shortened(str(name)) for name in table.index[named]]
        axes[0].set_yticks(named, map(style.literal, names))
    return figure


def _shortened(name: str) -> str:
    """Long names tend to differ at their ends."""
    return name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}"


def calibration(labels: np.ndarray, found: np.ndarray, class_names: tuple[str, ...]) -> Figure:
    """Of two classes, the second's probability; of more, that of the likeliest."""
    is_binary = len(class_names) == 2
    claimed = np.ones_like(labels) if is_binary else found.argmax(1)
    said = np.exp(found[np.arange(len(labels)), claimed])
    bins = np.array_split(said.argsort(), np.clip(len(said) // 30, 1, 10))
    means = 100 * np.array([(said[own].mean(), (labels == claimed)[own].mean()) for own in bins])
    what = style.literal(_shortened(class_names[1])) if is_binary else "the likeliest class"
    with style.panels(size=(4, 3.6)) as (figure, [ax]):
        ax.plot([0, means.max()], [0, means.max()], color="grey", linewidth=0.8)
        ax.plot(*means.T, "o-")
        ax.set(xlabel=f"probability given to {what} (%)", ylabel="how often it was so (%)")
    return figure
