"""Federations that informed neither the catalogue nor the search, and the trials made on them."""

import tempfile
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import fedlib as fl
from fedlib.partition import ClientDirichlet, Dirichlet, Labels, Noise, Quantity
from fedlib.selection import cataloguing, halving, trials
from fedlib.selection.catalogue import Entry

import judging
from catalogue_study import named, some_recipe

BUDGET = 6


def synthetic(rng, spread, clients):
    """Synthetic(α, β) of Li et al.'s FedProx: each client has its own features and its own rule."""
    sizes, deviations = (
        40 + rng.lognormal(4, 1, clients).astype(int).clip(max=300),
        np.arange(1, 61) ** -0.6,
    )
    shared, x, y = rng.normal(size=(60, 10)), [], []
    for size in sizes:
        centre = rng.normal(rng.normal(0, spread), 1, 60)
        x.append((centre + deviations * rng.normal(size=(size, 60))).round(2))
        y.append(
            (x[-1][:, :, None] * (shared + spread * rng.normal(size=(60, 10)))).sum(1).argmax(1)
        )
    x, y, owners = np.concatenate(x), np.concatenate(y), np.repeat(np.arange(clients), sizes)
    common = np.bincount(y)[y] >= 30
    return named(
        "Synthetic", x[common], y[common], (np.arange(len(y)) % 3 == 0)[common], owners[common]
    )


def diabetes():
    x, progress = load_diabetes(return_X_y=True, scaled=False)
    return named("diabetes", x, np.digitize(progress, [100, 180]), np.arange(len(x)) % 5 < 2)


def strangers(scale="study"):
    splits = [
        Labels(2),
        Dirichlet(0.3, 5),
        ClientDirichlet(0.2),
        Quantity(1, 5),
        Noise(0.2, Labels(4)),
    ]
    cases = []
    for seed in range(24):
        rng, kind = np.random.default_rng([2, seed]), seed % 8
        clients = int(rng.choice([10, 20, 40]))
        if kind < 3:
            data = fl.Subset("mini-imagenet", 10, 2500, 1000, image_size=8, seed=seed)
            federation = fl.Federation(
                "digits" if scale == "demo" else data, splits[seed % 5], clients, seed
            )
        elif kind < 6:
            federation = fl.Federation(synthetic(rng, [0.25, 0.5, 1][kind - 3], clients))
        elif kind == 6 and scale != "demo":
            federation, clients = fl.Federation("heart", seed=100 + seed), 4
        else:
            federation, clients = fl.Federation(diabetes(), ClientDirichlet(0.5), 5, seed), 5
        cases.append((federation, some_recipe(rng, clients, ("mlp:width=32", "mlp:width=64"))))
    return cases[::8] + cases[3::8] if scale == "demo" else cases


@dataclass(frozen=True)
class SearchJob(fl.Job):
    """Chooses on validation data, trains the choice, and records its test score."""

    method: str = "search"
    pinned = True

    def specification(self):
        revision = halving.REVISION if self.method == "search" else 1
        return super().specification() | {"method": [self.method, BUDGET, revision]}

    def work(self, simulation, path, result, progress):
        federation = replace(self.federation, data=self.federation.source)
        with tempfile.TemporaryDirectory() as folder:
            choose = by_optuna if self.method == "optuna" else by_search
            algorithm, recipe, result["cost"] = choose(federation, self.recipe, self.seed, folder)
        result["chosen"] = [fl.algorithms.label(algorithm), recipe.learning_rate]
        result["test score"] = fl.train(
            federation, algorithm, recipe, self.seed, progress=False
        ).score

    def columns(self, record):
        return {"score": record["test score"]}


def by_search(federation, recipe, seed, folder):
    known = judging.without_the_real(fl.Catalogue.load())
    found = fl.search(
        federation, recipe, None, BUDGET, catalogue=known, seed=seed, results=folder, progress=False
    )
    return found.algorithm, found.recipe, found.cost


