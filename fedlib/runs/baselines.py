"""Is it worth joining? Each client's gain over the best that it can do alone, and a verdict."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from fedlib import metrics
from fedlib.data.labels import rows_of_each
from fedlib.display import NamedTable, as_html
from fedlib.runs import rivals
from fedlib.runs.training import Run

WAYS = ("alone", "federated", "pooled")
ENDS = ("", "_low", "_high")
EVERYONE = "all clients"
LEGEND = (
    "Each client's gain from joining, over the best that it does alone, with 95% intervals. "
    "AUC (%) is how well it ranks its own cases; log loss is how wrong its probabilities are."
)


class Verdicts(NamedTable):
    """It is shown in words. Its columns hold the numbers."""

    def in_words(self) -> pd.DataFrame:
        def cells(name: str, form: str, unit: int) -> list[str]:
            rows = unit * self[[name + end for end in ENDS if name + end in self]].to_numpy()
            return ["" if np.isnan(row[0]) else form.format(*row) for row in rows]

        shown = {
            "verdict": self["verdict"].tolist(),
            "rows": self["test_samples"].tolist(),
            "AUC alone": cells("auc_alone", "{:.1f}", 100),
            "AUC gain": cells("auc_gain", "{:+z.1f} ({:+z.1f} to {:+z.1f})", 100),
            "loss alone": cells("loss_alone", "{:.3f}", 1),
            "loss saved": cells("loss_gain", "{:+z.3f} ({:+z.3f} to {:+z.3f})", 1),
        }
        return pd.DataFrame(shown, self.index.rename(None))

    def __repr__(self) -> str:
        return f"{LEGEND}\n{self.in_words().to_string()}"

    def _repr_html_(self) -> str:
        return as_html("Is it worth joining?", LEGEND, self.in_words(), max_rows=60)


def baselines(run: Run, **options: Any) -> Verdicts:
    """Train the run's rivals, and give a row for each client and a last for their mean.

    `alone`, `federated`, `pooled` and `gain` are in the run's metric, with `_low` and `_high`.
    The `verdict` rests on the same columns with `auc_` and `loss_` in front. A gain above 0 favours
    joining. The `options` go to `train`. docs/joining.md has the method and its cost.
    """
    return judge(run, rivals.answers(run, **options))


def judge(run: Run, answers: rivals.Answers) -> Verdicts:
    names = run.federation.assignment[0].tolist()
    each = rows_of_each(answers.owners, len(names))
    found = answers.by_way
    decided = found
    if run.metric == "balanced_accuracy":
        everyones = np.bincount(run.federation.dataset.y_train)
        shared = {"federated": run.model.prior, "pooled": everyones}
        priors = {way: shared.get(way, answers.own_prior) for way in found}
        decided = {w: found[w] if p is None else found[w] - np.log(p) for w, p in priors.items()}
    measures = [("", run.metric, decided), ("auc_", "auc", found), ("loss_", "loss", found)]
    table = pd.DataFrame({"test_samples": [*map(len, each), len(answers.labels)]})
    for prefix, metric, by_way in measures:
        columns = compare(answers._replace(by_way=by_way), each, _repeats(run), metric)
        table = table.join(columns.add_prefix(prefix))
    table.insert(0, "verdict", table.apply(verdict, axis=1))
    verdicts = Verdicts(table.set_axis(pd.Index([*names, EVERYONE], name="client")))
    verdicts.attrs["metric"] = run.metric
    return verdicts


def _repeats(run: Run) -> np.ndarray:
    """For each client, how many rows the person behind a row has, on average."""
    groups, owners = run.federation.dataset.groups, run.federation.assignment[1]
    if groups is None:
        return np.ones(owners.max() + 1)
    sizes = pd.Series(groups).groupby([owners, groups]).transform("size")
    return sizes.groupby(owners).mean().to_numpy()


def compare(
    answers: rivals.Answers, each: list[np.ndarray], repeats: np.ndarray, metric: str
) -> pd.DataFrame:
    """By one measure: a row for each client that it can judge, and one for their mean."""
    alone = [way for way in answers.by_way if way not in WAYS]
    # Each rival has a chance to win by luck, so a client's loss needs Bonferroni's wider interval.
    luck = NormalDist().inv_cdf(1 - 0.025 / len(alone)) / metrics.Z
    rows, leads = {}, []
    for client, own in enumerate(each):
        if not len(own):
            continue
        found = {
            way: metrics.estimate(answers.labels[own], said[own], metric, answers.folds[own])
            for way, said in answers.by_way.items()
        }
        if math.isnan(found["federated"].value):
            continue
        lead = np.array([found["federated"].lead_over(found[way]) for way in alone])
        lead = _widened(lead, repeats[client])
        best = lead[:, 0].argmin()
        found["alone"] = found[alone[best]]
        scores = _widened(np.array([found[way].interval() for way in WAYS]), repeats[client])
        lead[:, 2] = lead[:, 0] + luck * (lead[:, 2] - lead[:, 0])
        if metric != "loss":
            scores, lead = scores.clip(0, 1), lead.clip(-1, 1)
        rows[client] = [*scores, lead.min(0)]
        leads.append(lead)
    if rows:
        sizes = np.array([len(each[client]) for client in rows])
        mean = _mean(np.array(list(rows.values())), sizes)
        # Hindsight at every client adds up, and must not be taken for a loss to them all.
        mean[-1, 2] = _mean(np.array(leads), sizes)[:, 2].min()
        rows[len(each)] = list(mean)
    columns = [name + end for name in (*WAYS, "gain") for end in ENDS]
    table = pd.DataFrame([np.ravel(row) for row in rows.values()], list(rows), columns, float)
    return table[[*WAYS, *columns[-3:]]] if metric == "loss" else table


def _widened(intervals: np.ndarray, repeats: float) -> np.ndarray:
    """As if all of a person's rows said the same."""
    values = intervals[:, :1]
    return values + math.sqrt(repeats) * (intervals - values)


def _mean(intervals: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Over the first axis, of independent intervals, whose arms add as deviations do."""
    weighted = intervals * (sizes / sizes.sum())[:, None, None]
    arms = np.linalg.norm(weighted - weighted[..., :1], axis=0)
    return weighted[..., :1].sum(0) + arms * [0, -1, 1]


def verdict(row: pd.Series) -> str:
    """The AUC decides, since knowing a client's base rate is enough to lower its log loss."""
    if not row["test_samples"]:
        return "cannot tell: no rows to test on"
    if math.isnan(row["auc_gain"]):
        return "cannot tell: too few rows of a second class to rank"
    ranks_better, ranks_worse = row["auc_gain_low"] > 0, row["auc_gain_high"] < 0
    if ranks_better and row["loss_gain"] >= 0:
        return "gains"
    if ranks_worse and row["loss_gain"] <= 0:
        return "loses"
    if ranks_better:
        return "mixed: better ranking, but no better probabilities"
    if ranks_worse:
        return "mixed: worse ranking, but no worse probabilities"
    if row["loss_gain_low"] > 0:
        return "cannot tell, but probabilities are better"
    if row["loss_gain_high"] < 0:
        return "cannot tell, but probabilities are worse"
    return "cannot tell"
