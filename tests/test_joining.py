import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from sklearn.metrics import roc_auc_score

import fedlib as fl
from fedlib import metrics
from fedlib.runs import rivals
from fedlib.runs.baselines import compare, verdict

pytestmark = pytest.mark.filterwarnings("ignore:no test set")
QUICK = fl.Recipe("linear", rounds=2)


def as_answers(logits):
    return -np.logaddexp(0, np.c_[logits, -logits])


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc", "loss"])
def test_intervals_cover_with_five_positives(metric):
    rng = np.random.default_rng(0)

    def draw(copies=1):
        y = np.tile(np.arange(100) < 5, copies).astype(int)
        score = 2 * y - 1 + rng.normal(size=len(y))
        scores = (2 * score, score + rng.normal(size=len(y)) - 1)
        return [metrics.estimate(y, as_answers(s), metric, np.arange(len(y)) % 5) for s in scores]

    first, second = draw(500)
    draws = [draw() for _ in range(300)]
    lead, low, high = np.array([ours.lead_over(theirs) for ours, theirs in draws]).T
    truth = first.lead_over(second)[0]
    assert np.mean((low <= truth) & (truth <= high)) > 0.92
    assert np.mean(high - low) < 7 * lead.std()  # and not by being vast
    if metric != "loss":
        _, low, high = np.array([ours.interval() for ours, _ in draws]).T
        assert np.mean((low <= first.value) & (first.value <= high)) > 0.92


def test_the_auc_ranks_only_within_a_fold():
    y, folds = np.array([1, 1, 0, 1, 0, 0]), np.repeat([0, 1], 3)
    base_rates = as_answers(folds - 0.5)
    assert metrics.estimate(y, base_rates, "auc").value == pytest.approx(roc_auc_score(y, folds))
    assert metrics.estimate(y, base_rates, "auc", folds).value == 0.5


