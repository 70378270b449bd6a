"""Regret: how many points a way of choosing loses against trying every candidate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlib.selection.catalogue import Catalogue, Entry
from fedlib.selection.selectors import PaperSelector, Selector

RULES = ("always FedAvg", "best single", "ten-round race", "paper's selector", "our selector")
RACE_ROUNDS = 10


def judge(known: Catalogue, queries: Sequence[Entry]) -> pd.DataFrame:
    """A row a query: each rule's regret when it knows only `known`, and what ours says of it."""
    paper, ours = PaperSelector().fit(known), Selector().fit(known)
    single, rows = known.scores().mean().idxmax(), []
    for entry in queries:
        query, scores = (entry.fingerprint, entry.recipe), pd.Series(entry.scores)
        early = {name: (c or [0])[:RACE_ROUNDS][-1] for name, c in entry.curves.items()}
        ranking = ours.rank(*query)
        has_direction = entry.fingerprint.variances.any()
        picks = ["fedavg", single, max(early, key=early.__getitem__)]
        picks += [paper.predict(*query) if has_direction else "fedavg", ranking.index[0]]
        gains = (scores - scores["fedavg"])[ranking.index]
        shortlist = ranking.index[ranking["shortlisted"]]
        rows.append(
            {rule: scores.max() - scores[pick] for rule, pick in zip(RULES, picks, strict=True)}
            | {
                "our shortlist": scores.max() - scores[shortlist].max(),
                "shortlist size": len(shortlist),
                "covered": gains.between(ranking["low"], ranking["high"]).drop("fedavg").mean(),
                "doubted": bool(ours.doubts(*query)),
            }
        )
    return pd.DataFrame(rows)


def hold_out(catalogue: Catalogue, groups: Sequence[Any]) -> pd.DataFrame:
    """Judge each group's entries, in the catalogue's order, knowing only the other groups."""
    parts = []
    for group, rows in pd.Series(list(groups)).groupby(list(groups)).groups.items():
        known = Catalogue(e for row, e in enumerate(catalogue.entries) if row not in rows)
        judged = judge(known, [catalogue.entries[row] for row in rows])
        parts.append(judged.set_index(rows).assign(group=group))
    return pd.concat(parts).sort_index()


def summarise(judged: pd.DataFrame, rules: Sequence[str] = RULES) -> pd.DataFrame:
    """Each rule's mean regret with a 95% bootstrap interval over queries, and its worst."""
    regrets = judged[list(rules)]
    draws = np.random.default_rng(0).integers(len(regrets), size=(2000, len(regrets)))
    low, high = np.quantile(regrets.to_numpy()[draws].mean(1), [0.025, 0.975], axis=0)
    return pd.DataFrame({"mean": regrets.mean(), "low": low, "high": high, "worst": regrets.max()})
