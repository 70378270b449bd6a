"""Regret: how many points a way of choosing loses against trying every candidate."""

import numpy as np
import pandas as pd

import fedlib as fl
from fedlib.selection.selectors import PaperSelector, Selector

from real_data_study import TABLES

REAL = "real federations"
RULES = ("always FedAvg", "best on average", "ten-round race", "paper's selector", "our selector")
RACE_ROUNDS = 10


def judge(known, queries):
    """A row a query: each rule's regret when it knows only `known`, and what ours says of it."""
    paper, ours = PaperSelector().fit(known), Selector().fit(known)
    single, rows = known.scores().mean().idxmax(), []
    for entry in queries:
        query, scores = (entry.fingerprint, entry.recipe), entry.scores
        early = {name: (curve or [0])[:RACE_ROUNDS][-1] for name, curve in entry.curves.items()}
        ranking, best = ours.rank(*query), max(scores.values())
        picks = ["fedavg", single, max(early, key=early.get)]
        picks += [
            paper.predict(*query) if entry.fingerprint.variances.any() else "fedavg",
            ranking.index[0],
        ]
        ranges = zip(ranking.index, ranking["low"], ranking["high"], strict=True)
        inside = [
            low <= scores[n] - scores["fedavg"] <= high for n, low, high in ranges if n != "fedavg"
        ]
        shortlist = ranking.index[ranking["shortlisted"].to_numpy()]
        rows.append(
            {rule: best - scores[pick] for rule, pick in zip(RULES, picks, strict=True)}
            | {"pick": picks[-1], "covered": np.mean(inside), "doubted": bool(ours.doubts(*query))}
            | {
                "shortlist": len(shortlist),
                "verified": best - max(scores[name] for name in shortlist),
            }
        )
    return pd.DataFrame(rows)


def hold_out(catalogue, groups):
    """Judge each group's entries, in the catalogue's order, knowing only the other groups."""
    parts = []
    for group, rows in pd.Series(list(groups)).groupby(list(groups)).groups.items():
        known = fl.Catalogue(e for row, e in enumerate(catalogue.entries) if row not in rows)
        judged = judge(known, [catalogue.entries[row] for row in rows])
        parts.append(judged.set_index(rows).assign(group=group))
    return pd.concat(parts).sort_index()


def describe(catalogue):
    """A row an entry, with the groups that it falls in."""
    entries = catalogue.to_frame()
    source, split = (
        entries["data"].str.partition(",")[0],
        entries["partition"].str.partition("(")[0],
    )
    skews = {"IID": "none", "Quantity": "quantity", "Noise": "features", "ById": "features"}
    momentum, partial = entries["momentum"] > 0, entries["participation"] < 1
    families = dict.fromkeys(["wine", "iris", "breast cancer"], "small tables")
    return entries.assign(
        source=source.replace(families | dict.fromkeys(TABLES, REAL)),
        full_size=[not entry.hardware.endswith("CPU") for entry in catalogue.entries],
        skew=split.map(skews).fillna("labels"),
        recipe=momentum.map({True: "momentum", False: "plain SGD"})
        + partial.map({True: ", some clients", False: ", all clients"}),
    )


def held_out(catalogue):
    entries = describe(catalogue)
    columns = {
        "unseen data set": "source",
        "unseen kind of skew": "skew",
        "unseen recipe": "recipe",
    }
    return {name: hold_out(catalogue, entries[column]) for name, column in columns.items()}


def at_full_size(catalogue, by_source):
    """The full-size entries' regret, as less and less of the catalogue is like them."""
    full = describe(catalogue)["full_size"]
    queries = [entry for entry, is_full in zip(catalogue.entries, full, strict=True) if is_full]
    small = fl.Catalogue(entry for entry in catalogue.entries if entry not in queries)
    fifths = [
        judge(fl.Catalogue(e for e in catalogue.entries if e not in queries[i::5]), queries[i::5])
        for i in range(5)
    ]
    return {
        "all but a fifth of them": pd.concat(fifths),
        "no entry on the same data set": by_source[full],
        "the small entries alone": judge(small, queries),
    }


def without_the_real(catalogue):
    """As it was when the strangers were drawn. The heart patients are among them, and the real."""
    return fl.Catalogue(entry for entry in catalogue.entries if entry.data not in TABLES)


def on_the_real(catalogue, by_source):
    """The real federations' regret, knowing all the other entries, and knowing no real one."""
    real = [entry for entry in catalogue.entries if entry.data in TABLES]
    each = [judge(fl.Catalogue(e for e in catalogue.entries if e is not q), [q]) for q in real]
    return {
        "all the others": pd.concat(each, ignore_index=True),
        "no real federation": by_source[by_source["group"] == REAL],
    }


def against_single_algorithms(catalogue, judged):
    """For the real federations, how many points the selector gains on always taking one."""
    scores = fl.Catalogue(e for e in catalogue.entries if e.data in TABLES).scores()
    regrets = scores.rsub(scores.max(axis=1), axis=0)
    gains = summarise(regrets.sub(judged["our selector"], axis=0)).drop(columns="worst")
    table = gains.rename(columns={"mean": "the selector's gain"})
    table.insert(0, "its regret", regrets.mean())
    return table.sort_values("its regret")


def summarise(regrets):
    """Each column's mean with a 95% bootstrap interval over the rows, and its worst."""
    draws = np.random.default_rng(0).integers(len(regrets), size=(2000, len(regrets)))
    low, high = np.quantile(regrets.to_numpy()[draws].mean(1), [0.025, 0.975], axis=0)
    return pd.DataFrame({"mean": regrets.mean(), "low": low, "high": high, "worst": regrets.max()})


def mean_regrets(judged):
    return pd.DataFrame({name: rows[list(RULES)].mean() for name, rows in judged.items()})


def honesty(judged):
    columns = {
        "covered": "gains inside their 80% range (%)",
        "doubted": "called unfamiliar (%)",
        "shortlist": "length of the shortlist",
        "verified": "regret of its best (points)",
    }
    table = pd.DataFrame({name: rows[list(columns)].mean() for name, rows in judged.items()}).T
    return (table * [100, 100, 1, 1]).rename(columns=columns)
