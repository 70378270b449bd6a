"""What every notebook does with its parameters: where its runs come from, and its figures go."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown

import fedlib as fl
from fedlib.data import sources
from fedlib.notebooks import output_folder

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "data" / "results"
# Images a second on two CPU cores and on an H100, roughly: see docs/performance.md.
SPEEDS = {"mlp": (200_000, 600_000), "resnet34": (100, 8000), "resnet18": (4000, 30_000)}
CNN_SPEED = (6000, 350_000)


def listed(items):
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


def points(table, digits=1):
    """Rounded for reading, without a negative zero."""
    return table.round(digits).replace(-0.0, 0.0)


class NotRecorded(Exception):
    """It is shown as its words alone, since no code is at fault."""

    def _render_traceback_(self):
        return [str(self)]


def seconds_for(job):
    """On two CPU cores, and on an H100."""
    data, recipe = job.federation.data, job.recipe
    samples = sources.known(data).train if sources.is_built_in(data) else job.federation.sizes.sum()
    images = (
        samples * recipe.participation * recipe.local_epochs * getattr(job, "rounds", recipe.rounds)
    )
    name = "mlp" if sources.origin(data) == "heart" else recipe.model_name.partition(":")[0]
    return pd.Series(images / pd.Series(SPEEDS.get(name, CNN_SPEED)))


def span(seconds):
    return (
        f"{seconds / 3600:.0f} hours" if seconds > 7200 else f"{max(2, seconds / 60):.0f} minutes"
    )


class Study:
    """Committed records are only ever read. Whatever a reader trains is recorded under output/."""

    def __init__(self, scale="study", fresh=False, scheduler=""):
        os.environ.setdefault("FEDLIB_DATA", str(ROOT / "data"))
        plt.style.use(fl.plots.STYLE)
        pd.set_option("display.width", 200, "display.max_columns", 30, "display.max_rows", 60)
        self.results = (
            output_folder(ROOT, "paper" if scale == "study" else scale, fresh)
        ) / "results"
        self.scale, self.fresh, self.scheduler, self.trained = (
            scale,
            fresh,
            scheduler or None,
            set(),
        )

    def recorded(self, jobs):
        """The sweep's table without any training: a job with no record is "skipped"."""
        table = fl.sweep(jobs, self.results if self.fresh else RECORDS, any_copy=True, budget=0)
        missing = table.index[table["status"] == "skipped"]
        return self._filled(table, jobs, missing, any_copy=True, budget=0)

    def _filled(self, table, jobs, rows, **options):
        if len(rows):
            found = fl.sweep([jobs[row] for row in rows], self.results, **options).set_axis(rows)
            table = table.astype(object)
            columns = found.columns[found.columns.get_loc("status") :]
            table.loc[rows, columns] = found[columns]
        if (table["status"] == "failed").any():
            raise NotRecorded(table["error"][table["status"] == "failed"].iloc[0])
        return table.infer_objects()

    def sweep(self, jobs):
        table = self.recorded(jobs)
        missing = table.index[table["status"] == "skipped"]
        if self.fresh:  # once each, however many tables a job appears in
            keys = table["record"].map(lambda record: str(record["specification"]))
            missing = table.index[~keys.isin(self.trained)]
            self.trained |= set(keys)
        elif self.scale == "study":
            self._refuse_long_work([jobs[row] for row in missing], len(jobs))
        return self._filled(table, jobs, missing, fresh=self.fresh, executor=self.scheduler)

    def _refuse_long_work(self, missing, total):
        cpu, gpu = sum(map(seconds_for, missing), pd.Series([0, 0]))
        names = sorted(
            {
                sources.origin(j.federation.data)
                for j in missing
                if sources.is_built_in(j.federation.data)
            }
        )
        absent = [
            f"{n} (a download of {sources.known(n).download})"
            for n in names
            if not sources.is_at_hand(n)
        ]
        if absent or cpu > 60:
            raise NotRecorded(
                f"{len(missing)} of these {total} runs have no record. They need "
                f"{listed(absent) + ', and ' if absent else ''}roughly {span(cpu)} on two CPU "
                f"cores, or {span(gpu)} on an H100.\n"
                'At the top of the notebook, scale = "demo" tries your change on the digits at '
                'once, and scale = "paper" trains what is missing.'
            )

    def save(self, figure, name):
        if folder := os.environ.get("FEDLIB_FIGURES"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            figure.savefig(Path(folder, f"{name}.png"), dpi=130, metadata={"Software": None})
        return figure

    def caption(self, *tables):
        """Where some runs come from."""
        runs = pd.concat(tables).query("status != 'skipped'")
        data = dict.fromkeys(runs["data"].str.replace(r" \(\d+\)|,.*", "", regex=True))
        seeds = sorted(set(runs["seed"]))
        lossy = self.scale == "study" and any(
            "cifar" in name or "imagenet" in name for name in data
        )
        return Markdown(
            f"*{len(runs):,} runs on {listed(data)}, with "
            f"{f'seeds {seeds[0]} to {seeds[-1]}' if len(seeds) > 1 else f'seed {seeds[0]}'}. "
            f"Hardware: {listed(dict.fromkeys(runs['hardware']))}."
            f"{' The images were lossy re-encodings.' * lossy}*"
        )
