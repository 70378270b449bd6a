"""Each figure that a notebook or the README quotes is derived here from the records, afresh."""

import json
from dataclasses import replace

import matplotlib
import pandas as pd
import pytest
import torch

import fedlib as fl
from fedlib.partition import IID, ClientDirichlet, Dirichlet, Labels

import catalogue_study
import common
import heart_study as heart
import judging
import kernel_study as kernels
import search_study
import selection_study as paper


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "output_folder", lambda *_: tmp_path)
    with matplotlib.rc_context():
        yield common.Study()


def says(page, *phrases):
    if page == "README":
        text = (common.ROOT / "README.md").read_text(encoding="utf-8")
    else:
        cells = json.loads(next(common.ROOT.glob(f"notebooks/{page}*.ipynb")).read_bytes())["cells"]
        text = "\n".join(
            "".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"
        )
    assert [phrase for phrase in phrases if phrase not in text.replace("−", "-")] == []


def test_01(study):
    f1, f2, f3, f4 = paper.sizes_and_skew(
        paper.counts_of(study.sweep(paper.training_jobs("study")))
    )["skew (%)"]
    says("01", f"a skew of {f1}% and {f3}%, and the label splits {f2}% and {f4}%")


def test_02(study):
    runs = study.sweep(paper.training_jobs("study"))
    means, winners = (
        paper.scores(runs).groupby(["recipe", "federation"]).mean(),
        paper.winners(runs),
    )
    assert set(winners.loc["default"].stack()) == {"feddyn", "tie", ""}
    assert means.loc["momentum"].idxmax(axis=1).tolist() == ["feddyn", "fedrs", "fedrs", "fedrs"]
    assert means.loc["default"].idxmin(axis=1)[["F2", "F4"]].tolist() == ["fedrs", "fedrs"]
    lead = means["fedrs"] - means["fedavg"]
    says(
        "02",
        f"by {lead['momentum', 'F4']:.1f} points over FedAvg on F4",
        f"{-lead['default', 'F2']:.1f} points behind FedAvg on F2",
    )
    label, noise, quantity, scaled = paper.against_niid_bench(study.sweep(paper.niid_bench_jobs()))[
        "difference"
    ]
    says("02", f"{noise} and {quantity} points for the first two, and {label} for label skew")
    says("README", f"{-label} points under")
    assert 1 - scaled / label == pytest.approx(1 / 3, abs=0.05)


def test_03(study):
    jobs = [job for job in paper.fingerprint_jobs("study", only="default") if job.seed == 0]
    rounds, tau = (
        paper.settling(study, jobs, "rounds", [1, 2, 5, 10, 15]),
        paper.settling(study, jobs, "max_subsets", [3, 10, 30, 252]),
    )
    [settled], found = set(rounds.loc[10].round(2)), study.sweep(jobs)["fingerprint"]
    says(
        "03",
        f"round 15 is {settled} for both",
        f"is at least {tau.loc[30].min():.2f}",
        f"similarity to F2 is {fl.similarity(*found[:2]):.2f}",
        f"at {min(rounds.min(axis=None), tau.min(axis=None)):.2f}, is far above",
    )
    assert [f.variances.argmax() == 0 for f in found] == [True, False, True, False]


def test_04(study):
    runs, similar = (
        study.sweep(paper.training_jobs("study")),
        paper.similarities(study.sweep(paper.fingerprint_jobs("study"))),
    )
    checked, by_best = paper.transfer(similar, runs), paper.transfer(similar, runs, "best")
    for recipe, rows in checked.groupby("recipe"):
        matches, transfers = similar["matched"][recipe].sum(), (rows["regret"] == 0).sum()
        assert transfers == (by_best["regret"][recipe] == 0).sum()
        ours, fedavg = rows[["regret", "regret of FedAvg"]].mean()
        says("04", f"{recipe} recipe** the match held for {matches} of 6")
        says("04", f"{transfers} of 6, with a mean regret of {ours:.1f} points against FedAvg's")
        says("04", f"{ours:.1f} points against FedAvg's {fedavg:.1f}")
        says("README", f"| {matches} of 6 | {transfers} of 6 |")
    margins = (similar["F1"] - similar["F2"])["default"].abs()
    other = paper.similarities(
        study.sweep(paper.fingerprint_jobs("study", ClientDirichlet, "default"))
    )
    says(
        "04",
        f"by {margins.min():.2f} to {margins.max():.2f}",
        f"and for {other['matched'].sum()} of 6 with the other",
    )
    says("04", f"One wrong match cost {checked['regret'].max():.0f} points")
    assert set(checked["its winner"]["default"]) == {"feddyn"}


