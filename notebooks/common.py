"""What every notebook does with its parameters: where its runs come from, and its figures go."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from IPython.core.error import StdinNotImplementedError
from IPython.display import Markdown

import fedlib as fl
from fedlib.data import sources
from fedlib.notebooks import output_folder

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "data" / "results"
# Images a second on two CPU cores and on an H100, roughly: see docs/performance.md.
SPEEDS = {"mlp": (200_000, 600_000), "resnet34": (100, 8000), "resnet18": (4000, 30_000)}
CNN_SPEED = (6000, 350_000)
QUICK_SECONDS = 60  # shorter work is done without asking


def listed(items):
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


def points(table, digits=1):
    """Rounded for reading, without a negative zero."""
    return table.round(digits).replace(-0.0, 0.0)


class NotRecorded(fl.InputError):
    """Runs were asked for that have no record, and they were not trained."""


def is_images(federation):
    data = federation.data
    return (sources.known(data) if sources.is_built_in(data) else federation.source).is_images


def seconds_for(job):
    """On two CPU cores, and on an H100."""
    data, recipe = job.federation.data, job.resolved_recipe()
    samples = sources.known(data).train if sources.is_built_in(data) else job.federation.sizes.sum()
    images = (
        samples * recipe.participation * recipe.local_epochs * getattr(job, "rounds", recipe.rounds)
    )
    name = recipe.model_name.partition(":")[0] if is_images(job.federation) else "mlp"
    return pd.Series(images / pd.Series(SPEEDS.get(name, CNN_SPEED)))


def span(seconds):
    return (
        f"{seconds / 3600:.0f} hours" if seconds > 7200 else f"{max(2, seconds / 60):.0f} minutes"
    )


def downloads_for(jobs):
    """The size of each data set that the jobs need and that is not here, by name."""
    data = (job.federation.data for job in jobs)
    names = sorted({sources.origin(one) for one in data if not sources.is_at_hand(one)})
    return {name: sources.known(name).download for name in names}


def estimate(jobs):
    cpu, gpu = sum(map(seconds_for, jobs))
    needs = [f"{name} (a download of {size})" for name, size in downloads_for(jobs).items()]
    return listed([*needs, f"roughly {span(cpu)} on two CPU cores, or {span(gpu)} on an H100"])


class Study:
    """Committed records are only ever read. Whatever a reader trains is recorded under output/."""

    def __init__(self, scale="study", fresh=False, scheduler=""):
        os.environ.setdefault("FEDLIB_DATA", str(ROOT / "data"))
        plt.style.use(fl.plots.STYLE)
        pd.set_option("display.width", 200, "display.max_columns", 30, "display.max_rows", 60)
        folder = output_folder(ROOT, "paper" if scale == "study" else scale, fresh)
        self.results = folder / "results"
        self.scale = scale
        self.fresh = fresh
        self.scheduler = scheduler or None
        self.trained = set()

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
        keys = table["record"].map(lambda record: str(record["specification"]))
        if self.fresh:  # once each, however many tables a job appears in
            missing = table.index[~keys.isin(self.trained)]
        else:
            missing = table.index[table["status"] == "skipped"]
        self.prepare_to_train([jobs[row] for row in missing])
        options = {"fresh": self.fresh, "executor": self.scheduler, "strict": True}
        table = self._filled(table, jobs, missing, **options)
        self.trained |= set(keys)
        return table

    def prepare_to_train(self, jobs):
        """Get the reader's consent to long work, and then download what it needs, once."""
        downloads = downloads_for(jobs)
        cpu_seconds = sum(seconds_for(job)[0] for job in jobs)
        if not downloads and (cpu_seconds <= QUICK_SECONDS or self.scale == "demo"):
            return
        if self.scale == "study" and not self.fresh:
            raise NotRecorded(
                f"{len(jobs)} of these runs have no record. They need {estimate(jobs)}.\n"
                'At the top of the notebook, scale = "demo" tries your change on the digits at '
                'once, and scale = "paper" trains what is missing.'
            )
        self._ask(f"Training these {len(jobs)} runs needs {estimate(jobs)}.", downloads)
        if not self.scheduler:  # its workers fetch their own
            for name in downloads:
                fl.load(name)

    def _ask(self, cost, downloads):
        print(cost)
        try:
            answer = input("Type yes to go on: ")
        except StdinNotImplementedError:  # `fedlib notebooks` has no reader to ask
            if downloads and self.scale != "paper":
                raise NotRecorded(f"{cost} To allow the download, add --scale paper.") from None
            return
        if answer.strip().lower() not in ("y", "yes"):
            raise NotRecorded(
                "Nothing was downloaded or trained. At the top of the notebook, "
                'scale = "study" with fresh = False shows the records.'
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
        seeded = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
        hardware = listed(dict.fromkeys(runs["hardware"]))
        text = f"{len(runs):,} runs on {listed(data)}, with {seeded}. Hardware: {hardware}."
        if self.scale == "demo" or self.fresh:
            text += " **The text describes the study's recorded runs, and may not hold for yours.**"
        elif self.scale == "study" and any("cifar" in name or "imagenet" in name for name in data):
            text += " The images were lossy re-encodings."
        return Markdown(f"*{text}*")
