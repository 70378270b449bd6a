import json
from pathlib import Path

import pytest

import fedlib as fl
from fedlib.selection import cataloguing

DIGITS = fl.Federation("digits", fl.partition.Labels(2), clients=5)
QUICK = fl.Recipe("mlp:16", rounds=12, local_epochs=1)


def test_the_shipped_catalogue_is_what_the_committed_records_give():
    results = Path(__file__).parents[1] / "data" / "results"
    rebuilt = cataloguing.build(cataloguing.design(), results=results, any_copy=True, budget=0)
    shipped = fl.Catalogue.load()
    assert len(shipped) >= 96
    for ours, theirs in zip(shipped.entries, rebuilt.entries, strict=True):
        assert (ours.key, ours.recipe, ours.curves) == (theirs.key, theirs.recipe, theirs.curves)
        assert ours.fingerprint.to_json() == theirs.fingerprint.to_json()
    assert {entry.winner for entry in shipped.entries} == set(cataloguing.CANDIDATES)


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
    run = eval(answer.code, {"fl": fl, "federation": DIGITS})
    assert (run.algorithm, run.recipe.network) == (answer.algorithm, QUICK.network)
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
    scores = {a.name: 100 * fl.train(DIGITS, a, QUICK).score for a in answer.shortlist}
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
    path.write_text("{")
    with pytest.raises(fl.InputError, match="mine.json"):
        fl.add_to_catalogue(path, DIGITS, QUICK)
    assert path.read_text() == "{"