def test_05():
    with torch.device("meta"):
        networks = {
            "plain": (plain := fl.models.resnet34(100)),
            "sparse": fl.kernels.sparsify(plain),
        }
    small, large = kernels.arithmetic(networks)["parameters (millions)"]
    says("05", f"{large / small:.1f} times its parameters")
    narrow = fl.models.resnet18(10, width=16)
    small, large = (
        kernels.radius(kernels.receptive_field(n)) for n in (narrow, fl.kernels.sparsify(narrow))
    )
    assert large > 1.5 * small


def test_06(study):
    plan = kernels.experiment("small")
    plan = plan.at_best_rate(study.sweep(plan.tuning()))
    sweeps = [study.sweep(jobs) for jobs in (plan.pairs(), plan.controls(), plan.longer())]
    effects, both = (
        kernels.effects(*sweeps),
        kernels.short_and_long(*sweeps).groupby(["algorithm", "rounds"]).mean(),
    )
    (gain, low, high), gains, plain = effects.iloc[0], both["gain"], both["3×3"]
    trained, untrained = (
        kernels.centre_over_arms(kernels.taps(study, plan)[k]) for k in ("trained", "untrained")
    )
    says(
        "06",
        f"{gain:+.1f} points over the twelve pairs",
        f"with a 95% interval of {low:+.1f} to {high:+.1f}",
        f"HarmoFL rises from {plain['harmofl', 25]:.1f} to {plain['harmofl', 100]:.1f}",
        f"goes from {gains['fedavg', 25]:.1f} to {gains['fedavg', 100]:.1f} points",
        f"HarmoFL's from {gains['harmofl', 25]:.1f} to {gains['harmofl', 100]:.1f}",
        f"It does {-effects['gain'].iloc[-1]:.1f} points better",
        f"{trained:.2f} times as heavy as the arms after training",
        f"and {untrained:.2f} times before",
    )
    says("README", f"{gain:+.1f} points over twelve pairs (95% interval {low:+.1f} to {high:+.1f})")
    assert (effects["low"] * effects["high"] < 0).all()
    assert (kernels.beside_the_paper(sweeps[0])["our gain"] > 0).sum() == 5
    if set(kernels.full_size(study)["seeds"]) != {"no record"}:
        pytest.fail("there are full-size pairs now: say what they show, in 06 and in the README")


def test_07(study):
    catalogue, cases = fl.Catalogue.load(), search_study.strangers()
    runs, judged = study.sweep(search_study.jobs(cases)), judging.held_out(catalogue)
    by_size = judging.mean_regrets(judging.at_full_size(catalogue, judged["unseen data set"]))
    real = judging.on_the_real(catalogue, judged["unseen data set"])["all the others"]
    single = judging.against_single_algorithms(catalogue, real)
    known = judging.without_the_real(catalogue)
    judged["strangers"] = judging.judge(known, search_study.as_entries(cases, runs))
    means, honesty = judging.mean_regrets(judged), judging.honesty(judged)
    ours, theirs = means.loc["our selector"], means.loc["paper's selector"]
    covered = honesty.iloc[:, 0]
    regrets = search_study.regrets(runs, judged["strangers"]["pick"])
    fedavg, tuned, perfect, _, optuna, search = regrets.mean()
    gained = (regrets["FedAvg at the given rate"] - regrets["fl.search"]).round(2)
    costs = pd.Series([record["cost"] for record in runs.query("way == 'search'")["record"]])
    says(
        "07",
        f"loses {theirs[:3].min():.0f} to {theirs[:3].max():.0f} points where ours loses "
        f"{ours[:3].min():.0f} to {ours[:3].max():.0f}.",
        f"There are {len(catalogue)}:",
        f"and {len(real)} real federations",
        "{:.1f} points on an unseen data set, {:.1f} on an unseen kind of skew and {:.1f}".format(
            *ours
        ),
        "the paper's loses {:.1f}, {:.1f} and {:.1f}".format(*theirs),
        f"It loses {ours['strangers']:.1f} points",
        f"better than the paper's {theirs['strangers']:.1f}",
        f"best on average, at {means['strangers']['best on average']:.1f}",
        f"It loses {real['our selector'].mean():.1f} points, and always taking FedAvgM",
        "loses {:.1f}. That is a gain of {:.1f}, with an interval of {:.1f} to {:.1f}".format(
            *single.iloc[0]
        ),
        f"plain FedAvg loses only {real['always FedAvg'].mean():.1f}",
        f"the regret is {by_size.iloc[-1, 0]:.1f} points. With the {len(catalogue) - 29} small",
        f"alone it is {by_size.iloc[-1, 2]:.1f}",
        f"another data set only, it is {by_size.iloc[-1, 1]:.1f}",
        f"hold {covered[:3].min():.0f}% to {covered[:3].max():.0f}% of the gains",
        f"hidden one at a time, they hold {real['covered'].mean():.0%}",
        f"they hold only {covered['strangers']:.0f}%",
        f"its best is {honesty.iloc[-1, -1]:.1f} points",
        f"On the {(costs > 2 * search_study.BUDGET).sum()} strangers with few",
        f"mean cost is therefore {costs.mean():.1f} runs",
        f"gains {fedavg - perfect:.1f} points on FedAvg",
        f"but FedAvg gains {fedavg - tuned:.1f} of those",
        f"It loses {search:.1f} points, and Optuna {optuna:.1f}",
        f"It loses {search:.1f} points where plain FedAvg loses {fedavg:.1f}",
        f"better on {(gained > 0).sum()} strangers, the same on {(gained == 0).sum()} "
        f"and worse on {(gained < 0).sum()}",
    )
    assert single.index[0] == "fedavgm"
    assert single["low"].iloc[0] > 0, "recommend's own verdict must now say that it gains nothing"
    assert set(single.index[-2:]) == {"fedrs", "fedlc"}
    assert search < fedavg / 2
    assert not judged["strangers"]["doubted"].any()
    says(
        "README",
        f"loses {theirs.iloc[0]:.1f} points, and ours {ours.iloc[0]:.1f}",
        f"{theirs['strangers']:.1f} and {ours['strangers']:.1f}",
        f"{fedavg - tuned:.1f} of the {fedavg - perfect:.1f} points",
        f"ends {search:.1f} points",
        f"FedAvg is {fedavg:.1f}",
    )


