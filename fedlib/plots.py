"""Figures of federations, runs, searches and fingerprints.

seaborn is slow to import, so only the functions that draw with it do so.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedlib import metrics, style
from fedlib.algorithms.context import USUAL_COLUMNS
from fedlib.data.federation import Federation
from fedlib.errors import check_choice
from fedlib.runs import figures, keys
from fedlib.runs.training import Run
from fedlib.selection.comparison import Comparison
from fedlib.selection.fingerprints import Fingerprint
from fedlib.selection.searching import Search
from fedlib.style import COLOURS, OTHER_COLOURS, STYLE, literal, panels
from fedlib.sweeps.tables import FOUND, about_each, joined

__all__ = [
    "COLOURS",
    "OTHER_COLOURS",
    "STYLE",
    "clients",
    "comparison",
    "confusion",
    "curves",
    "fingerprints",
    "label_counts",
    "panels",
    "trials",
]
DASHES = [(1, 0), (3.7, 1.6), (1, 1.65), (6.4, 1.6, 1, 1.6)]


def label_counts(federations: Federation | Mapping[str, Federation | pd.DataFrame]) -> Figure:
    """How many samples of each class each client holds."""
    if isinstance(federations, Federation):
        federations = {str(federations): federations}
    columns = min(2, len(federations))
    with panels(math.ceil(len(federations) / columns), columns, (5, 2.9)) as (figure, axes):
        for ax, (title, source) in zip(axes, federations.items(), strict=False):
            counts = source.label_counts if isinstance(source, Federation) else source
            _heat_map(ax, counts.T, "samples")
            ax.set(title=literal(title), xlabel="client", ylabel="")
        for ax in axes[len(federations) :]:
            ax.remove()
    return figure


def confusion(run: Run) -> Figure:
    """For each true class, how many test samples were given each answer."""
    counts = run.confusion
    shares = 100 * counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    numbers = counts if len(counts) <= 15 else None
    side = min(7, 2.2 + 0.3 * len(counts))
    with panels(size=(side + 1, side)) as (figure, [ax]):
        _heat_map(ax, shares, "% of the true class", vmax=100, annot=numbers, fmt="d")
        ax.set(xlabel="answer", ylabel="true class")
    return figure


def _heat_map(ax: Axes, table: pd.DataFrame, unit: str, **options: Any) -> None:
    import seaborn as sns

    sns.heatmap(
        table.rename(index=literal, columns=literal),
        cmap="Blues",
        vmin=0,
        cbar_kws={"label": unit},
        xticklabels=math.ceil(table.shape[1] / 20),
        yticklabels=math.ceil(table.shape[0] / 20),
        rasterized=True,
        ax=ax,
        **options,
    )
    crowded = sum(len(label.get_text()) for label in ax.get_xticklabels()) > 30
    ax.tick_params("x", labelsize=8, labelrotation=90 if crowded else 0)
    ax.tick_params("y", labelsize=8, labelrotation=0)


def curves(
    runs: Run | list[Run] | pd.DataFrame,
    column: str | None = None,
    row: str | None = None,
    dashes: str | None = None,
    x: str = "round",
    y: str | None = None,
) -> Figure:
    """The metric by round, from runs or from `fl.curves`. `x` and `y` name other columns to draw.

    Runs share a line only if they differ in nothing but seeds, and a band then spans them.
    """
    import seaborn as sns

    data = _rounds(runs)
    metric = "accuracy"
    if "metric" in data and data["metric"].nunique() == 1:
        metric = data["metric"].iloc[0]
    facets = [key for key in (row, column) if key]
    data["line"] = _line_names(data, [*facets, dashes] if dashes else facets)
    for name in (x, y or metric):
        check_choice("column", name, data.columns)
    data["value"] = data[y].astype(float) if y else 100 * data[metric].astype(float)
    alike = ["line", "round", *facets, *filter(None, [dashes])]
    data["along"] = data.astype({x: float}).groupby(alike)[x].transform("mean")  # over the seeds
    palette = style.line_colours(dict(zip(data["line"], data["algorithm"], strict=True)))
    patterns = dict(zip(data[dashes].unique(), itertools.cycle(DASHES))) if dashes else {}
    cells = itertools.product(*(data[key].unique() for key in facets))
    shape = [data[key].nunique(dropna=False) if key else 1 for key in (row, column)]
    size = (2.7, 2.4) if facets else (5.5, 3.3)
    with panels(shape[0], shape[1], size, sharex=True, sharey=True) as (figure, axes):
        for ax, cell in zip(axes, cells, strict=True):
            part = data[(data[facets] == list(cell)).all(axis=1)].dropna(subset="value")
            if len(part):
                sns.lineplot(
                    part,
                    x="along",
                    y="value",
                    hue="line",
                    palette=palette,
                    style=dashes,
                    dashes=patterns,
                    errorbar=lambda values: (values.min(), values.max()),
                    err_kws={"alpha": 0.12, "linewidth": 0},
                    legend=False,
                    ax=ax,
                )
            style.by_round(ax, literal(y) if y else f"test {metrics.NAMES[metric]} (%)")
            ax.set_xlabel(literal(x))
            ax.set_title(", ".join(map(literal, cell)))
            ax.label_outer()
        titled = "algorithm" in facets and len(palette) == data["algorithm"].nunique()
        style.add_legend(figure, _key({} if titled else palette, patterns))
    return figure


def _key(palette: dict[str, str], patterns: dict[object, tuple]) -> dict[str, Line2D]:
    key = {name: Line2D([], [], color=colour) for name, colour in palette.items()}
    for name, pattern in patterns.items():
        key[str(name)] = Line2D([], [], color="black", dashes=pattern)
    return key


def _rounds(runs: Run | list[Run] | pd.DataFrame) -> pd.DataFrame:
    """A row for each round of each run, as from `fl.curves`."""
    if isinstance(runs, pd.DataFrame):
        return runs.reset_index(drop=True)
    listed = [runs] if isinstance(runs, Run) else runs
    about = _described(listed).assign(metric=[run.metric for run in listed])
    histories = pd.concat([run.history for run in listed], keys=about.index).droplevel(1)
    return joined(about, histories).reset_index(drop=True)


def _described(runs: list[Run]) -> pd.DataFrame:
    specifications = [keys.specification(r.federation, r.algorithm, r.recipe, r.seed) for r in runs]
    return about_each(runs, specifications)


def _line_names(data: pd.DataFrame, shown: list[str]) -> pd.Series:
    """The algorithm, and whatever else tells apart runs that differ in more than a seed."""
    measures = (*USUAL_COLUMNS, *FOUND, "epsilon")
    first = data["round"] == data["round"].min() if "round" in data else slice(None)
    names = data["algorithm"].astype(str)
    for column in data.columns.difference([*measures, *shown, "algorithm"], sort=False):
        values = data[column].map(str)
        is_setting = values.isin(values[first]).all()  # what an algorithm logs changes by round
        groups = values.groupby([names, *(data[key] for key in shown)])
        if is_setting and not column.endswith("seed") and groups.nunique().max() > 1:
            prefix = "" if column in ("data", "partition", "model") else f"{column} "
            names += f", {prefix}" + values
    return names


def clients(scores: Run | list[Run] | pd.DataFrame) -> Figure:
    """Each client's score under some runs, or its gains from the table of `fl.baselines`."""
    if isinstance(scores, pd.DataFrame):
        return figures.gains(scores)
    runs = [scores] if isinstance(scores, Run) else scores
    metric = runs[0].metric
    names = _run_names(runs)
    table = pd.concat([run.clients[metric] for run in runs], axis=1, keys=names)
    palette = style.line_colours({name: name.partition(",")[0] for name in names})
    with panels(size=(6, min(7, 1.3 + 0.16 * len(table) * len(names)))) as (figure, [ax]):
        key = {}
        for place, (name, marker) in enumerate(zip(names, itertools.cycle("osD^v"))):
            rows = np.arange(len(table)) + 0.6 * (place - (len(names) - 1) / 2) / len(names)
            colour = palette[name]
            [key[name]] = ax.plot(100 * table[name], rows, marker, color=colour, markersize=5)
        step = math.ceil(len(table) / 40)
        ax.set_yticks(range(0, len(table), step), [literal(name) for name in table.index[::step]])
        ax.set_xlabel(f"{metrics.NAMES[metric]} on the client's own test samples (%)")
        ax.set_ylim(len(table) - 0.5, -0.5)
        style.add_legend(figure, key)
    return figure


