"""What every notebook does with its parameters: where records and figures go, and captions."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown, display

import fedlib as fl
from fedlib.notebooks import output_folder

ROOT = Path(__file__).resolve().parents[1]
os.environ.setdefault("FEDLIB_DATA", str(ROOT / "data"))
plt.style.use(fl.plots.STYLE)
pd.set_option("display.width", 200, "display.max_columns", 30, "display.max_rows", 60)


def say(text):
    display(Markdown(text))


def listed(items):
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


class Study:
    def __init__(self, scale, fresh, scheduler):
        elsewhere = output_folder(ROOT, scale, fresh)
        self.committed = elsewhere is None
        self.results = elsewhere / "results" if elsewhere else ROOT / "data" / "results"
        self.figures = (elsewhere or ROOT) / "figures"
        self.fresh, self.scheduler, self.trained = fresh, scheduler or None, []

    def sweep(self, jobs):
        options = {"executor": self.scheduler, "any_copy": self.committed}
        if self.fresh:  # once each, however many tables a job appears in
            fl.sweep(
                [j for j in jobs if j not in self.trained], self.results, fresh=True, **options
            )
            self.trained += jobs
        table = fl.sweep(jobs, self.results, **options)
        failures = table["error"][table["status"] == "failed"]
        assert failures.empty, failures.iloc[0]
        return table

    def save(self, figure, name):
        self.figures.mkdir(parents=True, exist_ok=True)
        figure.savefig(self.figures / f"{name}.png", dpi=130, metadata={"Software": None})
        return figure

    def caption(self, table):
        """Say where a table's runs come from."""

        def distinct(column):
            values = list(dict.fromkeys(table[column]))
            if len(values) > 3 and column == "data":
                return "subsets of " + listed(dict.fromkeys(v.split(",")[0] for v in values))
            return ("; " if column == "data" else ", ").join(map(str, values))

        lossy = self.committed and not table["data"].str.startswith("digits").all()
        copies = " CIFAR and mini-ImageNet were lossy re-encodings." if lossy else ""
        say(
            f"*{len(table)} recorded runs. Data: {distinct('data')}. Seeds: {distinct('seed')}. "
            f"Hardware: {distinct('hardware')}.{copies}*"
        )