def test_the_luckiest_of_equal_rivals_is_not_taken_for_a_loss():
    rng, y = np.random.default_rng(0), np.tile(np.arange(60) < 15, 200).astype(int)
    ways = ("federated", "pooled", *"abcde")
    said = {way: as_answers(y + rng.normal(size=len(y))) for way in ways}
    answers = rivals.Answers(y, np.arange(len(y)) // 60, np.zeros_like(y), None, said)
    table = compare(answers, np.split(np.arange(len(y)), 200), np.ones(200), "auc")
    covered = (table["gain_low"] < 0) & (table["gain_high"] > 0)
    assert table["gain"].iloc[-1] < -0.05
    assert covered.mean() > 0.94
    assert covered.iloc[-1]


@pytest.mark.parametrize(
    ("auc", "loss", "words"),
    [
        (2, 0.5, "gains"),
        (-2, -0.5, "loses"),
        (2, -2, "mixed: better ranking"),
        (-2, 2, "mixed: worse ranking"),
        (0.5, 2, "cannot tell, but probabilities are better"),
        (0.5, -2, "cannot tell, but probabilities are worse"),
        (np.nan, 2, "cannot tell: too few"),
    ],
)
def test_log_loss_alone_decides_nothing(auc, loss, words):
    ends = {"": 0, "_low": -1, "_high": 1}
    gains = {"auc_gain": auc, "loss_gain": loss}
    row = {name + end: gain + arm for name, gain in gains.items() for end, arm in ends.items()}
    assert verdict(pd.Series(row | {"test_samples": 9})).startswith(words)


def sites(sizes):
    rng, client = np.random.default_rng(0), np.repeat(list(sizes), list(sizes.values()))
    x = rng.normal(size=len(client))
    return pd.DataFrame({"x": x, "label": x + rng.normal(size=len(x)) / 2 > 0, "client": client})


@pytest.mark.parametrize("most_retrained", [20, 0])
def test_every_row_judges_and_a_contrary_site_loses(most_retrained, monkeypatch):
    monkeypatch.setattr(rivals, "MOST_CLIENTS_RETRAINED", most_retrained)
    rows = sites({"big": 400, "contrary": 80, "five": 5, "well": 20})
    rows.loc[rows["client"] == "contrary", "x"] *= -1
    rows.loc[rows["client"] == "well", "label"] = False
    run = fl.train(fl.Federation(fl.load(rows)), recipe=fl.Recipe("linear:offsets=False", 4))
    table = fl.baselines(run)
    assert table["test_samples"].tolist() == [400, 80, 5, 20, 505]
    assert table["verdict"]["contrary"] == "loses"
    assert table["verdict"][["big", "five", "well"]].str.startswith("cannot tell").all()
    assert 0.85 < table["auc_alone"]["contrary"] < 0.99


def test_a_person_is_never_on_both_sides_of_a_fold():
    rows = sites({"a": 30, "b": 30}).rename_axis("patient_id").reset_index()
    federation = fl.Federation(fl.load(pd.concat([rows] * 3), group_column="patient_id"))
    folds = [other.dataset for other in rivals._other_folds(federation, 0)]
    assert [np.isin(data.x_test, data.x_train).sum() for data in folds] == [0] * 4


def test_a_given_test_set_is_used_and_uneven_classes_are_decided_by_prior():
    rows = sites({"a": 300, "b": 300}).assign(label=lambda t: t["x"] > 1)
    run = fl.train(fl.Federation(fl.load(rows[::2], rows[1::2])), "fedprox", QUICK)
    table = fl.baselines(run)
    assert table["test_samples"].tolist() == [150, 150, 300]
    assert table["federated"][:2].tolist() == pytest.approx(run.clients[run.metric].tolist())
    assert table["gain"].tolist() == pytest.approx((table["federated"] - table["alone"]).tolist())
    assert table[["alone", "federated", "pooled"]].min(axis=None) > 0.6


def test_images_are_trained_once_alone_and_once_pooled(trained_rounds):
    digits = fl.Federation(fl.Subset("digits", size=200), fl.partition.Noise(0.1), 2)
    table = fl.baselines(fl.train(digits, recipe=fl.Recipe("mlp:4", 1, 1)))
    assert trained_rounds == [1] * 3
    assert table["verdict"].tolist() == ["loses"] * 3  # one round is no match for a regression


def test_the_report_needs_nothing_else_and_keeps_names_as_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\oops{$ <img src=x>"]
    rows = sites(dict.fromkeys(names, 60)).rename(columns={"x": "<i>x"})
    rows["label"] = np.where(rows["label"], r"<u>$\ill{$", "<a>")
    run = fl.train(fl.Federation(fl.load(rows[::2], rows[1::2])), recipe=QUICK)
    table = fl.report(run, tmp_path / "report.html")
    page = BeautifulSoup((tmp_path / "report.html").read_bytes(), "html.parser")
    assert page.find_all(["script", "link", "a", "i", "u"]) == []
    assert [image["src"][:10] for image in page.find_all("img")] == ["data:image"] * 2
    assert all(text in page.text for text in [*names, "<i>x", "<u>", *table["verdict"]])
    assert names[0] in BeautifulSoup(table._repr_html_(), "html.parser").text


def test_intervals_cover_at_sites_of_eight_rows():
    rng, y, folds = np.random.default_rng(0), np.arange(8) % 2, np.arange(8) % 5
    guesses = [
        metrics.estimate(y, as_answers(rng.normal(size=8)), "auc", folds) for _ in range(400)
    ]
    _, low, high = np.array(list(map(metrics.Estimate.lead_over, guesses[::2], guesses[1::2]))).T
    assert np.mean((low < 0) & (high > 0)) > 0.92
    _, low, high = np.array([guess.interval() for guess in guesses]).T
    assert np.mean((low < 0.5) & (high > 0.5)) > 0.92


def test_a_site_is_never_judged_on_other_sites_rows():
    rows = sites({"a": 40, "b": 40})
    run = fl.train(fl.Federation(fl.load(rows, rows.drop(columns="client"))), recipe=QUICK)
    with pytest.raises(fl.InputError, match="names none of them"):
        fl.baselines(run)


@pytest.mark.filterwarnings("ignore:site")
def test_the_report_tells_of_sites_that_only_train_or_only_test(tmp_path):
    train, test = sites({"a": 60, "untested": 60}), sites({"a": 30, "stranger": 7})
    run = fl.train(fl.Federation(fl.load(train, test)), recipe=QUICK)
    table = fl.report(run, tmp_path / "report.html")
    assert table["verdict"]["untested"] == "cannot tell: no rows to test on"
    assert "7 test rows are left out" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("most_retrained", [20, 0])
def test_no_rival_has_seen_the_rows_that_judge_it(most_retrained, monkeypatch):
    monkeypatch.setattr(rivals, "MOST_CLIENTS_RETRAINED", most_retrained)
    noise = np.random.default_rng(0).normal(size=(160, 61))
    data = fl.Dataset(noise[:, 1:], noise[:, 0] > 0, clients=np.arange(160) % 2)
    table = fl.baselines(fl.train(fl.Federation(data), recipe=QUICK))
    assert table["auc_alone"].max() < 0.75


@pytest.mark.filterwarnings("ignore:.*an id")
def test_the_pooled_rival_is_pooled_and_only_people_widen_the_intervals():
    def width(rows, **reading):
        run = fl.train(fl.Federation(fl.load(rows, people, **reading)), recipe=QUICK)
        assert rivals._with_rivals(run, {})["pooled"].federation.sizes.tolist() == [len(rows)]
        table = fl.baselines(run)
        return (table["auc_federated_high"] - table["auc_federated_low"]).iloc[-1]

    people = sites({"a": 100, "b": 100}).rename_axis("visitor").reset_index()
    copies = pd.concat([people] * 4)
    once = width(people, ignore=["visitor"])
    assert width(copies, ignore=["visitor"]) == pytest.approx(once, rel=0.1)
    assert width(copies, group_column="visitor") == pytest.approx(2 * once, rel=0.2)
