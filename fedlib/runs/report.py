"""One page that says whether joining is worth it, for someone who will not run the code."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fedlib.data import sources
from fedlib.data.tables.columns import Table
from fedlib.display import as_html
from fedlib.errors import InputError
from fedlib.runs import figures, rivals
from fedlib.runs.baselines import LEGEND, Verdicts, judge
from fedlib.runs.training import Run
from fedlib.store.files import atomic_write, check_writable

HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Is it worth joining?</title>
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
section { margin-bottom: 2em; overflow-x: auto }
b { font-size: 1.4em }
table { border-collapse: collapse; font-size: 13px }
th, td { border-bottom: 1px solid #ddd; padding: .3em .6em; text-align: left }
tbody th { overflow-wrap: anywhere; min-width: 7em; max-width: 18em }
img { max-width: 100% }
</style>"""
READING = (
    'A client "gains" or "loses" where its AUC clearly differs and its log loss agrees. "Cannot '
    'tell" means that its rows do not settle the matter, and not that it gains nothing. Going '
    "alone is given the best of several models, picked with hindsight. Its score is uncertain too, "
    "so an interval can reach further than that score seems to allow."
)
CALIBRATION = (
    "The federation's answers on rows that it had not trained on, grouped by the probability that "
    "it gave. Near the grey line, its probabilities can be taken at their word."
)


def report(run: Run, path: str | os.PathLike, **options: Any) -> Verdicts:
    """Do what `baselines` does, and also write it up as one HTML file that needs no other."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the page, such as report.html")
    check_writable(path.parent)
    answers = rivals.answers(run, **options)
    table, data = judge(run, answers), run.federation.dataset
    counts = table["verdict"].iloc[:-1].value_counts().rename("clients").to_frame()
    about = (
        "Does each client get a better model by training with the others? This is judged on "
        f"{len(answers.labels):,} rows of the data ({sources.name_of(run.federation.data)}), each "
        "by models that did not train on it. The federation trained the model "
        f"'{run.recipe.model_name}' with the algorithm '{run.algorithm.name}'."
    )
    strangers = len(data.y_test) - len(run.tested)
    if run.federation.names_test_clients and strangers:
        about += f" {strangers:,} test rows are left out, since their clients did not train."
    overall = f"The verdict for the clients as a whole: {table['verdict'].iloc[-1]}."
    calibration = figures.calibration(answers.labels, answers.by_way["federated"], data.class_names)
    sections = [
        as_html(
            "Is it worth joining?", about, overall, counts.rename_axis(None), READING, border=0
        ),
        _image(figures.gains(table), "Each client's gains, as in the table below"),
        as_html("The verdicts", LEGEND, table.in_words(), border=0),
        as_html("How the clients differ", "In their training rows:", _profile(run), border=0),
        as_html("Calibration", CALIBRATION) + _image(calibration, "The calibration curve"),
    ]
    if isinstance(data.preparation, Table):
        done = data.preparation.report()
        title = "What was done to the columns"
        sections.append(as_html(title, *data.notes, done, index=False, border=0))
    with atomic_write(path) as file:
        file.write((HEAD + "".join(f"<section>{s}</section>\n" for s in sections)).encode())
    return table


def _profile(run: Run) -> pd.DataFrame:
    """Each client's size and classes, and for a table the input that most sets it apart."""
    counts, data = run.federation.label_counts, run.federation.dataset
    shares = counts.div(counts.sum(axis=1), axis=0)[counts.sum().nlargest(10).index]
    table = shares.map("{:.0%}".format).add_prefix("class ")
    table.insert(0, "training rows", counts.sum(axis=1))
    if isinstance(data.preparation, Table):
        x = pd.DataFrame(data.tensors[0].numpy())
        means, usual = x.groupby(run.federation.assignment[1]).mean(), x.mean()
        oddest = ((means - usual) / x.std()).abs().fillna(0).idxmax(axis=1)
        names = data.preparation.inputs
        table["most unusual input (a yes counts as 1)"] = [
            f"{names[column]} averages {means[column][client]:.4g}; overall {usual[column]:.4g}"
            for client, column in oddest.items()
        ]
    return table.rename_axis(index=None, columns=None)


def _image(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables spell the names out
        figure.savefig(png, format="png", dpi=110)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'