def by_optuna(federation, recipe, seed, folder):
    """TPE with Hyperband, on the same choices and validation samples. A repeated trial is free."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    validating = replace(federation, validation=True)
    first = recipe.rounds // 9
    rungs = [first, 3 * first, recipe.rounds]
    pruner = optuna.pruners.HyperbandPruner(rungs[0], recipe.rounds, 3)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner, study_name="")
    given, finals, left = {}, {}, BUDGET * recipe.rounds
    for asked in (study.ask() for _ in range(200)):
        algorithm = fl.algorithms.resolve(
            asked.suggest_categorical("algorithm", cataloguing.CANDIDATES)
        )
        own = {
            k: asked.suggest_categorical(f"{algorithm.name} {k}", v)
            for k, v in algorithm.worth_trying.items()
        }
        factor = sorted(trials.RATES)[asked.suggest_int("rate", 0, 3)]
        trial = trials.Trial(
            replace(algorithm, **own), float(f"{factor * recipe.learning_rate:.6g}")
        )
        for rounds in rungs:
            if (cost := max(0, rounds - given.get(trial, 0))) > left:
                break
            given[trial] = given.get(trial, 0) + cost
            left -= cost
            job = fl.Job(validating, trial.algorithm, trial.applied_to(recipe), seed, stop=rounds)
            score = fl.sweep([job], folder, progress=False)["score"].fillna(0).item()
            asked.report(score, rounds)
            if rounds == recipe.rounds:
                finals[trial] = score
            elif asked.should_prune():
                break
        if trial in finals:
            study.tell(asked, finals[trial])
        else:
            study.tell(asked, state=optuna.trial.TrialState.PRUNED)
        if left < rungs[0]:
            break
    best = max(finals, key=finals.get)
    return (
        best.algorithm,
        replace(recipe, learning_rate=best.learning_rate),
        BUDGET - left / recipe.rounds,
    )


def jobs(cases):
    listed = []
    for case, (federation, recipe) in enumerate(cases):
        tags = {"case": case}
        validating = replace(federation, validation=True)
        listed.append(fl.FingerprintJob(validating, recipe, 10, 20, tags=tags, by_prior=True))
        for trial in trials.at_each_rate(
            cataloguing.usable(cataloguing.CANDIDATES, recipe), recipe
        ):
            algorithm, rate = trial.algorithm, trial.learning_rate
            about = tags | {"way": "grid", "as given": rate == recipe.learning_rate}
            listed.append(
                fl.Job(federation, algorithm, replace(recipe, learning_rate=rate), tags=about)
            )
        for way in ("search", "optuna"):
            listed.append(
                SearchJob(federation, recipe=recipe, tags=tags | {"way": way}, method=way)
            )
    return listed


def as_entries(cases, runs):
    """Each as `recommend` would see it, with the test curves that judge its answer."""
    entries = []
    for (federation, recipe), (case, own) in zip(cases, runs.groupby("case"), strict=True):
        given = own[own["as given"].eq(True)]
        curves = {
            r.algorithm: r.record["history"][r.metric] if r.status == "done" else None
            for r in given.itertuples()
        }
        about = (
            own["data"].iloc[0],
            "",
            federation.resolve(recipe).settings(),
            own["fingerprint"].iloc[0],
        )
        entries.append(Entry(str(case), *about, curves, ""))
    return entries


def regrets(runs, recommended):
    """A row a federation: the points that each choice loses against the best of its 24 runs."""
    rows = []
    for case, own in runs.assign(score=100 * runs["score"].fillna(0)).groupby("case"):
        grid = own[own["way"] == "grid"]
        given = grid[grid["as given"].eq(True)].set_index("algorithm")["score"]
        chosen = own.set_index("way")["score"]
        scores = {
            "FedAvg at the given rate": given["fedavg"],
            "FedAvg at its best rate, in hindsight": grid.query("algorithm == 'fedavg'")[
                "score"
            ].max(),
            "best algorithm at the given rate, in hindsight": given.max(),
            "fl.recommend": given[recommended[case]],
            "Optuna's TPE with Hyperband": chosen["optuna"],
            "fl.search": chosen["search"],
        }
        rows.append(grid["score"].max() - pd.Series(scores))
    return pd.DataFrame(rows)


def by_data_set(regrets, runs):
    names = runs.groupby("case")["data"].first().str.replace(r" \(\d+\)|,.*", "", regex=True)
    return regrets.groupby(names).mean().T
