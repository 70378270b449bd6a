import json
import re
from dataclasses import replace

import numpy as np
import pytest

import fedlib as fl
from fedlib.selection import cataloguing
from fedlib.store import records

import catalogue_study
import real_study
from common import RECORDS

DIGITS = fl.Federation("digits", fl.partition.Labels(2), clients=5)
QUICK = fl.Recipe("mlp:16", rounds=12, local_epochs=1)


def test_the_shipped_catalogue_is_what_the_committed_records_give():
    jobs, shipped = (
        catalogue_study.jobs(),
        {entry.key: entry for entry in fl.Catalogue.load().entries},
    )
    for rebuilt in cataloguing.from_sweep(
        jobs, fl.sweep(jobs, RECORDS, any_copy=True, budget=0)
    ).entries:
        ours = shipped.pop(rebuilt.key)
        assert ours.recipe.items() <= rebuilt.recipe.items()  # a recipe may have gained settings
        assert ours.curves == rebuilt.curves
        assert ours.fingerprint.to_json() == rebuilt.fingerprint.to_json()
    # The real federations need their data, and one full-size run is on a split that its seed no
    # longer draws, so their records are found by key and by name.
    named = real_study.records_in(RECORDS)
    assert len(shipped) == len(real_study.TABLES) + 1
    for kept in shipped.values():
        assert records.find(RECORDS, kept.key, None)["fingerprint"] == kept.fingerprint.to_json()
        for name, curve in kept.curves.items() if kept.data in real_study.TABLES else ():
            assert named[kept.data, name, 0]["history"][kept.recipe["metric"]] == curve


@pytest.mark.parametrize("method", ["forest", "paper"])
def test_an_answer_ranks_explains_and_gives_code_that_runs(method):
    answer = fl.recommend(DIGITS, QUICK, method=method)
    assert answer.ranking["gain"].is_monotonic_decreasing
    assert answer.ranking["gain"]["fedavg"] == 0
    assert answer.nearest["closeness"].is_monotonic_decreasing
    assert (
        json.loads(json.dumps(answer.to_json(), allow_nan=False))["algorithm"]
        == answer.algorithm.name
    )
    run = eval(answer.code, {"fl": fl})
    assert (run.algorithm, run.recipe.network) == (answer.algorithm, QUICK.network)
    named = re.findall("|".join(sorted(answer.candidates, reverse=True)), answer.verdict)
    assert named == [a.name for a in answer.shortlist] == list(answer.ranking.index[: len(named)])
    assert answer.verdict in repr(answer)
    assert "<table" in answer._repr_html_()


def test_only_the_candidates_are_ranked_and_strangers_are_refused():
    answer = fl.recommend(DIGITS, QUICK, candidates=[fl.FedRS(), "scaffold"])
    assert set(answer.ranking.index) == {"fedrs", "scaffold"}
    assert fl.recommend(answer.fingerprint, QUICK, ["fedrs"]).algorithm == fl.FedRS()
    with pytest.raises(fl.InputError, match="feddyn:alpha=0.5"):
        fl.recommend(DIGITS, QUICK, candidates=[fl.FedDyn(alpha=0.5)])


def test_verifying_trains_the_shortlist_and_takes_its_winner():
    answer = fl.recommend(DIGITS, QUICK, verify=True)
    scores = {
        a.name: 100 * fl.train(replace(DIGITS, validation=True), a, QUICK).score
        for a in answer.shortlist
    }
    assert answer.ranking["measured"].dropna().to_dict() == pytest.approx(scores, abs=0.2)
    assert answer.algorithm.name == max(scores, key=scores.get)


def test_a_users_entries_join_the_catalogue(tmp_path):
    path = tmp_path / "mine.json"
    for _ in range(2):
        mine = fl.add_to_catalogue(path, DIGITS, QUICK, extra=[fl.FedProx(mu=0.1)])
    assert len(mine) == 1
    answer = fl.recommend(DIGITS, QUICK, catalogue=path)
    assert answer.nearest["data"][0] == "digits"
    assert len(answer.ranking) == 6
    narrowed = fl.recommend(DIGITS, QUICK, ["fedavg", "fedprox:mu=0.1"], catalogue=path)
    assert len(narrowed.nearest) == 1
    assert (
        "fedprox:mu=0.1" in fl.add_to_catalogue(path, DIGITS, QUICK, extra=["fednova"]).candidates
    )
    path.write_text("{")
    with pytest.raises(fl.InputError, match="mine.json"):
        fl.add_to_catalogue(path, DIGITS, QUICK)
    assert path.read_text() == "{"


def test_verifying_takes_a_stranger_and_calls_a_small_lead_a_tie():
    few = fl.Federation(fl.Subset("digits", size=200), fl.partition.IID(), 2)
    answer = fl.recommend(few, QUICK, ["fedavg", "fedprox:mu=0.5"], verify=True)
    assert answer.ranking["measured"].notna().all()
    assert answer.ranking["gain"].isna()["fedprox:mu=0.5"]
    assert "a tie" in answer.verdict
    assert "unknown" in repr(answer)


def test_under_adam_only_what_suits_it_is_ranked_and_with_doubt():
    answer = fl.recommend(DIGITS, replace(QUICK, optimiser="adam"))
    assert "scaffold" not in answer.ranking.index
    assert "optimiser adam" in answer.verdict


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    expected = fl.recommend(DIGITS, QUICK).ranking
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "file" / "cache"))
    assert fl.recommend(DIGITS, QUICK).ranking.equals(expected)


def test_it_sees_a_rare_outcome_that_the_papers_fingerprint_does_not():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.04
    x = rng.normal(size=(3000, 3)) + 0.4 * y[:, None]
    rare = fl.Federation(fl.Dataset(x[:2000], y[:2000], x[2000:], y[2000:]), fl.partition.IID(), 4)
    assert not fl.fingerprint(rare, QUICK).variances.any()
    assert fl.recommend(rare, QUICK).fingerprint.variances[:-1].all()