def _run_names(runs: list[Run]) -> list[str]:
    about = _described(runs)
    names = _line_names(about, [])
    if about["seed"].nunique() > 1:
        names += ", seed " + about["seed"].astype(str)
    return names.tolist()


def trials(found: Search) -> Figure:
    """Each trial of a search, as far as it was trained. The finalists are named."""
    table = found.trials
    is_loss = found.recipe.is_folded
    measure = "log loss" if is_loss else f"{metrics.NAMES[found.metric]} (%)"
    varied = "model" if is_loss and table["algorithm"].nunique() == 1 else "algorithm"
    names = table[varied] + table["learning_rate"].map(", rate {:g}".format)
    if is_loss and varied == "algorithm":
        names = table["model"] + ", " + names
    finalists = table.index[table["loss"].notna()][:8]
    palette = style.line_colours({names[row]: table[varied][row] for row in finalists})
    curves = found.curves if is_loss else 100 * found.curves
    with panels(size=(6.5, 3.6)) as (figure, [ax]):
        key = {}
        for row, curve in curves.dropna(how="all")[::-1].iterrows():  # the best on top
            [line] = ax.plot(curve.dropna(), ".-", markevery=[-1], color="#BBBBBB", lw=0.8)
            if row in finalists:
                line.set(color=palette[names[row]], linewidth=1.6)
            key[names[row] if row in finalists else "others"] = line
        ax.set(xlabel="round", ylabel=f"validation {measure}")
        style.add_legend(figure, dict(reversed(key.items())))
    return figure


