"""Figures of federations, runs, searches and fingerprints."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedlib import metrics
from fedlib.data.federation import Federation
from fedlib.runs import keys
from fedlib.runs.training import Run
from fedlib.selection.fingerprints import Fingerprint
from fedlib.selection.searching import Search
from fedlib.style import COLOURS, OTHER_COLOURS, STYLE, add_legend, line_colours, literal, panels
from fedlib.sweeps.tables import FOUND, about_each

__all__ = [
    "COLOURS",
    "OTHER_COLOURS",
    "STYLE",
    "clients",
    "confusion",
    "curves",
    "fingerprints",
    "label_counts",
    "panels",
    "trials",
]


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
                axis.set_ticks(shown, [literal(names[position]) for position in shown], fontsize=8)
            if max(len(str(name)) for name in counts.index) > 2:
                ax.tick_params("x", labelrotation=90)
            ax.set(title=literal(title), xlabel="client")
        for ax in axes[len(federations) :]:
            ax.remove()
    return figure


def curves(
    runs: Run | list[Run] | pd.DataFrame,
    column: str | None = None,
    row: str | None = None,
    dashes: str | None = None,
) -> Figure:
    """The metric by round, from runs or from `fl.curves`.

    Runs share a line only if they differ in nothing but seeds, and a band then spans them.
    """
    if not isinstance(runs, pd.DataFrame):
        listed = [runs] if isinstance(runs, Run) else runs
        work = _described(listed)
        runs = pd.concat(
            [
                r.history.assign(**w, metric=r.metric)
                for r, (_, w) in zip(listed, work.iterrows(), strict=True)
            ]
        )
    data = runs.reset_index(drop=True)
    metric = (
        data["metric"].iloc[0] if "metric" in data and data["metric"].nunique() == 1 else "accuracy"
    )
    facets = [key for key in (row, column) if key]
    data = data.assign(
        line=_line_names(data, facets + ([dashes] if dashes else [])),
        value=100 * data[metric].astype(float),
    )
    palette = line_colours(dict(zip(data["line"], data["algorithm"], strict=True)))
    styles: dict[Any, Any] = dict(
        zip(data[dashes].unique() if dashes else [None], itertools.cycle(["-", "--", ":", "-."]))
    )
    levels = [data[key].unique() if key else [None] for key in (row, column)]
    with panels(
        len(levels[0]),
        len(levels[1]),
        size=(2.7, 2.4) if facets else (5.5, 3.3),
        sharex=True,
        sharey=True,
    ) as (figure, axes):
        for ax, cell in zip(axes, itertools.product(*levels), strict=True):
            chosen = {key: value for key, value in zip((row, column), cell, strict=True) if key}
            part = data[(data[facets] == pd.Series(chosen)).all(axis=1)].dropna(subset="value")
            for (name, *style), line in part.groupby(
                ["line", dashes] if dashes else ["line"], sort=False
            ):
                spread = line.groupby("round")["value"].agg(["mean", "min", "max"])
                form = styles[style[0] if dashes else None] if len(spread) > 1 else "o"
                ax.plot(spread["mean"], form, color=palette[name])
                ax.fill_between(
                    spread.index,
                    spread["min"],
                    spread["max"],
                    color=palette[name],
                    alpha=0.12,
                    linewidth=0,
                )
            ax.set(
                title=", ".join(map(literal, chosen.values())),
                xlabel="round",
                ylabel=f"test {metrics.NAMES[metric]} (%)",
            )
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            ax.label_outer()
        shown = (
            {} if "algorithm" in facets and len(palette) == data["algorithm"].nunique() else palette
        )
        key = {name: Line2D([], [], color=colour) for name, colour in shown.items()}
        key |= {
            name: Line2D([], [], color="black", linestyle=s) for name, s in styles.items() if dashes
        }
        add_legend(figure, key)
    return figure


def _described(runs: list[Run]) -> pd.DataFrame:
    specifications = [keys.specification(r.federation, r.algorithm, r.recipe, r.seed) for r in runs]
    return about_each(runs, specifications)


def _line_names(data: pd.DataFrame, told: list[str]) -> pd.Series:
    """The algorithm, and whatever else tells apart runs that differ in more than a seed."""
    measures = (*metrics.NAMES, *FOUND, "round", "loss", "train_loss")
    names, told = data["algorithm"].astype(str), [*told, "algorithm"]
    for column in data.columns.difference([*measures, *told], sort=False):
        values = data[column].map(str)
        if (
            not column.endswith("seed")
            and values.groupby([names, *(data[k] for k in told)]).nunique().max() > 1
        ):
            names += (
                ", " + ("" if column in ("data", "partition", "model") else f"{column} ") + values
            )
    return names


def confusion(run: Run) -> Figure:
    """For each true class, how many test samples were given each answer."""
    counts, names = run.confusion.to_numpy(), [literal(name) for name in run.confusion.index]
    side = min(7, 2.2 + 0.3 * len(names))
    with panels(size=(side + 1, side)) as (figure, [ax]):
        shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
        figure.colorbar(
            ax.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class"
        )
        for (truth, answer), count in np.ndenumerate(counts) if len(names) <= 15 else ():
            colour = "white" if shares[truth, answer] > 0.5 else "black"
            ax.text(answer, truth, count, ha="center", va="center", color=colour)
        shown = range(0, len(names), -(-len(names) // 25))
        ax.set_xticks(shown, names[:: shown.step], rotation=90 * (sum(map(len, names)) > 25))
        ax.set_yticks(shown, names[:: shown.step])
        ax.set(xlabel="answer", ylabel="true class")
    return figure


def clients(scores: Run | list[Run] | pd.DataFrame) -> Figure:
    """Each client's score under some runs, or with intervals from the table of `fl.baselines`."""
    if isinstance(scores, pd.DataFrame):
        table, metric, names = (
            scores,
            scores.attrs.get("metric", "accuracy"),
            ["alone", "federated", "pooled"],
        )
    else:
        listed = [scores] if isinstance(scores, Run) else scores
        metric, work = listed[0].metric, _described(listed)
        names = [
            f"{name}, seed {seed}" if work["seed"].nunique() > 1 else name
            for name, seed in zip(_line_names(work, []), work["seed"], strict=True)
        ]
        table = pd.DataFrame(
            {name: run.clients[metric] for name, run in zip(names, listed, strict=True)}
        )
    with panels(size=(6, min(7, 1.3 + 0.16 * len(table) * len(names)))) as (figure, [ax]):
        key, palette = {}, line_colours({name: name.partition(",")[0] for name in names})
        for place, (name, marker) in enumerate(zip(names, itertools.cycle("osD^v"))):
            rows = np.arange(len(table)) + 0.6 * (place - (len(names) - 1) / 2) / len(names)
            [key[name]] = ax.plot(
                100 * table[name], rows, marker, color=palette[name], markersize=5
            )
            if f"{name}_low" in table:
                ax.hlines(
                    rows, 100 * table[f"{name}_low"], 100 * table[f"{name}_high"], palette[name]
                )
        shown = range(0, len(table), -(-len(table) // 40))
        ax.set_yticks(shown, [literal(name) for name in table.index[:: shown.step]])
        ax.set(
            xlabel=f"{metrics.NAMES[metric]} on the client's own test samples (%)",
            ylim=(len(table) - 0.5, -0.5),
        )
        add_legend(figure, key)
    return figure


def trials(found: Search) -> Figure:
    """Each trial of a search, as far as it was trained. The finalists are named."""
    table, last = found.trials, found.recipe.rounds
    names = [f"{row.algorithm}, rate {row.learning_rate:g}" for row in table.itertuples()]
    finalists = table["rounds"] == last
    palette = line_colours(
        {names[row]: table["algorithm"][row] for row in table.index[finalists][:6]}
    )
    with panels(size=(6.5, 3.6)) as (figure, [ax]):
        key = {}
        for name, (_, curve) in list(zip(names, found.curves.iterrows(), strict=True))[::-1]:
            style = {
                "color": palette.get(name, "#BBBBBB"),
                "linewidth": 1.6 if name in palette else 0.8,
            }
            if curve.count():
                [line] = ax.plot(100 * curve.dropna(), marker=".", markevery=[-1], **style)
                key[name if name in palette else "stopped early"] = line
        ax.set(xlabel="round", ylabel=f"validation {metrics.NAMES[found.metric]} (%)")
        add_legend(figure, dict(reversed(key.items())))
    return figure


def fingerprints(named: Mapping[str, Fingerprint]) -> Figure:
    """The direction of U, which is what similarity compares, beside the subsets' mean accuracy."""
    with panels(1, 2, (4.2, 3)) as (figure, (left, right)):
        for name, found in named.items():
            sizes, length = np.arange(len(found.means)) + 1, np.linalg.norm(found.variances)
            left.plot(sizes, found.variances / (length or 1), ".-", label=literal(name))
            right.plot(sizes, 100 * found.means, ".-")
        left.set(xlabel="clients averaged", ylabel="variance of accuracy, scaled to length 1")
        right.set(xlabel="clients averaged", ylabel="mean accuracy (%)")
        for ax in (left, right):
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        left.legend()
    return figure