def test_09(study):
    tables, ill = heart.joining(study), heart.differences(study)["ill (%)"]
    every, auc = pd.concat(tables), 100 * tables[0][["auc_gain", "auc_gain_low", "auc_gain_high"]]
    assert set(every["verdict"]) == {"cannot tell"}
    assert auc.loc["Switzerland"].iloc[1:].abs().min() > 15
    assert every["auc_gain"]["Long Beach"].min() > 0 > every["loss_gain"]["Long Beach"].min()
    swiss = heart.two_measures(study.sweep(heart.training_jobs())).loc["Switzerland"]
    plain, balanced = swiss["accuracy"], swiss["balanced_accuracy"]
    assert plain["FedPer"] > plain["alone"]
    says(
        "09",
        f"from {ill.min()}% to {ill.max()}%",
        "by {:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*auc.iloc[-1]),
        f"Switzerland loses {plain['alone'] - plain['FedAvg']:.1f} points with FedAvg",
        "scores {:.0f} alone, {:.0f} with FedAvg and {:.0f} with FedPer".format(*balanced),
    )
    says("README", "by {:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*auc.iloc[-1]))
    assert (heart.against_flamby(study).diff(axis=1)["FLamby"].abs() < 3).all()


def test_the_live_cases_and_the_changes_that_they_invite():
    def taken(split, clients=10, seed=0):
        return fl.fingerprint(
            fl.Federation("digits", split, clients, seed), fl.Recipe("mlp"), seed=seed
        )

    assert 10 * taken(IID(), 5).variances.sum() < taken(Labels(3), 5).variances.sum()
    query = taken(Labels(2), seed=1)
    assert fl.similarity(query, taken(Labels(2))) > fl.similarity(query, taken(Dirichlet(0.5)))
    query = taken(Dirichlet(0.5), seed=1)
    assert fl.similarity(query, taken(Labels(2))) < fl.similarity(query, taken(Dirichlet(0.5)))

    def spread(split):
        federation, recipe = fl.Federation("digits", split), fl.Recipe("mlp", rounds=15)
        scores = [fl.train(federation, a, recipe).score for a in ("fedavg", "feddyn", "fedrs")]
        return max(scores) - min(scores)

    assert spread(Dirichlet(0.5)) < spread(Labels(2)) / 2
    harsh = fl.train(fl.Federation("digits", Labels(1)), "feddyn", fl.Recipe("mlp", rounds=15))
    assert harsh.score < harsh.history["accuracy"].max() - 0.2


def test_every_record_from_a_gpu_is_served(study):
    jobs = catalogue_study.jobs() + catalogue_study.jobs("paper") + paper.training_jobs("study")
    jobs += paper.fingerprint_jobs("study") + paper.fingerprint_jobs("study", ClientDirichlet)
    targets = paper.fingerprint_jobs("study")[:2]
    jobs += [replace(job, rounds=n) for job in targets for n in (1, 2, 5, 15)]
    jobs += [replace(job, max_subsets=n) for job in targets for n in (3, 10, 30, 252)]
    served = {record.get("checksum") for record in study.recorded(jobs)["record"]}
    stored = (json.loads(path.read_bytes()) for path in common.RECORDS.glob("*.json"))
    left = [r for r in stored if "H100" in r["hardware"] and r["checksum"] not in served]
    # One entry's seven runs are on a split that its seed no longer draws. The catalogue keeps them.
    assert [record["specification"]["federation"]["seed"] for record in left] == [23] * 7