def comparison(table: Comparison) -> Figure:
    """For each federation of `fl.compare`, every seed's curve, and beside them every score."""
    runs = table.runs.set_index(table.index.names).loc[table.index]
    titles = table.index.unique("federation")
    with panels(len(titles), 2, (3.8, 2.8)) as (figure, axes):
        for title, (left, right) in zip(titles, axes.reshape(-1, 2), strict=True):
            rows = table.loc[title]
            palette = style.line_colours({name: name for name in rows.index})
            for name, run in runs.loc[title].dropna(subset="score").iterrows():
                history = pd.DataFrame(run["record"]["history"]).dropna(subset=run["metric"])
                left.plot(history["round"], 100 * history[run["metric"]], color=palette[name])
                right.plot(100 * run["score"], rows.index.get_loc(name), "o", color=palette[name])
            measure = f"test {rows['metric'].iloc[0]} (%)"
            style.by_round(left, measure)
            left.set_title(literal(title), wrap=True)
            marks = rows["personalised"].map({True: " (personalised)", False: ""})
            right.set_yticks(range(len(rows)), map(literal, rows.index + marks))
            right.set(xlabel=f"{measure}, by seed", ylim=(len(rows) - 0.5, -0.5))
    return figure


def fingerprints(named: Mapping[str, Fingerprint]) -> Figure:
    """The direction of U, which is what similarity compares, beside the subsets' mean accuracy."""
    with panels(1, 2, (4.2, 3)) as (figure, (left, right)):
        for name, found in named.items():
            sizes = np.arange(len(found.means)) + 1
            length = np.linalg.norm(found.variances)
            left.plot(sizes, found.variances / (length or 1), ".-", label=literal(name))
            right.plot(sizes, 100 * found.means, ".-")
        left.set(xlabel="clients averaged", ylabel="variance of accuracy, scaled to length 1")
        right.set(xlabel="clients averaged", ylabel="mean accuracy (%)")
        for ax in (left, right):
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        left.legend()
    return figure
