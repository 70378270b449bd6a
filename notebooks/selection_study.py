"""The first paper's experiments, which notebooks 01 to 04 share, and the tables made from them."""

from dataclasses import replace

import pandas as pd

import fedlib as fl
from fedlib.partition import Dirichlet, Labels, Noise, Quantity

from common import points

TARGETS, QUERIES = ["F1", "F2"], ["F3", "F4"]
SEEDS = {"F1": [0], "F2": [0], "F3": [0, 1, 2], "F4": [0, 1, 2]}
ALGORITHMS = [fl.FedAvg(), fl.FedDyn(alpha=0.01), fl.FedRS(alpha=0.5)]
PUBLISHED_SIMILARITY = pd.DataFrame({"F1": [0.956, 0.890], "F2": [0.916, 0.973]}, QUERIES)


def federation(name, scale, seed=0, dirichlet=Dirichlet):
    """A row of the paper's Table 2. The seed draws the split, and a query's ten classes."""
    source, classes = ("cifar10", None) if name in TARGETS else ("cifar100", 10)
    data = "digits" if scale == "demo" else fl.Subset(source, classes, seed=seed)
    split = dirichlet(0.5) if name in ("F1", "F3") else Labels(2)
    return fl.Federation(data, split, clients=10 if name in TARGETS else 20, seed=seed)


def recipes(scale):
    size = {"model": "mlp", "rounds": 10} if scale == "demo" else {}
    momentum = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 1e-5, "participation": 0.2}
    return {"default": fl.Recipe(**size), "momentum": fl.Recipe(**size, **momentum)}


def cases(scale, dirichlet=Dirichlet, only=None):
    for label, recipe in recipes(scale).items():
        for name, seeds in SEEDS.items():
            for seed in seeds if only in (None, label) else ():
                tags = {"federation": name, "recipe": label}
                yield federation(name, scale, seed, dirichlet), recipe, seed, tags


def training_jobs(scale, algorithms=ALGORITHMS, only=None):
    listed = cases(scale, only=only)
    return [fl.Job(f, a, r, seed, tags) for f, r, seed, tags in listed for a in algorithms]


def fingerprint_jobs(scale, dirichlet=Dirichlet, only=None):
    listed = cases(scale, dirichlet, only)
    return [fl.FingerprintJob(f, r, seed=seed, tags=tags) for f, r, seed, tags in listed]


def first_of_each(runs):
    first = runs.drop_duplicates("federation")
    return first.set_index(first["federation"] + ": " + first["partition"])


def recorded_counts(record):
    """Clients × classes, without the data."""
    counts = pd.DataFrame(record["label_counts"], columns=record["class_names"])
    return counts.rename_axis(index="client", columns="class")


def counts_of(runs):
    return first_of_each(runs)["record"].map(recorded_counts).to_dict()


def sizes_and_skew(counts):
    def row(table):
        sizes, overall = table.sum(axis=1), table.sum() / table.to_numpy().sum()
        moved = (table.div(sizes, axis=0) - overall).abs().sum(axis=1).mean() / 2
        return (
            len(table),
            sizes.min(),
            sizes.max(),
            round((table > 0).sum(axis=1).mean(), 1),
            round(100 * moved),
        )

    columns = ["clients", "fewest images", "most images", "classes a client", "skew (%)"]
    return pd.DataFrame(list(map(row, counts.values())), list(counts), columns)


def scores(runs, measure="score"):
    """In points, with a column for each algorithm. A run that diverged has 0."""
    table = runs.set_index(["recipe", "federation", "seed", "algorithm"])[measure].unstack()
    return 100 * table[runs["algorithm"].unique()].fillna(0)


def winners(runs):
    def winner(row):
        return row.idxmax() if len(row) == 1 or -row.nlargest(2).diff().iloc[1] >= 1 else "tie"

    return scores(runs).apply(winner, axis=1).unstack().fillna("")


def settling(study, jobs, setting, values):
    """Each target's similarity to its own fingerprint at the last of the values."""
    varied = [
        replace(job, **{setting: v}, tags={**job.tags, "value": v})
        for job in jobs[:2]
        for v in values
    ]
    found = study.sweep(varied).pivot(index="value", columns="federation", values="fingerprint")
    table = found.apply(lambda column: column.map(lambda f: fl.similarity(f, column.iloc[-1])))
    return table.rename_axis({"rounds": "round", "max_subsets": "τ"}[setting])


def similarities(taken):
    found = taken.set_index(["recipe", "federation", "seed"])["fingerprint"]
    rows = {
        (recipe, name, seed): {t: fl.similarity(query, found[recipe, t, 0]) for t in TARGETS}
        for (recipe, name, seed), query in found.items()
        if name in QUERIES
    }
    table = pd.DataFrame(rows).T.rename_axis(
        index=["recipe", "query", "seed"], columns="similarity to"
    )
    own_kind = table.index.get_level_values("query").map(dict(zip(QUERIES, TARGETS, strict=True)))
    return table.assign(matched=table.idxmax(axis=1) == own_kind)


def transfer(similar, runs, measure="score"):
    results, rows = scores(runs, measure), {}
    for (recipe, name, seed), target in similar[TARGETS].idxmax(axis=1).items():
        own, advice = results.loc[recipe, name, seed], results.loc[recipe, target, 0].idxmax()
        rows[recipe, name, seed] = (
            target,
            advice,
            own.idxmax(),
            own.max() - own[advice],
            own.max() - own["fedavg"],
        )
    columns = ["nearest target", "its winner", "true winner", "regret", "regret of FedAvg"]
    return pd.DataFrame(list(rows.values()), similar.index, columns)


def niid_bench_jobs():
    """FedAvg with NIID-Bench's settings; and the first again, on standardised inputs."""
    recipe = fl.Recipe(
        "small-cnn", 50, 10, 64, 0.01, 0.9, 1e-5, None, augment=True, standardise=False
    )
    splits = [fl.Federation("cifar10", s) for s in (Dirichlet(0.5), Noise(0.1), Quantity(0.5))]
    jobs = [fl.Job(federation, recipe=recipe) for federation in splits]
    return [*jobs, fl.Job(splits[0], recipe=replace(recipe, standardise=True))]


def against_niid_bench(runs):
    names = runs["partition"] + runs["standardise"].map({True: ", standardised", False: ""})
    ours = [100 * record["history"]["accuracy"][-1] for record in runs["record"]]
    table = pd.DataFrame(
        {"ours": ours, "NIID-Bench": [68.2, 68.9, 72.0, 68.2]}, names.rename("split")
    )
    table["difference"] = table["ours"].round(1) - table["NIID-Bench"]
    return points(table).rename_axis(columns="accuracy (%)")
