"""Files to practise on, written where they do no harm, and the place of a reader's own run."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import HTML
from PIL import Image

import fedlib as fl
from fedlib.data.readers import table_files
from fedlib.display import as_html
from fedlib.errors import check_choice
from fedlib.runs import folders

from common import ROOT

SCRATCH = tempfile.TemporaryDirectory()


def new_folder():
    """It goes when the kernel does."""
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def folder_of_digits():
    sites, root = fl.Federation("digits", fl.partition.Labels(3), clients=6), new_folder() / "sites"
    data = sites.dataset
    parts = {
        f"site {k}": (data.x_train[r], data.y_train[r])
        for k, r in zip("ABCDEF", sites.indices, strict=True)
    }
    for name, (images, labels) in (parts | {"test": (data.x_test, data.y_test)}).items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (root / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(root / name / str(label) / f"{number:03}.png")
    return root


def folder_of_tables():
    """Three made-up clinics, whose patients differ in number and in age."""
    rng, root = np.random.default_rng(0), new_folder() / "clinics"
    (root / "test").mkdir(parents=True)
    for clinic, size, usual_age in [("east", 60, 45), ("north", 150, 55), ("south", 400, 65)]:
        age, weight = rng.normal(usual_age, 9, size).round(), rng.normal(78, 12, size).round(1)
        smokes = rng.choice(["never", "former", "daily"], size)
        risk = (
            (age - 62) / 10
            + (weight - 78) / 12
            + 2 * (smokes == "daily")
            + rng.logistic(0, 0.5, size)
        )
        rows = pd.DataFrame(
            {"id": [f"{clinic}-{n}" for n in range(size)], "age": age, "weight": weight}
        )
        rows = rows.assign(smokes=smokes, diagnosis=np.where(risk > 0.5, "ill", "well"))
        rows.loc[rng.random(size) < 0.1, "weight"] = np.nan
        dialect = {"sep": ";", "decimal": ","} if clinic == "north" else {}
        rows[size // 4 :].to_csv(root / f"{clinic}.csv", index=False, **dialect)
        rows[: size // 4].to_csv(root / "test" / f"{clinic}.csv", index=False, **dialect)
    return root


def to_practise_on(kind):
    """A folder of "tables" or of "images", with the name of its label column, if it has one."""
    check_choice("example", kind, ["tables", "images"])
    return (folder_of_tables(), "diagnosis") if kind == "tables" else (folder_of_digits(), "")


def stand_in(folder, data):
    """Some of the reader's own files, to predict on where they gave no new ones."""
    print("You gave nothing `new`, so these samples come from your `folder`.")
    path = Path(folder).expanduser()
    return path if data.is_images else table_files(path)[-1]


def folder_for(run):
    """Under runs/, with the name that `fedlib train` would give it."""
    folder = folders.choose((run.federation, run.algorithm, run.recipe, run.seed), None)
    print(f"The run's folder is {folder}, in the repository.")
    return ROOT / folder


def preview(answers, rows=10):
    """With files' names in full, and no name typeset as a formula."""
    title = f"The first {min(rows, len(answers))} of {len(answers):,} answers"
    return HTML(as_html(title, answers.head(rows).round(3), index=False))
